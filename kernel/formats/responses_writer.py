"""Writing a request for the OpenAI Responses API."""

import re
from typing import Any

from ..events import Instructions, Media
from .arguments import as_text
from .media import address, is_image, is_pdf
from .payloads import Json, kind_of, obj, objs, without
from .responses import FUNCTION_CALLS, NAME, ROLES
from .template import splice
from .turns import ERASED, Answer, Call, ModelTurn, Said, Spoken, Turn, Writer

_ITEM_ID = re.compile(r"[A-Za-z0-9_-]{1,64}")
_PREFIXES = {"": "msg", "message": "msg", "reasoning": "rs", "function_call": "fc"}
_ID_OPTIONAL = ("", "message", *FUNCTION_CALLS)


class ResponsesWriter(Writer):
    format = NAME

    def borrows(self, form: Any) -> bool:
        return (
            obj(form).keys() == {"role", "content"}
            and form["role"] in ("user", "assistant", "developer")
            and isinstance(form["content"], str)
        )

    def request(self, opening: Said | None, turns: list[Turn]) -> Json:
        self._ids: set[str] = set()
        request: Json = {}
        if opening and isinstance(self.marks(opening.event).get("form"), dict):
            turns = [opening, *turns]
        elif opening and (opening.event.text or self.marks(opening.event)):
            request["instructions"] = opening.event.text
        items: list[Json] = []
        for turn in turns:
            items += self._said(turn) if isinstance(turn, Said) else self._model_turn(turn)
        if self.repair and not items and (opening or turns):
            items.append({"role": "user", "content": self.placeholder(0)})
        only = turns[0] if len(turns) == 1 else None
        if isinstance(only, Said) and only.event.text and self.marks(only.event).get("bare"):
            return {"input": only.event.text, **request}
        return {"input": items, **request}

    def _said(self, said: Said) -> list[Json]:
        event = said.event
        if own := self.sound(said.seq, self.own(said.seq, event), _has_valid_content):
            return [self._with_valid_id(said.seq, own)]
        if isinstance(event, Instructions):
            return [{"role": "system", "content": event.text}] if event.text else []
        return [{"role": "user", "content": self._content(said.seq, event.text, event.media)}]

    def _content(self, seq: int, text: str, media: tuple[Media, ...]) -> str | list[Json]:
        if not media:
            return text
        parts = [{"type": "input_text", "text": text}] if text else []
        return parts + [self._media(seq, attachment) for attachment in media]

    def _media(self, seq: int, media: Media) -> Json:
        if is_image(media):
            return {"type": "input_image", "image_url": address(media), "detail": "auto"}
        if is_pdf(media) and media.data:
            name = media.name or "document.pdf"
            return {"type": "input_file", "filename": name, "file_data": address(media)}
        if is_pdf(media):
            return {"type": "input_file", "file_url": media.url}
        return {"type": "input_text", "text": self.instead_of(seq, media)}

    def _model_turn(self, turn: ModelTurn) -> list[Json]:
        answered = {a.call.seq for a in turn.answers if a.call and self.marks(a.event)}
        calls = {call.seq: self._call(call, call.seq in answered) for call in turn.calls}
        said = [
            (spoken, splice(self._reply(spoken), [calls[call.seq] for call in spoken.calls]))
            for spoken in turn.spoken
        ]
        if self.repair:
            sent = self._without_dangling_reasoning(self._with_valid_ids(said))
        else:
            sent = [item for _, items in said for item in items]
        return sent + [
            self._result(answer, calls.get(answer.call.seq) if answer.call else None)
            for answer in turn.answers
        ]

    def _reply(self, spoken: Spoken) -> list[Any]:
        def valid(items: list[Any]) -> bool:
            return all(map(_has_valid_content, objs(items)))

        own = self.own(spoken.seq, spoken.event)
        items: list[Any] | None = self.sound(spoken.seq, [own] if obj(own) else own, valid)
        if items is not None:
            return items
        text = self.reply_text(spoken)
        return [{"role": "assistant", "content": text}] if text else []

    def _call(self, call: Call, answered_in_kind: bool) -> Json:
        def valid(own: Json) -> bool:
            if kind_of(own) not in FUNCTION_CALLS:
                # A built-in tool takes only its own kind of output, which we cannot make up.
                return answered_in_kind and own.get("call_id") == call.id
            text = own.get("arguments", own.get("input"))
            return (own.get("call_id"), own.get("name")) == (call.id, call.name) and type(
                text
            ) is str

        own = self.sound(call.seq, self.own(call.seq, call.event, call.id, call.name), valid)
        return own or {
            "type": "function_call",
            "call_id": call.id,
            "name": call.name,
            "arguments": as_text(call.event.arguments),
        }

    def _result(self, answer: Answer, call: Json | None) -> Json:
        kind = "custom_tool_call" if kind_of(call) == "custom_tool_call" else "function_call"

        def valid(own: Json) -> bool:
            fits = kind_of(call) not in FUNCTION_CALLS or kind_of(own) == f"{kind}_output"
            return fits and own.get("call_id") == answer.id and _has_valid_content(own)

        if own := self.sound(answer.seq, self.own(answer.seq, answer.event, answer.id), valid):
            return self._with_valid_id(answer.seq, own)
        output = self._content(answer.seq, self.words(answer), answer.event.media)
        return {"type": f"{kind}_output", "call_id": answer.id, "output": output}

    def _with_valid_ids(self, said: list[tuple[Spoken, list[Json]]]) -> list[tuple[int, Json]]:
        """An item's id goes only with the reasoning that led to it."""
        kept: list[tuple[int, Json]] = []
        lost = False
        for spoken, items in said:
            seq, lost = spoken.seq, lost or self._lost_reasoning(spoken)
            for item in items:
                kind = kind_of(item)
                bereft = lost and kind != "reasoning" and _may_follow_reasoning(item)
                valid = item.get("id") is None or (not bereft and self._claim(item))
                if kind == "reasoning":
                    lost = not valid
                if valid:
                    kept.append((seq, item))
                elif kind in _ID_OPTIONAL or item.get("call_id"):
                    self.note("left_out", seq, "an item id")
                    if item.keys() != {"id"}:
                        kept.append((seq, without(item, "id")))
                else:
                    self.note("left_out", seq, kind)
        return kept

    def _without_dangling_reasoning(self, items: list[tuple[int, Json]]) -> list[Json]:
        """Reasoning goes only with the item that it led to, and that item's id."""
        sent: list[Json] = []
        for seq, item in reversed(items):
            if kind_of(item) == "reasoning":
                led_on = sent and sent[-1].get("id") and _may_follow_reasoning(sent[-1])
                if item.get("id") and not led_on:
                    self.note("left_out", seq, "reasoning that led to nothing")
                    continue
                if not isinstance(item.get("summary"), list):
                    item["summary"] = []
            sent.append(item)
        return sent[::-1]

    def _lost_reasoning(self, spoken: Spoken) -> bool:
        if marks := self.marks(spoken.event):
            return bool(marks.get("unreasoned"))
        return bool(spoken.calls) or spoken.event.text == ERASED

    def _claim(self, item: Json) -> bool:
        """Whether the item's id is well formed and the first of its name."""
        id = item["id"]
        if not isinstance(id, str) or id in self._ids or not _ITEM_ID.fullmatch(id):
            return False
        self._ids.add(id)
        is_reference = item.keys() == {"id"}
        return is_reference or id.startswith(_PREFIXES.get(kind_of(item), ""))

    def _with_valid_id(self, seq: int, item: Json) -> Json:
        if not self.repair or item.get("id") is None or self._claim(item):
            return item
        self.note("left_out", seq, "an item id")
        return without(item, "id")


def _may_follow_reasoning(item: Json) -> bool:
    kind = kind_of(item)
    return item.get("role") == "assistant" or kind == "reasoning" or kind.endswith("_call")


def _has_valid_content(item: Json) -> bool:
    if kind_of(item).removesuffix("_output") in FUNCTION_CALLS:
        parts = item.get("output")
    elif kind_of(item) in ("", "message") and item.keys() != {"id"}:
        if item.get("role") not in ROLES:
            return False
        parts = item.get("content")
    else:
        return True
    allowed = ("output_", "refusal") if item.get("role") == "assistant" else ("input_",)
    known = ("input_", "output_", "refusal", "text", "image_url")
    if not isinstance(parts, list):
        return isinstance(parts, str)
    kinds = map(kind_of, parts)
    return all(kind and (kind.startswith(allowed) or not kind.startswith(known)) for kind in kinds)
