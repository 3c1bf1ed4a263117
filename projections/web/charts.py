"""Bar charts by day, as shares of their width and height, so that they fit any screen."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from datetime import date, datetime
from itertools import count
from math import ceil
from typing import Any, Literal, NamedTuple, Self, get_args

from msgspec import Struct

from ..reports.usage import UsageRow
from .templating import day, month, short_day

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
            return month(date(number // 12, number % 12 + 1, 1))
        start = date.fromordinal(1 + number * (7 if self.unit == "week" else 1))
        if short:
            return short_day(start)
        return f"Week of {day(start)}" if self.unit == "week" else day(start)


class Bar(NamedTuple):
    """`parts` has the series, top and height of each piece. Lengths are in percent."""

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
