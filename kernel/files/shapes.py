"""Tells messages, and the things that hold them, from other JSON."""

import re
import unicodedata
from collections.abc import Iterable
from typing import Any

from ..formats import langchain

ROLE_KEYS = ("role", "from", "speaker", "sender", "author")
PARENT_KEYS = (
    *("parent", "parentId", "parent_id", "parentUuid", "parent_uuid"),
    *("parentMessageId", "parent_message_id", "parent_message_uuid"),
    *("parentID", "parent_msg_id"),
)
PAIR_KEYS = (
    ("user", "assistant"),
    ("user", "bot"),
    ("user", "ai"),
    ("human", "ai"),
    ("human", "assistant"),
    ("question", "answer"),
    ("prompt", "response"),
    ("prompt", "completion"),
)
_ROLES = {
    **dict.fromkeys(("user", "human", "customer", "사용자"), "user"),
    **dict.fromkeys(
        ("assistant", "ai", "model", "gpt", "chatgpt", "bot", "chatbot", "agent", "어시스턴트"),
        "assistant",
    ),
    **dict.fromkeys(("bard", "bing", "claude", "gemini"), "assistant"),
    **dict.fromkeys(("system", "시스템"), "system"),
    **dict.fromkeys(("tool", "observation", "function_response", "tool_response"), "tool"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
    "developer": "developer",
    "function": "function",
}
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
_BODY_KEYS = frozenset(("request", "body"))
# What lies under these keys is a part of one message or request, whatever it looks like.
_PART_KEYS = frozenset(
    ("content", "parts", "tool_calls", "output", "choices", "candidates", "message", "response")
) | {"system", "system_instruction", "systemInstruction", "instructions", "tools", "metadata"}
_ITEM_TYPE = re.compile(
    r"reasoning|item_reference|compaction|mcp_\w+|\w+_(?:call|output)(?<!^tool_call)"
)


def role_of(word: Any) -> str | None:
    """The usual name of a role, however it was typed."""
    if not isinstance(word, str) or len(word) > 40:
        return None
    return _ROLES.get(word) or _ROLES.get(plain_word(word))


def plain_word(word: str) -> str:
    return unicodedata.normalize("NFKC", word).strip(" \t\n.:").lower()


def is_entry(value: Any) -> bool:
    """Whether this stands for one step of a conversation, in any shape that we know."""
    if not isinstance(value, dict):
        return False
    if "role" in value or "parts" in value or is_item(value) or is_payload(value):
        return True
    keys = {plain_word(key): held for key, held in value.items()}
    return (
        langchain.is_message(value)
        or any(role_of(keys.get(key)) for key in (*ROLE_KEYS, "type"))
        or any(asked in keys and answered in keys for asked, answered in PAIR_KEYS)
        or is_half_a_pair(keys)
        or wrapped(value) is not None
    )


def is_half_a_pair(keys: dict[str, Any]) -> bool:
    """A pair that was saved before its answer came, or a greeting that answers nothing."""
    sides = [keys[key] for key in keys.keys() - {"id", "timestamp"}]
    return len(sides) == 1 and isinstance(keys.get("user", keys.get("assistant")), str)


def is_item(value: dict[str, Any]) -> bool:
    """Whether this is one of the Responses API's items that have no role."""
    kind = value.get("type")
    return isinstance(kind, str) and len(kind) < 80 and _ITEM_TYPE.fullmatch(kind) is not None


def is_typed(value: Any) -> bool:
    """Whether this could be an item of a type that the Responses API has added since."""
    if not isinstance(value, dict) or "role" in value:
        return False
    return isinstance(value.get("type"), str) or value.keys() == {"id"}


def is_payload(value: dict[str, Any]) -> bool:
    """Whether this is a whole response, or a request whose input is one text."""
    return (
        isinstance(value.get("choices") or value.get("candidates"), list)
        or value.get("object") == "response"
        or ("model" in value and isinstance(value.get("input") or value.get("contents"), str))
    )


def is_exchange(fields: dict[str, Any]) -> bool:
    return isinstance(fields.get("request"), dict) and is_payload(fields["request"])


def wrapped(value: dict[str, Any]) -> dict[str, Any] | None:
    """The message inside `{"timestamp": ..., "message": {...}}`."""
    inner = value.get("message")
    return inner if isinstance(inner, dict) and "role" in inner and "role" not in value else None


def layers(value: dict[str, Any]) -> list[dict[str, Any]]:
    """An entry, and the objects inside it in which programs put their own keys."""
    inside = (value[key] for key in _INNER_KEYS if isinstance(value.get(key), dict))
    return [value, *(layer for one in inside for layer in layers(one))]


def speaker_of(value: dict[str, Any]) -> str | None:
    words = (layer.get(key) for layer in layers(value) for key in (*ROLE_KEYS, "type"))
    return next(filter(None, map(role_of, words)), None)


def id_in(objects: Iterable[dict[str, Any]], keys: tuple[str, ...]) -> str | None:
    """The first id that any of them has under one of these keys."""
    for fields in objects:
        for key in keys:
            if key in fields and type(id := fields[key]) in (str, int) and str(id).strip():
                return str(id)
    return None


def name_of(fields: dict[str, Any]) -> str | None:
    return id_in([fields], _NAME_KEYS)


def is_list_key(key: str) -> bool:
    """Whether the key is a usual word for the messages, and so no name of a conversation."""
    return key.lower() in _LIST_KEYS or key in _BODY_KEYS


def listed_in(value: Any) -> list[Any]:
    """What an object lists under the usual words for messages and conversations."""
    held = value.items() if isinstance(value, dict) else ()
    return [one for key, many in held if type(many) is list and is_list_key(key) for one in many]


def may_hold(key: str, fields: dict[str, Any]) -> bool:
    """Whether messages may lie under `key` of an object with these other fields."""
    if key in _PART_KEYS:
        return False
    if key in _SURE_KEYS or len(fields) > _MOST_KEYS_OF_A_MESSAGE:
        return role_of(fields.get("role")) is None
    return not is_entry(fields) or is_half_a_pair(fields)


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
