"""The fold as a stored projection: loading the states that a batch needs, and saving it."""

from collections import Counter
from collections.abc import Iterator
from itertools import islice

import msgspec
from msgspec.structs import astuple
from sqlalchemy import Connection, bindparam, select
from sqlalchemy.exc import InvalidRequestError

from kernel.events import Record
from kernel.inputs import RESERVED
from kernel.journal.journal import Journal
from kernel.runs.workers import has_a_worker
from kernel.store.chain import RELEASED

from ..stored import Stored, delete_rows, insert_rows
from . import tables
from .copies import mark_copies
from .fold import begin, step
from .state import Attention, BatchRows, ErrorRule, Fold, Run, SessionState

# Records held at a time: enough to load their sessions in one query, few in case they are large.
_CHUNK = 128
_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(SessionState).decode
_STATES = select(tables.sessions.c.session, tables.sessions.c.state).where(
    tables.sessions.c.session.in_(bindparam("ids", expanding=True))
)


def reset(journal: Journal, connection: Connection) -> None:
    tables.metadata.drop_all(connection)
    tables.metadata.create_all(connection)
    insert_rows(connection, tables.totals, [(0,) * len(tables.totals.columns)])


def apply(
    journal: Journal,
    connection: Connection,
    records: Iterator[Record],
    is_error: ErrorRule | None = None,
) -> None:
    batch = _Batch(journal, connection, is_error)
    while chunk := list(islice(records, _CHUNK)):
        batch.fold(chunk)
    batch.save()


REPORTS = Stored(
    "reports",
    9,
    reset,
    apply,
    damage=(ValueError, TypeError, LookupError, OverflowError, InvalidRequestError),
)


def _counted_as(run: Run) -> tuple[str, ...]:
    if run.shared:
        return ()
    return ("failed", "hung_up") if run.status == "failed" and run.hung_up else (run.status,)


class _Batch:
    def __init__(
        self, journal: Journal, connection: Connection, is_error: ErrorRule | None
    ) -> None:
        self._journal = journal
        self._connection = connection
        self._changes = BatchRows()
        self._fold = Fold(journal, self._find_run, is_error, self._changes)
        self._states: dict[str, SessionState] = {}
        self._old_sessions: set[str] = set()
        self._old_runs: list[tuple[str, int]] = []
        self._totals: Counter[str] = Counter()

    def fold(self, records: list[Record]) -> None:
        states, fold = self._states, self._fold
        firsts = {r.session: r for r in reversed(records) if r.session not in states}
        if begun_before := [session for session, first in firsts.items() if first.seq > 1]:
            self._load(begun_before)
        for record in records:
            if (state := states.get(record.session)) is None:
                if record.session.startswith(RESERVED):
                    continue
                state = states[record.session] = begin(record)
            step(fold, state, record)

    def save(self) -> None:
        connection, changes, totals = self._connection, self._changes, self._totals
        self._save_sessions()
        delete_rows(connection, tables.runs, self._old_runs)
        insert_rows(connection, tables.runs, [astuple(run) for run in changes.runs.values()])
        insert_rows(connection, tables.replies, changes.replies)
        mark_copies(connection, changes.sightings)
        insert_rows(connection, tables.calls, list(changes.calls.values()))
        delete_rows(connection, tables.scores, list(changes.scores))
        insert_rows(connection, tables.scores, [k + v for k, v in changes.scores.items()])
        answered = [(c.at, c.position, "unanswered_call") for c in changes.not_unanswered]
        delete_rows(connection, tables.failures, answered)
        faults = [*changes.faults, *changes.unanswered.values()]
        insert_rows(connection, tables.failures, faults)
        self._amend()
        totals.update(name for run in changes.runs.values() for name in _counted_as(run))
        totals["events"] = changes.events
        totals["sessions"] = len(self._states) - len(self._old_sessions)
        totals["tool_calls"] = len(changes.calls)
        totals["failures"] = len(faults) - len(answered)
        sums = {column: column + totals[column.name] for column in tables.totals.columns}
        connection.execute(tables.totals.update().values(sums))

    def _load(self, ids: list[str]) -> None:
        for session, stored in self._connection.execute(_STATES, {"ids": ids}).all():
            state = self._states[session] = _decode(stored)
            self._old_sessions.add(session)
            if state.run.run:
                self._reopen(state.run)

    def _find_run(self, session: str, number: int) -> Run | None:
        runs = tables.runs
        wanted = select(runs).where(runs.c.session == session, runs.c.run == number)
        row = self._connection.execute(wanted).first()
        return self._reopen(Run(*row)) if row else None

    def _reopen(self, run: Run) -> Run:
        """Take a stored run out of the totals; `save` puts it back as it is by then."""
        self._changes.runs[run.session, run.run] = run
        self._old_runs.append((run.session, run.run))
        self._totals.subtract(_counted_as(run))
        return run

    def _save_sessions(self) -> None:
        states = self._states
        # A session whose user was erased may be taken by another.
        unknown = [
            id for id, s in states.items() if id not in self._old_sessions or s.user == RELEASED
        ]
        for head in self._journal.store.heads(unknown):
            states[head.id].user, states[head.id].parent = head.user, head.parent
        delete_rows(self._connection, tables.sessions, [(id,) for id in self._old_sessions])
        rows = [
            (
                *(id, s.user or None, s.parent, s.run.status if s.run.run else None),
                *(s.events, s.runs, s.open_calls, int(bool(s.erased))),
                *(s.first_at, max(s.first_at, s.last_at), _encode(s), self._attention(id, s)),
            )
            for id, s in states.items()
        ]
        insert_rows(self._connection, tables.sessions, rows)

    def _attention(self, id: str, state: SessionState) -> int:
        run, flags = state.run, Attention.CALLS if state.tended else Attention(0)
        if run.status == "failed":
            flags |= Attention.FAILED
        elif run.status == "unfinished" and run.run:
            at_work = flags or has_a_worker(self._journal.store, id, run.seq)
            flags |= Attention.UNFINISHED * bool(at_work)
        return int(flags)

    def _amend(self) -> None:
        """Change the rows that later records bear on."""
        changes, calls, runs = self._changes, tables.calls, tables.runs
        if changes.durations:
            self._connection.execute(
                calls.update()
                .where(calls.c.at == bindparam("when"), calls.c.position == bindparam("place"))
                .values(duration=bindparam("took")),
                [{"when": c.at, "place": c.position, "took": t} for c, t in changes.durations],
            )
        if changes.undone:
            taken = runs.c.seq.between(bindparam("first"), bindparam("last"))
            self._connection.execute(
                runs.update().where(runs.c.session == bindparam("of"), taken).values(undone=1),
                [{"of": id, "first": first, "last": last} for id, first, last in changes.undone],
            )
