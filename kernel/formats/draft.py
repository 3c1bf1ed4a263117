"""Taking one message apart: its content goes to an event, and holes are left where it was."""

from collections.abc import Callable
from typing import Any

from ..events import Event, Instructions, Media, Reply, ToolCall, ToolResult, UserTurn, Wire
from .arguments import read_arguments
from .media import Kind, kind_for, standard, url_safe
from .payloads import Json, kind_of, obj, string, unreadable, without
from .template import Hole, stored_form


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
        """A part that its reader does not know. A new type is kept for its provider."""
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
        other: Callable[["Draft", Any], Any],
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
            parts.append(Hole("result") if event else other(self, part))
        if not events or len(parts) > len(events):
            events.append(self.user({**message, key: parts}))
        return events

    def reply(self, form: Any, marks: Json | None = None, **facts: Any) -> list[Reply | ToolCall]:
        """The reply and its calls. `facts` are what a response says: model, usage and stop."""
        text, reasoning = self._joined("text"), self._joined("reasoning") or None
        wire = self._wire(form, marks or {})
        return [Reply(text, reasoning, media=tuple(self._media), wire=wire, **facts), *self.calls]

    def result(self, form: Any, marks: Json | None = None, **fields: Any) -> ToolResult:
        """A result whose output, or with `failed` whose error, is the collected text."""
        text = self._joined("text")
        if fields.pop("failed", False):
            fields["error"] = text
        elif "error" not in fields:
            fields.setdefault("output", text)
        return ToolResult(media=tuple(self._media), wire=self._wire(form, marks or {}), **fields)

    def _joined(self, field: str) -> str:
        pieces, end = self._pieces[field], 0
        if len(pieces) > 1:
            for hole, gap, value in pieces:
                start, end = end + len(gap), end + len(gap) + len(value)
                hole.name = f"{field}:{start}:{end}"
        return "".join(gap + value for _, gap, value in pieces)

    def _wire(self, form: Any, marks: Json) -> Wire:
        marks = {**marks, "private": self._private}
        return Wire(
            self.format, stored_form({"form": form, **{k: v for k, v in marks.items() if v}})
        )


def identifier(value: Any) -> str | None:
    """A call id. Some compatible servers send numbers."""
    return str(value) if isinstance(value, str | int) and value != "" else None


def holed(value: Json, **keys: str) -> Json:
    """`value` with the hole of each given name in place of the string under its key."""
    holes = {key: Hole(name) for name, key in keys.items() if string(value.get(key))}
    return {**value, **holes}


def with_arguments(value: Json, key: str) -> tuple[Json, Json | str]:
    """`value` with a hole for the arguments under `key`, and those arguments."""
    given = value.get(key)
    if isinstance(given, dict):
        return {**value, key: Hole("arguments")}, given
    if isinstance(given, str):
        arguments, layout = read_arguments(given)
        return {**value, key: Hole(f"json:{layout}" if layout else "json")}, arguments
    return value, {} if given is None else str(given)
