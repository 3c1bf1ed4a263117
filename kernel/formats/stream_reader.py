"""Whole responses out of the pieces that a stream delivered, also when it ended early."""

import re
from base64 import b64decode
from contextlib import suppress
from typing import Any

import msgspec

from ..errors import InvalidInput
from .arguments import read_arguments
from .chat_stream_reader import chat_response, ollama_response
from .payloads import Json, kind_of, obj, objs, string, without_nulls

_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")
# The kinds of Responses item that are worth keeping when they are half written.
_READABLE_ITEMS = ("message", "reasoning", "function_call", "custom_tool_call")
# Bedrock's frames are binary, and each holds one of Anthropic's events in base64.
_BEDROCK_EVENT = re.compile(rb'\{"bytes": ?"([\w+/=]+)"')


def pieces_in(body: bytes) -> list[Any]:
    """The JSON values in an HTTP body: one, or a stream's. What is cut short is left out."""
    body = body.removeprefix(b"\xef\xbb\xbf")
    if body.lstrip()[:1] in (b"{", b"["):
        with suppress(ValueError):
            whole = msgspec.json.decode(body)
            return whole if isinstance(whole, list) else [whole]
        texts = body.splitlines()
    elif body[:1] == b"\0":
        texts = list(map(b64decode, _BEDROCK_EVENT.findall(body)))
    else:
        texts = [b""]
        for line in body.splitlines():
            if line.startswith(b"data:"):
                texts[-1] += line[5:] + b"\n"
            elif not line:
                texts.append(b"")
    pieces = []
    for text in texts:
        with suppress(ValueError):
            pieces.append(msgspec.json.decode(text))
    return pieces


def assembled(data: Any) -> Any:
    """The response that a stream's chunks or events amount to; anything else as it is.

    Gemini's chunks stay a list: each is a response in itself, and its reader joins them.
    """
    if kind_of(data) in _LAST_EVENTS:
        return data.get("response")
    pieces = objs(data)
    if (first := obj(pieces[0] if pieces else data)).keys() >= {"done", "message", "model"}:
        return ollama_response(pieces or [first])
    if not pieces or pieces != data or any("role" in piece for piece in pieces):
        return data
    kinds = set(map(kind_of, pieces))
    if "message_start" in kinds:
        return _anthropic_response(pieces)
    if any(kind.startswith("response.") for kind in kinds):
        return _responses_response(pieces)
    if "chunk" in kinds:
        # The events of OpenAI's `stream()` helper wrap the chunks.
        return chat_response([obj(piece.get("chunk")) for piece in pieces])
    if any(map(_is_chat_chunk, pieces)) and not any(map(_is_chat_response, pieces)):
        return chat_response(pieces)
    if pieces[-1].get("error") and "candidates" in pieces[0]:
        return [*pieces[:-1], {"candidates": [{"finishReason": "error"}], **pieces[-1]}]
    return data


def refuse_piece(entry: Json) -> None:
    if _is_chat_chunk(entry) or kind_of(entry).startswith(
        ("response.", "message_start", "message_delta", "message_stop", "content_block_")
    ):
        raise InvalidInput(
            "This is one piece of a stream. Record the list of all its pieces, or its final object."
        )


def _is_chat_chunk(entry: Json) -> bool:
    if choices := objs(entry.get("choices")):
        # Perplexity's chunks also carry the message so far.
        streamed = entry.get("object") in ("chat.completion.chunk", "chat.completion.done")
        return "delta" in choices[0] and (streamed or "message" not in choices[0])
    # Azure opens a stream with a chunk that has neither a choice nor an object name.
    return "choices" in entry and entry.get("object") in ("chat.completion.chunk", "")


def _is_chat_response(entry: Json) -> bool:
    return any("message" in one for one in objs(entry.get("choices"))) and not _is_chat_chunk(entry)


def _at_most_one(events: list[Json], *kinds: str) -> Json:
    found = [event for event in events if kind_of(event) in kinds]
    if len(found) > 1:
        raise InvalidInput("These are the events of several streams. Record each by itself.")
    return found[0] if found else {}


def _append(holder: Json, key: str, text: Any) -> None:
    holder[key] = (string(holder.get(key)) or "") + (string(text) or "")


def _anthropic_response(events: list[Json]) -> Json:
    start = obj(_at_most_one(events, "message_start").get("message"))
    message: Json = {"stop_reason": None, **start, "role": "assistant"}
    content, left_out = objs(start.get("content")), []
    blocks: dict[str, Json] = {}
    for event in events:
        index, delta = str(event.get("index")), obj(event.get("delta"))
        match kind_of(event):
            case "content_block_start":
                blocks[index] = block = obj(event.get("content_block"))
                content.append(block)
                if kind_of(block) == "fallback":
                    message["model"] = obj(block.get("to")).get("model")
            case "content_block_delta" | "content_block_stop" if index not in blocks:
                raise InvalidInput("The start of a block is missing. Record all of the stream.")
            case "content_block_delta":
                _extend_block(blocks[index], delta)
            case "content_block_stop" if event.get("incomplete"):
                left_out.append(blocks[index])
                content = [block for block in content if block is not blocks[index]]
            case "message_delta":
                usage = obj(message.get("usage")) | without_nulls(obj(event.get("usage")))
                message |= {**delta, "usage": usage}
            case "error":
                message |= {"stop_reason": "error", "stop_details": event.get("error")}
    for block in content:
        if text := block.pop("partial_json", None):
            block["input"] = read_arguments(text)[0]
    return {**message, "content": content, "incomplete_content": left_out}


def _extend_block(block: Json, delta: Json) -> None:
    for key, value in without_nulls(delta).items():
        if key in ("text", "thinking", "partial_json"):
            _append(block, key, value)
        elif key == "citation":
            block["citations"] = [*objs(block.get("citations")), value]
        elif key != "type":
            block[key] = value


def _responses_response(events: list[Json]) -> Json:
    response = obj(_at_most_one(events, *_LAST_EVENTS).get("response"))
    if not response:
        response = obj(_at_most_one(events, "response.created").get("response"))
        error = next((event for event in events if kind_of(event) == "error"), None)
        response |= {"status": "failed" if error else "interrupted", "error": error}
    # A failed response, and every response of some servers, ends without repeating its items.
    return {**response, "object": "response", "output": response.get("output") or _items(events)}


def _items(events: list[Json]) -> list[Json]:
    items: dict[str, Json] = {}
    done: set[str] = set()
    for event in events:
        index, delta = str(event.get("output_index")), event.get("delta")
        item, kind = items.get(index, {}), kind_of(event).removeprefix("response.")
        match kind:
            case "output_item.added" if kind_of(event.get("item")) in _READABLE_ITEMS:
                items[index] = event["item"]
            case "output_item.done":
                items[index] = obj(event.get("item"))
                done.add(index)
            case "content_part.added" | "reasoning_summary_part.added":
                key = "content" if kind.startswith("content") else "summary"
                item[key] = [*objs(item.get(key)), obj(event.get("part"))]
            case "output_text.delta" | "reasoning_text.delta":
                _append(_last_part(item, "content", kind.removesuffix(".delta")), "text", delta)
            case "refusal.delta":
                _append(_last_part(item, "content", "refusal"), "refusal", delta)
            case "reasoning_summary_text.delta":
                _append(_last_part(item, "summary", "summary_text"), "text", delta)
            case "function_call_arguments.delta":
                _append(item, "arguments", delta)
            case "custom_tool_call_input.delta":
                _append(item, "input", delta)
    # Only the last call of an interrupted reply is held back, and empty arguments pass for "none".
    for index, item in list(items.items())[:-1]:
        if index not in done:
            item |= {key: "{" for key in ("arguments", "input") if item.get(key) == ""}
    return list(items.values())


def _last_part(item: Json, key: str, kind: str) -> Json:
    if not item:
        raise InvalidInput("The start of an item is missing. Record all of the stream.")
    parts: list[Json] = objs(item.get(key)) or [{"type": kind}]
    item[key] = parts
    return parts[-1]
