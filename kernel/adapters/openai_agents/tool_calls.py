"""Claiming each call before the SDK runs it, and recording what really came of it."""

import asyncio
import functools
import weakref
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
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
from ...polling import to_its_end
from ...runs import guard, outcomes
from ...runs.guard import Attempt
from .. import lifecycle, spending
from . import facts, private
from .items import is_built_in, to_events, to_items
from .recorder import WITHHELD, Recorder


# The SDK turns any other exception from a hook into a UserError.
class _Uncertain(UncertainCall, AgentsException):
    pass


class _Answered(Conflict, AgentsException):
    pass


class _Flight(Attempt):
    """A call that the SDK is running: claimed, or with a `recorded` output to give instead."""

    def __init__(self, calls: "ToolCalls", context: ToolContext[Any], tool: Tool) -> None:
        terms = lifecycle.framework_terms(private.function_of(tool), calls.uncertain)
        super().__init__(calls.stream, terms)
        self._calls, self._context, self._tool = calls, weakref.ref(context), tool
        self.id = context.tool_call_id
        self._made = ToolCall(context.tool_name, read_arguments(context.tool_arguments)[0], self.id)
        self.recorded: Any = None
        self.account: spending.Account | None = None
        self.has_returned = False
        self.error: BaseException | None = None

    def find(self) -> None:
        self.seq = self._calls.locate(self._made)
        refusal = lifecycle.if_masked(self.stream, self.seq, self._made.arguments)
        self.terms = replace(self.terms, refusal=refusal)

    def returned(self, value: Any, duration: float) -> None:
        """The hook that ends a call gets what the model will see, even of an exception."""
        context, tool, recorder = self._context(), self._tool, self._calls.recorder
        assert context and isinstance(tool, FunctionTool)
        item = _output_item(context, tool, value)
        (result,) = to_events([item])
        if self.error is None and isinstance(result, ToolResult):
            own = replace(result, call=self.seq, name=self.name, duration=duration)
            recorder.result(self.id, own)
        elif (error := self.error) is not None:
            # The log gets the real error, and the SDK gets back the words that the model saw.
            if tool.timeout_seconds and isinstance(error, asyncio.CancelledError):
                error = TimeoutError(f"no result after {tool.timeout_seconds:g} seconds")
            failed = outcomes.raised(self.seq, self.name, error, duration)
            wire = Wire(NAME, {"form": {**stored_form(item), "call_id": "$id"}})
            recorder.result(self.id, replace(failed, id=item["call_id"], wire=wire))
            with _past_the_sdk():
                guard.pass_on_doubt(error)

    def raised(self, error: Exception, duration: float) -> None:
        self._calls.recorder.result(self.id, outcomes.raised(self.seq, self.name, error, duration))


_flights: WeakKeyDictionary[Any, _Flight] = WeakKeyDictionary()


class ToolCalls:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder, self.stream, self.uncertain = recorder, recorder.stream, recorder.uncertain
        self._open: dict[str, _Flight] = {}

    async def start(self, context: Any, tool: Tool, account: spending.Account) -> None:
        if not isinstance(context, ToolContext):
            await to_its_end(self._claim_built_in_calls)
            return
        watched = private.wrap_function(tool, functools.partial(_watched, tool))
        flight = self._open[context.tool_call_id] = _Flight(self, context, tool)
        with _past_the_sdk():
            outcome = await flight.abegin()
            if outcome and (outcome.record is None):
                outcome.give()
        if outcome and outcome.record and watched:
            shown = [item["output"] for item in to_items([outcome.record])]
            flight.recorded = shown[0] if shown else getattr(outcome.record.event, "text", "")
        elif outcome and outcome.record:
            raise _Answered(
                f'The call at event {flight.seq} of session "{self.stream.id}" has its result, so '
                "it was not run again. Start a new run instead of resuming this state.",
                session=self.stream.id,
                expected=flight.seq,
                actual=outcome.record.seq,
            )
        flight.account, _flights[context] = account, flight

    def end(self, context: Any, tool: Tool, output: object) -> None:
        """Record a function's result. Those of other tools arrive when the SDK saves the step."""
        flight = self._open.pop(getattr(context, "tool_call_id", ""), None)
        try:
            if flight and flight.is_to_run and isinstance(tool, FunctionTool):
                flight.end(output)
            else:
                self.recorder.write_ahead(False).unclear -= not isinstance(tool, FunctionTool)
        finally:
            if flight:
                flight.release()

    def close(self, *, failed: bool) -> None:
        """Record what is known of the calls that the SDK never reported the end of."""
        flights, self._open = self._open, {}
        with ExitStack() as ending:
            for flight in flights.values():
                ending.callback(flight.release)
            for flight in flights.values():
                # The call has a new seq if it was restated when the SDK saved the step.
                if flight.is_to_run and (seq := self._find(flight.id)):
                    flight.seq = seq
                    self._close(flight, failed)

    def _close(self, flight: _Flight, failed: bool) -> None:
        if isinstance(flight.error, Exception):
            with suppress(UncertainCall):
                flight.end(error=flight.error)
        elif flight.has_returned and failed:
            withheld = ToolResult(
                None, WITHHELD, flight.seq, name=flight.name, error_type="Withheld"
            )
            self.recorder.result(flight.id, withheld)
        elif flight.has_returned:
            # An agent that runs as a tool has paused for an approval, and will go on.
            self.stream.append(Decision(flight.seq, True))

    def _find(self, id: str | None, arguments: object = None) -> int | None:
        """The latest call with this id. Some servers reuse ids, so `arguments` narrow it down."""
        for record in self.stream.now().backward():
            call = record.event
            if not isinstance(call, ToolCall) or call.id != id:
                continue
            if call.masked or arguments in (None, call.arguments):
                return record.seq
        return None

    def locate(self, call: ToolCall) -> int:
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
                attempt = Attempt(self.stream, lifecycle.framework_terms(None, "raise"), call.seq)
                with attempt.marks:
                    attempt.begin()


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
        if not flight.is_to_run:
            return _with_pictures(context, tool, flight.recorded)
        try:
            async with _delegating(flight, context, private.agent_of(tool)):
                with flight.running():
                    output = await invoke(context, arguments)
        except BaseException as error:
            flight.error = error
            raise
        flight.has_returned = True
        return _with_pictures(context, tool, output)

    return watched


@asynccontextmanager
async def _delegating(flight: _Flight, context: Any, agent: Any) -> AsyncIterator[None]:
    """An agent that runs as a tool counts its tokens apart, until it ends."""
    if not (agent and flight.account):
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
        model = facts.model_name(agent, context.run_config)
        await to_its_end(spending.record_delegate, flight, account.take(), model)
