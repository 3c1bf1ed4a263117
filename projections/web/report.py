"""The report page: a period's reports as one HTML file that needs nothing else."""

import json
import os
from datetime import date, datetime, time, timedelta
from functools import cache
from itertools import islice, takewhile
from typing import Any, NamedTuple, Unpack

from msgspec import Struct
from msgspec.structs import replace

from kernel import events as e
from kernel.events import tag_of
from kernel.files import replacing
from kernel.journal import Journal, Stream
from kernel.redaction import mask, redact

from ..reports import tables
from ..reports.compare import compare, ways_to_compare
from ..reports.failures import Example, failures
from ..reports.filters import Filters
from ..reports.measures import ratings
from ..reports.runs import days, runs
from ..reports.scope import ReportScope, Source
from ..reports.usage import latencies, usage
from .layout import Calendar, chart, day, environment, minute, tokens_by_day

_GROUPS = 50
# An excerpt has so many steps before and after its failure, among this many events on each side.
_BEFORE, _AFTER, _SEARCHED = 6, 3, 200
# Characters. Far more are read than kept, so that a secret is masked before it can be cut in two.
_KEPT, _READ = 600, 8000

_template = cache(lambda: environment().get_template("report.html"))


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


class Line(NamedTuple):
    """One event of an excerpt. `after_gap` says that steps before it were left out."""

    role: str
    text: str
    marked: bool
    after_gap: bool = False


def report(source: Source, *, content: bool = False, **filters: Unpack[Filters]) -> str:
    """A self-contained HTML page of a period's runs, failures, tools, tokens and scores.

    With `content`, it quotes the conversation around each group's latest failure, with secrets
    masked. Save it as UTF-8.
    """
    return _template().render(_figures(source, filters, content))


def write_page(
    source: Source, out: str | os.PathLike[str], content: bool = False, **filters: Unpack[Filters]
) -> Written:
    with replacing(ReportScope.of(source, **filters).journal, out) as file:
        page = _figures(source, filters, content)
        file.write(_template().render(page).encode())
    used = page["usage"]
    tokens = used.input, used.output, used.cached, used.reasoning
    return Written(os.fspath(out), page["runs"].total, page["failures"].total, *tokens, used.cost)


def _figures(source: Source, filters: Filters, content: bool) -> dict[str, Any]:
    scope = ReportScope.of(source, **filters)
    # An age such as "7d" is resolved once, so that every figure is of the same period.
    since, until = (None if at is None else scope.time(at) for at in (scope.since, scope.until))
    filters, now = filters | Filters(since=since, until=until), datetime.now(scope.tz)
    failed, by_model = failures(source, **filters), usage(source, by="model", **filters)
    counts, tokens = days(scope), tokens_by_day(usage(source, by="day", **filters))
    by_day, active = {"Runs": counts, "Failures": counts, "Tokens": tokens}, [*counts, *tokens]
    calendar, by = Calendar.covering(active, since, until, now), ways_to_compare(scope)[0]
    scores = scope.select(tables.runs, tables.runs.c.scores).where(tables.runs.c.scores != "")
    return {
        "scope": scope,
        "now": now,
        "period": _period(since, until, active, now),
        "content": content,
        "runs": runs(source, **filters, limit=0),
        "failures": failed,
        "groups": [
            (group, excerpt_of(scope.journal, group.examples[0]) if content else [])
            for group in failed.groups[:_GROUPS]
        ],
        "latencies": latencies(scope),
        "usage": by_model,
        "models": [row for row in by_model if row.input or row.output or row.model_time],
        "model_times": latencies(scope.with_children(), tables.replies.c.model),
        "compared": compare(source, by=by, **filters) if by.startswith("tag:") else None,
        "scores": ratings(map(cache(tables.shown_labels), (s for (s,) in scope.rows(scores)))),
        "charts": calendar and [chart(name, calendar, its) for name, its in by_day.items()],
    }


def _period(
    since: datetime | None, until: datetime | None, active: list[date], now: datetime
) -> str:
    """What was asked for and, at an end that was left open, the days that have something."""
    start = end = None
    if since:
        start = day(since) if since.time() == time() else minute(since)
    elif active:
        start = day(min(active))
    if until:
        whole_day = until.time() == time() and until.date() > date.min
        end = day(until - timedelta(days=1)) if whole_day else minute(until)
    elif active:
        end = day(max([*active, now.date()] if since else active))
    if start and end:
        return start if start == end else f"{start} – {end}"
    return f"Since {start}" if start else f"Through {end}" if end else "All time"


def excerpt_of(journal: Journal, example: Example) -> list[Line]:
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
    if left_out := earlier[_BEFORE + 1 :]:
        has_turn = tag_of(left_out[-1].event) == "user"
        lines[0] = lines[0]._replace(after_gap=len(left_out) > has_turn)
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
