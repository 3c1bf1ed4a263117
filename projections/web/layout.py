"""What the templates of the report page and the viewer draw with: words for values, and charts.

A chart's lengths are percentages of its width and height, so that it fits any screen.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import date, datetime
from importlib.util import find_spec
from itertools import count
from math import ceil
from typing import Any, Literal, NamedTuple, Self, get_args

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from msgspec import Struct

from kernel.events import Reply, ToolResult
from kernel.redaction import mask

from .. import timeline, wording
from ..reports.compare import MOST_VERSIONS, lines
from ..reports.usage import UsageReport, UsageRow

# Not strftime's, which follow the program's locale while the rest of the page does not.
_MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")
_KINDS = {
    "tool_error": "Tool error",
    "unanswered_call": "Unanswered call",
    "run_failed": "Run failed",
    "cut_off": "Cut off",
    "loop": "Loop",
    "hung_up": "Client hung up",
    "crashed": "Worker crashed",
    "limit_exceeded": "Limit reached",
}
_Unit = Literal["day", "week", "month", "year"]
_SERIES = {
    "Runs": ("completed", "unfinished", "failed"),
    "Failures": ("failures",),
    "Tokens": ("cached input", "other input", "output"),
}
_MOST_BARS = 120
# With fewer, the bars keep their width and stand in the middle.
_FEWEST_SLOTS = 7
_MOST_TICKS, _MOST_MONTH_TICKS = 5, 3
_GAP = 0.2
# With more, a slice of a run's time bar would be too thin to point at.
_MOST_SLICES = 200


def environment() -> Environment:
    made = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        finalize=_inert,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    made.globals.update(is_installed=find_spec, most_versions=MOST_VERSIONS)
    made.filters.update(
        brief=_brief,
        command_line=wording.command_line,
        cost=_cost,
        counted=wording.counted,
        duration=wording.duration,
        kind=_KINDS.__getitem__,
        lines=lines,
        minute=minute,
        model_time=timeline.model_time,
        no_result=timeline.no_result,
        number="{:,}".format,
        percent=lambda share: wording.percent(share).replace(".0%", "%"),
        readable=_readable,
        slices=_slices,
        version=wording.version,
    )
    return made


def _inert(value: object) -> object:
    """Every value on a page passes through here, and is then escaped."""
    is_text = isinstance(value, str) and not isinstance(value, Markup)
    return wording.safe(mask(str(value))) if is_text else value


def _month(at: date) -> str:
    return f"{_MONTHS[at.month - 1]} {at.year}"


def day(at: date) -> str:
    return f"{at.day} {_month(at)}"


def minute(at: datetime) -> str:
    return f"{day(at)}, {at:%H:%M}"


def _brief(number: float) -> str:
    """Three figures at most, such as 12.4k."""
    rounded = float(f"{number:.3g}")
    for size, unit in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if rounded >= size:
            return f"{rounded / size:g}{unit}"
    return f"{rounded:g}"


def _cost(used: UsageRow | UsageReport) -> str:
    places = 4 if 0 < (used.known_cost or 0) < 0.1 else 2
    return wording.cost(used.known_cost, complete=used.cost is not None, places=places)


def _readable(text: str) -> str:
    """JSON is laid out if it is long, and Korean that was written as escapes is shown as itself."""
    long = len(text) > 200
    if text.startswith(("[", "{")) and (long or "\\" in text):
        with suppress(ValueError, RecursionError):
            laid_out = json.dumps(json.loads(text), ensure_ascii=False, indent=2 if long else None)
            return timeline.with_line_breaks(laid_out)
    return text


class Calendar(Struct, frozen=True):
    """Numbered days, weeks, months or years: the finest of which not too many are needed."""

    unit: _Unit
    first: date
    last: date

    @classmethod
    def covering(
        cls, active: list[date], since: datetime | None, until: datetime | None, now: datetime
    ) -> Self | None:
        if not active:
            return None
        first, last = min(active), max(active)
        # Quiet days at the ends of the period are news too, if there is room for them.
        start = since.date() if since else first
        end = now.date() if since else last
        if until:
            end = min((until - until.resolution).date(), now.date())
        if (max(end, last) - start).days < _MOST_BARS:
            first, last = start, max(end, last)
        calendars = [cls(unit, first, last) for unit in get_args(_Unit)]
        return next((c for c in calendars if len(c.numbers) <= _MOST_BARS), calendars[-1])

    @property
    def numbers(self) -> range:
        return range(self.number(self.first), self.number(self.last) + 1)

    def number(self, at: date) -> int:
        days = at.toordinal() - 1  # Day 0 was a Monday.
        months = at.year * 12 + at.month - 1
        return {"day": days, "week": days // 7, "month": months, "year": at.year}[self.unit]

    def label(self, number: int, short: bool = False) -> str:
        if self.unit == "year":
            return str(number)
        if self.unit == "month":
            return _month(date(number // 12, number % 12 + 1, 1))
        start = date.fromordinal(1 + number * (7 if self.unit == "week" else 1))
        if short:
            return f"{start.day} {_MONTHS[start.month - 1]}"
        return f"Week of {day(start)}" if self.unit == "week" else day(start)


class Bar(NamedTuple):
    """`parts` has the series, top and height of each piece."""

    label: str
    values: list[int]
    x: float
    parts: list[tuple[str, float, float]]


def tokens_by_day(used: Iterable[UsageRow]) -> dict[date, Counter[str]]:
    def counts(row: UsageRow) -> Counter[str]:
        cached = min(row.cached, row.input)
        return Counter(
            {"cached input": cached, "other input": row.input - cached, "output": row.output}
        )

    return {row.day: counts(row) for row in used if row.day}


def chart(name: str, calendar: Calendar, by_day: Mapping[date, Counter[str]]) -> dict[str, Any]:
    """What the macro `plot` draws. `top` is the value at the top of the scale."""
    series, numbers, sums = _SERIES[name], calendar.numbers, defaultdict[int, Counter[str]](Counter)
    for at, counts in by_day.items():
        sums[calendar.number(at)] += Counter({each: counts[each] for each in series})
    # A round number whose half is whole and round too.
    tops = (step * 10**power for power in count() for step in (2, 3, 4, 6, 8, 10, 12, 16))
    most = max((counts.total() for counts in sums.values()), default=0)
    top = next(top for top in tops if top >= most and top % 2 == 0)
    slot = 100 / max(len(numbers), _FEWEST_SLOTS)

    def x(number: int, into_slot: float) -> float:
        return round(50 + slot * (number - numbers.start - len(numbers) / 2 + into_slot), 3)

    def bar(number: int, counts: Counter[str]) -> Bar:
        parts, y = [], 100.0
        for each in filter(counts.get, series):
            # One failure among thousands of runs must still be seen.
            height = max(100 * counts[each] / top, 0.7)
            y -= height
            parts.append((each, round(y, 2), round(height, 2)))
        return Bar(calendar.label(number), [counts[s] for s in series], x(number, _GAP / 2), parts)

    step = ceil(len(numbers) / (_MOST_MONTH_TICKS if calendar.unit == "month" else _MOST_TICKS))
    return {
        "name": name,
        "unit": calendar.unit,
        "series": series,
        "top": top,
        "width": round(slot * (1 - _GAP), 3),
        "bars": [bar(number, counts) for number, counts in sorted(sums.items()) if counts],
        "ticks": [(x(n, 0.5), calendar.label(n, short=True)) for n in numbers[step // 2 :: step]],
    }


def _slices(run: timeline.Stretch) -> list[tuple[str, str, float]]:
    """A run's time bar: each timed model call and tool, in order, and then the rest of its time."""
    spent, timed = list(run.timed()), sum(run.times().values())
    if timed <= 0 or run.status == "continued":
        return []
    if len(spent) > _MOST_SLICES:
        spent = [(kind, kind, seconds) for kind, seconds in run.times().items()]
    own = (record for record in run.records if record.run == run.start.run)
    ends = (record.at for record in own if isinstance(record.event, Reply | ToolResult))
    rest = (max(ends, default=run.start.at) - run.start.at).total_seconds() - timed
    return [*spent, ("rest", "neither model nor tools", rest)] if rest > timed / 20 else spent
