"""Reading OpenAI Chat Completions: the format named `openai`."""

from typing import Any

from msgspec.structs import replace

from ..events import Event, ToolCall, Usage
from .draft import Draft, holed, identifier, with_arguments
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

NAME = "openai"

_STOPS = {"stop": "end", "function_call": "tool_calls", "content_filter": "refusal"}
MAX_ID = 40
USER_PARTS = ("image_url", "input_audio", "file")
_CACHE_HITS = (
    "prompt_cache_hit_tokens",
    "num_cached_tokens",
    "cached_tokens",
    "cache_read_input_tokens",
)
# What the writer builds from neutral fields alone needs no wire.
_USUAL = [
    {"form": form}
    for form in (
        {"role": "user", "content": "$text"},
        {"role": "assistant", "content": "$text"},
        {"role": "system", "content": "$text"},
        {"role": "tool", "tool_call_id": "$id", "content": "$text"},
        {"id": "$id", "type": "function", "function": {"name": "$name", "arguments": "$json"}},
        {"role": "assistant", "content": None, "tool_calls": ["$call"]},
        {"role": "assistant", "content": "$text", "tool_calls": ["$call"]},
    )
]


def read_request(request: Json) -> tuple[list[Event], Any]:
    """The events that a request holds outside its list of messages, and that list."""
    prompt = request.get("system")
    opening = [] if prompt is None else [{"role": "system", "content": prompt}]
    return read_messages(opening), request.get("messages")


def read_response(response: Json) -> list[Event]:
    choice = next(iter(objs(response.get("choices"))), {})
    if not obj(choice.get("message")) and (choice.get("message") or choice.get("text")):
        raise unreadable(NAME, 'its choice has no "message" object')
    given = without_nulls(obj(choice.get("message")))
    if not given.get("content") and (given.get("text") or given.get("parts")):
        raise unreadable(NAME, 'its message has words that are not under "content"')
    message = {"content": None, **without(given, "annotations", "tool_calls"), "role": "assistant"}
    if calls := objs(given.get("tool_calls")):
        message["tool_calls"] = [without(without_nulls(call), "index") for call in calls]
    draft = Draft(NAME)
    if audio := obj(message.get("audio")):
        message["audio"] = {"id": audio.get("id")}
        draft.text(audio.get("transcript"))
        draft.data("audio", audio.get("data"))
    error = choice.get("error") or response.get("error")
    reason = "error" if error else string(choice.get("finish_reason")) or "interrupted"
    # Gemini's endpoint says "function_call_filter: MALFORMED_FUNCTION_CALL".
    reason = reason.removeprefix("function_call_filter: ").partition(": ")[0]
    stop = "refusal" if message.get("refusal") else _STOPS.get(reason, reason)
    rest = {key: value for key in ("citations", "search_results") if (value := response.get(key))}
    if cost := obj(response.get("usage")).get("cost"):
        rest["usage"] = {"cost": cost}
    events = draft.reply(
        _assistant(draft, message),
        {"aside": error or given.get("annotations"), "rest": rest},
        id=string(response.get("id")) or None,
        model=string(response.get("model")),
        usage=read_usage(response, "prompt", "completion"),
        stop="tool_calls" if stop == "end" and draft.calls else stop,
    )
    return [_lean(event) for event in events]


def read_usage(response: Json, sent: str, received: str, **more_units: int) -> Usage | None:
    """OpenAI's two formats differ only in their words for what was `sent` and `received`."""
    if not (usage := obj(response.get("usage"))):
        return None
    details = obj(usage.get(f"{sent}_tokens_details"))
    cached = tokens(details, "cached_tokens") or max(tokens(usage, key) for key in _CACHE_HITS)
    written = tokens(details, "cache_write_tokens") or tokens(usage, "cache_creation_input_tokens")
    input, output = tokens(usage, f"{sent}_tokens"), tokens(usage, f"{received}_tokens")
    # Some servers leave thinking out of the output, so that only the total shows it.
    hidden = max(0, tokens(usage, "total_tokens") - input - output) if input else 0
    reasoning = tokens(usage, f"{received}_tokens_details", "reasoning_tokens")
    return Usage(
        input=input,
        output=output + hidden,
        cached=cached,
        reasoning=reasoning or hidden,
        cache_write=written,
        tier=tier(response.get("service_tier") or usage.get("service_tier")),
        units=units(
            input_audio_tokens=tokens(details, "audio_tokens"),
            output_audio_tokens=tokens(usage, f"{received}_tokens_details", "audio_tokens"),
            output_image_tokens=tokens(usage, f"{received}_tokens_details", "image_tokens"),
            **more_units,
        ),
        partial=lacks(usage, f"{sent}_tokens", f"{received}_tokens"),
    )


def read_messages(messages: list[Json]) -> list[Event]:
    return [_lean(event) for message in messages for event in _read(message)]


def _read(message: Json) -> list[Any]:
    draft, role = Draft(NAME), message.get("role")
    if role == "assistant":
        return draft.reply(_assistant(draft, message))
    if role not in ("system", "developer", "user", "tool", "function"):
        raise unreadable(NAME, f"a message has the role {role!r:.40}")
    if "content" not in message:
        raise unreadable(NAME, f'a {role} message has no "content"')
    if role == "user":
        return [draft.user(_with_content(draft, message))]
    if role in ("system", "developer"):
        return [draft.instructions(_with_content(draft, message))]
    fields: Json = {
        "id": identifier(message.get("tool_call_id")),
        "name": string(message.get("name")),
    }
    form, content = holed(message, id="tool_call_id", name="name"), message["content"]
    if isinstance(content, str):
        return [draft.result({**form, "content": Hole("text")}, output=content, **fields)]
    kinds = [kind_of(part) for part in objs(content)]
    if all(kinds) and any(kind in ("text", *USER_PARTS) for kind in kinds):
        return [draft.result(_with_content(draft, form), **fields)]
    return [draft.result({**form, "content": Hole("output")}, output=content, **fields)]


def _lean(event: Any) -> Any:
    # The wire of a call with a long id shows that a chat server issued it, and so takes it back.
    if isinstance(event, ToolCall) and len(event.id or "") > MAX_ID:
        return event
    return replace(event, wire=None) if event.wire.data in _USUAL else event


def _with_content(draft: Draft, message: Json) -> Json:
    form, content = dict(message), message.get("content")
    if isinstance(content, list):
        form["content"] = [_part(draft, part) for part in content]
    elif not isinstance(content, str | None):
        raise unreadable(NAME, f'"content" is {type(content).__name__}, not text or a list')
    elif content:
        form["content"] = draft.text(content)
    if isinstance(images := form.get("images"), list):
        # Ollama gives them as base64, and OpenRouter as parts.
        form["images"] = [_part(draft, i) if kind_of(i) else draft.data("image", i) for i in images]
    return form


def _part(draft: Draft, part: Any) -> Any:
    if isinstance(part, str):
        return draft.text(part)
    kind = kind_of(part)
    body = obj(part).get(kind)
    if kind in ("text", "refusal") and isinstance(body, str):
        return {**part, kind: draft.text(body)}
    if kind == "image_url" and isinstance(body, str):
        return {**part, kind: draft.url("image", body)}
    if kind == "image_url" and "url" in obj(body):
        return {**part, kind: {**obj(body), "url": draft.url("image", obj(body)["url"])}}
    if kind == "input_audio" and isinstance(body, dict) and "data" in body:
        mime = f"audio/{body.get('format')}".replace("mp3", "mpeg")
        return {**part, kind: {**body, "data": draft.data("audio", body["data"], mime)}}
    if kind == "file" and isinstance(body, dict):
        return {**part, kind: draft.file(body)}
    if kind == "thinking" and isinstance(body, list):
        return {**part, kind: draft.thoughts(body)}
    return draft.other(part)


def _assistant(draft: Draft, message: Json) -> Json:
    if not message.keys() & {"content", "tool_calls", "function_call", "refusal", "audio"}:
        raise unreadable(NAME, 'an assistant message has no "content"')
    form = _with_content(draft, without(message, "parsed"))
    if "refusal" in form:
        form["refusal"] = draft.text(form["refusal"])
    # Some servers give the same thoughts under two keys.
    holes: dict[str, Hole] = {}
    for key in ("reasoning_content", "reasoning", "thinking"):
        if thoughts := string(form.get(key)):
            form[key] = holes[thoughts] = holes.get(thoughts) or draft.reasoning(thoughts)
    if calls := form.get("tool_calls"):
        if not isinstance(calls, list) or objs(calls) != calls:
            raise unreadable(NAME, '"tool_calls" is not a list of objects')
        form["tool_calls"] = [_call(draft, call) for call in calls]
    elif legacy := obj(form.get("function_call")):
        body, arguments = with_arguments(holed(legacy, name="name"), "arguments")
        form["function_call"] = draft.call(body, legacy.get("name"), arguments, None)
    return form


def _call(draft: Draft, call: Json) -> Hole:
    kind, key = ("custom", "input") if kind_of(call) == "custom" else ("function", "arguments")
    if not (body := obj(call.get(kind))):
        raise unreadable(NAME, f'a tool call has no "{kind}"')
    if "parsed_arguments" in body:
        call, body = without(call, "index"), without(body, "parsed_arguments")
    form, arguments = with_arguments(holed(body, name="name"), key)
    form = {**holed(call, id="id"), kind: form}
    return draft.call(form, body.get("name"), arguments, call.get("id"))
