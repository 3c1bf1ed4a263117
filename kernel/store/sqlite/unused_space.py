"""Zeroing the unused bytes of a database file's pages, where SQLite leaves rows behind.

`secure_delete` zeroes a row that is deleted, but a page that is rebalanced keeps copies of the
rows that moved. Only `VACUUM` would clear those, and it stops every writer for as long as it takes
to rewrite the file. SQLite never reads these bytes, so they can be written while it has the file
open, and a write that is cut short harms nothing. See https://www.sqlite.org/fileformat2.html.
"""

import struct
from collections.abc import Iterable, Iterator
from io import FileIO

# An overflow page begins with a page's number. From here on, that could pass for a kind of page.
MOST_PAGES = 2**25

_HEADER_SIZES = {2: 12, 5: 12, 10: 8, 13: 8}
# SQLite's locks are in the page at this offset, which holds nothing and Windows lets nobody read.
_LOCKS = 2**30


def zero_unused(file: FileIO, size: int, numbers: Iterable[int]) -> None:
    """In these pages. No checkpoint may write to the file meanwhile."""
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
