"""Checking the limits before each model call, and counting the calls that no message holds.

A node calls its model outside any hook of ours, so one callback sees every call in the process, and
passes over those of other graphs.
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
from langgraph.errors import GraphBubbleUp

from ... import errors
from ...events import Late, Reply
from ...polling import seconds_since
from ...runs import guard, limits
from . import internals, messages, waiting
from .thread import Thread
from .tool_calls import calling_node

# The nodes that `create_agent` makes of a middleware's hooks.
_HOOKS = (".before_agent", ".before_model", ".after_model", ".after_agent")


class LimitExceeded(errors.LimitExceeded, GraphBubbleUp):
    """LangGraph's retries and error handlers let this through."""


def watch(root_of: Callable[[RunnableConfig], Thread | None]) -> None:
    """From now on. `root_of` gives the thread of a running node, if it has one."""
    handler = _ModelCalls(root_of)
    calls = ContextVar[BaseCallbackHandler | None]("kernel_model_calls", default=handler)
    register_configure_hook(calls, inheritable=False)


class _ModelCalls(BaseCallbackHandler):
    ignore_chain = ignore_agent = ignore_retriever = ignore_custom_event = raise_error = True

    def __init__(self, root_of: Callable[[RunnableConfig], Thread | None]) -> None:
        self._root_of = root_of
        self._open: dict[UUID, tuple[Thread, Thread | None, float]] = {}

    def on_chat_model_start(
        self, serialized: Any, messages: Any, *, run_id: UUID, **about: Any
    ) -> None:
        metadata, config = about.get("metadata") or {}, var_child_runnable_config.get() or {}
        root = self._root_of(config) or self._root_of(config := calling_node())
        # Middleware makes these for itself, as a summariser does.
        in_a_hook = str(metadata.get("langgraph_node")).endswith(_HOOKS)
        is_aside = in_a_hook or "lc_internal_call" in metadata
        if root and (is_aside or limits.are_set(root.stream.journal)):
            # Until a step is saved, the session may not have begun this run, or joined its caller.
            is_early = is_aside or (guard.current.get() and not root.latest)
            waits = is_early and internals.saves_each_step(config)
            own = waiting.until_saved(root, config) if waits else root
            _require_within(root, metadata.get("ls_model_name"))
            self._open[run_id] = root, own if is_aside else None, time.perf_counter()

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **about: Any) -> None:
        self._open.pop(run_id, None)

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **about: Any) -> None:
        if (call := self._open.pop(run_id, None)) is None:
            return
        root, aside_in, start = call
        message = getattr(response.generations[0][0], "message", None)
        for reply in messages.neutral(message)[:1] if message else ():
            assert isinstance(reply, Reply)
            id, took = getattr(message, "id", None), seconds_since(start)
            facts = Reply(
                "", model=reply.model, usage=reply.usage, id=reply.id or id, duration=took
            )
            if aside_in:
                aside_in.stream.append(Late(aside_in.stream.now().state.run, facts))
            else:
                root.running.unsaved[id or run_id] = facts


def _require_within(root: Thread, model: str | None) -> None:
    """Once stopped, a run stays stopped, whatever has caught the error."""
    running = root.running
    try:
        with running.lock:
            view, unsaved = root.stream.now(), [*running.unsaved.values()]
            limits.require_within(view, model, unsaved=unsaved, after=running.after)
    except errors.LimitExceeded as error:
        running.stopped = error
    if running.stopped:
        raise LimitExceeded(str(running.stopped), limit=running.stopped.limit)
