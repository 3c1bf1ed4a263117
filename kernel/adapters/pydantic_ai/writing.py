"""Pydantic AI's messages as events. What only it understands stays in each event's wire."""

import re
from typing import Any

from msgspec.structs import replace
from pydantic_ai.messages import (
    ModelMessage,
    ModelMessagesTypeAdapter,
    ModelRequest,
    ModelRequestPart,
    ModelResponse,
    ToolReturnPart,
)
from pydantic_ai.models import ModelRequestContext
from pydantic_ai.usage import RequestUsage, RunUsage

from ...events import Event, ToolResult, Usage
from ...formats.payloads import Json, obj, tier, tokens, units, without
from ...formats.settings import settings_of
from ...formats.wire import Draft, Hole, holed, with_arguments

FORMAT = "pydantic-ai"

_STOPS = {"stop": "end", "tool_call": "tool_calls", "content_filter": "refusal"}
_URLS: dict[str, Any] = {f"{kind}-url": kind for kind in ("image", "audio", "video", "document")}
_UNIT = re.compile(r"_(?:audio|image|video)_(?:read_)?tokens$|_searches$")
_FAILED = ("failed", "retried", "denied", "interrupted")


def response_events(response: ModelResponse) -> list[Event]:
    draft, form = Draft(FORMAT), dumped(response)
    form["parts"] = [
        _response_part(draft, _lean(part), original in response.tool_calls)
        for part, original in zip(form["parts"], response.parts, strict=True)
    ]
    level = tier((response.provider_details or {}).get("service_tier"))
    usage = replace(usage_of(response.usage), tier=level, units=_units(response.usage))
    form["usage"] = {key: value for key, value in form["usage"].items() if value}
    reason = response.finish_reason or "stop"
    stop = {"interrupted": "interrupted", "suspended": "paused"}.get(response.state)
    stop = stop or _STOPS.get(reason, reason)
    return [
        *draft.reply(
            _lean(form),
            model=response.model_name,
            id=response.provider_response_id,
            usage=None if usage == Usage() else usage,
            stop="tool_calls" if stop == "end" and draft.calls else stop,
        )
    ]


def usage_of(used: RequestUsage | RunUsage) -> Usage:
    return Usage(
        used.input_tokens,
        used.output_tokens,
        used.cache_read_tokens,
        used.output_reasoning_tokens,
        used.cache_write_tokens,
        used.cache_write_1h_tokens,
    )


def _units(used: RequestUsage) -> dict[str, int] | None:
    """Pydantic AI counts by genai-prices' names too."""
    return units(**{name: tokens(vars(used), name) for name in vars(used) if _UNIT.search(name)})


def settings(request: ModelRequestContext) -> Json:
    given = request.model_request_parameters
    tools = [
        {
            "type": "function",
            "name": t.name,
            "description": t.description,
            "parameters": t.parameters_json_schema,
        }
        for t in (*given.function_tools, *given.output_tools)
    ]
    tools += [{"type": tool.kind} for tool in given.native_tools]
    stated = {"model": request.model.model_name, **(request.model_settings or {})}
    return settings_of({**stated, "tools": tools} if tools else stated)


def request_event(part: ModelRequestPart, *, from_user: bool) -> Event:
    """Only the person's own prompt begins a run. The framework's other parts keep their place."""
    if isinstance(part, ToolReturnPart):
        return result_event(part)
    draft, form = Draft(FORMAT), _dumped_part(part)
    if part.part_kind == "user-prompt" and from_user:
        return draft.user({**form, "content": _content(draft, form["content"])})
    if part.part_kind in ("system-prompt", "retry-feedback"):
        return draft.instructions({**form, "content": draft.text(form["content"])})
    draft.private(part.part_kind)
    return draft.instructions(form)


def result_event(part: ToolReturnPart) -> ToolResult:
    draft, form = Draft(FORMAT), holed(_dumped_part(part), id="tool_call_id")
    names: Json = {"id": part.tool_call_id, "name": part.tool_name}
    content = form["content"]
    if part.files or isinstance(content, str):
        form["content"] = _content(draft, content)
        result = draft.result(form, failed=part.outcome in _FAILED, **names)
    elif part.outcome in _FAILED:
        result = draft.result(form, error=part.model_response_str(wrap_if_error=False), **names)
    else:
        result = draft.result({**form, "content": Hole("output")}, output=content, **names)
    return replace(result, error_type="Denied") if part.outcome == "denied" else result


def _response_part(draft: Draft, part: Json, is_call: bool) -> Any:
    kind = part["part_kind"]
    if is_call:
        form, arguments = with_arguments(holed(part, id="tool_call_id", name="tool_name"), "args")
        return draft.call(form, part["tool_name"], arguments, part["tool_call_id"])
    if kind == "text":
        return {**part, "content": draft.text(part["content"], "\n\n")}
    if kind == "thinking":
        return {**part, "content": draft.reasoning(part["content"])}
    if kind == "file":
        return {**part, "content": _content(draft, part["content"])}
    draft.private(kind)
    return part


def _content(draft: Draft, content: Any) -> Any:
    if isinstance(content, list):
        return [_content(draft, piece) for piece in content]
    kind, mime = obj(content).get("kind"), obj(content).get("media_type")
    if kind == "binary":
        return {**content, "data": draft.data(None, content.get("data"), mime)}
    if isinstance(kind, str) and kind in _URLS:
        return {**content, "url": draft.url(_URLS[kind], content.get("url"), mime)}
    if kind == "text-content":
        return {**content, "content": draft.text(content.get("content"))}
    return draft.text(content)


def dumped(message: ModelMessage) -> Json:
    form: Json = ModelMessagesTypeAdapter.dump_python([message], mode="json", fallback=repr)[0]
    return form


def _dumped_part(part: ModelRequestPart) -> Json:
    return _lean(dumped(ModelRequest([part]))["parts"][0])


def _lean(form: Json) -> Json:
    return without(form, *(key for key in form if form[key] is None and key != "content"))
