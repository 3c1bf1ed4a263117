"""SQLite's and the system's errors, as ours."""

import errno
import sqlite3

from ...errors import CorruptLog, DiskFull, KernelError, ReadOnlyLog, StorageError
from .locks import timed_out

# Damage to the schema's own text shows as a plain error in a statement that is known to be right.
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)
_NOT_WRITABLE = (sqlite3.SQLITE_READONLY, sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_PERM)
# A quota or a file size limit is reported as a failed write, not as SQLITE_FULL.
_NO_ROOM = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE, sqlite3.SQLITE_IOERR_SHMSIZE)

FAILURES = (sqlite3.Error, OSError, UnicodeDecodeError)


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
    if code & 0xFF in _DAMAGE or isinstance(error, UnicodeDecodeError):
        return corrupt(name, error)
    return StorageError(f"{name} could not be used: {error}.")


def corrupt(name: object, cause: object) -> CorruptLog:
    return CorruptLog(
        f"{name} is damaged ({cause}). Run `kernel recover`, or open it with recover=True, to "
        "carry every readable event into a fresh log."
    )
