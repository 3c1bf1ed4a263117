"""A whole response as an HTTP body, the reverse of `stream_reader`. A stream splits no text."""

import json
import struct
from base64 import b64encode
from collections.abc import Iterator
from zlib import crc32

from .arguments import as_object, as_text, read_arguments
from .payloads import Json, kind_of, obj, objs, string, without

EVENT_STREAM, JSON = "text/event-stream", "application/json"
# The type of a Responses part or item, with the key of its text and the name of its events.
_TEXTS = {
    "output_text": ("text", "output_text"),
    "refusal": ("refusal", "refusal"),
    "function_call": ("arguments", "function_call_arguments"),
    "custom_tool_call": ("input", "custom_tool_call_input"),
}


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
    pieces = _pieces(
        format, response, bool(obj(request.get("stream_options")).get("include_usage"))
    )
    if path.endswith("/invoke-with-response-stream"):
        return b"".join(map(_bedrock_frame, pieces)), "application/vnd.amazon.eventstream"
    lines = [
        (f"event: {piece['type']}\n" if "type" in piece else "") + f"data: {json.dumps(piece)}\n\n"
        for piece in pieces
    ]
    lines += ["data: [DONE]\n\n"] if format == "openai" and ends else []
    return "".join(lines).encode(), EVENT_STREAM


def _pieces(format: str, response: Json, usage_apart: bool) -> list[Json]:
    """With `usage_apart`, a chat stream ends with a chunk that has no choice."""
    if format == "openai":
        return list(_chat(response, usage_apart))
    if format == "openai-responses":
        return [{**piece, "sequence_number": n} for n, piece in enumerate(_responses(response))]
    return list(_anthropic(response)) if format == "anthropic" else [response]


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


def _chat(response: Json, usage_apart: bool) -> Iterator[Json]:
    head = {**without(response, "choices", "usage"), "object": "chat.completion.chunk"}
    (choice,), usage = response["choices"], {"usage": response["usage"]}
    calls = enumerate(objs(choice["message"].get("tool_calls")))
    deltas = [{"tool_calls": [{**call, "index": index}]} for index, call in calls]
    for delta in (without(choice["message"], "tool_calls"), *deltas):
        yield {**head, "choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
    last = {"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}
    if "error" in choice:
        yield {**head, **usage, "choices": [last], "error": choice["error"]}
    elif usage_apart:
        yield from ({**head, "choices": [last]}, {**head, **usage, "choices": []})
    else:
        yield {**head, **usage, "choices": [last]}


def _anthropic(response: Json) -> Iterator[Json]:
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


def _responses(response: Json) -> Iterator[Json]:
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
    return {**holder, _TEXTS[kind_of(holder)][0]: ""} if kind_of(holder) in _TEXTS else holder


def _text(holder: Json, place: Json) -> Iterator[Json]:
    if kind_of(holder) in _TEXTS:
        key, name = _TEXTS[kind_of(holder)]
        text = string(holder.get(key)) or ""
        yield {"type": f"response.{name}.delta", **place, "delta": text}
        yield {"type": f"response.{name}.done", **place, key: text}
