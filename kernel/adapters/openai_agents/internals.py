"""All that the adapter knows of the SDK beyond its public API. pyproject.toml caps the version."""

import functools
from collections.abc import Awaitable, Callable, Iterator
from types import SimpleNamespace
from typing import Any

import agents
from agents import Agent, FunctionTool, RunState, agent_tool_state, function_tool
from agents import run as runner
from agents.memory import OpenAIResponsesCompactionSession
from agents.run_internal.run_steps import QueueCompleteSentinel
from agents.run_internal.turn_preparation import validate_run_hooks

from ...errors import InvalidInput
from ..recorder import unsupported

Invoke = Callable[..., Any]
# The SDK's own run, as a function of its hooks.
Run = Callable[[Any], Awaitable[Any]]
_BUILT_IN = {
    "shell_call": agents.ShellTool,
    "local_shell_call": agents.LocalShellTool,
    "apply_patch_call": agents.ApplyPatchTool,
    "computer_call": agents.ComputerTool,
}


def check() -> None:
    """Fail before a run if the SDK lacks anything that the guard relies on."""
    tool = function_tool(lambda: None, name_override="probe")
    needed = {
        "_invoke_tool_impl": tool.on_invoke_tool,
        "_output_type_adapter": tool,
        "_agent_instance": tool,
        "_replace_underlying_session_items": OpenAIResponsesCompactionSession,
        "start_streaming": runner,
        "drop_agent_tool_run_result": agent_tool_state,
    }
    if missing := [name for name, owner in needed.items() if not hasattr(owner, name)]:
        raise unsupported("openai-agents", "openai-agents", "0.28", missing[0])


def wrap_runs(around: Callable[[Run, Any, Any, dict[str, Any]], Awaitable[Any]]) -> None:
    """Hand each run to `around`, with its agent, input and options.

    The SDK tells a session nothing of a run's start or end, and resumes tools without it.
    """
    sdk: Any = runner
    run, stream = sdk.AgentRunner.run, sdk.start_streaming

    @functools.wraps(run)
    async def wrapped_run(self: Any, starting_agent: Any, input: Any, **given: Any) -> Any:
        def go(hooks: Any) -> Any:
            return run(self, starting_agent, input, **{**given, "hooks": hooks})

        given["hooks"] = validate_run_hooks(given.get("hooks"))
        return await around(go, starting_agent, input, given)

    @functools.wraps(stream)
    async def wrapped_stream(**given: Any) -> None:
        result = given["streamed_result"]

        async def go(hooks: Any) -> None:
            try:
                await stream(**{**given, "hooks": hooks})
            finally:
                # A guardrail's trip, or too many turns, is raised only to the stream's reader.
                if hooks is not given["hooks"]:
                    result._check_errors()  # noqa: SLF001
                    hooks.error = result._stored_exception  # noqa: SLF001

        input = given["run_state"] if given["is_resumed_state"] else given["starting_input"]
        try:
            await around(go, given["starting_agent"], input, given)
        except Exception:
            if not result.is_complete:  # It was refused before it began, and its reader waits.
                result.is_complete = True
                result._event_queue.put_nowait(QueueCompleteSentinel())  # noqa: SLF001
            raise

    sdk.AgentRunner.run, sdk.start_streaming = wrapped_run, wrapped_stream


def agents_from(agent: Any, input: object) -> Iterator[Any]:
    """The agents that a run can reach by handoffs."""
    found = [agent, input._current_agent if isinstance(input, RunState) else None]  # noqa: SLF001
    seen = set()
    for each in found:
        if isinstance(each, Agent) and id(each) not in seen:
            seen.add(id(each))
            yield each
            for handoff in each.handoffs:
                found.append(to() if (to := getattr(handoff, "_agent_ref", None)) else handoff)


def wrap_function(tool: Any, wrap: Callable[[Invoke], Invoke]) -> bool:
    """Wrap what a tool runs, inside the SDK's error handler, once. False if that cannot be done."""
    invoker = getattr(tool, "on_invoke_tool", None)
    places = [(invoker, "_invoke_tool_impl"), (tool, "on_invoke_tool"), (tool, "executor")]
    for owner, name in places:
        if invoke := getattr(owner, name, None):
            if not hasattr(invoke, "__kernel_watched__"):
                wrapped: Any = wrap(invoke)
                if owner is invoker:  # Elsewhere the SDK would choose the context by annotation.
                    functools.update_wrapper(wrapped, invoke)
                wrapped.__kernel_watched__ = invoke
                setattr(owner, name, wrapped)
            return True
    return False


def rebind_shells(input: object) -> None:
    """A restored state refuses a shell whose executor has changed. Wrapping it is no change."""
    step = getattr(input, "_last_processed_response", None)
    for call in step.shell_calls if step else ():
        binding, executor = call._binding, call.shell_tool.executor  # noqa: SLF001
        if binding.handler is getattr(executor, "__kernel_watched__", executor):
            object.__setattr__(binding, "handler", executor)


def begun(context: Any, tool: object) -> set[str]:
    """The ids of the calls of a built-in tool that this run has begun and not finished."""
    kind = next((name for name, made in _BUILT_IN.items() if isinstance(tool, made)), None)
    calls = context._tool_invocations.items()  # noqa: SLF001
    return {id for id, c in calls if c.invocation_type == kind and c.executed and not c.completed}


def forget_pause(context: Any) -> None:
    """An agent that runs as a tool has its answer, though the saved state says that it waits."""
    scope = agent_tool_state.get_agent_tool_state_scope(context)
    agent_tool_state.drop_agent_tool_run_result(context.tool_call, scope_id=scope)


def function_of(tool: object) -> Any:
    """What holds a tool's marks: the function that it was given, or an MCP tool's hints."""
    given = getattr(tool, "on_invoke_tool", None) or getattr(tool, "executor", None)
    if hints := getattr(tool, "_mcp_annotations", None):
        return SimpleNamespace(annotations=hints)
    return getattr(tool, "__wrapped__", None) or getattr(given, "__kernel_watched__", given)


def output_adapter(tool: FunctionTool) -> Any:
    return tool._output_type_adapter  # noqa: SLF001


def agent_of(tool: object) -> Any:
    """The agent behind `agent.as_tool()`, or None."""
    return getattr(tool, "_agent_instance", None)


def layers_of(session: object) -> list[Any]:
    """A session and those that it wraps, from the outside in. The SDK's compaction is left out."""
    found = [session]
    for layer in found:
        held = getattr(layer, "__dict__", {}).values()
        found += [one for one in held if hasattr(type(one), "add_items") and one not in found]
    return [layer for layer in found if not isinstance(layer, OpenAIResponsesCompactionSession)]


def is_trip(error_type: str | None) -> bool:
    return (error_type or "").endswith("GuardrailTripwireTriggered")


def encrypts(session: object) -> bool:
    """By name, since importing the class would load the SDK's optional extensions."""
    return any(kind.__name__ == "EncryptedSession" for kind in type(session).__mro__)


def require_plain(items: list[Any]) -> None:
    if any("__enc__" in item for item in items):
        raise encryption_error()


def encryption_error() -> InvalidInput:
    return InvalidInput(
        "KernelHooks and model_input would store plain text beside an EncryptedSession's items, so "
        "nothing was written. Use EncryptedSession around a KernelSession that has neither."
    )
