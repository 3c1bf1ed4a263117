"""A capture: the handler that writes a program's model calls and tools to the log."""

import threading
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, Self

from msgspec.structs import replace

from ..errors import Conflict, InvalidInput
from ..events import Event, Reply
from ..folds.history import outdates
from ..formats import parse
from ..journal import blocks
from ..journal.journal import Journal
from ..journal.stream import Stream
from ..journal.view import View
from ..polling import seconds_since, to_its_end
from ..runs import replies
from ..runs.run import fail
from ..runs.terms import Tool
from . import hook
from .handling import Ending, ModelCall, warn
from .hook import never_raising
from .index import content
from .matching import Match
from .reading import Reading, failure_of, is_queued, response_events
from .sessions import Sessions
from .tool_calls import ToolRecorder
from .writing import Writing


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
        self._hooked.enter_context(hook.handled_by(self._recorder, every_thread=self._every_thread))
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
        if hook.gemini_may_bypass():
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
