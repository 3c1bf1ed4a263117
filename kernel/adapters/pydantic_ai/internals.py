"""All that is used of Pydantic AI beyond its public API. pyproject.toml caps the version."""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from pydantic_ai import Agent, RunContext, _run_context, messages
from pydantic_ai.messages import ModelRequest

from ..recorder import unsupported

_PAUSE = "deferred_pause"


def check() -> None:
    """Fail before a run, rather than fail to resume it."""
    if getattr(messages, "_DEFERRED_PAUSE_KEY", None) != _PAUSE:
        raise unsupported("pydantic-ai", "pydantic-ai-slim", "2.82", f"the {_PAUSE} mark")


def add_to_runs(capability: Callable[[], object]) -> None:
    """Give every run of every agent one more capability, unless this function gives None."""
    begin = Agent.iter

    @functools.wraps(begin)
    def with_it(*args: Any, **given: Any) -> Any:
        if added := capability():
            given["capabilities"] = [*(given.get("capabilities") or ()), added]
        return begin(*args, **given)

    Agent.iter = with_it  # type: ignore[method-assign]


def current_run() -> RunContext[Any] | None:
    return _run_context.get_current_run_context()


def mark_paused(request: ModelRequest) -> None:
    """Say that these results have sibling calls which have yet to run."""
    request.metadata = {"__pydantic_ai__": {_PAUSE: True}}


async def tools_of(ctx: RunContext[Any]) -> dict[str, Any]:
    """What holds each tool's marks, even before the run has prepared its first step."""
    tools = await ctx.tool_manager.toolset.get_tools(ctx) if ctx.tool_manager else {}
    return {name: _function(tool, name) for name, tool in tools.items()}


def function_of(ctx: RunContext[Any], name: str) -> Any:
    """The function behind a tool or an output, or an MCP tool's hints. None if there is none."""
    return _function(((ctx.tool_manager and ctx.tool_manager.tools) or {}).get(name), name)


def _function(tool: Any, name: str) -> Any:
    while hasattr(tool, "source_tool"):
        tool = tool.source_tool
    toolset = getattr(tool, "toolset", None)
    if output := getattr(toolset, "processors", {}).get(name):
        return getattr(output._function_schema, "function", None)  # noqa: SLF001
    tools = getattr(toolset, "tools", None)
    own = tools.get(getattr(tool, "original_name", None) or name) if type(tools) is dict else None
    about = (tool and tool.tool_def.metadata) or {}
    function = getattr(own, "function", None)
    return SimpleNamespace(annotations=about.get("annotations"), func=function)
