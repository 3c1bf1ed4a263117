"""Carrying every readable event of a damaged file into a fresh log. Nothing is deleted."""

import os
import shutil
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

import msgspec
from msgspec import Struct

from ..errors import CorruptLog, DamageWarning, InvalidInput, LockTimeout, NotFound, WrongUser
from ..events import Erasure, Event, Import, State
from ..folds.history import RECOVERY
from ..journal.journal import Journal
from ..journal.stream import Stream
from ..progress import stage
from ..runs import outcomes
from ..runs.run import LOST_KEY
from ..store import locate, open_store
from ..store.base import Options, Store
from ..store.chain import Head
from ..store.disk import FileLock, beside, create_private, holding, lock, sync
from ..store.sqlite.database import translating
from ..store.sqlite.pages import pages_of
from ..store.sqlite.store import DAMAGED, SQLiteStore
from .salvage import Salvage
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
            salvage = Salvage(pages)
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
