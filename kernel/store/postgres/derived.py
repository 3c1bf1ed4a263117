"""Derived data in a second schema, `NAME_derived`."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import psycopg
import sqlalchemy as sa
from psycopg import sql
from sqlalchemy import Connection, Select, cast, column, select, table
from sqlalchemy.dialects.postgresql import TSQUERY
from sqlalchemy.exc import DBAPIError
from sqlalchemy.exc import TimeoutError as PoolTimeout

from ...errors import CorruptLog
from ..base import timed_out
from ..derived import PATIENCE, Derived, Keep
from ..processes import reset_in_child
from ..sqlite.derived import SQLiteDerived
from . import layout
from .connections import DAMAGED, MISSING, Connections, begin, cause, translate

_POOL_SIZE = 4
_TERMS = table("search_terms", column("id", sa.BigInteger), column("terms"))
# A tsvector holds at most 1 MB, so a long text takes several rows.
_TERMS_A_ROW = 2000

# The role that owns the log, if this connection may act as it and it may keep derived data.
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


def open_derived(connections: Connections) -> Derived:
    """A role that may not act as the log's owner gets a stand-in in memory."""
    address = connections.address
    names = {"events": f'"{address.schema}".events', "derived": address.derived_schema}
    owner = connections.run(lambda driver: driver.execute(_OWNER, names).fetchone())
    return _PostgresDerived(connections, owner[0]) if owner else SQLiteDerived(None)


class _PostgresDerived(Derived):
    """Readers share a lock that a writer has alone: a snapshot would not survive a dropped table.

    All of it belongs to the log's owner, whoever built it, so that an erasure can drop it.
    """

    def __init__(self, connections: Connections, owner: str) -> None:
        self._connections, self._address = connections, connections.address
        self._owner = sql.Identifier(owner).as_string()
        self._thread = threading.local()
        self._engine = sa.create_engine(
            "postgresql+psycopg://",
            creator=lambda: connections.connect(),
            pool_size=1,
            max_overflow=_POOL_SIZE - 1,
            pool_timeout=PATIENCE,
            hide_parameters=True,
            use_native_hstore=False,
        )
        self._engine.dialect.ddl_compiler = layout.BytewiseText
        reset_in_child(self, _PostgresDerived._reset)

    def reading(self) -> AbstractContextManager[Connection]:
        return self._transaction("pg_advisory_xact_lock_shared")

    @contextmanager
    def writing(self) -> Iterator[Connection]:
        with self._transaction("pg_advisory_xact_lock") as connection:
            driver, schema = _driver(connection), self._address.derived_schema
            if not layout.is_ours(driver, self._address, schema):
                layout.adopt(driver, schema)
            yield connection

    def drop(self) -> None:
        # The schema itself stays: the role may have been given it, with no right to make another.
        with self.writing() as connection:
            self.keep_only(connection, ())

    def keep_only(self, connection: Connection, prefixes: tuple[str, ...]) -> None:
        driver, schema = _driver(connection), self._address.derived_schema
        found = driver.execute("SELECT tablename FROM pg_tables WHERE schemaname = %s", [schema])
        for (table_name,) in found.fetchall():
            name = sql.Identifier(schema, table_name)
            if not table_name.startswith(prefixes):
                driver.execute(sql.SQL("DROP TABLE {} CASCADE").format(name))
                continue
            indexes = driver.execute(_INDEXES, [schema, table_name]).fetchall()
            driver.execute(_COPY_AFRESH.format(old=name, name=sql.Identifier(table_name)))
            for (definition,) in indexes:
                driver.execute(definition)
        # An erasure counts on this, so a crash must not bring the tables back.
        driver.execute("SET LOCAL synchronous_commit = on")

    def text_index(self) -> "_TextIndex":
        return _TextIndex()

    def close(self) -> None:
        self._engine.dispose()

    def _reset(self) -> None:
        self._thread = threading.local()
        self._engine.dispose(close=False)

    @contextmanager
    def _transaction(self, take: str) -> Iterator[Connection]:
        lock = f"SELECT {take}({self._address.lock('derived')})"
        try:
            if outer := getattr(self._thread, "connection", None):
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
            original: Any = getattr(error, "orig", error)
            if not isinstance(original, MISSING + DAMAGED):
                raise translate(original, self._address.name, PATIENCE) from None
            raise CorruptLog(
                f"The derived data of {self._address.name} is damaged ({cause(original)}). "
                "`kernel replay --all` rebuilds it."
            ) from None
        except PoolTimeout:
            raise timed_out(self._address.name, PATIENCE) from None

    def _begin(self, lock: str) -> Connection:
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


def _driver(connection: Connection) -> psycopg.Connection[Any]:
    return connection.connection.driver_connection  # type: ignore[return-value]


class _TextIndex:
    """Our own terms as the lexemes of a tsvector, under GIN."""

    def reset(self, connection: Connection) -> None:
        connection.exec_driver_sql("DROP TABLE IF EXISTS search_terms")
        connection.exec_driver_sql(
            "CREATE TABLE search_terms (id bigint NOT NULL, terms tsvector NOT NULL)"
        )
        # Every search reads the whole pending list, whoever's entries are in it.
        connection.exec_driver_sql(
            "CREATE INDEX ON search_terms USING gin (terms) WITH (gin_pending_list_limit = 256)"
        )

    def add(self, connection: Connection, entries: Sequence[tuple[int, str, list[str]]]) -> None:
        rows = [
            (id, " ".join(f"{term}_{owner}" for term in terms[start : start + _TERMS_A_ROW]))
            for id, owner, terms in entries
            for start in range(0, len(terms), _TERMS_A_ROW)
        ]
        connection.exec_driver_sql(
            "INSERT INTO search_terms SELECT id, array_to_tsvector(string_to_array(terms, ' ')) "
            "FROM unnest(%s::bigint[], %s::text[]) AS entry (id, terms)",
            ([id for id, _ in rows], [terms for _, terms in rows]),
        )

    def retain(self, connection: Connection, ids: Select[Any]) -> None:
        # NOT IN would take quadratic time once the ids outgrow the server's working memory.
        kept = ids.where(ids.selected_columns[0] == _TERMS.c.id)
        connection.execute(_TERMS.delete().where(~kept.exists()))

    def having(
        self, connection: Connection, term: str, owner: str | None, keep: Keep, limit: int
    ) -> Sequence[int]:
        # The planner takes one owner's term for a fixed share of the table, and so as the table
        # grows it would scan all of it, or start workers or a compiler for a handful of rows.
        connection.exec_driver_sql(
            "SELECT set_config('enable_seqscan', 'off', true), set_config('jit', 'off', true), "
            "set_config('max_parallel_workers_per_gather', '0', true)"
        )
        query, id = f"'{term}_':*" if owner is None else f"'{term}_{owner}'", _TERMS.c.id
        found = select(id).where(_TERMS.c.terms.op("@@")(cast(query, TSQUERY)))
        newest = found.order_by(id.desc()).offset(0).subquery()
        return connection.scalars(select(newest).where(keep(newest.c.id)).limit(limit)).all()
