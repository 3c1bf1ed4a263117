"""Which of a session's events came from imports, and which it recorded itself."""

from collections.abc import Iterable, Iterator
from hashlib import sha256
from itertools import islice

from ..events import (
    Damaged,
    Erased,
    Event,
    Import,
    Record,
    Reply,
    ToolCall,
    ToolResult,
    UserTurn,
    tag_of,
)
from ..folds.alignment import SENT, fingerprint
from ..journal.stream import Stream
from ..runs import run as keys
from ..store.base import row_at
from ..store.chain import END
from .transcripts import Item, Transcript

_OPENINGS = [f"import {number}" for number in range(256)]


def imported(stream: Stream, upto: int) -> Iterator[tuple[int, Event, bool]]:
    """The events that imports added, without those between: seq, event, and if it ends a part."""
    for part in _parts(stream, upto):
        seq = part.start - 1
        for record in stream.read(seq, part.stop - 1):
            yield from ((lost, Damaged(), False) for lost in range(seq + 1, record.seq))
            seq = record.seq
            yield seq, record.event, seq == part.stop - 1
        yield from ((lost, Damaged(), False) for lost in range(seq + 1, part.stop))


def opening_key(items: Iterable[Item]) -> str | None:
    """The key of a first import, by which an erased session is told from another of its name.

    An erasure keeps a digest of each key. This one has 256 values, so it gives away one byte.
    """
    texts = (item.event.text for item in items if isinstance(item.event, UserTurn | Reply))
    if len(opening := list(islice(filter(None, texts), 2))) < 2:
        return None
    return _OPENINGS[sha256(ascii(opening).encode()).digest()[0]]


def is_erased(stream: Stream) -> bool:
    """Whether imports added to the session, and none of that is left."""
    kinds = (type(event) for _, event, _ in imported(stream, END))
    if (first := next(kinds, None)) is None:
        # Of a session that came and went after a backup, a restore keeps only the erasure.
        return (record := stream.record(1)) is not None and tag_of(record.event) == "erasure"
    return first is Erased and all(kind is Erased for kind in kinds)


def held_before_erasure(stream: Stream, conversation: Transcript) -> bool:
    """Whether a wholly erased session was this conversation, as far as can still be told."""
    # An agent tool's file is named by an id of its own.
    if conversation.grows:
        return True
    gone = keys.erased(stream.now())
    if known := [key for key in _OPENINGS if keys.digest(stream.id, key) in gone]:
        return opening_key(conversation.items) in known
    had = (tag_of(event) for _, event, _ in imported(stream, END))
    has = (tag_of(item.event) for item in conversation.items if item.live)
    steps = (filter(("user", "reply", "tool_call").__contains__, tags) for tags in (had, has))
    return all(was == now for was, now in zip(*steps, strict=False))


def without_own_runs(items: Iterable[Item], stream: Stream, upto: int) -> Iterator[Item]:
    """The items less the runs that the session recorded itself, as an export of it has them.

    Such a run is at the same place in both, with the same words and calls.
    """
    own, place, run = _own_runs(stream, upto), -1, list[Item]()

    def unless_own() -> list[Item]:
        return [] if run and _outline(item.event for item in run) == own[place] else run

    for item in items:
        if isinstance(item.event, UserTurn):
            yield from unless_own()
            place, run = place + 1, []
        if place in own:
            run.append(item)
        else:
            yield item
    yield from unless_own()


def _own_runs(stream: Stream, upto: int) -> dict[int, int]:
    """The outline of each run that no import began, by its place in the history."""
    parts = list(_parts(stream, upto))
    if not parts or upto == sum(len(part) + 1 for part in parts):
        return {}
    outlines: list[int | None] = []
    run: list[Event] = []
    for record in stream.at(upto).backward():
        if (tag := tag_of(record.event)) in SENT:
            run.append(record.event)
        if tag == "user":
            is_own = not any(record.seq in part for part in parts)
            outlines.append(_outline(reversed(run)) if is_own else None)
            run = []
    return {place: one for place, one in enumerate(reversed(outlines)) if one is not None}


def _outline(run: Iterable[Event]) -> int:
    """A hash of what no export changes. Ids and the spelling of arguments and results may."""
    kept = [
        event.name if isinstance(event, ToolCall) else fingerprint(event)
        for event in run
        if not isinstance(event, ToolResult) and not (isinstance(event, Reply) and not event.text)
    ]
    return hash(tuple(kept))


def _parts(stream: Stream, upto: int) -> Iterator[range]:
    """The seqs of each batch that an import appended. Its mark follows it."""
    for mark in stream.read(upto=upto, topic="import"):
        yield range(mark.seq - _entries(stream, mark), mark.seq)


def _entries(stream: Stream, mark: Record) -> int:
    if isinstance(mark.event, Import):
        return mark.event.entries
    # An erased mark still says how many events were appended with it.
    row = row_at(stream.journal.store, mark.session, mark.seq)
    return row.batch - 1 if row and row.batch else 0
