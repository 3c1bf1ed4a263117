"""The SDK's `Session` protocol on a session of the log.

The way from the SDK's items into the log. Each run has one of its own.

Reading a session's latest items, and taking them back or replacing them.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any

from agents import SessionSettings, TResponseInputItem, get_current_span, get_current_trace
from agents.memory import SessionABC
from agents.memory.session_settings import coerce_session_settings, resolve_session_limit
from agents.run_config import CallModelData, ModelInputData

from ...capture.http import adapters
from ...errors import LimitExceeded
from ...events import Event, Instructions, Record, Retraction, State, ToolCall, ToolResult, tag_of
from ...folds.history import OWN_HISTORY, RESTATES, history, is_own_history, is_undo, visible
from ...formats.responses import NAME
from ...journal.stream import Stream
from ...journal.view import View
from ...log import Session, stream_of
from ...polling import to_its_end
from ...runs.branches import join_caller
from ...runs.equal_calls import CLEARED
from .. import lifecycle
from . import private
from .items import FRAMEWORK, following, grouped, identity, marked, to_events, to_items
from .recorder import Recorder, Sent

# The trace of the run that last used a session here. A run reads its history before it has one.
_trace: ContextVar[list[object] | None] = ContextVar("kernel_agents_trace", default=None)


def _is_asking() -> bool:
    """Whether a run with a session is calling its model, so that a capture need not record that."""
    if not ((held := _trace.get()) and (span := get_current_span())):
        return False
    held[0] = held[0] or get_current_trace()
    return held[0] is get_current_trace() and span.span_data.type in ("generation", "response")


adapters.append(_is_asking)


class KernelSession(SessionABC, private.Replaceable):
    """Stands in for `SQLiteSession`: pass it as `Runner.run(..., session=)`.

    Items are stored in `chat` as ordinary events, and come back as they went in. Runs take turns,
    and each tool call runs at most once.
    """

    def __init__(
        self, chat: Session, *, session_settings: SessionSettings | dict[str, Any] | None = None
    ) -> None:
        self._own_link = Link(chat)
        self.session_id = chat.id
        self.session_settings = coerce_session_settings(session_settings or SessionSettings())

    @property
    def _link(self) -> "Link":
        session, link = in_run.get() or (None, self._own_link)
        return link if session is self else self._own_link

    async def _replace(self, items: list[Any]) -> bool:
        return await to_its_end(compact, self._link.stream, items)

    async def get_items(self, limit: int | None = None) -> list[TResponseInputItem]:
        """The latest `limit` items, oldest first. The default limit is that of the settings."""
        self._link.used()
        _trace.set([get_current_trace()])
        limit = resolve_session_limit(limit, self.session_settings)
        self._link.read = await asyncio.to_thread(latest, self._link.stream, limit)
        self._link.early = []
        return list(self._link.read)

    async def add_items(self, items: list[TResponseInputItem]) -> None:
        """Store the items, apart from those that `KernelHooks` has already recorded."""
        self._link.used()
        _trace.set([get_current_trace()])
        if items:
            await to_its_end(self._link.add, items)
        check, self._link.once_begun = self._link.once_begun, None
        if check:
            await check()

    async def pop_item(self) -> TResponseInputItem | None:
        """Take the latest item out of the history and return it. The timeline keeps it."""
        item: TResponseInputItem | None = await to_its_end(pop, self._link.stream)
        return item

    async def clear_session(self) -> None:
        """Take every item out of the history. The timeline keeps them, until `Log.erase`."""
        await to_its_end(clear, self._link.stream)

    def model_input(
        self, context: lifecycle.Projection
    ) -> Callable[[CallModelData[Any]], Awaitable[ModelInputData]]:
        """A `RunConfig.call_model_input_filter` that sends `context(chat)` as the history.

        For a budget, pass `functools.partial(projections.context, budget=8000)`.
        """
        lifecycle.check_projection(context)
        self._own_link.budgeted = True

        def build(given: ModelInputData) -> ModelInputData:
            instructions = given.instructions
            self._link.add_input(given.input)
            if self._link.recorder:
                self._link.recorder.end_step()
            lifecycle.instruct(self._link.stream, instructions)
            sent = self._link.sent.context = context(self._link.chat)
            items = sent.to("openai-responses")["input"]
            if isinstance(items, str):
                items = [{"role": "user", "content": items}]
            return ModelInputData(items, instructions)

        async def model_input(data: CallModelData[Any]) -> ModelInputData:
            return await to_its_end(build, data.model_data)

        return model_input


def link_of(session: KernelSession) -> "Link":
    return session._own_link  # noqa: SLF001


# The session object of the run that this code is in, and that run's link.
in_run: ContextVar[tuple[object, "Link"] | None] = ContextVar("kernel_link", default=None)


class Link:
    def __init__(self, chat: Session) -> None:
        self.chat, self.stream = chat, stream_of(chat)
        self.recorder: Recorder | None = None
        self.sent = Sent()
        self.budgeted = False
        # The history that the SDK last read, until it adds an item.
        self.read: list[Any] | None = None
        # What `add_input` has stored, so that it is not stored again when the SDK saves it.
        self.early: list[Any] = []
        # A streamed run saves its input after the last hook before its model call. This follows.
        self.once_begun: Callable[[], Awaitable[None]] | None = None

    def used(self) -> None:
        """The SDK is reading or writing the session. Call this on the caller's own stack."""
        if (self.recorder or self.budgeted) and private.called_by_encrypted_session():
            raise private.refuse_encryption()
        if self.recorder:
            self.recorder.saves = True

    def add(self, items: list[Any]) -> None:
        events = to_events(items)
        early, self.early, self.read = self.early, [], None
        if early and identity(early[-1]) == identity(items[-1]):
            return
        join_caller(self.stream)
        if self.recorder:
            self.recorder.add(items)
        else:
            lifecycle.append(self.stream, events, self.sent.take())

    def add_input(self, model_input: list[Any]) -> None:
        """Store the new turn now. A streamed run saves it only after the context is built."""
        read, self.read = self.read, None
        new = [] if read is None else following(read, model_input)
        # An input callback may repeat history in front of the new turn.
        new = [item for item in new[:-1] if item not in (read or ())] + new[-1:]
        if any(item.get("role") == "user" for item in new):
            self.add(new)
            self.early = new


def latest(stream: Stream, limit: int | None) -> list[Any]:
    if limit == 0:
        return []
    count = None if limit is None or limit < 0 else limit
    compacted, records = _tail(stream, count)
    return [*compacted, *to_items(records)][-(count or 0) :]


def compact(stream: Stream, items: list[Any]) -> bool:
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


def pop(stream: Stream) -> Any:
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


def clear(stream: Stream) -> None:
    def decide(view: View) -> list[Event]:
        return [CLEARED, view.undo_of(1, view.seq + 1)] if latest(stream, 1) else []

    stream.transact(decide)


def _tail(stream: Stream, count: int | None) -> tuple[list[Any], list[Record]]:
    """What a compaction left, and enough of the records after it for `count` whole items."""
    head = stream.head()
    if head is None:
        return [], []
    span = head.seq if count is None else 4 * count + 8
    while True:
        after = max(head.seq - span, 0)
        taken = [
            record.event
            for record in stream.read(after, head.seq, topic="retraction")
            if is_undo(record.event)
        ]
        cleared = max((one.last for one in taken if one.first == 1), default=0)
        stretch = stream.read(max(after, cleared), head.seq, backward=True)
        newest_first: list[Record] = []
        # An older release may have erased an event, and left the compaction that repeats it.
        erased = False
        for record in visible(stretch):
            if is_own_history(record.event, FRAMEWORK) and not erased:
                return record.event.data, _as_items(newest_first[::-1])
            erased |= tag_of(record.event) == "erasure"
            newest_first.append(record)
        records = _as_items(newest_first[::-1])
        if after <= cleared:
            return [], records
        while records and isinstance(records[0].event, ToolCall):
            del records[0]
        if _suffices(records, count or 0):
            return [], records
        span *= 4


def _suffices(records: list[Record], count: int) -> bool:
    """Whether the records give `count` items, and hold the call of each result among those."""
    for group, items in reversed(list(grouped(records))):
        result = group[0].event
        if isinstance(result, ToolResult) and result.call and result.call < records[0].seq:
            return False
        if (count := count - len(items)) <= 0:
            return True
    return False


def _as_items(records: list[Record]) -> list[Record]:
    """The history, and what came as an item though the history leaves it out.

    That is a second result for one call, or a system item that an import made the instructions.
    """
    shown = {record.seq for record in history(records)}
    return [record for record in records if record.seq in shown or _was_an_item(record.event)]


def _was_an_item(event: Event) -> bool:
    if not isinstance(event, Instructions | ToolResult) or getattr(event, "late", False):
        return False
    wire = event.wire
    return wire is not None and wire.format == NAME and isinstance(wire.data.get("form"), dict)
