"""Changed copies of events whose wire still fits them."""

from collections.abc import Callable
from typing import Any, TypeVar

from msgspec.structs import replace

from ..events import Event, Reply, ToolCall, Wire
from .anthropic import THINKING
from .payloads import Json, kind_of, obj, without
from .responses import FUNCTION_CALLS
from .template import stored_form

E = TypeVar("E", bound=Event)

_READABLE = (
    "text",
    "reasoning",
    "arguments",
    "output",
    "error",
    "traceback",
    "tags",
    "data",
    "detail",
    "value",
    "comment",
)
_OPAQUE = frozenset(
    {"type", "role", "id", "call_id", "tool_use_id", "tool_call_id", "file_id", "signature"}
    | {"thoughtSignature", "thought_signature"}
    | {"encrypted_content", "encrypted_index", "encrypted_stdout"}
)


def map_text(event: E, fn: Callable[[str], str]) -> E:
    """`event` with `fn` applied to all its readable text, the wire's included.

    Signatures, ids, names and media stay as they are. If nothing changes, `event` is returned.
    """
    changes = {
        field: new
        for field in _READABLE
        if field in event.__struct_fields__
        and (new := _map_strings(old := getattr(event, field), fn)) != old
    }
    changed = replace(event, **changes) if changes else event
    wire: Wire | None = getattr(event, "wire", None)
    if wire is None:
        return changed
    holes: dict[str, str] = {}
    for field in ("text", "reasoning"):
        if changes and (old := getattr(event, field, None)) != (
            new := getattr(changed, field, None)
        ):
            holes |= _moved(field, _holes(wire.data, f"${field}:"), old or "", new or "", fn)
    if "arguments" in changes:
        # A layout can hold a piece of the old text.
        holes |= dict.fromkeys(_holes(wire.data, "$json:"), "$json")
    data = _mapped_wire(wire.data, fn, holes)
    if "reasoning" in changes and isinstance(data, dict):
        data["altered"] = True
    return changed if data == wire.data else replace(changed, wire=Wire(wire.format, data))


def _map_strings(value: Any, fn: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return fn(value)
    if isinstance(value, dict):
        return {_map_strings(key, fn): _map_strings(item, fn) for key, item in value.items()}
    return [_map_strings(item, fn) for item in value] if isinstance(value, list) else value


def _holes(form: Any, prefix: str) -> list[str]:
    if isinstance(form, dict | list):
        inner = form.values() if isinstance(form, dict) else form
        return [hole for value in inner for hole in _holes(value, prefix)]
    return [form] if isinstance(form, str) and form.startswith(prefix) else []


def _moved(
    field: str, holes: list[str], old: str, new: str, fn: Callable[[str], str]
) -> dict[str, str]:
    """Where each piece of `old` is in `new`. A change that straddles two joins all in the first."""
    spans = sorted((int(hole.split(":")[1]), int(hole.split(":")[2]), hole) for hole in holes)
    moved, rebuilt, at = {}, "", 0
    for start, end, hole in spans:
        rebuilt += old[at:start]
        piece, at = fn(old[start:end]), end
        moved[hole] = f"${field}:{len(rebuilt)}:{len(rebuilt) + len(piece)}"
        rebuilt += piece
    if rebuilt == new:
        return moved
    return {hole: "" if n else f"${field}" for n, (_, _, hole) in enumerate(spans)}


def _mapped_wire(form: Any, fn: Callable[[str], str], holes: dict[str, str]) -> Any:
    if isinstance(form, str):
        if form.startswith("$") and not form.startswith("$$"):
            return holes.get(form, form)
        return stored_form(fn(form.removeprefix("$")))
    if isinstance(form, list):
        return [_mapped_wire(value, fn, holes) for value in form]
    if not isinstance(form, dict):
        return form
    binary = kind_of(form) in ("redacted_thinking", "base64", "reasoning.encrypted")
    return {
        key: value
        if isinstance(value, str) and (key in _OPAQUE or (binary and key == "data"))
        else _mapped_wire(value, fn, holes)
        for key, value in form.items()
    }


def unseen_text(event: Event) -> str:
    """The readable text that only the wire holds: server tools, citations, unknown blocks."""
    data = obj(wire.data) if (wire := getattr(event, "wire", None)) else {}
    found: list[str] = []

    def keep(text: str) -> str:
        found.append(text)
        return text

    _mapped_wire(data.get("form"), keep, {})
    return "\n".join(filter(None, found))


def without_reasoning(event: E) -> E:
    """`event` without its reasoning, in a state that its provider still takes.

    Gemini's signatures stay: it needs them on calls, and binds them to nothing before them.
    """
    if not isinstance(event, Reply | ToolCall):
        return event
    changes: Json = {"reasoning": None} if isinstance(event, Reply) and event.reasoning else {}
    if event.wire and "form" in (data := obj(event.wire.data)):
        form = _unreasoned(event.wire.format, data["form"])
        if form != data["form"]:
            private = [kind for kind in data.get("private", ()) if kind != "reasoning"]
            data = {**data, "form": form, "private": private, "unreasoned": True}
            changes["wire"] = Wire(event.wire.format, data)
    return replace(event, **changes) if changes else event


def _unreasoned(format: str, form: Any) -> Any:
    match format, form:
        case "openai", dict():
            form = without(form, "reasoning", "reasoning_content", "reasoning_details")
            if isinstance(parts := form.get("content"), list):
                form["content"] = [part for part in parts if not _holes(part, "$reasoning")]
            return {key: value for key, value in form.items() if not _holes(value, "$reasoning")}
        case "openai-responses", list():
            return [item for item in form if kind_of(item) != "reasoning"]
        case "openai-responses", dict() if kind_of(form) in FUNCTION_CALLS:
            return without(form, "id")
        case "anthropic", {"content": list(blocks)}:
            return {**form, "content": [b for b in blocks if kind_of(b) not in THINKING]}
        case "gemini", {"parts": list(parts)}:
            return {**form, "parts": [part for part in parts if not obj(part).get("thought")]}
    return form
