"""From records to runs, calls, tokens and failures: the definition of what the reports count."""

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from kernel import events as e
from kernel import receipts_v1 as first_release
from kernel.events import Record, tag_of
from kernel.folds.calls import meaning
from kernel.folds.history import is_from_a_file, is_history, restated_run
from kernel.folds.state import reopens, status_after
from kernel.inputs import MAX_NAME, MAX_SCORE
from kernel.journal.stream import Stream
from kernel.runs.workers import CRASHED

from ..stored import escape
from . import rewinding
from .filters import Kind
from .metering import checksum, meter
from .patterns import message, pattern, result_message
from .state import (
    CRASH,
    Call,
    Fold,
    Run,
    SessionState,
    advance,
    count_repeat,
    fault,
    leave,
    place,
    take_back,
    wait_for,
)
from .tables import micros, score_text, tag_lines

_ERASED = "(erased)"
_LOOP = 3
# What stops a handler when its client goes away: in asyncio, in a generator that streams the
# answer, and in web frameworks.
_HANG_UPS = {
    *("CancelledError", "GeneratorExit"),
    *("ClientDisconnect", "ClientDisconnected", "WebSocketDisconnect"),
}
# Written about a conversation, perhaps long after it, so they do not show that it is active.
_AFTERWARDS = {"erasure", "score", "import", "child", "parent"}
_NEVER = -(2**62)


def begin(record: Record) -> SessionState:
    """The state of a session before its first record."""
    at = micros(record.at)
    return SessionState(Run(record.session, 0, at, record.position, 0, at), at, _NEVER)


def step(fold: Fold, state: SessionState, record: Record) -> None:
    at, event = micros(record.at), first_release.as_meant(record.event)
    fold.changes.events += 1
    state.events += 1
    tag = tag_of(event)
    if at > state.last_at and tag not in _AFTERWARDS:
        state.last_at = at
    if at < state.first_at:
        state.first_at = at
    if state.erased is not False and tag in ("user", "reply", "tool_call"):
        state.erased = type(event) is e.Erased
    if type(event) is e.Erased:
        event = _stand_in(event)
    if getattr(event, "wire", None) and type(first_in := restated_run(event)) is int:
        rewinding.restate(fold, state, record, first_in)
        return
    kind = type(event)
    # A run begins with its number and not with its user turn, which damage may have taken.
    if record.run != state.number and kind is not e.Retraction and kind is not e.Fork:
        if record.run > state.highest:
            _begin_run(fold, state, record, at)
        else:
            rewinding.go_back(fold, state, record)
    if state.stop and kind is not e.ToolCall and is_history(event):
        state.stop = None
    if handle := _HANDLERS.get(kind):
        handle(fold, state, record, event, at)
    state.previous_at = at


def _begin_run(fold: Fold, state: SessionState, record: Record, at: int) -> None:
    if state.waiting:
        leave(fold, state)
    state.run = run = Run(record.session, record.run, at, record.position, record.seq, at)
    state.asked, state.reply = None, (0, 0)
    if type(turn := record.event) is e.UserTurn:
        state.asked = checksum(turn.text)
        run.tags = tag_lines(turn.tags) if turn.tags else ""
    state.number = state.highest = record.run
    state.runs += 1
    state.open.clear()
    state.repeats.clear()
    fold.changes.runs[record.session, record.run] = run


def _reply(fold: Fold, state: SessionState, record: Record, reply: e.Reply, at: int) -> None:
    run = state.run
    run.last_at = at
    advance(state, record.seq, reply)
    state.stop, state.reply = reply.stop, (at, record.position)
    if why := meaning(reply.stop).fault:
        run.hung_up = 0
        kind: Kind = "run_failed" if run.status == "failed" else "cut_off"
        _report(fold, state, record, kind, None, why)
    state.model = escape(reply.model) if reply.model else None
    meter(fold, state, run, record, reply, at)


def _done(fold: Fold, state: SessionState, record: Record, done: e.Done, at: int) -> None:
    state.run.last_at = at
    advance(state, record.seq, done)


def _call(fold: Fold, state: SessionState, record: Record, call: e.ToolCall, at: int) -> None:
    run, tool = state.run, escape(call.name)
    run.tool_calls += 1
    if early := record.seq in state.early:
        state.early.remove(record.seq)
    else:
        wait_for(state, record, call, at)
    if early or record.seq in state.open:
        advance(state, record.seq, call)
        run.last_at = at
    model, reply = (None, (0, 0)) if call.direct else (state.model, state.reply)
    row = (at, record.position, run.session, run.run, *reply, model, tool, None)
    fold.changes.calls[record.position] = row
    erased = call is not record.event
    if run.run and not erased and count_repeat(state, call) == _LOOP:
        why = "called three times in a run with the same arguments"
        _report(fold, state, record, "loop", tool, why)


def _result(fold: Fold, state: SessionState, record: Record, result: e.ToolResult, at: int) -> None:
    if result.late:
        return
    run, seq = state.run, result.call or 0
    state.tended.discard(seq)
    call = state.waiting.pop(seq, None) or take_back(fold, state, seq)
    tool = call.tool if call else _tool_of_stray(fold, state, record, result)
    if call and result.duration is not None and seq > state.base:
        _time(fold, call, result.duration)
    if seq in state.open or result.call is None or seq >= record.seq:
        state.open.discard(seq)
        advance(state, record.seq, result)
        run.last_at = at
    if tool is None:
        return
    if fold.is_error is None:
        failed: object = result.failed
    else:
        failed = result is record.event and fold.is_error(replace(result, name=tool))
    if failed:
        run.tool_errors += 1
        line = result_message(result)
        _report(fold, state, record, "tool_error", tool, pattern(line), line, result.origin)


def _tool_of_stray(
    fold: Fold, state: SessionState, record: Record, result: e.ToolResult
) -> str | None:
    """The tool of a result that no call waits for. None if it is a call's second result."""
    name, seq = result.name or "(unknown)", result.call
    if seq is None or not 0 < seq < 2**63:
        return escape(name)
    found = Stream(fold.journal, record.session).record(seq)
    call = found.event if found and tag_of(found.event) == "tool_call" else None
    if seq > record.seq:
        state.early.add(seq)
    elif call is not None and seq > state.base:
        return None
    return escape(getattr(call, "name", name))


def _time(fold: Fold, call: Call, duration: float) -> None:
    if run := fold.run(call.session, call.run):
        run.tool_time = (run.tool_time or 0) + duration
    if row := fold.changes.calls.get(call.position):
        fold.changes.calls[call.position] = (*row[:-1], duration)
    else:
        fold.changes.durations.append((call, duration))


def _failure(fold: Fold, state: SessionState, record: Record, failure: e.Failure, at: int) -> None:
    advance(state, record.seq, failure)
    if state.run.status != "failed":
        return
    state.run.last_at = at
    leave(fold, state)
    _failed(fold, state.run, record, failure)


def _failed(fold: Fold, run: Run, record: Record, failure: e.Failure) -> None:
    run.hung_up = int((failure.error_type or "").rpartition(".")[2] in _HANG_UPS)
    kind: Kind = "hung_up" if run.hung_up else "run_failed"
    kind = "limit_exceeded" if failure.error_type == "LimitExceeded" else kind
    line = message(failure.error, failure.error_type)
    fold.changes.faults.append(fault(place(record, run.run), kind, None, pattern(line), line))


def _decision(fold: Fold, state: SessionState, record: Record, made: e.Decision, at: int) -> None:
    call = state.waiting.get(made.target) or state.left.get(made.target)
    if call and not made.scope:
        state.tended.add(made.target)
    # Allowing a call of a stopped reply makes it an ordinary one.
    stopped = call and made.target > state.run.seq and not (call.nested or call.direct)
    allowed = made.allow and not made.scope and stopped and made.target not in state.open
    if allowed or reopens(made, state.run.seq):
        state.open.add(made.target)
        advance(state, record.seq, made)


def _claim(fold: Fold, state: SessionState, record: Record, claim: e.ToolStarted, at: int) -> None:
    if claim.call in state.waiting or claim.call in state.left:
        state.tended.add(claim.call)


def _import(fold: Fold, state: SessionState, record: Record, made: e.Import, at: int) -> None:
    if not is_from_a_file(made):
        state.tended.update(state.waiting)
    leave(fold, state)


def _retraction(
    fold: Fold, state: SessionState, record: Record, undo: e.Retraction, at: int
) -> None:
    if undo.scope is None:
        state.tended = {seq for seq in state.tended if not undo.first <= seq <= undo.last}
    rewinding.retract(fold, state, record, undo)


def _state(fold: Fold, state: SessionState, record: Record, said: e.State, at: int) -> None:
    if said == CRASHED:
        # The worker died after the event before this one, however much later that was noticed.
        where = replace(place(record, state.run.run), at=state.previous_at)
        fold.changes.faults.append(fault(where, "crashed", None, CRASH))


def _late(fold: Fold, state: SessionState, record: Record, late: e.Late, at: int) -> None:
    # An imported branch may have been abandoned before the first run.
    if (run := fold.run(record.session, late.run) if late.run else state.run) is None:
        return
    meter(fold, state, run, record, late.reply, at)
    if (failure := late.failure) and status_after(run.status, failure, False) == "failed":
        run.status, run.answer = "failed", 0
        _failed(fold, run, record, failure)


def _score(fold: Fold, state: SessionState, record: Record, score: e.Score, at: int) -> None:
    if not 0 < score.run <= state.highest:
        return
    key = record.session, score.run
    run = fold.run(*key)
    if run is None or (run.shared and run.last_at == run.at):
        # It is counted elsewhere: in the session that was forked, or under its first number.
        earlier = Stream(fold.journal, record.session).read(upto=record.seq, backward=True)
        turns = (r for r in earlier if r.run == score.run and tag_of(r.event) == "user")
        if turn := next(turns, None):
            key = turn.session, restated_run(turn.event) or turn.run
    value = score.value
    number = None if isinstance(value, str) or abs(value) > MAX_SCORE else float(value)
    fold.changes.scores[*key, escape(score.name[:MAX_NAME])] = score_text(value), number


def _summary(fold: Fold, state: SessionState, record: Record, made: e.Summary, at: int) -> None:
    meter(fold, state, state.run, record, made.reply, at)


def _report(
    fold: Fold,
    state: SessionState,
    record: Record,
    kind: Kind,
    tool: str | None,
    pattern: str,
    line: str | None = None,
    origin: str | None = None,
) -> None:
    fold.changes.faults.append(
        fault(place(record, state.run.run), kind, tool, pattern, line, origin)
    )


_HANDLERS: dict[type[e.Event], Callable[[Fold, SessionState, Record, Any, int], None]] = {
    e.Reply: _reply,
    e.ToolCall: _call,
    e.ToolResult: _result,
    e.Failure: _failure,
    e.Decision: _decision,
    e.Late: _late,
    e.Done: _done,
    e.Summary: _summary,
    e.Score: _score,
    e.ToolStarted: _claim,
    e.State: _state,
    e.Import: _import,
    e.Fork: lambda fold, state, record, *_: rewinding.fork(fold, state, record),
    e.Retraction: _retraction,
}


def _stand_in(erased: e.Erased) -> e.Event:
    """An erased event still counts as what it was."""
    match erased.tag:
        case "reply":
            return e.Reply("")
        case "late":
            return e.Late(0)
        case "summary":
            return e.Summary("", 0)
        case "tool_call":
            return e.ToolCall(_ERASED, {}, parent=erased.call)
        case "tool_result":
            return e.ToolResult(call=erased.call)
        case "failure":
            return e.Failure(_ERASED)
        case "done":
            return e.Done()
        case "import":
            return e.Import(_ERASED, _ERASED)
        case "fork":
            return e.Fork(_ERASED, 0)
    return erased
