"""Locks between processes, on files beside the log. The system frees them when a process dies."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import FileIO
from pathlib import Path

from ..errors import LockTimeout
from ..polling import tries

if sys.platform == "win32":
    from .windows_locks import lock_bytes as lock_bytes
    from .windows_locks import unlock_bytes as unlock_bytes

    def _lock(fd: int, shared: bool) -> bool:
        return lock_bytes(fd, 0, 1, shared)

    def _unlock(fd: int) -> None:
        unlock_bytes(fd, 0, 1)

else:
    from fcntl import LOCK_EX, LOCK_NB, LOCK_SH, LOCK_UN, flock, lockf

    def lock_bytes(fd: int, start: int, length: int, shared: bool) -> bool:
        """False if another process is in the way. Closing any descriptor of the file lets go."""
        try:
            lockf(fd, (LOCK_SH if shared else LOCK_EX) | LOCK_NB, length, start)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def unlock_bytes(fd: int, start: int, length: int) -> None:
        lockf(fd, LOCK_UN, length, start)

    def _lock(fd: int, shared: bool) -> bool:
        try:
            flock(fd, (LOCK_SH if shared else LOCK_EX) | LOCK_NB)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def _unlock(fd: int) -> None:
        flock(fd, LOCK_UN)


_LONGEST_PAUSE = 0.003


def beside(path: Path, suffix: str) -> Path:
    return path.with_name(path.name + suffix)


class FileLock:
    """For one thread at a time. Closing it lets go, unless a forked process shares it."""

    def __init__(self, path: Path, *, create: bool = True) -> None:
        self.path = path
        self._file = FileIO(os.open(path, os.O_RDONLY | (os.O_CREAT if create else 0), 0o600))
        self._fd = self._file.fileno()

    def acquire(self, timeout: float, *, shared: bool = False) -> None:
        # Every append comes this way and nearly always finds it free, so the loop is set up later.
        if _lock(self._fd, shared):
            return
        if not any(_lock(self._fd, shared) for _ in tries(timeout, _LONGEST_PAUSE)):
            raise timed_out(self.path, timeout)

    def release(self) -> None:
        _unlock(self._fd)

    def close(self) -> None:
        # Windows may take its time to free the locks of a file that was closed.
        if sys.platform == "win32" and not self._file.closed:
            self.release()
        self._file.close()


@contextmanager
def holding(path: Path, timeout: float) -> Iterator[None]:
    lock = FileLock(path)
    try:
        lock.acquire(timeout)
        yield
    finally:
        lock.close()


def timed_out(name: object, timeout: float) -> LockTimeout:
    return LockTimeout(
        f"{name} was locked by another writer for more than {timeout:g} s, and nothing was "
        "written. Retry, or open the log with a longer timeout."
    )


def create_folders(path: Path, *, gitignore: bool = True) -> None:
    """Make the folders that a file needs: on POSIX, for their owner alone."""
    for folder in reversed(path.parents):
        if not folder.exists():
            folder.mkdir(mode=0o700, exist_ok=True)
            if gitignore and folder == path.parent:
                (folder / ".gitignore").touch(0o600)
                (folder / ".gitignore").write_text("*\n")


def sync(path: Path) -> None:
    """Make a closed file, or the names in a folder, durable."""
    if not path.is_dir():
        # In the text mode of `os.open`, Windows would cut off a last byte of 0x1A.
        with path.open("r+b") as file:
            flush(file.fileno())
    elif sys.platform != "win32":
        fd = os.open(path, os.O_RDONLY)
        try:
            flush(fd)
        finally:
            os.close(fd)


def flush(fd: int) -> None:
    if sys.platform == "darwin":
        import fcntl

        # There, fsync leaves the data in the drive's cache. Not every file system can do better.
        with suppress(OSError):
            fcntl.fcntl(fd, fcntl.F_FULLFSYNC)
            return
    os.fsync(fd)


def create_private(path: Path) -> None:
    """Make the file, if there is none, and its folders: on POSIX, for their owner alone."""
    create_folders(path)
    try:
        os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
    except FileExistsError:
        return
