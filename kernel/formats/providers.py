"""From any provider's payload to events.

Telling a payload's format from its shape.

From an arranged conversation to a request: what is the same for every format.

A stored reply as its provider's response, which the readers turn back into the same events.
"""

import re
from itertools import count, groupby
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from ..errors import InvalidInput
from ..events import RECEIPT_VERSION, Event, Instructions, Reply, ToolCall, Usage
from . import anthropic, gemini, openai, responses
from .anthropic import AnthropicWriter
from .gemini import GeminiWriter
from .openai import MAX_ID, ChatWriter
from .payloads import (
    Json,
    as_data,
    get,
    kind_of,
    obj,
    objs,
    string,
    unreadable,
    without,
    without_nulls,
)
from .responses import ResponsesWriter
from .streams import assembled, refuse_piece
from .turns import Call, ModelTurn, Repair, Said, Spoken, Turn, Writer
from .wire import fill

_READERS = {reader.NAME: reader for reader in (openai, responses, anthropic, gemini)}
FORMATS: tuple[str, ...] = tuple(_READERS)


def check_format(format: object) -> None:
    if format not in FORMATS:
        raise InvalidInput(f"There is no format {format!r}. Use one of: {', '.join(FORMATS)}.")


def parse(payload: Any, format: str | None = None) -> list[Event]:
    """The events in a response, request, message or list of messages; SDK objects or dicts.

    The system prompt that leads a request or a list is the opening `Instructions`. Any other
    system message, even one that is passed alone, is `inline`.
    """
    if format is not None:
        check_format(format)
    data = assembled(as_data(payload))
    usual = format if format and isinstance(data, dict | list) else format_of(data)
    events: list[Event] = []
    entries = data if isinstance(data, list) else [data]
    if is_request(data):
        events, entries = _READERS[usual].read_request(data)
    if not isinstance(entries, list):
        raise unreadable(usual, "the request has no list of messages")
    for at, entry in enumerate(entries):
        if not isinstance(entry, dict):
            raise unreadable(usual, f"entry {at} is {type(entry).__name__}, not a message")

    def kind(entry: Json) -> tuple[str, bool]:
        _check(entry, format)
        return format or entry_format(entry, usual), response_format(entry) is not None

    for (name, are_responses), group in groupby(entries, kind):
        if not are_responses:
            events += _READERS[name].read_messages(list(group))
        elif name == gemini.NAME:
            events += [
                event for one in _streams(list(group)) for event in gemini.read_response(*one)
            ]
        else:
            events += [event for one in group for event in _READERS[name].read_response(one)]
    if events and isinstance(events[0], Instructions) and (is_request(data) or entries is data):
        events[0] = replace(events[0], inline=False)
    return events


def _check(entry: Json, format: str | None) -> None:
    refuse_piece(entry)
    if format and (found := certain_format(entry)) not in (format, None):
        raise unreadable(format, f"it has the shape of {found}")


def _streams(chunks: list[Json]) -> list[list[Json]]:
    """Chunks by response: a new one begins with content that follows a finish under another id."""
    streams: list[list[Json]] = [[]]
    finished: Json | None = None
    for chunk in chunks:
        candidates = objs(chunk.get("candidates"))
        id = get(chunk, "responseId")
        if finished and candidates and id != get(finished, "responseId"):
            streams.append([])
            finished = None
        streams[-1].append(chunk)
        if any(get(candidate, "finishReason") for candidate in candidates):
            finished = chunk
    return streams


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


_T = TypeVar("_T")
_SAFE = "A-Za-z0-9_-"
_RULES: dict[str, tuple[type[Writer], re.Pattern[str], re.Pattern[str]]] = {
    writer.format: (writer, re.compile(call_id), re.compile(name))
    for writer, call_id, name in (
        (ChatWriter, rf"[^\ud800-\udfff]{{1,{MAX_ID}}}", f"[{_SAFE}]+"),
        (ResponsesWriter, r"[^\ud800-\udfff]{1,64}", f"[{_SAFE}]+"),
        (AnthropicWriter, f"[{_SAFE}]+", ".+"),
        (GeminiWriter, r"[^\ud800-\udfff]+", ".+"),
    )
}


def render(
    opening: Said | None, turns: list[Turn], format: str, *, repair: bool, version: int
) -> tuple[Json, list[Repair]]:
    """The request, and what had to be changed for it. It renames the calls in `turns`."""
    check_format(format)
    writer = _RULES[format][0](repair=repair, version=version)
    _name_calls(writer, turns, {})
    request = writer.request(opening, turns)
    return _sendable(writer, request) if repair else request, writer.repairs


class ChatMessages(msgspec.Struct, frozen=True):
    """OpenAI chat messages that can be continued, since there no turn changes an earlier one."""

    messages: list[Json] = []
    call_ids: dict[str, bool] = {}

    def followed_by(self, turns: list[Turn]) -> "ChatMessages":
        writer, call_ids = ChatWriter(repair=True), dict(self.call_ids)
        _name_calls(writer, turns, call_ids)
        return ChatMessages(self.messages + _sendable(writer, writer.messages(turns)), call_ids)

    def copy(self) -> list[Json]:
        """A deep copy, which msgspec makes several times as fast as Python would."""
        messages: list[Json] = msgspec.to_builtins(self.messages)
        return messages


def _sendable(writer: Writer, value: _T) -> _T:
    try:
        msgspec.json.encode(value, enc_hook=str)
    except UnicodeEncodeError:
        # The SDKs encode a request as UTF-8, and would raise here too.
        writer.note("text", 0, "lone surrogates were replaced with U+FFFD")
        value = encodable(value)
    return value


def _name_calls(writer: Writer, turns: list[Turn], reusable: dict[str, bool]) -> None:
    """Give each call an id and a name that fit. Only earlier calls decide, so prefixes hold.

    `reusable` has the ids that were given so far, and says of each whether it may come again.
    """
    _, valid_id, valid_name = _RULES[writer.format]
    for turn in turns:
        if not isinstance(turn, ModelTurn):
            continue
        in_turn: set[str] = set()
        for spoken in turn.spoken:
            # Chat takes an id again in a later message; so did a provider whose request has it.
            lenient = writer.format == "openai" or spoken.given_in(writer.format)
            for call in spoken.calls:
                if call.id is None:
                    if writer.format != "gemini" and (
                        writer.repair or not writer.marks(call.event)
                    ):
                        call.id = _fresh_id(writer, call, reusable)
                elif writer.repair and (
                    not (valid_id.fullmatch(call.id) or _is_servers_own(writer, call))
                    or call.id in in_turn
                    or (call.id in reusable and not (lenient and reusable[call.id]))
                ):
                    was, call.id = call.id, _fresh_id(writer, call, reusable)
                    writer.note("call_id", call.seq, f"{was!r} is sent as {call.id!r}")
                if call.id is not None:
                    in_turn.add(call.id)
                    reusable[call.id] = lenient
                if writer.repair and not valid_name.fullmatch(call.name):
                    was, call.name = call.name, re.sub(f"[^{_SAFE}]", "_", call.name) or "tool"
                    writer.note("call_name", call.seq, f"{was!r} is sent as {call.name!r}")


def _is_servers_own(writer: Writer, call: Call) -> bool:
    """Some chat servers issue longer ids than OpenAI takes, and may need them back."""
    return writer.format == "openai" and not writer.first_release and bool(writer.marks(call.event))


def _fresh_id(writer: Writer, call: Call, taken: dict[str, bool]) -> str:
    if writer.format == "openai" and not writer.first_release:
        # Mistral takes only nine letters and digits.
        ids = (f"c{number:08}" for number in count(call.seq))
    else:
        ids = (f"call_seq{call.seq}" + (f"_{n}" if n > 1 else "") for n in count(1))
    return next(id for id in ids if id not in taken)


def encodable(value: Any) -> Any:
    if isinstance(value, str):
        return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if isinstance(value, dict):
        return {encodable(key): encodable(item) for key, item in value.items()}
    return [encodable(item) for item in value] if isinstance(value, list) else value


_STOPS: dict[str, dict[str, str | None]] = {
    "openai": {"end": "stop", "refusal": "content_filter", "interrupted": None},
    "anthropic": {
        "end": "end_turn",
        "tool_calls": "tool_use",
        "length": "max_tokens",
        "paused": "pause_turn",
        "interrupted": None,
    },
    "gemini": {
        "end": "STOP",
        "tool_calls": "STOP",
        "length": "MAX_TOKENS",
        "refusal": "SAFETY",
        "interrupted": None,
    },
    "openai-responses": {
        "end": "completed",
        "tool_calls": "completed",
        "length": "max_output_tokens",
        "refusal": "content_filter",
        "interrupted": "in_progress",
    },
}
_MODALITIES = ("audio", "image", "video")
_STATUSES = ("completed", "failed", "in_progress", "cancelled", "queued")


def response(format: str, seq: int, reply: Reply, calls: list[tuple[int, ToolCall]]) -> Json:
    """The reply at `seq` and its calls. One that came in another format is converted."""
    spoken = Spoken(seq, reply, [Call(at, call, call.id, call.name) for at, call in calls])
    request, _ = render(
        None, [ModelTurn([spoken], [])], format, repair=False, version=RECEIPT_VERSION
    )
    said = request.get("messages") or request.get("input") or request.get("contents") or []
    stop = reply.stop or ("tool_calls" if calls else "end")
    wire = obj(reply.wire.data) if reply.wire and reply.wire.format == format else {}
    marks = fill(without(wire, "form"), reply)
    head = {"id": reply.id or f"reply_{seq}", "model": reply.model or "unknown"}
    made = _WRITERS[format](head, said, _STOPS[format].get(stop, stop), reply, marks.get("aside"))
    for key, value in obj(marks.get("rest")).items():
        made[key] = obj(made.get(key)) | value if isinstance(value, dict) else value
    return made


def _chat(head: Json, said: list[Json], stop: str | None, reply: Reply, aside: Any) -> Json:
    message: Json = {"content": None, **(said[0] if said else {"role": "assistant", "content": ""})}
    if stop == "content_filter" and message.get("refusal"):
        stop = "stop"
    if stop == "tool_calls" and "function_call" in message:
        stop = "function_call"
    if obj(message.get("audio")):
        data = next((media.data for media in reply.media), "")
        message["audio"] |= {"data": data, "transcript": reply.text, "expires_at": 0}
    if isinstance(aside, list):
        message["annotations"] = aside
    choice = {"index": 0, "message": message, "finish_reason": stop}
    return {
        **head,
        "object": "chat.completion",
        "created": 1,
        "choices": [choice | ({"error": aside} if isinstance(aside, dict) else {})],
        "usage": _openai_usage(reply.usage, "prompt", "completion"),
        "service_tier": reply.usage and reply.usage.tier,
    }


def _openai_usage(usage: Usage | None, sent: str, received: str) -> Json | None:
    if usage is None:
        return None
    units = usage.units or {}
    return {
        **_counts(usage, {f"{sent}_tokens": usage.input, f"{received}_tokens": usage.output}),
        "total_tokens": usage.input + usage.output,
        f"{sent}_tokens_details": {
            "cached_tokens": usage.cached,
            "cache_write_tokens": usage.cache_write,
            "audio_tokens": units.get("input_audio_tokens", 0),
        },
        f"{received}_tokens_details": {
            "reasoning_tokens": usage.reasoning,
            "audio_tokens": units.get("output_audio_tokens", 0),
            "image_tokens": units.get("output_image_tokens", 0),
        },
    }


def _counts(usage: Usage, counts: dict[str, int]) -> dict[str, int]:
    """A count that the provider left out is stored as 0."""
    return {name: count for name, count in counts.items() if count or not usage.partial}


def _by_modality(usage: Usage, unit: str) -> list[Json]:
    counts = ((kind, (usage.units or {}).get(unit.format(kind))) for kind in _MODALITIES)
    return [{"modality": kind.upper(), "tokenCount": count} for kind, count in counts if count]


def _responses(head: Json, said: list[Json], stop: str | None, reply: Reply, aside: Any) -> Json:
    output = [_output_item(item, f"msg_{head['id']}") for item in said]
    if any(kind_of(part) == "refusal" for item in output for part in item.get("content") or ()):
        stop = "completed"
    return {
        **head,
        "object": "response",
        "created_at": 1,
        "status": stop if stop in _STATUSES else "incomplete",
        "incomplete_details": None if stop in _STATUSES else {"reason": stop},
        "error": aside,
        "output": output,
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "usage": _openai_usage(reply.usage, "input", "output"),
        "service_tier": reply.usage and reply.usage.tier,
    }


def _output_item(item: Json, id: str) -> Json:
    """A request may give a message in short, but a response spells it out."""
    if item.get("role") != "assistant" or not isinstance(text := item.get("content"), str):
        return item
    part = {"type": "output_text", "text": text, "annotations": []}
    return {"type": "message", "id": id, "status": "completed", **item, "content": [part]}


def _anthropic(head: Json, said: list[Json], stop: str | None, reply: Reply, aside: Any) -> Json:
    content, usage = said[0]["content"] if said else [], reply.usage or Usage()
    searches = (usage.units or {}).get("web_searches")
    return {
        **head,
        "type": "message",
        "role": "assistant",
        "content": [{"type": "text", "text": content}] if isinstance(content, str) else content,
        "stop_reason": stop,
        "stop_sequence": None,
        "stop_details": aside,
        "usage": {
            "input_tokens": usage.input - usage.cached - usage.cache_write,
            "output_tokens": usage.output,
            "cache_read_input_tokens": usage.cached,
            "cache_creation_input_tokens": usage.cache_write,
            "cache_creation": {
                "ephemeral_5m_input_tokens": usage.cache_write - usage.cache_write_1h,
                "ephemeral_1h_input_tokens": usage.cache_write_1h,
            },
            "output_tokens_details": {"thinking_tokens": usage.reasoning},
            "speed" if usage.tier == "fast" else "service_tier": usage.tier,
            "server_tool_use": searches and {"web_search_requests": searches},
        },
    }


def _gemini(head: Json, said: list[Json], stop: str | None, reply: Reply, aside: Any) -> Json:
    usage, aside = reply.usage or Usage(), dict(aside or {})
    made = {
        "responseId": head["id"],
        "modelVersion": head["model"],
        "usageMetadata": {
            "promptTokenCount": usage.input,
            "candidatesTokenCount": usage.output - usage.reasoning,
            "thoughtsTokenCount": usage.reasoning,
            "cachedContentTokenCount": usage.cached,
            "totalTokenCount": usage.input + usage.output,
            "promptTokensDetails": _by_modality(usage, "input_{}_tokens"),
            "cacheTokensDetails": _by_modality(usage, "cache_{}_read_tokens"),
            "candidatesTokensDetails": _by_modality(usage, "output_{}_tokens"),
            "serviceTier": usage.tier,
        },
    }
    if "promptFeedback" in aside:
        return {**made, "promptFeedback": aside["promptFeedback"]}
    aside.pop("error", None)
    candidate = {"content": said[0] if said else None, "finishReason": stop, **aside}
    return {**made, "candidates": [without_nulls(candidate)]}


_WRITERS = {
    "openai": _chat,
    "openai-responses": _responses,
    "anthropic": _anthropic,
    "gemini": _gemini,
}
