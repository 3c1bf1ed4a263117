"""Marks that say "a live worker has this", and that go when the worker dies."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from . import process_forks


class Marks:
    """Who holds each mark in this process. A subclass shows that to other processes."""

    def __init__(self) -> None:
        # Reentrant, since the garbage collector may leave an abandoned mark at any moment.
        self._using = threading.RLock()
        self._holders: dict[int, set[object]] = {}
        self._shared: set[int] = set()
        process_forks.watch(self)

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

    @contextmanager
    def disconnected(self) -> Iterator[None]:
        parent = os.getpid()
        yield
        if os.getpid() != parent:
            self._using, self._holders, self._shared = threading.RLock(), {}, set()
            self._disown()

    def _lock(self, key: int, shared: bool) -> bool:
        """Called for each holder. False if another process is in the way."""
        return True

    def _unlock(self, key: int) -> None:
        """Called when the last holder leaves, however far `_lock` came."""

    def _disown(self) -> None:
        """In a forked child, forget the parent's locks without releasing them."""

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
