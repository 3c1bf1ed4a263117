"""Carrying every readable event of a damaged file into a fresh log. Nothing is deleted.

Making whole sessions of the rows that were salvaged.

Each event keeps its seq and, unless that is damaged, its position. A `LOST` row fills each seq
that is gone, and the hashes are made anew from there on.
"""

import os
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from heapq import heappop, heappush, merge
from itertools import islice, repeat
from pathlib import Path

import msgspec
from msgspec import Struct, structs

from ..errors import CorruptLog, DamageWarning, InvalidInput, LockTimeout, NotFound, WrongUser
from ..events import Erasure, Fork, Import, State
from ..folds.history import RECOVERY
from ..inputs import stamp
from ..journal.journal import Journal
from ..journal.stream import Stream
from ..runs import outcomes as pending
from ..runs.run import LOST_KEY
from ..store import codec, locate, open_store
from ..store.base import PAGE, Options, Store
from ..store.chain import (
    GENESIS,
    RELEASED,
    Head,
    Row,
    digest_of,
    hash_after,
    head_checksum,
    is_readable,
    rechained,
)
from ..store.codec import LOST, NO_TIME, erased_by, lost_row
from ..store.disk import beside, create_private, holding
from ..store.sqlite import swap as swapping
from ..store.sqlite.database import FAILURES, translate
from ..store.sqlite.pages import Cell, Pages, pages_of
from ..store.sqlite.store import DAMAGED, SQLiteStore
from ..values import UNSTORABLE
from .verify import RECOVERIES, Problem, first_problem, ranges, verify

# Whoever holds the lock is doing the work that the waiter came to do.
_PATIENCE = 3600.0

Target = str | os.PathLike[str] | None


class Recovery(Struct, frozen=True):
    """`kept` is the damaged file's new name, or None if the log was sound and left alone.

    `ownerless` sessions lost the record of their user: the next to write to one takes it over.
    """

    kept: str | None
    events: int
    lost: list[Problem]
    ownerless: list[str]


def recover(target: Target = None) -> Recovery:
    """Rebuild a damaged log file, and leave a sound one alone."""
    path = file_of(target)
    if path is None:
        raise InvalidInput(
            "Only a log in a file can be recovered. Restore a server from its own backups, or "
            "with `kernel restore` from one of ours."
        )
    # Refuses what is not a log before anything is made beside it.
    with suppress(CorruptLog, LockTimeout):
        _reader(path).close()
    with in_charge_of(path):
        return _recover(path)


@contextmanager
def in_charge_of(path: Path) -> Iterator[None]:
    """Around a recovery or a restore: one at a time, and with the system's errors as ours."""
    try:
        with holding(lock := beside(path, "-recovery-lock"), _PATIENCE):
            swapping.hand_over(lock, path)
            yield
    except FAILURES as error:
        raise translate(error, path, _PATIENCE) from error


def open_recovered(target: Target, options: Options) -> Store:
    """Where recovery has to wait for other processes, a file that still opens is used as it is."""
    try:
        done = recover(target) if file_of(target) else None
    except NotFound:
        done = None
    except LockTimeout as refusal:
        try:
            store = open_store(target, options)
        except CorruptLog:
            raise CorruptLog(str(refusal)) from None
        warnings.warn(str(refusal), DamageWarning, stacklevel=3)
        return store
    if done and done.kept:
        lost = " ".join(problem.message for problem in done.lost[:3])
        warnings.warn(
            f"The log was damaged, and {done.events:,} events were recovered. {lost} The old file "
            f"is kept as {done.kept}, and `kernel verify` lists all that is known to be lost.",
            DamageWarning,
            stacklevel=3,
        )
    return open_store(target, options)


def file_of(target: Target) -> Path | None:
    backend, name = locate(target)
    return Path(name).expanduser().resolve() if backend == "sqlite" and name != ":memory:" else None


def _reader(path: Path) -> SQLiteStore:
    return SQLiteStore(str(path), Options(read_only=True))


def _recover(path: Path) -> Recovery:
    with suppress(CorruptLog), closing(_reader(path)) as store:
        if found := verify(store):
            return Recovery(None, found.events, found.lost, [])
    with swapping.alone(path):
        if not swapping.marker(path).exists():
            swapping.clear(path)
            try:
                note = msgspec.json.encode(_rebuild(path))
            except BaseException:
                swapping.clear(path)
                raise
            swapping.begin(path, note)
        done = msgspec.json.decode(swapping.marker(path).read_bytes(), type=Recovery)
        swapping.finish(path, path.with_name(Path(done.kept or "").name))
    return done


def _rebuild(path: Path) -> Recovery:
    kept = swapping.kept_name(path, DAMAGED)
    # Where only a WAL is left, an empty file is kept with it.
    create_private(path)
    with closing(SQLiteStore(str(swapping.fresh_file(path)), Options(durable=False))) as store:
        journal = Journal(store)
        with pages_of(path) as pages:
            mended = Mended(pages)
            mended.write_to(store)
        for session, seqs in mended.unrecorded.items():
            Stream(journal, session).append(Erasure(ranges(seqs)))
        for (session, seq), key in mended.lost_keys.items():
            # Or a retry would be taken for new, and its side effects would happen again.
            with suppress(WrongUser):
                Stream(journal, session).append(State("kernel", LOST_KEY, {"seq": seq}), key=key)
        # What was lost may have been a claim or a result, so any open call may have run.
        doubt = Import(kept.name, RECOVERY)
        for head in store.sessions():
            if pending.in_session(stream := Stream(journal, head.id)):
                stream.append(doubt)
        Stream(journal, RECOVERIES).append(doubt)
        found = verify(store)
    if not found:
        raise CorruptLog(f"Recovery failed, and {path} is unchanged. {first_problem(found)}")
    return Recovery(str(kept), mended.events, found.lost, mended.ownerless)


# No checksum covers a head's seq. One that claims more lost events than this is itself damaged.
_MOST_LOST = 1_000_000


class _Salvaged(Struct):
    head: Head
    cells: dict[int, Cell]
    erased: set[int]
    # By seq. At first the positions that the rows had, and after `_place` those that they get.
    positions: dict[int, int]


class Mended:
    """`unrecorded` gives, by session, the erased seqs whose `Erasure` has to be written again.

    `lost_keys` gives the keys that can still be read in damaged rows, by session and seq.
    """

    def __init__(self, pages: Pages) -> None:
        self.ownerless: list[str] = []
        self.unrecorded: dict[str, list[int]] = defaultdict(list)
        self._pages = pages
        cells: dict[str, dict[int, Cell]] = defaultdict(dict)
        keys: dict[tuple[str, int], str] = {}
        for _, row, cell in pages.rows():
            if isinstance(row.key, str) and row.key and not UNSTORABLE.search(row.key):
                keys.setdefault((row.session, row.seq), row.key)
            if is_readable(row) and row.tag != LOST:
                cells[row.session].setdefault(row.seq, cell)
        versions, self._users = pages.heads_and_users()
        heads = {head.id: head for head in reversed(versions) if head.crc == head_checksum(head)}
        self._sessions = {
            id: self._session(id, heads.get(id), cells[id]) for id in sorted({*cells, *heads})
        }
        self.events = sum(len(session.cells) for session in self._sessions.values())
        self._reach_forks()
        self.lost_keys = {place: key for place, key in keys.items() if self._is_lost(*place)}
        _place(list(self._sessions.values()))

    def write_to(self, store: SQLiteStore) -> None:
        # Parents first, since a fork's chain starts from theirs.
        sessions = sorted(self._sessions.values(), key=lambda session: session.head.base)
        forked = {(session.head.parent, session.head.base): GENESIS for session in sessions}
        with store.exclusive(None):
            for session in sessions:
                head, rows = session.head, self._rows(session, forked)
                head = structs.replace(head, hash=forked[head.parent, head.base])
                while page := list(islice(rows, PAGE)):
                    store.insert_at(page)
                    head = structs.replace(head, run=page[-1][1].run, hash=page[-1][1].hash)
                store.create_session(head)

    def _is_lost(self, id: str, seq: int) -> bool:
        session = self._sessions.get(id)
        if session is None or type(seq) is not int or seq in session.cells:
            return False
        return session.head.base < seq <= session.head.seq and seq not in session.erased

    def _session(self, id: str, head: Head | None, cells: dict[int, Cell]) -> _Salvaged:
        session = _Salvaged(head or Head(id, self._user(id)), cells, set(), {})
        blank, last = set(), None
        previous: list[bytes] = [GENESIS]
        for seq in sorted(cells):
            position, row = self._pages.row(cells[seq])
            if head is None and row.tag == "fork" and last is None:
                session.head = _forked(session.head, row)
            adjacent = seq == (last.seq if last else 0) + 1
            expected = [hash_after(before, row) for before in previous if adjacent]
            previous, last = [row.hash], row
            if expected and row.hash not in expected:
                previous.append(expected[0])
                # Where only its hash was hit, what comes next still vouches for the row.
                if not self._vouched(expected[0], cells.get(seq + 1), head):
                    continue
            session.positions[seq] = position
            if row.body is None:
                blank.add(seq)
            for first, end in erased_by(row):
                session.erased.update(range(max(first, 1), min(end, seq) + 1))
        # A row with no `batch` was not the last of its append.
        end = last.seq + (last.batch is None) if last else session.head.base
        if head and head.hash not in previous and head.seq > end:
            end = head.seq if head.seq - end <= _MOST_LOST else end + 1
        session.head = structs.replace(session.head, seq=end)
        self._explain(session, blank - session.erased)
        session.cells = {seq: cells[seq] for seq in session.positions}
        return session

    def _explain(self, session: _Salvaged, blank: set[int]) -> None:
        """An empty row with no `Erasure` is damage, unless that may be among the events lost."""
        last_lost = session.head.seq
        while last_lost in session.positions:
            last_lost -= 1
        for seq in blank:
            if seq < last_lost:
                self.unrecorded[session.head.id].append(seq)
            else:
                del session.positions[seq]

    def _vouched(self, hash: bytes, following: Cell | None, head: Head | None) -> bool:
        if following is None:
            return head is not None and head.hash == hash
        row = self._pages.row(following)[1]
        return hash_after(hash, row) == row.hash

    def _user(self, id: str) -> str | None:
        if id not in self._users:
            self.ownerless.append(id)
        return self._users.get(id, RELEASED)

    def _reach_forks(self) -> None:
        """A fork shows that its parent existed, and how long it was."""
        for fork in [session.head for session in self._sessions.values()]:
            if fork.parent is not None:
                empty = _Salvaged(Head(fork.parent, fork.user), {}, set(), {})
                parent = self._sessions.setdefault(fork.parent, empty)
                parent.head = structs.replace(parent.head, seq=max(parent.head.seq, fork.base))

    def _rows(
        self, session: _Salvaged, forked: dict[tuple[str | None, int], bytes]
    ) -> Iterator[tuple[int, Row]]:
        head = session.head
        chained, run, at = forked[head.parent, head.base], 0, stamp(NO_TIME)
        keys: set[str | None] = set()
        for seq in range(head.base + 1, head.seq + 1):
            if seq in session.cells:
                row = self._pages.row(session.cells[seq])[1]
                run, at = row.run, row.at
                # A damaged index can have let a key in twice.
                row = row._replace(key=None) if row.key in keys else row
                keys.add(row.key)
                # An old copy of a page must not undo an erasure.
                if seq in session.erased:
                    row = row._replace(key=None, salt=None, digest=digest_of(row), body=None)
            else:
                row = lost_row(head.id, seq, run, at, 1)
            row = rechained(chained, row)
            chained = row.hash
            if (head.id, seq) in forked:
                forked[head.id, seq] = chained
            yield session.positions[seq], row


def _forked(head: Head, row: Row) -> Head:
    fork = codec.decode(row.tag, row.version, row.body) if row.body else None
    if isinstance(fork, Fork) and fork.upto == row.seq - 1:
        return structs.replace(head, parent=fork.parent, base=fork.upto)
    return head


def _place(sessions: list[_Salvaged]) -> None:
    """Give every seq a position. Lost ones take the free positions, the most urgent first."""
    claims = [session.positions for session in sessions]
    waiting: list[tuple[float, int, int]] = []
    last = 0

    def queue_lost(number: int, after: int) -> None:
        end = after + 1
        while end <= sessions[number].head.seq and end not in claims[number]:
            end += 1
        for seq in range(after + 1, end):
            heappush(waiting, (claims[number].get(end, float("inf")), number, seq))

    def give(number: int, seq: int, least: int = 0) -> None:
        nonlocal last
        sessions[number].positions[seq] = last = max(least, last + 1)

    for number, session in enumerate(sessions):
        session.positions = {session.head.base: 0}
        queue_lost(number, session.head.base)
    # Merged rather than sorted, so that a damaged position cannot reorder its session.
    streams = [zip(claim.values(), repeat(n), claim) for n, claim in enumerate(claims)]
    for position, number, seq in merge(*streams):
        while waiting and (last + 1 < position or seq - 1 not in sessions[number].positions):
            give(*heappop(waiting)[1:])
        give(number, seq, position)
        queue_lost(number, seq)
    while waiting:
        give(*heappop(waiting)[1:])
