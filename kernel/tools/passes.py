"""How far a program has come through the calls of its run, so that it repeats none of them."""

from contextvars import ContextVar
from typing import TYPE_CHECKING, TypeAlias

from msgspec import Struct

if TYPE_CHECKING:
    from ..session import Session

# The calls that a program has made or been answered with, by seq and by idempotency key.
Met: TypeAlias = dict[int | str, str]


class Progress(Struct, eq=False):
    """One pass through the run whose user turn is at seq `turn`, and if it had been `left`.

    Calls that are `over` gave it their outcome. Through seq `passed`, none is left to meet.
    """

    chat: "Session"
    turn: int
    run: int
    left: bool
    met: Met = {}
    over: set[int] = set()
    passed: int = 0


_everyones: list[Progress] = []
_own: ContextVar[tuple[Progress, ...]] = ContextVar("kernel_progress", default=())


def enter(progress: Progress) -> None:
    _everyones.append(progress)
    _own.set((*_own.get(), progress))


def leave(progress: Progress) -> None:
    if progress in _everyones:
        _everyones.remove(progress)
    _own.set(tuple(other for other in _own.get() if other is not progress))


def find(chat: "Session") -> Progress | None:
    """The pass that this task is in or, for a thread that it started, the session's latest."""
    for progress in reversed((*_everyones, *_own.get())):
        if same_session(progress.chat, chat) and progress in _everyones:
            return progress
    return None


def same_session(one: "Session", other: "Session") -> bool:
    same_log = one.log is other.log or one.log._store.name == other.log._store.name != ":memory:"
    return same_log and one.id == other.id
