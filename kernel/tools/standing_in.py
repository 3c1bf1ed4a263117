"""How a rerun takes the place of every tool, in every log and on every thread of the process."""

from contextvars import ContextVar
from typing import Any

# Each is a capture's `Handler` that also has `claimed` and `guarded`. See projections/rerun.
in_context: ContextVar[Any] = ContextVar("kernel_rerun", default=None)
in_process: list[Any] = []


def rerun() -> Any:
    """The rerun of this context or, for a thread that was started without it, the latest."""
    return in_context.get() or next(reversed(in_process), None)
