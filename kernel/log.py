"""Opening a log, and reading it whole."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Literal, Self

from .appending import check_user
from .errors import InvalidInput, LockTimeout, StorageError
from .events import Record
from .inputs import RESERVED, When, check_count, check_name
from .journal import pages as reading
from .session import Session
from .store import checking, open_store

if TYPE_CHECKING:
    from .store.base import Store
    from .upkeep.results import Backup, ErasureReport, Verification

_POLL_SECONDS = 0.05


class Log:
    """An open log, from `kernel.open`. Threads, tasks and forked processes may share it."""

    def __init__(
        self, store: "Store", redact: bool, max_event_bytes: int, max_note_chars: int
    ) -> None:
        self._store = store
        self._redact = redact
        self._max_event_bytes = max_event_bytes
        self._max_note_chars = max_note_chars
        self._unmasked: dict[tuple[str, int], Any] = {}
        self._closed = False

    def __repr__(self) -> str:
        return f"<Log {self._store.name}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def session(self, id: str = "default", *, user: str | None = None) -> Session:
        """The session with this id. Raises `WrongUser` if it exists and is not that user's."""
        check_name("session id", id)
        if id.startswith(RESERVED):
            raise InvalidInput(f'Session ids that start with "{RESERVED}" are reserved.')
        return self._session(id, user)

    def read(self, after: int = 0) -> Iterator[Record]:
        """Every record after position `after`, in order, streamed."""
        check_count("after", after)
        return reading.log_records(self._store, after)

    def follow(self, after: int = 0) -> Iterator[Record]:
        """As `read`, then each new record as it comes, until the log is closed."""
        check_count("after", after)
        return self._follow(after)

    def verify(self, *, against: str | None = None) -> "Verification":
        """Check the database and every hash chain, and name each event that is not as written.

        `against` is the `digest` of an earlier check: the log must still begin with those events.
        """
        from .upkeep.verification import verify

        return verify(self._store, against)

    def backup(self, path: str | os.PathLike[str]) -> "Backup":
        """Write a verified, private copy, itself a SQLite log, while others go on writing.

        `path` is a new file, or a folder in which one is named after the time.
        """
        from .upkeep.backups import backup

        return backup(self, path)

    def erase(
        self,
        *,
        session: str | None = None,
        seq: int | None = None,
        user: str | None = None,
        before: When | None = None,
        dry_run: bool = False,
    ) -> "ErasureReport":
        """Remove for good the content of a `session`, its event `seq`, or a `user`'s sessions.

        `before` picks sessions idle since then, less notes in force and what a live fork builds
        on. Given several, a session must match them all. Backups keep their copies. After
        `ErasureIncomplete` or a crash, the same call finishes the job.
        """
        from .upkeep.erasing import erase
        from .upkeep.selecting import selection

        return erase(self, selection(session, seq, user, before), dry_run)

    def close(self) -> None:
        """Let go of the database. Nothing is waiting to be written."""
        self._closed = True
        self._store.close()

    def _follow(self, after: int) -> Iterator[Record]:
        while not self._closed:
            try:
                upto = after
                # A long append elsewhere delays what comes after it, and that is all.
                with suppress(LockTimeout):
                    upto = self._store.settled(after)
                yield from reading.log_records(self._store, after, upto)
            except StorageError:
                if self._closed:
                    return
                raise
            if upto <= after:
                time.sleep(_POLL_SECONDS)
            after = max(after, upto)

    def _session(self, id: str, user: str | None = None) -> Session:
        chat = Session(self, id, user)
        if user is not None:
            check_name("user", user)
            check_user(chat._head(), user)
        return chat

    def _topic(self, topic: str, user: str | None = None) -> list[Record]:
        found = reading.intact(checking.records(self._store.read_topic(topic, user)))
        return sorted(found, key=lambda record: record.position)


def open(
    target: str | os.PathLike[str] | None = None,
    *,
    durability: Literal["full", "normal"] = "full",
    read_only: bool = False,
    redact: bool = False,
    recover: bool = False,
    timeout: float = 15.0,
    max_event_bytes: int = 32 * 1024 * 1024,
    max_note_chars: int = 500,
) -> Log:
    """Open a log, creating it if need be.

    `target` is a path, ":memory:" or a URL: by default $KERNEL_LOG, then agent_data/log.db.
    `durability="normal"` is faster, and may lose the last appends if the power fails.
    `redact` masks secrets before they are stored. `recover` verifies the file first, and
    rebuilds it if it is damaged. `timeout` is the seconds to wait for another writer.
    """
    # Imported here so that `import kernel` does not pay for SQLAlchemy.
    from .store.base import Options

    if durability not in ("full", "normal"):
        raise InvalidInput(f'durability must be "full" or "normal", not {durability!r}.')
    if not isinstance(timeout, int | float) or not 0 <= timeout <= 86_400:
        raise InvalidInput(f"timeout must be from 0 to 86,400 seconds, not {timeout!r}.")
    if recover and read_only:
        raise InvalidInput("Recovery writes a fresh log, so it cannot go with read_only=True.")
    check_count("max_event_bytes", max_event_bytes, least=1024)
    check_count("max_note_chars", max_note_chars, least=1)
    options = Options(durability == "full", read_only, timeout)
    if recover:
        from .upkeep.recovery import open_recovered
    store = (open_recovered if recover else open_store)(target, options)
    return Log(store, redact, max_event_bytes, max_note_chars)
