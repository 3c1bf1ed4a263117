"""Checking, scrubbing and copying a SQLite file."""

import glob
import re
import sqlite3
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import cache, partial
from pathlib import Path

from sqlalchemy import Text, bindparam, cast

from ...errors import CorruptLog, DiskFull, ErasureIncomplete
from ...polling import tries
from ..base import Store, Upkeep
from ..chain import Row
from ..disk import beside, create_private, flush
from ..schema import events
from . import layout
from .database import Database
from .swapping import DAMAGED, REPLACED
from .unused_space import MOST_PAGES, zero_unused
from .wal import mapped, page_numbers

_LONGEST_PAUSE = 0.1
_SHAPE = "SELECT * FROM pragma_page_size, pragma_page_count, pragma_auto_vacuum"
_RESTORE = str(
    events.insert()
    .values({column.name: bindparam(column.name) for column in events.columns})
    .values(body=cast(bindparam("body"), Text))
    .compile(dialect=layout.DIALECT)
)


class SQLiteUpkeep(Upkeep):
    positions_skip = False

    def __init__(self, database: Database, timeout: float) -> None:
        self._database = database
        self._timeout = timeout

    def faults(self) -> list[str]:
        faults = []
        try:
            # Pages that were read before the damage would hide it from the checks that follow.
            self._database.fetch("PRAGMA shrink_memory", {})
            with self._database.aside() as connection:
                found = _definitions(connection)
                faults += [
                    f"The {name} is {'altered' if name in found else 'missing'}."
                    for name, sql in _expected().items()
                    if found.get(name) != sql
                ]
                for (text,) in connection.execute("PRAGMA integrity_check(10)"):
                    lines = [line for line in text.splitlines() if not line.startswith("***")]
                    faults += [f"SQLite reports: {line}." for line in lines if line != "ok"]
        except CorruptLog as error:
            faults.append(f"SQLite reports: {error.__cause__ or error}.")
        return faults

    def scrub(self) -> None:
        database, path = self._database, self._database.path
        if path is None:
            return
        file = database.file()
        with database.aside() as reader:
            size, pages, mapped_pages = reader.execute(_SHAPE).fetchone()
            if mapped_pages or pages >= MOST_PAGES // 2:
                # Such a file has pages whose kind cannot be told from their first byte.
                with database.locked() as writer:
                    writer.execute("VACUUM")
                self._freeze_file(reader, path, lambda _: None)
                return
            sweep = partial(zero_unused, file, size)
            self._freeze_file(reader, path, lambda _: None)
            sweep(range(1, path.stat().st_size // size + 1))
            # Writers have gone on, and the pages that they put in the WAL were not yet clean.
            self._freeze_file(reader, path, sweep)
        flush(file.fileno())

    def beyond_reach(self) -> list[str]:
        path = self._database.path
        patterns = [f"{glob.escape(path.name)}{why}*" for why in (DAMAGED, REPLACED) if path]
        kept = (file for pattern in patterns if path for file in path.parent.glob(pattern))
        names = sorted({re.sub("-(wal|shm|journal)$", "", str(file)) for file in kept})
        return [
            f"An old log is kept as {name}. Delete it, and its -wal, yourself." for name in names
        ]

    def snapshot(self, path: Path) -> None:
        create_private(path)
        try:
            with self._database.aside() as connection:
                connection.execute("VACUUM INTO ?", [str(path)])
        except DiskFull as error:
            raise DiskFull("There is no room for the backup. Free space and retry.") from error

    def _freeze_file(
        self, reader: sqlite3.Connection, path: Path, then: Callable[[set[int]], None]
    ) -> None:
        """Empty the WAL, and call `then` with the pages that it had, before anyone else writes.

        `reader` is left in a transaction, which keeps every checkpoint out of the file.
        """
        (size,) = reader.execute("PRAGMA page_size").fetchone()
        written: set[int] = set()
        for _ in tries(self._timeout, _LONGEST_PAUSE):
            with self._database.locked() as writer:
                reader.rollback()
                with mapped(beside(path, "-wal")) as wal:
                    written.update(page_numbers(wal, size))
                emptied = self._empty_wal(writer)
                reader.executescript("BEGIN; SELECT count(*) FROM sqlite_master")
                # Only a reader that began with an empty WAL keeps every checkpoint out.
                if emptied and not beside(path, "-wal").stat().st_size:
                    then(written)
                    # Or it would write its own copies back. Other connections drop theirs anyway.
                    writer.execute("PRAGMA shrink_memory")
                    return
        raise ErasureIncomplete("A reader is holding an old view of the log: close it.")

    def _empty_wal(self, writer: sqlite3.Connection) -> bool:
        """It waits for readers only briefly, since agents cannot write while it does."""
        writer.execute("PRAGMA busy_timeout=20")
        try:
            return not writer.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]
        finally:
            writer.execute(f"PRAGMA busy_timeout={int(self._timeout * 1000)}")


def restore(store: Store, rows: Sequence[tuple[int, Row]]) -> None:
    """Inside `exclusive`, add rows at the positions that are given."""
    store.execute(_RESTORE, [row._asdict() | {"position": position} for position, row in rows])


@cache
def _expected() -> dict[str, str]:
    with closing(sqlite3.connect(":memory:", isolation_level=None)) as connection:
        layout.create_tables(connection)
        return _definitions(connection)


def _definitions(connection: sqlite3.Connection) -> dict[str, str]:
    found = connection.execute("SELECT type, name, sql FROM sqlite_master")
    return {
        f"{kind} {name}": "".join(str(sql).replace('"', "").split()) for kind, name, sql in found
    }
