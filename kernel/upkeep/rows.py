"""Whole rows, for the work that needs salts and hashes as well as events."""

from collections.abc import Iterator

import msgspec

from ..errors import CorruptLog
from ..events import Erasure
from ..store import codec
from ..store.base import Store
from ..store.chain import END, GENESIS, Row, checksum, hash_after, header
from ..store.checking import LOST

PAGE = 256


def own_rows(
    store: Store, session: str, after: int = 0, upto: int = END, written: int = 0
) -> Iterator[tuple[int, Row]]:
    """A session's readable rows by seq. Past damage, it looks as far as seq `written`."""
    while after < upto:
        try:
            page = store.rows_of(session, after, upto, PAGE)
        except CorruptLog:
            yield from _one_by_one(store, session, after, min(after + PAGE, upto))
            after += PAGE
            if after >= written:
                return
            continue
        reached = after
        for position, row in page:
            if type(row.seq) is type(position) is int and reached < row.seq <= upto:
                reached = row.seq
                yield position, row
        if len(page) < PAGE or reached == after:
            return
        after = reached


def row_at(store: Store, session: str, seq: int) -> Row | None:
    return next((row for _, row in store.rows_of(session, seq - 1, seq, 1)), None)


def rechained(previous: bytes, row: Row) -> Row:
    """The row with its checksum made anew, and the hash that follows `previous`."""
    crc = checksum(header(*row[:9]), row.body or b"")
    return row._replace(hash=hash_after(previous, row), crc=crc)


def lost_row(session: str, seq: int, run: int, at: str, batch: int | None) -> Row:
    """Keeps the place of an event that is gone, since later ones name others by seq."""
    fields = session, seq, run, at, LOST, codec.VERSION, None, None, batch
    return Row(*fields, None, None, GENESIS, b"", 0, None)


def erased_by(row: Row) -> tuple[tuple[int, int], ...]:
    """The ranges of seq that a row says were erased, if it is an `Erasure`."""
    if row.tag != "erasure" or row.body is None:
        return ()
    try:
        event = codec.from_json(row.body)
    except msgspec.MsgspecError:
        return ()
    return event.ranges if isinstance(event, Erasure) else ()


def _one_by_one(store: Store, session: str, after: int, upto: int) -> Iterator[tuple[int, Row]]:
    for seq in range(after + 1, upto + 1):
        try:
            found = store.rows_of(session, seq - 1, seq, 1)
        except CorruptLog:
            continue
        yield from (pair for pair in found if pair[1].seq == seq and type(pair[0]) is int)
