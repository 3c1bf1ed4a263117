"""A session's history as a conversation, in any provider's format or as text."""

from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from typing import Any, TypeVar

from msgspec import Struct

from kernel import receipts_v1
from kernel.errors import InvalidInput
from kernel.events import (
    RECEIPT_VERSION,
    Damaged,
    Decision,
    Erased,
    Erasure,
    Event,
    Instructions,
    Media,
    Record,
    Reply,
    ToolCall,
    ToolResult,
    UserTurn,
)
from kernel.folds import OpenCall, calls_in, meaning
from kernel.formats import (
    ERASED,
    Answer,
    Call,
    ModelTurn,
    Said,
    Sent,
    Spoken,
    Turn,
    as_text,
    mention,
    render,
)
from kernel.formats import Repair as Repair
from kernel.log import Session, stream_of
from kernel.redaction import redact_record

_C = TypeVar("_C", bound="Conversation")

NEVER_RAN = "This call never ran, so it has no result."
MAY_HAVE_RUN = (
    "This call may have run, but no result was recorded. Check its effect before repeating it."
)
MISSING = "[Part of the conversation is missing here: its record is damaged.]"
_HELD = "This call is waiting for a person's approval. Do not ask for it again."
_ALLOWED = "A person has approved this call, and it is about to run. Do not ask for it again."
_LONGEST_NOTICE = 2000


def history(chat: Session, *, upto: int | None = None) -> "Conversation":
    """The whole conversation as it stands, or as it stood at the event with seq `upto`."""
    stream = stream_of(chat)
    if upto is not None and (type(upto) is not int or upto < 0):
        raise InvalidInput(f"upto is the seq of an event, so 0 or more, not {upto!r}.")
    view = stream.at(upto)
    records = view.history()
    if opening := view.instructions():
        records.insert(0, opening)
    if any(type(record.event) is Erased for record in records):
        # They tell which signed thinking was written before its past changed.
        records += stream.read(topic="erasure")
    return Conversation(records)


class Conversation:
    """What was said and done in a session, ready for any provider. Iterating gives its records."""

    _version = RECEIPT_VERSION
    _is_masked = False

    def __init__(self, records: Iterable[Record]) -> None:
        self._records = tuple(records)

    def __iter__(self) -> Iterator[Record]:
        return iter(self._records)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {len(self._records)} records>"

    def to(self, format: str, *, repair: bool = True) -> dict[str, Any]:
        """A new request for `openai`, `openai-responses`, `anthropic` or `gemini`.

        What was recorded in that format comes back as it was; the rest is converted. Whatever
        the provider would refuse is mended in the request, never in the log, unless `repair`
        is false.
        """
        return self._render(format, repair)[0]

    def repairs(self, format: str = "openai") -> list[Repair]:
        """What `to(format)` mends or leaves out, by seq: each has `kind`, `seq` and `detail`."""
        return sorted(dict.fromkeys(self._render(format, True)[1]), key=lambda repair: repair.seq)

    @property
    def ready(self) -> bool:
        """Whether it is the model's turn. Newer models refuse a request that ends on a reply."""
        for event in reversed(list(events_of(self._records, self._version))):
            match event:
                case UserTurn() | ToolResult():
                    return True
                case Reply() if (goes_on := meaning(event.stop).goes_on) or event.text.strip():
                    return goes_on
        return False

    def transcript(self) -> str:
        """The conversation as a text prompt: `User:` and `Assistant:` lines, and tool use."""
        return "\n".join(filter(None, map(_line, events_of(self._records, self._version))))

    def _render(self, format: str, repair: bool) -> tuple[dict[str, Any], list[Repair]]:
        arranged = arrange(self._records, repair=repair, version=self._version)
        request, repairs = render(
            arranged.opening, arranged.turns, format, repair=repair, version=self._version
        )
        return request, arranged.repairs + repairs


def masked(conversation: _C) -> _C:
    """A copy to be shown outside its session."""
    shown = copy(conversation)
    shown._records, shown._is_masked = tuple(map(redact_record, conversation)), True  # noqa: SLF001
    return shown


def events_of(records: Iterable[Record], version: int = RECEIPT_VERSION) -> Iterator[Event]:
    """The events as they are sent, with the repairs that are the same in every format."""
    return (sent.event for sent in arrange(list(records), version=version))


def _line(event: Event) -> str:
    match event:
        case Instructions() if event.text:
            return f"System: {event.text}"
        case UserTurn():
            return _labelled("User", event.text, event.media)
        case Reply() if event.text or event.media:
            return _labelled("Assistant", event.text, event.media)
        case ToolCall():
            return f"Tool call: {event.name}({as_text(event.arguments, 'spaced')})"
        case ToolResult():
            label = "Tool result" if event.error is None else "Tool error"
            return _labelled(label, event.text, event.media)
    return ""


def _labelled(label: str, text: str, media: tuple[Media, ...]) -> str:
    return f"{label}: {' '.join(filter(None, [text, *map(mention, media)]))}"


class Arrangement(Struct):
    """Records in the order that every provider wants: each call followed by one result."""

    opening: Said | None
    turns: list[Turn]
    repairs: list[Repair]

    def __iter__(self) -> Iterator[Sent]:
        for turn in [self.opening, *self.turns] if self.opening else self.turns:
            if isinstance(turn, Said):
                yield turn
                continue
            for spoken in turn.spoken:
                yield spoken
                yield from spoken.calls
            yield from turn.answers


def arrange(
    records: Sequence[Record], *, repair: bool = True, version: int, opening: Said | None = None
) -> Arrangement:
    """Without `repair`, everything stays where it was recorded and nothing is added.

    Repairs are worded as they were for receipts of this `version`. Records that go on from
    earlier ones are given the `opening` of those.
    """
    arranger = _Arranger(repair, version == receipts_v1.VERSION, opening)
    arranger.look_ahead(records)
    for at, record in enumerate(records):
        arranger.add(at, record.seq, record.event)
    if repair and arranger.open:
        arranger.answer_open_calls(calls_in(records))
    return Arrangement(arranger.opening, arranger.turns, arranger.repairs)


def notice(result: ToolResult) -> UserTurn:
    """Tells of a call that ran after later replies. The user has yet to hear of it."""
    text = result.text[:_LONGEST_NOTICE] + "…" * (len(result.text) > _LONGEST_NOTICE)
    call = f"The earlier call to {result.name}" if result.name else "An earlier call"
    outcome = "result" if result.error is None else "error"
    return UserTurn(f"[{call} was approved, and has ended with this {outcome}]\n{text}")


class _Arranger(Struct):
    repair: bool
    version_1: bool
    opening: Said | None = None
    turns: list[Turn] = []
    repairs: list[Repair] = []
    # By the call's seq: the calls so far, those with no result yet, and results that came first.
    calls: dict[int, tuple[Call, ModelTurn]] = {}
    open: set[int] = set()
    early: dict[int, tuple[int, ToolResult]] = {}
    latest: ModelTurn | None = None
    # Where the last result of the latest model turn's calls is; None while it has no call.
    awaited: int | None = None
    last_damaged: int = 0
    # From all the records: the calls, where each is answered, and which a person has made due.
    call_seqs: set[int] = set()
    answered_at: dict[int, int] = {}
    due: set[int] = set()
    # For each erasure, the seqs between which a reply may have seen what is gone.
    erasures: list[tuple[int, int]] = []

    def look_ahead(self, records: Sequence[Record]) -> None:
        for at, record in enumerate(records):
            if type(event := record.event) is ToolCall:
                self.call_seqs.add(record.seq)
            elif type(event) is ToolResult and event.call is not None:
                self.answered_at.setdefault(event.call, at)
            elif type(event) is Decision and event.due and not self.version_1:
                self.due.add(event.target)
            elif type(event) is Erasure and event.ranges:
                self.erasures.append((min(event.ranges)[0], record.seq))

    def add(self, at: int, seq: int, event: Event) -> None:
        match event:
            case UserTurn():
                self.turns.append(Said(seq, event))
            case Reply():
                self._reply(at, seq, event)
            case ToolCall():
                self._call(seq, event)
            case ToolResult():
                self._result(seq, event)
            case Instructions() if event.inline:
                self.turns.append(Said(seq, event))
            case Instructions():
                self.opening = Said(seq, event)
            case Erased("user" | "reply" as tag):
                self.add(at, seq, UserTurn(ERASED) if tag == "user" else Reply(ERASED))
            case Erased("tool_result", int(call)):
                self._result(seq, ToolResult(ERASED, call=call))
            case Damaged() if self.repair and not self.version_1:
                self._note("damaged", seq, "it cannot be read, so a notice is sent in its place")
                self.turns.append(Said(seq, UserTurn(MISSING)))
                self.last_damaged = seq

    def answer_open_calls(self, unanswered: dict[int, OpenCall]) -> None:
        for target, (call, turn) in self.calls.items():
            if target not in self.open:
                continue
            if target in self.early:
                seq, result = self.early[target]
                self._note("moved_result", seq, f"sent after its call, event {target}")
            else:
                text = self._no_result(unanswered.get(target))
                seq, result = target, ToolResult(error=text, call=target, name=call.name)
                self._note("unanswered_call", seq, text)
            turn.answers.append(Answer(seq, result, call))

    @property
    def _current(self) -> ModelTurn | None:
        """The latest model turn, if nothing was said after it."""
        return self.latest if self.turns and self.turns[-1] is self.latest else None

    def _new_model_turn(self) -> ModelTurn:
        self.turns.append(turn := ModelTurn([], []))
        self.awaited, self.latest = None, turn
        return turn

    def _reply(self, at: int, seq: int, reply: Reply) -> None:
        no_result_follows = self.repair and self.awaited is not None and self.awaited < at
        if (turn := self._current) is None or turn.answers or no_result_follows:
            turn = self._new_model_turn()
        before_prompt = self.opening is not None and 0 < seq < self.opening.seq
        stale = before_prompt or any(first < seq < last for first, last in self.erasures)
        turn.spoken.append(Spoken(seq, reply, [], stale))

    def _call(self, seq: int, event: ToolCall) -> None:
        if (turn := self._current) is None or turn.answers:
            turn = self._new_model_turn()
            turn.spoken.append(Spoken(seq, Reply(""), []))
        turn.spoken[-1].calls.append(call := Call(seq, event, event.id, event.name))
        self.calls[seq] = call, turn
        self.open.add(seq)
        self.awaited = max(self.awaited or 0, self.answered_at.get(seq, 0))

    def _result(self, seq: int, result: ToolResult) -> None:
        target = result.call or 0
        call, turn = self.calls.get(target, (None, None))
        if not self.repair:
            (self._current or self._new_model_turn()).answers.append(Answer(seq, result, call))
        elif turn is not None and target in self.open:
            self.open.remove(target)
            turn.answers.append(Answer(seq, result, call))
            if turn is not self._current:
                self._note("moved_result", seq, f"sent next to its call, event {target}")
            if target in self.due and turn is not self.latest:
                self.turns.append(Said(seq, notice(result)))
            elif target < self.last_damaged and self._current and self.awaited is None:
                # The model went on from a result that is lost, and is asked again with this one.
                self.turns.append(Said(seq, UserTurn(MISSING)))
        elif turn is None and target in self.call_seqs and target not in self.early:
            self.early[target] = (seq, result)
        else:
            self._note("orphan_result", seq, "it answers no open call, so it is sent as text")
            source = f" of {result.name}" if result.name else ""
            outcome = "Result" if result.error is None else "Error"
            text = f"[{outcome} from an earlier tool call{source}]\n{result.text}"
            self.turns.append(Said(seq, UserTurn(text, media=result.media)))

    def _no_result(self, call: OpenCall | None) -> str:
        may_have_run = call and (call.doubt or call.attempts)
        if self.version_1:
            doubted = may_have_run and call and call.doubt != "unguarded"
            return receipts_v1.MAY_HAVE_RUN if doubted else receipts_v1.NEVER_RAN
        if call and not may_have_run and (call.held or call.seq in self.due):
            return _HELD if call.held else _ALLOWED
        return MAY_HAVE_RUN if may_have_run else NEVER_RAN

    def _note(self, kind: str, seq: int, detail: str) -> None:
        self.repairs.append(Repair(kind, seq, detail))
