"""Marks as locks on single bytes of `PATH-calls`."""

import os
from pathlib import Path
from weakref import WeakValueDictionary

from .. import process_forks
from ..disk import lock_bytes, unlock_bytes
from ..marks import Marks
from .failures import translate


class FileMarks(Marks):
    """The file is open only while it has a mark, so closing a log has nothing to do here."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._fd: int | None = None
        self._places: set[int] = set()
        super().__init__()

    def _lock(self, key: int, shared: bool) -> bool:
        if key in self._places:
            return True
        try:
            if self._fd is None:
                self._fd = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)
            self._places.add(key)
            return lock_bytes(self._fd, key, 1, shared)
        except OSError as error:
            raise translate(error, self._path, 0) from error

    def _unlock(self, key: int) -> None:
        if self._fd is not None:
            unlock_bytes(self._fd, key, 1)
        self._places.discard(key)
        if not self._places:
            self._disown()

    def _disown(self) -> None:
        fd, self._fd, self._places = self._fd, None, set()
        if fd is not None:
            os.close(fd)


_by_path: WeakValueDictionary[Path, FileMarks] = WeakValueDictionary()


def marks_in(path: Path) -> FileMarks:
    """One for the whole process, whose byte locks POSIX neither tells apart nor closes apart."""
    with process_forks.held_off:
        return _by_path.get(path) or _by_path.setdefault(path, FileMarks(path))
