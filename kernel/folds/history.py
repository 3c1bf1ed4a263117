"""Which records are in a session's history: what an undo hides, and what is no part of it.

A framework may change a history too, and the log keeps that in one of two ways.

A *rewrite* changes the session's history, because that is the framework's only copy, as with a
LangGraph thread. A history grows only at its end, so the adapter retracts it from the first change
on, and appends again the events that stay. Those are *restated*, and reports do not count them.

An *own history* leaves the session's history whole. It is a `State` that only its framework reads,
for what no other could use, such as the Agents SDK's encrypted compaction.
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from operator import attrgetter
from typing import Any, TypeGuard, TypeVar

from msgspec import Struct

from .. import events as e
from ..events import Event, Record, call_of, tag_of

_Records = TypeVar("_Records", list[Record], tuple[Record, ...])
_seq = attrgetter("seq")

# The format of the `Import` that a recovery or a restore writes.
RECOVERY = "recovery"
# A key in a restated event's wire data: the number of the run in which it was first recorded.
RESTATES = "restates"
# Set beside it when a rewrite, and not time travel, put the event there. No run's status changes.
REWRITES = "rewrites"
# Set beside both on a message that nobody said, such as a framework's summary.
SUMMARY = "summary"
# The kind of a `State` that holds a framework's own history.
OWN_HISTORY = "own history"

_CONVERSATION = {"user", "reply", "tool_call", "tool_started", "tool_result", "failure", "done"}
# These make earlier open calls uncertain, which no undo can change.
_DOUBTS = {"import", "fork", "damaged"}


def is_undo(event: Event) -> TypeGuard[e.Retraction]:
    """Whether it takes back part of the history. Other retractions withdraw a note."""
    return type(event) is e.Retraction and event.scope is None


def is_from_a_file(event: Event) -> bool:
    """Whether it follows imported events. A recovery or a restore writes an `Import` too."""
    return type(event) is e.Import and event.format != RECOVERY


def hides_at(undo: e.Retraction, seq: int, call: int | None) -> bool:
    """Whether an undo hides the event at `seq`, which belongs to `call` if that is set."""
    # Undoing a run does not reopen an earlier run's call that was answered during it.
    spared = undo.run is not None and call is not None and call < undo.first
    return undo.first <= seq <= undo.last and not spared


def hides(undo: e.Retraction, record: Record) -> bool:
    return hides_at(undo, record.seq, call_of(record.event)) and tag_of(record.event) not in _DOUBTS


def visible(newest_first: Iterable[Record], later: Iterable[Record] = ()) -> Iterator[Record]:
    """The records that no undo hides, be it among them or among the `later` records."""
    undos = [record.event for record in later if is_undo(record.event)]
    for record in newest_first:
        if is_undo(record.event):
            undos.append(record.event)
            continue
        undos = undos and [undo for undo in undos if undo.first <= record.seq]
        if not (undos and any(hides(undo, record) for undo in undos)):
            yield record


def voids(event: Event, summary: e.Summary) -> bool:
    """Whether it takes back any part of what a summary stands for."""
    return is_undo(event) and event.first <= summary.upto


def outdates(event: Event) -> bool:
    """Whether a model's answer is out of date if this came after its context was built."""
    return is_undo(event) or tag_of(event) in ("user", "reply", "erasure")


def is_history(event: Event) -> bool:
    """Whether it is part of the conversation, or bears on the calls in it."""
    if type(event) is e.Decision:
        return event.scope is None
    if type(event) is e.Instructions:
        return event.inline
    if type(event) is e.ToolResult:
        return not event.late
    return (tag := tag_of(event)) in _CONVERSATION or tag in _DOUBTS


class History(Struct):
    """The history among the visible records that were added, with one result for each call.

    What happens inside a tool is left out, unless it is `nested`.
    """

    nested: bool = False
    records: list[Record] = []
    inside_tools: set[int] = set()
    answered: set[int] = set()

    def followed_by(self, records: Iterable[Record]) -> "History":
        kept, inside_tools, answered = [*self.records], {*self.inside_tools}, {*self.answered}
        for record in records:
            event = record.event
            kind = type(event)
            if kind is not e.UserTurn and kind is not e.Reply:
                if not is_history(event):
                    continue
                if (call := call_of(event)) is not None:
                    tag = tag_of(event)
                    if tag == "tool_call" and not self.nested:
                        inside_tools.add(record.seq)
                        continue
                    if call in inside_tools or (tag == "tool_result" and call in answered):
                        continue
                    if tag == "tool_result":
                        answered.add(call)
            kept.append(record)
        return History(self.nested, kept, inside_tools, answered)


def history(records: Iterable[Record], *, nested: bool = False) -> list[Record]:
    return History(nested).followed_by(records).records


def since(records: _Records, after: int) -> _Records:
    """Of records in order, those after seq `after`."""
    return records[bisect_right(records, after, key=_seq) :]


def runs(newest_first: Iterable[Record]) -> Iterator[list[Record]]:
    """Runs, newest first, each in order from its user turn. Last comes what precedes them all."""
    run = []
    for record in newest_first:
        run.append(record)
        if tag_of(record.event) == "user":
            yield run[::-1]
            run = []
    if run:
        yield run[::-1]


def last_run(records: list[Record]) -> list[Record]:
    """The records from the last user turn on; all of them if there is none."""
    return next(runs(reversed(records)), [])


def undo_of(newest_first: Iterable[Record], first: int, last: int) -> e.Retraction:
    """The event that takes back seq `first` through `last`, noting the run that is left current."""
    turns = (record for record in newest_first if tag_of(record.event) == "user")
    current = next(turns, None)
    if current is None or not first <= current.seq <= last:
        return e.Retraction(first, last)
    before = None if first <= 1 else next((turn for turn in turns if turn.seq < first), None)
    return e.Retraction(first, last, run=before.run if before else 0)


def restated_run(event: Event) -> int | None:
    """The run in which this was first said or done. None if this is the first time."""
    run: int | None = mark_of(event, RESTATES)
    return run


def is_rewritten(event: Event) -> bool:
    return bool(mark_of(event, REWRITES))


def is_own_history(event: Event, framework: str | None = None) -> TypeGuard[e.State]:
    return (
        type(event) is e.State
        and event.kind == OWN_HISTORY
        and framework in (None, event.framework)
    )


def mark_of(event: Event, key: str) -> Any:
    """What an adapter put under this key in the event's wire data, or None."""
    wire: e.Wire | None = getattr(event, "wire", None)
    return wire.data.get(key) if wire and isinstance(wire.data, dict) else None
