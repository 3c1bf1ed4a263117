"""Claiming each call before the SDK runs it, and recording what really came of it."""

import asyncio
import inspect
import json
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

from agents import AgentsException, FunctionTool, ItemHelpers, Tool, Usage
from agents.tool_context import ToolContext
from msgspec.structs import replace

from ...errors import Conflict, KernelError, UncertainCall
from ...events import Decision, Media, Record, ToolCall, ToolResult, ToolStarted, Wire
from ...folds.calls import OpenCall
from ...folds.effects import Effect
from ...formats.media import address, as_words, is_image, is_pdf, text_and_media
from ...formats.payloads import read_arguments
from ...formats.responses import NAME
from ...formats.wire import stored_form
from ...journal.view import View
from ...polling import seconds_since, to_its_end
from ...runs import equal_calls, guard, outcomes
from ..recorder import Account, record_sub_agent
from ..tools import NOT_RUN, FrameworkCall, require_never_started
from . import internals
from .items import model_name, to_events, to_items, usage_of
from .recorder import WITHHELD, ItemRecorder

# The calls of the run that this code is in.
in_run: ContextVar["ToolCalls | None"] = ContextVar("kernel_calls", default=None)
# The event loop keeps only weak references to the tools that outlive their runs.
_detached: set["asyncio.Task[Any]"] = set()
# A timer may fire this much early, where the clock is coarse.
_TICK = 0.02


class _Call(FrameworkCall):
    """A call that the SDK is running: claimed, or with a `recorded` output to give instead.

    It is `detached` when its run no longer waits for it. It then stores its own result.
    """

    def __init__(self, calls: "ToolCalls", context: Any, tool: Tool, made: ToolCall) -> None:
        super().__init__(calls.stream, internals.function_of(tool), calls.recorder.uncertain)
        self._calls, self.context, self.tool, self._made = calls, context, tool, made
        self.id = made.id or ""
        self.recorded: Any = None
        self.invoked = self.has_returned = self.detached = False
        self.error: BaseException | None = None
        self._claimed = 0.0
        self._timeout: float | None = getattr(tool, "timeout_seconds", None)

    def find(self) -> None:
        self.seq = self._calls.locate(self._made)
        # A built-in call is known only as the log has it.
        if isinstance(self.context, ToolContext):
            self.refuse_if_masked(self._made.arguments)

    def claim(self, view: View, call: OpenCall, earlier: Effect | None) -> ToolStarted:
        """The SDK cannot resume a call, so the model asks anew. That gets the first call's key."""
        if self.terms.repeatable:
            search = equal_calls.Search(self.terms.identity, self.terms.defaults, {}, ())
            found = equal_calls.precedent(view, call, search)
            earlier = found if found and found.state == "failed" else None
        return super().claim(view, call, earlier)

    def claimed(self) -> None:
        self._claimed = time.perf_counter()

    def returned(self, value: Any, duration: float) -> None:
        """`value` is what the model will see. The SDK makes one even of an exception."""
        tool, recorder = self.tool, self._calls.recorder
        assert isinstance(tool, FunctionTool)
        item = _output_item(self.context, tool, value)
        (result,) = to_events([item])
        if self.error is None and isinstance(result, ToolResult):
            own = replace(result, call=self.seq, name=self.name, duration=duration)
            recorder.result(self.id, own)
        elif (error := self.error) is not None:
            # The log gets the real error, and the SDK gets back the words that the model saw.
            wire = Wire(NAME, {"form": {**stored_form(item), "call_id": "$id"}})
            recorder.result(self.id, replace(self._failure(error, duration), id=self.id, wire=wire))
            guard.pass_on_doubt(error)

    def raised(self, error: Exception, duration: float) -> None:
        self._calls.recorder.result(self.id, self._failure(error, duration))

    async def invoke(self, function: Callable[[], Any]) -> Any:
        """Run the tool. If its run is cancelled, one that is not repeatable goes on alone."""
        work = asyncio.create_task(self._work(function))
        try:
            output = await asyncio.shield(work)
        except asyncio.CancelledError as error:
            left = self._timeout and self._timeout - seconds_since(self._claimed)
            if self.terms.repeatable or (left is not None and left < _TICK):
                work.cancel()
                await asyncio.wait([work])
                self.error = error
            else:
                self.detached = True
                _detached.add(alone := asyncio.create_task(self._finish_alone(work, left)))
                alone.add_done_callback(_detached.discard)
            raise
        if self.error is not None:
            raise self.error
        return output

    def close(self, *, failed: bool) -> None:
        """Record what is known of the call, whose run has ended before its last hook."""
        if isinstance(self.error, Exception):
            with suppress(UncertainCall):
                self.end(error=self.error)
        elif not self.invoked and watch(self.tool):
            # The run ended between the claim and the tool. With a result, it can no longer begin.
            self.result = self._finish(NOT_RUN.text, NOT_RUN.kind, self.id)
        elif self.has_returned and failed:
            self._finish(WITHHELD, "Withheld")
        elif self.has_returned and internals.agent_of(self.tool):
            # An agent that runs as a tool has paused for an approval, and will go on.
            self.stream.append(Decision(self.seq, True))

    def _finish(self, error: str, kind: str, id: str | None = None) -> Record:
        result = ToolResult(None, error, self.seq, id, self.name, error_type=kind)
        return outcomes.finish(self.stream, result)

    async def _work(self, function: Callable[[], Any]) -> Any:
        """An exception is kept in `error`: a task that raises Ctrl+C stops the event loop."""
        try:
            async with self._counted_apart():
                with self.running():
                    output = function()
                    output = await output if inspect.isawaitable(output) else output
        except BaseException as error:
            self.error = error
            return None
        self.has_returned = True
        return output

    @asynccontextmanager
    async def _counted_apart(self) -> AsyncIterator[None]:
        """An agent that runs as a tool gets a counter of its own, until it ends."""
        if not (agent := internals.agent_of(self.tool)):
            yield
            return
        context, shared, own = self.context, self.context.usage, Usage()
        context.usage, account = own, Account.join(self, own, usage_of)
        try:
            yield
        finally:
            context.usage = shared
            shared.add(own)
            if outer := self._calls.recorder.account:
                outer.recorded(usage_of(own))
            if rest := account.take(self):
                model = model_name(agent, context.run_config)
                await to_its_end(record_sub_agent, self, rest, model)

    async def _finish_alone(self, work: Awaitable[Any], seconds: float | None) -> None:
        try:
            await to_its_end(self._store_alone, await asyncio.wait_for(work, seconds))
        finally:
            await to_its_end(self.release)

    def _store_alone(self, output: Any) -> None:
        duration = seconds_since(self._claimed)
        if isinstance(error := self.error, Exception):
            with suppress(UncertainCall):
                guard.pass_on_doubt(error)
                outcomes.finish(self.stream, self._failure(error, duration))
        elif not self.has_returned:
            return  # It was interrupted, so it stays uncertain.
        elif self._calls.screened or getattr(self.tool, "tool_output_guardrails", None):
            self._finish(WITHHELD, "Withheld")
        else:
            super().returned(output, duration)

    def _failure(self, error: BaseException, duration: float) -> ToolResult:
        if not (self._timeout and isinstance(error, asyncio.CancelledError)):
            return outcomes.raised(self.seq, self.name, error, duration)
        late = TimeoutError(f"no result after {self._timeout:g} seconds")
        return self.timed_out(outcomes.raised(self.seq, self.name, late, duration))


class ToolCalls:
    """The calls of one run that are between the hooks that start and end them."""

    def __init__(self, recorder: ItemRecorder) -> None:
        self.recorder, self.stream = recorder, recorder.stream
        # Whether a guardrail or a filter has yet to judge what the latest tools return.
        self.screened = False
        self.open: dict[str, _Call] = {}
        # Why the guard has stopped the run.
        self.refusal: KernelError | None = None

    async def start(self, context: Any, tool: Tool) -> _Call:
        if isinstance(context, ToolContext):
            arguments = read_arguments(context.tool_arguments)[0]
            made = ToolCall(context.tool_name, arguments, context.tool_call_id)
        else:
            made = await to_its_end(self._built_in, context, tool)
        self.screened = bool(self.recorder.step and self.recorder.step.screened)
        call = _Call(self, context, tool, made)
        self.open[call.id] = call
        outcome = await call.abegin()
        can_answer = watch(tool)
        if outcome is None:
            return call
        if outcome.record is None:  # The call has to wait, and this raises the reason.
            return outcome.give()  # type: ignore[no-any-return]
        if not can_answer:
            raise Conflict(
                f'The call at event {call.seq} of session "{self.stream.id}" has its result, so '
                "it was not run again. Send the message again to go on from there.",
                session=self.stream.id,
                expected=call.seq,
                actual=outcome.record.seq,
            )
        call.recorded = _output_of(outcome.record, tool)
        return call

    async def resume(self, context: Any, tool: Tool) -> _Call:
        """The SDK resumes an agent that runs as a tool without calling the hooks."""
        try:
            await to_its_end(self.recorder.write_ahead)
            return await self.start(context, tool)
        except KernelError as error:
            self.refusal = error
            raise

    def end(self, context: Any, tool: Tool, output: object) -> None:
        """Record a function's result. Those of other tools arrive when the SDK saves the step."""
        if not isinstance(tool, FunctionTool):
            self.recorder.write_ahead().built_in -= 1
        elif (call := self.open.pop(context.tool_call_id, None)) and not call.detached:
            with call.marks:
                if call.is_to_run:
                    call.end(output)

    async def close_built_in(self) -> None:
        """The SDK has saved the last step, and with it the results that no hook is shown."""
        for id, call in list(self.open.items()):
            if not isinstance(call.tool, FunctionTool):
                await to_its_end(self.open.pop(id).release)

    def close(self, *, failed: bool) -> None:
        """Record what is known of the calls that the SDK never reported the end of."""
        calls = [call for call in self.open.values() if not call.detached]
        with ExitStack() as ending:
            for call in calls:
                ending.callback(call.release)
            for call in calls:
                # The call has a new seq if it was restated when the SDK saved the step.
                seq = call.is_to_run and self._find(call.id)
                if seq and self.stream.now().call(seq):
                    call.seq = seq
                    call.close(failed=failed)

    def _find(self, id: str | None, arguments: object = None) -> int | None:
        """The latest call with this id. Some servers reuse ids, so `arguments` narrow it down."""
        for record in self.stream.now().backward():
            match record.event:
                case ToolCall(_, made, own, masked=masked) if own == id:
                    if masked or arguments in (None, made):
                        return record.seq
        return None

    def locate(self, call: ToolCall) -> int:
        """The seq of the call. If only a saved `RunState` has it, it is recorded now."""
        if seq := self._find(call.id, call.arguments) or self._find(call.id):
            return seq
        require_never_started(self.stream, call.id)
        return self.stream.append(call)[0].seq

    def _built_in(self, context: Any, tool: Tool) -> ToolCall:
        """The shell, patch or computer call that is starting. The hook is not told which it is.

        The SDK runs those of one kind in turn, and has just marked this one as begun.
        """
        begun = internals.begun(context, tool) - self.open.keys()
        for record in self.stream.now().backward():
            if isinstance(made := record.event, ToolCall) and made.id in begun:
                return made
        raise UncertainCall(
            f'The {tool.name} call to be resumed is not in session "{self.stream.id}", so nobody '
            "knows whether it ran. Find out, then send a new message instead.",
            session=self.stream.id,
            calls=[],
        )


def _output_item(context: ToolContext[Any], tool: FunctionTool, output: object) -> Any:
    """The item that the SDK makes of an output. An error's text is outside any output schema."""
    assert context.tool_call is not None
    try:
        return ItemHelpers.tool_call_output_item(
            context.tool_call,
            output,
            output_json_schema=tool.output_json_schema,
            output_type_adapter=internals.output_adapter(tool),
        )
    except AgentsException:
        return ItemHelpers.tool_call_output_item(context.tool_call, output)


def _with_pictures(context: ToolContext[Any], tool: Any, output: object) -> Any:
    """The output, with its attachments in the SDK's own form, so that none is sent as text."""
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


def _output_of(result: Record, tool: Tool) -> Any:
    """What a tool must return for the SDK to make this result of it."""
    text = getattr(result.event, "text", "")
    if not isinstance(tool, FunctionTool):
        return text
    if tool.output_json_schema:
        with suppress(ValueError):
            return json.loads(text)
    return next((item["output"] for item in to_items([result])), text)


def watch(*tools: Tool) -> bool:
    """Go between each tool and the SDK's error handler, which hooks cannot see past.

    The wrapper stays on the tool, and does nothing outside a run on a `KernelSession`.
    """
    return all([internals.wrap_function(tool, partial(_watched, tool)) for tool in tools])  # noqa: C419


def _watched(tool: Tool, invoke: internals.Invoke) -> internals.Invoke:
    async def guarded(calls: ToolCalls, id: str, given: tuple[Any, ...]) -> Any:
        if (call := calls.open.get(id)) is None:
            call = await calls.resume(given[0], tool)
        call.invoked = True
        if call.is_to_run:
            output = await call.invoke(partial(invoke, *given))
        elif (output := call.recorded) is not None and internals.agent_of(tool):
            internals.forget_pause(call.context)
        is_function = isinstance(call.tool, FunctionTool)
        return _with_pictures(call.context, call.tool, output) if is_function else output

    async def watched(*given: Any) -> Any:
        """It is `given` a context and arguments, or else a shell's request."""
        calls, about = in_run.get(), getattr(given[0], "data", None)
        id = getattr(given[0], "tool_call_id", None) or getattr(about, "call_id", "")
        call = calls and calls.open.get(id)
        # A tool may call another's function itself, under its own claim.
        if calls and id and (not call.invoked if call else internals.agent_of(tool)):
            return await guarded(calls, id, given)
        output = invoke(*given)
        return await output if inspect.isawaitable(output) else output

    return watched
