"""The checkpointer: LangGraph's interface, and the options that put the guard in a graph."""

import builtins
from asyncio import to_thread
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any

from langchain_core.messages import BaseMessage
from langchain_core.runnables import Runnable, RunnableConfig
from langchain_core.tools import BaseTool
from langgraph.checkpoint.base import BaseCheckpointSaver, Checkpoint, CheckpointTuple
from langgraph.prebuilt import ToolNode

from ...errors import InvalidInput, missing_extra
from ...inputs import RESERVED
from ...journal.family import parent_of
from ...log import Log, journal_of
from ...polling import apoll, poll
from ...runs.terms import OnUncertain
from ...runs.workers import OnBusy, check_policy
from ..runs import Projection, check_projection
from . import checkpoints, internals, model_calls, state
from .checkpoints import Writes, place_of
from .runs import GraphRun
from .thread import Threads
from .tools import Guard

if TYPE_CHECKING:
    from langchain.agents.middleware import AgentMiddleware

# LangGraph saves on several threads at once. Each save waits this long for the one that it
# follows, so that messages are stored in order. If it gives up, the next checkpoint mends that.
_PATIENCE = 2.0


class KernelSaver(BaseCheckpointSaver[Any]):
    """A checkpointer, sync and async, that stores a thread as a session and each message once.

    The calls of a graph's tool nodes run at most once. `user_key` names the entry of
    `config["configurable"]` that holds the session's user. `busy` is as in `Session.run`.
    """

    def __init__(self, log: Log, *, user_key: str | None = None, busy: OnBusy = "wait") -> None:
        if not isinstance(log, Log):
            raise InvalidInput("KernelSaver takes an open log: KernelSaver(kernel.open(path)).")
        check_policy(busy)
        super().__init__(serde=state.SERDE)
        self._threads = Threads(log, user_key, busy)

    def tool_node(
        self,
        tools: Sequence[BaseTool | Callable[..., Any]],
        *,
        uncertain: OnUncertain = "raise",
        **options: Any,
    ) -> ToolNode:
        """A `ToolNode`, with its `options`, that runs each call at most once.

        A call that may have run raises `UncertainCall`, or is reported to the model as such.
        """
        if options.keys() & {"wrap_tool_call", "awrap_tool_call"}:
            raise InvalidInput("tool_node wraps the calls itself. Wrap the tools' own functions.")
        hint = 'tool_node(tools, uncertain="report")'
        raises, channel = "handle_tool_errors" in options, options.get("messages_key", "messages")
        guard = Guard(self._threads, uncertain, hint, raises=raises, channel=channel)
        return ToolNode(tools, wrap_tool_call=guard.run, awrap_tool_call=guard.arun, **options)

    def middleware(
        self, *, uncertain: OnUncertain = "raise", context: Projection | None = None
    ) -> "AgentMiddleware[Any, Any, Any]":
        """For LangChain's `create_agent`, first in the list: runs each call at most once.

        It records the prompt, the settings and the model's time. With a `context`, such as
        `partial(projections.context, budget=8000)`, the model is sent that.
        """
        try:
            from .middleware import KernelMiddleware
        except ImportError as error:
            raise missing_extra("langchain", "saver.middleware") from error
        if context is not None:
            check_projection(context)
        hint = 'saver.middleware(uncertain="report")'
        return KernelMiddleware(Guard(self._threads, uncertain, hint), context)

    def model_input(
        self, context: Projection, *, system: str | None = None
    ) -> Runnable[Any, builtins.list[BaseMessage]]:
        """A runnable that gives, inside a node, the messages of `context(session)`.

        Pass `partial(projections.context, budget=8000)`. The budget includes `system`.
        """
        check_projection(context)
        return model_calls.model_input(self._threads, context, system)

    def get_next_version(self, current: Any, channel: None) -> Any:
        """A number, but text where a thread came from a saver whose versions are text."""
        if isinstance(current, str):
            return f"{int(current.partition('.')[0]) + 1:032}"
        return (current or 0) + 1

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        """The checkpoint that `config` names, or the latest of its thread and namespace."""
        ns, id = place_of(config)
        with (thread := self._threads.of(config).holder(ns)).read() as ledger:
            if ns == thread.ns:
                thread.running.loaded = ledger.seq
            return checkpoints.load(thread, ns, id or ledger.latest.get(ns), {})

    def list(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> Iterator[CheckpointTuple]:
        """Checkpoints, newest first: of one thread, or of all when `config` names none."""
        settings, (_, bound) = (config or {}).get("configurable", {}), place_of(before or {})
        found = sorted(self._places(settings), key=lambda place: place[:2], reverse=True)

        def loaded() -> Iterator[CheckpointTuple]:
            for id, ns, its in found:
                if id == (settings.get("checkpoint_id") or id) and (not bound or id < bound):
                    with (thread := self._threads.of(its).holder(ns)).read():
                        saved = checkpoints.load(thread, ns, id, filter or {})
                    yield from [saved] if saved else ()

        return islice(loaded(), None if limit is None else max(limit, 0))

    def put(
        self, config: RunnableConfig, checkpoint: Checkpoint, metadata: Any, new_versions: Any
    ) -> RunnableConfig:
        """Store a checkpoint and its new messages in one transaction."""
        poll(partial(self._may_put, config, metadata), _PATIENCE)
        return checkpoints.put(self._threads, config, checkpoint, metadata, new_versions)

    def put_writes(
        self, config: RunnableConfig, writes: Writes, task_id: str, task_path: str = ""
    ) -> None:
        """Store what one task wrote, and its new messages, in one transaction."""
        poll(partial(self._may_write, config, task_id), _PATIENCE)
        checkpoints.put_writes(self._threads, config, writes, task_id, task_path)

    def delete_thread(self, thread_id: str) -> None:
        """Erase the thread's session for good. Its id can be used again."""
        self._threads.erase(thread_id)

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return await to_thread(self.get_tuple, config)

    async def alist(
        self, config: RunnableConfig | None, **options: Any
    ) -> AsyncIterator[CheckpointTuple]:
        found = await to_thread(self.list, config, **options)
        while item := await to_thread(lambda: next(found, None)):
            yield item

    async def aput(
        self, config: RunnableConfig, checkpoint: Checkpoint, metadata: Any, new_versions: Any
    ) -> RunnableConfig:
        await apoll(partial(self._may_put, config, metadata), _PATIENCE)
        given = config, checkpoint, metadata, new_versions
        return await to_thread(checkpoints.put, self._threads, *given)

    async def aput_writes(
        self, config: RunnableConfig, writes: Writes, task_id: str, task_path: str = ""
    ) -> None:
        await apoll(partial(self._may_write, config, task_id), _PATIENCE)
        await to_thread(checkpoints.put_writes, self._threads, config, writes, task_id, task_path)

    async def adelete_thread(self, thread_id: str) -> None:
        await to_thread(self.delete_thread, thread_id)

    def _may_put(self, config: RunnableConfig, metadata: Any) -> bool:
        """A subgraph's checkpoint follows the root one that it runs from."""
        root = (metadata.get("parents") or {}).get("")
        if not (root and place_of(config)[0] and internals.saves_each_step(config)):
            return True
        # A node may have given the subgraph a thread of its own.
        return self._threads.any_has(root) or self._threads.of(config).reached({"": root})

    def _may_write(self, config: RunnableConfig, task: str) -> bool:
        """Writes follow their checkpoint. Only a `Command` can come before there is one."""
        ns, id = place_of(config)
        if not id or task == internals.NO_TASK or not internals.saves_each_step(config):
            return True
        return self._threads.of(config).reached({ns: id})

    def _places(self, settings: dict[str, Any]) -> Iterator[tuple[str, str, RunnableConfig]]:
        """The id, namespace and thread of each checkpoint, within those that `settings` name."""
        only_ns = settings.get("checkpoint_ns")
        if "thread_id" in settings:
            names = [settings["thread_id"]]
        else:
            heads = journal_of(self._threads.log).store.sessions()
            names = [head.id for head in heads if not head.id.startswith(RESERVED)]
        for name in names:
            its: RunnableConfig = {"configurable": {**settings, "thread_id": name}}
            root = self._threads.of(its)
            if "" not in root.holder("").ledger.checkpoints and parent_of(root.stream):
                continue  # A sub-agent's checkpoints are listed with those of its thread.
            for thread in root.family() if only_ns is None else [root.holder(only_ns)]:
                with thread.lock:
                    held = [(ns, [*ids]) for ns, ids in thread.ledger.checkpoints.items()]
                yield from (
                    (id, ns, its) for ns, ids in held if only_ns in (None, ns) for id in ids
                )


internals.wrap_runs(KernelSaver, GraphRun)
