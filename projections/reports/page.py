"""The reports as one HTML page that needs nothing else."""

import os
from datetime import datetime
from functools import cache
from importlib.resources import files
from importlib.util import find_spec
from typing import Unpack

from jinja2 import Environment, PackageLoader, StrictUndefined, Template
from markupsafe import Markup
from msgspec import Struct

from kernel.files.output import replacing
from kernel.inputs import When, Zone
from kernel.log import Session
from kernel.redaction.masking import mask

from ..wording import safe
from . import page_charts, page_words, tables, trends
from .comparison import compare
from .failure_groups import Failures, failures
from .filters import Filters, Scores, Tags
from .page_excerpts import with_excerpts
from .ratings import ratings
from .run_counts import Runs, runs
from .scope import ReportScope, Source
from .token_usage import UsageReport, usage
from .versions import ways_to_compare

_GROUPS = 50


class Written(Struct, frozen=True):
    """Where a page is, and its totals."""

    out: str
    runs: int
    failures: int
    input: int
    output: int
    cached: int
    reasoning: int
    cost: float | None


class _Page(Struct, frozen=True):
    html: str
    runs: Runs
    failures: Failures
    usage: UsageReport


def report(
    source: Source,
    *,
    since: When | None = None,
    until: When | None = None,
    user: str | None = None,
    tags: Tags | None = None,
    scores: Scores | None = None,
    tz: Zone | None = None,
    content: bool = False,
) -> str:
    """A self-contained HTML page of a period's runs, failures, tools, tokens and scores.

    With `content`, it quotes the conversation around each group's latest failure, with secrets
    masked. Save it as UTF-8.
    """
    filters = Filters(since=since, until=until, user=user, tags=tags, scores=scores, tz=tz)
    return _page(ReportScope.of(source, **filters), source, filters, content).html


def write_page(
    source: Source, out: str | os.PathLike[str], content: bool = False, **filters: Unpack[Filters]
) -> Written:
    scope = ReportScope.of(source, **filters)
    with replacing(scope.journal, out) as file:
        page = _page(scope, source, filters, content)
        file.write(page.html.encode())
    used = page.usage
    tokens = used.input, used.output, used.cached, used.reasoning
    return Written(os.fspath(out), page.runs.total, page.failures.total, *tokens, used.cost)


def _page(scope: ReportScope, source: Source, filters: Filters, content: bool) -> _Page:
    # An age such as "7d" has been resolved once, so that every figure is of the same period.
    since, until = (None if at is None else scope.time(at) for at in (scope.since, scope.until))
    filters = filters | Filters(since=since, until=until)
    now = datetime.now(scope.tz)
    counted = runs(source, **filters, limit=0)
    failed = failures(source, **filters)
    by_day = usage(source, by="day", **filters)
    by_model = usage(source, by="model", **filters)
    days = trends.days(scope)
    active = [day.day for day in days] + [row.day for row in by_day if row.day]
    calendar = page_charts.Calendar.covering(active, since, until, now)
    chips = [f"session {source.id}"] if isinstance(source, Session) else []
    chips += [] if scope.user is None else [f"user {scope.user}"]
    chips += [f"{name}={value}" for name, value in (filters.get("tags") or {}).items()]
    chips += [f"score {name}={value}" for name, value in scope.scores]
    by = ways_to_compare(scope)[0]
    groups = failed.groups[:_GROUPS]
    html = _template().render(
        now=now,
        period=page_words.period(since, until, active, now),
        filters=chips,
        zone=str(scope.tz),
        runs=counted,
        failures=failed,
        usage=by_model,
        models=[row for row in by_model if row.input or row.output or row.model_time],
        model_times=trends.latencies(scope.with_children(), tables.replies.c.model),
        compared=compare(source, by=by, **filters) if by.startswith("tag:") else None,
        scores=ratings(scope),
        charts=calendar and page_charts.charts(calendar, days, by_day.rows),
        latencies=trends.latencies(scope),
        groups=with_excerpts(scope.journal, groups) if content else [(g, []) for g in groups],
        content=content,
    )
    return _Page(html, counted, failed, by_model)


def environment() -> Environment:
    """For the report page and the viewer. A template is named by its path in `projections`."""
    made = Environment(
        loader=PackageLoader("projections", ""),
        autoescape=True,
        finalize=_inert,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    made.filters.update(page_words.FILTERS)
    made.globals["is_installed"] = find_spec
    return made


@cache
def _template() -> Template:
    style = Markup((files(__package__) / "page.css").read_text("utf-8"))
    return environment().get_template("reports/page.html", globals={"style": style})


def _inert(value: object) -> object:
    """Every value on the page passes through here, and is then escaped."""
    if not isinstance(value, str) or isinstance(value, Markup):
        return value
    return safe(mask(value))
