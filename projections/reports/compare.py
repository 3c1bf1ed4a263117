"""The report `compare`: versions side by side, and what differs by more than chance."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cache
from itertools import accumulate, pairwise
from math import log
from typing import Any, Literal, TypeAlias, Unpack

from msgspec import Struct, field
from msgspec.structs import replace
from sqlalchemy import Connection, Table, func, select

from kernel.prices import PriceList

from ..stored import unescape
from ..wording import cost, duration, percent
from . import tables
from .filters import Filters, Kind, Scores, check_by
from .measures import Latency, Rate, Rating, differ, latency, ratings
from .scope import ReportScope, Source
from .tables import Run
from .usage import UsageRow, dollars, usage_in

# More than this do not fit side by side.
MOST_VERSIONS = 8
_DIFFERENCES = 10
_MUCH_SMALLER = 5
_INSTANT = 1e-6
# Whether more is better. For calls and scores only the reader knows.
_MORE_IS_BETTER = {
    "completed": True,
    **dict.fromkeys(("failed", "tool_error_rate", "tokens", "cost"), False),
    **dict.fromkeys(("model_time", "tool_time"), False),
}

Verdict: TypeAlias = Literal["better", "worse", "higher", "lower", "changed"]
# A figure as text, with a verdict if it differs from the version before by more than chance.
Cell: TypeAlias = tuple[str, Verdict | None]
# A failure's kind, tool and pattern, by the number of its cause.
_Causes: TypeAlias = dict[int, tuple[Kind, str | None, str]]


class Version(Struct, kw_only=True):
    """The runs with one `value`, which is None for those that have none.

    `failed` includes `hung_up`. Calls, tokens and costs are totals, as in `usage`. The times are
    those of one call. `differs` names the measures in which it is further from the version
    `before` it than chance explains: `completed`, `failed`, `tool_error_rate`, `tool_calls`,
    `tokens`, `cost`, `model_time`, `tool_time` or `score:NAME`. `verdicts` says of each which way.
    """

    value: str | None
    runs: int
    completed: int
    failed: int
    hung_up: int
    unfinished: int
    tool_calls: int
    tool_errors: int
    tool_error_rate: float | None
    input: int
    output: int
    cost: float | None
    known_cost: float | None
    model_time: Latency | None
    tool_time: Latency | None
    scores: dict[str, Rating]
    before: str | None = None
    differs: list[str] = []
    verdicts: dict[str, Verdict] = {}


class Difference(Struct, frozen=True):
    """A failure's `rate` in the version `value`, and in the one `before`, as shares of their runs.

    That is `runs` and `runs_before` of them. Unless it is `supported`, there are too few runs to
    tell it from chance.
    """

    kind: Kind
    tool: str | None
    pattern: str
    value: str | None
    rate: float
    before: str | None
    rate_before: float
    supported: bool
    runs: int = 0
    runs_before: int = 0

    @property
    def verdict(self) -> Verdict:
        return "worse" if self.rate > self.rate_before else "better"


class Comparison(Struct, frozen=True):
    """Iterating gives the `rows`, in the order in which the versions first ran.

    `differences` has every supported one, the largest first, and then others up to ten in all.
    """

    by: str
    rows: list[Version]
    differences: list[Difference]

    def __iter__(self) -> Iterator[Version]:
        return iter(self.rows)


class Sample(Struct, gc=False):
    """One run, with all that happened in it, after the end of the period too."""

    run: Run
    scores: Scores
    used: UsageRow = field(default_factory=UsageRow)
    models: set[str] = set()
    model_times: list[float] = []
    tool_times: list[float] = []
    causes: set[int] = set()

    @property
    def is_unpriced(self) -> bool:
        return self.used.cost is None and bool(self.models or self.used.input or self.used.output)


class _Side(Struct):
    """`rates` are by measure and, for a score that is a word, that word."""

    row: Version
    rates: dict[tuple[str, str], Rate]
    causes: Counter[int]


def compare(source: Source, *, by: str = "model", **filters: Unpack[Filters]) -> Comparison:
    """Set the runs that began in a period side by side, by `tag:NAME`, `model` or `day`.

    Each version is tested against the one before it. Equal versions are said to differ in
    anything in about one comparison of a hundred at most.
    """
    scope = ReportScope.of(source, **filters)
    found, causes = versions(scope, by)
    sides = [_side(value, its) for value, its in found.items()]
    named = [side for side in sides if side.row.value is not None]
    # Where only one version has the tag, the runs without it are presumably the old one.
    tested = sides if len(named) == 1 and by != "model" else named
    pairs = list(_pairs(tested))
    questions = sum(len(old.rates | new.rates) + len(old.causes | new.causes) for old, new in pairs)
    differences: list[Difference] = []
    for old, new in pairs:
        new.row.before, new.row.verdicts = old.row.value, dict(_verdicts(old, new, questions))
        new.row.differs = list(new.row.verdicts)
        differences += _failures(old, new, causes, questions)
    differences.sort(key=lambda d: (not d.supported, -abs(d.rate - d.rate_before), d.pattern))
    listed = max(_DIFFERENCES, sum(difference.supported for difference in differences))
    return Comparison(by, [side.row for side in sides], differences[:listed])


def ways_to_compare(scope: ReportScope) -> list[str]:
    """Each `by`, the most telling first. A tag is one unless every run has the same value."""
    runs, found = scope.tag_counts()
    varying = [name for name, values in found.items() if max(values.values()) < runs]
    varying.sort(key=lambda name: (-found[name].total(), name))
    # A tag with a new value for almost every run hardly names a version.
    ids = {n for n in varying if len(found[n]) > max(MOST_VERSIONS, found[n].total() / 2)}
    tags = [f"tag:{name}" for name in varying if name not in ids]
    return [*tags, "model", "day", *(f"tag:{name}" for name in varying if name in ids)]


def versions(scope: ReportScope, by: str) -> tuple[dict[str | None, list[Sample]], _Causes]:
    """The runs of each version, in the order in which those first ran. None comes first."""
    check_by(by)
    samples, causes = scope.answer(lambda connection: _samples(connection, scope))
    found: dict[str | None, list[Sample]] = defaultdict(list, {None: []})
    tags = cache(tables.shown_labels)
    for sample in samples:
        if by == "day":
            found[scope.day(sample.run.at).isoformat()].append(sample)
        elif by == "model":
            found[unescape(" + ".join(sorted(sample.models))) or None].append(sample)
        else:
            found[tags(sample.run.tags).get(by.removeprefix("tag:"))].append(sample)
    return {value: its for value, its in found.items() if its}, causes


def _samples(connection: Connection, scope: ReportScope) -> tuple[list[Sample], _Causes]:
    """The runs that began in the period, oldest first."""
    c, session, scores = tables.runs.c, tables.sessions.c, cache(tables.shown_labels)
    runs = (Run(*row) for row in connection.execute(scope.begun().order_by(c.at, c.position)))
    found = {(run.session, run.run): Sample(run, scores(run.scores)) for run in runs}
    causes: _Causes = {}
    if not found:
        return [], causes
    if scope.until is not None:
        end = select(func.max(session.last_at)).where(session.session.in_(scope.begun(c.session)))
        scope = replace(scope, until=connection.execute(end).scalar_one() + 1)

    def rows(table: Table, names: str, *only: Any) -> Iterator[tuple[Any, ...]]:
        """Some columns of the table's rows in order, each after the sample of its run."""
        wanted = scope.select(table, *table.c["session", "run", *names.split()]).where(*only)
        for id, run, *values in connection.execute(wanted.order_by(table.c.at, table.c.position)):
            if sample := found.get((id, run)):
                yield sample, *values

    for used in usage_in(connection, scope, "run", PriceList()):
        if sample := found.get((used.session or "", used.run or 0)):
            sample.used = used
    for sample, model, took in rows(tables.replies, "model duration", tables.replies.c.part == 0):
        if model:
            sample.models.add(model)
        if took is not None:
            sample.model_times.append(took)
    for sample, took in rows(tables.calls, "duration", tables.calls.c.duration.is_not(None)):
        sample.tool_times.append(took)
    for sample, cause, kind, tool, pattern in rows(tables.failures, "cause kind tool pattern"):
        sample.causes.add(cause)
        causes[cause] = kind, tool and unescape(tool), unescape(pattern)
    return list(found.values()), causes


def _pairs(sides: list[_Side]) -> Iterator[tuple[_Side, _Side]]:
    """Each after the last that is not much smaller, so that a small trial between hides nothing."""
    largest = list(accumulate((side.row.runs for side in sides), max))
    for at, new in enumerate(sides[1:]):
        enough = min(new.row.runs, largest[at]) / _MUCH_SMALLER
        earlier = (sides[before] for before in range(at, -1, -1))
        yield next(old for old in earlier if old.row.runs >= enough), new


def _side(value: str | None, found: list[Sample]) -> _Side:
    row = _version(value, found)
    rates = {
        "completed": Rate.share(row.completed, row.runs),
        "failed": Rate.share(row.failed - row.hung_up, row.runs),
        "tool_error_rate": Rate.of((s.run.tool_errors, s.run.tool_calls) for s in found),
        "tool_calls": Rate.of((s.run.tool_calls, 1) for s in found),
        "tokens": Rate.of((s.used.input + s.used.output, 1) for s in found),
        "cost": Rate.of((s.used.cost or 0, 1) for s in found if row.cost is not None),
        "model_time": Rate.of(_typical(s.model_times) for s in found),
        "tool_time": Rate.of(_typical(s.tool_times) for s in found),
    }
    keyed = {(measure, ""): rate for measure, rate in rates.items()}
    for name, rating in row.scores.items():
        values = (s.scores.get(name, "") for s in found)
        keyed[f"score:{name}", ""] = Rate.of((v, 1) for v in values if not isinstance(v, str))
        for word, count in rating.words.items():
            keyed[f"score:{name}", word] = Rate.share(count, rating.runs)
    return _Side(row, keyed, Counter(cause for sample in found for cause in sample.causes))


def _version(value: str | None, found: list[Sample]) -> Version:
    runs = [sample.run for sample in found]
    outcomes = Counter(outcome for run in runs for outcome in run.outcomes)
    calls, errors = sum(run.tool_calls for run in runs), sum(run.tool_errors for run in runs)
    costs = [s.used.known_cost for s in found if s.used.known_cost is not None]
    known = dollars(sum(costs)) if costs else None
    return Version(
        value=value,
        runs=len(runs),
        completed=outcomes["completed"],
        failed=outcomes["failed"],
        hung_up=outcomes["hung_up"],
        unfinished=outcomes["unfinished"],
        tool_calls=calls,
        tool_errors=errors,
        # An imported result may have no call.
        tool_error_rate=errors / max(calls, errors) if calls or errors else None,
        input=sum(sample.used.input for sample in found),
        output=sum(sample.used.output for sample in found),
        cost=None if any(sample.is_unpriced for sample in found) else known,
        known_cost=known,
        model_time=latency(took for sample in found for took in sample.model_times),
        tool_time=latency(took for sample in found for took in sample.tool_times),
        scores=ratings(sample.scores for sample in found),
    )


def _typical(times: list[float]) -> tuple[float, int]:
    """Logarithms, so that a few calls that hang do not hide a change in all the others."""
    return sum([log(max(took, _INSTANT)) for took in times]), len(times)


def _verdicts(old: _Side, new: _Side, questions: int) -> Iterator[tuple[str, Verdict]]:
    def rate(side: _Side, key: tuple[str, str]) -> Rate:
        rating = side.row.scores.get(key[0].removeprefix("score:"))
        return side.rates.get(key) or Rate.share(0, rating.runs if rating else 0)

    for key in old.rates | new.rates:
        (measure, word), was, now = key, rate(old, key), rate(new, key)
        if not differ(was, now, questions):
            continue
        rose = now.exceeds(was)
        if measure in _MORE_IS_BETTER:
            yield measure, "better" if rose == _MORE_IS_BETTER[measure] else "worse"
        else:
            yield measure, "changed" if word else "higher" if rose else "lower"


def _failures(old: _Side, new: _Side, causes: _Causes, questions: int) -> Iterator[Difference]:
    for cause in sorted(old.causes | new.causes):
        was, now = (Rate.share(side.causes[cause], side.row.runs) for side in (old, new))
        if was.value != now.value:
            yield Difference(
                *causes[cause],
                value=new.row.value,
                rate=now.amount / now.base,
                before=old.row.value,
                rate_before=was.amount / was.base,
                supported=differ(was, now, questions),
                runs=new.causes[cause],
                runs_before=old.causes[cause],
            )


def lines(rows: list[Version]) -> Iterator[tuple[str, list[Cell]]]:
    """A table for the command and the pages: each figure that any version has, as text."""
    if any(new.before not in (None, old.value) for old, new in pairwise(rows)):
        yield "set against", [(row.before or "–", None) for row in rows]
    scores = sorted({name for row in rows for name in row.scores})
    for line in zip(*(_figures(row, scores) for row in rows), strict=True):
        if any(text for _, text, _ in line):
            yield line[0][0], [(text or "–", verdict) for _, text, verdict in line]


def _figures(row: Version, scores: list[str]) -> Iterator[tuple[str, str | None, Verdict | None]]:
    """A version's column: for each line its label, its text if it has any, and its verdict."""
    runs, tokens, verdict = row.runs, row.input + row.output, row.verdicts.get

    def share(count: int) -> str | None:
        return percent(count / runs) if count else None

    yield "runs", f"{runs:,}", None
    yield "completed", percent(row.completed / runs), verdict("completed")
    yield "failed", share(row.failed - row.hung_up), verdict("failed")
    yield "client hung up", share(row.hung_up), None
    yield "unfinished", share(row.unfinished), None
    errors = None if row.tool_error_rate is None else percent(row.tool_error_rate)
    yield "tool error rate", errors, verdict("tool_error_rate")
    yield "tool calls a run", f"{row.tool_calls / runs:,.2f}", verdict("tool_calls")
    yield "tokens a run", f"{tokens / runs:,.0f}" if tokens else None, verdict("tokens")
    each = cost(row.known_cost and row.known_cost / runs, complete=row.cost is not None)
    yield "cost a run", each if tokens or row.known_cost is not None else None, verdict("cost")
    for what, took in ("model", row.model_time), ("tool", row.tool_time):
        yield (
            f"{what} time, median",
            duration(took.median) if took else None,
            verdict(f"{what}_time"),
        )
        yield f"{what} time, 95th", duration(took.p95) if took else None, None
    for name in scores:
        given = row.scores.get(name)
        text = f"{given} ({given.runs:,} rated)" if given else None
        yield f"score {name}", text, verdict(f"score:{name}")
