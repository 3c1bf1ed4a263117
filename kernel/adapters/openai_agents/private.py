"""All that this adapter uses of the SDK beyond its public API. pyproject.toml caps the version."""

import traceback
from collections.abc import Awaitable, Callable
from typing import Any

from agents import FunctionTool, RunConfig, function_tool
from agents.memory import OpenAIResponsesCompactionSession

from ...errors import InvalidInput
from ..lifecycle import unsupported

Invoke = Callable[[Any, str], Awaitable[Any]]


def check() -> None:
    """Fail before a run if the SDK lacks anything that the guard relies on."""
    tool = function_tool(lambda: None, name_override="probe")
    needed = {
        "_invoke_tool_impl": tool.on_invoke_tool,
        "_output_type_adapter": tool,
        "_agent_instance": tool,
        "_replace_underlying_session_items": OpenAIResponsesCompactionSession,
    }
    if missing := [name for name, owner in needed.items() if not hasattr(owner, name)]:
        raise unsupported("openai-agents", "openai-agents", "0.28", missing[0])


def wrap_function(tool: object, wrap: Callable[[Invoke], Invoke]) -> bool:
    """Wrap the tool's function inside the SDK's error handler, once. False if it has none."""
    invoker: Any = getattr(tool, "on_invoke_tool", None)
    if (invoke := getattr(invoker, "_invoke_tool_impl", None)) is None:
        return False
    if not hasattr(invoke, "__kernel_watched__"):
        wrapped: Any = wrap(invoke)
        wrapped.__kernel_watched__ = True
        invoker._invoke_tool_impl = wrapped  # noqa: SLF001
    return True


def function_of(tool: object) -> Any:
    """The function that `function_tool` was given, or None."""
    return getattr(tool, "__wrapped__", None)


def output_adapter(tool: FunctionTool) -> Any:
    return tool._output_type_adapter  # noqa: SLF001


def agent_of(tool: object) -> Any:
    """The agent behind `agent.as_tool()`, or None."""
    return getattr(tool, "_agent_instance", None)


class Replaceable:
    """The SDK's compaction uses this method if a session has it, in place of clear and add."""

    _replace: Callable[[list[Any]], Awaitable[bool]]

    async def _atomic_replace_items(self, items: list[Any]) -> bool:
        # A user's subclass may change items in `add_items`, so it gets the clear and add.
        return type(self).__module__.startswith("kernel.") and await self._replace(items)


def called_by_encrypted_session() -> bool:
    """Looks at the stack, since nothing else tells of the wrapper before the hooks first write."""
    callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    return "agents.extensions.memory.encrypt_session" in callers


def run_config() -> RunConfig | None:
    """That of the runner which is calling. Looks at the stack, since hooks are not shown it."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    theirs = (
        frame for frame in frames if frame.f_globals.get("__name__", "").startswith("agents.")
    )
    found = (frame.f_locals.get("run_config") for frame in theirs)
    return next((config for config in found if isinstance(config, RunConfig)), None)


def refuse_encryption() -> InvalidInput:
    return InvalidInput(
        "KernelHooks and model_input would store plain text beside an EncryptedSession's items, so "
        "nothing was written. Use EncryptedSession around a KernelSession that has neither."
    )


def is_encrypted(item: dict[str, Any]) -> bool:
    return "__enc__" in item
