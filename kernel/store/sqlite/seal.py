"""Noticing, with one `stat`, that something other than this library has written to a file.

Checksums would have every query read the whole file. The seal is the file's size and time as we
left them, so it misses what changes beneath the file system, such as a failing disk.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import FileIO
from pathlib import Path

# Windows lets nobody else touch the first byte of a lock file.
_OFFSET = 1
_WIDTH = 48
# What a crash leaves. The journal keeps that file sound, so it is taken as it is.
_IN_USE = b"in use".ljust(_WIDTH)
_BACKDATE_NS = 2 * 10**9


class Seal:
    def __init__(self) -> None:
        self._was_broken = False

    @contextmanager
    def opened(self, file: Path, lock: Path) -> Iterator[None]:
        """Delete `file` if it is not as it was left. Seal it afterwards, in the held `lock`."""
        with FileIO(lock, "r+") as seal:
            seal.seek(_OFFSET)
            found = _state(file)
            broken = seal.read(_WIDTH) not in (found, _IN_USE)
            # Never twice running: where a file's time does not hold still, no rebuild would end.
            if broken and not self._was_broken:
                file.unlink(missing_ok=True)
            self._was_broken = broken
            _note(seal, _IN_USE)
            try:
                yield
            finally:
                if _state(file) != found:
                    _backdate(file)
                with suppress(OSError):
                    _note(seal, _state(file))


def _note(seal: FileIO, state: bytes) -> None:
    seal.seek(_OFFSET)
    seal.write(state)


def _backdate(file: Path) -> None:
    """Or else a write within the same tick of the clock would leave the time as it is."""
    with suppress(OSError):
        times = file.stat()
        os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns - _BACKDATE_NS))


def _state(file: Path) -> bytes:
    try:
        found = file.stat()
    except FileNotFoundError:
        return b"absent".ljust(_WIDTH)
    return f"{found.st_size} {found.st_mtime_ns}".encode().ljust(_WIDTH)
