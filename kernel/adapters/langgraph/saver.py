"""The checkpointer, which stores checkpoints and their pending writes as `State` events.

A subgraph that is given messages of its own is a sub-agent, and its checkpoints go in a child.
"""

import builtins
from asyncio import CancelledError, to_thread
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from functools import partial
from hashlib import sha256
from itertools import islice, starmap
from typing import TYPE_CHECKING, Any, TypeAlias, cast

from langchain_core.messages import BaseMessage, RemoveMessage
from langchain_core.runnables import Runnable, RunnableConfig
from langchain_core.tools import BaseTool
from langgraph.checkpoint import base
from langgraph.checkpoint.base import Checkpoint, CheckpointTuple
from langgraph.checkpoint.serde.types import ERROR, RESUME
from langgraph.constants import START
from langgraph.prebuilt import ToolNode

from ...errors import InvalidInput, missing_extra
from ...events import Child, Done, State, ToolResult, UserTurn
from ...formats.payloads import Json, without
from ...inputs import MAX_NAME, RESERVED
from ...journal.family import parent_of
from ...log import Log, journal_of
from ...polling import apoll, poll
from ...runs import guard
from ...runs.branches import adopt, join_caller
from ...runs.run import failure, is_pause
from ...runs.terms import OnUncertain
from ...runs.workers import OnBusy, check_policy, record_leaving
from ...store import codec
from ..recorder import Projection, check_projection
from . import internals, messages, state
from .batch import Batch, find_conversation, made_by_rewrite, show, write
from .ledger import FRAMEWORK, Ledger
from .runs import GraphRun, model_input
from .thread import Thread, Threads
from .tools import Guard

if TYPE_CHECKING:
    from langchain.agents.middleware import AgentMiddleware

# LangGraph saves on several threads at once. Each save waits this long for the one that it
# follows, so that messages are stored in order. If it gives up, the next checkpoint mends that.
_PATIENCE = 2.0
Writes: TypeAlias = Sequence[tuple[str, Any]]
# An unchanged value of more bytes than this is not stored again.
_SMALL = 64


class KernelSaver(base.BaseCheckpointSaver[Any]):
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
        return model_input(self._threads, context, system)

    def get_next_version(self, current: Any, channel: None) -> Any:
        """A number, but text where a thread came from a saver whose versions are text."""
        if isinstance(current, str):
            return f"{int(current.partition('.')[0]) + 1:032}"
        return (current or 0) + 1

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        """The checkpoint that `config` names, or the latest of its thread and namespace."""
        ns, id = _place_of(config)
        with (thread := self._threads.of(config).holder(ns)).read() as ledger:
            if ns == thread.ns:
                thread.running.loaded = ledger.seq
            return _load(thread, ns, id or ledger.latest.get(ns), {})

    def list(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> Iterator[CheckpointTuple]:
        """Checkpoints, newest first: of one thread, or of all when `config` names none."""
        places = self._places((config or {}).get("configurable", {}), _place_of(before or {})[1])

        def load(id: str, ns: str, its: RunnableConfig) -> CheckpointTuple | None:
            with (thread := self._threads.of(its).holder(ns)).read():
                return _load(thread, ns, id, filter or {})

        loaded = starmap(load, sorted(places, key=lambda place: place[:2], reverse=True))
        return islice(builtins.filter(None, loaded), None if limit is None else max(limit, 0))

    def put(
        self, config: RunnableConfig, checkpoint: Checkpoint, metadata: Any, new_versions: Any
    ) -> RunnableConfig:
        """Store a checkpoint and its new messages in one transaction."""
        poll(partial(self._may_put, config, metadata), _PATIENCE)
        return _put(self._threads, config, checkpoint, metadata, new_versions)

    def put_writes(
        self, config: RunnableConfig, writes: Writes, task_id: str, task_path: str = ""
    ) -> None:
        """Store what one task wrote, and its new messages, in one transaction."""
        poll(partial(self._may_write, config, task_id), _PATIENCE)
        _put_writes(self._threads, config, writes, task_id, task_path)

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
        return await to_thread(_put, self._threads, *given)

    async def aput_writes(
        self, config: RunnableConfig, writes: Writes, task_id: str, task_path: str = ""
    ) -> None:
        await apoll(partial(self._may_write, config, task_id), _PATIENCE)
        await to_thread(_put_writes, self._threads, config, writes, task_id, task_path)

    async def adelete_thread(self, thread_id: str) -> None:
        await to_thread(self.delete_thread, thread_id)

    def _may_put(self, config: RunnableConfig, metadata: Any) -> bool:
        """A subgraph's checkpoint follows the root one that it runs from."""
        root = (metadata.get("parents") or {}).get("")
        if not (root and _place_of(config)[0] and internals.saves_each_step(config)):
            return True
        # A node may have given the subgraph a thread of its own.
        return self._threads.any_has(root) or self._threads.of(config).reached({"": root})

    def _may_write(self, config: RunnableConfig, task: str) -> bool:
        """Writes follow their checkpoint. Only a `Command` can come before there is one."""
        ns, id = _place_of(config)
        if not id or task == internals.NO_TASK or not internals.saves_each_step(config):
            return True
        return self._threads.of(config).reached({ns: id})

    def _places(self, settings: Json, before: str | None) -> Iterator[tuple[str, str, Any]]:
        """The id, namespace and thread of each checkpoint, within those that `settings` name."""
        only_ns, only_id = settings.get("checkpoint_ns"), settings.get("checkpoint_id")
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
                    held = [(id, ns) for ns, ids in thread.ledger.checkpoints.items() for id in ids]
                for id, ns in held:
                    is_named = only_ns in (None, ns) and id == (only_id or id)
                    if is_named and (not before or id < before):
                        yield id, ns, its


def _put(
    threads: Threads, config: RunnableConfig, checkpoint: Any, metadata: Any, changed: Json
) -> RunnableConfig:
    """Store a checkpoint. Its `talk` is the name of the channel that holds the conversation."""
    (ns, parent_id), values = _place_of(config), checkpoint["channel_values"]
    about, versions = base.get_checkpoint_metadata(config, metadata), checkpoint["channel_versions"]
    thread = _home(threads.of(config), ns, values, about.get("lc_agent_name"))
    own = ns == thread.ns

    def fill(batch: Batch) -> None:
        thread.require_not_erased(ns, parent_id)
        ledger, (parent_seq, parent) = batch.ledger, thread.checkpoint(ns, parent_id)
        batch.step_from(ns, parent_id)
        talk, said = find_conversation(values, parent.get("talk"))
        if not own:  # A subgraph adds to the conversation, and only its parent may rewrite it.
            talk = talk if said and _is_shared(batch, said) else None
            said = None
        if said is not None:
            removes = not batch.travels and _node_removed(batch, said, parent, about)
            batch.rewritten = made_by_rewrite(ledger, said, parent_seq, removes)
            show(batch, said, parent_id)
        before, stored, old_versions = ledger.seq, {}, _unpaired(parent.get("versions", []))
        for name in sorted(values.keys() - {START}, key=lambda name: (name != talk, name)):
            unchanged = name not in changed and old_versions.get(name, ()) == versions.get(name)
            same = _same(parent, parent_seq, name) if unchanged and name != talk else None
            stored[name] = same or batch.encode(values[name], name, main=name == talk)
        if said is not None and ledger.seq > before:  # Other channels held new messages.
            show(batch, said, parent_id)
        if own and about.get("source") == "loop" and internals.has_ended(values):
            last = next(reversed(ledger.shown.values()), None)
            if last and isinstance(last.event, ToolResult) and not last.done:
                batch.add(Done())
        # The input joins the conversation in the next step, so it is stored after it.
        if START in values:
            if isinstance(given := values[START], dict) and isinstance(given.get(talk), list):
                batch.rewritten = made_by_rewrite(ledger, given[talk], ledger.seq)
            stored[START] = batch.encode(given, main=own)
        rest = without(checkpoint, "id", "channel_values", "channel_versions", "versions_seen")
        data = {
            "ns": ns,
            "id": checkpoint["id"],
            "parent": parent_id,
            "talk": talk,
            "values": stored,
            "versions": _paired(versions),
            "seen": _paired({n: _paired(its) for n, its in checkpoint["versions_seen"].items()}),
            "rest": batch.encode(rest),
            "metadata": batch.encode(dict(about)),
        }
        batch.state("checkpoint", data)

    write(thread, fill)
    if metadata.get("source") == "update":  # An edit must not look like a crashed worker's step.
        record_leaving(thread.stream)
    return _address(thread, ns, checkpoint["id"])


def _put_writes(
    threads: Threads, config: RunnableConfig, writes: Writes, task: str, path: str
) -> None:
    root, (ns, id) = threads.of(config), _place_of(config)
    if not id:
        raise InvalidInput("Writes belong to a checkpoint. Give its checkpoint_id in config.")
    thread, by_a_graph, named = root.holder(ns), internals.saves_each_step(config), dict(writes)
    own, error = ns == thread.ns, named.get(ERROR)

    def fill(batch: Batch) -> None:
        thread.require_not_erased(ns, id if by_a_graph and task != internals.NO_TASK else None)
        seq, checkpoint = thread.checkpoint(ns, id)
        talk, stored = checkpoint.get("talk"), {}
        batch.step_from(ns, id)
        for index, (name, value) in enumerate(writes):
            main = name == talk or (own and talk is None and not internals.is_plumbing(name))
            if name == talk and isinstance(value, list):
                # A node that was resumed may be passing on what the person answered.
                by_a_node = by_a_graph and RESUME not in named
                removes = by_a_node and any(isinstance(item, RemoveMessage) for item in value)
                batch.rewritten = made_by_rewrite(batch.ledger, value, seq, removes)
            index = base.WRITES_IDX_MAP.get(name, index)
            stored[index] = [index, {name: batch.encode(value, name, main=main)}]
        data = {"ns": ns, "id": id, "task": task, "path": path, "writes": [*stored.values()]}
        batch.state("writes", data)
        if own and internals.HANDLED not in named and isinstance(error, BaseException):
            # When one task fails, LangGraph cancels the others.
            ends_the_run = not (isinstance(error, CancelledError) or is_pause(error))
            if ends_the_run:
                batch.add(failure(thread.stream.journal.policy, error))

    write(thread, fill)


def _load(thread: Thread, ns: str, id: str | None, wanted: Json) -> CheckpointTuple | None:
    """The checkpoint, if it is stored and its metadata has the `wanted` entries."""
    if not (data := thread.checkpoint(ns, id)[1]):
        return None
    metadata, values = thread.decode(data["metadata"]), {}
    if any(metadata.get(key) != value for key, value in wanted.items()):
        return None
    for name, value in data["values"].items():
        if not _is_same(value):
            values[name] = thread.decode(value)
        elif holder := thread.data(value["seq"]):
            values[name] = thread.decode(holder["values"][name])
    checkpoint = {
        **thread.decode(data["rest"]),
        "id": id,
        "channel_values": values,
        "channel_versions": _unpaired(data["versions"]),
        "versions_seen": {node: _unpaired(its) for node, its in _unpaired(data["seen"]).items()},
    }
    return CheckpointTuple(
        _address(thread, ns, data["id"]),
        cast(Checkpoint, checkpoint),
        metadata,
        _address(thread, ns, data["parent"]) if data["parent"] else None,
        _pending(thread, ns, data["id"]),
    )


def _pending(thread: Thread, ns: str, id: str) -> list[base.PendingWrite]:
    """A task's first write at an index stands. Its errors and interrupts replace each other."""
    found: dict[tuple[str, int], tuple[str, Json]] = {}
    for data in filter(None, map(thread.data, thread.ledger.writes.get((ns, id), ()))):
        for index, written in data["writes"]:
            if index < 0 or (data["task"], index) not in found:
                found[data["task"], index] = data["path"], written
    return [
        (task, name, thread.decode(value))
        for task, index in sorted(found, key=lambda key: (found[key][0], *key))
        for name, value in found[task, index][1].items()
    ]


def _place_of(config: RunnableConfig) -> tuple[str, str | None]:
    """The namespace and the checkpoint that a config names."""
    settings = config.get("configurable", {})
    return settings.get("checkpoint_ns") or "", settings.get("checkpoint_id")


def _address(thread: Thread, ns: str, id: str) -> RunnableConfig:
    return {"configurable": {"thread_id": thread.root, "checkpoint_ns": ns, "checkpoint_id": id}}


def _home(root: Thread, ns: str, values: Json, name: Any) -> Thread:
    """The thread that is to hold a checkpoint. A sub-agent's first one begins its session."""
    thread = root.holder(ns)
    if START not in values:
        return thread
    with thread.read() as ledger:
        stream = thread.stream
        if not ns and not ledger.seq:
            join_caller(stream, (name or "agent")[:40])
        elif ns != thread.ns and not ledger.holds(ns) and _are_new(ledger, values[START]):
            name, inside = (name or internals.node_of(ns))[:40], guard.running_in(stream)
            mark = sha256(f"{stream.id} {ns} {ledger.seq}".encode()).hexdigest()[:8]
            id = f"{stream.id[: MAX_NAME - 50]}/{name}-{mark}"
            link = Child(id, name, stream.now().state.run, inside.seq if inside else None)
            if adopt(stream, link):
                stream.append(State(FRAMEWORK, "child", {"ns": ns, "session": id}))
    return root.holder(ns)


def _are_new(parent: Ledger, given: Any) -> bool:
    """Whether a subgraph's input has messages, and none of them is its parent's."""

    def is_known(message: Any) -> bool:
        found = [e for e in parent.by_key.get(messages.key_of(message), ()) if e.records]
        # Where the parent's messages have ids, one without is new even if its words are the same.
        return any(messages.id_of(message) or e.place not in parent.reworded for e in found)

    said = given.get("messages") if isinstance(given, dict) else getattr(given, "messages", given)
    said = said if isinstance(said, list) else [said] if isinstance(given, dict) else []
    said = [m for m in said if isinstance(m, str) or state.is_message(m, "messages")]
    return bool(said) and not any(is_known(m) for m in said if not isinstance(m, str))


def _same(parent: Json, seq: int, name: str) -> Json | None:
    """A reference to a channel's value in the checkpoint at `seq`, unless that value is small."""
    if _is_same(old := parent.get("values", {}).get(name)):
        return cast(Json, old)
    return {"$": "same", "seq": seq} if len(codec.dump(old)) > _SMALL else None


def _is_same(value: object) -> bool:
    return isinstance(value, dict) and value.get("$") == "same"


def _node_removed(batch: Batch, said: list[Any], parent: Json, about: Mapping[str, Any]) -> bool:
    """Whether a node put new messages in the place of old ones, and its writes are yet to come."""
    ends = [*said[:1], *said[1:][-1:]]
    if not parent or len(said) > len(batch.ledger.shown) or all(batch.find(ends)):
        return False
    is_next_step = about.get("step") == parent["metadata"].get("step", 0) + 1
    by_a_node = is_next_step and about.get("source") == "loop" and START not in parent["values"]
    written = _pending(batch.thread, parent["ns"], parent["id"])
    return by_a_node and all(name != RESUME for _, name, _ in written)


def _is_shared(batch: Batch, said: list[Any]) -> bool:
    """Whether a subgraph goes on with the user's conversation, rather than one of its own."""
    shown = (batch.ledger.shown.get(entry.place) for entry in batch.find(said) if entry)
    return any(entry and isinstance(entry.event, UserTurn) for entry in shown)


def _paired(named: Mapping[str, Any]) -> list[Any]:
    """Names and values in turn: in a dict, redaction would mask the version of `password`."""
    return [part for pair in named.items() for part in pair]


def _unpaired(parts: list[Any]) -> Json:
    return dict(zip(parts[::2], parts[1::2], strict=True))


internals.wrap_runs(KernelSaver, GraphRun)
