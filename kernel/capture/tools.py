"""`@kernel.tool`, and tying its run to the call that the model made."""

import inspect
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial, wraps
from typing import Any, NamedTuple, TypeVar, overload

from msgspec.structs import replace

from ..errors import InvalidInput
from ..events import CallRef, Record, ToolCall, tag_of
from ..folds.alignment import fingerprint
from ..folds.calls import OpenCall
from ..folds.effects import Effect, comparable
from ..journal.stream import Stream
from ..journal.view import View
from ..polling import to_its_end
from ..runs import guard
from ..runs.equal_calls import effect_at
from ..runs.guard import Attempt
from ..runs.outcomes import Outcome
from ..runs.terms import Check, Terms, Tool, declare, is_async, is_repeatable
from ..runs.tools import DirectCall
from ..values import plain
from .http import active, never_raising, tool_names, warn_if_missed

_T = TypeVar("_T", bound=Tool)
_MOST_REMEMBERED = 4096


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
    def called(*given: Any, **named: Any) -> Any:
        with (call := MarkedCall(called, partial(function, *given, **named))).handled():
            return call.run()

    @wraps(function)
    async def awaited(*given: Any, **named: Any) -> Any:
        with (call := MarkedCall(awaited, partial(function, *given, **named))).handled():
            return await call.arun()

    tool_names.add(function.__name__)
    declare(marked := awaited if is_async(function) else called, identity, check)
    return marked


class MarkedCall:
    """One call of a `@kernel.tool`. Unless its handler sets one of these, the function just runs.

    `recorded` is an outcome to give in place of running it. `find` looks for the guard's attempt
    at it, and may wait for the log. Afterwards, `value` is what it returned.
    """

    def __init__(self, function: Tool, bound: "partial[Any]") -> None:
        self.function, self.name, self._bound = function, function.__name__, bound
        self.recorded: Outcome | None = None
        self.find: Callable[[MarkedCall], Attempt | None] | None = None
        self.value: Any = None

    @property
    def arguments(self) -> dict[str, Any]:
        """Those that were passed, by name, less `self`."""
        given = self._bound.args
        try:
            named = inspect.signature(self.function).bind_partial(*given).arguments
        except TypeError:
            named = {"args": given}  # The function raises its own error when it is run.
        return {k: v for k, v in named.items() if k not in ("self", "cls")} | self._bound.keywords

    @cached_property
    def made(self) -> ToolCall:
        return ToolCall(self.name, plain(self.arguments, lenient=True), direct=True)

    @property
    def is_claimed(self) -> bool:
        """Whether the kernel's own loop, or an adapter, has taken it through the guard already."""
        running = guard.current.get()
        return running is not None and running.name == self.name

    def handled(self) -> AbstractContextManager[None]:
        if handler := active():
            return handler.tool(self)
        warn_if_missed(f"The call to {self.name}")
        return nullcontext()

    def run(self) -> Any:
        attempt = self.find(self) if self.find else None
        give = self.recorded.give if self.recorded else self._bound
        self.value = attempt.run(give).give() if attempt else give()
        return self.value

    async def arun(self) -> Any:
        async def give() -> Any:
            return self.recorded.give() if self.recorded else await self._bound()

        attempt = await to_its_end(self.find, self) if self.find else None
        self.value = (await attempt.arun(give)).give() if attempt else await give()
        return self.value


class Captured(Attempt):
    """The guard's attempt at a marked tool."""

    # An equal call, if the caller knows of one that the program has lost the result of.
    repeats: CallRef | None = None
    # False if nobody has said whose session this is. The program is then given nothing out of it.
    is_named = True
    # Whether the capture has seen all that ran since the model asked for the call.
    was_watched = False

    def precedent(self, view: View, call: OpenCall) -> Effect | None:
        earlier = self.repeats and effect_at(view.journal, self.repeats)
        earlier = earlier or super().precedent(view, call)
        may_be_given = self.is_named or self.repeats
        return None if earlier and earlier.state == "succeeded" and not may_be_given else earlier

    def _verdict(self, call: OpenCall) -> str:
        # The function may have been marked only after the reply was stored.
        is_clear = self.was_watched and call.doubt == "unguarded"
        return super()._verdict(replace(call, doubt=None) if is_clear else call)

    def returned(self, value: Any, duration: float) -> Record | None:
        """The function has run, so a fault in recording must not change how it ended."""
        with never_raising("A tool's result"):
            return super().returned(value, duration)
        return None

    def raised(self, error: Exception, duration: float) -> Record | None:
        with never_raising("A tool's result"):
            return super().raised(error, duration)
        return None


class Unasked(Captured, DirectCall):
    """A tool that the program runs although no stored reply has asked for it.

    It has the `id` of the model's call, if that is in a reply which is still streaming.
    """

    def __init__(self, stream: Stream, call: MarkedCall, id: str | None = None) -> None:
        super().__init__(stream, call.function, call.arguments)
        self._wanted = replace(self._wanted, id=id)


def is_alike(made: ToolCall, wanted: ToolCall) -> bool:
    """Whether the program's call can be the model's. It may have added arguments of its own."""
    if made.name != wanted.name or not isinstance(made.arguments, dict):
        return False
    given = comparable(wanted.arguments)
    return all(given.get(name) == value for name, value in comparable(made.arguments).items())


class _Asked(NamedTuple):
    """A call of the model. It is `open` until it has a result, and may be `alike` the program's."""

    stream: Stream
    seq: int
    open: OpenCall | None
    alike: bool

    @property
    def is_untried(self) -> bool:
        return self.open is not None and not self.open.attempts


class Claims:
    """Pairs the runs of marked tools with the calls of the model, each call with one run.

    `written` has the sessions that the capture has recorded in. With none, it has only just begun.
    """

    def __init__(self, written: Sized) -> None:
        self._written, self._lock = written, threading.Lock()
        # By session and seq, a fingerprint of the arguments with which each call was really run.
        self._ran_with: OrderedDict[tuple[str, int], int] = OrderedDict()

    def fresh(self, streams: Iterable[Stream], wanted: ToolCall) -> _Asked | None:
        """A call with these arguments that nothing has run yet."""
        return self._first_untried((c for c in _last_calls(streams, wanted) if c.alike), wanted)

    def other(self, streams: Iterable[Stream], wanted: ToolCall, function: Tool) -> _Asked | None:
        """A call that this one repeats, or else an open one whose arguments the program changed."""
        key, once = fingerprint(wanted), not is_repeatable(function)
        calls = [
            call
            # A program that has just restarted may have lost the later replies of its run.
            for call in _last_calls(streams, wanted, since="reply" if self._written else "user")
            # With other arguments it is another call, such as the same message to another person.
            if self._ran_with.get((call.stream.id, call.seq), key) == key
        ]
        repeated = (call for call in calls if call.alike and (call.open or once))
        tried = (call for call in calls if call.open)
        return next(repeated, None) or self._first_untried(calls, wanted) or next(tried, None)

    def doubted(self, stream: Stream, wanted: ToolCall) -> _Asked | None:
        """A call with these arguments that has no result, and that nothing is running."""
        calls = [call for call in _last_calls([stream], wanted) if call.open and call.alike]
        return next((c for c in calls[::-1] if not stream.store.is_marked(stream.id, c.seq)), None)

    def attempt_at(self, stream: Stream, seq: int, function: Tool) -> Captured:
        attempt = Captured(stream, Terms(function, how_to_report="an error result"), seq)
        attempt.was_watched = bool(self._written)
        return attempt

    def take(self, stream: Stream, seq: int, wanted: ToolCall) -> bool:
        """Pair the call at `seq` with this run. False if another run has it."""
        with self._lock:
            if (stream.id, seq) in self._ran_with:
                return False
            self._ran_with[stream.id, seq] = fingerprint(wanted)
            if len(self._ran_with) > _MOST_REMEMBERED:
                self._ran_with.popitem(last=False)
            return True

    def _first_untried(self, calls: Iterable[_Asked], wanted: ToolCall) -> _Asked | None:
        return next((c for c in calls if c.is_untried and self.take(c.stream, c.seq, wanted)), None)


def _last_calls(
    streams: Iterable[Stream], wanted: ToolCall, since: str = "reply"
) -> Iterator[_Asked]:
    """The model's calls to a tool since the last user turn, or the last event tagged `since`."""
    for stream in streams:
        view, calls = stream.now(), []
        for record in view.backward():
            if tag_of(made := record.event) in ("user", since):
                break
            if isinstance(made, ToolCall) and made.name == wanted.name and not made.direct:
                seq = record.seq
                calls.append(_Asked(stream, seq, view.call(seq), is_alike(made, wanted)))
        yield from reversed(calls)
