"""Claiming each call before the SDK runs it, and recording what really came of it."""

import asyncio
import functools
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from agents import AgentsException, FunctionTool, ItemHelpers, Tool
from agents.tool_context import ToolContext
from msgspec.structs import replace

from ...errors import Conflict, UncertainCall
from ...events import Decision, Media, Record, ToolCall, ToolResult, Wire
from ...formats.arguments import read_arguments
from ...formats.media import address, as_words, is_image, is_pdf
from ...formats.responses import FUNCTION_CALLS, NAME
from ...formats.returned import text_and_media
from ...formats.template import stored_form
from ...journal.stream import Stream
from ...tools import attempts, claims
from ...tools.attempts import Attempt
from ...tools.guard import OnUncertain, Terms, admit_from_framework, offer
from .items import to_events, to_items

_WITHHELD = "The tool ran, but the run ended before its output was accepted."


# The SDK turns any other exception from a hook into a UserError.
class _Uncertain(UncertainCall, AgentsException):
    pass


class _Answered(Conflict, AgentsException):
    pass


@dataclass
class _Flight:
    """A call that the SDK is running: claimed, or with a `recorded` output to give instead."""

    attempt: Attempt | None
    start: float
    recorded: Any = None
    returned: bool = False
    error: BaseException | None = None


_flights: WeakKeyDictionary[Any, _Flight] = WeakKeyDictionary()


class ToolCalls:
    def __init__(self, stream: Stream, uncertain: OnUncertain) -> None:
        self.stream, self.uncertain = stream, uncertain
        self._open: dict[str, _Flight] = {}

    def start(self, context: Any, tool: Tool) -> None:
        if not isinstance(context, ToolContext):
            self._claim_built_in_calls()
            return
        seq, watched = self._locate(context), _watch(tool)
        arguments = read_arguments(context.tool_arguments)[0]
        try:
            admitted = admit_from_framework(
                self.stream, seq, arguments, ExitStack(), repeatable=False, uncertain=self.uncertain
            )
        except UncertainCall as error:
            raise _Uncertain(str(error), **vars(error)) from None
        if isinstance(admitted, Attempt):
            flight = _Flight(admitted, time.perf_counter())
        elif watched:
            flight = _Flight(None, 0, to_items([admitted])[0]["output"])
        else:
            raise _Answered(
                f'The call at event {seq} of session "{self.stream.id}" has its result, so it was '
                "not run again. Start a new run instead of resuming this state.",
                session=self.stream.id,
                expected=seq,
                actual=admitted.seq,
            )
        _flights[context] = self._open[context.tool_call_id] = flight

    def end(self, context: Any, tool: Tool, output: object) -> None:
        """Other kinds of tool have outputs of their own shapes, which arrive as items."""
        flight = self._open.pop(getattr(context, "tool_call_id", ""), None)
        if not (flight and flight.attempt and isinstance(tool, FunctionTool)):
            return
        item = _output_item(context, tool, output)
        (result,) = to_events([item])
        seq, name, duration = flight.attempt.seq, flight.attempt.name, _duration(flight)
        if flight.error is None and isinstance(result, ToolResult):
            claims.finish(self.stream, replace(result, call=seq, name=name, duration=duration))
        elif flight.error is not None:
            # The log gets the real error, and the SDK gets back the words that the model saw.
            error = flight.error
            if tool.timeout_seconds and isinstance(error, asyncio.CancelledError):
                error = TimeoutError(f"no result after {tool.timeout_seconds:g} seconds")
            failed = claims.raised(seq, name, error, duration)
            wire = Wire(NAME, {"form": {**stored_form(item), "call_id": "$id"}})
            claims.finish(self.stream, replace(failed, id=item["call_id"], wire=wire))

    def close(self, *, failed: bool) -> None:
        """Record what is known of the calls that the SDK never reported the end of."""
        flights, self._open = self._open, {}
        for flight in flights.values():
            if flight.attempt is None:
                continue
            seq, name, duration = flight.attempt.seq, flight.attempt.name, _duration(flight)
            if isinstance(flight.error, Exception):
                claims.finish(self.stream, claims.raised(seq, name, flight.error, duration))
            elif flight.returned and failed:
                withheld = ToolResult(error=_WITHHELD, call=seq, name=name, error_type="Withheld")
                claims.finish(self.stream, withheld)
            elif flight.returned:
                # An agent that runs as a tool has paused for an approval, and will go on.
                self.stream.append(Decision(seq, True))

    def _locate(self, context: ToolContext[Any]) -> int:
        """The seq of the call. One that a saved run state alone knows of is recorded now."""
        name, arguments = context.tool_name, read_arguments(context.tool_arguments)[0]
        for record in self.stream.now().backward():
            if isinstance(call := record.event, ToolCall) and call.id == context.tool_call_id:
                return record.seq
        return self.stream.append(ToolCall(name, arguments, context.tool_call_id))[0].seq

    def _claim_built_in_calls(self) -> None:
        """The SDK does not say which shell, patch or computer call starts, so all are claimed."""
        view = self.stream.now()
        built_in = {record.seq for record in view.current_run() if _is_built_in(record)}
        for call in view.state.unanswered:
            if call.seq in built_in and not call.doubt:
                offer(self.stream, call, Terms(with_id=True))


def _is_built_in(record: Record) -> bool:
    return isinstance(record.event, ToolCall) and (
        to_items([record])[0].get("type") not in FUNCTION_CALLS
    )


def _duration(flight: _Flight) -> float:
    return round(time.perf_counter() - flight.start, 6)


def _output_item(context: ToolContext[Any], tool: FunctionTool, output: object) -> Any:
    """The item that the SDK makes of an output. An error's text is outside any output schema."""
    assert context.tool_call is not None
    try:
        return ItemHelpers.tool_call_output_item(
            context.tool_call,
            output,
            output_json_schema=tool.output_json_schema,
            output_type_adapter=getattr(tool, "_output_type_adapter", None),
        )
    except AgentsException:
        return ItemHelpers.tool_call_output_item(context.tool_call, output)


def _with_pictures(context: ToolContext[Any], tool: Any, output: object) -> Any:
    """Attachments that the SDK would send as text, in a form that it knows."""
    parts = [] if tool.output_json_schema else text_and_media(output)
    if not parts or isinstance(_output_item(context, tool, output)["output"], list):
        return output
    return [_part(part) for part in parts]


def _part(part: str | Media) -> dict[str, str]:
    if isinstance(part, Media) and is_image(part):
        return {"type": "image", "image_url": address(part)}
    if isinstance(part, Media) and is_pdf(part) and part.data:
        return {"type": "file", "file_data": address(part), "filename": part.name or "document.pdf"}
    if isinstance(part, Media) and is_pdf(part):
        return {"type": "file", "file_url": address(part)}
    return {"type": "text", "text": part if isinstance(part, str) else as_words(part)}


def _watch(tool: Tool) -> bool:
    """Get between a tool and the SDK's error handler, which hooks cannot see past.

    The wrapper stays on the tool, and does nothing in a call that these hooks did not start.
    """
    invoker: Any = getattr(tool, "on_invoke_tool", None)
    invoke: Callable[[Any, str], Awaitable[Any]] | None
    if (invoke := getattr(invoker, "_invoke_tool_impl", None)) is None:
        return False
    if hasattr(invoke, "__kernel_watched__"):
        return True

    @functools.wraps(invoke)
    async def watched(context: Any, arguments: str) -> Any:
        if (flight := _flights.get(context)) is None:
            return await invoke(context, arguments)
        if flight.attempt is None:
            return _with_pictures(context, tool, flight.recorded)
        try:
            with attempts.inside(flight.attempt):
                output = await invoke(context, arguments)
        except BaseException as error:
            flight.error = error
            raise
        flight.returned = True
        return _with_pictures(context, tool, output)

    watched.__kernel_watched__ = True  # type: ignore[attr-defined]
    invoker._invoke_tool_impl = watched  # noqa: SLF001
    return True
