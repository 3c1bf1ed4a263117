"""OpenAI Chat Completions, the format named `openai`: reading its payloads, writing a request."""

import re
from collections.abc import Iterator
from functools import partial
from itertools import count
from typing import Any

from msgspec.structs import replace

from ..events import Event, Media, Reply, ToolCall, Usage, UserTurn
from .media import address, audio_mime, is_image, is_pdf
from .payloads import (
    Json,
    as_text,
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
from .turns import SAFE_WORD, Answer, Call, ModelTurn, Said, Spoken, Writer
from .wire import SLOT, Draft, Hole, holed, identifier, splice, with_arguments

NAME = "openai"

_STOPS = {"stop": "end", "function_call": "tool_calls", "content_filter": "refusal"}
_MAX_ID, _MAX_CALLS = 40, 128
_USER_PARTS = ("image_url", "input_audio", "file")
# What servers that imitate OpenAI call the tokens that were read from a cache.
_HITS = ("prompt_cache_hit_tokens", "num_cached_tokens", "cached_tokens", "cache_read_input_tokens")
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
    form = _assistant(draft, message)
    marks = {"aside": error or given.get("annotations"), "rest": rest}
    usage = read_usage(response, "prompt", "completion")
    return [*map(_lean, draft.response(form, response, marks, usage=usage, stop=draft.stop(stop)))]


def read_usage(response: Json, sent: str, received: str, **more_units: int) -> Usage | None:
    """OpenAI's two formats differ only in their words for what was `sent` and `received`."""
    if not (usage := obj(response.get("usage"))):
        return None
    details, made = (obj(usage.get(f"{side}_tokens_details")) for side in (sent, received))
    cached = tokens(details, "cached_tokens") or max(tokens(usage, key) for key in _HITS)
    written = tokens(details, "cache_write_tokens") or tokens(usage, "cache_creation_input_tokens")
    input, output = tokens(usage, f"{sent}_tokens"), tokens(usage, f"{received}_tokens")
    # Some servers leave thinking out of the output, so that only the total shows it.
    hidden = max(0, tokens(usage, "total_tokens") - input - output) if input else 0
    return Usage(
        input=input,
        output=output + hidden,
        cached=cached,
        reasoning=tokens(made, "reasoning_tokens") or hidden,
        cache_write=written,
        tier=tier(response.get("service_tier") or usage.get("service_tier")),
        units=units(
            input_audio_tokens=tokens(details, "audio_tokens"),
            output_audio_tokens=tokens(made, "audio_tokens"),
            output_image_tokens=tokens(made, "image_tokens"),
            **more_units,
        ),
        partial=lacks(usage, f"{sent}_tokens", f"{received}_tokens"),
    )


def read_messages(messages: list[Json]) -> list[Event]:
    return [_lean(event) for message in messages for event in _read(message)]


def _read(message: Json) -> list[Any]:
    role, text = message.get("role"), string(message.get("content"))
    if text and len(message) == 2 and role in ("user", "assistant"):
        return [UserTurn(text) if role == "user" else Reply(text)]
    draft = Draft(NAME)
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
    id, name = identifier(message.get("tool_call_id")), string(message.get("name"))
    form, content = holed(message, id="tool_call_id", name="name"), message["content"]
    kinds = [kind_of(part) for part in objs(content)]
    if all(kinds) and any(kind in ("text", *_USER_PARTS) for kind in kinds):
        return [draft.result(_with_content(draft, form), id=id, name=name)]
    form["content"] = Hole("text" if isinstance(content, str) else "output")
    return [draft.result(form, output=content, id=id, name=name)]


def _lean(event: Any) -> Any:
    """The event without its wire, if that is one of the usual ones."""
    # The wire of a call with a long id shows that a chat server issued it, and so takes it back.
    if event.wire is None or (isinstance(event, ToolCall) and len(event.id or "") > _MAX_ID):
        return event
    return replace(event, wire=None) if event.wire.data in _USUAL else event


def _with_content(draft: Draft, message: Json) -> Json:
    form = draft.with_content(message, _part)
    if isinstance(images := form.get("images"), list):
        # Ollama gives them as base64, and OpenRouter as parts.
        form["images"] = [_part(draft, i) if kind_of(i) else draft.data("image", i) for i in images]
    return form


def _part(draft: Draft, part: Any, gap: str = "\n") -> Any:
    body: Any = obj(part).get(kind := kind_of(part))
    match kind, body:
        case "text" | "refusal", str():
            body = draft.text(body)
        case "image_url", str():
            body = draft.url("image", body)
        case "image_url", {"url": url}:
            body = {**body, "url": draft.url("image", url)}
        case "input_audio", {"data": data}:
            body = {**body, "data": draft.data("audio", data, audio_mime(body))}
        case "file", dict():
            body = draft.file(body)
        case "thinking", list():
            body = draft.thoughts(body)
        case _:
            return draft.other(part, gap)
    return {**part, kind: body}


def _assistant(draft: Draft, message: Json) -> Json:
    if {"content", "tool_calls", "function_call", "refusal", "audio"}.isdisjoint(message):
        raise unreadable(NAME, 'an assistant message has no "content"')
    form = _with_content(draft, message)
    form.pop("parsed", None)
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


class RequestWriter(Writer):
    format, reuses_ids = NAME, True
    valid_id, valid_name = re.compile(rf"[^\ud800-\udfff]{{1,{_MAX_ID}}}"), SAFE_WORD

    def takes_id(self, call: Call) -> bool:
        # Some chat servers issue longer ids than OpenAI takes, and may need them back.
        return super().takes_id(call) or (not self.version_1 and bool(self.marks(call)))

    def new_ids(self, seq: int) -> Iterator[str]:
        # Mistral takes only nine letters and digits.
        return super().new_ids(seq) if self.version_1 else (f"c{n:08}" for n in count(seq))

    def is_prompt(self, said: Said) -> bool:
        return False

    def system(self, said: Said) -> None:
        own = self.own(said, _has_valid_content)
        self.messages.append(own or {"role": "system", "content": said.event.text})

    def user(self, said: Said, turn: UserTurn) -> None:
        own = self.own(said, _has_valid_content)
        self.messages.append(own or self.from_user(self.content(said.seq, turn.text, turn.media)))

    def media_part(self, media: Media) -> Json | None:
        if is_image(media):
            return {"type": "image_url", "image_url": {"url": address(media)}}
        if is_pdf(media) and media.data:
            file = {"filename": media.name or "document.pdf", "file_data": address(media)}
            return {"type": "file", "file": file}
        return None  # Audio too: all but the audio models refuse it.

    def model_turn(self, turn: ModelTurn) -> None:
        calls = turn.calls
        calls_come_last = len(calls) == len(turn.spoken[-1].calls) if calls else True
        if not self.repair or (calls_come_last and len(calls) <= _MAX_CALLS):
            self._round(turn.spoken, turn.answers)
            return
        # Nothing may come between calls and their results, so what follows joins their message.
        first = next(at for at, spoken in enumerate(turn.spoken) if spoken.calls)
        texts = []
        for spoken in turn.spoken[first:]:
            self.note_left_out(spoken)
            texts.append(self.reply_text(spoken))
        self._round(turn.spoken[:first], [])
        for at in range(0, len(calls), _MAX_CALLS):
            batch = {call.seq: call for call in calls[at : at + _MAX_CALLS]}
            reply = Reply("" if at else "\n\n".join(filter(None, texts)))
            answers = [a for a in turn.answers if a.call and a.call.seq in batch]
            self._round([Spoken(turn.spoken[first].seq, reply, [*batch.values()])], answers)

    def _round(self, replies: list[Spoken], answers: list[Answer]) -> None:
        """Assistant messages, their results, and then the results' attachments from the user."""
        messages = [*filter(None, map(self._assistant, replies))]
        legacy = bool(messages and messages[-1].get("function_call"))
        attachments = []
        for answer in answers:
            target = {"role": "tool", "tool_call_id": answer.id}
            target = {"role": "function", "name": answer.name} if legacy else target
            own = self.own(answer, partial(_answers, target), answer.event.name)
            messages.append(own or {**target, "content": self.result_text(answer)})
            if not own and (media := answer.event.media):
                attachments.append(self.from_user(self.parts(answer.seq, answer.caption, media)))
        self.messages += messages + attachments

    def _assistant(self, spoken: Spoken) -> Json | None:
        calls, own = spoken.calls, self.own(spoken)
        if own and own.get("function_call") is SLOT:
            if len(calls) == 1 and _is_legacy(calls[0].event):
                body = self.own(calls[0])
                if not self.repair or isinstance(body.get("arguments"), str):
                    return {**own, "function_call": body}
            del own["function_call"]
        tool_calls = [self._call(call) for call in calls]
        if own and (calls or own.get("tool_calls")):
            own["tool_calls"] = splice(own.get("tool_calls") or [], tool_calls)
        if own and self.repair and own.get("tool_calls") is not None and not calls:
            del own["tool_calls"]
        if own := self.checked(spoken, own, _has_valid_content):
            return obj(own)
        text = self.reply_text(spoken)
        if calls:
            return {"role": "assistant", "content": text or None, "tool_calls": tool_calls}
        return {"role": "assistant", "content": text} if text else None

    def _call(self, call: Call) -> Json:
        def valid(own: Json) -> bool:
            body = obj(own.get(kind_of(own)))
            text = body.get("arguments", body.get("input"))
            return (own.get("id"), body.get("name")) == (call.id, call.name) and type(text) is str

        if self.checked(call, own := self.own(call), valid):
            return obj(own)
        # A server's own fields, such as Gemini's signature, stay on a call that has to be mended.
        keeps = own and not self.version_1 and not _is_legacy(call.event)
        extra = without(own, "id", "type", "function", "custom", "index") if keeps else {}
        function = {"name": call.name, "arguments": as_text(call.event.arguments)}
        return {"id": call.id, "type": "function", "function": function, **extra}


def _answers(target: Json, message: Json) -> bool:
    return _has_valid_content(message) and target.items() <= message.items()


def _is_legacy(call: ToolCall) -> bool:
    """Whether it came as a message's `function_call`, which OpenAI had before `tool_calls`."""
    wire = call.wire
    return wire is not None and wire.format == NAME and "name" in wire.data["form"]


def _has_valid_content(message: Json) -> bool:
    content, role = message.get("content"), message.get("role")
    if content is None:
        return any(message.get(key) for key in ("tool_calls", "audio", "refusal"))
    if not isinstance(content, list):
        return isinstance(content, str)
    others = ("refusal", *_USER_PARTS)
    barred = {"user": ("refusal",), "assistant": _USER_PARTS}.get(str(role), others)
    for part in content:
        kind = kind_of(part)
        body = str if kind in ("text", "refusal") else dict if kind in _USER_PARTS else object
        if not kind or kind in barred or not isinstance(part.get(kind), body):
            return False
    return bool(content)
