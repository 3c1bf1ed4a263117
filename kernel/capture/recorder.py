"""A capture: the handler that writes a program's model calls and tools to the log."""

import re
import threading
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, Self

from msgspec.structs import replace

from ..errors import Conflict, InvalidInput
from ..events import (
    Event,
    Extra,
    Instructions,
    Item,
    Reply,
    Request,
    Resent,
    Settings,
    ToolResult,
    UserTurn,
)
from ..folds.history import outdates
from ..folds.requests import as_sent, changes
from ..formats import parse
from ..journal import blocks
from ..journal.journal import Journal
from ..journal.stream import Stream
from ..journal.view import View
from ..polling import seconds_since, to_its_end
from ..runs import replies
from ..runs.replies import new_settings
from ..runs.run import fail
from ..runs.terms import Tool
from .http import Ending, ModelCall, gemini_may_bypass, handled_by, never_raising, warn
from .requests import (
    Extent,
    LastRequest,
    Reading,
    failure_of,
    is_only_labels,
    is_queued,
    response_events,
)
from .sessions import Match, Sessions, content, exact
from .tools import ToolRecorder


class Capture:
    """Records model calls while it is entered. From `Session.capture` or `Log.capture`."""

    def __init__(
        self,
        journal: Journal,
        stream: Stream | None,
        tags: Mapping[str, object] | None = None,
        *,
        every_thread: bool = False,
    ) -> None:
        if not isinstance(tags, Mapping | None):
            raise InvalidInput('Give tags as a dict, such as {"prompt": "v7"}.')
        self._recorder = Recorder(journal, stream, tags)
        self._every_thread, self._hooked = every_thread, ExitStack()

    @property
    def sessions(self) -> list[str]:
        """The ids of the conversations that it has written to, without their children."""
        return list(self._recorder.sessions.written)

    def __enter__(self) -> Self:
        self._hooked.enter_context(handled_by(self._recorder, every_thread=self._every_thread))
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._hooked.close()
        self._recorder.finish(error)

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._hooked.close()
        await to_its_end(self._recorder.finish, error)


class Watch:
    """A call in flight. `request` is the seq of its `Request`, or 0 if it sent a `context`.

    A response that is `queued` in the background, under that id, stays in flight until a poll
    brings the real reply. `cut` stores what has come so far.
    """

    def __init__(
        self, stream: Stream, reading: Reading, request: int, context: replies.HasBasis | None
    ) -> None:
        self.stream, self.over = stream, False
        self.cut: Callable[[], None] | None = None
        self._so_far: Callable[[], Ending] | None = None
        self.queued: str | None = None
        self._reading, self._request, self._context = reading, request, context
        self._start, self._once = time.perf_counter(), threading.Lock()

    def streaming(self, cut: Callable[[], None], so_far: Callable[[], Ending]) -> None:
        self.cut, self._so_far = self.cut or cut, so_far

    def has_whole_reply(self) -> bool:
        """Whether the stream has come to the end of its reply, although it is still open."""
        if self._so_far and not self.queued:
            with suppress(Exception):  # `ended` warns of what cannot be read.
                reply = response_events(self._reading.format, self._so_far())[0]
                return isinstance(reply, Reply) and reply.stop != "interrupted"
        return False

    def ended(self, ending: Ending) -> None:
        events: list[Event] = []
        with never_raising("A model's response"):
            events = response_events(self._reading.format, ending)
        if self.queued:
            # A poll that fails, or finds no reply yet, says nothing about the call.
            if events and isinstance(events[0], Reply) and not is_queued(events[0]):
                self._store(events, replace(ending, duration=seconds_since(self._start)))
        elif events and is_queued(events[0]) and not self._reading.streamed:
            self.queued = getattr(events[0], "id", None)
            self.cut = partial(self._store, events, ending)
        else:
            self._store(events, ending)

    def _store(self, events: list[Event], ending: Ending) -> None:
        # Two polls, or a poll and a cut, may end together.
        if self._once.acquire(blocking=False) and events:
            # After a conflict, `chat.record` raises it to the loop that can act on it.
            with never_raising("A model's response"), suppress(Conflict):
                self._write(events, ending)
        self.over, self.cut, self._so_far = True, None, None

    def _write(self, events: list[Event], ending: Ending) -> None:
        reading, request, (reply, *calls) = self._reading, self._request, events
        if not isinstance(reply, Reply):
            self.stream.append(replace(reply, request=request or None))
        elif not (self._context and blocks.replaced(self.stream.now())):
            first = ending.first_token if reading.streamed else None
            reply = replace(reply, duration=ending.duration, first_token=first, request=request)
            settings = reading.settings if self._context else None
            replies.answer(self.stream, [reply, *calls], self._context, settings)
            if request and reply.stop == "interrupted" and isinstance(ending.error, Exception):
                # The connection broke. A stream that the program left is no failure.
                self.stream.append(replace(failure_of(ending), request=request, overrules=True))


class Recorder:
    """With no `root`, each conversation gets a session of its own."""

    def __init__(
        self, journal: Journal, root: Stream | None, tags: Mapping[str, object] | None
    ) -> None:
        self.sessions = Sessions(journal, root)
        self._journal = journal
        self._tools = ToolRecorder(
            self.sessions, partial(self._cut, Watch.has_whole_reply), self._streaming
        )
        self._tags = {name: str(value) for name, value in tags.items()} if tags else None
        self._lock = threading.RLock()
        self._watches: list[Watch] = []

    def model(self, call: ModelCall) -> Watch | None:
        if call.polls:
            return next((w for w in self._watches if w.queued == call.polls and not w.over), None)
        with never_raising("A model call"), self._lock:
            reading = Reading(call, self._journal.policy)
            if reading.follows:
                self._cut(lambda watch: watch.queued == reading.follows)
            self._watches = [watch for watch in self._watches if not watch.over]
            self._watches.append(watch := self._of_context(call, reading) or self._record(reading))
            self.sessions.use(watch.stream)
            return watch
        return None

    def tool(self, function: Tool, arguments: dict[str, Any], run: Callable[[], Any]) -> Any:
        return self._tools.call(function, arguments, run)

    async def atool(
        self, function: Tool, arguments: dict[str, Any], run: Callable[[], Awaitable[Any]]
    ) -> Any:
        return await self._tools.acall(function, arguments, run)

    def finish(self, error: BaseException | None) -> None:
        self._cut(lambda _: True)
        if gemini_may_bypass():
            warn(
                "Async Gemini calls are not recorded while aiohttp is installed, unless the client "
                "is given HttpOptions(httpx_async_client=httpx2.AsyncClient())."
            )
        if isinstance(error, SystemExit) and not error.code:
            return
        if error and self.sessions.written and (stream := self.sessions.latest()):
            with never_raising("An exception"):
                state = stream.now().state
                # A run's own block records what escapes it.
                if state.status == "unfinished" and not blocks.around(self._journal, stream.id):
                    fail(stream, error, state.run)

    def _cut(self, which: Callable[[Watch], bool]) -> bool:
        """Store what has come of the responses that the program has left. False if none has."""
        cuts = [cut for w in self._watches if which(w) and (cut := w.cut)]
        for cut in cuts:
            cut()
        return bool(cuts)

    def _streaming(self) -> set[str]:
        return {watch.stream.id for watch in self._watches if watch.cut and not watch.queued}

    def _of_context(self, call: ModelCall, reading: Reading) -> Watch | None:
        """If the request is the kernel's own context, the receipt says all there is to say."""
        if not ((context := replies.offered()) and (basis := replies.basis_of(context))):
            return None
        stream = self.sessions.named(basis.session)
        view, seen = stream.now(), basis.receipt.seen
        if not 0 < seen <= view.seq or any(outdates(record.event) for record in view.read(seen)):
            return None
        sent, built = parse(call.body, call.format), parse(context.to(call.format), call.format)
        same = list(map(content, sent)) == list(map(content, built))
        return Watch(stream, reading, 0, context) if same else None

    def _record(self, reading: Reading) -> Watch:
        stream, match = self.sessions.place(reading, {watch.stream.id for watch in self._watches})
        if match.index.doubled:
            warn(
                f'Session "{stream.id}" is getting each reply twice. If an adapter records it, '
                "take the capture away."
            )
        if match.new:
            self._cut(lambda watch: watch.stream.id == stream.id)
        # A prompt that the program has added to the kernel's own context is not the session's.
        basis = replies.basis_of(replies.offered())
        instructs = not (basis and basis.session == stream.id)
        tried: list[Writing] = []

        def decide(view: View) -> list[Any]:
            match.index.catch_up(view)
            moved = view.seq != match.view.seq or match.index.seq != view.seq
            now = Match(view, match.index, reading, adopts=match.adopts) if moved else match
            tried.append(Writing(now, self._tags, instructs=instructs))
            return tried[-1].events

        with match.index.lock:
            request = stream.transact(decide)[-1]
            match.index.parsed = tried[-1].parsed
        return Watch(stream, reading, request.seq, None)


# In a wire, the keys whose values are a provider's words and not anybody's text.
_FORMAL = {"role", "type", "status", "phase", "ttl", "id", "private", "detail"}
_HOLE = re.compile(r"\$(?:json:(?:spaced|[^\w]*)|[a-z]+(?::\d+)*)")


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
        self.events += new_settings(view, stated)
        items = last.items[: last.stops[match.start]] if match.start else []
        lengths = [len(items)]
        for at in range(len(match.events)):
            items += self._items(at)
            lengths.append(len(items))
        stops = {n: last.stops[n] for n in list(last.stops)[-4:] if n < match.start}
        stops |= {n: lengths[count] for n, count in reading.after(match.start).stops.items()}
        self.parsed = LastRequest(reading.messages, items, stops)
        parts = changes(self._index.items, [*opening, *items])
        self.events.append(Request(reading.format, parts, reading.follows))

    def _add(self, event: Event) -> int:
        self.events.append(event)
        return self._match.view.seq + len(self.events)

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
                event = replace(event, call=match.calls.get(at))
            return [self._add(event)]
        if (seq := match.twins.get(at)) is None:
            return [self._extra(event)]
        if seq in self._index.erased:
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
                unsafe = erased and not is_only_labels(gap)
                items.append(-(erased if unsafe else self._extra(UserTurn(gap))))
            if piece := text[span.start : span.end]:
                items.append(-(span.seq or self._extra(UserTurn(piece))))
            done = span.end
        return items


def _is_bare(form: Any, key: str = "") -> bool:
    """Whether a wire holds no content, and so may outlive the erasure of its event."""
    if isinstance(form, dict):
        return all(_is_bare(value, name) for name, value in form.items())
    if isinstance(form, list):
        return all(_is_bare(value, key) for value in form)
    if isinstance(form, str):
        return not form or key in _FORMAL or bool(_HOLE.fullmatch(form))
    return form is None or isinstance(form, bool) or key == "index"
