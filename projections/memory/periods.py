"""The days that a question names, such as "in May 2023", "5월 8일" or "last month"."""

import re
from datetime import date, timedelta
from typing import NamedTuple

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH = (
    r"(?P<month>January|February|March|April|May|June|July|August|September|October|November"
    r"|December|Jan|Feb|Mar|Apr|Jun|Jul|Aug|Sept?|Oct|Nov|Dec)\b\.?"
)
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th)?\b"
_YEAR = r"(?P<year>(?:19|20)\d\d)"
_DATES = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"(?<!\d){_YEAR}-(?P<month>\d\d)(?:-(?P<day>\d\d))?(?!\d)",
        rf"(?:{_YEAR}년 ?)?(?<!\d)(?P<month>\d\d?)월(?: ?(?P<day>\d\d?)일)?",
        rf"\b{_DAY} (?:of )?{_MONTH}(?:,? ?{_YEAR})?",
        # Alone, "may" and "march" are more often verbs.
        rf"(?:\b(?:in|of|last|early|late|during) |\b(?=[a-z]{{3,9}}[.,]? \d)){_MONTH}"
        rf"(?: {_DAY})?(?:,? ?{_YEAR})?",
    )
]
_RELATIVE = re.compile(
    r"(?P<day>yesterday|어제)|(?P<week>last week|지난 ?주|저번 ?주)|last month|지난 ?달|저번 ?달",
    re.IGNORECASE,
)


class Period(NamedTuple):
    """From `first` through `last`; in any year when `yearly`."""

    first: date
    last: date
    yearly: bool = False

    def covers(self, day: date) -> bool:
        if self.yearly:
            day = day.replace(year=self.first.year)
        # A day early for time zones; a week late, as people tell of things afterwards.
        return (self.first - day).days <= 1 and (day - self.last).days <= 7


def named_period(question: str, today: date) -> Period | None:
    for pattern in _DATES:
        if named := pattern.search(question):
            return _dated(named["year"], named["month"], named["day"])
    if not (named := _RELATIVE.search(question)):
        return None
    if named["day"]:
        return Period(today - timedelta(1), today - timedelta(1))
    if named["week"]:
        sunday = today - timedelta(today.weekday() + 1)
        return Period(sunday - timedelta(6), sunday)
    last = today - timedelta(today.day)
    return Period(last.replace(day=1), last)


def _dated(year: str | None, month: str, day: str | None) -> Period | None:
    try:
        number = int(month) if month.isdigit() else _MONTHS.index(month[:3].lower()) + 1
        first = date(int(year or 2000), number, int(day or 1))  # 2000 has every day of any year
    except ValueError:
        return None
    return Period(first, first if day else first + timedelta(30), yearly=year is None)
