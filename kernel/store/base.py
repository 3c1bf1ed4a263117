"""`Store`: what a backend must do, and the queries that are the same on every backend."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from msgspec import Struct, structs

from ..errors import CorruptLog, LockTimeout, NotFound, ReadOnlyLog, StorageError, UnsupportedLog
from .chain import END, Head, Row, checksum, digest_of, head_checksum, header
from .codec import VERSION, Checked

if TYPE_CHECKING:
    from .derived import Derived

FORMAT_VERSION = 1
APPEND_ONLY = "the log is append-only"
# How many whole rows are read at once.
PAGE = 256

# How many events a topic has, how many of them are erased, and the last one's position.
Stamp: TypeAlias = tuple[int, int, int | None]

_T = TypeVar("_T")

BODY_AS_BYTES = "CAST(body AS BLOB)"
_CHECKED = f"SELECT position, {', '.join(Row._fields[:9])}, crc, {BODY_AS_BYTES} FROM events"
_BRIEF = f"SELECT position, run, at, tag, link, topic, batch, crc, {BODY_AS_BYTES} FROM events"
_WHOLE = f"SELECT position, {', '.join(Row._fields[:-1])}, {BODY_AS_BYTES} FROM events"
_HEADS = "SELECT id, user_id, parent, base, seq, run, hash, crc FROM sessions"
_HEAD = f"{_HEADS} WHERE id = :session"
_SEQS = "WHERE session = :session AND seq > :after AND seq <= :upto"
_POSITIONS = "WHERE position > :after AND position <= :upto ORDER BY position LIMIT :limit"
_ORDER = {False: "ORDER BY seq LIMIT :limit", True: "ORDER BY seq DESC LIMIT :limit"}
_OF_USER = "session IN (SELECT id FROM sessions WHERE user_id = :user)"
_STAMP = "count(*), count(*) - count(salt), max(position)"
# Every context asks. With `_OF_USER`, SQLite would build a temporary table each time.
_STAMPS = f"""SELECT 0, {_STAMP} FROM events WHERE topic = :shared UNION ALL
    SELECT 1, {_STAMP} FROM sessions CROSS JOIN events
    WHERE user_id = :user AND session = id AND topic = :own"""
_IDS = [f"id{number}" for number in range(100)]
_HEADS_BY_ID = f"{_HEADS} WHERE id IN (:{', :'.join(_IDS)})"


class Options(Struct, frozen=True):
    durable: bool = True
    read_only: bool = False
    timeout: float = 15.0


class Store(ABC):
    """Rows and heads. It knows nothing of events, and is safe to share between threads."""

    positions_skip: bool
    """Whether a sound log can have gaps in its positions. If not, a gap means events are gone."""

    def __init__(self, name: str, options: Options, spell: Callable[[str], str] = str) -> None:
        """`name` has no password. `spell` turns this module's SQL, which is SQLite's, into ours."""
        self.name, self.options, self._spell = name, options, spell
        self._derived: list[Derived] = []

    @abstractmethod
    def fetch(self, sql: str, parameters: dict[str, Any]) -> list[tuple[Any, ...]]:
        """Run a query that sees every commit so far."""

    @abstractmethod
    def execute(self, sql: str, parameters: Sequence[dict[str, Any]]) -> None:
        """Run a change once for each set of parameters, inside `exclusive`."""

    @abstractmethod
    def insert(self, rows: Sequence[tuple[Any, ...]], sync: bool = False) -> Sequence[int] | None:
        """Add rows, laid out as `Row`, and move their sessions' heads: all or nothing.

        Gives their positions, or None if a seq or key is taken. Outside `exclusive` this is
        its own transaction, which `sync` makes durable whatever the options.
        """

    @abstractmethod
    def exclusive(self, session: str | None, sync: bool = False) -> AbstractContextManager[None]:
        """One transaction, during which nobody else writes to `session` (None: to any).

        Reads inside it see what was committed before; they need not see its own changes.
        """

    @abstractmethod
    def mark(self, session: str, seq: int, shared: bool = False) -> AbstractContextManager[bool]:
        """Hold a mark until the block ends, on any thread, or the process dies. It never waits.

        Gives False if another has the mark, unless both ask for it `shared`.
        """

    @abstractmethod
    def faults(self) -> list[str]:
        """What is wrong with the database itself, such as a missing guard, a sentence each."""

    @abstractmethod
    def scrub(self) -> None:
        """Remove what the database still keeps of the rows that were blanked or changed.

        Called outside any transaction, by one caller at a time, and safe to repeat. Writers go on
        meanwhile. Raises `ErasureIncomplete`, with the cause, if a reader or the like prevents it.
        """

    @abstractmethod
    def beyond_reach(self) -> list[str]:
        """Where erased content may outlive `scrub`, backups apart, a sentence each."""

    @abstractmethod
    def snapshot(self, path: Path) -> None:
        """Write the log as it is at one moment to a new, closed, private SQLite log at `path`.

        Writers go on meanwhile. The folder is the caller's own, who verifies and syncs the file.
        """

    @abstractmethod
    def unguarded(self) -> AbstractContextManager[None]:
        """Inside `exclusive(None)`, lets this transaction alone update events."""

    @abstractmethod
    def _open_derived(self) -> "Derived":
        """Imports SQLAlchemy, which takes longer than opening a log."""

    def derived(self) -> "Derived":
        # Threads that race may each add one. They all use the first.
        if not self._derived:
            self._derived.append(self._open_derived())
        return self._derived[0]

    def close(self) -> None:
        for derived in self._derived:
            derived.close()

    def files(self) -> list[Path]:
        """The files that the log may use here. Opening one would drop SQLite's locks on it."""
        return []

    def settled(self, after: int) -> int:
        """A position up to which no event can still appear, for a reader that is at `after`."""
        return self.last_position()

    def exclusively(self, session: str, sync: bool, step: Callable[[], _T]) -> _T:
        """Call `step` under `exclusive`, in the way that best survives an interrupt."""
        with self.exclusive(session, sync):
            return step()

    def has_marks(self) -> bool:
        """False if nobody can have a mark, or if this process cannot see them."""
        return True

    def is_marked(self, session: str, seq: int) -> bool:
        """Whether someone has this mark, unshared."""
        if not self.has_marks():
            return False
        with self.mark(session, seq, shared=True) as free:
            return not free

    def stays_unmarked(self, session: str, seq: int) -> bool:
        """Whether nobody has this mark, once a worker that lost it has had time to take it back."""
        return not self.is_marked(session, seq)

    def head(self, session: str) -> Head | None:
        found = self.fetch(self._spell(_HEAD), {"session": session})
        return Head(*found[0]) if found else None

    def heads(self, ids: Sequence[str]) -> list[Head]:
        found = []
        for start in range(0, len(ids), len(_IDS)):
            some = zip_longest(_IDS, ids[start : start + len(_IDS)])
            found += self._query(_HEADS_BY_ID, **dict(some))
        return [Head(*row) for row in found]

    def sessions(self, user: str | None = None) -> list[Head]:
        sql = _HEADS if user is None else f"{_HEADS} WHERE user_id = :user"
        return [Head(*row) for row in self._query(sql, user=user)]

    def forks(self, session: str) -> list[Head]:
        return [Head(*row) for row in self._query(f"{_HEADS} WHERE parent = :id", id=session)]

    def read_session(
        self, session: str, after: int, upto: int, limit: int, backward: bool, topic: str | None
    ) -> list[Checked]:
        sql = f"{_CHECKED} {_SEQS} {'AND topic = :topic' if topic else ''} {_ORDER[backward]}"
        return self._query(sql, session=session, after=after, upto=upto, limit=limit, topic=topic)

    def read_brief(
        self, session: str, after: int, upto: int, limit: int, backward: bool
    ) -> list[tuple[Any, ...]]:
        """As `read_session`, less the columns session, seq and version.

        Rows of another version are left out, which fails the page that should have had them.
        """
        sql = f"{_BRIEF} {_SEQS} AND version = {VERSION} {_ORDER[backward]}"
        return self._query(sql, session=session, after=after, upto=upto, limit=limit)

    def read_log(self, after: int, upto: int, limit: int) -> list[Checked]:
        return self._query(f"{_CHECKED} {_POSITIONS}", after=after, upto=upto, limit=limit)

    def read_topic(self, topic: str, user: str | None) -> list[Checked]:
        """In no order: sorting in SQL would tempt the planner away from the topic's index."""
        whose = "" if user is None else f"AND {_OF_USER}"
        return self._query(f"{_CHECKED} WHERE topic = :topic {whose}", topic=topic, user=user)

    def topic_stamps(self, shared: str, own: str, user: str | None) -> list[Stamp]:
        """Of the topic `shared` in every session, then of `own` in the sessions of `user`."""
        return [row[1:] for row in sorted(self._query(_STAMPS, shared=shared, own=own, user=user))]

    def rows_after(self, after: int, limit: int) -> list[tuple[int, Row]]:
        """Whole rows of the log, unchecked, each with its position."""
        sql = f"{_WHOLE} {_POSITIONS}"
        found = self._query(sql, after=after, upto=self.settled(after), limit=limit)
        return [(row[0], Row(*row[1:])) for row in found]

    def rows_of(self, session: str, after: int, upto: int, limit: int) -> list[tuple[int, Row]]:
        """A session's own whole rows, unchecked, each with its position."""
        sql = f"{_WHOLE} {_SEQS} {_ORDER[False]}"
        found = self._query(sql, session=session, after=after, upto=upto, limit=limit)
        return [(row[0], Row(*row[1:])) for row in found]

    def salts(self, session: str, after: int, upto: int) -> dict[int, bytes]:
        sql = f"SELECT seq, salt FROM events {_SEQS}"
        found = self._query(sql, session=session, after=after, upto=upto)
        return {seq: salt for seq, salt in found if isinstance(salt, bytes)}

    def keyed(self, session: str, key: str) -> tuple[int, int] | None:
        """The last seq and the size of the batch that was appended under `key`."""
        sql = "SELECT seq, batch FROM events WHERE session = :session AND key = :key"
        return next(iter(self._query(sql, session=session, key=key)), None)

    def due(self, session: str) -> list[int]:
        """The seqs of the calls that the session itself has made due, and has not answered."""
        sql = """SELECT link FROM events AS due WHERE session = :session AND topic = 'due'
            AND NOT EXISTS (SELECT 1 FROM events WHERE session = due.session AND seq > due.seq
                            AND link = due.link AND tag = 'tool_result') ORDER BY link"""
        return [seq for (seq,) in self._query(sql, session=session) if type(seq) is int]

    def last_turn(self, session: str, upto: int) -> int | None:
        """The number of the last run that the session itself began."""
        sql = f"SELECT run FROM events {_SEQS} AND tag = 'user' ORDER BY seq DESC LIMIT 1"
        return _value(self._query(sql, session=session, after=0, upto=upto))

    def latest_session(self, except_prefix: str) -> str | None:
        sql = """SELECT session FROM events WHERE substr(session, 1, length(:prefix)) <> :prefix
            ORDER BY position DESC LIMIT 1"""
        return _value(self._query(sql, prefix=except_prefix))

    def last_position(self) -> int:
        return _value(self._query("SELECT max(position) FROM events")) or 0

    def fingerprint(self, position: int) -> bytes | None:
        """Differs, through its random salt, in any log that has another event there."""
        return _value(self._query("SELECT hash FROM events WHERE position = :at", at=position))

    def create_session(self, head: Head) -> None:
        """Inside `exclusive`, before the session's first rows."""
        sql = "INSERT INTO sessions VALUES (:id, :user, :parent, :base, :seq, :run, :hash, :crc)"
        self.execute(self._spell(sql), [structs.asdict(head) | {"crc": head_checksum(head)}])

    def set_user(self, head: Head, user: str) -> None:
        """Inside `exclusive`."""
        sql = "UPDATE sessions SET user_id = :user, crc = :crc WHERE id = :id"
        crc = head_checksum(structs.replace(head, user=user))
        self.execute(self._spell(sql), [{"id": head.id, "user": user, "crc": crc}])

    def blank(self, rows: Sequence[Row]) -> None:
        """Inside `exclusive(None)`, drop the rows' content, salt and key. The chain stays whole."""
        sql = """UPDATE events SET key = NULL, salt = NULL, body = NULL, digest = :digest,
            crc = :crc WHERE session = :session AND seq = :seq"""
        changes = [
            row._asdict() | {"digest": digest_of(row), "crc": checksum(header(*row[:9]), b"")}
            for row in rows
        ]
        with self.unguarded():
            self.execute(self._spell(sql), changes)

    def _query(self, sql: str, **parameters: Any) -> list[tuple[Any, ...]]:
        return self.fetch(self._spell(sql), parameters)


def _value(found: list[tuple[_T, ...]]) -> _T | None:
    return found[0][0] if found else None


def row_at(store: Store, session: str, seq: int) -> Row | None:
    return next((row for _, row in store.rows_of(session, seq - 1, seq, 1)), None)


def all_rows(store: Store, upto: int = END) -> Iterator[tuple[int, Row]]:
    """The log's rows by position, at least through `upto`. Damage raises when it is reached."""
    after, limit = 0, PAGE
    while after < upto:
        try:
            page = store.rows_after(after, limit)
        except CorruptLog:
            if limit == 1:
                raise
            limit = 1
            continue
        yield from page
        if not page or page[-1][0] <= after:
            return
        after = page[-1][0]


def own_rows(
    store: Store, session: str, after: int = 0, upto: int = END, written: int = 0
) -> Iterator[tuple[int, Row]]:
    """A session's readable rows by seq. Past damage, it looks as far as seq `written`."""
    while after < upto:
        start = after
        try:
            page = store.rows_of(session, after, upto, PAGE)
            skip_to, has_more = 0, len(page) == PAGE
        except CorruptLog:
            page, skip_to, has_more = [], after + PAGE, after + PAGE < written
            for seq in range(after + 1, min(skip_to, upto) + 1):
                with suppress(CorruptLog):
                    page += (p for p in store.rows_of(session, seq - 1, seq, 1) if p[1].seq == seq)
        for position, row in page:
            if type(row.seq) is type(position) is int and after < row.seq <= upto:
                after = row.seq
                yield position, row
        after = max(after, skip_to)
        if not has_more or after == start:
            return


def first_free(is_taken: Callable[[int], bool], known: int = 0) -> int:
    """The next number of a series of names or keys, used from 1 up and at least to `known`."""
    low, high = known, known + 1
    while is_taken(high):
        low, high = high, high * 2 - known
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if is_taken(middle) else (low, middle)
    return high


def timed_out(name: object, timeout: float) -> LockTimeout:
    return LockTimeout(
        f"{name} was locked by another writer for more than {timeout:g} s, and nothing was "
        "written. Retry, or open the log with a longer timeout."
    )


def was_closed(name: object) -> StorageError:
    return StorageError(f"{name} has been closed. Open it again with kernel.open.")


def opened_read_only(name: object) -> ReadOnlyLog:
    return ReadOnlyLog(f"{name} was opened with read_only=True. Open it without.")


def no_log(name: object) -> NotFound:
    return NotFound(f"There is no log at {name}. Name one with --log or $KERNEL_LOG.")


def too_new(name: object, version: int) -> UnsupportedLog:
    return UnsupportedLog(
        f"{name} has format version {version}, and this release reads up to {FORMAT_VERSION}. "
        "Upgrade agent-event-kernel."
    )
