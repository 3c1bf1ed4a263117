"""The log in a SQLite file: adding rows, marking calls, and checking, scrubbing and copying it."""

import glob
import os
import re
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from functools import cache, lru_cache, partial
from hashlib import sha256
from io import FileIO
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakSet, WeakValueDictionary

from ...errors import CorruptLog, DiskFull, ErasureIncomplete, InvalidInput
from ...polling import tries
from ..base import Options
from ..chain import Row
from ..disk import beside, create_private, flush, lock, unlock
from ..processes import Marks, no_fork
from .database import LONG_WAL, Database, connect, translate
from .layout import TRIGGERS, create_tables
from .pages import MOST_PAGES, mapped, page_numbers, zero_unused

if TYPE_CHECKING:
    from ..derived import Derived

# What a recovery, and a restore, add to the name of the file that they keep.
DAMAGED, REPLACED = ".damaged-", ".replaced-"
_SUFFIXES = (
    *("", "-wal", "-shm", "-journal", "-lock", "-live", "-calls"),
    *("-derived", "-derived-journal", "-derived-lock", "-recovery", "-recovery-lock"),
)
_LARGE_BATCH = 100
_T = TypeVar("_T")

# On POSIX, closing any descriptor of a file drops all the locks that SQLite has on it in this
# process. So one that we open ourselves stays open until the last store on its file closes.
_open: "WeakSet[SQLiteStore]" = WeakSet()
_files: dict[Path, FileIO] = {}
# For the same reason, and since POSIX cannot tell one process's locks apart, stores share these.
_marks: "WeakValueDictionary[Path, _FileMarks]" = WeakValueDictionary()


class SQLiteStore(Database):
    positions_skip = False

    def __init__(self, name: str | Path, options: Options) -> None:
        # Resolved, so that every name for one file finds the same locks, in any working folder.
        try:
            path = self.path = None if name == ":memory:" else Path(name).expanduser().resolve()
        except (OSError, RuntimeError, ValueError) as error:
            raise InvalidInput(f"{name!r} cannot name a log ({error}). Choose another.") from None
        with no_fork:
            _open.add(self)
            self._marks = _marks.setdefault(path, _FileMarks(path)) if path else Marks()
        super().__init__(path, options)

    def insert(self, rows: Sequence[tuple[Any, ...]], sync: bool = False) -> Sequence[int] | None:
        return self.write(self._insert, rows, sync)

    def insert_at(self, rows: Iterable[tuple[int, Row]]) -> None:
        """Inside `exclusive`, add rows at the positions that are given."""
        values = ((position, *row) for position, row in rows)
        self.write(sqlite3.Connection.executemany, _insert_of("position", *Row._fields), values)

    def exclusively(self, session: str, sync: bool, step: Callable[[], _T]) -> _T:
        def transact(writer: sqlite3.Connection) -> _T:
            with self._transaction(writer, sync):
                return step()

        return self.write(transact)

    @contextmanager
    def exclusive(self, session: str | None, sync: bool = False) -> Iterator[None]:
        with self.locked() as writer, self._transaction(writer, sync):
            yield

    def mark(self, session: str, seq: int, shared: bool = False) -> AbstractContextManager[bool]:
        return self._marks.holding(_byte_of(session, seq), shared)

    def has_marks(self) -> bool:
        # Looking must not make the file, and must work where nothing can be written.
        return not self.path or os.access(f"{self.name}-calls", os.W_OK)

    def files(self) -> list[Path]:
        return [beside(self.path, suffix) for suffix in _SUFFIXES] if self.path else []

    def close(self) -> None:
        super().close()
        with no_fork:
            _open.discard(self)
            for path in _files.keys() - {store.path for store in _open}:
                _files.pop(path).close()

    def faults(self) -> list[str]:
        faults = []
        try:
            # Pages that were read before the damage would hide it from the checks that follow.
            self.fetch("PRAGMA shrink_memory", {})
            with self.aside() as connection:
                found = _definitions(connection)
                faults += [
                    f"The {name} is {'altered' if name in found else 'missing'}."
                    for name, sql in _expected_definitions().items()
                    if found.get(name) != sql
                ]
                for (text,) in connection.execute("PRAGMA integrity_check(10)"):
                    lines = [line for line in text.splitlines() if not line.startswith("***")]
                    faults += [f"SQLite reports: {line}." for line in lines if line != "ok"]
        except CorruptLog as error:
            faults.append(f"SQLite reports: {error.__cause__ or error}.")
        return faults

    def snapshot(self, path: Path) -> None:
        create_private(path)
        try:
            with self.aside() as connection:
                connection.execute("VACUUM INTO ?", [str(path)])
        except DiskFull as error:
            raise DiskFull("There is no room for the backup. Free space and retry.") from error

    def beyond_reach(self) -> list[str]:
        if self.path is None:
            return []
        folder, name = self.path.parent, glob.escape(self.path.name)
        files = (file for why in (DAMAGED, REPLACED) for file in folder.glob(f"{name}{why}*"))
        kept = {re.sub("-(wal|shm|journal)$", "", str(file)) for file in files}
        advice = "An old log is kept as {}. Delete it, and its -wal, yourself."
        return [advice.format(name) for name in sorted(kept)]

    def scrub(self) -> None:
        if self.path is None:
            return
        file = _plain_file(self.path)
        with self.aside() as reader:
            shape = "SELECT * FROM pragma_page_size, pragma_page_count, pragma_auto_vacuum"
            size, pages, has_page_maps = reader.execute(shape).fetchone()
            if has_page_maps or pages >= MOST_PAGES // 2:
                # Such a file has pages whose kind cannot be told from their first byte.
                self.write(sqlite3.Connection.execute, "VACUUM")
                self._freeze_file(reader, size, lambda _: None)
                return
            sweep = partial(zero_unused, file, size)
            self._freeze_file(reader, size, lambda _: None)
            sweep(range(1, self.path.stat().st_size // size + 1))
            # Writers have gone on, and the pages that they put in the WAL were not yet clean.
            self._freeze_file(reader, size, sweep)
        flush(file.fileno())

    def _freeze_file(
        self, reader: sqlite3.Connection, page_size: int, then: Callable[[set[int]], None]
    ) -> None:
        """Empty the WAL, and call `then` with the pages that it had, before anyone else writes.

        `reader` is left in a transaction, which keeps every checkpoint out of the file.
        """
        written: set[int] = set()
        for _ in tries(self.options.timeout, longest_pause=0.1):
            with self.locked() as writer:
                reader.rollback()
                with mapped(Path(f"{self.name}-wal")) as wal:
                    written.update(page_numbers(wal, page_size))
                # It waits for readers only briefly, since agents cannot write while it does.
                writer.execute("PRAGMA busy_timeout=20")
                try:
                    blocked, *_ = writer.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
                finally:
                    writer.execute(f"PRAGMA busy_timeout={int(self.options.timeout * 1000)}")
                reader.executescript("BEGIN; SELECT count(*) FROM sqlite_master")
                # Only a reader that began with an empty WAL keeps every checkpoint out.
                if not (blocked or self._has_wal()):
                    then(written)
                    # Or it would write its own copies back. Other connections drop theirs anyway.
                    writer.execute("PRAGMA shrink_memory")
                    return
        raise ErasureIncomplete("A reader is holding an old view of the log: close it.")

    def _open_derived(self) -> "Derived":
        from .derived import SQLiteDerived

        return SQLiteDerived(self.path)

    @contextmanager
    def unguarded(self) -> Iterator[None]:
        # The trigger is back before the commit, so no other connection ever finds it missing.
        with self.locked() as writer:
            writer.execute("DROP TRIGGER IF EXISTS events_no_update")
            yield
            writer.execute(f"CREATE TRIGGER events_no_update {TRIGGERS['events_no_update']}")

    def _insert(
        self, writer: sqlite3.Connection, rows: Sequence[tuple[Any, ...]], sync: bool
    ) -> Sequence[int] | None:
        try:
            if len(rows) == 1 and (self.options.durable or not sync):
                return (writer.execute(*_bound(rows[0])).lastrowid or 0,)
            if len(rows) >= _LARGE_BATCH:
                writer.execute(LONG_WAL)
            with self._transaction(writer, sync):
                for sql, alike in groupby(map(_bound, rows), itemgetter(0)):
                    writer.executemany(sql, map(itemgetter(1), alike))
                (last,) = writer.execute("SELECT last_insert_rowid()").fetchone()
        except sqlite3.IntegrityError:
            return None
        return range(last - len(rows) + 1, last + 1)

    @contextmanager
    def _transaction(self, writer: sqlite3.Connection, sync: bool) -> Iterator[None]:
        """Inside another, it is a savepoint. `sync` makes it durable whatever the options."""
        if writer.in_transaction:
            writer.execute("SAVEPOINT part")
            try:
                yield
            except GeneratorExit:
                raise
            except BaseException:
                if writer.in_transaction:
                    writer.execute("ROLLBACK TO part")
                    writer.execute("RELEASE part")
                raise
            writer.execute("RELEASE part")
            return
        syncs_more = sync and not self.options.durable
        abandoned = False
        try:
            if syncs_more:
                writer.execute("PRAGMA synchronous=FULL")
            # busy_timeout does not cover a read lock that upgrades, so take the write lock first.
            writer.execute("BEGIN IMMEDIATE")
            yield
            writer.execute("COMMIT")
        except GeneratorExit:
            # Collected after Ctrl+C struck inside `with` itself: the writer may be another's now.
            abandoned = True
            raise
        finally:
            if not abandoned:
                writer.rollback()
                if syncs_more:
                    writer.execute("PRAGMA synchronous=NORMAL")


def _insert_of(*columns: str) -> str:
    """The last column is the body, which is given as bytes."""
    values = "?, " * (len(columns) - 1) + "CAST(? AS TEXT)"
    # OR FAIL, like the triggers' RAISE(FAIL), spares SQLite a statement journal for each row.
    return f"INSERT OR FAIL INTO events ({', '.join(columns)}) VALUES ({values})"


_INSERT = _insert_of(*Row._fields)
# The driver is slow to bind None and bytes. So a row that has none of these columns leaves them
# out, and gives its bytes as `bytearray`.
_RARE = ("link", "topic", "key", "digest")
_INSERT_USUAL = _insert_of(*(name for name in Row._fields if name not in _RARE))


def _bound(row: tuple[Any, ...]) -> tuple[str, tuple[Any, ...]]:
    """The statement that inserts a row, and its parameters."""
    session, seq, run, at, tag, version, link, topic, batch, key, salt, digest, hash, crc, body = (
        row
    )
    # A damaged row that is being copied may lack its salt or body.
    if not (link is topic is key is digest is None) or salt is None or body is None:
        return _INSERT, row
    salt, hash, body = bytearray(salt), bytearray(hash), bytearray(body)
    return _INSERT_USUAL, (session, seq, run, at, tag, version, batch, salt, hash, crc, body)


def _plain_file(path: Path) -> FileIO:
    """The database as a plain file, for one user at a time, who must not close it."""
    with no_fork:
        file = _files.get(path)
        if file and not os.path.samestat(os.fstat(file.fileno()), path.stat()):
            file.close()
        if file is None or file.closed:
            file = _files[path] = FileIO(path, "r+")
        return file


@cache
def _expected_definitions() -> dict[str, str]:
    with closing(connect(":memory:")) as connection:
        create_tables(connection)
        return _definitions(connection)


def _definitions(connection: sqlite3.Connection) -> dict[str, str]:
    found = connection.execute("SELECT type, name, sql FROM sqlite_master")
    return {
        f"{kind} {name}": "".join(str(sql).replace('"', "").split()) for kind, name, sql in found
    }


@lru_cache(256)
def _byte_of(session: str, seq: int) -> int:
    """Where a mark is in `PATH-calls`."""
    return int.from_bytes(sha256(f"{seq} {session}".encode()).digest()[:7])


class _FileMarks(Marks):
    """Locks on single bytes of `PATH-calls`, which is open only while it has one."""

    def __init__(self, log: Path) -> None:
        self._path = beside(log, "-calls")
        self._fd: int | None = None
        self._places: set[int] = set()
        super().__init__()

    def _lock(self, key: int, shared: bool) -> bool:
        if key in self._places:
            return True
        try:
            if self._fd is None:
                self._fd = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)
            self._places.add(key)
            return lock(self._fd, shared, key, 1)
        except OSError as error:
            raise translate(error, self._path) from error

    def _unlock(self, key: int) -> None:
        if self._fd is not None:
            unlock(self._fd, key, 1)
        self._places.discard(key)
        if not self._places:
            self._disown()

    def _disown(self) -> None:
        fd, self._fd, self._places = self._fd, None, set()
        if fd is not None:
            os.close(fd)
