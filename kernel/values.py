"""Any Python value as plain JSON data, and text with its unsafe characters escaped.

docs/log.md lists the forms that values take.
"""

import base64
import dataclasses
import gc
import math
import re
from collections import deque
from collections.abc import Mapping, MappingView
from contextlib import suppress
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any
from uuid import UUID

import msgspec

from .errors import InvalidInput, KernelError, LimitExceeded

MAX_DEPTH = 200
# Python refuses to read an integer of more than 4,300 digits.
_MAX_INT_BITS = 14_000
_NOT_SCALAR = object()
_SIMPLE = {int, float, bool, type(None)}
# A value is written out in full while that makes it no more than this many times as large.
_FEW = 10
# PostgreSQL text cannot hold NUL, and UTF-8 cannot hold a lone surrogate.
UNSTORABLE = re.compile("[\0\ud800-\udfff]")
# Controls other than tab and newline, line separators, direction overrides and lone surrogates.
_UNSAFE = re.compile(
    "[\0-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
)
# Those beyond ASCII, as UTF-8.
_UNSAFE_UTF8 = re.compile(rb"\xc2[\x80-\x9f]|\xe2\x80[\xa8-\xae]|\xe2\x81[\xa6-\xa9]")


def plain(value: object, *, lenient: bool = False) -> Any:
    """A copy of `value` made of JSON types. Where there is none, `lenient` uses its `repr`.

    With `lenient`, a web of objects that would blow up when unfolded has each written only once.
    """
    if type(value) is str:
        return value
    size, whole = unfolded(value) if lenient else (0, 0)
    # Many rows that share one object unfold to less than size², and are written out in full.
    if whole > min(size**2 + 100_000, _FEW * size + 32_000_000):
        return _each_once(value, {}, 0)
    return _convert(value, lenient, set())


def unfolded(value: object) -> tuple[int, float]:
    """Two sizes in items and characters: with each shared object once, and written at every place.

    The second is infinite if cycles make it more than a few times the first. Both are 0 for a
    value in which nothing is shared.
    """
    if type(value) is str or _is_tree(value):
        return 0, 0
    # Each object is held, so that its id is not reused.
    sizes: dict[int, tuple[object, float]] = {}
    inside: set[int] = set()
    size, whole, loops = 0, 0.0, False

    def visit(item: object) -> None:
        nonlocal size, whole, loops
        key, before = id(item), whole
        if key in inside or len(inside) >= MAX_DEPTH:
            loops = True
        elif key in sizes and not loops:
            whole += sizes[key][1]
        elif loops and whole > _FEW * size + 10_000:
            whole = math.inf
        elif parts := _parts(item):
            own, nested = len(parts), []
            for part in parts.values() if isinstance(parts, dict) else parts:
                if type(part) is str:
                    own += len(part)
                elif type(part) not in _SIMPLE:
                    nested.append(part)
            size += 0 if key in sizes else own
            whole += own
            inside.add(key)
            for part in nested:
                visit(part)
            inside.remove(key)
            sizes[key] = item, whole - before

    visit(value)
    return size, whole


def copied(value: Any) -> Any:
    """A deep copy of a value that is plain already."""
    if isinstance(value, dict):
        return {key: item if type(item) is str else copied(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [copied(item) for item in value]
    return value


def too_deep() -> LimitExceeded:
    return LimitExceeded(
        f"The value is nested more than {MAX_DEPTH} deep, or contains itself. Flatten it.",
        limit=MAX_DEPTH,
    )


def is_too_deep(value: dict[Any, Any] | list[Any], most: int = MAX_DEPTH) -> bool:
    level = [value]
    for _ in range(most):
        level = [
            child
            for item in level
            for child in (item.values() if isinstance(item, dict) else item)
            if isinstance(child, dict | list)
        ]
        if not level:
            return False
    return True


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
    if (fields := _fields(value)) is not None:
        value = fields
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


def _is_tree(value: object) -> bool:
    """Whether it has no cycle, and no container twice at one depth. Every append asks."""
    level = [value]
    for _ in range(MAX_DEPTH):
        level = list(filter(gc.is_tracked, gc.get_referents(*level)))
        if not level or len(set(map(id, level))) < len(level):
            break
    return not level


def _fields(value: Any) -> dict[str, Any] | None:
    if isinstance(value, msgspec.Struct):
        return msgspec.structs.asdict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def _parts(value: Any) -> dict[Any, Any] | list[Any] | None:
    """What a container holds, found without a `repr` or `model_dump`, which would unfold it."""
    if type(value) is dict or type(value) is list:
        return value
    with suppress(Exception):
        if (fields := _fields(value)) is not None:
            return fields
        if isinstance(value, list | tuple | deque | set | frozenset | MappingView):
            return list(value)  # type: ignore[arg-type]
        if isinstance(value, Mapping):
            return dict(value.items())
        if isinstance(value, SimpleNamespace):
            return vars(value)
        if fields := getattr(type(value), "model_fields", None):
            return {name: getattr(value, name) for name in fields if not fields[name].exclude}
    return None


def _each_once(value: object, seen: dict[int, object], depth: int) -> Any:
    """As `_convert`, with "[repeated]" for an object that has been written already."""
    if id(value) in seen:
        return "[repeated]"
    if not (parts := _parts(value)):
        return _convert(value, True, set())
    # One level is left for `bytes`, which are written as a dict.
    if depth >= MAX_DEPTH - 1:
        return "[nested too deep]"
    seen[id(value)] = value
    if isinstance(parts, dict):
        return {_key(key): _each_once(part, seen, depth + 1) for key, part in parts.items()}
    return [_each_once(part, seen, depth + 1) for part in parts]


def _unstorable(value: object) -> InvalidInput:
    return InvalidInput(
        f"A {type(value).__qualname__} cannot be stored. Convert it to a dict, list, str or number."
    )


def _key(key: object) -> str:
    converted = plain(key, lenient=True)
    return converted if isinstance(converted, str) else describe(key, str)


def escape(text: str) -> str:
    """The text with whatever a terminal or a browser would act on written as a Python escape."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)


def escape_json(text: str) -> str:
    """JSON of the same value, with the unsafe characters that it held raw written as escapes."""
    return _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def escape_json_bytes(data: bytes) -> bytes:
    """As `escape_json`, without the cost of decoding. DEL stays as it is."""
    return _UNSAFE_UTF8.sub(lambda found: escape_json(found[0].decode()).encode(), data)
