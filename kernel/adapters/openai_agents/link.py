"""The way from the SDK's items into the log. Each run has one of its own."""

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any

from ...log import Session, stream_of
from ...runs.children import join_caller
from .. import lifecycle
from . import private
from .items import following, identity, to_events
from .recorder import Recorder, Sent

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
