"""Runs and failures by day, and how long calls take: the figures behind the page's charts."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable
from datetime import date
from math import ceil
from statistics import median
from typing import Any

from msgspec import Struct
from sqlalchemy import Column, Connection, func, literal_column, select

from ..stored import unescape
from . import tables
from .scope import ReportScope


class Day(Struct, frozen=True):
    """The runs that began on a day, by outcome, and that day's failures of every kind."""

    day: date
    completed: int
    failed: int
    unfinished: int
    failures: int


class Latency(Struct, frozen=True):
    """The seconds that a tool or a model took, over the calls that were `timed`."""

    timed: int
    median: float
    p95: float


def days(scope: ReportScope) -> list[Day]:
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


def latencies(scope: ReportScope, by: Column[Any] = tables.calls.c.tool) -> dict[str, Latency]:
    """By tool, or by the model of replies. One none of whose calls was timed is left out."""
    took = by.table.c.duration
    timed = select(by, took).where(took.is_not(None), *scope.covers(by.table))

    def ask(connection: Connection) -> dict[str, Latency]:
        durations: defaultdict[str, array[float]] = defaultdict(lambda: array("d"))
        for name, duration in connection.execute(timed):
            durations[name or ""].append(duration)
        return {unescape(name): its for name, each in durations.items() if (its := latency(each))}

    return scope.answer(ask)


def latency(durations: Iterable[float]) -> Latency | None:
    if not (ordered := sorted(durations)):
        return None
    return Latency(len(ordered), median(ordered), ordered[ceil(len(ordered) * 0.95) - 1])
