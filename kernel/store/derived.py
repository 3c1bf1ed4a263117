"""Where projections keep what they compute. Dropping it loses nothing."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from sqlalchemy import Connection

if TYPE_CHECKING:
    from .text_index import TextIndex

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
