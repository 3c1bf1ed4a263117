"""An event's wire: the provider's message, with holes where the event has the content.

A hole is a string that begins with `$`; a real string that does is stored with one more.
docs/storage-format.md lists the holes. They are part of the log's format and never change meaning.
A `Draft` takes a message apart, `fill` puts it together again, and `map_text` and
`without_reasoning` change an event so that its wire still fits.
"""

from collections.abc import Callable
from itertools import islice
from typing import Any, Literal, TypeAlias, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from ..events import Event, Instructions, Media, Reply, ToolCall, ToolResult, UserTurn, Wire
from ..values import copied
from .payloads import (
    Json,
    as_object,
    as_text,
    kind_of,
    obj,
    read_arguments,
    string,
    unreadable,
    without,
)

E = TypeVar("E", bound=Event)
Kind: TypeAlias = Literal["image", "audio", "video", "document"]
PartReader: TypeAlias = Callable[["Draft", Any, str], Any]

THINKING = ("thinking", "redacted_thinking")
FUNCTION_CALLS = ("function_call", "custom_tool_call")
_KINDS: dict[str, Kind] = {"image": "image", "audio": "audio", "video": "video"}
_READABLE = {"text", "reasoning", "arguments", "output", "error", "traceback"}
_READABLE |= {"tags", "data", "detail", "value", "comment"}
_OPAQUE = {"type", "role", "id", "call_id", "tool_use_id", "tool_call_id", "file_id"}
_OPAQUE |= {"signature", "thoughtSignature", "thought_signature"}
_OPAQUE |= {"encrypted_content", "encrypted_index", "encrypted_stdout"}

SLOT = object()
"""Left by `fill` where a message held a call or a result, which are events of their own."""


class Hole(Struct, eq=False):
    """A hole in a form that is still being drafted."""

    name: str


def stored_form(form: Any) -> Any:
    """A drafted form as the JSON that is stored."""
    if isinstance(form, str):
        return "$" + form if form.startswith("$") else form
    if isinstance(form, dict):
        return {key: stored_form(value) for key, value in form.items()}
    if isinstance(form, list):
        return [stored_form(value) for value in form]
    return "$" + form.name if isinstance(form, Hole) else form


def fill(form: Any, event: Any, id: str | None = None, name: str | None = None) -> Any:
    """A fresh copy of a stored form, with the event's content and this `id` and `name` in it."""
    if type(form) is str:
        if form[:1] != "$":
            return form
        if form == "$id":
            return id
        return name if form == "$name" else _content(form[1:], event)
    if type(form) is dict:
        return {key: fill(value, event, id, name) for key, value in form.items()}
    if type(form) is list:
        return [fill(value, event, id, name) for value in form]
    return form


def _content(hole: str, event: Any) -> Any:
    kind, _, detail = hole.partition(":")
    match kind:
        case "text" | "reasoning":
            text = getattr(event, kind) or ""
            return text[slice(*map(int, detail.split(":")))] if detail else text
        case "json":
            return as_text(event.arguments, detail)
        case "arguments":
            return copied(as_object(event.arguments))
        case "output":
            return copied(event.output)
        case "call" | "result":
            return SLOT
        case "data" | "urlsafe" | "dataurl" | "url":
            media = event.media[int(detail)]
            if kind == "dataurl":
                return f"data:{media.mime};base64,{media.data}"
            return url_safe(media.data) if kind == "urlsafe" else getattr(media, kind)
    return hole


def splice(parts: list[Any], pieces: list[Any]) -> list[Any]:
    """`parts` with `pieces` in its slots. Spare pieces follow the last slot, or come last."""
    waiting, slots = iter(pieces), parts.count(SLOT)
    spliced: list[Any] = []
    for part in parts:
        if part is SLOT:
            slots -= 1
            spliced += islice(waiting, 1 if slots else None)
        else:
            spliced.append(part)
    return [*spliced, *waiting]


class Draft:
    """Collects the content of one event. Each method returns the hole to put in its place.

    A value of the wrong type is returned as it is, and so stays in the wire. The methods that make
    an event take the message with its holes, called its `form`, and `marks`: other keys for the
    wire's data, which are stored unless they are empty.
    """

    def __init__(self, format: str) -> None:
        self.format = format
        self.calls: list[ToolCall] = []
        self._pieces: dict[str, list[tuple[Hole, str, str]]] = {"text": [], "reasoning": []}
        self._media: list[Media] = []
        self._private: list[str] = []

    def text(self, value: Any, gap: str = "\n") -> Any:
        """A piece of the text, set off from the piece before it by `gap`."""
        return self._piece("text", value, gap)

    def reasoning(self, value: Any) -> Any:
        return self._piece("reasoning", value, "\n\n")

    def content(self, value: Any, read: PartReader, gap: str = "\n", key: str = "content") -> Any:
        """What a message has under `key`: text, or a list of parts, which are each `read`."""
        if isinstance(value, list):
            return [read(self, part, gap) for part in value]
        if not isinstance(value, str):
            raise unreadable(self.format, f'"{key}" is {type(value).__name__}, not text or a list')
        return self.text(value, gap)

    def with_content(
        self, message: Json, read: PartReader, gap: str = "\n", key: str = "content"
    ) -> Json:
        """A copy of the message with holes in its content, which OpenAI's formats may leave out."""
        if message.get(key) is None:
            return dict(message)
        return {**message, key: self.content(message[key], read, gap, key)}

    def thoughts(self, parts: list[Any]) -> list[Any]:
        """Parts whose text is reasoning."""
        return [{**p, "text": self.reasoning(p["text"])} if "text" in obj(p) else p for p in parts]

    def _piece(self, field: str, value: Any, gap: str) -> Any:
        if not isinstance(value, str) or not value:
            return value
        pieces = self._pieces[field]
        pieces.append((hole := Hole(field), gap if pieces else "", value))
        return hole

    def data(self, kind: Kind | None, value: Any, mime: Any = None, name: Any = None) -> Any:
        """An attachment given as base64."""
        if not isinstance(value, str):
            return value
        data = standard(value)
        if data != value and url_safe(data) != value:
            data = value
        media = Media(kind or kind_for(string(mime)), string(mime), data, name=string(name))
        return self.attach(media, "data" if data == value else "urlsafe")

    def url(self, kind: Kind | None, value: Any, mime: Any = None, name: Any = None) -> Any:
        """An attachment given as a URL, which may be a `data:` one."""
        if not isinstance(value, str):
            return value
        head, found, data = value.partition(";base64,")
        if found and head.startswith("data:"):
            media = Media(kind or kind_for(head[5:]), head[5:], data, name=string(name))
            return self.attach(media, "dataurl")
        kind = kind or kind_for(string(mime))
        return self.attach(Media(kind, string(mime), url=value, name=string(name)), "url")

    def file(self, value: Json) -> Json:
        """A file as both of OpenAI's formats give it: by data, by URL or by id."""
        name, data = value.get("filename"), string(value.get("file_data"))
        if data:
            read = self.url if data.startswith("data:") else self.data
            return {**value, "file_data": read(None, data, name=name)}
        if value.get("file_url"):
            return {**value, "file_url": self.url("document", value["file_url"], name=name)}
        self.attach(Media("document", name=string(name)))
        return value

    def attach(self, media: Media, spelling: str = "data") -> Hole:
        self._media.append(media)
        return Hole(f"{spelling}:{len(self._media) - 1}")

    def private(self, kind: str) -> None:
        """Note a kind of block that no other format can take."""
        if (kind := kind or "unknown") not in self._private:
            self._private.append(kind)

    def other(self, part: Any, gap: str = "\n") -> Any:
        """A part that its reader does not know: bare text, or a new type, kept for its provider."""
        if isinstance(part, str):
            return self.text(part, gap)
        kind = kind_of(part)
        if not kind and string(obj(part).get("text")):
            return {**part, "text": self.text(part["text"], gap)}
        held = any(without(part, "type").values()) if isinstance(part, dict) else part
        if held and kind in ("", "text", "input_text", "output_text"):
            found = ", ".join(map(str, obj(part))) or type(part).__name__
            raise unreadable(self.format, f"a part of the content cannot be read ({found:.60})")
        self.private(kind)
        return part

    def call(self, form: Any, name: Any, arguments: Json | str, id: Any) -> Hole:
        wire = Wire(self.format, {"form": stored_form(form)})
        self.calls.append(ToolCall(string(name) or "", arguments, identifier(id), wire=wire))
        return Hole("call")

    def instructions(self, form: Any, *, inline: bool = True, **marks: Any) -> Instructions:
        return Instructions(self._joined("text"), inline, self._wire(form, marks))

    def user(self, form: Any, **marks: Any) -> UserTurn:
        text = self._joined("text")
        return UserTurn(text, media=tuple(self._media), wire=self._wire(form, marks))

    def results_and_user(
        self,
        message: Json,
        key: str,
        envelope: Json,
        result: Callable[[Any, Json], Event | None],
        other: PartReader,
    ) -> list[Event]:
        """The results among a user message's parts, under `key`, then a turn with the rest.

        `result` reads a part if it is one. The first keeps the message's `envelope`, and each
        later one is marked as joining it. `other` reads any other part.
        """
        events: list[Event] = []
        parts: list[Any] = []
        for part in message[key]:
            if event := result(part, {"joins": True} if events else {"message": envelope}):
                events.append(event)
            parts.append(Hole("result") if event else other(self, part, "\n"))
        if not events or len(parts) > len(events):
            events.append(self.user({**message, key: parts}))
        return events

    def reply(self, form: Any, marks: Json | None = None, **facts: Any) -> list[Reply | ToolCall]:
        """The reply and its calls. `facts` are what a response says: model, usage and stop."""
        text, reasoning = self._joined("text"), self._joined("reasoning") or None
        wire = self._wire(form, marks or {})
        return [Reply(text, reasoning, media=tuple(self._media), wire=wire, **facts), *self.calls]

    def response(self, form: Any, response: Json, marks: Json, **facts: Any) -> list[Event]:
        """`reply`, with the id and the model that the response names."""
        id, model = string(response.get("id")) or None, string(response.get("model"))
        return [*self.reply(form, marks, id=id, model=model, **facts)]

    def stop(self, stop: str) -> str:
        """The stop of a response, for providers that may say "end" although it has calls."""
        return "tool_calls" if stop == "end" and self.calls else stop

    def result(self, form: Any, marks: Json | None = None, **fields: Any) -> ToolResult:
        """A result whose output, or with `failed` whose error, is the collected text."""
        text = self._joined("text")
        if fields.pop("failed", False):
            fields["error"] = text
        elif "error" not in fields:
            fields.setdefault("output", text)
        return ToolResult(media=tuple(self._media), wire=self._wire(form, marks or {}), **fields)

    def _joined(self, field: str) -> str:
        pieces, text = self._pieces[field], ""
        for hole, gap, value in pieces:
            text += gap + value
            if len(pieces) > 1:
                hole.name = f"{field}:{len(text) - len(value)}:{len(text)}"
        return text

    def _wire(self, form: Any, marks: Json) -> Wire:
        data = {"form": stored_form(form)}
        for name, mark in (*marks.items(), ("private", self._private)):
            if mark:
                data[name] = stored_form(mark)
        return Wire(self.format, data)


def kind_for(mime: str | None) -> Kind:
    return _KINDS.get((mime or "").partition("/")[0], "document")


def standard(data: str) -> str:
    """Base64 in the standard alphabet."""
    return data.replace("-", "+").replace("_", "/")


def url_safe(data: str) -> str:
    return data.replace("+", "-").replace("/", "_")


def identifier(value: Any) -> str | None:
    """A call id. Some compatible servers send numbers."""
    return str(value) if isinstance(value, (str, int)) and value != "" else None


def holed(value: Json, **keys: str) -> Json:
    """`value` with the hole of each given name in place of the string under its key."""
    return value | {key: Hole(name) for name, key in keys.items() if string(value.get(key))}


def with_arguments(value: Json, key: str) -> tuple[Json, Json | str]:
    """`value` with a hole for the arguments under `key`, and those arguments."""
    given = value.get(key)
    if isinstance(given, dict):
        return {**value, key: Hole("arguments")}, given
    if isinstance(given, str):
        arguments, layout = read_arguments(given)
        return {**value, key: Hole(f"json:{layout}" if layout else "json")}, arguments
    return value, {} if given is None else str(given)


def map_text(event: E, fn: Callable[[str], str]) -> E:
    """`event` with `fn` applied to all its readable text, the wire's included.

    Signatures, ids, names and media stay as they are. If nothing changes, `event` is returned.
    """
    changes = {
        field: new
        for field in event.__struct_fields__
        if field in _READABLE and (new := _map_strings(old := getattr(event, field), fn)) != old
    }
    changed = replace(event, **changes) if changes else event
    wire: Wire | None = getattr(event, "wire", None)
    if wire is None:
        return changed
    holes: dict[str, str] = {}
    for field in ("text", "reasoning"):
        old, new = (getattr(one, field, None) if changes else None for one in (event, changed))
        if old != new:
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
    """The holes for pieces of `old`, moved to `new`. If a change spans two, the first gets all."""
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
    """A stored form with `fn` applied to its readable strings, and these `holes` renamed."""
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
