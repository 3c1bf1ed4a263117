"""Noticing, with one `stat`, that something other than this library has written to a file.

Checksums would have every query read the whole file. Instead, its lock file notes its size and
time as we left them. That misses what changes beneath the file system, such as a failing disk.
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


@contextmanager
def watching(file: Path, lock: Path, *, delete: bool) -> Iterator[bool]:
    """Around each use of `file`, with `lock` held. Gives whether it changed since the last use.

    With `delete`, a file that has changed is deleted first.
    """
    with FileIO(lock, "r+") as note:
        note.seek(_OFFSET)
        found = _state(file)
        changed = note.read(_WIDTH) not in (found, _IN_USE)
        if changed and delete:
            file.unlink(missing_ok=True)
        _write(note, _IN_USE)
        try:
            yield changed
        finally:
            if _state(file) != found:
                _backdate(file)
            with suppress(OSError):
                _write(note, _state(file))


def _write(note: FileIO, state: bytes) -> None:
    note.seek(_OFFSET)
    note.write(state)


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
