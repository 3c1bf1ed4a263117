"""One LangChain message as our events, and back exactly.

The first event's wire holds the message, with holes where the events have its content. The parts
that describe a tool call ride on that call, so erasing the call leaves nothing of it.
"""

import copy
from collections.abc import Hashable, Sequence
from typing import Any

from langchain_core.messages import BaseMessage, convert_to_messages
from msgspec.structs import replace

from ...events import Event, ToolCall, Wire
from ...formats.langchain import message_events
from ...formats.payloads import Json, read_arguments
from ...formats.wire import Hole, fill, stored_form
from . import state

FORMAT = "langchain"
_NEVER_CONTENT = {"$", "class", "id", "type", "role"}
_FIXED = {str, int, float, bool, type(None)}
_PIECES = {"text": "text", "thinking": "reasoning", "reasoning": "reasoning"}


def marks(event: Event) -> Json | None:
    """The event's wire data, if this adapter wrote it."""
    wire: Wire | None = getattr(event, "wire", None)
    return wire.data if wire and wire.format == FORMAT else None


def marked(event: Event, data: Json) -> Event:
    return replace(event, wire=Wire(FORMAT, data))


def neutral(message: Any) -> list[Event]:
    """The message as events with no wire. The list is empty if it has no known role."""
    try:
        known = message if isinstance(message, BaseMessage) else convert_to_messages([message])[0]
        return message_events(dict(known))
    except (ValueError, KeyError, TypeError, NotImplementedError):
        return []


def take_apart(message: Any, events: Sequence[Event]) -> list[Event]:
    """The message's `events`, with the wires that `rebuild` needs."""
    first, *calls = events
    parts: dict[str, list[Any]] = {}
    by_id = {call.id: call for call in reversed(calls) if isinstance(call, ToolCall) and call.id}
    reached = dict.fromkeys(_PIECES.values(), 0)

    def punch(form: Any, event: Event, key: str = "") -> Any:
        if key not in _NEVER_CONTENT and (hole := _hole(form, event, key, reached)):
            return Hole(hole)
        if isinstance(form, dict):
            return {name: punch(item, event, name) for name, item in form.items()}
        return [item_of(item, event) for item in form] if isinstance(form, list) else form

    def item_of(form: Any, event: Event) -> Any:
        id = form.get("id") if event is first and isinstance(form, dict) else None
        if not isinstance(id, str) or id not in by_id:
            return punch(form, event)
        parts.setdefault(id, []).append(stored_form(punch(form, by_id[id])))
        return {"$": "call", "id": id, "part": len(parts[id]) - 1}

    head = marked(first, {"message": stored_form(punch(state.encode(message), first))})
    return [head, *(marked(c, {"parts": parts.pop(getattr(c, "id", ""), [])}) for c in calls)]


def rebuild(events: Sequence[Event]) -> Any:
    first, *calls = events
    parts: dict[str | None, list[Any]] = {}
    for call in calls:
        parts.setdefault(getattr(call, "id", None), fill((marks(call) or {})["parts"], call))

    def splice(form: Any) -> Any:
        if isinstance(form, dict):
            if form.get("$") == "call":
                return parts[form["id"]][form["part"]]
            return {key: splice(item) for key, item in form.items()}
        if isinstance(form, list):
            return [splice(item) for item in form if not is_erased_call(item)]
        return form

    def is_erased_call(form: Any) -> bool:
        return isinstance(form, dict) and form.get("$") == "call" and not parts.get(form["id"])

    return state.decode(splice(fill((marks(first) or {})["message"], first)))


def id_of(message: Any) -> str | None:
    key = key_of(message)
    return key if isinstance(key, str) else None


def key_of(message: Any, *, by_id: bool = True) -> Hashable:
    """What a message is looked up by: its id, or else its text in a tuple."""
    if isinstance(message, tuple):
        return (message[1],)
    fields = message if isinstance(message, dict) else message.__dict__
    if by_id and (id := fields.get("id")) and isinstance(id, str):
        return id
    return (content if isinstance(content := fields.get("content"), str) else None,)


def same(one: Any, other: Any) -> bool:
    if type(one) is not type(other):
        return False
    try:
        if isinstance(one, dict | tuple):
            return bool(one == other)
        # Every step compares every message, and Pydantic's own `==` is slow.
        extras = one.__pydantic_extra__ == other.__pydantic_extra__
        return bool(extras and one.__dict__ == other.__dict__)
    except ValueError:  # Arrays refuse to say.
        return False


def fresh(value: Any) -> Any:
    """A deep copy, since nodes change messages in place. Several times as fast as `deepcopy`."""
    kind = type(value)
    if kind is dict:
        return {key: item if type(item) in _FIXED else fresh(item) for key, item in value.items()}
    if kind is list:
        return [item if type(item) in _FIXED else fresh(item) for item in value]
    if kind in state.PLAIN_MESSAGES and not value.__pydantic_extra__:
        made = value.__copy__()
        object.__setattr__(made, "__dict__", fresh(value.__dict__))
        return made
    return copy.deepcopy(value)


def _hole(form: Any, event: Event, key: str, reached: dict[str, int]) -> str | None:
    """The name of the hole that stands for `form`, if the event holds that value.

    `reached` says how much of the event's text and reasoning earlier holes have covered.
    """
    if not form:
        return None
    if isinstance(event, ToolCall):
        if key in ("args", "input", "arguments") and isinstance(form, dict):
            return "arguments" if form == event.arguments else None
        if key in ("args", "partial_json", "arguments") and isinstance(form, str):
            arguments, layout = read_arguments(form)
            return f"json:{layout}" if arguments == event.arguments else None
        return None
    if not isinstance(form, str):
        return "output" if key == "content" and form == getattr(event, "output", None) else None
    for field in reached:
        text = getattr(event, field, None) or ""
        if form == text:
            return field
        if _PIECES.get(key or "text") == field and text.startswith(form, start := reached[field]):
            reached[field] += len(form)
            return f"{field}:{start}:{reached[field]}"
    for number, media in enumerate(getattr(event, "media", ())):
        if form == media.data:
            return f"data:{number}"
        if form.startswith("data:") and form == f"data:{media.mime};base64,{media.data}":
            return f"dataurl:{number}"
    return None
