"""The SDK's `Session` protocol on a session of the log."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

from agents import SessionSettings, TResponseInputItem
from agents.memory import SessionABC
from agents.memory.session_settings import coerce_session_settings, resolve_session_limit
from agents.run_config import CallModelData, ModelInputData

from ...session import Session
from .. import lifecycle
from . import history
from .items import following, identity, to_events

if TYPE_CHECKING:
    from .recorder import Recorder


class KernelSession(SessionABC):
    """Stands in for `SQLiteSession`: pass it as `Runner.run(..., session=)`.

    Items are stored in `chat` as ordinary events, and come back as they went in.
    """

    def __init__(
        self, chat: Session, *, session_settings: SessionSettings | dict[str, Any] | None = None
    ) -> None:
        lifecycle.check_session(chat)
        self.session_id = chat.id
        self.session_settings = coerce_session_settings(session_settings or SessionSettings())
        self._chat = chat
        self._recorder: Recorder | None = None
        # What `model_input` built for the model call that has no recorded reply yet.
        self._sent: Any = None
        # The history that was last read, until an item is added; and input that was added early.
        self._read: list[Any] | None = None
        self._early: list[Any] = []

    async def get_items(self, limit: int | None = None) -> list[TResponseInputItem]:
        """The latest `limit` items, oldest first. The default limit is that of the settings."""
        limit = resolve_session_limit(limit, self.session_settings)
        self._read = await asyncio.to_thread(history.latest, self._chat, limit)
        self._early = []
        return list(self._read)

    async def add_items(self, items: list[TResponseInputItem]) -> None:
        """Store the items, apart from those that `KernelHooks` has already recorded."""
        if items:
            await lifecycle.off_loop(self._add, items)

    async def pop_item(self) -> TResponseInputItem | None:
        """Take the latest item out of the history and return it. The timeline keeps it."""
        item: TResponseInputItem | None = await lifecycle.off_loop(history.pop, self._chat)
        return item

    async def clear_session(self) -> None:
        """Take every item out of the history. The timeline keeps them, until `Log.erase`."""
        await lifecycle.off_loop(history.clear, self._chat)

    def model_input(
        self, context: lifecycle.Projection
    ) -> Callable[[CallModelData[Any]], Awaitable[ModelInputData]]:
        """A `RunConfig.call_model_input_filter` that sends `context(chat)` as the history.

        For a budget, pass `functools.partial(projections.context, budget=8000)`.
        """
        lifecycle.check_projection(context)

        def build(given: ModelInputData) -> ModelInputData:
            instructions = given.instructions
            self._add_input(given.input)
            if self._recorder:
                self._recorder.catch_up()
            lifecycle.instruct(self._chat, instructions)
            self._sent = context(self._chat)
            items = self._sent.to("openai-responses")["input"]
            if isinstance(items, str):
                items = [{"role": "user", "content": items}]
            return ModelInputData(items, instructions)

        async def model_input(data: CallModelData[Any]) -> ModelInputData:
            return await lifecycle.off_loop(build, data.model_data)

        return model_input

    def _add(self, items: list[Any]) -> None:
        events = to_events(items)
        early, self._early, self._read = self._early, [], None
        if early and identity(early[-1]) == identity(items[-1]):
            return
        if self._recorder:
            self._recorder.add(items)
        else:
            sent, self._sent = self._sent, None
            lifecycle.append(self._chat, events, sent)

    def _add_input(self, model_input: list[Any]) -> None:
        """A streamed run saves its input only after the first request is made up: too late."""
        read, self._read = self._read, None
        new = [] if read is None else following(read, model_input)
        if any(item.get("role") == "user" for item in new):
            self._sent = None
            self._add(new)
            self._early = new
