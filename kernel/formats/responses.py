"""The OpenAI Responses API, the format named `openai-responses`: reading and writing it."""

import re
from collections import Counter
from itertools import groupby
from typing import Any

from msgspec import field

from ..events import Event, Media, UserTurn
from .media import address, is_image, is_pdf
from .openai import read_usage
from .payloads import Json, as_text, kind_of, obj, objs, string, unreadable, without, without_nulls
from .turns import ERASED, SAFE_WORD, Answer, Call, Check, ModelTurn, Said, Spoken, Writer
from .wire import FUNCTION_CALLS, Draft, Hole, holed, identifier, splice, with_arguments

NAME = "openai-responses"

_ROLES = ("system", "developer", "user", "assistant")
_ALWAYS_HOSTED = ("clock_call", "clock_call_output", "program", "program_output")
_FEES = {
    "web_search_call": "web_searches",
    "file_search_call": "storage_searches",
    "code_interpreter_call": "code_executions",
    # The response does not say what these cost, so its cost is unknown.
    "image_generation_call": "generated_images",
}
_ITEM_ID = re.compile(r"[A-Za-z0-9_-]{1,64}")
_PREFIXES = {"": "msg", "message": "msg", "reasoning": "rs", "function_call": "fc"}
_ID_OPTIONAL = ("", "message", *FUNCTION_CALLS)
STOPS = {"max_output_tokens": "length", "content_filter": "refusal", "completed": "end"}


def read_request(request: Json) -> tuple[list[Event], Any]:
    """The events that a request holds outside its list of items, and that list."""
    events: list[Event] = []
    draft, items = Draft(NAME), request.get("input")
    if isinstance(prompt := request.get("instructions"), str):
        events.append(draft.instructions(draft.text(prompt), inline=False))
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
    answered = {identifier(item.get("call_id")) for item in items if _is_output(item)}
    hosted = _hosted(items) | answered
    form = [_model_item(draft, item, hosted) for item in items]
    status = string(response.get("status")) or "completed"
    reason = string(obj(response.get("incomplete_details")).get("reason")) or status
    stop = "interrupted" if reason == "in_progress" and items else STOPS.get(reason, reason)
    calls = [item for item in items if kind_of(item) in FUNCTION_CALLS]
    if stop == "end" and any(call.get("status") == "incomplete" for call in calls):
        stop = "incomplete"
    if any(kind_of(part) == "refusal" for item in items for part in objs(item.get("content"))):
        stop = "refusal"
    rest = {key: value for key in ("conversation", "background") if (value := response.get(key))}
    marks = {"aside": response.get("error"), "rest": rest}
    usage = read_usage(response, "input", "output", **fees(items))
    return draft.response(form, response, marks, usage=usage, stop=draft.stop(stop))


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
        if role not in _ROLES:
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
    form = draft.with_content(item, _part)
    return draft.user(form) if item["role"] == "user" else draft.instructions(form)


def _result(item: Json) -> Event:
    draft, id = Draft(NAME), identifier(item.get("call_id"))
    form, key = holed(item, id="call_id"), "tools" if "tools" in item else "output"
    output = item.get(key, "")
    if isinstance(output, str) or any(kind_of(p).startswith("input_") for p in objs(output)):
        return draft.result(draft.with_content(form, _part, key=key), id=id)
    if kind_of(output) == "computer_screenshot":
        return draft.result({**form, key: _part(draft, output)}, id=id)
    return draft.result({**form, key: Hole("output")}, output=output, id=id)


def _part(draft: Draft, part: Any, gap: str = "\n") -> Any:
    kind = kind_of(part)
    key = "refusal" if kind == "refusal" else "text"
    if kind in ("input_text", "output_text", "text", "refusal") and isinstance(part.get(key), str):
        return {**without(part, "parsed"), key: draft.text(part[key], gap)}
    if kind not in ("input_image", "computer_screenshot"):
        return draft.file(part) if kind == "input_file" else draft.other(part, gap)
    if part.get("image_url"):
        return {**part, "image_url": draft.url("image", part["image_url"])}
    draft.attach(Media("image"))
    return part


def _model_item(draft: Draft, item: Json, hosted: set[str | None]) -> Any:
    kind = kind_of(item)
    if kind in ("", "message") and "content" in item:
        return draft.with_content(item, _part, "\n\n")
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
    lists = [key for key in ("summary", "content") if isinstance(item.get(key), list)]
    return item | {key: draft.thoughts(item[key]) for key in lists}


class RequestWriter(Writer):
    format, key, text_type = NAME, "input", "input_text"
    valid_id, valid_name = re.compile(r"[^\ud800-\udfff]{1,64}"), SAFE_WORD
    item_ids: set[str] = field(default_factory=set)
    bare_text: str = ""

    def borrows(self, form: Any) -> bool:
        match form:
            case {"role": "user" | "assistant" | "developer", "content": str()}:
                return len(form) == 2
        return False

    def is_prompt(self, said: Said) -> bool:
        return said is self.opening and not isinstance(self.marks(said).get("form"), dict)

    def finish(self) -> Json:
        # An input that was given as plain text goes back as that, while nothing follows it.
        only_text = self.bare_text and self.added == len(self.prompt) + 1
        rest = {"input": self.bare_text} if only_text else {}
        if self.prompt and ((text := self.prompt[0].event.text) or self.marks(self.prompt[0])):
            rest["instructions"] = text
        return rest

    def system(self, said: Said) -> None:
        if (own := self._own_item(said, _has_valid_content)) or said.event.text:
            self.messages.append(own or {"role": "system", "content": said.event.text})

    def user(self, said: Said, turn: UserTurn) -> None:
        own = self._own_item(said, _has_valid_content)
        self.messages.append(own or self.from_user(self.content(said.seq, turn.text, turn.media)))
        self.bare_text = turn.text if self.marks(said).get("bare") else ""

    def media_part(self, media: Media) -> Json | None:
        if is_image(media):
            return {"type": "input_image", "image_url": address(media), "detail": "auto"}
        if is_pdf(media) and media.data:
            name = media.name or "document.pdf"
            return {"type": "input_file", "filename": name, "file_data": address(media)}
        return {"type": "input_file", "file_url": media.url} if is_pdf(media) else None

    def model_turn(self, turn: ModelTurn) -> None:
        answered = {a.call.seq for a in turn.answers if a.call and self.marks(a)}
        calls = {call.seq: self._call(call, call.seq in answered) for call in turn.calls}
        said = [
            (spoken, splice(self._reply(spoken), [calls[call.seq] for call in spoken.calls]))
            for spoken in turn.spoken
        ]
        if self.repair:
            self.messages += self._without_dangling_reasoning(self._with_valid_ids(said))
        else:
            self.messages += [item for _, items in said for item in items]
        for answer in turn.answers:
            call = calls.get(answer.call.seq) if answer.call else None
            self.messages.append(self._result(answer, call))

    def _reply(self, spoken: Spoken) -> list[Any]:
        own = self.own(spoken)
        own = [own] if obj(own) else own  # A message that is borrowed from chat is one item.
        own = self.checked(spoken, own, lambda items: all(map(_has_valid_content, objs(items))))
        if own is not None:
            return list(own)
        text = self.reply_text(spoken)
        return [{"role": "assistant", "content": text}] if text else []

    def _call(self, call: Call, answered_in_kind: bool) -> Json:
        def valid(own: Json) -> bool:
            if kind_of(own) not in FUNCTION_CALLS:
                # A built-in tool takes only its own kind of output, which we cannot make up.
                return answered_in_kind and own.get("call_id") == call.id
            is_text = type(own.get("arguments", own.get("input"))) is str
            return is_text and (own.get("call_id"), own.get("name")) == (call.id, call.name)

        return self.own(call, valid) or {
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

        if own := self._own_item(answer, valid):
            return own
        output = self.content(answer.seq, self.result_text(answer), answer.event.media)
        return {"type": f"{kind}_output", "call_id": answer.id, "output": output}

    def _own_item(self, sent: Said | Answer, check: Check) -> Json | None:
        """The item as it arrived, less an id that would be refused."""
        item: Json | None = self.own(sent, check)
        if not (item and self.repair) or item.get("id") is None or self._claim(item):
            return item
        self.note("left_out", sent.seq, "an item id")
        return without(item, "id")

    def _with_valid_ids(self, said: list[tuple[Spoken, list[Json]]]) -> list[tuple[int, Json]]:
        """The items by seq. OpenAI refuses an item's id without the reasoning that led to it."""
        kept: list[tuple[int, Json]] = []
        lost = False
        for spoken, items in said:
            seq, lost = spoken.seq, lost or self._lost_reasoning(spoken)
            for item in items:
                kind = kind_of(item)
                needs_lost = lost and kind != "reasoning" and _may_follow_reasoning(item)
                valid = item.get("id") is None or (not needs_lost and self._claim(item))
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
        if marks := self.marks(spoken):
            return bool(marks.get("unreasoned"))
        return bool(spoken.calls) or spoken.event.text == ERASED

    def _claim(self, item: Json) -> bool:
        """Whether the item's id is well formed and the first of its name."""
        id = item["id"]
        if not isinstance(id, str) or id in self.item_ids or not _ITEM_ID.fullmatch(id):
            return False
        self.item_ids.add(id)
        is_reference = item.keys() == {"id"}
        return is_reference or id.startswith(_PREFIXES.get(kind_of(item), ""))


def _may_follow_reasoning(item: Json) -> bool:
    kind = kind_of(item)
    return item.get("role") == "assistant" or kind == "reasoning" or kind.endswith("_call")


def _has_valid_content(item: Json) -> bool:
    if kind_of(item).removesuffix("_output") in FUNCTION_CALLS:
        parts = item.get("output")
    elif kind_of(item) in ("", "message") and item.keys() != {"id"}:
        if item.get("role") not in _ROLES:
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
