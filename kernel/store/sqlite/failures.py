"""SQLite's and the system's errors, as ours."""

import errno
import re
import sqlite3

from ...errors import CorruptLog, DiskFull, KernelError, ReadOnlyLog, StorageError
from ..disk import timed_out

# For `VACUUM INTO`.
_LEAST_VERSION = (3, 27)

_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
# Damage to the header, or to a name in the schema's text, shows only as a plain SQLITE_ERROR.
_ALTERED = re.compile("no such (table|column)|has no column|unsupported file format")
_NOT_WRITABLE = (sqlite3.SQLITE_READONLY, sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_PERM)
# A quota or a file size limit is reported as a failed write, not as SQLITE_FULL.
_NO_ROOM = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE, sqlite3.SQLITE_IOERR_SHMSIZE)

FAILURES = (sqlite3.Error, OSError, UnicodeDecodeError)


class Lacking(StorageError):
    """This build of SQLite cannot do it, so neither recovering nor rebuilding would help."""


def translate(error: BaseException, name: object, timeout: float) -> KernelError:
    code = getattr(error, "sqlite_errorcode", 0)
    number = getattr(error, "errno", None)
    if code & 0xFF in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED):
        return timed_out(name, timeout)
    if code in _NO_ROOM or number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return DiskFull(
            f"There is no room to write {name}. The log is whole: free space and retry."
        )
    if code & 0xFF in _NOT_WRITABLE or number in (errno.EACCES, errno.EPERM, errno.EROFS):
        return ReadOnlyLog(
            f"{name} or its folder cannot be opened for writing. Check their owner and "
            "permissions, or open the log with read_only=True."
        )
    plain = str(error) if code & 0xFF == sqlite3.SQLITE_ERROR else ""
    if code & 0xFF in _DAMAGE or _ALTERED.search(plain) or isinstance(error, UnicodeDecodeError):
        return corrupt(name, error)
    if "no such module: fts5" in plain:
        return _lacking("Search and recall need SQLite's FTS5 extension")
    if plain and sqlite3.sqlite_version_info < _LEAST_VERSION:
        return _lacking("This needs SQLite {}.{} or later".format(*_LEAST_VERSION))
    return StorageError(f"{name} could not be used: {error}.")


def corrupt(name: object, cause: object) -> CorruptLog:
    return CorruptLog(
        f"{name} is damaged ({cause}). Run `kernel recover`, or open it with recover=True, to "
        "carry every readable event into a fresh log."
    )


def orphaned_wal(name: object) -> CorruptLog:
    return CorruptLog(
        f"{name} is missing or empty, but {name}-wal holds its latest events. If you moved the "
        "log, put it back or move the -wal with it. Otherwise run `kernel recover` to save those "
        "events, or delete the -wal to start afresh."
    )


def foreign_wal(name: object) -> CorruptLog:
    return CorruptLog(
        f"{name}-wal belongs to another file than {name}, and would damage it. Neither was "
        f"changed. If you put a copy there, run `kernel restore` with the file that you copied. "
        "Otherwise put the right file back, or run `kernel recover`."
    )


def _lacking(need: str) -> Lacking:
    return Lacking(
        f"{need}, which this Python lacks (it has SQLite {sqlite3.sqlite_version}). The log is "
        "whole. Use another build of Python, such as python.org's or conda-forge's."
    )
