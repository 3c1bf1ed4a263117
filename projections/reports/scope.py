"""What a report covers, asking the tables about that, and saying why they have nothing."""

import sqlite3
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import UTC, date, datetime, tzinfo
from difflib import get_close_matches
from itertools import chain, islice
from typing import Any, Self, TypeAlias, TypeVar

import sqlalchemy as sql
from msgspec import Struct
from msgspec.structs import replace

from kernel.errors import InvalidInput
from kernel.inputs import RESERVED, When, Zone, check_name, check_score, in_zone, moment, zone
from kernel.journal import Journal, Stream, descendants, log_records, undamaged
from kernel.log import Log, Session, journal_of
from kernel.redaction import mask
from kernel.runs import crash_of, is_recorded

from ..stored import escape, query
from . import tables
from .filters import Scores
from .fold import CRASH, REPORTS, ErrorRule, apply
from .tables import DAY, Attention, Fault, shown

T = TypeVar("T")
Source: TypeAlias = Log | Session
Conditions: TypeAlias = list[sql.ColumnElement[bool]]
Query: TypeAlias = sql.Select[*tuple[Any, ...]]

_DAYS_BEFORE_1970 = date(1970, 1, 1).toordinal()
_MOST_NAMED = 8
# The `origin` of a crash that no later worker has recorded in the log.
_UNRECORDED = ""
_IS_UNRECORDED = sql.and_(
    tables.failures.c.cause == tables.cause_of("crashed", None, CRASH),
    tables.failures.c.origin == _UNRECORDED,
)


class ReportScope(Struct, frozen=True):
    """`since` is inside the period and `until` is not. `children` count with the `session`."""

    journal: Journal
    session: str | None = None
    since: int | None = None
    until: int | None = None
    user: str | None = None
    tags: Mapping[str, str] = {}
    scores: Scores = {}
    tz: tzinfo = UTC
    children: tuple[str, ...] = ()

    @classmethod
    def of(
        cls,
        source: Source,
        since: When | None = None,
        until: When | None = None,
        user: str | None = None,
        tags: Mapping[str, object] | None = None,
        scores: Scores | None = None,
        tz: Zone | None = None,
    ) -> Self:
        if not isinstance(source, Log | Session):
            raise InvalidInput(
                f"A report is of a log or a session, not of a {type(source).__name__}. "
                "Pass what kernel.open() or log.session() returns."
            )
        if not isinstance(tags, Mapping | None):
            raise InvalidInput(f'tags must be a dict, such as {{"prompt": "v7"}}, not {tags!r}.')
        if not isinstance(scores, Mapping | None):
            raise InvalidInput(f'scores must be a dict, such as {{"thumbs": -1}}, not {scores!r}.')
        if user is not None:
            check_name("user", user)
        tz = zone(tz)
        start = None if since is None else tables.micros(moment(since, tz=tz))
        end = None if until is None else tables.micros(moment(until, end=True, tz=tz))
        if start is not None and end is not None and start > end:
            raise InvalidInput(f"since ({since}) is later than until ({until}). Swap them.")
        tagged = {str(name): str(value) for name, value in (tags or {}).items()}
        rated = {name: check_score(name, value) for name, value in (scores or {}).items()}
        log, id = (source.log, source.id) if isinstance(source, Session) else (source, None)
        return cls(journal_of(log), id, start, end, user, tagged, rated, tz)

    @property
    def is_everything(self) -> bool:
        return self == ReportScope(self.journal, tz=self.tz)

    def time(self, at: int) -> datetime:
        return in_zone(tables.time_of(at), self.tz)

    def day(self, at: int) -> date:
        return self.time(at).date()

    def within_a_day(self, at: sql.ColumnElement[int]) -> sql.ColumnElement[int]:
        """What to group by for `day`. Every zone's days begin on a quarter of an hour in UTC."""
        # SQL divides toward zero, so count from before the earliest date.
        return at - (at + _DAYS_BEFORE_1970 * DAY) % (DAY if self.tz is UTC else DAY // 96)

    def with_children(self) -> Self:
        found = descendants(self.journal, self.session, shared=True) if self.session else ()
        return replace(self, children=tuple(found))

    def holds(self, at: int) -> bool:
        return (self.since is None or at >= self.since) and (self.until is None or at < self.until)

    def begun(self, *columns: Any) -> Query:
        """As `select`, of the runs that began in the scope. One that forks share comes once."""
        return self.select(tables.runs, *columns).where(tables.runs.c.shared == 0)

    def select(self, table: sql.Table, *columns: Any) -> Query:
        """These columns, or all, of the table's rows that are in the scope."""
        found = sql.select(*columns or [table]).select_from(table).where(*self.at_any_time(table))
        if self.since is not None:
            found = found.where(table.c.at >= self.since)
        if self.until is not None:
            found = found.where(table.c.at < self.until)
        if self.session is not None and table is not tables.runs:
            # These tables have no index by session, so go by when the session was active.
            c = tables.sessions.alias().c
            first, last = (
                sql.select(edge).where(*self._ours(c.session)).scalar_subquery()
                for edge in (sql.func.min(c.first_at), sql.func.max(c.last_at))
            )
            found = found.where(table.c.at.between(first, last))
        return found

    def at_any_time(self, table: sql.Table) -> Conditions:
        conditions = self._ours(table.c.session)
        if self.user is not None:
            c = tables.sessions.alias().c
            theirs = sql.select(c.session).where(c.user_id == self.user)
            conditions.append(table.c.session.in_(theirs))
        if self.tags or self.scores:
            c = tables.runs.alias().c
            its = [c[key] == table.c[key] for key in ("session", "run") if key in table.c]
            for lines, wanted in (c.tags, self.tags), (c.scores, self.scores):
                # LIKE would ignore case on one backend and not on the other.
                starts = (tables.label_start(*label) for label in wanted.items())
                its += [sql.func.replace(lines, start, "") != lines for start in starts]
            conditions.append(sql.select(c.run).where(*its).exists())
        return conditions

    def _ours(self, session: sql.ColumnElement[str]) -> Conditions:
        return [] if self.session is None else [session.in_([self.session, *self.children])]

    def rows(self, wanted: Query) -> Sequence[Any]:
        return self.answer(lambda connection: connection.execute(wanted).all())

    def answer(self, ask: Callable[[sql.Connection], T], is_error: ErrorRule | None = None) -> T:
        """Ask the stored tables or, where they cannot know, tables made for this one question."""
        journal, id = self.journal, self.session
        head = None if id is None else journal.store.head(id)
        if is_error is None and not (head and head.parent):
            _update_crashes(journal)
            return query(journal, REPORTS, ask)
        if id is None:
            records = log_records(journal.store, 0)
        else:
            own, *theirs = (undamaged(Stream(journal, s).read()) for s in (id, *self.children))
            records = chain((replace(record, session=id) for record in own), *theirs)
        # An empty name is a private file that SQLite deletes, and keeps in memory while small.
        scratch = sql.create_engine(
            "sqlite://", creator=lambda: sqlite3.connect(""), poolclass=sql.NullPool
        )
        with scratch.begin() as connection:
            tables.reset(journal, connection)
            for first in records:
                apply(journal, connection, chain([first], islice(records, REPORTS.batch)), is_error)
            crashes = _crashes(journal, _flagged(connection, Attention.UNFINISHED))
            tables.insert(connection, tables.failures, crashes)
            return ask(connection)

    def tag_counts(self) -> tuple[int, dict[str, Counter[str]]]:
        """How many runs there are, and for each tag, how many have each of its values."""
        lines, total, found = tables.runs.c.tags, 0, defaultdict[str, Counter[str]](Counter)
        for labels, count in self.rows(self.begun(lines, sql.func.count()).group_by(lines)):
            total += count
            for name, value in tables.labels_in(labels).items():
                found[name][value] += count
        return total, found


# Whether a worker lives is in no event. So the fold only flags sessions, and each question asks.


def flagged(journal: Journal, wanted: Attention, since: datetime | None = None) -> dict[str, int]:
    """The sessions that have any of these flags, each with all of its own."""
    return query(journal, REPORTS, lambda connection: _flagged(connection, wanted, since))


def _flagged(
    connection: sql.Connection, wanted: Attention, since: datetime | None = None
) -> dict[str, int]:
    c = tables.sessions.c
    having = [flags for flags in range(1, 2 ** len(Attention)) if flags & wanted]
    found = sql.select(c.session, c.attention).where(c.attention.in_(having))
    if since is not None:
        found = found.where(c.last_at >= tables.micros(since))
    return dict(sorted((id, flags) for id, flags in connection.execute(found)))


def _update_crashes(journal: Journal) -> None:
    """Make the stored failures hold the runs that are crashed at this moment."""

    def look(connection: sql.Connection) -> tuple[Iterable[str], list[Fault]]:
        stored = connection.execute(sql.select(tables.failures).where(_IS_UNRECORDED))
        return _flagged(connection, Attention.UNFINISHED), [Fault(*row) for row in sorted(stored)]

    sessions, stored = query(journal, REPORTS, look)
    if (found := _crashes(journal, sessions)) != stored:
        with journal.store.derived().writing() as connection:
            # An erasure may have dropped the tables meanwhile.
            if sql.inspect(connection).has_table(tables.failures.name):
                connection.execute(tables.failures.delete().where(_IS_UNRECORDED))
                tables.insert(connection, tables.failures, found)


def _crashes(journal: Journal, sessions: Iterable[str]) -> list[Fault]:
    """Those that the log does not hold yet, oldest first."""
    found = []
    for stream in (Stream(journal, id) for id in sessions):
        if (step := crash_of(stream)) and not is_recorded(stream.now(), step):
            place = tables.place_of(step)
            found.append(tables.fault(place, "crashed", None, CRASH, origin=_UNRECORDED))
    return sorted(found, key=lambda crash: (crash.at, crash.position))


def why_empty(scope: ReportScope) -> str | None:
    """None unless the log or the filters leave a report nothing to count."""
    if scope.journal.store.latest_session(RESERVED) is None:
        return (
            "The log has no sessions yet. Record an agent with `kernel capture agent.py`, "
            "or bring in its history with `kernel import FILE`."
        )
    counted = tables.runs, tables.replies, tables.calls, tables.failures
    if scope.is_everything or any(_has(scope, table) for table in counted):
        return None
    return unknown_filter(scope) or "No run matches these filters. Try a longer period, or fewer."


def unknown_filter(scope: ReportScope) -> str | None:
    """Says which user, tag or score is nowhere in the log, so that a typo is no good news."""
    log = ReportScope(scope.journal)
    if scope.user is not None and not _has(replace(log, user=scope.user), tables.sessions):
        known = [u for (u,) in log.rows(sql.select(tables.sessions.c.user_id).distinct()) if u]
        return f'No session belongs to "{mask(scope.user)}". {_instead("users", known, scope.user)}'
    for name, value in scope.tags.items():
        if not _has(replace(log, tags={name: value}), tables.runs):
            if name not in (tags := log.tag_counts()[1]):
                return f'No run has a tag "{name}". {_instead("tags", tags, name)}'
            others = _instead(f"values of {name}", {shown(name, v) for v in tags[name]}, value)
            return f"No run has the tag {name}={shown(name, value)}. {others}"
    # That no run has a score's value, such as thumbs=-1, is an answer and no mistake.
    for name in scope.scores:
        rows = log.rows(sql.select(tables.runs.c.scores).distinct())
        if name not in (scores := {each for (lines,) in rows for each in tables.labels_in(lines)}):
            return f'No run has a score "{name}". {_instead("scores", scores, name)}'
    return None


def user_meant(log: Log, typed: str) -> str:
    """Without the spaces that pasting adds, unless they are part of a user's name."""
    trimmed = typed.strip()
    is_exact = trimmed == typed or journal_of(log).store.sessions(escape(typed))
    return trimmed if trimmed and not is_exact else typed


def _has(scope: ReportScope, table: sql.Table) -> bool:
    return bool(scope.rows(scope.select(table, table.c.session).limit(1)))


def _instead(what: str, known: Iterable[str], typed: str) -> str:
    if not (names := sorted(known)):
        return f"The log has no {what}."
    if len(names) <= _MOST_NAMED:
        return f"The {what} are: {mask(', '.join(names))}."
    near = get_close_matches(typed, names, _MOST_NAMED) or names[:_MOST_NAMED]
    return f"The {len(names):,} {what} include: {mask(', '.join(near))}."
