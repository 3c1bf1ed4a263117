"""What a log accepts and what it masks, by the options that it was opened with."""

import unicodedata
from collections.abc import Iterable
from importlib.util import find_spec
from typing import TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from ..errors import InvalidInput, NoteRefused, missing_extra
from ..events import Event, Note, Reply, ToolCall, ToolResult, ToolStarted, UserTurn
from ..folds.notes import check_scope
from ..redaction.masking import find_secret, redact
from ..redaction.sealing import seal
from ..redaction.secrets import may_hold_secret
from ..store import codec

# Events as they will be read back, each with its stored body.
Encoded: TypeAlias = list[tuple[Event, bytes]]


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

    def encode(self, events: Iterable[Event]) -> Encoded:
        encoded = []
        for event in events:
            stored = codec.encode(event, self.max_event_bytes)
            if self.redact is not False and may_hold_secret(stored[1]):
                stored = self._without_secrets(*stored)
            encoded.append(stored)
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
