"""A list that moves to a temporary file as it grows, so that any size of conversation fits."""

import pickle
import tempfile
from collections.abc import Iterable, Iterator
from typing import IO, Generic, TypeVar

_T = TypeVar("_T")

_HELD = 1 << 21
_OVERHEAD = 200


class Spool(Generic[_T]):
    """Filled once, then read any number of times. Its file has no name and is private."""

    def __init__(self) -> None:
        self._held: list[_T] = []
        self._size = 0
        self._count = 0
        self._file: IO[bytes] | None = None
        self._offsets: list[int] = []

    @classmethod
    def of(cls, items: Iterable[_T]) -> "Spool[_T]":
        """Of items that know their `size`."""
        spool = cls()
        for item in items:
            spool.add(item, getattr(item, "size", 0))
        return spool

    def add(self, item: _T, size: int) -> None:
        self._held.append(item)
        self._count += 1
        self._size += size + _OVERHEAD
        if self._size > _HELD:
            self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
            self._offsets.append(self._file.tell())
            pickle.dump(self._held, self._file, pickle.HIGHEST_PROTOCOL)
            self._held, self._size = [], 0

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[_T]:
        if self._file:
            for offset in self._offsets:
                self._file.seek(offset)
                yield from pickle.load(self._file)
        yield from self._held

    def __del__(self) -> None:
        if self._file:
            self._file.close()
