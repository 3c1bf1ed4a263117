"""The sessions of a log."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

from msgspec import Struct
from sqlalchemy import func, select

from kernel.folds.state import Status
from kernel.inputs import When, Zone, check_count

from ..stored import escape, query
from . import tables
from .filters import Scores, Tags
from .projection import REPORTS
from .scope import ReportScope, Source
from .state import Attention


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
        scope.journal, REPORTS, lambda held: [_describe(scope, row) for row in held.execute(wanted)]
    )


def ids_beginning(scope: ReportScope, start: str, limit: int) -> list[str]:
    """The ids that begin so, whatever the filters: the id itself first, and then the latest."""
    c = tables.sessions.c
    # LIKE would ignore case on one backend and not on the other.
    wanted = select(c.session).where(func.substr(c.session, 1, len(start)) == escape(start))
    wanted = wanted.order_by(c.session != escape(start), c.last_at.desc(), c.session).limit(limit)
    return query(scope.journal, REPORTS, lambda held: list(held.scalars(wanted)))


def _describe(scope: ReportScope, row: Sequence[Any]) -> SessionInfo:
    id, user, events, runs, status, calls, first, last, parent = row
    return SessionInfo(
        id, user, events, runs, status, calls, scope.time(first), scope.time(last), parent
    )
