"""Any Python value as plain JSON data, in the forms that docs/log.md lists."""

import base64
import dataclasses
import math
from collections import deque
from collections.abc import Mapping, MappingView
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from typing import Any
from uuid import UUID

import msgspec

from .errors import InvalidInput, KernelError, LimitExceeded

MAX_DEPTH = 200
# Python refuses to read an integer of more than 4,300 digits.
_MAX_INT_BITS = 14_000
_NOT_SCALAR = object()


def plain(value: object, *, lenient: bool = False) -> Any:
    """A copy of `value` made of JSON types. Where there is none, `lenient` uses its `repr`."""
    return _convert(value, lenient, set())


def copied(value: Any) -> Any:
    """A deep copy of a value that is plain already."""
    if isinstance(value, dict):
        return {key: item if type(item) is str else copied(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [copied(item) for item in value]
    return value


def too_deep() -> LimitExceeded:
    return LimitExceeded(
        f"The value is nested more than {MAX_DEPTH} deep, or contains itself. Flatten it.",
        limit=MAX_DEPTH,
    )


def check_depth(value: object) -> None:
    level = [value]
    for _ in range(MAX_DEPTH):
        level = [
            child
            for item in level
            for child in (item.values() if isinstance(item, dict) else item)  # type: ignore[attr-defined]
            if isinstance(child, dict | list)
        ]
        if not level:
            return
    raise too_deep()


def describe(value: object, show: Any = repr) -> str:
    """`repr` or `str`, even of an object whose own raises."""
    try:
        return str(show(value))
    except Exception:
        return f"<{type(value).__qualname__}>"


def _convert(value: Any, lenient: bool, inside: set[int]) -> Any:
    entered = False
    try:
        while isinstance(value, Enum):
            value = value.value
        if (scalar := _scalar(value)) is not _NOT_SCALAR:
            return scalar
        if id(value) in inside or len(inside) >= MAX_DEPTH:
            if lenient:
                return "[nested too deep]"
            raise too_deep()
        inside.add(id(value))
        entered = True
        return _container(value, lenient, inside)
    except Exception as error:
        # Even asking for its type may run an object's own code, as it does for a proxy.
        if lenient:
            return describe(value)
        if isinstance(error, KernelError):
            raise
        raise _unstorable(value) from error
    finally:
        if entered:
            inside.discard(id(value))


def _scalar(value: Any) -> Any:
    match value:
        case None | bool():
            return value
        case str():
            return str.__str__(value)
        case int():
            return int(value) if value.bit_length() <= _MAX_INT_BITS else hex(value)
        case float() if math.isfinite(value):
            return float(value)
        case float():
            return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
        case date() | time():
            return value.isoformat()
        case timedelta():
            return msgspec.to_builtins(timedelta(value.days, value.seconds, value.microseconds))
        case Decimal() | UUID() | PurePath():
            return str(value)
        case bytes() | bytearray() | memoryview():
            return {"base64": base64.b64encode(value).decode()}
    return _NOT_SCALAR


def _container(value: Any, lenient: bool, inside: set[int]) -> Any:
    if isinstance(value, msgspec.Struct):
        value = msgspec.structs.asdict(value)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif isinstance(value, set | frozenset):
        value = sorted(value, key=repr)
    elif hasattr(type(value), "model_dump"):
        return _convert(value.model_dump(), lenient, inside)
    elif hasattr(type(value), "tolist"):
        return _convert(value.tolist(), lenient, inside)
    if isinstance(value, Mapping):
        copy = {_key(key): _convert(item, lenient, inside) for key, item in value.items()}
        if len(copy) < len(value):
            raise InvalidInput("Two keys of a dict are the same once written as text. Rename one.")
        return copy
    if isinstance(value, list | tuple | deque | MappingView):
        return [_convert(item, lenient, inside) for item in value]  # type: ignore[union-attr]
    raise _unstorable(value)


def _unstorable(value: object) -> InvalidInput:
    return InvalidInput(
        f"A {type(value).__qualname__} cannot be stored. Convert it to a dict, list, str or number."
    )


def _key(key: object) -> str:
    converted = plain(key, lenient=True)
    return converted if isinstance(converted, str) else describe(key, str)
