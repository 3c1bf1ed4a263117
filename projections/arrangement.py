"""Records put in the order that every provider wants: each call followed by one result."""

from collections.abc import Sequence

from msgspec import Struct

from kernel.events import (
    Damaged,
    Erased,
    Erasure,
    Event,
    Import,
    Instructions,
    Record,
    Reply,
    ToolCall,
    ToolResult,
    ToolStarted,
    UserTurn,
)
from kernel.formats.turns import Answer, Call, Repair, Said, Spoken, Step, Turn

ERASED = "[erased]"
NEVER_RAN = "This call never ran, so it has no result."
MAY_HAVE_RUN = (
    "This call may have run, but no result was recorded. Check its effect before repeating it."
)


class Arrangement(Struct):
    opening: Said | None
    turns: list[Turn]
    repairs: list[Repair]


def arrange(records: Sequence[Record], *, repair: bool) -> Arrangement:
    """Without `repair`, everything stays where it was recorded and nothing is added."""
    arranger = _Arranger(records, repair)
    for at, record in enumerate(records):
        arranger.add(at, record.seq, _stand_in(record.event))
    return arranger.finish()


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
        case "tool_started" if event.call is not None:
            return ToolStarted(event.call)
    return event


class _Arranger:
    def __init__(self, records: Sequence[Record], repair: bool) -> None:
        self.repair = repair
        self.done = Arrangement(None, [], [])
        self.calls: dict[int, tuple[Call, Step]] = {}
        self.open: dict[int, Call] = {}
        self.uncertain: set[int] = set()
        self.early: dict[int, tuple[int, ToolResult]] = {}
        self.call_seqs: set[int] = set()
        self.answered_at: dict[int, int] = {}
        # Replies up to this seq were written before the prompt changed.
        self.prompt_seq = 0
        self.erasures: list[tuple[int, int]] = []
        for at, record in enumerate(records):
            event = record.event
            if isinstance(event, ToolCall):
                self.call_seqs.add(record.seq)
            elif isinstance(event, ToolResult) and event.call is not None:
                self.answered_at.setdefault(event.call, at)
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
        elif isinstance(event, ToolStarted):
            self.uncertain.add(event.call)
        elif isinstance(event, Import | Damaged):
            self.uncertain.update(self.open)

    def _last_step(self) -> Step | None:
        last = self.done.turns[-1] if self.done.turns else None
        return last if isinstance(last, Step) else None

    def _new_step(self) -> Step:
        self.done.turns.append(step := Step([], []))
        return step

    def _reply(self, at: int, seq: int, reply: Reply) -> None:
        step = self._last_step()
        if step is None or step.answers or self._is_over(step, at):
            step = self._new_step()
        stale = 0 < seq < self.prompt_seq or any(a < seq < b for a, b in self.erasures)
        step.spoken.append(Spoken(seq, reply, [], stale))

    def _is_over(self, step: Step, at: int) -> bool:
        """Whether the step has calls, and no result of theirs is still to come."""
        calls = step.calls if self.repair else []
        return bool(calls) and all(self.answered_at.get(call.seq, -1) < at for call in calls)

    def _call(self, seq: int, event: ToolCall) -> None:
        step = self._last_step()
        if step is None or step.answers:
            step = self._new_step()
            step.spoken.append(Spoken(seq, Reply(""), []))
        call = Call(seq, event, event.id, event.name)
        step.spoken[-1].calls.append(call)
        self.calls[seq], self.open[seq] = (call, step), call

    def _result(self, seq: int, result: ToolResult) -> None:
        target = result.call or 0
        call, step = self.calls.get(target, (None, None))
        if not self.repair:
            (self._last_step() or self._new_step()).answers.append(Answer(seq, result, call))
        elif step is not None and target in self.open:
            del self.open[target]
            step.answers.append(Answer(seq, result, call))
            if step is not self._last_step():
                self._note("moved_result", seq, f"sent next to its call, event {target}")
        elif step is None and target in self.call_seqs and target not in self.early:
            self.early[target] = (seq, result)
        else:
            self._note("orphan_result", seq, "it answers no open call, so it is sent as text")
            source = f" of {result.name}" if result.name else ""
            outcome = "Result" if result.error is None else "Error"
            text = f"[{outcome} from an earlier tool call{source}]\n{result.text}"
            self.done.turns.append(Said(seq, UserTurn(text, media=result.media)))

    def finish(self) -> Arrangement:
        for target, call in self.open.items() if self.repair else ():
            if target in self.early:
                seq, result = self.early[target]
                self._note("moved_result", seq, f"sent after its call, event {target}")
            else:
                text = MAY_HAVE_RUN if target in self.uncertain else NEVER_RAN
                seq, result = target, ToolResult(error=text, call=target, name=call.name)
                self._note("unanswered_call", seq, text)
            self.calls[target][1].answers.append(Answer(seq, result, call))
        return self.done

    def _note(self, kind: str, seq: int, detail: str) -> None:
        self.done.repairs.append(Repair(kind, seq, detail))
