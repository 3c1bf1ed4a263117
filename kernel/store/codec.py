"""An event to and from its stored JSON body, and rows to records."""

import json
import math
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, TypeAlias, Union

import msgspec
from msgspec.structs import replace

from .. import events as e
from ..errors import InvalidInput, LimitExceeded
from ..events import Damaged, Erased, Erasure, Record
from ..values import MAX_DEPTH, copied, is_too_deep, plain, too_deep, unfolded
from .chain import END, GENESIS, Row, crc32, header

VERSION = 1
STORED: tuple[type[e.Event], ...] = (
    e.Instructions, e.UserTurn, e.Reply, e.ToolCall, e.ToolStarted, e.ToolResult, e.Note,
    e.Failure, e.Summary, e.Decision, e.Retraction, e.Fork, e.Erasure, e.Job, e.Import, e.State,
    e.Custom, e.Late, e.Settings, e.Child, e.Parent, e.Score, e.Request, e.Extra, e.Done,
)  # fmt: skip
TAGS = {kind: str(kind.__struct_config__.tag) for kind in STORED}

_ANY_EVENT: Any = Union[STORED]  # noqa: UP007
# The fields that name other events, or runs, by number.
_NUMBERS: dict[type[e.Event], tuple[str, ...]] = {
    e.ToolCall: ("parent",), e.ToolStarted: ("call",), e.ToolResult: ("call",),
    e.Summary: ("upto", "turn"), e.Decision: ("target",), e.Retraction: ("first", "last", "run"),
    e.Fork: ("upto",), e.Erasure: ("ranges",), e.Reply: ("receipt",),
    e.Late: ("run", "calls"), e.Child: ("run", "call"), e.Parent: ("seq",),
    e.Request: ("items",),
}  # fmt: skip
# The field of an event that can hold any value.
_DATA_FIELD = {
    e.ToolCall: "arguments",
    e.ToolResult: "output",
    e.State: "data",
    e.Custom: "data",
    e.Settings: "data",
}
# Also those that hold only a dict.
JSON_FIELD = _DATA_FIELD | {e.UserTurn: "tags", e.ToolStarted: "arguments"}
_SURROGATE = re.compile("[\ud800-\udfff]")
_ESCAPE = re.compile(r"\\(?:u(d[89a-f][0-9a-f]{2})|.)")

# The tag of a row that stands where a recovery found no event, and what is read in its place.
# That loss has been reported, so it gives no warning.
LOST, RECOVERED_GAP = "lost", Damaged()
NO_TIME = datetime.fromtimestamp(0, UTC)

# Position, the first nine fields of `Row`, crc and body: all that a read needs.
Checked: TypeAlias = tuple[Any, ...]
_UNREADABLE = (msgspec.MsgspecError, ValueError, TypeError, IndexError, RecursionError)
# The third byte of an ordinary body, which begins `{"type"`. A sealed or escaped one has another.
_ORDINARY = ord("t")

_to_json = msgspec.json.Encoder().encode
from_json = msgspec.json.Decoder(_ANY_EVENT).decode


def encode(event: e.Event, limit: int) -> tuple[e.Event, bytes]:
    """The event as it will be read back, sharing nothing with the original, and its body."""
    if type(event) not in TAGS:
        raise InvalidInput(
            f"A {type(event).__qualname__} is not an event that can be appended. "
            "Use UserTurn, Reply or Custom(name, data), or `record` for a provider's message."
        )
    if field := _DATA_FIELD.get(type(event)):
        # A value that holds one part many times, or itself, would fill the memory when encoded.
        size, whole = unfolded(getattr(event, field))
        if whole > max(size, limit):
            raise too_deep() if whole == math.inf else _too_large(limit)
    try:
        body = _to_json(event)
        if _is_only_text(event) and len(body) <= limit:
            return event, body
        # A body over the limit is not worth decoding.
        stored = from_json(body) if len(body) <= limit else event
        exact = stored == event
    except MemoryError:
        raise _too_large(limit) from None
    except (TypeError, ValueError, OverflowError, RecursionError, msgspec.MsgspecError):
        exact = False
    if not exact:
        stored = _normalised(event)
        body = dump(stored)
    if len(body) > limit:
        raise _too_large(limit)
    if exact and len(body) > 2 * MAX_DEPTH:
        _check_nesting(stored, body)
    for name in _NUMBERS.get(type(stored), ()):
        if not _fits(getattr(stored, name)):
            raise InvalidInput(
                f"This {type(event).__name__} cannot be stored: its `{name}` has a number that "
                "does not fit in 64 bits. Use the seq of an event in the session."
            )
    return stored, body


def decode(tag: str, version: int, body: bytes) -> e.Event:
    if version != VERSION or tag not in TAGS.values():
        return e.Unknown(tag, version, load(body))
    event: e.Event = msgspec.convert(load(body), _ANY_EVENT)
    return event


def unshared(record: Record) -> Record:
    """The record with its own copy of every dict and list."""
    event = record.event
    changes = {}
    field = JSON_FIELD.get(type(event))
    if field and isinstance(value := getattr(event, field), (dict, list)):
        changes[field] = copied(value)
    if wire := getattr(event, "wire", None):
        changes["wire"] = e.Wire(wire.format, copied(wire.data))
    return replace(record, event=replace(event, **changes)) if changes else record


def dump(value: object) -> bytes:
    """JSON that `load` reads back exactly.

    UTF-8 cannot hold a lone surrogate, so each is escaped, and a leading space says that two
    such escapes in a row are two characters, not a pair.
    """
    try:
        return _to_json(value)
    except UnicodeEncodeError:
        text = json.dumps(msgspec.to_builtins(value), ensure_ascii=False, separators=(",", ":"))
        return b" " + _SURROGATE.sub(lambda found: f"\\u{ord(found[0]):04x}", text).encode()


def load(body: bytes) -> Any:
    if not body.startswith(b" "):
        return msgspec.json.decode(body)
    text = _ESCAPE.sub(
        lambda found: chr(int(found[1], 16)) if found[1] else found[0], body.decode()
    )
    return json.loads(text)


def _is_only_text(event: e.Event) -> bool:
    """Such an event holds nothing that could change, or fail to come back."""
    if type(event) is e.UserTurn or type(event) is e.Reply:
        return type(event.text) is str and event == type(event)(event.text)
    return False


def _normalised(event: e.Event) -> e.Event:
    fields = {name: plain(getattr(event, name)) for name in event.__struct_fields__}
    try:
        return msgspec.convert(fields, type(event))
    except (msgspec.ValidationError, UnicodeError) as error:
        raise InvalidInput(f"This {type(event).__name__} cannot be stored: {error}.") from None


def _fits(value: object) -> bool:
    """Whether a database can hold, or be asked for, every number in it."""
    if isinstance(value, int):
        return abs(value) <= END
    if isinstance(value, msgspec.Struct):
        value = msgspec.structs.astuple(value)
    return not isinstance(value, tuple) or all(map(_fits, filter(None, value)))


def _check_nesting(event: e.Event, body: bytes) -> None:
    field, wire = _DATA_FIELD.get(type(event)), getattr(event, "wire", None)
    for value in (field and getattr(event, field), wire and wire.data):
        if isinstance(value, (dict, list)):
            # Counting them is far quicker than walking the value.
            brackets = body.count(b"[") + body.count(b"{")
            if brackets > MAX_DEPTH and is_too_deep(value):
                raise too_deep()


def _too_large(limit: int) -> LimitExceeded:
    return LimitExceeded(
        f"The event is larger than {limit:,} bytes. Store the content elsewhere and append a "
        "reference to it, or raise max_event_bytes.",
        limit=limit,
    )


def records(rows: Iterable[Checked], unseal: Callable[[bytes], bytes] = bytes) -> list[Record]:
    """One record for each row, holding `Damaged` where the row is not what was written.

    Without `unseal`, a sealed event is read as it is stored: masked.
    """
    found = []
    time = datetime.fromisoformat
    for position, session, seq, run, at, tag, version, link, topic, batch, crc, body in rows:
        label = header(session, seq, run, at, tag, version, link, topic, batch)
        try:
            if crc32(body or b"", crc32(label)) != crc:
                raise ValueError
            try:
                # The quick way, for what nearly every row holds.
                if version != VERSION or body[2] != _ORDINARY:
                    raise ValueError
                event = from_json(body)
            except _UNREADABLE:
                if body:
                    event = decode(tag, version, unseal(body))
                else:
                    event = RECOVERED_GAP if tag == LOST else Erased(tag, link)
            found.append(Record(position, session, seq, time(at), event, run))
        except _UNREADABLE:
            found.append(Record(position, session, seq, NO_TIME, Damaged()))
    return found


def unbroken(session: str, seqs: range, rows: Sequence[tuple[Any, ...]]) -> list[Record] | None:
    """The records of brief rows, if they are exactly these seqs, whole and ordinary.

    Each column costs time to fetch, so the session and seq are taken as expected. The checksum
    then shows whether they were.
    """
    found = []
    time = datetime.fromisoformat
    # Spelling out the usual `header` saves a call for each row.
    usual = f" {VERSION} 0 - "
    try:
        for seq, row in zip(seqs, rows, strict=True):
            position, run, at, tag, link, topic, batch, crc, body = row
            if link is topic is None:
                label = f"{seq} {run} {at} {tag}{usual}{batch or 0} {session}".encode()
            else:
                label = header(session, seq, run, at, tag, VERSION, link, topic, batch)
            if crc32(body, crc32(label)) != crc or body[2] != _ORDINARY:
                return None
            found.append(Record(position, session, seq, time(at), from_json(body), run))
    except _UNREADABLE:
        return None
    return found


def lost_row(session: str, seq: int, run: int, at: str, batch: int | None) -> Row:
    """Keeps the place of an event that is gone, since later ones name others by seq."""
    fields = session, seq, run, at, LOST, VERSION, None, None, batch
    return Row(*fields, None, None, GENESIS, b"", 0, None)


def erased_by(row: Row) -> list[range]:
    """The seqs that a row says were erased, if it is an `Erasure`. They all come before it."""
    if row.tag == "erasure" and row.body is not None:
        with suppress(msgspec.MsgspecError):
            if isinstance(event := from_json(row.body), Erasure):
                return [range(max(low, 1), min(high, row.seq) + 1) for low, high in event.ranges]
    return []
