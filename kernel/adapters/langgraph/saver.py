"""The checkpointer.

A subgraph that is given messages of its own is a sub-agent, and has a child session.
"""

import asyncio
import builtins
import threading
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from hashlib import sha256
from itertools import islice
from typing import TYPE_CHECKING, Any

from langchain_core.messages import BaseMessage
from langchain_core.runnables import Runnable, RunnableConfig
from langchain_core.runnables.config import var_child_runnable_config
from langchain_core.tools import BaseTool
from langgraph.checkpoint.base import (
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    get_checkpoint_metadata,
)
from langgraph.constants import START
from langgraph.prebuilt import ToolNode

from ...capture.http import adapters
from ...errors import InvalidInput, missing_extra
from ...events import Child, State
from ...inputs import MAX_NAME, RESERVED
from ...journal.family import parent_of
from ...log import Log, journal_of
from ...polling import apoll, poll
from ...runs import guard
from ...runs.branches import adopt, join_caller
from ...runs.terms import OnUncertain
from ...runs.workers import OnBusy, check_policy, record_leaving
from ..lifecycle import Projection, check_projection
from . import checkpoints, internals, messages, model_calls, state
from . import model_calls as budgeting
from .batch import write
from .ledger import FRAMEWORK
from .runs import GraphRun
from .thread import Running, Thread
from .tools import Guard

if TYPE_CHECKING:
    from langchain.agents.middleware import AgentMiddleware

_THREADS_KEPT = 128
# Far more, since a busy saver lets go of threads whose graphs are still running.
_RUNNING_KEPT = 20_000
# LangGraph saves on several threads at once. Each save waits this long for the one that it
# follows, so that messages are stored in order. If it gives up, the next checkpoint mends that.
_PATIENCE = 2.0


def _is_in_a_node() -> bool:
    """Whether a graph that is saved here makes this model call, which a capture then leaves."""
    saver = internals.checkpointer(var_child_runnable_config.get() or {})
    return isinstance(saver, KernelSaver) and not guard.current.get()


adapters.append(_is_in_a_node)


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
        self._log, self._user_key, self._busy = log, user_key, busy
        self._threads: OrderedDict[tuple[str, str | None], Thread] = OrderedDict()
        self._running_on: Callable[[str], Running] = lru_cache(_RUNNING_KEPT)(lambda _: Running())
        self._lock = threading.Lock()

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
        guard = Guard(
            self._thread_of_node,
            uncertain,
            how_to_report='tool_node(tools, uncertain="report")',
            raises="handle_tool_errors" in options,
            channel=options.get("messages_key", "messages"),
        )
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
        guard = Guard(self._thread_of_node, uncertain, how_to_report=hint, raises=True)
        return KernelMiddleware(guard, context)

    def model_input(
        self, context: Projection, *, system: str | None = None
    ) -> Runnable[Any, builtins.list[BaseMessage]]:
        """A runnable that gives, inside a node, the messages of `context(session)`.

        Pass `partial(projections.context, budget=8000)`. The budget includes `system`.
        """
        check_projection(context)
        return budgeting.model_input(self._thread_of_node, context, system)

    def get_next_version(self, current: Any, channel: None) -> Any:
        """A number, but text where a thread came from a saver whose versions are text."""
        if isinstance(current, str):
            return f"{int(current.partition('.')[0]) + 1:032}"
        return (current or 0) + 1

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        """The checkpoint that `config` names, or the latest of its thread and namespace."""
        root, (ns, id) = self._thread(config), _where(config)
        with (thread := root.holder(ns)).lock:
            thread.catch_up()
            if ns == thread.ns:
                thread.running.loaded = thread.seq
            found = thread.checkpoint(ns, id or thread.latest.get(ns))
            return found and checkpoints.load(thread, found[1], root.chat.id)

    def list(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> Iterator[CheckpointTuple]:
        """Checkpoints, newest first: of one thread, or of all when `config` names none."""
        settings = (config or {}).get("configurable", {})
        names = [settings["thread_id"]] if "thread_id" in settings else self._session_ids()
        only_ns, only_id = settings.get("checkpoint_ns"), settings.get("checkpoint_id")
        bound = _where(before or {})[1]
        found = []
        for name in names:
            its: RunnableConfig = {"configurable": {**settings, "thread_id": name}}
            root = self._thread(its)
            if "" not in root.holder("").checkpoints and parent_of(root.stream):
                continue  # A sub-agent's checkpoints are listed with those of its thread.
            for thread in root.family() if only_ns is None else [root.holder(only_ns)]:
                with thread.lock:
                    found += [
                        (id, ns, its)
                        for ns, ids in thread.checkpoints.items()
                        if only_ns in (None, ns)
                        for id in ids
                        if id == (only_id or id) and (not bound or id < bound)
                    ]
        found.sort(key=lambda item: item[:2], reverse=True)
        loaded = (self._matching(*item, filter or {}) for item in found)
        return islice(builtins.filter(None, loaded), None if limit is None else max(limit, 0))

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        """Store a checkpoint and its new messages in one transaction."""
        poll(partial(self._may_put, config, metadata), _PATIENCE)
        return self._put(config, checkpoint, metadata, new_versions)

    def put_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> None:
        """Store what one task wrote, and its new messages, in one transaction."""
        poll(partial(self._may_write, config, task_id), _PATIENCE)
        self._put_writes(config, writes, task_id, task_path)

    def delete_thread(self, thread_id: str) -> None:
        """Erase the thread's session for good. Its id can be used again."""
        thread = self._thread({"configurable": {"thread_id": thread_id}})
        if head := thread.stream.head():
            self._log.erase(session=thread.chat.id)
            # Otherwise the next conversation would open with a stand-in for each erased event.
            thread.stream.transact(lambda view: [view.undo_of(1, head.seq)])
        thread.running.asked.clear()
        with self._lock:
            for key in [key for key in self._threads if key[0] == thread.chat.id]:
                del self._threads[key]

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return await asyncio.to_thread(self.get_tuple, config)

    async def alist(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[CheckpointTuple]:
        found = await asyncio.to_thread(
            self.list, config, filter=filter, before=before, limit=limit
        )
        while item := await asyncio.to_thread(lambda: next(found, None)):
            yield item

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        await apoll(partial(self._may_put, config, metadata), _PATIENCE)
        return await asyncio.to_thread(self._put, config, checkpoint, metadata, new_versions)

    async def aput_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> None:
        await apoll(partial(self._may_write, config, task_id), _PATIENCE)
        await asyncio.to_thread(self._put_writes, config, writes, task_id, task_path)

    async def adelete_thread(self, thread_id: str) -> None:
        await asyncio.to_thread(self.delete_thread, thread_id)

    def _run(self, loop: Any) -> GraphRun:
        return GraphRun(loop, self._thread(loop.config), self._thread_of_node, self._busy)

    def _may_put(self, config: RunnableConfig, metadata: CheckpointMetadata) -> bool:
        """A subgraph's checkpoint follows the root one that it runs from."""
        root = (metadata.get("parents") or {}).get("")
        if not (root and _where(config)[0] and internals.saves_each_step(config)):
            return True
        # A node may have given the subgraph a thread of its own.
        with self._lock:
            saved = any(root in other.checkpoints.get("", ()) for other in self._threads.values())
        return saved or self._thread(config).reached({"": root})

    def _may_write(self, config: RunnableConfig, task: str) -> bool:
        """Writes follow their checkpoint. Only a `Command` can come before there is one."""
        ns, id = _where(config)
        if not id or task == internals.NO_TASK or not internals.saves_each_step(config):
            return True
        return self._thread(config).reached({ns: id})

    def _put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        changed: ChannelVersions,
    ) -> RunnableConfig:
        root, (ns, parent) = self._thread(config), _where(config)
        about = get_checkpoint_metadata(config, metadata)
        thread = home(root, ns, checkpoint["channel_values"], about)
        write(thread, lambda batch: checkpoints.put(batch, ns, parent, checkpoint, about, changed))
        if metadata.get("source") == "update":  # An edit is no step of a worker that has died.
            record_leaving(thread.stream)
        return checkpoints.address(root.chat.id, ns, checkpoint["id"])

    def _put_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task: str, path: str
    ) -> None:
        root, (ns, id) = self._thread(config), _where(config)
        if not id:
            raise InvalidInput("Writes belong to a checkpoint. Give its checkpoint_id in config.")
        running = internals.saves_each_step(config)
        write(
            root.holder(ns),
            lambda batch: checkpoints.put_writes(batch, ns, id, writes, task, path, running),
        )

    def _matching(
        self, id: str, ns: str, config: RunnableConfig, wanted: dict[str, Any]
    ) -> CheckpointTuple | None:
        root = self._thread(config)
        with (thread := root.holder(ns)).lock:
            thread.catch_up()
            if (found := thread.checkpoint(ns, id)) is None:
                return None
            metadata = thread.decode(found[1]["metadata"])
            fits = all(metadata.get(key) == value for key, value in wanted.items())
            return checkpoints.load(thread, found[1], root.chat.id) if fits else None

    def _session_ids(self) -> builtins.list[str]:
        heads = journal_of(self._log).store.sessions()
        return [head.id for head in heads if not head.id.startswith(RESERVED)]

    def _thread_of_node(self, config: RunnableConfig) -> Thread:
        """The thread of a node that needs its graph's steps to be in this log."""
        saver = internals.checkpointer(config)
        if not isinstance(saver, KernelSaver) or saver._log is not self._log:  # noqa: SLF001
            raise InvalidInput(
                "This runs only in a graph that saves to its log. Give it checkpointer=saver."
            )
        if not internals.saves_each_step(config):
            raise InvalidInput(
                'With durability="exit" nothing is in the log until the graph ends. '
                'Use "async", the default, or "sync".'
            )
        return saver._thread(config)  # noqa: SLF001

    def _thread(self, config: RunnableConfig) -> Thread:
        settings = config.get("configurable", {})
        if settings.get("thread_id") is None:
            raise InvalidInput('Name the thread: config={"configurable": {"thread_id": ...}}.')
        user = settings.get(self._user_key) if self._user_key else None
        key = str(settings["thread_id"]), None if user is None else str(user)
        with self._lock:
            thread = self._threads.pop(key, None) or Thread(self._log, self._running_on, *key)
            self._threads[key] = thread
            if len(self._threads) > _THREADS_KEPT:
                self._threads.popitem(last=False)
        return thread


def _root_of_node(config: RunnableConfig) -> Thread | None:
    saver = internals.checkpointer(config)
    return saver._thread(config) if isinstance(saver, KernelSaver) else None  # noqa: SLF001


model_calls.watch(_root_of_node)
internals.wrap_runs(
    KernelSaver,
    lambda loop: loop.checkpointer._run(loop).around(),  # noqa: SLF001
    lambda loop: loop.checkpointer._run(loop).aaround(),  # noqa: SLF001
)


def _where(config: RunnableConfig) -> tuple[str, str | None]:
    settings = config.get("configurable", {})
    return settings.get("checkpoint_ns") or "", settings.get("checkpoint_id")


def home(root: Thread, ns: str, values: Mapping[str, Any], about: Mapping[str, Any]) -> Thread:
    """The thread that is to hold a checkpoint. A sub-agent's first one begins its session."""
    thread, name = root.holder(ns), about.get("lc_agent_name")
    if START not in values:
        return thread
    with thread.lock:
        thread.catch_up()
        if not ns and not thread.seq:
            join_caller(thread.stream, (name or "agent")[:40])
        elif ns != thread.ns and not thread.holds(ns) and _is_its_own(thread, values[START]):
            _begin(thread, ns, name or internals.node_of(ns))
    return root.holder(ns)


def _is_its_own(parent: Thread, given: Any) -> bool:
    """Whether a subgraph's input has messages, and none of them is its parent's."""
    said = given.get("messages") if isinstance(given, dict) else getattr(given, "messages", given)
    said = said if isinstance(said, list) else [said] if isinstance(given, dict) else []
    said = [m for m in said if isinstance(m, str) or state.is_message(m, "messages")]
    known = [m for m in said if not isinstance(m, str) and _is_known(parent, m)]
    return bool(said) and not known


def _is_known(parent: Thread, message: Any) -> bool:
    id, text = messages.identity(message)
    found = parent.ledger.by_identity.get(id or (text,), ())
    # Where the parent's messages have ids, one without is new even if its words are the same.
    return any(
        entry.records and (id or entry.place not in parent.ledger.reworded) for entry in found
    )


def _begin(parent: Thread, ns: str, name: str) -> None:
    stream, name = parent.stream, name[:40]
    attempt = guard.running_in(stream)
    mark = sha256(f"{stream.id} {ns} {parent.seq}".encode()).hexdigest()[:8]
    id = f"{stream.id[: MAX_NAME - 50]}/{name}-{mark}"
    if adopt(stream, Child(id, name, stream.now().state.run, attempt.seq if attempt else None)):
        stream.append(State(FRAMEWORK, "child", {"ns": ns, "session": id}))
