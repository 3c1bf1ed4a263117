"""What an agent and its run say about a model call."""

from typing import Any

from agents import Agent, Handoff, RunConfig
from agents import Usage as Counter
from agents.models import get_default_model
from msgspec.structs import replace

from ...events import Usage
from ...formats.payloads import obj, tier, units
from ...formats.responses import fees
from ...formats.settings import settings_of


def model_name(agent: Agent[Any], config: RunConfig | None) -> str | None:
    chosen = (config and config.model) or agent.model
    name = getattr(chosen, "model", chosen) or get_default_model()
    return name if isinstance(name, str) else None


def usage(used: Counter) -> Usage:
    return Usage(
        input=used.input_tokens,
        output=used.output_tokens,
        cached=used.input_tokens_details.cached_tokens or 0,
        reasoning=used.output_tokens_details.reasoning_tokens or 0,
        cache_write=getattr(used.input_tokens_details, "cache_write_tokens", 0) or 0,
    )


def charged(
    used: Usage, items: list[Any], agent: Agent[Any], config: RunConfig | None
) -> Usage | None:
    """With its fees, and the tier that was asked for: the SDK drops the one that answered."""
    given = agent.model_settings.resolve(config.model_settings if config else None)
    asked = {**(given.extra_args or {}), **obj(given.extra_body)}.get("service_tier")
    return None if used == Usage() else replace(used, tier=tier(asked), units=units(**fees(items)))


def settings(agent: Agent[Any], model: str | None) -> dict[str, Any]:
    """The agent's own settings, since hooks are not shown the request."""
    given = agent.model_settings.to_json_dict()
    stated = {
        **(given.pop("extra_args", None) or {}),
        **given,
        "model": model,
        "tools": [_tool(tool) for tool in (*agent.tools, *agent.handoffs)] or None,
        "output_type": agent.output_type and getattr(agent.output_type, "__name__", None),
    }
    return settings_of({name: value for name, value in stated.items() if value is not None})


def screened(context: Any, agent: Agent[Any], items: list[Any]) -> bool:
    """Whether a guardrail or a handoff's filter has yet to judge the step of these items."""
    config = getattr(context, "run_config", None) or RunConfig()
    guarded = agent.output_guardrails or config.output_guardrails
    filtered = {
        _tool(handoff)["name"]
        for handoff in agent.handoffs
        if config.handoff_input_filter or getattr(handoff, "input_filter", None)
    }
    ends_run = guarded and agent.tool_use_behavior != "run_llm_again"
    return bool(ends_run or any(item.get("name") in filtered for item in items))


def _tool(tool: Any) -> dict[str, Any]:
    if isinstance(tool, Agent):
        return {"type": "function", "name": Handoff.default_tool_name(tool)}
    if isinstance(tool, Handoff):
        name, words, schema = tool.tool_name, tool.tool_description, tool.input_json_schema
    elif hasattr(tool, "params_json_schema"):
        name, words, schema = tool.name, tool.description, tool.params_json_schema
    else:
        return {"type": tool.name}
    return {"type": "function", "name": name, "description": words, "parameters": schema}
