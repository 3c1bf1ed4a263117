"""What a reply cost, by genai-prices' list or the user's own prices. Nothing uses the network."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from datetime import datetime
from decimal import Decimal
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from msgspec.structs import replace

from .errors import InvalidInput, missing_extra
from .events import Reply, Usage

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, ModelPrice

OwnPrices: TypeAlias = Mapping[str, Mapping[str, Any]] | str | os.PathLike[str]

# Each count of a `Usage`, with its name in genai-prices.
COUNTS = {
    "input": "input_tokens",
    "output": "output_tokens",
    "cached": "cache_read_tokens",
    "reasoning": "output_reasoning_tokens",
    "cache_write": "cache_write_tokens",
    "cache_write_1h": "cache_write_1h_tokens",
}
# genai-prices will not assume that none of the cached tokens were media.
_NO_CACHED_MEDIA = {f"cache_{kind}_read_tokens": 0 for kind in ("audio", "image", "video")}
# What marks one build of a model's weights: Ollama's default tag, a size, or a quantisation.
_BUILD = re.compile(r":latest$|(?<![a-z\d.])\d+(?:\.\d+)?b\b|\b(?:gguf|awq|gptq|mlx|q\d_)")
_EXAMPLE = '{"our-model": {"input_mtok": 0.5, "output_mtok": 2}}'


def price(reply: Reply, at: datetime, prices: "PriceList") -> float | None:
    """US dollars for a reply that came `at` that time, or None if any part of that is unknown."""
    if reply.usage is None:
        return None
    costs = [prices.cost(model, used, at) for model, used in requests(reply.model, reply.usage)]
    return None if None in costs else sum(filter(None, costs), 0.0)


def requests(model: str | None, usage: Usage) -> Iterator[tuple[str | None, Usage]]:
    """The request itself and then its inner ones, each with only its own tokens."""
    own: dict[str, Any] = {
        name: max(0, getattr(usage, name) - sum(getattr(used, name) for _, used in usage.inner))
        for name in COUNTS
    }
    yield model, replace(usage, **own, inner=())
    for name, used in usage.inner:
        yield name or model, replace(used, tier=used.tier or usage.tier)


class PriceList:
    """The listed prices, behind the user's `own`: by default the file that $KERNEL_PRICES names.

    Without the `prices` extra it is empty.
    """

    def __init__(self, own: OwnPrices | None = None) -> None:
        own = os.environ.get("KERNEL_PRICES") or None if own is None else own
        self._own = {} if own is None else _own_models(own)
        self._models: dict[str, ModelInfo | None] = {}

    def cost(self, model: str | None, used: Usage, at: datetime) -> float | None:
        """US dollars for one request, or None if that is unknown."""
        if model and model.endswith(":free"):
            return 0.0
        rates = self.rates(model, used.tier, at)
        if rates is None or used.partial or not _covers(rates, used):
            return None
        counts = {theirs: getattr(used, ours) for ours, theirs in COUNTS.items()}
        try:
            found = rates.calc_price(_NO_CACHED_MEDIA | counts | (used.units or {}))
        except ValueError:  # The counts contradict each other.
            return None
        return float(found["total_price"])

    def rates(self, model: str | None, tier: str | None, at: datetime) -> "ModelPrice | None":
        if not model or (info := self._model(model)) is None:
            return None
        if tier is None:
            return info.get_prices(at)
        # Providers' three names for it. A tier that is not listed would get the standard rates.
        context = dict.fromkeys(("service_tier", "processing", "speed"), tier)
        is_listed = any(
            variant.when.items() <= context.items()
            and (variant.constraint is None or variant.constraint.active(at))
            for variant in info.price_variants or ()
        )
        return info.get_prices(at, context) if is_listed else None

    def thresholds(self, model: str) -> set[int]:
        """The sizes of input above which a request to `model` is charged at other rates."""
        if (info := self._model(model)) is None:
            return set()
        dated: list[Any] = info.prices if isinstance(info.prices, list) else [info]
        return {
            tier.start
            for entry in (*dated, *(info.price_variants or ()))
            for rate in vars(entry.prices).values()
            for tier in getattr(rate, "tiers", ())
        }

    def _model(self, model: str) -> "ModelInfo | None":
        if model not in self._models:
            listed = _listed(model)
            # A price for "gpt-4o" is also one for "gpt-4o-2024-08-06", which the list calls that.
            names = [name.lower() for name in (model, listed.id if listed else model)]
            exact = (self._own[name] for name in names if name in self._own)
            alike = (info for name, info in self._own.items() if fnmatchcase(names[0], name))
            self._models[model] = next(exact, None) or next(alike, listed)
        return self._models[model]


def _covers(rates: "ModelPrice", used: Usage) -> bool:
    """Whether all that was used has a rate, since genai-prices takes the rest to be free."""
    needed = [f"{unit}_kcount" for unit in used.units or () if not unit.endswith("_tokens")]
    if rates.requests_kcount is None:
        needed += ["input_mtok", "output_mtok"] if used.output else ["input_mtok"]
    return all(vars(rates).get(key) is not None for key in needed)


def _listed(model: str) -> "ModelInfo | None":
    try:
        import genai_prices
    except ImportError:
        return None
    # Frameworks and gateways write "openai:gpt-4o", "openai/gpt-4o" or "models/gemini-...".
    provider, _, bare = model.replace(":", "/", 1).partition("/")
    for name, provider_id in (model.removeprefix("models/"), None), (bare, provider):
        try:
            usage = genai_prices.Usage(input_tokens=0)
            info = genai_prices.calc_price(usage, name, provider_id=provider_id).model
        except LookupError:
            continue
        # The list matches by prefix, so it takes a local "deepseek-r1:8b" for the hosted model.
        if provider_id or all(mark in info.id.lower() for mark in _BUILD.findall(name.lower())):
            return info
    return None


def _own_models(own: OwnPrices) -> "dict[str, ModelInfo]":
    try:
        from genai_prices.types import ClauseEquals, ModelInfo, PriceVariant
    except ImportError:
        raise missing_extra("prices", "A price of your own") from None
    table, where, models = own, "prices", {}
    if isinstance(own, str | os.PathLike):
        try:
            table, where = json.loads(Path(own).read_bytes()), os.fspath(own)
        except (OSError, ValueError) as error:
            raise InvalidInput(
                f"The prices in {own} cannot be read: {error}. Name a JSON file like {_EXAMPLE}."
            ) from None
    if not isinstance(table, Mapping) or not all(isinstance(v, Mapping) for v in table.values()):
        raise InvalidInput(f"{where} must give each model its rates, as in {_EXAMPLE}.")
    for name, entry in table.items():
        rates = dict(entry)
        try:
            variants = [
                PriceVariant(dict(variant["when"]), _rates(variant["prices"]))
                for variant in rates.pop("price_variants", ())
            ]
            models[name.lower()] = ModelInfo(
                name, ClauseEquals(name), prices=_rates(rates), price_variants=variants
            )
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else error
            raise InvalidInput(f"{where}: {name}: {cause}. Correct it, as in {_EXAMPLE}.") from None
    return models


def _rates(given: Mapping[str, Any]) -> "ModelPrice":
    from genai_prices.types import ModelPrice, Tier, TieredPrices

    def amount(value: Any) -> Decimal:
        if type(value) not in (int, float, Decimal):
            raise ValueError(f"{value!r:.40} is not a number")
        return Decimal(str(value))

    def rate(key: str, value: Any) -> Decimal | TieredPrices:
        if not hasattr(ModelPrice(), key):
            raise ValueError(f"genai-prices has no rate called {key!r}")
        if not isinstance(value, Mapping):
            return amount(value)
        tiers = [Tier(tier["start"], amount(tier["price"])) for tier in value["tiers"]]
        return TieredPrices(amount(value["base"]), tiers)

    rates = ModelPrice(**{key: rate(key, value) for key, value in given.items()})
    rates.calc_price({})  # Raises for a negative rate, or one that needs another beside it.
    return rates
