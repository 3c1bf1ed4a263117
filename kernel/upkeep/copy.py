"""Copying a log, row for row, to another place on any backend.

The target is always a beginning of the source, cut between appends. So it needs no record of
its own progress: comparing the two shows where to go on.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import closing

from msgspec import Struct

from ..errors import CorruptLog, InvalidInput
from ..store import locate, open_store
from ..store.base import PAGE, Options, Store
from ..store.chain import Row
from .erase import clear_derived, one_at_a_time
from .verify import first_problem, require_sound, verify

_ROWS_AT_ONCE = 2000
_BYTES_AT_ONCE = 1 << 22


class Copied(Struct, frozen=True):
    """A verified copy. It holds `events`, of which this run `added` some and `erased` others."""

    source: str
    target: str
    events: int
    added: int
    erased: int
    digest: str


def copy(
    source: Store, target: str | os.PathLike[str], progress: Callable[[int, int], object] | None
) -> Copied:
    if locate(target or "")[1] == ":memory:":
        raise InvalidInput("A copy in memory would be gone at once. Name a path or a URL.")
    digest = require_sound(source).digest
    with closing(open_store(target, Options())) as store:
        if store.name == source.name:
            raise InvalidInput(f"{store.name} is the source itself. Name another target.")
        copier = _Copier(source, store, progress)
        # An erasure during a pass may have blanked rows that were already copied.
        while True:
            erasures = _erasures(source)
            copier.catch_up(erasures)
            if _erasures(source) == erasures:
                break
        found = verify(store, digest)
    if found.digest is None:
        raise CorruptLog(f"The copy at {store.name} is not sound. {first_problem(found)}")
    return Copied(source.name, store.name, found.events, copier.added, copier.erased, found.digest)


class _Copier:
    def __init__(
        self, source: Store, target: Store, progress: Callable[[int, int], object] | None
    ) -> None:
        self.added = self.erased = 0
        self._source, self._target = source, target
        self._progress = progress or (lambda done, total: None)
        self._source_end = self._target_end = 0

    def catch_up(self, erasures: int) -> None:
        self._target_end = self._target.last_position()
        self._source_end = self._source.last_position()
        rows = _rows(self._source)
        blanked = self._compare(rows)
        if self._target_end:
            with one_at_a_time(self._target):
                self._carry_erasures(blanked, _erasures(self._target) < erasures)
        for position, chunk in _chunks(rows, self._source_end):
            self._add(chunk)
            self._progress(min(position, self._source_end), self._source_end)
        self._progress(self._source_end, self._source_end)

    def _compare(self, rows: Iterator[tuple[int, Row]]) -> list[Row]:
        """Pass the rows that the target has. Gives those that have been erased since."""
        blanked = []
        for number, (_, held) in enumerate(_rows(self._target)):
            position, row = next(rows, (0, None))
            if row is None or row.hash != held.hash:
                raise InvalidInput(
                    f"{self._target.name} is not an earlier copy of {self._source.name}: they part "
                    f'at its event {held.seq} of session "{held.session}". Copy to a new place, '
                    "or merge them with `kernel export` and `kernel import`."
                )
            if row.body is None and held.body is not None:
                blanked.append(row)
            if number % _ROWS_AT_ONCE == 0:
                self._progress(min(position, self._source_end), self._source_end)
        return blanked

    def _carry_erasures(self, blanked: list[Row], unrecorded: bool) -> None:
        """Before their `Erasure` events are copied, so that a clean-up that fails is repeated."""
        target, users = self._target, {head.id: head.user for head in self._source.sessions()}
        with target.exclusive(None):
            for head in target.sessions():
                if (user := users.get(head.id)) is not None and user != head.user:
                    target.set_user(head, user)
            if blanked:
                target.blank(blanked)
        self.erased += len(blanked)
        if blanked or unrecorded:
            clear_derived(target, self._source)
            target.scrub()

    def _add(self, rows: list[Row]) -> None:
        target, sessions = self._target, {row.session for row in rows}
        with target.exclusive(None):
            alone = target.last_position() == self._target_end
            new = sessions - {head.id for head in target.heads(sorted(sessions))}
            for head in self._source.heads(sorted(new)):
                target.create_session(head)
            positions = target.insert(rows) if alone else None
            if not positions:
                raise InvalidInput(
                    f"Something else is writing to {target.name}. Stop it, then copy again."
                )
        self._target_end = positions[-1]
        self.added += len(rows)


def _rows(store: Store) -> Iterator[tuple[int, Row]]:
    after = 0
    while page := store.rows_after(after, PAGE):
        after = page[-1][0]
        yield from page


def _chunks(rows: Iterator[tuple[int, Row]], end: int) -> Iterator[tuple[int, list[Row]]]:
    """The rows through position `end`, cut only where no session is in the middle of an append."""
    chunk: list[Row] = []
    unfinished: set[str] = set()
    position = size = 0
    for position, row in rows:
        if not unfinished:
            if position > end:
                break
            if len(chunk) >= _ROWS_AT_ONCE or size >= _BYTES_AT_ONCE:
                yield position, chunk
                chunk, size = [], 0
        chunk.append(row)
        size += len(row.body or b"")
        (unfinished.add if row.batch is None else unfinished.discard)(row.session)
    if chunk:
        yield position, chunk


def _erasures(store: Store) -> int:
    return len(store.read_topic("erasure", None))
