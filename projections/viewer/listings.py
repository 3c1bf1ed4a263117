"""The pages about many sessions: the reports, each with a way to its runs."""

from collections.abc import Iterator
from datetime import datetime
from itertools import islice
from typing import Any, cast

from sqlalchemy import ColumnElement, Table, select, tuple_

from kernel.events import UserTurn
from kernel.folds.state import Status
from kernel.journal.journal import Journal
from kernel.journal.stream import Stream
from kernel.redaction.masking import redact

from ..memory.excerpts import searchable_text
from ..memory.recall import Hit, search
from ..reports import page_charts, tables, trends
from ..reports.comparison import compare
from ..reports.failure_groups import failures
from ..reports.page_excerpts import with_excerpts
from ..reports.patterns import excerpt
from ..reports.run_counts import runs_in
from ..reports.session_list import sessions
from ..reports.state import cause_of
from ..reports.token_usage import By, usage
from ..reports.versions import varying_tags
from ..stored import escape
from .links import Asked

_ROWS = 50
_SEARCHED = 1000
_HIT_LENGTH = 280


def session_list(asked: Asked) -> dict[str, Any]:
    limit, unfinished = asked.number("limit") or _ROWS, bool(asked.text("unfinished"))
    if query := asked.text("q"):
        hits = list(islice(_hits(asked, query, unfinished), limit + 1))
        return {
            "named": query if asked.journal.store.head(query.replace("\0", " ")) else None,
            "hits": [(hit, _marked(asked.journal, hit)) for hit in hits[:limit]],
            "more": len(hits) > limit and 2 * limit,
        }
    found = sessions(asked.log, **asked.filters(), unfinished=unfinished, limit=limit + 1)
    return {
        "sessions": [(each, _opening(asked.journal, each.session)) for each in found[:limit]],
        "more": len(found) > limit and 2 * limit,
    }


def run_list(asked: Asked) -> dict[str, Any]:
    limit, only = asked.number("limit") or _ROWS, []
    if kind := asked.text("kind"):
        tool, pattern = (escape(asked.text(name) or "") for name in ("tool", "pattern"))
        # An address cannot tell no tool from a tool with no name.
        causes = [cause_of(escape(kind), each, pattern) for each in (tool, tool or None)]
        only.append(_runs_with(tables.failures, tables.failures.c.cause.in_(causes)))
    for model in asked.texts("model"):
        only.append(_runs_with(tables.replies, tables.replies.c.model == escape(model)))
    status = cast(Status | None, asked.text("status"))
    found = runs_in(asked.scope(), status, limit, only)
    return {"runs": found, "more": found.total > limit and 2 * limit}


def failure_list(asked: Asked) -> dict[str, Any]:
    limit, found = asked.number("limit") or _ROWS, failures(asked.log, **asked.filters())
    return {
        "failures": found,
        "groups": with_excerpts(asked.journal, found.groups[:limit]),
        "latencies": trends.latencies(asked.scope()),
        "more": len(found.groups) > limit and 2 * limit,
    }


def comparison(asked: Asked) -> dict[str, Any]:
    choices = [*(f"tag:{tag}" for tag in varying_tags(asked.scope())), "model", "day"]
    found = compare(asked.log, by=asked.text("by") or choices[0], **asked.filters())

    def runs_of(version: str) -> dict[str, object]:
        if found.by == "model":
            return {"model": version.split(" + ")}
        if found.by == "day":
            return {"since": version, "until": version}
        return {"tag": [*asked.texts("tag"), f"{found.by.removeprefix('tag:')}={version}"]}

    return {
        "compared": found,
        "choices": [(by, by.replace("tag:", "tag ")) for by in dict.fromkeys([*choices, found.by])],
        "link_to": lambda version, **more: asked.link("/runs", **runs_of(version), **more),
    }


def usage_table(asked: Asked) -> dict[str, Any]:
    limit, filters = asked.number("limit") or _ROWS, asked.filters()
    by, scope = cast(By, asked.text("by") or "model"), asked.scope()
    found, by_day = usage(asked.log, by=by, **filters), usage(asked.log, by="day", **filters)
    active = [row.day for row in by_day if row.day]
    calendar = page_charts.Calendar.covering(active, None, None, datetime.now(scope.tz))
    return {
        "usage": found,
        "rows": (found.rows[::-1] if by in ("run", "day") else found.rows)[:limit],
        "chart": calendar and page_charts.charts(calendar, [], by_day.rows)[-1],
        "more": len(found.rows) > limit and 2 * limit,
    }


def _runs_with(table: Table, where: ColumnElement[bool]) -> ColumnElement[bool]:
    theirs = select(table.c.session, table.c.run).where(where)
    return tuple_(tables.runs.c.session, tables.runs.c.run).in_(theirs)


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


def _marked(journal: Journal, hit: Hit) -> list[tuple[str, bool]]:
    """The text around the first match, in pieces that say whether they match."""
    record = Stream(journal, hit.session).record(hit.seq)
    # Cut into pieces, a secret would no longer be recognised.
    if record and (text := searchable_text(redact(record.event))) != searchable_text(record.event):
        return [(text[hit.span[0] :][:_HIT_LENGTH], False)]
    done = max(0, hit.matches[0][0] - _HIT_LENGTH // 4) if hit.matches else 0
    pieces, last = [("…" * bool(done), False)], done + _HIT_LENGTH
    for start, end in hit.matches:
        if done <= start < last:
            pieces += [(hit.text[done:start], False), (hit.text[start:end], True)]
            done = end
    return [*pieces, (hit.text[done:last] + "…" * (len(hit.text) > last), False)]
