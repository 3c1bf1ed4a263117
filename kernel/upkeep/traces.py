"""Taking what was erased out of derived data.

All of it is dropped but the search index, which is slow to rebuild and so only loses the erased
entries. Its tables are made in `projections/memory/index.py`, which mends its counts afterwards.
"""

from collections.abc import Sequence
from contextlib import suppress

from sqlalchemy import Connection, column, inspect, select, table, text

from ..errors import StorageError
from ..events import Erasure, Record
from ..store.base import Store
from ..store.checking import records
from .rows import own_rows
from .verification import RECOVERIES

# The index that this module knows how to clear. Any other version of it is dropped.
SEARCH, SEARCH_VERSION = "search", 3

_ENTRIES = table("search_entries", column("position"))
_NUMBER = "(SELECT number FROM search_sessions WHERE id = :id)"
_DELETE_ENTRIES = text(
    f"DELETE FROM search_entries WHERE session = {_NUMBER} AND seq BETWEEN :first AND :last"
)
# A session's row names its user, who is erased only together with all of its entries.
_DELETE_EMPTY_SESSIONS = text(
    "DELETE FROM search_sessions "
    "WHERE NOT EXISTS (SELECT 1 FROM search_entries WHERE session = number)"
)
_CHECKPOINT = text(
    "SELECT * FROM checkpoints WHERE name = :name AND version = :version"
).bindparams(name=SEARCH, version=SEARCH_VERSION)
_DELETE_OTHER_CHECKPOINTS = text("DELETE FROM checkpoints WHERE name <> :name").bindparams(
    name=SEARCH
)


def clear_derived(store: Store, source: Store) -> None:
    """Leave `store` no trace of any erasure that `source` records: itself, or what it copies.

    Call it after the rows are blanked. It waits for a catch-up that read them before.
    """
    derived = store.derived()
    # Whatever stands in the way, such as damage or a full disk, dropping everything is safe.
    with suppress(StorageError), derived.writing() as connection:
        erasures = records(source.read_topic("erasure", None))
        if _has_index(store, connection) and all(type(r.event) is Erasure for r in erasures):
            remove_entries(store, connection, erasures)
            connection.execute(_DELETE_OTHER_CHECKPOINTS)
            derived.keep_only(connection, ("search_", "checkpoints"))
            return
    derived.drop()


def remove_entries(store: Store, connection: Connection, erasures: Sequence[Record]) -> None:
    """Delete from the search index whatever it still has of the events that these erased."""
    spans = [
        {"id": record.session, "first": first, "last": last}
        for record in erasures
        if isinstance(record.event, Erasure)
        for first, last in record.event.ranges
        # Anyone can append an `Erasure`. It counts only if the events have lost their salts.
        if 0 < first <= last < record.seq and not store.salts(record.session, first - 1, last)
    ]
    if spans and connection.execute(_DELETE_ENTRIES, spans).rowcount:
        connection.execute(_DELETE_EMPTY_SESSIONS)
        store.derived().text_index().retain(connection, select(_ENTRIES.c.position))


def _has_index(store: Store, connection: Connection) -> bool:
    """An index from before a restore or a recovery does not count: its events may be gone."""
    found = inspect(connection).has_table("checkpoints") and connection.execute(_CHECKPOINT).first()
    if not found or found.fingerprint != store.fingerprint(found.position):
        return False
    return all(position <= found.begun for position, _ in own_rows(store, RECOVERIES))
