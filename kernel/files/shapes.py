"""The shapes in which people save messages: telling them from other JSON, and respelling them.

An *entry* is one value of a list of messages. It may be a provider's message, a message under
other keys, a question with its answer, or a row with a message inside.
"""

import json
import re
import unicodedata
from collections.abc import Iterable
from typing import Any

from ..errors import InvalidInput
from ..formats import langchain
from ..formats.payloads import Json, as_text, kind_of, obj, objs, without
from ..formats.providers import certain_format, response_format
from .times import TIME_KEYS

_SPEAKER_KEYS = ("role", "from", "speaker", "sender", "author", "type")
PARENT_KEYS = (
    *("parent", "parentId", "parent_id", "parentUuid", "parent_uuid"),
    *("parentMessageId", "parent_message_id", "parent_message_uuid"),
    *("parentID", "parent_msg_id"),
)
_PAIR_KEYS = (
    *(("user", "assistant"), ("user", "bot"), ("user", "ai"), ("human", "ai")),
    *(("human", "assistant"), ("question", "answer")),
    *(("prompt", "response"), ("prompt", "completion")),
)
_WORDS_FOR_ROLES = {
    "user": "human customer 사용자",
    "assistant": "ai model gpt chatgpt bot chatbot agent 어시스턴트 bard bing claude gemini",
    "system": "시스템",
    "tool": "observation function_response tool_response",
    "function_call": "tool_call",
    "developer": "",
    "function": "",
}
_ROLES = {word: role for role, words in _WORDS_FOR_ROLES.items() for word in (role, *words.split())}
_NAME_KEYS = ("id", "session_id", "conversation_id", "thread_id", "chat_id", "session", "custom_id")
SESSION_KEYS = (
    *("conversation_id", "conversationId", "thread_id", "threadId", "chat_id", "chatId"),
    *("session_id", "sessionId", "sessionID", "SessionId", "session"),
)
_INNER_KEYS = ("message", "data", "kwargs", "metadata", "meta", "additional_kwargs")
# An object with messages under one of these holds them, whatever else it has.
_SURE_KEYS = frozenset(
    ("messages", "contents", "history", "chat_history", "conversation", "conversations", "turns")
)
_LIST_KEYS = _SURE_KEYS.union(
    ("input", "chat", "chats", "items", "sessions", "dialog", "dialogue", "transcript", "data")
)
_MOST_KEYS_OF_A_MESSAGE = 50
_REQUEST_KEYS = frozenset(("request", "body"))
# What lies under these keys is a part of one message or request, whatever it looks like.
_PART_KEYS = frozenset(
    ("content", "parts", "tool_calls", "output", "choices", "candidates", "message", "response")
) | {"system", "system_instruction", "systemInstruction", "instructions", "tools", "metadata"}
_ITEM_TYPE = re.compile(
    r"reasoning|item_reference|compaction|mcp_\w+|\w+_(?:call|output)(?<!^tool_call)"
)
_TEXT_KEYS = ("content", "value", "text", "message")
_BODY_KEYS = ("content", "parts", "tool_calls", "function_call", "refusal", "audio")
# What OpenAI, Anthropic, Gemini and the servers that imitate them take on a message.
_PROVIDERS_KEYS = {
    *(*_BODY_KEYS, "role", "name", "tool_call_id", "tool_name", "images", "annotations"),
    *("reasoning", "reasoning_content", "reasoning_details", "thinking", "thinking_blocks"),
    *("extra_content", "provider_specific_fields", "cache_control", "prefix", "partial"),
}
_ITEM_KEYS = {"type", "id", "status", "phase"}
_NEVER_OF_AN_ITEM = {*TIME_KEYS, *PARENT_KEYS, "usage", "model", "createdAt"}
_ARGUMENT_KEYS = ("arguments", "args", "input", "parameters")
_CONTENT_KEY = re.compile(
    r"tool_?(?:calls|invocations|results)|function_?call|(?:experimental_)?attachments|files"
    r"|images|thoughts|reasoning|thinking|children|system"
    r"|content|text|message|response|answer|reply|completion|output|result|image(?:_url)?",
    re.IGNORECASE,
)


def role_of(word: Any) -> str | None:
    """The usual name of a role, however it was typed."""
    if not isinstance(word, str) or len(word) > 40:
        return None
    return _ROLES.get(word) or _ROLES.get(_plain_word(word))


def _plain_word(word: str) -> str:
    return unicodedata.normalize("NFKC", word).strip(" \t\n.:").lower()


def is_entry(value: Any) -> bool:
    """Whether this stands for one step of a conversation, in any shape that we know."""
    if not isinstance(value, dict):
        return False
    if "role" in value or "parts" in value or is_item(value) or is_payload(value):
        return True
    keys = {_plain_word(key): held for key, held in value.items()}
    return (
        langchain.is_message(value)
        or _role_in(keys) is not None
        or any(asked in keys and answered in keys for asked, answered in _PAIR_KEYS)
        or _is_half_a_pair(keys)
        or _wrapped(value) is not None
    )


def _is_half_a_pair(keys: Json) -> bool:
    """A pair that was saved before its answer came, or a greeting that answers nothing."""
    sides = keys.keys() - {"id", "timestamp"}
    return len(sides) == 1 and isinstance(keys.get("user", keys.get("assistant")), str)


def is_item(value: Json) -> bool:
    """Whether this is one of the Responses API's items that have no role."""
    kind = value.get("type")
    return isinstance(kind, str) and len(kind) < 80 and _ITEM_TYPE.fullmatch(kind) is not None


def is_typed(value: Any) -> bool:
    """Whether this could be an item of a type that the Responses API has added since."""
    if not isinstance(value, dict) or "role" in value:
        return False
    return isinstance(value.get("type"), str) or value.keys() == {"id"}


def is_payload(value: Json) -> bool:
    """Whether this is a whole response, or a request whose input is one text."""
    return (
        isinstance(value.get("choices") or value.get("candidates"), list)
        or value.get("object") == "response"
        or ("model" in value and isinstance(value.get("input") or value.get("contents"), str))
    )


def is_exchange(fields: Json) -> bool:
    return isinstance(fields.get("request"), dict) and is_payload(fields["request"])


def _wrapped(value: Json) -> Json | None:
    """The message inside `{"timestamp": ..., "message": {...}}`."""
    inner = value.get("message")
    return inner if isinstance(inner, dict) and "role" in inner and "role" not in value else None


def layers(value: Json) -> list[Json]:
    """An entry, and the objects inside it in which programs put their own keys."""
    inside = (value[key] for key in _INNER_KEYS if isinstance(value.get(key), dict))
    return [value, *(layer for one in inside for layer in layers(one))]


def speaker_of(value: Json) -> str | None:
    return next(filter(None, map(_role_in, layers(value))), None)


def _role_in(fields: Json) -> str | None:
    return next(filter(None, (role_of(fields.get(key)) for key in _SPEAKER_KEYS)), None)


def id_in(objects: Iterable[Json], keys: tuple[str, ...]) -> str | None:
    """The first id that any of them has under one of these keys."""
    for fields in objects:
        for key in keys:
            if key in fields and type(id := fields[key]) in (str, int) and str(id).strip():
                return str(id)
    return None


def name_of(fields: Json) -> str | None:
    return id_in([fields], _NAME_KEYS)


def is_list_key(key: str) -> bool:
    """Whether the key is a usual word for the messages, and so no name of a conversation."""
    return key.lower() in _LIST_KEYS or key in _REQUEST_KEYS


def listed_in(value: Any) -> list[Any]:
    """What an object lists under the usual words for messages and conversations."""
    held = obj(value).items()
    return [one for key, many in held if type(many) is list and is_list_key(key) for one in many]


def may_hold(key: str, fields: Json) -> bool:
    """Whether messages may lie under `key` of an object with these other fields."""
    if key in _PART_KEYS:
        return False
    if key in _SURE_KEYS or len(fields) > _MOST_KEYS_OF_A_MESSAGE:
        return role_of(fields.get("role")) is None
    return not is_entry(fields) or _is_half_a_pair(fields)


def is_or_holds_messages(value: Any) -> bool:
    return is_entry(value) or holds_messages(value)


def holds_messages(value: Any, depth: int = 0) -> bool:
    """Whether this object has a list of messages in it, rather than being one."""
    if not isinstance(value, dict) or depth > 3:
        return False
    if is_entry(value):
        sure = value.keys() & _SURE_KEYS
        return any(may_hold(key, value) and holds_under(key, value[key], depth) for key in sure)
    return is_exchange(value) or any(
        key not in _PART_KEYS and holds_under(key, held, depth) for key, held in value.items()
    )


def holds_under(key: str, value: Any, depth: int = 0) -> bool:
    """Whether the value under this key is a list of messages, or leads to one."""
    if isinstance(value, list):
        return (
            key in ("messages", "contents")
            or (is_list_key(key) and not value)
            or any(_is_message(item) or holds_messages(item, depth + 1) for item in value[:20])
        )
    return not is_entry(value) and holds_messages(value, depth + 1)


def _is_message(value: Any) -> bool:
    """Stricter than `is_entry`: a list of people also has roles."""
    if not is_entry(value):
        return False
    return "role" not in value or (role_of(value["role"]) is not None and len(value) > 1)


def split_extras(entry: Json) -> tuple[Json, Json]:
    """The message, and the keys that the file's author added to it, which providers refuse."""
    if inner := _wrapped(entry):
        inner, extras = split_extras(inner)
        return inner, {**without(entry, "message"), **extras}
    if is_payload(entry) or response_format(entry):
        return entry, {}
    entry = _with_content_key(entry)
    own = _own_keys(entry)
    extras = {key: value for key, value in entry.items() if _plain_word(key) not in own}
    return without(entry, *extras) if extras else entry, extras


def _own_keys(entry: Json) -> set[str]:
    """The keys that belong to a message of this shape, as plain words."""
    keys = {_plain_word(key): key for key in entry}
    plain = {word: entry[key] for word, key in keys.items()}
    if is_item(entry) or not is_entry(entry):
        return {word for word, key in keys.items() if key not in _NEVER_OF_AN_ITEM}
    # Gemini and Anthropic refuse the keys that only chat servers know.
    if "parts" in keys:
        return {"role", "parts"} if "role" in keys else {*_SPEAKER_KEYS, "parts"} - {"type"}
    if "role" in keys and _has_body(plain):
        if (format := certain_format(entry)) == "anthropic":
            return {"role", "content"}
        item = "phase" in entry or format == "openai-responses" or kind_of(entry) == "message"
        return _PROVIDERS_KEYS | _ITEM_KEYS if item else _PROVIDERS_KEYS
    if "role" in keys and _is_of_another_type(entry):
        return set(keys)
    if _role_in(plain):
        return {*_SPEAKER_KEYS, next((word for word in _TEXT_KEYS if word in keys), "")}
    return {*_pair_keys(keys), "id", "role"}


def _has_body(entry: Json) -> bool:
    """Whether it has a key under which a provider looks for a message's content."""
    return not entry.keys().isdisjoint(_BODY_KEYS)


def _is_of_another_type(entry: Json) -> bool:
    return entry.get("type") not in (None, "message", "text")


def _with_content_key(entry: Json) -> Json:
    """A message's words under "content", if the keys that a provider would read hold none."""
    speaker, key = _role_in(entry), next((key for key in _TEXT_KEYS if entry.get(key)), None)
    has_body = speaker == "tool" or _has_body(entry)
    if not (speaker and key and has_body) or entry.get("parts") or is_item(entry):
        return entry
    return {**without(entry, *{key, "parts"} - {"content"}), "content": entry[key]}


def unread_keys(message: Json, extras: Json, read: list[Json]) -> list[str]:
    """The keys beside a message, or on its calls, that hold words which were not `read`."""
    beside = [extras, obj(extras.get("additional_kwargs")), *objs(message.get("tool_calls"))]
    return [
        key
        for fields in beside
        for key, value in fields.items()
        if value and _CONTENT_KEY.fullmatch(key) and repr(value) not in repr(read)
    ]


def respelled(entry: Json) -> list[Json]:
    """The provider's messages that an entry stands for. A provider's own is left as it is."""
    entry = _wrapped(entry) or entry
    if is_item(entry) or is_payload(entry) or not is_entry(entry):
        return [entry]
    if "role" not in entry or not _has_body(entry):
        entry = {_plain_word(key): value for key, value in entry.items()}
    key = next((key for key in _SPEAKER_KEYS if role_of(entry.get(key))), None)
    if key is None or ("role" in entry and key != "role"):
        return [entry] if "parts" in entry and not entry.get("role") else _pair(entry)
    role = role_of(entry[key])
    if "parts" in entry:
        own = entry if key == "role" else without(entry, key)
        role = "model" if role == "assistant" else role
        return [{**own, "role": role, "parts": _untyped(entry["parts"])}]
    if key == "role" and role != "function_call" and _has_body(entry):
        if isinstance(calls := entry.get("tool_calls"), list):
            entry = {**entry, "tool_calls": [_nested(call) for call in calls]}
        return [_with_text({**entry, "role": role})]
    if key == "role" and _is_of_another_type(entry):
        return [entry]
    said = next((entry[key] for key in _TEXT_KEYS if key in entry), None)
    if said is None:
        raise InvalidInput("the message has no content")
    if role == "function_call":
        return [_calls(said)]
    return [_with_text({"role": role, "content": said})]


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
    whole = (keys for keys in _PAIR_KEYS if entry.keys() >= set(keys))
    return next(whole, _PAIR_KEYS[0])


def _pair(entry: Json) -> list[Json]:
    if "role" in entry:
        raise InvalidInput(f"the message has the unknown role {entry['role']!r:.40}")
    found = []
    for role, said in zip(("user", "assistant"), map(entry.get, _pair_keys(entry)), strict=True):
        if isinstance(said, dict) and "role" in said:
            found += respelled(said)
        elif said is not None:
            found.append(_with_text({"role": role, "content": said}))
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
