"""Records put in the order that every provider wants: each call followed by one result."""

from collections.abc import Sequence

from msgspec import Struct

from kernel import first_release
from kernel.events import (
    Damaged,
    Decision,
    Erased,
    Erasure,
    Event,
    Instructions,
    Record,
    Reply,
    ToolCall,
    ToolResult,
    UserTurn,
)
from kernel.folds.calls import OpenCall, calls_in
from kernel.formats.turns import ERASED, Answer, Call, ModelTurn, Repair, Said, Spoken, Turn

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
