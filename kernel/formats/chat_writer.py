"""Writing a request for OpenAI Chat Completions."""

from ..events import Instructions, Media, Reply, ToolCall, UserTurn
from .arguments import as_text
from .chat import NAME, USER_PARTS
from .media import address, is_image, is_pdf
from .payloads import Json, kind_of, obj, without
from .template import SLOT, splice
from .turns import Answer, Call, ModelTurn, Said, Spoken, Turn, Writer, attached_to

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
