"""A capture: the handler that writes a program's model calls and tools to the log."""

import inspect
import sys
import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import cache
from types import FrameType
from typing import Any, Self

from ..errors import InvalidInput, KernelError, LimitExceeded, WrongUser
from ..events import ToolCall
from ..folds.history import outdates
from ..formats import parse
from ..inputs import check_name
from ..journal import blocks
from ..journal.family import origin, parent_of
from ..journal.journal import Journal
from ..journal.stream import Stream
from ..polling import to_its_end
from ..runs import guard, limits, replies, workers
from ..runs.guard import Attempt
from ..runs.run import fail
from ..runs.workers import Turn
from .http import ModelCall, adapters, handled_by, last_place, never_raising
from .matches import Match, Writing, content
from .requests import Reading, Watch
from .sessions import Family, directory_of, place_unnamed, trail_of
from .tools import Captured, Claims, MarkedCall, Unasked, is_alike

_MOST_FAMILIES = 1024
# A server's clients may leave any number of runs unfinished, and each mark is a lock.
_MOST_WAITING = 256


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
        return list(self._recorder.written)

    def __enter__(self) -> Self:
        generator = _generator_around(sys._getframe())  # noqa: SLF001
        hook = handled_by(self._recorder, every_thread=self._every_thread, generator=generator)
        self._hooked.enter_context(hook)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._hooked.close()
        self._finish(error)

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._hooked.close()
        await to_its_end(self._finish, error)

    def _finish(self, error: BaseException | None) -> None:
        self._recorder.finish(error)
        # A framework may have swallowed the error of a limit, or put its own in its place.
        keeps_its_own = isinstance(error, LimitExceeded) or is_interrupt(error)
        if self._recorder.exceeded and not keeps_its_own:
            raise self._recorder.exceeded


def is_clean_exit(error: BaseException | None) -> bool:
    return error is None or (isinstance(error, SystemExit) and not error.code)


def is_interrupt(error: BaseException | None) -> bool:
    """Whether it is Ctrl+C, a cancellation or the like, which no error of ours may replace."""
    return not isinstance(error, Exception | SystemExit | None)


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


class Recorder:
    """Writes model calls to `root`, or to the session that each names, or else to unnamed ones.

    `written` has the ids of the conversations, in order, and `exceeded` is the last limit that
    one reached. It `mixes_users` once a request has named another than its own `user`.
    """

    def __init__(
        self,
        journal: Journal,
        root: Stream | None,
        tags: Mapping[str, object] | None = None,
        user: str | None = None,
    ) -> None:
        if user is not None:
            check_name("user", user)
        self.journal, self.root, self.user, self.mixes_users = journal, root, user, False
        self.written: dict[str, None] = {}
        self.exceeded: LimitExceeded | None = None
        self.claims, self.presence = Claims(self.written), Presence()
        self._tags = {name: str(value) for name, value in tags.items()} if tags else None
        self._families: OrderedDict[str, Family] = OrderedDict()
        self._in_flight: dict[Watch, None] = {}
        self._lock = threading.Lock()

    def model(self, call: ModelCall) -> None:
        """Store the request, and listen to its response. Raises only if it is not to be sent."""
        if call.polls:
            queued = [watch.ended for watch in self._watches() if watch.queued == call.polls]
            call.response.listeners += queued[:1]
            return
        refusal: KernelError | None = None
        with never_raising("A model call"):
            try:
                if not any(records() for records in adapters):
                    refusal = self._follow(self._record(call))
            except WrongUser as error:
                if call.session is None:
                    raise
                refusal = error  # Otherwise a client could name its way round the limits.
        if refusal:
            raise refusal

    def tool(self, call: MarkedCall) -> AbstractContextManager[None]:
        call.find = self.attempt
        return nullcontext()

    def attempt(self, call: MarkedCall) -> Captured | None:
        """At the model's call, or else at a direct call. None if nothing says whose it is."""
        if call.is_claimed:
            return None
        policy, running = self.journal.policy, self._running(self.root)
        wanted: Any = policy.encode([call.made])[0][0] if policy.redact else call.made
        if not (home := running.stream if running else self.root):
            return self._unnamed_attempt(call, wanted) or self.unowned_attempt(call)
        members = self._family(self.root or home).members(running)
        streams = members if running else [home, *members]
        streams.sort(key=lambda stream: stream.id not in last_place.get(()))
        if not (asked := self.claims.fresh(streams, wanted)):
            for watch, at, made, is_whole in self._streamed(wanted):
                if at in watch.early or all(watch.stream.id != each.id for each in streams):
                    continue
                if is_whole:
                    watch.cut()
                    return self.attempt(call)
                return watch.early.setdefault(at, Unasked(watch.stream, call, made.id))
            # A reply that is still coming has taken the place of the last one.
            coming = {watch.stream.id for watch in self._watches() if watch.has_begun}
            idle = (stream for stream in streams if stream.id not in coming)
            asked = self.claims.other(idle, wanted, call.function)
        if not asked:
            return Unasked(home, call)
        return self.claims.attempt_at(asked.stream, asked.seq, call.function)

    def unowned_attempt(self, call: MarkedCall) -> Captured | None:
        """For a subclass that records the marked calls which no one conversation owns."""
        return None

    def writes_to(self, stream: Stream, after: int) -> None:
        """For a subclass. Called before each write to a conversation, which is at seq `after`."""

    def go_on_with(self, id: str, children: list[str]) -> None:
        """Take over a conversation that the program is being brought back into."""
        family = self._family(root := self._stream(id))
        family.is_restarted, self.written[id] = False, None
        family.children = [(self._stream(child), None) for child in reversed(children)]
        self.presence.enter(root)
        self.presence.leave(root)

    def finish(self, error: BaseException | None) -> None:
        """Store what is still in flight, and the `error` that the program ended with."""
        # Twice, since cutting the stream of a background response only leaves it queued.
        for _ in range(2):
            self._cut(lambda _: True)
        error = None if is_clean_exit(error) else error
        # Among several conversations, nothing says whose the exception is.
        if error and len(self.written) == 1:
            with never_raising("An exception"):
                stream = self._stream(*self.written)
                state = stream.now().state
                # A run's own block records what escapes it.
                if state.status == "unfinished" and not blocks.around(self.journal, stream.id):
                    fail(stream, error, state.run)
        with never_raising("The end of a capture"):
            self.presence.end()

    def _record(self, call: ModelCall) -> Watch:
        call.user = self.user or call.user
        reading = Reading(call, self.journal.policy)
        self.mixes_users |= reading.user != self.user
        if reading.follows:
            self._cut(lambda watch: watch.queued == reading.follows)
        if watch := self._of_context(reading):
            return watch
        root = self._named(reading)
        running = self._running(root)
        while not watch:
            if home := root or (running and running.stream):
                with (family := self._family(home)).lock:
                    watch = self._write_in_family(family, reading, running)
            else:
                watch = self._write(place_unnamed(self.journal, reading, self._tags, self._cut_at))
        return watch

    def _follow(self, watch: Watch) -> LimitExceeded | None:
        """Listen to the response, unless the run is at a limit.

        Only a request that has been stored tells which run it belongs to.
        """
        stream, listeners = watch.stream, watch.reading.call.response.listeners
        last_place.get([]).append(stream.id)
        listeners.append(watch.ended)
        try:
            limits.require_within(stream.now(), watch.reading.settings.get("model"))
        except LimitExceeded as error:
            if not blocks.around(self.journal, stream.id):
                self.exceeded = error
                fail(stream, error)
            listeners.remove(watch.ended)
            watch.afterwards.close()
            return error
        return None

    def _of_context(self, reading: Reading) -> Watch | None:
        """If the request is the kernel's own context, the receipt says all there is to say."""
        if not (basis := replies.basis_of(context := replies.offered())):
            return None
        stream, format = self._stream(basis.session), reading.format
        view, seen = stream.now(), basis.receipt.seen
        if not 0 < seen <= view.seq or any(outdates(record.event) for record in view.read(seen)):
            return None
        sent, built = parse(reading.call.body, format), parse(context.to(format), format)
        if list(map(content, sent)) != list(map(content, built)):
            return None
        return self._begin(Watch(stream, reading, 0, context))

    def _named(self, reading: Reading) -> Stream | None:
        call, root, basis = reading.call, self.root, replies.basis_of(replies.offered())
        if call.session is not None:
            root = Stream(self.journal, call.session, call.user)
            root.now()  # Raises if it is another user's.
        elif not root and basis and blocks.around(self.journal, basis.session):
            root = Stream(self.journal, basis.session)
        if root and reading.user and not (root.user or root.head()):
            root.user = reading.user
        return root

    def _write_in_family(
        self, family: Family, reading: Reading, running: Attempt | None
    ) -> Watch | None:
        """None if it had to store something else first, and must be asked again."""
        self._cut_at(reading, {family.root.id, *(child.id for child, _ in family.children)})
        match = family.place(reading, running, busy={w.stream.id for w in self._watches()})
        stream, seq = match.stream, match.view.seq
        if match.new and self._cut(lambda watch: watch.stream.id == stream.id):
            return None
        if back := match.went_back_to(restarted=family.is_restarted):
            # As after any undo, a call that equals one of those gets its result, and does not run.
            stream.transact(lambda view: [view.undo_of(back, seq)] if view.seq == seq else [])
            return None
        family.is_restarted &= stream is not family.root
        return self._write(match)

    def _write(self, match: Match) -> Watch | None:
        """None if the session has moved on since it was matched."""
        stream, seq, basis = match.stream, match.view.seq, replies.basis_of(replies.offered())
        # A prompt that the program has added to the kernel's own context is not the session's.
        writing = Writing(match, self._tags, instructs=not (basis and basis.session == stream.id))
        with ExitStack() as marked:
            # A sub-agent dies with its parent, and a run's own block has its own mark.
            if not (origin(match.view) or blocks.around(self.journal, stream.id)):
                self.writes_to(stream, seq)
                self.presence.enter(stream)
                marked.callback(self.presence.leave, stream)
            if not stream.transact(lambda view: writing.events if view.seq == seq else []):
                return None
            match.index.parsed = writing.parsed
            watch = Watch(stream, match.reading, seq + len(writing.events))
            watch.afterwards = marked.pop_all()
        return self._begin(watch)

    def _begin(self, watch: Watch) -> Watch:
        if watch.stream is self.root or not parent_of(watch.stream):
            self.written[watch.stream.id] = None
        self._in_flight[watch] = None
        watch.afterwards.callback(self._in_flight.pop, watch)
        return watch

    def _watches(self) -> list[Watch]:
        return list(self._in_flight)

    def _cut(self, which: Callable[[Watch], bool]) -> bool:
        """Store what has come of the responses that the program has left. False if none has."""
        left = [watch for watch in self._watches() if watch.has_begun and which(watch)]
        for watch in left:
            watch.cut()
        return bool(left)

    def _cut_at(self, reading: Reading, among: set[str] | None = None) -> None:
        """Store the stream that has brought just the reply which this request goes on from."""
        exchange = cache(lambda: trail_of(reading).exchange)

        def is_there(watch: Watch) -> bool:
            events = watch.so_far() if among is None or watch.stream.id in among else []
            return bool(events) and trail_of(watch.reading, events).exchange == exchange()

        self._cut(is_there)

    def _unnamed_attempt(self, call: MarkedCall, wanted: ToolCall) -> Captured | None:
        """Only if just one conversation, which is this capture's, can have asked for it."""
        streamed = list(self._streamed(wanted))
        owners = {watch.stream.id for watch, *_ in streamed}
        owners |= directory_of(self.journal).callers(wanted, self.written)
        if len(owners) != 1 or not owners <= self.written.keys():
            return None
        for watch, _, _, is_whole in streamed[:1]:
            if not is_whole:
                return None
            watch.cut()
        stream = Stream(self.journal, *owners)
        if asked := self.claims.fresh([stream], wanted) or self.claims.doubted(stream, wanted):
            attempt = self.claims.attempt_at(stream, asked.seq, call.function)
            attempt.is_named = False
            return attempt
        return None

    def _streamed(self, wanted: ToolCall) -> Iterator[tuple[Watch, int, ToolCall, bool]]:
        """The like calls in open streams, each with its place and whether its reply is whole."""
        for watch in self._watches():
            reply, *calls = watch.so_far(wanted.name) or [None]
            for at, made in enumerate(calls):
                # Chat Completions gives its count of tokens after the end of the reply.
                is_counted = reply.usage or watch.reading.format != "openai"
                if is_alike(made, wanted):
                    yield watch, at, made, reply.stop != "interrupted" and bool(is_counted)

    def _stream(self, id: str) -> Stream:
        if self.root and self.root.id == id:
            return self.root
        return family.root if (family := self._families.get(id)) else Stream(self.journal, id)

    def _running(self, root: Stream | None) -> Attempt | None:
        """The tool that this code is inside, unless a capture inside it names another session."""
        running = guard.current.get()
        if not (running and blocks.same_log(running.stream.journal, self.journal)):
            return None
        return running if not root or f"{running.stream.id}/".startswith(f"{root.id}/") else None

    def _family(self, root: Stream) -> Family:
        with self._lock:
            family = self._families.setdefault(root.id, Family(root))
            self._families.move_to_end(root.id)
            if len(self._families) > _MOST_FAMILIES:
                self._families.popitem(last=False)
        return family


class _Watching(Turn):
    """It has a mark of its own, so that a loop which goes on with the run need not wait for it."""

    place = workers.WATCHED


class Presence:
    """A capture's marks on its sessions, by which others tell whether it has died.

    A session is marked from `enter` to `leave`, and then for as long as its run is unfinished.
    """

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
