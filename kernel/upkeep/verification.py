"""Checking a whole log: the database, every chain, and a digest that was kept elsewhere."""

import re
from collections.abc import Iterator
from hashlib import sha256

from ..errors import CorruptLog, InvalidInput
from ..inputs import RESERVED
from ..store.base import Store
from ..store.chain import Row
from ..store.checking import LOST
from .chains import Chain
from .results import Kind, Problem, Verification
from .rows import PAGE

# Each recovery leaves an Import in this session, with this format.
RECOVERIES = f"{RESERVED}recovery"

_DIGEST = re.compile(r"(\d{1,18})-[0-9a-f]{64}")
# With the log's own length unreadable, how far past damage a session is searched.
_SEARCH = 100_000


def verify(store: Store, against: str | None = None) -> Verification:
    wanted = against.strip().lower() if isinstance(against, str) else against
    if wanted is not None and not (isinstance(wanted, str) and _DIGEST.fullmatch(wanted)):
        raise InvalidInput(
            f"{against!r} is not a digest. Give the whole of one that `kernel verify` printed: "
            "a number, a dash and 64 hex digits."
        )
    upkeep = store.upkeep()
    faults = upkeep.faults()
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
    if not upkeep.positions_skip:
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
