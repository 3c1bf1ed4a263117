"""Runs and failures by day, and how long tools take: the figures behind the page's charts."""

from array import array
from collections import Counter, defaultdict
from datetime import date
from math import ceil
from statistics import median

from msgspec import Struct
from sqlalchemy import Connection, func, literal_column, select

from ..stored import unescape
from . import tables
from .scope import Scope


class Day(Struct, frozen=True):
    """The runs that began on a day, by outcome, and that day's failures of every kind."""

    day: date
    completed: int
    failed: int
    unfinished: int
    failures: int


class Latency(Struct, frozen=True):
    """The seconds that a tool took, over the calls that were `timed`."""

    timed: int
    median: float
    p95: float


def days(scope: Scope) -> list[Day]:
    """In order, without the days on which nothing happened."""
    runs, failures = tables.runs, tables.failures
    outcomes = select(scope.within_a_day(runs.c.at).label("key"), runs.c.status, func.count())
    outcomes = outcomes.where(runs.c.shared == 0, *scope.covers(runs))
    faults = select(scope.within_a_day(failures.c.at).label("key"), func.count())
    faults = faults.where(*scope.covers(failures))

    def ask(connection: Connection) -> list[Day]:
        counts: defaultdict[date, Counter[str]] = defaultdict(Counter)
        key = literal_column("key", runs.c.at.type)
        for at, status, count in connection.execute(outcomes.group_by(key, runs.c.status)):
            counts[scope.day(at)][status] += count
        for at, count in connection.execute(faults.group_by(key)):
            counts[scope.day(at)]["failures"] += count
        return [
            Day(day, n["completed"], n["failed"], n["unfinished"], n["failures"])
            for day, n in sorted(counts.items())
        ]

    return scope.answer(ask)


def latencies(scope: Scope) -> dict[str, Latency]:
    """By tool. A tool none of whose results has a duration is left out."""
    c = tables.calls.c
    timed = select(c.tool, c.duration).where(c.duration.is_not(None), *scope.covers(tables.calls))

    def ask(connection: Connection) -> dict[str, Latency]:
        durations: defaultdict[str, array[float]] = defaultdict(lambda: array("d"))
        for tool, duration in connection.execute(timed):
            durations[tool].append(duration)
        return {unescape(tool): _latency(sorted(found)) for tool, found in durations.items()}

    return scope.answer(ask)


def _latency(ordered: list[float]) -> Latency:
    return Latency(len(ordered), median(ordered), ordered[ceil(len(ordered) * 0.95) - 1])
