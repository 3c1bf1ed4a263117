"""Writing a file so that it is either the old one or the whole new one."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from ..errors import InvalidInput, StorageError
from ..journal.journal import Journal
from ..store.disk import create_folders, sync
from .agents_database import is_database
from .sources import is_part_of


@contextmanager
def replacing(journal: Journal, target: str | os.PathLike[str] | IO[bytes]) -> Iterator[IO[bytes]]:
    """A file that takes the place of `target` once written, or `target` itself if that is open.

    A new file has mode 0600.
    """
    if not isinstance(target, str | os.PathLike):
        yield target
        return
    path = Path(os.path.expanduser(target))
    if is_part_of(journal, path):
        raise InvalidInput(f"{path} is a file of the log itself. Export to another file.")
    try:
        if path.is_dir():
            raise InvalidInput(f"{path} is a folder. Name a file in it.")
        if path.is_file() and is_database(path):
            raise InvalidInput(f"{path} is a database. Export to another file.")
        # A pipe or a device cannot be replaced, only written to.
        special = path.exists() and not path.is_file()
        with path.open("wb") if special else _draft(path.resolve()) as file:
            yield file
    except BrokenPipeError:
        raise
    except OSError as error:
        raise StorageError(
            f"Cannot write {path}: {error.strerror}. Check its folder and the disk, and close any "
            "program that has it open."
        ) from error


@contextmanager
def _draft(path: Path) -> Iterator[IO[bytes]]:
    create_folders(path, gitignore=False)  # An export, such as a fixture, may be meant for git.
    handle, draft = tempfile.mkstemp(".part", ".export-", path.parent)
    try:
        with open(handle, "wb") as file:
            yield file
        sync(Path(draft))
        # Windows has only a read-only flag, with which a draft that failed could not be deleted.
        if os.name == "posix" and path.exists():
            shutil.copymode(path, draft)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)
