"""Reading a WAL past damage, where SQLite would take it to end and say nothing."""

import mmap
import os
import struct
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, TypeAlias

Bytes: TypeAlias = bytes | mmap.mmap

USUAL_PAGE_SIZE = 4096

_HEADER, _FRAME_HEADER = 32, 24
_BYTE_ORDERS = {bytes.fromhex("377f0682"): "<", bytes.fromhex("377f0683"): ">"}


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


def commits(wal: Bytes, page_size: int = USUAL_PAGE_SIZE) -> Commits:
    """A crash leaves at most one commit in a row of good frames after a bad one; damage, more."""
    step = _FRAME_HEADER + page_size
    if len(wal) < _HEADER + step:
        return Commits([], False)
    order, previous = _BYTE_ORDERS.get(wal[:4], ""), wal[24:_HEADER]
    whole = bool(order) and _checksum(order, bytes(8), wal[:24]) == previous
    order = order if whole else "="
    # Frames with another salt are left over from before the last checkpoint.
    salt = wal[16:24] if whole else wal[_HEADER + 8 : _HEADER + 16]
    pages: list[tuple[int, int]] = []
    kept, in_a_row, broken = 0, 0, False
    for start in range(_HEADER, len(wal) - step + 1, step):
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
    for start in range(_HEADER, len(wal), _FRAME_HEADER + page_size):
        yield int.from_bytes(wal[start : start + 4])


def _checksum(order: str, previous: bytes, data: bytes) -> bytes:
    first, second = struct.unpack(">II", previous)
    for even, odd in struct.iter_unpack(f"{order}II", data):
        first = (first + even + second) & 0xFFFFFFFF
        second = (second + odd + first) & 0xFFFFFFFF
    return struct.pack(">II", first, second)
