"""Verified copies of a log, made while agents write."""

import os
import re
from contextlib import closing
from datetime import UTC, datetime
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory

from msgspec import Struct

from ..errors import InvalidInput, StorageError
from ..inputs import check_count
from ..progress import stage
from ..store import open_store
from ..store.base import Options, Store
from ..store.disk import beside, create_folders, sync
from ..store.sqlite.layout import mark_as_backup
from .verify import require_sound


class Backup(Struct, frozen=True):
    """A verified copy of a log."""

    path: str
    events: int
    digest: str


def backup(store: Store, path: str | os.PathLike[str]) -> Backup:
    target = _checked(path)
    if target.is_dir() or os.fspath(path).endswith(("/", os.sep)):
        target /= f"{_stem(store)}-{datetime.now(UTC):%Y%m%dT%H%M%S.%f}Z.db"
    # A WAL that was left there would be played into the copy.
    if target in store.files() or target.exists() or beside(target, "-wal").exists():
        raise InvalidInput(f"{target} is taken, and a backup replaces nothing. Choose a new name.")
    try:
        create_folders(target)
        with TemporaryDirectory(prefix=".partial-backup-", dir=target.parent) as folder:
            copy = Path(folder, "log.db")
            with stage("Copying"):
                store.snapshot(copy)
            mark_as_backup(copy, True)
            with closing(open_store(copy, Options(read_only=True))) as copied:
                found = require_sound(copied, "No backup was made of a damaged log.")
            sync(copy)
            # Claims the name, in case it was taken meanwhile.
            target.touch(0o600, exist_ok=False)
            copy.replace(target)
        sync(target.parent)
    except OSError as error:
        raise StorageError(
            f"No backup could be written to {target} ({error.strerror}). Choose another place."
        ) from error
    return Backup(str(target), found.events, str(found.digest))


def rotate(store: Store, folder: str | os.PathLike[str], keep: int = 7) -> Backup:
    """Back up into `folder`, then delete all but the latest `keep` of this log's backups there."""
    check_count("keep", keep, least=1)
    made = backup(store, f"{_checked(folder)}{os.sep}")
    newest = Path(made.path)
    ours = re.compile(rf"{_stem(store)}-\d{{8}}T\d{{6}}\.\d{{6}}Z\.db")
    older = [f for f in newest.parent.iterdir() if ours.fullmatch(f.name) and f != newest]
    for old in sorted(older, reverse=True)[keep - 1 :]:
        # Opening a backup leaves files beside it, and derived data repeats its text.
        for file in (*old.parent.glob(f"{old.name}-*"), old):
            try:
                file.unlink(missing_ok=True)
            except OSError as error:
                raise StorageError(
                    f"{newest} was written, but the older {file} could not be deleted "
                    f"({error.strerror}). Close any program that has it open."
                ) from error
    return made


def _checked(path: str | os.PathLike[str]) -> Path:
    name = os.fspath(path) if isinstance(path, str | os.PathLike) else ""
    if not name or name == ":memory:" or "\0" in name or "://" in name:
        raise InvalidInput("A backup needs the path of a new file, or of a folder.")
    return Path(name).expanduser().resolve()


def _stem(store: Store) -> str:
    """Differs by log, so that logs that share a folder do not prune one another's backups."""
    return f"log-{sha256(os.fsencode(store.name)).hexdigest()[:8]}"
