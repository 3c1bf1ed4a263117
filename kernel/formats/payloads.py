"""What an SDK returns, as plain JSON data."""

import base64
import re
from collections.abc import Iterator, Mapping
from enum import Enum
from functools import cache
from typing import Any, TypeAlias

from ..errors import InvalidInput, LimitExceeded
from ..values import MAX_DEPTH

Json: TypeAlias = dict[str, Any]

_SCALARS = (str, int, float, bool, type(None))
_STANDARD_TIERS = {
    *("", "default", "standard", "auto", "on_demand"),
    *("unspecified", "traffic_type_unspecified"),
}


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
    if isinstance(value, Mapping):
        return {key: as_data(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_data(item, depth + 1) for item in value]
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, bytes | bytearray):
        return base64.b64encode(value).decode()
    if hasattr(value, "model_dump") and not isinstance(value, type):
        return as_data(_dump(value), depth + 1)
    if depth == 0 and isinstance(value, Iterator):
        return as_data(list(value))
    return value


def _dump(model: Any) -> Any:
    # Dumped as Python, not JSON: google-genai's JSON has URL-safe base64, unlike its API.
    if type(model).__module__.startswith("google."):
        return model.model_dump(by_alias=True, exclude_none=True, warnings=False)
    return model.model_dump(by_alias=True, exclude_unset=True, warnings=False)


def obj(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def objs(value: Any) -> list[Json]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def string(value: Any) -> str | None:
    return value if isinstance(value, str) else None


def kind_of(value: Any) -> str:
    """The `type` of a block or item, or "" if it has none."""
    return string(obj(value).get("type")) or ""


@cache
def _snake(key: str) -> str:
    return re.sub("[A-Z]", lambda letter: "_" + letter[0].lower(), key)


def key_in(value: Any, key: str) -> str:
    """`key` as `value` spells it: Gemini's keys come in camel or snake case."""
    return key if obj(value).get(key) is not None else _snake(key)


def get(value: Any, key: str) -> Any:
    return obj(value).get(key_in(value, key))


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
