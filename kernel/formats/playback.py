"""A stored reply as its provider would send it: a response, and that as an HTTP body.

The readers turn both back into the same events. A stream splits no text.
"""

import json
import struct
from base64 import b64encode
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from zlib import crc32

from ..events import Reply, ToolCall, Usage
from . import anthropic, gemini, responses
from .payloads import (
    Json,
    as_object,
    as_text,
    kind_of,
    obj,
    objs,
    read_arguments,
    string,
    without,
    without_nulls,
)
from .providers import writer_for
from .turns import Call, ModelTurn, Spoken
from .wire import fill

EVENT_STREAM, JSON = "text/event-stream", "application/json"
# The type of a Responses part or item, with the key of its text and the name of its events.
_TEXT_EVENTS = {
    "output_text": ("text", "output_text"),
    "refusal": ("refusal", "refusal"),
    "function_call": ("arguments", "function_call_arguments"),
    "custom_tool_call": ("input", "custom_tool_call_input"),
}
_MODALITIES = ("audio", "image", "video")
_STATUS_OF = {"tool_calls": "completed", "interrupted": "in_progress"}
_STATUSES = ("completed", "failed", "in_progress", "cancelled", "queued")


def response(format: str, seq: int, reply: Reply, calls: list[tuple[int, ToolCall]]) -> Json:
    """The reply at `seq` and its calls. One that came in another format is converted."""
    spoken = Spoken(seq, reply, [Call(at, call, call.id, call.name) for at, call in calls])
    writer = writer_for(format)(repair=False).add([ModelTurn([spoken], [])])
    said, marks = writer.request()[writer.key], fill(without(writer.marks(spoken), "form"), reply)
    write, _, reasons = _FORMATS[format]
    stop = reply.stop or ("tool_calls" if calls else "end")
    head = {"id": reply.id or f"reply_{seq}", "model": reply.model or "unknown"}
    reason = {"interrupted": None, **reasons}.get(stop, stop)
    made = write(head, said, reason, reply, marks.get("aside"))
    for key, value in obj(marks.get("rest")).items():
        made[key] = obj(made.get(key)) | value if isinstance(value, dict) else value
    return made


def body(
    format: str, path: str, response: Json, request: Json | None, *, ends: bool = True
) -> tuple[bytes, str]:
    """The body and content type that `path` gives. With a streamed `request`, it is a stream.

    Unless it `ends`, a stream lacks its closing mark.
    """
    if path.endswith("/api/chat"):
        kind = JSON if request is None else "application/x-ndjson"
        return json.dumps(_ollama(response)).encode() + b"\n", kind
    if request is None:
        return json.dumps(response).encode(), JSON
    pieces = _FORMATS[format][1](response, request)
    if path.endswith("/invoke-with-response-stream"):
        return b"".join(map(_bedrock_frame, pieces)), "application/vnd.amazon.eventstream"
    lines = [
        (f"event: {piece['type']}\n" if "type" in piece else "") + f"data: {json.dumps(piece)}\n\n"
        for piece in pieces
    ]
    lines += ["data: [DONE]\n\n"] if format == "openai" and ends else []
    return "".join(lines).encode(), EVENT_STREAM


def _ollama(response: Json) -> Json:
    """Ollama's own shape of a chat response. Its streams are lines of the same shape."""
    (choice,), usage = response["choices"], obj(response["usage"])
    message, reason = choice["message"], choice["finish_reason"]
    calls = objs(message.get("tool_calls"))
    for function in (call["function"] for call in calls):
        if isinstance(text := function.get("arguments"), str):
            function["arguments"] = as_object(read_arguments(text)[0])
    return {
        "model": response["model"],
        "message": {**message, "content": message["content"] or ""},
        "done": reason is not None,
        "done_reason": "stop" if reason == "tool_calls" else reason,
        "prompt_eval_count": usage.get("prompt_tokens"),
        "eval_count": usage.get("completion_tokens"),
    } | ({"error": choice["error"]} if "error" in choice else {})


def _bedrock_frame(piece: Json) -> bytes:
    """One message of an AWS event stream: two lengths, headers and payload, with checksums."""
    fields = {":event-type": "chunk", ":content-type": JSON, ":message-type": "event"}
    headers = b"".join(
        bytes([len(name)]) + name.encode() + struct.pack(">BH", 7, len(value)) + value.encode()
        for name, value in fields.items()
    )
    payload = json.dumps({"bytes": b64encode(json.dumps(piece).encode()).decode()}).encode()
    lengths = struct.pack(">II", len(headers) + len(payload) + 16, len(headers))
    frame = lengths + crc32(lengths).to_bytes(4) + headers + payload
    return frame + crc32(frame).to_bytes(4)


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
    counts = {f"{sent}_tokens": usage.input, f"{received}_tokens": usage.output}
    return {
        # A count that the provider left out is stored as 0.
        **{name: count for name, count in counts.items() if count or not usage.partial},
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


def _chat_stream(response: Json, request: Json) -> Iterator[Json]:
    head = {**without(response, "choices", "usage"), "object": "chat.completion.chunk"}
    (choice,), usage = response["choices"], {"usage": response["usage"]}
    calls = enumerate(objs(choice["message"].get("tool_calls")))
    deltas = [{"tool_calls": [{**call, "index": index}]} for index, call in calls]
    for delta in (without(choice["message"], "tool_calls"), *deltas):
        yield {**head, "choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
    last = {"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}
    if "error" in choice:
        yield {**head, **usage, "choices": [last], "error": choice["error"]}
    elif obj(request.get("stream_options")).get("include_usage"):
        yield from ({**head, "choices": [last]}, {**head, **usage, "choices": []})
    else:
        yield {**head, **usage, "choices": [last]}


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


def _anthropic_stream(response: Json, request: Json) -> Iterator[Json]:
    late = ("stop_reason", "stop_sequence", "stop_details", "container")
    ending = {key: response.get(key) for key in late}
    yield {"type": "message_start", "message": {**response, **dict.fromkeys(ending), "content": []}}
    for index, block in enumerate(response["content"]):
        kind, deltas = kind_of(block), []
        if kind in ("text", "thinking"):
            deltas, block = [{"type": f"{kind}_delta", kind: block[kind]}], {**block, kind: ""}
        elif kind == "tool_use":
            deltas = [{"type": "input_json_delta", "partial_json": as_text(block["input"])}]
            block = {**block, "input": {}}
        if signature := kind == "thinking" and block.get("signature"):
            deltas.append({"type": "signature_delta", "signature": signature})
            block["signature"] = ""
        yield {"type": "content_block_start", "index": index, "content_block": block}
        yield from ({"type": "content_block_delta", "index": index, "delta": d} for d in deltas)
        yield {"type": "content_block_stop", "index": index}
    if ending["stop_reason"] == "error":
        yield {"type": "error", "error": ending["stop_details"]}
    elif ending["stop_reason"]:
        yield {"type": "message_delta", "delta": ending, "usage": response["usage"]}
        yield {"type": "message_stop"}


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


def _responses_stream(response: Json, request: Json) -> list[Json]:
    return [{**event, "sequence_number": n} for n, event in enumerate(_responses_events(response))]


def _responses_events(response: Json) -> Iterator[Json]:
    begun: Json = {**response, "status": "in_progress", "output": [], "usage": None, "error": None}
    yield {"type": "response.created", "response": begun}
    for index, item in enumerate(response["output"]):
        place = {"output_index": index, "item_id": item.get("id") or f"item_{index}"}
        parts = objs(item.get("content")) if kind_of(item) == "message" else []
        empty = {**item, "content": []} if parts else _emptied(item)
        yield {"type": "response.output_item.added", "output_index": index, "item": empty}
        yield from _text(item, place)
        for at, part in enumerate(parts):
            inner = {**place, "content_index": at}
            yield {"type": "response.content_part.added", **inner, "part": _emptied(part)}
            yield from _text(part, {**inner, "logprobs": []})
            yield {"type": "response.content_part.done", **inner, "part": part}
        yield {"type": "response.output_item.done", "output_index": index, "item": item}
    if response["status"] in ("completed", "incomplete", "failed"):
        yield {"type": f"response.{response['status']}", "response": response}


def _emptied(holder: Json) -> Json:
    texts = _TEXT_EVENTS.get(kind_of(holder))
    return {**holder, texts[0]: ""} if texts else holder


def _text(holder: Json, place: Json) -> Iterator[Json]:
    if kind_of(holder) in _TEXT_EVENTS:
        key, name = _TEXT_EVENTS[kind_of(holder)]
        text = string(holder.get(key)) or ""
        yield {"type": f"response.{name}.delta", **place, "delta": text}
        yield {"type": f"response.{name}.done", **place, key: text}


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


def _by_modality(usage: Usage, unit: str) -> list[Json]:
    counts = ((kind, (usage.units or {}).get(unit.format(kind))) for kind in _MODALITIES)
    return [{"modality": kind.upper(), "tokenCount": count} for kind, count in counts if count]


def _reasons(stops: dict[str, str]) -> dict[str, str]:
    """A provider's first word for each of our stops, from its reader's table."""
    return {stop: reason for reason, stop in reversed(stops.items())}


# How each format writes a response and streams it, and its words for our stops.
_FORMATS: dict[str, tuple[Callable[..., Json], Callable[..., Iterable[Json]], dict[str, str]]] = {
    "openai": (_chat, _chat_stream, {"end": "stop", "refusal": "content_filter"}),
    "openai-responses": (_responses, _responses_stream, _reasons(responses.STOPS) | _STATUS_OF),
    "anthropic": (_anthropic, _anthropic_stream, _reasons(anthropic.STOPS)),
    "gemini": (_gemini, lambda whole, _: [whole], _reasons(gemini.STOPS) | {"tool_calls": "STOP"}),
}
