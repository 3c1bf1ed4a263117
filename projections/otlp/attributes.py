"""What spans say, by version 1.41.1 of the GenAI conventions. Events come here masked."""

import json
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

from msgspec.structs import replace

from kernel.events import Event, Instructions, Reply, ToolCall, ToolResult, UserTurn, call_of
from kernel.folds.stops import meaning
from kernel.formats.media import mention
from kernel.formats.payloads import Json, obj

from ..conversation import Conversation, events_of
from ..dataset import tools_in

# A value of None is not sent.
Attributes: TypeAlias = dict[str, Any]

_BY_FORMAT = {"openai-responses": "openai", "gemini": "gcp.gemini"}
_BY_MODEL = {"claude": "anthropic", "gemini": "gcp.gemini", "gpt": "openai"}
_SAMPLING = {
    "temperature": ("temperature",),
    "top_p": ("top_p", "topP"),
    "top_k": ("top_k", "topK"),
    "seed": ("seed",),
    "max_tokens": ("max_tokens", "max_completion_tokens", "max_output_tokens", "maxOutputTokens"),
}
_FINISH = {"end": "stop", "tool_calls": "tool_call", "refusal": "content_filter"}
_ROLES = {Instructions: "system", UserTurn: "user", Reply: "assistant"}


def provider(reply: Reply | None, settings: Json) -> str:
    """By the model's name or, failing that, by the format in which it answered."""
    model = (reply and reply.model) or str(settings.get("model"))
    format = reply.wire.format if reply and reply.wire else ""
    named = (name for word, name in _BY_MODEL.items() if word in model)
    spoken = format if format in ("openai", "anthropic") else _BY_FORMAT.get(format, "unknown")
    return next(named, spoken)


def of_model_call(reply: Reply, settings: Json) -> Attributes:
    asked = settings.get("model")
    found: Attributes = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": provider(reply, settings),
        "gen_ai.request.model": asked if isinstance(asked, str) else reply.model,
        "gen_ai.response.model": reply.model,
        "gen_ai.response.id": reply.id,
        "gen_ai.response.finish_reasons": reply.stop and [_FINISH.get(reply.stop, reply.stop)],
    }
    given = settings | obj(settings.get("config")) | obj(settings.get("generationConfig"))
    for name, keys in _SAMPLING.items():
        numbers = (given[key] for key in keys if type(given.get(key)) in (int, float))
        found[f"gen_ai.request.{name}"] = next(numbers, None)
    if usage := reply.usage:
        found |= {
            "gen_ai.usage.input_tokens": usage.input,
            "gen_ai.usage.output_tokens": usage.output,
            "gen_ai.usage.cache_read.input_tokens": usage.cached or None,
            "gen_ai.usage.reasoning.output_tokens": usage.reasoning or None,
            # Later conventions renamed it, and collectors know one name or the other.
            "gen_ai.usage.cache_creation.input_tokens": usage.cache_write or None,
            "gen_ai.usage.cache_write.input_tokens": usage.cache_write or None,
        }
    return found


def as_sent(prompt: Conversation, captured: bool) -> Iterator[Event]:
    """Its events, in which each result has the id of its call. Nothing mended a captured one."""
    ids = {record.seq: record.event.id for record in prompt if isinstance(record.event, ToolCall)}
    for event in (record.event for record in prompt) if captured else events_of(prompt):
        if isinstance(event, ToolResult):
            event = replace(event, id=ids.get(call_of(event) or 0, event.id))
        yield event


def of_content(seen: Iterable[Event], answer: list[Event], settings: Json) -> Attributes:
    """`answer` is a reply and its calls, or nothing."""
    given, said = _messages(seen), _messages(answer)
    system = given.pop(0)["parts"] if given and given[0]["role"] == "system" else None
    if said and isinstance(reply := answer[0], Reply):
        stop = reply.stop or ("tool_calls" if answer[1:] else "end")
        said[0]["finish_reason"] = "error" if meaning(stop).failed else _FINISH.get(stop, stop)
    found = {
        "gen_ai.system_instructions": system,
        "gen_ai.input.messages": given,
        "gen_ai.output.messages": said,
        "gen_ai.tool.definitions": [{"type": "function", **tool} for tool in tools_in(settings)],
    }
    return {name: as_json(value) for name, value in found.items() if value}


def as_json(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def result_text(result: ToolResult) -> str:
    return "\n".join(filter(None, [result.text, *map(mention, result.media)]))


def _messages(events: Iterable[Event]) -> list[Json]:
    messages: list[Json] = []
    for event in events:
        if isinstance(event, Instructions | UserTurn | Reply):
            texts = [("reasoning", getattr(event, "reasoning", None)), ("text", event.text)]
            texts += [("text", mention(media)) for media in getattr(event, "media", ())]
            parts = [{"type": kind, "content": text} for kind, text in texts if text]
            messages.append({"role": _ROLES[type(event)], "parts": parts})
        elif isinstance(event, ToolCall) and messages:
            call = {"id": event.id, "name": event.name, "arguments": event.arguments}
            messages[-1]["parts"].append({"type": "tool_call", **call})
        elif isinstance(event, ToolResult):
            result = {"type": "tool_call_response", "id": event.id, "response": result_text(event)}
            messages.append({"role": "tool", "parts": [result]})
    return messages
