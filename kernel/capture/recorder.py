"""A capture: the handler that writes a program's model calls and tools to the log.

A capture's marks on its unfinished runs, by which others tell whether it has died.
"""

import inspect
import re
import sys
import threading
import time
from collections import Counter, OrderedDict
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from types import FrameType
from typing import Any, Protocol, Self

from msgspec.structs import replace

from ..errors import Conflict, InvalidInput, LimitExceeded
from ..events import (
    CallRef,
    Done,
    Event,
    Extra,
    Instructions,
    Item,
    Reply,
    Request,
    Resent,
    Settings,
    ToolCall,
    ToolResult,
    UserTurn,
    Wire,
)
from ..folds.alignment import LOST, as_sent, changes
from ..folds.history import RESTATES, outdates
from ..formats import flat, parse
from ..formats.flat import Extent
from ..inputs import check_name, check_session_id
from ..journal import blocks
from ..journal.family import origin, parent_of
from ..journal.journal import Journal
from ..journal.stream import Stream
from ..journal.view import View
from ..polling import seconds_since, to_its_end
from ..redaction.masking import redact_data
from ..runs import guard, limits, replies
from ..runs import workers as crashes
from ..runs.guard import Attempt
from ..runs.replies import new_settings
from ..runs.run import fail
from ..runs.terms import Tool
from ..runs.workers import Turn
from ..values import plain
from .http import Ending, ModelCall, adapters, handled_by, last_place, never_raising, tool_names
from .requests import (
    LastRequest,
    Match,
    Reading,
    clipped,
    content,
    exact,
    failure_of,
    is_queued,
    response_events,
)
from .sessions import Family, directory_of, place_unnamed, trail_of
from .tools import Captured, Claims, Unasked, is_alike

_MOST_FAMILIES = 1024
# The calls by which smolagents, Pydantic AI and Google's ADK take a run's answer.
ANSWER = re.compile(r"final_answer|final_result(?:_\w+)?|set_model_response")
# The settings that programs change from one request to the next.
_VARYING = {"max_tokens", "max_completion_tokens", "max_output_tokens", "generationConfig"}
_VARYING |= {"temperature", "top_p", "seed", "tool_choice", "thinking", "reasoning", "options"}
# In a wire, the keys whose values are a provider's words and not anybody's text.
_FORMAL = {"role", "type", "status", "phase", "ttl", "id", "private", "detail"}
_FORMAL |= {"media_type", "mime_type", "mimeType", "format"}
_HOLE = re.compile(r"\$(?:json:(?:spaced|[^\w]*)|[a-z]+(?::\d+)*)")


class Capture:
    """Records model calls while it is entered. From `Session.capture` or `Log.capture`."""

    def __init__(
        self,
        journal: Journal,
        stream: Stream | None,
        tags: Mapping[str, object] | None = None,
        *,
        user: str | None = None,
        every_thread: bool = False,
    ) -> None:
        if not isinstance(tags, Mapping | None):
            raise InvalidInput('Give tags as a dict, such as {"prompt": "v7"}.')
        self._recorder = Recorder(journal, stream, tags, user)
        self._every_thread, self._hooked = every_thread, ExitStack()

    @property
    def sessions(self) -> list[str]:
        """The ids of the conversations that it has written to, without their children."""
        return list(self._recorder.written)

    def __enter__(self) -> Self:
        generator = _generator_around(sys._getframe())  # noqa: SLF001
        hook = handled_by(self._recorder, every_thread=self._every_thread, generator=generator)
        self._hooked.enter_context(hook)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._hooked.close()
        self._recorder.finish(error)
        self._recorder.raise_any_limit(error)

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._hooked.close()
        await to_its_end(self._recorder.finish, error)
        self._recorder.raise_any_limit(error)


def _generator_around(frame: FrameType) -> FrameType | None:
    """The frame that has the `with`, if it may yield to code that is not inside the block."""

    def module(frame: FrameType | None) -> str:
        return str(frame and frame.f_globals.get("__name__"))

    # A context manager, like a pytest fixture, yields to the very code that it is there for.
    while frame.f_back and (
        frame.f_code.co_name in ("__enter__", "__aenter__")
        or "contextlib" in (module(frame), module(frame.f_back))
    ):
        frame = frame.f_back
    yields = frame.f_code.co_flags & (inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR)
    is_fixture = module(frame.f_back).startswith(("_pytest.", "pytest_", "anyio.pytest"))
    return frame if yields and not is_fixture else None


class Watch:
    """A call in flight. `request` is the seq of its `Request`, or 0 if it sent a `context`.

    A response that is `queued` in the background, under that id, stays in flight until a poll
    brings the real reply. `cut` stores what has come so far. `early` has, by their place in the
    reply, the calls whose tools the program ran before it had all come.
    """

    def __init__(
        self,
        stream: Stream,
        reading: Reading,
        request: int,
        context: replies.HasBasis | None,
        in_flight: dict["Watch", None],
    ) -> None:
        self.stream, self.reading, self._in_flight = stream, reading, in_flight
        self.cut: Callable[[], None] | None = None
        self.afterwards = ExitStack()
        self._so_far: Callable[[], Ending] | None = None
        self.queued: str | None = None
        self.early: dict[int, Captured] = {}
        self._request, self._context = request, context
        self._start, self._once = time.perf_counter(), threading.Lock()
        in_flight[self] = None

    def streaming(self, cut: Callable[[], None], so_far: Callable[[], Ending]) -> None:
        self.cut, self._so_far = self.cut or cut, so_far

    def so_far(self, holding: str = "") -> list[Any]:
        """The reply and the calls that a stream has brought, if this text is in them."""
        if (so_far := self._so_far) and not self.queued:
            with suppress(Exception):  # `ended` warns of what cannot be read.
                if holding.encode() in (ending := so_far()).content or ending.content[0] == 0:
                    events = response_events(self.reading.format, ending)
                    return events if type(events[0]) is Reply else []
        return []

    def is_at(self, exchange: int) -> bool:
        """Whether the stream has brought just the reply that this exchange ends with."""
        if not (events := self.so_far()):
            return False
        return trail_of(self.reading, events)[0].exchange == exchange

    def ended(self, ending: Ending) -> None:
        events: list[Event] = []
        with never_raising("A model's response"):
            events = response_events(self.reading.format, ending)
        reply = events[0] if events and isinstance(events[0], Reply) else None
        left_running = (
            reply and reply.stop == "interrupted" and self.reading.settings.get("background")
        )
        goes_on = reply and (is_queued(reply) or left_running)
        if self.queued:
            # A poll that fails, or finds no reply yet, says nothing about the call.
            if reply and not goes_on:
                self._store(events, replace(ending, duration=seconds_since(self._start)))
        elif reply and reply.id and goes_on:
            self.queued, self.cut = reply.id, partial(self._store, events, ending)
        else:
            self._store(events, ending)

    def _store(self, events: list[Event], ending: Ending) -> None:
        # Two polls, or a poll and a cut, may end together.
        if self._once.acquire(blocking=False) and events:
            # After a conflict, `chat.record` raises it to the loop that can act on it.
            with never_raising("A model's response"), suppress(Conflict):
                self._write(events, ending)
        self.close()

    def close(self) -> None:
        self.cut = self._so_far = None
        self._in_flight.pop(self, None)
        with never_raising("The end of a model call"):
            self.afterwards.close()

    def _write(self, events: list[Any], ending: Ending) -> None:
        stream, request = self.stream, self._request
        if not isinstance(events[0], Reply):
            stream.transact(
                partial(self._unless_erased, [replace(events[0], request=request or None)])
            )
            return
        if len(ending.content) > stream.journal.policy.max_event_bytes // 4:
            events = [clipped(stream.journal.policy, event) for event in events]
        first = ending.first_token if self.reading.streamed else None
        reply = replace(events[0], duration=ending.duration, first_token=first, request=request)
        # The connection broke. A stream that the program left is no failure.
        broke = request and reply.stop == "interrupted" and isinstance(ending.error, Exception)
        failure = [replace(failure_of(ending), request=request, overrules=True)] if broke else []
        if self._context:
            if not blocks.replaced(stream.now()):
                replies.answer(stream, [reply, *events[1:]], self._context, self.reading.settings)
        elif blocks.around(stream.journal, stream.id):
            if kept := self._unless_erased([reply, *events[1:], *failure], stream.now()):
                replies.answer(stream, kept)
        else:
            stream.transact(
                lambda view: self._unless_erased(
                    [reply, *self._calls(events[1:], view), *failure], view
                )
            )

    def _unless_erased(self, events: list[Any], view: View) -> list[Event]:
        """A response may repeat what was erased while the model wrote it. Only its cost is kept."""
        if view.seq == self._request or not any(view.read(self._request, topic="erasure")):
            return events
        asked, reply = view.record(self._request), events[0]
        if not (asked and type(asked.event) is Request and type(reply) is Reply):
            return []
        return [replace(reply, text="", reasoning=None, media=(), wire=None, stop="interrupted")]

    def _calls(self, calls: list[ToolCall], view: View) -> list[Event]:
        """The calls of a reply that is to follow `view`, and what is known of their ends."""
        made: list[Event] = []
        ends: list[Event] = []
        for at, call in enumerate(calls):
            seq, is_marked = view.seq + 2 + at, call.name in tool_names
            if early := self.early.get(at):
                # It is stored already, as the program's own call, and must not count twice.
                wire = call.wire or Wire("capture", {})
                call = replace(call, wire=Wire(wire.format, wire.data | {RESTATES: view.state.run}))
                if is_marked := early.result is not None:
                    said = Wire("capture", {RESTATES: view.state.run})
                    ran = CallRef(view.id, early.seq)
                    result: Any = early.result and early.result.event
                    ends.append(replace(result, call=seq, duration=None, repeats=ran, wire=said))
            elif len(calls) == 1 and ANSWER.fullmatch(call.name) and not is_marked:
                ends = [ToolResult("", call=seq, name=call.name), Done()]
            made.append(call if is_marked else replace(call, guarded=False))
        return made + ends


class Supervisor(Protocol):
    """Keeps what it takes to resume a whole program. See projections/reruns."""

    def writes_to(self, stream: Stream, after: int) -> None:
        """Called before anything is written to a conversation, which is at seq `after`."""

    def home_of_unowned(self, *, mixes_users: bool) -> Stream | None:
        """The session for a marked tool's call that no one conversation owns."""


class Recorder:
    """Writes model calls to `root`, or to the session that each names, or else to unnamed ones.

    It needs no hook: give `model` each call, and the watch that it returns the response's end.
    `written` has the ids of the conversations, in order.
    """

    def __init__(
        self,
        journal: Journal,
        root: Stream | None,
        tags: Mapping[str, object] | None,
        user: str | None = None,
        *,
        supervisor: Supervisor | None = None,
    ) -> None:
        if user is not None:
            check_name("user", user)
        self.written: dict[str, None] = {}
        self._journal, self._root, self._user = journal, root, user
        self._tags = {name: str(value) for name, value in tags.items()} if tags else None
        self._claims, self._lock = Claims(self.written), threading.Lock()
        self._families: OrderedDict[str, Family] = OrderedDict()
        self._in_flight: dict[Watch, None] = {}
        self.presence, self.is_named = Presence(), root is not None
        self._supervisor, self._mixes_users = supervisor, False
        self.exceeded: LimitExceeded | None = None

    def model(self, call: ModelCall) -> Watch | None:
        """Raises `LimitExceeded` if the call is not to be sent."""
        if call.polls:
            return next((w for w in self._in_flight.copy() if w.queued == call.polls), None)
        exceeded = None
        with never_raising("A model call"):
            if any(records() for records in adapters):
                return None
            call.user = self._user or call.user
            reading = Reading(call, self._journal.policy)
            self._mixes_users |= reading.user != self._user
            if reading.follows:
                self._cut(lambda watch: watch.queued == reading.follows)
            watch = self._of_context(call, reading) or self._record(call, reading)
            last_place.get([]).append(watch.stream.id)
            if not (exceeded := self._stop_at_limit(watch)):
                return watch
        if exceeded:
            raise exceeded
        return None

    def tool(self, function: Tool, arguments: dict[str, Any], run: Callable[[], Any]) -> Any:
        attempt = self.attempt(function, arguments)
        return attempt.run(run).give() if attempt else run()

    async def atool(
        self, function: Tool, arguments: dict[str, Any], run: Callable[[], Awaitable[Any]]
    ) -> Any:
        async def tool() -> Any:
            return await run()

        attempt = await to_its_end(self.attempt, function, arguments)
        return (await attempt.arun(tool)).give() if attempt else await run()

    def go_on_with(self, id: str, children: list[str]) -> None:
        """Take over a conversation that the program is being brought back into."""
        family = self._family(root := self._stream(id))
        family.is_restarted, self.written[id] = False, None
        family.children = [(self._stream(child), None) for child in reversed(children)]
        self.presence.enter(root)
        self.presence.leave(root)

    def attempt_at(self, stream: Stream, seq: int, function: Tool, made: ToolCall) -> Captured:
        return self._claims.known(stream, seq, function, made)

    def finish(self, error: BaseException | None) -> None:
        self._cut(lambda _: True)
        # A background response outlives its stream.
        self._cut(lambda watch: bool(watch.queued))
        is_clean = error is None or (isinstance(error, SystemExit) and not error.code)
        error = self.exceeded or (None if is_clean else error)
        # Among several conversations, nothing says whose the exception is.
        if error and len(self.written) == 1:
            with never_raising("An exception"):
                stream = self._stream(*self.written)
                state = stream.now().state
                # A run's own block records what escapes it.
                if state.status == "unfinished" and not blocks.around(self._journal, stream.id):
                    fail(stream, error, state.run)
        with never_raising("The end of a capture"):
            self.presence.end()

    def raise_any_limit(self, leaving_with: BaseException | None) -> None:
        """A framework may have swallowed the error, or put its own in its place."""
        may_replace = isinstance(leaving_with, Exception | SystemExit | None)
        if self.exceeded and may_replace and not isinstance(leaving_with, LimitExceeded):
            raise self.exceeded

    def _stop_at_limit(self, watch: Watch) -> LimitExceeded | None:
        """After the request is stored, since only that tells which run it belongs to."""
        stream = watch.stream
        try:
            limits.require_within(stream.now(), watch.reading.settings.get("model"))
        except LimitExceeded as error:
            if not blocks.around(self._journal, stream.id):
                self.exceeded = error
                fail(stream, error)
            watch.close()
            return error
        return None

    def _cut(self, which: Callable[[Watch], bool]) -> bool:
        """Store what has come of the responses that the program has left. False if none has."""
        cuts = [cut for watch in self._in_flight.copy() if (cut := watch.cut) and which(watch)]
        for cut in cuts:
            cut()
        return bool(cuts)

    def _stream(self, id: str) -> Stream:
        if self._root and self._root.id == id:
            return self._root
        return family.root if (family := self._families.get(id)) else Stream(self._journal, id)

    def _running(self, root: Stream | None) -> Attempt | None:
        """The tool that this code is inside, unless a capture inside it names another session."""
        running = guard.current.get()
        if not (running and blocks.same_log(running.stream.journal, self._journal)):
            return None
        return running if not root or f"{running.stream.id}/".startswith(f"{root.id}/") else None

    def _family(self, root: Stream) -> Family:
        with self._lock:
            family = self._families.setdefault(root.id, Family(root))
            self._families.move_to_end(root.id)
            if len(self._families) > _MOST_FAMILIES:
                self._families.popitem(last=False)
        return family

    def _of_context(self, call: ModelCall, reading: Reading) -> Watch | None:
        """If the request is the kernel's own context, the receipt says all there is to say."""
        if not ((context := replies.offered()) and (basis := replies.basis_of(context))):
            return None
        stream = self._stream(basis.session)
        view, seen = stream.now(), basis.receipt.seen
        if not 0 < seen <= view.seq or any(outdates(record.event) for record in view.read(seen)):
            return None
        sent, built = parse(call.body, call.format), parse(context.to(call.format), call.format)
        if list(map(content, sent)) != list(map(content, built)):
            return None
        return self._watch(stream, reading, 0, context)

    def _named(self, call: ModelCall, reading: Reading) -> Stream | None:
        root, basis = self._root, replies.basis_of(replies.offered())
        if call.session is not None:
            check_session_id(call.session)
            root = Stream(self._journal, call.session, call.user)
            root.now()  # Raises if it is another user's.
        elif not root and basis and blocks.around(self._journal, basis.session):
            root = Stream(self._journal, basis.session)
        if root and reading.user and not (root.user or root.head()):
            root.user = reading.user
        return root

    def _record(self, call: ModelCall, reading: Reading) -> Watch:
        root = self._named(call, reading)
        running, watch = self._running(root), None
        while not watch:
            if home := root or (running and running.stream):
                family = self._family(home)
                with family.lock:
                    watch = self._in_family(family, reading, running)
            else:
                watch = self._write(place_unnamed(self._journal, reading, self._tags, self._cut_at))
        return watch

    def _cut_at(self, exchange: int) -> bool:
        return self._cut(lambda watch: watch.is_at(exchange))

    def _in_family(self, family: Family, reading: Reading, running: Attempt | None) -> Watch | None:
        own = {family.root.id, *(child.id for child, _ in family.children)}
        self._cut(lambda w: w.stream.id in own and w.is_at(trail_of(reading)[0].exchange))
        match = family.place(reading, running, {w.stream.id for w in self._in_flight.copy()})
        stream, seq = match.stream, match.view.seq
        if match.new and self._cut(lambda watch: watch.stream.id == stream.id):
            return None
        if back := match.went_back_to(restarted=family.is_restarted):
            # As after any undo, a call that equals one of those gets its result, and does not run.
            stream.transact(lambda view: [view.undo_of(back, seq)] * (view.seq == seq))
            return None
        family.is_restarted &= stream is not family.root
        return self._write(match)

    def _write(self, match: Match) -> Watch | None:
        """None if the session has moved on since it was matched."""
        stream, basis = match.stream, replies.basis_of(replies.offered())
        # A prompt that the program has added to the kernel's own context is not the session's.
        writing = Writing(match, self._tags, instructs=not (basis and basis.session == stream.id))
        with ExitStack() as marked:
            # A sub-agent dies with its parent, and a run's own block has its own mark.
            if not (origin(match.view) or blocks.around(self._journal, stream.id)):
                if self._supervisor and not self._root:
                    self._supervisor.writes_to(stream, match.view.seq)
                self.presence.enter(stream)
                marked.callback(self.presence.leave, stream)
            records = stream.transact(lambda view: writing.events * (view.seq == match.view.seq))
            if not records:
                return None
            match.index.parsed = writing.parsed
            watch = self._watch(stream, match.reading, records[-1].seq, None)
            watch.afterwards = marked.pop_all()
        return watch

    def _watch(
        self, stream: Stream, reading: Reading, request: int, context: replies.HasBasis | None
    ) -> Watch:
        if stream is self._root or not parent_of(stream):
            self.written[stream.id] = None
        return Watch(stream, reading, request, context, self._in_flight)

    def attempt(self, function: Tool, arguments: dict[str, Any]) -> Captured | None:
        """At the model's call, or else at a direct call. None if nothing says whose it is."""
        if (outer := guard.current.get()) and outer.name == function.__name__:
            return None  # The kernel's own loop, or an adapter, has claimed it.
        given = ToolCall(function.__name__, plain(arguments, lenient=True))
        wanted: Any = (
            self._journal.policy.encode([given])[0][0] if self._journal.policy.redact else given
        )
        running = self._running(self._root)
        if not (home := self._root or (running and running.stream)):
            if (claimed := self._unnamed_attempt(function, wanted)) or not self._supervisor:
                return claimed
            unowned = self._supervisor.home_of_unowned(mixes_users=self._mixes_users)
            return Unasked(unowned, function, arguments) if unowned else None
        streams = [*([] if running else [home]), *self._family(home).members(running)]
        streams.sort(key=lambda stream: stream.id not in last_place.get(()))
        if attempt := self._claims.fresh(streams, function, wanted):
            return attempt
        for watch, at, made, is_whole in self._streamed(wanted):
            if watch.stream.id not in (stream.id for stream in streams) or at in watch.early:
                continue
            if is_whole and self._cut(watch.__eq__):
                return self.attempt(function, arguments)
            return watch.early.setdefault(at, Unasked(watch.stream, function, arguments, made.id))
        # A reply that is still coming has taken the place of the last one.
        coming = {watch.stream.id for watch in self._in_flight.copy() if watch.cut}
        idle = (stream for stream in streams if stream.id not in coming)
        attempt = self._claims.other(idle, function, wanted)
        return attempt or Unasked(running.stream if running else home, function, arguments)

    def _unnamed_attempt(self, function: Tool, wanted: ToolCall) -> Captured | None:
        streamed = list(self._streamed(wanted))
        owners = {watch.stream.id for watch, *_ in streamed}
        owners |= directory_of(self._journal).callers(wanted, self.written)
        if len(owners) != 1 or not owners <= self.written.keys():
            return None
        for watch, _, _, is_whole in streamed[:1]:
            if not (is_whole and self._cut(watch.__eq__)):
                return None
        return self._claims.only(Stream(self._journal, *owners), function, wanted)

    def _streamed(self, wanted: ToolCall) -> Iterator[tuple[Watch, int, ToolCall, bool]]:
        """The like calls in open streams, each with its place and whether its reply is whole."""
        for watch in self._in_flight.copy():
            reply, *calls = watch.so_far(wanted.name) or [None]
            for at, made in enumerate(calls):
                # Chat Completions gives its count of tokens after the end of the reply.
                is_counted = reply.usage or watch.reading.format != "openai"
                if is_alike(made, wanted):
                    yield watch, at, made, reply.stop != "interrupted" and bool(is_counted)


class Writing:
    """`events` are to follow the match's view. Once they have, the index may take `parsed`.

    With `instructs`, a changed system prompt becomes the session's instructions.
    """

    def __init__(self, match: Match, tags: dict[str, str] | None, *, instructs: bool) -> None:
        self._match, self._index, self._tags = match, match.index, tags
        self._extras: dict[int, int] = {}
        view, reading, last = match.view, match.reading, match.last
        stated = view.journal.policy.encode([Settings(reading.settings)])[0][0]
        self.events: list[Event] = []
        opening = [self._opening(reading.opening, instructs)] if reading.opening else []
        varied = _varied(match.held, getattr(stated, "data", {}))
        self.events += [] if varied else new_settings(view, stated)
        items = last.items[: last.stops[match.start]] if match.start else []
        lengths = [len(items)]
        for at in range(len(match.events)):
            items += self._items(at)
            lengths.append(len(items))
        if (last_sent := len(match.events) - 1) in match.observed:
            for call in view.state.unanswered:
                self._add_result(ToolResult(match.observed[last_sent][1]), call.seq)
        stops = {n: last.stops[n] for n in list(last.stops)[-4:] if n < match.start}
        stops |= {n: lengths[count] for n, count in reading.after(match.start).stops.items()}
        self.parsed = LastRequest(reading.messages, items, stops)
        parts = changes(self._index.items, [*opening, *items])
        self.events.append(Request(reading.format, parts, reading.follows, varied))

    def _add(self, event: Event) -> int:
        self.events.append(event)
        return self._match.view.seq + len(self.events)

    def _add_result(self, result: ToolResult, seq: int | None) -> int:
        call = self._match.view.call(seq) if seq else None
        # Its tool was started and never came back, so this is the program's own word for that.
        is_unknown = call and (call.attempts or call.doubt == "equal")
        return self._add(
            replace(result, call=seq, error_type="UncertainCall" if is_unknown else None)
        )

    def _opening(self, prompt: Instructions, instructs: bool) -> Item:
        held = self._match.view.instructions()
        if held and content(held.event) == content(prompt):
            return self._repeat(prompt, held.seq, (exact(held.event), content(prompt)))
        return self._add(prompt) if instructs else self._extra(prompt)

    def _items(self, at: int) -> list[Item]:
        match, event = self._match, self._match.events[at]
        found = match.flats.get(at)
        asked = match.asked if at == match.question else None
        if found and (asked or (found.quoted and at not in match.new)):
            turn = asked and self._add(UserTurn(event.text[asked.start : asked.end], self._tags))
            spans = [*found.quoted, asked._replace(seq=turn)] if asked and turn else found.quoted
            return self._pieces(event, spans, found.erased)
        if at in match.new:
            if isinstance(event, UserTurn):
                event = replace(event, tags=self._tags)
            elif isinstance(event, ToolResult):
                return [self._add_result(event, match.calls.get(at))]
            return [self._add(event)]
        if (seq := match.twins.get(at)) is None:
            return [LOST if at < match.withheld else self._extra(event)]
        if self._index.is_erased(seq):
            return [seq]
        return [self._repeat(event, seq, self._index.hashes[seq])]

    def _repeat(self, event: Any, seq: int, hashes: tuple[int, int]) -> Item:
        if exact(event) == hashes[0]:
            return seq
        name = event.name if isinstance(event, ToolResult) else None
        resent = Resent(seq, event.wire, getattr(event, "id", None), name)
        fits = content(event) == hashes[1] and as_sent(event, resent) == as_sent(event)
        return resent if fits and _is_bare(event.wire and event.wire.data) else self._extra(event)

    def _extra(self, event: Any) -> int:
        key = exact(event)
        if not (seq := self._index.extras.get(key) or self._extras.get(key)):
            seq = self._extras[key] = self._add(Extra(event))
        return seq

    def _pieces(self, message: UserTurn, spans: list[Extent], erased: int) -> list[Item]:
        """The message with no text, and then each piece of its text."""
        items: list[Item] = [self._extra(replace(message, text=""))]
        text, done = message.text, 0
        for span in (*spans, Extent(len(text), len(text))):
            if gap := text[done : span.start]:
                unsafe = (erased or self._match.is_wary) and not flat.is_only_labels(gap)
                items.append(-(erased if unsafe else self._extra(UserTurn(gap))))
            if piece := text[span.start : span.end]:
                items.append(-(span.seq or self._extra(UserTurn(piece))))
            done = span.end
        return items


def _varied(held: dict[str, Any], stated: dict[str, Any]) -> dict[str, Any] | None:
    """The settings that differ, if they can go with the request and spare storing the schemas."""
    changed = {name: value for name, value in stated.items() if held.get(name, ()) != value}
    if not (changed and held.get("tools") and held.keys() <= stated.keys()):
        return None
    has_no_secret = changed.keys() <= _VARYING and redact_data(changed) == changed
    return changed if has_no_secret else None


def _is_bare(form: Any, key: str = "") -> bool:
    """Whether a wire holds no content, and so may outlive the erasure of its event."""
    if isinstance(form, dict):
        return all(_is_bare(value, name) for name, value in form.items())
    if isinstance(form, list):
        return all(_is_bare(value, key) for value in form)
    if isinstance(form, str):
        return not form or key in _FORMAL or bool(_HOLE.fullmatch(form))
    return form is None or isinstance(form, bool) or key == "index"


# A server's clients may leave any number of runs unfinished, and each mark is a lock.
_MOST_WAITING = 256


class _Watching(Turn):
    """It has a mark of its own, so that a loop which goes on with the run need not wait for it."""

    place = crashes.WATCHED


class Presence:
    """A session is marked from `enter` to `leave`, and then for as long as its run is open."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._turns: dict[str, Turn] = {}
        self._inside = Counter[str]()

    def enter(self, stream: Stream) -> None:
        with self._lock:
            if not (turn := self._turns.pop(stream.id, None)):
                (turn := _Watching(stream, "replace")).join()
            self._turns[stream.id] = turn
            self._inside[stream.id] += 1

    def leave(self, stream: Stream) -> None:
        with self._lock:
            self._inside[stream.id] -= 1
            if self._inside[stream.id] > 0:
                return
            del self._inside[stream.id]
            if stream.id in self._turns and stream.now().state.status != "unfinished":
                self._turns.pop(stream.id).release(on_purpose=False)
            if len(self._turns) - len(self._inside) > _MOST_WAITING:
                oldest = next(id for id in self._turns if id not in self._inside)
                self._turns.pop(oldest).release()

    def end(self, *, on_purpose: bool = True) -> None:
        """Unless it is `on_purpose`, the unfinished runs look crashed."""
        with self._lock:
            while self._turns:
                self._turns.popitem()[1].release(on_purpose=on_purpose)
