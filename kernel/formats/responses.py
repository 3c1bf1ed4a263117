"""Reading the OpenAI Responses API: the format named `openai-responses`."""

from collections import Counter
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
