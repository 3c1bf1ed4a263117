"""The four formats as one: `parse` a payload, `detect` its format, or `render` a request."""

from itertools import groupby
from typing import Any

from msgspec.structs import replace

from ..errors import InvalidInput
from ..events import Event, Instructions
from . import anthropic, gemini, openai, responses
from .payloads import Json, as_data, kind_of, obj, objs, string, unreadable
from .streams import assembled, refuse_piece
from .turns import Repair, Said, Turn, Writer

_PROVIDERS = {module.NAME: module for module in (openai, responses, anthropic, gemini)}
FORMATS: tuple[str, ...] = tuple(_PROVIDERS)

# If a list has entries of several formats, the first of these names it.
_PRECEDENCE = ("gemini", "openai-responses", "openai", "anthropic")
_CHAT_PARTS = {"image_url", "input_audio", "file", "refusal", "video_url", "audio_url"}
_CHAT_KEYS = {"name", "refusal", "audio", "tool_calls", "reasoning_content"}
_RESPONSES_PARTS = {"input_text", "output_text", "input_image", "input_file"}
_RESPONSES_ITEMS = ("reasoning", "compaction", "item_reference", "additional_tools")
_GEMINI_KEYS = {"candidates", "usageMetadata", "usage_metadata"}
_GEMINI_KEYS |= {"promptFeedback", "prompt_feedback"}
_MESSAGE_KEYS = {"role", "type"}


def parse(payload: Any, format: str | None = None) -> list[Event]:
    """The events in a response, request, message or list of messages; SDK objects or dicts.

    The system prompt that leads a request or a list is the opening `Instructions`. Any other
    system message, even one that is passed alone, is `inline`.
    """
    if format is not None:
        _check_format(format)
    if _is_plain_chat(data := as_data(payload)) and format in (None, openai.NAME):
        return openai.read_messages([data])
    data = assembled(data)
    usual = format if format and isinstance(data, dict | list) else _format_of(data)
    events: list[Event] = []
    entries = data if isinstance(data, list) else [data]
    if request := is_request(data):
        events, entries = _PROVIDERS[usual].read_request(data)
    if not isinstance(entries, list):
        raise unreadable(usual, "the request has no list of messages")
    for at, entry in enumerate(entries):
        if not isinstance(entry, dict):
            raise unreadable(usual, f"entry {at} is {type(entry).__name__}, not a message")

    def kind(entry: Json) -> tuple[str, bool]:
        """Its format, since a list may mix them, and whether it is a response."""
        refuse_piece(entry)
        certain = (responds := response_format(entry)) or _message_format(entry)
        if format and certain not in (format, None):
            raise unreadable(format, f"it has the shape of {certain}")
        not_gemini = usual == gemini.NAME and "content" in entry
        likely = _likely_format(entry) or openai.NAME if not_gemini else usual
        return format or certain or likely, responds is not None

    for (name, are_responses), group in groupby(entries, kind):
        if not are_responses:
            events += _PROVIDERS[name].read_messages(list(group))
            continue
        for response in gemini.by_response(group) if name == gemini.NAME else group:
            events += _PROVIDERS[name].read_response(response)
    if events and isinstance(events[0], Instructions) and (request or entries is data):
        events[0] = replace(events[0], inline=False)
    return events


def _is_plain_chat(data: Any) -> bool:
    """Whether it is one message with only text and calls, whose format needs no working out."""
    is_plain = type(data) is dict and data.keys() <= {"role", "content", "tool_calls"}
    return is_plain and data.get("role") == "assistant" and type(data.get("content")) is not list


def render(
    opening: Said | None, turns: list[Turn], format: str, *, repair: bool, version: int
) -> tuple[Json, list[Repair]]:
    """The request, and what had to be changed for it."""
    writer = writer_for(format)(opening, repair, version).add(turns)
    return writer.request(), writer.repairs


def writer_for(format: str) -> type[Writer]:
    _check_format(format)
    writer: type[Writer] = _PROVIDERS[format].RequestWriter
    return writer


def _check_format(format: object) -> None:
    if format not in FORMATS:
        raise InvalidInput(f"There is no format {format!r}. Use one of: {', '.join(FORMATS)}.")


def detect(payload: Any) -> str:
    """The format of a response, request, message or list. Plain messages count as `openai`."""
    return _format_of(assembled(as_data(payload)))


def _format_of(data: Any) -> str:
    if not isinstance(data, (dict, list)):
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
    found = set(map(certain_format, entries)) - {None}
    if "system" in request and "openai" not in found:
        return "anthropic"
    if found := found or set(map(_likely_format, entries)) - {None}:
        return next(filter(found.__contains__, _PRECEDENCE))
    for entry in () if request else entries:
        if "role" not in entry:
            raise _unknown(entry)
    opens_with_system = bool(entries) and entries[0].get("role") == "system"
    claude = "claude" in (string(request.get("model")) or "") or "thinking" in request
    return "anthropic" if claude and not opens_with_system else "openai"


def is_request(data: Any) -> bool:
    holds_messages = not {"messages", "input", "contents"}.isdisjoint(obj(data))
    return holds_messages and _MESSAGE_KEYS.isdisjoint(data) and not response_format(data)


def response_format(entry: Json) -> str | None:
    """The format of a model's response; None for anything else."""
    if "choices" in entry:
        return "openai"
    bare = _MESSAGE_KEYS.isdisjoint(entry)
    only_output = bare and isinstance(entry.get("output"), list) and "input" not in entry
    if only_output or entry.get("object") in ("response", "response.compaction"):
        return "openai-responses"
    if entry.get("role") == "assistant" and "content" in entry:
        anthropic = "stop_reason" in entry or ("usage" in entry and kind_of(entry) == "message")
        return "anthropic" if anthropic else None
    return "gemini" if bare and not _GEMINI_KEYS.isdisjoint(entry) else None


def certain_format(entry: Json) -> str | None:
    """The only format that a response, message or item can be of, if there is just one."""
    return response_format(entry) or _message_format(entry)


def _message_format(entry: Json) -> str | None:
    role = entry.get("role")
    if "parts" in entry or (role == "model" and "content" not in entry):
        return "gemini"
    if role in ("tool", "function") or entry.get("tool_calls") or entry.get("function_call"):
        return "openai"
    kind, parts = kind_of(entry), set(map(kind_of, objs(entry.get("content"))))
    if "tool_use" in parts or "tool_result" in parts:
        return "anthropic"
    is_item = kind in _RESPONSES_ITEMS or kind.endswith(("_call", "_output"))
    is_mcp_item = kind.startswith("mcp_") and "tool_" not in kind
    return "openai-responses" if is_item or is_mcp_item or parts & _RESPONSES_PARTS else None


def _likely_format(entry: Json) -> str | None:
    parts = objs(entry.get("content"))
    kinds = set(map(kind_of, parts))
    if "phase" in entry or (kind_of(entry) == "message" and kinds <= {"refusal"}):
        return "openai-responses"
    if "role" not in entry:
        return None
    if kinds & _CHAT_PARTS or entry["role"] == "developer" or not _CHAT_KEYS.isdisjoint(entry):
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
