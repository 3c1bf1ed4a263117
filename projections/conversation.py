"""A session's history, in any provider's format or as text.

Records put in the order that every provider wants: each call followed by one result.
"""

from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from typing import Any, TypeVar

from msgspec import Struct

from kernel import receipts_v1 as first_release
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
from kernel.folds.calls import OpenCall, calls_in, meaning
from kernel.formats.media import mention
from kernel.formats.payloads import as_text
from kernel.formats.providers import render
from kernel.formats.turns import ERASED, Answer, Call, ModelTurn, Said, Spoken, Turn
from kernel.formats.turns import Repair as Repair
from kernel.log import Session, stream_of
from kernel.redaction.masking import redact_record

_C = TypeVar("_C", bound="Conversation")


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
            if isinstance(event, UserTurn | ToolResult):
                return True
            if isinstance(event, Reply) and meaning(event.stop).goes_on:
                return True
            if isinstance(event, Reply) and event.text.strip():
                return False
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
    arranged = arrange(list(records), repair=True, version=version)
    if arranged.opening:
        yield arranged.opening.event
    for turn in arranged.turns:
        if isinstance(turn, Said):
            yield turn.event
            continue
        for spoken in turn.spoken:
            yield spoken.event
            yield from (call.event for call in spoken.calls)
        yield from (answer.event for answer in turn.answers)


def history(chat: Session, *, upto: int | None = None) -> Conversation:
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


NEVER_RAN = "This call never ran, so it has no result."
MAY_HAVE_RUN = (
    "This call may have run, but no result was recorded. Check its effect before repeating it."
)
MISSING = "[Part of the conversation is missing here: its record is damaged.]"
_HELD = "This call is waiting for a person's approval. Do not ask for it again."
_ALLOWED = "A person has approved this call, and it is about to run. Do not ask for it again."
_LONGEST_NOTICE = 2000


class Arrangement(Struct):
    opening: Said | None
    turns: list[Turn]
    repairs: list[Repair]


def arrange(records: Sequence[Record], *, repair: bool, version: int) -> Arrangement:
    """Without `repair`, everything stays where it was recorded and nothing is added.

    Repairs are worded as they were for receipts of this `version`.
    """
    arranger = _Arranger(records, repair, version)
    for at, record in enumerate(records):
        arranger.add(at, record.seq, _stand_in(record.event))
    return arranger.finish()


def notice(result: ToolResult) -> UserTurn:
    """Tells of a call that ran after later replies. The user has yet to hear of it."""
    text = result.text[:_LONGEST_NOTICE] + "…" * (len(result.text) > _LONGEST_NOTICE)
    call = f"The earlier call to {result.name}" if result.name else "An earlier call"
    outcome = "result" if result.error is None else "error"
    return UserTurn(f"[{call} was approved, and has ended with this {outcome}]\n{text}")


def _stand_in(event: Event) -> Event:
    if not isinstance(event, Erased):
        return event
    match event.tag:
        case "user":
            return UserTurn(ERASED)
        case "reply":
            return Reply(ERASED)
        case "tool_result" if event.call is not None:
            return ToolResult(ERASED, call=event.call)
    return event


class _Arranger:
    def __init__(self, records: Sequence[Record], repair: bool, version: int) -> None:
        self.records, self.repair, self.version = records, repair, version
        self.done = Arrangement(None, [], [])
        self.calls: dict[int, tuple[Call, ModelTurn]] = {}
        self.open: dict[int, Call] = {}
        self.early: dict[int, tuple[int, ToolResult]] = {}
        self.call_seqs: set[int] = set()
        self.answered_at: dict[int, int] = {}
        # Where the last result of the latest model turn's calls is; None while it has no call.
        self.awaited: int | None = None
        # Replies before this seq were written before the prompt changed.
        self.prompt_seq = 0
        self.erasures: list[tuple[int, int]] = []
        self.due: set[int] = set()
        self.latest: ModelTurn | None = None
        self.last_damaged = 0
        for at, record in enumerate(records):
            event = record.event
            if isinstance(event, ToolCall):
                self.call_seqs.add(record.seq)
            elif isinstance(event, ToolResult) and event.call is not None:
                self.answered_at.setdefault(event.call, at)
            elif isinstance(event, Decision) and event.due and version != first_release.VERSION:
                self.due.add(event.target)
            elif isinstance(event, Erasure) and event.ranges:
                self.erasures.append((min(event.ranges)[0], record.seq))

    def add(self, at: int, seq: int, event: Event) -> None:
        if isinstance(event, UserTurn):
            self.done.turns.append(Said(seq, event))
        elif isinstance(event, Reply):
            self._reply(at, seq, event)
        elif isinstance(event, ToolCall):
            self._call(seq, event)
        elif isinstance(event, ToolResult):
            self._result(seq, event)
        elif isinstance(event, Instructions) and event.inline:
            self.done.turns.append(Said(seq, event))
        elif isinstance(event, Instructions):
            self.done.opening, self.prompt_seq = Said(seq, event), seq
        elif isinstance(event, Damaged) and self.repair and self.version != first_release.VERSION:
            self._note("damaged", seq, "it cannot be read, so a notice is sent in its place")
            self.done.turns.append(Said(seq, UserTurn(MISSING)))
            self.last_damaged = seq

    def _last_model_turn(self) -> ModelTurn | None:
        last = self.done.turns[-1] if self.done.turns else None
        return last if isinstance(last, ModelTurn) else None

    def _ends_on_a_reply(self) -> bool:
        return self._last_model_turn() is not None and self.awaited is None

    def _new_model_turn(self) -> ModelTurn:
        self.done.turns.append(turn := ModelTurn([], []))
        self.awaited, self.latest = None, turn
        return turn

    def _reply(self, at: int, seq: int, reply: Reply) -> None:
        turn = self._last_model_turn()
        over = self.repair and self.awaited is not None and self.awaited < at
        if turn is None or turn.answers or over:
            turn = self._new_model_turn()
        stale = 0 < seq < self.prompt_seq or any(a < seq < b for a, b in self.erasures)
        turn.spoken.append(Spoken(seq, reply, [], stale))

    def _call(self, seq: int, event: ToolCall) -> None:
        turn = self._last_model_turn()
        if turn is None or turn.answers:
            turn = self._new_model_turn()
            turn.spoken.append(Spoken(seq, Reply(""), []))
        call = Call(seq, event, event.id, event.name)
        turn.spoken[-1].calls.append(call)
        self.calls[seq], self.open[seq] = (call, turn), call
        self.awaited = max(self.awaited or 0, self.answered_at.get(seq, 0))

    def _result(self, seq: int, result: ToolResult) -> None:
        target = result.call or 0
        call, turn = self.calls.get(target, (None, None))
        if not self.repair:
            last = self._last_model_turn() or self._new_model_turn()
            last.answers.append(Answer(seq, result, call))
        elif turn is not None and target in self.open:
            del self.open[target]
            turn.answers.append(Answer(seq, result, call))
            if turn is not self._last_model_turn():
                self._note("moved_result", seq, f"sent next to its call, event {target}")
            if target in self.due and turn is not self.latest:
                self.done.turns.append(Said(seq, notice(result)))
            elif target < self.last_damaged and self._ends_on_a_reply():
                # The model went on from a result that is lost, and is asked again with this one.
                self.done.turns.append(Said(seq, UserTurn(MISSING)))
        elif turn is None and target in self.call_seqs and target not in self.early:
            self.early[target] = (seq, result)
        else:
            self._note("orphan_result", seq, "it answers no open call, so it is sent as text")
            source = f" of {result.name}" if result.name else ""
            outcome = "Result" if result.error is None else "Error"
            text = f"[{outcome} from an earlier tool call{source}]\n{result.text}"
            self.done.turns.append(Said(seq, UserTurn(text, media=result.media)))

    def finish(self) -> Arrangement:
        if not (self.repair and self.open):
            return self.done
        unanswered = calls_in(self.records)
        for target, call in self.open.items():
            if target in self.early:
                seq, result = self.early[target]
                self._note("moved_result", seq, f"sent after its call, event {target}")
            else:
                text = self._no_result(unanswered.get(target))
                seq, result = target, ToolResult(error=text, call=target, name=call.name)
                self._note("unanswered_call", seq, text)
            self.calls[target][1].answers.append(Answer(seq, result, call))
        return self.done

    def _no_result(self, call: OpenCall | None) -> str:
        may_have_run = call and (call.doubt or call.attempts)
        if self.version == first_release.VERSION:
            doubted = may_have_run and call and call.doubt != "unguarded"
            return first_release.MAY_HAVE_RUN if doubted else first_release.NEVER_RAN
        if call and not may_have_run and (call.held or call.seq in self.due):
            return _HELD if call.held else _ALLOWED
        return MAY_HAVE_RUN if may_have_run else NEVER_RAN

    def _note(self, kind: str, seq: int, detail: str) -> None:
        self.done.repairs.append(Repair(kind, seq, detail))
