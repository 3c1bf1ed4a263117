"""Answering each tool from the record, by its name, its arguments and its occurrence."""

import ast
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from itertools import chain, islice
from typing import Any, cast

from msgspec.structs import replace

from kernel.capture.http import last_place
from kernel.errors import ToolFailed
from kernel.events import Failure, ToolCall, ToolResult
from kernel.formats.payloads import obj
from kernel.formats.tool_media import value_of
from kernel.journal.stream import Stream
from kernel.runs import guard, outcomes
from kernel.runs.outcomes import Outcome
from kernel.runs.terms import Tool, as_returned
from kernel.store.codec import unshared
from kernel.values import copied, plain

from .compare import Mismatch, described, diff
from .progress import Progress
from .recording import RecordedCall

_NOT_RUN = ToolResult(error="This call was never recorded, so it was not run.", error_type="NotRun")
# The `@kernel.tool` that the running code is inside.
_marked: ContextVar[Tool | None] = ContextVar("kernel_marked_tool", default=None)


class RecordedTools:
    def __init__(self, progress: Progress) -> None:
        self._progress, self._calls = progress, progress.recording.calls
        # The calls that were let through the guard to really run, each with its recorded one.
        self._live: list[tuple[Stream, int, RecordedCall]] = []

    def ran(self) -> Iterator[tuple[RecordedCall, ToolResult]]:
        """The new results of the calls that the guard let through."""
        for stream, seq, call in self._live:
            results = (record.event for record in stream.read(seq))
            own = (r for r in results if isinstance(r, ToolResult) and r.call == seq)
            yield from ((call, result) for result in islice(own, 1))

    def may_differ(self, session: str) -> set[int]:
        """The seqs of the calls to live tools, less those that ended in the same error again."""
        live = (c for c in self._calls if c.made.name in self._progress.live_tools)
        same = [call for call, new in self.ran() if call.result and call.result.error == new.error]
        return {call.seq for call in live if call.session == session and call not in same}

    def is_inside_live(self) -> bool:
        """Whether the running code is inside a live tool that is marked or guarded."""
        marked, attempt = _marked.get(), guard.current.get()
        names = marked and marked.__name__, attempt and attempt.name
        return any(name in self._progress.live_tools for name in names)

    def claimed(self, stream: Stream, seq: int, tool: Tool | None) -> Outcome | None:
        """Record the outcome of a call that the guard has claimed. None if its tool is to run."""
        if tool and tool is _marked.get():
            return None  # `marked` has answered it, and the guard only writes that down.
        record = stream.record(seq)
        made = record and record.event
        assert isinstance(made, ToolCall)
        call = self._take(made, exact=True)
        if made.name in self._progress.live_tools:
            self._live.append((stream, seq, call))
            return None
        result = call.result or _NOT_RUN
        id = made.id if result.id else None
        answered = replace(result, call=seq, id=id, late=False, origin=None, repeats=None)
        if call.wrote:
            stream.append(*call.wrote)
        written = unshared(outcomes.finish(stream, answered))
        outcome = replace(outcome_of(call, tool), record=written)
        if outcome.error and tool is None and call.fatal:
            raise outcome.error  # A framework would show the model an error that had ended the run.
        return outcome

    @contextmanager
    def marked(self, tool: Tool, arguments: dict[str, Any]) -> Iterator[list[Outcome]]:
        """Around a `@kernel.tool`. The list has its recorded outcome.

        For a live tool it is empty, and the caller adds what that returns.
        """
        name, events = tool.__name__, self._progress.events
        made = ToolCall(name, plain(arguments, lenient=True), direct=True)
        call, live = self._take(made, exact=False), name in self._progress.live_tools
        ended = [] if live else [outcome_of(call, tool)]
        token = _marked.set(tool)
        try:
            yield ended
            events += [outcomes.returned(0, name, ended[0].value, None)] if live else []
        except Exception as error:
            events += [outcomes.raised(0, name, error, None)] if live else []
            raise
        finally:
            _marked.reset(token)

    def _take(self, made: ToolCall, *, exact: bool) -> RecordedCall:
        """The recorded call that this one repeats, or one with no result if there is none."""
        progress = self._progress
        with progress.lock:
            progress.require_going()
            live, due = made.name in progress.live_tools, self._due(made.name)
            call = self.like(made, [c for c in due if not c.used], exact)
            if call is None and progress.first:
                named = [c for c in self._calls if c.made.name == made.name]
                call = self.like(made, sorted(named, key=lambda c: c.used), exact)
            elif call is None and not (live and self.is_inside_live()):
                self._report(made, list(self._due(made.name)), exact)
            if made.direct and (call.made.direct if call else exact):
                progress.events.append(made)
            if call:
                call.used = True
            if call and call.result is None and not live:
                found = Mismatch("no result", diff(described([call.made]), ""))
                progress.differs(call.session, call.seq, found)
            if not live:
                progress.events.append((call and call.result) or _NOT_RUN)
            return call or RecordedCall(*progress.end, made)

    def _due(self, name: str) -> Iterator[RecordedCall]:
        """The calls that the model has asked for, the latest reply's first; then the program's.

        Concurrent agents may make equal calls with different results, so a task's own come first.
        """
        taken, places = self._progress.taken, last_place.get(())
        own = (step for step in reversed(taken) if step.place in places)
        others = (step for step in reversed(taken) if step.place not in places)
        asked = (call for step in chain(own, others) for call in (*step.early, *step.calls))
        direct = (call for call in self._calls if call.made.direct)
        return (call for call in chain(asked, direct) if call.made.name == name)

    def like(self, made: ToolCall, calls: list[RecordedCall], exact: bool) -> RecordedCall | None:
        def alike(call: RecordedCall, loosely: bool) -> bool:
            was = call.made.arguments or {}
            now = _as_asked(was, made.arguments) if loosely else made.arguments or {}
            return not self._progress.comparer.values("", {"of": was}, {"of": now})

        found = next((call for call in calls if alike(call, False)), None)
        loose = (call for call in calls if not (exact or call.made.direct) and alike(call, True))
        return found or next(loose, None)

    def _report(self, made: ToolCall, due: list[RecordedCall], exact: bool) -> None:
        progress = self._progress
        again = self.like(made, due[:1], exact)
        if again and not again.made.direct and again.result and again.result.error is not None:
            # A capture, too, tells a program that tries again that the call has ended.
            raise ToolFailed(again.result.error, session=again.session, seq=again.seq)
        if call := next((call for call in due if not call.used), None):
            found = diff(described([call.made]), described([made]))
            progress.differs(call.session, call.seq, Mismatch("arguments", found))
        else:
            progress.extra(diff("", described([made])))


def _as_asked(asked: Any, given: Any) -> Any:
    """What a program passed, less what it added to the model's arguments or converted in them."""
    if isinstance(asked, dict) and isinstance(given, dict):
        if asked and asked.keys().isdisjoint(given):
            given = next((item for item in given.values() if isinstance(item, dict)), given)
        return {name: _as_asked(asked[name], given[name]) for name in asked if name in given}
    if isinstance(asked, list) and isinstance(given, list) and len(asked) == len(given):
        return list(map(_as_asked, asked, given))
    return asked if str(asked) == str(given) else given


def outcome_of(call: RecordedCall, tool: Tool | None) -> Outcome:
    result = call.result or _NOT_RUN
    if result.error is None:
        return Outcome(None, _value(result, tool))
    return Outcome(None, error=_exception(call, result))


def _value(result: ToolResult, tool: Tool | None) -> Any:
    """What the tool returned, as the type that it says it returns."""
    given = copied(value_of(result))
    if tool is None:
        return given
    with suppress(ValueError):
        return as_returned(tool, given)
    # A result that was recorded from a message is the text that the program made of it.
    for read in (json.loads, ast.literal_eval) if isinstance(given, str) else ():
        with suppress(ValueError, SyntaxError):
            return as_returned(tool, read(given))
    if obj(given).keys() == {"result"}:
        with suppress(ValueError):
            return as_returned(tool, given["result"])
    return given


def _exception(call: RecordedCall, result: ToolResult) -> Exception:
    """Of the recorded class, if that is imported, and with the recorded message."""
    message = message_of(result)
    named = [kind for kind in _kinds(Exception) if kind.__name__ == result.error_type]
    # Of classes with one name, the traceback ends with the right one's module.
    named.sort(key=lambda k: f"\n{k.__module__}.{k.__qualname__}" not in (result.traceback or ""))
    for kind in named[:1]:
        # Its own constructor may want arguments that were not recorded.
        with suppress(Exception):
            error = kind.__new__(kind)
            error.args = (ast.literal_eval(message),) if issubclass(kind, KeyError) else (message,)
            if str(error) == message:
                return error
        with suppress(Exception):
            worded: Any = type(kind.__name__, (kind,), {"__str__": lambda _: message})
            return cast(Exception, worded.__new__(worded))
    return ToolFailed(message, session=call.session, seq=call.seq)


def message_of(ended: Failure | ToolResult) -> str:
    text = ended.error or ""
    return "" if text == ended.error_type else text.removeprefix(f"{ended.error_type}: ")


def _kinds(base: type[Exception]) -> Iterator[type[Exception]]:
    yield base
    for kind in type.__subclasses__(base):
        yield from _kinds(kind)
