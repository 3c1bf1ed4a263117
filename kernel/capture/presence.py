"""A capture's marks on its unfinished runs, by which others tell whether it has died."""

import threading
from collections import Counter

from ..journal.stream import Stream
from ..runs import crashes
from ..runs.busy import Turn

# A server's clients may leave any number of runs unfinished, and each mark is a lock.
_MOST_WAITING = 256


class _Watching(Turn):
    """It has a mark of its own, so that a loop which goes on with the run need not wait for it."""

    place = crashes.WATCHED


class Presence:
    """A session is marked from `enter` to `leave`, and then for as long as its run is open."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._turns: dict[str, Turn] = {}
        self._inside = Counter[str]()

    def enter(self, stream: Stream) -> None:
        with self._lock:
            if not (turn := self._turns.pop(stream.id, None)):
                (turn := _Watching(stream, "replace")).join()
            self._turns[stream.id] = turn
            self._inside[stream.id] += 1

    def leave(self, stream: Stream) -> None:
        with self._lock:
            self._inside[stream.id] -= 1
            if self._inside[stream.id] > 0:
                return
            del self._inside[stream.id]
            if stream.id in self._turns and stream.now().state.status != "unfinished":
                self._turns.pop(stream.id).release(on_purpose=False)
            if len(self._turns) - len(self._inside) > _MOST_WAITING:
                oldest = next(id for id in self._turns if id not in self._inside)
                self._turns.pop(oldest).release()

    def end(self, *, on_purpose: bool = True) -> None:
        """Unless it is `on_purpose`, the unfinished runs look crashed."""
        with self._lock:
            while self._turns:
                self._turns.popitem()[1].release(on_purpose=on_purpose)
