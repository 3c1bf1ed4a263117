"""Derived data in a second schema, `NAME_derived`."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import psycopg
import sqlalchemy
from psycopg import sql
from sqlalchemy.exc import DBAPIError
from sqlalchemy.exc import TimeoutError as PoolTimeout

from ...errors import CorruptLog, KernelError
from .. import process_forks
from ..derived import PATIENCE, Derived
from . import layout
from .connections import Connection, Connections, begin
from .failures import MISSING, cause, timed_out, translate

if TYPE_CHECKING:
    from ..derived import TextIndex
    from ..sqlite.derived import SQLiteDerived

_POOL_SIZE = 4
_DAMAGE = (*MISSING, psycopg.errors.DataCorrupted, psycopg.errors.IndexCorrupted)

_OWNER = """
SELECT pg_get_userbyid(relowner) FROM pg_class
WHERE oid = %(events)s::regclass AND pg_has_role(relowner, 'USAGE')
  AND current_setting('transaction_read_only') = 'off' AND coalesce(
    (SELECT has_schema_privilege(relowner, oid, 'CREATE') FROM pg_namespace
     WHERE nspname = %(derived)s),
    has_database_privilege(relowner, current_database(), 'CREATE'))"""

_INDEXES = "SELECT indexdef FROM pg_indexes WHERE schemaname = %s AND tablename = %s"
# CLUSTER would keep the deleted rows that an open transaction can see, and the planner's samples.
_COPY_AFRESH = sql.SQL("""
CREATE TABLE afresh (LIKE {old}); INSERT INTO afresh SELECT * FROM {old};
DROP TABLE {old} CASCADE; ALTER TABLE afresh RENAME TO {name}""")


class _Thread(threading.local):
    connection: sqlalchemy.Connection | None = None


class PostgresDerived(Derived):
    """Readers share a lock that a writer has alone: a snapshot would not survive a dropped table.

    All of it belongs to the log's owner, whoever built it, so that an erasure can drop it.
    """

    def __init__(self, connections: Connections) -> None:
        self._connections = connections
        self._address = connections.address
        self._thread = _Thread()
        self._choosing = threading.Lock()
        self._owner = ""
        self._engine: sqlalchemy.Engine | None = None
        self._private: SQLiteDerived | None = None
        process_forks.watch(self)

    def usable(self) -> Derived:
        """Itself or, for a role that may not act as the log's owner, a stand-in in memory."""
        with self._choosing:
            if not (self._engine or self._private):
                self._choose()
        return self._private or self

    @contextmanager
    def reading(self) -> Iterator[sqlalchemy.Connection]:
        with self._transaction("pg_advisory_xact_lock_shared") as connection:
            yield connection

    @contextmanager
    def writing(self) -> Iterator[sqlalchemy.Connection]:
        with self._transaction("pg_advisory_xact_lock") as connection:
            driver, schema = _driver(connection), self._address.derived_schema
            if not layout.is_ours(driver, self._address, schema):
                layout.adopt(driver, schema)
            yield connection

    def drop(self) -> None:
        # The schema itself stays: the role may have been given it, with no right to make another.
        with self.writing() as connection:
            self.keep_only(connection, ())

    def keep_only(self, connection: sqlalchemy.Connection, prefixes: tuple[str, ...]) -> None:
        driver, schema = _driver(connection), self._address.derived_schema
        found = driver.execute("SELECT tablename FROM pg_tables WHERE schemaname = %s", [schema])
        for (table,) in found.fetchall():
            name = sql.Identifier(schema, table)
            if not table.startswith(prefixes):
                driver.execute(sql.SQL("DROP TABLE {} CASCADE").format(name))
                continue
            indexes = driver.execute(_INDEXES, [schema, table]).fetchall()
            driver.execute(_COPY_AFRESH.format(old=name, name=sql.Identifier(table)))
            for (definition,) in indexes:
                driver.execute(definition)
        # An erasure counts on this, so a crash must not bring the tables back.
        driver.execute("SET LOCAL synchronous_commit = on")

    def text_index(self) -> "TextIndex":
        from .text_index import PostgresTextIndex

        return PostgresTextIndex()

    def close(self) -> None:
        if self._engine:
            self._engine.dispose()
        if self._private:
            self._private.close()

    @contextmanager
    def disconnected(self) -> Iterator[None]:
        parent = os.getpid()
        yield
        if os.getpid() != parent:
            self._thread, self._choosing = _Thread(), threading.Lock()
            if self._engine:
                self._engine.dispose(close=False)

    def _choose(self) -> None:
        names = {
            "events": f'"{self._address.schema}".events',
            "derived": self._address.derived_schema,
        }
        owner = self._connections.run(lambda driver: driver.execute(_OWNER, names).fetchone())
        if owner is None:
            from ..sqlite.derived import SQLiteDerived

            self._private = SQLiteDerived(None)
            return
        self._owner = sql.Identifier(owner[0]).as_string()
        self._engine = sqlalchemy.create_engine(
            "postgresql+psycopg://",
            creator=lambda: self._connections.connect(),
            pool_size=1,
            max_overflow=_POOL_SIZE - 1,
            pool_timeout=PATIENCE,
            hide_parameters=True,
            use_native_hstore=False,
        )
        self._engine.dialect.ddl_compiler = layout.BytewiseText

    @contextmanager
    def _transaction(self, take: str) -> Iterator[sqlalchemy.Connection]:
        lock = f"SELECT {take}({self._address.lock('derived')})"
        try:
            if outer := self._thread.connection:
                _driver(outer).execute(lock)
                yield outer
                return
            with self._connections.persist(lambda: self._begin(lock)) as connection:
                self._thread.connection = connection
                try:
                    yield connection
                finally:
                    self._thread.connection = None
                connection.commit()
        except (DBAPIError, psycopg.Error) as error:
            raise self._translate(getattr(error, "orig", error)) from None
        except PoolTimeout:
            raise timed_out(self._address.name, PATIENCE) from None

    def _begin(self, lock: str) -> sqlalchemy.Connection:
        assert self._engine is not None
        try:
            connection = self._engine.connect()
        except DBAPIError as error:
            raise error.orig or error from None
        try:
            connection.begin()
            _driver(connection).execute(
                f"{begin(PATIENCE)} SET LOCAL ROLE {self._owner};"
                f'SET LOCAL search_path = "{self._address.derived_schema}";'
                f"SET LOCAL synchronous_commit = off; SET LOCAL jit = off; {lock}"
            )
        except BaseException:
            connection.invalidate()
            connection.close()
            raise
        return connection

    def _translate(self, error: Any) -> KernelError:
        if isinstance(error, _DAMAGE):
            return CorruptLog(
                f"The derived data of {self._address.name} is damaged ({cause(error)}). "
                "`kernel replay --all` rebuilds it."
            )
        return translate(error, self._address.name, PATIENCE)


def _driver(connection: sqlalchemy.Connection) -> Connection:
    driver: Connection = connection.connection.driver_connection  # type: ignore[assignment]
    return driver
