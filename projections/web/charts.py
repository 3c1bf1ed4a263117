"""The page's bar charts, as shares of their width and height, so that they fit any screen."""

from collections.abc import Iterable, Sequence
from datetime import date, datetime
from itertools import count
from math import ceil
from typing import Literal, Self

from msgspec import Struct

from ..reports.trends import Day
from ..reports.usage import UsageRow
from . import templating as words

_Unit = Literal["day", "week", "month", "year"]
_UNITS: tuple[_Unit, ...] = ("day", "week", "month", "year")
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
        cls, active: Sequence[date], since: datetime | None, until: datetime | None, now: datetime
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
        calendars = [cls(unit, first, last) for unit in _UNITS]
        return next((c for c in calendars if len(c.numbers) <= _MOST_BARS), calendars[-1])

    @property
    def numbers(self) -> range:
        return range(self.number(self.first), self.number(self.last) + 1)

    def number(self, day: date) -> int:
        days = day.toordinal() - 1  # Day 0 was a Monday.
        months = day.year * 12 + day.month - 1
        return {"day": days, "week": days // 7, "month": months, "year": day.year}[self.unit]

    def label(self, number: int, short: bool = False) -> str:
        if self.unit == "year":
            return str(number)
        if self.unit == "month":
            return words.month(date(number // 12, number % 12 + 1, 1))
        start = date.fromordinal(1 + number * (7 if self.unit == "week" else 1))
        if short:
            return words.short_day(start)
        return f"Week of {words.day(start)}" if self.unit == "week" else words.day(start)


class Bar(Struct, frozen=True):
    """`parts` has the series, top and height of each piece. Lengths are in percent."""

    label: str
    values: list[int]
    x: float
    parts: list[tuple[str, float, float]]


class Chart(Struct, frozen=True):
    """`top` is the value at the top of the scale."""

    name: str
    unit: str
    series: tuple[str, ...]
    top: int
    width: float
    bars: list[Bar]
    ticks: list[tuple[float, str]]


def charts(calendar: Calendar, days: Sequence[Day], used: Sequence[UsageRow]) -> list[Chart]:
    outcomes = [(day.day, (day.completed, day.unfinished, day.failed)) for day in days]
    tokens = [
        (row.day, (min(row.cached, row.input), max(row.input - row.cached, 0), row.output))
        for row in used
        if row.day
    ]
    return [
        _chart("Runs", calendar, ("completed", "unfinished", "failed"), outcomes),
        _chart("Failures", calendar, ("failures",), [(day.day, (day.failures,)) for day in days]),
        _chart("Tokens", calendar, ("cached input", "other input", "output"), tokens),
    ]


def _chart(
    name: str,
    calendar: Calendar,
    series: tuple[str, ...],
    by_day: Iterable[tuple[date, tuple[int, ...]]],
) -> Chart:
    numbers = calendar.numbers
    sums: dict[int, list[int]] = {}
    for day, values in by_day:
        if any(values):
            sofar = sums.setdefault(calendar.number(day), [0] * len(series))
            sofar[:] = map(sum, zip(sofar, values, strict=True))
    top = _round_up(max(map(sum, sums.values()), default=0))
    slot = 100 / max(len(numbers), _FEWEST_SLOTS)

    def left(number: int) -> float:
        return 50 + slot * (number - numbers.start - len(numbers) / 2)

    bars = [
        Bar(
            calendar.label(n),
            values,
            round(left(n) + slot * _GAP / 2, 3),
            _stack(series, values, top),
        )
        for n, values in sorted(sums.items())
    ]
    step = ceil(len(numbers) / (_MOST_MONTH_TICKS if calendar.unit == "month" else _MOST_TICKS))
    ticks = [
        (round(left(number) + slot / 2, 3), calendar.label(number, short=True))
        for number in numbers[step // 2 :: step]
    ]
    return Chart(name, calendar.unit, series, top, round(slot * (1 - _GAP), 3), bars, ticks)


def _stack(
    series: Sequence[str], values: Sequence[int], top: int
) -> list[tuple[str, float, float]]:
    parts, y = [], 100.0
    for name, value in zip(series, values, strict=True):
        if value > 0:
            # One failure among thousands of runs must still be seen.
            height = max(100 * value / top, 0.7)
            y -= height
            parts.append((name, round(y, 2), round(height, 2)))
    return parts


def _round_up(most: int) -> int:
    """A round number, not below `most`, whose half is whole and round too."""
    tops = (step * 10**power for power in count() for step in (2, 3, 4, 6, 8, 10, 12, 16))
    return int(next(top for top in tops if top >= most and top % 2 == 0))
