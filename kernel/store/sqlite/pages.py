"""A database file and its WAL as plain bytes, for what SQLite cannot do with them.

That is to read rows and commits past damage, and to zero the bytes that pages do not use. The
layout is that of https://www.sqlite.org/fileformat2.html.
"""

import mmap
import os
import struct
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from io import FileIO
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from ..chain import Head, Row
from ..disk import beside

Bytes: TypeAlias = bytes | mmap.mmap

# An overflow page begins with a page's number. From here on, that could pass for a kind of page.
MOST_PAGES = 2**25

_USUAL_SIZE = 4096
_OTHER_SIZES = {1: 65536} | {2**n: 2**n for n in range(9, 16) if 2**n != _USUAL_SIZE}
_TABLE_LEAF, _TABLE_INTERIOR, _INDEX_LEAF, _INDEX_INTERIOR = 13, 5, 10, 2
_HEADER_SIZES = {_TABLE_LEAF: 8, _INDEX_LEAF: 8, _TABLE_INTERIOR: 12, _INDEX_INTERIOR: 12}
_FIXED_SIZES = (0, 1, 2, 3, 4, 6, 8, 8, 0, 0, 0, 0)
_GARBLED = (IndexError, ValueError)
# SQLite's locks are in the page at this offset, which holds nothing and Windows lets nobody read.
_LOCKS = 2**30
_WAL_HEADER, _FRAME_HEADER = 32, 24
_BYTE_ORDERS = {bytes.fromhex("377f0682"): "<", bytes.fromhex("377f0683"): ">"}


class Cell(NamedTuple):
    """Where a record starts: in which file, at which page's offset, and how far into the page."""

    file: Bytes
    page: int
    offset: int


class Pages:
    """A file and the commits in its WAL. Each page is read on its own, and nothing is checked."""

    def __init__(self, database: Bytes, wal: Bytes = b"", size: int = _USUAL_SIZE) -> None:
        self._size = size
        stored = [(start // size + 1, (database, start)) for start in range(0, len(database), size)]
        versions = stored + [(number, (wal, start)) for number, start in commits(wal, size).pages]
        self._latest = dict(versions)
        self._newest_first = [place for _, place in reversed(versions)]

    def rows(self, *, oldest_first: bool = False) -> Iterator[tuple[int, Row, Cell]]:
        """Each version of each row of `events`, by default newest first, with its position."""
        for cell in self._cells(_TABLE_LEAF, oldest_first=oldest_first):
            with suppress(*_GARBLED):
                yield *self.row(cell), cell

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
            with suppress(*_GARBLED):
                match values := self._record(cell)[1]:
                    case [str(), _, _, int(), int(), int(), bytes(), int()]:
                        heads.append(Head(*values))
                    case [str() | None as user, str(session)] if session not in users:
                        users[session] = user
        return heads, users

    def _cells(self, *kinds: int, oldest_first: bool = False) -> Iterator[Cell]:
        for file, page in self._newest_first[:: -1 if oldest_first else 1]:
            if file[page] not in kinds:
                continue
            start = page + _HEADER_SIZES[file[page]]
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
        # A record that is longer than `most` keeps its first `local` bytes in this page.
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


class Commits(NamedTuple):
    """Each committed page's number and offset, oldest first, and whether SQLite stops short."""

    pages: list[tuple[int, int]]
    broken: bool


@contextmanager
def mapped(path: Path) -> Iterator[Bytes]:
    """A file's bytes without reading them in. One that is not there has none."""
    with ExitStack() as stack:
        content: Bytes = b""
        with suppress(FileNotFoundError), path.open("rb") as file:
            if os.fstat(file.fileno()).st_size:
                content = stack.enter_context(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        yield content


def commits(wal: Bytes, page_size: int = _USUAL_SIZE) -> Commits:
    """Reads past a bad frame, where SQLite would take the WAL to end and say nothing.

    After one, a crash leaves at most one good commit in a row. More than that is damage.
    """
    step = _FRAME_HEADER + page_size
    if len(wal) < _WAL_HEADER + step:
        return Commits([], False)
    order, previous = _BYTE_ORDERS.get(wal[:4], ""), wal[24:_WAL_HEADER]
    whole = bool(order) and _checksum(order, bytes(8), wal[:24]) == previous
    order = order if whole else "="
    # Frames with another salt are left over from before the last checkpoint.
    salt = wal[16:24] if whole else wal[_WAL_HEADER + 8 : _WAL_HEADER + 16]
    pages: list[tuple[int, int]] = []
    kept, in_a_row, broken = 0, 0, False
    for start in range(_WAL_HEADER, len(wal) - step + 1, step):
        number, commit, its_salt, stated = struct.unpack_from(">II8s8s", wal, start)
        content = start + _FRAME_HEADER
        good = its_salt == salt
        if good:
            pages.append((number, content))
            summed = wal[start : start + 8] + wal[content : start + step]
            good = _checksum(order, previous, summed) == stated
        previous = stated
        if not good:
            whole, in_a_row = False, 0
        elif commit:
            in_a_row += 1
            if whole or in_a_row > 1:
                kept, broken = len(pages), not whole
    return Commits(pages[:kept], broken)


def page_numbers(wal: Bytes, page_size: int) -> Iterator[int]:
    """Of every frame, unchecked."""
    for start in range(_WAL_HEADER, len(wal), _FRAME_HEADER + page_size):
        yield int.from_bytes(wal[start : start + 4])


def _checksum(order: str, previous: bytes, data: bytes) -> bytes:
    first, second = struct.unpack(">II", previous)
    for even, odd in struct.iter_unpack(f"{order}II", data):
        first = (first + even + second) & 0xFFFFFFFF
        second = (second + odd + first) & 0xFFFFFFFF
    return struct.pack(">II", first, second)


def zero_unused(file: FileIO, size: int, numbers: Iterable[int]) -> None:
    """Clear the old copies of rows in these pages. No checkpoint may write to the file meanwhile.

    `secure_delete` zeroes a row that is deleted, but a page that is rebalanced keeps copies of the
    rows that moved. `VACUUM` would clear those too, and stop every writer until it is done. SQLite
    never reads these bytes, so it can have the file open, and a write that is cut short is safe.
    """
    for number in numbers:
        # The first page has only the schema.
        if (offset := (number - 1) * size) <= 0 or offset == _LOCKS:
            continue
        file.seek(offset)
        page = file.read(size)
        if len(page) == size and page[0] in _HEADER_SIZES:
            for start, end in _unused(page):
                if page.count(0, start, end) < end - start:
                    file.seek(offset + start)
                    file.write(bytes(end - start))


def _unused(page: bytes) -> Iterator[tuple[int, int]]:
    """The gap before a b-tree page's cells, and the free blocks among them.

    A damaged header may point at rows that a recovery could save, so no cell may begin in either.
    """
    block, count, content = struct.unpack_from(">HHH", page, 1)
    header, content = _HEADER_SIZES[page[0]], content or 65536
    if not header + 2 * count <= content <= len(page):
        return
    cells = struct.unpack_from(f">{count}H", page, header)
    if min(cells, default=len(page)) < content:
        return
    yield header + 2 * count, content
    end = content
    while end <= block <= len(page) - 4:
        following, length = struct.unpack_from(">HH", page, block)
        end = block + max(length, 4)
        if end > len(page) or any(block <= cell < end for cell in cells):
            return
        yield block + 4, end
        block = following
