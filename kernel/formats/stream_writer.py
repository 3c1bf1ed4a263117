"""A whole response as the pieces of a stream, the reverse of `stream_reader`. No text is split."""

from collections.abc import Iterator

from .arguments import as_text
from .payloads import Json, kind_of, objs, string, without

# The type of a Responses part or item, with the key of its text and the name of its events.
_TEXTS = {
    "output_text": ("text", "output_text"),
    "refusal": ("refusal", "refusal"),
    "function_call": ("arguments", "function_call_arguments"),
    "custom_tool_call": ("input", "custom_tool_call_input"),
}


def pieces(format: str, response: Json, *, usage_apart: bool = False) -> list[Json]:
    """With `usage_apart`, a chat stream ends with a chunk that has no choice."""
    if format == "openai":
        return list(_chat(response, usage_apart))
    if format == "openai-responses":
        return [{**piece, "sequence_number": n} for n, piece in enumerate(_responses(response))]
    return list(_anthropic(response)) if format == "anthropic" else [response]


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
