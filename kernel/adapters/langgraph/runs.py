"""What is put around each run of a graph: its turn, and a guard on each of its tool nodes."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, nullcontext
from functools import partial
from typing import Any

from langgraph.prebuilt import ToolNode
from langgraph.pregel import Pregel
from langgraph.types import Command

from ...errors import InvalidInput, LimitExceeded
from ...events import Decision, Event, Late, ToolCall, ToolResult, ToolStarted, call_of
from ...folds.calls import OpenCall, pending, uncertain_error
from ...folds.history import restated_run
from ...journal.view import View
from ...polling import to_its_end
from ...runs.run import fail
from ...runs.workers import Turn
from . import internals, model_calls
from .thread import Threads
from .tools import MIDDLEWARE_CHANNEL, Guard

# The first is that of a loop in which a node has called `interrupt`.
_PAUSED = ("pending", "interrupt_before", "interrupt_after", "draining")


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
            except model_calls.LimitExceeded as error:
                raise self._stopped(error) from None
            self._end()

    @asynccontextmanager
    async def aaround(self) -> AsyncIterator[None]:
        async with nullcontext() if self._is_subgraph else self._turn.aheld():
            await to_its_end(self._begin)
            try:
                yield
            except model_calls.LimitExceeded as error:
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
        running.after, running.stopped = 0 if resumes else self._began, None
        if resumes:
            self._resume()
        else:
            running.unsaved = {}

    def _stopped(self, error: LimitExceeded) -> LimitExceeded:
        """Fail the run, since LangGraph saves no error that it lets through. Give a plain error."""
        if self._is_subgraph:
            return error
        self._count_unsaved()
        fail(self._stream, plain := LimitExceeded(str(error), limit=error.limit))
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
        """The open calls that no guard has claimed or is known to be going to."""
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
