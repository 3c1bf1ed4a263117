"""A request and its response as events. Of a request, only what has changed is parsed."""

import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from http.client import responses
from itertools import pairwise
from typing import Any

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from ..errors import LimitExceeded
from ..events import (
    Erased,
    Erasure,
    Event,
    Extra,
    Failure,
    Instructions,
    Item,
    Record,
    Reply,
    ToolCall,
    ToolResult,
    UserTurn,
    call_of,
    tag_of,
)
from ..folds.alignment import (
    CLIPPED,
    LOST,
    SENT,
    Index,
    align,
    as_sent,
    fingerprint,
    items_after,
    seq_of,
)
from ..folds.history import is_history, is_undo, visible
from ..formats import flat, parse
from ..formats.flat import Extent, Flat
from ..formats.payloads import kind_of, obj, objs, string
from ..formats.settings import PROMPT, reply_continued, settings_of
from ..formats.streams import pieces_in
from ..inputs import MAX_NAME
from ..journal.journal import Policy, masked
from ..journal.stream import Stream
from ..journal.view import View
from ..runs.outcomes import describe_error, fitted
from ..store.codec import dump
from .http import Ending, ModelCall

# A short request may equal the last by chance, and is quick to parse.
_SHORTEST_PREFIX = 8
_MOST_OF_AN_ERROR = 4000
# How frameworks begin a tool's result that they send as the user's text, and how a reply with no
# call of its own asks for a tool.
_OBSERVATION = re.compile(
    r"\s*(?:Observation:|Call id: .*\n|Tool (?:result|output|response)s?:|(?=<returncode>)"
    r"|<(?:tool_response|tool_result|function_results)>)\s*",
    re.IGNORECASE,
)
# smolagents joins a failed step, as it does the next task, to the user message before it.
_FAILED_STEP, _NEXT_TASK = "try a completely different approach.", "\nNew task:\n"
_ACTION = re.compile(r"Action|Calling tools:|```|<code>|<tool_|<function_|\A\Z")
_decode, _entries = msgspec.json.decode, msgspec.json.Decoder(list[Raw]).decode
_BYTES_PER_EVENT = 250


class LastRequest(Struct):
    """The last request: a hash of each message, and the items that stood for them.

    `stops` gives, at some counts of messages, the count of items so far. Parsing can resume there.
    """

    messages: list[int] = []
    items: list[Item] = []
    stops: dict[int, int] = {}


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
        named = (rest.get("user"), rest.get("safety_identifier"))
        users = map(string, (call.user, *named, obj(rest.get("metadata")).get("user_id")))
        self.user = next((user[:MAX_NAME] for user in users if user), None)
        self._may_be_too_large = sum(map(len, call.members.values())) > policy.max_event_bytes // 4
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
            events[0] = replace(events[0], inline=True)
        return events

    def _parse(self, request: dict[str, Any]) -> list[Any]:
        events = parse(request, self.format)
        # A secret that is cut in two could not be masked, now or in an export.
        replies = ((row, whole(events, row)) for row in self.chunked(events))
        if secret := [row for row, reply in replies if masked(reply) != reply]:
            events = joined(events, secret)
        if self._may_be_too_large:
            events = [clipped(self._policy, event) for event in events]
        return (
            [event for event, _ in self._policy.encode(events)] if self._policy.redact else events
        )


def observations(events: Sequence[Any]) -> dict[int, tuple[UserTurn | None, str]]:
    """By index, the results that are sent as user text, each with any turn joined to it."""
    found = {}
    for at, (before, event) in enumerate(pairwise([None, *events])):
        if type(event) is not UserTurn:
            continue
        acted = type(before) is ToolCall or (type(before) is Reply and _ACTION.search(before.text))
        label = acted and _NEXT_TASK not in event.text and _OBSERVATION.match(event.text)
        if event.text.rstrip().endswith(_FAILED_STEP):
            turn, *_, error = f"\n{event.text}".split("\nError:\n") * 2
            asked = UserTurn(turn) if turn and not label else None
            found[at] = asked, f"Error:\n{error}"
        elif label:
            found[at] = None, event.text[label.end() :]
    return found


def clipped(policy: Policy, event: Any) -> Any:
    """The event, or its start if it is too large for the log."""
    # Room is left for what recording adds to it.
    policy = replace(policy, max_event_bytes=policy.max_event_bytes * 7 // 8)
    with suppress(LimitExceeded):
        policy.encode([event])
        return event
    if type(event) is ToolResult:
        return fitted(policy, event)
    said = str(event.arguments) if type(event) is ToolCall else event.text
    start = said[: policy.max_event_bytes // 8] + CLIPPED
    if type(event) is Reply:
        return replace(event, text=start, reasoning=None, media=(), wire=None)
    return ToolCall(event.name, start, event.id) if type(event) is ToolCall else type(event)(start)


def response_events(format: str, ending: Ending) -> list[Event]:
    """A reply and its calls, or else the `Failure` of a call that brought none."""
    answered = ending.status is not None and ending.status < 300
    events = _body_events(format, ending.content) if answered else []
    return events if events and isinstance(events[0], Reply) else [failure_of(ending)]


def is_queued(event: Event) -> bool:
    """Whether it only says that the real reply is still being made in the background."""
    return isinstance(event, Reply) and event.stop in ("queued", "in_progress")


def _body_events(format: str, content: bytes) -> list[Event]:
    pieces = pieces_in(content)
    if all(obj(p).keys() <= {"error", "type", "request_id", "user_id"} for p in pieces):
        return []
    if (first := obj(pieces[0])).get("object") == "response.compaction":
        # Beside the summary it repeats the messages that it has kept.
        pieces = [
            first | {"output": [i for i in objs(first["output"]) if "compaction" in kind_of(i)]}
        ]
    return parse(pieces, format)


def failure_of(ending: Ending) -> Failure:
    if ending.error and (ending.status or 0) < 400:
        text, kind, _ = describe_error(ending.error)
        return Failure(text[:_MOST_OF_AN_ERROR], kind)
    body = ending.content.decode(errors="replace")[:_MOST_OF_AN_ERROR]
    error = obj(next(iter(pieces_in(ending.content)), None)).get("error")
    said = string(obj(error).get("message")) or string(error) or body or "no reply came"
    status = ending.status or 0
    kind = responses.get(status, "HTTP Error").replace(" ", "") if status >= 400 else "NoReply"
    text = f"{kind}: {said[:_MOST_OF_AN_ERROR]} (HTTP {status})"
    return Failure(text, kind, body, status=status)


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


def content(event: Any) -> int:
    """The same for two events that differ only in their ids and in their provider's form."""
    if isinstance(event, ToolCall):
        return fingerprint(event)
    return hash((type(event), event.text, getattr(event, "media", getattr(event, "inline", 0))))


def exact(event: Any) -> int:
    return hash(dump(as_sent(event)))


class SessionIndex(Index):
    """A session through `seq`, so that a request is matched without reading it again.

    `items` are those of its last request, which is `asking` until something comes of it.
    `claimed` is the last call that a marked tool took. Hold `lock` in and after `catch_up`.
    """

    def __init__(self) -> None:
        super().__init__()
        self.lock = threading.RLock()
        self.seq = self.claimed = 0
        self.asking = False
        self.hashes: dict[int, tuple[int, int]] = {}
        self.extras: dict[int, int] = {}
        self.reply_ids: set[str] = set()
        self.items: list[Item] = []
        self.parsed = LastRequest()

    def catch_up(self, view: View) -> bool:
        """False if an undo or an erasure has come, after which it has to be made anew."""
        new = list(view.read(self.seq)) if view.seq > self.seq else []
        if self.seq and any(is_undo(r.event) or type(r.event) is Erasure for r in new):
            return False
        shown = {record.seq for record in visible(reversed(new))}
        for record in new:
            self._take(record, record.seq in shown)
        self.seq = max(self.seq, view.seq)
        view.journal.cache.put((SessionIndex, view.id), self, self.seq * _BYTES_PER_EVENT)
        return True

    def _take(self, record: Record, shown: bool) -> None:
        event, seq, tag = record.event, record.seq, tag_of(record.event)
        self.asking = tag == "request" or (self.asking and tag not in ("reply", "failure"))
        if shown and (tag == "tool_started" or getattr(event, "repeats", None)):
            self.claimed = max(self.claimed, call_of(event) or 0)
        if tag in ("request", "damaged"):
            self.items = items_after(self.items, record)
        elif type(event) is Extra:
            self.extras[exact(event.event)] = seq
        elif shown and tag in SENT and is_history(event) and not getattr(event, "direct", False):
            self.add(seq, event)
            if type(event) is not Erased:
                self.hashes[seq] = exact(event), content(event)
            if type(event) is Reply and event.id:
                self.reply_ids.add(event.id)


class Match:
    """A request against a session. Its first `start` messages are those of the `last` one.

    `events` are the rest, and these go by index in it. `question` is the user message that the
    model is to answer. `twins` gives the seq of the stored event that one repeats, and `new` has
    those that join the history. `calls` gives the seq of the call that a result answers, and
    `observed` the results that came as user text. `flats` has the user messages that quote the
    conversation, and `asked` is the new turn inside such a message. The first `withheld` events
    may hold erased text, and are not to be stored. Nor, if it `is_wary`, is what a text quotes.

    `shared` counts the request's turns that the session has. It is `anchored` if it holds the
    session's last reply, and `follows` if it names a reply of the session by its id. With `adopts`,
    an empty session takes in the past that the request brings.
    """

    def __init__(self, stream: Stream, reading: Reading, *, adopts: bool = False) -> None:
        self.stream, self.reading = stream, reading
        self.twins: dict[int, int] = {}
        self.new: set[int] = set()
        self.flats: dict[int, Flat] = {}
        self.asked: Extent | None = None
        self.index: SessionIndex = (
            stream.journal.cache.get((SessionIndex, stream.id)) or SessionIndex()
        )
        with self.index.lock:
            self.view = stream.now()
            while not self.index.catch_up(self.view):
                self.index = SessionIndex()
            self._match(adopts)
        self.owner = self.view.head and self.view.head.user
        latest = self.view.latest("settings")
        self.held: dict[str, Any] = getattr(latest.event, "data", {}) if latest else {}

    @property
    def begins_a_run(self) -> bool:
        return self.question in self.new

    @property
    def contradicts(self) -> bool:
        """Whether it has a past that the session never had, or lacks a turn that is unanswered."""
        index, events = self.index, self.events
        if (turn := index.last("user")) > index.last("reply") and turn not in self.twins.values():
            return True
        turns = (at for at in self.twins if type(events[at]) is UserTurn)
        return any(
            at not in self.twins
            and type(events[at]) in (UserTurn, Reply)
            and not self._is_context(at)
            and exact(events[at]) not in index.extras
            for at in range(self.withheld, max(turns, default=0))
        )

    def withhold_the_past(self) -> None:
        if replies := [at for at, event in enumerate(self.events) if type(event) is Reply]:
            self.withheld = (
                len(self.events) if (self.question or 0) < replies[-1] else replies[-1] + 1
            )
        quoting = (flat.turns_in(self.events[at].text) for at in self.flats)
        self.is_wary = any(len(turns) > 1 for turns in quoting)

    def went_back_to(self, *, restarted: bool) -> int:
        """The seq from which the program has lost steps that ran a tool, or 0 if it has not.

        Only one that has `restarted` goes back by more than a run, or with another prompt.
        """
        index, events, held = self.index, self.events, self.view.instructions()
        same_prompt = (held and content(held.event)) == (
            self.reading.opening and content(self.reading.opening)
        )
        if not (index.claimed and (restarted or same_prompt)) or self.follows or self.observed:
            return 0
        if len(events) - 1 in self.twins and not self.new:
            quoted = (span.seq for found in self.flats.values() for span in found.quoted)
            reached = max(*self.twins.values(), *quoted, 0)
            lost = (seq for seq in index.by_tag["reply"] if seq > reached >= self.view.state.turn)
            back = next(lost, 0)
        elif restarted and len(events) == 1 and self.view.state.status != "completed":
            sent = set(map(seq_of, index.items))
            back = min(sent.intersection(index.by_tag["user"]), default=0)
            back = back if index.keys.get(back) == fingerprint(events[0]) and not self.start else 0
        else:
            return 0
        return back if back < index.claimed else 0

    def _match(self, adopts: bool) -> None:
        index, reading = self.index, self.reading
        self.last = index.parsed
        self.start = reading.known(self.last)
        self.events = events = reading.after(self.start).events
        self.observed = observations(events)
        spoken = [at for at, event in enumerate(events) if type(event) in (UserTurn, Reply)]
        said = [at for at in spoken if at not in self.observed]
        given = [None if type(event) is Instructions else event for event in events]
        # A reply that came back in chunks is matched whole, at its first.
        rows = reading.chunked(events)
        for row in rows:
            for at in row:
                given[at] = whole(events, row) if at == row[0] else None
        if len(events) - 1 in self.observed:
            said = [at for at in said if type(events[at]) is Reply]
        elif said and type(events[-1]) is Reply:
            last = next(at for at in reversed(said) if given[at])
            if self._is_prefill(given[last]):
                given[last], said = None, said[: said.index(last)]
        self.question = said[-1] if said and type(events[said[-1]]) is UserTurn else None
        for at, (turn_inside, _) in self.observed.items():
            given[at] = turn_inside
        if self.question is not None:
            given[self.question] = None
        found = align(index, given)
        self.twins = {at: seq for at, seq in enumerate(found.seqs) if seq}
        self.twins |= {at: self.twins[row[0]] for row in rows if row[0] in self.twins for at in row}
        first_is_strange = events and type(given[0]) is UserTurn and 0 not in self.twins
        if first_is_strange and (turn := self._quotes(0).turn):
            self.twins[0] = turn
        self._match_question(said)

        reply = index.last("reply")
        anchors = [at for at, seq in self.twins.items() if seq >= reply and seq in index.keys]
        self.anchored = bool(anchors) or (reply > 0 and reply in self.twins.values())
        if (anchors or (adopts and not index.last("user") and not reply)) and not self.observed:
            self._adopt(max(anchors, default=-1), said)
        self.calls = found.answers
        self.new.update(self.calls)
        self.shared = self.start + sum(self.twins.get(at, 0) in index.keys for at in spoken)
        self.shared += sum(len(found.quoted) for found in self.flats.values())
        self.follows = reading.continues in index.reply_ids
        if self.follows or self.calls:
            self.shared, self.anchored = self.shared + 1, True
        # What comes before an erased message, or before a past that was withheld, may repeat it.
        erased = [at for at, seq in self.twins.items() if index.is_erased(seq)]
        self.withheld = max(erased, default=0)
        self.is_wary = LOST in index.items
        if self.is_wary:
            self.withheld = max(self.withheld, min(self.twins, default=0))

    def _is_prefill(self, last: Any) -> bool:
        """Whether a last reply is the start of an answer, and not the one that the model gave."""
        index, state = self.index, self.view.state
        is_paused = index.last("reply") == state.spoken > 0 and not (
            state.replied or state.unanswered
        )
        is_paused = is_paused and index.last("tool_result") < state.spoken
        return not (is_paused or index.keys.get(index.last("reply")) == fingerprint(last))

    def _match_question(self, said: list[int]) -> None:
        if (at := self.question) is None:
            return
        index, event, state = self.index, self.events[at], self.view.state
        turn, reply = index.last("user"), index.last("reply")
        last_matched = max(self.twins.values(), default=0)
        # The same request again: after an error, for another answer, or for the rest of one.
        succeeded = state.replied and state.status != "failed"
        last_turn_unanswered = reply < turn
        stops_before_last_turn = 0 < last_matched < turn
        sent_alone_after_no_success = not last_matched and not succeeded
        is_retry = last_turn_unanswered or stops_before_last_turn or sent_alone_after_no_success
        is_retry = is_retry or "continuationToken" in self.reading.settings
        if is_retry and last_matched < turn and index.keys.get(turn) == fingerprint(event):
            self.twins[at] = turn
            return
        alone = said == [at] and not self.start
        if alone or last_turn_unanswered:
            found = self._quotes(at)
            if alone and not event.media:
                self.asked = flat.new_turn(event.text, found.quoted, answered=state.replied)
            if found.turn == turn > 0 and not (self.asked or state.replied):
                self.twins[at] = turn
                return
        self.new.add(at)

    def _quotes(self, at: int) -> Flat:
        event = self.events[at]
        found = flat.quoted_in(event.text, () if event.media else self.view.backward())
        if not event.media:
            self.flats[at] = found
        return found

    def _is_context(self, at: int) -> bool:
        """Of several user messages in a row, the first are a summary or other context."""
        return [type(event) for event in self.events[at : at + 2]] == [UserTurn, UserTurn]

    def _adopt(self, anchor: int, said: list[int]) -> None:
        """Take in the turns that were made while nothing was recording."""
        adopted = False
        for at, event in enumerate(self.events):
            if type(event) in (UserTurn, Reply):
                is_strange = at > anchor and at not in self.twins
                adopted = is_strange and at <= max(said, default=-1) and not self._is_context(at)
            if adopted and type(event) is not Instructions and at not in self.twins:
                self.new.add(at)
