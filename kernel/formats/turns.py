"""A conversation in turns, and the `Writer` that each format extends to make a request of them."""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import count
from typing import Any, ClassVar, Self, TypeAlias

import msgspec
from msgspec import Struct
from msgspec.structs import asdict, replace

from .. import receipts_v1
from ..error_rule import plainly_an_error
from ..events import RECEIPT_VERSION, Instructions, Media, Reply, ToolCall, ToolResult, UserTurn
from ..values import copied
from .media import as_words, mention
from .payloads import Json, as_object, encodable, obj
from .wire import fill

SAFE_WORD = re.compile("[A-Za-z0-9_-]+")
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

    @property
    def caption(self) -> str:
        """Introduces its attachments where they have to follow in a user message."""
        return f"Attached to the result of {self.name or 'the tool'}:"


class ModelTurn(Struct):
    """What the model said without a break, then the results of the calls in it."""

    spoken: list[Spoken]
    answers: list[Answer]

    @property
    def calls(self) -> list[Call]:
        return [call for spoken in self.spoken for call in spoken.calls]


Turn: TypeAlias = Said | ModelTurn
Sent: TypeAlias = Said | Spoken | Call | Answer
Check: TypeAlias = Callable[[Any], object]


class Writer(Struct):
    """Writes one request in one format: `add` the turns in order, then ask for the `request`.

    It follows the rules of a receipt's `version`. With `repair`, it mends what the provider would
    refuse, and lists that in `repairs`. A `copy` goes on from the same turns by itself.
    """

    format: ClassVar[str]
    # The request's key for its messages, and the type of a part that is text.
    key, text_type = "messages", "text"
    valid_id, valid_name = re.compile(r"[^\ud800-\udfff]+"), re.compile(".+")
    needs_ids, reuses_ids = True, False

    opening: Said | None = None
    repair: bool = True
    version: int = RECEIPT_VERSION
    repairs: list[Repair] = []
    messages: list[Json] = []
    prompt: list[Said] = []
    added: int = 0
    # The call ids that were sent, each with whether it may come again.
    call_ids: dict[str, bool] = {}
    # Whether a message has had lone surrogates, found as they are added to spare later copies.
    had_surrogates: bool = False

    @property
    def version_1(self) -> bool:
        """Then it writes what that release sent, faults included, for explaining its replies."""
        return self.version == receipts_v1.VERSION

    def add(self, turns: Iterable[Turn]) -> Self:
        """Write more turns. Their calls are renamed in place, where the format needs that."""
        unchanged = max(len(self.messages) - 1, 0)
        for turn in [self.opening, *turns] if self.opening and not self.added else turns:
            if isinstance(turn, ModelTurn):
                self._name_calls(turn)
                self.model_turn(turn)
            elif isinstance(turn.event, UserTurn):
                self.user(turn, turn.event)
            elif self.is_prompt(turn):
                self.prompt.append(turn)
            else:
                self.system(turn)
            self.added += 1
        self.had_surrogates |= self.repair and _has_surrogates(self.messages[unchanged:])
        return self

    def request(self) -> Json:
        """The request, which ends this writer's work."""
        rest = self.finish()
        if self.repair and self.added and not self.messages:
            self.messages.append(self.from_user(self.placeholder(0)))
        request = {self.key: self.messages, **rest}
        suspect = request if self.had_surrogates else rest
        if self.repair and suspect and _has_surrogates(suspect):
            # The SDKs encode a request as UTF-8, and would raise here too.
            self.note("text", 0, "lone surrogates were replaced with U+FFFD")
            request = encodable(request)
        return request

    def copy(self) -> Self:
        held = {n: v.copy() for n, v in asdict(self).items() if type(v) in (list, dict, set)}
        # A deep copy, which msgspec makes several times as fast as Python would.
        return replace(self, **held | {"messages": msgspec.to_builtins(self.messages)})

    # What each format defines, or may do differently.

    def user(self, said: Said, turn: UserTurn) -> None:
        raise NotImplementedError

    def system(self, said: Said) -> None:
        raise NotImplementedError

    def model_turn(self, turn: ModelTurn) -> None:
        raise NotImplementedError

    def media_part(self, media: Media) -> Json | None:
        """None if the format cannot take the attachment."""
        raise NotImplementedError

    def text_part(self, text: str) -> Json:
        return {"type": self.text_type, "text": text}

    def from_user(self, content: Any) -> Json:
        return {"role": "user", "content": content}

    def is_prompt(self, said: Said) -> bool:
        """Whether a system message goes outside the messages, as those before all others do."""
        return len(self.prompt) == self.added

    def finish(self) -> Json:
        """Mend what depends on later messages, and give the request's other keys."""
        return {}

    def borrows(self, form: Any) -> bool:
        """Whether a form that was taken for OpenAI chat means the same in this format."""
        return False

    def takes_id(self, call: Call) -> bool:
        return bool(self.valid_id.fullmatch(call.id or ""))

    def new_ids(self, seq: int) -> Iterator[str]:
        return (f"call_seq{seq}" + (f"_{n}" if n > 1 else "") for n in count(1))

    # What the formats build their messages with.

    def note(self, kind: str, seq: int, detail: str) -> None:
        self.repairs.append(Repair(kind, seq, detail))

    def marks(self, sent: Sent) -> Json:
        """The event's wire data if it is of this format, else nothing."""
        wire = sent.event.wire
        return obj(wire.data) if wire is not None and wire.format == self.format else {}

    def own(self, sent: Sent, check: Check | None = None, name: str | None = None) -> Any:
        """The event as it arrived, or None if it has to be built from its neutral fields."""
        event, wire = sent.event, sent.event.wire
        if wire and "form" in obj(wire.data) and not getattr(event, "clipped", False):
            form = wire.data["form"]
            if wire.format == self.format or (wire.format == "openai" and self.borrows(form)):
                name = sent.name if isinstance(sent, Call) else name
                return self.checked(sent, fill(form, event, getattr(sent, "id", None), name), check)
        self.note_left_out(sent)
        return None

    def checked(self, sent: Sent, own: Any, check: Check | None) -> Any:
        """`own`, or None if it fails the check, so that its provider would refuse it."""
        if own is None or check is None or not self.repair or check(own):
            return own
        self.note("reshaped", sent.seq, "it was not valid as it was recorded")
        return None

    def note_left_out(self, sent: Sent) -> None:
        """Note what an event loses when it is built from its neutral fields."""
        if type(event := sent.event) is Reply and event.reasoning:
            self.note("left_out", sent.seq, "reasoning")
        for kind in obj(event.wire.data).get("private", ()) if event.wire else ():
            self.note("left_out", sent.seq, kind)

    def parts(self, seq: int, text: str, media: tuple[Media, ...]) -> list[Json]:
        attached = [self.media_part(m) or self.text_part(self.instead_of(seq, m)) for m in media]
        return [self.text_part(text), *attached] if text else attached

    def content(self, seq: int, text: str, media: tuple[Media, ...]) -> Any:
        return self.parts(seq, text, media) if media else text

    def instead_of(self, seq: int, media: Media) -> str:
        self.note("media", seq, f"{mention(media)} cannot be sent in this place and format")
        return as_words(media)

    def result_text(self, answer: Answer) -> str:
        """For a format that has no error flag, where an error must read as one."""
        text = answer.event.text
        reads_as_error = receipts_v1.plainly_an_error if self.version_1 else plainly_an_error
        return text if answer.event.error is None or reads_as_error(text) else f"Error: {text}"

    def reply_text(self, spoken: Spoken) -> str:
        """For a format whose assistant sends no attachments."""
        mentions = [self.instead_of(spoken.seq, media) for media in spoken.event.media]
        return "\n".join(filter(None, [spoken.event.text, *mentions]))

    def placeholder(self, seq: int) -> str:
        self.note("placeholder", seq, "the provider needs a user message with text here")
        return NO_MESSAGE

    def system_as_user(self, seq: int, text: str) -> Json:
        """A system message for a place that takes none."""
        self.note("system", seq, "sent in its place as user text")
        return self.from_user(f"<system>\n{text}\n</system>")

    def arguments_object(self, call: Call) -> Any:
        """A call's arguments for a format that takes only objects."""
        if isinstance(call.event.arguments, str):
            self.note("arguments", call.seq, "not a JSON object, so wrapped in one")
        return copied(as_object(call.event.arguments))

    def _name_calls(self, turn: ModelTurn) -> None:
        """Give each call an id and a name that fit. Only earlier calls decide, so prefixes hold."""
        taken, in_turn = self.call_ids, set()
        for spoken in turn.spoken:
            for call in spoken.calls:
                # If a request was handed in with an id twice, its provider has taken that.
                may_repeat = self.reuses_ids or spoken.given_in(self.format)
                if (was := call.id) is None:
                    refused = self.needs_ids and (self.repair or not self.marks(call))
                else:
                    repeats = was in in_turn or (was in taken and not (may_repeat and taken[was]))
                    refused = self.repair and (repeats or not self.takes_id(call))
                if refused:
                    call.id = next(id for id in self.new_ids(call.seq) if id not in taken)
                    if was is not None:
                        self.note("call_id", call.seq, f"{was!r} is sent as {call.id!r}")
                if call.id is not None:
                    in_turn.add(call.id)
                    taken[call.id] = may_repeat
                if self.repair and not self.valid_name.fullmatch(call.name):
                    was, call.name = call.name, re.sub("[^A-Za-z0-9_-]", "_", call.name) or "tool"
                    self.note("call_name", call.seq, f"{was!r} is sent as {call.name!r}")


def _has_surrogates(value: object) -> bool:
    try:
        msgspec.json.encode(value, enc_hook=str)
    except UnicodeEncodeError:
        return True
    return False
