"""A stored projection of the application's own: a fold of records into keyed values."""

import json
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any, TypeAlias

from sqlalchemy import Column, Connection, MetaData, Table, Text, select

from kernel.errors import InvalidInput
from kernel.events import Record
from kernel.inputs import RESERVED
from kernel.journal.journal import Journal
from kernel.log import Log, journal_of

from .stored import Stored, delete_rows, escape, insert_rows, query, unescape

Fold: TypeAlias = Callable[[MutableMapping[str, Any], Record], object]

_values = Table(
    "custom_values",
    MetaData(),
    Column("projection", Text, primary_key=True),
    Column("key", Text, primary_key=True),
    Column("value", Text, nullable=False),
)
_ABSENT = object()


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
        self._name = escape(name)
        self._fold = fold
        self._mine = _values.c.projection == self._name
        self._stored = Stored(
            f"custom:{self._name}",
            version,
            self._reset,
            self._apply,
            damage=(json.JSONDecodeError,),
        )

    def read(self, log: Log) -> dict[str, Any]:
        """Catch up, and return the whole state, sorted by key."""

        def ask(connection: Connection) -> dict[str, Any]:
            rows = connection.execute(select(_values.c.key, _values.c.value).where(self._mine))
            return dict(sorted((unescape(key), json.loads(value)) for key, value in rows))

        return query(journal_of(log), self._stored, ask)

    def get(self, log: Log, key: str, default: Any = None) -> Any:
        """Catch up, and return one value of the state."""
        return query(
            journal_of(log), self._stored, lambda held: _State(held, self._name).get(key, default)
        )

    def _reset(self, journal: Journal, connection: Connection) -> None:
        _values.create(connection, checkfirst=True)
        connection.execute(_values.delete().where(self._mine))

    def _apply(self, journal: Journal, connection: Connection, records: Iterator[Record]) -> None:
        state = _State(connection, self._name)
        for record in records:
            if not record.session.startswith(RESERVED):
                self._fold(state, record)
        state.save()


class _State(MutableMapping[str, Any]):
    """Loads a value when it is first used, and saves all that were used: they may have changed."""

    def __init__(self, connection: Connection, name: str) -> None:
        self._connection = connection
        self._name = name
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
