"""Reading OpenAI Chat Completions: the format named `openai`.

Writing a request for OpenAI Chat Completions.
"""

from typing import Any

from msgspec.structs import replace

from ..events import Event, Instructions, Media, Reply, ToolCall, Usage, UserTurn
from .media import address, is_image, is_pdf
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
from .turns import Answer, Call, ModelTurn, Said, Spoken, Turn, Writer, attached_to
from .wire import SLOT, Draft, Hole, holed, identifier, splice, with_arguments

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


_MAX_CALLS = 128


class ChatWriter(Writer):
    format = NAME

    def request(self, opening: Said | None, turns: list[Turn]) -> Json:
        messages = self.messages([opening, *turns] if opening else turns)
        if self.repair and turns and not messages:
            messages.append({"role": "user", "content": self.placeholder(0)})
        return {"messages": messages}

    def messages(self, turns: list[Turn]) -> list[Json]:
        messages = []
        for turn in turns:
            messages += [self._said(turn)] if isinstance(turn, Said) else self._model_turn(turn)
        return messages

    def _said(self, said: Said) -> Json:
        event = said.event
        own: Json | None = self.sound(said.seq, self.own(said.seq, event), _has_valid_content)
        if own is not None:
            return own
        if isinstance(event, Instructions):
            return {"role": "system", "content": event.text}
        return self._user(said.seq, event)

    def _user(self, seq: int, turn: UserTurn) -> Json:
        if not turn.media:
            return {"role": "user", "content": turn.text}
        text = [{"type": "text", "text": turn.text}] if turn.text else []
        return {"role": "user", "content": text + [self._media(seq, m) for m in turn.media]}

    def _media(self, seq: int, media: Media) -> Json:
        if is_image(media):
            return {"type": "image_url", "image_url": {"url": address(media)}}
        if is_pdf(media) and media.data:
            file = {"filename": media.name or "document.pdf", "file_data": address(media)}
            return {"type": "file", "file": file}
        # Audio too: all but the audio models refuse it.
        return {"type": "text", "text": self.instead_of(seq, media)}

    def _model_turn(self, turn: ModelTurn) -> list[Json]:
        first = next((at for at, spoken in enumerate(turn.spoken) if spoken.calls), None)
        if first is None or not self.repair:
            return self._round(turn.spoken, turn.answers)
        # Nothing may come between calls and their results, so what follows joins their message.
        before, (last, *after) = turn.spoken[:first], turn.spoken[first:]
        calls = turn.calls
        if not after and len(calls) <= _MAX_CALLS:
            return self._round(turn.spoken, turn.answers)
        texts = []
        for spoken in (last, *after):
            self.note_left_out(spoken.seq, spoken.event)
            texts.append(self.reply_text(spoken))
        messages, text = self._round(before, []), "\n\n".join(filter(None, texts))
        for at in range(0, len(calls), _MAX_CALLS):
            batch = calls[at : at + _MAX_CALLS]
            seqs = {call.seq for call in batch}
            answers = [a for a in turn.answers if a.call and a.call.seq in seqs]
            messages += self._round([Spoken(last.seq, Reply("" if at else text), batch)], answers)
        return messages

    def _round(self, replies: list[Spoken], answers: list[Answer]) -> list[Json]:
        messages = [message for spoken in replies if (message := self._assistant(spoken))]
        legacy = bool(messages and messages[-1].get("function_call"))
        attachments = []
        for answer in answers:
            own = self.own(answer.seq, answer.event, answer.id, answer.event.name)
            message = self._result(answer, own, legacy)
            messages.append(message)
            if message is not own and answer.event.media:
                attached = UserTurn(attached_to(answer), media=answer.event.media)
                attachments.append(self._user(answer.seq, attached))
        return messages + attachments

    def _result(self, answer: Answer, own: Json | None, legacy: bool) -> Json:
        target = {"role": "tool", "tool_call_id": answer.id}
        if legacy:
            target = {"role": "function", "name": answer.name}
        own = self.sound(
            answer.seq, own, lambda m: _has_valid_content(m) and target.items() <= m.items()
        )
        return own or {**target, "content": self.words(answer)}

    def _assistant(self, spoken: Spoken) -> Json | None:
        calls, own = spoken.calls, self.own(spoken.seq, spoken.event)
        if own is not None and own.get("function_call") is SLOT:
            if len(calls) == 1 and _is_legacy(calls[0].event):
                body = self.own(calls[0].seq, calls[0].event, None, calls[0].name)
                if not self.repair or isinstance(body.get("arguments"), str):
                    return {**own, "function_call": body}
            del own["function_call"]
        if own is not None:
            if calls or own.get("tool_calls"):
                slots = own.get("tool_calls") or []
                own["tool_calls"] = splice(slots, [self._call(call) for call in calls])
            if self.repair and own.get("tool_calls") is not None and not calls:
                del own["tool_calls"]
        message: Json | None = self.sound(spoken.seq, own, _has_valid_content)
        if message is not None:
            return message
        text = self.reply_text(spoken)
        if calls:
            tool_calls = [self._call(call) for call in calls]
            return {"role": "assistant", "content": text or None, "tool_calls": tool_calls}
        return {"role": "assistant", "content": text} if text else None

    def _call(self, call: Call) -> Json:
        def valid(own: Json) -> bool:
            body = obj(own.get(kind_of(own)))
            text = body.get("arguments", body.get("input"))
            return (own.get("id"), body.get("name")) == (call.id, call.name) and type(text) is str

        own = self.own(call.seq, call.event, call.id, call.name)
        # A server's own fields, such as Gemini's signature, stay on a call that has to be mended.
        keeps = own and not self.first_release and not _is_legacy(call.event)
        extra = without(own, "id", "type", "function", "custom", "index") if keeps else {}
        return self.sound(call.seq, own, valid) or {
            "id": call.id,
            "type": "function",
            "function": {"name": call.name, "arguments": as_text(call.event.arguments)},
            **extra,
        }


def _is_legacy(call: ToolCall) -> bool:
    wire = call.wire
    return wire is not None and wire.format == NAME and "name" in wire.data["form"]


def _has_valid_content(message: Json) -> bool:
    content, role = message.get("content"), message.get("role")
    if content is None:
        return any(message.get(key) for key in ("tool_calls", "audio", "refusal"))
    if not isinstance(content, list):
        return isinstance(content, str)
    barred = {"user": ("refusal",), "assistant": USER_PARTS}.get(str(role))
    for part in content:
        kind = kind_of(part)
        if not kind or kind in (barred or ("refusal", *USER_PARTS)):
            return False
        if kind in ("text", "refusal") and not isinstance(part.get(kind), str):
            return False
        if kind in USER_PARTS and not isinstance(part.get(kind), dict):
            return False
    return bool(content)
