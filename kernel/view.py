"""A session as it stands: what undo took back is gone, and each call has one result."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Literal

from . import events as e
from .events import Record
from .folds.calls import open_calls

if TYPE_CHECKING:
    from .session import Session

Status = Literal["completed", "failed", "unfinished"]

_HISTORY = {"user", "reply", "tool_call", "tool_started", "tool_result", "failure"}
_STEPS = _HISTORY - {"tool_started"}
# These make earlier open calls uncertain, which no undo can change.
_DOUBTS = {"import", "fork", "damaged"}


def tag_of(event: e.Event) -> str:
    """An event's tag; for an erased one, the tag that it had."""
    return event.tag if type(event) is e.Erased else str(event.__struct_config__.tag)


def backward(chat: "Session", upto: int | None = None) -> Iterator[Record]:
    """The records that have not been retracted, newest first, read as they are asked for."""
    return _not_retracted(chat._read(upto=upto, backward=True))


def standing(
    chat: "Session", after: int = 0, upto: int | None = None, *, nested: bool = False
) -> list[Record]:
    """The history in order, with what bears on its calls. `nested` adds calls made by tools."""
    return _history(list(_not_retracted(chat._read(after, upto, backward=True)))[::-1], nested)


def current_run(chat: "Session", *, nested: bool = False) -> list[Record]:
    found = []
    for record in backward(chat):
        found.append(record)
        if tag_of(record.event) == "user":
            break
    return _history(found[::-1], nested)


def instructions(chat: "Session", upto: int | None = None) -> Record | None:
    """The opening instructions in force. Undo leaves them alone, and empty ones clear them."""
    latest = next(chat._read(upto=upto, backward=True, topic="instructions"), None)
    if latest and isinstance(latest.event, e.Instructions):
        return latest if latest.event.text or latest.event.wire else None
    return None


def summary(chat: "Session", upto: int | None = None) -> Record | None:
    """The latest summary of which no part has been taken back since."""
    retractions = chat._read(upto=upto, backward=True, topic="retraction")
    retraction = next(retractions, None)
    untouched = float("inf")
    for record in chat._read(upto=upto, backward=True, topic="summary"):
        while retraction and retraction.seq > record.seq:
            if isinstance(retraction.event, e.Retraction):
                untouched = min(untouched, retraction.event.first - 1)
            retraction = next(retractions, None)
        if isinstance(record.event, e.Summary) and record.event.upto <= untouched:
            return record
        if untouched <= 0:
            break
    return None


def status(run: list[Record]) -> Status:
    """The outcome of a run, from its standing records."""
    last = next((r.event for r in reversed(run) if tag_of(r.event) in _STEPS), None)
    if last and tag_of(last) == "failure":
        return "failed"
    replied = last and tag_of(last) == "reply" and getattr(last, "stop", None) != "paused"
    return "completed" if replied and not open_calls(run) else "unfinished"


def retract(chat: "Session", first: int, last: int) -> e.Retraction:
    """The event that takes back seq `first` through `last`, noting the run that is left current."""
    turns = (r for r in backward(chat) if tag_of(r.event) == "user")
    current = next(turns, None)
    if current is None or not first <= current.seq <= last:
        return e.Retraction(first, last)
    before = None if first <= 1 else next((turn for turn in turns if turn.seq < first), None)
    return e.Retraction(first, last, run=before.run if before else 0)


def _not_retracted(newest_first: Iterable[Record]) -> Iterator[Record]:
    retractions: list[e.Retraction] = []
    for record in newest_first:
        event = record.event
        if type(event) is e.Retraction and event.scope is None:
            retractions.append(event)
        elif retractions:
            retractions = [taken for taken in retractions if taken.first <= record.seq]
            if not any(_hides(taken, record) for taken in retractions):
                yield record
        else:
            yield record


def _hides(retraction: e.Retraction, record: Record) -> bool:
    if record.seq > retraction.last or tag_of(record.event) in _DOUBTS:
        return False
    # Undoing a run does not reopen an earlier run's call that was answered during it.
    call = call_of(record.event)
    return retraction.run is None or call is None or call >= retraction.first


def call_of(event: e.Event) -> int | None:
    """The seq of the call that an event belongs to, or was made inside."""
    if isinstance(event, e.Decision):
        return None if event.scope else event.target
    return event.parent if isinstance(event, e.ToolCall) else getattr(event, "call", None)


def _history(records: list[Record], nested: bool) -> list[Record]:
    kept = []
    hidden: set[int] = set()
    answered: set[int] = set()
    for record in records:
        event = record.event
        kind = type(event)
        if kind is not e.UserTurn and kind is not e.Reply:
            tag, call = tag_of(event), call_of(event)
            if tag == "tool_call" and call is not None and not nested:
                hidden.add(record.seq)
                continue
            if call in hidden or not (tag in _HISTORY or tag in _DOUBTS or _in_place(event)):
                continue
            if tag == "tool_result" and call is not None:
                if call in answered or getattr(event, "late", False):
                    continue
                answered.add(call)
        kept.append(record)
    return kept


def _in_place(event: e.Event) -> bool:
    if isinstance(event, e.Decision):
        return event.scope is None
    return isinstance(event, e.Instructions) and event.inline
