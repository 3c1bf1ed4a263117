"""How many runs there were, how they ended, and the latest of them.

The sessions of a log.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime
from functools import cache
from typing import Any, get_args

from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import Connection, Subquery, func, select, tuple_

from kernel.errors import InvalidInput
from kernel.events import UserTurn
from kernel.folds.state import Status
from kernel.inputs import When, Zone, check_count
from kernel.journal.journal import Journal
from kernel.journal.stream import Stream
from kernel.redaction.masking import MASK, mask
from kernel.redaction.secrets import is_secret_field

from ..stored import escape, query, unescape
from . import tables
from .filters import Scores, Tags
from .patterns import excerpt
from .projection import REPORTS
from .scope import Conditions, ReportScope, Source
from .state import Attention, Run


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


def runs(
    source: Source,
    *,
    since: When | None = None,
    until: When | None = None,
    user: str | None = None,
    tags: Tags | None = None,
    scores: Scores | None = None,
    tz: Zone | None = None,
    status: Status | None = None,
    limit: int | None = 20,
) -> Runs:
    """Count the runs that began in a period, and list the latest `limit` (None: all).

    With `status`, only those that have it. An undone run still counts. A run that forks share
    counts once.
    """
    scope = ReportScope.of(source, since, until, user, tags, scores, tz)
    if limit is not None:
        check_count("limit", limit)
    c = tables.runs.c
    _check_status(status)
    only: Conditions = [] if status is None else [c.status == status]
    covered = [c.shared == 0, *scope.covers(tables.runs), *only]
    called = scope.covers(tables.calls)
    if only:
        its = (c.session == tables.calls.c.session) & (c.run == tables.calls.c.run)
        called.append(select(c.run).where(its, *only).exists())
    newest = select(tables.runs).where(*covered).order_by(c.at.desc(), c.position.desc())
    newest = newest.limit(limit)

    def ask(connection: Connection) -> tuple[dict[str, int], list[RunInfo]]:
        if scope.is_everything and not only:
            counts = connection.execute(select(tables.totals)).one()._asdict()
        else:
            by_status = select(c.status, func.count(), func.sum(c.hung_up)).where(*covered)
            found = connection.execute(by_status.group_by(c.status)).all()
            counts = {name: count for name, count, _ in found}
            counts["hung_up"] = sum(int(gone) for name, _, gone in found if name == "failed")
            calls = select(func.count()).select_from(tables.calls)
            counts["tool_calls"] = connection.scalar(calls.where(*called))
        rated = scores_of(connection, newest.subquery())
        listed = [Run(*row) for row in connection.execute(newest)]
        return counts, [_describe(scope, run, rated[run.session, run.run]) for run in listed]

    return _summed(scope, *scope.answer(ask))


def runs_among(scope: ReportScope, rows: list[Run], status: Status | None, limit: int) -> Runs:
    """As `runs`, of just these rows: those that some figure was counted from."""
    _check_status(status)
    rows = [run for run in rows if status in (None, run.status)]
    counts = Counter[str](run.status for run in rows)
    counts["hung_up"] = sum(run.hung_up for run in rows if run.status == "failed")
    counts["tool_calls"] = sum(run.tool_calls for run in rows)
    newest = sorted(rows, key=lambda run: (run.at, run.position), reverse=True)[:limit]
    c = tables.runs.c
    keys = tuple_(c.session, c.run).in_([(run.session, run.run) for run in newest])
    rated = scope.answer(lambda held: scores_of(held, select(tables.runs).where(keys).subquery()))
    return _summed(scope, counts, [_describe(scope, r, rated[r.session, r.run]) for r in newest])


def _check_status(status: Status | None) -> None:
    if status not in (None, *get_args(Status)):
        raise InvalidInput(f"status must be one of {', '.join(get_args(Status))}, not {status!r}.")


def _summed(scope: ReportScope, counts: dict[str, int], latest: list[RunInfo]) -> Runs:
    completed, failed, unfinished = (counts.get(name, 0) for name in get_args(Status))
    listed = [replace(run, text=_text(scope.journal, run)) for run in latest]
    total = completed + failed + unfinished
    return Runs(
        total, completed, failed, unfinished, counts["tool_calls"], listed, counts["hung_up"]
    )


def scores_of(
    connection: Connection, chosen: Subquery
) -> defaultdict[tuple[str, int], dict[str, float | str]]:
    """The scores of some rows of the table of runs, by session and run. Secrets are masked."""
    c = tables.scores.c
    its = (c.session == chosen.c.session) & (c.run == chosen.c.run)
    rows = connection.execute(select(tables.scores).join(chosen, its).order_by(c.name))
    found: defaultdict[tuple[str, int], dict[str, float | str]] = defaultdict(dict)
    words = cache(lambda name, text: shown(name, unescape(text)))
    for session, run, name, text, number in rows:
        if number is not None and number.is_integer():
            number = int(number)
        found[session, run][unescape(name)] = words(name, text) if number is None else number
    return found


def shown(name: str, value: str) -> str:
    """The value of a tag or a score, unless it is a secret."""
    return MASK if is_secret_field(name, value) else mask(value)


def _text(journal: Journal, run: RunInfo) -> str:
    found = Stream(journal, run.session).record(run.seq)
    turn = found and found.event
    return excerpt(turn.text) if isinstance(turn, UserTurn) else ""


def _describe(scope: ReportScope, run: Run, scores: dict[str, float | str]) -> RunInfo:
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
        tags={name: shown(name, text) for name, text in tables.tags_in(run.tags).items()},
        text="",
        hung_up=run.status == "failed" and bool(run.hung_up),
        scores=scores,
        model_time=run.model_time and round(run.model_time, 6),
        tool_time=run.tool_time and round(run.tool_time, 6),
    )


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


def sessions(
    source: Source,
    *,
    since: When | None = None,
    until: When | None = None,
    user: str | None = None,
    tags: Tags | None = None,
    scores: Scores | None = None,
    tz: Zone | None = None,
    unfinished: bool = False,
    limit: int | None = None,
) -> list[SessionInfo]:
    """The sessions that were going on in a period, the most recently active first.

    With `tags`, those that have a run with these tags, and so with `scores`.
    With `unfinished`, those that have work to resume: the current run is unfinished or has a call
    with no result, or an earlier run has a held or uncertain one. An erased session has none.
    """
    scope = ReportScope.of(source, since, until, user, tags, scores, tz)
    c = tables.sessions.c
    wanted = select(
        *(c.session, c.user_id, c.events, c.runs, c.status, c.open_calls),
        *(c.first_at, c.last_at, c.parent),
    ).where(*scope.at_any_time(tables.sessions))
    if scope.since is not None:
        wanted = wanted.where(c.last_at >= scope.since)
    if scope.until is not None:
        wanted = wanted.where(c.first_at < scope.until)
    if unfinished:
        waits = (c.open_calls > 0) | (c.attention >= int(Attention.CALLS))
        wanted = wanted.where((c.status == "unfinished") | waits, c.erased == 0)
    if limit is not None:
        check_count("limit", limit)
    wanted = wanted.order_by(c.last_at.desc(), c.session).limit(limit)
    return query(
        scope.journal,
        REPORTS,
        lambda held: [_session_info(scope, row) for row in held.execute(wanted)],
    )


def ids_beginning(scope: ReportScope, start: str, limit: int) -> list[str]:
    """The ids that begin so, whatever the filters: the id itself first, and then the latest."""
    c = tables.sessions.c
    # LIKE would ignore case on one backend and not on the other.
    wanted = select(c.session).where(func.substr(c.session, 1, len(start)) == escape(start))
    wanted = wanted.order_by(c.session != escape(start), c.last_at.desc(), c.session).limit(limit)
    return query(scope.journal, REPORTS, lambda held: list(held.scalars(wanted)))


def _session_info(scope: ReportScope, row: Sequence[Any]) -> SessionInfo:
    id, user, events, runs, status, calls, first, last, parent = row
    return SessionInfo(
        id, user, events, runs, status, calls, scope.time(first), scope.time(last), parent
    )
