"""Files that are private and durable, and locks on them that end when their process dies."""

import os
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from io import FileIO
from pathlib import Path

from ..polling import tries
from .base import timed_out

_LONGEST_PAUSE = 0.003


def beside(path: Path, suffix: str) -> Path:
    return path.with_name(path.name + suffix)


def create_folders(path: Path, *, gitignore: bool = True) -> None:
    """Make the folders that a file needs: on POSIX, for their owner alone."""
    for folder in reversed(path.parents):
        if not folder.exists():
            folder.mkdir(mode=0o700, exist_ok=True)
            if gitignore and folder == path.parent:
                (folder / ".gitignore").touch(0o600)
                (folder / ".gitignore").write_text("*\n")


def create_private(path: Path) -> None:
    """Make the file, if there is none, and its folders: on POSIX, for their owner alone."""
    create_folders(path)
    with suppress(FileExistsError):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))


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
        # There, fsync leaves the data in the drive's cache. Not every file system can do better.
        with suppress(OSError):
            fcntl.fcntl(fd, fcntl.F_FULLFSYNC)
            return
    os.fsync(fd)


class FileLock:
    """For one thread at a time. Closing it lets go, unless a forked process shares it."""

    def __init__(self, path: Path, *, create: bool = True) -> None:
        self.path = path
        self._file = FileIO(os.open(path, os.O_RDONLY | (os.O_CREAT if create else 0), 0o600))
        self._fd = self._file.fileno()

    def acquire(self, timeout: float, *, shared: bool = False) -> None:
        # Every append comes this way and nearly always finds it free, so the loop is set up later.
        if lock(self._fd, shared):
            return
        if not any(lock(self._fd, shared) for _ in tries(timeout, _LONGEST_PAUSE)):
            raise timed_out(self.path, timeout)

    def release(self) -> None:
        unlock(self._fd)

    def close(self) -> None:
        # Windows may take its time to free the locks of a file that was closed.
        if sys.platform == "win32" and not self._file.closed:
            self.release()
        self._file.close()


@contextmanager
def holding(path: Path, timeout: float) -> Iterator[None]:
    with closing(FileLock(path)) as held:
        held.acquire(timeout)
        yield


# `lock` takes a whole file, or `length` of its bytes, and gives False if another is in the way.
# To `unlock` what is not held is no error.
if sys.platform == "win32":
    import ctypes
    import msvcrt
    from ctypes.wintypes import DWORD, HANDLE, LPVOID

    _FAIL_IMMEDIATELY, _EXCLUSIVE = 1, 2
    _LOCK_VIOLATION, _NOT_LOCKED = 33, 158

    class _Overlapped(ctypes.Structure):
        _fields_ = (("internal", LPVOID * 2), ("offset", ctypes.c_uint64), ("event", HANDLE))

    # Unlike `msvcrt.locking`, these can share, and need no seek for threads to race.
    _kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
    _kernel32.LockFileEx.argtypes = (HANDLE, *[DWORD] * 4, ctypes.POINTER(_Overlapped))
    _kernel32.UnlockFileEx.argtypes = (HANDLE, *[DWORD] * 3, ctypes.POINTER(_Overlapped))

    def lock(fd: int, shared: bool, start: int = 0, length: int = 0) -> bool:
        """The first byte stands for the whole file."""
        flags = _FAIL_IMMEDIATELY | (0 if shared else _EXCLUSIVE)
        handle = msvcrt.get_osfhandle(fd)
        if _kernel32.LockFileEx(handle, flags, 0, length or 1, 0, _Overlapped(offset=start)):
            return True
        _raise_unless(_LOCK_VIOLATION)
        return False

    def unlock(fd: int, start: int = 0, length: int = 0) -> None:
        handle = msvcrt.get_osfhandle(fd)
        if not _kernel32.UnlockFileEx(handle, 0, length or 1, 0, _Overlapped(offset=start)):
            # Windows says the first, and Wine the second.
            _raise_unless(_NOT_LOCKED, _LOCK_VIOLATION)

    def _raise_unless(*expected: int) -> None:
        if (code := ctypes.get_last_error()) not in expected:
            raise ctypes.WinError(code)

else:
    import fcntl

    def lock(fd: int, shared: bool, start: int = 0, length: int = 0) -> bool:
        """Bytes are held by the process, and closing any descriptor of the file lets them go."""
        how = (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB
        try:
            fcntl.lockf(fd, how, length, start) if length else fcntl.flock(fd, how)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def unlock(fd: int, start: int = 0, length: int = 0) -> None:
        fcntl.lockf(fd, fcntl.LOCK_UN, length, start) if length else fcntl.flock(fd, fcntl.LOCK_UN)
