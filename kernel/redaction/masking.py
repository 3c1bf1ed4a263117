"""Find secrets in text, and mask them in text and in events."""

import re
from typing import Any, TypeVar

from msgspec.structs import replace

from ..events import Custom, Event, Extra, Late, Record, Wire
from ..store.codec import JSON_FIELD, dump, load
from .secrets import is_secret_field, may_hold_secret, spans

MASK = "[REDACTED]"
# Fits every kind of label, to show whether a mask stands where a secret would.
_ANY_SECRET = "Zq7Xw2Lm9Rt4Vb8Nc3Kd"
_NUMBER = re.compile(r"-?[\d.]+")

E = TypeVar("E", bound=Event)


def find_secret(text: str) -> str | None:
    """The kind of the first secret in `text`: API key, token, password or private key."""
    found = spans(text)
    return found[0].kind if found else None


def mask(text: str) -> str:
    """`text` with each secret replaced by a mark. JSON text stays valid."""
    pieces = []
    done = 0
    for start, end, _ in spans(text):
        if start >= done:
            before = text[max(0, start - 40) : start].rstrip(" \n[")
            json_number = before.endswith('":') and _NUMBER.fullmatch(text, start, end)
            pieces += [text[done:start], f'"{MASK}"' if json_number else MASK]
        done = max(done, end)
    return "".join(pieces) + text[done:]


def redact(event: E) -> E:
    """`event` with its secrets masked. Signatures and the data of media stay as they are."""
    # Not `suppress`, which is slow: every event of a rebuild comes through here.
    try:
        if not may_hold_secret(dump(event)):
            return event
    except TypeError:
        pass  # An event that is not stored yet may hold what JSON cannot.
    if isinstance(event, Extra):
        return replace(event, event=redact(event.event))
    if isinstance(event, Late):
        reply, failure = (part and redact(part) for part in (event.reply, event.failure))
        return replace(event, reply=reply, calls=tuple(map(redact, event.calls)), failure=failure)
    from ..formats import map_text  # Slow to import, and a plain append does without it.

    return _mask_fields_of(map_text(event, mask))


def redact_record(record: Record) -> Record:
    """`record` as it may be shown outside its session."""
    event = redact(record.event)
    return record if event is record.event else replace(record, event=event)


def redact_data(data: Any) -> Any:
    """JSON values with their secrets masked, those that only a key gives away too."""
    return redact(Custom("", data)).data


def stands_for_a_secret(data: Any) -> bool:
    """Whether the mask is a value in `data`, or is in a secret's place: `Bearer [REDACTED]`."""
    body, mark = dump(data), MASK.encode()
    if mark not in body:
        return False
    filled = redact_data(load(body.replace(mark, _ANY_SECRET.encode())))
    return dump(MASK) in body or dump(filled).count(_ANY_SECRET.encode()) < body.count(mark)


def _mask_fields_of(event: E) -> E:
    changes: dict[str, Any] = {}
    if field := JSON_FIELD.get(type(event)):
        changes[field] = _mask_fields(getattr(event, field))
    if media := getattr(event, "media", ()):
        changes["media"] = tuple(replace(item, url=item.url and mask(item.url)) for item in media)
    if wire := getattr(event, "wire", None):
        changes["wire"] = Wire(wire.format, _mask_fields(wire.data))
    return replace(event, **changes) if changes else event


def _mask_fields(value: Any, name: str = "") -> Any:
    """Mask what only its key gives away, as in `{"password": "swordfish"}`."""
    match value:
        case dict():
            # Headers, forms and environments come as {"name": "password", "value": ...}.
            named = (value.get(key) for key in ("name", "Name", "key", "Key"))
            label = next((text for text in named if isinstance(text, str)), name)
            return {
                key: _mask_fields(item, label if key in ("value", "Value") else str(key))
                for key, item in value.items()
            }
        case list() | tuple():
            return [_mask_item(item, name) for item in value]
        case str() | int() if is_secret_field(name, str(value)):
            return MASK
        case str() if value.startswith("$json:"):
            # A wire keeps arguments with a repeated key as their raw text, which no field holds.
            return mask(value)
    return value


def _mask_item(item: Any, name: str) -> Any:
    """Headers and mappings also come as a list of pairs: `[["password", "swordfish"]]`."""
    match item:
        case [str(key), str(value)] if is_secret_field(key, value):
            return [key, MASK]
    return _mask_fields(item, name)
