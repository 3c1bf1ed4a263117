"""The stored shape of a wire: a provider's message with holes where the event has the content.

A hole is a string that begins with `$`; a real string that does is stored with one more.
docs/storage-format.md lists the holes. They are part of the log's format and never change meaning.
"""

from typing import Any

from ..values import copied
from .arguments import as_object, as_text
from .media import url_safe

SLOT = object()
"""Left by `fill` where a message held a call or a result, which are events of their own."""


class Hole:
    """A hole in a form that is still being drafted."""

    __slots__ = ("name",)

    def __init__(self, name: str) -> None:
        self.name = name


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
    waiting, slots = pieces[::-1], parts.count(SLOT)
    spliced = []
    for part in parts:
        if part is not SLOT:
            spliced.append(part)
            continue
        slots -= 1
        while waiting:
            spliced.append(waiting.pop())
            if slots:
                break
    return spliced + waiting[::-1]
