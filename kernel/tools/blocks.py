"""The `with chat.run()` blocks that are open in this process.

When a run is tried again, each `chat.call` must be paired with one call of the earlier try, and
two calls must never be paired with the same one. So a block remembers the calls that it has used.
"""

from contextvars import ContextVar
from typing import TypeAlias

from msgspec import Struct

from ..journal.stream import Stream

# The calls that are taken, each under its seq and its idempotency key. The value is the key of
# the `chat.call` that took it, which lets `setdefault` settle a race between threads.
Taken: TypeAlias = dict[int | str, str]


class Block(Struct, eq=False):
    """One pass through the run numbered `run`, whose user turn is at seq `turn`.

    `past` says that the run was no longer the current one when the block began. `finished` holds
    the seqs of the calls that have given it their outcome. No call through seq `searched` is left
    to be paired.
    """

    stream: Stream
    turn: int
    run: int
    past: bool
    taken: Taken = {}
    finished: set[int] = set()
    searched: int = 0


_in_process: list[Block] = []
_in_task: ContextVar[tuple[Block, ...]] = ContextVar("kernel_blocks", default=())


def enter(block: Block) -> None:
    _in_process.append(block)
    _in_task.set((*_in_task.get(), block))


def leave(block: Block) -> None:
    if block in _in_process:
        _in_process.remove(block)
    _in_task.set(tuple(other for other in _in_task.get() if other is not block))


def find(stream: Stream) -> Block | None:
    """The block that this task is in or, for a thread that it started, the session's latest."""
    for block in reversed((*_in_process, *_in_task.get())):
        if same_session(block.stream, stream) and block in _in_process:
            return block
    return None


def same_session(one: Stream, other: Stream) -> bool:
    same_log = one.store is other.store or one.store.name == other.store.name != ":memory:"
    return one.id == other.id and same_log
