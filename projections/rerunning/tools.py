"""Answering each tool from the record, by its name, its arguments and its occurrence."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import islice
from typing import Any

from msgspec.structs import replace

from kernel.errors import ToolFailed
from kernel.events import ToolCall, ToolResult
from kernel.journal.stream import Stream
from kernel.runs import guard, outcomes
from kernel.runs.outcomes import Outcome
from kernel.runs.terms import Tool
from kernel.store.codec import unshared
from kernel.values import plain

from . import answering
from .comparing import Mismatch, described, diff
from .progress import Progress
from .recording import RecordedCall

_NOT_RUN = ToolResult(error="This call was never recorded, so it was not run.", error_type="NotRun")
# The name of the live `@kernel.tool` that the running code is inside.
_running: ContextVar[str | None] = ContextVar("kernel_live_tool", default=None)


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

    def claimed(self, stream: Stream, seq: int, tool: Tool | None) -> Outcome | None:
        """Record the outcome of a call that the guard has claimed. None if its tool is to run."""
        record = stream.record(seq)
        made = record and record.event
        assert isinstance(made, ToolCall)
        call = self._take(made, exact=True)
        if made.name in self._progress.live_tools:
            self._live.append((stream, seq, call))
            return None
        result = call.result or _NOT_RUN
        id = made.id if result.id else None
        answered = replace(result, call=seq, id=id, late=False, origin=None)
        if call.wrote:
            stream.append(*call.wrote)
        written = unshared(outcomes.finish(stream, answered))
        if result.error is None:
            return Outcome(written, answering.value(result, tool))
        error = answering.exception(call, result)
        if tool is None and call.fatal:
            raise error  # A framework would show the model an error that had ended the run.
        return Outcome(written, error=error)

    def marked(self, tool: Tool, arguments: dict[str, Any]) -> tuple[Any] | None:
        """What a `@kernel.tool` returned, or else raise what it raised. None if it is to run."""
        if (running := guard.current.get()) and running.name == tool.__name__:
            return None  # The guard has let it through.
        made = ToolCall(tool.__name__, plain(arguments, lenient=True), direct=True)
        call = self._take(made, exact=False)
        if made.name in self._progress.live_tools:
            return None
        if (result := call.result or _NOT_RUN).error is not None:
            raise answering.exception(call, result)
        return (answering.value(result, tool),)

    @contextmanager
    def running(self, tool: Tool) -> Iterator[list[Any]]:
        """Around a live `@kernel.tool`. What it returns is put in the list."""
        name, returned = tool.__name__, list[Any]()
        claimed = (attempt := guard.current.get()) and attempt.name == name
        events = [] if claimed else self._progress.events
        token = _running.set(name)
        try:
            yield returned
            events.append(outcomes.returned(0, name, returned[0], None))
        except Exception as error:
            events.append(outcomes.raised(0, name, error, None))
            raise
        finally:
            _running.reset(token)

    def _take(self, made: ToolCall, *, exact: bool) -> RecordedCall:
        """The recorded call that this one repeats, or one with no result if there is none."""
        progress = self._progress
        with progress.lock:
            progress.require_going()
            live, due = made.name in progress.live_tools, self._due(made.name)
            call = self._like(made, [c for c in due if not c.used], exact)
            if call is None and progress.first:
                named = [c for c in self._calls if c.made.name == made.name]
                call = self._like(made, sorted(named, key=lambda c: c.used), exact)
            elif call is None and not (live and (_running.get() or guard.current.get())):
                self._report(made, due, exact)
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

    def _due(self, name: str) -> list[RecordedCall]:
        """The calls that the model has asked for, the latest reply's first; then the program's."""
        asked = (c for step in reversed(self._progress.taken) for c in (*step.early, *step.calls))
        direct = (call for call in self._calls if call.made.direct)
        return [call for call in (*asked, *direct) if call.made.name == name]

    def _like(self, made: ToolCall, calls: list[RecordedCall], exact: bool) -> RecordedCall | None:
        def alike(call: RecordedCall, loosely: bool) -> bool:
            was = call.made.arguments or {}
            now = _as_asked(was, made.arguments) if loosely else made.arguments or {}
            return not self._progress.comparer.values("", {"of": was}, {"of": now})

        found = next((call for call in calls if alike(call, False)), None)
        loose = (call for call in calls if not (exact or call.made.direct) and alike(call, True))
        return found or next(loose, None)

    def _report(self, made: ToolCall, due: list[RecordedCall], exact: bool) -> None:
        progress = self._progress
        again = self._like(made, due[:1], exact)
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
