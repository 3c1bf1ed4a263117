"""Reading a session's latest items, and taking them back or replacing them."""

from typing import Any

from ...errors import LimitExceeded
from ...events import (
    Event,
    Instructions,
    Record,
    Retraction,
    State,
    ToolCall,
    ToolResult,
    tag_of,
)
from ...folds.history import history, is_undo, visible
from ...folds.rewrites import OWN_HISTORY, RESTATES, is_own_history
from ...formats.responses import NAME
from ...journal.stream import Stream
from ...journal.view import View
from ...runs.equal_calls import CLEARED
from .items import FRAMEWORK, grouped, marked, to_events, to_items


def latest(stream: Stream, limit: int | None) -> list[Any]:
    if limit == 0:
        return []
    count = None if limit is None or limit < 0 else limit
    compacted, records = _tail(stream, count)
    return [*compacted, *to_items(records)][-(count or 0) :]


def compact(stream: Stream, items: list[Any]) -> bool:
    """Store `items` as the SDK's own history so far. False if they would not come back whole."""
    state = State(FRAMEWORK, OWN_HISTORY, items)
    try:
        stored = getattr(stream.encode([state])[0][0], "data", [])
    except LimitExceeded:
        return False
    # Redaction can take a stretch of cipher text for a key.
    if [i.get("encrypted_content") for i in stored] != [i.get("encrypted_content") for i in items]:
        return False
    stream.append(state)
    return True


def pop(stream: Stream) -> Any:
    popped = None

    def decide(view: View) -> list[Event]:
        nonlocal popped
        compacted, records = _tail(stream, 1)
        found = [(group, items) for group, items in grouped(records) if items]
        if not found:
            popped = compacted[-1] if compacted else None
            return [State(FRAMEWORK, OWN_HISTORY, compacted[:-1])] if compacted else []
        group, items = found[-1]
        popped, first, final = items[-1], group[0], group[-1]
        if tag_of(first.event) == "user":
            return [view.undo_of(first.seq, view.seq)]
        if len(items) > 1 and len(group) > 1 and to_items(group[:-1]) == items[:-1]:
            return [Retraction(final.seq, final.seq)]
        rest = [marked(event, {RESTATES: first.run}) for event in to_events(items[:-1])]
        return [Retraction(first.seq, final.seq), *rest]

    stream.transact(decide)
    return popped


def clear(stream: Stream) -> None:
    def decide(view: View) -> list[Event]:
        return [CLEARED, view.undo_of(1, view.seq + 1)] if latest(stream, 1) else []

    stream.transact(decide)


def _tail(stream: Stream, count: int | None) -> tuple[list[Any], list[Record]]:
    """What a compaction left, and enough of the records after it for `count` whole items."""
    head = stream.head()
    if head is None:
        return [], []
    span = head.seq if count is None else 4 * count + 8
    while True:
        after = max(head.seq - span, 0)
        taken = [
            record.event
            for record in stream.read(after, head.seq, topic="retraction")
            if is_undo(record.event)
        ]
        cleared = max((one.last for one in taken if one.first == 1), default=0)
        stretch = stream.read(max(after, cleared), head.seq, backward=True)
        newest_first: list[Record] = []
        # An older release may have erased an event, and left the compaction that repeats it.
        erased = False
        for record in visible(stretch):
            if is_own_history(record.event, FRAMEWORK) and not erased:
                return record.event.data, _as_items(newest_first[::-1])
            erased |= tag_of(record.event) == "erasure"
            newest_first.append(record)
        records = _as_items(newest_first[::-1])
        if after <= cleared:
            return [], records
        while records and isinstance(records[0].event, ToolCall):
            del records[0]
        if _suffices(records, count or 0):
            return [], records
        span *= 4


def _suffices(records: list[Record], count: int) -> bool:
    """Whether the records give `count` items, and hold the call of each result among those."""
    for group, items in reversed(list(grouped(records))):
        result = group[0].event
        if isinstance(result, ToolResult) and result.call and result.call < records[0].seq:
            return False
        if (count := count - len(items)) <= 0:
            return True
    return False


def _as_items(records: list[Record]) -> list[Record]:
    """The history, and what came as an item though the history leaves it out.

    That is a second result for one call, or a system item that an import made the instructions.
    """
    shown = {record.seq for record in history(records)}
    return [record for record in records if record.seq in shown or _was_an_item(record.event)]


def _was_an_item(event: Event) -> bool:
    if not isinstance(event, Instructions | ToolResult) or getattr(event, "late", False):
        return False
    wire = event.wire
    return wire is not None and wire.format == NAME and isinstance(wire.data.get("form"), dict)
