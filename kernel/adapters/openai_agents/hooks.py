"""What is put around each run on a `KernelSession`: its turn, its guard, and its record."""

import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import Any, Self

from agents import (
    Agent,
    AgentHookContext,
    FunctionTool,
    ModelResponse,
    RunConfig,
    RunContextWrapper,
    RunHooks,
    RunState,
    Tool,
    TResponseInputItem,
    UserError,
)
from agents.memory import OpenAIResponsesCompactionSession

from ...errors import InvalidInput, KernelError, LimitExceeded
from ...events import Reply, State
from ...polling import seconds_since, to_its_end
from ...runs import guard
from ...runs import workers as turns
from ...runs.branches import join_caller
from ...runs.run import fail
from ...runs.terms import OnUncertain, check_policy
from .. import lifecycle, spending
from . import facts, private
from . import session as history
from . import tools as tool_calls
from .items import FRAMEWORK
from .recorder import Recorder, Response, is_trip
from .session import KernelSession, Link, in_run, link_of


class KernelHooks(RunHooks[Any]):
    """Options for the runs on a session: pass it as `Runner.run(..., session=session, hooks=)`.

    A call that may have run raises `UncertainCall`, unless `uncertain` is "report". `busy` is as
    in `Session.run`. `model` names the model in the log, if the SDK knows it by another name.
    """

    def __init__(
        self,
        session: KernelSession,
        *,
        uncertain: OnUncertain = "raise",
        busy: turns.OnBusy = "wait",
        model: str | None = None,
    ) -> None:
        if not isinstance(session, KernelSession):
            raise InvalidInput("KernelHooks takes the run's session. Pass KernelSession(chat).")
        check_policy(uncertain)
        turns.check_policy(busy)
        self._options = session, uncertain, busy, model

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        pass

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        pass


async def around_run(
    run: Callable[[Any], Awaitable[Any]], agent: Any, input: Any, given: dict[str, Any]
) -> Any:
    """Every run of the SDK passes here. One that is not on a `KernelSession` is left alone."""
    session, hooks, config = given.get("session"), given["hooks"], given.get("run_config")
    while isinstance(session, OpenAIResponsesCompactionSession):
        session = session.underlying_session
    options = hooks
    if not isinstance(hooks, KernelHooks):
        options = KernelHooks(session) if isinstance(session, KernelSession) else None
    # A run inside one of our tools must not be taken for the run around it.
    caller = tool_calls.in_run.get()
    outer_link, outer_calls = in_run.set(None), tool_calls.in_run.set(None)
    config = RunConfig(**config) if isinstance(config, dict) else config
    try:
        if options is None:
            # An `EncryptedSession` may store nothing in plain text, but can wait for its turn.
            async with AsyncExitStack() as stack:
                if isinstance(inner := getattr(session, "underlying_session", None), KernelSession):
                    turn = turns.Turn(link_of(inner).stream, "wait")
                    await stack.enter_async_context(turn.aheld())
                if call := spending.limited_caller():
                    hooks = _Delegate(call, hooks, config)
                return await run(hooks)
        own, uncertain, busy, model = options._options  # noqa: SLF001
        link = Link(await lifecycle.session_for_run(link_of(own).chat))
        in_run.set((own, link))
        link.recorder = Recorder(turn := turns.Turn(link.stream, busy), link.sent, uncertain)
        async with turn.aheld():
            ours = _Run(link, link.recorder, hooks, config, model)
            return await ours.carry_out(run, agent, input)
    except LimitExceeded as error:
        if caller:  # The SDK would tell the caller's model of it, and go on.
            caller.refusal = error
        raise
    finally:
        # A coroutine that is dropped unfinished is closed in another context.
        with suppress(ValueError):
            in_run.reset(outer_link)
            tool_calls.in_run.reset(outer_calls)


class _Delegate(RunHooks[Any]):
    """Counts each model call of a run that has no session, against the limits of its caller."""

    def __init__(self, call: guard.Attempt, own: RunHooks[Any], config: RunConfig | None) -> None:
        self._call, self._own, self._config = call, own, config
        for name in dir(self):
            if name.startswith("on_") and name not in vars(_Delegate):
                setattr(self, name, getattr(own, name))

    async def on_llm_start(self, context: Any, agent: Agent[Any], *sent: Any) -> None:
        model = facts.model_name(agent, self._config)
        await lifecycle.require_within_limits(self._call.stream, model)
        await self._own.on_llm_start(context, agent, *sent)

    async def on_llm_end(self, context: Any, agent: Agent[Any], response: ModelResponse) -> None:
        usage, model = facts.usage(response.usage), facts.model_name(agent, self._config)
        account = spending.Account(context.usage, facts.usage)
        await to_its_end(account.delegated, self._call, usage, model)
        await self._own.on_llm_end(context, agent, response)


class _Run(RunHooks[Any]):
    """The hooks of one run. They record what a session never sees, and call the user's own."""

    def __init__(
        self,
        link: Link,
        recorder: Recorder,
        own: RunHooks[Any],
        config: RunConfig | None,
        model: str | None,
    ) -> None:
        self._link, self._stream, self._recorder = link, link.stream, recorder
        self._own, self._config, self._model = own, config, model
        self._calls = tool_calls.ToolCalls(recorder)
        self._agents: list[Agent[Any]] = []
        self._account: spending.Account | None = None
        self._asked = 0.0
        # What a streamed run raises to its reader.
        self.error: BaseException | None = None

    async def carry_out(self, run: Callable[[Any], Awaitable[Any]], agent: Any, input: Any) -> Any:
        tool_calls.in_run.set(self._calls)
        self._agents = list(private.agents_from(agent, input))
        for each in self._agents:
            tool_calls.watch(*each.tools)
        private.rebind_shells(input)
        await to_its_end(self._begin)
        self._recorder.begun = self._recorder.continues = input == []
        if not isinstance(input, RunState):
            await self._recorder.catch_up(input, self._tools)
        try:
            result = await self._unwrapped(run)
        except BaseException as error:
            # Whatever stops the failure being recorded must not hide the failure itself.
            with suppress(KernelError):
                await to_its_end(self._end, self._calls.refusal or self.error or error)
            raise
        await to_its_end(self._end, self.error)
        return result

    async def _unwrapped(self, run: Callable[[Any], Awaitable[Any]]) -> Any:
        """The run, raising our errors as they are. The SDK wraps or swallows those of a tool."""
        try:
            result = await run(self)
        except UserError as error:
            if not isinstance(error.__cause__, KernelError):
                raise
            self._calls.refusal = error.__cause__
        if self._calls.refusal:
            raise self._calls.refusal
        return result

    async def on_agent_start(self, context: AgentHookContext[Any], agent: Agent[Any]) -> None:
        """Deal with the calls that a resumed state, or a handoff's filter, left open."""
        self._join(context)
        tool_calls.watch(*agent.tools)
        await to_its_end(self._end_step)
        await self._recorder.catch_up(context.turn_input, self._tools)
        await self._own.on_agent_start(context, agent)

    async def on_agent_end(
        self, context: AgentHookContext[Any], agent: Agent[Any], output: Any
    ) -> None:
        self._recorder.answered = True
        if self._account:
            self._account.leave()
        await self._own.on_agent_end(context, agent, output)

    async def on_llm_start(
        self,
        context: RunContextWrapper[Any],
        agent: Agent[Any],
        system_prompt: str | None,
        input_items: list[TResponseInputItem],
    ) -> None:
        """Record the instructions, if they have changed, and check the limits."""
        if self._calls.refusal:
            raise self._calls.refusal
        await self._own.on_llm_start(context, agent, system_prompt, input_items)
        self._join(context)
        await to_its_end(self._calls.close_built_in)
        if self._link.sent.context is None:
            await to_its_end(self._recorder.end_step)
            self._recorder.input = input_items
            self._recorder.mend()
            await to_its_end(lifecycle.instruct, self._stream, system_prompt)
        self._recorder.begun |= self._link.read is None
        model = self._model or facts.model_name(agent, self._config)
        check = partial(lifecycle.require_within_limits, self._stream, model)
        if self._recorder.begun:
            await check()
        else:
            self._link.once_begun = check
        self._asked = time.perf_counter()

    async def on_llm_end(
        self, context: RunContextWrapper[Any], agent: Agent[Any], response: ModelResponse
    ) -> None:
        """Keep the model call's settings, usage and duration for its reply."""
        items = [
            {key: value for key, value in item.items() if (key, value) != ("status", None)}
            for item in response.to_input_items()
        ]
        config = self._config
        model, usage = self._model or facts.model_name(agent, config), facts.usage(response.usage)
        reply = Reply(
            "",
            model=model,
            usage=facts.charged(usage, items, agent, config),
            id=response.response_id,
            duration=seconds_since(self._asked),
        )
        self._recorder.response = Response(items, reply, facts.settings(agent, model))
        self._recorder.input, self._recorder.begun, self._link.once_begun = [], True, None
        if self._account:
            self._account.recorded(usage)
        await self._own.on_llm_end(context, agent, response)

    async def on_tool_start(
        self, context: RunContextWrapper[Any], agent: Agent[Any], tool: Tool
    ) -> None:
        """Record the call and claim it, durably, unless the user's hook stops it first."""
        await self._own.on_tool_start(context, agent, tool)
        self._calls.account = self._join(context)
        await to_its_end(self._write_ahead, context, agent, tool)
        await self._calls.start(context, tool)

    async def on_tool_end(
        self, context: RunContextWrapper[Any], agent: Agent[Any], tool: Tool, result: object
    ) -> None:
        """Record the result, with its duration and any exception behind it."""
        await to_its_end(self._calls.end, context, tool, result)
        await self._own.on_tool_end(context, agent, tool, result)

    async def on_handoff(
        self, context: RunContextWrapper[Any], from_agent: Agent[Any], to_agent: Agent[Any]
    ) -> None:
        handoff = State(FRAMEWORK, "handoff", {"from": from_agent.name, "to": to_agent.name})
        self._recorder.afterwards.append(handoff)
        await self._own.on_handoff(context, from_agent, to_agent)

    async def _tools(self) -> dict[str, object]:
        tools = [tool for agent in self._agents for tool in agent.tools]
        for agent in self._agents:
            # A filter may need the run's own context. Without its hints a tool is not repeatable.
            with suppress(Exception):
                tools += await agent.get_mcp_tools(RunContextWrapper(None))
        return {tool.name: private.function_of(tool) for tool in reversed(tools)}

    def _begin(self) -> None:
        # A resumed run starts its tools before it touches the session.
        if any(map(private.is_encrypted, history.latest(self._stream, 1))):
            raise private.refuse_encryption()
        join_caller(self._stream)

    def _end_step(self) -> None:
        self._recorder.end_step()
        self._calls.close_built_in()

    def _end(self, error: BaseException | None) -> None:
        recorder = self._recorder
        self._calls.close(failed=error is not None)
        blocked = is_trip(type(error).__name__)
        if blocked or (error is None and recorder.answered):
            recorder.end_step(blocked=blocked)
        else:
            recorder.interrupt(paused=error is None)
        if self._account:
            self._account.close(self._stream)
        if error is not None and recorder.begun:
            fail(self._stream, error)
        elif error is None and recorder.answered:
            lifecycle.complete(self._stream)

    def _write_ahead(self, context: RunContextWrapper[Any], agent: Agent[Any], tool: Tool) -> None:
        recorder = self._recorder
        with recorder.lock:
            items = recorder.response.items if recorder.response else []
            recorder.begun = True
            step = recorder.write_ahead(facts.screened(context, agent, items))
            step.unclear += not isinstance(tool, FunctionTool)

    def _join(self, context: RunContextWrapper[Any]) -> spending.Account:
        """The run's account of tokens."""
        self._account = self._account or spending.Account(context.usage, facts.usage)
        return self._account
