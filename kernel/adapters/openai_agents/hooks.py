"""What is put around each run of the SDK: its turn, its limits, and the hooks that record it."""

import time
from collections.abc import Awaitable
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

import agents
from agents import Agent, Handoff, ModelResponse, RunConfig, RunHooks, RunState, Tool
from msgspec.structs import replace

from ...capture.http import adapters
from ...errors import InvalidInput, KernelError, LimitExceeded
from ...events import Reply, State, Usage
from ...formats.payloads import obj, tier, units, without_nulls
from ...formats.responses import fees
from ...formats.settings import settings_of
from ...polling import seconds_since, to_its_end
from ...runs import terms, workers
from ...runs.branches import join_caller
from ..recorder import (
    Account,
    limited_caller,
    record_sub_agent,
    require_within_limits,
    session_for_run,
)
from ..tools import function_schema
from . import internals, session, tools
from .internals import Run
from .items import FRAMEWORK, model_name, usage_of
from .recorder import ItemRecorder
from .session import KernelSession


class KernelHooks(nullcontext["KernelHooks"], RunHooks[Any]):
    """Options for the runs on a session: pass it as `Runner.run(..., session=session, hooks=)`.

    A call that may have run raises `UncertainCall`, unless `uncertain` is "report". `busy` is as
    in `Session.run`. `model` names the model in the log, if the SDK knows it by another name.
    """

    def __init__(
        self,
        session: KernelSession,
        *,
        uncertain: terms.OnUncertain = "raise",
        busy: workers.OnBusy = "wait",
        model: str | None = None,
    ) -> None:
        if not isinstance(session, KernelSession):
            raise InvalidInput("KernelHooks takes the run's session. Pass KernelSession(chat).")
        terms.check_policy(uncertain)
        workers.check_policy(busy)
        super().__init__(self)
        self._options = session, uncertain, busy, model


async def around_run(run: Run, agent: Any, input: Any, given: dict[str, Any]) -> Any:
    """Every run of the SDK passes here. One that has nothing to do with a log is left alone."""
    # A run inside one of our tools must not be taken for the run around it.
    caller = tools.in_run.get()
    outer_run, outer_calls = session.in_run.set(None), tools.in_run.set(None)
    try:
        return await _dispatch(run, agent, input, given)
    except LimitExceeded as error:
        if caller:  # The SDK would tell the caller's model of it, and go on.
            caller.refusal = error
        raise
    finally:
        # A coroutine that is dropped unfinished is closed in another context.
        with suppress(ValueError):
            session.in_run.reset(outer_run)
            tools.in_run.reset(outer_calls)


async def _dispatch(run: Run, agent: Any, input: Any, given: dict[str, Any]) -> Any:
    hooks, config = given["hooks"], given.get("run_config")
    config = RunConfig(**config) if isinstance(config, dict) else config
    layers = internals.layers_of(given.get("session"))
    own = next((layer for layer in layers if isinstance(layer, KernelSession)), None)
    has_options = isinstance(hooks, KernelHooks)
    if not has_options and own is None:
        return await run(_Unrecorded(hooks, config) if limited_caller() else hooks)
    # A wrapper may hide what the items say, so the hooks must not write that beside them.
    wrapper = "" if has_options or layers[0] is own else type(layers[0]).__name__
    options: Any = hooks._options if has_options else (own, "raise", "wait", None)  # noqa: SLF001
    own, uncertain, busy, model = options
    assert own is not None
    if (has_options or own._has_budget) and any(map(internals.encrypts, layers)):  # noqa: SLF001
        raise internals.encryption_error()
    chat = await session_for_run(own._outside_runs.chat)  # noqa: SLF001
    session.in_run.set((own, recorder := ItemRecorder(chat, uncertain, busy)))
    async with recorder.turn.aheld():
        if not wrapper:
            return await _Recorded(recorder, hooks, config, model).carry_out(run, agent, input)
        if recorder.stream.journal.policy.limits:
            raise _wrapper_error(wrapper, "its limits cannot be kept", "open the log without them")
        return await _raising_our_errors(run(_Unrecorded(hooks, config, wrapper)))


def _wrapper_error(wrapper: str, harm: str, way_out: str) -> InvalidInput:
    return InvalidInput(
        f"This run's KernelSession is wrapped in {wrapper}, so {harm}. Pass the KernelSession "
        f"itself, or {way_out}. If the wrapper hides nothing from the log, pass "
        "hooks=KernelHooks(session)."
    )


async def _raising_our_errors(run: Awaitable[Any]) -> Any:
    """The SDK wraps what is raised around a tool in an error of its own."""
    try:
        return await run
    except agents.UserError as error:
        if not isinstance(ours := error.__cause__, KernelError):
            raise
    raise ours


def _is_asking() -> bool:
    """Whether a run with a session is calling its model, so that a capture need not record that."""
    span = agents.get_current_span() if session.in_run.get() else None
    return span is not None and span.span_data.type in ("generation", "response")


adapters.append(_is_asking)


class _Unrecorded(RunHooks[Any]):
    """The hooks of a run that is not recorded, around the user's `own`.

    Inside a tool, it keeps to its caller's limits. Under a `wrapper` of a `KernelSession`, no guard
    stands before its tools, so only repeatable ones may run.
    """

    def __init__(self, own: RunHooks[Any], config: RunConfig | None, wrapper: str = "") -> None:
        self._own, self._config, self._wrapper = own, config, wrapper
        self._caller = limited_caller()
        for name in dir(self):
            if name.startswith("on_") and name not in vars(_Unrecorded):
                setattr(self, name, getattr(own, name))

    async def on_llm_start(self, context: Any, agent: Agent[Any], *sent: Any) -> None:
        if self._caller:
            await require_within_limits(self._caller.stream, model_name(agent, self._config))
        await self._own.on_llm_start(context, agent, *sent)

    async def on_llm_end(self, context: Any, agent: Agent[Any], response: ModelResponse) -> None:
        if self._caller:
            usage, model = usage_of(response.usage), model_name(agent, self._config)
            await to_its_end(record_sub_agent, self._caller, usage, model, context.usage)
        await self._own.on_llm_end(context, agent, response)

    async def on_tool_start(self, context: Any, agent: Agent[Any], tool: Tool) -> None:
        if self._wrapper and not terms.is_repeatable(internals.function_of(tool)):
            harm = f"{tool.name} was not run: nothing would keep it from running twice"
            raise _wrapper_error(self._wrapper, harm, "mark a harmless tool @kernel.repeatable")
        await self._own.on_tool_start(context, agent, tool)


class _Recorded(RunHooks[Any]):
    """The hooks of one run. They record what a session never sees, and call the user's `own`."""

    def __init__(
        self,
        recorder: ItemRecorder,
        own: RunHooks[Any],
        config: RunConfig | None,
        model: str | None,
    ) -> None:
        self._recorder, self._calls = recorder, tools.ToolCalls(recorder)
        self._own, self._config, self._model = own, config, model
        self._agents: list[Agent[Any]] = []
        self._answered = False
        # What a streamed run raises to its reader.
        self.error: BaseException | None = None

    async def carry_out(self, run: Run, agent: Any, input: Any) -> Any:
        recorder, calls = self._recorder, self._calls
        terms.check_policy(recorder.uncertain)
        tools.in_run.set(calls)
        self._agents = list(internals.agents_from(agent, input))
        tools.watch(*(tool for each in self._agents for tool in each.tools))
        internals.rebind_shells(input)
        await to_its_end(self._begin)
        recorder.hooked = True
        recorder.begun = recorder.continues = input == []
        if not isinstance(input, RunState):
            await recorder.catch_up(input, self._tools)
        try:
            result = await _raising_our_errors(run(self))
            if calls.refusal:  # The SDK has swallowed it, as the error of a tool.
                raise calls.refusal
        except BaseException as error:
            # Whatever stops the failure being recorded must not hide the failure itself.
            with suppress(KernelError):
                ours = error if isinstance(error, KernelError) else calls.refusal
                await to_its_end(self._end, ours or self.error or error)
            raise
        await to_its_end(self._end, self.error)
        return result

    async def on_agent_start(self, context: Any, agent: Agent[Any]) -> None:
        """Deal with the calls that a resumed state, or a handoff's filter, left open."""
        self._account(context)
        tools.watch(*agent.tools)
        await to_its_end(self._recorder.end_step)
        await self._calls.close_built_in()
        await self._recorder.catch_up(context.turn_input, self._tools)
        await self._own.on_agent_start(context, agent)

    async def on_agent_end(self, context: Any, agent: Agent[Any], output: Any) -> None:
        self._answered = True
        self._recorder.leave_account()
        await self._own.on_agent_end(context, agent, output)

    async def on_llm_start(
        self, context: Any, agent: Agent[Any], system_prompt: str | None, input_items: list[Any]
    ) -> None:
        """Record the instructions, if they have changed, and check the limits."""
        recorder = self._recorder
        if self._calls.refusal:
            raise self._calls.refusal
        await self._own.on_llm_start(context, agent, system_prompt, input_items)
        self._account(context)
        await self._calls.close_built_in()
        if recorder.context is None:
            await to_its_end(recorder.end_step)
            recorder.input = input_items
            recorder.mend()
            await to_its_end(recorder.instruct, system_prompt)
        recorder.begun |= recorder.read is None
        model = self._model or model_name(agent, self._config)
        if recorder.begun:
            await require_within_limits(recorder.stream, model)
        else:
            recorder.check_limits = partial(require_within_limits, recorder.stream, model)
        recorder.asked = time.perf_counter()

    async def on_llm_end(self, context: Any, agent: Agent[Any], response: ModelResponse) -> None:
        """Keep the model call's settings, usage and duration for its reply."""
        recorder, usage = self._recorder, usage_of(response.usage)
        items = [
            {key: value for key, value in item.items() if (key, value) != ("status", None)}
            for item in response.to_input_items()
        ]
        facts = Reply(
            "",
            model=self._model or model_name(agent, self._config),
            usage=_with_charges(usage, items, agent, self._config),
            id=response.response_id,
            duration=seconds_since(recorder.asked),
        )
        recorder.response, recorder.settings = (items, facts), _settings(agent, facts.model)
        recorder.input, recorder.begun, recorder.check_limits = [], True, None
        self._account(context).recorded(usage)
        await self._own.on_llm_end(context, agent, response)

    async def on_tool_start(self, context: Any, agent: Agent[Any], tool: Tool) -> None:
        """Record the call and claim it, durably, unless the user's hook stops it first."""
        await self._own.on_tool_start(context, agent, tool)
        self._account(context)
        await to_its_end(self._write_ahead, context, agent, tool)
        await self._calls.start(context, tool)

    async def on_tool_end(self, context: Any, agent: Agent[Any], tool: Tool, result: Any) -> None:
        """Record the result, with its duration and any exception behind it."""
        await to_its_end(self._calls.end, context, tool, result)
        await self._own.on_tool_end(context, agent, tool, result)

    async def on_handoff(self, context: Any, from_agent: Agent[Any], to_agent: Agent[Any]) -> None:
        handoff = State(FRAMEWORK, "handoff", {"from": from_agent.name, "to": to_agent.name})
        self._recorder.afterwards.append(handoff)
        await self._own.on_handoff(context, from_agent, to_agent)

    async def _tools(self) -> dict[str, object]:
        found = [tool for agent in self._agents for tool in agent.tools]
        for agent in self._agents:
            # A filter may need the run's own context. Without its hints a tool is not repeatable.
            with suppress(Exception):
                found += await agent.get_mcp_tools(agents.RunContextWrapper(None))
        return {tool.name: internals.function_of(tool) for tool in reversed(found)}

    def _begin(self) -> None:
        internals.require_plain(session.latest(self._recorder.stream, 1))
        join_caller(self._recorder.stream)

    def _end(self, error: BaseException | None) -> None:
        recorder, answered = self._recorder, error is None and self._answered
        self._calls.close(failed=error is not None)
        if answered or internals.is_trip(type(error).__name__):
            recorder.end_step(blocked=not answered)
        else:
            recorder.interrupt(paused=error is None)
        recorder.close_account()
        if error is not None:
            recorder.fail(error)
        elif answered:
            recorder.complete()

    def _write_ahead(self, context: Any, agent: Agent[Any], tool: Tool) -> None:
        recorder = self._recorder
        with recorder.lock:
            items = recorder.response[0] if recorder.response else []
            recorder.begun = True
            step = recorder.write_ahead(_is_screened(context, agent, items))
            step.built_in += not isinstance(tool, agents.FunctionTool)

    def _account(self, context: Any) -> Account:
        """The run's account of tokens. Only hooks see the counter, so the first one opens it."""
        recorder = self._recorder
        recorder.account = recorder.account or Account.join(recorder, context.usage, usage_of)
        return recorder.account


def _with_charges(
    used: Usage, items: list[Any], agent: Agent[Any], config: RunConfig | None
) -> Usage | None:
    """With its fees, and the tier that was asked for: the SDK drops the one that answered."""
    given = agent.model_settings.resolve(config.model_settings if config else None)
    asked = {**(given.extra_args or {}), **obj(given.extra_body)}.get("service_tier")
    return None if used == Usage() else replace(used, tier=tier(asked), units=units(**fees(items)))


def _settings(agent: Agent[Any], model: str | None) -> dict[str, Any]:
    """The agent's own settings, since hooks are not shown the request."""
    given = agent.model_settings.to_json_dict()
    stated = {
        **(given.pop("extra_args", None) or {}),
        **given,
        "model": model,
        "tools": [_schema(tool) for tool in (*agent.tools, *agent.handoffs)] or None,
        "output_type": agent.output_type and getattr(agent.output_type, "__name__", None),
    }
    return settings_of(without_nulls(stated))


def _is_screened(context: Any, agent: Agent[Any], items: list[Any]) -> bool:
    """Whether a guardrail or a handoff's filter has yet to judge the step of these items."""
    config = getattr(context, "run_config", None) or RunConfig()
    has_guardrails = agent.output_guardrails or config.output_guardrails
    may_end_the_run = agent.tool_use_behavior != "run_llm_again"
    filtered = {
        _schema(handoff)["name"]
        for handoff in agent.handoffs
        if config.handoff_input_filter or getattr(handoff, "input_filter", None)
    }
    hands_off = any(item.get("name") in filtered for item in items)
    return bool(has_guardrails and may_end_the_run) or hands_off


def _schema(tool: Any) -> dict[str, Any]:
    if isinstance(tool, Agent):
        return {"type": "function", "name": Handoff.default_tool_name(tool)}
    if isinstance(tool, Handoff):
        return function_schema(tool.tool_name, tool.tool_description, tool.input_json_schema)
    if hasattr(tool, "params_json_schema"):
        return function_schema(tool.name, tool.description, tool.params_json_schema)
    return {"type": tool.name}
