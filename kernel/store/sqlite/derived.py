"""Derived data in a second SQLite file, `PATH-derived`."""

import os
import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from io import FileIO
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from sqlalchemy import Connection, Engine, NullPool, Select, StaticPool, column, select, table
from sqlalchemy.exc import DBAPIError

from ...errors import CorruptLog, KernelError, ReadOnlyLog
from ..derived import PATIENCE, Derived, Keep
from ..disk import beside, create_private, holding
from ..processes import disconnect_around_forks
from .database import connect, translate

_TERMS = table("search_terms", column("rowid", sa.Integer), column("search_terms"), column("terms"))
_OLD = table("old_entries", column("doc"), column("term"))
# The note in the lock file. Windows lets nobody else touch the first byte there.
_NOTE_OFFSET, _NOTE_WIDTH = 1, 48
# What a crash leaves. The journal keeps that file sound, so it is taken as it is.
_IN_USE = b"in use".ljust(_NOTE_WIDTH)
_BACKDATE_NS = 2 * 10**9


class SQLiteDerived(Derived):
    """Each transaction has the file to itself, on a connection of its own and with no WAL.

    So no process keeps a handle on it, and it can be deleted at any time. Where the folder
    cannot be written, a temporary database stands in until the log is closed.
    """

    def __init__(self, log: Path | None) -> None:
        self._path = beside(log, "-derived") if log else None
        self._using = threading.RLock()
        self._connection: Connection | None = None
        self._on_disk = _engine(str(self._path), NullPool)
        # An empty name is a private file that SQLite deletes.
        self._temporary = _engine("" if log else ":memory:", StaticPool)
        self._was_changed = False
        disconnect_around_forks(self, first=True)

    @contextmanager
    def writing(self) -> Iterator[Connection]:
        with self._using:
            if self._connection is not None:
                yield self._connection
                return
            try:
                with ExitStack() as stack:
                    self._connection = stack.enter_context(self._choose_engine(stack).begin())
                    self._connection.exec_driver_sql("BEGIN")
                    yield self._connection
            except (DBAPIError, sqlite3.Error) as error:
                cause = getattr(error, "orig", error)
                raise _translate(cause, self._path or "Derived data") from error
            finally:
                self._connection = None

    reading = writing

    def drop(self) -> None:
        with self._using, ExitStack() as stack:
            self.close()
            if self._path and os.access(self._path.parent, os.W_OK):
                if _is_writable(self._path):
                    stack.enter_context(holding(beside(self._path, "-lock"), PATIENCE))
                self._path.unlink(missing_ok=True)
                beside(self._path, "-journal").unlink(missing_ok=True)

    def keep_only(self, connection: Connection, prefixes: tuple[str, ...]) -> None:
        if self._path and connection.engine is self._temporary:
            raise ReadOnlyLog(f"{self._path} cannot be written. Delete it.")
        for name in sa.inspect(connection).get_table_names():
            if not name.startswith(prefixes):
                connection.exec_driver_sql(f'DROP TABLE "{name}"')
        # EXTRA also syncs the removal of the journal, which holds the old pages.
        for statement in ("COMMIT", "PRAGMA synchronous=EXTRA", "VACUUM"):
            connection.exec_driver_sql(statement)

    def text_index(self) -> "_TextIndex":
        return _TextIndex()

    def close(self) -> None:
        with self._using:
            self._temporary.dispose()

    @contextmanager
    def disconnected(self) -> Iterator[None]:
        with self._using:
            self.close()
            yield

    def _choose_engine(self, stack: ExitStack) -> Engine:
        if not (self._path and _is_writable(self._path)):
            return self._temporary
        try:
            stack.enter_context(self._watching(self._path))
            create_private(self._path)
        except OSError as error:
            raise _translate(error, self._path) from error
        return self._on_disk

    @contextmanager
    def _watching(self, file: Path) -> Iterator[None]:
        """Lock the file, and delete it if another program has written to it since our last use.

        Checksums would have every query read the whole file. Instead, the lock file notes its size
        and time as we left them. That misses changes beneath the file system, as of a failing disk.
        """
        with holding(lock := beside(file, "-lock"), PATIENCE), FileIO(lock, "r+") as note:
            note.seek(_NOTE_OFFSET)
            found = _size_and_time(file)
            changed = note.read(_NOTE_WIDTH) not in (found, _IN_USE)
            # Never twice in a row: if a file's time does not hold still, no rebuild would end.
            if changed and not self._was_changed:
                file.unlink(missing_ok=True)
            note.seek(_NOTE_OFFSET)
            note.write(_IN_USE)
            self._was_changed = changed
            try:
                yield
            finally:
                with suppress(OSError):
                    # Or a write within the same tick of the clock would leave the time as it is.
                    if _size_and_time(file) != found:
                        times = file.stat()
                        os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns - _BACKDATE_NS))
                with suppress(OSError):
                    note.seek(_NOTE_OFFSET)
                    note.write(_size_and_time(file))


def _size_and_time(file: Path) -> bytes:
    try:
        found = file.stat()
    except FileNotFoundError:
        return b"absent".ljust(_NOTE_WIDTH)
    return f"{found.st_size} {found.st_mtime_ns}".encode().ljust(_NOTE_WIDTH)


def _is_writable(path: Path) -> bool:
    files = [file for file in (path, beside(path, "-lock")) if file.exists()]
    return all(os.access(place, os.W_OK) for place in (path.parent, *files))


def _translate(error: BaseException, name: object) -> KernelError:
    ours = translate(error, name, PATIENCE)
    if not isinstance(ours, CorruptLog):
        return ours
    return CorruptLog(
        f"{name} is damaged ({error}). It holds only what is computed from the log: "
        "`kernel replay --all` rebuilds it."
    )


def _engine(name: str, pool: type[NullPool | StaticPool]) -> Engine:
    def create() -> sqlite3.Connection:
        connection = connect(name)
        try:
            # Most builds have secure_delete off, and would leave erased text in free pages.
            connection.executescript(
                "PRAGMA synchronous=NORMAL; PRAGMA cache_size=-32000; PRAGMA secure_delete=ON"
            )
        except (sqlite3.Error, UnicodeDecodeError) as error:
            connection.close()
            raise _translate(error, name) from error
        return connection

    return sa.create_engine("sqlite://", creator=create, poolclass=pool, hide_parameters=True)


class _TextIndex:
    """An FTS5 table that keeps neither text nor offsets."""

    def reset(self, connection: Connection) -> None:
        connection.exec_driver_sql("DROP TABLE IF EXISTS search_terms")
        connection.exec_driver_sql(
            "CREATE VIRTUAL TABLE search_terms USING fts5"
            "(terms, content='', detail=none, columnsize=0, tokenize=\"ascii tokenchars '_'\")"
        )

    def add(self, connection: Connection, entries: Sequence[tuple[int, str, list[str]]]) -> None:
        connection.exec_driver_sql(
            "INSERT INTO search_terms (rowid, terms) VALUES (?, ?)",
            [(id, f"_{owner} ".join([*terms, ""])) for id, owner, terms in entries],
        )

    def retain(self, connection: Connection, ids: Select[Any]) -> None:
        # FTS5 deletes a term by writing it once more, with a mark that can outlast a merge.
        # So what stays is copied to a new table.
        connection.exec_driver_sql("ALTER TABLE search_terms RENAME TO old_terms")
        connection.exec_driver_sql(
            "CREATE VIRTUAL TABLE old_entries USING fts5vocab(old_terms, instance)"
        )
        self.reset(connection)
        kept = select(_OLD.c.doc, sa.func.group_concat(_OLD.c.term, " ")).group_by(_OLD.c.doc)
        connection.execute(
            _TERMS.insert().from_select(["rowid", "terms"], kept.having(_OLD.c.doc.in_(ids)))
        )
        connection.exec_driver_sql("DROP TABLE old_entries")
        connection.exec_driver_sql("DROP TABLE old_terms")

    def having(
        self, connection: Connection, term: str, owner: str | None, keep: Keep, limit: int
    ) -> Sequence[int]:
        query, id = f'"{term}_"*' if owner is None else f'"{term}_{owner}"', _TERMS.c.rowid
        found = select(id).where(_TERMS.c.search_terms.match(query), keep(id))
        return connection.scalars(found.order_by(id.desc()).limit(limit)).all()
