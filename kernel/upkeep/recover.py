"""Carrying every readable event of a damaged file into a fresh log. Nothing is deleted.

Each event keeps its seq and, unless that is damaged, its position. A `LOST` row fills each seq
that is gone, and the hashes are made anew from there on.
"""

import os
import shutil
import sys
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from datetime import UTC, datetime
from heapq import heappop, heappush, merge
from itertools import repeat
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ..errors import CorruptLog, DamageWarning, InvalidInput, LockTimeout, NotFound, WrongUser
from ..events import Erasure, Event, Fork, Import, State
from ..folds.history import RECOVERY
from ..inputs import stamp
from ..journal.journal import Journal
from ..journal.stream import Stream
from ..progress import stage
from ..runs import outcomes
from ..runs.run import LOST_KEY
from ..store import chain, codec, locate, open_store
from ..store.base import Options, Store
from ..store.chain import GENESIS, RELEASED, Head, Row, hash_after
from ..store.codec import LOST, NO_TIME
from ..store.disk import FileLock, beside, create_private, holding, lock, sync
from ..store.sqlite.database import translating
from ..store.sqlite.pages import Cell, Pages, pages_of
from ..store.sqlite.store import DAMAGED, SQLiteStore
from ..values import UNSTORABLE
from .verify import RECOVERIES, Problem, ranges, require_sound, verify

READING = Options(read_only=True)
Target = str | os.PathLike[str] | None

# Whoever holds the lock is doing the work that the waiter came to do.
_WAIT_FOR_RECOVERY = 3600.0
# Long enough for a process that only looks in, such as another one that wants to recover.
_WAIT_FOR_VISITORS = 1.0
# The bytes on which each SQLite connection to a file with a WAL holds a shared lock.
_SHARED_FIRST, _SHARED_SIZE = 0x40000002, 510
_SHARING_VIOLATION = 32
# No checksum covers a head's seq. One that claims more lost events than this is itself damaged.
_MOST_LOST = 1_000_000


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
        SQLiteStore(path, READING).close()
    with (swap := Swap(path, DAMAGED)).in_charge():
        with suppress(CorruptLog), closing(SQLiteStore(path, READING)) as store:
            if found := verify(store):
                return Recovery(None, found.events, found.lost, [])
        with swap.alone():
            if not swap.note.exists():
                with swap.drafting():
                    done = _rebuild(path, swap.fresh, swap.kept)
                swap.begin(done)
            return swap.finish()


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


def _rebuild(path: Path, fresh: Path, kept: Path) -> Recovery:
    # Where only a WAL is left, an empty file is kept with it.
    create_private(path)
    with closing(SQLiteStore(fresh, Options(durable=False))) as store:
        journal = Journal(store)
        with stage("Recovering"), pages_of(path) as pages:
            salvage = _Salvage(pages)
            salvage.write_to(store)
        for session, seqs in salvage.unrecorded.items():
            append_to(journal, Head(session), Erasure(ranges(seqs)))
        for (session, seq), key in salvage.lost_keys.items():
            # Or a retry would be taken for new, and its side effects would happen again.
            with suppress(WrongUser):
                Stream(journal, session).append(State("kernel", LOST_KEY, {"seq": seq}), key=key)
        streams = (Stream(journal, head.id) for head in store.sessions())
        cast_doubt(journal, kept.name, [each.id for each in streams if outcomes.in_session(each)])
        found = require_sound(store, f"Recovery failed, and {path} is unchanged.")
    return Recovery(str(kept), salvage.events, found.lost, salvage.ownerless)


def cast_doubt(journal: Journal, source: str, sessions: Iterable[str]) -> None:
    """Make their open calls uncertain, since what was lost may have been a claim or a result."""
    for id in [*sorted(set(sessions)), RECOVERIES]:
        append_to(journal, Head(id), Import(source, RECOVERY))


def append_to(journal: Journal, head: Head, *events: Event) -> None:
    """Whoever the session's user is. One that the log lacks is begun, for the user of `head`."""
    with journal.store.exclusive(head.id):
        if (known := journal.store.head(head.id)) is None:
            journal.store.create_session(known := Head(head.id, head.user))
        Stream(journal, head.id).append(*events, head=known)


class Swap:
    """Puts a `fresh` file in a log's place, so that a crash at any step loses nothing.

    A database and its WAL cannot be renamed in one step, and either is wrong without the other.
    So a `note` is written first. While it exists nobody opens the log, and `finish` goes on.
    """

    def __init__(self, path: Path, why: str) -> None:
        self._path, self.note = path, beside(path, "-recovery")
        self.fresh = beside(path, "-recovering") / path.name
        self.kept = beside(path, f"{why}{datetime.now(UTC):%Y%m%dT%H%M%S.%f}Z")

    @contextmanager
    def in_charge(self) -> Iterator[None]:
        """Around a recovery or a restore: one at a time, and with the system's errors as ours."""
        lock_file = beside(self._path, "-recovery-lock")
        with translating(self._path, _WAIT_FOR_RECOVERY), holding(lock_file, _WAIT_FOR_RECOVERY):
            _hand_over(lock_file, self._path)
            yield

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Keep everyone from opening the log. Raises `LockTimeout` if anyone has it open."""
        with closing(FileLock(beside(self._path, "-live"))) as live:
            is_free = False
            with suppress(LockTimeout):
                live.acquire(_WAIT_FOR_VISITORS)
                is_free = not (self._path.exists() and _is_open_in_another_program(self._path))
            if not is_free:
                raise LockTimeout(
                    f"{self._path} has to be replaced, and is open elsewhere, so it was left as it "
                    "is. Stop every program that uses it, then try again."
                )
            yield

    @contextmanager
    def drafting(self) -> Iterator[None]:
        """Around building the fresh file. An error removes all that was built."""
        self._remove_draft()
        try:
            yield
        except BaseException:
            self._remove_draft()
            raise

    def begin(self, done: Recovery) -> None:
        """From here on there is no way back. `done` is noted for whoever has to finish."""
        (note := beside(self.fresh, "-recovery")).touch(0o600)
        note.write_bytes(msgspec.json.encode(done))
        for written in (self.fresh, note, self.fresh.parent):
            sync(written)
        note.replace(self.note)
        sync(self._path.parent)

    def finish(self) -> Recovery:
        done = msgspec.json.decode(self.note.read_bytes(), type=Recovery)
        path, kept = self._path, self._path.with_name(Path(done.kept or "").name)
        if self.fresh.exists():
            for suffix in ("-wal", "-shm", "-journal", ""):
                if beside(path, suffix).exists():
                    beside(path, suffix).replace(beside(kept, suffix))
            sync(path.parent)
            for made in (self.fresh, beside(path, "-live")):
                _hand_over(made, kept)
            self.fresh.replace(path)
            sync(path.parent)
        self._remove_draft()
        self.note.unlink()
        sync(path.parent)
        return done

    def _remove_draft(self) -> None:
        if self.fresh.parent.exists():
            shutil.rmtree(self.fresh.parent)


def _hand_over(made: Path, log: Path) -> None:
    """What an administrator's recovery makes must not lock the agent out of its log."""
    if sys.platform != "win32" and os.geteuid() == 0 and log.exists():
        os.chown(made, log.stat().st_uid, log.stat().st_gid, follow_symlinks=False)


def _is_open_in_another_program(path: Path) -> bool:
    """The sqlite3 shell, for one, knows nothing of `PATH-live`."""
    if sys.platform == "win32":
        # Any program that has it open would stop the swap halfway, so try a harmless rename.
        try:
            path.rename(path)
        except PermissionError as error:
            if error.winerror == _SHARING_VIOLATION:
                return True
            raise
        return False
    with path.open("r+b") as file:
        return not lock(file.fileno(), False, _SHARED_FIRST, _SHARED_SIZE)


class _Session(Struct):
    head: Head
    cells: dict[int, Cell]
    erased: set[int]
    # By seq. At first the positions that the rows had, and after `_place` those that they get.
    positions: dict[int, int]


class _Salvage:
    """Whole sessions, made of the rows that can still be read in a file's pages.

    `unrecorded` gives, by session, the erased seqs whose `Erasure` has to be written again.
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
            if chain.is_readable(row) and row.tag != LOST:
                cells[row.session].setdefault(row.seq, cell)
        versions, self._users = pages.heads_and_users()
        heads = {
            head.id: head for head in reversed(versions) if head.crc == chain.head_checksum(head)
        }
        self._sessions = {
            id: self._session(id, heads.get(id), cells[id]) for id in sorted({*cells, *heads})
        }
        self.events = sum(len(session.cells) for session in self._sessions.values())
        self._reach_forks()
        self.lost_keys = {place: key for place, key in keys.items() if self._is_lost(*place)}
        _place(list(self._sessions.values()))

    def write_to(self, store: SQLiteStore) -> None:
        # Parents first, since a fork's chain starts from the hash of a row of theirs.
        sessions = sorted(self._sessions.values(), key=lambda session: session.head.base)
        forked = {(session.head.parent, session.head.base): GENESIS for session in sessions}
        with store.exclusive(None):
            for session in sessions:
                head = session.head
                store.create_session(replace(head, hash=forked[head.parent, head.base]))
                store.insert_at(self._rows(session, forked))

    def _is_lost(self, id: str, seq: int) -> bool:
        session = self._sessions.get(id)
        if session is None or type(seq) is not int or seq in session.cells:
            return False
        return session.head.base < seq <= session.head.seq and seq not in session.erased

    def _session(self, id: str, head: Head | None, cells: dict[int, Cell]) -> _Session:
        """Keep the rows that the chain vouches for, and work out how long the session was."""
        session = _Session(head or Head(id, self._user(id)), cells, set(), {})
        blank, last = set(), None
        # The hashes that the next row may follow. A changed row leaves two: stored, and computed.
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
                # The row is whole if only its stored hash was damaged.
                if not self._vouched(expected[0], cells.get(seq + 1), head):
                    continue
            session.positions[seq] = position
            if row.body is None:
                blank.add(seq)
            session.erased.update(*codec.erased_by(row))
        # A row with no `batch` was not the last of its append.
        end = last.seq + (last.batch is None) if last else session.head.base
        if head and head.hash not in previous and head.seq > end:
            end = head.seq if head.seq - end <= _MOST_LOST else end + 1
        session.head = replace(session.head, seq=end)
        self._explain(session, blank - session.erased)
        session.cells = {seq: cells[seq] for seq in session.positions}
        return session

    def _explain(self, session: _Session, blank: set[int]) -> None:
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
        """Whether the next row, or else the head, goes on from this hash."""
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
                empty = _Session(Head(fork.parent, fork.user), {}, set(), {})
                parent = self._sessions.setdefault(fork.parent, empty)
                parent.head = replace(parent.head, seq=max(parent.head.seq, fork.base))

    def _rows(
        self, session: _Session, forked: dict[tuple[str | None, int], bytes]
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
                    row = row._replace(key=None, salt=None, digest=chain.digest_of(row), body=None)
            else:
                row = codec.lost_row(head.id, seq, run, at, 1)
            row = chain.rechained(chained, row)
            chained = row.hash
            if (head.id, seq) in forked:
                forked[head.id, seq] = chained
            yield session.positions[seq], row


def _forked(head: Head, row: Row) -> Head:
    """A head that was lost, with the origin that the session's first row gives."""
    fork = codec.decode(row.tag, row.version, row.body) if row.body else None
    if isinstance(fork, Fork) and fork.upto == row.seq - 1:
        return replace(head, parent=fork.parent, base=fork.upto)
    return head


def _place(sessions: list[_Session]) -> None:
    """Give every seq a position. Lost ones take the free positions, the most urgent first."""
    claims = [session.positions for session in sessions]
    # Each lost seq, under the position of the next row that its session still has.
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
