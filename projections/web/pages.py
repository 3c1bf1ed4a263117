"""The viewer's pages about many sessions. Each function gives what its template needs."""

from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import islice
from typing import Any, cast

from msgspec.structs import astuple, replace
from sqlalchemy import func, select, tuple_, union

from kernel.events import PendingCall, UserTurn
from kernel.folds import Status
from kernel.journal import Journal, Stream
from kernel.runs import listed

from ..memory.search import search
from ..memory.terms import best_span, matches, query_terms, searchable_text
from ..reports import tables
from ..reports.compare import MOST_VERSIONS, Difference, compare, versions, ways_to_compare
from ..reports.failures import FailureGroup, failures
from ..reports.patterns import excerpt
from ..reports.runs import runs, runs_among, sessions
from ..reports.scope import ReportScope, why_empty
from ..reports.tables import Run
from ..reports.usage import dearest_first, latencies, usage
from ..stored import escape, unescape
from ..timeline import Step
from ..unattended.status import WaitingCall
from ..wording import version
from .layout import Calendar, chart, tokens_by_day
from .links import Asked, key
from .report import excerpt_of

_MOST_HITS, _MOST_IDS = 1000, 10
_MOST_SEARCHED = 1_000_000


def _listing(scope: ReportScope, count: int, limit: int, **content: Any) -> dict[str, Any]:
    """A page that shows `limit` of `count` things. It offers more, or says why it has none."""
    more, empty = count > limit and 2 * limit, not count and why_empty(scope)
    return {"most": limit, "more": more, "empty": empty, **content}


def status_lists(asked: Asked) -> dict[str, Any]:
    found, journal, limit = asked.status, asked.journal, asked.limit
    return _listing(
        ReportScope(journal),
        max(map(len, astuple(found))),
        limit,
        status=found,
        now=datetime.now(UTC),
        held=list(_still_open(journal, found.held[:limit])),
        uncertain=list(_still_open(journal, found.uncertain[:limit])),
    )


def _still_open(
    journal: Journal, calls: list[WaitingCall]
) -> Iterator[tuple[WaitingCall, PendingCall, Step]]:
    for waiting in calls:
        view = (stream := Stream(journal, waiting.session)).now()
        call, record = view.call(waiting.seq), view.record(waiting.seq)
        if call and call.made and record:
            # As it will run, which a reviewer may have edited.
            step = Step.of(replace(record, event=call.made))
            yield from ((waiting, pending, step) for pending in listed(stream, [call]))


def session_list(asked: Asked) -> dict[str, Any]:
    limit, unfinished = asked.limit, bool(asked.text("unfinished"))
    if query := asked.trimmed("q"):
        return _search(asked, query, unfinished)
    found = sessions(asked.log, **asked.filters, unfinished=unfinished, limit=limit + 1)
    rows = [(each, _opening(Stream(asked.journal, each.session))) for each in found[:limit]]
    return _listing(asked.scope, len(found), limit, sessions=rows)


def _opening(stream: Stream) -> str:
    """The start of what the person first said."""
    first = (record.event for record in islice(stream.read(page=4), 20))
    return next((excerpt(event.text) for event in first if isinstance(event, UserTurn)), "")


def _search(asked: Asked, query: str, unfinished: bool) -> dict[str, Any]:
    scope, c, start = asked.scope, tables.sessions.c, escape(query)
    hits = search(asked.log, query, user=scope.user, limit=_MOST_HITS)
    hits = [hit for hit in hits if scope.holds(tables.micros(hit.at))]
    if scope.tags or scope.scores or unfinished:
        among = {s.session for s in sessions(asked.log, **asked.filters, unfinished=unfinished)}
        hits = [hit for hit in hits if hit.session in among]
    # Masked whole, since a secret that is cut into pieces is no longer recognised.
    records = ((h, Stream(asked.journal, h.session).record(h.seq)) for h in hits[: asked.limit])
    texts = [(hit, searchable_text(record.event) if record else "") for hit, record in records]
    # Ids that begin so, whatever the filters. LIKE would ignore case on one backend only.
    ids = select(c.session).where(func.substr(c.session, 1, len(query)) == start).limit(_MOST_IDS)
    named = [
        id for (id,) in scope.rows(ids.order_by(c.session != start, c.last_at.desc(), c.session))
    ]
    return _listing(scope, len(hits), asked.limit, hits=texts, named=named)


def marked(text: str, query: str, length: int) -> list[tuple[str, bool]]:
    """So much of a masked text, around its best match, in pieces that say whether they match."""
    terms = dict.fromkeys(query_terms(query) or query_terms(query, stop_words=True), 1.0)
    done = 0
    if len(text) > length:
        low, high = best_span(text[:_MOST_SEARCHED], terms)
        first = low + next(matches(text[low:high], terms), (0,))[0]
        done = max(0, min(first - length // 4, len(text) - length))
    pieces, shown, at = [("…" * bool(done), False)], text[done : done + length], 0
    for start, end, _ in matches(shown, terms):
        if end > at:
            pieces += [(shown[at:start], False), (shown[max(at, start) : end], True)]
            at = end
    return [*pieces, (shown[at:] + "…" * (len(text) > done + length), False)]


def run_list(asked: Asked) -> dict[str, Any]:
    """The latest runs, or those behind a figure. `chips` says what chose them, by parameter."""
    scope, limit, only = asked.scope, asked.limit, cast(Status | None, asked.text("status"))
    rows, chips = _of_version(asked) if asked.text("version") else _of_events(asked)
    if number := asked.number("cause"):
        c = tables.failures.c
        latest = select(c.tool, c.pattern).where(c.cause == number).order_by(c.at.desc()).limit(1)
        words = (unescape(": ".join(filter(None, row))) for row in scope.rows(latest))
        chips["cause"] = next(words, "a failure that is not here")
    if chips:
        found = runs_among(scope, rows, only, limit)
    else:
        found = runs(asked.log, **asked.filters, status=only, limit=limit)
    return _listing(scope, found.total, limit, runs=found, chips=chips)


def _of_version(asked: Asked) -> tuple[list[Run], dict[str, str]]:
    """A column of Compare, or those of its runs that had a failure."""
    by, number = asked.text("by") or "model", asked.number("cause")
    for value, samples in versions(asked.scope, by)[0].items():
        if key(value) == asked.text("version"):
            rows = [sample.run for sample in samples if not number or number in sample.causes]
            return rows, {"version": f"{by.removeprefix('tag:')} {version(value)}"}
    return [], {"version": "a version that is not here"}


def _of_events(asked: Asked) -> tuple[list[Run], dict[str, str]]:
    """The runs with a failure or a reply in the period, whenever and wherever they began."""
    scope, chips, wanted = asked.scope, {}, []
    if day := asked.text("day"):
        its = ReportScope.of(asked.log, day, day, tz=scope.tz)
        since = max(at for at in (scope.since, its.since) if at is not None)
        until = min(at for at in (scope.until, its.until) if at is not None)
        scope, chips["day"] = replace(scope, since=since, until=until), f"active on {day}"
    faults, *metered = (
        scope.select(table, table.c.session, table.c.run)
        for table in (tables.failures, tables.replies, tables.calls)
    )
    if number := asked.number("cause"):
        wanted.append([faults.filter_by(cause=number)])
    if model := asked.text("model"):
        wanted.append([rows.filter_by(model=escape(model)) for rows in metered])
        chips["model"] = f"model {model}"
    if day or asked.text("active"):
        wanted.append(metered)
        chips |= {} if day else {"active": "with a reply or a call"}
    run = tuple_(tables.runs.c.session, tables.runs.c.run)
    chosen = select(tables.runs).where(*(run.in_(union(*any_of)) for any_of in wanted))
    return [Run(*row) for row in scope.rows(chosen)] if wanted else [], chips


def cause(failure: FailureGroup | Difference) -> int:
    tool = failure.tool and escape(failure.tool)
    return tables.cause_of(failure.kind, tool, escape(failure.pattern))


def failure_list(asked: Asked) -> dict[str, Any]:
    found, limit = failures(asked.log, **asked.filters), asked.limit
    groups = [(each, excerpt_of(asked.journal, each.examples[0])) for each in found.groups[:limit]]
    times, count = latencies(asked.scope), len(found.groups)
    return _listing(asked.scope, count, limit, failures=found, groups=groups, latencies=times)


def comparison(asked: Asked) -> dict[str, Any]:
    limit, ways = asked.number("limit") or MOST_VERSIONS, ways_to_compare(asked.scope)
    found = compare(asked.log, by=asked.text("by") or ways[0], **asked.filters)
    choices = _labelled([*ways, found.by])
    return _listing(asked.scope, len(found.rows), limit, compared=found, choices=choices)


def usage_table(asked: Asked) -> dict[str, Any]:
    by, scope = asked.text("by") or "model", asked.scope
    found = usage(asked.log, by=by, **asked.filters)
    tokens = tokens_by_day(usage(asked.log, by="day", **asked.filters))
    calendar = Calendar.covering(list(tokens), None, None, datetime.now(scope.tz))
    rows = found.rows[::-1] if by in ("run", "day") else found.rows
    return _listing(
        scope,
        len(rows),
        asked.limit,
        usage=found,
        choices=_labelled(["model", "day", "user", "session", "run", *ways_to_compare(scope), by]),
        rows=(dearest_first(rows) if asked.text("sort") == "cost" else rows)[: asked.limit],
        chart=calendar and chart("Tokens", calendar, tokens),
    )


def _labelled(choices: list[str]) -> list[tuple[str, str]]:
    return [(by, by.replace("tag:", "tag ")) for by in dict.fromkeys(choices)]
