"""Reading the OpenAI Responses API: the format named `openai-responses`."""

from itertools import groupby
from typing import Any

from ..events import Event, Media
from .chat import read_usage
from .draft import Draft, holed, identifier, with_arguments
from .payloads import Json, kind_of, obj, objs, string, unreadable, without, without_nulls
from .template import Hole

NAME = "openai-responses"

FUNCTION_CALLS = ("function_call", "custom_tool_call")
ROLES = ("system", "developer", "user", "assistant")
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
    draft = Draft(NAME)
    items = [
        # Dumping an SDK object adds nulls, and the API refuses some of them.
        without_nulls(item) if kind_of(item) in ("message", "reasoning", *FUNCTION_CALLS) else item
        for item in objs(response.get("output"))
    ]
    form = [_model_item(draft, item) for item in items]
    status = string(response.get("status")) or "completed"
    reason = string(obj(response.get("incomplete_details")).get("reason")) or status
    stop = "interrupted" if reason == "in_progress" else _STOPS.get(reason, reason)
    if any(kind_of(part) == "refusal" for item in items for part in objs(item.get("content"))):
        stop = "refusal"
    return [
        *draft.reply(
            form,
            {"aside": response.get("error")},
            model=string(response.get("model")),
            usage=read_usage(response.get("usage"), "input", "output"),
            stop="tool_calls" if stop == "end" and draft.calls else stop,
        )
    ]


def read_messages(items: list[Json]) -> list[Event]:
    events: list[Event] = []
    for from_model, group in groupby(items, _is_from_model):
        if from_model:
            draft = Draft(NAME)
            events += draft.reply([_model_item(draft, item) for item in group])
        else:
            events += [_result(item) if _is_result(item) else _said(item) for item in group]
    return events


def _is_from_model(item: Json) -> bool:
    """True also for an item of a type that we do not know: it rides along with a reply."""
    role, kind = item.get("role"), kind_of(item)
    if kind in ("", "message"):
        if role is None and not kind and item.keys() == {"id"}:
            return True
        if role not in ROLES:
            raise unreadable(NAME, f"a message has the role {role!r:.40}")
        if not isinstance(item.get("content"), str | list):
            raise unreadable(NAME, f'a {role} message has no text or list as "content"')
    return role not in ("system", "developer", "user") and not _is_result(item)


def _is_result(item: Json) -> bool:
    return kind_of(item).endswith("_output") and item.get("execution") != "server"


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
    return {**item, key: draft.text(item[key], gap)}


def _part(draft: Draft, part: Any, gap: str = "\n") -> Any:
    if isinstance(part, str):
        return draft.text(part, gap)
    kind = kind_of(part)
    key = "refusal" if kind == "refusal" else "text"
    if kind in ("input_text", "output_text", "text", "refusal") and key in part:
        return {**without(part, "parsed"), key: draft.text(part[key], gap)}
    if kind in ("input_image", "computer_screenshot"):
        if part.get("image_url"):
            return {**part, "image_url": draft.url("image", part["image_url"])}
        draft.attach(Media("image"))
    elif kind == "input_file":
        return draft.file(part)
    else:
        draft.private(kind)
    return part


def _model_item(draft: Draft, item: Json) -> Any:
    kind = kind_of(item)
    if kind in ("", "message") and "content" in item:
        return _with_parts(draft, item, "content", "\n\n")
    for_the_client = item.get("call_id") and item.get("execution") != "server"
    if kind in FUNCTION_CALLS or (kind.endswith("_call") and for_the_client):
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
        key: [{**p, "text": draft.reasoning(p["text"])} if "text" in obj(p) else p for p in parts]
        for key in ("summary", "content")
        if isinstance(parts := item.get(key), list)
    }
    return {**item, **thoughts}
