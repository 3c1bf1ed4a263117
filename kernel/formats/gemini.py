"""The Gemini API, the format named `gemini`: reading and writing it.

Its keys come in camel or snake case, so they are read with `_get`.
"""

import re
from collections import Counter
from collections.abc import Iterable
from functools import cache, partial
from typing import Any

from ..events import Event, Media, Usage, UserTurn
from ..values import copied
from .media import mime_of, padded
from .payloads import (
    Json,
    as_text,
    cut_short,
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
from .turns import Answer, Call, ModelTurn, Said, Spoken, Writer
from .wire import SLOT, Draft, Hole, fill, holed, identifier, splice

NAME = "gemini"

_REFUSALS = ("SAFETY", "RECITATION", "PROHIBITED_CONTENT", "BLOCKLIST", "SPII")
STOPS = {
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
# One step of a JSON path.
_STEP = re.compile(r"""\.([^.\[]+)|\[(\d{1,9})\]|\['([^']*)'\]|\["([^"]*)"\]""")
# Google's documented stand-in for the signature of a call that Gemini did not make.
_FOREIGN = "skip_thought_signature_validator"
_DATA = ("text", "inlineData", "fileData", "executableCode", "codeExecutionResult")


def read_request(request: Json) -> tuple[list[Event], Any]:
    """The events that a request holds outside its list of contents, and that list."""
    events: list[Event] = []
    prompt = _get(request, "systemInstruction") or _get(request.get("config"), "systemInstruction")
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


def by_response(chunks: Iterable[Json]) -> list[list[Json]]:
    """Chunks by response: a new one begins with content that follows a finish under another id."""
    responses: list[list[Json]] = [[]]
    finished: Json | None = None
    for chunk in chunks:
        candidates = objs(chunk.get("candidates"))
        if finished and candidates and _get(chunk, "responseId") != _get(finished, "responseId"):
            responses.append([])
            finished = None
        responses[-1].append(chunk)
        if any(_get(candidate, "finishReason") for candidate in candidates):
            finished = chunk
    return responses


def read_response(chunks: list[Json]) -> list[Event]:
    """One response, as the chunks of its stream or as a list of one."""
    parts: list[Json] = []
    aside: Json = {}
    counts: Json = {}
    model = reason = id = None
    for chunk in chunks:
        candidates = objs(chunk.get("candidates"))
        candidate = next((one for one in candidates if not one.get("index")), {})
        for part in _parts(_as_content(candidate.get("content") or [])):
            # A dump of an SDK object has nulls, at these two levels.
            part = {k: without_nulls(v) if isinstance(v, dict) else v for k, v in part.items()}
            _add(parts, without_nulls(part), streamed=len(chunks) > 1)
        aside |= without_nulls({key: _get(candidate, key) for key in _ANNOTATIONS})
        aside |= without_nulls({"error": chunk.get("error")})
        model = string(_get(chunk, "modelVersion")) or model
        id = string(_get(chunk, "responseId")) or id
        # The last chunk may leave out a count that an earlier one gave.
        counts |= without_nulls(obj(_get(chunk, "usageMetadata")))
        if level := obj(_get(_get(chunk, "sdkHttpResponse"), "headers")).get(_TIER_HEADER):
            counts["serviceTier"] = level
        reason = string(_get(candidate, "finishReason")) or reason
        if _get(feedback := _get(chunk, "promptFeedback"), "blockReason"):
            aside["promptFeedback"], reason = feedback, "refusal"
        aside |= without_nulls({"continuationToken": _get(candidate, "continuationToken")})
    if reason in STOPS and reason not in ("STOP", "MAX_TOKENS", "SAFETY"):
        aside["finishReason"] = reason  # It says more than the stop that stands for it.
    draft = Draft(NAME)
    form = _model(draft, {"role": "model", "parts": parts})
    stop = draft.stop(STOPS.get(reason, reason) if reason else "interrupted")
    usage = _usage(counts, _searches(aside, model or ""))
    return [*draft.reply(form, {"aside": aside}, id=id, model=model, usage=usage, stop=stop)]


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
    queries = _get(aside.get("groundingMetadata"), "webSearchQueries")
    distinct = len(set(filter(string, queries))) if isinstance(queries, list) else 0
    return min(distinct, 1) if "gemini-1" in model or "gemini-2" in model else distinct


def _usage(usage: Json, searches: int) -> Usage | None:
    def count(key: str) -> int:
        return tokens(usage, _key_in(usage, f"{key}TokenCount"))

    media = Counter[str]()
    for key, unit in _MEDIA_DETAILS.items():
        for detail in objs(_get(usage, f"{key}TokensDetails")):
            if kind := _MODALITIES.get(str(detail.get("modality"))):
                media[unit.format(kind)] += tokens(detail, _key_in(detail, "tokenCount"))
    # Gemini leaves out counts of 0, so only the prompt's and those that it gives can be lacking.
    given = (key for key in usage if key.endswith(("TokenCount", "_token_count")))
    counted = Usage(
        input=count("prompt") + count("toolUsePrompt"),
        output=count("candidates") + count("thoughts"),
        cached=count("cachedContent"),
        reasoning=count("thoughts"),
        tier=tier(_get(usage, "trafficType") or _get(usage, "serviceTier")),
        units=units(**media, web_searches=searches),
        partial=lacks(usage, _key_in(usage, "promptTokenCount"), *given),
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
            envelope = {**without(content, "parts"), "parts": []}
            envelope = {} if envelope == {"role": "user", "parts": []} else envelope
            content = {**content, "parts": _parts(content)}
            events += draft.results_and_user(content, "parts", envelope, _result, _part)
    return events


def _result(part: Json, marks: Json) -> Event | None:
    if not obj(_get(part, "functionResponse")):
        return None
    draft, key = Draft(NAME), _key_in(part, "functionResponse")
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
    for part in _with_whole_calls(_parts(content)):
        if obj(_get(part, "functionCall")):
            parts.append(_call(draft, part))
        elif part.get("thought") and isinstance(part.get("text"), str):
            parts.append({**part, "text": draft.reasoning(part["text"])})
        else:
            parts.append(_part(draft, part, gap))
        gap = "" if part.get("text") is not None else "\n\n"
    return {**content, "parts": parts}


def _call(draft: Draft, part: Json) -> Hole:
    body = part[key := _key_in(part, "functionCall")]
    form, given = holed(body, id="id", name="name"), body.get("args")
    arguments: Json | str = {}
    if given is not None:
        form["args"] = Hole("arguments")
        arguments = given if isinstance(given, dict) else as_text(given)
    if _get(body, "willContinue"):
        form, arguments = without(form, _key_in(body, "willContinue")), cut_short(arguments)
    return draft.call({**part, key: form}, body.get("name"), arguments, body.get("id"))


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
    kinds = ("inlineData", "data", draft.data), ("fileData", "fileUri", draft.url)
    for outer, inner, read in kinds:
        body = _get(part, outer)
        if source := _get(body, inner):
            hole = read(None, source, _get(body, "mimeType"), _get(body, "displayName"))
            return {**part, _key_in(part, outer): {**body, _key_in(body, inner): hole}}
    return None


def _with_whole_calls(parts: list[Json]) -> list[Json]:
    """Join the calls that Vertex AI streams in pieces. One that never ended has `willContinue`."""
    joined: list[Json] = []
    unfinished: Json | None = None
    for part in parts:
        key = _key_in(part, "functionCall")
        piece = part.get(key)
        if not isinstance(piece, dict):
            joined.append(part)
            continue
        if unfinished is None or piece.get("name"):
            joined.append(unfinished := {**part, key: {}})
        unfinished |= without(part, key)
        call = unfinished.setdefault(key, {})
        call.pop(_key_in(call, "willContinue"), None)
        call |= without(piece, "partialArgs", "partial_args")
        for argument in objs(_get(piece, "partialArgs")):
            call["args"] = _placed(call.get("args"), _path(argument), _value(argument))
        if not _get(piece, "willContinue"):
            unfinished = None
    return joined


def _path(argument: Json) -> list[str | int]:
    path = string(_get(argument, "jsonPath")) or ""
    if _STEP.sub("", path) != "$" or len(steps := _STEP.findall(path)) > 100:
        raise unreadable(NAME, f"a call's argument has the path {path!r:.40}")
    return [int(step[1]) if step[1] else "".join(step) for step in steps]


def _value(argument: Json) -> Any:
    values = (_get(argument, key) for key in ("stringValue", "numberValue", "boolValue"))
    value = next((value for value in values if value is not None), None)
    # The SDK makes a float of every number.
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _placed(held: Any, path: list[str | int], value: Any) -> Any:
    """`held` with `value` at `path`. Text continues the text that is there."""
    if not path:
        return held + (string(value) or "") if isinstance(held, str) else value
    step, *rest = path
    if isinstance(step, str):
        return {**obj(held), step: _placed(obj(held).get(step), rest, value)}
    items = held if isinstance(held, list) else []
    if step > len(items):
        raise unreadable(NAME, "a piece of a call's arguments is missing")
    items[step : step + 1] = [_placed(items[step] if step < len(items) else None, rest, value)]
    return items


class RequestWriter(Writer):
    format, key, needs_ids = NAME, "contents", False

    def finish(self) -> Json:
        if len(self.prompt) == 1 and (own := self.own(self.prompt[0])):
            return {"system_instruction": own}
        parts = [{"text": said.event.text} for said in self.prompt if said.event.text]
        return {"system_instruction": {"parts": parts}} if parts else {}

    def from_user(self, content: Any) -> Json:
        parts = [{"text": content}] if isinstance(content, str) else content
        return {"role": "user", "parts": parts}

    def text_part(self, text: str) -> Json:
        return {"text": text}

    def media_part(self, media: Media) -> Json | None:
        mime = mime_of(media)
        if media.data and mime:
            return {"inlineData": {"mimeType": mime, "data": padded(media)}}
        file = without_nulls({"mimeType": mime, "fileUri": media.url})
        return {"fileData": file} if media.url else None

    def system(self, said: Said) -> None:
        if said.event.text:
            self.messages.append(self.system_as_user(said.seq, said.event.text))

    def user(self, said: Said, turn: UserTurn) -> None:
        seq, contents = said.seq, self.messages
        content = self.own(said) or self.from_user(self.parts(seq, turn.text, turn.media))
        parts = self._valid_parts(seq, content["parts"])
        if SLOT in parts:
            follows_results = contents and _get(contents[-1]["parts"][-1], "functionResponse")
            # Newer models refuse anything after a result in the same content.
            results_last = all(part is SLOT for part in parts[parts.index(SLOT) :])
            together = follows_results and (results_last or not self.repair)
            parts = splice(parts, contents.pop()["parts"] if together else [])
        if self.repair and content.get("role") in ("function", "tool"):
            content["role"] = "user"
        parts = parts or [{"text": self.placeholder(seq) if self.repair else ""}]
        contents.append({**content, "parts": parts})

    def model_turn(self, turn: ModelTurn) -> None:
        contents, calling = self.messages, bool(turn.calls)
        said = [(spoken, content) for spoken in turn.spoken if (content := self._reply(spoken))]
        given = all(spoken.given_in(NAME) for spoken, _ in said)
        follows_user = bool(contents) and contents[-1].get("role") != "model"
        needs_user = calling or not (given or contents)
        if self.repair and said and needs_user and not follows_user:
            contents.append(self.from_user(self.placeholder(said[0][0].seq)))
        for _, content in said:
            # A call has to follow the user or a result directly, so the model's contents are one.
            if self.repair and calling and not given and contents[-1].get("role") == "model":
                contents[-1]["parts"] += content["parts"]
            else:
                contents.append(content)
        self._results(turn.answers)

    def _valid_parts(self, seq: int, parts: list[Any]) -> list[Any]:
        valid = [part for part in parts if part is SLOT or not self.repair or _is_valid(part)]
        if len(valid) < len(parts):
            self.note("left_out", seq, "an empty or misplaced part")
        return valid

    def _reply(self, spoken: Spoken) -> Json | None:
        seq, reply, own = spoken.seq, spoken.event, self.own(spoken)
        content = own or {"role": "model", "parts": self.parts(seq, reply.text, reply.media)}
        calls = [self._call(call) for call in spoken.calls]
        intact = content["parts"].count(SLOT) == len(calls)
        if self.repair and calls and not intact and not _get(calls[0], "thoughtSignature"):
            # The call that carried the signature is gone.
            calls[0]["thoughtSignature"] = _FOREIGN
        parts = splice(self._valid_parts(seq, content["parts"]), calls)
        if self.repair and not spoken.given_in(NAME) and all(p == {"text": ""} for p in parts):
            return None
        return {**content, "parts": parts} if parts else None

    def _call(self, call: Call) -> Json:
        if part := self.own(call):
            if self.repair:
                _get(part, "functionCall")["name"] = call.name
            return obj(part)
        body = {"id": call.id, "name": call.name, "args": self.arguments_object(call)}
        return {"functionCall": without_nulls(body), "thoughtSignature": _FOREIGN}

    def _results(self, answers: list[Answer]) -> None:
        if self.repair and not all(self.marks(a) and a.event.id for a in answers):
            # Without ids, only its place says which call a result answers.
            answers = sorted(answers, key=lambda answer: answer.call.seq if answer.call else 0)
        attachments = []
        for at, answer in enumerate(answers):
            marks, result = self.marks(answer), answer.event
            if at == 0 or (marks and not marks.get("joins") and not self.repair):
                self.messages.append(fill(marks.get("message") or self.from_user([]), None))
            name = answer.name if self.repair else result.name
            own = self.own(answer, partial(_is_valid_result, name), name)
            if not own and result.media:
                parts = self.parts(answer.seq, answer.caption, result.media)
                attachments.append(self.from_user(parts))
            self.messages[-1]["parts"].append(own or _result_part(answer))
        self.messages += attachments


def _result_part(answer: Answer) -> Json:
    result = answer.event
    output = obj(result.output) or {"output": result.output}
    response = copied(output) if result.error is None else {"error": result.error}
    body = {"id": answer.id, "name": answer.name, "response": response}
    return {"functionResponse": without_nulls(body)}


def _is_valid_result(name: str | None, part: Json) -> bool:
    body = _get(part, "functionResponse")
    alone = all(_get(part, key) is None for key in _DATA)
    return alone and body.get("name") == name and type(body.get("response")) is dict


def _is_valid(part: Json) -> bool:
    """Whether a part holds just one thing. Any call or result here is one out of its place."""
    if _get(part, "functionCall") is not None or _get(part, "functionResponse") is not None:
        return False
    held = without(without_nulls(part), _key_in(part, "thought"))
    return bool(held) and sum(_get(part, key) is not None for key in _DATA) <= 1


@cache
def _snake(key: str) -> str:
    return re.sub("[A-Z]", lambda letter: "_" + letter[0].lower(), key)


def _key_in(value: Any, key: str) -> str:
    """`key` as `value` spells it."""
    return key if obj(value).get(key) is not None else _snake(key)


def _get(value: Any, key: str) -> Any:
    return obj(value).get(_key_in(value, key))
