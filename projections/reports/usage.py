"""Tokens, tool calls and cost.

The cost of many requests at once, which pricing one by one would take minutes to find.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from datetime import date
from functools import cache
from typing import Any, NamedTuple, TypeAlias

from msgspec import Struct, convert
from sqlalchemy import (
    ColumnElement,
    Connection,
    Select,
    Table,
    case,
    func,
    literal,
    literal_column,
    select,
)

from kernel.errors import InvalidInput
from kernel.events import Usage
from kernel.inputs import When, Zone
from kernel.prices import OwnPrices, PriceList

from ..stored import unescape
from . import tables
from .filters import Scores, Tags
from .runs import shown
from .scope import ReportScope, Source
from .tables import DAY, time_of

_Key: TypeAlias = tuple[Any, ...]

KEYS = {
    "run": ("session", "run"),
    "session": ("session",),
    "day": ("day",),
    "model": ("model",),
    "user": ("user",),
    "tag": ("tag",),
}


class UsageRow(Struct, kw_only=True):
    """What a run, session, day, model, user or value of a tag used. The other names are None.

    `largest_input` is that of one request. `cost` is in US dollars, and None unless every
    request has a price; `known_cost` is that of the ones that do, and None if none does.
    `model_time` and `tool_time` add up the seconds of the calls that were timed.
    """

    session: str | None = None
    run: int | None = None
    day: date | None = None
    model: str | None = None
    user: str | None = None
    tag: str | None = None
    replies: int = 0
    tool_calls: int = 0
    input: int = 0
    output: int = 0
    cached: int = 0
    reasoning: int = 0
    largest_input: int = 0
    cost: float | None = None
    known_cost: float | None = None
    model_time: float | None = None
    tool_time: float | None = None


MEASURES = UsageRow.__struct_fields__[len(KEYS) :]


class UsageReport(Struct, frozen=True):
    """Totals, as in `UsageRow`. Iterating gives the `rows`.

    `unpriced` names the models whose price is unknown. `unmetered` counts the replies that were
    recorded without their tokens, or with only some of them.
    """

    replies: int
    tool_calls: int
    input: int
    output: int
    cached: int
    reasoning: int
    cost: float | None
    known_cost: float | None
    unpriced: list[str]
    unmetered: int
    by: str
    rows: list[UsageRow]
    model_time: float | None = None
    tool_time: float | None = None

    def __iter__(self) -> Iterator[UsageRow]:
        return iter(self.rows)


def usage(
    source: Source,
    *,
    by: str = "model",
    since: When | None = None,
    until: When | None = None,
    user: str | None = None,
    tags: Tags | None = None,
    scores: Scores | None = None,
    tz: Zone | None = None,
    prices: OwnPrices | None = None,
) -> UsageReport:
    """Tokens, tool calls and cost by `run`, `session`, `day` (in `tz`), `model`, `user` or
    `tag:NAME`. A response counts once, however many sessions hold it.

    Runs and days are in order; otherwise the most tokens come first. Cost needs the `prices`
    extra, and is None where it is unknown. `prices` gives your own rates by model, or names a JSON
    file of them: by default $KERNEL_PRICES.
    """
    scope = ReportScope.of(source, since, until, user, tags, scores, tz).with_children()
    keys_of(by)
    known = PriceList(prices)
    return scope.answer(lambda connection: usage_in(connection, scope, by, known))


def dearest_first(rows: list[UsageRow]) -> list[UsageRow]:
    """By what is known of their cost, and then by tokens."""
    return sorted(rows, key=lambda row: (-(row.known_cost or 0), -row.input - row.output))


def keys_of(by: str) -> tuple[str, ...]:
    """The fields that name a row of the report."""
    kind, colon, name = str(by).partition(":")
    if kind not in KEYS or not (name if kind == "tag" else not colon):
        raise InvalidInput(f"by must be run, session, day, model, user or tag:NAME, not {by!r}.")
    return KEYS[kind]


def usage_in(connection: Connection, scope: ReportScope, by: str, prices: PriceList) -> UsageReport:
    key_of, width, priced = _key_reader(scope, by), len(keys_of(by)), Sums(prices)
    rows: defaultdict[_Key, UsageRow] = defaultdict(UsageRow)
    total, unmetered = UsageRow(), 0
    unpriced: set[str] = set()
    incomplete: set[_Key] = set()
    for found in connection.execute(_replies(connection, scope, by, prices)):
        key = key_of(found[:width])
        model, half_hour, above, tier, whole, *measures = found[width:]
        count, replies, metered, largest, took, *sums = measures
        counts: list[Any] = [int(tokens or 0) for tokens in sums]
        used, name, cost = Usage(*counts), model and unescape(model), None
        if whole:
            each = convert(json.loads(whole), Usage)
            cost = priced.equal(name, half_hour, count, each)
            metered = 0 if each.partial else metered
        elif metered:
            cost = priced.summed(name, half_hour, tier and unescape(tier), above, metered, used)
        if metered and cost is None:
            unpriced.add(name or "(unnamed)")
        # A reply with neither a model nor tokens is taken to be the program's own words.
        if (metered and cost is None) or ((model or whole) and metered < count):
            incomplete.add(key)
        unmetered += count - metered
        for row in rows[key], total:
            _add(row, replies, used, largest or 0, cost)
            row.model_time = _seconds(row.model_time, took)
    for *names, count, took in connection.execute(_calls(scope, by)):
        for row in rows[key_of(names)], total:
            row.tool_calls += count
            row.tool_time = _seconds(row.tool_time, took)
    for key, row in rows.items():
        for field, value in zip(keys_of(by), key, strict=True):
            setattr(row, field, value)
        row.known_cost = dollars(row.known_cost)
        row.cost = None if key in incomplete else row.known_cost
    known = dollars(total.known_cost)
    return UsageReport(
        *(total.replies, total.tool_calls, total.input, total.output, total.cached),
        *(total.reasoning, None if incomplete else known, known, sorted(unpriced), unmetered),
        *(by, _in_order(rows, by), total.model_time, total.tool_time),
    )


def _replies(
    connection: Connection, scope: ReportScope, by: str, prices: PriceList
) -> Select[*tuple[Any, ...]]:
    """Sums over replies that were charged at the same rates."""
    table, c = tables.replies, tables.replies.c
    models = connection.scalars(select(c.model).where(*scope.covers(table)).distinct())
    starts = {start for model in models if model for start in prices.thresholds(unescape(model))}
    steps = [(c.input > start, start) for start in sorted(starts, reverse=True)]
    above = case(*steps, else_=0) if steps else literal(0)
    sums = [func.sum(c[name]) for name in tables.TOKENS]
    replies = func.count(case((c.part == 0, 1)))
    measures: list[ColumnElement[Any]]
    measures = [func.count(), replies, func.count(c.input), func.max(c.input)]
    measures += [func.sum(c.duration), *sums]
    finer = [c.model, c.at // HALF_HOUR, above, c.tier, c.usage]
    return _grouped(table, scope, by, finer, measures).where(c.copy == 0)


def _calls(scope: ReportScope, by: str) -> Select[*tuple[Any, ...]]:
    c, reply = tables.calls.c, tables.replies.c
    copied = select(reply.copy).where(reply.at == c.reply_at, reply.position == c.reply)
    grouped = _grouped(tables.calls, scope, by, [], [func.count(), func.sum(c.duration)])
    return grouped.where(~copied.where(reply.copy == 1).exists())


def _grouped(
    table: Table,
    scope: ReportScope,
    by: str,
    finer: list[ColumnElement[Any]],
    measures: Sequence[ColumnElement[Any]],
) -> Select[*tuple[Any, ...]]:
    sessions, runs = tables.sessions.c, tables.runs.c
    user = select(sessions.user_id).where(sessions.session == table.c.session)
    tags = select(runs.tags).where(runs.session == table.c.session, runs.run == table.c.run)
    named = {"day": scope.within_a_day(table.c.at), **table.c}
    named |= {"user": user.scalar_subquery(), "tag": tags.scalar_subquery()}
    keys = [*(named[name] for name in keys_of(by)), *finer]
    labelled = [key.label(f"key{number}") for number, key in enumerate(keys)]
    grouped = select(*labelled, *measures).select_from(table).where(*scope.covers(table))
    return grouped.group_by(*(literal_column(key.name) for key in labelled))


def _key_reader(scope: ReportScope, by: str) -> Callable[[Sequence[Any]], _Key]:
    """From what the database grouped by to what names a row."""
    kind, _, name = by.partition(":")

    @cache
    def tag(lines: str | None) -> str | None:
        value = tables.tags_in(lines or "").get(name)
        return value and shown(name, value)

    readers: dict[str, Callable[[Any], Any]]
    readers = {"day": scope.day, "tag": tag, "model": lambda model: model and unescape(model)}
    return (lambda found: (readers[kind](found[0]),)) if kind in readers else tuple


def _add(row: UsageRow, replies: int, used: Usage, largest: int, cost: float | None) -> None:
    row.replies += replies
    row.input += used.input
    row.output += used.output
    row.cached += used.cached
    row.reasoning += used.reasoning
    row.largest_input = max(row.largest_input, largest)
    if cost is not None:
        row.known_cost = (row.known_cost or 0) + cost


def _seconds(so_far: float | None, more: float | None) -> float | None:
    return so_far if more is None else round((so_far or 0) + more, 6)


def dollars(amount: float | None) -> float | None:
    """Without the noise of adding floats, which would depend on their order."""
    return None if amount is None else round(amount, 9)


def _in_order(rows: dict[_Key, UsageRow], by: str) -> list[UsageRow]:
    if by in ("run", "day"):
        return [rows[key] for key in sorted(rows)]
    keys = sorted(rows, key=lambda key: (-rows[key].input - rows[key].output, key[0] or ""))
    return [rows[key] for key in keys]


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
