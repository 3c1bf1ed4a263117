"""How a rerun takes the place of every tool, in every log and on every thread of the process."""

from collections.abc import Callable
from contextvars import ContextVar
from threading import Thread, current_thread
from typing import Any, Protocol
from weakref import WeakKeyDictionary

from ..journal.stream import Stream
from .outcomes import Outcome


class StandIn(Protocol):
    """What the guard asks of a rerun. See projections/reruns."""

    def guarded(self, *, framework: bool) -> None:
        """The program has set up the guard."""

    def answers(self, name: str) -> bool:
        """Whether this tool is answered from the record, and so cannot repeat a side effect."""

    def claimed(self, stream: Stream, seq: int, tool: Callable[..., Any] | None) -> Outcome | None:
        """Store the recorded outcome of the call at `seq`. None if its tool is really to run."""


in_context: ContextVar[StandIn | None] = ContextVar("kernel_rerun", default=None)
in_process: list[StandIn] = []
# The rerun in which each thread began. It goes on refusing that thread after it has ended.
of_thread: WeakKeyDictionary[Thread, StandIn] = WeakKeyDictionary()


def rerun() -> StandIn | None:
    """The rerun of this context or, for a thread that was started without it, the latest."""
    found = in_context.get() or next(reversed(in_process), None)
    return found or of_thread.get(current_thread())
