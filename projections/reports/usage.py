"""The report `usage`: tokens, tool calls and cost."""

import json
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from datetime import date, datetime
from functools import cache
from typing import Any, NamedTuple, TypeAlias, Unpack

from msgspec import Struct, convert
from sqlalchemy import Column, Connection, Table, case, func, literal, literal_column, select

from kernel.errors import InvalidInput
from kernel.events import Usage
from kernel.prices import COUNTS, OwnPrices, PriceList

from ..stored import unescape
from . import tables
from .filters import Filters
from .measures import Latency, latency
from .scope import Query, ReportScope, Source

_Key: TypeAlias = tuple[Any, ...]

_KEYS = ("session", "run", "day", "model", "user", "tag")
# A price changes with the date and, for off-peak rates, on the half hour.
_HALF_HOUR = tables.DAY // 48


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


MEASURES = UsageRow.__struct_fields__[len(_KEYS) :]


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
    prices: OwnPrices | None = None,
    **filters: Unpack[Filters],
) -> UsageReport:
    """Tokens, tool calls and cost by `run`, `session`, `day` (in `tz`), `model`, `user` or
    `tag:NAME`. A response counts once, however many sessions hold it.

    Runs and days are in order; otherwise the most tokens come first. Cost needs the `prices`
    extra, and is None where it is unknown. `prices` gives your own rates by model, or names a JSON
    file of them: by default $KERNEL_PRICES.
    """
    scope = ReportScope.of(source, **filters).with_children()
    keys_of(by)
    known = PriceList(prices)
    return scope.answer(lambda connection: usage_in(connection, scope, by, known))


def latencies(scope: ReportScope, by: Column[Any] = tables.calls.c.tool) -> dict[str, Latency]:
    """By tool, or by the model of replies. One none of whose calls was timed is left out."""
    timed = scope.select(by.table, by, by.table.c.duration).where(by.table.c.duration.is_not(None))

    def ask(connection: Connection) -> dict[str, Latency]:
        durations: defaultdict[str, array[float]] = defaultdict(lambda: array("d"))
        for name, duration in connection.execute(timed):
            durations[name or ""].append(duration)
        return {unescape(name): its for name, each in durations.items() if (its := latency(each))}

    return scope.answer(ask)


def dearest_first(rows: list[UsageRow]) -> list[UsageRow]:
    """By what is known of their cost, and then by tokens."""
    return sorted(rows, key=lambda row: (-(row.known_cost or 0), -row.input - row.output))


def keys_of(by: str) -> tuple[str, ...]:
    """The fields that name a row of the report."""
    kind, colon, name = str(by).partition(":")
    if kind not in _KEYS or not (name if kind == "tag" else not colon):
        raise InvalidInput(f"by must be run, session, day, model, user or tag:NAME, not {by!r}.")
    return ("session", "run") if kind == "run" else (kind,)


def usage_in(connection: Connection, scope: ReportScope, by: str, prices: PriceList) -> UsageReport:
    fields, key_of, tariff_of = keys_of(by), _key_reader(scope, by), _tariffs(prices)
    rows, total, unmetered = defaultdict[_Key, UsageRow](UsageRow), UsageRow(), 0
    unpriced, incomplete = set[str](), set[_Key]()
    for found in connection.execute(_replies(connection, scope, by, prices)):
        key, (model, half_hour, above, tier, whole, *sums) = key_of(found), found[len(fields) :]
        count, replies, metered, largest, took, *counts = sums
        tokens: list[Any] = [int(each or 0) for each in counts]
        used, name, cost = Usage(*tokens), model and unescape(model), None
        if whole:
            each = convert(json.loads(whole), Usage)
            cost = prices.cost(name, each, tables.time_of(half_hour * _HALF_HOUR))
            cost, metered = cost and cost * count, 0 if each.partial else metered
        elif metered and (tariff := tariff_of(name, half_hour, unescape(tier) or None, above)):
            cost = tariff.cost(metered, used)
        if metered and cost is None:
            unpriced.add(name or "(unnamed)")
        # A reply with neither a model nor tokens is taken to be the program's own words.
        if (metered and cost is None) or ((model or whole) and metered < count):
            incomplete.add(key)
        unmetered += count - metered
        for row in rows[key], total:
            row.replies += replies
            row.input += used.input
            row.output += used.output
            row.cached += used.cached
            row.reasoning += used.reasoning
            row.largest_input = max(row.largest_input, largest or 0)
            row.known_cost = row.known_cost if cost is None else (row.known_cost or 0) + cost
            row.model_time = _seconds(row.model_time, took)
    for *names, count, took in connection.execute(_calls(scope, by)):
        for row in rows[key_of(names)], total:
            row.tool_calls += count
            row.tool_time = _seconds(row.tool_time, took)
    for key, row in rows.items():
        for field, value in zip(fields, key, strict=True):
            setattr(row, field, value)
        row.known_cost = dollars(row.known_cost)
        row.cost = None if key in incomplete else row.known_cost
    known = dollars(total.known_cost)
    return UsageReport(
        *(total.replies, total.tool_calls, total.input, total.output, total.cached),
        *(total.reasoning, None if incomplete else known, known, sorted(unpriced), unmetered),
        *(by, _in_order(rows, by), total.model_time, total.tool_time),
    )


def _replies(connection: Connection, scope: ReportScope, by: str, prices: PriceList) -> Query:
    """Sums over replies that were charged at the same rates."""
    c = tables.replies.c
    models = connection.scalars(scope.select(tables.replies, c.model).distinct())
    starts = {start for model in models if model for start in prices.thresholds(unescape(model))}
    steps = [(c.input > start, start) for start in sorted(starts, reverse=True)]
    above = case(*steps, else_=0) if steps else literal(0)
    rates = c.model, c.at // _HALF_HOUR, above, c.tier, c.usage
    counts = func.count(), func.count(case((c.part == 0, 1))), func.count(c.input)
    sums = (func.sum(c[name]) for name in ("duration", *COUNTS))
    grouped = _grouped(tables.replies, scope, by, *rates).where(c.copy == 0)
    return grouped.add_columns(*counts, func.max(c.input), *sums)


def _calls(scope: ReportScope, by: str) -> Query:
    c, reply = tables.calls.c, tables.replies.c
    its = select(reply.copy).where(reply.at == c.reply_at, reply.position == c.reply)
    grouped = _grouped(tables.calls, scope, by).where(~its.where(reply.copy == 1).exists())
    return grouped.add_columns(func.count(), func.sum(c.duration))


def _grouped(table: Table, scope: ReportScope, by: str, *finer: Any) -> Query:
    c, sessions, runs = table.c, tables.sessions.c, tables.runs.c
    user = select(sessions.user_id).where(sessions.session == c.session).scalar_subquery()
    tags = select(runs.tags).where(runs.session == c.session, runs.run == c.run).scalar_subquery()
    named = {"day": scope.within_a_day(c.at), "user": user, "tag": tags, **c}
    keys = [*(named[name] for name in keys_of(by)), *finer]
    labelled = [key.label(f"key{number}") for number, key in enumerate(keys)]
    return scope.select(table, *labelled).group_by(*(literal_column(key.name) for key in labelled))


def _key_reader(scope: ReportScope, by: str) -> Callable[[Sequence[Any]], _Key]:
    """From the columns that the database grouped by to what names a row."""
    kind, _, name = by.partition(":")
    if kind == "run":
        return lambda found: (found[0], found[1])
    readers: dict[str, Callable[[Any], Any]] = {
        "day": scope.day,
        "tag": cache(lambda lines: tables.shown_labels(lines or "").get(name)),
        "model": lambda model: model and unescape(model),
    }
    return lambda found: (readers[kind](found[0]) if kind in readers else found[0],)


def _seconds(so_far: float | None, more: float | None) -> float | None:
    return so_far if more is None else round((so_far or 0) + more, 6)


def dollars(amount: float | None) -> float | None:
    """Without the noise of adding floats, which would depend on their order."""
    return None if amount is None else round(amount, 9)


def _in_order(rows: dict[_Key, UsageRow], by: str) -> list[UsageRow]:
    def most_tokens(key: _Key) -> _Key:
        return -rows[key].input - rows[key].output, key[0] or ""

    return [rows[key] for key in sorted(rows, key=None if by in ("run", "day") else most_tokens)]


class _Tariff(NamedTuple):
    """US dollars for a request, and for one token of each kind. `output` may be unknown.

    It prices the sum of many requests at once. One by one, that would take minutes.
    """

    request: float
    input: float
    cached: float
    cache_write: float
    cache_write_1h: float
    output: float | None
    reasoning: float

    def cost(self, requests: int, used: Usage) -> float | None:
        if used.output and self.output is None:
            return None
        return (
            self.request * requests
            + self.input * (used.input - used.cached - used.cache_write)
            + self.cached * used.cached
            + self.cache_write * max(0, used.cache_write - used.cache_write_1h)
            + self.cache_write_1h * used.cache_write_1h
            + (self.output or 0) * (used.output - used.reasoning)
            + self.reasoning * used.reasoning
        )


def _tariffs(prices: PriceList) -> Callable[[str | None, int, str | None, int], _Tariff | None]:
    """Gives the tariff for a model, a half hour, a service tier and inputs above some size."""
    measured: dict[object, _Tariff | None] = {}

    @cache
    def tariff(model: str | None, half_hour: int, tier: str | None, above: int) -> _Tariff | None:
        at = tables.time_of(half_hour * _HALF_HOUR)
        if (same := (model, repr(prices.rates(model, tier, at)), tier, above)) not in measured:
            measured[same] = _measure(prices, model, at, tier, above + 1)
        return measured[same]

    return tariff


def _measure(
    prices: PriceList, model: str | None, at: datetime, tier: str | None, size: int
) -> _Tariff | None:
    """Find the rates by pricing requests with an input of this size."""

    def more(base: float, per: int, input: int = 0, output: int = 0, **parts: Any) -> float | None:
        cost = prices.cost(model, Usage(input, output, **parts, tier=tier), at)
        return None if cost is None else (cost - base) / per

    if (request := more(0, 1)) is None:
        return None
    plain, many = more(0, 1, size) or 0, 1_000_000
    return _Tariff(
        request,
        (plain - request) / size,
        more(request, size, size, cached=size) or 0,
        more(request, size, size, cache_write=size) or 0,
        more(request, size, size, cache_write=size, cache_write_1h=size) or 0,
        more(plain, many, size, many),
        more(plain, many, size, many, reasoning=many) or 0,
    )
