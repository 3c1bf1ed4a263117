"""The cost of many requests at once, which pricing one by one would take minutes to find."""

from typing import NamedTuple

from kernel.events import Usage
from kernel.prices import PriceList

from .tables import DAY, time_of

# A price changes with the date and, for off-peak rates, on the half hour.
HALF_HOUR = DAY // 48
_MILLION = 1_000_000


class _Rates(NamedTuple):
    """US dollars for a request, and for one token of each kind. `output` may be unknown."""

    request: float
    input: float
    cached: float
    cache_write: float
    cache_write_1h: float
    output: float | None
    reasoning: float


class Sums:
    """Prices requests that went to one model in one half hour. None is unknown."""

    def __init__(self, prices: PriceList) -> None:
        self._prices = prices
        self._rates: dict[tuple[object, ...], _Rates | None] = {}

    def equal(self, model: str | None, half_hour: int, requests: int, each: Usage) -> float | None:
        cost = self._prices.cost(model, each, time_of(half_hour * HALF_HOUR))
        return cost and cost * requests

    def summed(
        self,
        model: str | None,
        half_hour: int,
        tier: str | None,
        above: int,
        requests: int,
        used: Usage,
    ) -> float | None:
        """Of requests that together `used` these tokens, each with an input `above` that size."""
        key = model, half_hour, tier, above
        if key not in self._rates:
            listed = self._prices.rates(model, tier, time_of(half_hour * HALF_HOUR))
            same = model, repr(listed), tier, above
            if same not in self._rates:
                self._rates[same] = self._measure(*key)
            self._rates[key] = self._rates[same]
        if (rates := self._rates[key]) is None or (used.output and rates.output is None):
            return None
        return (
            rates.request * requests
            + rates.input * (used.input - used.cached - used.cache_write)
            + rates.cached * used.cached
            + rates.cache_write * max(0, used.cache_write - used.cache_write_1h)
            + rates.cache_write_1h * used.cache_write_1h
            + (rates.output or 0) * (used.output - used.reasoning)
            + rates.reasoning * used.reasoning
        )

    def _measure(
        self, model: str | None, half_hour: int, tier: str | None, above: int
    ) -> _Rates | None:
        size = above + 1

        def more(base: float, per: int, input: int, output: int = 0, **parts: int) -> float | None:
            used = Usage(input, output, **parts, inner=(), tier=tier, units=None, partial=False)
            cost = self.equal(model, half_hour, 1, used)
            return None if cost is None else (cost - base) / per

        if (request := more(0, 1, 0)) is None:
            return None
        plain = more(0, 1, size) or 0
        return _Rates(
            request,
            (plain - request) / size,
            more(request, size, size, cached=size) or 0,
            more(request, size, size, cache_write=size) or 0,
            more(request, size, size, cache_write=size, cache_write_1h=size) or 0,
            more(plain, _MILLION, size, _MILLION),
            more(plain, _MILLION, size, _MILLION, reasoning=_MILLION) or 0,
        )
