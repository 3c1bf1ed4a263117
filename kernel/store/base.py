"""What a backend must do, and everything that follows from it.

The part of looking after a log that differs by backend.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from msgspec import Struct, structs
from sqlalchemy import ColumnElement, Dialect

from ..errors import CorruptLog
from .chain import END, Head, Row, checksum, digest_of, head_checksum, header
from .derived import Derived
from .schema import IDS, STATEMENTS

if TYPE_CHECKING:
    pass

# Position, the first nine fields of `Row`, crc and body: all that a read needs.
Checked: TypeAlias = tuple[Any, ...]
# How many events a topic has, how many of them are erased, and the last one's position.
Stamp: TypeAlias = tuple[int, int, int | None]

PAGE = 256


_T = TypeVar("_T")


class Options(Struct, frozen=True):
    durable: bool = True
    read_only: bool = False
    timeout: float = 15.0


class Store(ABC):
    """Rows and heads. It knows nothing of events, and is safe to share between threads."""

    name: str
    """The path, or the URL without its password."""

    def __init__(
        self,
        dialect: Dialect,
        body: ColumnElement[Any],
        options: Options,
        schema: str | None = None,
    ) -> None:
        self.options = options
        self._dialect = dialect
        self._body = body
        self._schema = schema
        self._compiled: dict[str, tuple[str, dict[str, Any]]] = {}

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
    def unguarded(self) -> AbstractContextManager[None]:
        """Inside `exclusive(None)`, lets this transaction alone update events."""

    @abstractmethod
    def derived(self) -> Derived: ...

    @abstractmethod
    def upkeep(self) -> "Upkeep": ...

    @abstractmethod
    def close(self) -> None: ...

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

    @abstractmethod
    def mark(self, session: str, seq: int, shared: bool = False) -> AbstractContextManager[bool]:
        """Hold a mark until the block ends, on any thread, or the process dies. It never waits.

        Gives False if another has the mark, unless both ask for it `shared`.
        """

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
        found = self._query("head", session=session)
        return Head(*found[0]) if found else None

    def heads(self, ids: Sequence[str]) -> list[Head]:
        found = []
        for start in range(0, len(ids), len(IDS)):
            some = zip_longest(IDS, ids[start : start + len(IDS)])
            found += self._query("ids", **dict(some))
        return [Head(*row) for row in found]

    def sessions(self, user: str | None = None) -> list[Head]:
        found = self._query("heads") if user is None else self._query("user heads", user=user)
        return [Head(*row) for row in found]

    def forks(self, session: str) -> list[Head]:
        return [Head(*row) for row in self._query("forks", session=session)]

    def read_session(
        self, session: str, after: int, upto: int, limit: int, backward: bool, topic: str | None
    ) -> list[Checked]:
        name = "backward" if backward else "forward"
        if topic is None:
            return self._query(name, session=session, after=after, upto=upto, limit=limit)
        name += " topic"
        return self._query(name, session=session, after=after, upto=upto, limit=limit, topic=topic)

    def read_brief(
        self, session: str, after: int, upto: int, limit: int, backward: bool
    ) -> list[tuple[Any, ...]]:
        """As `read_session`, less the columns session, seq and version.

        Rows of another version are left out, which fails the page that should have had them.
        """
        name = "backward brief" if backward else "forward brief"
        return self._query(name, session=session, after=after, upto=upto, limit=limit)

    def read_log(self, after: int, upto: int, limit: int) -> list[Checked]:
        return self._query("read after", after=after, upto=upto, limit=limit)

    def read_topic(self, topic: str, user: str | None) -> list[Checked]:
        """In no order: sorting in SQL would tempt the planner away from the topic's index."""
        if user is None:
            return self._query("topic", topic=topic)
        return self._query("user topic", topic=topic, user=user)

    def topic_stamps(self, shared: str, own: str, user: str | None) -> list[Stamp]:
        """Of the topic `shared` in every session, then of `own` in the sessions of `user`."""
        found = sorted(self._query("stamps", shared=shared, topic=own, user=user))
        return [(events, events - whole, last) for _, events, whole, last in found]

    def rows_after(self, after: int, limit: int) -> list[tuple[int, Row]]:
        """Whole rows of the log, unchecked, each with its position."""
        found = self._query("rows after", after=after, upto=self.settled(after), limit=limit)
        return [(row[0], Row(*row[1:])) for row in found]

    def rows_of(self, session: str, after: int, upto: int, limit: int) -> list[tuple[int, Row]]:
        """A session's own whole rows, unchecked, each with its position."""
        found = self._query("rows of", session=session, after=after, upto=upto, limit=limit)
        return [(row[0], Row(*row[1:])) for row in found]

    def salts(self, session: str, after: int, upto: int) -> dict[int, bytes]:
        found = self._query("salts", session=session, after=after, upto=upto)
        return {seq: salt for seq, salt in found if isinstance(salt, bytes)}

    def keyed(self, session: str, key: str) -> tuple[int, int] | None:
        """The last seq and the size of the batch that was appended under `key`."""
        found = self._query("keyed", session=session, key=key)
        return (found[0][0], found[0][1]) if found else None

    def due(self, session: str) -> list[int]:
        """The seqs of the calls that the session itself has made due, and has not answered."""
        found = self._query("due", session=session, topic="due")
        return [seq for (seq,) in found if type(seq) is int]

    def last_turn(self, session: str, upto: int) -> int | None:
        """The number of the last run that the session itself began."""
        return self._value("last turn", session=session, after=0, upto=upto, limit=1)  # type: ignore[no-any-return]

    def latest_session(self, except_prefix: str) -> str | None:
        return self._value("latest", prefix=except_prefix, limit=1)  # type: ignore[no-any-return]

    def last_position(self) -> int:
        return int(self._value("last position") or 0)

    def fingerprint(self, position: int) -> bytes | None:
        """Differs, through its random salt, in any log that has another event there."""
        return self._value("fingerprint", position=position)  # type: ignore[no-any-return]

    def create_session(self, head: Head) -> None:
        """Inside `exclusive`, before the session's first rows."""
        values = structs.asdict(head) | {"user_id": head.user, "crc": head_checksum(head)}
        self._change("create session", [values])

    def set_user(self, head: Head, user: str) -> None:
        """Inside `exclusive`."""
        crc = head_checksum(structs.replace(head, user=user))
        self._change("set user", [{"session": head.id, "user": user, "checksum": crc}])

    def blank(self, rows: Sequence[Row]) -> None:
        """Inside `unguarded`, drop the rows' content, salt and key, and keep the chain whole."""
        changes = [
            {
                "of": row.session,
                "number": row.seq,
                "content": digest_of(row),
                "checksum": checksum(header(*row[:9]), b""),
            }
            for row in rows
        ]
        self._change("blank", changes)

    def _statement(self, name: str) -> tuple[str, dict[str, Any]]:
        if name not in self._compiled:
            compiled = STATEMENTS[name](self._body).compile(
                dialect=self._dialect,
                schema_translate_map={None: self._schema} if self._schema else None,
                render_schema_translate=bool(self._schema),
            )
            self._compiled[name] = str(compiled), dict(compiled.params or {})
        return self._compiled[name]

    def _query(self, name: str, **parameters: Any) -> list[tuple[Any, ...]]:
        sql, constants = self._statement(name)
        return self.fetch(sql, constants | parameters)

    def _value(self, name: str, **parameters: Any) -> Any:
        found = self._query(name, **parameters)
        return found[0][0] if found else None

    def _change(self, name: str, parameters: Sequence[dict[str, Any]]) -> None:
        self.execute(self._statement(name)[0], parameters)


class Upkeep(ABC):
    """Chains are checked, and erasures planned, in `kernel.upkeep`, the same way everywhere."""

    positions_skip: bool
    """Whether a sound log can have gaps in its positions. If not, a gap means events are gone."""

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


def own_rows(
    store: Store, session: str, after: int = 0, upto: int = END, written: int = 0
) -> Iterator[tuple[int, Row]]:
    """A session's readable rows by seq. Past damage, it looks as far as seq `written`."""
    while after < upto:
        try:
            page = store.rows_of(session, after, upto, PAGE)
        except CorruptLog:
            yield from _one_by_one(store, session, after, min(after + PAGE, upto))
            after += PAGE
            if after >= written:
                return
            continue
        reached = after
        for position, row in page:
            if type(row.seq) is type(position) is int and reached < row.seq <= upto:
                reached = row.seq
                yield position, row
        if len(page) < PAGE or reached == after:
            return
        after = reached


def row_at(store: Store, session: str, seq: int) -> Row | None:
    return next((row for _, row in store.rows_of(session, seq - 1, seq, 1)), None)


def _one_by_one(store: Store, session: str, after: int, upto: int) -> Iterator[tuple[int, Row]]:
    for seq in range(after + 1, upto + 1):
        try:
            found = store.rows_of(session, seq - 1, seq, 1)
        except CorruptLog:
            continue
        yield from (pair for pair in found if pair[1].seq == seq and type(pair[0]) is int)
