"""`@kernel.tool`, and tying its run to the call that the model made."""

import inspect
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sized
from functools import partial, wraps
from typing import Any, TypeVar, overload

from msgspec.structs import replace

from ..errors import InvalidInput, KernelError
from ..events import CallRef, Record, ToolCall, tag_of
from ..folds.alignment import fingerprint
from ..folds.calls import OpenCall
from ..folds.effects import Effect, comparable
from ..journal.stream import Stream
from ..journal.view import View
from ..runs.equal_calls import effect_at
from ..runs.guard import Attempt
from ..runs.terms import Check, Terms, Tool, declare, is_async, is_repeatable
from ..runs.tools import DirectCall
from .http import active, tool_names, warn, warn_if_missed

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


class Captured(Attempt):
    """Once the program's function has run, a fault in recording cannot change how it ended."""

    # An equal call, if the caller knows of one that the program has lost the result of.
    repeats: CallRef | None = None

    def precedent(self, view: View, call: OpenCall) -> Effect | None:
        earlier = self.repeats and effect_at(view.journal, self.repeats)
        return earlier or super().precedent(view, call)

    def returned(self, value: Any, duration: float) -> Record | None:
        return _or_warn(super().returned, value, duration)

    def raised(self, error: Exception, duration: float) -> Record | None:
        return _or_warn(super().raised, error, duration)


class Unasked(Captured, DirectCall):
    """A tool that the program runs although no stored reply has asked for it.

    It has the `id` of the model's call, if that is in a reply which is still streaming.
    """

    def __init__(
        self, stream: Stream, function: Tool, given: dict[str, Any], id: str | None = None
    ) -> None:
        super().__init__(stream, function, given)
        self._wanted = replace(self._wanted, id=id)


class _Asked(Captured):
    """At a call of the model. If it `was_watched`, nothing has run since its reply came."""

    was_watched = False

    def _verdict(self, call: OpenCall) -> str:
        # The function may have been marked only after the reply was stored.
        is_clear = self.was_watched and call.doubt == "unguarded"
        return super()._verdict(replace(call, doubt=None) if is_clear else call)


class _Unnamed(_Asked):
    """Nobody has said whose session this is, so the program is given nothing out of it."""

    def precedent(self, view: View, call: OpenCall) -> Effect | None:
        earlier = super().precedent(view, call)
        return None if earlier and earlier.state == "succeeded" and not self.repeats else earlier


def _or_warn(store: Callable[..., Record | None], *arguments: Any) -> Record | None:
    try:
        return store(*arguments)
    except KernelError as fault:
        warn(f"A tool's result was not recorded: {type(fault).__name__}: {fault}")
        return None


def is_alike(made: ToolCall, wanted: ToolCall) -> bool:
    """Whether the program's call can be the model's. It may have added arguments of its own."""
    if made.name != wanted.name or not isinstance(made.arguments, dict):
        return False
    given = comparable(wanted.arguments)
    return all(given.get(name) == value for name, value in comparable(made.arguments).items())


class Claims:
    """Pairs the runs of marked tools with the calls of the model, each call with one run."""

    def __init__(self, written: Sized) -> None:
        # The sessions that the capture has recorded in. With none, it has only just begun.
        self._written = written
        self._lock = threading.Lock()
        # By session and seq, the arguments with which each call was really run.
        self._ran_with: OrderedDict[tuple[str, int], int] = OrderedDict()

    def fresh(self, streams: Iterable[Stream], function: Tool, wanted: ToolCall) -> Captured | None:
        """At a call with these arguments that nothing has run yet."""
        for stream, seq, made, call in _last_calls(streams, wanted.name, "reply"):
            is_untried = call and not call.attempts
            if is_untried and is_alike(made, wanted) and self._take(stream, seq, wanted):
                return self._at(_Asked, function, stream, seq)
        return None

    def other(self, streams: Iterable[Stream], function: Tool, wanted: ToolCall) -> Captured | None:
        """At a call that this one repeats, or else at an open one with other arguments.

        A program that has just restarted may have lost the later replies of its run.
        """
        key = fingerprint(wanted)
        calls = [
            (stream, seq, is_alike(made, wanted), call)
            for stream, seq, made, call in _last_calls(
                streams, wanted.name, "reply" if self._written else "user"
            )
            # With other arguments it is another call, such as the same message to another person.
            if self._ran_with.get((stream.id, seq), key) == key
        ]
        once = not is_repeatable(function)
        repeated = ((s, seq) for s, seq, alike, call in calls if alike and (call or once))
        untried = ((s, seq) for s, seq, _, call in calls if call and not call.attempts)
        tried = ((s, seq) for s, seq, _, call in calls if call)
        converted = (pair for pair in untried if self._take(*pair, wanted))
        found = next(repeated, None) or next(converted, None) or next(tried, None)
        return self._at(_Asked, function, *found) if found else None

    def only(self, stream: Stream, function: Tool, wanted: ToolCall) -> Captured | None:
        """In an unnamed session, at a call that has no result and that nothing is running."""
        doubted = None
        for _, seq, made, call in _last_calls([stream], wanted.name, "reply"):
            if call and is_alike(made, wanted):
                if not call.attempts and self._take(stream, seq, wanted):
                    return self._at(_Unnamed, function, stream, seq)
                doubted = doubted if stream.store.is_marked(stream.id, seq) else seq
        return self._at(_Unnamed, function, stream, doubted) if doubted else None

    def known(self, stream: Stream, seq: int, function: Tool, wanted: ToolCall) -> Captured:
        """At the call that the caller has paired it with."""
        self._take(stream, seq, wanted)
        return self._at(_Asked, function, stream, seq)

    def _at(self, kind: type[_Asked], function: Tool, stream: Stream, seq: int) -> Captured:
        attempt = kind(stream, Terms(function, how_to_report="an error result"), seq)
        attempt.was_watched = bool(self._written)
        return attempt

    def _take(self, stream: Stream, seq: int, wanted: ToolCall) -> bool:
        with self._lock:
            if (stream.id, seq) in self._ran_with:
                return False
            self._ran_with[stream.id, seq] = fingerprint(wanted)
            if len(self._ran_with) > _MOST_REMEMBERED:
                self._ran_with.popitem(last=False)
            return True


def _last_calls(
    streams: Iterable[Stream], name: str, since: str
) -> Iterator[tuple[Stream, int, ToolCall, OpenCall | None]]:
    """The model's calls to a tool since the last user turn, or the last event tagged `since`."""
    for stream in streams:
        view, calls = stream.now(), []
        for record in view.backward():
            if tag_of(event := record.event) in ("user", since):
                break
            if isinstance(event, ToolCall) and event.name == name and not event.direct:
                calls.append((stream, record.seq, event, view.call(record.seq)))
        yield from reversed(calls)
