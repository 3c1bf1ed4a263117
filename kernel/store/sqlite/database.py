"""The connections to one log file, and the locks around them."""

import os
import sqlite3
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from io import FileIO
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakSet

from ...errors import LockTimeout, NotFound, ReadOnlyLog, StorageError
from ...polling import tries
from .. import process_forks
from ..base import Options
from ..chain import is_readable
from ..disk import FileLock, beside, create_private, timed_out
from . import layout
from .failures import FAILURES, corrupt, foreign_wal, orphaned_wal, translate
from .salvage import Pages
from .swapping import marker
from .wal import Bytes, commits, mapped

# Twice the default: each checkpoint costs three syncs, however little it holds.
_CHECKPOINT_PAGES = 2000
_T = TypeVar("_T")

# On POSIX, closing any descriptor of a file drops all the locks that SQLite has on it in this
# process. So one that we open ourselves stays open until the last `Database` on its file closes.
_open: "WeakSet[Database]" = WeakSet()
_files: dict[Path, FileIO] = {}


def has_wal_reset_bug(version: tuple[int, int, int]) -> bool:
    """Whether a commit that races another connection's checkpoint can corrupt the file."""
    backported = (3, 44, 6) <= version < (3, 45) or (3, 50, 7) <= version < (3, 51)
    return version < (3, 51, 3) and not backported


class Database:
    """One held connection for writing and one for reading, so that neither waits for the other.

    Writers hold `PATH-lock`, which keeps commits and checkpoints apart (see `has_wal_reset_bug`).
    It is taken on every SQLite, since another process may have an older one. Everyone who has
    the log open shares `PATH-live`, so that recovery can tell when nobody has.
    """

    def __init__(self, path: Path | None, options: Options) -> None:
        self.path = path
        self.name = str(path or ":memory:")
        self._options = options
        self._writing = threading.RLock()
        self._reading = threading.RLock() if path else self._writing
        self._aside = threading.RLock()
        # RLock has no public way to ask this, and Ctrl+C could leave a flag of our own wrong.
        self._is_writing: Callable[[], bool] = self._writing._is_owned  # type: ignore[attr-defined]  # noqa: SLF001
        self._closed = False
        self._writer: sqlite3.Connection | None = None
        self._reader: sqlite3.Connection | None = None
        self._lock: FileLock | None = None
        self._live: FileLock | None = None
        with process_forks.held_off:
            process_forks.watch(self)
            _open.add(self)
        try:
            with self._aside:
                self._open_file(path) if path else self._open_memory()
        except BaseException as error:
            self.close()
            if isinstance(error, FAILURES):
                raise self.translate(error) from error
            raise

    def write(self, step: Callable[..., _T], *arguments: Any) -> _T:
        """Call `step` with the writing connection, under the write lock, which it may take again.

        Unlike a `with`, this leaves no moment at which Ctrl+C would keep the lock held.
        """
        if self._is_writing():
            return step(self._writer or self._connect_writer(), *arguments)
        try:
            result = step(self._acquire(), *arguments)
            self._release()
        except BaseException:
            self._release()
            raise
        return result

    @contextmanager
    def locked(self) -> Iterator[sqlite3.Connection]:
        """The writing connection, under the write lock, with its errors as ours."""
        try:
            if self._is_writing():
                yield self._writer or self._connect_writer()
                return
            try:
                yield self._acquire()
                self._release()
            except BaseException:
                self._release()
                raise
        except FAILURES as error:
            raise self.translate(error) from error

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
            raise self.translate(error) from error

    @contextmanager
    def aside(self) -> Iterator[sqlite3.Connection]:
        """A connection for a long read, which holds up neither appends nor other reads."""
        try:
            with self._aside, ExitStack() as stack:
                if self.path is None:
                    stack.enter_context(self._reading)
                    yield self._reader or self._connect("mode=memory")
                    return
                connection = self._new_reader() or self._connect("immutable=1")
                connection.text_factory = _lenient
                yield stack.enter_context(closing(connection))
        except FAILURES as error:
            raise self.translate(error) from error

    def file(self) -> FileIO:
        """The database as a plain file, for one user at a time, who must not close it."""
        assert self.path is not None
        with process_forks.held_off:
            file = _files.get(self.path)
            if file and not os.path.samestat(os.fstat(file.fileno()), self.path.stat()):
                file.close()
            if file is None or file.closed:
                file = _files[self.path] = FileIO(self.path, "r+")
            return file

    def translate(self, error: BaseException) -> Exception:
        return translate(error, self.name, self._options.timeout)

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
        self._closed = True
        with self.disconnected():
            if self._live:
                self._live.close()
        with process_forks.held_off:
            _open.discard(self)
            for path in _files.keys() - {database.path for database in _open}:
                _files.pop(path).close()

    def _acquire(self) -> sqlite3.Connection:
        if not self._writing.acquire(True, self._options.timeout):
            raise timed_out(self.name, self._options.timeout)
        writer = self._writer or self._connect_writer()
        if self._lock:
            self._lock.acquire(self._options.timeout)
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
        self._writer = None if self._options.read_only else self._reader

    def _open_file(self, path: Path) -> None:
        if path.is_dir():
            raise StorageError(f"{path} is a folder. Name a file, such as {path / 'log.db'}.")
        # First, since a recovery that is under way moves the file.
        if known := beside(path, "-live").exists():
            self._join(path)
        if marker(path).exists():
            raise corrupt(path, "a recovery or a restore was interrupted")
        size = _size(path)
        if size and not beside(path, "-lock").exists():
            layout.refuse_foreign(path)
        if not known:
            _refuse_wrong_wal(path)
        # SQLite would take it for a new log and delete the WAL. Another may be making it just now.
        if not size and _has_wal(path) and not _size(path):
            raise orphaned_wal(path)
        if self._options.read_only:
            self._open_for_reading(path, exists=bool(size))
            return
        if size and layout.is_backup(path):
            raise layout.backup_error(path)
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

    def _open_for_reading(self, path: Path, exists: bool) -> None:
        if exists:
            with closing(self._new_reader() or self._connect("immutable=1")) as connection:
                if layout.has_tables(connection, path):
                    return
        raise NotFound(f"There is no log at {path}. Name one with --log or $KERNEL_LOG.")

    def _join(self, path: Path) -> None:
        try:
            self._live = FileLock(beside(path, "-live"), create=False)
        except PermissionError:
            # A log may be shared for reading while its lock files stay private.
            if self._options.read_only:
                return None
            raise
        for _ in tries(self._options.timeout):
            # The first to come checks what a crash left.
            with suppress(LockTimeout):
                if _has_wal(path):
                    self._live.acquire(0)
                    _refuse_wrong_wal(path)
                    self._live.release()
            with suppress(LockTimeout):
                return self._live.acquire(0, shared=True)
        raise timed_out(path, self._options.timeout)

    def _connect(self, mode: str) -> sqlite3.Connection:
        if self._closed:
            raise StorageError(f"{self.name} has been closed. Open it again with kernel.open.")
        return sqlite3.connect(
            layout.uri(self.path, mode) if self.path else f"file::memory:?{mode}",
            uri=True,
            timeout=self._options.timeout,
            isolation_level=None,
            check_same_thread=False,
        )

    def _connect_writer(self) -> sqlite3.Connection:
        if self._options.read_only:
            raise ReadOnlyLog(f"{self.name} was opened with read_only=True. Open it without.")
        writer = self._connect("mode=rw")
        try:
            synchronous = "FULL" if self._options.durable else "NORMAL"
            writer.executescript(
                f"PRAGMA synchronous={synchronous}; PRAGMA fullfsync=ON; PRAGMA secure_delete=ON;"
                "PRAGMA cell_size_check=ON; PRAGMA journal_size_limit=67108864;"
                f"PRAGMA wal_autocheckpoint={_CHECKPOINT_PAGES}"
            )
            self._lock = FileLock(beside(Path(self.name), "-lock"))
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
            if isinstance(self.translate(error), ReadOnlyLog) and not _has_wal(Path(self.name)):
                return None
            raise
        return reader


def _refuse_wrong_wal(path: Path) -> None:
    # SQLite holds no lock on the WAL, so opening it here drops none.
    with mapped(beside(path, "-wal")) as wal:
        if path.exists() and commits(wal).broken:
            raise corrupt(path, "its WAL has a hole, and the commits after it would be dropped")
        if wal and _size(path) and _is_anothers(wal, path):
            raise foreign_wal(path)


def _is_anothers(wal: Bytes, path: Path) -> bool:
    """Whether the WAL's events fail to go on from the file's. SQLite itself does not look."""
    if layout.is_backup(path):
        return True
    if (found := layout.peek(path, "SELECT coalesce(max(position), 0) FROM events")) is None:
        return False
    ((last,),), leaves_a_gap = found, False
    for position, row, _ in Pages(b"", wal).rows(oldest_first=True):
        if not is_readable(row):
            continue
        if position <= last + 1:
            stored = layout.peek(path, "SELECT hash FROM events WHERE position = ?", position)
            return bool(stored) and stored != [(row.hash,)]
        leaves_a_gap = True
    return leaves_a_gap


def _has_wal(path: Path) -> bool:
    return _size(beside(path, "-wal")) > 0


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except (FileNotFoundError, NotADirectoryError):
        return 0


def _lenient(raw: bytes) -> str:
    return raw.decode(errors="replace")


def _fetch(
    connection: sqlite3.Connection, sql: str, parameters: dict[str, Any]
) -> list[tuple[Any, ...]]:
    try:
        return connection.execute(sql, parameters).fetchall()
    except sqlite3.OperationalError as error:
        if "decode to UTF-8" not in str(error):
            raise
    # Damaged text is let through, to fail its row's checksum rather than the whole read.
    connection.text_factory = _lenient
    try:
        return connection.execute(sql, parameters).fetchall()
    finally:
        connection.text_factory = str
