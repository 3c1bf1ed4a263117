"""Giving a program what was recorded: a step as an HTTP response, and a result as a value.

A rerun and a resumption both do that.
"""

import ast
import json
import re
import sys
import threading
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any, NoReturn, cast

from kernel.capture.http import MadeResponse, ModelCall, last_place
from kernel.errors import KernelError, ToolFailed
from kernel.events import Failure, Reply, ToolResult
from kernel.formats.payloads import obj
from kernel.formats.providers import response
from kernel.formats.streams import EVENT_STREAM, JSON, body
from kernel.formats.tool_media import value_of
from kernel.runs.outcomes import Outcome
from kernel.runs.terms import Tool, as_returned
from kernel.values import copied

from .compare import Comparer, RequestReader, SentRequest, request_of
from .recording import RecordedCall, RecordedStep, Recording

NOT_RUN = ToolResult(error="This call was never recorded, so it was not run.", error_type="NotRun")
_NO_RETRY, _RETRY_AT_ONCE = {"x-should-retry": "false"}, {"retry-after-ms": "1"}


class Playback:
    """A recording, and the steps of it that the program has `taken` again.

    Once it has `stopped`, that error refuses every further step. Hold `lock` to change it.
    """

    def __init__(
        self, recording: Recording, comparer: Comparer, live_tools: Collection[str]
    ) -> None:
        self.recording, self.comparer, self.live_tools = recording, comparer, live_tools
        self.lock, self.reader = threading.RLock(), RequestReader()
        self.taken: list[RecordedStep] = []
        self.stopped: KernelError | None = None
        self._outlines: dict[Comparer, dict[int, list[RecordedStep]]] = {}

    def unused(self) -> Iterator[RecordedStep]:
        return (step for step in self.recording.steps if not step.used)

    def unused_like(self, sent: SentRequest, comparer: Comparer) -> Iterator[RecordedStep]:
        """The captured steps whose requests may match this one, found without trying each."""
        if (outlines := self._outlines.get(comparer)) is None:
            outlines = self._outlines[comparer] = {}
            for step in (step for step in self.unused() if step.asked):
                outlines.setdefault(comparer.outline(request_of(step)), []).append(step)
        return (step for step in outlines.get(comparer.outline(sent), ()) if not step.used)

    def hand_over(self, step: RecordedStep, call: ModelCall) -> MadeResponse:
        """Raises the HTTP client's error if the recorded call brought no response."""
        if not step.used:
            step.used = True
            self.taken.append(step)
        last_place.get([]).append(step.place)
        if isinstance(step.event, Reply):
            return as_response(step, step.event, call)
        return _as_error(step.event, retried=self._was_retried(step))

    def require_going(self) -> None:
        if self.stopped:
            raise self.stopped

    def stop(self, error: KernelError) -> NoReturn:
        self.stopped = self.stopped or error
        raise self.stopped

    def _was_retried(self, step: RecordedStep) -> bool:
        """Whether the same request was sent again. The headers that decided that are not stored."""
        if not step.asked:
            return False
        sent = request_of(step)
        compared = (self.comparer.request(s, sent) for s in self.unused_like(sent, self.comparer))
        return any(each.only_setup and each.stored.settings == sent.settings for each in compared)


def as_response(step: RecordedStep, reply: Reply, call: ModelCall) -> MadeResponse:
    whole = response(call.format, step.record.seq, reply, [(c.seq, c.made) for c in step.calls])
    error = _lost_connection(step.broke) if step.broke else None
    if error and not call.streamed:
        raise error
    request = call.body if call.streamed else None
    content, kind = body(call.format, call.path, whole, request, ends=not error)
    return MadeResponse(content, content_type=kind, error=error)


def _as_error(failure: Failure, *, retried: bool) -> MadeResponse:
    """The `traceback` of a refused call is the body of its response, where that is known."""
    if (status := failure.status) is None:
        raise _lost_connection(failure)
    if (content := failure.traceback) is None:
        error = {"type": "error", "error": {"code": status, "message": failure.error}}
        return MadeResponse(json.dumps(error).encode(), status, headers=_NO_RETRY)
    kind = EVENT_STREAM if content.lstrip().startswith(("data:", "event:")) else JSON
    headers = _RETRY_AT_ONCE if retried else _NO_RETRY
    if found := re.search(r'"request_id": ?"([\w-]+)"', content, re.ASCII):
        headers = {**headers, "request-id": found[1]}
    return MadeResponse(content.encode(), status, kind, headers)


def _lost_connection(failure: Failure) -> Exception:
    """An error of both httpx2 and httpx, since an SDK catches only those of the one it knows."""
    name, bases = failure.error_type or "", list[type[Exception]]()
    for client in filter(None, map(sys.modules.get, ("httpx2", "httpx"))):
        named = getattr(client, name, None)
        if not (isinstance(named, type) and issubclass(named, client.TransportError)):
            named = client.ReadTimeout if "Timeout" in name else client.ConnectError
        bases += [] if named in bases else [named]
    kinds = tuple(bases) or (ConnectionError,)
    error: Exception = type(kinds[0].__name__, kinds, {})(_message_of(failure))
    return error


def outcome_of(call: RecordedCall, tool: Tool | None) -> Outcome:
    result = call.result or NOT_RUN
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
    message = _message_of(result)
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


def _message_of(ended: Failure | ToolResult) -> str:
    text = ended.error or ""
    return "" if text == ended.error_type else text.removeprefix(f"{ended.error_type}: ")


def _kinds(base: type[Exception]) -> Iterator[type[Exception]]:
    yield base
    for kind in type.__subclasses__(base):
        yield from _kinds(kind)
