"""LangChain's messages, as dicts, turned into events. LangChain itself is not needed."""

import re
from typing import Any
from unicodedata import normalize

from msgspec import ValidationError, convert

from ..errors import InvalidInput
from ..events import Event, Instructions, Media, Reply, ToolCall, ToolResult, Usage, UserTurn
from .payloads import as_text, lacks, obj, read_arguments, string, tier, tokens, units

_KINDS = {"human", "ai", "system", "tool", "function", "chat"}
_CHAT_ROLES = {"user": "human", "assistant": "ai", "developer": "system"}
_STOPS = {
    "stop": "end",
    "end_turn": "end",
    "stop_sequence": "end",
    "tool_use": "tool_calls",
    "max_tokens": "length",
    "content_filter": "refusal",
}
_DATA_URL = re.compile(r"data:([^;,]+);base64,(.*)", re.DOTALL)


def is_message(value: dict[str, Any]) -> bool:
    """Whether this is a message as `messages_to_dict`, `model_dump` or `dumpd` writes it."""
    kind, fields = _unwrap(value)
    return kind in _KINDS and "content" in fields and (kind == "chat" or "role" not in value)


def message_events(message: dict[str, Any]) -> list[Event]:
    """The provider-neutral events of one message: a reply is followed by its calls."""
    kind, fields = _unwrap(message)
    if kind == "chat":
        role = str(fields.get("role")).lower()
        kind = _CHAT_ROLES.get(role, role)
    try:
        return _events(kind, fields)
    except (AttributeError, KeyError, TypeError, ValidationError) as error:
        raise InvalidInput("This LangChain message has a missing or mistyped field.") from error


def unread(message: dict[str, Any]) -> list[str]:
    """The kinds of content in a readable message that its events do not hold."""
    kind, fields = _unwrap(message)
    if kind in ("tool", "function"):
        return ["artifact"] if fields.get("artifact") else []
    read = {"text", "image", "image_url", "audio", "video", "document", "file"}
    if kind == "ai":
        read |= {"thinking", "reasoning", "redacted_thinking"}
        read |= {"tool_use", "tool_call", "function_call"} if _calls(fields) else set()
    kinds = (str(block.get("type") or ", ".join(block)) for block in _blocks(fields["content"]))
    return [kind for kind in kinds if kind and kind not in read]


def _unwrap(message: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    kind, fields = message.get("type"), message.get("data")
    if kind == "constructor" and isinstance(path := message.get("id"), list) and path:
        kind, fields = path[-1], message.get("kwargs")
    name = normalize("NFKC", kind).strip(" .").lower() if isinstance(kind, str) else ""
    name = name.removesuffix("chunk").removesuffix("message")
    return name, fields if isinstance(fields, dict) else message


def _events(kind: str, fields: dict[str, Any]) -> list[Event]:
    content = fields["content"]
    blocks = _blocks(content)
    text = "".join(block["text"] for block in blocks if block.get("type") == "text")
    media = tuple(found for block in blocks if (found := _media(block)))
    match kind:
        case "system":
            return [Instructions(text)]
        case "human":
            return [UserTurn(text, media=media)]
        case "ai":
            return [_reply(text, media, blocks, fields), *_calls(fields)]
        case "tool" | "function":
            # "success" is only the field's default, so it is no word that the tool did well.
            failed = fields.get("status") == "error"
            plain = all(block.get("type") == "text" or _media(block) for block in blocks)
            result = ToolResult(
                output=None if failed else text if plain else content,
                error=(text if plain else str(content)) if failed else None,
                id=convert(fields.get("tool_call_id"), str | None),
                name=convert(fields.get("name"), str | None),
                media=media,
            )
            return [result]
    raise InvalidInput(f'"{kind[:40]}" is not a kind of LangChain message.')


def _blocks(content: Any) -> list[dict[str, Any]]:
    items = content if isinstance(content, list) else [] if content is None else [content]
    return [
        item if isinstance(item, dict) else {"type": "text", "text": str(item)} for item in items
    ]


def _media(block: dict[str, Any]) -> Media | None:
    kind = {"image_url": "image", "file": "document"}.get(block.get("type", ""), block.get("type"))
    if kind not in ("image", "audio", "video", "document"):
        return None
    held = block.get("image_url") or block.get("source") or block.get("file") or block
    held = {"url": held} if isinstance(held, str) else held
    url = held.get("url") or held.get("file_data")
    mime, data = held.get("mime_type") or held.get("media_type"), held.get("base64")
    if url and (inline := _DATA_URL.fullmatch(url)):
        url, (mime, data) = None, inline.groups()
    found = {"kind": kind, "mime": mime, "data": data or held.get("data"), "url": url}
    return convert({**found, "name": held.get("filename")}, Media)


def _reply(
    text: str, media: tuple[Media, ...], blocks: list[dict[str, Any]], fields: dict[str, Any]
) -> Reply:
    about = fields.get("response_metadata") or {}
    stop = about.get("finish_reason") or about.get("stop_reason")
    thoughts = [
        block.get(block["type"]) or ""
        for block in blocks
        if block.get("type") in ("thinking", "reasoning")
    ]
    thoughts.append((fields.get("additional_kwargs") or {}).get("reasoning_content") or "")
    return Reply(
        text,
        reasoning="".join(thoughts) or None,
        model=convert(about.get("model_name") or about.get("model"), str | None),
        usage=_usage(fields["usage_metadata"], about) if fields.get("usage_metadata") else None,
        stop=_STOPS.get(stop.lower(), stop) if stop else None,
        media=media,
        id=string(about.get("id")) or None,
    )


def _usage(counts: dict[str, Any], about: dict[str, Any]) -> Usage:
    """LangChain's counts, with what only the provider's own, in `about`, have."""
    read, written = (obj(counts.get(f"{side}_token_details")) for side in ("input", "output"))
    own = obj(about.get("usage"))
    level = tier(about.get("service_tier") or own.get("service_tier"), own.get("speed"))

    def detail(details: dict[str, Any], name: str) -> int:
        return tokens(details, name) or tokens(details, f"{level}_{name}")

    for_an_hour = tokens(read, "ephemeral_1h_input_tokens")
    by_time = for_an_hour + tokens(read, "ephemeral_5m_input_tokens")
    return Usage(
        input=tokens(counts, "input_tokens"),
        output=tokens(counts, "output_tokens"),
        cached=detail(read, "cache_read"),
        reasoning=detail(written, "reasoning"),
        cache_write=detail(read, "cache_creation") or by_time,
        cache_write_1h=for_an_hour,
        tier=level,
        units=units(
            input_audio_tokens=tokens(read, "audio"),
            output_audio_tokens=tokens(written, "audio"),
            web_searches=tokens(own, "server_tool_use", "web_search_requests"),
        ),
        partial=lacks(counts, "input_tokens", "output_tokens"),
    )


def _calls(fields: dict[str, Any]) -> list[ToolCall]:
    calls = [*(fields.get("tool_calls") or ()), *(fields.get("invalid_tool_calls") or ())]
    if not calls:
        # Older versions kept calls only as OpenAI had sent them.
        extra = fields.get("additional_kwargs") or {}
        calls = [{**call, **call["function"]} for call in extra.get("tool_calls") or ()]
        calls += [extra["function_call"]] if extra.get("function_call") else []
    return [
        ToolCall(
            convert(call.get("name") or "unnamed", str),
            _arguments(call.get("args", call.get("arguments"))),
            id=convert(call.get("id"), str | None),
        )
        for call in calls
    ]


def _arguments(given: Any) -> dict[str, Any] | str:
    """Arguments as a `ToolCall` holds them: an object if they are one, else their text."""
    if given is None or isinstance(given, dict):
        return given or {}
    return read_arguments(as_text(given, "spaced"))[0]
