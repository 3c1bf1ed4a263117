"""The SDK's items to events and back, exactly and in the order in which they came."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, TypeVar

import agents
from agents.models import get_default_model
from msgspec.structs import replace

from ... import events as e
from ...errors import InvalidInput
from ...events import Erased, Event, Record, Reply, ToolCall, ToolResult, UserTurn, Wire
from ...folds.history import mark_of
from ...formats.payloads import obj
from ...formats.responses import NAME, RequestWriter, read_messages
from ...formats.turns import ERASED, Answer, Call, ModelTurn, Said, Spoken, Turn
from ...formats.wire import FUNCTION_CALLS, stored_form
from ...store.codec import NO_TIME
from ..tools import NOT_RUN, call_ids, with_their_calls

E = TypeVar("E", bound=Event)
FRAMEWORK = "openai-agents"
# The wire of an event that the SDK is never given. It is kept to show that a tool has run.
UNSAVED = Wire(FRAMEWORK, {"unsaved": True})
# A key in a result's wire data. The results of one step have the same value there.
BATCH = "batch"


def check_items(items: Sequence[Any]) -> None:
    for item in items:
        if not isinstance(item, dict):
            raise InvalidInput(
                f"A session's item is a dict, not {type(item).__name__}. "
                'For a text, add {"role": "user", "content": text}.'
            )


def to_events(items: Sequence[Any]) -> list[Event]:
    return _exact(list(items)) or [event for item in items for event in _alone(item)]


def _exact(items: list[Any]) -> list[Event] | None:
    """The events of these items, provided that they give the items back."""
    try:
        events = read_messages(items)
    except InvalidInput:
        return None
    return events if to_items(numbered(events)) == items else None


def numbered(events: Sequence[Event], after: int = 0) -> list[Record]:
    """Stand-in records for events that are not stored yet."""
    return [Record(0, "", seq, NO_TIME, event) for seq, event in enumerate(events, after + 1)]


def marked(event: E, marks: dict[str, Any]) -> E:
    wire = getattr(event, "wire", None) or Wire(FRAMEWORK, {})
    return replace(event, wire=Wire(wire.format, {**wire.data, **marks}))


def is_unsaved(event: Event) -> bool:
    """Whether to keep it from the SDK. A "not run" result is, so that the SDK drops its call."""
    return bool(mark_of(event, "unsaved")) or getattr(event, "error", None) == NOT_RUN.text


def is_built_in(record: Record) -> bool:
    """Whether it is a call of a shell, patch or computer tool."""
    items = to_items([record]) if isinstance(record.event, ToolCall) else []
    return any(item.get("type") not in FUNCTION_CALLS for item in items)


def _in_order(records: Sequence[Record]) -> Iterator[Record]:
    """Results are stored as they arrive, and the SDK has them in the order of their calls."""
    spoken = (r for r in records if e.tag_of(r.event) != "tool_started" and not is_unsaved(r.event))
    for batch, found in groupby(spoken, lambda record: mark_of(record.event, BATCH)):
        group = list(found)
        yield from group if batch is None else sorted(group, key=lambda r: e.call_of(r.event) or 0)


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
    for group in with_their_calls(_in_order(records)):
        if turn := _turn(group, calls):
            yield group, RequestWriter(repair=False).add([turn]).request()["input"]


def _turn(group: list[Record], calls: dict[int, Call]) -> Turn | None:
    seq, event = group[0].seq, group[0].event
    match event:
        case UserTurn(wire=Wire(data={"bare": True})):
            return Said(seq, replace(event, wire=None))
        case UserTurn() | e.Instructions():
            return Said(seq, event)
        case Reply() | ToolCall():
            reply = event if isinstance(event, Reply) else Reply("")
            made = [calls[record.seq] for record in group if record.seq in calls]
            return ModelTurn([Spoken(seq, reply, made)], [])
        case ToolResult():
            return ModelTurn([], [Answer(seq, event, calls.get(event.call or 0))])
        case Erased("user"):
            return Said(seq, UserTurn(ERASED))
        case Erased("reply"):
            return ModelTurn([Spoken(seq, Reply(ERASED), [])], [])
        case Erased("tool_result", int(call)) if call in calls:
            return ModelTurn([], [Answer(seq, ToolResult(ERASED), calls[call])])
    return None


def usage_of(used: agents.Usage) -> e.Usage:
    return e.Usage(
        input=used.input_tokens,
        output=used.output_tokens,
        cached=used.input_tokens_details.cached_tokens or 0,
        reasoning=used.output_tokens_details.reasoning_tokens or 0,
        cache_write=getattr(used.input_tokens_details, "cache_write_tokens", 0) or 0,
    )


def model_name(agent: agents.Agent[Any], config: agents.RunConfig | None) -> str | None:
    chosen = (config and config.model) or agent.model
    name = getattr(chosen, "model", chosen) or get_default_model()
    return name if isinstance(name, str) else None
