"""Carrying open logs across `os.fork()`.

A SQLite connection that crosses a fork loses commits, even those made on a new connection, and
a server's socket would be shared. So every connection is closed first, and opened again on use.
"""

import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Protocol
from weakref import WeakKeyDictionary


class Connected(Protocol):
    def disconnected(self) -> AbstractContextManager[None]:
        """Wait for work in other threads, close every connection, and admit no work meanwhile."""


_watched: WeakKeyDictionary[Connected, bool] = WeakKeyDictionary()
held_off = threading.RLock()
"""No fork begins while this is held."""
_held = ExitStack()


def watch(connected: Connected, *, first: bool = False) -> None:
    """Disconnect it around every fork.

    `first` is for one whose lock is held while the log is read. A fork takes that lock before the
    log's own, as everyone else does, and so cannot deadlock.
    """
    with held_off:
        _watched[connected] = first


def _before() -> None:
    held_off.acquire()
    for connected, _ in sorted(_watched.items(), key=lambda item: not item[1]):
        _held.enter_context(connected.disconnected())


def _after() -> None:
    try:
        _held.close()
    finally:
        held_off.release()


_register: Callable[..., None] | None = getattr(os, "register_at_fork", None)
if _register:
    _register(before=_before, after_in_parent=_after, after_in_child=_after)
