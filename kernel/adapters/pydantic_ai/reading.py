"""A session's records as Pydantic AI's messages, whoever wrote them."""

import base64
from collections.abc import Iterable
from itertools import groupby
from typing import Any

from pydantic_ai.messages import (
    ModelMessage,
    ModelMessagesTypeAdapter,
    ModelRequest,
    ModelResponse,
    ToolReturnPart,
)

from ...events import (
    Erased,
    Instructions,
    Media,
    Record,
    Reply,
    ToolCall,
    ToolResult,
    UserTurn,
    call_of,
    tag_of,
)
from ...formats.media import as_words
from ...formats.payloads import Json
from ...formats.providers import encodable
from ...formats.tool_media import text_and_media
from ...formats.turns import ERASED
from ...formats.wire import fill, splice
from ..lifecycle import call_ids, messages_of
from .writing import FORMAT


def to_messages(records: Iterable[Record]) -> list[ModelMessage]:
    return from_pieces(piece for _, piece in pieces_of(records))


def pieces_of(records: Iterable[Record]) -> list[tuple[int, Json]]:
    """Responses and parts of requests, with their seqs. Results follow in their calls' order."""
    records = list(records)
    ids = call_ids(records, FORMAT)
    results = {call_of(r.event): r for r in records if tag_of(r.event) == "tool_result"}
    pieces: list[tuple[int, Json]] = []
    for group in messages_of(records):
        calls = [(r.seq, r.event) for r in group if isinstance(r.event, ToolCall)]
        if response := _response(group[0], [_call(call, ids[seq]) for seq, call in calls]):
            pieces.append((group[0].seq, response))
        pieces += [(group[0].seq, part) for part in _said(group[0])]
        pieces += [
            (results[seq].seq, _result(results[seq], ids[seq], call.name))
            for seq, call in calls
            if seq in results
        ]
    return pieces


def from_pieces(pieces: Iterable[Json]) -> list[ModelMessage]:
    forms: list[Json] = []
    for are_parts, found in groupby(pieces, lambda piece: "part_kind" in piece):
        group = list(found)
        forms += [{"kind": "request", "parts": group}] if are_parts else group
    return ModelMessagesTypeAdapter.validate_python(_decoded(encodable(forms)))


def to_part(result: Record, id: str, name: str) -> ToolReturnPart:
    return _validated(_result(result, id, name))


def with_pictures(output: Any) -> Any:
    """A tool's output, with attachments that Pydantic AI would send as text in its own types."""
    if ToolReturnPart("tool", output).files or not (parts := text_and_media(output)):
        return output
    content = [part if isinstance(part, str) else _attachment(part) for part in parts]
    return _validated({"part_kind": "tool-return", "tool_name": "tool", "content": content}).content


def _validated(result: Json) -> ToolReturnPart:
    request = {"kind": "request", "parts": [result]}
    (part,) = ModelMessagesTypeAdapter.validate_python(_decoded(encodable([request])))[0].parts
    assert isinstance(part, ToolReturnPart)
    return part


def unanswered(messages: list[ModelMessage]) -> list[str]:
    """The ids of the last response's calls that have no result."""
    answered: set[str] = set()
    for message in reversed(messages):
        if isinstance(message, ModelResponse):
            return [c.tool_call_id for c in message.tool_calls if c.tool_call_id not in answered]
        assert isinstance(message, ModelRequest)
        answered |= {p.tool_call_id for p in message.parts if isinstance(p, ToolReturnPart)}
    return []


def _own(event: Any, id: str | None = None, name: str | None = None) -> Any:
    """The event in the form in which Pydantic AI gave it. None if it came from elsewhere."""
    wire = getattr(event, "wire", None)
    return fill(wire.data["form"], event, id, name) if wire and wire.format == FORMAT else None


def _response(record: Record, calls: list[Json]) -> Json | None:
    reply = Reply(ERASED) if record.event == Erased("reply") else record.event
    if not isinstance(reply, Reply):
        reply = Reply("")
    if form := _own(reply):
        parts = splice(form["parts"], calls)
        if reply.wire and reply.wire.data.get("altered"):
            # Redaction changed the reasoning, so its signature no longer holds.
            parts = [part for part in parts if part["part_kind"] != "thinking"]
        return {**form, "parts": parts} if parts else None
    text = [{"part_kind": "text", "content": reply.text}] if reply.text else []
    if not (text or calls):
        return None
    facts = {"model_name": reply.model, "timestamp": record.at}
    return {"kind": "response", "parts": text + calls, **facts}


def _call(call: ToolCall, id: str | None) -> Json:
    return _own(call, id, call.name) or {
        "part_kind": "tool-call",
        "tool_name": call.name,
        "args": call.arguments,
        "tool_call_id": id,
    }


def _said(record: Record) -> list[Json]:
    event = record.event
    match event:
        case UserTurn() | Instructions(inline=True) if own := _own(event):
            return [own]
        case UserTurn():
            kind, content = "user-prompt", _content(event.text, event.media)
        case Instructions(inline=True) if event.text:
            kind, content = "system-prompt", event.text
        case Erased("user"):
            kind, content = "user-prompt", ERASED
        case ToolResult(call=None):
            kind, content = "user-prompt", f"[Result from an earlier tool call]\n{event.text}"
        case _:
            return []
    return [{"part_kind": kind, "content": content, "timestamp": record.at}]


def _result(record: Record, id: str | None, name: str) -> Json:
    result = record.event if isinstance(record.event, ToolResult) else ToolResult(ERASED)
    failed = result.error is not None
    content = result.error if failed else result.output
    return _own(result, id, name) or {
        "part_kind": "tool-return",
        "tool_name": name,
        "tool_call_id": id,
        "content": _content(result.text, result.media) if result.media else content,
        "outcome": "failed" if failed else "success",
        "timestamp": record.at,
    }


def _content(text: str, media: tuple[Media, ...]) -> Any:
    return [*filter(None, [text]), *map(_attachment, media)] if media else text


def _attachment(media: Media) -> Any:
    if media.data and media.mime:
        return {"kind": "binary", "data": media.data, "media_type": media.mime}
    if media.url:
        return {"kind": f"{media.kind}-url", "url": media.url, "media_type": media.mime}
    return as_words(media)


def _decoded(form: Any) -> Any:
    """Validation from Python objects would take base64 text for the bytes themselves."""
    if isinstance(form, list):
        return [_decoded(value) for value in form]
    if not isinstance(form, dict):
        return form
    if form.get("kind") == "binary" and "media_type" in form and isinstance(form.get("data"), str):
        return {**form, "data": base64.urlsafe_b64decode(form["data"] + "==")}
    return {key: _decoded(value) for key, value in form.items()}
