"""What is put around each run of a graph: its turn, its guards, its limits and its context.

A node calls its model outside any hook of ours. So one callback sees every call in the process,
and passes over those of graphs with other savers.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, convert_to_messages
from langchain_core.runnables import Runnable, RunnableConfig, RunnableLambda
from langchain_core.runnables.config import var_child_runnable_config
from langchain_core.tracers.context import register_configure_hook
from langgraph.errors import GraphBubbleUp
from langgraph.prebuilt import ToolNode
from langgraph.pregel import Pregel
from langgraph.types import Command
from msgspec.structs import replace

from ... import errors
from ...capture.http import adapters
from ...errors import InvalidInput
from ...events import Decision, Event, Late, Reply, ToolCall, ToolResult, ToolStarted, call_of
from ...folds.calls import OpenCall, pending, uncertain_error
from ...folds.history import restated_run
from ...journal.view import View
from ...polling import seconds_since, to_its_end
from ...runs import guard, limits
from ...runs.replies import Basis, basis_of
from ...runs.run import fail
from ...runs.workers import Turn
from ..recorder import Projection, facts_of
from . import internals, messages
from .ledger import Ledger
from .thread import Asked, Thread, Threads
from .tools import MIDDLEWARE_CHANNEL, Guard, calling_node

# The first is that of a loop in which a node has called `interrupt`.
_PAUSED = ("pending", "interrupt_before", "interrupt_after", "draining")
# The nodes that `create_agent` makes of a middleware's hooks.
_HOOKS = (".before_agent", ".before_model", ".after_model", ".after_agent")


class LimitExceeded(errors.LimitExceeded, GraphBubbleUp):
    """LangGraph's retries and error handlers let this through. Reports go by its name."""


class GraphRun:
    """One run of LangGraph's `loop`. A subgraph's is a run too, but takes no turn."""

    def __init__(self, loop: Any) -> None:
        self._loop, threads = loop, Threads.of_saver(loop.checkpointer)
        assert threads is not None
        self._root = root = threads.of(loop.config)
        self._stream, self._running = root.stream, root.running
        # A node may run a graph on a thread of its own, which is no subgraph.
        self._is_subgraph = loop.is_nested and loop.config["configurable"].get("checkpoint_ns")
        self._turn = Turn(root.stream, threads.busy)
        self._guarded, self._began = set[str](), 0

    @contextmanager
    def around(self) -> Iterator[None]:
        with nullcontext() if self._is_subgraph else self._turn.held():
            self._begin()
            try:
                yield
            except LimitExceeded as error:
                raise self._stopped(error) from None
            self._end()

    @asynccontextmanager
    async def aaround(self) -> AsyncIterator[None]:
        async with nullcontext() if self._is_subgraph else self._turn.aheld():
            await to_its_end(self._begin)
            try:
                yield
            except LimitExceeded as error:
                raise await to_its_end(self._stopped, error) from None
            await to_its_end(self._end)

    def _begin(self) -> None:
        loop, running = self._loop, self._running
        if loop.durability != "exit":
            self._guarded = _guarded_tools(loop.nodes, set())
            if MIDDLEWARE_CHANNEL not in loop.specs:
                loop.nodes = {name: self._with_guard(node) for name, node in loop.nodes.items()}
        if self._is_subgraph:
            running.guarded |= self._guarded
            return
        running.turn, running.guarded, running.claimed = self._turn, set(self._guarded), set()
        self._began = self._stream.now().seq
        resumes = loop.input is None or isinstance(loop.input, Command)
        running.after, running.stopped = 0, None
        if resumes:
            self._resume()
        else:
            running.after, running.unsaved = self._began, {}

    def _stopped(self, error: errors.LimitExceeded) -> errors.LimitExceeded:
        """Fail the run, since LangGraph saves no error that it lets through. Give a plain error."""
        if self._is_subgraph:
            return error
        self._count_unsaved()
        fail(self._stream, plain := errors.LimitExceeded(str(error), limit=error.limit))
        return error if self._loop.is_nested else plain

    def _count_unsaved(self) -> None:
        """Store the model calls whose replies no node kept, so that a restart renews no limit."""
        replies, self._running.unsaved = self._running.unsaved.values(), {}
        if replies:
            self._stream.append(*(Late(self._stream.now().state.run, reply) for reply in replies))

    def _resume(self) -> None:
        """A node that runs tools by itself starts over, so its calls are claimed on its behalf."""
        stream = self._stream
        self._allow_calls_of_update()

        def claims(view: View) -> list[Event]:
            calls = self._unguarded(view)
            if doubted := pending(call for call in calls if call.doubt):
                raise uncertain_error(stream.id, doubted, "")
            self._running.claimed = {call.seq for call in calls}
            return [ToolStarted(call.seq) for call in calls]

        if self._unguarded(stream.now()):
            stream.transact(claims, sync=True)
        self._require_no_settled_call()

    def _allow_calls_of_update(self) -> None:
        """No graph has run since `update_state` made these, or it would have claimed them."""
        with self._root.read() as ledger:
            _, latest = self._root.checkpoint("", ledger.latest.get(""))
            if latest.get("metadata", {}).get("source") != "update":
                return
            since = ledger.checkpoints[""].get(latest["parent"], 0)
        calls = (call for call in self._stream.now().state.unanswered if call.doubt == "unguarded")
        new = (c for c in calls if c.seq > since and c.made and restated_run(c.made) is None)
        self._stream.append(*(Decision(call.seq, True) for call in new))

    def _require_no_settled_call(self) -> None:
        """Only a guard gives the graph a result that a person has recorded."""
        with self._root.read() as ledger:
            saved = ledger.checkpoints.get("", {}).get(ledger.latest.get("", ""), 0)
            since = [entry.event for entry in ledger.between(saved, ledger.seq) if entry.records]
        for result in since:
            is_settled = isinstance(result, ToolResult) and result.wire is None
            call = self._stream.record(call_of(result) or 0) if is_settled else None
            if call and self._is_unguarded(call.event):
                raise InvalidInput(
                    f"The call at event {call.seq} is settled, but its node runs tools by itself "
                    "and would run it again. Give the graph the result with update_state, or send "
                    "a new message."
                )

    def _end(self) -> None:
        """A graph that has paused in good order has not run its open calls, so they are allowed."""
        if self._is_subgraph:
            return
        self._count_unsaved()
        if self._loop.status in _PAUSED:
            calls = (call.seq for call in self._unguarded(self._stream.now()) if call.doubt)
            own = [seq for seq in calls if seq > self._began or seq in self._running.claimed]
            self._stream.append(*(Decision(seq, True) for seq in own))

    def _unguarded(self, view: View) -> list[OpenCall]:
        """The open calls that no guard has claimed, and none is known to stand before."""
        return [c for c in view.state.unanswered if not c.key and self._is_unguarded(c.made)]

    def _is_unguarded(self, call: object) -> bool:
        return type(call) is ToolCall and call.guarded is False and call.name not in self._guarded

    def _with_guard(self, node: Any) -> Any:
        tools = node.bound
        if not isinstance(tools, ToolNode) or _has_guard(tools):
            return node
        guard = Guard(self._root.threads, channel=internals.messages_key(tools))
        inner, ainner = internals.wrappers(tools)
        ainner = ainner or (inner and partial(_on_a_thread, inner))
        wrap, awrap = partial(_nested, guard.run, inner), partial(_nested, guard.arun, ainner)
        return node.copy({"bound": internals.wrapped(tools, wrap, awrap)})


def _guarded_tools(nodes: Mapping[str, Any], seen: set[int]) -> set[str]:
    """The names of the tools that a guard will stand before, in these nodes and their subgraphs."""
    names = set[str]()
    for node in nodes.values():
        for part in internals.parts(node):
            if isinstance(part, ToolNode) and (part is node.bound or _has_guard(part)):
                names.update(part.tools_by_name)
            saves = isinstance(part, Pregel) and part.checkpointer is not False
            if saves and id(part) not in seen:
                seen.add(id(part))
                names |= _guarded_tools(part.nodes, seen)
    return names


def _has_guard(node: ToolNode) -> bool:
    return isinstance(getattr(internals.wrappers(node)[0], "__self__", None), Guard)


def _nested(outer: Any, inner: Any, request: Any, execute: Any) -> Any:
    return outer(request, (lambda given: inner(given, execute)) if inner else execute)


async def _on_a_thread(wrap: Any, request: Any, execute: Any) -> Any:
    """A sync wrapper in an async graph."""
    loop = asyncio.get_running_loop()
    return await asyncio.to_thread(
        wrap, request, lambda given: asyncio.run_coroutine_threadsafe(execute(given), loop).result()
    )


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
            took = seconds_since(start)
            facts = replace(facts_of(reply), id=reply.id or message.id, duration=took)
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


def model_input(threads: Threads, context: Projection, system: str | None) -> Runnable[Any, Any]:
    def build(thread: Thread, config: RunnableConfig) -> list[Any]:
        sent, basis = messages_for(thread, config, context, system)
        thread.running.asked[None] = Asked(basis)
        return sent

    def invoke(_: Any, config: RunnableConfig) -> list[Any]:
        return build(threads.of_node(config), config)

    async def ainvoke(_: Any, config: RunnableConfig) -> list[Any]:
        return await asyncio.to_thread(build, await threads.aof_node(config), config)

    return RunnableLambda(invoke, afunc=ainvoke, name="model_input")


def messages_for(
    thread: Thread, config: RunnableConfig, context: Projection, system: str | None
) -> tuple[list[Any], Basis | None]:
    """The messages of `context(session)`, and what they were built from."""
    with thread.lock:
        steps = internals.current(config).items()
        subgraphs = [thread.checkpoint(ns, id)[1] for ns, id in steps if ns != thread.ns]
    if any(data and not data["talk"] for data in subgraphs):
        raise InvalidInput(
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


adapters.append(_is_asking)
_watch = ContextVar[BaseCallbackHandler | None]("kernel_model_calls", default=_Watch())  # noqa: B039
register_configure_hook(_watch, inheritable=False)
