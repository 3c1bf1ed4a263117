"""A request and its response as events. Of a request, only what has changed is parsed."""

import re
from functools import cached_property
from http.client import responses
from typing import Any

import msgspec
from msgspec import Raw, Struct

from ..events import Event, Failure, Instructions, Reply
from ..formats import parse
from ..formats.payloads import obj, string
from ..formats.settings import PROMPT, reply_continued, settings_of
from ..journal.policy import Policy, masked
from ..runs.outcomes import describe_error
from . import chunks
from .handling import Ending, ModelCall
from .index import LastRequest

# A short request may equal the last by chance, and is quick to parse.
_SHORTEST_PREFIX = 8
_MOST_OF_AN_ERROR = 4000
_DATA = re.compile(rb"^data:(.*)$", re.MULTILINE)
_decode, _entries = msgspec.json.decode, msgspec.json.Decoder(list[Raw]).decode


class Rest(Struct, frozen=True):
    """A request's last messages. `stops` gives, at some counts of messages, the events so far."""

    events: list[Any]
    stops: dict[int, int]


class Reading:
    """A request. `opening` is its system prompt, and `messages` has a hash of each message."""

    def __init__(self, call: ModelCall, policy: Policy) -> None:
        self.format, self._key, self._policy = call.format, call.key, policy
        self.streamed = call.streamed
        rest = {name: _decode(raw) for name, raw in call.members.items() if name != call.key}
        self.settings = settings_of({"model": call.model, **rest} if call.model else rest)
        self.follows = string(rest.get("previous_response_id"))
        self.continues = reply_continued(rest)
        given = call.members.get(call.key, Raw(b"[]"))
        listed = bytes(memoryview(given)[:1]) == b"["
        self._raw = _entries(given) if listed else []
        lead = {name: rest[name] for name in PROMPT & rest.keys()}
        first = [obj(_decode(raw)) for raw in self._raw[:1] if not any(lead.values())]
        if first and first[0].get("role") in ("system", "developer"):
            del self._raw[0]
        else:
            first = []
        self._lone = self._parse({**lead, call.key: first if listed else _decode(given)})
        opens = self._lone and isinstance(self._lone[0], Instructions)
        self.opening: Instructions | None = self._lone.pop(0) if opens else None
        self._rests: dict[int, Rest] = {}

    @cached_property
    def messages(self) -> list[int]:
        return list(map(hash, map(bytes, self._raw)))

    def known(self, last: LastRequest) -> int:
        """How many of the first messages need no parsing, since the last request had them."""
        stops = sorted((n for n in last.stops if n >= _SHORTEST_PREFIX), reverse=True)
        return next((n for n in stops if self.messages[:n] == last.messages[:n]), 0)

    def after(self, start: int) -> Rest:
        if start not in self._rests:
            entries = [_decode(raw) for raw in self._raw[start:]]
            roles = [obj(entry).get("role") for entry in entries]
            # A cache mark that moves changes the end of a request, so also stop before that.
            steps = range(1, len(roles))
            turns = (n for n in steps if roles[n - 1] == "user" and roles[n] == "assistant")
            cut = max(turns, default=0)
            events = [*self._lone, *self._messages(entries[:cut])]
            stops = {start + cut: len(events)}
            events += self._messages(entries[cut:])
            self._rests[start] = Rest(events, stops | {len(self._raw): len(events)})
        return self._rests[start]

    def chunked(self, events: list[Any]) -> list[list[int]]:
        """In other formats, replies in a row come from several calls."""
        return list(chunks.chunked(events)) if self.format == "gemini" else []

    def _messages(self, entries: list[Any]) -> list[Any]:
        events = self._parse({self._key: entries}) if entries else []
        if events and isinstance(events[0], Instructions):
            events[0] = msgspec.structs.replace(events[0], inline=True)
        return events

    def _parse(self, request: dict[str, Any]) -> list[Any]:
        events = parse(request, self.format)
        # A secret that is cut in two could not be masked, now or in an export.
        replies = ((row, chunks.whole(events, row)) for row in self.chunked(events))
        if secret := [row for row, reply in replies if masked(reply) != reply]:
            events = chunks.joined(events, secret)
        return (
            [event for event, _ in self._policy.encode(events)] if self._policy.redact else events
        )


def response_events(format: str, ending: Ending) -> list[Event]:
    """A reply and its calls, or else the `Failure` of a call that brought none."""
    answered = ending.status is not None and ending.status < 300
    events = _body_events(format, ending.content) if answered else []
    return events if events and isinstance(events[0], Reply) else [failure_of(ending)]


def is_queued(event: Event) -> bool:
    """Whether it only says that the real reply is still being made in the background."""
    return isinstance(event, Reply) and event.stop in ("queued", "in_progress")


def _body_events(format: str, content: bytes) -> list[Event]:
    """The body is JSON or a stream, whole or not."""
    if content.lstrip()[:1] in (b"{", b"["):
        payload = _json(content)
        pieces = payload if isinstance(payload, list) else [payload] if payload else []
    else:
        payload = pieces = [piece for data in _DATA.findall(content) if (piece := _json(data))]
    if all(obj(p).keys() <= {"error", "type", "request_id", "user_id"} for p in pieces):
        return []
    return parse(payload, format)


def failure_of(ending: Ending) -> Failure:
    if ending.error and (ending.status or 0) < 400:
        text, kind, _ = describe_error(ending.error)
        return Failure(text[:_MOST_OF_AN_ERROR], kind)
    body = ending.content.decode(errors="replace")[:_MOST_OF_AN_ERROR]
    error = obj(_json(next(iter(_DATA.findall(ending.content)), ending.content))).get("error")
    said = string(obj(error).get("message")) or string(error) or body or "no reply came"
    status = ending.status or 0
    kind = responses.get(status, "HTTP Error").replace(" ", "") if status >= 400 else "NoReply"
    text = f"{kind}: {said[:_MOST_OF_AN_ERROR]} (HTTP {status})"
    return Failure(text, kind, body, status=status)


def _json(text: bytes) -> Any:
    """None for what is not JSON, such as `[DONE]` or a line that was cut short."""
    try:
        return _decode(text)
    except ValueError:
        return None
