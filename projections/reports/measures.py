"""Whether two sets of runs differ by more than chance explains."""

from collections.abc import Iterable
from math import erfc, isclose, sqrt
from typing import Self

from msgspec import Struct

# How often equal versions may be said to differ, in any of the things that one report tests.
_FALSE_ALARMS = 0.01
_FEWEST_RUNS = 5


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
