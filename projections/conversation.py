"""A session's history, in any provider's format or as text."""

from collections.abc import Iterable, Iterator
from copy import copy
from typing import Any, TypeVar

from kernel.errors import InvalidInput
from kernel.events import (
    RECEIPT_VERSION,
    Erased,
    Event,
    Instructions,
    Media,
    Record,
    Reply,
    ToolCall,
    ToolResult,
    UserTurn,
)
from kernel.folds.stops import meaning
from kernel.formats.arguments import as_text
from kernel.formats.media import mention
from kernel.formats.rendering import render
from kernel.formats.turns import Repair as Repair
from kernel.formats.turns import Said
from kernel.log import Session, stream_of
from kernel.redaction.masking import redact_record

from .arrangement import arrange

_C = TypeVar("_C", bound="Conversation")


class Conversation:
    """What was said and done in a session, ready for any provider. Iterating gives its records."""

    _version = RECEIPT_VERSION
    _is_masked = False

    def __init__(self, records: Iterable[Record]) -> None:
        self._records = tuple(records)

    def __iter__(self) -> Iterator[Record]:
        return iter(self._records)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {len(self._records)} records>"

    def to(self, format: str, *, repair: bool = True) -> dict[str, Any]:
        """A new request for `openai`, `openai-responses`, `anthropic` or `gemini`.

        What was recorded in that format comes back as it was; the rest is converted. Whatever
        the provider would refuse is mended in the request, never in the log, unless `repair`
        is false.
        """
        return self._render(format, repair)[0]

    def repairs(self, format: str = "openai") -> list[Repair]:
        """What `to(format)` mends or leaves out, by seq: each has `kind`, `seq` and `detail`."""
        return sorted(dict.fromkeys(self._render(format, True)[1]), key=lambda repair: repair.seq)

    @property
    def ready(self) -> bool:
        """Whether it is the model's turn. Newer models refuse a request that ends on a reply."""
        for event in reversed(list(events_of(self._records, self._version))):
            if isinstance(event, UserTurn | ToolResult):
                return True
            if isinstance(event, Reply) and meaning(event.stop).goes_on:
                return True
            if isinstance(event, Reply) and event.text.strip():
                return False
        return False

    def transcript(self) -> str:
        """The conversation as a text prompt: `User:` and `Assistant:` lines, and tool use."""
        return "\n".join(filter(None, map(_line, events_of(self._records, self._version))))

    def _render(self, format: str, repair: bool) -> tuple[dict[str, Any], list[Repair]]:
        arranged = arrange(self._records, repair=repair, version=self._version)
        request, repairs = render(
            arranged.opening, arranged.turns, format, repair=repair, version=self._version
        )
        return request, arranged.repairs + repairs


def masked(conversation: _C) -> _C:
    """A copy to be shown outside its session."""
    shown = copy(conversation)
    shown._records, shown._is_masked = tuple(map(redact_record, conversation)), True  # noqa: SLF001
    return shown


def events_of(records: Iterable[Record], version: int = RECEIPT_VERSION) -> Iterator[Event]:
    """The events as they are sent, with the repairs that are the same in every format."""
    arranged = arrange(list(records), repair=True, version=version)
    if arranged.opening:
        yield arranged.opening.event
    for turn in arranged.turns:
        if isinstance(turn, Said):
            yield turn.event
            continue
        for spoken in turn.spoken:
            yield spoken.event
            yield from (call.event for call in spoken.calls)
        yield from (answer.event for answer in turn.answers)


def history(chat: Session, *, upto: int | None = None) -> Conversation:
    """The whole conversation as it stands, or as it stood at the event with seq `upto`."""
    stream = stream_of(chat)
    if upto is not None and (type(upto) is not int or upto < 0):
        raise InvalidInput(f"upto is the seq of an event, so 0 or more, not {upto!r}.")
    view = stream.at(upto)
    records = view.history()
    if opening := view.instructions():
        records.insert(0, opening)
    if any(type(record.event) is Erased for record in records):
        # They tell which signed thinking was written before its past changed.
        records += stream.read(topic="erasure")
    return Conversation(records)


def _line(event: Event) -> str:
    match event:
        case Instructions() if event.text:
            return f"System: {event.text}"
        case UserTurn():
            return _labelled("User", event.text, event.media)
        case Reply() if event.text or event.media:
            return _labelled("Assistant", event.text, event.media)
        case ToolCall():
            return f"Tool call: {event.name}({as_text(event.arguments, 'spaced')})"
        case ToolResult():
            label = "Tool result" if event.error is None else "Tool error"
            return _labelled(label, event.text, event.media)
    return ""


def _labelled(label: str, text: str, media: tuple[Media, ...]) -> str:
    return f"{label}: {' '.join(filter(None, [text, *map(mention, media)]))}"
