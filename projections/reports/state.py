"""What the reports remember of each session between batches, and the rows that they make."""

import json
from collections.abc import Callable
from enum import IntFlag
from hashlib import blake2b
from typing import Any, NamedTuple, TypeAlias

import msgspec
from msgspec import Struct

from kernel.events import Done, Event, Record, Reply, Spent, ToolCall, ToolResult
from kernel.folds.calls import is_aside, meaning
from kernel.folds.state import Status, status_after
from kernel.journal.journal import Journal
from kernel.journal.view import View

from ..stored import escape
from .copies import Sighting
from .filters import Kind
from .patterns import shape
from .tables import micros

ErrorRule: TypeAlias = Callable[[ToolResult], object]

_sorted_json = msgspec.json.Encoder(order="sorted").encode
CRASH = "its worker died before the run had ended"


class Attention(IntFlag):
    """Why a session may need a look: how a worker left its current run, or that a call waits."""

    UNFINISHED = 1
    FAILED = 2
    CALLS = 4


class Run(Struct, array_like=True, gc=False):
    """A row of the table of runs.

    A `shared` run began before a fork, and is counted in the session that began it. `answer` is
    the seq of its final reply, or 0 if it has none or that was cut off. `hung_up` says that
    it failed only because its client went away.
    """

    session: str
    run: int
    at: int
    position: int
    seq: int
    last_at: int
    status: Status = "unfinished"
    tags: str = ""
    shared: int = 0
    undone: int = 0
    tool_calls: int = 0
    tool_errors: int = 0
    answer: int = 0
    hung_up: int = 0
    model_time: float | None = None
    tool_time: float | None = None


class Place(Struct, array_like=True, gc=False):
    """Where an event is."""

    at: int
    position: int
    session: str
    run: int
    seq: int


class Call(Place, array_like=True, gc=False):
    """A call with no result. A tool made a `nested` one, and the program a `direct` one."""

    tool: str
    nested: bool
    direct: bool


class SessionState(Struct, array_like=True, gc=False):
    """The totals of a session so far, and what is needed to go on counting.

    `run` is its current run; before the first user turn, that has the number 0. `number` is the
    run number on the latest record. It differs from `run.run` only after an adapter has said a
    run again, which gives it a new number. `highest` is the highest such number so far.

    Calls are held by seq. `open` ones keep the current run from completing. A call with no result
    is `waiting` while its run is current, and is `left` once the session has moved on, when it
    counts as unanswered. An `early` call got its result before it was recorded itself.
    `repeats` counts the current run's calls by tool and arguments, to notice a loop. `stop` is
    that of the reply whose calls are being added. `erased` says whether all of its turns, replies
    and calls are, and is None until it has one. `asked` is a checksum of the latest user turn, and
    `previous_at` the time of the event before the one that is being counted. `reply` is the
    time and position of the run's latest reply. `tended` are the calls with no result that have
    been claimed, held or allowed, or were open at a recovery.
    """

    run: Run
    first_at: int
    last_at: int
    number: int = 0
    highest: int = 0
    user: str | None = None
    parent: str | None = None
    base: int = 0
    events: int = 0
    runs: int = 0
    model: str | None = None
    open: set[int] = set()
    waiting: dict[int, Call] = {}
    left: dict[int, Call] = {}
    early: set[int] = set()
    repeats: dict[bytes, int] = {}
    stop: str | None = None
    erased: bool | None = None
    asked: int | None = None
    previous_at: int = 0
    reply: tuple[int, int] = (0, 0)
    tended: set[int] = set()

    @property
    def open_calls(self) -> int:
        return len(self.open.union(seq for seq, call in self.waiting.items() if not call.nested))


class Fault(NamedTuple):
    """One failure. Those with the same `cause` are one group in the report."""

    at: int
    position: int
    session: str
    run: int
    kind: Kind
    seq: int
    cause: int
    tool: str | None
    pattern: str
    message: str
    origin: str | None


def cause_of(kind: str, tool: str | None, pattern: str) -> int:
    """The number that the failures of one group share. Its texts are as they are stored."""
    text = f"{kind}\0{tool}\0{shape(pattern)}"
    return int.from_bytes(blake2b(text.encode(), digest_size=7).digest())


def fault(
    place: Place,
    kind: Kind,
    tool: str | None,
    pattern: str,
    message: str | None = None,
    origin: str | None = None,
) -> Fault:
    pattern = escape(pattern)
    return Fault(
        *(place.at, place.position, place.session, place.run),
        *(kind, place.seq, cause_of(kind, tool, pattern), tool),
        *(pattern, escape(message or pattern), origin and escape(origin)),
    )


def place(record: Record, run: int) -> Place:
    return Place(micros(record.at), record.position, record.session, run, record.seq)


class BatchRows:
    """What a batch of records adds to the tables, and what it changes in rows from before."""

    def __init__(self) -> None:
        self.events = 0
        self.runs: dict[tuple[str, int], Run] = {}
        self.replies: list[tuple[Any, ...]] = []
        self.sightings: list[Sighting] = []
        self.calls: dict[int, tuple[Any, ...]] = {}
        self.faults: list[Fault] = []
        self.scores: dict[tuple[str, int, str], tuple[str, float | None]] = {}
        self.durations: list[tuple[Call, float]] = []
        self.unanswered: dict[int, Fault] = {}
        self.not_unanswered: list[Call] = []
        self.undone: list[tuple[str, int, int]] = []


class Fold(Struct):
    """What each step of the fold may consult, and where its `changes` go."""

    journal: Journal
    find_run: Callable[[str, int], Run | None]
    is_error: ErrorRule | None
    changes: BatchRows
    # For each session that has gone back to an earlier run, what was read of it then.
    views: dict[str, View] = {}
    # Likewise, once needed: whether a session is from Codex, and by seq its erased model calls.
    codex: dict[str, bool] = {}
    erased: dict[str, dict[int, Spent]] = {}

    def run(self, session: str, number: int) -> Run | None:
        """The row of a run, which is saved with whatever is changed in it."""
        return self.changes.runs.get((session, number)) or self.find_run(session, number)


def leave(fold: Fold, state: SessionState) -> None:
    """The run has been left, so the calls that still wait are unanswered."""
    for seq, call in state.waiting.items():
        if seq > state.base:
            why = "the run was left before the call had a result"
            fold.changes.unanswered[call.position] = fault(call, "unanswered_call", call.tool, why)
    state.left |= state.waiting
    state.waiting = {}


def take_back(fold: Fold, state: SessionState, seq: int) -> Call | None:
    """The call at `seq` if it had been left. It is no longer unanswered."""
    call = state.left.pop(seq, None)
    if call and seq > state.base and not fold.changes.unanswered.pop(call.position, None):
        fold.changes.not_unanswered.append(call)
    return call


def wait_for(state: SessionState, record: Record, call: ToolCall, at: int) -> None:
    """Note a call that has no result yet."""
    seq, nested = record.seq, call.parent is not None
    if not is_aside(call, meaning(state.stop) if state.stop and not call.direct else None):
        state.open.add(seq)
    if seq not in state.left:
        tool, run = escape(call.name), state.run.run
        state.waiting[seq] = Call(
            at, record.position, record.session, run, seq, tool, nested, call.direct
        )


def advance(state: SessionState, seq: int, step: Event) -> None:
    """Set the current run's status, and its `answer`, after one more of its steps."""
    run = state.run
    run.status = status_after(run.status, step, bool(state.open))
    whole = run.status == "completed" and not meaning(getattr(step, "stop", None)).fault
    run.answer = (seq if type(step) in (Reply, Done) else run.answer) if whole else 0


def count_repeat(state: SessionState, call: ToolCall) -> int:
    """How many times the run has now made this call."""
    try:
        text = _sorted_json((call.name, call.arguments))
    except UnicodeEncodeError:
        text = json.dumps((call.name, call.arguments), sort_keys=True).encode()
    digest = blake2b(text, digest_size=8).digest()
    count = state.repeats[digest] = state.repeats.get(digest, 0) + 1
    return count
