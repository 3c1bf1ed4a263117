"""`@kernel.tool`, and tying its run to the call that the model made."""

import inspect
import json
import threading
from collections.abc import Awaitable, Callable, Iterable
from functools import partial, wraps
from typing import Any, TypeVar, overload

from ..errors import InvalidInput, KernelError
from ..events import Record, ToolCall, tag_of
from ..folds.effects import comparable
from ..journal.stream import Stream
from ..polling import to_its_end
from ..runs import guard
from ..runs.direct_calls import DirectCall
from ..runs.guard import Attempt
from ..runs.terms import Check, Terms, Tool, declare, is_async, is_repeatable
from ..values import plain
from .http import active, tool_names, warn, warn_if_missed
from .sessions import Sessions

_T = TypeVar("_T", bound=Tool)


@overload
def tool(function: _T, /) -> _T: ...
@overload
def tool(
    *, identity: Iterable[str] | None = None, check: Check | None = None
) -> Callable[[_T], _T]: ...
def tool(
    function: Tool | None = None,
    /,
    *,
    identity: Iterable[str] | None = None,
    check: Check | None = None,
) -> Any:
    """Mark a function as a tool: inside a capture it is claimed, timed and run at most once.

    Inside a rerun it answers from the record. `identity` names the arguments that make two calls
    equal. `check` is given the `PendingCall` of an uncertain call, and returns its output or
    raises `NotFound` if it did not happen. The loop and the adapters honour both.
    """
    if function is None:
        return partial(tool, identity=identity, check=check)
    if not inspect.isroutine(function):
        raise InvalidInput("Put @kernel.tool on a def or an async def, below other decorators.")

    @wraps(function)
    def plain(*given: Any, **named: Any) -> Any:
        if (handler := active()) is None:
            warn_if_missed(f"The call to {function.__name__}")
            return function(*given, **named)
        return handler.tool(
            plain, _by_name(function, given, named), lambda: function(*given, **named)
        )

    @wraps(function)
    async def awaited(*given: Any, **named: Any) -> Any:
        if (handler := active()) is None:
            warn_if_missed(f"The call to {function.__name__}")
            return await function(*given, **named)
        arguments = _by_name(function, given, named)
        return await handler.atool(awaited, arguments, lambda: function(*given, **named))

    tool_names.add(function.__name__)
    declare(marked := awaited if is_async(function) else plain, identity, check)
    return marked


def _by_name(function: Tool, given: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Any]:
    """The arguments that were passed, less `self`."""
    try:
        bound = inspect.signature(function).bind_partial(*given).arguments
    except TypeError:
        bound = {"args": given}  # The function raises its own error when it is run.
    return {name: value for name, value in bound.items() if name not in ("self", "cls")} | named


_MOST_REMEMBERED = 4096


class _Forgiving(Attempt):
    """Once the program's function has run, a fault in recording cannot change how it ended."""

    def returned(self, value: Any, duration: float) -> Record | None:
        return _or_warn(super().returned, value, duration)

    def raised(self, error: Exception, duration: float) -> Record | None:
        return _or_warn(super().raised, error, duration)


class _Unasked(_Forgiving, DirectCall):
    """A tool that the program runs although the model did not ask for it."""


def _or_warn(store: Callable[..., Record | None], *arguments: Any) -> Record | None:
    try:
        return store(*arguments)
    except KernelError as fault:
        warn(f"A tool's result was not recorded: {type(fault).__name__}: {fault}")
        return None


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
        self._given: set[tuple[str, int]] = set()

    def call(self, function: Tool, arguments: dict[str, Any], run: Callable[[], Any]) -> Any:
        attempt = self._attempt(function, arguments)
        return attempt.run(run).give() if attempt else run()

    async def acall(
        self, function: Tool, arguments: dict[str, Any], run: Callable[[], Awaitable[Any]]
    ) -> Any:
        async def tool() -> Any:
            return await run()

        attempt = await to_its_end(self._attempt, function, arguments)
        return (await attempt.arun(tool)).give() if attempt else await run()

    def _attempt(self, function: Tool, arguments: dict[str, Any]) -> Attempt | None:
        """At the model's call, or else at a direct call. None if no session is known."""
        running = guard.current.get()
        if running and running.name == function.__name__:
            return None  # The kernel's own loop has claimed it.
        wanted = ToolCall(function.__name__, plain(arguments, lenient=True))
        digest = hash(json.dumps(comparable(wanted.arguments), sort_keys=True))
        repeatable = is_repeatable(function)
        with self._lock:
            asked = self._asked(wanted, digest, repeatable, running)
            if not asked and self._cut():
                asked = self._asked(wanted, digest, repeatable, running)
            if not asked:
                home = running.stream if running else self._sessions.latest()
                return _Unasked(home, function, arguments) if home else None
            stream, seq = asked
            self._sessions.resume(stream)
            if stream.now().call(seq):
                self._ran_with[stream.id, seq] = digest
                self._given.add((stream.id, seq))
            if len(self._ran_with) > _MOST_REMEMBERED:
                self._given.discard(oldest := next(iter(self._ran_with)))
                del self._ran_with[oldest]
            return _Forgiving(stream, Terms(function, how_to_report="an error result"), seq)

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
            # A program that has only just started may have lost the run's later replies.
            ends = ("user", "reply") if self._sessions.written else ("user",)
            for seq, made in _last_calls(view.backward(), wanted.name, ends):
                # The program may add arguments of its own, or convert the model's.
                alike = isinstance(made.arguments, dict) and all(
                    name in given and given[name] == value for name, value in made.arguments.items()
                )
                if self._ran_with.get((one.stream.id, seq), digest) != digest:
                    continue  # Such as the same message, which the program sends to another user.
                if not (alike or recent):
                    continue
                call = view.call(seq)
                untouched = call and not call.attempts and (one.stream.id, seq) not in self._given
                if untouched and alike:
                    return one.stream, seq
                if not untouched and one.stream.id in self._streaming():
                    continue  # The reply that is coming may ask for the same again.
                repeats = alike and (call or not repeatable)
                if (rank := 3 if repeats else 2 if untouched else 1 if call else 0) > best:
                    best, found = rank, (one.stream, seq)
        return found


def _last_calls(
    newest_first: Iterable[Record], name: str, ends: tuple[str, ...]
) -> list[tuple[int, ToolCall]]:
    calls: list[tuple[int, ToolCall]] = []
    for record in newest_first:
        if tag_of(event := record.event) in ends:
            break
        if isinstance(event, ToolCall) and event.name == name and not event.direct:
            calls.insert(0, (record.seq, event))
    return calls
