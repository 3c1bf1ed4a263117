"""The SQL that adds rows, and that tells a reader how far it may go.

Every writer takes three advisory locks, in this order, until its transaction ends: the log's,
shared unless it wants the whole log; its session's; and, before it draws a position, a share of
the *fence*.

Appends can commit out of the order of their positions, so a missing position is either rolled
back or still on its way. Once those who hold a share of the fence now have finished, every gap so
far is final. A reader watches them and does not ask for the lock itself, since every other writer
would then queue behind it.
"""

from collections.abc import Sequence
from typing import Any
from weakref import WeakSet

from psycopg import errors, generators
from psycopg.pq import ExecStatus, Format, TransactionStatus
from psycopg.pq.abc import PGresult

from ...errors import LockTimeout
from ...polling import tries
from ..base import Options, Store
from ..chain import Row, digest_of, header
from .connections import Address, Connection, milliseconds

_TYPES = dict.fromkeys(Row._fields, "text")
_TYPES |= dict.fromkeys(("seq", "run", "link", "crc"), "bigint")
_TYPES |= dict.fromkeys(("version", "batch"), "integer")
_TYPES |= dict.fromkeys(("salt", "digest", "hash", "body"), "bytea")
_ONE_TYPES = ["text", "boolean", "bigint", "bytea", *_TYPES.values()]
_ONE_FORMATS = [Format.BINARY if kind == "bytea" else Format.TEXT for kind in _ONE_TYPES]
_PREPARED = b"kernel_call"
_COLUMNS = ", ".join(Row._fields)
_NAMES = ", ".join(f"_{name}" for name in Row._fields)
_AS_TEXT = "convert_from({}, 'UTF8')"
_VALUES = _COLUMNS.replace("body", _AS_TEXT.format("body"))
_ARRAYS = ", ".join(f"%b::{kind}[]" for kind in _TYPES.values())

# A stronger setting than `on` is the administrator's choice, and stays.
_COMMIT_MODE = """set_config('synchronous_commit', CASE WHEN NOT {sync} THEN 'off'
  ELSE replace(current_setting('synchronous_commit'), 'off', 'on') END, true)"""

# As a function, an append is one round trip with cached plans and no prepared statement.
# `_step` is what the first row adds to the chain, so the head moves only if that row follows it:
# a cached head may be one that a crash or a failover has taken back.
_FUNCTION = """
CREATE FUNCTION {name}(_wait text, _sync boolean, _lock bigint, _step bytea, {parameters})
RETURNS {result} LANGUAGE plpgsql AS $$
DECLARE
  done boolean;
  drawn bigint;
BEGIN
  done := set_config('lock_timeout', _wait, true) IS NULL;
  IF _sync = (current_setting('synchronous_commit') = 'off') THEN
    done := {commit_mode} IS NULL;
  END IF;
  done := pg_advisory_xact_lock_shared({log}) IS NULL;
  done := pg_advisory_xact_lock(_lock) IS NULL;
  UPDATE "{schema}".sessions SET seq = _seq{last}, run = _run{last}, hash = _hash{last}
    WHERE id = _session{first} AND sha256(hash || _step) = _hash{first};
  IF FOUND THEN
    done := pg_advisory_xact_lock_shared({fence}) IS NULL;
    {insert};
  END IF;
  {end};
END $$"""

# The last position, and whether it shows no gap. Past 1,000 rows, it is cheaper to ask the fence.
_LAST = """
SELECT last, last <= %(after)s OR last - %(after)s = (
  SELECT count(*) FROM (
    SELECT FROM "{schema}".events WHERE position > %(after)s ORDER BY position LIMIT 1000
  ) AS present
) FROM (SELECT coalesce(max(position), 0) AS last FROM "{schema}".events) AS log"""

_HOLDERS = """
SELECT virtualtransaction FROM pg_locks
WHERE locktype = 'advisory' AND objsubid = 1 AND (classid::bigint << 32 | objid::bigint) = %(key)s
  AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
  AND pid IS DISTINCT FROM pg_backend_pid()"""


def functions(address: Address) -> str:
    """Defines `append_one`, which takes a row, and `append_many`, which takes an array a column."""
    shared = {
        "schema": address.schema,
        "log": address.lock("log"),
        "fence": address.lock("fence"),
        "commit_mode": _COMMIT_MODE.format(sync="_sync"),
    }
    insert = f'INSERT INTO "{address.schema}".events ({_COLUMNS})'
    values = _NAMES.replace("_body", _AS_TEXT.format("_body"))
    one = _FUNCTION.format(
        name="append_one",
        parameters=", ".join(f"_{name} {kind}" for name, kind in _TYPES.items()),
        result="bigint",
        first="",
        last="",
        insert=f"{insert} VALUES ({values}) RETURNING position INTO drawn",
        end="RETURN drawn",
        **shared,
    )
    many = _FUNCTION.format(
        name="append_many",
        parameters=", ".join(f"_{name} {kind}[]" for name, kind in _TYPES.items()),
        result="SETOF bigint",
        first="[1]",
        last="[cardinality(_seq)]",
        insert=f"RETURN QUERY {insert} SELECT {_VALUES} FROM unnest({_NAMES}) AS new ({_COLUMNS}) "
        "RETURNING position",
        end="RETURN",
        **shared,
    )
    return f"{one};{many}"


def settled(store: Store, address: Address, after: int) -> int:
    """The last position now, given once nothing can still appear between it and `after`."""
    ((last, has_no_gap),) = store.fetch(_LAST.format(schema=address.schema), {"after": after})
    if has_no_gap:
        return int(last)
    waiting: set[tuple[Any, ...]] | None = None
    # Even the shortest timeout must outlast an ordinary commit.
    timeout = max(store.options.timeout, 1)
    for _ in tries(timeout, longest_pause=0.05):
        holders = set(store.fetch(_HOLDERS, {"key": address.lock("fence")}))
        waiting = holders if waiting is None else waiting & holders
        if not waiting:
            return int(last)
    raise LockTimeout(
        f"An append to {address.name} has been open for more than {timeout:g} s, "
        "and reading past it could miss its events. Retry, or use a longer timeout."
    )


class Writes:
    def __init__(self, address: Address, options: Options) -> None:
        self._lock, self._durable = address.lock, options.durable
        self._wait = str(milliseconds(options.timeout))
        self._schema = schema = f'"{address.schema}"'
        places = ", ".join(f"${number}::{kind}" for number, kind in enumerate(_ONE_TYPES, 1))
        self._one = f"SELECT {schema}.append_one({places})".encode()
        self._many = f"SELECT {schema}.append_many(%s, %s, %s, %s, {_ARRAYS})"
        self._prepared: WeakSet[Connection] = WeakSet()

    def commit_mode(self, sync: bool) -> str:
        return f"SELECT {_COMMIT_MODE.format(sync=sync or self._durable)}"

    def locks(self, session: str | None) -> str:
        """Keeps other writers out of `session` (None: of all) for the rest of a transaction."""
        if session is None:
            return f"SELECT pg_advisory_xact_lock({self._lock('log')})"
        log, own = self._lock("log"), self._lock(f"session {session}")
        return f"SELECT pg_advisory_xact_lock_shared({log}); SELECT pg_advisory_xact_lock({own})"

    def append(
        self, connection: Connection, rows: Sequence[tuple[Any, ...]], sync: bool
    ) -> list[int]:
        """Add one session's batch. Gives no positions unless it follows the session's head."""
        first = Row(*rows[0])
        step = digest_of(first) + header(*first[:9])
        how = (self._wait, sync or self._durable, self._lock(f"session {first.session}"), step)
        if len(rows) == 1:
            return self._append_one(connection, (*how, *rows[0]))
        found = connection.execute(self._many, (*how, *_columns(rows)))
        return [position for (position,) in found.fetchall()]

    def add(self, connection: Connection, rows: Sequence[tuple[Any, ...]]) -> list[int]:
        """Under `locks`, add any rows, and move the head of each session whose batch ends."""
        heads = {row.session: row for row in map(Row._make, rows) if row.batch is not None}
        moves = [(row.session, row.seq, row.run, row.hash) for row in heads.values()]
        found = connection.execute(
            f"WITH moved AS (UPDATE {self._schema}.sessions SET seq = _seq, run = _run, "
            "hash = _hash FROM unnest(%b::text[], %b::bigint[], %b::bigint[], %b::bytea[]) "
            "AS head (_id, _seq, _run, _hash) WHERE id = _id) "
            f"INSERT INTO {self._schema}.events ({_COLUMNS}) SELECT {_VALUES} "
            f"FROM unnest({_ARRAYS}) AS new ({_COLUMNS}) WHERE (SELECT "
            f"pg_advisory_xact_lock_shared({self._lock('fence')})::text = '') "
            "RETURNING position",
            (*(_columns(moves) or [[]] * 4), *_columns(rows)),
        )
        return [position for (position,) in found.fetchall()]

    def stored(self, connection: Connection, rows: Sequence[tuple[Any, ...]]) -> list[int]:
        """The positions of one session's batch, if it is there. Random salts make it unique."""
        first, last = Row(*rows[0]), Row(*rows[-1])
        found = connection.execute(
            f"SELECT position, hash FROM {self._schema}.events "
            "WHERE session = %s AND seq BETWEEN %s AND %s ORDER BY seq",
            (first.session, first.seq, last.seq),
        ).fetchall()
        return [position for position, _ in found] if found and found[-1][1] == last.hash else []

    def _append_one(self, connection: Connection, arguments: Sequence[Any]) -> list[int]:
        """On psycopg's libpq layer, since a cursor would double an append's cost."""
        values = [v if v is None or type(v) is bytes else str(v).encode() for v in arguments]
        libpq = connection.pgconn
        # Inside a transaction, a statement that turned out to be gone could not be sent again.
        in_transaction = libpq.transaction_status != TransactionStatus.IDLE
        if connection.prepare_threshold is None or in_transaction:
            libpq.send_query_params(self._one, values, None, _ONE_FORMATS)
        else:
            if connection not in self._prepared:
                self._prepared.add(connection)
                libpq.send_prepare(_PREPARED, self._one)
                _result(connection)
            libpq.send_query_prepared(_PREPARED, values, _ONE_FORMATS)
        try:
            answer = _result(connection).get_value(0, 0)
        except errors.InvalidSqlStatementName:
            # psycopg drops every prepared statement after a DROP, or a rollback to a savepoint.
            self._prepared.remove(connection)
            return self._append_one(connection, arguments)
        return [] if answer is None else [int(answer)]


def _result(connection: Connection) -> PGresult:
    results: list[PGresult] = connection.wait(generators.execute(connection.pgconn))
    # The commit comes after the answer, and can fail by itself.
    for result in results:
        if result.status == ExecStatus.FATAL_ERROR:
            raise errors.error_from_result(result)
    return results[0]


def _columns(rows: Sequence[tuple[Any, ...]]) -> list[list[Any]]:
    return [list(column) for column in zip(*rows, strict=True)]
