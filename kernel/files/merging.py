"""Adding a conversation to the log: all of it, its new part, or nothing.

What is known is found by comparing with the session's events. A stored digest would be quicker,
but would outlive an erasure and let its content be guessed.
"""

from collections.abc import Iterable, Iterator
from itertools import count, islice

from ..characters import UNSTORABLE
from ..errors import Conflict
from ..events import (
    Custom,
    Damaged,
    Erased,
    Event,
    Import,
    Instructions,
    Record,
    Reply,
    ToolCall,
    ToolResult,
    UserTurn,
    tag_of,
)
from ..inputs import MAX_NAME, RESERVED
from ..journal.journal import Journal
from ..journal.stream import Stream
from ..journal.view import View
from ..redaction.masking import redact
from .conversation import Conversation, Item

_PART_EVENTS = 1000
_PART_SIZE = 1 << 21


def alternatives(name: str) -> Iterator[str]:
    """The name, then those to try when it is taken."""
    yield name
    yield from (f"{name[: MAX_NAME - 10]}~{number}" for number in count(2))


def session_id(name: str) -> str:
    """The nearest to `name` that a session can be called."""
    name = UNSTORABLE.sub("_", name)[:MAX_NAME]
    return name.replace(":", "_", 1) if name.startswith(RESERVED) else name


def merge(
    journal: Journal,
    conversation: Conversation,
    names: Iterable[str],
    user: str | None,
    source: str,
) -> tuple[str, int]:
    """Put it under the first name that is free or holds its start. Gives that, and events added."""
    added = 0
    for name in names:
        while True:
            head = journal.store.head(name)
            if head and (head.parent or user not in (None, head.user)):
                break
            stream, seen = Stream(journal, name, user), head.seq if head else 0
            known = _known(stream, seen, conversation.items) if head else 0
            if known is None:
                break
            try:
                for part in _parts(islice(conversation.items, known, None)):
                    seen = _append(
                        stream, seen, part, Import(source, conversation.format, len(part))
                    )
                    added += len(part) + 1
            except Conflict:
                continue
            return name, added
    raise AssertionError("the names never run out")


def _append(stream: Stream, seen: int, part: list[Item], mark: Import) -> int:
    def decide(view: View) -> list[Event]:
        if view.seq != seen and (not seen or any(view.read(seen, topic="import"))):
            raise Conflict("Another import came first.")
        return [*(item.event for item in part), mark]

    return stream.transact(decide, at=[*(item.at for item in part), None])[-1].seq


def _parts(items: Iterable[Item]) -> Iterator[list[Item]]:
    """Transactions of bounded size. They end between runs if they can, or else between rounds.

    Each depends only on where it starts, so an import that is resumed cuts at the same places.
    """
    part: list[Item] = []
    size = 0
    for item in items:
        fullness = max(len(part) / _PART_EVENTS, size / _PART_SIZE)
        if fullness >= 1 and fullness >= _reluctance(part[-1].event, item.event):
            yield part
            part, size = [], 0
        part.append(item)
        size += item.size
    if part:
        yield part


def _reluctance(before: Event, after: Event) -> int:
    if isinstance(after, UserTurn | Custom) or (isinstance(after, ToolCall) and after.direct):
        return 1
    return 2 if isinstance(after, Reply) and not isinstance(before, ToolCall) else 8


def _known(stream: Stream, upto: int, items: Iterable[Item]) -> int | None:
    """How many of the items the session has, or None if it is another conversation."""
    events = (item.event for item in items)
    known, seen, hidden = 0, False, False
    event = next(events, None)
    for stored, ends_part in _imported(stream, upto):
        if event is None:
            break
        if isinstance(stored, Erased | Damaged):
            hidden = True
            if isinstance(stored, Erased) and stored.tag != tag_of(event):
                return None
        elif _gist(stored) == _gist(event) or _gist(stored) == _gist(redact(event)):
            seen = seen or not isinstance(event, Instructions)
        elif ends_part and _was_unfinished(stored, event):
            # A call has one result, so that is not added again. Anything else is, whole.
            if not isinstance(stored, ToolResult):
                continue
        else:
            return None
        known, event = known + 1, next(events, None)
    # When nothing is left to compare, to call it the same could lose a conversation.
    return known if seen or (known and not hidden) else None


def _was_unfinished(stored: Event, event: Event) -> bool:
    """Whether the file once ended in the middle of what it now holds whole."""
    match stored, event:
        case Reply(text=""), _:
            return True
        case ToolResult(origin=str()), ToolResult(origin=str()):
            return event.text.startswith(stored.text)
        case Custom(data={"time": was, "text": str(begun)}), Custom(
            data={"time": at, "text": text}
        ):
            return bool(was == at and text.startswith(begun))
    return False


def _imported(stream: Stream, upto: int) -> Iterator[tuple[Event, bool]]:
    """The events that imports added, without those appended between, and which ends a part."""
    for mark in stream.read(upto=upto, topic="import"):
        seq = mark.seq - 1 - _entries(stream, mark)
        for record in stream.read(seq, mark.seq - 1):
            yield from ((Damaged(), False) for _ in range(seq + 1, record.seq))
            seq = record.seq
            yield record.event, seq == mark.seq - 1
        yield from ((Damaged(), False) for _ in range(seq + 1, mark.seq))


def _entries(stream: Stream, mark: Record) -> int:
    if isinstance(mark.event, Import):
        return mark.event.entries
    # An erased mark still says how many events were appended with it.
    ((_, row),) = stream.journal.store.rows_of(mark.session, mark.seq - 1, mark.seq, 1)
    return (row.batch or 1) - 1


def _gist(event: Event) -> object:
    """What was said or done, apart from the format and the place that it came from."""
    match event:
        case UserTurn() | Reply():
            return type(event), event.text, event.media
        case Instructions():
            return Instructions, event.text
        case ToolCall():
            return ToolCall, event.name, event.arguments, event.id
        case ToolResult():
            return ToolResult, event.output, event.error, event.id
    return event
