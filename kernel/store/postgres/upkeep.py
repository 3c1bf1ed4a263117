"""Checking, scrubbing and copying out a log on PostgreSQL."""

from collections.abc import Callable
from contextlib import AbstractContextManager, closing
from pathlib import Path

from ...errors import CorruptLog, ErasureIncomplete, StorageError
from ...polling import tries
from ..base import Options, Store, Upkeep
from ..chain import head_checksum
from ..schema import metadata
from .connections import Connections
from .layout import TRIGGERS
from .rewrite import Rewrite

_PAGE = 256

_PARTS = """
SELECT tgname FROM pg_trigger JOIN pg_class ON pg_class.oid = tgrelid
WHERE relnamespace = %(schema)s::regnamespace AND tgenabled IN ('O', 'A')
UNION ALL
SELECT relname FROM pg_index JOIN pg_class ON pg_class.oid = indexrelid
WHERE relnamespace = %(schema)s::regnamespace AND indisvalid"""

# Those for whose sake the server would keep row versions from before transaction `now`.
_OLDER = """
SELECT 'server process ' || pid FROM pg_stat_activity
WHERE pid <> pg_backend_pid() AND pid NOT IN (SELECT pid FROM pg_stat_progress_vacuum)
  AND (age(backend_xid) > age(%(now)s::xid) OR age(backend_xmin) > age(%(now)s::xid)
       AND coalesce(datname = current_database(), true))
UNION ALL
SELECT 'replication slot ' || slot_name FROM pg_replication_slots
WHERE age(xmin) > age(%(now)s::xid)
UNION ALL
SELECT 'prepared transaction ' || transaction FROM pg_prepared_xacts
WHERE age(transaction) > age(%(now)s::xid)"""


class PostgresUpkeep(Upkeep):
    positions_skip = True

    def __init__(
        self,
        store: Store,
        connections: Connections,
        frozen: Callable[[], AbstractContextManager[None]],
    ) -> None:
        """Inside `frozen()`, `store` reads the log as it is at one moment."""
        self._store = store
        self._connections = connections
        self._frozen = frozen
        self._schema = f'"{connections.address.schema}"'

    def faults(self) -> list[str]:
        store, schema = self._store, {"schema": self._schema}
        present = {name for (name,) in store.fetch(_PARTS, schema)}
        indexes = [str(index.name) for table in metadata.sorted_tables for index in table.indexes]
        faults = [
            f"The {kind} {name} is missing or disabled."
            for kind, names in (("guard", TRIGGERS), ("index", sorted(indexes)))
            for name in names
            if name not in present
        ]
        cached = (
            "SELECT 1 FROM pg_sequence JOIN pg_class ON oid = seqrelid "
            "WHERE relnamespace = %(schema)s::regnamespace AND seqcache > 1"
        )
        if store.fetch(cached, schema):
            faults.append("The sequence of positions needs CACHE 1, or readers can miss events.")
        return faults

    def scrub(self) -> None:
        self._outwait_older_transactions()
        try:
            self._connections.run(Rewrite(self._store, self._connections.address).of_log)
        except StorageError as error:
            raise ErasureIncomplete(f"The server's files could not be rewritten: {error}") from None

    def beyond_reach(self) -> list[str]:
        return [
            "The server's WAL keeps erased content until it is recycled, and WAL archives and "
            "delayed replicas for as long as they are kept.",
            "The server's own logs, its planner's statistics and freed disk blocks may hold "
            "traces of it.",
        ]

    def snapshot(self, path: Path) -> None:
        from ..sqlite.store import SQLiteStore

        source = self._store
        with closing(SQLiteStore(str(path), Options())) as copy, copy.exclusive(None):
            with self._frozen():
                after = 0
                while page := source.rows_after(after, _PAGE):
                    after = page[-1][0]
                    if copy.insert([row for _, row in page]) is None:
                        raise self._damaged("an event is there twice")
                heads = source.sessions()
            # Heads go in last and as they are, so that a lost tail shows in the copy too.
            for head in heads:
                if head.crc != head_checksum(head):
                    raise self._damaged(f'the user or origin of session "{head.id}" has changed')
                copy.create_session(head)

    def _outwait_older_transactions(self) -> None:
        store = self._store
        ((now,),) = store.fetch("SELECT pg_current_xact_id()::xid::text", {})
        for _ in tries(store.options.timeout, longest_pause=0.1):
            if not (older := store.fetch(_OLDER, {"now": now})):
                return
        raise ErasureIncomplete(
            "The server keeps the old rows for a transaction that began before the erasure "
            f"({older[0][0]}). Let it end."
        )

    def _damaged(self, problem: str) -> CorruptLog:
        return CorruptLog(f"{self._store.name} is damaged: {problem}. Run `kernel verify`.")
