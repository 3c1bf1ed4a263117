"""The log in a schema of a PostgreSQL database."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import psycopg
from msgspec import Struct
from psycopg.errors import SerializationFailure, UniqueViolation
from sqlalchemy import func, literal_column

from ...errors import ConnectionLost, ReadOnlyLog, StorageError
from ...polling import poll
from ..base import Options, Store
from ..chain import Row
from ..derived import Derived
from ..schema import events
from . import fence, layout
from .address import Address
from .connections import Connection, Connections, begin
from .derived import PostgresDerived
from .failures import in_doubt, is_lost
from .marks import TIME_AFTER_RESTART, TIME_TO_RETURN, ServerMarks
from .upkeep import PostgresUpkeep
from .writes import Writes

_UPTIME = "SELECT extract(epoch FROM now() - pg_postmaster_start_time())::float"


class _Transaction(Struct):
    """`witness` is its last row so far, by which a commit that was not confirmed is looked up."""

    connection: Connection
    session: str | None = None
    sync: bool = False
    changed: bool = False
    witness: tuple[Any, ...] | None = None


class _Thread(threading.local):
    transaction: _Transaction | None = None


class PostgresStore(Store):
    def __init__(self, url: str, options: Options) -> None:
        body = func.convert_to(events.c.body, literal_column("'UTF8'"))
        self.address = address = Address(url)
        super().__init__(layout.DIALECT, body, options, address.schema)
        self.name = address.name
        self.connections = Connections(address, options.timeout)
        self._writes = Writes(address, options)
        self._marks = ServerMarks(self.connections)
        self._derived = PostgresDerived(self.connections)
        self._thread = _Thread()
        try:
            self.connections.run(lambda connection: layout.prepare(connection, address, options))
        except BaseException:
            self.close()
            raise

    def fetch(self, sql: str, parameters: dict[str, Any]) -> list[tuple[Any, ...]]:
        def ask(connection: Connection) -> list[tuple[Any, ...]]:
            return connection.execute(sql, parameters, binary=True).fetchall()

        if self._thread.transaction is None:
            return self.connections.run(ask)
        with self._translating():
            return ask(self._thread.transaction.connection)

    def execute(self, sql: str, parameters: Sequence[dict[str, Any]]) -> None:
        with self._joined() as transaction:
            transaction.connection.cursor().executemany(sql, parameters)
            transaction.changed = True

    def insert(self, rows: Sequence[tuple[Any, ...]], sync: bool = False) -> Sequence[int] | None:
        if not rows:
            return ()
        sessions = {row[0] for row in rows}
        if self._thread.transaction is None and len(sessions) == 1:
            return self._append(rows, sync) or None
        with self._joined(sync) as transaction:
            connection, last, positions = transaction.connection, Row(*rows[-1]), []
            try:
                # A plain append to the session that is held cannot clash, so needs no savepoint.
                if sessions == {transaction.session} and last.batch == len(rows) and not last.key:
                    positions = self._writes.append(connection, rows, transaction.sync)
                if not positions:
                    with connection.transaction():
                        positions = self._writes.add(connection, rows)
            except UniqueViolation:
                return None
            transaction.changed, transaction.witness = True, rows[-1]
            return positions

    @contextmanager
    def exclusive(self, session: str | None, sync: bool = False) -> Iterator[None]:
        self._require_writable()
        locks = self._writes.locks(session)
        if outer := self._thread.transaction:
            inner = self._thread.transaction = _Transaction(outer.connection, session, outer.sync)
            try:
                with self._translating(), outer.connection.transaction():
                    outer.connection.execute(locks)
                    yield
            finally:
                self._thread.transaction = outer
            outer.changed |= inner.changed
            outer.witness = inner.witness or outer.witness
            return
        start = (
            f'{begin(self.options.timeout)} SET LOCAL search_path = "{self.address.schema}";'
            f"{self._writes.commit_mode(sync)};{locks}"
        )
        with self._transaction(start) as transaction:
            transaction.session, transaction.sync = session, sync
            yield
            confirmed = self._commit(transaction.connection)
        if transaction.changed and not confirmed:
            self._confirm(start, transaction.witness)

    @contextmanager
    def unguarded(self) -> Iterator[None]:
        change = "SELECT set_config(%(name)s, %(value)s, true)"
        # A copy of the table that is under way would not see the change, and then replace it.
        self.fetch(f"SELECT pg_advisory_xact_lock({self.address.lock('rewrite')})::text", {})
        self.fetch(change, {"name": layout.UNGUARDED, "value": "on"})
        yield
        self.fetch(change, {"name": layout.UNGUARDED, "value": "off"})

    def settled(self, after: int) -> int:
        return fence.settled(self.fetch, self.address, after, self.options.timeout)

    def mark(self, session: str, seq: int, shared: bool = False) -> AbstractContextManager[bool]:
        return self._marks.holding(self.address.lock(f"call {seq} {session}"), shared)

    def stays_unmarked(self, session: str, seq: int) -> bool:
        ((uptime,),) = self.fetch(_UPTIME, {})
        patience = max(TIME_TO_RETURN, TIME_AFTER_RESTART - uptime)
        return not poll(lambda: self.is_marked(session, seq), patience, longest_pause=0.1)

    def derived(self) -> Derived:
        return self._derived.usable()

    def upkeep(self) -> PostgresUpkeep:
        return PostgresUpkeep(self, self.connections, self.frozen)

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """This thread reads the log as it is at one moment, while others go on writing."""
        # Locked before the moment is fixed, so that an erasure cannot replace the table after it.
        lock = f'LOCK "{self.address.schema}".events IN ACCESS SHARE MODE'
        with self._transaction(f"BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; {lock}"):
            yield

    def close(self) -> None:
        self.connections.close()
        self._derived.close()

    def _append(self, rows: Sequence[tuple[Any, ...]], sync: bool) -> list[int]:
        """Sending a batch again is safe, since only one copy can follow the session's head."""
        self._require_writable()
        sent = 0

        def attempt(connection: Connection) -> list[int]:
            nonlocal sent
            sent += 1
            try:
                positions = self._writes.append(connection, rows, sync)
            except (UniqueViolation, SerializationFailure):
                positions = []
            return positions or (self._writes.stored(connection, rows) if sent > 1 else [])

        try:
            return self.connections.run(attempt)
        except StorageError as error:
            if sent > 1 or (sent and isinstance(error, ConnectionLost)):
                raise in_doubt(self.name) from None
            raise

    @contextmanager
    def _transaction(self, start: str) -> Iterator[_Transaction]:
        """Rolled back at the end, unless it has been committed."""
        connection = self.connections.begin(start)
        try:
            self._thread.transaction = _Transaction(connection)
            yield self._thread.transaction
        finally:
            self._thread.transaction = None
            self.connections.give_back(connection)

    def _commit(self, connection: Connection) -> bool:
        """False if the connection was lost before the answer came."""
        try:
            outcome = connection.execute("COMMIT").statusmessage
        except psycopg.Error as error:
            if is_lost(error):
                return False
            raise self.connections.translate(error) from None
        if outcome != "COMMIT":
            raise StorageError(f"A write to {self.name} failed, and nothing was written. Retry.")
        return True

    def _confirm(self, start: str, witness: tuple[Any, ...] | None) -> None:
        def look(connection: Connection) -> bool:
            # Taking the same locks waits for the lost transaction to end, one way or the other.
            connection.execute(start)
            return bool(self._writes.stored(connection, [witness or ()]))

        if witness is None:
            raise in_doubt(self.name)
        try:
            stored = self.connections.run(look)
        except StorageError:
            raise in_doubt(self.name) from None
        if not stored:
            raise ConnectionLost(
                f"The connection to {self.name} was lost, and nothing was written. Retry."
            )

    @contextmanager
    def _joined(self, sync: bool = False) -> Iterator[_Transaction]:
        """This thread's transaction or, if it has none, one over the whole log."""
        if self._thread.transaction is None:
            with self.exclusive(None, sync), self._joined() as transaction:
                yield transaction
        else:
            with self._translating():
                yield self._thread.transaction

    @contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            yield
        except psycopg.Error as error:
            raise self.connections.translate(error) from None

    def _require_writable(self) -> None:
        if self.options.read_only:
            raise ReadOnlyLog(f"{self.name} was opened with read_only=True. Open it without.")
