"""Taking turns in a session, by marks that go when their worker dies.

Every run holds a share of one mark. A worker that must be alone tries to take that mark whole. A
second mark, the gate, lets only one worker at a time try that.
"""

import os
import threading
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from contextvars import ContextVar
from typing import Literal, TypeAlias
from weakref import WeakSet

from msgspec.structs import replace

from ..errors import Busy, InvalidInput
from ..events import UserTurn
from ..journal import blocks
from ..journal.stream import Stream
from ..polling import pauses, to_its_end, tries
from . import crashes
from .equal_calls import is_current_turn
from .guard import running_in

OnBusy: TypeAlias = Literal["replace", "wait", "reject"]

# The turns that each thread has taken, and must not block for.
_local = threading.local()
# The turns of the frameworks' runs that the running code is inside, as `blocks` has the loop's.
_around: ContextVar[tuple["Turn", ...]] = ContextVar("kernel_turns", default=())


def check_policy(busy: object) -> None:
    if busy not in ("replace", "wait", "reject"):
        raise InvalidInput(f'busy must be "replace", "wait" or "reject", not {busy!r}.')


class Turn:
    """One worker's place inside a run of a session, from `take` or `atake` until `release`."""

    place = crashes.INSIDE

    def __init__(self, stream: Stream, busy: OnBusy) -> None:
        check_policy(busy)
        self.stream, self._busy = stream, busy
        self.waited = False
        # The process that has the turn. A forked child does not.
        self.holder: int | None = None
        self._marks = ExitStack()

    @contextmanager
    def held(self) -> Iterator[None]:
        """Around a framework's run. What that calls may begin runs here without waiting."""
        try:
            self.take()
            # A server reads a stream on any thread of its pool, so this one may well wait for it.
            _on_this_thread().discard(self)
            self._surround()
            yield
        finally:
            self.release()

    @asynccontextmanager
    async def aheld(self) -> AsyncIterator[None]:
        try:
            await self.atake()
            self._surround()
            yield
        finally:
            await to_its_end(self.release)

    def take(self) -> None:
        waits = pauses()
        while not self.join():
            if any(self._is_behind(other) for other in _on_this_thread()):
                raise self._refusal(
                    "It is on this very thread, so waiting would never end. In async code, write "
                    "`async with chat.run(...)`."
                )
            time.sleep(next(waits))
        _on_this_thread().add(self)

    async def atake(self) -> None:
        import asyncio

        waits = pauses()
        while not await to_its_end(self.join):
            await asyncio.sleep(next(waits))
        _on_this_thread().add(self)

    def release(self, *, on_purpose: bool = True) -> None:
        """It may block, so keep it off the event loop."""
        workers, id = self.stream.journal.workers, self.stream.id
        was_held, self.holder, self.waited = self.holder == os.getpid(), None, False
        with self._marks:
            if was_held and (others := workers.get(id)) is not None:
                others.discard(self)
                if not others:
                    workers.pop(id, None)
                if on_purpose and not others:
                    crashes.record_leaving(self.stream)

    def marked(self, turn: UserTurn) -> UserTurn:
        """The user turn as it is to be stored. It came `again` if it has waited for its twin."""
        is_twin = self.waited and is_current_turn(self.stream, turn)
        return replace(turn, again=True) if is_twin else turn

    def join(self) -> bool:
        """One try at taking it. False if it has to wait for another worker."""
        stream = self.stream
        if stream.store.options.read_only:
            return True
        crashes.record_crash(stream)
        with ExitStack() as gate:
            if self._busy != "replace" and not self._is_nested():
                self._hold(crashes.GATE, gate, shared=False)
                with stream.store.mark(stream.id, crashes.INSIDE) as alone:
                    if not alone and self._busy == "reject":
                        raise self._refusal()
                    if not alone:
                        self.waited = True
                        return False
            self._hold(self.place, self._marks, shared=True)
        self.holder = os.getpid()
        stream.journal.workers.setdefault(stream.id, WeakSet()).add(self)
        return True

    def _is_nested(self) -> bool:
        """A run inside a run, or inside a tool, must not wait for itself."""
        stream = self.stream
        inside = blocks.around(stream.journal, stream.id) or running_in(stream)
        return bool(inside) or any(map(self._is_behind, _around.get()))

    def _surround(self) -> None:
        # Never reset, as a stream may end in another context. A released turn counts for nothing.
        _around.set((*(turn for turn in _around.get() if turn.holder), self))

    def _hold(self, place: int, marks: ExitStack, shared: bool) -> None:
        """Take a mark, waiting if need be. Another worker keeps it from us only for an instant."""
        stream = self.stream
        for _ in tries(max(stream.store.options.timeout, 1)):
            with ExitStack() as attempt:
                if attempt.enter_context(stream.store.mark(stream.id, place, shared=shared)):
                    marks.push(attempt.pop_all())
                    return
        raise self._refusal()

    def _is_behind(self, other: "Turn") -> bool:
        same_log = blocks.same_log(other.stream.journal, self.stream.journal)
        return same_log and other.stream.id == self.stream.id and other.holder == os.getpid()

    def _refusal(self, step: str = 'Try again later, or wait for it with busy="wait".') -> Busy:
        id, seq = self.stream.id, self.stream.now().seq
        message = f'Another worker is inside a run of session "{id}". {step}'
        return Busy(message, session=id, expected=seq, actual=seq)


def _on_this_thread() -> WeakSet[Turn]:
    turns: WeakSet[Turn] = vars(_local).setdefault("turns", WeakSet())
    return turns
