"""Reading a session's latest items, and taking them back."""

from typing import Any

from msgspec.structs import replace

from ... import view
from ...events import Event, Instructions, Record, Retraction, ToolCall, ToolResult, Wire
from ...folds.restating import RESTATES
from ...formats.responses import NAME
from ...session import Session
from .items import grouped, to_events, to_items


def latest(chat: Session, limit: int | None) -> list[Any]:
    if limit == 0:
        return []
    if limit is None or limit < 0:
        return to_items(_tail(chat, None))
    return to_items(_tail(chat, limit))[-limit:]


def pop(chat: Session) -> Any:
    popped: list[Any] = [None]

    def decide(last: int) -> list[Event]:
        found = [(group, items) for group, items in grouped(_tail(chat, 1)) if items]
        if not found:
            popped[0] = None
            return []
        group, items = found[-1]
        popped[0], first, final = items[-1], group[0], group[-1]
        if view.tag_of(first.event) == "user":
            return [view.retract(chat, first.seq, last)]
        if len(items) > 1 and len(group) > 1 and to_items(group[:-1]) == items[:-1]:
            return [Retraction(final.seq, final.seq)]
        rest = [_restated(event, first.run) for event in to_events(items[:-1])]
        return [Retraction(first.seq, final.seq), *rest]

    chat._transact(decide)
    return popped[0]


def clear(chat: Session) -> None:
    chat._transact(lambda last: [view.retract(chat, 1, last)] if latest(chat, 1) else [])


def _restated(event: Event, run: int) -> Event:
    wire: Wire = event.wire  # type: ignore[attr-defined]
    return replace(event, wire=Wire(wire.format, {**wire.data, RESTATES: run}))


def _tail(chat: Session, count: int | None) -> list[Record]:
    """Enough of the history's end for `count` whole items, read in ever longer stretches."""
    head = chat._head()
    if head is None:
        return []
    span = head.seq if count is None else 4 * count + 8
    while True:
        after = max(head.seq - span, 0)
        taken = [
            record.event
            for record in chat._read(after, head.seq, topic="retraction")
            if isinstance(record.event, Retraction) and record.event.scope is None
        ]
        cleared = max((one.last for one in taken if one.first == 1), default=0)
        stretch = chat._read(max(after, cleared), head.seq, backward=True)
        records = _as_items(list(view._not_retracted(stretch))[::-1])
        if after <= cleared:
            return records
        while records and isinstance(records[0].event, ToolCall):
            del records[0]
        if _suffices(records, count or 0):
            return records
        span *= 4


def _suffices(records: list[Record], count: int) -> bool:
    """Results are named by their calls, so those must be in the stretch too."""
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
    standing = {record.seq for record in view._history(records, nested=False)}
    return [record for record in records if record.seq in standing or _was_an_item(record.event)]


def _was_an_item(event: Event) -> bool:
    if not isinstance(event, Instructions | ToolResult) or getattr(event, "late", False):
        return False
    wire = event.wire
    return wire is not None and wire.format == NAME and isinstance(wire.data.get("form"), dict)
