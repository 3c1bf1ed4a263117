"""Where projections keep what they compute. Dropping it loses nothing."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeAlias

from sqlalchemy import ColumnElement, Connection, Select

# Seconds to wait for the lock. Its holder is catching up, which the waiter would have to do itself.
PATIENCE = 600.0


class Derived(ABC):
    """A database apart from the log, so that using it never holds an agent's write lock.

    Damage raises `CorruptLog`, which `drop` cures. Another process may drop it at any moment
    between two transactions.
    """

    @abstractmethod
    def reading(self) -> AbstractContextManager[Connection]:
        """A transaction that sees one consistent state."""

    @abstractmethod
    def writing(self) -> AbstractContextManager[Connection]:
        """A transaction that excludes every other writer, in any process."""

    @abstractmethod
    def drop(self) -> None:
        """Remove all derived data."""

    @abstractmethod
    def keep_only(self, connection: Connection, prefixes: tuple[str, ...]) -> None:
        """As the last step of `writing`, drop every table whose name has none of these prefixes.

        The others are written afresh, so that no file keeps a row that was deleted from them.
        """

    @abstractmethod
    def text_index(self) -> "TextIndex": ...

    @abstractmethod
    def close(self) -> None: ...


Keep: TypeAlias = Callable[[ColumnElement[int]], ColumnElement[bool]]


class TextIndex(Protocol):
    """Lists the entries that have a term. Splitting text and ranking happen above the backend.

    Terms are made of letters, digits and marks; owners of ASCII letters and digits. A term is filed
    with its entry's owner, so a search for one owner never walks through the others' entries.
    """

    def reset(self, connection: Connection) -> None:
        """Make the index exist, empty."""

    def add(self, connection: Connection, entries: Sequence[tuple[int, str, list[str]]]) -> None:
        """File each `(id, owner, terms)`. Ids only rise."""

    def retain(self, connection: Connection, ids: Select[Any]) -> None:
        """Remove every entry but these, and the terms that only the removed ones had."""

    def having(
        self, connection: Connection, term: str, owner: str | None, keep: Keep, limit: int
    ) -> Sequence[int]:
        """The highest ids with `term` that meet `keep`: of `owner` or, with None, of anyone."""
