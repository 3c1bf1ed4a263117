"""What a captured request held: a `Request` lists it as the changes from the one before."""

from collections.abc import Iterable, Sequence
from typing import Any

from msgspec.structs import replace

from ..events import Item, Record, Reply, Request, Resent, ToolCall, ToolResult, UserTurn
from .alignment import as_ranges
from .pairing import link

# The tags of the events that a model is sent.
SENT = frozenset({"system", "user", "reply", "tool_call", "tool_result"})
# Stands for a part of a request whose record is erased or damaged, or was never stored.
LOST = 0
# Ends a message that was too large for the log.
CLIPPED = "\n[clipped: too large for the log]"


def seq_of(item: Item) -> int:
    return item.seq if isinstance(item, Resent) else abs(item)


def items_after(before: Sequence[Item], record: Record) -> list[Item]:
    """The items of the request in `record`, given those of the session's request before it."""
    if not isinstance(record.event, Request):
        return [LOST]
    items: list[Item] = []
    for part in record.event.items:
        if isinstance(part, tuple):
            copied = before[part[0] : part[1]]
            items += [*copied, *[LOST] * (part[1] - part[0] - len(copied))]
        else:
            items.append(part)
    return items


def items_of(requests: Iterable[Record]) -> list[Item]:
    """The items of the last of a session's requests."""
    items: list[Item] = []
    for record in requests:
        items = items_after(items, record)
    return items


def changes(before: Sequence[Item], items: Sequence[Item]) -> tuple[Item | tuple[int, int], ...]:
    """`items`, with a range in place of each stretch that `before` has too."""
    # A `Resent` may hold a dict, so it goes by its `repr`.
    old, new = ([i if type(i) is int else repr(i) for i in each] for each in (before, items))
    by_key = dict(zip(new, items, strict=True))
    parts = as_ranges(old, new)
    return tuple((p.start, p.stop) if isinstance(p, range) else by_key[p] for p in parts)


def renumbered(records: Sequence[Record]) -> list[Record]:
    """A request's records numbered from 1, with each result tied to its call by id and order."""
    events = link([record.event for record in records], 0, iter(()))
    pairs = enumerate(zip(records, events, strict=True), 1)
    return [replace(record, seq=at, event=event) for at, (record, event) in pairs]


def as_sent(event: Any, resent: Resent | None = None) -> Any:
    """An event with only what a request can hold of it, or with its content in another form."""
    match event:
        case ToolResult() if resent:
            return ToolResult(
                event.text, id=resent.id, name=resent.name, media=event.media, wire=resent.wire
            )
        case ToolResult():
            return replace(event, call=None, duration=None, error_type=None, traceback=None)
        case ToolCall():
            event = ToolCall(event.name, event.arguments, (resent or event).id, wire=event.wire)
        case Reply():
            reasoning = None if resent else event.reasoning
            event = Reply(event.text, reasoning, media=event.media, wire=event.wire)
        case UserTurn():
            event = replace(event, tags=None)
    return replace(event, wire=resent.wire) if resent else event
