"""A framework's own version of the history, as its compaction or history processor left it.

It stands beside the log's history, which stays whole, and only that framework is given it.
"""

from typing import TypeGuard

from ..events import Event, State

REWRITTEN = "rewritten history"


def is_rewrite(event: Event, framework: str | None = None) -> TypeGuard[State]:
    return type(event) is State and event.kind == REWRITTEN and framework in (None, event.framework)
