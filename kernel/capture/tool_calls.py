"""Tying the run of a `@kernel.tool` to the call that the model made."""

import threading
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

from ..errors import KernelError, OpenCalls, ToolFailed, UncertainCall
from ..events import Record, ToolCall, ToolResult, tag_of
from ..formats.returned import value_of
from ..journal.stream import Stream
from ..tools import attempts, direct, guard
from ..tools.attempts import Attempt, Tool, to_its_end
from ..values import plain
from .hook import warn
from .sessions import Sessions


class _Trial:
    """How the program's function ended, so that a fault in recording cannot change that."""

    begun = False
    value: Any = None
    error: BaseException | None = None

    @contextmanager
    def running(self) -> Iterator[None]:
        self.begun = True
        try:
            yield
        except BaseException as error:
            self.error = error
            raise

    @contextmanager
    def recording(self) -> Iterator[ExitStack]:
        try:
            with ExitStack() as marks:
                yield marks
        except KernelError as fault:
            # These say that the call must not run.
            if fault is self.error or isinstance(fault, UncertainCall | OpenCalls | ToolFailed):
                raise
            warn(f"A tool's call was not recorded: {type(fault).__name__}: {fault}")

    def outcome(self) -> Any:
        if self.error:
            raise self.error
        return self.value


class ToolRecorder:
    """`cut` stores the streams that the program has left, whose calls it may now be running."""

    def __init__(self, sessions: Sessions, cut: Callable[[], bool]) -> None:
        self._sessions, self._cut, self._lock = sessions, cut, threading.Lock()

    def call(self, function: Tool, arguments: dict[str, Any], run: Callable[[], Any]) -> Any:
        trial = _Trial()

        @wraps(function)
        def body(**_: Any) -> Any:
            with trial.running():
                trial.value = run()
            return trial.value

        with trial.recording() as marks:
            match self._claim(function, arguments, marks):
                case Attempt() as attempt:
                    attempts.run(attempt, body, {})
                case Stream() as stream:
                    return direct.call(stream, body, arguments)
                case Record() as result:
                    return _recorded(result)
        return trial.outcome() if trial.begun else run()

    async def acall(
        self, function: Tool, arguments: dict[str, Any], run: Callable[[], Awaitable[Any]]
    ) -> Any:
        trial = _Trial()

        @wraps(function)
        async def body(**_: Any) -> Any:
            with trial.running():
                trial.value = await run()
            return trial.value

        with trial.recording() as marks:
            match await to_its_end(self._claim, function, arguments, marks):
                case Attempt() as attempt:
                    await attempts.arun(attempt, body, {})
                case Stream() as stream:
                    return await direct.call(stream, body, arguments)
                case Record() as result:
                    return _recorded(result)
        return trial.outcome() if trial.begun else await run()

    def _claim(
        self, function: Tool, arguments: dict[str, Any], marks: ExitStack
    ) -> Attempt | Record | Stream | None:
        """The claim on the model's call, or its result, or else a session for a direct call."""
        running = attempts.current.get()
        if running and running.name == function.__name__:
            return None  # The kernel's own loop has claimed it.
        with self._lock:
            asked = self._asked(function, arguments, running)
            if not asked and self._cut():
                asked = self._asked(function, arguments, running)
            if not asked:
                return running.stream if running else self._sessions.latest()
            stream, seq = asked
            repeatable = attempts.is_repeatable(function) and guard.alone_with(stream, seq, marks)
            return guard.admit(stream, seq, guard.Terms(repeatable), "an error result")

    def _asked(
        self, function: Tool, arguments: dict[str, Any], running: Attempt | None
    ) -> tuple[Stream, int] | None:
        """Which call the model made for this. An unclaimed one with these arguments fits best."""
        wanted = ToolCall(function.__name__, plain(arguments, lenient=True))
        best, found = 0, None
        for one in self._sessions.recent():
            if running and not one.began_in(running):
                continue
            view = one.stream.now()
            given = getattr(one.stream.encode([wanted])[0][0], "arguments", {})
            for seq, made in _last_calls(view.backward(), wanted.name):
                # The program may add arguments of its own, or convert the model's.
                alike = isinstance(made.arguments, dict) and all(
                    name in given and given[name] == value for name, value in made.arguments.items()
                )
                untouched = (call := view.call(seq)) and not call.attempts
                if untouched and alike:
                    return one.stream, seq
                repeats = alike and (call or not attempts.is_repeatable(function))
                if (rank := 3 if repeats else 2 if untouched else 1 if call else 0) > best:
                    best, found = rank, (one.stream, seq)
        return found


def _last_calls(newest_first: Iterable[Record], name: str) -> list[tuple[int, ToolCall]]:
    calls: list[tuple[int, ToolCall]] = []
    for record in newest_first:
        if tag_of(event := record.event) in ("user", "reply"):
            break
        if isinstance(event, ToolCall) and event.name == name and not event.direct:
            calls.insert(0, (record.seq, event))
    return calls


def _recorded(record: Record) -> Any:
    if isinstance(result := record.event, ToolResult) and result.error is None:
        return value_of(result)
    why = getattr(result, "error", "its result is no longer in the log")
    raise ToolFailed(
        f'The call that event {record.seq} of session "{record.session}" answers has ended: {why}',
        session=record.session,
        seq=getattr(result, "call", None) or record.seq,
    )
