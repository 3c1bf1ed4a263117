"""Messages as people write them, rewritten as a provider would."""

import json
from datetime import datetime
from typing import Any

from ..errors import InvalidInput
from ..formats.payloads import Json
from . import shapes
from .conversation import time_of

_TIME_KEYS = ("timestamp", "created_at", "time", "ts", "datetime")
_TEXT_KEYS = ("content", "value", "text", "message")
_BODY_KEYS = ("content", "parts", "tool_calls", "function_call", "refusal", "audio")


def split_time(entry: Json) -> tuple[Json, datetime | None]:
    """The entry without the time that an application added to it, which providers refuse."""
    for key in _TIME_KEYS:
        if at := time_of(entry.get(key)):
            return {name: value for name, value in entry.items() if name != key}, at
    return entry, None


def messages(entry: Json) -> list[Json]:
    """The provider's messages that an entry stands for. A provider's own is left as it is."""
    entry = shapes.wrapped(entry) or entry
    if shapes.is_item(entry) or shapes.is_payload(entry) or not shapes.is_entry(entry):
        return [entry]
    if "role" not in entry or entry.keys().isdisjoint(_BODY_KEYS):
        entry = {shapes.plain_word(key): value for key, value in entry.items()}
    key = next((key for key in (*shapes.ROLE_KEYS, "type") if shapes.role_of(entry.get(key))), None)
    if key is None or ("role" in entry and key != "role"):
        if "parts" in entry and not entry.get("role"):
            return [entry]
        return _pair(entry)
    role = shapes.role_of(entry[key])
    if "parts" in entry:
        return [{**entry, "role": "model" if role == "assistant" else role}]
    if key == "role" and role != "call" and not entry.keys().isdisjoint(_BODY_KEYS):
        if isinstance(calls := entry.get("tool_calls"), list):
            entry = {**entry, "tool_calls": [_nested(call) for call in calls]}
        return [_with_text({**entry, "role": role})]
    if key == "role" and entry.get("type") not in (None, "message", "text"):
        return [entry]
    said = next((entry[key] for key in _TEXT_KEYS if key in entry), None)
    if said is None:
        raise InvalidInput("the message has no content")
    return [_calls(said) if role == "call" else _with_text({"role": role, "content": said})]


def _with_text(message: Json) -> Json:
    """An answer of 42, or an object, is content that only a tool's message may have."""
    content = message.get("content")
    if message["role"] in ("tool", "function") or isinstance(content, str | list | None):
        return message
    if isinstance(content, dict) and "type" in content:
        return {**message, "content": [content]}
    return {**message, "content": json.dumps(content, ensure_ascii=False)}


def _pair(entry: Json) -> list[Json]:
    if "role" in entry:
        raise InvalidInput(f"the message has the unknown role {entry['role']!r:.40}")
    asked, answered = next(
        (keys for keys in shapes.PAIR_KEYS if entry.keys() >= set(keys)), shapes.PAIR_KEYS[0]
    )
    sides = (("user", entry.get(asked)), ("assistant", entry.get(answered)))
    found = [
        message
        for role, said in sides
        if said is not None
        for message in (
            messages(said)
            if isinstance(said, dict) and "role" in said
            else [_with_text({"role": role, "content": said})]
        )
    ]
    if not found:
        raise InvalidInput("the entry has neither a question nor an answer")
    return found


def _calls(said: Any) -> Json:
    """ShareGPT's `function_call`: JSON text of one call or several, without ids."""
    try:
        given = json.loads(said) if isinstance(said, str) else said
    except (ValueError, RecursionError):
        raise InvalidInput("the function call is not JSON") from None
    calls = [_nested(call) for call in (given if isinstance(given, list) else [given])]
    return {"role": "assistant", "content": None, "tool_calls": calls}


def _nested(call: Any) -> Any:
    """A call written as `{name, arguments}`, in OpenAI's shape."""
    if not isinstance(call, dict) or "name" not in call or call.keys() & {"function", "custom"}:
        return call
    arguments: Any = next((call[key] for key in ("arguments", "args", "input") if key in call), {})
    function = {"name": call["name"], "arguments": _text(arguments)}
    return {
        **({"id": call["id"]} if "id" in call else {}),
        "type": "function",
        "function": function,
    }


def _text(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
