"""What an SDK returns as plain JSON data, and ways to read data whose shape is not certain."""

import base64
import json
import math
import re
from collections.abc import Iterator, Mapping
from enum import Enum
from typing import Any, TypeAlias

from ..errors import InvalidInput, LimitExceeded
from ..values import MAX_DEPTH, is_too_deep

Json: TypeAlias = dict[str, Any]

_SCALARS = {str, int, float, bool, type(None)}
_STANDARD_TIERS = {
    *("", "default", "standard", "auto", "on_demand"),
    *("unspecified", "traffic_type_unspecified"),
}
# Deeper arguments stay text, so that the event which holds them is within the log's limit.
_MAX_DEPTH = 150
_TOKEN = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"|[^\s{}\[\],:"]+')
_compact = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=str).encode
_spaced = json.JSONEncoder(ensure_ascii=False, default=str).encode


class _TooDeep(LimitExceeded, InvalidInput):
    """Over the log's limit, and for an importer one more entry that cannot be read."""


def as_data(value: Any, depth: int = 0) -> Any:
    """A copy of `value` in which SDK objects, wherever they sit, have become dicts."""
    if type(value) in _SCALARS:
        return value
    if depth > MAX_DEPTH:
        raise _TooDeep(
            f"The payload is nested more than {MAX_DEPTH} deep, or contains itself. "
            "Flatten it, then record it again.",
            limit=MAX_DEPTH,
        )
    if isinstance(value, (dict, Mapping)):
        return {key: as_data(item, depth + 1) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [as_data(item, depth + 1) for item in value]
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, bytes | bytearray):
        return base64.b64encode(value).decode()
    if hasattr(value, "model_dump") and not isinstance(value, type):
        # Dumped as Python, not JSON: google-genai's JSON has URL-safe base64, unlike its API.
        omit = "exclude_none" if type(value).__module__.startswith("google.") else "exclude_unset"
        return as_data(value.model_dump(by_alias=True, warnings=False, **{omit: True}), depth + 1)
    if depth == 0 and isinstance(value, Iterator):
        return as_data(list(value))
    return value


def encodable(value: Any) -> Any:
    """With U+FFFD in place of each lone surrogate, which UTF-8 cannot hold."""
    if isinstance(value, str):
        return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if isinstance(value, dict):
        return {encodable(key): encodable(item) for key, item in value.items()}
    return [encodable(item) for item in value] if isinstance(value, list) else value


def obj(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def objs(value: Any) -> list[Json]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def string(value: Any) -> str | None:
    return value if isinstance(value, str) else None


def kind_of(value: Any) -> str:
    """The `type` of a block or item, or "" if it has none."""
    kind = value.get("type") if isinstance(value, dict) else None
    return kind if isinstance(kind, str) else ""


def as_blocks(content: Any) -> list[Any]:
    """A message's content as a list, whether it is one or plain text."""
    if isinstance(content, list):
        return content
    return [{"type": "text", "text": content}] if content else []


def count(usage: Any, *path: str) -> int | None:
    """The count at `path`, or None if what is there is no count."""
    for key in path:
        usage = obj(usage).get(key)
    if isinstance(usage, str) and usage.isdecimal():
        usage = float(usage)
    return int(usage) if type(usage) in (int, float) and 0 <= usage < 2**53 else None


def tokens(usage: Any, *path: str) -> int:
    """A count that providers leave out when it is 0."""
    return count(usage, *path) or 0


def lacks(usage: Any, *keys: str) -> bool:
    return any(count(usage, key) is None for key in keys)


def tier(*names: Any) -> str | None:
    """The service tier by a provider's words for it. None for the standard one."""
    words = (name.lower().removeprefix("on_demand_") for name in names if string(name))
    return "+".join(word for word in words if word not in _STANDARD_TIERS) or None


def units(**counts: int) -> dict[str, int] | None:
    return {name: used for name, used in counts.items() if used} or None


def without(value: Json, *keys: str) -> Json:
    return {key: item for key, item in value.items() if key not in keys}


def without_nulls(value: Json) -> Json:
    return {key: item for key, item in value.items() if item is not None}


def unreadable(format: str, cause: str) -> InvalidInput:
    return InvalidInput(
        f"This is not a valid {format} payload: {cause}. Correct it, or name its real format."
    )


def read_arguments(text: str) -> tuple[Json | str, str]:
    """A call's arguments from their JSON text, and the layout that gives the text back.

    They stay text unless they are an object. A layout is "" for compact JSON, "spaced", or the
    text with `%` for each token (`~` if it was escaped to ASCII).
    """
    try:
        value = _decode(text)
    except (ValueError, RecursionError):
        return text, ""
    may_be_deep = len(text) > 2 * _MAX_DEPTH
    if not isinstance(value, dict) or (may_be_deep and is_too_deep(value, _MAX_DEPTH)):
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


_decode = json.JSONDecoder(parse_float=_finite, parse_constant=_finite).decode
