"""Run hooks that record what the SDK's sessions drop."""

import time
from types import TracebackType
from typing import Any, Self

from agents import (
    Agent,
    AgentHookContext,
    FunctionTool,
    ModelResponse,
    RunContextWrapper,
    RunHooks,
    Tool,
    TResponseInputItem,
)

from ...errors import InvalidInput
from ...events import Reply, State
from ...polling import seconds_since, to_its_end
from ...runs.children import join_caller
from ...runs.run import fail
from ...runs.terms import OnUncertain, check_policy
from .. import lifecycle, spending
from . import facts, history, private
from .items import FRAMEWORK
from .recorder import Recorder, Response, is_trip
from .session import KernelSession, link_of
from .tool_calls import ToolCalls


class KernelHooks(RunHooks[Any]):
    """Records tool starts, real errors, durations, usage and handoffs, and guards each call.

    Pass it as `Runner.run(..., session=session, hooks=)`, for one run at a time. Inside `with` or
    `async with`, an exception that ends the run is recorded too. A call that may have run raises
    `UncertainCall`, unless `uncertain` is "report". `model` names the model in the log, if the
    SDK knows it by another name. A subclass must await each hook that it overrides.
    """

    def __init__(
        self, session: KernelSession, *, uncertain: OnUncertain = "raise", model: str | None = None
    ) -> None:
        if not isinstance(session, KernelSession):
            raise InvalidInput("KernelHooks takes the run's session. Pass KernelSession(chat).")
        check_policy(uncertain)
        private.check()
        self._link = link = link_of(session)
        self._stream, self._model = link.stream, model
        self._recorder = link.recorder = Recorder(link.stream, link.sent, uncertain)
        self._calls = ToolCalls(self._recorder)
        self._account: spending.Account | None = None
        self._asked = 0.0

    def __enter__(self) -> Self:
        self._link.recorder = self._recorder
        self._recorder.reset()
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        recorder, self._link.recorder = self._recorder, None
        self._calls.close(failed=error is not None)
        blocked = is_trip(type(error).__name__)
        if blocked or (error is None and recorder.answered):
            recorder.end_step(blocked=blocked)
        else:
            recorder.interrupt(paused=error is None)
        account, self._account = self._account, None
        if account:
            account.close(self._stream)
        if error is not None and recorder.begun:
            fail(self._stream, error)
        elif error is None and recorder.answered:
            lifecycle.complete(self._stream)

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        await to_its_end(self.__exit__, kind, error, traceback)

    async def on_agent_start(self, context: AgentHookContext[Any], agent: Agent[Any]) -> None:
        """Deal with the calls that an interrupted run, or a handoff's filter, left open."""
        await to_its_end(self._join, context)
        await to_its_end(self._recorder.end_step)
        await to_its_end(self._recorder.catch_up, context.turn_input)

    async def on_agent_end(
        self, context: AgentHookContext[Any], agent: Agent[Any], output: Any
    ) -> None:
        """Note that the run has its answer."""
        self._recorder.answered = True
        if self._account:
            self._account.leave()

    async def on_llm_start(
        self,
        context: RunContextWrapper[Any],
        agent: Agent[Any],
        system_prompt: str | None,
        input_items: list[TResponseInputItem],
    ) -> None:
        """Record the instructions, if they have changed."""
        await to_its_end(self._join, context)
        if self._link.sent.context is None:
            await to_its_end(self._recorder.end_step)
            self._recorder.input = input_items
            self._recorder.mend()
            await to_its_end(lifecycle.instruct, self._stream, system_prompt)
        self._recorder.begun |= self._link.read is None
        self._asked = time.perf_counter()

    async def on_llm_end(
        self, context: RunContextWrapper[Any], agent: Agent[Any], response: ModelResponse
    ) -> None:
        """Keep the model call's settings, usage and duration for its reply."""
        items = [
            {key: value for key, value in item.items() if (key, value) != ("status", None)}
            for item in response.to_input_items()
        ]
        config = self._link.config
        model, usage = self._model or facts.model_name(agent, config), facts.usage(response.usage)
        reply = Reply(
            "",
            model=model,
            usage=facts.charged(usage, items, agent, config),
            id=response.response_id,
            duration=seconds_since(self._asked),
        )
        self._recorder.response = Response(items, reply, facts.settings(agent, model))
        self._recorder.input, self._recorder.begun = [], True
        if self._account:
            self._account.recorded(usage)

    async def on_tool_start(
        self, context: RunContextWrapper[Any], agent: Agent[Any], tool: Tool
    ) -> None:
        """Record the call and claim it, durably, before its tool runs."""
        await self._calls.start(context, tool, await to_its_end(self._start, context, agent, tool))

    async def on_tool_end(
        self, context: RunContextWrapper[Any], agent: Agent[Any], tool: Tool, result: object
    ) -> None:
        """Record the result, with its duration and any exception behind it."""
        await to_its_end(self._calls.end, context, tool, result)

    async def on_handoff(
        self, context: RunContextWrapper[Any], from_agent: Agent[Any], to_agent: Agent[Any]
    ) -> None:
        """Record which agent took over from which."""
        handoff = State(FRAMEWORK, "handoff", {"from": from_agent.name, "to": to_agent.name})
        self._recorder.afterwards.append(handoff)

    def _start(
        self, context: RunContextWrapper[Any], agent: Agent[Any], tool: Tool
    ) -> spending.Account:
        recorder, link = self._recorder, self._link
        link.config = getattr(context, "run_config", None) or link.config
        with recorder.lock:
            account = self._join(context)
            items = recorder.response.items if recorder.response else []
            recorder.begun = True
            step = recorder.write_ahead(facts.screened(context, agent, items))
            step.unclear += not isinstance(tool, FunctionTool)
        return account

    def _join(self, context: RunContextWrapper[Any]) -> spending.Account:
        """The run's account of tokens. A new counter is the only sign that a new run has begun."""
        recorder = self._link.recorder = self._recorder
        if self._account and self._account.counter is context.usage:
            return self._account
        # A resumed run starts its tools before it touches the session.
        if any(map(private.is_encrypted, history.latest(self._stream, 1))):
            raise private.refuse_encryption()
        join_caller(self._stream)
        recorder.interrupt()
        if recorder.answered:
            recorder.reset()
        self._account = spending.Account(context.usage, facts.usage)
        return self._account
