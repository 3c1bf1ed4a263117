"""A request and its response as events. Of a request, only what has changed is parsed."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from http.client import responses
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw, Struct

from ..events import (
    Erased,
    Event,
    Failure,
    Instructions,
    Item,
    Record,
    Reply,
    ToolCall,
    ToolResult,
    UserTurn,
    tag_of,
)
from ..formats import parse
from ..formats.payloads import obj, string
from ..formats.settings import PROMPT, reply_continued, settings_of
from ..journal.policy import Policy, masked
from ..runs.outcomes import describe_error
from .http import Ending, ModelCall


class LastRequest(Struct):
    """The last request: a hash of each message, and the items that stood for them.

    `stops` gives, at some counts of messages, the count of items so far. Parsing can resume there.
    """

    messages: list[int] = []
    items: list[Item] = []
    stops: dict[int, int] = {}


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
        return list(chunked(events)) if self.format == "gemini" else []

    def _messages(self, entries: list[Any]) -> list[Any]:
        events = self._parse({self._key: entries}) if entries else []
        if events and isinstance(events[0], Instructions):
            events[0] = msgspec.structs.replace(events[0], inline=True)
        return events

    def _parse(self, request: dict[str, Any]) -> list[Any]:
        events = parse(request, self.format)
        # A secret that is cut in two could not be masked, now or in an export.
        replies = ((row, whole(events, row)) for row in self.chunked(events))
        if secret := [row for row, reply in replies if masked(reply) != reply]:
            events = joined(events, secret)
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


def chunked(events: Sequence[Any]) -> Iterator[list[int]]:
    """The indexes of each row of replies that have nothing but their calls between them."""
    row: list[int] = []
    for at, event in enumerate((*events, None)):
        if type(event) is Reply:
            row.append(at)
        elif row and type(event) is not ToolCall:
            if len(row) > 1:
                yield row
            row = []


def whole(events: Sequence[Any], row: list[int]) -> Reply:
    media = tuple(item for at in row for item in events[at].media)
    return Reply("".join(events[at].text for at in row), media=media)


def joined(events: Sequence[Any], rows: list[list[int]]) -> list[Any]:
    """With one reply in the place of each of these rows."""
    first, later = {row[0]: whole(events, row) for row in rows}, {n for r in rows for n in r[1:]}
    return [first.get(at, event) for at, event in enumerate(events) if at not in later]


_NAMES = "user|human|customer|사용자|유저|고객"
_USER = re.compile(
    rf"^[#* ]*(?:(?:\w+ ){{0,2}}(?:{_NAMES})(?: \w+)?\** ?:\**|\[(?:{_NAMES})\]:?|<(?:{_NAMES})>)",
    re.IGNORECASE | re.MULTILINE,
)
_LABEL = re.compile(r"^[#* ]*(?:\w[\w ]{0,24}:|\[\w+\]:?)", re.MULTILINE)
_CUE = re.compile(r"(?:</\w+>)?(?:\s*\n[#* ]*(?:\w[\w ]{0,24}:\**|\[\w+\]:?|<\w+>))?\s*\Z")
_ONLY_LABELS = re.compile(r"(?:\W*\w{1,12} ?[:\]>])*\W*")
_RUNS_MISSED = 2


class Extent(NamedTuple):
    """A stretch of the text. It is all the text of the event at `seq`, unless that is 0."""

    start: int
    end: int
    seq: int = 0


class Flat(NamedTuple):
    """`turn` is the seq of the last user turn that the text quotes.

    `erased` is that of an erased event which it may quote too, or else 0.
    """

    quoted: list[Extent]
    turn: int
    erased: int


def quoted_in(text: str, newest_first: Iterable[Record]) -> Flat:
    """Where the session's latest runs are in the text, looked for from its end."""
    spans: list[Extent] = []
    run: list[tuple[int, str]] = []
    turn = erased = missed = 0
    finished: bool | None = None
    for record in newest_first:
        event, tag = record.event, tag_of(record.event)
        if isinstance(event, Erased) and tag in ("user", "reply", "tool_result"):
            erased = record.seq
        elif isinstance(event, UserTurn | Reply | ToolResult) and event.text.strip():
            run.insert(0, (record.seq, event.text))
        if finished is None and tag in ("reply", "tool_call", "tool_result"):
            finished = isinstance(event, Reply) and len(run) == 1
        if tag != "user":
            continue
        end = spans[0].start if spans else len(text)
        if found := run and _run_in(text[:end], run, bool(finished)):
            spans, turn = found + spans, turn or record.seq
        elif (spans and run) or (missed := missed + 1) > _RUNS_MISSED:
            break
        run, finished = [], None
    return Flat(spans, turn, erased)


def new_turn(text: str, quoted: list[Extent], *, answered: bool) -> Extent | None:
    """What the person has just said: the labelled text after all that is quoted."""
    start = quoted[-1].end if quoted else 0
    labels = list(_USER.finditer(text, start))
    if label := (labels[0 if quoted else -1] if labels else None):
        start = label.end()
    elif not (quoted and answered):
        return None
    elif label := _LABEL.search(text, start):
        start = label.end()
    elif quoted[0].start:
        return None
    cue = _CUE.search(text, start)
    said = text[start : cue.start() if cue else None]
    start += len(said) - len(said.lstrip())
    return Extent(start, start + len(said.strip())) if said.strip() else None


def is_only_labels(text: str) -> bool:
    return len(text) < 60 and bool(_ONLY_LABELS.fullmatch(text))


def _run_in(text: str, run: list[tuple[int, str]], finished: bool) -> list[Extent]:
    """Where a run's texts are. The first must be there, and so must a `finished` run's last."""
    end = _find(text, run[-1][1].strip(), 0, len(text), last=True) if finished else len(text)
    if end < 0:
        return []
    start = end if finished and len(run) == 1 else _find(text, run[0][1].strip(), 0, end, last=True)
    spans: list[Extent] = []
    for seq, whole in run if start >= 0 else ():
        words = whole.strip()
        # A step of the run comes before its final reply, or is left out.
        limit = end if finished and seq != run[-1][0] else len(text)
        if (at := _find(text, words, start, limit)) >= 0:
            lead = at - whole.index(words)
            intact = lead >= (spans[-1].end if spans else 0) and text.startswith(whole, lead)
            spans.append(
                Extent(lead, lead + len(whole), seq) if intact else Extent(at, at + len(words))
            )
            start = spans[-1].end
    return spans


def _find(text: str, words: str, start: int, end: int, last: bool = False) -> int:
    """Where `words` are, such that they begin a word and end a line or an element."""
    while (at := (text.rfind if last else text.find)(words, start, end)) >= 0:
        after = at + len(words)
        ends = text[after : after + 8].lstrip(" \t")[:1] in '\r\n<"'
        if ends and not text[at - 1 : at].isalnum():
            break
        start, end = (start, after - 1) if last else (at + 1, end)
    return at
