"""The two ways in which the log keeps a history that a framework has changed.

A *rewrite* changes the session's history, because that is the framework's only copy, as with a
LangGraph thread. A history grows only at its end, so the adapter retracts it from the first change
on, and appends again the events that stay. Those are *restated*, and reports do not count them.

An *own history* leaves the session's history whole. It is a `State` that only its framework reads,
for what no other could use, such as the Agents SDK's encrypted compaction.
"""

from typing import Any, TypeGuard

from ..events import Event, State, Wire

# A key in a restated event's wire data: the number of the run in which it was first recorded.
RESTATES = "restates"
# Set beside it when a rewrite, and not time travel, put the event there. No run's status changes.
REWRITES = "rewrites"
# Set beside both on a message that nobody said, such as a framework's summary.
SUMMARY = "summary"
# The kind of a `State` that holds a framework's own history.
OWN_HISTORY = "own history"


def restated_run(event: Event) -> int | None:
    """The run in which this was first said or done. None if this is the first time."""
    run: int | None = mark_of(event, RESTATES)
    return run


def is_rewritten(event: Event) -> bool:
    return bool(mark_of(event, REWRITES))


def is_own_history(event: Event, framework: str | None = None) -> TypeGuard[State]:
    return (
        type(event) is State and event.kind == OWN_HISTORY and framework in (None, event.framework)
    )


def mark_of(event: Event, key: str) -> Any:
    """What an adapter put under this key in the event's wire data, or None."""
    wire: Wire | None = getattr(event, "wire", None)
    return wire.data.get(key) if wire and isinstance(wire.data, dict) else None
