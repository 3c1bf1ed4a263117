"""Locks between processes, on files beside the log. The system frees them when a process dies."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from io import FileIO
from pathlib import Path

from ...errors import LockTimeout
from ...polling import tries

if sys.platform == "win32":
    import msvcrt

    def _lock(fd: int, shared: bool) -> None:
        # Windows has no shared form, and needs none: it will not rename a file that is open.
        if not shared:
            msvcrt.locking(fd, msvcrt.LK_NBLCK, 1)

    def _unlock(fd: int) -> None:
        # As with flock, letting go of what is not held is no error.
        with suppress(PermissionError):
            msvcrt.locking(fd, msvcrt.LK_UNLCK, 1)

    def _mark(fd: int, place: int, on: bool) -> None:
        os.lseek(fd, place, os.SEEK_SET)
        msvcrt.locking(fd, msvcrt.LK_NBLCK if on else msvcrt.LK_UNLCK, 1)

else:
    from fcntl import LOCK_EX, LOCK_NB, LOCK_SH, LOCK_UN, flock, lockf

    def _lock(fd: int, shared: bool) -> None:
        flock(fd, (LOCK_SH if shared else LOCK_EX) | LOCK_NB)

    def _unlock(fd: int) -> None:
        flock(fd, LOCK_UN)

    def _mark(fd: int, place: int, on: bool) -> None:
        lockf(fd, LOCK_EX | LOCK_NB if on else LOCK_UN, 1, place)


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
        try:
            return _lock(self._fd, shared)
        except (BlockingIOError, PermissionError):
            pass
        for _ in tries(timeout, _LONGEST_PAUSE):
            with suppress(BlockingIOError, PermissionError):
                return _lock(self._fd, shared)
        raise timed_out(self.path, timeout)

    def release(self) -> None:
        _unlock(self._fd)

    def close(self) -> None:
        self._file.close()


@contextmanager
def holding(path: Path, timeout: float) -> Iterator[None]:
    lock = FileLock(path)
    try:
        lock.acquire(timeout)
        yield
    finally:
        lock.close()


@contextmanager
def marking(path: Path, place: int) -> Iterator[bool]:
    """Lock one byte of a file, if no other process has it."""
    fd = _kept_open(path)
    try:
        _mark(fd, place, True)
    except (BlockingIOError, PermissionError):
        yield False
        return
    try:
        yield True
    finally:
        _mark(fd, place, False)


@cache
def _kept_open(path: Path) -> int:
    # Closing any descriptor of a file drops every byte lock that the process has on it.
    return os.open(path, os.O_RDWR | os.O_CREAT, 0o600)


def timed_out(name: object, timeout: float) -> LockTimeout:
    return LockTimeout(
        f"{name} was locked by another writer for more than {timeout:g} s, and nothing was "
        "written. Retry, or open the log with a longer timeout."
    )
