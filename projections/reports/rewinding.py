"""The steps of the fold that return to an earlier run: fork, undo, and restating.

They count nothing, since all of it was counted when it first happened.
"""

from kernel import events as e
from kernel.events import Record, tag_of
from kernel.folds.calls import open_calls
from kernel.folds.history import is_rewritten, is_undo, restated_run
from kernel.folds.state import fold as fold_state
from kernel.journal.stream import Stream
from kernel.redaction.masking import redact_record

from ..stored import escape
from .state import (
    Fold,
    Run,
    SessionState,
    advance,
    count_repeat,
    leave,
    take_back,
    wait_for,
)
from .tables import micros, tag_lines


def fork(fold: Fold, state: SessionState, record: Record) -> None:
    # It is not the first record when a fork is reported alone, with the shared past as its own.
    if state.events == 1:
        state.base, state.highest = record.seq - 1, record.run
        go_back(fold, state, record)


def retract(fold: Fold, state: SessionState, record: Record, taken: e.Retraction) -> None:
    if is_undo(taken) and taken.rewrite:
        # The run goes on, even if its own turn has left the history.
        gone = range(taken.first, taken.last + 1)
        state.number, state.repeats = record.run, {}
        state.open = {seq for seq in state.open if seq not in gone}
        state.waiting = {seq: call for seq, call in state.waiting.items() if seq not in gone}
    elif is_undo(taken):
        first, last = (min(max(seq, 0), record.seq) for seq in (taken.first, taken.last))
        fold.changes.undone.append((record.session, first, last))
        go_back(fold, state, record)


def go_back(fold: Fold, state: SessionState, record: Record) -> None:
    """Go on from the run that is current at `record`, as the log shows it to stand."""
    before = fold.views.get(record.session)
    view = (
        before.moved_to(record.seq)
        if before
        else Stream(fold.journal, record.session).at(record.seq)
    )
    fold.views[record.session] = view
    turns = (r for r in view.backward() if tag_of(r.event) == "user" and r.run <= record.run)
    turn = next(map(redact_record, turns), None)
    if record.run != state.number:
        _enter(fold, state, record, (turn and restated_run(turn.event)) or record.run, turn)
    after = turn.seq - 1 if turn else 0
    steps = list(map(redact_record, view.history(after, nested=True)))
    pending = {call.seq for call in open_calls(steps)}
    state.waiting, state.repeats, state.stop = {}, {}, None
    for step in steps:
        if isinstance(step.event, e.ToolCall):
            count_repeat(state, step.event)
            if step.seq in pending:
                wait_for(state, step, step.event, micros(step.at))
    if not isinstance(record.event, e.Retraction | e.Fork):
        # Only the run numbers still tell of an undo that is erased or damaged.
        steps = [step for step in steps if step.run == record.run]
    working = fold_state(steps)
    state.open = {*working.due, *(seq for seq, c in working.calls.open.items() if not c.aside)}
    state.run.status, state.run.answer = working.status, 0
    if working.status == "completed":
        advance(state, working.spoken, next(r.event for r in steps if r.seq == working.spoken))


def restate(fold: Fold, state: SessionState, record: Record, first_in: int) -> None:
    """Follow an event that was first recorded in run `first_in`, was retracted, and is back."""
    event = record.event
    if isinstance(event, e.UserTurn):
        _enter(fold, state, record, first_in, record)
        state.run.seq, state.run.undone = record.seq, 0
        state.open, state.repeats = set(), {}
    if not is_rewritten(event):
        advance(state, record.seq, event)
    if isinstance(event, e.ToolCall):
        same = (first_in, escape(event.name))
        first = next((s for s, call in state.left.items() if (call.run, call.tool) == same), 0)
        take_back(fold, state, first)
        count_repeat(state, event)
        wait_for(state, record, event, micros(record.at))
    elif isinstance(event, e.ToolResult) and event.call:
        state.open.discard(event.call)
        state.waiting.pop(event.call, None)
        take_back(fold, state, event.call)


def _enter(
    fold: Fold, state: SessionState, record: Record, number: int, turn: Record | None
) -> None:
    leave(fold, state)
    key = (record.session, number)
    run = fold.changes.runs.get(key) or fold.find_run(*key)
    if run is None:
        at, tags = micros(record.at), getattr(turn and turn.event, "tags", None) or {}
        run = Run(*key, at, record.position, turn.seq if turn else 0, at, shared=1)
        run.tags = tag_lines(tags)
    if number:
        fold.changes.runs[key] = run
    state.run, state.number, state.highest = run, record.run, max(state.highest, record.run, number)
