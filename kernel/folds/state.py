"""A session's working state: its current run, that run's status, and its open calls."""

from collections.abc import Iterable
from typing import Literal, TypeAlias

from msgspec import Struct, field
from msgspec.structs import replace

from ..events import Decision, Event, Record, call_of, tag_of
from .calls import Calls, OpenCall
from .history import is_history
from .stops import meaning

Status: TypeAlias = Literal["completed", "failed", "unfinished"]


class SessionState(Struct):
    """The run numbered `run`, whose user turn is at seq `turn`. Both are 0 before the first.

    `spoken` is the seq of its last user turn or reply. `allowed` holds the seqs of earlier runs'
    calls that a person has allowed during this one.
    """

    turn: int = 0
    run: int = 0
    status: Status = "unfinished"
    spoken: int = 0
    calls: Calls = field(default_factory=Calls)
    allowed: frozenset[int] = frozenset()

    @property
    def unanswered(self) -> list[OpenCall]:
        """The open calls that the model would see: not erased, and not made inside a tool."""
        return [call for call in self.calls.open.values() if call.made and call.parent is None]


def fold(records: Iterable[Record], state: SessionState | None = None) -> SessionState:
    """The state after these visible records. The one that is given is not changed."""
    state = replace(state, calls=state.calls.copy()) if state else SessionState()
    for record in records:
        event = record.event
        if (tag := tag_of(event)) == "user":
            state = SessionState(record.seq, record.run, spoken=record.seq)
        elif is_history(event):
            if _is_step(state, record, tag):
                calls_open = tag == "reply" and bool(state.unanswered)
                state.status = status_after(state.status, event, calls_open)
            if tag == "reply":
                state.spoken = record.seq
            elif type(event) is Decision and event.allow and 0 < event.target < state.turn:
                state.allowed |= {event.target}
            state.calls.add(record)
    return state


def status_after(status: Status, event: Event, calls_open: bool) -> Status:
    """The status of a run after one more of its steps."""
    match tag_of(event):
        case "reply":
            stop = meaning(getattr(event, "stop", None))
            if stop.failed:
                return "failed"
            return "unfinished" if stop.goes_on or calls_open else "completed"
        case "failure":
            return "failed"
        case "user" | "tool_call" | "tool_result":
            return "unfinished"
    return status


def _is_step(state: SessionState, record: Record, tag: str) -> bool:
    """False for what happens inside a tool, and for a call's second result."""
    seq = call_of(record.event)
    if seq is None:
        return True
    if tag != "tool_result":
        return False
    call = state.calls.open.get(seq)
    return call.parent is None if call else not state.turn < seq < record.seq
