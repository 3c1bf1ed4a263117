"""What an open log keeps in memory between uses, within a bound."""

from collections.abc import Hashable, Iterable
from typing import Any

from ..events import Record
from ..store import codec

LARGEST = 16 << 20
_GENERATION = 20 << 20
# Estimates of the bytes that a record takes as objects, with what is worked out from it.
_PER_RECORD, _PER_STORED_BYTE = 700, 3
_PER_VALUE = 2000


def size_of(records: Iterable[Record]) -> int:
    return sum([_PER_RECORD + _PER_STORED_BYTE * len(codec.dump(r.event)) for r in records])


class Cache:
    """Values of known size, in two generations. When the young one is full, the old one goes.

    It takes no lock, so neither a fork nor an interrupt can leave it stuck. Threads that race
    can only lose a value, or misjudge the size of one generation.
    """

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._young: dict[Hashable, tuple[Any, int]] = {}
        self._old: dict[Hashable, tuple[Any, int]] = {}
        self._size = 0

    def get(self, key: Hashable) -> Any:
        if held := self._young.get(key):
            return held[0]
        if held := self._old.get(key):
            self.put(key, held[0], held[1] - _PER_VALUE)
        return held and held[0]

    def put(self, key: Hashable, value: object, size: int) -> None:
        self.drop(key)
        if size <= LARGEST:
            size += _PER_VALUE
            if self._size + size > _GENERATION:
                self._young, self._old, self._size = {}, self._young, 0
            self._young[key] = value, size
            self._size += size

    def drop(self, key: Hashable) -> None:
        self._old.pop(key, None)
        self._size -= self._young.pop(key, (None, 0))[1]
