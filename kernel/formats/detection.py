"""Telling a payload's format from its shape."""

from typing import Any

from ..errors import InvalidInput
from .payloads import Json, as_data, kind_of, obj, objs, string
from .stream_reader import assembled, refuse_piece

_CHAT_PARTS = ("image_url", "input_audio", "file", "refusal", "video_url", "audio_url")
_RESPONSES_PARTS = ("input_text", "output_text", "input_image", "input_file")
_RESPONSES_ITEMS = ("reasoning", "compaction", "item_reference", "additional_tools")
_GEMINI_RESPONSE = ("candidates", "usageMetadata", "usage_metadata", "promptFeedback")


def detect(payload: Any) -> str:
    """The format of a response, request, message or list. Plain messages count as `openai`."""
    return format_of(assembled(as_data(payload)))


def format_of(data: Any) -> str:
    if not isinstance(data, dict | list):
        raise InvalidInput(
            f"Cannot record a value of type {type(data).__name__}. Pass a provider's response, "
            "request, message or list of messages; for plain text use chat.user or chat.reply."
        )
    request = obj(data) if is_request(data) else {}
    if "contents" in request:
        return "gemini"
    if "input" in request:
        return "openai-responses"
    entries = objs(request.get("messages") if request else data if type(data) is list else [data])
    if "system" in request and not any(certain_format(e) == "openai" for e in entries):
        return "anthropic"
    for clue in (certain_format, _likely_format):
        if found := {format for entry in entries if (format := clue(entry))}:
            return next(
                f for f in ("gemini", "openai-responses", "openai", "anthropic") if f in found
            )
    if not request and not all("role" in entry for entry in entries):
        raise _unknown(next(entry for entry in entries if "role" not in entry))
    opens_with_system = bool(entries) and entries[0].get("role") == "system"
    claude = "claude" in (string(request.get("model")) or "") or "thinking" in request
    return "anthropic" if claude and not opens_with_system else "openai"


def is_request(data: Any) -> bool:
    keys = obj(data).keys()
    return bool(keys & {"messages", "input", "contents"}) and not (
        keys & {"role", "type"} or response_format(data)
    )


def response_format(entry: Json) -> str | None:
    """The format of a model's response; None for anything else."""
    if "choices" in entry:
        return "openai"
    if entry.get("object") in ("response", "response.compaction") or (
        isinstance(entry.get("output"), list) and not entry.keys() & {"type", "role", "input"}
    ):
        return "openai-responses"
    if entry.get("role") == "assistant" and "content" in entry:
        anthropic = "stop_reason" in entry or (kind_of(entry) == "message" and "usage" in entry)
        return "anthropic" if anthropic else None
    if entry.keys() & {*_GEMINI_RESPONSE, "prompt_feedback"} and not entry.keys() & {
        "role",
        "type",
    }:
        return "gemini"
    return None


def certain_format(entry: Json) -> str | None:
    """The only format that a response, message or item can be of, if there is just one."""
    if format := response_format(entry):
        return format
    kind, role = kind_of(entry), entry.get("role")
    if "parts" in entry or (role == "model" and "content" not in entry):
        return "gemini"
    if role in ("tool", "function") or entry.get("tool_calls") or entry.get("function_call"):
        return "openai"
    parts = set(map(kind_of, objs(entry.get("content"))))
    if parts & {"tool_use", "tool_result"}:
        return "anthropic"
    if (
        parts.intersection(_RESPONSES_PARTS)
        or kind in _RESPONSES_ITEMS
        or kind.endswith(("_call", "_output"))
        or (kind.startswith("mcp_") and "tool_" not in kind)
    ):
        return "openai-responses"
    return None


def entry_format(entry: Json, usual: str) -> str:
    """The format of one entry in a list whose `usual` format is known. Lists may mix."""
    if usual == "gemini" and "content" in entry:
        usual = _likely_format(entry) or "openai"
    return certain_format(entry) or usual


def _likely_format(entry: Json) -> str | None:
    parts = objs(entry.get("content"))
    kinds = set(map(kind_of, parts))
    if "phase" in entry or (kind_of(entry) == "message" and kinds <= {"refusal"}):
        return "openai-responses"
    if "role" not in entry:
        return None
    if kinds.intersection(_CHAT_PARTS) or entry["role"] == "developer":
        return "openai"
    if entry.keys() & {"name", "refusal", "audio", "tool_calls", "reasoning_content"}:
        return "openai"
    # Mistral's thinking is a list of parts, where Claude's is text.
    if any(isinstance(part.get("thinking"), list) for part in parts):
        return "openai"
    # Chat has a closed set of parts, and Anthropic keeps adding blocks.
    if kinds - {"text", ""} or any(part.keys() & {"cache_control", "citations"} for part in parts):
        return "anthropic"
    return None


def _unknown(entry: Json) -> InvalidInput:
    if entry.get("error"):
        return InvalidInput(
            "This is a provider's error, not a response. There is nothing to record."
        )
    refuse_piece(entry)
    keys = ", ".join(sorted(f"{key!r:.30}" for key in entry)[:8]) or "none"
    return InvalidInput(
        f"Cannot tell the format of an object with these keys: {keys}. Pass a provider's "
        "response, request, message or list of messages, or name the format."
    )
