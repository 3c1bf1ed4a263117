"""An open log below `Log`: its store, what it accepts, and what it keeps in memory."""

import time
import unicodedata
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias
from weakref import WeakSet

from msgspec import Struct
from msgspec.structs import replace

from ..errors import InvalidInput, LockTimeout, NoteRefused, StorageError, missing_extra
from ..events import (
    Erasure,
    Event,
    Note,
    Record,
    Reply,
    ToolCall,
    ToolResult,
    ToolStarted,
    UserTurn,
    call_of,
    tag_of,
)
from ..folds.history import hides_at, is_undo
from ..inputs import check_scope
from ..redaction.masking import find_secret, redact
from ..redaction.sealing import seal, unsealer
from ..redaction.secrets import may_hold_secret
from ..store import codec
from . import pages

if TYPE_CHECKING:
    from ..store.base import Store

_POLL_SECONDS = 0.05
# In bytes: the most that the cache keeps of one value, and in one generation.
LARGEST = 16 << 20
_GENERATION = 20 << 20
# Estimates of the bytes that a record takes as objects, with what is worked out from it.
_PER_RECORD, _PER_STORED_BYTE = 700, 3
_PER_VALUE = 2000


class Journal:
    """The store, its policy, and what is kept in memory. A `Stream` is one session of it."""

    def __init__(self, store: "Store", policy: "Policy | None" = None) -> None:
        self.store = store
        self.policy = policy or Policy()
        self.cache = Cache()
        self.unmasked = Unmasked()
        # By session, the `Turn`s that workers of this process hold in it.
        self.workers: dict[str, WeakSet[object]] = {}
        self.closed = False

    def topic(self, topic: str, user: str | None = None) -> list[Record]:
        """A topic's records in every session, or in those of one user, oldest first."""
        rows = self.store.read_topic(topic, user)
        found = pages.intact(codec.records(rows, unsealer(self.store)))
        return sorted(found, key=lambda record: record.position)

    def follow(self, after: int) -> Iterator[Record]:
        """Every record after a position, as it comes, until the log is closed."""
        while not self.closed:
            try:
                upto = after
                # A long append elsewhere delays what comes after it, and that is all.
                with suppress(LockTimeout):
                    upto = self.store.settled(after)
                yield from pages.log_records(self.store, after, upto)
            except StorageError:
                if self.closed:
                    return
                raise
            if upto <= after:
                time.sleep(_POLL_SECONDS)
            after = max(after, upto)

    def close(self) -> None:
        self.closed = True
        self.cache.clear()
        self.store.close()


class EncodedEvent(NamedTuple):
    """An event as it will be read back, and its stored body."""

    event: Event
    body: bytes


Encoded: TypeAlias = list[EncodedEvent]


class Limits(Struct, frozen=True):
    """The most that a run may use, with its sub-agents: model calls, tokens and US dollars.

    Each is checked before a model call, which raises `LimitExceeded` once it has been reached.
    """

    steps: int | None = None
    tokens: int | None = None
    cost: float | None = None

    def __post_init__(self) -> None:
        for name, kinds in (("steps", (int,)), ("tokens", (int,)), ("cost", (int, float))):
            value = getattr(self, name)
            if value is not None and not (type(value) in kinds and value > 0):
                kind = "number" if float in kinds else "whole number"
                raise InvalidInput(f"The limit on {name} must be a {kind} above 0, not {value!r}.")
        if self.cost is not None and find_spec("genai_prices") is None:
            raise missing_extra("prices", "A limit on cost")


def check_limits(limits: object) -> None:
    if not isinstance(limits, Limits | None):
        raise InvalidInput(
            f"limits takes a kernel.Limits, such as Limits(steps=30), not {limits!r}."
        )


class Policy(Struct, frozen=True):
    """`redact` is None to seal secrets, True to mask them for good, and False to keep them."""

    redact: bool | None = None
    max_event_bytes: int = 32 * 1024 * 1024
    max_note_chars: int = 500
    limits: Limits | None = None

    def encode(self, events: Iterable[Event | EncodedEvent]) -> Encoded:
        """The events as they would be stored. One that is encoded already is left as it is."""
        encoded = []
        for event in events:
            if not isinstance(event, EncodedEvent):
                stored = codec.encode(event, self.max_event_bytes)
                if self.redact is not False and may_hold_secret(stored[1]):
                    stored = self._without_secrets(*stored)
                event = tuple.__new__(EncodedEvent, stored)  # Quicker than its constructor.
            encoded.append(event)
        return encoded

    def _without_secrets(self, event: Event, body: bytes) -> tuple[Event, bytes]:
        if (clean := masked(event)) == event:
            return event, body
        if self.redact:
            if isinstance(event, UserTurn | Reply | ToolResult):
                # With its link masked for good, no model could be shown the attachment.
                clean = replace(clean, media=event.media)
            return codec.encode(clean, self.max_event_bytes)
        # The limit is on what was given, so that a seal never turns an event away.
        return event, seal(codec.dump(clean), body)

    def check_note(self, note: Note, user: str | None) -> None:
        """Refuse a note that must not last. No refusal quotes it."""
        check_scope(note.scope)
        if not isinstance(note.text, str) or not note.text.strip():
            raise InvalidInput("A note needs some text. Pass the fact to remember, as a string.")
        if note.scope == "user" and user is None:
            raise NoteRefused(
                "This session has no user, so it has no user notes. Pass user= to log.session."
            )
        if len(note.text) > self.max_note_chars:
            raise NoteRefused(
                f"The note has {len(note.text)} characters, and one over {self.max_note_chars} is "
                "too long to review. Shorten it, or write one note for each fact."
            )
        if kind := find_secret(note.text) or find_secret(_as_it_looks(note.text)):
            raise NoteRefused(
                f"The note seems to hold a secret ({kind}), and memory keeps none. "
                "Say where the secret is kept instead."
            )


def masked(event: Event) -> Event:
    """The event without its secrets. A call is marked if that changed its arguments."""
    clean = redact(event)
    if isinstance(clean, ToolCall | ToolStarted) and isinstance(event, ToolCall | ToolStarted):
        return replace(clean, masked=event.masked or clean.arguments != event.arguments)
    return clean


def _as_it_looks(text: str) -> str:
    visible = (char for char in text if unicodedata.category(char) != "Cf")
    return unicodedata.normalize("NFKC", "".join(visible))


def size_of(records: Sequence[Record], stored_bytes: int | None = None) -> int:
    """About how much memory the records take. Give their `stored_bytes` if those are known."""
    if stored_bytes is None:
        stored_bytes = sum([len(codec.dump(record.event)) for record in records])
    return _PER_RECORD * len(records) + _PER_STORED_BYTE * stored_bytes


class Cache:
    """Values of known size, in two generations. When the young one is full, the old one goes.

    It takes no lock, so neither a fork nor an interrupt can leave it stuck. Threads that race
    can only lose a value, or misjudge the size of one generation.
    """

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._young: dict[Hashable, tuple[Any, int]] = {}
        self._old: dict[Hashable, tuple[Any, int]] = {}
        self._size = 0

    def get(self, key: Hashable) -> Any:
        if held := self._young.get(key):
            return held[0]
        if held := self._old.get(key):
            self.put(key, held[0], held[1] - _PER_VALUE)
        return held and held[0]

    def put(self, key: Hashable, value: object, size: int) -> None:
        self.drop(key)
        if size <= LARGEST:
            size += _PER_VALUE
            if self._size + size > _GENERATION:
                self._young, self._old, self._size = {}, self._young, 0
            self._young[key] = value, size
            self._size += size

    def drop(self, key: Hashable) -> None:
        self._old.pop(key, None)
        self._size -= self._young.pop(key, (None, 0))[1]


class Unmasked:
    """The real arguments of calls that were stored masked, kept until each call has ended."""

    def __init__(self) -> None:
        self._calls: dict[str, dict[int, Any]] = {}
        # For each session, the seq through which its events have been looked at.
        self._checked: dict[str, int] = {}

    def __bool__(self) -> bool:
        return bool(self._calls)

    def __contains__(self, session: str) -> bool:
        return session in self._calls

    def get(self, session: str, seq: int) -> Any:
        return self._calls.get(session, {}).get(seq)

    def add(self, session: str, seq: int, arguments: Any) -> None:
        self._checked[session] = min(seq, self._checked.get(session, seq))
        self._calls.setdefault(session, {})[seq] = arguments

    def sweep(self, session: str, upto: int, read: Callable[[int], Iterable[Record]]) -> None:
        """Drop the calls that were answered, undone or erased. `read` gives what follows a seq."""
        calls, checked = self._calls.get(session, {}), self._checked.get(session, 0)
        for record in read(checked) if checked < upto else ():
            for seq in [seq for seq in list(calls) if _ends(record, seq)]:
                calls.pop(seq, None)
        self._checked[session] = upto
        if not calls:
            self._calls.pop(session, None)
            self._checked.pop(session, None)


def _ends(record: Record, call: int) -> bool:
    event = record.event
    if type(event) is Erasure:
        return any(first <= call <= last for first, last in event.ranges)
    if is_undo(event):
        return hides_at(event, call, None)
    return tag_of(event) == "tool_result" and call_of(event) == call
