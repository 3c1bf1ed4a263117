"""The connections to one log file, the locks around them, and their errors as ours."""

import errno
import re
import sqlite3
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from ...errors import CorruptLog, DiskFull, KernelError, LockTimeout, ReadOnlyLog, StorageError
from ...polling import tries
from ..base import Options, Store, no_log, opened_read_only, timed_out, was_closed
from ..disk import FileLock, beside, create_private
from ..processes import disconnect_around_forks
from . import layout
from .layout import corrupt, size_of

FAILURES = (sqlite3.Error, OSError, UnicodeDecodeError)
# We begin transactions ourselves, and our own locks keep threads apart.
connect = partial(sqlite3.connect, isolation_level=None, check_same_thread=False)

# A synced commit takes twice as long while the WAL is still growing, so a short WAL suits an agent.
# Large batches and unsynced commits would fill that too often: a checkpoint costs three syncs.
SHORT_WAL, LONG_WAL = "PRAGMA wal_autocheckpoint=500", "PRAGMA wal_autocheckpoint=2000"
# For `VACUUM INTO`.
_LEAST_VERSION = (3, 27)
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
# Damage to the header, or to a name in the schema's text, shows only as a plain SQLITE_ERROR.
_ALTERED = re.compile("no such (table|column)|has no column|unsupported file format")
_NOT_WRITABLE = (sqlite3.SQLITE_READONLY, sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_PERM)
# A quota or a file size limit is reported as a failed write, not as SQLITE_FULL.
_NO_ROOM = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE, sqlite3.SQLITE_IOERR_SHMSIZE)
_T = TypeVar("_T")


class Database(Store):
    """One held connection for writing and one for reading, so that neither waits for the other.

    Writers hold `PATH-lock`, which keeps commits and checkpoints apart (see `has_wal_reset_bug`).
    It is taken on every SQLite, since another process may have an older one. Everyone who has
    the log open shares `PATH-live`, so that recovery can tell when nobody has.
    """

    def __init__(self, path: Path | None, options: Options) -> None:
        super().__init__(str(path or ":memory:"), options)
        self.path = path
        self._writing, self._aside = threading.RLock(), threading.RLock()
        self._reading = threading.RLock() if path else self._writing
        # RLock has no public way to ask this, and Ctrl+C could leave a flag of our own wrong.
        self._is_writing: Callable[[], bool] = self._writing._is_owned  # type: ignore[attr-defined]  # noqa: SLF001
        self._closed = False
        self._writer: sqlite3.Connection | None = None
        self._reader: sqlite3.Connection | None = None
        self._lock: FileLock | None = None
        self._live: FileLock | None = None
        disconnect_around_forks(self)
        try:
            with translating(self.name, options.timeout), self._aside:
                self._open_file(path) if path else self._open_memory()
        except BaseException:
            self.close()
            raise

    def fetch(self, sql: str, parameters: dict[str, Any]) -> list[tuple[Any, ...]]:
        try:
            with self._reading:
                self._reader = reader = self._reader or self._new_reader()
                if reader:
                    return _fetch(reader, sql, parameters)
                # Nothing may be cached from a file that is read without locks.
                with closing(self._connect("immutable=1")) as unlocked:
                    return _fetch(unlocked, sql, parameters)
        except FAILURES as error:
            raise translate(error, self.name, self.options.timeout) from error

    def execute(self, sql: str, parameters: Sequence[dict[str, Any]]) -> None:
        self.write(sqlite3.Connection.executemany, sql, parameters)

    def write(self, step: Callable[..., _T], *arguments: Any) -> _T:
        """Call `step` with the writing connection, under the write lock, which it may take again.

        Unlike a `with`, this leaves no moment at which Ctrl+C would keep the lock held.
        """
        try:
            if self._is_writing():
                return step(self._writer or self._connect_writer(), *arguments)
            try:
                result = step(self._acquire(), *arguments)
                self._release()
            except BaseException:
                self._release()
                raise
        except FAILURES as error:
            raise translate(error, self.name, self.options.timeout) from error
        return result

    @contextmanager
    def locked(self) -> Iterator[sqlite3.Connection]:
        """As `write`, for a block."""
        with translating(self.name, self.options.timeout):
            if self._is_writing():
                yield self._writer or self._connect_writer()
                return
            try:
                yield self._acquire()
                self._release()
            except BaseException:
                self._release()
                raise

    @contextmanager
    def aside(self) -> Iterator[sqlite3.Connection]:
        """A connection for a long read, which holds up neither appends nor other reads."""
        with translating(self.name, self.options.timeout), self._aside:
            if self.path is None:
                with self._reading:
                    yield self._reader or self._connect("mode=memory")
                return
            with closing(self._new_reader() or self._connect("immutable=1")) as connection:
                connection.text_factory = _lenient
                yield connection

    @contextmanager
    def disconnected(self) -> Iterator[None]:
        with self._aside, self._writing, self._reading:
            if self.path or self._closed:
                # The writer goes last, to fold the WAL into the file if nobody else has it open.
                for held in (self._reader, self._writer, self._lock):
                    if held:
                        held.close()
                self._reader = self._writer = self._lock = None
            yield

    def close(self) -> None:
        super().close()
        self._closed = True
        with self.disconnected():
            if self._live:
                self._live.close()

    def _acquire(self) -> sqlite3.Connection:
        if not self._writing.acquire(True, self.options.timeout):
            raise timed_out(self.name, self.options.timeout)
        writer = self._writer or self._connect_writer()
        if self._lock:
            self._lock.acquire(self.options.timeout)
        return writer

    def _release(self) -> None:
        """Give back whatever is held, however far `_acquire` or an earlier `_release` came."""
        if self._is_writing():
            if self._writer and self._writer.in_transaction:
                self._writer.rollback()
            if self._lock:
                self._lock.release()
            self._writing.release()

    def _open_memory(self) -> None:
        self._reader = self._connect("mode=memory")
        layout.create_tables(self._reader)
        self._writer = None if self.options.read_only else self._reader

    def _open_file(self, path: Path) -> None:
        if path.is_dir():
            raise StorageError(f"{path} is a folder. Name a file, such as {path / 'log.db'}.")
        # First, since a recovery that is under way moves the file.
        if opened_before := beside(path, "-live").exists():
            self._join(path)
        if beside(path, "-recovery").exists():
            raise corrupt(path, "a recovery or a restore was interrupted")
        size = size_of(path)
        if size and not beside(path, "-lock").exists():
            layout.refuse_foreign(path)
        if not opened_before:
            layout.refuse_wrong_wal(path)
        # SQLite would take it for a new log and delete the WAL. Another may be making it just now.
        if not size and self._has_wal() and not size_of(path):
            raise CorruptLog(
                f"{path} is missing or empty, but {path}-wal holds its latest events. If you moved "
                "the log, put it back or move the -wal with it. Otherwise run `kernel recover` to "
                "save those events, or delete the -wal to start afresh."
            )
        if self.options.read_only:
            if size:
                with self.aside() as connection:
                    if layout.has_tables(connection, path):
                        return
            raise no_log(path)
        if size and layout.is_backup(path):
            raise ReadOnlyLog(
                f"{path} is a backup. Going on from it could repeat a tool or bring back what was "
                f"erased since. Put it in place with `kernel restore {path}`, or open it with "
                "read_only=True."
            )
        if self._live is None:
            create_private(beside(path, "-live"))
            self._join(path)
        create_private(path)
        with self.locked() as writer:
            if not layout.has_tables(writer, path):
                layout.make_private(path)
                layout.create_tables(writer)
            if writer.execute("PRAGMA journal_mode=WAL").fetchone() != ("wal",):
                raise StorageError(f"{path} cannot have a WAL. Keep the log on a local disk.")

    def _join(self, path: Path) -> None:
        """Take a share of `PATH-live`."""
        try:
            self._live = FileLock(beside(path, "-live"), create=False)
        except PermissionError:
            # A log may be shared for reading while its lock files stay private.
            if self.options.read_only:
                return None
            raise
        for _ in tries(self.options.timeout):
            # The first to come checks what a crash left.
            with suppress(LockTimeout):
                if self._has_wal():
                    self._live.acquire(0)
                    layout.refuse_wrong_wal(path)
                    self._live.release()
            with suppress(LockTimeout):
                return self._live.acquire(0, shared=True)
        raise timed_out(path, self.options.timeout)

    def _has_wal(self) -> bool:
        return size_of(Path(f"{self.name}-wal")) > 0

    def _connect(self, mode: str) -> sqlite3.Connection:
        if self._closed:
            raise was_closed(self.name)
        uri = layout.uri(self.path, mode) if self.path else f"file::memory:?{mode}"
        return connect(uri, uri=True, timeout=self.options.timeout)

    def _connect_writer(self) -> sqlite3.Connection:
        if self.options.read_only:
            raise opened_read_only(self.name)
        writer = self._connect("mode=rw")
        try:
            sync, wal = ("FULL", SHORT_WAL) if self.options.durable else ("NORMAL", LONG_WAL)
            writer.executescript(
                f"PRAGMA synchronous={sync}; PRAGMA fullfsync=ON; PRAGMA secure_delete=ON;"
                f"PRAGMA cell_size_check=ON; PRAGMA journal_size_limit=67108864; {wal}"
            )
            self._lock = FileLock(Path(f"{self.name}-lock"))
        except BaseException:
            writer.close()
            raise
        self._writer = writer
        return writer

    def _new_reader(self) -> sqlite3.Connection | None:
        """None for a closed log in a folder where SQLite cannot make its side files."""
        reader = self._connect("mode=ro")
        try:
            reader.execute("PRAGMA cell_size_check=ON")
            reader.execute("PRAGMA schema_version")
        except FAILURES as error:
            reader.close()
            if isinstance(translate(error, self.name), ReadOnlyLog) and not self._has_wal():
                return None
            raise
        return reader


def _fetch(reader: sqlite3.Connection, sql: str, parameters: dict[str, Any]) -> list[Any]:
    try:
        return reader.execute(sql, parameters).fetchall()
    except sqlite3.OperationalError as error:
        if "decode to UTF-8" not in str(error):
            raise
    # Damaged text is let through, to fail its row's checksum rather than the whole read.
    reader.text_factory = _lenient
    try:
        return reader.execute(sql, parameters).fetchall()
    finally:
        reader.text_factory = str


def _lenient(raw: bytes) -> str:
    return raw.decode(errors="replace")


def has_wal_reset_bug(version: tuple[int, int, int]) -> bool:
    """Whether a commit that races another connection's checkpoint can corrupt the file."""
    backported = (3, 44, 6) <= version < (3, 45) or (3, 50, 7) <= version < (3, 51)
    return version < (3, 51, 3) and not backported


class Lacking(StorageError):
    """This build of SQLite cannot do it, so neither recovering nor rebuilding would help."""


@contextmanager
def translating(name: object, timeout: float = 0) -> Iterator[None]:
    try:
        yield
    except FAILURES as error:
        raise translate(error, name, timeout) from error


def translate(error: BaseException, name: object, timeout: float = 0) -> KernelError:
    """SQLite's or the system's error, as ours."""
    code, number = getattr(error, "sqlite_errorcode", 0), getattr(error, "errno", None)
    kind = code & 0xFF
    if kind in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED):
        return timed_out(name, timeout)
    if code in _NO_ROOM or number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return DiskFull(
            f"There is no room to write {name}. The log is whole: free space and retry."
        )
    if kind in _NOT_WRITABLE or number in (errno.EACCES, errno.EPERM, errno.EROFS):
        return ReadOnlyLog(
            f"{name} or its folder cannot be opened for writing. Check their owner and "
            "permissions, or open the log with read_only=True."
        )
    plain = str(error) if kind == sqlite3.SQLITE_ERROR else ""
    if kind in _DAMAGE or _ALTERED.search(plain) or isinstance(error, UnicodeDecodeError):
        return corrupt(name, error)
    if "no such module: fts5" in plain:
        need = "Search and recall need SQLite's FTS5 extension"
    elif plain and sqlite3.sqlite_version_info < _LEAST_VERSION:
        need = "This needs SQLite {}.{} or later".format(*_LEAST_VERSION)
    else:
        return StorageError(f"{name} could not be used: {error}.")
    return Lacking(
        f"{need}, which this Python lacks (it has SQLite {sqlite3.sqlite_version}). The log is "
        "whole. Use another build of Python, such as python.org's or conda-forge's."
    )
