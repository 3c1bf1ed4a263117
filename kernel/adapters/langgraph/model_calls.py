"""Checking the limits before each model call, and counting the calls that no message holds.

A node calls its model outside any hook of ours, so one callback sees every call in the process, and
passes over those of other graphs.

A projection of the session as the messages of the next model call.
"""

import asyncio
import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, BaseMessage, convert_to_messages
from langchain_core.outputs import LLMResult
from langchain_core.runnables import Runnable, RunnableConfig, RunnableLambda
from langchain_core.runnables.config import var_child_runnable_config
from langchain_core.tracers.context import register_configure_hook
from langgraph.errors import GraphBubbleUp

from ... import errors
from ...errors import InvalidInput
from ...events import Late, Reply
from ...polling import seconds_since
from ...runs import guard, limits
from ...runs.replies import Basis, basis_of
from ..lifecycle import Projection
from . import internals, messages
from . import thread as waiting
from .thread import Asked, Thread
from .tools import calling_node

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


def model_input(
    thread_of: Callable[[RunnableConfig], Thread], context: Projection, system: str | None
) -> Runnable[Any, list[BaseMessage]]:
    def build(thread: Thread, config: RunnableConfig) -> list[BaseMessage]:
        sent, basis = messages_for(thread, config, context, system)
        thread.running.asked[None] = Asked(basis)
        return sent

    def invoke(_: Any, config: RunnableConfig) -> list[BaseMessage]:
        return build(waiting.until_saved(thread_of(config), config), config)

    async def ainvoke(_: Any, config: RunnableConfig) -> list[BaseMessage]:
        thread = await waiting.auntil_saved(thread_of(config), config)
        return await asyncio.to_thread(build, thread, config)

    return RunnableLambda(invoke, afunc=ainvoke, name="model_input")


def messages_for(
    thread: Thread, config: RunnableConfig, context: Projection, system: str | None
) -> tuple[list[BaseMessage], Basis | None]:
    with thread.lock:
        for ns, id in internals.current(config).items():
            if ns != thread.ns and (found := thread.checkpoint(ns, id)) and not found[1]["talk"]:
                raise InvalidInput(
                    "The context is the thread's conversation, and this subgraph has messages "
                    "of its own. Send those to its model, or pass them in as its input."
                )
    if system is not None:
        thread.chat.system(system)
    built = context(thread.chat)
    sent, basis = convert_to_messages(built.to("openai")["messages"]), basis_of(built)
    with thread.lock:
        return _with_originals(sent, thread) if _is_whole(basis) else sent, basis


def _is_whole(basis: Basis | None) -> bool:
    """Providers sign their reasoning for the exact conversation that came before it."""
    if basis is None:
        return True
    made = basis.receipt
    return made.past_tools and not (made.cut or made.shortened or made.notes or made.recalled)


def _with_originals(sent: list[BaseMessage], thread: Thread) -> list[BaseMessage]:
    """Replies that call tools go back as they came, with the reasoning that led to the calls."""
    originals: dict[tuple[str | None, ...], list[AIMessage]] = {}
    for place, entry in thread.ledger.shown.items():
        reply = thread.ledger.by_seq[place].value if entry.seq == place else None
        if isinstance(reply, AIMessage) and reply.tool_calls:
            originals.setdefault(_call_ids(reply), []).append(reply)
    return [
        messages.fresh(found[0]) if len(found := originals.get(_call_ids(m), [])) == 1 else m
        for m in sent
    ]


def _call_ids(message: BaseMessage) -> tuple[str | None, ...]:
    return tuple(call["id"] for call in getattr(message, "tool_calls", ()))
