"""The SDK's `Session` protocol: reading the latest items, adding items and taking them back."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextvars import ContextVar
from itertools import dropwhile
from typing import Any

from agents import SessionSettings, TResponseInputItem
from agents.memory import SessionABC
from agents.memory.session_settings import coerce_session_settings, resolve_session_limit
from agents.run_config import CallModelData, ModelInputData

from ...errors import LimitExceeded
from ...events import Event, Instructions, Record, Retraction, State, ToolResult, Wire, tag_of
from ...folds.history import OWN_HISTORY, RESTATES, history, is_own_history, is_undo, visible
from ...formats.responses import NAME
from ...journal.stream import Stream
from ...journal.view import View
from ...log import Session
from ...polling import to_its_end
from ...runs.equal_calls import CLEARED
from ..recorder import Projection, check_projection
from .items import FRAMEWORK, check_items, grouped, marked, to_events, to_items
from .recorder import ItemRecorder

# The session of the run that this code is in, and the recorder of that run.
in_run: ContextVar[tuple[object, ItemRecorder] | None] = ContextVar("kernel_run", default=None)


class KernelSession(SessionABC):
    """Stands in for `SQLiteSession`: pass it as `Runner.run(..., session=)`.

    Items are stored in `chat` as ordinary events, and come back as they went in. Runs take turns,
    and each tool call runs at most once.
    """

    def __init__(
        self, chat: Session, *, session_settings: SessionSettings | dict[str, Any] | None = None
    ) -> None:
        self._outside_runs, self._has_budget = ItemRecorder(chat), False
        self.session_id = chat.id
        self.session_settings = coerce_session_settings(session_settings or SessionSettings())

    async def get_items(self, limit: int | None = None) -> list[TResponseInputItem]:
        """The latest `limit` items, oldest first. The default limit is that of the settings."""
        recorder, limit = self._recorder, resolve_session_limit(limit, self.session_settings)
        items = await asyncio.to_thread(latest, recorder.stream, limit)
        recorder.sdk_read(items)
        return list(items)

    async def add_items(self, items: list[TResponseInputItem]) -> None:
        """Store the items, apart from those that `KernelHooks` has already recorded."""
        check_items(items)
        await self._recorder.sdk_saves(items)

    async def pop_item(self) -> TResponseInputItem | None:
        """Take the latest item out of the history and return it. The timeline keeps it."""
        item: TResponseInputItem | None = await to_its_end(_pop, self._recorder.stream)
        return item

    async def clear_session(self) -> None:
        """Take every item out of the history. The timeline keeps them, until `Log.erase`."""
        stream = self._recorder.stream

        def decide(view: View) -> list[Event]:
            return [CLEARED, view.undo_of(1, view.seq + 1)] if latest(stream, 1) else []

        await to_its_end(stream.transact, decide)

    def model_input(
        self, context: Projection
    ) -> Callable[[CallModelData[Any]], Awaitable[ModelInputData]]:
        """A `RunConfig.call_model_input_filter` that sends `context(chat)` as the history.

        For a budget, pass `functools.partial(projections.context, budget=8000)`.
        """
        check_projection(context)
        self._has_budget = True

        async def model_input(data: CallModelData[Any]) -> ModelInputData:
            given = data.model_data
            items = await to_its_end(self._recorder.project, context, given)
            return ModelInputData(items, given.instructions)

        return model_input

    @property
    def _recorder(self) -> ItemRecorder:
        run = in_run.get()
        return run[1] if run and run[0] is self else self._outside_runs

    async def _atomic_replace_items(self, items: list[Any]) -> bool:
        """The SDK's compaction calls this private method, and clears and adds if it gives False."""
        # A user's subclass may change items in `add_items`, so it gets the clear and add.
        is_ours = type(self) is KernelSession
        return is_ours and await to_its_end(_compact, self._recorder.stream, items)


def latest(stream: Stream, limit: int | None) -> list[Any]:
    if limit == 0:
        return []
    count = max(limit or 0, 0)
    compacted, records = _tail(stream, count)
    return [*compacted, *to_items(records)][-count:]


def _compact(stream: Stream, items: list[Any]) -> bool:
    """Store `items` as the SDK's own history so far. False if they would not come back whole."""
    state = State(FRAMEWORK, OWN_HISTORY, items)
    try:
        stored = getattr(stream.encode([state])[0][0], "data", [])
    except LimitExceeded:
        return False
    # Redaction can take a stretch of cipher text for a key.
    if [i.get("encrypted_content") for i in stored] != [i.get("encrypted_content") for i in items]:
        return False
    stream.append(state)
    return True


def _pop(stream: Stream) -> Any:
    popped = None

    def decide(view: View) -> list[Event]:
        nonlocal popped
        compacted, records = _tail(stream, 1)
        found = [(group, items) for group, items in grouped(records) if items]
        if not found:
            popped = compacted[-1] if compacted else None
            return [State(FRAMEWORK, OWN_HISTORY, compacted[:-1])] if compacted else []
        group, items = found[-1]
        popped, first, final = items[-1], group[0], group[-1]
        if tag_of(first.event) == "user":
            return [view.undo_of(first.seq, view.seq)]
        if len(items) > 1 and len(group) > 1 and to_items(group[:-1]) == items[:-1]:
            return [Retraction(final.seq, final.seq)]
        rest = [marked(event, {RESTATES: first.run}) for event in to_events(items[:-1])]
        return [Retraction(first.seq, final.seq), *rest]

    stream.transact(decide)
    return popped


def _tail(stream: Stream, count: int) -> tuple[list[Any], list[Record]]:
    """What a compaction left, and the records after it: enough for `count` items, or all for 0."""
    newest_first: list[Record] = []
    enough, erased = 4 * count, False
    for record in visible(_back_to_last_clear(stream)):
        # An older release may have erased an event, and left the compaction that repeats it.
        if is_own_history(record.event, FRAMEWORK) and not erased:
            return record.event.data, _with_items(newest_first[::-1])
        erased |= tag_of(record.event) == "erasure"
        newest_first.append(record)
        if len(newest_first) == enough:
            records = _with_items(newest_first[::-1])
            whole = list(dropwhile(lambda r: tag_of(r.event) == "tool_call", records))
            if _suffices(whole, count):
                return [], whole
            enough *= 4
    return [], _with_items(newest_first[::-1])


def _back_to_last_clear(stream: Stream) -> Iterator[Record]:
    cleared = 0
    for record in stream.read(backward=True):
        if record.seq <= cleared:
            return
        if is_undo(record.event) and record.event.first == 1:
            cleared = max(cleared, record.event.last)
        yield record


def _suffices(records: list[Record], count: int) -> bool:
    """Whether the records give `count` items, and hold the call of each result among those."""
    for group, items in reversed(list(grouped(records))):
        result = group[0].event
        if isinstance(result, ToolResult) and result.call and result.call < records[0].seq:
            return False
        if (count := count - len(items)) <= 0:
            return True
    return False


def _with_items(records: list[Record]) -> list[Record]:
    """The history, and what came as an item though the history leaves it out.

    That is a second result for one call, or a system item that an import made the instructions.
    """
    shown = {record.seq for record in history(records)}
    return [record for record in records if record.seq in shown or _was_an_item(record.event)]


def _was_an_item(event: Event) -> bool:
    match event:
        case Instructions(wire=Wire() as wire) | ToolResult(late=False, wire=Wire() as wire):
            return wire.format == NAME and isinstance(wire.data.get("form"), dict)
    return False
