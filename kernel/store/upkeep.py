"""The part of looking after a log that differs by backend."""

from abc import ABC, abstractmethod
from pathlib import Path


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
