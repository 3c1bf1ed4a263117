"""The `with chat.run()` blocks that are open in this process.

A block knows which run is its own, so it can tell when another worker has replaced that. And when
a run is tried again, each `chat.call` must be paired with one call of the earlier try, and two
must never be paired with the same one. So a block also remembers the calls that it has used.
"""

from contextvars import ContextVar
from typing import TypeAlias

from msgspec import Struct

from ..errors import Conflict
from ..events import Record, Reply, Retraction, UserTurn
from .journal import Journal, Limits
from .view import View

# The seqs of the calls that are taken. The value stands for the `chat.call` that took one, which
# lets `setdefault` settle a race between threads.
Taken: TypeAlias = dict[int, object]


class Block(Struct, eq=False):
    """One pass through the run numbered `run`, whose user turn is at seq `turn`."""

    journal: Journal
    session: str
    # The `Stream` that entered the block, and the seq that the session had reached then.
    handle: object
    turn: int
    run: int
    began: int
    # Whether the run was already undone, or followed by another, when the block began.
    past: bool
    # The run that the block is in now. A user turn or an undo from inside it moves this on.
    current: int
    # The seq of the last user turn or reply that the block wrote.
    spoken: int = 0
    # The last answer that `run.done` gave.
    done: bool | None = None
    limits: Limits | None = None
    # For pairing each `chat.call`: the calls that are paired, that the block has claimed, and
    # whose outcome the program has had. No call through seq `searched` is left to be paired.
    taken: Taken = {}
    claimed: set[int] = set()
    finished: set[int] = set()
    searched: int = 0

    def is_replaced(self, view: View) -> bool:
        """Whether another worker has begun a run, or undone this one, since the block began."""
        return not self.past and view.state.run != self.current

    def conflict(self, view: View, outcome: str) -> Conflict:
        return view.conflict(
            f'Run {self.current} of session "{self.session}" was undone or another has begun, so '
            f"{outcome}. Go on in a new run.",
            self.turn,
        )


_in_process: list[Block] = []
_in_task: ContextVar[tuple[Block, ...]] = ContextVar("kernel_blocks", default=())
# The stream whose `run()` is appending its user turn.
beginning: ContextVar[object] = ContextVar("kernel_beginning", default=None)


def enter(block: Block) -> None:
    _in_process.append(block)
    _in_task.set((*_in_task.get(), block))


def leave(block: Block) -> None:
    if block in _in_process:
        _in_process.remove(block)
    _in_task.set(tuple(other for other in _in_task.get() if other is not block))


def around(journal: Journal, session: str) -> list[Block]:
    """The blocks of this session that the running task is inside, outermost first."""
    if not (entered := _in_task.get()):
        return []
    return [
        block
        for block in entered
        if block.session == session and block.journal is journal and block in _in_process
    ]


def replaced(view: View) -> Block | None:
    """The block that the running task is in, if its run has been replaced."""
    blocks = around(view.journal, view.id)
    return blocks[-1] if blocks and blocks[-1].is_replaced(view) else None


def find(journal: Journal, session: str, *, limited: bool = False) -> Block | None:
    """The block that this task is in or, for a thread that it started, the session's latest.

    With `limited`, only a block that has limits of its own counts.
    """
    for block in reversed((*_in_process, *_in_task.get())):
        fits = block.session == session and (block.limits or not limited)
        if fits and same_log(block.journal, journal) and block in _in_process:
            return block
    return None


def any_has_limits() -> bool:
    return any(block.limits for block in _in_process)


def same_log(one: Journal, other: Journal) -> bool:
    return one is other or one.store.name == other.store.name != ":memory:"


def wrote(journal: Journal, run_before: int, records: list[Record]) -> None:
    """Let the blocks around this task follow what it has appended."""
    for block in around(journal, records[0].session) if _in_task.get() else ():
        # A run that is begun through another `Session` object is another worker's.
        if beginning.get() not in (None, block.handle):
            continue
        for record in records:
            kind = type(record.event)
            if kind is UserTurn or kind is Reply:
                block.spoken = record.seq
            if kind is UserTurn or (kind is Retraction and run_before == block.current):
                block.current = record.run
