"""Pydantic AI's messages as events, and a session's records as its messages, whoever wrote them.

What only Pydantic AI understands stays in each event's wire. A history is read as a list of
*pieces*: the system prompt, responses, and parts of requests.

What history processors change is stored as Pydantic AI's own history. Such a change has the number
`of` pieces before it, and the `pieces` after it. Each of those is a range `[start, end]` of the old
ones, or a new piece in full.
"""

import base64
import re
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain, groupby
from typing import Any

from msgspec.structs import replace
from pydantic_ai import messages as m
from pydantic_ai.messages import ModelMessage, ModelRequest, ModelResponse, ToolReturnPart
from pydantic_ai.usage import RequestUsage, RunUsage

from ... import events as e
from ...errors import LimitExceeded
from ...events import Event, Media, Record, Reply, ToolCall, ToolResult, Usage, call_of, tag_of
from ...folds.alignment import as_ranges
from ...folds.history import OWN_HISTORY, history, is_own_history
from ...formats.media import as_words, text_and_media
from ...formats.payloads import Json, encodable, obj, read_arguments, tier, tokens, units, without
from ...formats.turns import ERASED
from ...formats.wire import Draft, Hole, fill, holed, splice, with_arguments
from ...journal.stream import Stream
from ..tools import call_ids, with_their_calls

# Each run works the system prompt out anew, so only its place is kept.
_PROMPT: Json = {"prompt": True}
FORMAT = "pydantic-ai"
_STOPS = {"stop": "end", "tool_call": "tool_calls", "content_filter": "refusal"}
_URLS: dict[str, Any] = {f"{kind}-url": kind for kind in ("image", "audio", "video", "document")}
_UNIT = re.compile(r"_(?:audio|image|video)_(?:read_)?tokens$|_searches$")
_FAILED = ("failed", "retried", "denied", "interrupted")


def response_events(response: ModelResponse) -> list[Any]:
    draft, form = Draft(FORMAT), _dumped(response)
    form["parts"] = [
        _response_part(draft, _lean(part), original in response.tool_calls)
        for part, original in zip(form["parts"], response.parts, strict=True)
    ]
    level = tier((response.provider_details or {}).get("service_tier"))
    # Pydantic AI counts by genai-prices' names too.
    counts = vars(response.usage)
    priced = units(**{name: tokens(counts, name) for name in counts if _UNIT.search(name)})
    usage = replace(usage_of(response.usage), tier=level, units=priced)
    form["usage"] = {key: value for key, value in form["usage"].items() if value}
    reason = response.finish_reason or "stop"
    stop = {"interrupted": "interrupted", "suspended": "paused"}.get(response.state)
    stop = stop or _STOPS.get(reason, reason)
    return draft.reply(
        _lean(form),
        model=response.model_name,
        id=response.provider_response_id,
        usage=None if usage == Usage() else usage,
        stop="tool_calls" if stop == "end" and draft.calls else stop,
    )


def request_event(part: m.ModelRequestPart, *, from_user: bool) -> Event:
    """Only the person's own prompt begins a run. The framework's other parts keep their place."""
    if isinstance(part, ToolReturnPart):
        return result_event(part)
    draft, form = Draft(FORMAT), _dumped_part(part)
    if part.part_kind == "user-prompt" and from_user:
        return draft.user({**form, "content": _content(draft, form["content"])})
    if part.part_kind in ("system-prompt", "retry-feedback"):
        return draft.instructions({**form, "content": draft.text(form["content"])})
    draft.private(part.part_kind)
    return draft.instructions(form)


def result_event(part: ToolReturnPart) -> ToolResult:
    draft, form = Draft(FORMAT), holed(_dumped_part(part), id="tool_call_id")
    names: Json = {"id": part.tool_call_id, "name": part.tool_name}
    content = form["content"]
    if part.files or isinstance(content, str):
        form["content"] = _content(draft, content)
        result = draft.result(form, failed=part.outcome in _FAILED, **names)
    elif part.outcome in _FAILED:
        result = draft.result(form, error=part.model_response_str(wrap_if_error=False), **names)
    else:
        result = draft.result({**form, "content": Hole("output")}, output=content, **names)
    return replace(result, error_type="Denied") if part.outcome == "denied" else result


def usage_of(used: RequestUsage | RunUsage) -> Usage:
    return Usage(
        used.input_tokens,
        used.output_tokens,
        used.cache_read_tokens,
        used.output_reasoning_tokens,
        used.cache_write_tokens,
        used.cache_write_1h_tokens,
    )


def _response_part(draft: Draft, part: Json, is_call: bool) -> Any:
    kind = part["part_kind"]
    if is_call:
        form, arguments = with_arguments(holed(part, id="tool_call_id", name="tool_name"), "args")
        return draft.call(form, part["tool_name"], arguments, part["tool_call_id"])
    if kind == "text":
        return {**part, "content": draft.text(part["content"], "\n\n")}
    if kind == "thinking":
        return {**part, "content": draft.reasoning(part["content"])}
    if kind == "file":
        return {**part, "content": _content(draft, part["content"])}
    draft.private(kind)
    return part


def _content(draft: Draft, content: Any) -> Any:
    if isinstance(content, list):
        return [_content(draft, piece) for piece in content]
    kind, mime = obj(content).get("kind"), obj(content).get("media_type")
    if kind == "binary":
        return {**content, "data": draft.data(None, content.get("data"), mime)}
    if isinstance(kind, str) and kind in _URLS:
        return {**content, "url": draft.url(_URLS[kind], content.get("url"), mime)}
    if kind == "text-content":
        return {**content, "content": draft.text(content.get("content"))}
    return draft.text(content)


def _dumped(message: ModelMessage) -> Json:
    form: Json = m.ModelMessagesTypeAdapter.dump_python([message], mode="json", fallback=repr)[0]
    return form


def _dumped_part(part: m.ModelRequestPart) -> Json:
    return _lean(_dumped(ModelRequest([part]))["parts"][0])


def _lean(form: Json) -> Json:
    return without(form, *(key for key in form if form[key] is None and key != "content"))


def to_messages(records: Iterable[Record]) -> list[ModelMessage]:
    return _from_pieces(piece for _, piece in _pieces_of(records))


def to_part(result: Record, id: str, name: str) -> ToolReturnPart:
    return _validated(_result(result, id, name))


def with_pictures(output: Any) -> Any:
    """A tool's output, with its attachments in Pydantic AI's types, so none is sent as text."""
    if ToolReturnPart("tool", output).files or not (parts := text_and_media(output)):
        return output
    content = [part if isinstance(part, str) else _attachment(part) for part in parts]
    return _validated({"part_kind": "tool-return", "tool_name": "tool", "content": content}).content


def unanswered(messages: list[ModelMessage]) -> list[str]:
    """The ids of the last response's calls that have no result."""
    answered: set[str] = set()
    for message in reversed(messages):
        if isinstance(message, ModelResponse):
            return [c.tool_call_id for c in message.tool_calls if c.tool_call_id not in answered]
        assert isinstance(message, ModelRequest)
        answered |= {p.tool_call_id for p in message.parts if isinstance(p, ToolReturnPart)}
    return []


def _pieces_of(records: Iterable[Record]) -> list[tuple[int, Json]]:
    """Responses and parts of requests, with their seqs. Results follow in their calls' order."""
    records = list(records)
    ids = call_ids(records, FORMAT)
    results = {call_of(r.event): r for r in records if tag_of(r.event) == "tool_result"}
    pieces: list[tuple[int, Json]] = []
    for group in with_their_calls(records):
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


def _from_pieces(pieces: Iterable[Json]) -> list[ModelMessage]:
    forms: list[Json] = []
    for are_parts, found in groupby(pieces, lambda piece: "part_kind" in piece):
        group = list(found)
        forms += [{"kind": "request", "parts": group}] if are_parts else group
    return m.ModelMessagesTypeAdapter.validate_python(_decoded(encodable(forms)))


def _validated(result: Json) -> ToolReturnPart:
    (part,) = _from_pieces([result])[0].parts
    assert isinstance(part, ToolReturnPart)
    return part


def _own(event: Any, id: str | None = None, name: str | None = None) -> Any:
    """The event in the form in which Pydantic AI gave it. None if it came from elsewhere."""
    wire = getattr(event, "wire", None)
    return fill(wire.data["form"], event, id, name) if wire and wire.format == FORMAT else None


def _response(record: Record, calls: list[Json]) -> Json | None:
    reply = Reply(ERASED) if record.event == e.Erased("reply") else record.event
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
        case e.UserTurn() | e.Instructions(inline=True) if own := _own(event):
            return [own]
        case e.UserTurn():
            kind, content = "user-prompt", _text_with_media(event.text, event.media)
        case e.Instructions(inline=True) if event.text:
            kind, content = "system-prompt", event.text
        case e.Erased("user"):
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
        "content": _text_with_media(result.text, result.media) if result.media else content,
        "outcome": "failed" if failed else "success",
        "timestamp": record.at,
    }


def _text_with_media(text: str, media: tuple[Media, ...]) -> Any:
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


def load(stream: Stream) -> list[Json]:
    """The pieces of the session's history, with each stored change applied where it was made."""
    records = stream.at().visible()
    said = _pieces_of(history(records))
    # An older release may have erased an event, and left a change that repeats it.
    erased = max((r.seq for r in records if tag_of(r.event) == "erasure"), default=0)
    pieces, done = [_PROMPT], 0
    for record in records:
        if record.seq > erased and is_own_history(change := record.event, FORMAT):
            pieces += [piece for seq, piece in said if done < seq < record.seq]
            done = record.seq
            if change.data["of"] == len(pieces):
                entries = change.data["pieces"]
                taken = (pieces[slice(*x)] if isinstance(x, list) else [x] for x in entries)
                pieces = list(chain.from_iterable(taken))
    return pieces + [piece for seq, piece in said if seq > done]


def with_prompt(pieces: list[Json], prompt: Iterable[Any] = ()) -> list[ModelMessage]:
    """The messages of the pieces, with these parts in the system prompt's place."""
    opening = _split([ModelRequest(list(prompt))])
    return _from_pieces(new for old in pieces for new in (opening if old == _PROMPT else [old]))


def keep_own_history(stream: Stream, final: list[ModelMessage], prompt: list[str]) -> None:
    """Store how the history that a run ends with differs from the one that the log would give."""
    pieces = load(stream)
    found = iter(_split(with_prompt(pieces)))
    old = [piece if piece == _PROMPT else next(found) for piece in pieces]
    new = _without_prompt(_split(final), prompt) if _PROMPT in old else _split(final)
    # After `run_stream`, `final` lacks the results of its last response's calls.
    waiting = unanswered(final)
    new += {p["tool_call_id"]: p for p in old if p.get("tool_call_id") in waiting}.values()
    if stream.journal.policy.redact:
        # Arguments are masked by their names, which needs them parsed.
        for part in (part for piece in (*old, *new) for part in piece.get("parts", ())):
            if isinstance(part.get("args"), str):
                part["args"] = read_arguments(part["args"])[0]
    with suppress(LimitExceeded):
        ranges, at = as_ranges(_keys(stream, old), _keys(stream, new)), 0
        entries: list[Any] = []
        for part in ranges:
            entries.append([part.start, part.stop] if isinstance(part, range) else new[at])
            at += len(part) if isinstance(part, range) else 1
        if entries != [[0, len(old)]]:
            stream.append(e.State(FORMAT, OWN_HISTORY, {"of": len(old), "pieces": entries}))


def _split(messages: list[ModelMessage]) -> list[Json]:
    forms = map(_dumped, messages)
    return [piece for f in forms for piece in (f["parts"] if f["kind"] == "request" else [f])]


def _without_prompt(pieces: list[Json], prompt: list[str]) -> list[Json]:
    """The pieces, with `_PROMPT` in place of the system prompt's texts."""
    texts = [p.get("part_kind") == "system-prompt" and p["content"] for p in pieces]
    for at in range(len(pieces)):
        if texts[at : at + len(prompt)] == prompt:
            return [*pieces[:at], _PROMPT, *pieces[at + len(prompt) :]]
    return pieces


def _keys(stream: Stream, pieces: list[Json]) -> list[str]:
    """What a model is sent of each piece, as the log would store it."""
    sent = [piece.get("parts") or without(piece, "timestamp") for piece in pieces]
    if stream.journal.policy.redact:
        sent = getattr(stream.encode([e.State(FORMAT, OWN_HISTORY, sent)])[0][0], "data", sent)
    return [repr(piece) for piece in sent]
