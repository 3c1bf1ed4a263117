"""Finding the call that a result answers, when it comes with a provider's id and no seq."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

from msgspec import structs

from ..events import Erased, Event, Record, Reply, ToolCall, ToolResult, UserTurn

# A result whose call is nowhere must not cost a read of the whole session.
_LOOK_BACK = 5000


def link(events: Sequence[Event], last: int, stored: Iterator[Record]) -> list[Event]:
    """`events`, about to follow seq `last`, with each result's `call` filled in, if any.

    `stored` gives the visible records before them, newest first, and is read only as needed.
    """
    linked = list(events)
    answered = {event.call for event in events if isinstance(event, ToolResult)}
    past: list[tuple[int, Event]] = []

    def earlier(index: int) -> Iterator[tuple[int, Event]]:
        for before in range(index - 1, max(index - _LOOK_BACK, 0) - 1, -1):
            yield last + 1 + before, linked[before]
        yield from past
        for record in islice(stored, _LOOK_BACK - len(past)):
            event = record.event
            if isinstance(event, ToolResult) or (
                isinstance(event, Erased) and event.tag == "tool_result"
            ):
                answered.add(event.call)
            past.append((record.seq, event))
            yield past[-1]

    for index, result in enumerate(linked):
        if isinstance(result, ToolResult) and result.call is None:
            call = _latest_round(result, earlier(index), answered) or _first(
                result, _next_round(linked, index, last), answered
            )
            if call:
                answered.add(call)
                linked[index] = structs.replace(result, call=call)
    return linked


def _latest_round(
    result: ToolResult, newest_first: Iterable[tuple[int, Event]], answered: set[int | None]
) -> int | None:
    """Calls made together may share an id, or have none: those are answered in order."""
    calls: list[tuple[int, ToolCall]] = []
    for seq, event in newest_first:
        if isinstance(event, ToolCall):
            calls.append((seq, event))
        elif calls:
            if found := _first(result, calls[::-1], answered):
                return found
            calls.clear()
    return _first(result, calls[::-1], answered)


def _next_round(events: list[Event], index: int, last: int) -> list[tuple[int, ToolCall]]:
    """The calls just after a result, which an export in no fixed order can put there."""
    calls: list[tuple[int, ToolCall]] = []
    for after in range(index + 1, min(len(events), index + _LOOK_BACK)):
        event = events[after]
        if isinstance(event, ToolCall):
            calls.append((last + 1 + after, event))
        elif calls or isinstance(event, UserTurn):
            break
    # If a call has a result of its own behind it, the earlier one belongs to a call that is gone.
    own = set()
    for event in islice(events, calls[-1][0] - last if calls else len(events), None):
        if isinstance(event, Reply | UserTurn | ToolCall):
            break
        if isinstance(event, ToolResult) and event.id:
            own.add(event.id)
    return [(seq, call) for seq, call in calls if call.id not in own]


def _first(
    result: ToolResult, calls: list[tuple[int, ToolCall]], answered: set[int | None]
) -> int | None:
    fitting = [
        (call.name != result.name, seq)
        for seq, call in calls
        if seq not in answered and _fits(result, call)
    ]
    return min(fitting)[1] if fitting else None


def _fits(result: ToolResult, call: ToolCall) -> bool:
    if result.id and call.id:
        return result.id == call.id
    if result.name:
        return result.name == call.name
    return not result.id
