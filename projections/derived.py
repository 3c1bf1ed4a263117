"""Bringing all derived data up to date, or rebuilding it."""

from msgspec import Struct
from sqlalchemy import Connection, select

from kernel.log import Log, journal_of

from .memory.index import INDEX
from .reports import tables
from .reports.fold import REPORTS
from .stored import Progress, is_built, query


class Totals(Struct, frozen=True):
    """What the users' sessions of a log hold."""

    events: int
    sessions: int
    runs: int
    tool_calls: int
    failures: int


def refresh(log: Log, *, rebuild: bool = False, progress: Progress | None = None) -> Totals:
    """Catch the reports up now, so that the next one need not; the search index too, if it is used.

    `rebuild` first drops all derived data. A `Projection` of your own follows when it is next
    read. `progress(done, total)` is called after each batch.
    """
    journal = journal_of(log)
    passes = 2 if is_built(journal, INDEX) else 1
    if rebuild:
        journal.store.derived().drop()

    def of_pass(number: int) -> Progress | None:
        return progress and (lambda done, total: progress(number * total + done, passes * total))

    totals = query(journal, REPORTS, _totals, of_pass(0))
    if passes == 2:
        query(journal, INDEX, lambda _: None, of_pass(1))
    return totals


def _totals(connection: Connection) -> Totals:
    row = connection.execute(select(tables.totals)).one()
    runs = row.completed + row.failed + row.unfinished
    return Totals(row.events, row.sessions, runs, row.tool_calls, row.failures)
