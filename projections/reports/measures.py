"""Summing up many runs: times, scores, and whether two rates differ by more than chance."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from math import ceil, erfc, isclose, sqrt
from statistics import fmean, median
from typing import Self

from msgspec import Struct

from .filters import Scores

# How often equal versions may be said to differ, in any of the things that one report tests.
_FALSE_ALARMS = 0.01
_FEWEST_RUNS = 5
_WORDS_SHOWN = 3


class Latency(Struct, frozen=True):
    """The seconds that a tool or a model took, over the calls that were `timed`."""

    timed: int
    median: float
    p95: float


def latency(durations: Iterable[float]) -> Latency | None:
    if not (ordered := sorted(durations)):
        return None
    return Latency(len(ordered), median(ordered), ordered[ceil(len(ordered) * 0.95) - 1])


class Rating(Struct, frozen=True):
    """Of the `runs` that have a score: the `mean` of its numbers, and how often each word came."""

    runs: int
    mean: float | None
    words: dict[str, int]

    def __str__(self) -> str:
        commonest = list(self.words.items())[:_WORDS_SHOWN]
        parts = [] if self.mean is None else [f"{self.mean:,.2f}"]
        parts += [f"{word} {count / self.runs:.0%}" for word, count in commonest]
        return ", ".join(parts) + ", …" * (len(self.words) > _WORDS_SHOWN)


def ratings(runs: Iterable[Scores]) -> dict[str, Rating]:
    """The scores of some runs, by name."""
    given, found = defaultdict(list), {}
    for scores in runs:
        for name, value in scores.items():
            given[name].append(value)
    for name, values in sorted(given.items()):
        numbers = [value for value in values if not isinstance(value, str)]
        words = Counter(sorted(value for value in values if isinstance(value, str))).most_common()
        found[name] = Rating(len(values), fmean(numbers) if numbers else None, dict(words))
    return found


class Rate(Struct, frozen=True):
    """An `amount` for each unit of a `base`: errors for each call, or tokens for each run.

    Each run is one observation, since the calls of a run tend to fail together. The other fields
    are the sums over runs from which the scatter follows.
    """

    runs: int
    amount: float
    base: float
    amount_squared: float
    product: float
    base_squared: float

    @classmethod
    def of(cls, runs: Iterable[tuple[float, float]]) -> Self:
        """From each run's amount and base."""
        pairs = [(amount, base) for amount, base in runs if base]
        return cls(
            len(pairs),
            sum(amount for amount, _ in pairs),
            sum(base for _, base in pairs),
            sum(amount * amount for amount, _ in pairs),
            sum(amount * base for amount, base in pairs),
            sum(base * base for _, base in pairs),
        )

    @classmethod
    def share(cls, some: int, runs: int) -> Self:
        some = min(some, runs)
        return cls(runs, some, runs, some, some, runs)

    @property
    def value(self) -> float | None:
        return self.amount / self.base if self.base else None

    def exceeds(self, other: "Rate") -> bool:
        return (self.value or 0) > (other.value or 0)

    def scatter(self, around: float) -> float:
        """The sum of each run's squared distance from this rate."""
        return self.amount_squared - 2 * around * self.product + around**2 * self.base_squared


def differ(one: Rate, other: Rate, questions: int) -> bool:
    """A two-sided z-test, made stricter by the number of `questions` asked at once (Bonferroni)."""
    if min(one.runs, other.runs) < _FEWEST_RUNS:
        return False
    first, second = one.amount / one.base, other.amount / other.base
    if isclose(first, second, rel_tol=1e-6):
        return False
    both = (one.amount + other.amount) / (one.base + other.base)
    together = (one.scatter(both) + other.scatter(both)) / (one.base * other.base)
    apart = one.scatter(first) / one.base**2 + other.scatter(second) / other.base**2
    # With few runs on one side, either estimate of the variance alone can be far too small.
    variance = max(together, apart)
    chance = erfc(abs(first - second) / sqrt(2 * variance)) if variance > 0 else 1
    return chance < _FALSE_ALARMS / questions
