"""Joining a call whose arguments Vertex AI streamed in pieces."""

import re
from typing import Any

from .payloads import Json, get, key_in, obj, objs, string, unreadable, without

_STEP = re.compile(r"""\.([^.\[]+)|\[(\d{1,9})\]|\['([^']*)'\]|\["([^"]*)"\]""")


def with_whole_calls(parts: list[Json]) -> list[Json]:
    """`parts` with each call in one part. One that never ended still has `willContinue`."""
    joined: list[Json] = []
    unfinished: Json | None = None
    for part in parts:
        key = key_in(part, "functionCall")
        piece = part.get(key)
        if not isinstance(piece, dict):
            joined.append(part)
            continue
        if unfinished is None or piece.get("name"):
            joined.append(unfinished := {**part, key: {}})
        unfinished |= without(part, key)
        call = unfinished.setdefault(key, {})
        call.pop(key_in(call, "willContinue"), None)
        call |= without(piece, "partialArgs", "partial_args")
        for argument in objs(get(piece, "partialArgs")):
            call["args"] = _placed(call.get("args"), _path(argument), _value(argument))
        if not get(piece, "willContinue"):
            unfinished = None
    return joined


def _path(argument: Json) -> list[str | int]:
    path = string(get(argument, "jsonPath")) or ""
    if _STEP.sub("", path) != "$" or len(steps := _STEP.findall(path)) > 100:
        raise unreadable("gemini", f"a call's argument has the path {path!r:.40}")
    return [int(step[1]) if step[1] else "".join(step) for step in steps]


def _value(argument: Json) -> Any:
    values = (get(argument, key) for key in ("stringValue", "numberValue", "boolValue"))
    value = next((value for value in values if value is not None), None)
    # The SDK makes a float of every number.
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _placed(held: Any, path: list[str | int], value: Any) -> Any:
    """`held` with `value` at `path`. Text continues the text that is there."""
    if not path:
        return held + (string(value) or "") if isinstance(held, str) else value
    step, *rest = path
    if isinstance(step, str):
        return {**obj(held), step: _placed(obj(held).get(step), rest, value)}
    items = held if isinstance(held, list) else []
    if step > len(items):
        raise unreadable("gemini", "a piece of a call's arguments is missing")
    items[step : step + 1] = [_placed(items[step] if step < len(items) else None, rest, value)]
    return items
