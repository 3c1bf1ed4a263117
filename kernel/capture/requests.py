"""One model call as events: reading its request, and storing its response."""

import re
import threading
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import cached_property
from http.client import responses
from itertools import groupby, pairwise
from typing import Any

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from ..errors import Conflict, LimitExceeded
from ..events import (
    CallRef,
    Done,
    Event,
    Failure,
    Instructions,
    Reply,
    Request,
    ToolCall,
    ToolResult,
    UserTurn,
    Wire,
)
from ..folds.alignment import CLIPPED
from ..folds.history import RESTATES
from ..formats import parse
from ..formats.payloads import kind_of, obj, objs, string
from ..formats.settings import PROMPT, reply_continued, settings_of
from ..formats.streams import pieces_in
from ..inputs import MAX_NAME
from ..journal import blocks
from ..journal.journal import Policy, masked
from ..journal.stream import Stream
from ..journal.view import View
from ..polling import seconds_since
from ..runs import replies
from ..runs.outcomes import describe_error, fitted
from .http import Ending, ModelCall, never_raising, tool_names
from .tools import Captured

# The calls by which smolagents, Pydantic AI and Google's ADK take a run's answer.
ANSWER = re.compile(r"final_answer|final_result(?:_\w+)?|set_model_response")
# A short request may equal the last by chance, and is quick to parse.
_SHORTEST_PREFIX = 8
_MOST_OF_AN_ERROR = 4000
# How frameworks begin a tool's result that they send as the user's text.
_OBSERVATION = re.compile(
    r"\s*(?:Observation:|Call id: .*\n|Tool (?:result|output|response)s?:|(?=<returncode>)"
    r"|<(?:tool_response|tool_result|function_results)>)\s*",
    re.IGNORECASE,
)
# How a reply with no call of its own asks for a tool.
_ACTION = re.compile(r"Action|Calling tools:|```|<code>|<tool_|<function_|\A\Z")
# smolagents joins a failed step, as it does the next task, to the user message before it.
_FAILED_STEP, _NEXT_TASK = "try a completely different approach.", "\nNew task:\n"
_decode, _entries = msgspec.json.decode, msgspec.json.Decoder(list[Raw]).decode


class Parsed(Struct):
    """What is kept of a request, so that the messages it shares with the next are parsed once.

    `hashes` has one for each message, and `values` whatever was made of the messages. Parsing can
    resume at each count of messages in `stops`, which gives the count of values up to there.
    """

    hashes: list[int] = []
    values: list[Any] = []
    stops: dict[int, int] = {}

    def before(self, start: int) -> list[Any]:
        """The values of the first `start` messages."""
        return self.values[: self.stops[start]] if start else []


class Reading:
    """A request. `opening` is its system prompt, and its other messages are parsed on demand.

    `follows` is its `previous_response_id`. `continues` is that, or another provider's like of it.
    """

    def __init__(self, call: ModelCall, policy: Policy) -> None:
        self.call, self.format, self._policy = call, call.format, policy
        rest = {name: _decode(raw) for name, raw in call.members.items() if name != call.key}
        self.settings = settings_of({"model": call.model, **rest} if call.model else rest)
        self.follows = string(rest.get("previous_response_id"))
        self.continues = reply_continued(rest)
        named = (rest.get("user"), rest.get("safety_identifier"))
        users = map(string, (call.user, *named, obj(rest.get("metadata")).get("user_id")))
        self.user = next((user[:MAX_NAME] for user in users if user), None)
        self._may_be_too_large = sum(map(len, call.members.values())) > policy.max_event_bytes // 4

        given = call.members.get(call.key, Raw(b"[]"))
        is_list = bytes(memoryview(given)[:1]) == b"["
        self._raw = _entries(given) if is_list else []
        prompt = {name: rest[name] for name in PROMPT & rest.keys()}
        first = obj(_decode(self._raw[0])) if self._raw and not any(prompt.values()) else {}
        system = [_decode(self._raw.pop(0))] if first.get("role") in ("system", "developer") else []
        # What stands outside the list: the prompt, and an input that is one bare text.
        self._lone = self._parse({**prompt, call.key: system if is_list else _decode(given)})
        opens = self._lone and isinstance(self._lone[0], Instructions)
        self.opening: Instructions | None = self._lone.pop(0) if opens else None
        self._parsed: dict[int, Parsed] = {}

    @cached_property
    def hashes(self) -> list[int]:
        return list(map(hash, map(bytes, self._raw)))

    def shared_with(self, last: Parsed) -> int:
        """How many of the first messages need no parsing, since the last request had them."""
        stops = sorted((n for n in last.stops if n >= _SHORTEST_PREFIX), reverse=True)
        return next((n for n in stops if self.hashes[:n] == last.hashes[:n]), 0)

    def after(self, start: int) -> Parsed:
        """With the events of all but the first `start` messages as its values."""
        if start not in self._parsed:
            entries = [_decode(raw) for raw in self._raw[start:]]
            # A cache mark that moves changes the end of a request, so also stop before that.
            roles = enumerate(pairwise(obj(entry).get("role") for entry in entries), 1)
            cut = max((n for n, pair in roles if pair == ("user", "assistant")), default=0)
            older = [*self._lone, *self._messages(entries[:cut])]
            events = older + self._messages(entries[cut:])
            stops = {start + cut: len(older), len(self._raw): len(events)}
            self._parsed[start] = Parsed(self.hashes, events, stops)
        return self._parsed[start]

    def reply_before_last(self, count: int) -> int:
        """A `start` at one of the model's messages that leaves at least `count`, or else 0."""
        starts = range(len(self._raw) - count, 0, -1)
        roles = ((at, obj(_decode(self._raw[at])).get("role")) for at in starts)
        return next((at for at, role in roles if role in ("assistant", "model")), 0)

    def chunked(self, events: list[Any]) -> list[list[int]]:
        """Only Gemini sends a reply back in chunks. Elsewhere, replies in a row are several."""
        return replies_in_a_row(events) if self.format == "gemini" else []

    def _messages(self, entries: list[Any]) -> list[Any]:
        events = self._parse({self.call.key: entries}) if entries else []
        if events and isinstance(events[0], Instructions):
            events[0] = replace(events[0], inline=True)
        return events

    def _parse(self, request: dict[str, Any]) -> list[Any]:
        events, policy = parse(request, self.format), self._policy
        # A secret that is cut in two could not be masked, now or in an export.
        wholes = ((row, whole(events, row)) for row in self.chunked(events))
        if secret := [row for row, reply in wholes if masked(reply) != reply]:
            events = joined(events, secret)
        if self._may_be_too_large:
            events = [_clipped(policy, event) for event in events]
        return [event for event, _ in policy.encode(events)] if policy.redact else events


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


def replies_in_a_row(events: Sequence[Any]) -> list[list[int]]:
    """The indexes of each row of replies that have nothing but their calls between them."""
    spoken = (at for at, event in enumerate(events) if type(event) is not ToolCall)
    groups = groupby(spoken, lambda at: type(events[at]) is Reply)
    return [row for are_replies, group in groups if are_replies and len(row := list(group)) > 1]


def whole(events: Sequence[Any], row: list[int]) -> Reply:
    media = tuple(item for at in row for item in events[at].media)
    return Reply("".join(events[at].text for at in row), media=media)


def joined(events: Sequence[Any], rows: list[list[int]]) -> list[Any]:
    """With one reply in the place of each of these rows."""
    first, later = {row[0]: whole(events, row) for row in rows}, {n for r in rows for n in r[1:]}
    return [first.get(at, event) for at, event in enumerate(events) if at not in later]


class Watch:
    """A call in flight, which stores its response in `stream`.

    `request` is the seq of its `Request`, or 0 if it sent one of the kernel's own `context`s. A
    response that is `queued` in the background, under that id, stays in flight until a poll brings
    the real reply. `early` has, by their place in the reply, the calls whose tools the program ran
    before it had all come. `afterwards` is closed when the call is over.
    """

    def __init__(
        self,
        stream: Stream,
        reading: Reading,
        request: int,
        context: replies.HasBasis | None = None,
    ) -> None:
        self.stream, self.reading, self._request, self._context = stream, reading, request, context
        self.queued: str | None = None
        self.early: dict[int, Captured] = {}
        self.afterwards = ExitStack()
        self._tap = reading.call.response
        self._placeholder: tuple[list[Event], Ending] | None = None
        self._once = threading.Lock()

    @property
    def has_begun(self) -> bool:
        """Whether some of the response has come."""
        return bool(self.queued or self._tap.first_token)

    def so_far(self, holding: str = "") -> list[Any]:
        """The reply and the calls that a stream has brought, if this text is in them."""
        if self.has_begun and not self.queued:
            with suppress(Exception):  # `ended` warns of what cannot be read.
                ending = self._tap.so_far()
                is_binary = ending.content[0] == 0  # Bedrock's frames hide their text.
                if is_binary or holding.encode() in ending.content:
                    events = response_events(self.reading.format, ending)
                    return events if type(events[0]) is Reply else []
        return []

    def cut(self) -> None:
        """Store what has come, since the program has gone on without the rest."""
        if self._placeholder:
            self._store(*self._placeholder)
        else:
            self._tap.end()

    def ended(self, ending: Ending) -> None:
        """Listens to the response, and to those of its polls."""
        events: list[Event] = []
        with never_raising("A model's response"):
            events = response_events(self.reading.format, ending)
        reply = events[0] if events and isinstance(events[0], Reply) else None
        is_left = reply and reply.stop == "interrupted" and self.reading.settings.get("background")
        goes_on = reply and (is_queued(reply) or is_left)
        if self.queued:
            # A poll that fails, or finds no reply yet, says nothing about the call.
            if reply and not goes_on:
                self._store(events, replace(ending, duration=seconds_since(self._tap.start)))
        elif reply and reply.id and goes_on:
            self._placeholder, self.queued = (events, ending), reply.id
        else:
            self._store(events, ending)

    def _store(self, events: list[Event], ending: Ending) -> None:
        # Two polls, or a poll and a cut, may end together.
        if self._once.acquire(blocking=False) and events:
            # After a conflict, `chat.record` raises it to the loop that can act on it.
            with never_raising("A model's response"), suppress(Conflict):
                self._write(events, ending)
        with never_raising("The end of a model call"):
            self.afterwards.close()

    def _write(self, events: list[Any], ending: Ending) -> None:
        stream, request, policy = self.stream, self._request, self.stream.journal.policy
        if not isinstance(events[0], Reply):
            refusal = replace(events[0], request=request or None)
            stream.transact(lambda view: self._unless_erased(view, refusal))
            return
        if len(ending.content) > policy.max_event_bytes // 4:
            events = [_clipped(policy, event) for event in events]
        reply, *calls = events
        first = ending.first_token if self.reading.call.streamed else None
        reply = replace(reply, duration=ending.duration, first_token=first, request=request)
        # A stream that the program left is no failure, but one whose connection broke is.
        broke = request and reply.stop == "interrupted" and isinstance(ending.error, Exception)
        failure = [replace(_failure_of(ending), request=request, overrules=True)] if broke else []
        if self._context:
            if not blocks.replaced(stream.now()):
                replies.answer(stream, [reply, *calls], self._context, self.reading.settings)
        elif blocks.around(stream.journal, stream.id):
            if kept := self._unless_erased(stream.now(), reply, *calls, *failure):
                replies.answer(stream, kept)
        else:
            stream.transact(
                lambda view: self._unless_erased(view, reply, *self._calls(calls, view), *failure)
            )

    def _unless_erased(self, view: View, *events: Event) -> list[Event]:
        """A response may repeat what was erased while the model wrote it. Only its cost is kept."""
        if view.seq == self._request or not any(view.read(self._request, topic="erasure")):
            return list(events)
        asked, reply = view.record(self._request), events[0]
        if not (asked and type(asked.event) is Request and type(reply) is Reply):
            return []
        return [replace(reply, text="", reasoning=None, media=(), wire=None, stop="interrupted")]

    def _calls(self, calls: list[ToolCall], view: View) -> list[Event]:
        """The calls of a reply that is to follow `view`, and what is known of their ends."""
        made: list[Event] = []
        ends: list[Event] = []
        for at, call in enumerate(calls):
            seq, guarded = view.seq + 2 + at, call.name in tool_names
            if early := self.early.get(at):
                # It is stored already, as the program's own call, and must not count twice.
                restated = Wire("capture", {RESTATES: view.state.run})
                wire = call.wire or restated
                call = replace(call, wire=Wire(wire.format, wire.data | restated.data))
                result: Any = early.result and early.result.event
                if guarded := result is not None:
                    ran = CallRef(view.id, early.seq)
                    ends += [replace(result, call=seq, duration=None, repeats=ran, wire=restated)]
            elif len(calls) == 1 and ANSWER.fullmatch(call.name) and not guarded:
                ends = [ToolResult("", call=seq, name=call.name), Done()]
            made.append(call if guarded else replace(call, guarded=False))
        return made + ends


def response_events(format: str, ending: Ending) -> list[Event]:
    """A reply and its calls, or else the `Failure` of a call that brought none."""
    is_answered = ending.status is not None and ending.status < 300
    pieces = pieces_in(ending.content) if is_answered else []
    if all(obj(piece).keys() <= {"error", "type", "request_id", "user_id"} for piece in pieces):
        return [_failure_of(ending)]
    if (first := obj(pieces[0])).get("object") == "response.compaction":
        # Beside the summary it repeats the messages that it has kept.
        summary = [item for item in objs(first["output"]) if "compaction" in kind_of(item)]
        pieces = [first | {"output": summary}]
    events = parse(pieces, format)
    return events if events and isinstance(events[0], Reply) else [_failure_of(ending)]


def is_queued(event: Event) -> bool:
    """Whether it only says that the real reply is still being made in the background."""
    return isinstance(event, Reply) and event.stop in ("queued", "in_progress")


def _failure_of(ending: Ending) -> Failure:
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


def _clipped(policy: Policy, event: Any) -> Any:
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
