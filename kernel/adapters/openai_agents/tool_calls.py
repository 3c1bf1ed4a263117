"""Claiming each call before the SDK runs it, and recording what really came of it."""

import asyncio
import functools
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from agents import AgentsException, FunctionTool, ItemHelpers, Tool, Usage
from agents.tool_context import ToolContext
from msgspec.structs import replace

from ...errors import Conflict, UncertainCall
from ...events import Decision, Media, ToolCall, ToolResult, Wire
from ...formats.arguments import read_arguments
from ...formats.media import address, as_words, is_image, is_pdf
from ...formats.responses import NAME
from ...formats.returned import text_and_media
from ...formats.template import stored_form
from ...polling import seconds_since
from ...tools import attempts, claims
from ...tools.attempts import Attempt
from ...tools.guard import Terms, admit_from_framework, offer
from .. import lifecycle, spending
from . import facts, private
from .items import is_built_in, to_events, to_items
from .recorder import WITHHELD, Recorder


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
    account: spending.Account | None = None
    returned: bool = False
    error: BaseException | None = None


_flights: WeakKeyDictionary[Any, _Flight] = WeakKeyDictionary()


class ToolCalls:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder, self.stream, self.uncertain = recorder, recorder.stream, recorder.uncertain
        self._open: dict[str, _Flight] = {}

    def start(self, context: Any, tool: Tool, account: spending.Account) -> None:
        if not isinstance(context, ToolContext):
            self._claim_built_in_calls()
            return
        watched = private.wrap_function(tool, functools.partial(_watched, tool))
        arguments = read_arguments(context.tool_arguments)[0]
        with _past_the_sdk():
            seq = self._locate(ToolCall(context.tool_name, arguments, context.tool_call_id))
            admitted = admit_from_framework(
                self.stream, seq, arguments, ExitStack(), repeatable=False, uncertain=self.uncertain
            )
        if isinstance(admitted, Attempt):
            flight = _Flight(admitted, time.perf_counter(), account=account)
        elif watched:
            shown = [item["output"] for item in to_items([admitted])]
            flight = _Flight(None, 0, shown[0] if shown else getattr(admitted.event, "text", ""))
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
        """Record a function's result. Those of other tools arrive when the SDK saves the step."""
        flight = self._open.pop(id := getattr(context, "tool_call_id", ""), None)
        if not (flight and flight.attempt and isinstance(tool, FunctionTool)):
            self.recorder.write_ahead(False).unclear -= not isinstance(tool, FunctionTool)
            return
        item = _output_item(context, tool, output)
        (result,) = to_events([item])
        seq, name, duration = flight.attempt.seq, flight.attempt.name, seconds_since(flight.start)
        if flight.error is None and isinstance(result, ToolResult):
            self.recorder.result(id, replace(result, call=seq, name=name, duration=duration))
        elif flight.error is not None:
            # The log gets the real error, and the SDK gets back the words that the model saw.
            error = flight.error
            if tool.timeout_seconds and isinstance(error, asyncio.CancelledError):
                error = TimeoutError(f"no result after {tool.timeout_seconds:g} seconds")
            failed = claims.raised(seq, name, error, duration)
            wire = Wire(NAME, {"form": {**stored_form(item), "call_id": "$id"}})
            self.recorder.result(id, replace(failed, id=item["call_id"], wire=wire))
            with _past_the_sdk():
                attempts.pass_on_doubt(error)

    def close(self, *, failed: bool) -> None:
        """Record what is known of the calls that the SDK never reported the end of."""
        flights, self._open = self._open, {}
        for id, flight in flights.items():
            # The call has a new seq if it was restated when the SDK saved the step.
            if flight.attempt is None or not (seq := self._find(id)):
                continue
            name, duration = flight.attempt.name, seconds_since(flight.start)
            if isinstance(flight.error, Exception):
                self.recorder.result(id, claims.raised(seq, name, flight.error, duration))
            elif flight.returned and failed:
                self.recorder.result(
                    id, ToolResult(None, WITHHELD, seq, name=name, error_type="Withheld")
                )
            elif flight.returned:
                # An agent that runs as a tool has paused for an approval, and will go on.
                self.stream.append(Decision(seq, True))

    def _find(self, id: str | None, arguments: object = None) -> int | None:
        """The latest call with this id. Some servers reuse ids, so `arguments` narrow it down."""
        for record in self.stream.now().backward():
            call = record.event
            if not isinstance(call, ToolCall) or call.id != id:
                continue
            if call.masked or arguments in (None, call.arguments):
                return record.seq
        return None

    def _locate(self, call: ToolCall) -> int:
        """The seq of the call. If only a saved `RunState` has it, it is recorded now."""
        if seq := self._find(call.id, call.arguments) or self._find(call.id):
            return seq
        lifecycle.require_never_started(self.stream, call.id)
        return self.stream.append(call)[0].seq

    def _claim_built_in_calls(self) -> None:
        """The SDK does not say which shell, patch or computer call starts, so all are claimed."""
        view = self.stream.now()
        built_in = {record.seq for record in view.current_run() if is_built_in(record)}
        for call in view.state.unanswered:
            if call.seq in built_in and not call.doubt:
                offer(self.stream, call, Terms(with_id=True))


@contextmanager
def _past_the_sdk() -> Iterator[None]:
    try:
        yield
    except UncertainCall as error:
        raise _Uncertain(str(error), **vars(error)) from None


def _output_item(context: ToolContext[Any], tool: FunctionTool, output: object) -> Any:
    """The item that the SDK makes of an output. An error's text is outside any output schema."""
    assert context.tool_call is not None
    try:
        return ItemHelpers.tool_call_output_item(
            context.tool_call,
            output,
            output_json_schema=tool.output_json_schema,
            output_type_adapter=private.output_adapter(tool),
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


def _watched(tool: Tool, invoke: private.Invoke) -> private.Invoke:
    """Hooks cannot see past the SDK's error handler, so this goes between it and the tool.

    It stays on the tool, and does nothing in a call that these hooks did not start.
    """

    @functools.wraps(invoke)
    async def watched(context: Any, arguments: str) -> Any:
        if (flight := _flights.get(context)) is None:
            return await invoke(context, arguments)
        if flight.attempt is None:
            return _with_pictures(context, tool, flight.recorded)
        try:
            async with _delegating(flight, context, private.agent_of(tool)):
                with attempts.inside(flight.attempt):
                    output = await invoke(context, arguments)
        except BaseException as error:
            flight.error = error
            raise
        flight.returned = True
        return _with_pictures(context, tool, output)

    return watched


@asynccontextmanager
async def _delegating(flight: _Flight, context: Any, agent: Any) -> AsyncIterator[None]:
    """An agent that runs as a tool counts its tokens apart, until it ends."""
    if not (agent and flight.attempt and flight.account):
        yield
        return
    shared, own = context.usage, Usage()
    context.usage, account = own, spending.Account(own, facts.usage)
    try:
        yield
    finally:
        context.usage = shared
        shared.add(own)
        flight.account.recorded(facts.usage(own))
        model = facts.model_name(agent)
        await attempts.to_its_end(spending.record_delegate, flight.attempt, account.take(), model)
