"""Tokens that a framework counted and no reply holds: those of sub-agents, above all.

A run and its sub-agents share one of the framework's counters. Each run notes in that counter's
tally what it has recorded, so that the rest is recorded exactly once.
"""

from collections.abc import Callable
from operator import add, attrgetter
from typing import Any
from weakref import WeakSet, WeakValueDictionary

from ..events import Reply, Usage
from ..journal.stream import Stream
from ..runs import branches as children
from ..runs import guard, limits
from ..runs.guard import Attempt
from . import lifecycle

_counts = attrgetter("input", "output", "cached", "reasoning", "cache_write")


class _Tally:
    def __init__(self, counter: Any, recorded: Usage) -> None:
        self.counter, self.recorded = counter, recorded
        self.runs: WeakSet[Account] = WeakSet()


# By the id of the counter, which is not hashable.
_tallies: WeakValueDictionary[int, _Tally] = WeakValueDictionary()


class Account:
    """One run's share in a framework's `counter`, from now on."""

    def __init__(self, counter: Any, read: Callable[[Any], Usage]) -> None:
        self.counter, self._read = counter, read
        self._tally = _tallies.setdefault(id(counter), _Tally(counter, read(counter)))
        self._tally.runs.add(self)

    def recorded(self, usage: Usage | None) -> None:
        sums = map(add, _counts(self._tally.recorded), _counts(usage or Usage()))
        self._tally.recorded = Usage(*sums)

    def unrecorded(self, less: Usage | None = None) -> Usage:
        every = map(_counts, (self._read(self.counter), self._tally.recorded, less or Usage()))
        rest: list[Any] = [max(n - done - left, 0) for n, done, left in zip(*every, strict=True)]
        return Usage(*rest)

    def take(self, less: Usage | None = None) -> Usage | None:
        """The unrecorded tokens, which the caller must record. None if another run still may."""
        if set(self._tally.runs) - {self} or (rest := self.unrecorded(less)) == Usage():
            return None
        self.recorded(rest)
        return rest

    def leave(self) -> None:
        self._tally.runs.discard(self)

    def delegated(self, call: Attempt, usage: Usage, model: str | None) -> None:
        """Record one model call of a sub-agent at once, so that the next check of limits has it."""
        self.recorded(usage)
        self.leave()
        record_delegate(call, usage, model)

    def close(self, stream: Stream) -> None:
        """Record the rest as the run's own: a summariser's calls, or attempts that failed."""
        if rest := self.take():
            lifecycle.cost_only(stream, Reply("", usage=rest))
        self.leave()


def limited_caller() -> Attempt | None:
    """The call that this code is inside, if a sub-agent with no session has limits to keep to."""
    call = guard.current.get()
    return call if call and limits.are_set(call.stream.journal) else None


def record_delegate(attempt: Attempt, usage: Usage | None, model: str | None = None) -> None:
    """A sub-agent that did not record for itself leaves its tokens in a child of its call."""
    if usage:
        state = attempt.stream.now().state
        child = children.child_at(attempt.stream, attempt.name, state.run, state.turn, attempt.seq)
        child.append(Reply("", model=model, usage=usage, stop="end"))
