"""The guard, the budget and the record of each model call, for LangChain's `create_agent`."""

import time
import uuid
from asyncio import to_thread
from collections.abc import Callable
from typing import Annotated, Any, NotRequired

from langchain.agents.middleware import AgentMiddleware, AgentState, ModelRequest, ModelResponse
from langchain.agents.middleware.types import PrivateStateAttr
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, SystemMessage
from langchain_core.utils.function_calling import convert_to_openai_tool
from langgraph.channels import UntrackedValue
from langgraph.config import get_config
from msgspec.structs import replace

from ...formats.payloads import without, without_nulls
from ...formats.settings import settings_of
from ...polling import seconds_since
from ...runs import replies
from ..recorder import Projection
from .runs import messages_for
from .thread import Asked, Thread
from .tools import Guard, watched


class _State(AgentState[Any]):
    # Never written. See `MIDDLEWARE_CHANNEL`.
    kernel_guard: NotRequired[Annotated[bool, UntrackedValue, PrivateStateAttr]]


class KernelMiddleware(AgentMiddleware[Any, Any, Any]):
    state_schema = _State

    def __init__(self, guard: Guard, context: Projection | None) -> None:
        self._guard, self._context = guard, context

    def wrap_tool_call(self, request: Any, handler: Callable[..., Any]) -> Any:
        return self._guard.run(request, handler)

    async def awrap_tool_call(self, request: Any, handler: Callable[..., Any]) -> Any:
        return await self._guard.arun(request, handler)

    def wrap_model_call(self, request: Any, handler: Callable[..., Any]) -> Any:
        call = _ModelCall(self._guard.threads.of_node(get_config()), request, self._context)
        with watched(call):
            response = handler(call.request)
        return call.record(response)

    async def awrap_model_call(self, request: Any, handler: Callable[..., Any]) -> Any:
        thread = await self._guard.threads.aof_node(get_config())
        call = await to_thread(_ModelCall, thread, request, self._context)
        with watched(call):
            response = await handler(call.request)
        return await to_thread(call.record, response)


class _ModelCall(BaseCallbackHandler):
    """One `request`, fitted to the context, and what the model is really sent for it.

    After a retry or a fallback, that is the last call of a model, since that one answered.
    """

    run_inline = True

    def __init__(self, thread: Thread, request: ModelRequest[Any], context: Projection | None):
        self._thread, self.request, self._asked = thread, request, Asked(guarded=True)
        self._sent: list[Any] = []
        if context is not None:
            self._fit(context)

    def on_chat_model_start(self, serialized: Any, messages: Any, **about: Any) -> None:
        self._sent, self._parameters = messages[0], about.get("invocation_params") or {}
        self._asked.first_token, self._start = None, time.perf_counter()

    def on_llm_new_token(self, token: Any, **about: Any) -> None:
        if self._sent and not self._asked.first_token:
            self._asked.first_token = seconds_since(self._start)

    def on_llm_end(self, response: Any, **about: Any) -> None:
        if self._sent:
            self._asked.duration = seconds_since(self._start)

    def record(self, response: ModelResponse[Any]) -> ModelResponse[Any]:
        """Store the prompt and the settings. The rest waits until LangGraph saves the reply."""
        thread, request, sent, basis = self._thread, self.request, self._sent, self._asked.basis
        reply = next((m for m in response.result if isinstance(m, AIMessage)), None)
        if reply is None:
            return response
        if sent:
            if not basis and isinstance(sent[0], SystemMessage) and thread.ledger.opening is None:
                replies.instruct(thread.stream, sent[0].text)
            replies.answer(thread.stream, [], None, self._settings())
        if basis and sent != [*filter(None, [request.system_message]), *request.messages]:
            # Inner middleware changed the request, so `explain` must not say that it is exact.
            self._asked.basis = replace(basis, receipt=replace(basis.receipt, digest="changed"))
        reply.id = reply.id or str(uuid.uuid4())
        thread.running.asked[reply.id] = self._asked
        return response

    def _fit(self, context: Projection) -> None:
        prompt, first = self.request.system_message, self.request.messages[:1]
        # The session has one set of instructions, and the graph's messages may open with theirs.
        both = [m.text for m in [prompt, *first] if isinstance(m, SystemMessage)]
        system = "\n\n".join(dict.fromkeys(both)) if prompt else None
        sent, self._asked.basis = messages_for(self._thread, get_config(), context, system)
        opening = sent.pop(0) if sent and isinstance(sent[0], SystemMessage) else None
        # The agent's own message may hold more than text, such as a mark for the cache.
        if prompt and opening and prompt.text == opening.text:
            opening = prompt
        self.request = self.request.override(system_message=opening, messages=sent)

    def _settings(self) -> dict[str, Any]:
        """What the model says that it was called with, and else what the agent asked for."""
        given, tools = {**self.request.model_settings, **self._parameters}, self.request.tools
        if tools and "tools" not in given:
            given["tools"] = [
                t if isinstance(t, dict) else convert_to_openai_tool(t) for t in tools
            ]
        return settings_of(without_nulls(without(given, "_type")))
