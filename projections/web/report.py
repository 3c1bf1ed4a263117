"""The reports as one HTML page that needs nothing else.

The conversation around a failure, cut down to what a reader can take in.
"""

import json
import os
from datetime import datetime
from functools import cache
from importlib.resources import files
from importlib.util import find_spec
from itertools import islice, takewhile
from typing import Unpack

from jinja2 import Environment, PackageLoader, StrictUndefined, Template
from markupsafe import Markup
from msgspec import Struct
from msgspec.structs import replace

from kernel import events as e
from kernel.events import tag_of
from kernel.files.output import replacing
from kernel.inputs import When, Zone
from kernel.journal.journal import Journal
from kernel.journal.stream import Stream
from kernel.log import Session
from kernel.redaction.masking import mask, redact

from ..reports import tables, trends
from ..reports.compare import compare, ways_to_compare
from ..reports.failures import Example, FailureGroup, Failures, failures
from ..reports.filters import Filters, Scores, Tags
from ..reports.ratings import ratings
from ..reports.runs import Runs, runs
from ..reports.scope import ReportScope, Source
from ..reports.usage import UsageReport, usage
from ..wording import safe
from . import charts as page_charts
from . import templating as page_words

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
        loader=PackageLoader(__package__),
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
    style = Markup((files(__package__) / "templates/page.css").read_text("utf-8"))
    return environment().get_template("report.html", globals={"style": style})


def _inert(value: object) -> object:
    """Every value on the page passes through here, and is then escaped."""
    if not isinstance(value, str) or isinstance(value, Markup):
        return value
    return safe(mask(value))


_BEFORE, _AFTER = 6, 3
_SEARCHED = 200
_KEPT = 600
_READ = 8000  # far more than is kept, so that a secret is masked before it can be cut in two


class Line(Struct, frozen=True):
    """One event. `after_gap` says that steps before it were left out."""

    role: str
    text: str
    marked: bool
    after_gap: bool = False


def with_excerpts(
    journal: Journal, groups: list[FailureGroup]
) -> list[tuple[FailureGroup, list[Line]]]:
    return [(group, _around(journal, group.examples[0])) for group in groups]


def _around(journal: Journal, example: Example) -> list[Line]:
    """The run's user turn, the steps that led to the example, and those that came of it."""
    stream = Stream(journal, example.session)
    earlier: list[e.Record] = []
    for record in islice(stream.read(upto=example.seq, backward=True), _SEARCHED):
        if record.seq == example.seq or _is_step(record):
            earlier.append(record)
        if tag_of(record.event) == "user":
            break
    following = stream.read(example.seq, example.seq + _SEARCHED, page=16)
    same_run = takewhile(lambda record: tag_of(record.event) != "user", following)
    shown = [*reversed(earlier[: _BEFORE + 1]), *islice(filter(_is_step, same_run), _AFTER)]
    lines = [_line(record, example) for record in shown]
    left_out = earlier[_BEFORE + 1 :]
    if left_out:
        has_turn = tag_of(left_out[-1].event) == "user"
        lines[0] = replace(lines[0], after_gap=len(left_out) > has_turn)
        if has_turn:
            lines.insert(0, _line(left_out[-1], example))
    return lines


def _is_step(record: e.Record) -> bool:
    if isinstance(record.event, e.Reply):
        return bool(record.event.text or record.event.media)
    return tag_of(record.event) in ("user", "reply", "tool_call", "tool_result", "failure")


def _line(record: e.Record, example: Example) -> Line:
    role, text = _words(record.event)
    text = mask(text[:_READ]).strip()
    if len(text) > _KEPT:
        # The end of a traceback is what explains it.
        whole = role in ("error", "failure") and len(text) < _READ // 2
        text = f"{text[: _KEPT // 2]} … {text[-_KEPT // 2 :]}" if whole else f"{text[:_KEPT]} …"
    media = [f"[{item.kind}]" for item in getattr(record.event, "media", ())]
    text = " ".join(filter(None, [text, *media])) or "(empty)"
    return Line(role, text, record.seq == example.seq)


def _words(event: e.Event) -> tuple[str, str]:
    match event:
        case e.UserTurn():
            return "user", event.text
        case e.Reply():
            return "assistant", event.text
        case e.ToolCall():
            # Redacted as an event, since some secrets are known only by the name of their field.
            given = redact(replace(event, wire=None)).arguments
            text = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
            return "call", f"{event.name} {text}"
        case e.ToolResult():
            return "error" if event.failed else "result", redact(replace(event, wire=None)).text
        case e.Failure():
            return "failure", event.error or event.error_type or ""
    return "event", f"({event.__struct_config__.tag})"
