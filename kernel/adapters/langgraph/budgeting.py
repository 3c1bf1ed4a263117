"""A projection of the session as the messages of the next model call."""

import asyncio
from collections.abc import Callable
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, convert_to_messages
from langchain_core.runnables import Runnable, RunnableConfig, RunnableLambda

from ...errors import InvalidInput
from ...runs.replies import Basis, basis_of
from ..lifecycle import Projection
from . import internals, messages, waiting
from .thread import Asked, Thread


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
