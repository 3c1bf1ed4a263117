"""Derived data in a second SQLite file, `PATH-derived`."""

import os
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from sqlalchemy import Connection, Engine, NullPool, StaticPool, create_engine, inspect
from sqlalchemy.exc import DBAPIError

from ...errors import CorruptLog, KernelError, ReadOnlyLog
from .. import process_forks
from ..derived import PATIENCE, Derived
from ..disk import beside, create_private, holding
from .failures import translate
from .outside_writes import watching

if TYPE_CHECKING:
    from ..derived import TextIndex


class SQLiteDerived(Derived):
    """Each transaction has the file to itself, on a connection of its own and with no WAL.

    So no process keeps a handle on it, and it can be deleted at any time. Where the folder
    cannot be written, a temporary database stands in until the log is closed.
    """

    def __init__(self, log: Path | None) -> None:
        self._path = beside(log, "-derived") if log else None
        self._using = threading.RLock()
        self._connection: Connection | None = None
        self._temporary: Engine | None = None
        self._was_changed = False
        process_forks.watch(self, first=True)

    @contextmanager
    def writing(self) -> Iterator[Connection]:
        with self._using:
            if self._connection is not None:
                yield self._connection
                return
            try:
                with ExitStack() as stack:
                    self._connection = stack.enter_context(self._engine(stack).begin())
                    self._connection.exec_driver_sql("BEGIN")
                    yield self._connection
            except (DBAPIError, sqlite3.Error) as error:
                cause = getattr(error, "orig", error)
                raise _translate(cause, self._path or "Derived data") from error
            finally:
                self._connection = None

    reading = writing

    def drop(self) -> None:
        with self._using:
            self.close()
            if self._path is None or not os.access(self._path.parent, os.W_OK):
                return
            with ExitStack() as stack:
                if self._writable(self._path):
                    stack.enter_context(holding(beside(self._path, "-lock"), PATIENCE))
                self._path.unlink(missing_ok=True)
                beside(self._path, "-journal").unlink(missing_ok=True)

    def keep_only(self, connection: Connection, prefixes: tuple[str, ...]) -> None:
        if self._path and connection.engine is self._temporary:
            raise ReadOnlyLog(f"{self._path} cannot be written. Delete it.")
        for table in inspect(connection).get_table_names():
            if not table.startswith(prefixes):
                connection.exec_driver_sql(f'DROP TABLE "{table}"')
        # EXTRA also syncs the removal of the journal, which holds the old pages.
        for statement in ("COMMIT", "PRAGMA synchronous=EXTRA", "VACUUM"):
            connection.exec_driver_sql(statement)

    def text_index(self) -> "TextIndex":
        from .text_index import SQLiteTextIndex

        return SQLiteTextIndex()

    def close(self) -> None:
        with self._using:
            if self._temporary:
                self._temporary.dispose()
            self._temporary = None

    @contextmanager
    def disconnected(self) -> Iterator[None]:
        with self._using:
            self.close()
            yield

    def _engine(self, stack: ExitStack) -> Engine:
        if self._path and self._writable(self._path):
            try:
                lock = beside(self._path, "-lock")
                stack.enter_context(holding(lock, PATIENCE))
                # Never twice in a row: if a file's time does not hold still, no rebuild would end.
                watch = watching(self._path, lock, delete=not self._was_changed)
                self._was_changed = stack.enter_context(watch)
                create_private(self._path)
            except OSError as error:
                raise _translate(error, self._path) from error
            return self._on_disk
        if self._temporary is None:
            # An empty name is a private file that SQLite deletes.
            self._temporary = _engine("" if self._path else ":memory:", StaticPool)
        return self._temporary

    @cached_property
    def _on_disk(self) -> Engine:
        return _engine(str(self._path), NullPool)

    @staticmethod
    def _writable(path: Path) -> bool:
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
    def connect() -> sqlite3.Connection:
        connection = sqlite3.connect(name, isolation_level=None, check_same_thread=False)
        try:
            # Most builds have secure_delete off, and would leave erased text in free pages.
            connection.executescript(
                "PRAGMA synchronous=NORMAL; PRAGMA cache_size=-32000; PRAGMA secure_delete=ON"
            )
        except (sqlite3.Error, UnicodeDecodeError) as error:
            connection.close()
            raise _translate(error, name) from error
        return connection

    return create_engine("sqlite://", creator=connect, poolclass=pool, hide_parameters=True)
