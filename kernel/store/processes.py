"""What processes that share a log need: marks of live workers, and safety across `os.fork()`.

A SQLite connection that crosses a fork loses commits, even those made on a new connection, so it
is closed first and opened again on use. A server's socket would be shared, so the child drops it.
"""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, Protocol, TypeVar
from weakref import WeakKeyDictionary

_T = TypeVar("_T")


class Connected(Protocol):
    def disconnected(self) -> AbstractContextManager[None]:
        """Wait for work in other threads, close every connection, and admit no work meanwhile."""


no_fork = threading.RLock()
"""No fork begins while this is held."""
_connected: WeakKeyDictionary[Connected, bool] = WeakKeyDictionary()
_resets: WeakKeyDictionary[object, Callable[[Any], None]] = WeakKeyDictionary()
_during_fork = ExitStack()


def disconnect_around_forks(connected: Connected, *, first: bool = False) -> None:
    """`first` is for one whose lock is held while the log is read.

    A fork then takes that lock before the log's own, as everyone else does, and cannot deadlock.
    """
    with no_fork:
        _connected[connected] = first


def reset_in_child(inherited: _T, reset: Callable[[_T], None]) -> None:
    with no_fork:
        _resets[inherited] = reset


def _before_fork() -> None:
    no_fork.acquire()
    for connected, _ in sorted(_connected.items(), key=lambda item: not item[1]):
        _during_fork.enter_context(connected.disconnected())


def _after_fork() -> None:
    try:
        _during_fork.close()
    finally:
        no_fork.release()


def _in_child() -> None:
    _after_fork()
    for inherited, reset in list(_resets.items()):
        reset(inherited)


if sys.platform != "win32":
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)


class Marks:
    """Who in this process holds each mark. A subclass shows that to other processes.

    A mark says "a live worker has this", and goes when the worker dies.
    """

    def __init__(self) -> None:
        self._reset()
        reset_in_child(self, Marks._reset)

    @contextmanager
    def holding(self, key: int, shared: bool) -> Iterator[bool]:
        holder = object()
        try:
            yield self._join(key, shared, holder)
            self._leave(key, holder)
        except BaseException:
            # Not a `finally`, which Ctrl+C could cut short with the mark still held.
            self._leave(key, holder)
            raise

    def _lock(self, key: int, shared: bool) -> bool:
        """Called for each holder. False if another process is in the way."""
        return True

    def _unlock(self, key: int) -> None:
        """Called when the last holder leaves, however far `_lock` came."""

    def _disown(self) -> None:
        """Begin with no locks. In a forked child, forget the parent's without releasing them."""

    def _reset(self) -> None:
        # Reentrant, since the garbage collector may leave an abandoned mark at any moment.
        self._using = threading.RLock()
        self._holders: dict[int, set[object]] = {}
        self._shared: set[int] = set()
        self._disown()

    def _join(self, key: int, shared: bool, holder: object) -> bool:
        with self._using:
            if not self._holders.get(key):
                (self._shared.add if shared else self._shared.discard)(key)
            elif not (shared and key in self._shared):
                return False
            self._holders.setdefault(key, set()).add(holder)
            if self._lock(key, shared):
                return True
            self._leave(key, holder)
            return False

    def _leave(self, key: int, holder: object) -> None:
        with self._using:
            holders = self._holders.get(key, set())
            if holders == {holder}:
                self._unlock(key)
                self._shared.discard(key)
                del self._holders[key]
            holders.discard(holder)
