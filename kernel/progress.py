"""Saying how far a long piece of work has come, to a command that wants to show it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeAlias

# Is given (done, total).
Advance: TypeAlias = Callable[[int, int], Any]
Display: TypeAlias = Callable[[str], AbstractContextManager[Advance]]

_thread = threading.local()


@contextmanager
def shown_by(display: Display | None) -> Iterator[None]:
    """Send the stages of this thread to `display`. By default they are not shown."""
    before, _thread.display = getattr(_thread, "display", None), display
    try:
        yield
    finally:
        _thread.display = before


@contextmanager
def stage(description: str, listener: Advance | None = None) -> Iterator[Advance]:
    """Around work that may take long. One inside another, or with a `listener`, is not shown."""
    display = None if listener else getattr(_thread, "display", None)
    unseen = nullcontext(listener or (lambda done, total: None))
    with shown_by(None), display(description) if display else unseen as advance:
        yield advance
