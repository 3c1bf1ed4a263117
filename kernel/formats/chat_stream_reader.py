"""Joining the chunks of a chat stream, from OpenAI or from a server that imitates it."""

from base64 import b64decode, b64encode
from typing import Any

from .arguments import read_arguments
from .chat import NAME
from .payloads import Json, kind_of, obj, objs, string, unreadable, without, without_nulls

_BLOCK_TEXT = ("text", "thinking", "summary")
_TEXT = ("content", "refusal", "reasoning", "reasoning_content", "transcript", *_BLOCK_TEXT)
_ARGUMENTS = ("arguments", "input")
# Lists in which one block may come as several entries.
_BLOCKS = ("content", "thinking", "reasoning_details", "thinking_blocks")
_OF_THE_WHOLE = ("id", "model", "usage", "service_tier", "error")


def chat_response(chunks: list[Json]) -> Json:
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
            whole[key] = _joined(_as_blocks(held), _as_blocks(value))
        elif not held:
            whole[key] = value
        elif isinstance(held, dict) and isinstance(value, dict):
            if key == "audio" and held.get("data") and value.get("data"):
                held["data"] = _joined_base64(held["data"], value["data"])
            _extend(held, value)
        elif isinstance(held, list) and isinstance(value, list):
            held += value


def _as_blocks(value: Any) -> list[Any]:
    """Mistral changes between parts and plain text within one stream."""
    if isinstance(value, list):
        return value
    return [{"type": "text", "text": value}] if value else []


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
        raise unreadable(NAME, "the audio is not base64") from None


def ollama_response(pieces: list[Json]) -> Json:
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
