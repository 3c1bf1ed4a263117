"""A call's arguments: an object in the event, and JSON text in OpenAI's formats."""

import json
import math
import re

from ..values import is_too_deep
from .payloads import Json

# Deeper arguments stay text, so that the event which holds them is within the log's limit.
_MAX_DEPTH = 150
_TOKEN = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"|[^\s{}\[\],:"]+')
_compact = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=str).encode
_spaced = json.JSONEncoder(ensure_ascii=False, default=str).encode


def read_arguments(text: str) -> tuple[Json | str, str]:
    """The object that `text` holds (else the text), and the layout that gives the text back."""
    try:
        value = json.loads(text, parse_float=_finite, parse_constant=_finite)
    except (ValueError, RecursionError):
        return text, ""
    if not isinstance(value, dict) or is_too_deep(value, _MAX_DEPTH):
        return text, ""
    if text == _compact(value):
        return value, ""
    if text == _spaced(value):
        return value, "spaced"
    layout = _TOKEN.sub(_slot, text)
    # With a repeated key the object has fewer tokens than the text.
    return value, layout if as_text(value, layout) == text else text


def as_text(arguments: Json | str, layout: str = "") -> str:
    if isinstance(arguments, str):
        return arguments
    if not layout:
        return _compact(arguments)
    if layout == "spaced":
        return _spaced(arguments)
    values = iter(_TOKEN.findall(_compact(arguments)))

    def spell(slot: re.Match[str]) -> str:
        value = next(values, "null")
        if slot[0] == "~":
            return json.dumps(json.loads(value))
        return value if slot[0] == "%" else slot[0]

    return _TOKEN.sub(spell, layout)


def as_object(arguments: Json | str) -> Json:
    """The arguments for a format that takes only objects."""
    if isinstance(arguments, dict):
        return arguments
    return {"raw_arguments": arguments} if arguments.strip() else {}


def cut_short(arguments: Json | str) -> str:
    """Arguments that an SDK completed by guesswork, as text that no tool can be run with."""
    return as_text(arguments).removesuffix("}")


def _slot(token: re.Match[str]) -> str:
    try:
        value = json.loads(token[0])
    except ValueError:
        return token[0]
    if token[0] == _compact(value):
        return "%"
    return "~" if token[0] == json.dumps(value) else token[0]


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(text)
    return number
