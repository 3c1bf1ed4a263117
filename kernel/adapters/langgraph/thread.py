"""What a saver remembers of one session, so that a step reads only what is new.

Waiting for a checkpoint that LangGraph is still saving in the background.
"""

import asyncio
import threading
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import Any

from langchain_core.runnables import RunnableConfig
from msgspec import Struct, field

from ...errors import LimitExceeded, LockTimeout
from ...events import Erasure, Record, Reply, State
from ...formats.payloads import Json
from ...journal.stream import erased_meanwhile, last_erasure
from ...log import Log, stream_of
from ...polling import apoll, poll
from ...runs.replies import Basis
from ...runs.workers import Turn
from . import internals, messages, state
from .internals import current
from .ledger import FRAMEWORK, Ledger

_CHILDREN_KEPT = 32


class Asked(Struct, frozen=True):
    """What is known of a model call, and whether its reply's calls will pass the guard."""

    basis: Basis | None = None
    duration: float | None = None
    first_token: float | None = None
    guarded: bool = False


class Running(Struct):
    """What is known of the graph that runs on a session, and cannot be read from the log again.

    The session was at seq `loaded` when the graph read it, to begin or to resume. `asked` has the
    model calls whose replies are not stored yet, by the reply's id if that is known. `erased` is
    the `loaded` of a graph that has lost its thread to an erasure. `guarded` names the graph's
    tools that pass a guard, and `claimed` has the seqs of the other calls that it has resumed.

    The rest is for limits. A new input came `after` that seq. `unsaved` has the model calls that
    are not in the log, by the reply's id, and one moves from there to the log under the `lock`.
    `stopped` says that a limit has been reached.
    """

    loaded: int = 0
    erased: int | None = None
    asked: dict[str | None, Asked] = {}
    turn: Turn | None = None
    guarded: set[str] = set()
    claimed: set[int] = set()
    after: int = 0
    unsaved: dict[Hashable, Reply] = {}
    stopped: LimitExceeded | None = None
    lock: threading.RLock = field(default_factory=threading.RLock)


class Thread:
    """An index of a session. Hold `lock` and call `catch_up` before using it.

    The session's conversation is that of the graph with namespace `ns`: "", unless a sub-agent's.
    """

    def __init__(
        self,
        log: Log,
        running_on: Callable[[str], Running],
        id: str,
        user: str | None,
        ns: str = "",
        root: str | None = None,
    ) -> None:
        self.log, self.chat, self.ns = log, log.session(id, user=user), ns
        self.stream = stream_of(self.chat)
        self.lock = threading.RLock()
        self._running_on, self._root = running_on, root or id
        self._kept: dict[str, Thread] = {}
        self.forget()

    @property
    def running(self) -> Running:
        return self._running_on(self.chat.id)

    @property
    def outermost(self) -> Running:
        return self._running_on(self._root)

    def of_session(self, id: str, ns: str = "") -> "Thread":
        """A new index of another session of the family."""
        return Thread(self.log, self._running_on, id, None, ns, self._root)

    def forget(self) -> None:
        self.seq = 0
        self.runs = 0
        self._kept.clear()
        self.ledger = Ledger()
        # The seqs of `State` events, by namespace and then by checkpoint id.
        self.checkpoints: dict[str, dict[str, int]] = {}
        self.writes: dict[tuple[str, str], list[int]] = {}
        self.latest: dict[str, str] = {}
        self.lists: dict[int, Json] = {}
        # The sessions of sub-agents by namespace, oldest first.
        self.children: dict[str, str] = {}

    def catch_up(self) -> None:
        head = self.stream.head()
        if head is None or head.seq == self.seq:
            return
        try:
            if self.seq and any(
                isinstance(record.event, Erasure)
                for record in self.stream.read(self.seq, head.seq, topic="erasure")
            ):
                self.forget()
            self.absorb(self.stream.read(self.seq, head.seq))
        except BaseException:
            self.forget()
            raise
        self.seq = head.seq

    def absorb(self, records: Iterable[Record]) -> None:
        for record in records:
            self.seq, self.runs = record.seq, max(self.runs, record.run)
            self.ledger.add(record)
            if isinstance(event := record.event, State) and event.framework == FRAMEWORK:
                self._index(record, event.kind, event.data)
        self.ledger.finish()

    def require_not_erased(self, ns: str, follows: str | None) -> None:
        """A graph that goes on from a checkpoint of an erased thread would store it all again."""
        if ns in self.checkpoints or not last_erasure(view := self.stream.now()):
            return
        # Its subgraphs follow no checkpoint, and LangGraph may run them after a save has failed.
        if follows or (ns != self.ns and self.running.erased == self.running.loaded):
            self.running.erased = self.running.loaded
            raise erased_meanwhile(view)

    def reached(self, wanted: dict[str, str]) -> bool:
        """Whether each namespace has stored that checkpoint, or gone past it."""
        return all(self.holder(ns).latest.get(ns, "") >= id for ns, id in wanted.items())

    def holder(self, ns: str) -> "Thread":
        """The thread that stores a namespace, caught up: this one, or a sub-agent's."""
        with self.lock:
            self.catch_up()
            outer = next((outer for outer in internals.around(ns) if outer in self.children), None)
            child = outer and self._child(outer)
        return child.holder(ns) if child else self

    def holds(self, ns: str) -> bool:
        return ns in self.checkpoints or any(ns == its for its, _ in self.writes)

    def family(self) -> list["Thread"]:
        """This thread and those of all its sub-agents, caught up."""
        with self.lock:
            self.catch_up()
            children = [self._child(ns) for ns in self.children]
        return [self, *(thread for child in children for thread in child.family())]

    def child_said(self, id: Hashable) -> bool:
        """Whether a sub-agent that ran lately has stored the message with this id."""
        return any(id in child.ledger.by_identity for child in self._kept.values())

    def _child(self, ns: str) -> "Thread":
        id = self.children[ns]
        child = self._kept.pop(ns, None) or self.of_session(id, ns)
        self._kept[ns] = child
        if len(self._kept) > _CHILDREN_KEPT:
            del self._kept[next(iter(self._kept))]
        return child

    def data(self, seq: int | None) -> Json | None:
        """What the `State` event at `seq` holds, unless it is erased or damaged."""
        record = self.stream.record(seq or 0)
        return record.event.data if record and isinstance(record.event, State) else None

    def checkpoint(self, ns: str, id: str | None) -> tuple[int, Json] | None:
        seq = self.checkpoints.get(ns, {}).get(id or "")
        data = self.data(seq)
        return (seq, data) if seq and data else None

    def decode(self, data: Any) -> Any:
        return state.decode(data, self._resolve)

    def bounds(self, reference: Json | None) -> list[int]:
        """A reference's ranges, behind those of the stored lists that it builds on."""
        parts = []
        while reference:
            parts.append(reference["ranges"])
            reference = self.lists.get(reference.get("after", 0))
        return [seq for part in reversed(parts) for seq in part]

    def _resolve(self, reference: Json) -> list[Any]:
        bounds = self.bounds(reference)
        return [
            messages.fresh(entry.value)
            for first, last in zip(bounds[::2], bounds[1::2], strict=True)
            for entry in self.ledger.between(first, last)
            if entry.value is not None
        ]

    def _index(self, record: Record, kind: str, data: Json) -> None:
        seq = record.seq
        if kind == "checkpoint":
            ns, id = data["ns"], data["id"]
            self.checkpoints.setdefault(ns, {})[id] = seq
            self.latest[ns] = max(id, self.latest.get(ns, ""))
        # Logs of version 1 hold writes of a task "sub-agent", which are no graph's own.
        elif kind == "writes" and data["task"] != "sub-agent":
            self.writes.setdefault((data["ns"], data["id"]), []).append(seq)
        elif kind == "list":
            self.lists[seq] = data
        elif kind == "child" and record.session == self.chat.id:  # Not those of a fork's parent.
            self.children[data["ns"]] = data["session"]


def until_saved(root: Thread, config: RunnableConfig) -> Thread:
    """Inside a node: give its graph's thread, once a restart would come back to this very step."""
    if not poll(partial(root.reached, current(config)), _timeout(root)):
        raise _not_saved(root)
    return root.holder(max(current(config), key=len))


async def auntil_saved(root: Thread, config: RunnableConfig) -> Thread:
    if not await apoll(partial(root.reached, current(config)), _timeout(root)):
        raise _not_saved(root)
    return await asyncio.to_thread(root.holder, max(current(config), key=len))


def _timeout(thread: Thread) -> float:
    return max(thread.stream.store.options.timeout, 1)


def _not_saved(thread: Thread) -> LockTimeout:
    return LockTimeout(
        f'The last step of thread "{thread.chat.id}" was not saved in {_timeout(thread):g} '
        "seconds, so the next did not run. Is it in a subgraph with checkpointer=False? If not, "
        'invoke it with durability="sync" to see why.'
    )
