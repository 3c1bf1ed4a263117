"""Scores, summed up by name."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from statistics import fmean

from msgspec import Struct
from sqlalchemy import select

from . import tables
from .filters import Scores
from .runs import scores_of
from .scope import ReportScope


class Rating(Struct, frozen=True):
    """Of the `runs` that have a score: the `mean` of its numbers, and how often each word came."""

    runs: int
    mean: float | None
    words: dict[str, int]


def summed(runs: Iterable[Scores]) -> dict[str, Rating]:
    given: defaultdict[str, list[float | str]] = defaultdict(list)
    for scores in runs:
        for name, value in scores.items():
            given[name].append(value)
    return {name: _rating(given[name]) for name in sorted(given)}


def ratings(scope: ReportScope) -> dict[str, Rating]:
    """Of the runs that began in the period."""
    chosen = select(tables.runs).where(*scope.covers(tables.runs)).subquery()
    return summed(scope.answer(lambda connection: scores_of(connection, chosen)).values())


def _rating(values: list[float | str]) -> Rating:
    numbers = [value for value in values if not isinstance(value, str)]
    words = Counter(sorted(value for value in values if isinstance(value, str)))
    return Rating(len(values), fmean(numbers) if numbers else None, dict(words.most_common()))
