"""The hooks through which Pydantic AI reads from a session and writes to it."""

import copy
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import Any

from pydantic_ai import (
    AgentRunResult,
    CallToolsNode,
    DeferredToolRequests,
    RunContext,
    UserPromptNode,
)
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering
from pydantic_ai.messages import (
    ModelMessage,
    ModelRequest,
    ModelResponse,
    SystemPromptPart,
    ToolCallPart,
)
from pydantic_ai.models import Model, ModelRequestContext
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.output import OutputContext
from pydantic_ai.tools import ToolDefinition

from ...capture.http import adapters
from ...errors import KernelError
from ...log import Session, stream_of
from ...polling import seconds_since, to_its_end
from ...runs.guard import Attempt
from ...runs.run import fail
from ...runs.terms import OnUncertain, check_policy
from ...runs.workers import OnBusy, Turn
from .. import lifecycle, spending
from . import own_history, private, writing
from .reading import to_messages, unanswered
from .recorder import Recorder, keys_of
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
        context: lifecycle.Projection | None = None,
        uncertain: OnUncertain = "raise",
        busy: OnBusy = "wait",
    ) -> None:
        self._stream = stream_of(chat)
        check_policy(uncertain)
        private.check()
        if context is not None:
            lifecycle.check_projection(context)
        self._chat, self._context, self._busy = chat, context, busy
        self._recorder = Recorder(Turn(self._stream, busy), uncertain)
        self._unprocessed: set[object] = set()

    @classmethod
    def get_serialization_name(cls) -> None:
        """None: an open session cannot be written in an agent's spec."""

    def get_ordering(self) -> CapabilityOrdering:
        """Outermost, so that it records what the other capabilities made of a call."""
        return CapabilityOrdering(position="outermost")

    async def for_run(self, ctx: RunContext[Any]) -> "KernelCapability":
        """A copy with the state of one run."""
        fresh = copy.copy(self)
        fresh._begin(await lifecycle.session_for_run(self._chat))  # noqa: SLF001
        return fresh

    async def wrap_run(self, ctx: RunContext[Any], *, handler: Any) -> AgentRunResult[Any]:
        """Wait for the session's turn, and record how the run ends."""
        async with self._recorder.turn.aheld():
            return await self._run(ctx, handler)

    def _begin(self, chat: Session) -> None:
        self._chat, self._stream = chat, stream_of(chat)
        self._recorder = Recorder(Turn(self._stream, self._busy), self._recorder.uncertain)

    async def _run(self, ctx: RunContext[Any], handler: Any) -> AgentRunResult[Any]:
        self._recorder.account = account = spending.Account(ctx.usage, writing.usage_of)
        try:
            result: AgentRunResult[Any] = await handler()
        except BaseException as error:
            await to_its_end(self._failed, ctx.run_id, account, error)
            raise
        await to_its_end(self._ended, ctx.run_id, account, result)
        return result

    async def before_node_run(self, ctx: RunContext[Any], *, node: Any) -> Any:
        """Load the history before the first step, and record what is new before each other."""
        if not isinstance(node, UserPromptNode):
            await self._catch_up(ctx, checked=not isinstance(node, CallToolsNode))
            return node
        recorder = self._recorder
        said = await to_its_end(recorder.prompt_of, node, list(ctx.messages))
        if said is not None and node.deferred_tool_results is None:
            tools = partial(private.tools_of, ctx)
            await lifecycle.abandon_open_calls(self._stream, recorder.uncertain, tools)
        node, pieces = await to_its_end(recorder.begin, node, said)
        history = own_history.messages(pieces)
        if history and ctx.agent is not None:
            # The agent adds its system prompt only to an empty history.
            prompt = await ctx.agent.system_prompt_parts(
                deps=ctx.deps,
                model=ctx.model if isinstance(ctx.model, Model) else None,
                message_history=history,
                prompt=ctx.prompt,
                usage=ctx.usage,
            )
            history = own_history.messages(pieces, prompt)
            self._recorder.opening = [part.content for part in prompt]
        resumes = node.user_prompt is None and unanswered(history)
        if resumes and isinstance(history[-1], ModelRequest):
            private.mark_paused(history[-1])
        ctx.messages[:] = history
        return node

    async def wrap_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, handler: Any
    ) -> ModelResponse:
        """Record the request before a processor changes it, check the limits, and time it."""
        recorder = self._recorder
        await self._catch_up(ctx)
        await lifecycle.require_within_limits(self._stream, _model_name(request_context))
        if recorder.opening is None:
            recorder.opening = [part.content for part in _system_prompt(ctx.messages)]
        recorder.processing, recorder.asked = True, time.perf_counter()
        self._unprocessed = keys_of(ctx.messages)
        try:
            response: ModelResponse = await handler(request_context)
        finally:
            recorder.duration = seconds_since(recorder.asked)
            if recorder.processing:
                await to_its_end(recorder.processed, self._unprocessed)
        recorder.heard(response)
        return response

    async def prepare_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        """Record the instructions, and with a `context`, send that in place of the history."""
        self._recorder.messages = ctx.messages
        await to_its_end(self._recorder.processed, self._unprocessed)
        self._recorder.settings = writing.settings(request_context)
        messages = request_context.messages
        prompt = _system_prompt(messages)
        instructions = getattr(messages[-1], "instructions", None)
        text = "\n\n".join(filter(None, [*(part.content for part in prompt), instructions]))
        await to_its_end(lifecycle.instruct, self._stream, text)
        if self._context is not None:
            sent = await to_its_end(self._project, self._context)
            if isinstance(sent[-1], ModelRequest):
                sent[-1].instructions = instructions
            request_context.messages = _opened_with(prompt, sent)
        self._recorder.asked = time.perf_counter()
        return request_context

    async def wrap_tool_execute(
        self,
        ctx: RunContext[Any],
        *,
        call: ToolCallPart,
        tool_def: ToolDefinition,
        args: dict[str, Any],
        handler: Any,
    ) -> Any:
        """Run the call at most once, and record its result, duration and any exception."""
        return await guarded(self._recorder, ctx, call, partial(handler, args))

    async def wrap_output_process(
        self, ctx: RunContext[Any], *, output_context: OutputContext, output: Any, handler: Any
    ) -> Any:
        """An output function is guarded as a tool is."""
        if not output_context.has_function or ctx.partial_output or not output_context.tool_call:
            return await handler(output)
        return await guarded(
            self._recorder, ctx, output_context.tool_call, partial(handler, output)
        )

    async def _catch_up(self, ctx: RunContext[Any], checked: bool = True) -> None:
        self._recorder.messages = ctx.messages
        await to_its_end(partial(self._recorder.catch_up, ctx.run_id, checked=checked))

    def _project(self, context: lifecycle.Projection) -> list[ModelMessage]:
        self._recorder.sent = context(self._chat)
        return to_messages(self._recorder.sent)

    def _ended(
        self, run_id: str | None, account: spending.Account, result: AgentRunResult[Any]
    ) -> None:
        recorder = self._recorder
        recorder.messages = result.all_messages()
        recorder.catch_up(run_id)
        if not isinstance(result.output, DeferredToolRequests):
            recorder.complete()
        account.close(self._stream)
        own_history.keep(self._stream, recorder.messages, recorder.opening or [])

    def _failed(self, run_id: str | None, account: spending.Account, error: BaseException) -> None:
        with suppress(KernelError):
            # A run that was cancelled, or left by its caller, has had nothing blocked.
            self._recorder.catch_up(run_id, failed=True, checked=not isinstance(error, Exception))
            account.close(self._stream)
        account.leave()
        if self._recorder.begun:
            fail(self._stream, error)


class _Delegate(AbstractCapability[Any]):
    """Counts each model call of a run that has no session, against the limits of its caller."""

    def __init__(self, call: Attempt) -> None:
        self._call = call

    async def wrap_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, handler: Any
    ) -> Any:
        if _is_recorded(ctx):
            return await handler(request_context)
        await lifecycle.require_within_limits(self._call.stream, _model_name(request_context))
        response = await handler(request_context)
        account, usage = spending.Account(ctx.usage, writing.usage_of), response.usage
        await to_its_end(
            account.delegated, self._call, writing.usage_of(usage), response.model_name
        )
        return response


def _model_name(request: ModelRequestContext) -> str | None:
    """None for a fallback, since nobody knows yet which of its models will answer."""
    return None if isinstance(request.model, FallbackModel) else request.model.model_name


def _is_recorded(ctx: RunContext[Any]) -> bool:
    return any(isinstance(one, KernelCapability) for one in ctx.capabilities.values())


def _is_asking() -> bool:
    """Whether a run that is recorded here makes this model call, which a capture then leaves."""
    ctx = private.current_run()
    return ctx is not None and not ctx.tool_call_id and _is_recorded(ctx)


adapters.append(_is_asking)
private.add_to_runs(lambda: (call := spending.limited_caller()) and _Delegate(call))


def _system_prompt(messages: list[ModelMessage]) -> list[SystemPromptPart]:
    opening = takewhile(lambda part: isinstance(part, SystemPromptPart), messages[0].parts)
    return [part for part in opening if isinstance(part, SystemPromptPart)]


def _opened_with(
    prompt: list[SystemPromptPart], messages: list[ModelMessage]
) -> list[ModelMessage]:
    first, *rest = messages
    if isinstance(first, ModelRequest):
        return [replace(first, parts=[*prompt, *first.parts]), *rest]
    return [ModelRequest(prompt), *messages] if prompt else messages
