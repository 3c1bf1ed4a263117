"""What tokens cost, by the price list that comes with genai-prices. Nothing goes to the network."""

import re
from datetime import datetime
from typing import NamedTuple

import genai_prices
from genai_prices.types import ModelInfo, ModelPrice, TieredPrices

from kernel.events import Usage

_MILLION = 1_000_000
# What marks one build of a model's weights: Ollama's default tag, a size, or a quantisation.
_BUILD = re.compile(r":latest$|(?<![a-z\d.])\d+(?:\.\d+)?b\b|\b(?:gguf|awq|gptq|mlx|q\d_)")


class _Rates(NamedTuple):
    """US dollars for a request, and for one token of each kind."""

    request: float
    input: float
    cached: float
    cache_write: float
    cache_write_1h: float
    output: float
    reasoning: float


class PriceList:
    """Prices sums of requests, which asking genai-prices about each would take minutes to do."""

    def __init__(self) -> None:
        self._models: dict[str, ModelInfo | None] = {}
        self._rates: dict[tuple[int, int], _Rates] = {}

    def tiers(self, model: str) -> set[int]:
        """The sizes of input above which a request to `model` is charged at other rates."""
        if (info := self._model(model)) is None:
            return set()
        lists = [p.prices for p in info.prices] if isinstance(info.prices, list) else [info.prices]
        return {
            tier.start
            for prices in lists
            for price in vars(prices).values()
            if isinstance(price, TieredPrices)
            for tier in price.tiers
        }

    def cost(self, model: str, at: datetime, tier: int, requests: int, used: Usage) -> float | None:
        """The cost of requests in the tier that starts above `tier`; None if unknown."""
        if model.endswith(":free"):
            return 0.0
        if (info := self._model(model)) is None:
            return None
        prices = info.get_prices(at)
        if (rates := self._rates.get((id(prices), tier))) is None:
            rates = self._rates[id(prices), tier] = self._measure(prices, tier + 1)
        if not any(rates):
            return None  # listed without a price, or charged by something other than tokens
        return (
            rates.request * requests
            + rates.input * max(0, used.input - used.cached - used.cache_write)
            + rates.cached * used.cached
            + rates.cache_write * max(0, used.cache_write - used.cache_write_1h)
            + rates.cache_write_1h * used.cache_write_1h
            + rates.output * max(0, used.output - used.reasoning)
            + rates.reasoning * used.reasoning
        )

    def _model(self, model: str) -> ModelInfo | None:
        if model not in self._models:
            self._models[model] = self._look_up(model)
        return self._models[model]

    def _look_up(self, model: str) -> ModelInfo | None:
        # Frameworks and gateways write "openai:gpt-4o", "openai/gpt-4o" or "models/gemini-...".
        provider, _, bare = model.replace(":", "/", 1).partition("/")
        for name, provider_id in (model.removeprefix("models/"), None), (bare, provider):
            try:
                usage = genai_prices.Usage(input_tokens=0)
                info = genai_prices.calc_price(usage, name, provider_id=provider_id).model
            except LookupError:
                continue
            # The list matches by prefix, so it takes a local "deepseek-r1:8b" for the hosted model.
            marks = _BUILD.findall(name.lower())
            if provider_id or all(mark in info.id.lower() for mark in marks):
                return info
        return None

    def _measure(self, prices: ModelPrice, size: int) -> _Rates:
        def price(**tokens: int) -> float:
            return float(prices.calc_price(genai_prices.Usage(**tokens))["total_price"])

        request = price(input_tokens=0)
        plain = price(input_tokens=size)
        written = {"input_tokens": size, "cache_write_tokens": size}
        output = {"input_tokens": size, "output_tokens": _MILLION}
        return _Rates(
            request,
            (plain - request) / size,
            (price(input_tokens=size, cache_read_tokens=size) - request) / size,
            (price(**written) - request) / size,
            (price(**written, cache_write_1h_tokens=size) - request) / size,
            (price(**output) - plain) / _MILLION,
            (price(**output, output_reasoning_tokens=_MILLION) - plain) / _MILLION,
        )
