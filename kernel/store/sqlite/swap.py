"""Putting a fresh file in a log's place, so that a crash at any step loses nothing.

A database and its WAL cannot be renamed in one step, and either is wrong without the other. So
`PATH-recovery` is written first: while it exists nobody opens the log, and recovering again
goes on from it.
"""

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from datetime import UTC, datetime
from pathlib import Path

from ...errors import LockTimeout
from ..disk import FileLock, beside, lock, sync

# Long enough for a process that only looks in, such as another one that wants to recover.
_PATIENCE = 1.0
# The bytes on which each SQLite connection to a file with a WAL holds a shared lock.
_SHARED_FIRST, _SHARED_SIZE = 0x40000002, 510
_SHARING_VIOLATION = 32


def marker(path: Path) -> Path:
    return beside(path, "-recovery")


def fresh_file(path: Path) -> Path:
    """Where the replacement is built."""
    return beside(path, "-recovering") / path.name


def kept_name(path: Path, why: str) -> Path:
    return beside(path, f"{why}{datetime.now(UTC):%Y%m%dT%H%M%S.%f}Z")


@contextmanager
def alone(path: Path) -> Iterator[None]:
    """Keep everyone from opening the log. Raises `LockTimeout` if anyone has it open."""
    with ExitStack() as stack:
        try:
            stack.enter_context(closing(FileLock(beside(path, "-live")))).acquire(_PATIENCE)
            free = not (path.exists() and _open_in_another_program(path))
        except LockTimeout:
            free = False
        if not free:
            raise LockTimeout(
                f"{path} has to be replaced, and is open elsewhere, so it was left as it is. Stop "
                "every program that uses it, then try again."
            )
        yield


def clear(path: Path) -> None:
    """Remove the folder in which a replacement was built."""
    if fresh_file(path).parent.exists():
        shutil.rmtree(fresh_file(path).parent)


def begin(path: Path, note: bytes) -> None:
    """Commit to the swap. `note` is for whoever has to finish it."""
    fresh = fresh_file(path)
    draft = marker(fresh)
    draft.touch(0o600)
    draft.write_bytes(note)
    for written in (fresh, draft, fresh.parent):
        sync(written)
    draft.replace(marker(path))
    sync(path.parent)


def finish(path: Path, kept: Path) -> None:
    fresh = fresh_file(path)
    if fresh.exists():
        for suffix in ("-wal", "-shm", "-journal", ""):
            if beside(path, suffix).exists():
                beside(path, suffix).replace(beside(kept, suffix))
        sync(path.parent)
        for made in (fresh, beside(path, "-live")):
            hand_over(made, kept)
        fresh.replace(path)
        sync(path.parent)
    clear(path)
    marker(path).unlink()
    sync(path.parent)


def hand_over(made: Path, log: Path) -> None:
    """What an administrator's recovery makes must not lock the agent out of its log."""
    if sys.platform != "win32" and os.geteuid() == 0 and log.exists():
        os.chown(made, log.stat().st_uid, log.stat().st_gid, follow_symlinks=False)


def _open_in_another_program(path: Path) -> bool:
    """The sqlite3 shell, for one, knows nothing of `PATH-live`."""
    if sys.platform == "win32":
        # Any program that has it open would stop the swap halfway, so try a harmless rename.
        try:
            path.rename(path)
        except PermissionError as error:
            if error.winerror == _SHARING_VIOLATION:
                return True
            raise
        return False
    with path.open("r+b") as file:
        return not lock(file.fileno(), False, _SHARED_FIRST, _SHARED_SIZE)
