"""A projection of the session as the messages of the next model call."""

import asyncio
from collections.abc import Callable
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, convert_to_messages
from langchain_core.runnables import Runnable, RunnableConfig, RunnableLambda

from ...actions.recording import Basis, basis_of
from ...errors import InvalidInput
from ...log import Session
from . import messages, waiting
from .thread import Thread


class ModelInput:
    def __init__(
        self,
        running: Callable[[RunnableConfig], Thread],
        context: Callable[[Session], Any],
        system: str | None,
    ) -> None:
        if not callable(context):
            raise InvalidInput(
                "model_input takes a function of the session, such as "
                "functools.partial(projections.context, budget=8000)."
            )
        self._running, self._context, self._system = running, context, system

    def runnable(self) -> Runnable[Any, list[BaseMessage]]:
        def build(_: Any, config: RunnableConfig) -> list[BaseMessage]:
            waiting.until_saved(thread := self._running(config), config)
            return self._build(thread, config)

        async def abuild(_: Any, config: RunnableConfig) -> list[BaseMessage]:
            await waiting.auntil_saved(thread := self._running(config), config)
            return await asyncio.to_thread(self._build, thread, config)

        return RunnableLambda(build, afunc=abuild, name="model_input")

    def _build(self, thread: Thread, config: RunnableConfig) -> list[BaseMessage]:
        with thread.lock:
            for ns, id in waiting.current(config).items():
                if ns and (found := thread.checkpoint(ns, id)) and not found[1]["talk"]:
                    raise InvalidInput(
                        "model_input gives the thread's conversation, and this subgraph has "
                        "messages of its own. Send those to its model instead."
                    )
        if self._system is not None:
            thread.chat.system(self._system)
        context = self._context(thread.chat)
        sent = convert_to_messages(context.to("openai")["messages"])
        basis = basis_of(context)
        with thread.lock:
            thread.basis = basis
            return _with_originals(sent, thread) if _is_whole(basis) else sent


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
