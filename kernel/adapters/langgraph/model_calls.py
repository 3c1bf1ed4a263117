"""A graph's model calls: the context that they are sent, their limits, and their tokens.

A node calls its model outside any hook of ours. So one callback sees every call in the process,
and passes over those of graphs with other savers.
"""

import time
from asyncio import to_thread
from contextvars import ContextVar
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, convert_to_messages
from langchain_core.runnables import Runnable, RunnableConfig, RunnableLambda
from langchain_core.runnables.config import var_child_runnable_config
from langchain_core.tracers.context import register_configure_hook
from langgraph.errors import GraphBubbleUp
from msgspec.structs import replace

from ... import errors
from ...capture.http import adapters
from ...events import Late, Reply
from ...polling import seconds_since
from ...runs import guard, limits
from ...runs.replies import Basis, basis_of
from ..runs import Projection, facts_of
from . import internals, messages
from .ledger import Ledger
from .thread import Asked, Thread, Threads
from .tools import calling_node

# The nodes that `create_agent` makes of a middleware's hooks.
_HOOKS = (".before_agent", ".before_model", ".after_model", ".after_agent")


class LimitExceeded(errors.LimitExceeded, GraphBubbleUp):
    """LangGraph's retries and error handlers let this through."""


def model_input(threads: Threads, context: Projection, system: str | None) -> Runnable[Any, Any]:
    def build(thread: Thread, config: RunnableConfig) -> list[Any]:
        sent, basis = messages_for(thread, config, context, system)
        thread.running.asked[None] = Asked(basis)
        return sent

    def invoke(_: Any, config: RunnableConfig) -> list[Any]:
        return build(threads.of_node(config), config)

    async def ainvoke(_: Any, config: RunnableConfig) -> list[Any]:
        return await to_thread(build, await threads.aof_node(config), config)

    return RunnableLambda(invoke, afunc=ainvoke, name="model_input")


def messages_for(
    thread: Thread, config: RunnableConfig, context: Projection, system: str | None
) -> tuple[list[Any], Basis | None]:
    """The messages of `context(session)`, and what they were built from."""
    with thread.lock:
        steps = internals.current(config).items()
        subgraphs = [thread.checkpoint(ns, id)[1] for ns, id in steps if ns != thread.ns]
    if any(data and not data["talk"] for data in subgraphs):
        raise errors.InvalidInput(
            "The context is the thread's conversation, and this subgraph has messages "
            "of its own. Send those to its model, or pass them in as its input."
        )
    if system is not None:
        thread.chat.system(system)
    built = context(thread.chat)
    sent, basis = convert_to_messages(built.to("openai")["messages"]), basis_of(built)
    # Providers sign their reasoning for the exact conversation that came before it.
    if made := basis and basis.receipt:
        has_additions = made.notes or made.recalled
        if made.cut or made.shortened or has_additions or not made.past_tools:
            return sent, basis
    with thread.lock:
        return _with_reasoning(sent, thread.ledger), basis


def _with_reasoning(sent: list[Any], ledger: Ledger) -> list[Any]:
    """Replies that call tools go back as they came, with the reasoning that led to the calls."""
    originals: dict[tuple[str | None, ...], list[AIMessage]] = {}
    for place, entry in ledger.shown.items():
        if entry.seq == place and isinstance(reply := entry.value, AIMessage) and reply.tool_calls:
            originals.setdefault(_call_ids(reply), []).append(reply)
    return [
        messages.fresh(found[0]) if len(found := originals.get(_call_ids(m), [])) == 1 else m
        for m in sent
    ]


def _call_ids(message: object) -> tuple[str | None, ...]:
    return tuple(call["id"] for call in getattr(message, "tool_calls", ()))


class _Watch(BaseCallbackHandler):
    """Checks the limits before each model call, and counts the calls that no message holds."""

    ignore_chain = ignore_agent = ignore_retriever = ignore_custom_event = raise_error = True

    def __init__(self) -> None:
        # Each call's root thread, the thread for it if it is a middleware's own, and its start.
        self._open: dict[UUID, tuple[Thread, Thread | None, float]] = {}

    def on_chat_model_start(
        self, serialized: Any, messages: Any, *, run_id: UUID, **about: Any
    ) -> None:
        metadata, config = about.get("metadata") or {}, var_child_runnable_config.get() or {}
        if not (threads := _threads_of(config) or _threads_of(config := calling_node())):
            return
        root = threads.of(config)
        # Middleware makes these for itself, as a summariser does.
        in_a_hook = str(metadata.get("langgraph_node")).endswith(_HOOKS)
        is_aside = in_a_hook or "lc_internal_call" in metadata
        if is_aside or limits.are_set(root.stream.journal):
            # Until a step is saved, the session may not have begun this run, or joined its caller.
            is_early = is_aside or (guard.current.get() and not root.ledger.latest)
            waits = is_early and internals.saves_each_step(config)
            own = threads.of_node(config) if waits else root
            _require_within(root, metadata.get("ls_model_name"))
            self._open[run_id] = root, own if is_aside else None, time.perf_counter()

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **about: Any) -> None:
        self._open.pop(run_id, None)

    def on_llm_end(self, response: Any, *, run_id: UUID, **about: Any) -> None:
        if (call := self._open.pop(run_id, None)) is None:
            return
        root, aside_in, start = call
        message = getattr(response.generations[0][0], "message", None)
        if message and isinstance(reply := next(iter(messages.neutral(message)), None), Reply):
            facts = replace(
                facts_of(reply), id=reply.id or message.id, duration=seconds_since(start)
            )
            if aside_in:
                aside_in.stream.append(Late(aside_in.stream.now().state.run, facts))
            else:
                root.running.unsaved[message.id or run_id] = facts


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


def _threads_of(config: RunnableConfig | None) -> Threads | None:
    return Threads.of_saver(internals.checkpointer(config or {}))


def _is_asking() -> bool:
    """Whether a graph that is saved here is calling its model, so that a capture need not."""
    return bool(_threads_of(var_child_runnable_config.get())) and not guard.current.get()


adapters.append(_is_asking)
_watch = ContextVar[BaseCallbackHandler | None]("kernel_model_calls", default=_Watch())  # noqa: B039
register_configure_hook(_watch, inheritable=False)
