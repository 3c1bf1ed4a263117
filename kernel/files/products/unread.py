"""Formats that are known and not read. The general reader would get them half right."""

from collections.abc import Callable
from typing import Any

from ...errors import InvalidInput
from ...formats.payloads import Json, kind_of, objs


def _has(*keys: str) -> Callable[[Json], bool]:
    return lambda value: all(key in value for key in keys)


def _is_adk(value: Json) -> bool:
    events = [value, *objs(value.get("events"))[:1]]
    return any("author" in e and e.keys() & {"invocation_id", "invocationId"} for e in events)


def _is_vercel(value: Json) -> bool:
    parts = objs(value.get("parts") or value.get("content"))
    typed = any(kind_of(p).startswith(("tool-", "dynamic-tool", "step-start")) for p in parts)
    return typed or bool(value.get("toolInvocations"))


_UNREAD: tuple[tuple[str, Callable[[Json], bool]], ...] = (
    ("a Gemini CLI session", _has("sessionId", "projectHash")),
    ("a session of Google's ADK", _is_adk),
    ("a LibreChat export", _has("isCreatedByUser", "messageId")),
    ("a LibreChat export", _has("conversationId", "endpoint", "exportAt")),
    ("a list of Vercel AI SDK messages", _is_vercel),
    ("an ATIF trajectory", lambda value: str(value.get("schema_version")).startswith("ATIF")),
    ("an OTLP trace", lambda value: bool(value.keys() & {"resourceSpans", "resource_spans"})),
    ("the output of `llm logs`", _has("datetime_utc", "conversation_id", "prompt")),
)


def refuse_known(value: Any) -> None:
    for name, fits in _UNREAD if isinstance(value, dict) else ():
        if fits(value):
            raise InvalidInput(
                f"it is {name}, which is not read. Load it in Python, take "
                "`chat = kernel.open().session(id)`, and for each message call "
                '`chat.record({"role": role, "content": text})`'
            )
