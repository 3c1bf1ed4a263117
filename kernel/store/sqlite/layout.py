"""Creating a log file, and telling one from any other file."""

import os
import sqlite3
from contextlib import closing, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from sqlalchemy.dialects import sqlite
from sqlalchemy.schema import CreateIndex, CreateTable

from ...errors import ReadOnlyLog, UnsupportedLog
from ..schema import APPEND_ONLY, FORMAT_VERSION, metadata
from .failures import corrupt
from .salvage import Pages

APPLICATION_ID = int.from_bytes(b"AEKL")
DIALECT = sqlite.dialect(paramstyle="named")

# A version beyond any that there will be is damage, not a newer release.
_LAST_VERSION = 99
_BACKUP = "kernel_backup"
_REFUSE = f"BEGIN SELECT RAISE(FAIL, '{APPEND_ONLY}'); END"
TRIGGERS = {
    "events_no_update": f"BEFORE UPDATE ON events {_REFUSE}",
    "events_no_delete": f"BEFORE DELETE ON events {_REFUSE}",
    "sessions_no_delete": f"BEFORE DELETE ON sessions {_REFUSE}",
    # REPLACE deletes without firing delete triggers.
    "events_no_replace": f"""BEFORE INSERT ON events
WHEN EXISTS (SELECT 1 FROM events WHERE session = NEW.session AND seq = NEW.seq)
  OR NEW.position <> -1 AND EXISTS (SELECT 1 FROM events WHERE position = NEW.position)
  OR NEW.key NOTNULL AND EXISTS (SELECT 1 FROM events WHERE session = NEW.session AND key = NEW.key)
{_REFUSE}""",
    "events_move_head": """AFTER INSERT ON events WHEN NEW.batch NOTNULL BEGIN
  UPDATE sessions SET seq = NEW.seq, run = NEW.run, hash = NEW.hash WHERE id = NEW.session;
END""",
}


def uri(path: Path, options: str) -> str:
    """Not `Path.as_uri`, whose form of a UNC or long Windows path SQLite refuses."""
    return f"file:{quote(os.fsencode(path), safe='')}?{options}"


def make_private(path: Path) -> None:
    """For an empty database that we take over. One that belongs to another user stays as it is."""
    for suffix in ("", "-wal", "-shm"):
        with suppress(FileNotFoundError, PermissionError):
            os.chmod(f"{path}{suffix}", 0o600)


def create_tables(connection: sqlite3.Connection) -> None:
    statements: list[object] = []
    for table in metadata.sorted_tables:
        statements.append(CreateTable(table).compile(dialect=DIALECT))
        for index in sorted(table.indexes, key=lambda index: str(index.name)):
            statements.append(CreateIndex(index).compile(dialect=DIALECT))
    statements += [f"CREATE TRIGGER {name} {body}" for name, body in TRIGGERS.items()]
    statements += [
        f"PRAGMA application_id={APPLICATION_ID}",
        f"PRAGMA user_version={FORMAT_VERSION}",
    ]
    connection.executescript(f"BEGIN IMMEDIATE; {';'.join(map(str, statements))}; COMMIT")


def has_tables(connection: sqlite3.Connection, name: object) -> bool:
    """False for an empty database. One that is not ours, or is newer, is refused."""
    # One statement, so that a log that is being created is seen whole or not at all.
    application, version, tables, guards = connection.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master), "
        "(SELECT count(*) FROM sqlite_master WHERE name = 'events_move_head') "
        "FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if (application, version, tables) == (0, 0, 0):
        return False
    if application != APPLICATION_ID:
        raise corrupt(name, "its header has changed") if guards else not_ours(name)
    if FORMAT_VERSION < version <= _LAST_VERSION:
        raise UnsupportedLog(
            f"{name} has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade agent-event-kernel."
        )
    if not 1 <= version <= FORMAT_VERSION:
        raise corrupt(name, "it has no format version")
    return True


def mark_as_backup(path: Path, marked: bool) -> None:
    """For a closed file. The mark is a view, which no release takes for damage."""
    change = (
        f"CREATE VIEW IF NOT EXISTS {_BACKUP} AS SELECT 1"
        if marked
        else f"DROP VIEW IF EXISTS {_BACKUP}"
    )
    with closing(sqlite3.connect(uri(path, "mode=rw"), uri=True)) as connection:
        connection.executescript(f"PRAGMA journal_mode=DELETE; {change}")


def is_backup(path: Path) -> bool:
    """By the file alone, without its WAL, and leaving no trace beside it."""
    return bool(peek(path, "SELECT 1 FROM sqlite_master WHERE name = ?", _BACKUP))


def peek(path: Path, query: str, *parameters: object) -> list[Any] | None:
    """None if the file cannot answer without its WAL, or at all."""
    try:
        with closing(sqlite3.connect(uri(path, "immutable=1"), uri=True)) as connection:
            return connection.execute(query, parameters).fetchall()
    except (sqlite3.DatabaseError, UnicodeDecodeError):
        return None


def backup_error(name: object) -> ReadOnlyLog:
    return ReadOnlyLog(
        f"{name} is a backup. Going on from it could repeat a tool or bring back what was erased "
        f"since. Put it in place with `kernel restore {name}`, or open it with read_only=True."
    )


def refuse_foreign(path: Path) -> None:
    """Look at a file that we have no sign of having used, leaving no trace beside it."""
    try:
        with closing(sqlite3.connect(uri(path, "immutable=1"), uri=True)) as connection:
            has_tables(connection, path)
    except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
        # No connection to it can work, so opening it here costs none its locks.
        with path.open("rb") as file:
            start = file.read(1 << 17)
        marked = start[68:72] == APPLICATION_ID.to_bytes(4) or APPEND_ONLY.encode() in start
        if marked or next(Pages(start).rows(), None):
            raise corrupt(path, error) from None
        raise not_ours(path) from None


def not_ours(name: object) -> UnsupportedLog:
    return UnsupportedLog(
        f"{name} is not a kernel log, and was left untouched. Choose another path; to bring a "
        "history file into a log, use `kernel import`."
    )
