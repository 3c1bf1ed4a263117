"""The connections to one server. Through a pooler, they keep nothing between transactions."""

import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from queue import Empty, SimpleQueue
from typing import Any, TypeAlias, TypeVar

import psycopg
from psycopg.pq import TransactionStatus

from ...errors import KernelError, StorageError
from ...polling import tries
from .. import process_forks
from .address import Address
from .failures import is_lost, timed_out, translate

T = TypeVar("T")
Connection: TypeAlias = psycopg.Connection[tuple[Any, ...]]

POOL_SIZE = 10
# A peer that vanishes is noticed in half a minute, not after the system's two hours.
_KEEPALIVES = {"keepalives_idle": 15, "keepalives_interval": 5, "keepalives_count": 3}
_DEFAULTS = _KEEPALIVES | {"tcp_user_timeout": 30_000, "fallback_application_name": "kernel"}
# Every read of the log has an index that gives its order. Misled by an average session, or by
# having no statistics yet, the planner would sort a long session to find its last event.
_BY_INDEX = "SET enable_sort = off; SET enable_seqscan = off; SET jit = off"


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
        self.closed = False
        self._reached = False
        self._made: weakref.WeakSet[Connection] = weakref.WeakSet()
        self._idle: list[Connection] = []
        self._turns = _turns()
        # Not at exit, when another handler may still want to append.
        weakref.finalize(self, _close_all, self._idle).atexit = False
        process_forks.watch(self)

    def connect(self, tuning: str = "") -> Connection:
        """A new connection, outside the pool. It runs `tuning` unless it is shared by a pooler."""
        if self.closed:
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
        try:
            ((process,),) = connection.execute("SELECT pg_backend_pid()")
            # A pooler makes up the process id that it reports.
            if process == connection.info.backend_pid:
                connection.execute(tuning)
                connection.prepare_threshold = 2
        except BaseException:
            connection.close()
            raise
        self._reached = True
        return connection

    def take(self) -> Connection:
        try:
            self._turns.get(timeout=self._timeout)
        except Empty:
            raise timed_out(self.address.name, self._timeout) from None
        try:
            try:
                return self._idle.pop()
            except IndexError:
                pass
            return self.connect(_BY_INDEX)
        except BaseException:
            self._turns.put(None)
            raise

    def give_back(self, connection: Connection) -> None:
        """Rolls back whatever is still open."""
        status = connection.pgconn.transaction_status
        try:
            if status in (TransactionStatus.INTRANS, TransactionStatus.INERROR):
                # Through libpq, since psycopg's own would discard the prepared statements.
                with suppress(psycopg.Error):
                    connection.pgconn.exec_(b"ROLLBACK")
                status = connection.pgconn.transaction_status
        finally:
            if status == TransactionStatus.IDLE:
                self._idle.append(connection)
            else:
                connection.close()
            # What ended one connection, such as a restart, has probably ended the others.
            if self.closed or status == TransactionStatus.UNKNOWN:
                _close_all(self._idle)
            self._turns.put(None)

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
        # The timeout runs from the first failure, however long the first attempt took.
        for _ in chain([None], tries(self._timeout, longest_pause=0.5)):
            try:
                return attempt()
            except psycopg.Error as error:
                failure = self.translate(error)
                # A server that has never answered is more likely misnamed than restarting.
                if not (is_lost(error) and self._reached):
                    break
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
            self._idle.clear()
            self._turns = _turns()

    def close(self) -> None:
        """Connections that are in use close when they are given back."""
        self.closed = True
        _close_all(self._idle)


def _turns() -> SimpleQueue[None]:
    """A semaphore that costs less than threading's."""
    turns: SimpleQueue[None] = SimpleQueue()
    for _ in range(POOL_SIZE):
        turns.put(None)
    return turns


def _close_all(idle: list[Connection]) -> None:
    with suppress(IndexError):
        while True:
            idle.pop().close()


def _disown(connection: Connection) -> None:
    """Let go of the parent's socket without saying goodbye to its server."""
    if not connection.closed:
        nowhere = os.open(os.devnull, os.O_RDWR)
        os.dup2(nowhere, connection.fileno())
        os.close(nowhere)
        connection.close()
