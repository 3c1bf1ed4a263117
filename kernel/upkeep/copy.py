"""Copying a log, row for row, to another place on any backend.

The target is always a beginning of the source, cut between appends. So it needs no record of
its own progress: comparing the two shows where to go on.
"""

import os
from collections.abc import Iterator
from contextlib import closing

from msgspec import Struct

from ..errors import InvalidInput
from ..progress import Advance, stage
from ..store import locate, open_store
from ..store.base import Options, Store, all_rows
from ..store.chain import Row
from .erase import clear_traces, one_at_a_time
from .verify import require_sound

_ROWS_AT_ONCE = 2000
_BYTES_AT_ONCE = 1 << 22
_Rows = Iterator[tuple[int, Row]]


class Copied(Struct, frozen=True):
    """A verified copy. It holds `events`, of which this run `added` some and `erased` others."""

    source: str
    target: str
    events: int
    added: int
    erased: int
    digest: str


def copy(source: Store, target: str | os.PathLike[str], progress: Advance | None) -> Copied:
    if locate(target or "")[1] == ":memory:":
        raise InvalidInput("A copy in memory would be gone at once. Name a path or a URL.")
    digest = require_sound(source).digest
    with closing(open_store(target, Options())) as store:
        if store.name == source.name:
            raise InvalidInput(f"{store.name} is the source itself. Name another target.")
        added, erased, erasures = 0, 0, None
        # An erasure during a pass may have blanked rows that were already copied.
        while (recorded := _erasures(source)) != erasures:
            erasures = recorded
            held, end, rows = store.last_position(), source.last_position(), all_rows(source)
            if held:
                with stage("Comparing", progress) as advance:
                    blanked = _compare(source, store, rows, advance)
                _carry_erasures(source, store, blanked, _erasures(store) < erasures)
                erased += len(blanked)
            with stage("Copying", progress) as advance:
                for position, chunk in _chunks(rows, end):
                    held = _add(source, store, chunk, held)
                    added += len(chunk)
                    advance(min(position, end), end)
                advance(end, end)
        found = require_sound(store, f"The copy at {store.name} is not sound.", digest)
    return Copied(source.name, store.name, found.events, added, erased, str(found.digest))


def _compare(source: Store, target: Store, rows: _Rows, advance: Advance) -> list[Row]:
    """Use up the source's `rows` that the target has. Gives those that have been erased since."""
    blanked, end = [], source.last_position()
    for number, (_, held) in enumerate(all_rows(target)):
        position, row = next(rows, (0, None))
        if row is None or row.hash != held.hash:
            raise InvalidInput(
                f"{target.name} is not an earlier copy of {source.name}: they part at its event "
                f'{held.seq} of session "{held.session}". Copy to a new place, or merge them with '
                "`kernel export` and `kernel import`."
            )
        if row.body is None and held.body is not None:
            blanked.append(row)
        if number % _ROWS_AT_ONCE == 0:
            advance(min(position, end), end)
    return blanked


def _carry_erasures(source: Store, target: Store, blanked: list[Row], unrecorded: bool) -> None:
    """Before their `Erasure` events are copied, so that a clean-up that fails is repeated."""
    with one_at_a_time(target):
        users = {head.id: head.user for head in source.sessions()}
        with target.exclusive(None):
            for head in target.sessions():
                if (user := users.get(head.id)) is not None and user != head.user:
                    target.set_user(head, user)
            if blanked:
                target.blank(blanked)
        if blanked or unrecorded:
            clear_traces(target, source)


def _add(source: Store, target: Store, rows: list[Row], held: int) -> int:
    """Append to a target that must still end at position `held`. Gives where it ends then."""
    sessions = {row.session for row in rows}
    with target.exclusive(None):
        is_undisturbed = target.last_position() == held
        new = sessions - {head.id for head in target.heads(sorted(sessions))}
        for head in source.heads(sorted(new)):
            target.create_session(head)
        if not (is_undisturbed and (positions := target.insert(rows))):
            raise InvalidInput(
                f"Something else is writing to {target.name}. Stop it, then copy again."
            )
    return positions[-1]


def _chunks(rows: _Rows, end: int) -> Iterator[tuple[int, list[Row]]]:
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
