"""What each run of a period used, how it failed, and which version it belongs to."""

from collections import Counter, defaultdict
from functools import cache
from typing import TypeAlias

from msgspec import Struct, field
from msgspec.structs import replace
from sqlalchemy import Connection, func, select

from kernel.prices import PriceList

from ..stored import unescape
from . import tables
from .filters import Kind
from .run_counts import scores_of, shown
from .scope import ReportScope
from .state import Run
from .token_usage import UsageRow, usage_in

# More than this do not fit side by side.
MOST_VERSIONS = 8

# A failure's kind, tool and pattern, by the number of its cause.
Causes: TypeAlias = dict[int, tuple[Kind, str | None, str]]


class Sample(Struct, gc=False):
    """One run, with all that happened in it, after the end of the period too."""

    run: Run
    used: UsageRow = field(default_factory=UsageRow)
    models: set[str] = set()
    model_times: list[float] = []
    tool_times: list[float] = []
    causes: set[int] = set()
    scores: dict[str, float | str] = {}

    @property
    def is_unpriced(self) -> bool:
        return self.used.cost is None and bool(self.models or self.used.input or self.used.output)


def samples(connection: Connection, scope: ReportScope) -> tuple[list[Sample], Causes]:
    """The runs that began in the period, oldest first."""
    runs, sessions = tables.runs, tables.sessions
    chosen = select(runs).where(runs.c.shared == 0, *scope.covers(runs))
    rows = connection.execute(chosen.order_by(runs.c.at, runs.c.position))
    found = {(row[0], row[1]): Sample(Run(*row)) for row in rows}
    causes: Causes = {}
    if not found:
        return [], causes
    for key, scores in scores_of(connection, chosen.subquery()).items():
        found[key].scores = scores
    if scope.until is not None:
        theirs = sessions.c.session.in_(select(chosen.subquery().c.session))
        end = connection.execute(select(func.max(sessions.c.last_at)).where(theirs)).scalar_one()
        scope = replace(scope, until=end + 1)

    for used in usage_in(connection, scope, "run", PriceList()):
        if sample := found.get((used.session, used.run)):
            sample.used = used
    c = tables.replies.c
    replies = select(c.session, c.run, c.model, c.duration).where(c.part == 0)
    replies = replies.where(*scope.covers(tables.replies))
    for session, run, model, took in connection.execute(replies):
        if sample := found.get((session, run)):
            if model:
                sample.models.add(model)
            if took is not None:
                sample.model_times.append(took)
    c = tables.calls.c
    timed = select(c.session, c.run, c.duration).where(c.duration.is_not(None))
    for session, run, took in connection.execute(timed.where(*scope.covers(tables.calls))):
        if sample := found.get((session, run)):
            sample.tool_times.append(took)
    c = tables.failures.c
    faults = select(c.session, c.run, c.cause, c.kind, c.tool, c.pattern)
    faults = faults.where(*scope.covers(tables.failures)).order_by(c.at, c.position)
    for session, run, cause, kind, tool, pattern in connection.execute(faults):
        if sample := found.get((session, run)):
            sample.causes.add(cause)
            causes[cause] = kind, tool and unescape(tool), unescape(pattern)
    return list(found.values()), causes


def by_version(found: list[Sample], scope: ReportScope, by: str) -> dict[str | None, list[Sample]]:
    """In the order in which they first ran, after the runs that have no version."""
    name = by.removeprefix("tag:")

    @cache
    def tag(lines: str) -> str | None:
        value = tables.tags_in(lines).get(name)
        return value and shown(name, value)

    def version(sample: Sample) -> str | None:
        if by == "day":
            return scope.day(sample.run.at).isoformat()
        if by == "model":
            return unescape(" + ".join(sorted(sample.models))) or None
        return tag(sample.run.tags)

    versions: defaultdict[str | None, list[Sample]] = defaultdict(list, {None: []})
    for sample in found:
        versions[version(sample)].append(sample)
    return {value: its for value, its in versions.items() if its}


def tag_counts(scope: ReportScope) -> tuple[int, dict[str, Counter[str]]]:
    """How many runs there are, and for each tag, how many have each of its values."""
    c = tables.runs.c
    counts = select(c.tags, func.count()).where(c.shared == 0, *scope.covers(tables.runs))
    total, found = 0, defaultdict[str, Counter[str]](Counter)
    for lines, count in scope.answer(lambda held: held.execute(counts.group_by(c.tags)).all()):
        total += count
        for name, value in tables.tags_in(lines).items():
            found[name][value] += count
    return total, found


def ways_to_compare(scope: ReportScope) -> list[str]:
    """Each `by`, the most telling first. A tag is one unless every run has the same value."""
    runs, found = tag_counts(scope)
    varying = [name for name, values in found.items() if max(values.values()) < runs]
    varying.sort(key=lambda name: (-found[name].total(), name))
    # A tag with a new value for almost every run hardly names a version.
    ids = {n for n in varying if len(found[n]) > max(MOST_VERSIONS, found[n].total() / 2)}
    versions = [f"tag:{name}" for name in varying if name not in ids]
    return [*versions, "model", "day", *(f"tag:{name}" for name in varying if name in ids)]
