"""Marks as advisory locks, which the server removes when a worker dies."""

from contextlib import suppress

import psycopg

from ...diagnostics import logger
from ..marks import Marks
from .connections import Connection, Connections, begin


class ServerMarks(Marks):
    """All on one connection, however many hold them.

    Its transaction stays open while it has any, which keeps a pooler from lending the connection
    to another client. It has no snapshot and no id, so it holds nothing else back.

    The marks go with a connection that is lost. They are taken again along with the next one.
    """

    def __init__(self, connections: Connections) -> None:
        self._connections = connections
        self._connection: Connection | None = None
        # For each lock that the connection has, how the names of its functions end.
        self._kinds: dict[int, str] = {}
        super().__init__()

    def _lock(self, key: int, shared: bool) -> bool:
        return key in self._kinds or self._connections.persist(lambda: self._take_with_lost(key))

    def _unlock(self, key: int) -> None:
        if self._connection and key in self._kinds:
            # A connection that is lost has lost its marks too.
            with suppress(psycopg.Error):
                self._ask(self._connection, f"SELECT pg_advisory_unlock{self._kinds[key]}({key})")
        self._kinds.pop(key, None)
        if self._connection and not self._kinds:
            self._give_back(self._connection)

    def _disown(self) -> None:
        self._connection, self._kinds = None, {}

    def _take_with_lost(self, key: int) -> bool:
        if self._connection is None and (lost := self._holders.keys() - {key}):
            regained = sum(self._take(each) for each in lost if each in self._holders)
            logger().warning("marks were lost with a connection", lost=len(lost), regained=regained)
        return self._take(key)

    def _take(self, key: int) -> bool:
        start, kind = "", "_shared" if key in self._shared else ""
        if self._connection is None:
            self._connection = self._connections.take()
            start = f"{begin(1)} SET LOCAL idle_in_transaction_session_timeout = 0;"
        # Noted first, so that Ctrl+C cannot leave a lock that nobody knows of.
        self._kinds[key] = kind
        if not self._ask(self._connection, f"{start} SELECT pg_try_advisory_lock{kind}({key})"):
            del self._kinds[key]
        return key in self._kinds

    def _ask(self, connection: Connection, sql: str) -> bool:
        try:
            return connection.execute(sql).set_result(-1).fetchone() == (True,)
        except BaseException:
            # Nobody knows which locks it has now, so it must not be used again.
            connection.close()
            self._give_back(connection)
            raise

    def _give_back(self, connection: Connection) -> None:
        self._disown()
        self._connections.give_back(connection)
