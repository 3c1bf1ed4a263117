"""Reaching a server: the log's URL, a pool of connections, and the server's errors as ours."""

import os
import re
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from hashlib import sha256
from itertools import chain
from queue import Empty, SimpleQueue
from typing import Any, TypeAlias, TypeVar
from urllib.parse import quote, unquote

import psycopg
from psycopg import errors
from psycopg.conninfo import conninfo_to_dict
from psycopg.pq import TransactionStatus

from ... import errors as ours
from ...polling import tries
from ..base import timed_out, was_closed
from ..processes import reset_in_child

T = TypeVar("T")
Connection: TypeAlias = psycopg.Connection[tuple[Any, ...]]

MISSING = (
    errors.InvalidSchemaName,
    errors.UndefinedTable,
    errors.UndefinedColumn,
    errors.UndefinedFunction,
)
DAMAGED = (errors.DataCorrupted, errors.IndexCorrupted)

_DEFAULT_SCHEMA, _DERIVED = "kernel", "_derived"
# With the suffix, this fills the 63 bytes after which the server would cut a name short.
_SCHEMA = re.compile(r"[a-z_][a-z0-9_]{0,54}")
# Such an @ means that a password's tail would be taken for a host, and shown as one.
_STRAY_AT = re.compile(r"[@/?].*@", re.DOTALL)
_POOL_SIZE = 10
# A peer that vanishes is noticed in half a minute, not after the system's two hours.
_KEEPALIVES = {"keepalives_idle": 15, "keepalives_interval": 5, "keepalives_count": 3}
_DEFAULTS = _KEEPALIVES | {"tcp_user_timeout": 30_000, "fallback_application_name": "kernel"}
# Every read of the log has an index that gives its order. Misled by an average session, or by
# having no statistics yet, the planner would sort a long session to find its last event.
_BY_INDEX = "SET enable_sort = off; SET enable_seqscan = off; SET jit = off"


class Address:
    """A log's URL, taken apart. `name` has no password, and `parameters` are libpq's."""

    def __init__(self, url: str) -> None:
        rest = url.partition("://")[2]
        place, _, query = rest.partition("?")
        self.schema, others = _DEFAULT_SCHEMA, []
        for pair in filter(None, query.split("&")):
            if pair.startswith("schema="):
                self.schema = unquote(pair.removeprefix("schema="))
            else:
                others.append(pair)
        found = None
        # libpq's error would quote the URL.
        with suppress(psycopg.Error, UnicodeError):
            parsed = conninfo_to_dict(f"postgresql://{place}?{'&'.join(others)}")
            found = {name: str(value) for name, value in parsed.items()}
        if found is None or re.search("[^0-9,]", found.get("port", "")) or _STRAY_AT.search(rest):
            raise ours.InvalidInput(
                "The PostgreSQL URL is malformed or has an unknown parameter. Write it as "
                "postgresql://USER:PASSWORD@HOST:PORT/DATABASE?schema=NAME, and percent-encode "
                "any @ / ? % & or space in a password."
            )
        is_shared = self.schema in ("public", "information_schema") or self.schema.startswith("pg_")
        if is_shared or self.schema.endswith(_DERIVED) or not _SCHEMA.fullmatch(self.schema):
            raise ours.InvalidInput(
                "A log needs a schema of its own. In ?schema=NAME, use up to 55 lower-case "
                f"letters, digits and underscores, and not public, pg_* or *{_DERIVED}."
            )
        self.parameters, self.derived_schema = found, self.schema + _DERIVED
        user, host, port, database = (
            quote(found.get(part, ""), safe=",:") for part in ("user", "host", "port", "dbname")
        )
        host = f"[{host}]" if ":" in host else host
        query = "" if self.schema == _DEFAULT_SCHEMA else f"?schema={self.schema}"
        server = f"{user and user + '@'}{host}{port and ':' + port}"
        self.name = f"postgresql://{server}/{database}{query}"

    def lock(self, purpose: str) -> int:
        """The key of an advisory lock that belongs to this log alone."""
        return int.from_bytes(sha256(f"{self.schema} {purpose}".encode()).digest()[:8]) >> 1


class Connections:
    """A pool that grows on demand. Through a pooler, it keeps nothing between transactions."""

    def __init__(self, address: Address, timeout: float) -> None:
        self.address, self._timeout = address, timeout
        self.closed = self._reached = False
        self._made: weakref.WeakSet[Connection] = weakref.WeakSet()
        self._idle: list[Connection] = []
        self._reset()
        # Not at exit, when another handler may still want to append.
        weakref.finalize(self, _close_all, self._idle).atexit = False
        reset_in_child(self, Connections._reset)

    def connect(self, tuning: str = "") -> Connection:
        """A new connection, outside the pool. It runs `tuning` unless it is shared by a pooler."""
        if self.closed:
            raise was_closed(self.address.name)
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
            with suppress(IndexError):
                return self._idle.pop()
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
                failure = translate(error, self.address.name, self._timeout)
                # A server that has never answered is more likely misnamed than restarting.
                if not (is_lost(error) and self._reached):
                    break
        # Raised out here, since the driver's error holds the connection's password.
        raise failure

    @contextmanager
    def translating(self) -> Iterator[None]:
        try:
            yield
        except psycopg.Error as error:
            raise translate(error, self.address.name, self._timeout) from None

    def close(self) -> None:
        """Connections that are in use close when they are given back."""
        self.closed = True
        _close_all(self._idle)

    def _reset(self) -> None:
        """Begin empty. A forked child drops its parent's sockets without telling the server."""
        for connection in [made for made in self._made if not made.closed]:
            with open(os.devnull, "r+b") as nowhere:
                os.dup2(nowhere.fileno(), connection.fileno())
            connection.close()
        self._idle.clear()
        # A semaphore that costs less than threading's.
        self._turns: SimpleQueue[None] = SimpleQueue()
        for _ in range(_POOL_SIZE):
            self._turns.put(None)


def _close_all(idle: list[Connection]) -> None:
    with suppress(IndexError):
        while True:
            idle.pop().close()


def milliseconds(seconds: float) -> int:
    """To the server, a timeout of 0 means none."""
    return max(1, round(seconds * 1000))


def begin(timeout: float) -> str:
    """Starts a transaction whose every statement sees all that was committed before it."""
    settings = {f"tcp_{name}": value for name, value in _KEEPALIVES.items()}
    settings["lock_timeout"] = milliseconds(timeout)
    changes = "".join(f"SET LOCAL {name} = {value};" for name, value in settings.items())
    return f"BEGIN ISOLATION LEVEL READ COMMITTED; {changes}"


def is_lost(error: psycopg.Error) -> bool:
    if error.sqlstate is None:
        return isinstance(error, psycopg.OperationalError)
    return error.sqlstate.startswith(("08", "57P", "25P03"))


def cause(error: psycopg.Error) -> str:
    """Only the first line, since the details can quote a row."""
    text = error.diag.message_primary or str(error).partition("\n")[0]
    return " ".join(text.rpartition("failed: ")[2].removeprefix("FATAL:").split()).rstrip(".")


def translate(error: psycopg.Error, name: str, timeout: float) -> ours.KernelError:
    if is_lost(error):
        return ours.ConnectionLost(
            f"{name} could not be reached ({cause(error)}), and nothing was written. Check the "
            "URL and the server, then retry."
        )
    if isinstance(error, errors.LockNotAvailable | errors.DeadlockDetected):
        return timed_out(name, timeout)
    if isinstance(error, errors.DiskFull):
        return ours.DiskFull(
            f"The server of {name} has no room. The log is whole: free space and retry."
        )
    if isinstance(error, errors.InsufficientPrivilege | errors.ReadOnlySqlTransaction):
        return ours.ReadOnlyLog(
            f"The server refused this on {name} ({cause(error)}). Connect as the role that owns "
            "the log, or grant this one what it needs."
        )
    if isinstance(error, DAMAGED):
        return ours.CorruptLog(f"{name} is damaged ({cause(error)}). Restore it from a backup.")
    if isinstance(error, MISSING):
        return ours.StorageError(
            f"Part of {name} has been dropped ({cause(error)}). Restore it from a backup."
        )
    return ours.StorageError(f"{name} could not be used: {cause(error)}.")
