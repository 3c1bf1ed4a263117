"""A checkpoint and its pending writes as `State` events, and back."""

from asyncio import CancelledError
from collections.abc import Mapping, Sequence
from typing import Any, cast

from langchain_core.messages import RemoveMessage
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import WRITES_IDX_MAP, Checkpoint, CheckpointTuple, PendingWrite
from langgraph.checkpoint.serde.types import ERROR, RESUME
from langgraph.constants import START

from ...events import Done, ToolResult, UserTurn
from ...formats.payloads import Json
from ...runs.run import failure, is_pause
from ...store import codec
from . import batch as rewriting
from . import branch, internals
from .batch import Batch
from .thread import Thread

# An unchanged value of more bytes than this is not stored again.
_SMALL = 64


def address(thread: str, ns: str, id: str) -> RunnableConfig:
    return {"configurable": {"thread_id": thread, "checkpoint_ns": ns, "checkpoint_id": id}}


def put(
    batch: Batch,
    ns: str,
    parent_id: str | None,
    checkpoint: Checkpoint,
    metadata: Mapping[str, Any],
    changed: Mapping[str, Any],
) -> None:
    """Add a checkpoint. Its `talk` is the name of the channel that holds the conversation."""
    batch.thread.require_not_erased(ns, parent_id)
    values, versions = checkpoint["channel_values"], checkpoint["channel_versions"]
    parent_seq, parent = batch.thread.checkpoint(ns, parent_id) or (0, {})
    talk, said = branch.conversation(values, parent.get("talk")) or (parent.get("talk"), None)
    own = ns == batch.thread.ns
    batch.travels = _travels(batch.thread, ns, parent_id)
    if not own and not (said and _is_shared(batch, said)):
        talk = None
    elif own and said is not None:
        removes = not batch.travels and _node_removed(batch, said, parent, metadata)
        batch.made_up = rewriting.made_up(batch.ledger, said, parent_seq, removes)
        branch.show(batch, said, parent_id)
    stored, old_versions = {}, _unpaired(parent.get("versions", []))
    before = batch.thread.seq
    for name in sorted(values.keys() - {START}, key=lambda name: (name != talk, name)):
        old = parent.get("values", {}).get(name)
        unchanged = name not in changed and old_versions.get(name, ()) == versions.get(name)
        if unchanged and name != talk and isinstance(old, dict) and old.get("$") == "same":
            stored[name] = old
        elif unchanged and name != talk and len(codec.dump(old)) > _SMALL:
            stored[name] = {"$": "same", "seq": parent_seq}
        else:
            stored[name] = batch.encode(values[name], name, main=name == talk)
    if own and said is not None and batch.thread.seq > before:
        branch.show(batch, said, parent_id)
    if own and metadata.get("source") == "loop" and internals.has_ended(values):
        last = next(reversed(batch.ledger.shown.values()), None)
        if last and isinstance(last.event, ToolResult) and not last.done:
            batch.add(Done())
    # The input joins the conversation in the next step, so it goes after it.
    if START in values:
        if isinstance(given := values[START], dict) and isinstance(given.get(talk), list):
            batch.made_up = rewriting.made_up(batch.ledger, given[talk], batch.thread.seq)
        stored[START] = batch.encode(values[START], main=own)
    seen = checkpoint["versions_seen"]
    apart = ("id", "channel_values", "channel_versions", "versions_seen")
    data = {
        "ns": ns,
        "id": checkpoint["id"],
        "parent": parent_id,
        "talk": talk,
        "values": stored,
        "versions": _paired(versions),
        "seen": _paired({node: _paired(its) for node, its in seen.items()}),
        "rest": batch.encode({key: v for key, v in checkpoint.items() if key not in apart}),
        "metadata": batch.encode(dict(metadata)),
    }
    batch.state("checkpoint", data)


def put_writes(
    batch: Batch,
    ns: str,
    id: str,
    writes: Sequence[tuple[str, Any]],
    task: str,
    path: str,
    running: bool,
) -> None:
    """Add what a task wrote. `running` says that a graph is saving it as it goes."""
    batch.thread.require_not_erased(ns, id if running and task != internals.NO_TASK else None)
    seq, checkpoint = batch.thread.checkpoint(ns, id) or (0, {})
    talk, own, named = checkpoint.get("talk"), ns == batch.thread.ns, dict(writes)
    batch.travels = _travels(batch.thread, ns, id)
    stored = {}
    for index, (name, value) in enumerate(writes):
        main = name == talk or (own and talk is None and not internals.is_plumbing(name))
        if name == talk and isinstance(value, list):
            # A node that was resumed may be passing on what the person answered.
            by_a_node = running and RESUME not in named
            removes = by_a_node and any(isinstance(item, RemoveMessage) for item in value)
            batch.made_up = rewriting.made_up(batch.ledger, value, seq, removes)
        stored[WRITES_IDX_MAP.get(name, index)] = {name: batch.encode(value, name, main=main)}
    numbered = [[index, write] for index, write in stored.items()]
    batch.state("writes", {"ns": ns, "id": id, "task": task, "path": path, "writes": numbered})
    if own and internals.HANDLED not in named and _ends_the_run(error := named.get(ERROR)):
        batch.add(failure(batch.thread.stream.journal.policy, cast(BaseException, error)))


def load(thread: Thread, data: Json, thread_id: str) -> CheckpointTuple:
    ns, id, parent = data["ns"], data["id"], data["parent"]
    values = {}
    for name, value in data["values"].items():
        if isinstance(value, dict) and value.get("$") == "same":
            if (holder := thread.data(value["seq"])) is None:
                continue
            value = holder["values"][name]
        values[name] = thread.decode(value)
    checkpoint = {
        **thread.decode(data["rest"]),
        "id": id,
        "channel_values": values,
        "channel_versions": _unpaired(data["versions"]),
        "versions_seen": {node: _unpaired(its) for node, its in _unpaired(data["seen"]).items()},
    }
    return CheckpointTuple(
        address(thread_id, ns, id),
        cast(Checkpoint, checkpoint),
        thread.decode(data["metadata"]),
        address(thread_id, ns, parent) if parent else None,
        _pending(thread, ns, id),
    )


def _pending(thread: Thread, ns: str, id: str) -> list[PendingWrite]:
    """A task's first write at an index stands. Its errors and interrupts replace each other."""
    found: dict[tuple[str, int], tuple[str, Json]] = {}
    for data in filter(None, map(thread.data, thread.writes.get((ns, id), ()))):
        for index, write in data["writes"]:
            if index < 0 or (data["task"], index) not in found:
                found[data["task"], index] = data["path"], write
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
    before = parent["metadata"]
    follows = about.get("step") == before.get("step", 0) + 1 and START not in parent["values"]
    written = _pending(batch.thread, parent["ns"], parent["id"])
    return follows and about.get("source") == "loop" and all(w[1] != RESUME for w in written)


def _travels(thread: Thread, ns: str, id: str | None) -> bool:
    """Whether a step from this checkpoint leaves behind a later one."""
    return (id or "") < thread.latest.get(ns, "")


def _is_shared(batch: Batch, said: list[Any]) -> bool:
    """Whether a subgraph goes on with the user's conversation, rather than one of its own."""
    shown = (batch.ledger.shown.get(entry.place) for entry in batch.find(said) if entry)
    return any(entry and isinstance(entry.event, UserTurn) for entry in shown)


def _ends_the_run(error: object) -> bool:
    # When one task fails, LangGraph cancels the others.
    failed = isinstance(error, BaseException) and not isinstance(error, CancelledError)
    return failed and not is_pause(cast(BaseException, error))


def _paired(named: Mapping[str, Any]) -> list[Any]:
    """Names and values in turn: in a dict, redaction would mask the version of `password`."""
    return [part for pair in named.items() for part in pair]


def _unpaired(parts: list[Any]) -> Json:
    return dict(zip(parts[::2], parts[1::2], strict=True))
