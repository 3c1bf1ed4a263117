"""The log in a schema of a PostgreSQL database."""

import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

from msgspec import Struct
from psycopg.errors import SerializationFailure, UniqueViolation

from ...errors import ConnectionLost, CorruptLog, StorageError
from ...polling import poll
from ..base import BODY_AS_BYTES, PAGE, Options, Store, all_rows, opened_read_only
from ..chain import Row, head_checksum
from ..derived import Derived
from ..schema import metadata
from ..sqlite.store import SQLiteStore
from . import layout, writes
from .connections import Address, Connection, Connections, begin
from .derived import open_derived
from .marks import TIME_AFTER_RESTART, TIME_TO_RETURN, ServerMarks
from .scrub import scrub

_UPTIME = "SELECT extract(epoch FROM now() - pg_postmaster_start_time())::float"
_GUARDS_AND_INDEXES = """
SELECT tgname FROM pg_trigger JOIN pg_class ON pg_class.oid = tgrelid
WHERE relnamespace = %(schema)s::regnamespace AND tgenabled IN ('O', 'A')
UNION ALL
SELECT relname FROM pg_index JOIN pg_class ON pg_class.oid = indexrelid
WHERE relnamespace = %(schema)s::regnamespace AND indisvalid"""
_CACHED_SEQUENCES = """
SELECT 1 FROM pg_sequence JOIN pg_class ON oid = seqrelid
WHERE relnamespace = %(schema)s::regnamespace AND seqcache > 1"""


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
    positions_skip = True

    def __init__(self, url: str, options: Options) -> None:
        self.address = address = Address(url)
        super().__init__(address.name, options, partial(_spell, address.schema))
        self.connections = Connections(address, options.timeout)
        self._writes = writes.Writes(address, options)
        self._marks = ServerMarks(self.connections)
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
        with self.connections.translating():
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
                is_plain = last.batch == len(rows) and not last.key
                if is_plain and sessions == {transaction.session}:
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
                with self.connections.translating(), outer.connection.transaction():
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

    def settled(self, after: int) -> int:
        return writes.settled(self, self.address, after)

    def mark(self, session: str, seq: int, shared: bool = False) -> AbstractContextManager[bool]:
        return self._marks.holding(self.address.lock(f"call {seq} {session}"), shared)

    def stays_unmarked(self, session: str, seq: int) -> bool:
        ((uptime,),) = self.fetch(_UPTIME, {})
        patience = max(TIME_TO_RETURN, TIME_AFTER_RESTART - uptime)
        return not poll(lambda: self.is_marked(session, seq), patience, longest_pause=0.1)

    def close(self) -> None:
        self.connections.close()
        super().close()

    def faults(self) -> list[str]:
        schema = {"schema": f'"{self.address.schema}"'}
        present = {name for (name,) in self.fetch(_GUARDS_AND_INDEXES, schema)}
        indexes = [str(index.name) for table in metadata.sorted_tables for index in table.indexes]
        faults = [
            f"The {kind} {name} is missing or disabled."
            for kind, names in (("guard", layout.TRIGGERS), ("index", sorted(indexes)))
            for name in names
            if name not in present
        ]
        if self.fetch(_CACHED_SEQUENCES, schema):
            faults.append("The sequence of positions needs CACHE 1, or readers can miss events.")
        return faults

    def scrub(self) -> None:
        scrub(self, self.connections)

    def beyond_reach(self) -> list[str]:
        return [
            "The server's WAL keeps erased content until it is recycled, and WAL archives and "
            "delayed replicas for as long as they are kept.",
            "The server's own logs, its planner's statistics and freed disk blocks may hold "
            "traces of it.",
        ]

    def snapshot(self, path: Path) -> None:
        def damaged(problem: str) -> CorruptLog:
            return CorruptLog(f"{self.name} is damaged: {problem}. Run `kernel verify`.")

        # Locked before the moment is fixed, so that an erasure cannot replace the table after it.
        lock = f'LOCK "{self.address.schema}".events IN ACCESS SHARE MODE'
        with closing(SQLiteStore(path, Options())) as copy, copy.exclusive(None):
            with self._transaction(f"BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; {lock}"):
                rows = (row for _, row in all_rows(self))
                while page := list(islice(rows, PAGE)):
                    if copy.insert(page) is None:
                        raise damaged("an event is there twice")
                heads = self.sessions()
            # Heads go in last and as they are, so that a lost tail shows in the copy too.
            for head in heads:
                if head.crc != head_checksum(head):
                    raise damaged(f'the user or origin of session "{head.id}" has changed')
                copy.create_session(head)

    def _open_derived(self) -> Derived:
        return open_derived(self.connections)

    @contextmanager
    def unguarded(self) -> Iterator[None]:
        change = "SELECT set_config(%(name)s, %(value)s, true)"
        # A copy of the table that is under way would not see the change, and then replace it.
        self.fetch(f"SELECT pg_advisory_xact_lock({self.address.lock('rewrite')})::text", {})
        self.fetch(change, {"name": layout.UNGUARDED, "value": "on"})
        yield
        self.fetch(change, {"name": layout.UNGUARDED, "value": "off"})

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
                raise self._in_doubt() from None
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
            with self.connections.translating():
                outcome = connection.execute("COMMIT").statusmessage
        except ConnectionLost:
            return False
        if outcome != "COMMIT":
            raise StorageError(f"A write to {self.name} failed, and nothing was written. Retry.")
        return True

    def _confirm(self, start: str, witness: tuple[Any, ...] | None) -> None:
        """After a commit that got no answer: raise, unless its rows turn out to be stored."""

        def look(connection: Connection) -> bool:
            # Taking the same locks waits for the lost transaction to end, one way or the other.
            connection.execute(start)
            return bool(self._writes.stored(connection, [witness or ()]))

        if witness is None:
            raise self._in_doubt()
        try:
            stored = self.connections.run(look)
        except StorageError:
            raise self._in_doubt() from None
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
            with self.connections.translating():
                yield self._thread.transaction

    def _in_doubt(self) -> ConnectionLost:
        return ConnectionLost(
            f"The connection to {self.name} was lost during a write, which is either stored whole "
            "or not at all. Retry with the same `key` or `expect`, or read the session first."
        )

    def _require_writable(self) -> None:
        if self.options.read_only:
            raise opened_read_only(self.name)


@cache
def _spell(schema: str, sql: str) -> str:
    """A statement of `Store`, for the server."""
    sql = re.sub(r"\b(events|sessions)\b", rf'"{schema}".\1', re.sub(r":(\w+)", r"%(\1)s", sql))
    return sql.replace(BODY_AS_BYTES, "convert_to(body, 'UTF8')")
