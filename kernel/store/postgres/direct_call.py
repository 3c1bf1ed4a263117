"""Calling one server function on psycopg's libpq layer: a cursor would double an append's cost."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakSet

from psycopg import errors, generators
from psycopg.pq import ExecStatus, Format, TransactionStatus
from psycopg.pq.abc import PGresult

from .connections import Connection

_STATEMENT = b"kernel_call"


class DirectCall:
    """A function of text, bytes, numbers and booleans that gives a number or NULL."""

    def __init__(self, function: str, types: Sequence[str]) -> None:
        places = ", ".join(f"${number}::{kind}" for number, kind in enumerate(types, 1))
        self._sql = f"SELECT {function}({places})".encode()
        self._formats = [Format.BINARY if kind == "bytea" else Format.TEXT for kind in types]
        self._prepared: WeakSet[Connection] = WeakSet()

    def __call__(self, connection: Connection, arguments: Sequence[Any]) -> int | None:
        values = [v if v is None or type(v) is bytes else str(v).encode() for v in arguments]
        libpq = connection.pgconn
        # Inside a transaction, a statement that turned out to be gone could not be sent again.
        in_transaction = libpq.transaction_status != TransactionStatus.IDLE
        if connection.prepare_threshold is None or in_transaction:
            libpq.send_query_params(self._sql, values, None, self._formats)
        else:
            if connection not in self._prepared:
                self._prepared.add(connection)
                libpq.send_prepare(_STATEMENT, self._sql)
                _result(connection)
            libpq.send_query_prepared(_STATEMENT, values, self._formats)
        try:
            answer = _result(connection).get_value(0, 0)
        except errors.InvalidSqlStatementName:
            # psycopg drops every prepared statement after a DROP, or a rollback to a savepoint.
            self._prepared.remove(connection)
            return self(connection, arguments)
        return None if answer is None else int(answer)


def _result(connection: Connection) -> PGresult:
    results: list[PGresult] = connection.wait(generators.execute(connection.pgconn))
    # The commit comes after the answer, and can fail by itself.
    for result in results:
        if result.status == ExecStatus.FATAL_ERROR:
            raise errors.error_from_result(result)
    return results[0]
