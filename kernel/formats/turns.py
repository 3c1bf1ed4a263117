"""A conversation arranged for rendering, and what every format's writer needs to render it."""

from collections.abc import Callable
from typing import Any, TypeAlias

from msgspec import Struct

from .. import receipts_v1 as first_release
from ..error_rule import plainly_an_error
from ..events import RECEIPT_VERSION, Instructions, Media, Reply, ToolCall, ToolResult, UserTurn
from ..values import copied
from .media import as_words, mention
from .payloads import Json, as_object, obj
from .wire import fill

Content: TypeAlias = Instructions | UserTurn | Reply | ToolCall | ToolResult

ERASED = "[erased]"
NO_MESSAGE = "(no message)"


class Repair(Struct, frozen=True):
    """One way in which a request differs from the log, at the event `seq` (0: at none).

    `kind` is `unanswered_call`, `orphan_result`, `moved_result`, `damaged`, `call_id`, `call_name`,
    `arguments`, `left_out`, `media`, `system`, `placeholder`, `reshaped` or `text`.
    """

    kind: str
    seq: int
    detail: str


class Said(Struct):
    """A user turn or a system message."""

    seq: int
    event: Instructions | UserTurn


class Call(Struct):
    """A call, with the id and name that it is sent under."""

    seq: int
    event: ToolCall
    id: str | None
    name: str


class Spoken(Struct):
    """One assistant message. `stale`: what came before it has changed since it was written."""

    seq: int
    event: Reply
    calls: list[Call]
    stale: bool = False

    def given_in(self, format: str) -> bool:
        """Whether it was handed in as a message of this format, and so is known to be sendable."""
        wire = self.event.wire
        return wire is not None and wire.format == format and self.event.stop is None


class Answer(Struct):
    """A result. Only in a conversation that is not repaired can it lack its call."""

    seq: int
    event: ToolResult
    call: Call | None

    @property
    def id(self) -> str | None:
        return (self.call and self.call.id) or self.event.id

    @property
    def name(self) -> str | None:
        return self.call.name if self.call else self.event.name


class ModelTurn(Struct):
    """What the model said without a break, then the results of the calls in it."""

    spoken: list[Spoken]
    answers: list[Answer]

    @property
    def calls(self) -> list[Call]:
        return [call for spoken in self.spoken for call in spoken.calls]


Turn: TypeAlias = Said | ModelTurn


class Writer:
    """One rendering of a conversation in one format, by the rules of a receipt's `version`."""

    format: str

    def __init__(self, *, repair: bool, version: int = RECEIPT_VERSION) -> None:
        self.repair = repair
        # Then it writes what that release sent, faults included, for explaining its replies.
        self.first_release = version == first_release.VERSION
        self.repairs: list[Repair] = []

    def request(self, opening: Said | None, turns: list[Turn]) -> Json:
        raise NotImplementedError

    def borrows(self, form: Any) -> bool:
        """Whether a form that was taken for OpenAI chat means the same in this format."""
        return False

    def note(self, kind: str, seq: int, detail: str) -> None:
        self.repairs.append(Repair(kind, seq, detail))

    def marks(self, event: Content) -> Json:
        """The event's wire data if it is of this format, else nothing."""
        wire = event.wire
        return obj(wire.data) if wire is not None and wire.format == self.format else {}

    def own(self, seq: int, event: Content, id: str | None = None, name: str | None = None) -> Any:
        """The event as it arrived, or None if it has to be built from its neutral fields."""
        if event.wire is None and not isinstance(event, Reply):
            return None
        data = obj(event.wire and event.wire.data)
        if event.wire and "form" in data and not (isinstance(event, ToolResult) and event.clipped):
            origin = event.wire.format
            if origin == self.format or (origin == "openai" and self.borrows(data["form"])):
                return fill(data["form"], event, id, name)
        self.note_left_out(seq, event)
        return None

    def note_left_out(self, seq: int, event: Content) -> None:
        """Note what an event loses when it is built from its neutral fields."""
        if isinstance(event, Reply) and event.reasoning:
            self.note("left_out", seq, "reasoning")
        for kind in obj(event.wire and event.wire.data).get("private", ()):
            self.note("left_out", seq, kind)

    def sound(self, seq: int, own: Any, check: Callable[[Any], object]) -> Any:
        """`own`, or None when its provider would refuse it and it has to be built anew."""
        if own is None or not self.repair or check(own):
            return own
        self.note("reshaped", seq, "it was not valid as it was recorded")
        return None

    def instead_of(self, seq: int, media: Media) -> str:
        self.note("media", seq, f"{mention(media)} cannot be sent in this place and format")
        return as_words(media)

    def words(self, answer: Answer) -> str:
        """A result's text for a format that has no error flag, where an error must read as one."""
        text = answer.event.text
        reads_as_error = first_release.plainly_an_error if self.first_release else plainly_an_error
        return text if answer.event.error is None or reads_as_error(text) else f"Error: {text}"

    def reply_text(self, spoken: Spoken) -> str:
        """The text of a reply for a format whose assistant sends no attachments."""
        reply = spoken.event
        if not reply.media:
            return reply.text
        mentions = [self.instead_of(spoken.seq, media) for media in reply.media]
        return "\n".join(filter(None, [reply.text, *mentions]))

    def placeholder(self, seq: int) -> str:
        self.note("placeholder", seq, "the provider needs a user message with text here")
        return NO_MESSAGE

    def as_user_text(self, said: Said) -> str:
        """A system message for a place that takes none."""
        self.note("system", said.seq, "sent in its place as user text")
        return f"<system>\n{said.event.text}\n</system>"

    def arguments_object(self, call: Call) -> Any:
        """A call's arguments for a format that takes only objects."""
        if isinstance(call.event.arguments, str):
            self.note("arguments", call.seq, "not a JSON object, so wrapped in one")
        return copied(as_object(call.event.arguments))


def attached_to(answer: Answer) -> str:
    """Introduces a result's attachments where they have to follow in a user message."""
    return f"Attached to the result of {answer.name or 'the tool'}:"


def hoisted(opening: Said | None, turns: list[Turn]) -> tuple[list[Said], list[Turn]]:
    """All system messages that precede the conversation, and the turns without them."""
    leading = [opening] if opening else []
    for at, turn in enumerate(turns):
        if not (isinstance(turn, Said) and isinstance(turn.event, Instructions)):
            return leading, turns[at:]
        leading.append(turn)
    return leading, []
