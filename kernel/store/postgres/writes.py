"""The SQL that adds rows.

Every writer takes three advisory locks, in this order, until its transaction ends: the log's,
shared unless it wants the whole log; its session's; and, before it draws a position, a share of
the fence (see `fence.py`).
"""

from collections.abc import Sequence
from typing import Any

from ..base import Options
from ..chain import Row, digest_of, header
from .address import Address
from .connections import Connection, milliseconds
from .direct_call import DirectCall

_TYPES = dict.fromkeys(Row._fields, "text")
_TYPES |= dict.fromkeys(("seq", "run", "link", "crc"), "bigint")
_TYPES |= dict.fromkeys(("version", "batch"), "integer")
_TYPES |= dict.fromkeys(("salt", "digest", "hash", "body"), "bytea")
_HOW = ["text", "boolean", "bigint", "bytea"]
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


class Writes:
    def __init__(self, address: Address, options: Options) -> None:
        self._address = address
        self._durable = options.durable
        self._wait = str(milliseconds(options.timeout))
        self._schema = schema = f'"{address.schema}"'
        self._one = DirectCall(f"{schema}.append_one", _HOW + list(_TYPES.values()))
        self._many = f"SELECT {schema}.append_many(%s, %s, %s, %s, {_ARRAYS})"

    def commit_mode(self, sync: bool) -> str:
        return f"SELECT {_COMMIT_MODE.format(sync=sync or self._durable)}"

    def locks(self, session: str | None) -> str:
        """Keeps other writers out of `session` (None: of all) for the rest of a transaction."""
        log = self._address.lock("log")
        if session is None:
            return f"SELECT pg_advisory_xact_lock({log})"
        return (
            f"SELECT pg_advisory_xact_lock_shared({log});"
            f"SELECT pg_advisory_xact_lock({self._session_lock(session)})"
        )

    def append(
        self, connection: Connection, rows: Sequence[tuple[Any, ...]], sync: bool
    ) -> list[int]:
        """Add one session's batch. Gives no positions unless it follows the session's head."""
        first = Row(*rows[0])
        step = digest_of(first) + header(*first[:9])
        how = (self._wait, sync or self._durable, self._session_lock(first.session), step)
        if len(rows) == 1:
            position = self._one(connection, (*how, *rows[0]))
            return [] if position is None else [position]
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
            f"pg_advisory_xact_lock_shared({self._address.lock('fence')})::text = '') "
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

    def _session_lock(self, session: str) -> int:
        return self._address.lock(f"session {session}")


def _columns(rows: Sequence[tuple[Any, ...]]) -> list[list[Any]]:
    return [list(column) for column in zip(*rows, strict=True)]
