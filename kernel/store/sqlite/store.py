"""The log in a SQLite file."""

import os
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from hashlib import sha256
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from sqlalchemy import LargeBinary, Text, bindparam, cast
from sqlalchemy.dialects import sqlite

from ...errors import InvalidInput
from ..base import Options, Store
from ..chain import Row
from ..disk import beside
from ..marks import Marks
from ..schema import events
from .database import Database
from .derived import SQLiteDerived
from .failures import FAILURES
from .layout import DIALECT, TRIGGERS
from .marks import marks_in

if TYPE_CHECKING:
    from ..base import Upkeep

_T = TypeVar("_T")
_SUFFIXES = (
    *("", "-wal", "-shm", "-journal", "-lock", "-live", "-calls"),
    *("-derived", "-derived-journal", "-derived-lock", "-recovery", "-recovery-lock"),
)

# Every file has the same statements.
_COMPILED: dict[str, tuple[str, dict[str, Any]]] = {}


def _insert_of(names: Sequence[str]) -> str:
    values = {name: bindparam(name, type_=Text) for name in names}
    # OR FAIL, like the triggers' RAISE(FAIL), spares SQLite a statement journal for each row.
    insert = events.insert().prefix_with("OR FAIL")
    insert = insert.values(values | {"body": cast(values["body"], Text)})
    return str(insert.compile(dialect=sqlite.dialect()))


_INSERT = _insert_of(Row._fields)
# The driver is slow to bind None and bytes. So a row that has none of these columns leaves them
# out, and gives its bytes as `bytearray`.
_RARE = ("link", "topic", "key", "digest")
_INSERT_USUAL = _insert_of([name for name in Row._fields if name not in _RARE])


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


class SQLiteStore(Store):
    def __init__(self, name: str, options: Options) -> None:
        super().__init__(DIALECT, cast(events.c.body, LargeBinary), options)
        self._compiled = _COMPILED
        # Resolved, so that every name for one file finds the same locks, in any working folder.
        try:
            path = None if name == ":memory:" else Path(name).expanduser().resolve()
        except (OSError, RuntimeError, ValueError) as error:
            raise InvalidInput(f"{name!r} cannot name a log ({error}). Choose another.") from None
        self.database = Database(path, options)
        self.name = self.database.name
        self._derived = SQLiteDerived(path)
        self._marks = marks_in(beside(path, "-calls")) if path else Marks()

    def fetch(self, sql: str, parameters: dict[str, Any]) -> list[tuple[Any, ...]]:
        return self.database.fetch(sql, parameters)

    def execute(self, sql: str, parameters: Sequence[dict[str, Any]]) -> None:
        with self.database.locked() as writer:
            writer.executemany(sql, parameters)

    def insert(self, rows: Sequence[tuple[Any, ...]], sync: bool = False) -> Sequence[int] | None:
        try:
            return self.database.write(self._insert, rows, sync)
        except sqlite3.IntegrityError:
            return None
        except FAILURES as error:
            raise self.database.translate(error) from error

    def exclusively(self, session: str, sync: bool, step: Callable[[], _T]) -> _T:
        try:
            return self.database.write(lambda _: Store.exclusively(self, session, sync, step))
        except FAILURES as error:
            raise self.database.translate(error) from error

    @contextmanager
    def exclusive(self, session: str | None, sync: bool = False) -> Iterator[None]:
        with self.database.locked() as writer, self._transaction(writer, sync):
            yield

    @contextmanager
    def unguarded(self) -> Iterator[None]:
        # The trigger is back before the commit, so no other connection ever finds it missing.
        with self.database.locked() as writer:
            writer.execute("DROP TRIGGER IF EXISTS events_no_update")
            yield
            writer.execute(f"CREATE TRIGGER events_no_update {TRIGGERS['events_no_update']}")

    def mark(self, session: str, seq: int, shared: bool = False) -> AbstractContextManager[bool]:
        place = int.from_bytes(sha256(f"{seq} {session}".encode()).digest()[:7])
        return self._marks.holding(place, shared)

    def has_marks(self) -> bool:
        # Looking must not make the file, and must work where nothing can be written.
        path = self.database.path
        return not path or os.access(beside(path, "-calls"), os.W_OK)

    def files(self) -> list[Path]:
        path = self.database.path
        return [beside(path, suffix) for suffix in _SUFFIXES] if path else []

    def derived(self) -> SQLiteDerived:
        return self._derived

    def upkeep(self) -> "Upkeep":
        from .upkeep import SQLiteUpkeep

        return SQLiteUpkeep(self.database, self.options.timeout)

    def close(self) -> None:
        self._derived.close()
        self.database.close()

    def _insert(
        self, writer: sqlite3.Connection, rows: Sequence[tuple[Any, ...]], sync: bool
    ) -> Sequence[int]:
        if len(rows) == 1 and (self.options.durable or not sync):
            return (writer.execute(*_bound(rows[0])).lastrowid or 0,)
        with self._transaction(writer, sync):
            for sql, alike in groupby(map(_bound, rows), itemgetter(0)):
                writer.executemany(sql, map(itemgetter(1), alike))
            (last,) = writer.execute("SELECT last_insert_rowid()").fetchone()
        return range(last - len(rows) + 1, last + 1)

    @contextmanager
    def _transaction(self, writer: sqlite3.Connection, sync: bool) -> Iterator[None]:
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
        raised = sync and not self.options.durable
        abandoned = False
        try:
            if raised:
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
                if raised:
                    writer.execute("PRAGMA synchronous=NORMAL")
