"""The server's errors, as ours. Their details can quote a row, so only the first line is kept."""

import psycopg
from psycopg import errors

from ...errors import (
    ConnectionLost,
    CorruptLog,
    DiskFull,
    KernelError,
    LockTimeout,
    ReadOnlyLog,
    StorageError,
)

MISSING = (
    errors.InvalidSchemaName,
    errors.UndefinedTable,
    errors.UndefinedColumn,
    errors.UndefinedFunction,
)


def is_lost(error: psycopg.Error) -> bool:
    if error.sqlstate is None:
        return isinstance(error, psycopg.OperationalError)
    return error.sqlstate.startswith(("08", "57P", "25P03"))


def cause(error: psycopg.Error) -> str:
    text = error.diag.message_primary or str(error).partition("\n")[0]
    return " ".join(text.rpartition("failed: ")[2].removeprefix("FATAL:").split()).rstrip(".")


def translate(error: psycopg.Error, name: str, timeout: float) -> KernelError:
    if is_lost(error):
        return ConnectionLost(
            f"{name} could not be reached ({cause(error)}), and nothing was written. Check the "
            "URL and the server, then retry."
        )
    if isinstance(error, errors.LockNotAvailable | errors.DeadlockDetected):
        return timed_out(name, timeout)
    if isinstance(error, errors.DiskFull):
        return DiskFull(
            f"The server of {name} has no room. The log is whole: free space and retry."
        )
    if isinstance(error, errors.InsufficientPrivilege | errors.ReadOnlySqlTransaction):
        return ReadOnlyLog(
            f"The server refused this on {name} ({cause(error)}). Connect as the role that owns "
            "the log, or grant this one what it needs."
        )
    if isinstance(error, (errors.DataCorrupted, errors.IndexCorrupted)):
        return CorruptLog(f"{name} is damaged ({cause(error)}). Restore it from a backup.")
    if isinstance(error, MISSING):
        return StorageError(
            f"Part of {name} has been dropped ({cause(error)}). Restore it from a backup."
        )
    return StorageError(f"{name} could not be used: {cause(error)}.")


def timed_out(name: str, timeout: float) -> LockTimeout:
    return LockTimeout(
        f"{name} was held by another writer for more than {timeout:g} s, and nothing was "
        "written. Retry, or open the log with a longer timeout."
    )


def in_doubt(name: str) -> ConnectionLost:
    return ConnectionLost(
        f"The connection to {name} was lost during a write, which is either stored whole or not "
        "at all. Retry with the same `key` or `expect`, or read the session first."
    )
