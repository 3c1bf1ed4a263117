"""A run's life: the current run of a session, its status, and its open calls.

docs/tools.md says the same in words.
"""

from collections.abc import Iterable
from typing import Literal, TypeAlias

from msgspec import Struct, field
from msgspec.structs import replace

from ..events import Damaged, Decision, Event, Record, call_of, tag_of
from .calls import Calls, OpenCall, meaning
from .history import is_history

Status: TypeAlias = Literal["completed", "failed", "unfinished"]


class SessionState(Struct):
    """The run numbered `run`, whose user turn is at seq `turn`. Both are 0 before the first.

    `stepped` is the seq of the last event that bore on its status, and `spoken` that of its last
    user turn, reply or `Done`. `replied` says that the model has had the last word, and
    `cut_short` that this was not a whole reply. `allowed` holds the seqs of earlier runs' open
    calls that a person has allowed during this one, and `due` those of them that the run waits
    for. `gap` is the seq of damage that no record has followed yet.
    """

    turn: int = 0
    run: int = 0
    status: Status = "unfinished"
    stepped: int = 0
    spoken: int = 0
    replied: bool = False
    cut_short: bool = False
    calls: Calls = field(default_factory=Calls)
    allowed: frozenset[int] = frozenset()
    due: frozenset[int] = frozenset()
    gap: int = 0

    @property
    def unanswered(self) -> list[OpenCall]:
        """The open calls that the model would see: not erased, and not made inside a tool."""
        return [call for call in self.calls.open.values() if call.made and call.parent is None]

    @property
    def awaits_results(self) -> bool:
        calls = self.calls.open
        return bool(self.due or (calls and not all(call.aside for call in calls.values())))

    @property
    def awaits_approval(self) -> bool:
        """Whether a call is held. Such a run needs no worker, even if its last one died."""
        return any(call.held for call in self.calls.open.values())

    @property
    def done(self) -> bool:
        """Whether there is nothing more to ask the model."""
        return self.replied and not self.awaits_results

    @property
    def answer(self) -> int:
        """The seq of the whole reply, or the `Done`, that completed the run. 0 if none has."""
        return self.spoken if self.status == "completed" and not self.cut_short else 0


def fold(records: Iterable[Record], state: SessionState | None = None) -> SessionState:
    """The state after these visible records. The one that is given is not changed."""
    state = replace(state, calls=state.calls.copy()) if state else SessionState()
    for record in records:
        state = state_after(state, record)
    return state


def state_after(state: SessionState, record: Record) -> SessionState:
    """One step of `fold`. Unlike that, it may change the state that it is given."""
    event = record.event
    if (tag := tag_of(event)) == "user":
        return SessionState(record.seq, record.run, stepped=record.seq, spoken=record.seq)
    if type(event) is Damaged:
        state.gap = state.gap or record.seq
    elif state.gap:
        if _begins_lost_run(state, record, tag):
            # With its question gone, the model has nothing to answer until a result comes.
            state = SessionState(state.gap, record.run, spoken=state.gap, replied=True)
            state.calls.after_damage = True
        state.gap = 0
    if tag in ("reply", "tool_call") or is_history(event):
        _step(state, record, tag)
    return state


def fails(status: Status, failure: Event) -> bool:
    """Whether a `Failure` fails a run with this status. A completed one stands, as a rule."""
    return status != "completed" or getattr(failure, "overrules", False)


def _begins_lost_run(state: SessionState, record: Record, tag: str) -> bool:
    """Whether the damage just before this record took a user turn."""
    # What an undo has spared has the number of the undone run.
    spared = tag in ("import", "fork") or (call_of(record.event) or state.gap) < state.gap
    return record.run > state.run and not spared


def _step(state: SessionState, record: Record, tag: str) -> None:
    event, calls = record.event, state.calls
    seq = call_of(event) if tag in ("tool_result", "decision") else None
    before = calls.open.get(seq) if seq else None
    calls.add(record)
    match tag:
        case "reply":
            stop = meaning(getattr(event, "stop", None))
            state.spoken, state.replied = record.seq, not stop.goes_on
            state.cut_short = stop.fault is not None
            state.status = "failed" if stop.failed else "completed" if state.done else "unfinished"
        case "done":
            state.spoken, state.replied, state.cut_short = record.seq, True, False
            state.status = "completed" if state.done else state.status
        case "failure":
            state.status = "failed" if fails(state.status, event) else state.status
        case "tool_call":
            if (opened := calls.open.get(record.seq)) and opened.aside:
                return
            state.status, state.replied = "unfinished", False
        case "tool_result":
            answers_nothing = seq is None or seq >= record.seq
            is_step = not before.aside if before else answers_nothing or seq in state.due
            if state.allowed or state.due:
                state.allowed, state.due = state.allowed - {seq}, state.due - {seq}
            if not is_step:
                return
            state.status, state.replied = "unfinished", False
        case "decision":
            assert type(event) is Decision
            if event.allow and 0 < event.target < state.turn:
                state.allowed |= {event.target}
            if event.due and event.target < state.turn:
                state.due |= {event.target}
            elif not (before and before.aside and not calls.open[before.seq].aside):
                return  # Unless it has made an ordinary call of one that its reply had stopped.
            state.status = "unfinished"
        case _:
            return
    state.stepped = record.seq
