"""Reading the Gemini API: the format named `gemini`. Its keys come in camel or snake case."""

from collections import Counter
from typing import Any

from ..events import Event, Usage
from .arguments import as_text, cut_short
from .draft import Draft, holed, identifier
from .gemini_calls import with_whole_calls
from .payloads import (
    Json,
    get,
    key_in,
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

NAME = "gemini"

_REFUSALS = ("SAFETY", "RECITATION", "PROHIBITED_CONTENT", "BLOCKLIST", "SPII")
_STOPS = {
    "STOP": "end",
    "MAX_TOKENS": "length",
    "CONTINUATION": "length",
    **{prefix + word: "refusal" for word in _REFUSALS for prefix in ("", "IMAGE_")},
}
_TIER_HEADER = "x-gemini-service-tier"
_MODALITIES = {"AUDIO": "audio", "IMAGE": "image", "DOCUMENT": "image", "VIDEO": "video"}
_MEDIA_DETAILS = {
    "prompt": "input_{}_tokens",
    "toolUsePrompt": "input_{}_tokens",
    "cache": "cache_{}_read_tokens",
    "candidates": "output_{}_tokens",
}
_ANNOTATIONS = ("groundingMetadata", "citationMetadata", "urlContextMetadata")


def read_request(request: Json) -> tuple[list[Event], Any]:
    """The events that a request holds outside its list of contents, and that list."""
    events: list[Event] = []
    prompt = get(request, "systemInstruction") or get(request.get("config"), "systemInstruction")
    if prompt:
        draft, content = Draft(NAME), _as_content(prompt)
        form = {**content, "parts": [_part(draft, part) for part in _parts(content)]}
        hole = form["parts"][0]["text"] if isinstance(prompt, str) else form
        events.append(draft.instructions(hole, inline=False))
    contents = request.get("contents")
    if isinstance(contents, list) and all(map(_is_content, contents)):
        return events, contents
    if isinstance(contents, list) and any(map(_is_content, contents)):
        return events, [_as_content(entry, role="user") for entry in contents]
    return events, None if contents is None else [_as_content(contents, role="user")]


def _is_content(value: Any) -> bool:
    return bool(obj(value).keys() & {"parts", "role", "candidates"})


def _as_content(value: Any, **role: str) -> Json:
    """The SDK also takes a string, a part, or a list of those."""
    return obj(value) if _is_content(value) else {**role, "parts": value}


def _parts(content: Json) -> list[Json]:
    given = content.get("parts") or []
    parts = [
        {"text": part} if isinstance(part, str) else part
        for part in (given if isinstance(given, list) else [given])
    ]
    if not all(isinstance(part, dict) for part in parts):
        raise unreadable(NAME, "a part is neither text nor an object")
    return parts


def read_response(*chunks: Json) -> list[Event]:
    """One response, whole or as the chunks of its stream."""
    parts: list[Json] = []
    aside: Json = {}
    counts: Json = {}
    model = reason = id = None
    for chunk in chunks:
        candidates = objs(chunk.get("candidates"))
        candidate = next((one for one in candidates if not one.get("index")), {})
        for part in _parts(_as_content(candidate.get("content") or [])):
            _add(parts, _without_sdk_nulls(part), streamed=len(chunks) > 1)
        aside |= without_nulls({key: get(candidate, key) for key in _ANNOTATIONS})
        aside |= without_nulls({"error": chunk.get("error")})
        model = string(get(chunk, "modelVersion")) or model
        id = string(get(chunk, "responseId")) or id
        # The last chunk may leave out a count that an earlier one gave.
        counts |= without_nulls(obj(get(chunk, "usageMetadata")))
        if level := obj(get(get(chunk, "sdkHttpResponse"), "headers")).get(_TIER_HEADER):
            counts["serviceTier"] = level
        reason = string(get(candidate, "finishReason")) or reason
        if get(feedback := get(chunk, "promptFeedback"), "blockReason"):
            aside["promptFeedback"], reason = feedback, "refusal"
        aside |= without_nulls({"continuationToken": get(candidate, "continuationToken")})
    if reason in _STOPS and reason not in ("STOP", "MAX_TOKENS", "SAFETY"):
        aside["finishReason"] = reason  # It says more than the stop that stands for it.
    draft = Draft(NAME)
    form = _model(draft, {"role": "model", "parts": parts})
    stop = _STOPS.get(reason, reason) if reason else "interrupted"
    stop = "tool_calls" if stop == "end" and draft.calls else stop
    usage = _usage(counts, _searches(aside, model or ""))
    return [*draft.reply(form, {"aside": aside}, id=id, model=model, usage=usage, stop=stop)]


def _without_sdk_nulls(part: Json) -> Json:
    return {
        k: without_nulls(v) if isinstance(v, dict) else v for k, v in without_nulls(part).items()
    }


def _add(parts: list[Json], part: Json, *, streamed: bool) -> None:
    """Join streamed text, except that a signed part stays as it is, even when it is empty."""

    def is_text(part: Json) -> bool:
        return part.keys() <= {"text", "thought"} and isinstance(part.get("text"), str)

    if not streamed or not is_text(part):
        parts.append(part)
    elif parts and is_text(parts[-1]) and parts[-1].get("thought") == part.get("thought"):
        parts[-1]["text"] += part["text"]
    elif part["text"]:
        parts.append(part)


def _searches(aside: Json, model: str) -> int:
    """Gemini 3 charges for each distinct query, and earlier models once for all of them."""
    queries = get(aside.get("groundingMetadata"), "webSearchQueries")
    distinct = len(set(filter(string, queries))) if isinstance(queries, list) else 0
    return min(distinct, 1) if "gemini-1" in model or "gemini-2" in model else distinct


def _usage(usage: Json, searches: int) -> Usage | None:
    def count(key: str) -> int:
        return tokens(usage, key_in(usage, f"{key}TokenCount"))

    media = Counter[str]()
    for key, unit in _MEDIA_DETAILS.items():
        for detail in objs(get(usage, f"{key}TokensDetails")):
            if kind := _MODALITIES.get(str(detail.get("modality"))):
                media[unit.format(kind)] += tokens(detail, key_in(detail, "tokenCount"))
    # It leaves out a count of 0, which that of the prompt never is.
    given = (key for key in usage if key.endswith(("TokenCount", "_token_count")))
    counted = Usage(
        input=count("prompt") + count("toolUsePrompt"),
        output=count("candidates") + count("thoughts"),
        cached=count("cachedContent"),
        reasoning=count("thoughts"),
        tier=tier(get(usage, "trafficType") or get(usage, "serviceTier")),
        units=units(**media, web_searches=searches),
        partial=lacks(usage, key_in(usage, "promptTokenCount"), *given),
    )
    return counted if counted.input or counted.output else None


def read_messages(contents: list[Json]) -> list[Event]:
    events: list[Event] = []
    for content in contents:
        draft, role = Draft(NAME), content.get("role") or "user"
        if role not in ("user", "model", "function", "tool", "system"):
            raise unreadable(NAME, f"a content has the role {role!r:.40}")
        if "parts" not in content and content.keys() != {"role"}:
            raise unreadable(NAME, 'a content has no "parts"')
        if role == "model":
            events += draft.reply(_model(draft, content))
        elif role == "system":
            parts = [_part(draft, part) for part in _parts(content)]
            events.append(draft.instructions({"parts": parts}))
        else:
            events += _user(draft, content)
    return events


def _user(draft: Draft, content: Json) -> list[Event]:
    envelope = {**without(content, "parts"), "parts": []}
    envelope = {} if envelope == {"role": "user", "parts": []} else envelope
    content = {**content, "parts": _parts(content)}
    return draft.results_and_user(content, "parts", envelope, _result, _part)


def _result(part: Json, marks: Json) -> Event | None:
    if not obj(get(part, "functionResponse")):
        return None
    draft, key = Draft(NAME), key_in(part, "functionResponse")
    body = part[key]
    form, response = holed(body, id="id", name="name"), body.get("response")
    fields: Json = {"id": identifier(body.get("id")), "name": string(body.get("name"))}
    if obj(response).keys() == {"error"} and string(response["error"]):
        form["response"], fields["error"] = {"error": Hole("text")}, response["error"]
    elif obj(response).keys() == {"output"}:
        form["response"], fields["output"] = {"output": Hole("output")}, response["output"]
    elif "response" in body:
        form["response"], fields["output"] = Hole("output"), response
    if isinstance(body.get("parts"), list):
        form["parts"] = [_attachment(draft, inner) or inner for inner in body["parts"]]
    return draft.result({**part, key: form}, marks, **fields)


def _model(draft: Draft, content: Json) -> Json:
    parts: list[Any] = []
    gap = ""
    for part in with_whole_calls(_parts(content)):
        if body := obj(part.get(key := key_in(part, "functionCall"))):
            form, given = holed(body, id="id", name="name"), body.get("args")
            if given is not None:
                form["args"] = Hole("arguments")
            arguments = (
                given if isinstance(given, dict) else {} if given is None else as_text(given)
            )
            if get(body, "willContinue"):
                form, arguments = without(form, key_in(body, "willContinue")), cut_short(arguments)
            parts.append(
                draft.call({**part, key: form}, body.get("name"), arguments, body.get("id"))
            )
        elif part.get("thought") and isinstance(part.get("text"), str):
            parts.append({**part, "text": draft.reasoning(part["text"])})
        else:
            parts.append(_part(draft, part, gap))
        gap = "" if part.get("text") is not None else "\n\n"
    return {**content, "parts": parts}


def _part(draft: Draft, part: Json, gap: str = "\n") -> Json:
    if isinstance(part.get("text"), str):
        return {**part, "text": draft.text(part["text"], gap)}
    if part.get("text"):
        raise unreadable(NAME, 'the "text" of a part is not text')
    if attachment := _attachment(draft, part):
        return attachment
    for key in without(without_nulls(part), "thoughtSignature", "thought_signature"):
        draft.private(str(key))
    return part


def _attachment(draft: Draft, part: Any) -> Json | None:
    for outer, inner, read in (
        ("inlineData", "data", draft.data),
        ("fileData", "fileUri", draft.url),
    ):
        body = get(part, outer)
        if source := get(body, inner):
            hole = read(None, source, get(body, "mimeType"), get(body, "displayName"))
            return {**part, key_in(part, outer): {**body, key_in(body, inner): hole}}
    return None
