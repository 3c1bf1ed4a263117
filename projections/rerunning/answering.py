"""A recorded step as an HTTP response, and a recorded result as a value or an exception."""

import ast
import json
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from typing import Any, cast

from kernel.capture.http import MadeResponse, ModelCall
from kernel.errors import ToolFailed
from kernel.events import Failure, ToolResult
from kernel.formats.payloads import obj
from kernel.formats.responding import response
from kernel.formats.returned import value_of
from kernel.formats.stream_writer import pieces
from kernel.runs.arguments import as_returned
from kernel.runs.terms import Tool
from kernel.values import copied

from .recording import RecordedCall, RecordedStep

_STREAM = "text/event-stream"
_NO_RETRY = {"x-should-retry": "false"}


def answer(step: RecordedStep, call: ModelCall) -> MadeResponse:
    """Raises the HTTP client's error if the recorded call brought no response."""
    if isinstance(step.event, Failure):
        return _failure(step.event)
    calls = [(each.seq, each.made) for each in step.calls]
    whole = response(call.format, step.record.seq, step.event, calls)
    error = _lost_connection(step.broke) if step.broke else None
    if not call.streamed:
        if error:
            raise error
        return MadeResponse(json.dumps(whole).encode())
    apart = bool(obj(call.body.get("stream_options")).get("include_usage"))
    lines = [
        (f"event: {piece['type']}\n" if "type" in piece else "") + f"data: {json.dumps(piece)}\n\n"
        for piece in pieces(call.format, whole, usage_apart=apart)
    ]
    lines += ["data: [DONE]\n\n"] * (call.format == "openai" and not error)
    return MadeResponse("".join(lines).encode(), content_type=_STREAM, error=error)


def refusal(message: str, status: int = 400) -> MadeResponse:
    """An error that no SDK tries again."""
    body = {"type": "error", "error": {"code": status, "message": message}}
    return MadeResponse(json.dumps(body).encode(), status, headers=_NO_RETRY)


def _failure(failure: Failure) -> MadeResponse:
    if failure.status is None:
        raise _lost_connection(failure)
    if failure.traceback is None:
        return refusal(failure.error, failure.status)
    streamed = failure.traceback.lstrip().startswith(("data:", "event:"))
    kind = _STREAM if streamed else "application/json"
    return MadeResponse(failure.traceback.encode(), failure.status, kind, {"retry-after-ms": "1"})


def _lost_connection(failure: Failure) -> Exception:
    http = import_module("httpx2" if "httpx2" in sys.modules else "httpx")
    usual = http.ReadTimeout if "Timeout" in (failure.error_type or "") else http.ConnectError
    named = getattr(http, failure.error_type or "", usual)
    kind = named if issubclass(named, http.TransportError) else usual
    return cast(Exception, kind(_message(failure)))


def value(result: ToolResult, tool: Tool | None) -> Any:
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


def exception(call: RecordedCall, result: ToolResult) -> Exception:
    """Of the recorded class, if that is imported, and with the recorded message."""
    message = _message(result)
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


def _message(ended: Failure | ToolResult) -> str:
    text = ended.error or ""
    return "" if text == ended.error_type else text.removeprefix(f"{ended.error_type}: ")


def _kinds(base: type[Exception]) -> Iterator[type[Exception]]:
    yield base
    for kind in type.__subclasses__(base):
        yield from _kinds(kind)
