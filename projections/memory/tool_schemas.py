"""The memory tools, declared in each provider's format."""

import inspect
from collections.abc import Callable
from typing import Any

from kernel.errors import InvalidInput
from kernel.folds.notes import SCOPES
from kernel.formats import FORMATS

_DESCRIPTIONS = {
    "scope": "user: about this user, seen only with them. project: seen with every user.",
    "text": "One short fact that will still matter in later conversations.",
    "query": "Keywords or a question, in the words that were probably used.",
}


def schemas(format: str, tools: list[Callable[..., str]]) -> list[dict[str, Any]]:
    declared = [
        ({"name": tool.__name__, "description": tool.__doc__}, _parameters(tool)) for tool in tools
    ]
    match format:
        case "openai":
            return [{"type": "function", "function": {**t, "parameters": p}} for t, p in declared]
        case "openai-responses":
            return [
                {"type": "function", **t, "parameters": p, "strict": False} for t, p in declared
            ]
        case "anthropic":
            return [{**t, "input_schema": p} for t, p in declared]
        case "gemini":
            return [{"function_declarations": [{**t, "parameters": p} for t, p in declared]}]
    raise InvalidInput(f"There is no format {format!r}. Use one of: {', '.join(FORMATS)}.")


def _parameters(tool: Callable[..., str]) -> dict[str, Any]:
    properties: dict[str, dict[str, Any]] = {
        name: {"type": "string", "description": _DESCRIPTIONS[name]}
        for name in inspect.signature(tool).parameters
    }
    if "scope" in properties:
        properties["scope"]["enum"] = list(SCOPES)
    return {"type": "object", "properties": properties, "required": list(properties)}
