"""Checking a whole log: the database, each session's hash chain, and a digest kept elsewhere."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from hashlib import sha256
from typing import Literal, TypeAlias

from msgspec import Struct

from ..errors import CorruptLog, InvalidInput
from ..inputs import RESERVED
from ..progress import stage
from ..store.base import Store, all_rows, own_rows
from ..store.chain import GENESIS, Head, Row, hash_after, head_checksum, is_readable
from ..store.codec import LOST, erased_by

# Each recovery, and each restore, leaves an `Import` in this session.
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
    with stage("Checking the database"):
        faults = store.faults()
    sweep = _Sweep(store, wanted)
    try:
        sweep.sessions.update(head.id for head in store.sessions())
    except CorruptLog:
        faults.append("The list of sessions is unreadable.")
    sessions = sorted(id for id in sweep.sessions if type(id) is str)
    found, erased, checked = [], 0, 0
    with stage("Checking the chains") as advance:
        for session in sessions:
            chain = _Chain(store, session, sweep.last or _SEARCH)
            found += chain.problems
            erased += chain.erased
            advance(checked := checked + chain.rows, sweep.rows)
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


def require_sound(store: Store, failure: str = "", against: str | None = None) -> Verification:
    """As `verify`, but a problem raises `CorruptLog`, whose message begins with `failure`."""
    found = verify(store, against)
    if not found:
        raise CorruptLog(
            f"{failure or f'{store.name} is damaged.'} {found.problems[0].message} Run "
            f"`kernel verify` for all {len(found.problems)} problem(s), then `kernel recover`."
        )
    return found


def ranges(seqs: Iterable[int]) -> tuple[tuple[int, int], ...]:
    """Numbers as the fewest inclusive ranges."""
    found: list[tuple[int, int]] = []
    for seq in sorted(seqs):
        first = found.pop()[0] if found and found[-1][1] == seq - 1 else seq
        found.append((first, seq))
    return tuple(found)


class _Sweep:
    """One pass by position, which also meets the rows that no head leads to."""

    def __init__(self, store: Store, wanted: str | None) -> None:
        self.sessions: set[str] = set()
        self.problems: list[Problem] = []
        self.events = self.rows = self.last = self._reached = self._recovered_at = 0
        self._hashes = sha256()
        self._gaps: list[tuple[int, int]] = []
        covered = int(wanted.partition("-")[0]) if wanted else None
        digest_then = self.digest()
        try:
            self.last = store.last_position()
            with stage("Reading the log") as advance:
                for position, row in all_rows(store, self.last):
                    self._count(position, row)
                    if self.rows == covered:
                        digest_then = self.digest()
                    advance(position, self.last)
        except CorruptLog:
            message = f"The log cannot be read in order past position {self._reached}."
            self.problems.append(Problem("database", message))
        if covered is not None and digest_then != wanted:
            message = (
                f"The digest covers {covered} events, and only {self.rows} are here."
                if self.rows < covered
                else f"The first {covered} events are not those that the digest was made from."
            )
            self.problems.append(Problem("digest", message))

    def digest(self) -> str:
        """Leaves out positions and content, so that it survives a copy and an erasure."""
        return f"{self.rows}-{self._hashes.hexdigest()}"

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
        if position > self._reached + 1:
            self._gaps.append((self._reached + 1, position - 1))
        self._reached = position
        self.rows += 1
        self.events += row.tag != LOST
        self.sessions.add(row.session)
        if type(row.hash) is bytes:
            self._hashes.update(row.hash)
        if row.session == RECOVERIES:
            self._recovered_at = position


class _Chain:
    """One session, walked by seq while writers go on. `problems` includes `lost` stretches."""

    def __init__(self, store: Store, session: str, ceiling: int) -> None:
        """`ceiling` bounds the search past damage, since a damaged head may claim any length."""
        self.problems: list[Problem] = []
        self.rows = self.erased = 0
        self._store, self._session = store, session
        for (kind, what), seqs in self._walk(self._head(), ceiling).items():
            for first, last in ranges(seqs):
                self._add(kind, first, last, what)
        self.problems.sort(key=lambda problem: problem.seq or 0)

    def _walk(self, head: Head | None, ceiling: int) -> dict[tuple[Kind, str], list[int]]:
        """Gives the seqs of the rows that have each problem."""
        marked = defaultdict[tuple[Kind, str], list[int]](list)
        seq, written = (head.base, min(head.seq, head.base + ceiling)) if head else (0, 0)
        # The hashes that the next row may follow. A changed row leaves two: stored, and computed.
        previous = self._origin(head)
        blank: set[int] = set()
        position_before, differs_from_head = 0, False
        for position, row in own_rows(self._store, self._session, seq, written=written):
            self.rows += 1
            if row.seq > seq + 1:
                self._add("missing", seq + 1, row.seq - 1, "missing or unreadable")
                previous = []
            if position <= position_before:
                marked["reordered", "out of order"].append(row.seq)
            seq, position_before = row.seq, position
            if not is_readable(row) or row.session != self._session:
                marked["changed", "not as written"].append(seq)
                previous = []
                continue
            expected = [hash_after(before, row) for before in previous]
            previous = [row.hash]
            if expected and row.hash not in expected:
                marked["changed", "not as written"].append(seq)
                previous.append(expected[0])
            if row.tag == LOST:
                marked["lost", "lost to damage before a recovery"].append(seq)
            elif row.body is None:
                blank.add(seq)
                self.erased += 1
            blank.difference_update(*erased_by(row))
            if head and seq == head.seq:
                differs_from_head = head.run != row.run or head.hash not in previous
        marked["changed", "emptied, with no erasure on record"] = list(blank)
        if head:
            self._check_end(head, seq, differs_from_head)
        return marked

    def _check_end(self, head: Head, last: int, differs_from_head: bool) -> None:
        if last == head.base < head.seq:
            self._add("vanished", last + 1, head.seq, "all gone or unreadable")
        elif last < head.seq:
            self._add("cut_off", last + 1, head.seq, "cut off or unreadable")
        elif differs_from_head:
            self._add("changed", head.seq, head.seq, "not what the session's head records")
        # Read again, since a writer may have moved it meanwhile.
        elif last > head.seq and (now := self._head()) and now.seq < last:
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
        """The hash that the session's first row follows, if it can be known."""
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
