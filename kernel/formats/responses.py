"""Reading the OpenAI Responses API: the format named `openai-responses`.

Writing a request for the OpenAI Responses API.
"""

import re
from collections import Counter
from itertools import groupby
from typing import Any

from ..events import Event, Instructions, Media
from .media import address, is_image, is_pdf
from .openai import read_usage
from .payloads import Json, as_text, kind_of, obj, objs, string, unreadable, without, without_nulls
from .turns import ERASED, Answer, Call, ModelTurn, Said, Spoken, Turn, Writer
from .wire import FUNCTION_CALLS, Draft, Hole, holed, identifier, splice, with_arguments

NAME = "openai-responses"

ROLES = ("system", "developer", "user", "assistant")
_ALWAYS_HOSTED = ("clock_call", "clock_call_output", "program", "program_output")
_FEES = {
    "web_search_call": "web_searches",
    "file_search_call": "storage_searches",
    "code_interpreter_call": "code_executions",
    # The response does not say what these cost, so its cost is unknown.
    "image_generation_call": "generated_images",
}
_STOPS = {"max_output_tokens": "length", "content_filter": "refusal", "completed": "end"}


def read_request(request: Json) -> tuple[list[Event], Any]:
    """The events that a request holds outside its list of items, and that list."""
    events: list[Event] = []
    if isinstance(prompt := request.get("instructions"), str):
        draft = Draft(NAME)
        events.append(draft.instructions(draft.text(prompt), inline=False))
    items = request.get("input")
    if not isinstance(items, str):
        return events, items
    draft = Draft(NAME)
    return [*events, draft.user({"role": "user", "content": draft.text(items)}, bare=True)], []


def read_response(response: Json) -> list[Event]:
    draft, output = Draft(NAME), response.get("output") or []
    if objs(output) != output:
        raise unreadable(NAME, '"output" is not a list of objects')
    items = [
        # Dumping an SDK object adds nulls, and the API refuses some of them.
        without_nulls(item) if kind_of(item) in ("message", "reasoning", *FUNCTION_CALLS) else item
        for item in output
    ]
    # A call whose output is in the same response was run by the server.
    hosted = _hosted(items) | {
        identifier(item.get("call_id")) for item in items if _is_output(item)
    }
    form = [_model_item(draft, item, hosted) for item in items]
    status = string(response.get("status")) or "completed"
    reason = string(obj(response.get("incomplete_details")).get("reason")) or status
    stop = "interrupted" if reason == "in_progress" and items else _STOPS.get(reason, reason)
    calls = [item for item in items if kind_of(item) in FUNCTION_CALLS]
    if stop == "end" and any(call.get("status") == "incomplete" for call in calls):
        stop = "incomplete"
    if any(kind_of(part) == "refusal" for item in items for part in objs(item.get("content"))):
        stop = "refusal"
    rest = {key: value for key in ("conversation", "background") if (value := response.get(key))}
    return [
        *draft.reply(
            form,
            {"aside": response.get("error"), "rest": rest},
            id=string(response.get("id")) or None,
            model=string(response.get("model")),
            usage=read_usage(response, "input", "output", **fees(items)),
            stop="tool_calls" if stop == "end" and draft.calls else stop,
        )
    ]


def fees(items: list[Json]) -> Counter[str]:
    """How often the server's own tools were used that are charged apart from tokens."""
    return Counter(
        _FEES[kind_of(item)]
        for item in items
        # Opening a page, or looking in one, is no search.
        if kind_of(item) in _FEES and kind_of(item.get("action")) in ("", "search")
    )


def read_messages(items: list[Json]) -> list[Event]:
    events: list[Event] = []
    hosted = _hosted(items)
    for from_model, group in groupby(items, lambda item: _is_from_model(item, hosted)):
        if from_model:
            draft = Draft(NAME)
            events += draft.reply([_model_item(draft, item, hosted) for item in group])
        else:
            events += [_result(item) if _is_output(item) else _said(item) for item in group]
    return events


def _hosted(items: list[Json]) -> set[str | None]:
    """The `call_id`s of the tools that the provider runs itself."""
    return {identifier(item.get("call_id")) for item in items if _says_hosted(item)}


def _says_hosted(item: Json) -> bool:
    in_container = kind_of(item.get("environment")).startswith("container")
    return in_container or item.get("execution") == "server" or kind_of(item) in _ALWAYS_HOSTED


def _is_hosted(item: Json, hosted: set[str | None]) -> bool:
    id = identifier(item.get("call_id"))
    return _says_hosted(item) or (id is not None and id in hosted)


def _is_from_model(item: Json, hosted: set[str | None]) -> bool:
    """True also for an item of a type that we do not know: it rides along with a reply."""
    role, kind = item.get("role"), kind_of(item)
    if kind in ("", "message"):
        if role is None and not kind and item.keys() == {"id"}:
            return True
        if role not in ROLES:
            raise unreadable(NAME, f"a message has the role {role!r:.40}")
        if not isinstance(item.get("content"), str | list):
            raise unreadable(NAME, f'a {role} message has no text or list as "content"')
    if _is_output(item):
        return _is_hosted(item, hosted)
    return role not in ("system", "developer", "user")


def _is_output(item: Json) -> bool:
    return kind_of(item).endswith("_output")


def _said(item: Json) -> Event:
    draft = Draft(NAME)
    if kind_of(item) not in ("", "message"):
        draft.private(kind_of(item))
    form = _with_parts(draft, item, "content")
    return draft.user(form) if item["role"] == "user" else draft.instructions(form)


def _result(item: Json) -> Event:
    draft, id = Draft(NAME), identifier(item.get("call_id"))
    form, key = holed(item, id="call_id"), "tools" if "tools" in item else "output"
    output = item.get(key, "")
    if isinstance(output, str) or any(kind_of(p).startswith("input_") for p in objs(output)):
        return draft.result(_with_parts(draft, form, key), id=id)
    if kind_of(output) == "computer_screenshot":
        return draft.result({**form, key: _part(draft, output)}, id=id)
    return draft.result({**form, key: Hole("output")}, output=output, id=id)


def _with_parts(draft: Draft, item: Json, key: str, gap: str = "\n") -> Json:
    if key not in item:
        return item
    if isinstance(item[key], list):
        return {**item, key: [_part(draft, part, gap) for part in item[key]]}
    if not isinstance(item[key], str | None):
        raise unreadable(NAME, f'"{key}" is {type(item[key]).__name__}, not text or a list')
    return {**item, key: draft.text(item[key], gap)}


def _part(draft: Draft, part: Any, gap: str = "\n") -> Any:
    if isinstance(part, str):
        return draft.text(part, gap)
    kind = kind_of(part)
    key = "refusal" if kind == "refusal" else "text"
    if kind in ("input_text", "output_text", "text", "refusal") and isinstance(part.get(key), str):
        return {**without(part, "parsed"), key: draft.text(part[key], gap)}
    if kind in ("input_image", "computer_screenshot"):
        if part.get("image_url"):
            return {**part, "image_url": draft.url("image", part["image_url"])}
        draft.attach(Media("image"))
    elif kind == "input_file":
        return draft.file(part)
    else:
        return draft.other(part, gap)
    return part


def _model_item(draft: Draft, item: Json, hosted: set[str | None]) -> Any:
    kind = kind_of(item)
    if kind in ("", "message") and "content" in item:
        return _with_parts(draft, item, "content", "\n\n")
    is_call = kind in FUNCTION_CALLS or (kind.endswith("_call") and item.get("call_id"))
    if is_call and not _is_hosted(item, hosted):
        keys = ("arguments", "input", "action", "operation")
        key = next((key for key in keys if key in item), "arguments")
        form = holed(without(item, "parsed_arguments"), id="call_id", name="name")
        form, arguments = with_arguments(form, key)
        name = item.get("name") if kind in FUNCTION_CALLS else item.get("name") or kind[:-5]
        return draft.call(form, name, arguments, item.get("call_id"))
    if kind == "image_generation_call" and item.get("result"):
        mime = f"image/{item.get('output_format') or 'png'}"
        return {**item, "result": draft.data("image", item["result"], mime)}
    draft.private(kind)
    if kind != "reasoning":
        return item
    thoughts = {
        key: draft.thoughts(parts)
        for key in ("summary", "content")
        if isinstance(parts := item.get(key), list)
    }
    return {**item, **thoughts}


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
