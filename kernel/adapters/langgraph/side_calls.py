"""The model calls that middleware makes for itself, such as a summariser's. No message holds them.

They are made outside any hook of ours, so one callback sees every call in the process, and passes
over all but these.
"""

import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.outputs import LLMResult
from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import var_child_runnable_config
from langchain_core.tracers.context import register_configure_hook

from ...events import Late, Reply
from ...journal.stream import Stream
from ...polling import seconds_since
from . import messages

# The nodes that `create_agent` makes of a middleware's hooks.
_HOOKS = (".before_agent", ".before_model", ".after_model", ".after_agent")


def count_side_calls(stream_of: Callable[[RunnableConfig], Stream | None]) -> None:
    """From now on. `stream_of` gives the session of a running node, if it has one."""
    handler = _SideCalls(stream_of)
    watch = ContextVar[BaseCallbackHandler | None]("kernel_side_calls", default=handler)
    register_configure_hook(watch, inheritable=False)


class _SideCalls(BaseCallbackHandler):
    ignore_chain = ignore_agent = ignore_retriever = ignore_custom_event = True

    def __init__(self, stream_of: Callable[[RunnableConfig], Stream | None]) -> None:
        self._stream_of = stream_of
        self._open: dict[UUID, tuple[Stream, float]] = {}

    def on_chat_model_start(
        self, serialized: Any, messages: Any, *, run_id: UUID, **about: Any
    ) -> None:
        metadata, config = about.get("metadata") or {}, var_child_runnable_config.get()
        in_a_hook = str(metadata.get("langgraph_node")).endswith(_HOOKS)
        is_aside = in_a_hook or "lc_internal_call" in metadata
        if is_aside and config and (stream := self._stream_of(config)):
            self._open[run_id] = stream, time.perf_counter()

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **about: Any) -> None:
        self._open.pop(run_id, None)

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **about: Any) -> None:
        if (call := self._open.pop(run_id, None)) is None:
            return
        stream, start = call
        message = getattr(response.generations[0][0], "message", None)
        for reply in messages.neutral(message)[:1] if message else ():
            assert isinstance(reply, Reply)
            id, took = reply.id or getattr(message, "id", None), seconds_since(start)
            facts = Reply("", model=reply.model, usage=reply.usage, id=id, duration=took)
            stream.append(Late(stream.now().state.run, facts))
