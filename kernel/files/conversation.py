"""What readers hand on: the entries that a file holds, then the events of a conversation."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, NamedTuple

from ..errors import LimitExceeded
from ..events import Event
from ..values import MAX_DEPTH, check_depth
from .findings import Findings
from .shapes import is_entry, is_typed
from .spool import Spool


class Entry(NamedTuple):
    """One JSON value of a file, with its line and its size in characters."""

    line: int | None
    size: int
    value: Any
    at: datetime | None = None
    column: int | None = None

    def lose(self, findings: Findings, reason: str) -> None:
        findings.lose(self.line, reason, column=self.column)


@dataclass
class Holder:
    """A list of entries under `list_key`, and the other `fields` of the object that has it.

    `key` is what that object or list lay under, if that may be its name.
    """

    line: int | None
    key: str | None = None
    list_key: str = ""
    fields: dict[str, Any] = field(default_factory=dict)
    entries: Spool[Entry] = field(default_factory=Spool)

    def add(self, entry: Entry, findings: Findings) -> None:
        if not (is_entry(entry.value) or is_typed(entry.value)):
            why = (
                "it has no known role" if isinstance(entry.value, dict) else "it is no JSON object"
            )
            return entry.lose(findings, f"the entry is not a message: {why}")
        try:
            check_depth(entry.value)
        except LimitExceeded:
            return entry.lose(findings, f"the entry is nested over {MAX_DEPTH} deep")
        findings.read += 1
        return self.entries.add(entry, entry.size)


class Item(NamedTuple):
    """An event, with the line, size and time of the entry that it came from."""

    line: int | None
    size: int
    event: Event
    at: datetime | None = None


class Conversation(NamedTuple):
    """`name` is None when the file gives it none."""

    name: str | None
    format: str
    items: Spool[Item]


def time_of(value: object) -> datetime | None:
    """ISO text, or seconds or milliseconds since 1970, in UTC. None if it is no likely time."""
    try:
        if isinstance(value, int | float):
            at = datetime.fromtimestamp(value / 1000 if value > 1e11 else value, UTC)
        elif isinstance(value, str):
            at = datetime.fromisoformat(value.strip())
        else:
            return None
        at = at.astimezone(UTC) if at.tzinfo else at.replace(tzinfo=UTC)
    except (ValueError, OverflowError, OSError):
        return None
    return at if 1990 <= at.year < 2200 else None
