"""The pages about many sessions: the reports, each with a way to its runs."""

from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import islice
from typing import Any, NamedTuple, cast

from msgspec.structs import astuple, replace
from sqlalchemy import ColumnElement, Connection, Table, select, tuple_, union

from kernel.events import PendingCall, UserTurn
from kernel.folds.state import Status
from kernel.journal.journal import Journal
from kernel.journal.stream import Stream
from kernel.runs.outcomes import listed

from ..memory.search import Hit, search
from ..memory.terms import searchable_text
from ..reports import tables, trends
from ..reports.compare import (
    MOST_VERSIONS,
    Difference,
    by_version,
    compare,
    name,
    samples,
    ways_to_compare,
)
from ..reports.emptiness import why_empty
from ..reports.failures import FailureGroup, failures
from ..reports.filters import check_by
from ..reports.patterns import excerpt
from ..reports.runs import ids_beginning, runs, runs_among, sessions
from ..reports.scope import ReportScope
from ..reports.state import Run, cause_of
from ..reports.usage import dearest_first, usage
from ..stored import escape, unescape
from ..unattended.status import WaitingCall, status
from . import charts as page_charts
from .links import Asked, key
from .report import with_excerpts
from .session import Step, step_of

_ROWS = 50
_SEARCHED = 1000
_IDS = 10
# The tables that Usage adds up.
_METERED = tables.replies, tables.calls


class Narrowed(NamedTuple):
    """The runs behind a figure. `chips` says what chose them, by the parameter that asks for it."""

    rows: list[Run]
    chips: dict[str, str]


def status_lists(asked: Asked) -> dict[str, Any]:
    limit, found = asked.number("limit") or _ROWS, status(asked.log)
    longest = max(map(len, astuple(found)))
    return {
        "status": found,
        "most": limit,
        "now": datetime.now(UTC),
        "held": list(_still_open(asked.journal, found.held[:limit])),
        "uncertain": list(_still_open(asked.journal, found.uncertain[:limit])),
        "more": longest > limit and 2 * limit,
        "empty": why_empty(ReportScope(asked.journal)),
    }


def _still_open(
    journal: Journal, calls: list[WaitingCall]
) -> Iterator[tuple[WaitingCall, PendingCall, Step]]:
    for waiting in calls:
        view = (stream := Stream(journal, waiting.session)).now()
        call, record = view.call(waiting.seq), view.record(waiting.seq)
        if call and call.made and record:
            # As it will run, which a reviewer may have edited.
            step = step_of(replace(record, event=call.made))
            yield from ((waiting, pending, step) for pending in listed(stream, [call]))


def session_list(asked: Asked) -> dict[str, Any]:
    limit, unfinished = asked.number("limit") or _ROWS, bool(asked.text("unfinished"))
    if query := asked.trimmed("q"):
        hits = list(islice(_hits(asked, query, unfinished), limit + 1))
        return {
            "named": ids_beginning(asked.scope(), query, _IDS),
            "hits": [(hit, _text_of(asked.journal, hit)) for hit in hits[:limit]],
            "more": len(hits) > limit and 2 * limit,
            "empty": not hits and why_empty(asked.scope()),
        }
    found = sessions(asked.log, **asked.filters(), unfinished=unfinished, limit=limit + 1)
    return {
        "sessions": [(each, _opening(asked.journal, each.session)) for each in found[:limit]],
        "more": len(found) > limit and 2 * limit,
        "empty": not found and why_empty(asked.scope()),
    }


def run_list(asked: Asked) -> dict[str, Any]:
    limit, scope = asked.number("limit") or _ROWS, asked.scope()
    only = cast(Status | None, asked.text("status"))
    narrowed = _of_version(asked, scope) if asked.text("version") else _of_events(asked, scope)
    if narrowed:
        found = runs_among(scope, narrowed.rows, only, limit)
    else:
        found = runs(asked.log, **asked.filters(), status=only, limit=limit)
    return {
        "runs": found,
        "chips": narrowed.chips if narrowed else {},
        "more": found.total > limit and 2 * limit,
        "empty": not found.total and why_empty(scope),
    }


def _of_version(asked: Asked, scope: ReportScope) -> Narrowed:
    """A column of Compare, or those of its runs that had a failure."""
    check_by(by := asked.text("by") or "model")
    found, _ = scope.answer(lambda connection: samples(connection, scope))
    chosen, chips = [], {"version": "a version that is not here"}
    for value, its in by_version(found, scope, by).items():
        if key(value) == asked.text("version"):
            chosen, chips = its, {"version": f"{by.removeprefix('tag:')} {name(value)}"}
    if cause := asked.number("cause"):
        chosen = [sample for sample in chosen if cause in sample.causes]
        chips["cause"] = _cause_words(scope, cause)
    return Narrowed([sample.run for sample in chosen], chips)


def _of_events(asked: Asked, scope: ReportScope) -> Narrowed | None:
    """The runs with a failure or a reply in the period, whenever and wherever they began."""
    chips, only = {}, []
    if day := asked.text("day"):
        its = ReportScope.of(asked.log, day, day, tz=scope.tz)
        since = max(at for at in (scope.since, its.since) if at is not None)
        until = min(at for at in (scope.until, its.until) if at is not None)
        scope, chips["day"] = replace(scope, since=since, until=until), f"active on {day}"

    def having(*wanted: tuple[Table, list[ColumnElement[bool]]]) -> ColumnElement[bool]:
        each = (select(t.c.session, t.c.run).where(*scope.covers(t), *its) for t, its in wanted)
        return tuple_(tables.runs.c.session, tables.runs.c.run).in_(union(*each))

    if cause := asked.number("cause"):
        only.append(having((tables.failures, [tables.failures.c.cause == cause])))
        chips["cause"] = _cause_words(scope, cause)
    if model := asked.text("model"):
        only.append(having(*((t, [t.c.model == escape(model)]) for t in _METERED)))
        chips["model"] = f"model {model}"
    if day or asked.text("active"):
        only.append(having(*((table, []) for table in _METERED)))
        chips |= {} if day else {"active": "with a reply or a call"}

    def ask(connection: Connection) -> list[Run]:
        return [Run(*row) for row in connection.execute(select(tables.runs).where(*only))]

    return Narrowed(scope.answer(ask), chips) if only else None


def _cause_words(scope: ReportScope, cause: int) -> str:
    c = tables.failures.c
    latest = select(c.tool, c.pattern).where(c.cause == cause).order_by(c.at.desc()).limit(1)
    found = scope.answer(lambda connection: connection.execute(latest).first())
    return unescape(": ".join(filter(None, found))) if found else "a failure that is not here"


def cause(failure: FailureGroup | Difference) -> int:
    return cause_of(failure.kind, failure.tool and escape(failure.tool), escape(failure.pattern))


def failure_list(asked: Asked) -> dict[str, Any]:
    limit, found = asked.number("limit") or _ROWS, failures(asked.log, **asked.filters())
    return {
        "failures": found,
        "groups": with_excerpts(asked.journal, found.groups[:limit]),
        "latencies": trends.latencies(asked.scope()),
        "more": len(found.groups) > limit and 2 * limit,
        "empty": not found.total and why_empty(asked.scope()),
    }


def comparison(asked: Asked) -> dict[str, Any]:
    limit, choices = asked.number("limit") or MOST_VERSIONS, ways_to_compare(asked.scope())
    found = compare(asked.log, by=asked.text("by") or choices[0], **asked.filters())

    def link_to(version: str | None, failure: Difference | None = None) -> str:
        only = failure and cause(failure)
        return asked.link("/runs", by=found.by, version=key(version), cause=only)

    return {
        "compared": found,
        "most": limit,
        "choices": _labelled([*choices, found.by]),
        "link_to": link_to,
        "more": len(found.rows) > limit and 2 * limit,
        "empty": not found.rows and why_empty(asked.scope()),
    }


def usage_table(asked: Asked) -> dict[str, Any]:
    limit, filters = asked.number("limit") or _ROWS, asked.filters()
    by, scope = asked.text("by") or "model", asked.scope()
    found, by_day = usage(asked.log, by=by, **filters), usage(asked.log, by="day", **filters)
    rows = found.rows[::-1] if by in ("run", "day") else found.rows
    active = [row.day for row in by_day if row.day]
    calendar = page_charts.Calendar.covering(active, None, None, datetime.now(scope.tz))
    return {
        "usage": found,
        "choices": _labelled(
            ["model", "day", "user", "session", "run", *ways_to_compare(scope), by]
        ),
        "rows": (dearest_first(rows) if asked.text("sort") == "cost" else rows)[:limit],
        "chart": calendar and page_charts.charts(calendar, [], by_day.rows)[-1],
        "more": len(found.rows) > limit and 2 * limit,
        "empty": not found.rows and why_empty(scope),
    }


def _labelled(choices: list[str]) -> list[tuple[str, str]]:
    return [(by, by.replace("tag:", "tag ")) for by in dict.fromkeys(choices)]


def _opening(journal: Journal, session: str) -> str:
    """The start of what the person first said."""
    first = (record.event for record in islice(Stream(journal, session).read(page=4), 20))
    return next((excerpt(event.text) for event in first if isinstance(event, UserTurn)), "")


def _hits(asked: Asked, query: str, unfinished: bool) -> Iterator[Hit]:
    filters = asked.filters()
    scope, among = asked.scope(), None
    if scope.tags or scope.scores or unfinished:
        among = {each.session for each in sessions(asked.log, **filters, unfinished=unfinished)}
    for hit in search(asked.log, query, user=scope.user, limit=_SEARCHED):
        if scope.holds(tables.micros(hit.at)) and (among is None or hit.session in among):
            yield hit


def _text_of(journal: Journal, hit: Hit) -> str:
    # Masked whole, since a secret that is cut into pieces is no longer recognised.
    record = Stream(journal, hit.session).record(hit.seq)
    return searchable_text(record.event) if record else ""
