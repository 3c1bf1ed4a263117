"""The hooks through which Pydantic AI reads from a session and writes to it."""

import copy
import time
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import Any

from pydantic_ai import AgentRunResult, CallToolsNode, RunContext, UserPromptNode
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering
from pydantic_ai.messages import ModelMessage, ModelRequest, ModelResponse, SystemPromptPart
from pydantic_ai.models import Model, ModelRequestContext
from pydantic_ai.models.fallback import FallbackModel

from ...capture.http import adapters
from ...formats.settings import settings_of
from ...log import Session
from ...polling import seconds_since, to_its_end
from ...runs.guard import Attempt
from ...runs.terms import OnUncertain, check_policy
from ...runs.workers import OnBusy
from ..recorder import (
    Account,
    Projection,
    check_projection,
    limited_caller,
    record_sub_agent,
    require_within_limits,
    session_for_run,
)
from ..tools import abandon_open_calls, function_schema
from . import internals
from .messages import to_messages, unanswered, usage_of, with_prompt
from .recorder import MessageRecorder, keys_of
from .tools import guarded


class KernelCapability(AbstractCapability[Any]):
    """Gives each run the history in `chat`, records it as it happens, and guards its tool calls.

    Pass it in `capabilities=[...]`, to an agent or to one run. With `context`, such as
    `functools.partial(projections.context, budget=8000)`, the model is sent `context(chat)`.
    A call that may have run raises `UncertainCall`, unless `uncertain` is "report". `busy` is
    as in `Session.run`.
    """

    def __init__(
        self,
        chat: Session,
        *,
        context: Projection | None = None,
        uncertain: OnUncertain = "raise",
        busy: OnBusy = "wait",
    ) -> None:
        self._recorder = MessageRecorder(chat, uncertain, busy)
        check_policy(uncertain)
        internals.check()
        if context is not None:
            check_projection(context)
        self._context, self._busy = context, busy

    @classmethod
    def get_serialization_name(cls) -> None:
        """None: an open session cannot be written in an agent's spec."""

    def get_ordering(self) -> CapabilityOrdering:
        """Outermost, so that it records what the other capabilities made of a call."""
        return CapabilityOrdering(position="outermost")

    async def for_run(self, ctx: RunContext[Any]) -> "KernelCapability":
        """A copy with the state of one run."""
        chat, fresh = await session_for_run(self._recorder.chat), copy.copy(self)
        fresh._recorder = MessageRecorder(chat, self._recorder.uncertain, self._busy)  # noqa: SLF001
        return fresh

    async def wrap_run(self, ctx: RunContext[Any], *, handler: Any) -> AgentRunResult[Any]:
        """Wait for the session's turn, and record how the run ends."""
        recorder = self._recorder
        async with recorder.turn.aheld():
            recorder.account = Account.join(recorder, ctx.usage, usage_of)
            try:
                result: AgentRunResult[Any] = await handler()
            except BaseException as error:
                await to_its_end(recorder.failed, ctx.run_id, error)
                raise
            await to_its_end(recorder.ended, ctx.run_id, result)
            return result

    async def before_node_run(self, ctx: RunContext[Any], *, node: Any) -> Any:
        """Load the history before the first step, and record what is new before each other."""
        recorder = self._recorder
        if not isinstance(node, UserPromptNode):
            await self._catch_up(ctx, checked=not isinstance(node, CallToolsNode))
            return node
        said = await to_its_end(recorder.prompt_of, node, list(ctx.messages))
        if said is not None and node.deferred_tool_results is None:
            tools = partial(internals.tools_of, ctx)
            await abandon_open_calls(recorder.stream, recorder.uncertain, tools)
        node, pieces = await to_its_end(recorder.begin, node, said)
        messages = with_prompt(pieces)
        if messages and ctx.agent is not None:
            # The agent adds its system prompt only to an empty history.
            prompt = await ctx.agent.system_prompt_parts(
                deps=ctx.deps,
                model=ctx.model if isinstance(ctx.model, Model) else None,
                message_history=messages,
                prompt=ctx.prompt,
                usage=ctx.usage,
            )
            messages = with_prompt(pieces, prompt)
            recorder.opening = [part.content for part in prompt]
        resumes = node.user_prompt is None and unanswered(messages)
        if resumes and isinstance(messages[-1], ModelRequest):
            internals.mark_paused(messages[-1])
        ctx.messages[:] = messages
        return node

    async def wrap_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, handler: Any
    ) -> ModelResponse:
        """Record the request before a processor changes it, check the limits, and time it."""
        recorder = self._recorder
        await self._catch_up(ctx)
        await require_within_limits(recorder.stream, _model_name(request_context))
        if recorder.opening is None:
            recorder.opening = [part.content for part in _system_prompt(ctx.messages)]
        recorder.processing, recorder.unprocessed = True, keys_of(ctx.messages)
        recorder.asked = time.perf_counter()
        try:
            response: ModelResponse = await handler(request_context)
        finally:
            recorder.duration = seconds_since(recorder.asked)
            if recorder.processing:
                await to_its_end(recorder.processed)
        recorder.heard(response)
        return response

    async def prepare_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        """Record the instructions, and with a `context`, send that in place of the history."""
        self._recorder.messages = ctx.messages
        await to_its_end(self._prepare, request_context)
        self._recorder.asked = time.perf_counter()
        return request_context

    async def wrap_tool_execute(
        self, ctx: RunContext[Any], *, call: Any, tool_def: Any, args: Any, handler: Any
    ) -> Any:
        """Run the call at most once, and record its result, duration and any exception."""
        return await guarded(self._recorder, ctx, call, partial(handler, args))

    async def wrap_output_process(
        self, ctx: RunContext[Any], *, output_context: Any, output: Any, handler: Any
    ) -> Any:
        """An output function is guarded as a tool is."""
        call, run = output_context.tool_call, partial(handler, output)
        is_guarded = call and output_context.has_function and not ctx.partial_output
        return await (guarded(self._recorder, ctx, call, run) if is_guarded else run())

    async def _catch_up(self, ctx: RunContext[Any], checked: bool = True) -> None:
        self._recorder.messages = ctx.messages
        await to_its_end(partial(self._recorder.catch_up, ctx.run_id, checked=checked))

    def _prepare(self, request: ModelRequestContext) -> None:
        recorder, prompt = self._recorder, _system_prompt(request.messages)
        recorder.processed()
        recorder.settings = _settings(request)
        instructions = getattr(request.messages[-1], "instructions", None)
        recorder.instruct("\n\n".join(filter(None, [*(p.content for p in prompt), instructions])))
        if self._context is None:
            return
        recorder.context = self._context(recorder.chat)
        sent = to_messages(recorder.context)
        if isinstance(sent[-1], ModelRequest):
            sent[-1].instructions = instructions
        if isinstance(first := sent[0], ModelRequest):
            sent[0] = replace(first, parts=[*prompt, *first.parts])
        elif prompt:
            sent.insert(0, ModelRequest(prompt))
        request.messages = sent


class _Unrecorded(AbstractCapability[Any]):
    """Keeps a run that has no session to the limits of the `call` that it is inside."""

    def __init__(self, call: Attempt) -> None:
        self._call = call

    async def wrap_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, handler: Any
    ) -> Any:
        if _is_recorded(ctx):
            return await handler(request_context)
        await require_within_limits(self._call.stream, _model_name(request_context))
        response = await handler(request_context)
        usage, model = usage_of(response.usage), response.model_name
        await to_its_end(record_sub_agent, self._call, usage, model, ctx.usage)
        return response


def _model_name(request: ModelRequestContext) -> str | None:
    """None for a fallback, since nobody knows yet which of its models will answer."""
    return None if isinstance(request.model, FallbackModel) else request.model.model_name


def _settings(request: ModelRequestContext) -> dict[str, Any]:
    given = request.model_request_parameters
    functions = [*given.function_tools, *given.output_tools]
    tools = [function_schema(f.name, f.description, f.parameters_json_schema) for f in functions]
    tools += [{"type": tool.kind} for tool in given.native_tools]
    stated = {"model": request.model.model_name, **(request.model_settings or {})}
    return settings_of({**stated, "tools": tools} if tools else stated)


def _system_prompt(messages: list[ModelMessage]) -> list[SystemPromptPart]:
    opening = takewhile(lambda part: isinstance(part, SystemPromptPart), messages[0].parts)
    return [part for part in opening if isinstance(part, SystemPromptPart)]


def _is_recorded(ctx: RunContext[Any]) -> bool:
    return any(isinstance(one, KernelCapability) for one in ctx.capabilities.values())


def _is_asking() -> bool:
    """Whether a run that is recorded here is calling its model, so that a capture need not."""
    ctx = internals.current_run()
    return ctx is not None and not ctx.tool_call_id and _is_recorded(ctx)


adapters.append(_is_asking)
internals.add_to_runs(lambda: (call := limited_caller()) and _Unrecorded(call))
