"""Reading rows straight from the pages of a file that SQLite cannot read.

Every leaf page is tried on its own, so no other page has to be intact. What comes out is
unchecked. The layout is that of https://www.sqlite.org/fileformat2.html.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from ..chain import Head, Row
from ..disk import beside
from .wal import USUAL_PAGE_SIZE, Bytes, commits, mapped

_OTHER_SIZES = {1: 65536} | {2**n: 2**n for n in range(9, 16) if 2**n != USUAL_PAGE_SIZE}
_TABLE_LEAF, _INDEX_LEAF, _INDEX_INTERIOR = 13, 10, 2
_FIXED_SIZES = (0, 1, 2, 3, 4, 6, 8, 8, 0, 0, 0, 0)
_GARBLED = (IndexError, ValueError)


class Cell(NamedTuple):
    """Where a record starts: in which file, at which page's offset, and how far into the page."""

    file: Bytes
    page: int
    offset: int


class Pages:
    """A database file and the commits in its WAL."""

    def __init__(self, database: Bytes, wal: Bytes = b"", size: int = USUAL_PAGE_SIZE) -> None:
        self._size = size
        stored = [(start // size + 1, (database, start)) for start in range(0, len(database), size)]
        versions = stored + [(number, (wal, start)) for number, start in commits(wal, size).pages]
        self._latest = dict(versions)
        self._newest_first = [place for _, place in reversed(versions)]

    def rows(self, *, oldest_first: bool = False) -> Iterator[tuple[int, Row, Cell]]:
        """Each version of each row of `events`, by default newest first, with its position."""
        for cell in self._cells(_TABLE_LEAF, oldest_first=oldest_first):
            try:
                yield *self.row(cell), cell
            except _GARBLED:
                continue

    def row(self, cell: Cell) -> tuple[int, Row]:
        position, values = self._record(cell)
        if len(values) != len(Row._fields) + 1:
            raise ValueError
        body = values[-1].encode() if isinstance(values[-1], str) else values[-1]
        return position, Row._make([*values[1:-1], body])

    def heads_and_users(self) -> tuple[list[Head], dict[str, str | None]]:
        """Each version of each row of `sessions`, and what their index says of their users."""
        heads, users = [], {}
        for cell in self._cells(_INDEX_LEAF, _INDEX_INTERIOR):
            try:
                values = self._record(cell)[1]
            except _GARBLED:
                continue
            match values:
                case [str(), _, _, int(), int(), int(), bytes(), int()]:
                    heads.append(Head(*values))
                case [str() | None as user, str(session)] if session not in users:
                    users[session] = user
        return heads, users

    def _cells(self, *kinds: int, oldest_first: bool = False) -> Iterator[Cell]:
        for file, page in self._newest_first[:: -1 if oldest_first else 1]:
            if file[page] not in kinds:
                continue
            start = page + (12 if file[page] == _INDEX_INTERIOR else 8)
            count = min(int.from_bytes(file[page + 3 : page + 5]), self._size // 6)
            for pointer in range(start, start + 2 * count, 2):
                if 8 <= (offset := int.from_bytes(file[pointer : pointer + 2])) < self._size:
                    yield Cell(file, page, offset)

    def _record(self, cell: Cell) -> tuple[int, list[Any]]:
        file, page, offset = cell
        kind, size, rowid = file[page], self._size, 0
        length, at = _varint(file, page + offset + 4 * (kind == _INDEX_INTERIOR))
        if kind == _TABLE_LEAF:
            rowid, at = _varint(file, at)
        most = size - 35 if kind == _TABLE_LEAF else (size - 12) * 64 // 255 - 23
        if length <= most:
            return rowid, _values(file[at : at + length])
        least = (size - 12) * 32 // 255 - 23
        local = least + (length - least) % (size - 4)
        local = local if local <= most else least
        first = int.from_bytes(file[at + local : at + local + 4])
        return rowid, _values(file[at : at + local] + self._overflow(first, length - local))

    def _overflow(self, number: int, length: int) -> bytes:
        parts: dict[int, bytes] = {}
        while len(parts) * (self._size - 4) < length:
            if number in parts or number not in self._latest:
                raise ValueError
            file, page = self._latest[number]
            parts[number] = file[page + 4 : page + self._size]
            number = int.from_bytes(file[page : page + 4])
        return b"".join(parts.values())[:length]


@contextmanager
def pages_of(path: Path) -> Iterator[Pages]:
    """Only for a file that nobody has open: closing it would drop this process's locks on it."""
    with mapped(path) as database, mapped(beside(path, "-wal")) as wal:
        pages = Pages(database, wal)
        # The header may be what is damaged, so another size has to prove itself.
        if (stated := int.from_bytes(database[16:18])) in _OTHER_SIZES:
            other = Pages(database, wal, _OTHER_SIZES[stated])
            pages = max(pages, other, key=lambda tried: sum(1 for _ in tried.rows()))
        yield pages


def _varint(data: Bytes, at: int) -> tuple[int, int]:
    value = 0
    for place in range(at, at + 8):
        value = value << 7 | data[place] & 0x7F
        if data[place] < 0x80:
            return value, place + 1
    # Nine bytes hold numbers beyond any size or position.
    raise ValueError


def _values(payload: bytes) -> list[Any]:
    end, at = _varint(payload, 0)
    values: list[Any] = []
    start = end
    while at < end:
        kind, at = _varint(payload, at)
        size = _FIXED_SIZES[kind] if kind < 12 else (kind - 12) // 2
        raw = payload[start : (start := start + size)]
        if kind >= 12:
            values.append(raw.decode() if kind % 2 else raw)
        elif kind in (8, 9):
            values.append(kind - 8)
        else:
            values.append(int.from_bytes(raw, signed=True) if kind else None)
    if start != len(payload):
        raise ValueError
    return values
