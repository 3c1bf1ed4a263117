"""The end of a session as it is kept between uses. A tail is replaced, never changed."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from ..events import (
    Damaged,
    Decision,
    Instructions,
    Record,
    Retraction,
    Settings,
    Summary,
    UserTurn,
)
from ..folds.history import is_undo, since, visible
from ..folds.state import SessionState, fold
from ..store.codec import RECOVERED_GAP
from .cache import LARGEST, size_of

_SPARE_RECORDS = 128
_REVISING = {Decision, Instructions, Retraction, Settings, Summary}


class Tail(Struct, frozen=True):
    """The visible `records` with a seq in (after, seq], where the chain ends in `hash`.

    `state` is None until it is asked for. `runs` is how many runs the session has begun, and is
    None until a user turn comes. `revised` changes with each of the rare events in `_REVISING`.
    `derived` holds what readers have worked out, and is passed on from one tail to the next.
    `size` is the bytes of the records, or None if the tail is not to be kept. The last context
    needed `wanted` records, and left `extra` bytes in `derived`.
    """

    seq: int
    hash: bytes
    after: int
    revised: int
    size: int | None
    derived: dict[str, Any]
    records: tuple[Record, ...] = ()
    state: SessionState | None = None
    runs: int | None = None
    wanted: int = 0
    extra: int = 0


def empty(seq: int, hash: bytes, *, kept: bool) -> Tail:
    return Tail(seq, hash, seq, seq, 0 if kept else None, {})


def with_newer(tail: Tail, new: Sequence[Record], seq: int, hash: bytes) -> Tail:
    """The tail after the `new` records, which follow it and hold no erasure."""
    revised, runs, undos = tail.revised, tail.runs, []
    for record in new:
        if type(event := record.event) in _REVISING:
            revised = seq
            undos += [event] if is_undo(event) else []
        elif type(event) is UserTurn:
            runs = record.run
    if undos:
        touched = since(tail.records, min(undo.first for undo in undos) - 1)
        new = list(visible(reversed((*touched, *new))))[::-1]
        tail = _without(tail, slice(0, len(tail.records) - len(touched)), touched)
    return replace(
        tail,
        seq=seq,
        hash=hash,
        revised=revised,
        runs=runs,
        size=_grown(tail, new),
        records=tail.records + tuple(new),
        state=fold(new, tail.state) if tail.state and not undos else None,
    )


def with_older(tail: Tail, old: Sequence[Record], after: int) -> Tail:
    """The tail with the visible records from seq `after` up to its start."""
    return replace(tail, after=after, size=_grown(tail, old), records=(*old, *tail.records))


def trimmed(tail: Tail) -> Tail:
    """Without old records that nobody is likely to ask for, or that would not fit the cache."""
    if (tail.size or 0) + tail.extra > LARGEST:
        return replace(empty(tail.seq, tail.hash, kept=True), state=tail.state)
    keep = tail.wanted + _SPARE_RECORDS
    if len(tail.records) <= 2 * keep:
        return tail
    dropped = tail.records[:-keep]
    return replace(_without(tail, slice(-keep, None), dropped), after=dropped[-1].seq)


def _without(tail: Tail, rest: slice, dropped: Sequence[Record]) -> Tail:
    size = None if tail.size is None else tail.size - size_of(dropped)
    return replace(tail, records=tail.records[rest], size=size)


def _grown(tail: Tail, added: Sequence[Record]) -> int | None:
    # Damage is not kept, so that each read warns of it and sees when it has been mended.
    if tail.size is None or any(
        type(r.event) is Damaged and r.event is not RECOVERED_GAP for r in added
    ):
        return None
    return tail.size + size_of(added)
