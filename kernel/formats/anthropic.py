"""Reading the Anthropic Messages API: the format named `anthropic`."""

from typing import Any

from msgspec.structs import replace

from ..events import Event, Media, Usage
from .arguments import as_text, cut_short
from .draft import Draft, holed, identifier
from .payloads import (
    Json,
    kind_of,
    lacks,
    obj,
    objs,
    string,
    tier,
    tokens,
    units,
    unreadable,
    without,
    without_nulls,
)
from .template import Hole

NAME = "anthropic"

THINKING = ("thinking", "redacted_thinking")
DISCARDED = "schema_enforcement_failed"
_STOPS = {
    "end_turn": "end",
    "stop_sequence": "end",
    "tool_use": "tool_calls",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "pause_turn": "paused",
}
# These say more than the stop that stands for them.
_FINER_STOPS = ("stop_sequence", "model_context_window_exceeded")
_CUT_OFF = ("length", "interrupted", "refusal", "error")
_DECLINED = (*THINKING, "connector_text", "tool_use")
# Requests that the server made by itself, and that its totals leave out.
_INNER = ("compaction", "advisor_message")
_SDK_ONLY = ("parsed_output", "__json_buf")


def read_request(request: Json) -> tuple[list[Event], Any]:
    """The events that a request holds outside its list of messages, and that list."""
    if (prompt := request.get("system")) is None:
        return [], request.get("messages")
    draft = Draft(NAME)
    return [draft.instructions(_content(draft, prompt), inline=False)], request.get("messages")


def read_response(response: Json) -> list[Event]:
    reason = string(response.get("stop_reason")) or "interrupted"
    stop, content = _STOPS.get(reason, reason), response.get("content") or []
    if isinstance(content, list):
        content = [without_nulls(b) if kind_of(b) in ("text", "tool_use") else b for b in content]
    draft = Draft(NAME)
    content, declined = _without_declined(content, [])
    form = {"role": "assistant", "content": _assistant(draft, content, stop)}
    model = string(response.get("model"))
    unsent = declined + objs(response.get("incomplete_content"))
    rest = {key: response.get(key) for key in ("stop_sequence", "container")}
    rest["stop_reason"] = reason if reason in _FINER_STOPS else None
    marks = {"aside": response.get("stop_details"), "unsent": unsent, "rest": without_nulls(rest)}
    usage = read_usage(obj(response.get("usage")), model)
    id = string(response.get("id")) or None
    return [*draft.reply(form, marks, id=id, model=model, usage=usage, stop=stop)]


def _without_declined(content: Any, answered: list[Any]) -> tuple[Any, list[Json]]:
    """The content, less the calls and thinking of a model that gave way to a fallback; and those.

    A call that has a result stays: it did run.
    """
    blocks = objs(content)
    last = max((at for at, b in enumerate(blocks) if kind_of(b) == "fallback"), default=0)
    answered = [*answered, *(b["tool_use_id"] for b in blocks if "tool_use_id" in b)]
    declined = [
        block
        for block in blocks[:last]
        if (kind_of(block) in _DECLINED or kind_of(block).endswith("_tool_use"))
        and block.get("id") not in answered
    ]
    kept = [b for b in content if not any(b is d for d in declined)] if declined else content
    return kept, declined


def read_usage(usage: Json, model: str | None) -> Usage | None:
    if not usage:
        return None
    steps = [step for step in objs(usage.get("iterations")) if kind_of(step) in _INNER]
    inner = tuple((string(step.get("model")) or model, _sum([step])) for step in steps)
    return replace(
        _sum([usage, *steps]),
        inner=inner,
        tier=tier(usage.get("service_tier"), usage.get("speed")),
        units=units(web_searches=tokens(usage, "server_tool_use", "web_search_requests")),
        partial=lacks(usage, "input_tokens", "output_tokens"),
    )


def _sum(usages: list[Json]) -> Usage:
    def count(*path: str) -> int:
        return sum(tokens(usage, *path) for usage in usages)

    read, written = count("cache_read_input_tokens"), count("cache_creation_input_tokens")
    return Usage(
        input=count("input_tokens") + read + written,
        output=count("output_tokens"),
        cached=read,
        reasoning=count("output_tokens_details", "thinking_tokens"),
        cache_write=written,
        cache_write_1h=count("cache_creation", "ephemeral_1h_input_tokens"),
    )


def read_messages(messages: list[Json]) -> list[Event]:
    events: list[Event] = []
    for at, message in enumerate(messages, 1):
        draft, role, content = Draft(NAME), message.get("role"), message.get("content")
        if role not in ("user", "assistant", "system"):
            raise unreadable(NAME, f"a message has the role {role!r:.40}")
        if message.get("tool_calls"):
            raise unreadable(NAME, 'a message has "tool_calls"')
        if role == "assistant":
            after = [block for m in messages[at : at + 1] for block in objs(m.get("content"))]
            answered = [block["tool_use_id"] for block in after if "tool_use_id" in block]
            content, declined = _without_declined(content, answered)
            form = {**message, "content": _assistant(draft, content)}
            events += draft.reply(form, {"unsent": declined})
        elif role == "system":
            events.append(draft.instructions({**message, "content": _content(draft, content)}))
        else:
            events += _user(draft, message)
    return events


def _user(draft: Draft, message: Json) -> list[Event]:
    content = message.get("content")
    if not isinstance(content, list):
        return [draft.user({**message, "content": _content(draft, content)})]
    envelope = without(message, "role", "content")
    return draft.results_and_user(message, "content", envelope, _result, _block)


def _result(block: Any, marks: Json) -> Event | None:
    if kind_of(block) != "tool_result":
        return None
    draft, form, content = Draft(NAME), holed(block, id="tool_use_id"), block.get("content")
    id, flag = identifier(block.get("tool_use_id")), block.get("is_error")
    if isinstance(content, str) or (isinstance(content, list) and all(map(kind_of, content))):
        form["content"] = _content(draft, content)
    elif content is not None and flag:
        form["content"] = draft.text(as_text(content))
    elif content is not None:
        return draft.result({**form, "content": Hole("output")}, marks, output=content, id=id)
    return draft.result(form, marks, id=id, failed=bool(flag), flagged_ok=flag is False)


def _content(draft: Draft, content: Any) -> Any:
    if isinstance(content, list):
        return [_block(draft, block) for block in content]
    if not isinstance(content, str):
        raise unreadable(NAME, f'"content" is {type(content).__name__}, not text or a list')
    return draft.text(content)


def _assistant(draft: Draft, content: Any, stop: str | None = None) -> Any:
    if not isinstance(content, list):
        return _content(draft, content)
    blocks, before = [], ""
    for at, block in enumerate(content, 1):
        if (kind := kind_of(block)) == "tool_use":
            unfit = stop == DISCARDED or (stop in _CUT_OFF and at == len(content))
            blocks.append(_call(draft, without(block, *_SDK_ONLY), unfit))
        else:
            # Citations split one sentence over neighbouring blocks.
            blocks.append(_block(draft, block, "" if before == "text" else "\n\n"))
        before = kind
    return blocks


def _call(draft: Draft, block: Json, unfit: bool) -> Hole:
    form, given = holed(block, id="id", name="name"), block.get("input", {})
    arguments = given if isinstance(given, dict) else as_text(given)
    if unfit:
        arguments = cut_short(arguments)
    else:
        form["input"] = Hole("arguments")
    return draft.call(form, block.get("name"), arguments, block.get("id"))


def _block(draft: Draft, block: Any, gap: str = "\n") -> Any:
    if not isinstance(block, dict):
        return draft.text(block, gap) if isinstance(block, str) else draft.other(block)
    kind, block = kind_of(block), without(block, *_SDK_ONLY)
    if kind == "text" and isinstance(block.get("text"), str):
        return {**block, "text": draft.text(block["text"], gap)}
    if kind in ("image", "document") and obj(block.get("source")):
        return {**block, "source": _source(draft, block)}
    if kind not in THINKING:
        return draft.other(block, gap)
    draft.private("reasoning")
    if kind == "thinking" and "thinking" in block:
        return {**block, "thinking": draft.reasoning(block["thinking"])}
    return block


def _source(draft: Draft, block: Json) -> Any:
    kind, source, title = block["type"], block["source"], block.get("title")
    match source:
        case {"type": "base64", "data": data}:
            return {**source, "data": draft.data(kind, data, source.get("media_type"), title)}
        case {"type": "url", "url": url}:
            return {**source, "url": draft.url(kind, url, name=title)}
        case {"type": "text", "data": text}:
            return {**source, "data": draft.text(text)}
        case {"type": "content", "content": str() | list() as content}:
            return {**source, "content": _content(draft, content)}
    draft.attach(Media(kind, name=string(title)))
    return source
