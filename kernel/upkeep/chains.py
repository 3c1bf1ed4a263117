"""Checking one session's hash chain against its head."""

from collections import defaultdict
from collections.abc import Iterable

from ..errors import CorruptLog
from ..store.base import Store
from ..store.chain import GENESIS, Head, Row, hash_after, head_checksum, is_readable
from ..store.checking import LOST
from .results import Kind, Problem, ranges
from .rows import erased_by, own_rows

_CHANGED: tuple[Kind, str] = ("changed", "not as written")
_BLANKED: tuple[Kind, str] = ("changed", "emptied, with no erasure on record")
_REORDERED: tuple[Kind, str] = ("reordered", "out of order")
_LOST: tuple[Kind, str] = ("lost", "lost to damage before a recovery")


class Chain:
    """One session, walked by seq while writers go on. `problems` includes `lost` stretches."""

    def __init__(self, store: Store, session: str, ceiling: int) -> None:
        """`ceiling` bounds the search past damage, since a damaged head may claim any length."""
        self.problems: list[Problem] = []
        self.erased = 0
        self._store, self._session = store, session
        self._marked: dict[tuple[Kind, str], list[int]] = defaultdict(list)
        head = self._head()
        self._seq = head.base if head else 0
        written = min(head.seq, self._seq + ceiling) if head else 0
        self._walk(own_rows(store, session, self._seq, written=written), head)
        for (kind, what), seqs in self._marked.items():
            for first, last in ranges(seqs):
                self._add(kind, first, last, what)
        self.problems.sort(key=lambda problem: problem.seq or 0)

    def _walk(self, rows: Iterable[tuple[int, Row]], head: Head | None) -> None:
        # The hashes that the next row may follow. A changed row leaves two: stored, and computed.
        previous = self._origin(head)
        blank: set[int] = set()
        position_before, at_head = 0, None
        for position, row in rows:
            if row.seq > self._seq + 1:
                self._add("missing", self._seq + 1, row.seq - 1, "missing or unreadable")
                previous = []
            self._seq = row.seq
            if position <= position_before:
                self._marked[_REORDERED].append(row.seq)
            position_before = position
            if not is_readable(row) or row.session != self._session:
                self._marked[_CHANGED].append(row.seq)
                previous = []
                continue
            expected = [hash_after(before, row) for before in previous]
            previous = [row.hash]
            if expected and row.hash not in expected:
                self._marked[_CHANGED].append(row.seq)
                previous.append(expected[0])
            if row.tag == LOST:
                self._marked[_LOST].append(row.seq)
            elif row.body is None:
                blank.add(row.seq)
                self.erased += 1
            for first, last in erased_by(row):
                blank.difference_update(range(max(first, 1), min(last, row.seq) + 1))
            if head and row.seq == head.seq:
                at_head = (row.run, previous)
        self._marked[_BLANKED] = list(blank)
        if head:
            self._check_end(head, at_head)

    def _check_end(self, head: Head, at_head: tuple[int, list[bytes]] | None) -> None:
        if self._seq == head.base < head.seq:
            self._add("vanished", head.base + 1, head.seq, "all gone or unreadable")
        elif self._seq < head.seq:
            self._add("cut_off", self._seq + 1, head.seq, "cut off or unreadable")
        elif at_head and (head.run != at_head[0] or head.hash not in at_head[1]):
            self._add("changed", head.seq, head.seq, "not what the session's head records")
        elif self._seq > head.seq and (now := self._head()) and now.seq < self._seq:
            self._bad_head(f"stops at event {now.seq}, before its last event")

    def _head(self) -> Head | None:
        try:
            head = self._store.head(self._session)
        except CorruptLog:
            head = None
        if head is None:
            self._bad_head("is missing or unreadable")
        elif any(type(number) is not int for number in (head.base, head.seq, head.run)):
            self._bad_head("is damaged")
            return None
        elif head.crc != head_checksum(head) or type(head.hash) is not bytes:
            self._bad_head("has a changed user or origin")
        return head

    def _origin(self, head: Head | None) -> list[bytes]:
        if head is None:
            return []
        if head.parent is None:
            return [GENESIS]
        shared = list(own_rows(self._store, head.parent, head.base - 1, head.base))
        if not shared:
            what = f'missing, and fork "{self._session}" builds on it'
            self._add("missing", head.base, head.base, what, head.parent)
        return [row.hash for _, row in shared if is_readable(row)]

    def _add(self, kind: Kind, first: int, last: int, what: str, parent: str = "") -> None:
        session = parent or self._session
        which = f"event {first}" if first == last else f"events {first} to {last}"
        message = f'Session "{session}", {which}: {what}.'
        self.problems.append(Problem(kind, message, session, first, last))

    def _bad_head(self, what: str) -> None:
        message = f'Session "{self._session}": its head {what}.'
        self.problems.append(Problem("head", message, self._session))
