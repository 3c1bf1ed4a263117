"""The tools that we offer a model, declared in each provider's format."""

import inspect
from collections.abc import Callable
from typing import Any

from kernel.errors import InvalidInput
from kernel.folds.notes import SCOPES
from kernel.formats import FORMATS

_DESCRIPTIONS = {
    "scope": "user: about this user, seen only with them. project: seen with every user.",
    "text": "One short fact that will still matter in later conversations.",
    "replaces": "The exact text of a saved note that this one makes untrue, if there is one.",
    "query": "Keywords or a question, in the words that were probably used.",
    "seq": "The number in the mark at the end of the shortened result.",
    "start": "The line to begin at: 1 if left out, and -20 for the last twenty.",
    "match": "Give only the lines that hold this text, in any case. Put | between alternatives.",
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
    given = inspect.signature(tool).parameters
    properties: dict[str, dict[str, Any]] = {
        name: {
            "type": "integer" if p.annotation is int else "string",
            "description": _DESCRIPTIONS[name],
        }
        for name, p in given.items()
    }
    if "scope" in properties:
        properties["scope"]["enum"] = list(SCOPES)
    required = [name for name, p in given.items() if p.default is p.empty]
    return {"type": "object", "properties": properties, "required": required}
