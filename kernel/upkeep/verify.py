"""Checking a whole log: the database, every chain, and a digest that was kept elsewhere.

Checking one session's hash chain against its head.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from hashlib import sha256
from typing import Literal, TypeAlias

from msgspec import Struct

from ..errors import CorruptLog, InvalidInput
from ..inputs import RESERVED
from ..store.base import PAGE, Store, own_rows
from ..store.chain import GENESIS, Head, Row, hash_after, head_checksum, is_readable
from ..store.codec import LOST, erased_by

# Each recovery leaves an Import in this session, with this format.
RECOVERIES = f"{RESERVED}recovery"

_DIGEST = re.compile(r"(\d{1,18})-[0-9a-f]{64}")
# With the log's own length unreadable, how far past damage a session is searched.
_SEARCH = 100_000


Kind: TypeAlias = Literal[
    "changed", "missing", "reordered", "cut_off", "vanished", "head", "database", "digest", "lost"
]


class Problem(Struct, frozen=True):
    """One finding, in a sentence, with the `session` and the `seq` through `last` if known."""

    kind: Kind
    message: str
    session: str | None = None
    seq: int | None = None
    last: int | None = None


class Verification(Struct, frozen=True):
    """The outcome of `Log.verify`.

    A sound log has a `digest`, to keep elsewhere. `lost` is what earlier recoveries could not
    bring back, which does not count against `ok`.
    """

    ok: bool
    events: int
    sessions: int
    erased: int
    digest: str | None
    problems: list[Problem]
    lost: list[Problem]

    def __bool__(self) -> bool:
        return self.ok


def verify(store: Store, against: str | None = None) -> Verification:
    wanted = against.strip().lower() if isinstance(against, str) else against
    if wanted is not None and not (isinstance(wanted, str) and _DIGEST.fullmatch(wanted)):
        raise InvalidInput(
            f"{against!r} is not a digest. Give the whole of one that `kernel verify` printed: "
            "a number, a dash and 64 hex digits."
        )

    faults = store.faults()
    sweep = _Sweep(store, wanted)
    try:
        sweep.sessions.update(head.id for head in store.sessions())
    except CorruptLog:
        faults.append("The list of sessions is unreadable.")
    sessions = sorted(id for id in sweep.sessions if type(id) is str)
    found, erased = [], 0
    for session in sessions:
        chain = Chain(store, session, sweep.last or _SEARCH)
        found += chain.problems
        erased += chain.erased
    if not store.positions_skip:
        found += sweep.unexplained_gaps(found)
    found += sweep.problems + [Problem("database", fault) for fault in faults]
    problems = [problem for problem in dict.fromkeys(found) if problem.kind != "lost"]
    return Verification(
        ok=not problems,
        events=sweep.events,
        sessions=sum(not id.startswith(RESERVED) for id in sessions),
        erased=erased,
        digest=None if problems else sweep.digest(),
        problems=problems,
        lost=[problem for problem in found if problem.kind == "lost"],
    )


def unopenable(error: CorruptLog) -> Verification:
    return Verification(False, 0, 0, 0, None, [Problem("database", str(error))], [])


def require_sound(store: Store) -> Verification:
    found = verify(store)
    if not found.ok:
        raise CorruptLog(f"{store.name} is damaged. {first_problem(found)}")
    return found


def first_problem(found: Verification) -> str:
    return (
        f"{found.problems[0].message} Run `kernel verify` for all {len(found.problems)} "
        "problem(s), then `kernel recover`."
    )


class _Sweep:
    """One pass by position, which also meets the rows that no head leads to."""

    def __init__(self, store: Store, wanted: str | None) -> None:
        self.sessions: set[str] = set()
        self.problems: list[Problem] = []
        self.events = self.last = self._rows = self._recovered_at = 0
        self._hashes = sha256()
        self._gaps: list[tuple[int, int]] = []
        covered = int(wanted.partition("-")[0]) if wanted else None
        then, reached = self.digest(), 0
        try:
            for position, row in self._in_order(store):
                if position > reached + 1:
                    self._gaps.append((reached + 1, position - 1))
                reached = position
                self._count(position, row)
                then = self.digest() if self._rows == covered else then
        except CorruptLog:
            message = f"The log cannot be read in order past position {reached}."
            self.problems.append(Problem("database", message))
        if covered is not None and then != wanted:
            message = (
                f"The digest covers {covered} events, and only {self._rows} are here."
                if self._rows < covered
                else f"The first {covered} events are not those that the digest was made from."
            )
            self.problems.append(Problem("digest", message))

    def digest(self) -> str:
        """Leaves out positions and content, so that it survives a copy and an erasure."""
        return f"{self._rows}-{self._hashes.hexdigest()}"

    def unexplained_gaps(self, found: list[Problem]) -> Iterator[Problem]:
        """Where a session went together with its head, only its positions show it."""
        absent = [p for p in found if p.kind in ("missing", "cut_off", "vanished")]
        named = sum((p.last or 0) - (p.seq or 0) + 1 for p in absent)
        old = [gap for gap in self._gaps if gap[1] < self._recovered_at]
        cases: list[tuple[Kind, list[tuple[int, int]], int, str]] = [
            ("lost", old, 0, "were lost before a recovery"),
            ("vanished", self._gaps[len(old) :], named, "are gone"),
        ]
        for kind, gaps, known, what in cases:
            if (count := sum(last - first + 1 for first, last in gaps) - known) > 0:
                where = f"between positions {gaps[0][0]} and {gaps[-1][1]}"
                yield Problem(kind, f"{count} event(s) of unknown sessions {what}, {where}.")

    def _count(self, position: int, row: Row) -> None:
        self._rows += 1
        self.events += row.tag != LOST
        self.sessions.add(row.session)
        if type(row.hash) is bytes:
            self._hashes.update(row.hash)
        if row.session == RECOVERIES:
            self._recovered_at = position

    def _in_order(self, store: Store) -> Iterator[tuple[int, Row]]:
        after, limit, self.last = 0, PAGE, store.last_position()
        while after < self.last:
            try:
                page = store.rows_after(after, limit)
            except CorruptLog:
                if limit == 1:
                    raise
                limit = 1
                continue
            yield from page
            if not page or page[-1][0] <= after:
                return
            after = page[-1][0]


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


def ranges(seqs: Iterable[int]) -> tuple[tuple[int, int], ...]:
    """Numbers as the fewest inclusive ranges."""
    found: list[tuple[int, int]] = []
    for seq in sorted(seqs):
        first = found.pop()[0] if found and found[-1][1] == seq - 1 else seq
        found.append((first, seq))
    return tuple(found)
