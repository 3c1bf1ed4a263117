"""Writing a request for the Gemini API."""

from typing import Any

from ..events import Media, UserTurn
from ..values import copied
from .gemini import NAME
from .media import mime_of, padded
from .payloads import Json, get, key_in, obj, without, without_nulls
from .template import SLOT, fill, splice
from .turns import Answer, Call, ModelTurn, Said, Spoken, Turn, Writer, attached_to, hoisted

# Google's documented stand-in for the signature of a call that Gemini did not make.
_FOREIGN = "skip_thought_signature_validator"
_DATA = ("text", "inlineData", "fileData", "executableCode", "codeExecutionResult")


class GeminiWriter(Writer):
    format = NAME

    def request(self, opening: Said | None, turns: list[Turn]) -> Json:
        leading, turns = hoisted(opening, turns)
        contents: list[Json] = []
        for turn in turns:
            if isinstance(turn, ModelTurn):
                self._model(contents, turn)
                self._results(contents, turn)
            elif isinstance(turn.event, UserTurn):
                self._user(contents, turn.seq, turn.event)
            elif turn.event.text:
                contents.append(_from_user(self.as_user_text(turn)))
        if self.repair and not contents and (leading or turns):
            contents.append(_from_user(self.placeholder(0)))
        return {"contents": contents, **self._prompt(leading)}

    def _prompt(self, leading: list[Said]) -> Json:
        if len(leading) == 1 and (own := self.own(leading[0].seq, leading[0].event)):
            return {"system_instruction": own}
        parts = [{"text": said.event.text} for said in leading if said.event.text]
        return {"system_instruction": {"parts": parts}} if parts else {}

    def _parts(self, seq: int, text: str, media: tuple[Media, ...]) -> list[Json]:
        return ([{"text": text}] if text else []) + [self._media(seq, one) for one in media]

    def _media(self, seq: int, media: Media) -> Json:
        mime = mime_of(media)
        if media.data and mime:
            return {"inlineData": {"mimeType": mime, "data": padded(media)}}
        if media.url:
            return {"fileData": without_nulls({"mimeType": mime, "fileUri": media.url})}
        return {"text": self.instead_of(seq, media)}

    def _valid_parts(self, seq: int, parts: list[Any]) -> list[Any]:
        if not self.repair:
            return parts
        valid = [part for part in parts if part is SLOT or _is_valid(part)]
        if len(valid) < len(parts):
            self.note("left_out", seq, "an empty or misplaced part")
        return valid

    def _user(self, contents: list[Json], seq: int, turn: UserTurn) -> None:
        content = self.own(seq, turn)
        if content is None:
            content = {"role": "user", "parts": self._parts(seq, turn.text, turn.media)}
        parts = self._valid_parts(seq, content["parts"])
        if SLOT in parts:
            follows_results = contents and get(contents[-1]["parts"][-1], "functionResponse")
            # Newer models refuse anything after a result in the same content.
            results_last = all(part is SLOT for part in parts[parts.index(SLOT) :])
            together = follows_results and (results_last or not self.repair)
            parts = splice(parts, contents.pop()["parts"] if together else [])
        if self.repair and content.get("role") in ("function", "tool"):
            content["role"] = "user"
        if not parts:
            parts = [{"text": self.placeholder(seq) if self.repair else ""}]
        contents.append({**content, "parts": parts})

    def _model(self, contents: list[Json], turn: ModelTurn) -> None:
        said = [(spoken, content) for spoken in turn.spoken if (content := self._reply(spoken))]
        if not self.repair:
            contents += [content for _, content in said]
            return
        given, calling = all(spoken.given_in(NAME) for spoken, _ in said), bool(turn.calls)
        follows_user = bool(contents) and contents[-1].get("role") != "model"
        if said and not follows_user and (calling or not (given or contents)):
            contents.append(_from_user(self.placeholder(said[0][0].seq)))
        for _, content in said:
            # A call has to follow the user or a result directly, so the model's contents are one.
            if calling and not given and contents[-1].get("role") == "model":
                contents[-1]["parts"] += content["parts"]
            else:
                contents.append(content)

    def _reply(self, spoken: Spoken) -> Json | None:
        seq, reply = spoken.seq, spoken.event
        content = self.own(seq, reply)
        if content is None:
            content = {"role": "model", "parts": self._parts(seq, reply.text, reply.media)}
        calls = [self._call(call) for call in spoken.calls]
        intact = content["parts"].count(SLOT) == len(calls)
        if self.repair and calls and not intact and not get(calls[0], "thoughtSignature"):
            # The call that carried the signature is gone.
            calls[0]["thoughtSignature"] = _FOREIGN
        parts = splice(self._valid_parts(seq, content["parts"]), calls)
        if self.repair and not spoken.given_in(NAME) and all(p == {"text": ""} for p in parts):
            return None
        return {**content, "parts": parts} if parts else None

    def _call(self, call: Call) -> Json:
        part: Json | None = self.own(call.seq, call.event, call.id, call.name)
        if part is not None:
            if self.repair:
                get(part, "functionCall")["name"] = call.name
            return part
        body = {"id": call.id, "name": call.name, "args": self.arguments_object(call)}
        return {"functionCall": without_nulls(body), "thoughtSignature": _FOREIGN}

    def _results(self, contents: list[Json], turn: ModelTurn) -> None:
        answers = turn.answers
        if self.repair and not all(self.marks(a.event) and a.event.id for a in answers):
            # Without ids, only its place says which call a result answers.
            answers = sorted(answers, key=lambda answer: answer.call.seq if answer.call else 0)
        attachments = []
        for at, answer in enumerate(answers):
            marks, result = self.marks(answer.event), answer.event
            if at == 0 or (marks and not marks.get("joins") and not self.repair):
                contents.append(fill(marks.get("message") or {"role": "user", "parts": []}, None))
            part = self._own_result(answer)
            if part is None and result.media:
                parts = self._parts(answer.seq, attached_to(answer), result.media)
                attachments.append({"role": "user", "parts": parts})
            contents[-1]["parts"].append(part or _result(answer))
        contents += attachments

    def _own_result(self, answer: Answer) -> Json | None:
        def valid(part: Json) -> bool:
            body = get(part, "functionResponse")
            alone = not any(get(part, key) is not None for key in _DATA)
            return alone and body.get("name") == answer.name and type(body.get("response")) is dict

        name = answer.name if self.repair else answer.event.name
        own = self.own(answer.seq, answer.event, answer.id, name)
        part: Json | None = self.sound(answer.seq, own, valid)
        return part


def _result(answer: Answer) -> Json:
    result = answer.event
    if result.error is not None:
        response = {"error": result.error}
    else:
        response = copied(obj(result.output) or {"output": result.output})
    body = {"id": answer.id, "name": answer.name, "response": response}
    return {"functionResponse": without_nulls(body)}


def _from_user(text: str) -> Json:
    return {"role": "user", "parts": [{"text": text}]}


def _is_valid(part: Json) -> bool:
    """Calls and results that are in their place are slots by now."""
    if get(part, "functionCall") is not None or get(part, "functionResponse") is not None:
        return False
    held = without(without_nulls(part), key_in(part, "thought"))
    return bool(held) and sum(get(part, key) is not None for key in _DATA) <= 1
