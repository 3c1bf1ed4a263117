"""Projections that are kept in the derived store and catch up from a checkpoint.

Rows and checkpoint move in one transaction under the derived store's write lock, so a crash or
a second process counts nothing twice. The reports, the search index and an application's own
`Projection` are each one `Stored`.
"""

import json
import re
import time
import warnings
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from itertools import islice
from typing import Any, TypeAlias, TypeVar

from msgspec import Struct
from msgspec.structs import astuple
from sqlalchemy import (
    BigInteger,
    ClauseElement,
    Column,
    Connection,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    bindparam,
    inspect,
    select,
)

from kernel.errors import CorruptLog, DamageWarning, InvalidInput, StorageError, logger
from kernel.events import Damaged, Erasure, Record
from kernel.inputs import RESERVED
from kernel.journal import Journal, log_records
from kernel.log import Log, journal_of
from kernel.progress import stage
from kernel.redaction import redact_record
from kernel.store import RECOVERED_GAP, records

T = TypeVar("T")
Progress: TypeAlias = Callable[[int, int], object]
Fold: TypeAlias = Callable[[MutableMapping[str, Any], Record], object]

# Seconds between batches, in which a waiting report gets the lock instead of waiting for them all.
_TURN_FOR_OTHERS = 0.003
_INCOMPLETE = "This answer leaves out events that are damaged. Run `kernel verify`."
_UNSTORABLE = re.compile("[\x00\x01\ud800-\udfff]")
_ESCAPED = re.compile("\x01([0-9a-f]{4})")
_ABSENT = object()

_checkpoints = Table(
    "checkpoints",
    MetaData(),
    Column("name", Text, primary_key=True),
    Column("version", Integer, nullable=False),
    Column("position", BigInteger, nullable=False),
    Column("fingerprint", LargeBinary),
    Column("begun", BigInteger, nullable=False),
    Column("damaged", BigInteger),
)
_values = Table(
    "custom_values",
    MetaData(),
    Column("projection", Text, primary_key=True),
    Column("key", Text, primary_key=True),
    Column("value", Text, nullable=False),
)


class Stored(Struct, frozen=True):
    """A stored projection. `reset` leaves its tables empty; `apply` folds the next records in.

    The records' secrets are masked, so that none is stored here. Raise `version` whenever either
    function would store something else, and it is rebuilt. `damage` lists the errors that its
    code raises on spoiled rows, and any of them rebuilds it as well.

    An erasure rebuilds it too, unless it has a `mend`. That is given the `Erasure` records of the
    batch just applied, and says whether the rows are now as a rebuild would leave them.
    """

    name: str
    version: int
    reset: Callable[[Journal, Connection], None]
    apply: Callable[[Journal, Connection, Iterator[Record]], None]
    batch: int = 10_000
    damage: tuple[type[Exception], ...] = ()
    mend: Callable[[Journal, Connection, list[Record]], bool] | None = None


class _Checkpoint(Struct):
    """How far a projection has read. `fingerprint` tells whether it is still the same log.

    `begun` is where the log ended at the last reset, so erasures up to there need no mending.
    `damaged` is the position of the first event that could not be read.
    """

    name: str
    version: int
    position: int
    fingerprint: bytes | None
    begun: int
    damaged: int | None = None


def query(
    journal: Journal,
    stored: Stored,
    ask: Callable[[Connection], T],
    progress: Progress | None = None,
) -> T:
    """Catch `stored` up with every append that has returned, then answer `ask` from its tables."""
    try:
        return _query(journal, stored, ask, progress)
    except Exception as error:
        if type(error) not in (CorruptLog, StorageError) and not isinstance(error, stored.damage):
            raise
        logger().warning("rebuilding_derived_store", cause=type(error).__name__)
    # If the cause was not damage after all, it comes again and is raised.
    journal.store.derived().drop()
    return _query(journal, stored, ask, progress)


def is_built(journal: Journal, stored: Stored) -> bool:
    """Whether anyone has asked `stored` a question since derived data was last dropped."""
    try:
        with journal.store.derived().reading() as connection:
            return _checkpoint(stored, connection) is not None
    except StorageError:
        return False


def _query(
    journal: Journal, stored: Stored, ask: Callable[[Connection], T], progress: Progress | None
) -> T:
    target = journal.store.last_position()
    # Another process may drop the store between our last write and our read, hence the loop.
    while True:
        with journal.store.derived().reading() as connection:
            checkpoint = _valid_checkpoint(journal, stored, connection)
            if checkpoint is not None and checkpoint.position >= target:
                if checkpoint.damaged:
                    warnings.warn(_INCOMPLETE, DamageWarning, stacklevel=2)
                return ask(connection)
        position = -1
        with stage(f"Reading the log for {stored.name}", progress) as advance:
            while position < target:
                with journal.store.derived().writing() as connection:
                    position = _step(journal, stored, connection, target)
                advance(min(position, target), target)
                if position < target:
                    time.sleep(_TURN_FOR_OTHERS)


def _step(journal: Journal, stored: Stored, connection: Connection, target: int) -> int:
    """Apply one batch, and return the position reached."""
    at = _valid_checkpoint(journal, stored, connection) or _reset(journal, stored, connection)
    if at.position < target:
        erasures: list[Record] = []
        stored.apply(journal, connection, _batch(journal, stored, at, erasures))
        if erasures and not (stored.mend and stored.mend(journal, connection, erasures)):
            return _reset(journal, stored, connection).position
        _save(journal, connection, at)
    return at.position


def _batch(
    journal: Journal, stored: Stored, at: _Checkpoint, erasures: list[Record]
) -> Iterator[Record]:
    """The next records. As they are read, `at` moves on and `erasures` gets the new ones."""

    def note_a_gap() -> None:
        if at.damaged is None and _is_damaged(journal, at.position + 1):
            at.damaged = at.position + 1

    upto, count = journal.store.settled(at.position), 0
    for record in islice(log_records(journal.store, at.position, upto, whole=False), stored.batch):
        if type(record.event) is Erasure and record.position > at.begun:
            erasures.append(record)
            if not stored.mend:
                return
        if record.position != at.position + 1:
            note_a_gap()
        at.position, count = record.position, count + 1
        yield redact_record(record)
    if count < stored.batch and at.position < upto:
        note_a_gap()
        at.position = upto  # The last events may be damaged, and never come.


def _reset(journal: Journal, stored: Stored, connection: Connection) -> _Checkpoint:
    at = _Checkpoint(stored.name, stored.version, 0, None, begun=journal.store.last_position())
    stored.reset(journal, connection)
    _checkpoints.create(connection, checkfirst=True)
    _save(journal, connection, at)
    return at


def _save(journal: Journal, connection: Connection, at: _Checkpoint) -> None:
    at.fingerprint = journal.store.fingerprint(at.position)
    delete_rows(connection, _checkpoints, [(at.name,)])
    insert_rows(connection, _checkpoints, [astuple(at)])


def _valid_checkpoint(
    journal: Journal, stored: Stored, connection: Connection
) -> _Checkpoint | None:
    at = _checkpoint(stored, connection)
    if at is None or at.version != stored.version:
        return None
    same_log = at.fingerprint == journal.store.fingerprint(at.position)
    # A backup that replaced a damaged file has the same fingerprint, and the lost events too.
    damage_is_gone = at.damaged and not _is_damaged(journal, at.damaged)
    return at if same_log and not damage_is_gone else None


def _is_damaged(journal: Journal, position: int) -> bool:
    try:
        found = records(journal.store.read_log(position - 1, position, 1))
    except CorruptLog:
        return True
    return any(type(r.event) is Damaged and r.event is not RECOVERED_GAP for r in found)


def _checkpoint(stored: Stored, connection: Connection) -> _Checkpoint | None:
    if not inspect(connection).has_table(_checkpoints.name):
        return None
    row = connection.execute(select(_checkpoints).where(_checkpoints.c.name == stored.name)).first()
    return _Checkpoint(*row) if row else None


def insert_rows(connection: Connection, table: Table, rows: Sequence[tuple[Any, ...]]) -> None:
    """Insert tuples of numbers, text and bytes, in the order of the table's columns."""
    _for_each(connection, table.insert(), table.columns.keys(), rows)


def delete_rows(connection: Connection, table: Table, keys: Sequence[tuple[Any, ...]]) -> None:
    """Delete the rows with these primary keys."""
    names = table.primary_key.columns.keys()
    statement = table.delete().where(*(table.c[name] == bindparam(name) for name in names))
    _for_each(connection, statement, names, keys)


def _for_each(
    connection: Connection, statement: ClauseElement, names: list[str], rows: Sequence[Any]
) -> None:
    if not connection.dialect.positional:
        rows = [dict(zip(names, row, strict=True)) for row in rows]
    if rows:
        # Straight to the driver: SQLAlchemy's work on each row would double a rebuild.
        connection.exec_driver_sql(str(statement.compile(connection)), list(rows))


def escape(text: str) -> str:
    """`text` as any database can hold it: without NUL and lone surrogates."""
    if text.isprintable():
        return text
    return _UNSTORABLE.sub(lambda found: f"\x01{ord(found[0]):04x}", text)


def unescape(text: str) -> str:
    """The text that `escape` was given."""
    return _ESCAPED.sub(lambda found: chr(int(found[1], 16)), text) if "\x01" in text else text


class Projection:
    """A fold of your own that is stored beside the log and reads only what is new.

    `fold(state, record)` is called once for each record, in order, and changes `state`: a
    mapping from text to JSON values. It must depend on nothing else. Raise `version` when you
    change it, and the state is rebuilt. The records' secrets are masked, as the state is stored.
    """

    def __init__(self, name: str, fold: Fold, *, version: int = 1) -> None:
        if not (isinstance(name, str) and name and callable(fold) and isinstance(version, int)):
            raise InvalidInput(
                "A projection needs a name, a function and a whole number as its version: "
                'Projection("stock", fold, version=1).'
            )
        self._name, self._fold = escape(name), fold
        self._stored = Stored(
            f"custom:{self._name}",
            version,
            self._reset,
            self._apply,
            damage=(json.JSONDecodeError,),
        )

    def read(self, log: Log) -> dict[str, Any]:
        """Catch up, and return the whole state, sorted by key."""
        rows = select(_values.c.key, _values.c.value).where(_values.c.projection == self._name)

        def ask(connection: Connection) -> dict[str, Any]:
            found = connection.execute(rows)
            return dict(sorted((unescape(key), json.loads(value)) for key, value in found))

        return query(journal_of(log), self._stored, ask)

    def get(self, log: Log, key: str, default: Any = None) -> Any:
        """Catch up, and return one value of the state."""
        return query(
            journal_of(log), self._stored, lambda held: _State(held, self._name).get(key, default)
        )

    def _reset(self, journal: Journal, connection: Connection) -> None:
        _values.create(connection, checkfirst=True)
        connection.execute(_values.delete().where(_values.c.projection == self._name))

    def _apply(self, journal: Journal, connection: Connection, records: Iterator[Record]) -> None:
        state = _State(connection, self._name)
        for record in records:
            if not record.session.startswith(RESERVED):
                self._fold(state, record)
        state.save()


class _State(MutableMapping[str, Any]):
    """Loads a value when it is first used, and saves all that were used: they may have changed."""

    def __init__(self, connection: Connection, name: str) -> None:
        self._connection, self._name = connection, name
        self._mine = _values.c.projection == name
        self._used: dict[str, Any] = {}

    def __getitem__(self, key: str) -> Any:
        if key not in self._used:
            row = select(_values.c.value).where(self._mine, _values.c.key == self._column(key))
            stored = self._connection.scalar(row)
            self._used[key] = _ABSENT if stored is None else json.loads(stored)
        if self._used[key] is _ABSENT:
            raise KeyError(key)
        return self._used[key]

    def __setitem__(self, key: str, value: Any) -> None:
        self._column(key)
        self._used[key] = value

    def __delitem__(self, key: str) -> None:
        if key not in self:
            raise KeyError(key)
        self._used[key] = _ABSENT

    def __iter__(self) -> Iterator[str]:
        stored = self._connection.scalars(select(_values.c.key).where(self._mine))
        keys = self._used.keys() | map(unescape, stored)
        return iter(sorted(key for key in keys if self._used.get(key) is not _ABSENT))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def save(self) -> None:
        rows = [
            (self._name, escape(key), self._encode(key, value))
            for key, value in self._used.items()
            if value is not _ABSENT
        ]
        delete_rows(self._connection, _values, [(self._name, escape(key)) for key in self._used])
        insert_rows(self._connection, _values, rows)

    def _column(self, key: object) -> str:
        if not isinstance(key, str):
            raise InvalidInput(
                f'Projection "{self._name}" used a key of type {type(key).__name__}. '
                "Keys are text: write str(key)."
            )
        return escape(key)

    def _encode(self, key: str, value: Any) -> str:
        # A value that came back changed would make the state depend on where a batch ended.
        try:
            text = json.dumps(value, allow_nan=False)
            if json.loads(text) == value:
                return text
        except (TypeError, ValueError):
            pass
        raise InvalidInput(
            f'Projection "{self._name}" holds a value under "{key}" that JSON cannot keep. '
            "Use text, numbers, booleans, None, lists, and dicts with text keys."
        )
