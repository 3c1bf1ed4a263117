"""The few sessions that may need a look, and the crashes among them that the log does not hold yet.

Whether a worker lives is in no event. So the fold only flags sessions, and each question asks.
"""

from datetime import datetime

from sqlalchemy import Connection, inspect, select

from kernel.events import Record
from kernel.journal.journal import Journal
from kernel.journal.stream import Stream
from kernel.runs import workers as crashes

from ..stored import insert_rows, query
from . import tables
from .projection import REPORTS
from .state import CRASH, Attention, Fault, cause_of, fault, place

# The origin of a crash that no later worker has recorded.
_UNRECORDED = ""
_IS_UNRECORDED = (
    tables.failures.c.cause == cause_of("crashed", None, CRASH),
    tables.failures.c.origin == _UNRECORDED,
)


def flagged(journal: Journal, wanted: Attention, since: datetime | None = None) -> dict[str, int]:
    """The sessions that have any of these flags, each with all of its own."""
    return query(journal, REPORTS, lambda held: _flagged(held, wanted, since))


def update_crashes(journal: Journal) -> None:
    """Make the stored failures hold the runs that are crashed at this moment."""

    def look(connection: Connection) -> tuple[dict[str, int], set[Fault]]:
        return _flagged(connection, Attention.UNFINISHED), _unrecorded(connection)

    sessions, stored = query(journal, REPORTS, look)
    if (found := _crashes(journal, sessions)) != stored:
        with journal.store.derived().writing() as connection:
            # An erasure may have dropped the tables meanwhile.
            if inspect(connection).has_table(tables.failures.name):
                _replace(connection, found)


def add_crashes(journal: Journal, scratch: Connection) -> None:
    """`update_crashes`, for tables that were made for one question."""
    _replace(scratch, _crashes(journal, _flagged(scratch, Attention.UNFINISHED)))


def _flagged(
    connection: Connection, wanted: Attention, since: datetime | None = None
) -> dict[str, int]:
    c = tables.sessions.c
    having = [flags for flags in range(1, 2 ** len(Attention)) if flags & wanted]
    found = select(c.session, c.attention).where(c.attention.in_(having))
    if since is not None:
        found = found.where(c.last_at >= tables.micros(since))
    return dict(sorted((id, flags) for id, flags in connection.execute(found)))


def _crashes(journal: Journal, sessions: dict[str, int]) -> set[Fault]:
    steps: list[Record] = []
    for stream in (Stream(journal, id) for id in sessions):
        if (step := crashes.crash_of(stream)) and not crashes.is_recorded(stream.now(), step):
            steps.append(step)
    return {
        fault(place(step, step.run), "crashed", None, CRASH, None, _UNRECORDED) for step in steps
    }


def _unrecorded(connection: Connection) -> set[Fault]:
    return {
        Fault(*row) for row in connection.execute(select(tables.failures).where(*_IS_UNRECORDED))
    }


def _replace(connection: Connection, faults: set[Fault]) -> None:
    connection.execute(tables.failures.delete().where(*_IS_UNRECORDED))
    insert_rows(connection, tables.failures, list(faults))
