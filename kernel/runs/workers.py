"""Workers in a session: how they take turns, and how one that died is told from one that left.

Every worker inside a run holds a share of one mark, which goes when the worker dies. One that must
be alone tries to take that mark whole.

A worker's user turn is stored under the topic "run". If it leaves the run unfinished on purpose, it
says so in the session `LEFT`. So an unfinished run that had a worker, and has neither a mark nor
such a word, has crashed.
"""

import os
import threading
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from hashlib import sha256
from typing import TYPE_CHECKING, Literal, TypeAlias
from weakref import WeakSet

from msgspec.structs import replace

from ..errors import Busy, Conflict, InvalidInput, StorageError
from ..events import Record, State, UserTurn, tag_of
from ..inputs import LEFT
from ..journal import blocks, family
from ..journal.stream import Stream
from ..journal.view import View
from ..polling import pauses, poll, to_its_end
from .equal_calls import is_current_turn
from .guard import HeldMarks, running_in
from .outcomes import is_running

if TYPE_CHECKING:
    from ..store.base import Store

OnBusy: TypeAlias = Literal["replace", "wait", "reject"]

# The places of a session's marks; those of its calls are their seqs. Workers share `INSIDE`.
# Whoever tries to take that whole, to be alone or to see who is there, holds `GATE` meanwhile.
INSIDE, GATE = 0, -1
# A capture that is following the run holds a share of this one instead.
WATCHED = -4
# What the next worker appends to a run that it finds crashed.
CRASHED = State("kernel", "crashed")

_STEPS = ("user", "reply", "tool_started", "failure", "import", "fork")

# The turns that each thread has taken, and must not block for.
_local = threading.local()
# The turns of the frameworks' runs that the running code is inside, as `blocks` has the loop's.
_around: ContextVar[tuple["Turn", ...]] = ContextVar("kernel_turns", default=())


def check_policy(busy: object) -> None:
    if busy not in ("replace", "wait", "reject"):
        raise InvalidInput(f'busy must be "replace", "wait" or "reject", not {busy!r}.')


class Turn:
    """One worker's place inside a run of a session, from `take` or `atake` until `release`."""

    place = INSIDE

    def __init__(self, stream: Stream, busy: OnBusy) -> None:
        check_policy(busy)
        self.stream, self._busy = stream, busy
        self.waited = False
        # The process that has the turn. A forked child does not.
        self.holder: int | None = None
        self._marks, self._gate = HeldMarks(stream.store), HeldMarks(stream.store)

    @contextmanager
    def held(self) -> Iterator[None]:
        """Around a framework's run. What that calls may begin runs here without waiting."""
        try:
            self.take()
            # A server may go on with the run on another thread, so this one is free to wait for it.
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
        with self._marks, self._gate:
            was_held, self.holder, self.waited = self.holder == os.getpid(), None, False
            if (inside := workers.get(id)) and self in inside:
                inside.discard(self)
                if not inside:
                    workers.pop(id, None)
                    if on_purpose and was_held:
                        record_leaving(self.stream)

    def marked(self, turn: UserTurn) -> UserTurn:
        """The user turn as it is to be stored. It came `again` if it has waited for its twin."""
        is_twin = self.waited and is_current_turn(self.stream, turn)
        return replace(turn, again=True) if is_twin else turn

    def join(self) -> bool:
        """One try at taking it. False if it has to wait for another worker."""
        stream = self.stream
        if stream.store.options.read_only:
            return True
        record_crash(stream)
        with self._gate:
            if self._busy != "replace" and not self._is_nested():
                self._hold(GATE, self._gate, shared=False)
                if not _is_free(stream, INSIDE):
                    if self._busy == "reject":
                        raise self._refusal()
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

    def _hold(self, place: int, marks: HeldMarks, shared: bool) -> None:
        """Take a mark, waiting if need be. Another worker keeps it from us only for an instant."""
        take = partial(marks.take, self.stream.id, place, shared=shared)
        if not (take() or poll(take, max(self.stream.store.options.timeout, 1))):
            raise self._refusal()

    def _is_behind(self, other: "Turn") -> bool:
        """Whether `other` is a turn that this process holds in the same session."""
        return other.holder == os.getpid() and other.stream.is_same(self.stream)

    def _refusal(self, step: str = 'Try again later, or wait for it with busy="wait".') -> Conflict:
        message = f'Another worker is inside a run of session "{self.stream.id}". {step}'
        return self.stream.now().conflict(message, kind=Busy)


def _on_this_thread() -> WeakSet[Turn]:
    if not hasattr(_local, "turns"):
        _local.turns = WeakSet()
    turns: WeakSet[Turn] = _local.turns
    return turns


def is_live(stream: Stream) -> bool:
    """Whether a worker is inside a run of the session, or runs one of the current run's calls."""
    if any(is_running(stream, call) for call in stream.now().state.calls.open.values()):
        return True
    if not stream.store.has_marks():
        return False
    with HeldMarks(stream.store) as gate:
        is_our_look = poll(partial(gate.take, stream.id, GATE), 1)
        return not (is_our_look and _is_free(stream, INSIDE) and _is_free(stream, WATCHED))


def _is_free(stream: Stream, place: int) -> bool:
    """Whether nobody has a share of this mark. Ask only while holding `GATE`."""
    with stream.store.mark(stream.id, place) as free:
        return free


def has_a_worker(store: "Store", session: str, turn: int) -> bool:
    """Whether the user turn at this seq was written from inside a run."""
    return bool(store.read_session(session, turn - 1, turn, 1, False, "run"))


def crash_of(stream: Stream) -> Record | None:
    """The last step of the current run, if its worker died. A child's crash is its parent's."""
    view = stream.now()
    if (step := _unfinished_step(view)) is None or is_live(stream):
        return None
    # A worker writes before it lets go, and may have done both just now.
    left = stream.now().seq != view.seq or stream.store.keyed(LEFT, _key(view, step))
    return None if left else step


def record_crash(stream: Stream) -> None:
    """For a worker that is about to go in, since after that nobody could tell the crash."""
    if step := crash_of(stream):
        stream.transact(
            lambda view: [] if step != last_step(view) or is_recorded(view, step) else [CRASHED]
        )


def record_leaving(stream: Stream) -> None:
    """For a worker that is about to go out, so that an unfinished run does not look crashed."""
    # If this cannot be said, the run had better be picked up again.
    with suppress(StorageError):
        view = View.of_present(stream.journal, stream.id)
        if step := _unfinished_step(view):
            Stream(stream.journal, LEFT).append(State("kernel", "left"), key=_key(view, step))


def give_up(stream: Stream) -> None:
    """If the run has crashed, keep that in the reports, and say that nobody will go on with it."""
    if crash_of(stream):
        record_crash(stream)
        record_leaving(stream)


def is_recorded(view: View, step: Record) -> bool:
    """Whether the log says that the worker died after this step."""
    return any(record.event == CRASHED for record in view.visible(step.seq))


def last_step(view: View) -> Record | None:
    """The latest event that shows who had the run: a worker, or an import or a fork."""
    return next((record for record in view.backward() if tag_of(record.event) in _STEPS), None)


def was_undone_since(view: View, step: Record) -> bool:
    """Whether this step is the last only because later runs were undone or erased."""
    undos = (record.event for record in view.read(step.seq, topic="retraction"))
    erased = any(view.read(step.seq, topic="erasure"))
    return erased or any(getattr(undo, "run", None) is not None for undo in undos)


def _unfinished_step(view: View) -> Record | None:
    """The last step of an unfinished run, if a worker took it."""
    state = view.state
    if not state.turn or state.status != "unfinished" or (step := last_step(view)) is None:
        return None
    in_a_tool = any(call.doubt == "started" for call in state.calls.open.values())
    by_a_worker = in_a_tool or has_a_worker(view.journal.store, view.id, state.turn)
    if tag_of(step.event) in ("failure", "import", "fork") or not by_a_worker:
        return None
    return None if family.origin(view) or was_undone_since(view, step) else step


def _key(view: View, step: Record) -> str:
    """In the session `LEFT`, it says that the run was left on purpose after this step."""
    return sha256(f"{view.id} {step.seq}".encode()).hexdigest()[:32]
