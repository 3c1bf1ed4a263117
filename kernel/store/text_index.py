"""What a backend's full-text index must do: list the entries that have a term.

Splitting text into terms and ranking happen above this, so every backend finds the same.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

from sqlalchemy import ColumnElement, Connection, Select

Keep: TypeAlias = Callable[[ColumnElement[int]], ColumnElement[bool]]


class TextIndex(Protocol):
    """Terms are made of letters, digits and marks; owners of ASCII letters and digits.

    A term is filed together with its entry's owner, so that looking it up for one owner never
    walks through the entries of the others.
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
