"""What readers hand on: the entries that a file holds, then the events of a conversation."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple

from ..events import Event
from ..values import MAX_DEPTH, is_too_deep
from .findings import Findings
from .shapes import is_entry, is_typed
from .spool import Spool
from .times import time_of


class Item(NamedTuple):
    """An event, with the line, size and time of the entry that it came from."""

    line: int | None
    size: int
    event: Event
    at: datetime | None = None
    live: bool = True


class Entry(NamedTuple):
    """One JSON value of a file, with its line and its size in characters.

    It is not `live` if it lies on an abandoned branch. `aside` holds the file's own keys on it.
    """

    line: int | None
    size: int
    value: Any
    at: datetime | None = None
    column: int | None = None
    live: bool = True
    aside: dict[str, Any] | None = None

    def item(self, event: Event) -> Item:
        return Item(self.line, self.size, event, self.at, self.live)

    def timed(self, given: object, findings: Findings) -> "Entry":
        """The entry with this time, if it can be read."""
        at = time_of(given)
        if at is None and given:
            why = "it is unreadable or ambiguous. Write it as 2026-03-04 09:15"
            self.lose_part(findings, f"the time {given!r:.50}: {why}")
        return self._replace(at=self.at or at)

    def lose_part(self, findings: Findings, what: str) -> None:
        findings.lose_part(self.line, what, self.column)

    def lose(self, findings: Findings, reason: str) -> None:
        findings.foreign += isinstance(self.value, dict)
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
        if is_too_deep(entry.value):
            return entry.lose(findings, f"the entry is nested over {MAX_DEPTH} deep")
        findings.read += 1
        return self.entries.add(entry, entry.size)


class Caller(NamedTuple):
    """The session that began a sub-agent, and the id of the call that did, if that is known.

    A `local` name is the sub-agent's only within that session.
    """

    session: str
    call: str | None = None
    local: bool = True


class Transcript(NamedTuple):
    """`name` is None when the file gives it none.

    One that `grows` is written piece by piece, so an earlier import may have seen half a reply.
    `formerly` is the name that it was imported under before its format had a reader.
    `spawned` gives, by the name of each of its sub-agents, the id of the call that began it.
    """

    name: str | None
    format: str
    items: Iterable[Item]
    grows: bool = False
    formerly: str | None = None
    caller: Caller | None = None
    spawned: Mapping[str, str] = {}
