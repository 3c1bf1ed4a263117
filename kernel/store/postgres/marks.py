"""Marks as advisory locks, which the server removes when a worker dies."""

import threading
import time
from contextlib import suppress

import psycopg

from ...errors import StorageError, logger
from ..processes import Marks
from .connections import Connection, Connections, begin

# The seconds that others give a worker to take its marks again: always, and from a server's start.
TIME_TO_RETURN, TIME_AFTER_RESTART = 1.0, 5.0
_WATCH_SECONDS = 0.1


class ServerMarks(Marks):
    """All on one connection, however many hold them.

    Its transaction stays open while it has any, which keeps a pooler from lending the connection
    to another client. It has no snapshot and no id, so it holds nothing else back.

    The marks go with a connection that is lost. A thread watches for that, and takes them again.
    """

    def __init__(self, connections: Connections) -> None:
        self._connections = connections
        self._overtaken: set[int] = set()
        self._watcher: threading.Thread | None = None
        super().__init__()

    def _lock(self, key: int, shared: bool) -> bool:
        # A forked child has the object, and no thread.
        if not (self._watcher and self._watcher.is_alive()):
            self._watcher = threading.Thread(target=self._watch, name="kernel-marks", daemon=True)
            self._watcher.start()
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
        self._connection: Connection | None = None
        # For each lock that the connection has, how the names of its functions end.
        self._kinds: dict[int, str] = {}

    def _watch(self) -> None:
        while True:
            time.sleep(_WATCH_SECONDS)
            with self._using:
                if not self._holders or self._connections.closed:
                    self._watcher = None
                    return
                with suppress(psycopg.Error, StorageError):
                    if self._connection and _has_ended(self._connection):
                        self._connection.close()
                        self._give_back(self._connection)
                    self._take_lost(self._holders.keys() - self._kinds.keys())
                    if self._connection and not self._kinds:
                        self._give_back(self._connection)

    def _take_with_lost(self, key: int) -> bool:
        self._take_lost(self._holders.keys() - self._kinds.keys() - {key})
        return self._take(key)

    def _take_lost(self, lost: set[int]) -> None:
        """One that another worker has by now is tried again later."""
        regained = sum(self._take(each) for each in lost if each in self._holders)
        if lost - self._overtaken:
            logger().warning("marks were lost with a connection", lost=len(lost), regained=regained)
        self._overtaken = lost - self._kinds.keys()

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


def _has_ended(connection: Connection) -> bool:
    """Sends nothing, and does not wait. The server's last words come before the end itself."""
    try:
        connection.pgconn.consume_input()
        connection.pgconn.consume_input()
    except psycopg.Error:
        return True
    return False
