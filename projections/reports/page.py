"""The reports as one HTML page that needs nothing else."""

import os
from datetime import UTC, datetime
from functools import cache
from importlib.resources import files
from importlib.util import find_spec

from jinja2 import Environment, StrictUndefined, Template
from markupsafe import Markup
from msgspec import Struct

from kernel import characters
from kernel.files.writing import replacing
from kernel.inputs import When
from kernel.log import Session
from kernel.redaction.masking import mask

from . import page_charts, page_words, trends
from .failure_groups import Failures, failures
from .page_excerpts import around
from .run_counts import Runs, runs
from .scope import Scope, Source, Tags
from .tables import time_of
from .token_usage import UsageReport, usage

_GROUPS = 50
_TOOLS = 50
_MODELS = 20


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
) -> str:
    """A self-contained HTML page of a period's runs, failures, tools and tokens.

    It quotes the conversation around each group's latest failure, with secrets masked. Save it
    as UTF-8.
    """
    return _page(Scope.of(source, since, until, user, tags), source, tags).html


def write_page(
    source: Source,
    out: str | os.PathLike[str],
    *,
    since: When | None = None,
    until: When | None = None,
    user: str | None = None,
    tags: Tags | None = None,
) -> Written:
    scope = Scope.of(source, since, until, user, tags)
    with replacing(scope.journal, out) as file:
        page = _page(scope, source, tags)
        file.write(page.html.encode())
    used = page.usage
    tokens = used.input, used.output, used.cached, used.reasoning
    return Written(os.fspath(out), page.runs.total, page.failures.total, *tokens, used.cost)


def _page(scope: Scope, source: Source, tags: Tags | None) -> _Page:
    # An age such as "7d" has been resolved once, so that every figure is of the same period.
    since, until = (None if at is None else time_of(at) for at in (scope.since, scope.until))
    user, now = scope.user, datetime.now(UTC)
    counted = runs(source, since=since, until=until, user=user, tags=tags, limit=0)
    failed = failures(source, since=since, until=until, user=user, tags=tags)
    by_day = usage(source, by="day", since=since, until=until, user=user, tags=tags)
    by_model = usage(source, by="model", since=since, until=until, user=user, tags=tags)
    days = trends.days(scope)
    active = [day.day for day in days] + [row.day for row in by_day if row.day]
    calendar = page_charts.Calendar.covering(active, since, until, now)
    filters = [f"session {source.id}"] if isinstance(source, Session) else []
    filters += [] if user is None else [f"user {user}"]
    filters += [f"{name}={value}" for name, value in (tags or {}).items()]
    html = _template().render(
        now=now,
        period=page_words.period(since, until, active, now),
        filters=filters,
        runs=counted,
        failures=failed,
        usage=by_model,
        models=[row for row in by_model if row.input or row.output],
        most_models=_MODELS,
        has_prices=find_spec("genai_prices") is not None,
        charts=calendar and page_charts.charts(calendar, days, by_day.rows),
        tools=failed.tools[:_TOOLS],
        latencies=trends.latencies(scope),
        groups=[
            (group, around(scope.journal, group.examples[0])) for group in failed.groups[:_GROUPS]
        ],
    )
    return _Page(html, counted, failed, by_model)


@cache
def _template() -> Template:
    environment = Environment(
        autoescape=True,
        finalize=_inert,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(page_words.FILTERS)
    folder = files(__package__)
    style = Markup((folder / "page.css").read_text("utf-8"))
    return environment.from_string((folder / "page.html").read_text("utf-8"), {"style": style})


def _inert(value: object) -> object:
    """Every value on the page passes through here, and is then escaped."""
    if not isinstance(value, str) or isinstance(value, Markup):
        return value
    return characters.escape(mask(value.replace("\r\n", "\n")))
