"""The messages of Pydantic AI and of Bedrock's Converse API. Neither package is needed."""

from collections.abc import Iterable, Iterator
from typing import Any

from msgspec.structs import replace

from ...events import Custom, Event, Instructions, Media, Usage
from ...formats.payloads import Json, as_text, lacks, obj, objs, string, tokens
from ...formats.wire import kind_for, standard
from ..times import split_time, time_of
from ..transcripts import Entry, Holder, Item, Parts, Transcript, listed, only

_STOPS = {"stop": "end", "tool_call": "tool_calls", "content_filter": "refusal"}
_STATES = {"interrupted": "interrupted", "incomplete": "interrupted", "suspended": "paused"}
_URLS: dict[str, Any] = {f"{kind}-url": kind for kind in ("image", "audio", "video", "document")}
# What the provider ran by itself, and the framework's notes on its own state.
_OUTSIDE_THE_HISTORY = ("builtin-tool-", "instruction-", "compaction", "capability")

_BLOCKS = {"toolUse", "toolResult", "reasoningContent", "image", "document", "cachePoint"}
_DOCUMENTS = {"pdf": "application/pdf", "txt": "text/plain", "md": "text/markdown"}


def is_pydantic_ai(message: Json) -> bool:
    return message.get("kind") in ("request", "response") and isinstance(message.get("parts"), list)


def read_pydantic_ai(holder: Holder) -> Transcript:
    """What `all_messages_json` writes."""
    name = string(next(iter(holder.entries)).value.get("conversation_id"))
    messages = only(holder.entries, is_pydantic_ai, "a Pydantic AI message")
    return Transcript(name, "pydantic-ai", _pydantic_ai_items(messages))


def _pydantic_ai_items(messages: Iterable[Entry]) -> Iterator[Item]:
    prompt, first = None, True
    for entry in messages:
        message, whole = entry.value, entry.timed(entry.value.get("timestamp"))
        if message["kind"] == "response":
            yield from map(whole.item, _response(Parts(whole), message))
            first = False
            continue
        # Every request repeats the instructions.
        if (given := string(message.get("instructions"))) and given != prompt:
            started = time_of(obj(next(iter(message["parts"]), None)).get("timestamp"))
            yield entry._replace(at=entry.at or started).item(Instructions(given))
            prompt, first = given, False
        for part in map(obj, message["parts"]):
            own = entry.timed(part["timestamp"]) if part.get("timestamp") else whole
            yield from map(own.item, _request(Parts(own), part, first))
            first = False


def _request(parts: Parts, part: Json, first: bool) -> Iterator[Event]:
    kind, content = str(part.get("part_kind")), part.get("content")
    names = part.get("tool_call_id"), part.get("tool_name")
    if kind == "user-prompt":
        _content(parts, content)
        yield parts.user()
    elif kind == "tool-return" or (kind == "retry-prompt" and part.get("tool_name")):
        if any(map(_media, listed(content))):
            _content(parts, content)
        else:
            parts.text(content)
        outcome = part.get("outcome") if kind == "tool-return" else "retried"
        yield parts.result(None if outcome is None else outcome != "success", *names)
    elif kind in ("system-prompt", "retry-prompt", "retry-feedback"):
        parts.text(content)
        yield Instructions(parts.user().text, inline=not first)
    else:
        yield from _other(parts, kind, part)


def _response(parts: Parts, message: Json) -> list[Event]:
    others: list[Event] = []
    for part in map(obj, message["parts"]):
        match kind := str(part.get("part_kind")):
            case "text" | "file":
                _content(parts, part.get("content"))
            case "thinking":
                parts.thought(part.get("content"))
            case "tool-call":
                parts.call(part.get("tool_name"), part.get("args"), part.get("tool_call_id"))
            case _:
                others += _other(parts, kind, part)
    reason = string(message.get("finish_reason")) or "stop"
    stop = _STATES.get(str(message.get("state"))) or _STOPS.get(reason, reason)
    return others + parts.reply(
        model=string(message.get("model_name")),
        usage=_usage(message.get("usage")),
        stop="tool_calls" if stop == "end" and parts.calls else stop,
        id=string(message.get("provider_response_id")),
    )


def _other(parts: Parts, kind: str, part: Json) -> Iterator[Event]:
    if kind.startswith(_OUTSIDE_THE_HISTORY) or kind.endswith("-delta"):
        yield Custom(kind, part)
    else:
        parts.entry.lose_unknown(kind)


def _content(parts: Parts, content: Any) -> None:
    for piece in listed(content):
        kind = obj(piece).get("kind")
        if media := _media(piece):
            parts.media.append(media)
        elif kind != "cache-point":
            parts.text(piece.get("content") if kind == "text-content" else piece)


def _media(piece: Any) -> Media | None:
    mime = string(obj(piece).get("media_type"))
    match piece:
        case {"kind": "binary", "data": str(data)}:
            return Media(kind_for(mime), mime, standard(data))
        case {"kind": str(kind), "url": str(url)} if kind in _URLS:
            return Media(_URLS[kind], mime, url=url)
    return None


def _usage(used: Any) -> Usage | None:
    # Early versions counted request and response tokens.
    usage = Usage(
        input=tokens(used, "input_tokens") or tokens(used, "request_tokens"),
        output=tokens(used, "output_tokens") or tokens(used, "response_tokens"),
        cached=tokens(used, "cache_read_tokens"),
        reasoning=tokens(used, "output_reasoning_tokens"),
        cache_write=tokens(used, "cache_write_tokens"),
        cache_write_1h=tokens(used, "cache_write_1h_tokens"),
    )
    spellings = (("input_tokens", "output_tokens"), ("request_tokens", "response_tokens"))
    partial = all(lacks(used, *keys) for keys in spellings)
    return None if usage == Usage() else replace(usage, partial=partial)


def is_bedrock(message: Json) -> bool:
    """Messages of text alone need no reader of their own."""
    blocks = (block for block in objs(message.get("content")) if len(block) == 1)
    return any(key in _BLOCKS and isinstance(b[key], dict) for b in blocks for key in b)


def read_bedrock(holder: Holder) -> Transcript:
    """Its messages are Anthropic's under other keys."""
    return Transcript(None, "bedrock", _bedrock_items(holder))


def _bedrock_items(holder: Holder) -> Iterator[Item]:
    start = Entry(holder.findings, next(iter(holder.entries)).line)
    if prompt := _blocks(holder.fields.get("system"), start):
        yield from map(start.item, start.parsed({"system": prompt, "messages": []}, "anthropic"))
    for entry in holder.entries:
        message, time = split_time(entry.value)
        entry = entry.timed(time)
        if content := _blocks(message.get("content"), entry):
            said = {"role": message.get("role"), "content": content}
            yield from map(entry.item, entry.parsed(said, "anthropic"))
        else:
            entry.lose("the message has no content that can be read")


def _blocks(content: Any, entry: Entry) -> list[Json]:
    return [found for block in listed(content) if (found := _block(block, entry))]


def _block(block: Any, entry: Entry) -> Json | None:
    match block:
        case str(text) | {"text": str(text)} | {"guardContent": {"text": {"text": str(text)}}}:
            return {"type": "text", "text": text}
        case {"json": value}:
            return {"type": "text", "text": as_text(value)}
        case {"reasoningContent": {"reasoningText": {"text": text} as thought}}:
            return {"type": "thinking", "thinking": text, "signature": thought.get("signature", "")}
        case {"reasoningContent": {"redactedContent": data}}:
            return {"type": "redacted_thinking", "data": data}
        case {"toolUse": {"toolUseId": id, "name": name} as call}:
            return {"type": "tool_use", "id": id, "name": name, "input": call.get("input", {})}
        case {"toolResult": {"toolUseId": id} as result}:
            content = _blocks(result.get("content"), entry)
            flag = {"is_error": result["status"] == "error"} if result.get("status") else {}
            return {"type": "tool_result", "tool_use_id": id, "content": content, **flag}
        case {"image": {"format": str(format), "source": {"bytes": str(data)}}}:
            return {"type": "image", "source": _source(f"image/{format}", data)}
        case {"document": {"format": str(format), "source": {"bytes": str(data)}} as file}:
            mime = _DOCUMENTS.get(format, f"application/{format}")
            return {"type": "document", "title": file.get("name"), "source": _source(mime, data)}
        case _ if "cachePoint" not in obj(block):
            entry.lose_unknown(", ".join(obj(block)) or block)
    return None


def _source(mime: str, data: str) -> Json:
    return {"type": "base64", "media_type": mime, "data": data}
