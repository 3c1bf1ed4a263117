"""Tying the run of a `@kernel.tool` to the call that the model made."""

import json
import threading
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

from ..errors import Conflict, KernelError, OpenCalls, ToolFailed, UncertainCall
from ..events import Record, ToolCall, tag_of
from ..journal.stream import Stream
from ..tools import attempts, direct, guard
from ..tools.attempts import Attempt, Outcome, Tool, to_its_end
from ..values import plain
from .handling import warn
from .sessions import Sessions

# These say that a call must not run. Any other error is a fault in recording it.
_REFUSALS = (Conflict, OpenCalls, ToolFailed, UncertainCall)
_MOST_REMEMBERED = 4096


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
            if fault is self.error or isinstance(fault, _REFUSALS):
                raise
            warn(f"A tool's call was not recorded: {type(fault).__name__}: {fault}")

    def outcome(self) -> Any:
        if self.error:
            raise self.error
        return self.value


class ToolRecorder:
    """`cut` stores each whole reply that is still in an open stream, so that its calls are known.

    A tool that runs before the reply has all come is a direct call. `streaming` gives the ids of
    the sessions whose next reply is coming.
    """

    def __init__(
        self, sessions: Sessions, cut: Callable[[], bool], streaming: Callable[[], set[str]]
    ) -> None:
        self._streaming = streaming
        self._sessions, self._cut, self._lock = sessions, cut, threading.Lock()
        # By session and seq, a hash of the arguments with which each claimed call was really run.
        self._ran_with: dict[tuple[str, int], int] = {}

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
                case Outcome() as recorded:
                    return recorded.give()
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
                case Outcome() as recorded:
                    return recorded.give()
        return trial.outcome() if trial.begun else await run()

    def _claim(
        self, function: Tool, arguments: dict[str, Any], marks: ExitStack
    ) -> Attempt | Outcome | Stream | None:
        """The claim on the model's call, or its result, or else a session for a direct call."""
        running = attempts.current.get()
        if running and running.name == function.__name__:
            return None  # The kernel's own loop has claimed it.
        wanted = ToolCall(function.__name__, plain(arguments, lenient=True))
        digest = hash(json.dumps(direct.comparable(wanted.arguments), sort_keys=True))
        repeatable = attempts.is_repeatable(function)
        with self._lock:
            asked = self._asked(wanted, digest, repeatable, running)
            if not asked and self._cut():
                asked = self._asked(wanted, digest, repeatable, running)
            if not asked:
                return running.stream if running else self._sessions.latest()
            stream, seq = asked
            self._sessions.resume(stream)
            admitted = guard.admit(stream, seq, guard.Terms(repeatable), marks, "an error result")
            if not isinstance(admitted, Attempt):
                return direct.recorded(stream, seq, admitted)
            self._ran_with[stream.id, seq] = digest
            if len(self._ran_with) > _MOST_REMEMBERED:
                del self._ran_with[next(iter(self._ran_with))]
            return admitted

    def _asked(
        self, wanted: ToolCall, digest: int, repeatable: bool, running: Attempt | None
    ) -> tuple[Stream, int] | None:
        """Which call the model made for this one.

        Best is an unclaimed call with these arguments, then one that this repeats, then any open
        call to the tool. Of a session that the last process left, only the first two count.
        """
        best, found, recent = 0, None, self._sessions.recent()
        for one in recent or self._sessions.left_by_last_process():
            if running and not one.began_in(running):
                continue
            view = one.stream.now()
            given = getattr(one.stream.encode([wanted])[0][0], "arguments", {})
            for seq, made in _last_calls(view.backward(), wanted.name):
                # The program may add arguments of its own, or convert the model's.
                alike = isinstance(made.arguments, dict) and all(
                    name in given and given[name] == value for name, value in made.arguments.items()
                )
                if self._ran_with.get((one.stream.id, seq), digest) != digest:
                    continue  # Such as the same message, which the program sends to another user.
                if not (alike or recent):
                    continue
                untouched = (call := view.call(seq)) and not call.attempts
                if untouched and alike:
                    return one.stream, seq
                if not untouched and one.stream.id in self._streaming():
                    continue  # The reply that is coming may ask for the same again.
                repeats = alike and (call or not repeatable)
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
