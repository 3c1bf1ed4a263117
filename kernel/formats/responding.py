"""A stored reply as its provider's response, which the readers turn back into the same events."""

from typing import Any

from ..events import RECEIPT_VERSION, Reply, ToolCall, Usage
from .payloads import Json, kind_of, obj, without, without_nulls
from .rendering import render
from .template import fill
from .turns import Call, ModelTurn, Spoken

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
