"""Versions side by side, and what differs between them by more than chance.

What each run of a period used, how it failed, and which version it belongs to.

A comparison as a table of text, for the command and for the report page.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import cache
from itertools import accumulate, pairwise
from math import log
from typing import Literal, NamedTuple, TypeAlias

from msgspec import Struct, field
from msgspec.structs import replace
from sqlalchemy import Connection, func, select

from kernel.inputs import When, Zone
from kernel.prices import PriceList

from ..stored import unescape
from ..wording import cost, duration, percent
from . import tables
from .filters import Kind, Scores, Tags, check_by
from .measures import Rate, differ
from .ratings import Rating, summed
from .runs import scores_of, shown
from .scope import ReportScope, Source
from .state import Run
from .trends import Latency, latency
from .usage import UsageRow, dollars, usage_in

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


class Comparison(Struct, frozen=True):
    """Iterating gives the `rows`, in the order in which the versions first ran.

    `differences` has every supported one, the largest first, and then others up to ten in all.
    """

    by: str
    rows: list[Version]
    differences: list[Difference]

    def __iter__(self) -> Iterator[Version]:
        return iter(self.rows)


class _Side(Struct):
    """`rates` are by measure and, for a score that is a word, that word."""

    row: Version
    rates: dict[tuple[str, str], Rate]
    causes: Counter[int]


def compare(
    source: Source,
    *,
    by: str = "model",
    since: When | None = None,
    until: When | None = None,
    user: str | None = None,
    tags: Tags | None = None,
    scores: Scores | None = None,
    tz: Zone | None = None,
) -> Comparison:
    """Set the runs that began in a period side by side, by `tag:NAME`, `model` or `day`.

    Each version is tested against the one before it. Equal versions are said to differ in
    anything in about one comparison of a hundred at most.
    """
    scope = ReportScope.of(source, since, until, user, tags, scores, tz)
    check_by(by)
    found, causes = scope.answer(lambda connection: samples(connection, scope))
    sides = [_side(value, its) for value, its in by_version(found, scope, by).items()]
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
    outcomes = Counter(run.status for run in runs)
    calls, errors = sum(run.tool_calls for run in runs), sum(run.tool_errors for run in runs)
    costs = [s.used.known_cost for s in found if s.used.known_cost is not None]
    known = dollars(sum(costs)) if costs else None
    return Version(
        value=value,
        runs=len(runs),
        completed=outcomes["completed"],
        failed=outcomes["failed"],
        hung_up=sum(run.hung_up for run in runs if run.status == "failed"),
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
        scores=summed(sample.scores for sample in found),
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
        rose = now.amount / now.base > was.amount / was.base
        if measure in _MORE_IS_BETTER:
            yield measure, "better" if rose == _MORE_IS_BETTER[measure] else "worse"
        else:
            yield measure, "changed" if word else "higher" if rose else "lower"


def _failures(old: _Side, new: _Side, causes: Causes, questions: int) -> Iterator[Difference]:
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


_WORDS = 3


class Cell(NamedTuple):
    """It has a `verdict` if it differs from the version before by more than chance explains."""

    text: str
    verdict: Verdict | None = None


def latest(found: Comparison, most: int | None) -> Comparison:
    """The versions that began last, and the supported differences that came with them."""
    rows = found.rows[-(most or MOST_VERSIONS) :]
    values = {row.value for row in rows}
    theirs = [each for each in found.differences if each.supported and each.value in values]
    return Comparison(found.by, rows, theirs)


def name(value: str | None) -> str:
    return "(none)" if value is None else value


def rating(given: Rating) -> str:
    parts = [] if given.mean is None else [f"{given.mean:,.2f}"]
    parts += [f"{word} {count / given.runs:.0%}" for word, count in [*given.words.items()][:_WORDS]]
    return ", ".join(parts) + ", …" * (len(given.words) > _WORDS)


def lines(found: Comparison) -> Iterator[tuple[str, list[Cell]]]:
    """Each measure that any version has, with a cell for each version."""
    if any(new.before not in (None, old.value) for old, new in pairwise(found)):
        yield "set against", [Cell(row.before or "–") for row in found]
    for label, measure, word in _LINES:
        texts = [word(row) for row in found]
        if any(texts):
            cells = zip(texts, found, strict=True)
            yield label, [Cell(text or "–", row.verdicts.get(measure or "")) for text, row in cells]
    for score in sorted({score for row in found for score in row.scores}):
        yield f"score {score}", [_score(row, score) for row in found]


def _score(row: Version, score: str) -> Cell:
    given = row.scores.get(score)
    text = f"{rating(given)} ({given.runs:,} rated)" if given else "–"
    return Cell(text, row.verdicts.get(f"score:{score}"))


def _cost(row: Version) -> str | None:
    if row.known_cost is None:
        return "unknown" if row.input or row.output else None
    return cost(row.known_cost / row.runs, complete=row.cost is not None)


def _tokens(row: Version) -> str | None:
    return f"{total / row.runs:,.0f}" if (total := row.input + row.output) else None


def _time(took: Latency | None, tail: bool = False) -> str | None:
    return duration(took.p95 if tail else took.median) if took else None


def _share(count: int, row: Version) -> str | None:
    return percent(count / row.runs) if count else None


# The label, the measure that is tested, if one is, and the text.
_LINES: list[tuple[str, str | None, Callable[[Version], str | None]]] = [
    ("runs", None, lambda v: f"{v.runs:,}"),
    ("completed", "completed", lambda v: percent(v.completed / v.runs)),
    ("failed", "failed", lambda v: _share(v.failed - v.hung_up, v)),
    ("client hung up", None, lambda v: _share(v.hung_up, v)),
    ("unfinished", None, lambda v: _share(v.unfinished, v)),
    (
        "tool error rate",
        "tool_error_rate",
        lambda v: None if v.tool_error_rate is None else percent(v.tool_error_rate),
    ),
    ("tool calls a run", "tool_calls", lambda v: f"{v.tool_calls / v.runs:,.2f}"),
    ("tokens a run", "tokens", _tokens),
    ("cost a run", "cost", _cost),
    ("model time, median", "model_time", lambda v: _time(v.model_time)),
    ("model time, 95th", None, lambda v: _time(v.model_time, tail=True)),
    ("tool time, median", "tool_time", lambda v: _time(v.tool_time)),
    ("tool time, 95th", None, lambda v: _time(v.tool_time, tail=True)),
]
