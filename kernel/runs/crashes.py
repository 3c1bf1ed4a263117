"""Telling a run whose worker died from one that is live, or was left on purpose.

A worker's user turn is stored under the topic "run", and the worker holds a mark while it lives.
If it leaves the run unfinished on purpose, it says so. A run with neither has crashed.
"""

from contextlib import suppress
from hashlib import sha256
from typing import TYPE_CHECKING

from ..errors import StorageError
from ..events import Event, Record, State, tag_of
from ..inputs import LEFT
from ..journal import family
from ..journal.stream import Stream
from ..journal.view import View
from ..polling import tries
from .pending import is_running

if TYPE_CHECKING:
    from ..store.base import Store

# Every worker in a run holds a share of the first mark. Whoever tries to take that whole, to be
# alone or to see whether anyone is there, holds the second meanwhile. Calls are marked from 1.
INSIDE, GATE = 0, -1
# A capture that is following the run holds a share of this one instead.
WATCHED = -4
# What the next worker appends to a run that it finds crashed.
CRASHED = State("kernel", "crashed")

_STEPS = ("user", "reply", "tool_started", "failure", "import", "fork")


def is_live(stream: Stream) -> bool:
    """Whether a worker is inside a run of the session, or runs one of the current run's calls."""
    store = stream.store
    if any(is_running(stream, call) for call in stream.now().state.calls.open.values()):
        return True
    if not store.has_marks():
        return False
    for _ in tries(1):
        with store.mark(stream.id, GATE) as ours:
            if ours:
                with store.mark(stream.id, INSIDE) as alone, store.mark(stream.id, WATCHED) as free:
                    return not (alone and free)
    return True


def has_a_worker(store: "Store", session: str, turn: int) -> bool:
    """Whether the user turn at this seq was written from inside a run."""
    return bool(store.read_session(session, turn - 1, turn, 1, False, "run"))


def crash_of(stream: Stream) -> Record | None:
    """The last step of the current run, if its worker died. A sub-agent dies with its parent."""
    view = stream.now()
    if (step := _unfinished_step(view)) is None or is_live(stream):
        return None
    # A worker writes before it lets go, and may have done both just now.
    left = stream.now().seq != view.seq or stream.store.keyed(LEFT, _key(view, step))
    return None if left else step


def record_crash(stream: Stream) -> None:
    """For a worker that is about to go in. Once it has, nobody could tell any more."""

    if (step := crash_of(stream)) is None:
        return

    def decide(view: View) -> list[Event]:
        return [] if step != last_step(view) or is_recorded(view, step) else [CRASHED]

    stream.transact(decide)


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
    tag = tag_of(step.event)
    in_a_tool = any(call.doubt == "started" for call in state.calls.open.values())
    by_a_worker = in_a_tool or has_a_worker(view.journal.store, view.id, state.turn)
    if tag in ("failure", "import", "fork") or not by_a_worker:
        return None
    return None if family.origin(view) or was_undone_since(view, step) else step


def _key(view: View, step: Record) -> str:
    """In the session `LEFT`, it says that the run was left on purpose after this step."""
    return sha256(f"{view.id} {step.seq}".encode()).hexdigest()[:32]
