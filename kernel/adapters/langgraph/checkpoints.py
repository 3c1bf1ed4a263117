"""A checkpoint and its pending writes as `State` events, and back.

A subgraph that is given messages of its own is a sub-agent, and its checkpoints go in a child.
"""

from asyncio import CancelledError
from collections.abc import Mapping, Sequence
from hashlib import sha256
from typing import Any, TypeAlias, cast

from langchain_core.messages import RemoveMessage
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint import base
from langgraph.checkpoint.serde.types import ERROR, RESUME
from langgraph.constants import START

from ...errors import InvalidInput
from ...events import Child, Done, State, ToolResult, UserTurn
from ...formats.payloads import Json, without
from ...inputs import MAX_NAME
from ...runs import guard
from ...runs.branches import adopt, join_caller
from ...runs.run import failure, is_pause
from ...runs.workers import record_leaving
from ...store import codec
from . import conversation, internals, messages, state
from .batch import Batch, write
from .conversation import made_by_rewrite
from .ledger import FRAMEWORK, Ledger
from .thread import Thread, Threads

Writes: TypeAlias = Sequence[tuple[str, Any]]
# An unchanged value of more bytes than this is not stored again.
_SMALL = 64


def place_of(config: RunnableConfig) -> tuple[str, str | None]:
    """The namespace and the checkpoint that a config names."""
    settings = config.get("configurable", {})
    return settings.get("checkpoint_ns") or "", settings.get("checkpoint_id")


def put(
    threads: Threads, config: RunnableConfig, checkpoint: Any, metadata: Any, changed: Json
) -> RunnableConfig:
    """Store a checkpoint. Its `talk` is the name of the channel that holds the conversation."""
    (ns, parent_id), values = place_of(config), checkpoint["channel_values"]
    about, versions = base.get_checkpoint_metadata(config, metadata), checkpoint["channel_versions"]
    thread = _home(threads.of(config), ns, values, about.get("lc_agent_name"))
    own = ns == thread.ns

    def fill(batch: Batch) -> None:
        thread.require_not_erased(ns, parent_id)
        ledger, (parent_seq, parent) = batch.ledger, thread.checkpoint(ns, parent_id)
        batch.step_from(ns, parent_id)
        talk, said = conversation.find(values, parent.get("talk"))
        if not own:
            talk, said = talk if said and _is_shared(batch, said) else None, None
        if said is not None:
            removes = not batch.travels and _node_removed(batch, said, parent, about)
            batch.rewritten = made_by_rewrite(ledger, said, parent_seq, removes)
            conversation.show(batch, said, parent_id)
        before, stored, old_versions = ledger.seq, {}, _unpaired(parent.get("versions", []))
        for name in sorted(values.keys() - {START}, key=lambda name: (name != talk, name)):
            unchanged = name not in changed and old_versions.get(name, ()) == versions.get(name)
            same = _same(parent, parent_seq, name) if unchanged and name != talk else None
            stored[name] = same or batch.encode(values[name], name, main=name == talk)
        if said is not None and ledger.seq > before:
            conversation.show(batch, said, parent_id)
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


def put_writes(
    threads: Threads, config: RunnableConfig, writes: Writes, task: str, path: str
) -> None:
    root, (ns, id) = threads.of(config), place_of(config)
    if not id:
        raise InvalidInput("Writes belong to a checkpoint. Give its checkpoint_id in config.")
    thread, by_a_graph, named = root.holder(ns), internals.saves_each_step(config), dict(writes)
    own = ns == thread.ns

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
        error = named.get(ERROR) if own and internals.HANDLED not in named else None
        # When one task fails, LangGraph cancels the others.
        failed = isinstance(error, BaseException) and not isinstance(error, CancelledError)
        if error is not None and failed and not is_pause(error):
            batch.add(failure(thread.stream.journal.policy, error))

    write(thread, fill)


def load(thread: Thread, ns: str, id: str | None, wanted: Json) -> base.CheckpointTuple | None:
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
    return base.CheckpointTuple(
        _address(thread, ns, data["id"]),
        cast(base.Checkpoint, checkpoint),
        metadata,
        _address(thread, ns, data["parent"]) if data["parent"] else None,
        _pending(thread, ns, data["id"]),
    )


def _address(thread: Thread, ns: str, id: str) -> RunnableConfig:
    return {"configurable": {"thread_id": thread.root, "checkpoint_ns": ns, "checkpoint_id": id}}


def _same(parent: Json, seq: int, name: str) -> Json | None:
    """A reference to a channel's value in the checkpoint at `seq`, unless that value is small."""
    if _is_same(old := parent.get("values", {}).get(name)):
        return cast(Json, old)
    return {"$": "same", "seq": seq} if len(codec.dump(old)) > _SMALL else None


def _is_same(value: object) -> bool:
    return isinstance(value, dict) and value.get("$") == "same"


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
        found = [
            entry for entry in parent.by_key.get(messages.key_of(message), ()) if entry.records
        ]
        # Where the parent's messages have ids, one without is new even if its words are the same.
        return any(messages.id_of(message) or e.place not in parent.reworded for e in found)

    said = given.get("messages") if isinstance(given, dict) else getattr(given, "messages", given)
    said = said if isinstance(said, list) else [said] if isinstance(given, dict) else []
    said = [m for m in said if isinstance(m, str) or state.is_message(m, "messages")]
    return bool(said) and not any(is_known(m) for m in said if not isinstance(m, str))


def _paired(named: Mapping[str, Any]) -> list[Any]:
    """Names and values in turn: in a dict, redaction would mask the version of `password`."""
    return [part for pair in named.items() for part in pair]


def _unpaired(parts: list[Any]) -> Json:
    return dict(zip(parts[::2], parts[1::2], strict=True))
