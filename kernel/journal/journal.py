"""An open log, as the layers below `Log` see it."""

import time
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING
from weakref import WeakSet

from ..errors import LockTimeout, StorageError
from ..events import Record
from ..redaction.sealing import unsealer
from ..store import codec as checking
from . import pages
from .cache import Cache
from .policy import Policy
from .unmasked import Unmasked

if TYPE_CHECKING:
    from ..store.base import Store

_POLL_SECONDS = 0.05


class Journal:
    """The store, its policy, and what is kept in memory. A `Stream` is one session of it."""

    def __init__(self, store: "Store", policy: Policy | None = None) -> None:
        self.store = store
        self.policy = policy or Policy()
        self.cache = Cache()
        self.unmasked = Unmasked()
        # For each session that this process is inside a run of, the turns that it holds there.
        self.workers: dict[str, WeakSet[object]] = {}
        self.closed = False

    def topic(self, topic: str, user: str | None = None) -> list[Record]:
        """A topic's records in every session, or in those of one user, oldest first."""
        rows = self.store.read_topic(topic, user)
        found = pages.intact(checking.records(rows, unsealer(self.store)))
        return sorted(found, key=lambda record: record.position)

    def follow(self, after: int) -> Iterator[Record]:
        """Every record after a position, as it comes, until the log is closed."""
        while not self.closed:
            try:
                upto = after
                # A long append elsewhere delays what comes after it, and that is all.
                with suppress(LockTimeout):
                    upto = self.store.settled(after)
                yield from pages.log_records(self.store, after, upto)
            except StorageError:
                if self.closed:
                    return
                raise
            if upto <= after:
                time.sleep(_POLL_SECONDS)
            after = max(after, upto)

    def close(self) -> None:
        self.closed = True
        self.cache.clear()
        self.store.close()
