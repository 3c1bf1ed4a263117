"""Reads the database of the OpenAI Agents SDK's `SQLiteSession`, leaving every byte of it alone.

It is opened through SQLite only: closing a plain handle on a database would drop the locks of
any connection that this process has to it.
"""

import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from itertools import groupby
from pathlib import Path

from ..errors import InvalidInput
from ..store.sqlite.layout import uri
from .json_reader import Broken, Cursor
from .times import time_of
from .transcripts import Entry, Findings, Holder

_COLUMNS = {"id", "session_id", "message_data", "created_at"}
_COLUMN_NAMES = "SELECT name FROM pragma_table_info(?)"


def is_database(path: Path) -> bool:
    # SQLite takes a file too short for a header for an empty database.
    if path.stat().st_size < 512:
        return False
    try:
        with closing(_connect(path, "immutable=1")) as connection:
            connection.execute("PRAGMA schema_version")
    except sqlite3.Error as error:
        return error.sqlite_errorcode == sqlite3.SQLITE_CORRUPT
    except UnicodeDecodeError:  # SQLite's message quotes a damaged schema
        return True
    return True


def holders(path: Path, findings: Findings, limit: int) -> Iterator[Holder]:
    """Each session's items. A row's id stands in for a line number."""
    try:
        with _untouched(path.resolve()) as connection:
            for table in _tables(connection):
                rows = connection.execute(
                    "SELECT CAST(session_id AS TEXT), id, created_at, "
                    "CASE WHEN length(message_data) <= ? THEN CAST(message_data AS TEXT) END "
                    f"FROM {table} ORDER BY session_id, id",
                    (limit,),
                )
                for session, own in groupby(rows, lambda row: row[0]):
                    holder = Holder(findings, list_key="input", fields={"id": session})
                    for _, row, created, text in own:
                        _add(holder, Entry(findings, row, at=time_of(created)), text)
                    yield holder
    except (sqlite3.Error, UnicodeDecodeError) as error:
        cause = error if isinstance(error, sqlite3.Error) else "its schema is damaged"
        raise InvalidInput(f"SQLite cannot read it ({cause}). Import a backup of it") from None


def _add(holder: Holder, row: Entry, text: str | None) -> None:
    if text is None:
        row.lose("the entry is empty or over the size limit")
        return
    try:
        holder.add(row._replace(size=len(text), value=Cursor(iter([text]), len(text)).value()))
    except Broken:
        row.lose("the entry is not valid JSON")


def _tables(connection: sqlite3.Connection) -> list[str]:
    """The tables of messages, found by their columns since their names can be chosen."""
    names = [
        name
        for (name,) in connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'")
        if _columns(connection, name) >= _COLUMNS
    ]
    if not names:
        raise InvalidInput(
            "it is a SQLite database, but not one of a SQLiteSession. "
            "If it is a log of ours, use `kernel export` on it and import that"
        )
    return ['"' + name.replace('"', '""') + '"' for name in names]


def _columns(connection: sqlite3.Connection, table: str) -> set[str]:
    try:
        return {name for (name,) in connection.execute(_COLUMN_NAMES, (table,))}
    except sqlite3.OperationalError:  # a virtual table whose extension is not loaded
        return set()


@contextmanager
def _untouched(path: Path) -> Iterator[sqlite3.Connection]:
    """An ordinary read-only connection would create or rewrite the files beside the database."""
    wal, index, journal = (Path(f"{path}-{suffix}") for suffix in ("wal", "shm", "journal"))
    pending = [side for side in (wal, journal) if side.exists() and side.stat().st_size]
    with ExitStack() as stack:
        if wal.exists() and index.exists():
            connection = _connect(path, "mode=ro&readonly_shm=1")
        elif pending:
            # Reading needs a recovery, which writes; so it is done on a copy.
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            for file in (path, *pending):
                shutil.copyfile(file, folder / file.name)
            connection = _connect(folder / path.name, "mode=rw")
        else:
            connection = _connect(path, "immutable=1")
        yield stack.enter_context(closing(connection))


def _connect(path: Path, options: str) -> sqlite3.Connection:
    connection = sqlite3.connect(uri(path, options), uri=True)
    connection.text_factory = lambda data: data.decode("utf-8", "replace")
    return connection
