"""Whole rows, for the work that needs salts and hashes as well as events."""

from collections.abc import Iterator

import msgspec

from ..errors import CorruptLog
from ..events import Erasure
from ..store import codec
from ..store.base import Store
from ..store.chain import END, Row, checksum, content_digest, header, next_hash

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


def is_readable(row: Row) -> bool:
    """Whether a row has the shape, and the checksum, of one that was written."""
    if row.body is None:
        shaped = type(row.digest) is bytes and row.salt is None and row.key is None
    else:
        shaped = type(row.body) is type(row.salt) is bytes and row.digest is None
    return (
        shaped
        and type(row.hash) is bytes
        and type(row.seq) is int
        and (row.key is None or type(row.key) is str)
        and row.crc == checksum(header(*row[:9]), row.body or b"")
    )


def digest_of(row: Row) -> bytes:
    return row.digest or content_digest(row.salt or b"", row.body or b"", row.key)


def hash_after(previous: bytes, row: Row) -> bytes:
    """The hash that a readable row should have."""
    return next_hash(previous, digest_of(row), header(*row[:9]))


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
