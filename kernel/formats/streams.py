"""Whole responses out of the pieces that a stream delivered."""

from typing import Any

from ..errors import InvalidInput
from .payloads import Json, kind_of, obj, objs, without, without_nulls

_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")
_STREAMED_TEXT = ("content", "refusal", "reasoning", "reasoning_content", "arguments", "input")


def assembled(data: Any) -> Any:
    """The response that OpenAI's chunks or events amount to; anything else as it is."""
    pieces = objs(data)
    if pieces and pieces == data and all(map(_is_chat_chunk, pieces)):
        return _chat_response(pieces)
    for event in (obj(data), *pieces[-1:]):
        if kind_of(event) in _LAST_EVENTS:
            return event.get("response")
    return data


def refuse_piece(entry: Json) -> None:
    if _is_chat_chunk(entry) or kind_of(entry).startswith(
        ("response.", "message_start", "message_delta", "message_stop", "content_block_")
    ):
        raise InvalidInput("This is one piece of a stream. Record its final object instead.")


def _is_chat_chunk(entry: Json) -> bool:
    if choices := objs(entry.get("choices")):
        return "delta" in choices[0] and "message" not in choices[0]
    # Azure opens a stream with a chunk that has neither a choice nor an object name.
    return "choices" in entry and entry.get("object") in ("chat.completion.chunk", "")


def _chat_response(chunks: list[Json]) -> Json:
    response: Json = {}
    message: Json = {}
    calls: dict[str, Json] = {}
    reason = None
    for chunk in chunks:
        response |= {key: chunk[key] for key in ("model", "usage") if chunk.get(key)}
        for choice in objs(chunk.get("choices")):
            if choice.get("index"):
                continue
            delta, reason = obj(choice.get("delta")), choice.get("finish_reason") or reason
            _extend(message, without(delta, "tool_calls"))
            for call in objs(delta.get("tool_calls")):
                _extend(calls.setdefault(str(call.get("index", call.get("id"))), {}), call)
    message["tool_calls"] = list(calls.values())
    return {**response, "choices": [{"message": message, "finish_reason": reason}]}


def _extend(whole: Json, delta: Json) -> None:
    for key, value in without_nulls(delta).items():
        held = whole.get(key)
        if isinstance(held, dict) and isinstance(value, dict):
            _extend(held, value)
        elif isinstance(held, list) and isinstance(value, list):
            held += value
        elif isinstance(held, str) and isinstance(value, str) and key in _STREAMED_TEXT:
            whole[key] = held + value
        elif not held:
            whole[key] = value
