"""What a report covers: a log or one session, a period, a user, tags and scores."""

import sqlite3
from collections.abc import Callable, Mapping
from datetime import UTC, date, datetime, tzinfo
from itertools import chain, islice
from typing import Self, TypeAlias, TypeVar

from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import ColumnElement, Connection, NullPool, Table, create_engine, func, select

from kernel.errors import InvalidInput
from kernel.inputs import When, Zone, check_name, check_score, in_zone, moment, zone
from kernel.journal.family import descendants
from kernel.journal.journal import Journal
from kernel.journal.pages import log_records
from kernel.journal.stream import Stream, undamaged
from kernel.log import Log, Session, journal_of

from ..stored import escape, query
from . import attention, projection, tables
from .filters import Scores, Tags
from .state import ErrorRule

T = TypeVar("T")
Source: TypeAlias = Log | Session
Conditions: TypeAlias = list[ColumnElement[bool]]


class ReportScope(Struct, frozen=True):
    """`since` is inside the period and `until` is not. `children` count with the `session`."""

    journal: Journal
    session: str | None = None
    since: int | None = None
    until: int | None = None
    user: str | None = None
    tags: tuple[str, ...] = ()
    scores: tuple[tuple[str, str], ...] = ()
    tz: tzinfo = UTC
    children: tuple[str, ...] = ()

    @classmethod
    def of(
        cls,
        source: Source,
        since: When | None = None,
        until: When | None = None,
        user: str | None = None,
        tags: Tags | None = None,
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
        lines = tuple(
            tables.tag_lines({str(name): str(value)}) for name, value in (tags or {}).items()
        )
        rated = tuple(
            (name, tables.score_text(check_score(name, value)))
            for name, value in (scores or {}).items()
        )
        if isinstance(source, Session):
            return cls(journal_of(source.log), source.id, start, end, user, lines, rated, tz)
        return cls(journal_of(source), None, start, end, user, lines, rated, tz)

    @property
    def is_everything(self) -> bool:
        return self == ReportScope(self.journal, tz=self.tz)

    def time(self, at: int) -> datetime:
        return in_zone(tables.time_of(at), self.tz)

    def day(self, at: int) -> date:
        return self.time(at).date()

    def within_a_day(self, at: ColumnElement[int]) -> ColumnElement[int]:
        """What to group by for `day`. Every zone's days begin on a quarter of an hour in UTC."""
        return tables.rounded_down(at, tables.DAY if self.tz is UTC else tables.DAY // 96)

    def with_children(self) -> Self:
        found = descendants(self.journal, self.session, shared=True) if self.session else ()
        return replace(self, children=tuple(found))

    def holds(self, at: int) -> bool:
        return (self.since is None or at >= self.since) and (self.until is None or at < self.until)

    def answer(self, ask: Callable[[Connection], T], is_error: ErrorRule | None = None) -> T:
        """Ask the stored tables or, where they cannot know, tables made for this one question."""
        head = None if self.session is None else self.journal.store.head(self.session)
        if is_error is None and not (head and head.parent):
            attention.update_crashes(self.journal)
            return query(self.journal, projection.REPORTS, ask)
        if self.session is None:
            records = log_records(self.journal.store, 0)
        else:
            shared_too = undamaged(Stream(self.journal, self.session).read())
            records = (replace(record, session=self.session) for record in shared_too)
            theirs = (undamaged(Stream(self.journal, id).read()) for id in self.children)
            records = chain(records, *theirs)
        # An empty name is a private file that SQLite deletes, and keeps in memory while small.
        scratch = create_engine(
            "sqlite://", creator=lambda: sqlite3.connect(""), poolclass=NullPool
        )
        with scratch.begin() as connection:
            projection.reset(self.journal, connection)
            for first in records:
                batch = chain([first], islice(records, projection.REPORTS.batch))
                projection.apply(self.journal, connection, batch, is_error)
            attention.add_crashes(self.journal, connection)
            return ask(connection)

    def covers(self, table: Table) -> Conditions:
        """For the rows of a table that has a time, a session and a run."""
        conditions = self.at_any_time(table)
        if self.since is not None:
            conditions.append(table.c.at >= self.since)
        if self.until is not None:
            conditions.append(table.c.at < self.until)
        if self.session is not None and table is not tables.runs:
            # These tables have no index by session, so go by when the session was active.
            own = tables.sessions.alias()
            first, last = (
                select(edge)
                .where(own.c.session.in_([self.session, *self.children]))
                .scalar_subquery()
                for edge in (func.min(own.c.first_at), func.max(own.c.last_at))
            )
            conditions.append(table.c.at.between(first, last))
        return conditions

    def at_any_time(self, table: Table) -> Conditions:
        conditions: Conditions = []
        if self.session is not None:
            conditions.append(table.c.session.in_([self.session, *self.children]))
        if self.user is not None:
            own = tables.sessions.alias()
            theirs = select(own.c.session).where(own.c.user_id == self.user)
            conditions.append(table.c.session.in_(theirs))
        if self.tags or self.scores:
            runs = tables.runs.alias()
            same = [runs.c[key] == table.c[key] for key in ("session", "run") if key in table.c]
            # LIKE would ignore case on one backend and not on the other.
            has: Conditions = [func.replace(runs.c.tags, t, "") != runs.c.tags for t in self.tags]
            for name, value in self.scores:
                c = tables.scores.alias().c
                its = (c.session == runs.c.session) & (c.run == runs.c.run)
                rated = select(c.run).where(its, c.name == escape(name), c.value == value)
                has.append(rated.exists())
            conditions.append(select(runs.c.run).where(*same, *has).exists())
        return conditions
