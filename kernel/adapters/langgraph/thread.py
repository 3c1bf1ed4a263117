"""What a saver remembers of its threads, so that a step reads only what is new."""

import threading
from asyncio import to_thread
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any

from langchain_core.runnables import RunnableConfig
from msgspec import Struct, field

from ...errors import InvalidInput, LimitExceeded, LockTimeout
from ...events import Erasure, Reply, State
from ...formats.payloads import Json
from ...journal.stream import erased_meanwhile, last_erasure
from ...log import Log, journal_of, stream_of
from ...polling import apoll, poll
from ...runs.replies import Basis
from ...runs.workers import OnBusy, Turn
from . import internals, state
from .ledger import Ledger

_THREADS_KEPT = 128
# Far more, since a busy saver lets go of threads whose graphs are still running.
_RUNNING_KEPT = 20_000
_CHILDREN_KEPT = 32


class Asked(Struct):
    """What is known of a model call, and whether its reply's calls will pass the guard."""

    basis: Basis | None = None
    duration: float | None = None
    first_token: float | None = None
    guarded: bool = False


class Running(Struct):
    """What is known of the graph that runs on a session, and cannot be read from the log again."""

    turn: Turn | None = None
    # The session's seq when the graph read it, to begin or to resume.
    loaded: int = 0
    # The `loaded` of a graph that has lost its thread to an erasure.
    erased: int | None = None
    # The model calls whose replies are not stored yet, by the reply's id if that is known.
    asked: dict[str | None, Asked] = {}
    # The names of the tools that pass a guard, and the seqs of other calls that were resumed.
    guarded: set[str] = set()
    claimed: set[int] = set()
    # For limits: the seq after which the input came, and the limit that has been reached.
    after: int = 0
    stopped: LimitExceeded | None = None
    # The model calls that are not in the log, by the reply's id. One moves there under the lock.
    unsaved: dict[Hashable, Reply] = {}
    lock: threading.RLock = field(default_factory=threading.RLock)


class Threads:
    """The threads that one saver has used lately, and that saver's options."""

    def __init__(self, log: Log, user_key: str | None, busy: OnBusy) -> None:
        self.log, self._user_key, self.busy = log, user_key, busy
        self.running_on: Callable[[str], Running] = lru_cache(_RUNNING_KEPT)(lambda _: Running())
        self._kept: OrderedDict[tuple[str, str | None], Thread] = OrderedDict()
        self._lock = threading.Lock()

    @staticmethod
    def of_saver(saver: object) -> "Threads | None":
        """None for any saver but a `KernelSaver`."""
        threads = getattr(saver, "__dict__", {}).get("_threads")
        return threads if isinstance(threads, Threads) else None

    def of(self, config: RunnableConfig) -> "Thread":
        settings = config.get("configurable", {})
        if settings.get("thread_id") is None:
            raise InvalidInput('Name the thread: config={"configurable": {"thread_id": ...}}.')
        user = settings.get(self._user_key) if self._user_key else None
        key = str(settings["thread_id"]), None if user is None else str(user)
        with self._lock:
            thread = self._kept.pop(key, None) or Thread(self, *key)
            self._kept[key] = thread
            if len(self._kept) > _THREADS_KEPT:
                self._kept.popitem(last=False)
        return thread

    def any_has(self, checkpoint: str) -> bool:
        with self._lock:
            return any(checkpoint in t.ledger.checkpoints.get("", ()) for t in self._kept.values())

    def erase(self, id: str) -> None:
        thread = self.of({"configurable": {"thread_id": id}})
        if head := thread.stream.head():
            self.log.erase(session=thread.chat.id)
            # Otherwise the next conversation would open with a stand-in for each erased event.
            thread.stream.transact(lambda view: [view.undo_of(1, head.seq)])
        thread.running.asked.clear()
        with self._lock:
            for key in [key for key in self._kept if key[0] == thread.chat.id]:
                del self._kept[key]

    def of_node(self, config: RunnableConfig) -> "Thread":
        """Inside a node: its graph's thread, once a restart would come back to this very step.

        LangGraph saves in the background, so that may take a moment.
        """
        root, steps = self._root_of_node(config), internals.current(config)
        if not poll(partial(root.reached, steps), self._timeout):
            raise self._not_saved(root)
        return root.holder(max(steps, key=len))

    async def aof_node(self, config: RunnableConfig) -> "Thread":
        root, steps = self._root_of_node(config), internals.current(config)
        if not await apoll(partial(root.reached, steps), self._timeout):
            raise self._not_saved(root)
        return await to_thread(root.holder, max(steps, key=len))

    def _root_of_node(self, config: RunnableConfig) -> "Thread":
        threads = Threads.of_saver(internals.checkpointer(config))
        if threads is None or threads.log is not self.log:
            raise InvalidInput(
                "This runs only in a graph that saves to its log. Give it checkpointer=saver."
            )
        if not internals.saves_each_step(config):
            raise InvalidInput(
                'With durability="exit" nothing is in the log until the graph ends. '
                'Use "async", the default, or "sync".'
            )
        return threads.of(config)

    @property
    def _timeout(self) -> float:
        return max(journal_of(self.log).store.options.timeout, 1)

    def _not_saved(self, root: "Thread") -> LockTimeout:
        return LockTimeout(
            f'The last step of thread "{root.chat.id}" was not saved in {self._timeout:g} '
            "seconds, so the next did not run. Is it in a subgraph with checkpointer=False? "
            'If not, invoke it with durability="sync" to see why.'
        )


class Thread:
    """A session and its `ledger`, which is only up to date inside `read`.

    The session's conversation is that of the graph with namespace `ns`. That is "" unless it is a
    sub-agent's, and then `root` is the id of the thread that the sub-agent works for.
    """

    def __init__(
        self, threads: Threads, id: str, user: str | None = None, ns: str = "", root: str = ""
    ) -> None:
        self.chat = threads.log.session(id, user=user)
        self.threads, self.ns, self.root = threads, ns, root or self.chat.id
        self.stream = stream_of(self.chat)
        self.lock = threading.RLock()
        self.forget()

    @property
    def running(self) -> Running:
        return self.threads.running_on(self.chat.id)

    @property
    def outermost(self) -> Running:
        return self.threads.running_on(self.root)

    def forget(self) -> None:
        self.ledger = Ledger(self.chat.id)
        self._children: dict[str, Thread] = {}

    @contextmanager
    def read(self) -> Iterator[Ledger]:
        with self.lock:
            self.catch_up()
            yield self.ledger

    def catch_up(self) -> None:
        head, seen = self.stream.head(), self.ledger.seq
        if head is None or head.seq == seen:
            return
        try:
            erasures = self.stream.read(seen, head.seq, topic="erasure") if seen else ()
            if any(isinstance(record.event, Erasure) for record in erasures):
                self.forget()
            self.ledger.add(self.stream.read(self.ledger.seq, head.seq))
        except BaseException:
            self.forget()
            raise
        self.ledger.seq = head.seq

    def require_not_erased(self, ns: str, follows: str | None) -> None:
        """A graph that goes on from a checkpoint of an erased thread would store it all again."""
        if ns in self.ledger.checkpoints or not last_erasure(view := self.stream.now()):
            return
        # Its subgraphs follow no checkpoint, and LangGraph may run them after a save has failed.
        if follows or (ns != self.ns and self.running.erased == self.running.loaded):
            self.running.erased = self.running.loaded
            raise erased_meanwhile(view)

    def reached(self, wanted: dict[str, str]) -> bool:
        """Whether each namespace has stored that checkpoint, or gone past it."""
        return all(self.holder(ns).ledger.latest.get(ns, "") >= id for ns, id in wanted.items())

    def holder(self, ns: str) -> "Thread":
        """The thread that stores a namespace, caught up: this one, or a sub-agent's."""
        with self.read() as ledger:
            outer = next((one for one in internals.around(ns) if one in ledger.children), None)
            child = outer and self._child(outer)
        return child.holder(ns) if child else self

    def family(self) -> list["Thread"]:
        """This thread and those of all its sub-agents, caught up."""
        with self.read() as ledger:
            children = [self._child(ns) for ns in ledger.children]
        return [self, *(thread for child in children for thread in child.family())]

    def child_said(self, id: str | None) -> bool:
        """Whether a sub-agent that ran lately has stored the message with this id."""
        return any(id in child.ledger.by_key for child in self._children.values())

    def data(self, seq: int) -> Json:
        """What the `State` event at `seq` holds. Empty if it is erased or damaged."""
        record = self.stream.record(seq)
        return record.event.data if record and isinstance(record.event, State) else {}

    def checkpoint(self, ns: str, id: str | None) -> tuple[int, Json]:
        """Its seq and its data, or 0 and none."""
        data = self.data(seq := self.ledger.checkpoints.get(ns, {}).get(id or "", 0))
        return seq if data else 0, data

    def decode(self, data: Any) -> Any:
        return state.decode(data, self.ledger.messages_at)

    def _child(self, ns: str) -> "Thread":
        id, kept = self.ledger.children[ns], self._children
        child = kept.pop(ns, None) or Thread(self.threads, id, None, ns, self.root)
        kept[ns] = child
        if len(kept) > _CHILDREN_KEPT:
            del kept[next(iter(kept))]
        return child
