"""The tables that the reports are answered from, and a batch of changes to them.

Each table is made from the struct of its rows. Times are microseconds since 1970, in UTC.
"""

import json
from collections import Counter
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime, timedelta
from enum import IntFlag
from hashlib import blake2b
from json.encoder import encode_basestring_ascii as _quoted
from typing import Any, Literal, TypeAlias, get_args

import msgspec
import sqlalchemy as sql
from msgspec import Struct, field
from msgspec.structs import astuple, fields, replace

from kernel.events import Record, ToolCall
from kernel.folds import SessionState, Status
from kernel.journal import Journal
from kernel.redaction import MASK, is_secret_field, mask
from kernel.runs import has_a_worker
from kernel.store import RELEASED

from ..stored import delete_rows, escape, insert_rows
from .filters import Kind
from .patterns import shape

DAY = 86_400_000_000
_EPOCH = datetime.fromtimestamp(0, UTC)

# `capture` and `timer` each watched a call being made, and so see no response twice. A `restamped`
# reply came too soon after the event before it for a model to have answered.
Witness: TypeAlias = Literal["capture", "timer", "restamped"]


class Attention(IntFlag):
    """Why a session may need a look: how a worker left its current run, or that a call waits."""

    UNFINISHED = 1
    FAILED = 2
    CALLS = 4


class Place(Struct, array_like=True, gc=False):
    """Where an event is. Rows that have one lie in order of time, so a period is quick to read."""

    at: int
    position: int
    session: str
    run: int
    seq: int


class Run(Place):
    """A run, at its user turn. One that is `shared` began before a fork, and counts in the parent.

    `answer` is the seq of its whole final reply, or 0. `client_left` says whether its latest
    failure was a client going away. `tags` and `scores` are as `label_lines` writes them.
    """

    last_at: int
    tags: str = ""
    scores: str = ""
    status: Status = "unfinished"
    shared: int = 0
    undone: int = 0
    tool_calls: int = 0
    tool_errors: int = 0
    answer: int = 0
    client_left: int = 0
    model_time: float | None = None
    tool_time: float | None = None

    @property
    def hung_up(self) -> bool:
        return self.status == "failed" and bool(self.client_left)

    @property
    def outcomes(self) -> tuple[str, ...]:
        """The totals that it counts in."""
        return ("failed", "hung_up") if self.hung_up else (self.status,)


class Call(Place):
    """A tool call. `reply_at` and `reply` are the time and position of its reply, or 0."""

    tool: str
    reply_at: int = 0
    reply: int = 0
    model: str | None = None
    duration: float | None = None


class _ModelCall(Place):
    """Part 0 is a reply. Each request that the server made by itself for it is another part.

    `usage` is the whole `Usage`, as JSON, if tokens and tier do not say what it costs. A `copy`
    is a response that is counted elsewhere.
    """

    part: int
    model: str | None
    duration: float | None
    copy: int
    input: int | None
    output: int | None
    cached: int | None
    reasoning: int | None
    cache_write: int | None
    cache_write_1h: int | None
    tier: str
    usage: str


class Sighting(Struct, gc=False):
    """A reply that may be a copy. `said`, `asked` and `thread` are checksums; None is unknown."""

    response: int
    position: int
    at: int
    session: str
    witness: Witness | None
    duration: float | None
    input: int | None
    output: int | None
    said: int | None
    asked: int | None
    thread: int | None


class Fault(Place):
    """One failure. Those with the same `cause` are one group in the report."""

    kind: Kind
    cause: int
    tool: str | None
    pattern: str
    message: str
    origin: str | None


class _SessionRow(Struct):
    session: str
    user_id: str | None
    events: int
    runs: int
    status: Status | None
    open_calls: int
    first_at: int
    last_at: int
    parent: str | None
    erased: int
    attention: int
    tally: bytes


class _Totals(Struct):
    events: int = 0
    sessions: int = 0
    completed: int = 0
    failed: int = 0
    hung_up: int = 0
    unfinished: int = 0
    tool_calls: int = 0
    failures: int = 0


def _table(name: str, row: type[Struct], *key: str, rowid: bool = False) -> sql.Table:
    def column(name: str, annotation: Any) -> sql.Column[Any]:
        kind = next(iter(get_args(annotation)), annotation)
        types = {int: sql.BigInteger, float: sql.Double, bytes: sql.LargeBinary}
        return sql.Column(name, types.get(kind, sql.Text), primary_key=name in key)

    columns = (column(each.name, each.type) for each in fields(row))
    return sql.Table(f"report_{name}", metadata, *columns, sqlite_with_rowid=rowid)


metadata = sql.MetaData()
totals = _table("totals", _Totals, rowid=True)
sessions = _table("sessions", _SessionRow, "session", rowid=True)
runs = _table("runs", Run, "session", "run")
calls = _table("calls", Call, "at", "position")
replies = _table("replies", _ModelCall, "at", "position", "part")
sightings = _table("sightings", Sighting, "response", "position")
failures = _table("failures", Fault, "at", "position", "kind")

sql.Index("report_sessions_by_user", sessions.c.user_id)
sql.Index("report_sessions_by_attention", sessions.c.attention, sessions.c.last_at)
sql.Index("report_sessions_by_time", sessions.c.last_at)
# With `shared`, a period's runs are counted from the index alone.
sql.Index("report_runs_by_time", runs.c.at, runs.c.position, runs.c.shared)
sql.Index("report_failures_by_cause", failures.c.cause, failures.c.at)


def reset(journal: Journal, connection: sql.Connection) -> None:
    metadata.drop_all(connection)
    metadata.create_all(connection)
    insert(connection, totals, [_Totals()])


def insert(connection: sql.Connection, table: sql.Table, rows: Iterable[Struct]) -> None:
    insert_rows(connection, table, [astuple(row) for row in rows])


def amend(
    connection: sql.Connection, column: sql.Column[Any], changes: list[tuple[int, int, Any]]
) -> None:
    """Change a column in the rows of some events. A change is a time, a position and a value."""
    if changes:
        c, given = column.table.c, sql.bindparam
        its = column.table.update().where(c.at == given("when"), c.position == given("place"))
        values = [{"when": at, "place": position, "to": to} for at, position, to in changes]
        connection.execute(its.values({column: given("to")}), values)


def micros(at: datetime) -> int:
    since = at - _EPOCH
    return since.days * DAY + since.seconds * 1_000_000 + since.microseconds


def time_of(micros: int) -> datetime:
    return _EPOCH + timedelta(microseconds=micros)


def place_of(record: Record) -> Place:
    return Place(micros(record.at), record.position, record.session, record.run, record.seq)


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
    pattern, message = escape(pattern), escape(message or pattern)
    where = place.at, place.position, place.session, place.run, place.seq
    cause = cause_of(kind, tool, pattern)
    return Fault(*where, kind, cause, tool, pattern, message, origin and escape(origin))


def label_lines(labels: Mapping[str, float | str]) -> str:
    """A run's tags or scores, each as a JSON list on a line: its name, its text and any number."""
    lines = ""
    for name, value in labels.items():
        lines += label_start(name, value) + ("]" if isinstance(value, str) else f",{value}]")
    return lines


def label_start(name: str, value: float | str) -> str:
    """The substring that a run's lines have if it has this label. 1, 1.0 and "1" are the same."""
    text = value if isinstance(value, str) else str(value + 0).removesuffix(".0")
    return f"\n[{_quoted(name)},{_quoted(text)}"


def labels_in(lines: str) -> dict[str, Any]:
    return {line[0]: line[-1] for line in map(json.loads, lines.split("\n")[1:])}


def shown_labels(lines: str) -> dict[str, Any]:
    labels = labels_in(lines).items()
    return {name: shown(name, value) if type(value) is str else value for name, value in labels}


def shown(name: str, value: str) -> str:
    """The value of a tag or a score, unless it is a secret."""
    return MASK if is_secret_field(name, value) else mask(value)


class Tally(Struct, array_like=True, gc=False):
    """What is remembered of a session between batches, so that no event is read twice."""

    # The row of its current run, and the kernel's own fold of that. Before the first, it is run 0.
    run: Run
    first_at: int
    last_at: int
    state: SessionState = field(default_factory=SessionState)
    # The run number on its latest record, and the highest so far. A run that an adapter restates
    # gets a new number in the log, but keeps its row.
    number: int = 0
    highest: int = 0
    user: str | None = None
    # If it is a fork: its parent, and the last seq that they share.
    parent: str | None = None
    base: int = 0
    events: int = 0
    runs: int = 0
    # Whether all its turns, replies and calls are erased. None until it has one.
    erased: bool | None = None
    # Calls with no result, by seq: those of the current run, and those that have been left behind.
    waiting: dict[int, Call] = {}
    left: dict[int, Call] = {}
    # Those of them that were claimed, held or allowed, or were open at a recovery.
    tended: set[int] = set()
    # How often the current run has made each call, by a digest of its tool and arguments.
    repeats: dict[bytes, int] = {}
    # A checksum of the run's user turn, and the time, position and model of its latest reply.
    asked: int | None = None
    reply: tuple[int, int] = (0, 0)
    model: str | None = None
    # The time of the event before the one that is being counted.
    previous_at: int = 0


_encode, _decode = msgspec.json.Encoder().encode, msgspec.json.Decoder(Tally).decode
_TALLIES = sql.select(sessions.c.session, sessions.c.tally).where(
    sessions.c.session.in_(sql.bindparam("ids", expanding=True))
)


class Batch:
    """The rows that some records add or change. Nothing is written until `save`."""

    def __init__(self, journal: Journal, connection: sql.Connection) -> None:
        self.journal, self.connection = journal, connection
        self.events = 0
        self.tallies: dict[str, Tally] = {}
        self.runs: dict[tuple[str, int], Run] = {}
        self.calls: dict[int, Call] = {}
        self.faults: dict[tuple[int, int, Kind], Fault] = {}
        # Changes to stored rows: the keys of failures that no longer count, the time that calls
        # took, and ranges of seq in which runs were undone.
        self.withdrawn: list[tuple[int, int, Kind]] = []
        self.durations: list[tuple[int, int, float]] = []
        self.undone: list[dict[str, object]] = []
        self._stored_sessions: set[str] = set()
        self._stored_runs: list[tuple[str, int]] = []
        self._totals: Counter[str] = Counter()

    def load(self, ids: Iterable[str]) -> None:
        """Bring in the stored tallies of these sessions."""
        if wanted := [id for id in ids if id not in self.tallies]:
            for id, stored in self.connection.execute(_TALLIES, {"ids": wanted}).all():
                tally = self.tallies[id] = _decode(stored)
                self._stored_sessions.add(id)
                if tally.run.run:
                    self._reopen(tally.run)

    def run(self, session: str, number: int) -> Run | None:
        """The row of a run, which is saved with whatever is changed in it."""
        if session not in self.tallies:
            # A tally holds the row of its current run, and the two must stay one.
            self.load([session])
        if run := self.runs.get((session, number)):
            return run
        wanted = sql.select(runs).where(runs.c.session == session, runs.c.run == number)
        row = self.connection.execute(wanted).first()
        return self._reopen(Run(*row)) if row else None

    def save(self) -> None:
        connection, counts = self.connection, self._totals
        # A session whose user was erased may be taken by another.
        stored, tallies = self._stored_sessions, self.tallies
        unknown = [id for id in tallies if id not in stored or tallies[id].user == RELEASED]
        for head in self.journal.store.heads(unknown):
            tallies[head.id].user, tallies[head.id].parent = head.user, head.parent
        for name, table, gone, rows in (
            ("sessions", sessions, [(id,) for id in stored], [*map(self._row_of, tallies)]),
            ("runs", runs, self._stored_runs, self.runs.values()),
            ("tool_calls", calls, [], self.calls.values()),
            ("failures", failures, self.withdrawn, self.faults.values()),
        ):
            delete_rows(connection, table, gone)
            insert(connection, table, rows)
            counts[name] = len(rows) - len(gone)
        amend(connection, calls.c.duration, self.durations)
        if self.undone:
            c, given = runs.c, sql.bindparam
            taken = c.session == given("of"), c.seq.between(given("first"), given("last"))
            connection.execute(runs.update().where(*taken).values(undone=1), self.undone)
        counts["events"] = self.events
        counts.update(name for run in self.runs.values() if not run.shared for name in run.outcomes)
        connection.execute(totals.update().values({c: c + counts[c.name] for c in totals.c}))

    def _reopen(self, run: Run) -> Run:
        """Take a stored run out of the totals. `save` puts it back as it is by then."""
        self.runs[run.session, run.run] = run
        self._stored_runs.append((run.session, run.run))
        self._totals.subtract(() if run.shared else run.outcomes)
        return run

    def _row_of(self, id: str) -> _SessionRow:
        tally = self.tallies[id]
        run, opened, to_resume = tally.run, tally.state.calls.open, set(tally.state.due)
        for seq, call in opened.items():
            if not call.aside or (call.parent is None and seq in tally.waiting):
                to_resume.add(seq)
            # A run's status does not depend on what a call says, so that is not stored here.
            made = call.made and ToolCall(
                "", {}, parent=call.parent, afterwards=call.made.afterwards
            )
            opened[seq] = replace(call, made=made, key=None, equals=None)
        return _SessionRow(
            *(id, tally.user or None, tally.events, tally.runs, run.status if run.run else None),
            *(len(to_resume), tally.first_at, max(tally.first_at, tally.last_at), tally.parent),
            *(int(bool(tally.erased)), int(self._attention(tally)), _encode(tally)),
        )

    def _attention(self, tally: Tally) -> Attention:
        run, flags = tally.run, Attention.CALLS if tally.tended else Attention(0)
        if run.status == "failed":
            return flags | Attention.FAILED
        is_open = run.status == "unfinished" and run.run
        if is_open and (flags or has_a_worker(self.journal.store, run.session, run.seq)):
            return flags | Attention.UNFINISHED
        return flags
