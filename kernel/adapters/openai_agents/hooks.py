"""Run hooks that record what the SDK's sessions drop."""

from types import TracebackType
from typing import Any, Self

from agents import (
    Agent,
    AgentHookContext,
    ModelResponse,
    RunContextWrapper,
    RunHooks,
    Tool,
    TResponseInputItem,
)
from agents.models import get_default_model

from ...actions.runs import fail
from ...errors import InvalidInput
from ...events import State, Usage
from ...tools.attempts import to_its_end
from ...tools.guard import OnUncertain, check_policy
from .. import lifecycle
from .recorder import Recorder
from .session import KernelSession, link_of
from .tool_calls import ToolCalls


class KernelHooks(RunHooks[Any]):
    """Records tool starts, real errors, durations, usage and handoffs, and guards each call.

    Pass it as `Runner.run(..., session=session, hooks=)`, for one run at a time. Inside `with` or
    `async with`, an exception that ends the run is recorded too. A call that may have run raises
    `UncertainCall`, unless `uncertain` is "report". `model` names the model in the log when a
    `RunConfig` overrides the agent's. A subclass must await each hook that it overrides.
    """

    def __init__(
        self, session: KernelSession, *, uncertain: OnUncertain = "raise", model: str | None = None
    ) -> None:
        if not isinstance(session, KernelSession):
            raise InvalidInput("KernelHooks takes the run's session. Pass KernelSession(chat).")
        check_policy(uncertain)
        self._link = link = link_of(session)
        self._stream, self._model = link.stream, model
        self._recorder = link.recorder = Recorder(link.stream, link.sent, uncertain)
        self._calls = ToolCalls(self._stream, uncertain)

    def __enter__(self) -> Self:
        self._link.recorder = self._recorder
        self._recorder.reset()
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        recorder, self._link.recorder = self._recorder, None
        self._calls.close(failed=error is not None)
        if error is not None:
            recorder.discard()
            if recorder.begun:
                fail(self._stream, error)
        elif recorder.answered:
            recorder.accept()
            lifecycle.complete(self._stream)

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        await to_its_end(self.__exit__, kind, error, traceback)

    async def on_agent_start(self, context: AgentHookContext[Any], agent: Agent[Any]) -> None:
        """Deal with the calls that an interrupted run left open."""
        self._link.recorder = self._recorder
        if self._recorder.answered:
            self._recorder.reset()
        if not self._recorder.begun:
            await to_its_end(self._recorder.catch_up)

    async def on_agent_end(
        self, context: AgentHookContext[Any], agent: Agent[Any], output: Any
    ) -> None:
        """Note that the run has its answer."""
        self._recorder.answered = True

    async def on_llm_start(
        self,
        context: RunContextWrapper[Any],
        agent: Agent[Any],
        system_prompt: str | None,
        input_items: list[TResponseInputItem],
    ) -> None:
        """Record the instructions, if they have changed."""
        if self._link.sent.context is None:
            await to_its_end(self._link.add_input, input_items)
            self._recorder.mend(input_items)
            await to_its_end(self._recorder.accept)
            await to_its_end(lifecycle.instruct, self._stream, system_prompt)
        self._recorder.begun = True

    async def on_llm_end(
        self, context: RunContextWrapper[Any], agent: Agent[Any], response: ModelResponse
    ) -> None:
        """Keep the response's model and usage for its reply."""
        items = [
            {key: value for key, value in item.items() if (key, value) != ("status", None)}
            for item in response.to_input_items()
        ]
        self._recorder.hear(items, self._model or _model_name(agent), _usage(response))

    async def on_tool_start(
        self, context: RunContextWrapper[Any], agent: Agent[Any], tool: Tool
    ) -> None:
        """Record the call and claim it, durably, before its tool runs."""
        self._recorder.begun = True
        await to_its_end(self._recorder.accept)
        await to_its_end(self._calls.start, context, tool)

    async def on_tool_end(
        self, context: RunContextWrapper[Any], agent: Agent[Any], tool: Tool, result: object
    ) -> None:
        """Record the result at once, with its duration and any exception behind it."""
        await to_its_end(self._calls.end, context, tool, result)

    async def on_handoff(
        self, context: RunContextWrapper[Any], from_agent: Agent[Any], to_agent: Agent[Any]
    ) -> None:
        """Record which agent took over from which."""
        handoff = State("openai-agents", "handoff", {"from": from_agent.name, "to": to_agent.name})
        await to_its_end(self._recorder.accept)
        await to_its_end(self._stream.append, handoff)


def _model_name(agent: Agent[Any]) -> str | None:
    name = getattr(agent.model, "model", agent.model) or get_default_model()
    return name if isinstance(name, str) else None


def _usage(response: ModelResponse) -> Usage | None:
    used = response.usage
    usage = Usage(
        input=used.input_tokens,
        output=used.output_tokens,
        cached=used.input_tokens_details.cached_tokens or 0,
        reasoning=used.output_tokens_details.reasoning_tokens or 0,
        cache_write=getattr(used.input_tokens_details, "cache_write_tokens", 0) or 0,
    )
    return None if usage == Usage() else usage
