"""Callbacks that see what a model or a tool is really given, past any inner middleware."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import BaseMessage
from langchain_core.tracers.context import register_configure_hook

from ...polling import seconds_since

_watch: ContextVar[BaseCallbackHandler | None] = ContextVar("kernel_watch", default=None)
register_configure_hook(_watch, inheritable=False)


@contextmanager
def watched(watch: BaseCallbackHandler) -> Iterator[None]:
    token = _watch.set(watch)
    try:
        yield
    finally:
        _watch.reset(token)


class ModelWatch(BaseCallbackHandler):
    """The last call of a model, which after a retry or a fallback is the one that answered."""

    run_inline = True

    def __init__(self) -> None:
        self.sent: list[BaseMessage] | None = None
        self.settings: dict[str, Any] = {}
        self.duration: float | None = None
        self.first_token: float | None = None

    def on_chat_model_start(self, serialized: Any, messages: Any, **about: Any) -> None:
        self.sent, self.settings = messages[0], about.get("invocation_params") or {}
        self.first_token, self._start = None, time.perf_counter()

    def on_llm_new_token(self, token: Any, **about: Any) -> None:
        self.first_token = self.first_token or self._elapsed()

    def on_llm_end(self, response: Any, **about: Any) -> None:
        self.duration = self._elapsed()

    def _elapsed(self) -> float | None:
        return None if self.sent is None else seconds_since(self._start)


class ToolWatch(BaseCallbackHandler):
    """Tells `starting` the name and arguments of the tool that is about to run for one call.

    `error` is what its last try raised.
    """

    raise_error = True

    def __init__(self, id: str | None, ns: str, starting: Callable[[str, Any], None]) -> None:
        self._call, self._starting = (id, ns), starting
        self.error: BaseException | None = None

    def on_tool_start(self, serialized: dict[str, Any], input_str: str, **about: Any) -> None:
        ns = (about.get("metadata") or {}).get("langgraph_checkpoint_ns")
        if (about.get("tool_call_id"), ns) == self._call and about.get("inputs") is not None:
            self.error = None
            self._starting(serialized["name"], about["inputs"])

    def on_tool_error(self, error: BaseException, **about: Any) -> None:
        self.error = error
