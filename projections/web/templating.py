"""Numbers, times and kinds of failure, as the page words them."""

from collections.abc import Callable, Sequence
from datetime import date, datetime, time, timedelta
from typing import Any

from .. import wording
from ..reports import compare as comparison_words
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


def month(at: date) -> str:
    return f"{_MONTHS[at.month - 1]} {at.year}"


def day(at: date) -> str:
    return f"{at.day} {month(at)}"


def short_day(at: date) -> str:
    return f"{at.day} {_MONTHS[at.month - 1]}"


def minute(at: datetime) -> str:
    return f"{day(at)}, {at:%H:%M}"


def period(
    since: datetime | None, until: datetime | None, active: Sequence[date], now: datetime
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


def brief(number: float) -> str:
    """Three figures at most, such as 12.4k."""
    rounded = float(f"{number:.3g}")
    for size, unit in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if rounded >= size:
            return f"{rounded / size:g}{unit}"
    return f"{rounded:g}"


def _cost(used: UsageRow | UsageReport) -> str:
    if used.known_cost is None:
        return "unknown"
    places = 4 if 0 < used.known_cost < 0.1 else 2
    return wording.cost(used.known_cost, complete=used.cost is not None, places=places)


FILTERS: dict[str, Callable[..., Any]] = {
    "brief": brief,
    "cost": _cost,
    "counted": wording.counted,
    "duration": wording.duration,
    "kind": _KINDS.__getitem__,
    "latest": comparison_words.latest,
    "lines": comparison_words.lines,
    "minute": minute,
    "number": "{:,}".format,
    "percent": lambda share: wording.percent(share).replace(".0%", "%"),
    "rating": comparison_words.rating,
    "version": comparison_words.name,
}
