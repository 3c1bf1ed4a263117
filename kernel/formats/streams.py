"""Whole responses out of the pieces that a stream delivered, also when it ended early."""

import re
from base64 import b64decode, b64encode
from contextlib import suppress
from typing import Any

import msgspec

from ..errors import InvalidInput
from .payloads import (
    Json,
    as_blocks,
    kind_of,
    obj,
    objs,
    read_arguments,
    string,
    unreadable,
    without,
    without_nulls,
)

_EVENTS = ("response.", "message_start", "message_delta", "message_stop", "content_block_")
_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")
# The kinds of Responses item that are worth keeping when they are half written.
_READABLE_ITEMS = ("message", "reasoning", "function_call", "custom_tool_call")
# The events that add to an item's last part: the list that it is in, its type, and its text's key.
_PART_DELTAS = {
    "output_text.delta": ("content", "output_text", "text"),
    "reasoning_text.delta": ("content", "reasoning_text", "text"),
    "refusal.delta": ("content", "refusal", "refusal"),
    "reasoning_summary_text.delta": ("summary", "summary_text", "text"),
}
# Bedrock's frames are binary, and each holds one of Anthropic's events in base64.
_BEDROCK_EVENT = re.compile(rb'\{"bytes": ?"([\w+/=]+)"')
# In a chat stream, the keys whose values come a piece at a time.
_BLOCK_TEXT = ("text", "thinking", "summary")
_TEXT = ("content", "refusal", "reasoning", "reasoning_content", "transcript", *_BLOCK_TEXT)
_ARGUMENTS = ("arguments", "input")
# Lists in which one block may come as several entries.
_BLOCKS = ("content", "thinking", "reasoning_details", "thinking_blocks")
_OF_THE_WHOLE = ("id", "model", "usage", "service_tier", "error")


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
        return _ollama_response(pieces or [first])
    if not pieces or pieces != data or any("role" in piece for piece in pieces):
        return data
    kinds = set(map(kind_of, pieces))
    if "message_start" in kinds:
        return _anthropic_response(pieces)
    if any(kind.startswith("response.") for kind in kinds):
        return _responses_response(pieces)
    if "chunk" in kinds:
        # The events of OpenAI's `stream()` helper wrap the chunks.
        return _chat_response([obj(piece.get("chunk")) for piece in pieces])
    if any(map(_is_chat_chunk, pieces)) and not any(map(_is_chat_response, pieces)):
        return _chat_response(pieces)
    if pieces[-1].get("error") and "candidates" in pieces[0]:
        return [*pieces[:-1], {"candidates": [{"finishReason": "error"}], **pieces[-1]}]
    return data


def refuse_piece(entry: Json) -> None:
    if _is_chat_chunk(entry) or kind_of(entry).startswith(_EVENTS):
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
            case _ if kind in _PART_DELTAS:
                key, part_type, text_key = _PART_DELTAS[kind]
                if not item:
                    raise InvalidInput("The start of an item is missing. Record all of the stream.")
                item[key] = objs(item.get(key)) or [{"type": part_type}]
                _append(item[key][-1], text_key, delta)
            case "function_call_arguments.delta" | "custom_tool_call_input.delta":
                _append(item, "arguments" if kind.startswith("function") else "input", delta)
    # The guard distrusts only the last call of a cut-off reply, so break the other unfinished ones.
    for index, item in list(items.items())[:-1]:
        if index not in done:
            item |= {key: "{" for key in ("arguments", "input") if item.get(key) == ""}
    return list(items.values())


def _chat_response(chunks: list[Json]) -> Json:
    response: Json = {}
    message: Json = {}
    calls: list[Json] = []
    reason = None
    for chunk in chunks:
        response |= {key: chunk[key] for key in _OF_THE_WHOLE if chunk.get(key)}
        for choice in objs(chunk.get("choices")):
            if choice.get("index"):
                continue
            delta = obj(choice.get("delta"))
            # A proxy's closing chunk may say "stop" after the model was cut off or filtered.
            if reason in (None, "stop", "tool_calls"):
                reason = choice.get("finish_reason") or reason
            _extend(message, without(delta, "tool_calls", "index"))
            for piece in objs(delta.get("tool_calls")):
                if (call := _continued(calls, piece)) is None:
                    calls.append(call := {})
                _extend(call, piece)
    for call in calls:
        if kind_of(call) != "custom":
            call["function"] = body = {"arguments": "", **obj(call.get("function"))}
            # Calls may be written side by side, so any of them can be the one that was cut off.
            # Empty arguments would pass for "none", and the tool would run with its defaults.
            if reason in (None, "length") and call is not calls[-1]:
                body["arguments"] = body["arguments"] or "{"
    message["tool_calls"] = calls
    return {**response, "choices": [{"message": message, "finish_reason": reason}]}


def _continued(calls: list[Json], piece: Json) -> Json | None:
    """The call that a piece belongs to. Some servers give all calls one index, or none."""
    id, body = piece.get("id"), obj(piece.get("function") or piece.get("custom"))
    alike = [call for call in calls[::-1] if piece.get("index") in (None, call.get("index"))]
    if id and (same := [call for call in alike if call.get("id") == id]):
        return same[0]
    if not alike or not body.get("name"):
        return next(iter(alike), None)
    if id:
        return None if alike[0].get("id") else alike[0]
    # With no id to go by, a name and arguments that follow whole arguments begin another call.
    held = string(obj(alike[0].get("function")).get("arguments")) or ""
    return None if body.get("arguments") and isinstance(read_arguments(held)[0], dict) else alike[0]


def _extend(whole: Json, delta: Json) -> None:
    for key, value in without_nulls(delta).items():
        held = whole.get(key)
        if isinstance(held, str) and isinstance(value, str) and key in (*_TEXT, *_ARGUMENTS):
            whole[key] = held + value
        elif key in _BLOCKS and list in (type(held), type(value)):
            # Mistral changes between parts and plain text within one stream.
            whole[key] = _joined(as_blocks(held), as_blocks(value))
        elif not held:
            whole[key] = value
        elif isinstance(held, dict) and isinstance(value, dict):
            if key == "audio" and held.get("data") and value.get("data"):
                held["data"] = _joined_base64(held["data"], value["data"])
            _extend(held, value)
        elif isinstance(held, list) and isinstance(value, list):
            held += value


def _joined(blocks: list[Any], pieces: list[Any]) -> list[Any]:
    for piece in pieces:
        if blocks and _continues(obj(blocks[-1]), obj(piece)):
            _extend(blocks[-1], piece)
        else:
            blocks.append(piece)
    return blocks


def _continues(block: Json, piece: Json) -> bool:
    """A block of text or thinking goes on until its signature has come."""
    if block.keys().isdisjoint(_BLOCK_TEXT) or not piece or block.get("signature"):
        return False
    names = [(block.get(key), piece.get(key)) for key in ("type", "index", "id")]
    return all(ours == theirs or None in (ours, theirs) for ours, theirs in names)


def _joined_base64(held: Any, more: Any) -> str:
    # Only the last four characters can hold padding.
    try:
        return f"{held[:-4]}{b64encode(b64decode(held[-4:]) + b64decode(more)).decode()}"
    except (ValueError, TypeError, LookupError):
        raise unreadable("openai", "the audio is not base64") from None


def _ollama_response(pieces: list[Json]) -> Json:
    """A response of Ollama's own `/api/chat`, whole or streamed, as Chat Completions has it."""
    parts, last = [obj(piece.get("message")) for piece in pieces], pieces[-1]
    texts = {k: "".join(string(p.get(k)) or "" for p in parts) for k in ("content", "thinking")}
    calls = [call for part in parts for call in objs(part.get("tool_calls"))]
    message = {key: value for key, value in {**texts, "tool_calls": calls}.items() if value}
    reason = last.get("done_reason") or "stop" if last.get("done") else None
    counts = {"prompt_tokens": "prompt_eval_count", "completion_tokens": "eval_count"}
    return {
        "model": pieces[0]["model"],
        "choices": [{"message": {"content": "", **message}, "finish_reason": reason}],
        "usage": {ours: last[theirs] for ours, theirs in counts.items() if last.get(theirs)},
        "error": last.get("error"),
    }
