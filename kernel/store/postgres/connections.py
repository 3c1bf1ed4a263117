"""The connections to one server. None keeps any state between transactions, as poolers need."""

import os
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from queue import Empty, LifoQueue
from typing import Any, TypeAlias, TypeVar

import psycopg
from psycopg.pq import TransactionStatus

from ...errors import KernelError, StorageError
from .. import forking
from .address import Address
from .failures import is_lost, timed_out, translate

T = TypeVar("T")
Connection: TypeAlias = psycopg.Connection[tuple[Any, ...]]

POOL_SIZE = 10
# A peer that vanishes is noticed in half a minute, not after the system's two hours.
_KEEPALIVES = {"keepalives_idle": 15, "keepalives_interval": 5, "keepalives_count": 3}
_DEFAULTS = _KEEPALIVES | {"tcp_user_timeout": 30_000, "fallback_application_name": "kernel"}


def milliseconds(seconds: float) -> int:
    """To the server, a timeout of 0 means none."""
    return max(1, round(seconds * 1000))


def begin(timeout: float) -> str:
    """Starts a transaction whose every statement sees all that was committed before it."""
    settings = {f"tcp_{name}": value for name, value in _KEEPALIVES.items()}
    settings["lock_timeout"] = milliseconds(timeout)
    changes = "".join(f"SET LOCAL {name} = {value};" for name, value in settings.items())
    return f"BEGIN ISOLATION LEVEL READ COMMITTED; {changes}"


class Connections:
    """A pool that grows on demand, so a program with one thread has one connection."""

    def __init__(self, address: Address, timeout: float) -> None:
        self.address = address
        self._timeout = timeout
        self._closed = False
        self._reached = False
        self._made: weakref.WeakSet[Connection] = weakref.WeakSet()
        self._idle: LifoQueue[Connection | None] = LifoQueue()
        self._empty_pool()
        forking.watch(self)

    def connect(self) -> Connection:
        """A new connection, outside the pool."""
        if self._closed:
            raise StorageError(
                f"{self.address.name} has been closed. Open it again with kernel.open."
            )
        settings: dict[str, Any] = _DEFAULTS | {"connect_timeout": max(2, round(self._timeout))}
        settings |= self.address.parameters | {"client_encoding": "UTF8"}
        try:
            connection = psycopg.connect(autocommit=True, prepare_threshold=None, **settings)
        except UnicodeError:
            raise psycopg.OperationalError("its host name is not valid") from None
        self._made.add(connection)
        self._reached = True
        return connection

    def take(self) -> Connection:
        try:
            connection = self._idle.get(timeout=self._timeout)
        except Empty:
            raise timed_out(self.address.name, self._timeout) from None
        try:
            return connection or self.connect()
        except BaseException:
            self._idle.put(None)
            raise

    def give_back(self, connection: Connection) -> None:
        """Rolls back whatever is still open."""
        status, kept = connection.pgconn.transaction_status, None
        try:
            if status in (TransactionStatus.INTRANS, TransactionStatus.INERROR):
                with suppress(psycopg.Error):
                    connection.rollback()
                status = connection.pgconn.transaction_status
            if status == TransactionStatus.IDLE and not self._closed:
                kept = connection
        finally:
            if kept is None:
                connection.close()
            self._idle.put(kept)

    def run(self, work: Callable[[Connection], T]) -> T:
        """Do `work`, which must be safe to repeat, on a connection from the pool."""

        def attempt() -> T:
            connection = self.take()
            try:
                return work(connection)
            finally:
                self.give_back(connection)

        return self.persist(attempt)

    def begin(self, start: str) -> Connection:
        """A connection from the pool on which `start` has begun a transaction."""

        def attempt() -> Connection:
            connection = self.take()
            try:
                connection.execute(start)
            except BaseException:
                self.give_back(connection)
                raise
            return connection

        return self.persist(attempt)

    def persist(self, attempt: Callable[[], T]) -> T:
        """Repeat `attempt` while the server is away, up to the timeout. Its errors become ours."""
        deadline = None
        for failures in count():
            try:
                return attempt()
            except psycopg.Error as error:
                failure = self.translate(error)
                # A server that has never answered is more likely misnamed than restarting.
                if not (is_lost(error) and self._reached):
                    break
            if deadline is None:
                deadline = time.monotonic() + self._timeout
            elif time.monotonic() >= deadline:
                break
            time.sleep(min(0.02 * failures, 0.5))
        # Raised out here, since the driver's error holds the connection's password.
        raise failure

    def translate(self, error: psycopg.Error) -> KernelError:
        return translate(error, self.address.name, self._timeout)

    @contextmanager
    def disconnected(self) -> Iterator[None]:
        """Around a fork. The parent keeps its connections, so it need not wait for their work."""
        parent = os.getpid()
        yield
        if os.getpid() != parent:
            for connection in list(self._made):
                _disown(connection)
            self._empty_pool()

    def close(self) -> None:
        """Connections that are in use close when they are given back."""
        self._closed = True
        self._close_idle()

    def _empty_pool(self) -> None:
        self._idle = LifoQueue()
        for _ in range(POOL_SIZE):
            self._idle.put(None)
        self._close_idle = weakref.finalize(self, _close_idle, self._idle, os.getpid())
        # Another exit handler may still want to append.
        self._close_idle.atexit = False


def _close_idle(idle: LifoQueue[Connection | None], owner: int) -> None:
    if os.getpid() == owner:
        with idle.mutex:
            connections, idle.queue[:] = list(idle.queue), [None] * len(idle.queue)
        for connection in filter(None, connections):
            connection.close()


def _disown(connection: Connection) -> None:
    """Let go of the parent's socket without saying goodbye to its server."""
    if not connection.closed:
        nowhere = os.open(os.devnull, os.O_RDWR)
        os.dup2(nowhere, connection.fileno())
        os.close(nowhere)
        connection.close()
