"""The messages of Bedrock's Converse API. They are Anthropic's under other keys."""

from collections.abc import Iterable, Iterator
from typing import Any

from ...formats.payloads import Json, as_text, obj, objs
from .. import spellings
from ..findings import Findings
from ..messages import unknown_part
from ..transcripts import Entry, Item, Transcript
from .parts import listed, parsed

_FORMAT = "bedrock"

_BLOCKS = {"toolUse", "toolResult", "reasoningContent", "image", "document", "cachePoint"}
_DOCUMENTS = {"pdf": "application/pdf", "txt": "text/plain", "md": "text/markdown"}


def recognises(message: Json) -> bool:
    """Messages of text alone need no reader of their own."""
    blocks = (block for block in objs(message.get("content")) if len(block) == 1)
    return any(key in _BLOCKS and isinstance(b[key], dict) for b in blocks for key in b)


def read(entries: Iterable[Entry], fields: Json, findings: Findings) -> Iterator[Transcript]:
    yield Transcript(None, _FORMAT, _items(entries, fields, findings))


def _items(entries: Iterable[Entry], fields: Json, findings: Findings) -> Iterator[Item]:
    start = Entry(next(iter(entries)).line, 0, None)
    if prompt := _blocks(fields.get("system"), start, findings):
        yield from map(
            start.item, parsed(start, {"system": prompt, "messages": []}, "anthropic", findings)
        )
    for entry in entries:
        message, time = spellings.split_time(entry.value)
        entry = entry.timed(time, findings)
        content = _blocks(message.get("content"), entry, findings)
        if content:
            said = {"role": message.get("role"), "content": content}
            yield from map(entry.item, parsed(entry, said, "anthropic", findings))
        else:
            entry.lose(findings, "the message has no content that can be read")


def _blocks(content: Any, entry: Entry, findings: Findings) -> list[Json]:
    blocks = []
    for block in listed(content):
        if found := _block(block, entry, findings):
            blocks.append(found)
        elif "cachePoint" not in obj(block):
            entry.lose_part(findings, unknown_part(", ".join(obj(block)) or block))
    return blocks


def _block(block: Any, entry: Entry, findings: Findings) -> Json | None:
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
            content = _blocks(result.get("content"), entry, findings)
            flag = {"is_error": result["status"] == "error"} if result.get("status") else {}
            return {"type": "tool_result", "tool_use_id": id, "content": content, **flag}
        case {"image": {"format": str(format), "source": {"bytes": str(data)}}}:
            return {"type": "image", "source": _source(f"image/{format}", data)}
        case {"document": {"format": str(format), "source": {"bytes": str(data)}} as file}:
            mime = _DOCUMENTS.get(format, f"application/{format}")
            return {"type": "document", "title": file.get("name"), "source": _source(mime, data)}
    return None


def _source(mime: str, data: str) -> Json:
    return {"type": "base64", "media_type": mime, "data": data}
