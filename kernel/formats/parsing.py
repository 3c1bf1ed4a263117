"""From any provider's payload to events."""

from itertools import groupby
from typing import Any

from msgspec.structs import replace

from ..errors import InvalidInput
from ..events import Event, Instructions
from . import anthropic, chat, gemini, responses
from .detection import certain_format, entry_format, format_of, is_request, response_format
from .payloads import Json, as_data, get, objs, unreadable
from .stream_reader import assembled, refuse_piece

_READERS = {reader.NAME: reader for reader in (chat, responses, anthropic, gemini)}
FORMATS: tuple[str, ...] = tuple(_READERS)


def check_format(format: object) -> None:
    if format not in FORMATS:
        raise InvalidInput(f"There is no format {format!r}. Use one of: {', '.join(FORMATS)}.")


def parse(payload: Any, format: str | None = None) -> list[Event]:
    """The events in a response, request, message or list of messages; SDK objects or dicts.

    The system prompt that leads a request or a list is the opening `Instructions`. Any other
    system message, even one that is passed alone, is `inline`.
    """
    if format is not None:
        check_format(format)
    data = assembled(as_data(payload))
    usual = format if format and isinstance(data, dict | list) else format_of(data)
    events: list[Event] = []
    entries = data if isinstance(data, list) else [data]
    if is_request(data):
        events, entries = _READERS[usual].read_request(data)
    if not isinstance(entries, list):
        raise unreadable(usual, "the request has no list of messages")
    for at, entry in enumerate(entries):
        if not isinstance(entry, dict):
            raise unreadable(usual, f"entry {at} is {type(entry).__name__}, not a message")

    def kind(entry: Json) -> tuple[str, bool]:
        _check(entry, format)
        return format or entry_format(entry, usual), response_format(entry) is not None

    for (name, are_responses), group in groupby(entries, kind):
        if not are_responses:
            events += _READERS[name].read_messages(list(group))
        elif name == gemini.NAME:
            events += [
                event for one in _streams(list(group)) for event in gemini.read_response(*one)
            ]
        else:
            events += [event for one in group for event in _READERS[name].read_response(one)]
    if events and isinstance(events[0], Instructions) and (is_request(data) or entries is data):
        events[0] = replace(events[0], inline=False)
    return events


def _check(entry: Json, format: str | None) -> None:
    refuse_piece(entry)
    if format and (found := certain_format(entry)) not in (format, None):
        raise unreadable(format, f"it has the shape of {found}")


def _streams(chunks: list[Json]) -> list[list[Json]]:
    """Chunks by response: a new one begins with content that follows a finish under another id."""
    streams: list[list[Json]] = [[]]
    finished: Json | None = None
    for chunk in chunks:
        candidates = objs(chunk.get("candidates"))
        id = get(chunk, "responseId")
        if finished and candidates and id != get(finished, "responseId"):
            streams.append([])
            finished = None
        streams[-1].append(chunk)
        if any(get(candidate, "finishReason") for candidate in candidates):
            finished = chunk
    return streams
