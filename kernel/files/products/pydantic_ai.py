"""What Pydantic AI's `all_messages_json` writes. Pydantic AI itself is not needed."""

from collections.abc import Iterable, Iterator
from typing import Any

from msgspec.structs import replace

from ...events import Custom, Event, Instructions, Media, Usage
from ...formats.media import kind_for, standard
from ...formats.payloads import Json, lacks, obj, string, tokens
from ..findings import Findings
from ..transcripts import Entry, Item, Transcript
from .parts import Parts, listed, recognised

_FORMAT = "pydantic-ai"

_STOPS = {"stop": "end", "tool_call": "tool_calls", "content_filter": "refusal"}
_STATES = {"interrupted": "interrupted", "incomplete": "interrupted", "suspended": "paused"}
_URLS: dict[str, Any] = {f"{kind}-url": kind for kind in ("image", "audio", "video", "document")}
# What the provider ran by itself, and the framework's notes on its own state.
_OUTSIDE_THE_HISTORY = ("builtin-tool-", "instruction-", "compaction", "capability")


def recognises(message: Json) -> bool:
    return message.get("kind") in ("request", "response") and isinstance(message.get("parts"), list)


def read(entries: Iterable[Entry], fields: Json, findings: Findings) -> Iterator[Transcript]:
    name = string(next(iter(entries)).value.get("conversation_id"))
    messages = recognised(entries, recognises, "a Pydantic AI message", findings)
    yield Transcript(name, _FORMAT, _items(messages, findings))


def _items(messages: Iterable[Entry], findings: Findings) -> Iterator[Item]:
    prompt, first = None, True
    for entry in messages:
        message = entry.value
        whole = entry.timed(message.get("timestamp"), findings)
        if message["kind"] == "response":
            yield from map(whole.item, _response(Parts(whole, findings), message))
            first = False
            continue
        # Every request repeats the instructions.
        if (given := string(message.get("instructions"))) and given != prompt:
            started = obj(next(iter(message["parts"]), None)).get("timestamp")
            yield entry.timed(started, Findings("")).item(Instructions(prompt := given))
            first = False
        for part in map(obj, message["parts"]):
            own = entry.timed(part["timestamp"], findings) if part.get("timestamp") else whole
            yield from map(own.item, _request(Parts(own, findings), part, first))
            first = False


def _request(parts: Parts, part: Json, first: bool) -> Iterator[Event]:
    kind, content = str(part.get("part_kind")), part.get("content")
    names = part.get("tool_call_id"), part.get("tool_name")
    if kind == "user-prompt":
        _content(parts, content)
        yield parts.user()
    elif kind == "tool-return" or (kind == "retry-prompt" and part.get("tool_name")):
        if any(_is_media(piece) for piece in listed(content)):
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
        parts.lose(kind)


def _content(parts: Parts, content: Any) -> None:
    for piece in listed(content):
        kind, mime = str(obj(piece).get("kind")), string(obj(piece).get("media_type"))
        if not _is_media(piece):
            if kind != "cache-point":
                parts.text(piece.get("content") if kind == "text-content" else piece)
        elif kind == "binary":
            parts.media.append(Media(kind_for(mime), mime, standard(piece["data"])))
        else:
            parts.media.append(Media(_URLS[kind], mime, url=piece["url"]))


def _is_media(piece: Any) -> bool:
    kind = str(obj(piece).get("kind"))
    key = "data" if kind == "binary" else "url" if kind in _URLS else None
    return key is not None and isinstance(piece.get(key), str)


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
