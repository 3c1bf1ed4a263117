"""Versions side by side, and what differs between them by more than chance."""

from collections import Counter
from collections.abc import Iterator
from itertools import accumulate
from math import log
from typing import Literal, TypeAlias

from msgspec import Struct

from kernel.inputs import When, Zone

from .evidence import Rate, differ
from .filters import Kind, Scores, Tags, check_by
from .ratings import Rating, summed
from .scope import ReportScope, Source
from .token_usage import dollars
from .trends import Latency, latency
from .versions import Causes, Sample, by_version, samples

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
