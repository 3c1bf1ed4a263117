"""How a rerun takes the place of every tool, in every log and on every thread of the process."""

from contextvars import ContextVar
from threading import Thread, current_thread
from typing import Any
from weakref import WeakKeyDictionary

# Each is a capture's `Handler` that also has `claimed` and `guarded`. See projections/rerunning.
in_context: ContextVar[Any] = ContextVar("kernel_rerun", default=None)
in_process: list[Any] = []
# The rerun in which each thread began. It goes on refusing that thread after it has ended.
of_thread: WeakKeyDictionary[Thread, Any] = WeakKeyDictionary()


def rerun() -> Any:
    """The rerun of this context or, for a thread that was started without it, the latest."""
    found = in_context.get() or next(reversed(in_process), None)
    return found or of_thread.get(current_thread())
