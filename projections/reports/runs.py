"""The reports `runs` and `sessions`: how many there are, and where each stands."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from datetime import date, datetime
from typing import Unpack, get_args

from msgspec import Struct
from sqlalchemy import BigInteger, Connection, func, literal_column, select

from kernel.events import UserTurn
from kernel.folds import Status
from kernel.inputs import check_count
from kernel.journal import Stream

from ..stored import query
from . import tables
from .filters import Filters, check_choice
from .fold import REPORTS
from .patterns import excerpt
from .scope import ReportScope, Source
from .tables import Attention, Run, shown_labels


class RunInfo(Struct, frozen=True):
    """A run, begun by the user turn at `seq`, whose `text` is given in part.

    `duration` is the seconds from that turn to the run's last step. `hung_up` says that it
    failed because its client went away. `model_time` and `tool_time` add up the seconds of the
    calls that were timed.
    """

    session: str
    run: int
    seq: int
    at: datetime
    status: Status
    undone: bool
    duration: float
    tool_calls: int
    tool_errors: int
    tags: dict[str, str]
    text: str
    hung_up: bool = False
    scores: dict[str, float | str] = {}
    model_time: float | None = None
    tool_time: float | None = None


class Runs(Struct, frozen=True):
    """Runs by outcome; `failed` includes `hung_up`. Iterating gives the `latest`, newest first."""

    total: int
    completed: int
    failed: int
    unfinished: int
    tool_calls: int
    latest: list[RunInfo]
    hung_up: int = 0

    def __iter__(self) -> Iterator[RunInfo]:
        return iter(self.latest)


class SessionInfo(Struct, frozen=True):
    """A session, with the `status` of its current run (None before the first).

    A fork has a `parent`, and its `events` and `runs` leave out those that it shares.
    """

    session: str
    user: str | None
    events: int
    runs: int
    status: Status | None
    open_calls: int
    started: datetime
    updated: datetime
    parent: str | None


def runs(
    source: Source,
    *,
    status: Status | None = None,
    limit: int | None = 20,
    **filters: Unpack[Filters],
) -> Runs:
    """Count the runs that began in a period, and list the latest `limit` (None: all).

    With `status`, only those that have it. An undone run still counts. A run that forks share
    counts once.
    """
    scope, c, calls = ReportScope.of(source, **filters), tables.runs.c, tables.calls
    if limit is not None:
        check_count("limit", limit)
    check_choice("status", status, Status)
    chosen, called = scope.begun(), scope.select(calls, func.count())
    if status:
        chosen = chosen.where(c.status == status)
        its = c.session == calls.c.session, c.run == calls.c.run, c.status == status
        called = called.where(select(c.run).where(*its).exists())
    newest = chosen.order_by(c.at.desc(), c.position.desc()).limit(limit)
    by_status = chosen.with_only_columns(c.status, func.count(), func.sum(c.client_left))

    def ask(connection: Connection) -> tuple[Counter[str], list[Run]]:
        if scope.is_everything and not status:
            counts = Counter(connection.execute(select(tables.totals)).one()._asdict())
        else:
            counts = Counter(tool_calls=connection.execute(called).scalar_one())
            for outcome, count, clients_left in connection.execute(by_status.group_by(c.status)):
                counts[outcome] = count
                counts["hung_up"] += int(clients_left) if outcome == "failed" else 0
        return counts, [Run(*row) for row in connection.execute(newest)]

    return _summed(scope, *scope.answer(ask))


def runs_among(scope: ReportScope, rows: Iterable[Run], status: Status | None, limit: int) -> Runs:
    """As `runs`, of just these rows: those that some figure was counted from."""
    check_choice("status", status, Status)
    rows = [run for run in rows if status in (None, run.status)]
    rows.sort(key=lambda run: (run.at, run.position), reverse=True)
    counts = Counter(outcome for run in rows for outcome in run.outcomes)
    counts["tool_calls"] = sum(run.tool_calls for run in rows)
    return _summed(scope, counts, rows[:limit])


def _summed(scope: ReportScope, counts: Counter[str], latest: list[Run]) -> Runs:
    completed, failed, unfinished = outcomes = [counts[name] for name in get_args(Status)]
    listed, calls = [_info(scope, run) for run in latest], counts["tool_calls"]
    return Runs(sum(outcomes), completed, failed, unfinished, calls, listed, counts["hung_up"])


def _info(scope: ReportScope, run: Run) -> RunInfo:
    turn = Stream(scope.journal, run.session).record(run.seq)
    return RunInfo(
        session=run.session,
        run=run.run,
        seq=run.seq,
        at=scope.time(run.at),
        status=run.status,
        undone=bool(run.undone),
        duration=max(0, run.last_at - run.at) / 1e6,
        tool_calls=run.tool_calls,
        tool_errors=run.tool_errors,
        tags=shown_labels(run.tags),
        text=excerpt(turn.event.text) if turn and isinstance(turn.event, UserTurn) else "",
        hung_up=run.hung_up,
        scores=shown_labels(run.scores),
        model_time=run.model_time and round(run.model_time, 6),
        tool_time=run.tool_time and round(run.tool_time, 6),
    )


def days(scope: ReportScope) -> dict[date, Counter[str]]:
    """For each day, the runs that began on it by status, and its `failures` of every kind."""
    runs, failures, key = tables.runs.c, tables.failures.c, literal_column("key", BigInteger)
    begun = scope.begun(scope.within_a_day(runs.at).label("key"), runs.status, func.count())
    failed = scope.select(
        tables.failures, scope.within_a_day(failures.at).label("key"), func.count()
    )

    def ask(connection: Connection) -> dict[date, Counter[str]]:
        counts = defaultdict[date, Counter[str]](Counter)
        for at, status, count in connection.execute(begun.group_by(key, runs.status)):
            counts[scope.day(at)][status] += count
        for at, count in connection.execute(failed.group_by(key)):
            counts[scope.day(at)]["failures"] += count
        return counts

    return scope.answer(ask)


def sessions(
    source: Source,
    *,
    unfinished: bool = False,
    limit: int | None = None,
    **filters: Unpack[Filters],
) -> list[SessionInfo]:
    """The sessions that were going on in a period, the most recently active first.

    With `tags`, those that have a run with these tags, and so with `scores`.
    With `unfinished`, those that have work to resume: the current run is unfinished or has a call
    with no result, or an earlier run has a held or uncertain one. An erased session has none.
    """
    scope, c = ReportScope.of(source, **filters), tables.sessions.c
    if limit is not None:
        check_count("limit", limit)
    facts = c.session, c.user_id, c.events, c.runs, c.status, c.open_calls
    wanted = select(*facts, c.first_at, c.last_at, c.parent)
    wanted = wanted.where(*scope.at_any_time(tables.sessions))
    if scope.since is not None:
        wanted = wanted.where(c.last_at >= scope.since)
    if scope.until is not None:
        wanted = wanted.where(c.first_at < scope.until)
    if unfinished:
        waits = (c.open_calls > 0) | (c.attention >= int(Attention.CALLS))
        wanted = wanted.where((c.status == "unfinished") | waits, c.erased == 0)
    wanted = wanted.order_by(c.last_at.desc(), c.session).limit(limit)

    def ask(connection: Connection) -> list[SessionInfo]:
        rows, time = connection.execute(wanted), scope.time
        return [
            SessionInfo(id, user, events, runs, status, calls, time(first), time(last), parent)
            for id, user, events, runs, status, calls, first, last, parent in rows
        ]

    return query(scope.journal, REPORTS, ask)
