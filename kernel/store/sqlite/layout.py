"""Creating a log file, and telling one from any other file without changing that."""

import os
import sqlite3
from contextlib import closing, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from ...errors import CorruptLog, UnsupportedLog
from ..base import APPEND_ONLY, FORMAT_VERSION, too_new
from ..chain import is_readable
from ..disk import beside
from .pages import Bytes, Pages, commits, mapped

APPLICATION_ID = int.from_bytes(b"AEKL")

# A version beyond any that there will be is damage, not a newer release.
_LAST_VERSION = 99
_BACKUP = "kernel_backup"
_UNREADABLE = (sqlite3.DatabaseError, UnicodeDecodeError)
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


def create_tables(connection: sqlite3.Connection) -> None:
    from sqlalchemy.dialects import sqlite

    from ..schema import definitions

    statements = [
        *definitions(sqlite.dialect()),
        *(f"CREATE TRIGGER {name} {body}" for name, body in TRIGGERS.items()),
        f"PRAGMA application_id={APPLICATION_ID}",
        f"PRAGMA user_version={FORMAT_VERSION}",
    ]
    connection.executescript(f"BEGIN IMMEDIATE; {';'.join(statements)}; COMMIT")


def make_private(path: Path) -> None:
    """For an empty database that we take over. One that belongs to another user stays as it is."""
    for suffix in ("", "-wal", "-shm"):
        with suppress(FileNotFoundError, PermissionError):
            beside(path, suffix).chmod(0o600)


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
        raise corrupt(name, "its header has changed") if guards else _not_ours(name)
    if FORMAT_VERSION < version <= _LAST_VERSION:
        raise too_new(name, version)
    if not 1 <= version <= FORMAT_VERSION:
        raise corrupt(name, "it has no format version")
    return True


def mark_as_backup(path: Path, marked: bool) -> None:
    """For a closed file. The mark is a view, which no release takes for damage."""
    change = "CREATE VIEW IF NOT EXISTS {} AS SELECT 1" if marked else "DROP VIEW IF EXISTS {}"
    with _connected(path, "mode=rw") as connection:
        connection.executescript(f"PRAGMA journal_mode=DELETE; {change.format(_BACKUP)}")


def is_backup(path: Path) -> bool:
    return bool(_peek(path, "SELECT 1 FROM sqlite_master WHERE name = ?", _BACKUP))


def refuse_foreign(path: Path) -> None:
    """Look at a file that we have no sign of having used, leaving no trace beside it."""
    try:
        with _connected(path, "immutable=1") as connection:
            has_tables(connection, path)
    except _UNREADABLE as error:
        # No connection to it can work, so opening it here costs none its locks.
        with path.open("rb") as file:
            start = file.read(1 << 17)
        marked = start[68:72] == APPLICATION_ID.to_bytes(4) or APPEND_ONLY.encode() in start
        was_a_log = marked or next(Pages(start).rows(), None)
        raise corrupt(path, error) if was_a_log else _not_ours(path) from None


def refuse_wrong_wal(path: Path) -> None:
    """Raise for a WAL that SQLite would silently cut short, or play into the wrong file."""
    # SQLite holds no lock on the WAL, so opening it here drops none.
    with mapped(beside(path, "-wal")) as wal:
        if path.exists() and commits(wal).broken:
            raise corrupt(path, "its WAL has a hole, and the commits after it would be dropped")
        if wal and size_of(path) and (is_backup(path) or _fails_to_continue(wal, path)):
            raise CorruptLog(
                f"{path}-wal belongs to another file than {path}, and would damage it. Neither was "
                "changed. If you put a copy there, run `kernel restore` with the file that you "
                "copied. Otherwise put the right file back, or run `kernel recover`."
            )


def size_of(path: Path) -> int:
    try:
        return path.stat().st_size
    except (FileNotFoundError, NotADirectoryError):
        return 0


def corrupt(name: object, cause: object) -> CorruptLog:
    return CorruptLog(
        f"{name} is damaged ({cause}). Run `kernel recover`, or open it with recover=True, to "
        "carry every readable event into a fresh log."
    )


def _fails_to_continue(wal: Bytes, path: Path) -> bool:
    """Whether the WAL's events do not go on from the file's."""
    if (found := _peek(path, "SELECT coalesce(max(position), 0) FROM events")) is None:
        return False
    ((last,),), leaves_a_gap = found, False
    for position, row, _ in Pages(b"", wal).rows(oldest_first=True):
        if not is_readable(row):
            continue
        if position <= last + 1:
            stored = _peek(path, "SELECT hash FROM events WHERE position = ?", position)
            return bool(stored) and stored != [(row.hash,)]
        leaves_a_gap = True
    return leaves_a_gap


def _peek(path: Path, query: str, *parameters: object) -> list[Any] | None:
    """Ask the file alone, without its WAL, and leave no trace. None if it cannot answer."""
    with suppress(*_UNREADABLE), _connected(path, "immutable=1") as connection:
        return connection.execute(query, parameters).fetchall()
    return None


def _connected(path: Path, options: str) -> closing[sqlite3.Connection]:
    return closing(sqlite3.connect(uri(path, options), uri=True))


def _not_ours(name: object) -> UnsupportedLog:
    return UnsupportedLog(
        f"{name} is not a kernel log, and was left untouched. Choose another path; to bring a "
        "history file into a log, use `kernel import`."
    )
