"""Tokens, tool calls and cost."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import date
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, get_args

from msgspec import Struct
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

from ..stored import unescape
from . import tables
from .filters import Scores, Tags
from .scope import ReportScope, Source

if TYPE_CHECKING:
    from .prices import PriceList

By: TypeAlias = Literal["run", "session", "day", "model", "user"]
_Key: TypeAlias = tuple[Any, ...]

# A price changes with the date and, for off-peak rates, on the half hour.
_HALF_HOUR = tables.DAY // 48
KEYS: dict[By, tuple[str, ...]] = {
    "run": ("session", "run"),
    "session": ("session",),
    "day": ("day",),
    "model": ("model",),
    "user": ("user",),
}


class UsageRow(Struct, kw_only=True):
    """What a run, session, day, model or user used. The other four names are None.

    `largest_input` is that of one request. `cost` is in US dollars, and None unless every
    request has a price; `known_cost` is that of the ones that do, and None if none does.
    `model_time` and `tool_time` add up the seconds of the calls that were timed.
    """

    session: str | None = None
    run: int | None = None
    day: date | None = None
    model: str | None = None
    user: str | None = None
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
    recorded without their tokens.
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
    by: By
    rows: list[UsageRow]
    model_time: float | None = None
    tool_time: float | None = None

    def __iter__(self) -> Iterator[UsageRow]:
        return iter(self.rows)


def usage(
    source: Source,
    *,
    by: By = "model",
    since: When | None = None,
    until: When | None = None,
    user: str | None = None,
    tags: Tags | None = None,
    scores: Scores | None = None,
    tz: Zone | None = None,
) -> UsageReport:
    """Tokens, tool calls and cost by `run`, `session`, `day` (in `tz`), `model` or `user`.

    Runs and days are in order; otherwise the most tokens come first. Cost needs the `prices`
    extra, and is None where it is unknown.
    """
    scope = ReportScope.of(source, since, until, user, tags, scores, tz).with_children()
    if by not in get_args(By):
        raise InvalidInput(f"by must be one of {', '.join(get_args(By))}, not {by!r}.")
    prices = price_list()
    return scope.answer(lambda connection: usage_in(connection, scope, by, prices))


def dearest_first(rows: list[UsageRow]) -> list[UsageRow]:
    """By what is known of their cost, and then by tokens."""
    return sorted(rows, key=lambda row: (-(row.known_cost or 0), -row.input - row.output))


def price_list() -> "PriceList | None":
    """None without the `prices` extra."""
    try:
        from .prices import PriceList
    except ImportError:
        return None
    return PriceList()


def usage_in(
    connection: Connection, scope: ReportScope, by: By, prices: "PriceList | None"
) -> UsageReport:
    rows: defaultdict[_Key, UsageRow] = defaultdict(UsageRow)
    total, unmetered = UsageRow(), 0
    unpriced: set[str] = set()
    incomplete: set[_Key] = set()
    for found in connection.execute(_replies(connection, scope, by, prices)):
        key = _key(scope, by, found)
        model, half_hour, tier, count, replies, metered, largest, took, *sums = found[len(key) :]
        counts: list[Any] = [int(tokens or 0) for tokens in sums]
        used = Usage(*counts)
        cost = None
        if prices and model and metered:
            cost = prices.cost(model, tables.time_of(half_hour * _HALF_HOUR), tier, metered, used)
        if metered and cost is None:
            unpriced.add(unescape(model or "(unnamed)"))
        # A reply with neither a model nor tokens is taken to be the program's own words.
        if (metered and cost is None) or (model and metered < count):
            incomplete.add(key)
        unmetered += count - metered
        for row in rows[key], total:
            _add(row, replies, used, largest or 0, cost)
            row.model_time = _seconds(row.model_time, took)
    calls = _grouped(tables.calls, scope, by, [], [func.count(), func.sum(tables.calls.c.duration)])
    for *names, count, took in connection.execute(calls):
        for row in rows[_key(scope, by, names)], total:
            row.tool_calls += count
            row.tool_time = _seconds(row.tool_time, took)
    for key, row in rows.items():
        _name(row, by, key)
        row.known_cost = dollars(row.known_cost)
        row.cost = None if key in incomplete else row.known_cost
    known = dollars(total.known_cost)
    return UsageReport(
        *(total.replies, total.tool_calls, total.input, total.output, total.cached),
        *(total.reasoning, None if incomplete else known, known, sorted(unpriced), unmetered),
        *(by, _in_order(rows, by), total.model_time, total.tool_time),
    )


def _replies(
    connection: Connection, scope: ReportScope, by: By, prices: "PriceList | None"
) -> Select[*tuple[Any, ...]]:
    """Sums over replies that were charged at the same rates."""
    table, c = tables.replies, tables.replies.c
    tier: ColumnElement[int] = literal(0)
    if prices:
        models = connection.scalars(select(c.model).where(*scope.covers(table)).distinct())
        starts = {start for model in models if model for start in prices.tiers(model)}
        above = [(c.input > start, start) for start in sorted(starts, reverse=True)]
        tier = case(*above, else_=0) if above else tier
    sums = [func.sum(c[name]) for name in tables.TOKENS]
    replies = func.count(case((c.part == 0, 1)))
    measures: list[ColumnElement[Any]]
    measures = [func.count(), replies, func.count(c.input), func.max(c.input)]
    measures += [func.sum(c.duration), *sums]
    return _grouped(table, scope, by, [c.model, c.at // _HALF_HOUR, tier], measures)


def _grouped(
    table: Table,
    scope: ReportScope,
    by: By,
    finer: list[ColumnElement[Any]],
    measures: Sequence[ColumnElement[Any]],
) -> Select[*tuple[Any, ...]]:
    sessions = tables.sessions
    user = select(sessions.c.user_id).where(sessions.c.session == table.c.session)
    named = {"day": scope.within_a_day(table.c.at), "user": user.scalar_subquery(), **table.c}
    keys = [*(named[name] for name in KEYS[by]), *finer]
    labelled = [key.label(f"key{number}") for number, key in enumerate(keys)]
    grouped = select(*labelled, *measures).select_from(table).where(*scope.covers(table))
    return grouped.group_by(*(literal_column(key.name) for key in labelled))


def _key(scope: ReportScope, by: By, found: Sequence[Any]) -> _Key:
    return (scope.day(found[0]),) if by == "day" else tuple(found[: len(KEYS[by])])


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


def _name(row: UsageRow, by: By, key: _Key) -> None:
    if by == "model":
        row.model = key[0] and unescape(key[0])
    else:
        for name, value in zip(KEYS[by], key, strict=True):
            setattr(row, name, value)


def dollars(amount: float | None) -> float | None:
    """Without the noise of adding floats, which would depend on their order."""
    return None if amount is None else round(amount, 9)


def _in_order(rows: dict[_Key, UsageRow], by: By) -> list[UsageRow]:
    if by in ("run", "day"):
        return [rows[key] for key in sorted(rows)]
    keys = sorted(rows, key=lambda key: (-rows[key].input - rows[key].output, key[0] or ""))
    return [rows[key] for key in keys]
