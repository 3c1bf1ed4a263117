"""All that is used of Pydantic AI beyond its public API. pyproject.toml caps the version."""

from typing import Any

from pydantic_ai import RunContext, messages
from pydantic_ai.messages import ModelRequest

from ..lifecycle import unsupported

_PAUSE = "deferred_pause"


def check() -> None:
    """Fail before a run, rather than fail to resume it."""
    if getattr(messages, "_DEFERRED_PAUSE_KEY", None) != _PAUSE:
        raise unsupported("pydantic-ai", "pydantic-ai-slim", "2.82", f"the {_PAUSE} mark")


def mark_paused(request: ModelRequest) -> None:
    """Say that these results have sibling calls which have yet to run."""
    request.metadata = {"__pydantic_ai__": {_PAUSE: True}}


def function_of(ctx: RunContext[Any], name: str) -> Any:
    """The function behind a tool, through any toolsets that wrap it. None if there is none."""
    tool: Any = ((ctx.tool_manager and ctx.tool_manager.tools) or {}).get(name)
    while hasattr(tool, "source_tool"):
        tool = tool.source_tool
    tools = getattr(getattr(tool, "toolset", None), "tools", None)
    own = tools.get(getattr(tool, "original_name", None) or name) if type(tools) is dict else None
    return getattr(own, "function", None)
