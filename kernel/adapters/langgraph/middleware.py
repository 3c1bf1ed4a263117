"""The guard, the budget and the record of each model call, for LangChain's `create_agent`."""

import asyncio
import uuid
from collections.abc import Awaitable, Callable
from typing import Annotated, Any, NotRequired

from langchain.agents.middleware import AgentMiddleware, AgentState, ModelRequest, ModelResponse
from langchain.agents.middleware.types import PrivateStateAttr
from langchain_core.messages import AIMessage, BaseMessage, SystemMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.utils.function_calling import convert_to_openai_tool
from langgraph.channels import UntrackedValue
from langgraph.config import get_config
from langgraph.prebuilt.tool_node import ToolCallRequest
from msgspec.structs import replace

from ...formats.settings import settings_of
from ...runs import replies
from ...runs.replies import Basis
from ..lifecycle import Projection
from . import model_calls as budgeting
from . import thread as waiting
from .thread import Asked, Thread
from .tools import Guard, ModelWatch, watched

_Request = ModelRequest[Any]
_Response = ModelResponse[Any]


class _State(AgentState[Any]):
    # Never written. See `MIDDLEWARE_CHANNEL`.
    kernel_guard: NotRequired[Annotated[bool, UntrackedValue, PrivateStateAttr]]


class KernelMiddleware(AgentMiddleware[Any, Any, Any]):
    state_schema = _State

    def __init__(self, guard: Guard, context: Projection | None) -> None:
        self._guard, self._context = guard, context

    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[..., Any]) -> Any:
        return self._guard.run(request, handler)

    async def awrap_tool_call(self, request: ToolCallRequest, handler: Callable[..., Any]) -> Any:
        return await self._guard.arun(request, handler)

    def wrap_model_call(
        self, request: _Request, handler: Callable[[_Request], _Response]
    ) -> _Response:
        config = get_config()
        thread = waiting.until_saved(self._guard.thread_of(config), config)
        request, basis = self._fitted(thread, config, request)
        with watched(watch := ModelWatch()):
            response = handler(request)
        _record(thread, request, basis, watch, response)
        return response

    async def awrap_model_call(
        self, request: _Request, handler: Callable[[_Request], Awaitable[_Response]]
    ) -> _Response:
        config = get_config()
        thread = await waiting.auntil_saved(self._guard.thread_of(config), config)
        request, basis = await asyncio.to_thread(self._fitted, thread, config, request)
        with watched(watch := ModelWatch()):
            response = await handler(request)
        await asyncio.to_thread(_record, thread, request, basis, watch, response)
        return response

    def _fitted(
        self, thread: Thread, config: RunnableConfig, request: _Request
    ) -> tuple[_Request, Basis | None]:
        """The request with the context in place of its messages, if there is a context."""
        if self._context is None:
            return request, None
        prompt = request.system_message
        # The session has one set of instructions, and the graph's messages may open with theirs.
        both = [m.text for m in [prompt, *request.messages[:1]] if isinstance(m, SystemMessage)]
        system = "\n\n".join(dict.fromkeys(both)) if prompt else None
        built, basis = budgeting.messages_for(thread, config, self._context, system)
        sent: list[Any] = [*built]
        opening = sent.pop(0) if sent and isinstance(sent[0], SystemMessage) else None
        # The agent's own message may hold more than text, such as a mark for the cache.
        if prompt and opening and prompt.text == opening.text:
            opening = prompt
        return request.override(system_message=opening, messages=sent), basis


def _record(
    thread: Thread, request: _Request, basis: Basis | None, watch: ModelWatch, response: _Response
) -> None:
    """Store the prompt and the settings. The rest waits until LangGraph saves the reply."""
    reply = next((m for m in response.result if isinstance(m, AIMessage)), None)
    if reply is None:
        return
    if sent := watch.sent:
        if basis is None and isinstance(sent[0], SystemMessage) and thread.ledger.opening is None:
            replies.instruct(thread.stream, sent[0].text)
        replies.answer(thread.stream, [], None, _settings(request, watch))
    built: list[BaseMessage] = [*filter(None, [request.system_message]), *request.messages]
    if basis and sent != built:
        # Inner middleware changed the request, so `explain` must not say that it is exact.
        basis = replace(basis, receipt=replace(basis.receipt, digest="changed"))
    reply.id = reply.id or str(uuid.uuid4())
    thread.running.asked[reply.id] = Asked(basis, watch.duration, watch.first_token, guarded=True)


def _settings(request: _Request, watch: ModelWatch) -> dict[str, Any]:
    """What the model says that it was called with, and else what the agent asked for."""
    given = {**request.model_settings, **watch.settings}
    if request.tools and "tools" not in given:
        given["tools"] = [
            tool if isinstance(tool, dict) else convert_to_openai_tool(tool)
            for tool in request.tools
        ]
    return settings_of({k: v for k, v in given.items() if v is not None and k != "_type"})
