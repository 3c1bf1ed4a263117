"""The SDK's `Session` protocol on a session of the log."""

import asyncio
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any

from agents import SessionSettings, TResponseInputItem, get_current_span, get_current_trace
from agents.memory import SessionABC
from agents.memory.session_settings import coerce_session_settings, resolve_session_limit
from agents.run_config import CallModelData, ModelInputData

from ...capture.http import adapters
from ...log import Session
from ...polling import to_its_end
from .. import lifecycle
from . import history, private
from .link import Link, in_run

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
    def _link(self) -> Link:
        session, link = in_run.get() or (None, self._own_link)
        return link if session is self else self._own_link

    async def _replace(self, items: list[Any]) -> bool:
        return await to_its_end(history.compact, self._link.stream, items)

    async def get_items(self, limit: int | None = None) -> list[TResponseInputItem]:
        """The latest `limit` items, oldest first. The default limit is that of the settings."""
        self._link.used()
        _trace.set([get_current_trace()])
        limit = resolve_session_limit(limit, self.session_settings)
        self._link.read = await asyncio.to_thread(history.latest, self._link.stream, limit)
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
        item: TResponseInputItem | None = await to_its_end(history.pop, self._link.stream)
        return item

    async def clear_session(self) -> None:
        """Take every item out of the history. The timeline keeps them, until `Log.erase`."""
        await to_its_end(history.clear, self._link.stream)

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


def link_of(session: KernelSession) -> Link:
    return session._own_link  # noqa: SLF001
