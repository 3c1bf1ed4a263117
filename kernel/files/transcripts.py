"""What every reader works with: a file's entries, the events made of them, and what was lost.

A `Holder` is a list of `Entry` values as the file has it. A reader makes a `Transcript` of it,
whose `Item`s are events, and tells the file's `Findings` of all that it leaves out.
"""

import pickle
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import IO, Any, Generic, NamedTuple, TypeVar
from weakref import WeakValueDictionary

from msgspec import Struct

from .. import formats
from ..errors import InvalidInput, LimitExceeded
from ..events import Event, Media, Reply, ToolCall, ToolResult, UserTurn
from ..formats.payloads import Json, as_text, read_arguments, string
from ..formats.wire import identifier
from ..values import MAX_DEPTH, is_too_deep
from .shapes import is_entry, is_typed
from .times import time_of

_MOST_LISTED = 10_000
_MOST_IN_MEMORY = 1 << 21
_OVERHEAD_OF_AN_ITEM = 200


class Skipped(Struct, frozen=True):
    """Something that was left out: its `file`, its `line` (None for the whole file), and why.

    `column` is where it begins, if something else comes before it on that line.
    """

    file: str
    line: int | None
    reason: str
    column: int | None = None

    def __str__(self) -> str:
        place = self.file if self.line is None else f"{self.file}, line {self.line}"
        place += f", column {self.column}" if self.column else ""
        return f"{place}: {self.reason}"


class Findings:
    """The losses and warnings of one file. Readers add one to `read` for each good entry.

    `lost` counts the entries that were left out whole, and `foreign` those of them that are sound
    JSON objects. A `recognised` file is a known product's, which may hold nothing but bookkeeping.
    """

    def __init__(self, file: str = "") -> None:
        self.file, self.recognised = file, False
        self.read = self.lost = self.foreign = self._unlisted = 0
        self.warnings: list[str] = []
        self._skipped: list[Skipped] = []
        self._garbled: dict[int, Skipped] = {}
        _IN_USE[id(self)] = self

    def __reduce__(self) -> tuple[Any, ...]:
        # An entry that comes back from a temporary file must report here, and not to a copy.
        return _findings_with_id, (id(self),)

    def lose(self, line: int | None, reason: str, last: int = 0, column: int | None = None) -> None:
        """An entry that begins on `line`, and may go on through line `last`, is left out."""
        if len(self._skipped) >= _MOST_LISTED and not self.read:
            raise InvalidInput(f"its first {_MOST_LISTED:,} entries are all unreadable")
        if line is not None:
            for covered in range(line, max(line, last) + 1) if self._garbled else ():
                self._garbled.pop(covered, None)
            reason += f" (through line {last})" if last > line else ""
        self.lost += 1
        self.lose_part(line, reason, column)

    def lose_part(self, line: int | None, what: str, column: int | None = None) -> None:
        """A part of an entry is left out, and the rest is kept."""
        if len(self._skipped) < _MOST_LISTED:
            self._skipped.append(Skipped(self.file, line, what, column))
        else:
            self._unlisted += 1

    def garble(self, line: int) -> None:
        """The line had bytes that are not text. That is listed unless the line is lost anyway."""
        if len(self._garbled) < _MOST_LISTED:
            reason = "bytes that are not text; \ufffd stands in for them"
            self._garbled[line] = Skipped(self.file, line, reason)
        else:
            self._unlisted += 1

    def warn(self, text: str) -> None:
        self.warnings.append(f"{self.file}: {text}")

    def warn_erased(self, what: str) -> None:
        advice = "--erased (erased=True) imports it again"
        self.warn(f"{what} has been erased, and is left out. {advice}")

    def warn_renamed(self, wanted: str, given: str) -> None:
        self.warn(f'session "{wanted}" holds a different conversation; this is "{given}"')

    def skipped(self) -> list[Skipped]:
        listed = sorted([*self._skipped, *self._garbled.values()], key=lambda loss: loss.line or 0)
        if self._unlisted:
            listed.append(Skipped(self.file, None, f"{self._unlisted:,} more were left out"))
        return listed


_IN_USE = WeakValueDictionary[int, Findings]()


def _findings_with_id(id: int) -> Findings:
    return _IN_USE[id]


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

    findings: Findings
    line: int | None
    size: int = 0
    value: Any = None
    at: datetime | None = None
    column: int | None = None
    live: bool = True
    aside: Json | None = None

    def item(self, event: Event) -> Item:
        return Item(self.line, self.size, event, self.at, self.live)

    def timed(self, given: object) -> "Entry":
        """The entry with this time, if it can be read."""
        at = time_of(given)
        if at is None and given:
            why = "it is unreadable or ambiguous. Write it as 2026-03-04 09:15"
            self.lose_part(f"the time {given!r:.50}: {why}")
        return self._replace(at=self.at or at)

    def parsed(self, payload: Any, format: str) -> list[Event]:
        """The events of a provider's payload in this entry. If it is unreadable, that is a loss."""
        try:
            return formats.parse(payload, format)
        except (InvalidInput, LimitExceeded) as error:
            self.lose(cause(error))
            return []

    def lose(self, reason: str) -> None:
        self.findings.foreign += isinstance(self.value, dict)
        self.findings.lose(self.line, reason, column=self.column)

    def lose_part(self, what: str) -> None:
        self.findings.lose_part(self.line, what, self.column)

    def lose_unknown(self, kind: object) -> None:
        self.lose_part(unknown_part(kind))


_Sized = TypeVar("_Sized", Entry, Item)


class Spool(Generic[_Sized]):
    """A list that moves to a private temporary file as it grows. Fill it, then read it at will."""

    def __init__(self, items: Iterable[_Sized] = ()) -> None:
        self._in_memory: list[_Sized] = []
        self._size = self._count = 0
        self._file: IO[bytes] | None = None
        self._offsets: list[int] = []
        for item in items:
            self.add(item)

    def add(self, item: _Sized) -> None:
        self._in_memory.append(item)
        self._count += 1
        self._size += item.size + _OVERHEAD_OF_AN_ITEM
        if self._size > _MOST_IN_MEMORY:
            self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
            self._offsets.append(self._file.tell())
            pickle.dump(self._in_memory, self._file, pickle.HIGHEST_PROTOCOL)
            self._in_memory, self._size = [], 0

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[_Sized]:
        if self._file:
            for offset in self._offsets:
                self._file.seek(offset)
                yield from pickle.load(self._file)
        yield from self._in_memory

    def __del__(self) -> None:
        if self._file:
            self._file.close()


@dataclass
class Holder:
    """A list of entries under `list_key`, and the other `fields` of the object that has it.

    `key` is what that object or list lay under, if that may be its name.
    """

    findings: Findings
    line: int | None = None
    key: str | None = None
    list_key: str = ""
    fields: Json = field(default_factory=dict)
    entries: Spool[Entry] = field(default_factory=Spool)

    def add(self, entry: Entry) -> None:
        if not isinstance(entry.value, dict):
            entry.lose("the entry is not a message: it is no JSON object")
        elif not (is_entry(entry.value) or is_typed(entry.value)):
            entry.lose("the entry is not a message: it has no known role")
        elif is_too_deep(entry.value):
            entry.lose(f"the entry is nested over {MAX_DEPTH} deep")
        else:
            self.findings.read += 1
            self.entries.add(entry)


class Caller(NamedTuple):
    """The session that began a sub-agent, and the id of the call that did, if that is known.

    A `local` name is the sub-agent's only within that session.
    """

    session: str
    call: str | None = None
    local: bool = True


class Transcript(NamedTuple):
    """One conversation. `name` is None when the file gives it none.

    One that `grows` is written piece by piece, so an earlier import may have seen half a reply.
    `formerly` is another name that an earlier import may have used, or "" for the file's.
    `spawned` gives, by the name of each of its sub-agents, the id of the call that began it.
    """

    name: str | None
    format: str
    items: Iterable[Item]
    grows: bool = False
    formerly: str | None = None
    caller: Caller | None = None
    spawned: Mapping[str, str] = {}


class Parts:
    """Collects a message that is in no provider's shape. `user`, `reply` and `result` empty it."""

    def __init__(self, entry: Entry) -> None:
        self.entry = entry
        self.texts: list[str] = []
        self.thoughts: list[str] = []
        self.media: list[Media] = []
        self.calls: list[ToolCall] = []

    def __bool__(self) -> bool:
        return bool(self.texts or self.thoughts or self.media or self.calls)

    def text(self, *values: Any) -> None:
        self.texts += [as_text(value) for value in values if value not in (None, "")]

    def thought(self, *values: Any) -> None:
        self.thoughts += [as_text(value) for value in values if value not in (None, "")]

    def call(self, name: Any, given: Any, id: Any) -> None:
        arguments = given if isinstance(given, dict) else read_arguments(as_text(given or {}))[0]
        self.calls.append(ToolCall(string(name) or "unnamed", arguments, identifier(id)))

    def user(self) -> UserTurn:
        turn = UserTurn("\n".join(self.texts), media=tuple(self.media))
        self.texts, self.media = [], []
        return turn

    def reply(self, **facts: Any) -> list[Event]:
        said, thoughts, calls = self.user(), "\n\n".join(self.thoughts), self.calls
        self.thoughts, self.calls = [], []
        return [Reply(said.text, thoughts or None, media=said.media, **facts), *calls]

    def result(self, failed: bool | None, id: Any, name: Any) -> ToolResult:
        """`failed` is None if the format does not say."""
        said = self.user()
        output, error = (None, said.text) if failed else (said.text, None)
        names: Json = {"id": identifier(id), "name": string(name)}
        return ToolResult(output, error, media=said.media, flagged_ok=failed is False, **names)


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def only(entries: Iterable[Entry], fits: Callable[[Any], object], what: str) -> Iterator[Entry]:
    """The entries whose value fits. Each of the others is lost, as not being `what`."""
    for entry in entries:
        if fits(entry.value):
            yield entry
        else:
            entry.lose(f"the entry is not {what}")


def unknown_part(kind: object) -> str:
    return f'a part of the message that is not understood: "{kind!s:.60}"'


def cause(error: Exception) -> str:
    """The error's first sentence. The advice that follows it is for a caller of `record`."""
    sentence = str(error).partition(". ")[0].rstrip(".")
    return sentence[:1].lower() + sentence[1:]
