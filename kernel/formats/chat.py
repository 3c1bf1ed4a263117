"""OpenAI Chat Completions: the format named `openai`."""

from typing import Any

from msgspec.structs import replace

from ..events import Event, Instructions, Media, Reply, ToolCall, Usage, UserTurn
from .arguments import as_text
from .draft import Draft, holed, identifier, with_arguments
from .media import address, is_image, is_pdf
from .payloads import Json, kind_of, obj, objs, string, tokens, unreadable, without, without_nulls
from .template import SLOT, Hole, splice
from .turns import Answer, Call, Said, Spoken, Step, Turn, Writer, attached_to

NAME = "openai"

_MAX_CALLS = 128
_STOPS = {"stop": "end", "function_call": "tool_calls", "content_filter": "refusal"}
_USER_PARTS = ("image_url", "input_audio", "file")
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
    given = without_nulls(obj(choice.get("message")))
    message = {"role": "assistant", "content": None} | without(given, "annotations", "tool_calls")
    if calls := objs(given.get("tool_calls")):
        message["tool_calls"] = [without(without_nulls(call), "index") for call in calls]
    draft = Draft(NAME)
    if audio := obj(message.get("audio")):
        message["audio"] = {"id": audio.get("id")}
        draft.text(audio.get("transcript"))
        draft.data("audio", audio.get("data"))
    reason = string(choice.get("finish_reason")) or "interrupted"
    stop = "refusal" if message.get("refusal") else _STOPS.get(reason, reason)
    events = draft.reply(
        _assistant(draft, message),
        {"aside": given.get("annotations")},
        model=string(response.get("model")),
        usage=_usage(response.get("usage")),
        stop="tool_calls" if stop == "end" and draft.calls else stop,
    )
    return [_lean(event) for event in events]


def _usage(usage: Any) -> Usage | None:
    if not obj(usage):
        return None
    return Usage(
        input=tokens(usage, "prompt_tokens"),
        output=tokens(usage, "completion_tokens"),
        cached=tokens(usage, "prompt_tokens_details", "cached_tokens"),
        reasoning=tokens(usage, "completion_tokens_details", "reasoning_tokens"),
        cache_write=tokens(usage, "prompt_tokens_details", "cache_write_tokens"),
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
    if isinstance(content, list) and any(
        kind_of(part) in ("text", *_USER_PARTS) for part in content
    ):
        return [draft.result(_with_content(draft, form), **fields)]
    return [draft.result({**form, "content": Hole("output")}, output=content, **fields)]


def _lean(event: Any) -> Any:
    return replace(event, wire=None) if event.wire.data in _USUAL else event


def _with_content(draft: Draft, message: Json) -> Json:
    content = message.get("content")
    if isinstance(content, list):
        return {**message, "content": [_part(draft, part) for part in content]}
    if not isinstance(content, str | None):
        raise unreadable(NAME, f'"content" is {type(content).__name__}, not text or a list')
    return {**message, "content": draft.text(content)} if content else dict(message)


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
    draft.private(kind)
    return part


def _assistant(draft: Draft, message: Json) -> Json:
    if not message.keys() & {"content", "tool_calls", "function_call", "refusal", "audio"}:
        raise unreadable(NAME, 'an assistant message has no "content"')
    form = _with_content(draft, without(message, "parsed"))
    if "refusal" in form:
        form["refusal"] = draft.text(form["refusal"])
    for key in ("reasoning_content", "reasoning"):
        if key in form:
            form[key] = draft.reasoning(form[key])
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


class ChatWriter(Writer):
    format = NAME

    def request(self, opening: Said | None, turns: list[Turn]) -> Json:
        messages = []
        for turn in [opening, *turns] if opening else turns:
            messages += [self._said(turn)] if isinstance(turn, Said) else self._step(turn)
        if self.repair and turns and not messages:
            messages.append({"role": "user", "content": self.placeholder(0)})
        return {"messages": messages}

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

    def _step(self, step: Step) -> list[Json]:
        first = next((at for at, spoken in enumerate(step.spoken) if spoken.calls), None)
        if first is None or not self.repair:
            return self._round(step.spoken, step.answers)
        # Nothing may come between calls and their results, so what follows joins their message.
        before, (last, *after) = step.spoken[:first], step.spoken[first:]
        calls = step.calls
        if not after and len(calls) <= _MAX_CALLS:
            return self._round(step.spoken, step.answers)
        texts = []
        for spoken in (last, *after):
            self.own(spoken.seq, replace(spoken.event, wire=None))
            texts.append(self.reply_text(spoken))
        messages, text = self._round(before, []), "\n\n".join(filter(None, texts))
        for at in range(0, len(calls), _MAX_CALLS):
            batch = calls[at : at + _MAX_CALLS]
            seqs = {call.seq for call in batch}
            answers = [a for a in step.answers if a.call and a.call.seq in seqs]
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
                turn = UserTurn(attached_to(answer), media=answer.event.media)
                attachments.append(self._user(answer.seq, turn))
        return messages + attachments

    def _result(self, answer: Answer, own: Json | None, legacy: bool) -> Json:
        address = {"role": "tool", "tool_call_id": answer.id}
        if legacy:
            address = {"role": "function", "name": answer.name}
        own = self.sound(
            answer.seq, own, lambda m: _has_valid_content(m) and address.items() <= m.items()
        )
        return own or {**address, "content": answer.words}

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

        own = self.sound(call.seq, self.own(call.seq, call.event, call.id, call.name), valid)
        return own or {
            "id": call.id,
            "type": "function",
            "function": {"name": call.name, "arguments": as_text(call.event.arguments)},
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
    barred = {"user": ("refusal",), "assistant": _USER_PARTS}.get(str(role))
    for part in content:
        kind = kind_of(part)
        if not kind or kind in (barred or ("refusal", *_USER_PARTS)):
            return False
        if kind in ("text", "refusal") and not isinstance(part.get(kind), str):
            return False
        if kind in _USER_PARTS and not isinstance(part.get(kind), dict):
            return False
    return bool(content)
