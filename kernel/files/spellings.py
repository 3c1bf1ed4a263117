"""Messages as people write them, rewritten as a provider would."""

import json
import re
from typing import Any

from ..errors import InvalidInput
from ..formats.payloads import Json, as_text, kind_of, obj, objs, without
from ..formats.providers import certain_format, response_format
from . import shapes
from .times import time_of

_TIME_KEYS = {"timestamp", "time", "ts", "datetime", "date"}
_TIME_KEYS |= {"created_at", "createdat", "create_time"}
_SPEAKER_KEYS = (*shapes.ROLE_KEYS, "type")
_TEXT_KEYS = ("content", "value", "text", "message")
_BODY_KEYS = ("content", "parts", "tool_calls", "function_call", "refusal", "audio")
# What OpenAI, Anthropic, Gemini and the servers that imitate them take on a message.
_PROVIDERS_KEYS = {
    *(*_BODY_KEYS, "role", "name", "tool_call_id", "tool_name", "images", "annotations"),
    *("reasoning", "reasoning_content", "reasoning_details", "thinking", "thinking_blocks"),
    *("extra_content", "provider_specific_fields", "cache_control", "prefix", "partial"),
}
_ITEM_KEYS = {"type", "id", "status", "phase"}
_NEVER_OF_AN_ITEM = {*_TIME_KEYS, *shapes.PARENT_KEYS, "usage", "model", "createdAt"}
_ARGUMENT_KEYS = ("arguments", "args", "input", "parameters")
_CONTENT_KEY = re.compile(
    r"tool_?(?:calls|invocations|results)|function_?call|(?:experimental_)?attachments|files"
    r"|images|thoughts|reasoning|thinking|children|system"
    r"|content|text|message|response|answer|reply|completion|output|result|image(?:_url)?",
    re.IGNORECASE,
)


def split_time(entry: Json) -> tuple[Json, object]:
    """The entry without the time that an application added to it, and that time as it is given."""
    given = {key: value for key, value in entry.items() if value and key.lower() in _TIME_KEYS}
    day, clock = given.get("date"), given.get("time")
    if type(day) is str and type(clock) is str and time_of(both := f"{day} {clock}"):
        return without(entry, "date", "time"), both
    key = next((key for key, value in given.items() if time_of(value)), None)
    key = key or next((key for key, value in given.items() if not _is_duration(value)), None)
    return (entry, None) if key is None else (without(entry, key), given[key])


def _is_duration(value: object) -> bool:
    """A small number under "time" is how long the reply took."""
    return isinstance(value, int | float) and not value > 1e7


def split_extras(entry: Json) -> tuple[Json, Json]:
    """The message, and the keys that the file's author added to it, which providers refuse."""
    if inner := shapes.wrapped(entry):
        inner, extras = split_extras(inner)
        return inner, {**without(entry, "message"), **extras}
    if shapes.is_payload(entry) or response_format(entry):
        return entry, {}
    entry = _with_content_key(entry)
    words = {shapes.plain_word(key): key for key in entry}
    if shapes.is_item(entry) or not shapes.is_entry(entry):
        own = {word for word, key in words.items() if key not in _NEVER_OF_AN_ITEM}
    elif "parts" in words or ("role" in words and not words.keys().isdisjoint(_BODY_KEYS)):
        is_item = "phase" in entry or certain_format(entry) == "openai-responses"
        own = _PROVIDERS_KEYS | (_ITEM_KEYS if is_item or kind_of(entry) == "message" else set())
        # Gemini and Anthropic refuse the keys that only chat servers know.
        if "parts" in words or certain_format(entry) == "anthropic":
            own = {"role", "parts" if "parts" in words else "content"}
        own |= {word for word in shapes.ROLE_KEYS if "role" not in words}
    elif "role" in words and entry.get("type") not in (None, "message", "text"):
        own = set(words)
    elif any(shapes.role_of(entry[words[word]]) for word in _SPEAKER_KEYS if word in words):
        own = {*_SPEAKER_KEYS, next((word for word in _TEXT_KEYS if word in words), "")}
    else:
        own = {*_pair_keys(words), "id", "role"}
    extras = {key: value for key, value in entry.items() if shapes.plain_word(key) not in own}
    return without(entry, *extras) if extras else entry, extras


def _with_content_key(entry: Json) -> Json:
    """A message's words under "content", if the keys that a provider would read hold none."""
    speaker = next(filter(None, (shapes.role_of(entry.get(key)) for key in _SPEAKER_KEYS)), None)
    key = next((key for key in _TEXT_KEYS if entry.get(key)), None)
    has_body = speaker == "tool" or not entry.keys().isdisjoint(_BODY_KEYS)
    if not (speaker and key and has_body) or entry.get("parts") or shapes.is_item(entry):
        return entry
    return {**without(entry, *{key, "parts"} - {"content"}), "content": entry[key]}


def with_content(message: Json, extras: Json, read: list[Json]) -> list[str]:
    """The keys beside a message, or on its calls, that hold words which were not `read`."""
    beside = [extras, obj(extras.get("additional_kwargs")), *objs(message.get("tool_calls"))]
    return [
        key
        for fields in beside
        for key, value in fields.items()
        if value and _CONTENT_KEY.fullmatch(key) and repr(value) not in repr(read)
    ]


def messages(entry: Json) -> list[Json]:
    """The provider's messages that an entry stands for. A provider's own is left as it is."""
    entry = shapes.wrapped(entry) or entry
    if shapes.is_item(entry) or shapes.is_payload(entry) or not shapes.is_entry(entry):
        return [entry]
    if "role" not in entry or entry.keys().isdisjoint(_BODY_KEYS):
        entry = {shapes.plain_word(key): value for key, value in entry.items()}
    key = next((key for key in _SPEAKER_KEYS if shapes.role_of(entry.get(key))), None)
    if key is None or ("role" in entry and key != "role"):
        if "parts" in entry and not entry.get("role"):
            return [entry]
        return _pair(entry)
    role = shapes.role_of(entry[key])
    if "parts" in entry:
        own = entry if key == "role" else without(entry, key)
        role = "model" if role == "assistant" else role
        return [{**own, "role": role, "parts": _untyped(entry["parts"])}]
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


def _untyped(parts: Any) -> Any:
    """Gemini refuses the `type` that other programs give to a part of text."""
    if not isinstance(parts, list):
        return parts
    return [without(part, "type", "state") if kind_of(part) == "text" else part for part in parts]


def _with_text(message: Json) -> Json:
    """An answer of 42, or an object, is content that only a tool's message may have."""
    content = message.get("content")
    if message["role"] in ("tool", "function") or isinstance(content, str | list | None):
        return message
    if isinstance(content, dict) and "type" in content:
        return {**message, "content": [content]}
    return {**message, "content": as_text(content, "spaced")}


def _pair_keys(entry: Json) -> tuple[str, str]:
    whole = (keys for keys in shapes.PAIR_KEYS if entry.keys() >= set(keys))
    return next(whole, shapes.PAIR_KEYS[0])


def _pair(entry: Json) -> list[Json]:
    if "role" in entry:
        raise InvalidInput(f"the message has the unknown role {entry['role']!r:.40}")
    asked, answered = _pair_keys(entry)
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
    arguments: Any = next((call[key] for key in _ARGUMENT_KEYS if key in call), {})
    function = {"name": call["name"], "arguments": as_text(arguments, "spaced")}
    id = {"id": call["id"]} if "id" in call else {}
    return {**id, "type": "function", "function": function}
