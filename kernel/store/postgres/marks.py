"""Marks that say "a live worker has this", and that the server removes when the worker dies."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from os import getpid

import psycopg

from .. import process_forks
from .connections import Connection, Connections, begin


class Marks:
    """Advisory locks, all on one connection.

    Its transaction stays open while it has any, which keeps a pooler from lending the connection
    to another client. It has no snapshot and no id, so it holds nothing else back.
    """

    def __init__(self, connections: Connections) -> None:
        self._connections = connections
        self._using = threading.Lock()
        self._connection: Connection | None = None
        self._keys: set[int] = set()
        process_forks.watch(self)

    @contextmanager
    def holding(self, key: int) -> Iterator[bool]:
        with self._using:
            mine = self._connections.persist(lambda: self._take(key))
        try:
            yield mine
        finally:
            with self._using:
                self._release(key)

    @contextmanager
    def disconnected(self) -> Iterator[None]:
        parent = getpid()
        yield
        if getpid() != parent:
            self._using, self._connection, self._keys = threading.Lock(), None, set()

    def _take(self, key: int) -> bool:
        start = ""
        if self._connection is None:
            self._connection = self._connections.take()
            start = f"{begin(1)} SET LOCAL idle_in_transaction_session_timeout = 0;"
        if mine := self._ask(self._connection, f"{start} SELECT pg_try_advisory_lock({key})"):
            self._keys.add(key)
        return mine

    def _release(self, key: int) -> None:
        if self._connection and key in self._keys:
            self._keys.remove(key)
            # A connection that is lost has lost its marks too.
            with suppress(psycopg.Error):
                self._ask(self._connection, f"SELECT pg_advisory_unlock({key})")
        if self._connection and not self._keys:
            self._leave(self._connection)

    def _ask(self, connection: Connection, sql: str) -> bool:
        try:
            return connection.execute(sql).set_result(-1).fetchone() == (True,)
        except BaseException:
            # Nobody knows which locks it has now, so it must not be used again.
            connection.close()
            self._leave(connection)
            raise

    def _leave(self, connection: Connection) -> None:
        self._connection, self._keys = None, set()
        self._connections.give_back(connection)
