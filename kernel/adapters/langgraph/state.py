"""A graph's values as readable JSON, where redaction can reach them, and back.

What JSON lacks is an object with its kind under "$". Reading one imports nothing and calls no
function that the log names.
"""

import base64
import dataclasses
import math
import sys
import warnings
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from enum import Enum
from functools import cache
from itertools import groupby
from typing import Any
from weakref import WeakValueDictionary

import ormsgpack
from langchain_core import messages as lc
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.types import Send
from pydantic import BaseModel, SecretStr

from ...errors import InvalidInput
from ...formats.payloads import Json
from . import internals

Refer = Callable[[list[Any]], Json]
Resolve = Callable[[Json], list[Any]]

# Dates, UUIDs, paths and the like are left to LangGraph, with its list of harmless types.
SERDE = JsonPlusSerializer(allowed_msgpack_modules=[SecretStr])

PLAIN_MESSAGES: set[type[BaseModel]] = {
    lc.HumanMessage,
    lc.AIMessage,
    lc.SystemMessage,
    lc.ToolMessage,
}

_MESSAGES = {kind.__name__: kind for kind in PLAIN_MESSAGES}
_COLLECTIONS: dict[str, Any] = {kind.__name__: kind for kind in (tuple, set, frozenset, deque)}
# A class that was defined inside a function can be found in no other way.
_written: WeakValueDictionary[str, type] = WeakValueDictionary()


def is_message(value: object, name: str) -> bool:
    """Whether this is a message, in a channel or under a key of this `name`."""
    if type(value) in PLAIN_MESSAGES:
        return True
    if isinstance(value, lc.BaseMessage):
        return not isinstance(value, lc.RemoveMessage)
    if isinstance(value, dict):
        spoken = "content" in value and ("role" in value or "type" in value)
        return spoken and (name == "messages" or ("role" in value and "id" in value))
    pair = name == "messages" and type(value) is tuple and len(value) == 2
    return pair and all(isinstance(part, str) for part in value)  # type: ignore[attr-defined]


def encode(value: Any, refer: Refer | None = None, name: str = "") -> Any:
    """`value` as JSON. `refer` stores any messages in it, and gives a reference to them."""
    if refer and is_message(value, name):
        return {"$": "message", **refer([value])}
    match value:
        case Enum():
            return _object(value, {"value": value.value}, None)
        case None | bool() | int() | str():
            return value
        case float():
            return value if math.isfinite(value) else {"$": "float", "value": repr(value)}
        case list():
            return _items(value, refer, name)
        case dict() if "$" not in value and all(type(key) is str for key in value):
            return {key: encode(item, refer, key) for key, item in value.items()}
        case dict():
            pairs = [[encode(key), encode(item, refer)] for key, item in value.items()]
            return {"$": "dict", "items": pairs}
        case bytes():
            return {"$": "bytes", "base64": base64.b64encode(value).decode()}
        case Send():
            return {"$": "send", "items": encode([value.node, value.arg, value.timeout], refer)}
        case BaseException():
            return repr(value)
    if (fields := _fields(value)) is not None:
        return _object(value, fields, refer)
    for kind, collection in _COLLECTIONS.items():
        if isinstance(value, collection):
            return {"$": kind, "items": _items(list(value), refer, name)}
    return _by_langgraph(value)


def decode(data: Any, resolve: Resolve | None = None) -> Any:
    if type(data) is list:
        items = []
        for item in data:
            if resolve and type(item) is dict and item.get("$") == "messages":
                items += resolve(item)
            else:
                items.append(decode(item, resolve))
        return items
    if type(data) is not dict:
        return data
    match data.get("$"):
        case None:
            return {key: decode(item, resolve) for key, item in data.items()}
        case "message" if resolve:
            return next(iter(resolve(data)), None)
        case "object":
            return _instance(data["class"], decode(data["fields"], resolve))
        case "float":
            return float(data["value"])
        case "dict":
            return dict(decode(data["items"], resolve))
        case "bytes":
            return base64.b64decode(data["base64"])
        case "send":
            node, arg, timeout = decode(data["items"], resolve)
            return Send(node, arg, timeout=timeout)
        case "bytearray":
            return bytearray(decode(data["value"]))
        case "msgpack":
            return SERDE.loads_typed(("msgpack", _packed(data["value"])))
        case "ext":
            return ormsgpack.Ext(data["code"], _packed(data["value"]))
        case kind if kind in _COLLECTIONS:
            return _COLLECTIONS[kind](decode(data["items"], resolve))
    raise InvalidInput(f"This version cannot read stored state of kind {data['$']!r}. Upgrade.")


def _items(items: list[Any], refer: Refer | None, name: str) -> list[Any]:
    encoded = []
    for spoken, run in groupby(items, lambda item: refer and is_message(item, name)):
        if refer and spoken:
            encoded.append({"$": "messages", **refer(list(run))})
        else:
            encoded += [encode(item, refer) for item in run]
    return encoded


def _fields(value: Any) -> Mapping[str, Any] | None:
    if type(value) in PLAIN_MESSAGES:
        return {
            name: item
            for name, item in value
            if name not in (known := type(value).model_fields)
            or name == "content"
            or not _is_default(item, known[name].default)
        }
    if isinstance(value, BaseModel):
        excluded = {name for name, field in type(value).model_fields.items() if field.exclude}
        return {name: item for name, item in value if name not in excluded}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        # No constructor will run, so what __post_init__ added is kept too, where it can be.
        for name in getattr(value, "__dict__", {}).keys() - fields.keys():
            with suppress(InvalidInput):
                encode(added := getattr(value, name))
                fields[name] = added
        return fields
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        if internals.is_transcript(value):
            raise InvalidInput(
                "KernelSaver does not support TranscriptChannel. Use add_messages: "
                "each message is stored once all the same."
            )
        return dict(value._asdict())
    return None


def _is_default(item: object, default: object) -> bool:
    if isinstance(item, dict | list):
        return not item and default is not None
    return (item is None or isinstance(item, str)) and item == default


def _object(value: object, fields: Mapping[str, Any], refer: Refer | None) -> Json:
    kind = type(value)
    name = kind.__name__ if kind in PLAIN_MESSAGES else f"{kind.__module__}:{kind.__qualname__}"
    _written[name] = kind
    return {"$": "object", "class": name, "fields": encode(dict(fields), refer)}


def _instance(name: str, fields: Json) -> Any:
    if name in _MESSAGES:
        # Left to itself, Pydantic inspects each default's factory for each message.
        defaults = {key: make() for key, make in _factories(name).items()}
        return _MESSAGES[name].model_construct(**defaults | fields)
    kind = _imported(name) or _written.get(name)
    if kind and issubclass(kind, BaseModel):
        return kind.model_construct(**fields)
    if kind and issubclass(kind, Enum):
        return kind(fields["value"])
    if kind and issubclass(kind, tuple) and hasattr(kind, "_fields"):
        defaults = getattr(kind, "_field_defaults", {})
        return tuple.__new__(kind, [fields.get(key, defaults.get(key)) for key in kind._fields])
    if kind and dataclasses.is_dataclass(kind):
        made = object.__new__(kind)
        for field in dataclasses.fields(kind):
            if field.name not in fields and callable(field.default_factory):
                fields[field.name] = field.default_factory()
            elif field.default is not dataclasses.MISSING:
                fields.setdefault(field.name, field.default)
        for key, item in fields.items():
            object.__setattr__(made, key, item)
        return made
    warnings.warn(
        f"The graph's state holds a {name}, which is read as a dict because no such data class "
        "is loaded. Import its module first.",
        stacklevel=2,
    )
    return fields


@cache
def _factories(message: str) -> dict[str, Any]:
    fields = _MESSAGES[message].model_fields
    return {name: field.default_factory for name, field in fields.items() if field.default_factory}


def _imported(name: str) -> type | None:
    module, _, path = name.partition(":")
    found: object = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) else None


def _by_langgraph(value: object) -> Json:
    try:
        kind, packed = SERDE.dumps_typed(value)
    except TypeError:
        raise InvalidInput(
            f"The graph's state holds a {type(value).__qualname__}, which cannot be stored. "
            "Use plain data, a dataclass or a Pydantic model, or an UntrackedValue channel."
        ) from None
    return {"$": kind, "value": _unpacked(packed) if kind == "msgpack" else encode(bytes(packed))}


def _unpacked(packed: bytes) -> Any:
    """Msgpack spelled out as JSON, so that no text hides in it."""
    return _spelled(
        ormsgpack.unpackb(packed, ext_hook=_Extension, option=ormsgpack.OPT_NON_STR_KEYS)
    )


@dataclasses.dataclass
class _Extension:
    code: int
    packed: bytes


def _spelled(value: Any) -> Any:
    if isinstance(value, _Extension):
        return {"$": "ext", "code": value.code, "value": _unpacked(value.packed)}
    if isinstance(value, dict):
        return {"$": "dict", "items": [_spelled(list(pair)) for pair in value.items()]}
    return [_spelled(item) for item in value] if isinstance(value, list) else encode(value)


def _packed(data: Any) -> bytes:
    return ormsgpack.packb(decode(data), option=ormsgpack.OPT_NON_STR_KEYS)
