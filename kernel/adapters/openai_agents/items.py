"""The SDK's items to events and back, exactly and in the order in which they came."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import Any

from msgspec.structs import replace

from ...errors import InvalidInput
from ...events import (
    Erased,
    Event,
    Instructions,
    Record,
    Reply,
    ToolCall,
    ToolResult,
    UserTurn,
    Wire,
)
from ...formats.payloads import obj
from ...formats.responses import NAME, read_messages
from ...formats.responses_writer import ResponsesWriter
from ...formats.template import stored_form
from ...formats.turns import ERASED, Answer, Call, Said, Spoken, Step, Turn
from ..grouping import call_ids, messages_of

_NO_TIME = datetime.fromtimestamp(0, UTC)


def to_events(items: Sequence[Any]) -> list[Event]:
    for item in items:
        if not isinstance(item, dict):
            raise InvalidInput(
                f"A session's item is a dict, not {type(item).__name__}. "
                'For a text, add {"role": "user", "content": text}.'
            )
    return _exact(list(items)) or [event for item in items for event in _alone(item)]


def _exact(items: list[Any]) -> list[Event] | None:
    """The events of these items, provided that they give the items back."""
    try:
        events = read_messages(items)
    except InvalidInput:
        return None
    records = [Record(0, "", seq, _NO_TIME, event) for seq, event in enumerate(events, 1)]
    return events if to_items(records) == items else None


def _alone(item: dict[str, Any]) -> list[Event]:
    """An item that no template fits is kept whole, beside what can be read of it."""
    if events := _exact([item]):
        return events
    try:
        read = read_messages([item])
    except InvalidInput:
        read = [Reply("")]
    wire = Wire(NAME, {"form": stored_form([item] if isinstance(read[0], Reply) else item)})
    return [replace(read[0], wire=wire)]


def identity(item: dict[str, Any]) -> tuple[object, ...]:
    """What stays the same when the SDK tidies an item. Some models give all items one id."""
    kind = str(item.get("type") or "message")
    if item.get("call_id"):
        return kind, str(item["call_id"])
    if kind in ("message", "reasoning"):
        parts = item.get("content") or item.get("summary")
        texts = [obj(part).get("text") for part in parts] if isinstance(parts, list) else parts
        return kind, str(item.get("role")), str(texts)
    return kind, str(item.get("id"))


def following(history: list[Any], items: list[Any]) -> list[Any]:
    """Those of `items` that come after what the SDK has kept of `history` in them."""
    old, keys = list(map(identity, history)), list(map(identity, items))
    present = set(keys)
    last = next((key for key in reversed(old) if key in present), None)
    places = [at for at, key in enumerate(keys) if key == last][: old.count(last or ())]
    return items[places[-1] + 1 :] if places else items


def to_items(records: Sequence[Record]) -> list[Any]:
    return [item for _, items in grouped(records) for item in items]


def grouped(records: Sequence[Record]) -> Iterator[tuple[list[Record], list[Any]]]:
    """Each turn, result, or reply with its calls, and the items that it stands for."""
    ids = call_ids(records, NAME)
    calls = {
        r.seq: Call(r.seq, r.event, ids[r.seq], r.event.name)
        for r in records
        if isinstance(r.event, ToolCall)
    }
    writer = ResponsesWriter(repair=False)
    for group in messages_of(records):
        if turn := _turn(group, calls):
            yield group, writer.request(None, [turn])["input"]


def _turn(group: list[Record], calls: dict[int, Call]) -> Turn | None:
    seq, event = group[0].seq, group[0].event
    match event:
        case UserTurn(wire=Wire(data={"bare": True})):
            return Said(seq, replace(event, wire=None))
        case UserTurn() | Instructions():
            return Said(seq, event)
        case Reply() | ToolCall():
            reply = event if isinstance(event, Reply) else Reply("")
            return Step([Spoken(seq, reply, [calls[r.seq] for r in group if r.seq in calls])], [])
        case ToolResult():
            return Step([], [Answer(seq, event, calls.get(event.call or 0))])
        case Erased("user"):
            return Said(seq, UserTurn(ERASED))
        case Erased("reply"):
            return Step([Spoken(seq, Reply(ERASED), [])], [])
        case Erased("tool_result", int(call)) if call in calls:
            return Step([], [Answer(seq, ToolResult(ERASED), calls[call])])
    return None
