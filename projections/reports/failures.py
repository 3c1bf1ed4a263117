"""The report `failures`: what fails, how often, since when and where."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Container, Iterator
from datetime import UTC, datetime
from typing import Literal, Unpack, get_args

from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import Connection, bindparam, func, select

from kernel.errors import InvalidInput
from kernel.events import ToolResult
from kernel.journal import Stream

from ..stored import unescape
from . import tables
from .figures import unbacked_numbers
from .filters import Filters, Kind, check_choice
from .measures import Rate, differ
from .scope import ReportScope, Source
from .tables import Fault

_RunKey = tuple[str, int]

_EXAMPLES = 5
_LISTED_IF_ANY = ("hung_up", "crashed", "limit_exceeded", "unbacked_number")


class Example(Struct, frozen=True):
    """One failure. `origin` is the file and line that it was imported from, if that is known."""

    session: str
    seq: int
    run: int
    at: datetime
    message: str
    recovered: bool
    origin: str | None


class FailureGroup(Struct, frozen=True):
    """The failures of one cause, with the latest `examples`, newest first.

    They were in so many `sessions` and `runs`. `recovered` counts those whose run went on to
    complete. `first_seen` looks back before the period too, and a `new` pattern had not been seen
    before it.

    `rate` is the share of the period's runs that had it. With `since`, `rate_before` and
    `count_before` are of the period of the same length before, and `trend` is set if the rate has
    moved by more than chance explains. A rate is None where there were no runs.
    """

    kind: Kind
    tool: str | None
    pattern: str
    count: int
    sessions: int
    recovered: int
    new: bool
    first_seen: datetime
    last_seen: datetime
    examples: list[Example]
    rate: float | None = None
    rate_before: float | None = None
    count_before: int | None = None
    trend: Literal["up", "down"] | None = None
    runs: int = 0


class ToolErrors(Struct, frozen=True):
    """A tool's `error_rate`: its `errors` over its `calls`, from 0 to 1."""

    tool: str
    calls: int
    errors: int
    error_rate: float


class Failures(Struct, frozen=True):
    """Failures by kind, by cause and by tool.

    Iterating gives the `groups`, most frequent first, and those where a client hung up last.
    """

    total: int
    by_kind: dict[Kind, int]
    groups: list[FailureGroup]
    tools: list[ToolErrors]

    def __iter__(self) -> Iterator[FailureGroup]:
        return iter(self.groups)


def failures(
    source: Source,
    *,
    tool: str | None = None,
    kind: Kind | None = None,
    unbacked: bool = False,
    is_error: Callable[[ToolResult], object] | None = None,
    **filters: Unpack[Filters],
) -> Failures:
    """Group the failures of a period by kind, tool and pattern. Secrets are masked.

    `tool` and `kind` keep only those failures.

    `is_error(result)` takes the place of `result.failed` in deciding what a tool error is; the
    whole log or session is then read. `unbacked` also reads the period's sessions for replies
    that state a figure which nothing before them supports.
    """
    scope = ReportScope.of(source, **filters)
    if is_error is not None and not callable(is_error):
        raise InvalidInput("is_error must be a function that takes a ToolResult.")
    check_choice("kind", kind, Kind)
    if not isinstance(tool, str | None):
        raise InvalidInput(f"tool must be the name of a tool, not {tool!r}.")
    unbacked = unbacked or kind == "unbacked_number"
    name, reply = tables.calls.c.tool, tables.replies.c
    called = scope.select(tables.calls, name, func.count()).group_by(name)
    replied = scope.select(tables.replies, reply.session, reply.run).distinct()

    def ask(connection: Connection) -> tuple[list[FailureGroup], Counter[str], set[_RunKey]]:
        groups = _with_rates(connection, scope, _stored_groups(connection, scope))
        calls = Counter({unescape(tool): count for tool, count in connection.execute(called)})
        runs = connection.execute(replied) if unbacked else ()
        return groups, calls, {(session, run) for session, run in runs}

    groups, calls, to_check = scope.answer(ask, is_error)
    groups += _unbacked_groups(scope, to_check)
    tools = [found for found in _tools(calls, groups) if tool in (None, found.tool)]
    groups = [each for each in groups if tool in (None, each.tool) and kind in (None, each.kind)]
    by_kind = {each: 0 for each in get_args(Kind) if each not in _LISTED_IF_ANY}
    if unbacked:
        by_kind["unbacked_number"] = 0
    for group in (groups := sorted(groups, key=_most_often_first)):
        by_kind[group.kind] = by_kind.get(group.kind, 0) + group.count
    return Failures(sum(by_kind.values()), by_kind, groups, tools)


def new_or_rising(scope: ReportScope, but: Container[Kind]) -> list[FailureGroup]:
    """Rates need a count of the period's runs, so they are left out if every group is new."""

    def ask(connection: Connection) -> list[FailureGroup]:
        stored = _stored_groups(connection, scope)
        groups = {cause: group for cause, group in stored.items() if group.kind not in but}
        if all(group.new for group in groups.values()):
            return list(groups.values())
        return [g for g in _with_rates(connection, scope, groups) if g.new or g.trend == "up"]

    return sorted(scope.answer(ask), key=_most_often_first)


def _most_often_first(group: FailureGroup) -> tuple[bool, int, str, str, str]:
    return group.kind == "hung_up", -group.count, group.kind, group.tool or "", group.pattern


class _Cause:
    """The failures of one cause, added oldest first."""

    def __init__(self) -> None:
        self.count = self.recovered = 0
        self.runs: set[_RunKey] = set()
        self.latest: deque[tuple[Fault, bool]] = deque(maxlen=_EXAMPLES)

    def add(self, fault: Fault, recovered: bool) -> None:
        self.count += 1
        self.recovered += recovered
        self.runs.add((fault.session, fault.run))
        self.latest.appendleft((fault, recovered))

    def group(self, scope: ReportScope, first_seen: int) -> FailureGroup:
        last = self.latest[0][0]
        return FailureGroup(
            kind=last.kind,
            tool=last.tool and unescape(last.tool),
            pattern=unescape(last.pattern),
            count=self.count,
            sessions=len({session for session, _ in self.runs}),
            recovered=self.recovered,
            new=scope.since is not None and first_seen >= scope.since,
            first_seen=scope.time(first_seen),
            last_seen=scope.time(last.at),
            examples=[_example(scope, *found) for found in self.latest],
            # What comes before a session's first turn is in no run.
            runs=sum(run > 0 for _, run in self.runs),
        )


def _example(scope: ReportScope, fault: Fault, recovered: bool) -> Example:
    at, message = scope.time(fault.at), unescape(fault.message)
    origin = unescape(fault.origin) if fault.origin else None
    return Example(fault.session, fault.seq, fault.run, at, message, recovered, origin)


def _stored_groups(connection: Connection, scope: ReportScope) -> dict[int, FailureGroup]:
    table, c, run = tables.failures, tables.failures.c, tables.runs.c
    found = scope.select(table, table, run.answer).order_by(c.at, c.position)
    found = found.outerjoin(tables.runs, (run.session == c.session) & (run.run == c.run))
    causes = defaultdict[int, _Cause](_Cause)
    for *fields, answer in connection.execute(found):
        fault = Fault(*fields)
        causes[fault.cause].add(fault, recovered=(answer or 0) > fault.seq)
    earliest = select(c.at).where(c.cause == bindparam("of"), *scope.at_any_time(table))
    earliest = earliest.order_by(c.at).limit(1)
    return {
        number: cause.group(scope, connection.execute(earliest, {"of": number}).scalar_one())
        for number, cause in causes.items()
    }


def _with_rates(
    connection: Connection, scope: ReportScope, groups: dict[int, FailureGroup]
) -> list[FailureGroup]:
    if not groups:
        return []
    now = _Period(connection, scope)
    if scope.since is None:
        return [replace(group, rate=now.rate(cause).value) for cause, group in groups.items()]
    end = tables.micros(datetime.now(UTC)) if scope.until is None else scope.until
    before = _Period(connection, replace(scope, since=2 * scope.since - end, until=scope.since))
    rated = []
    for cause, group in groups.items():
        was, rate, count = before.rate(cause), now.rate(cause), before.counts[cause]
        group = replace(group, rate=rate.value, rate_before=was.value, count_before=count)
        if differ(was, rate, len(groups)):
            group = replace(group, trend="up" if rate.exceeds(was) else "down")
        rated.append(group)
    return rated


class _Period:
    """How often each cause came, and in how many of the runs."""

    def __init__(self, connection: Connection, scope: ReportScope) -> None:
        self._runs: int = connection.execute(scope.begun(func.count())).scalar_one()
        self._struck, self.counts, c = Counter[int](), Counter[int](), tables.failures.c
        each = scope.select(tables.failures, c.cause, func.count())
        for cause, count in connection.execute(each.group_by(c.session, c.run, c.cause)):
            self._struck[cause] += 1
            self.counts[cause] += count

    def rate(self, cause: int) -> Rate:
        return Rate.share(self._struck[cause], self._runs)


def _unbacked_groups(scope: ReportScope, runs: set[_RunKey]) -> list[FailureGroup]:
    found = [
        fault
        for session in {session for session, _ in runs}
        for fault in unbacked_numbers(Stream(scope.journal, session), scope.session is not None)
        if (session, fault.run) in runs and scope.holds(fault.at)
    ]
    found.sort(key=lambda fault: (fault.at, fault.position))
    cause = _Cause()
    for fault in found:
        cause.add(fault, recovered=False)
    # Earlier sessions are not read, so this is never said to be new.
    return [replace(cause.group(scope, found[0].at), new=False)] if found else []


def _tools(calls: Counter[str], groups: list[FailureGroup]) -> list[ToolErrors]:
    errors = Counter[str]()
    for group in groups:
        if group.kind == "tool_error":
            errors[group.tool or ""] += group.count
    # An error's call may lie before the period, or before the start of an imported file.
    counts = (calls | errors).items()
    tools = [ToolErrors(tool, count, errors[tool], errors[tool] / count) for tool, count in counts]
    return sorted(tools, key=lambda found: (-found.errors, -found.calls, found.tool))
