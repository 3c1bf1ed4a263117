"""A session as it stands at one seq, and the tail of it that is kept between uses."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any, Literal, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from ..events import (
    Damaged,
    Decision,
    Erasure,
    Instructions,
    Record,
    Retraction,
    Settings,
    Summary,
    UserTurn,
    tag_of,
)
from ..folds import history as rules
from ..folds.calls import OpenCall, calls_in
from ..folds.history import is_undo, since, visible
from ..folds.state import SessionState, fold
from ..store.chain import END, Head
from ..store.codec import RECOVERED_GAP, unshared
from . import pages
from .journal import LARGEST, Journal, size_of

_T = TypeVar("_T")
# Further behind than this, reading the end afresh is quicker than catching up.
_MOST_BEHIND = 1024


class Tip(Struct, frozen=True):
    """The end of a session's chain. `runs`, if known, is how many runs it has begun."""

    seq: int
    hash: bytes
    run: int
    runs: int | None = None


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


class View:
    """One session through seq `seq`. `head` is None if it has no events.

    A view of the present shares its records with the log's cache. So whoever hands one of them
    to a user hands over a copy (`codec.unshared`).
    """

    def __init__(self, journal: Journal, id: str, head: Head | None, start: Tail) -> None:
        self.journal, self.id, self.head = journal, id, head
        self.seq = start.seq
        self._tail = start

    @classmethod
    def of_present(cls, journal: Journal, id: str) -> "View":
        """Reads the head and, if the session's tail is kept, the events that are new."""
        # In this order, so that another thread cannot have moved the tail past the head.
        kept: Tail | None = journal.cache.get(id)
        head = pages.checked_head(journal.store, id)
        end = head or Head(id)
        if kept and (kept.seq, kept.hash) == (end.seq, end.hash):
            return cls(journal, id, head, kept)
        view = cls(journal, id, head, empty(end.seq, end.hash, kept=head is not None))
        if kept:
            view._catch_up(kept, end)
        return view

    @classmethod
    def of_past(cls, view: "View", upto: int) -> "View":
        """The same session as it stood at seq `upto`. Nothing of it is kept."""
        return cls(view.journal, view.id, view.head, empty(upto, b"", kept=False))

    def moved_to(self, upto: int) -> "View":
        """`of_past`, for a view of the past that has read much of what the new one needs."""
        if not 0 <= upto - self.seq <= _MOST_BEHIND:
            return View.of_past(self, upto)
        end = with_newer(self._tail, list(self.read(self.seq, upto)), upto, b"")
        return View(self.journal, self.id, self.head, end)

    def read(
        self,
        after: int = 0,
        upto: int | None = None,
        *,
        backward: bool = False,
        topic: str | None = None,
        page: int | None = None,
    ) -> Iterator[Record]:
        """Records from the store, undone ones too, with a `Damaged` where events are lost."""
        upto = self.seq if upto is None else upto
        page = page or ((2 if topic else 16) if backward and not after else 128)
        return chain.from_iterable(
            pages.session_pages(
                self.journal.store, self.id, self.head, after, upto, backward, topic, page
            )
        )

    def record(self, seq: int) -> Record | None:
        """The record at `seq`, which holds `Damaged` if it is lost."""
        return next(self.read(seq - 1, seq), None) if 0 < seq <= END else None

    def backward(self) -> Iterator[Record]:
        """The visible records, newest first."""
        end = self._tail
        yield from reversed(end.records)
        yield from self._before(end)

    def visible(self, after: int = 0) -> tuple[Record, ...]:
        """The records after seq `after` that no undo hides."""
        if after < self._tail.after:
            older = list(self._before(self._tail, after))[::-1]
            self._hold(with_older(self._tail, older, after))
        return rules.since(self._tail.records, after)

    def since(self, after: int) -> Iterable[Record]:
        """The records after a seq, undone ones too. With no undo among them, memory has them."""
        return self.visible(after) if self.revised <= after else self.read(after)

    def still_visible(self, old: list[Record]) -> list[Record]:
        """Records from long ago, less those that have been taken back since."""
        undos = self.read(old[0].seq, topic="retraction") if old else ()
        return list(rules.visible(reversed(old), undos))[::-1]

    def history(self, after: int = 0, *, nested: bool = False) -> list[Record]:
        """The history in order, with what bears on its calls. `nested` adds calls made by tools."""
        return rules.history(self.visible(after), nested=nested)

    def current_run(self, *, nested: bool = False) -> list[Record]:
        return self.history(max(self.state.turn - 1, 0), nested=nested)

    @property
    def state(self) -> SessionState:
        if (state := self._tail.state) is None:
            end, run = self._tail, []
            for record in self.backward():
                run.append(record)
                if tag_of(record.event) == "user":
                    break
            state = fold(reversed(run))
            if (after := max(state.turn - 1, 0)) < end.after:
                end = with_older(end, run[len(end.records) :][::-1], after)
            self._hold(replace(end, state=state))
        return state

    def call(self, seq: int) -> OpenCall | None:
        """The call at `seq`, of any run, if it is in the history and has no result."""
        if seq > self.state.turn:
            return self.state.calls.open.get(seq)
        # From the event before it, since damage there puts it in doubt.
        return calls_in(self.history(max(seq - 2, 0), nested=True)).get(seq)

    def instructions(self) -> Record | None:
        """The opening instructions in force. Undo leaves them alone, and empty ones clear them."""
        latest = self.latest("instructions")
        if latest and isinstance(latest.event, Instructions):
            return latest if latest.event.text or latest.event.wire else None
        return None

    def latest(self, topic: Literal["instructions", "settings"]) -> Record | None:
        newest_first = partial(self.read, backward=True, topic=topic)
        return self.keep(topic, self.revised, lambda: next(newest_first(), None))

    def due(self) -> list[OpenCall]:
        """The open calls of earlier runs that a person has allowed, for this run to answer."""
        due = self.keep("due", self.revised, partial(self.journal.store.due, self.id))
        state = self.state
        calls = {seq: self.call(seq) for seq in sorted({*due, *state.allowed}) if seq < state.turn}
        # One that was tried in an earlier run has had its try, and waits for a person.
        calls = {s: c for s, c in calls.items() if c and (s in state.allowed or not c.doubt)}
        # The list is kept, so later steps do not look again at calls that have ended.
        due[:] = [seq for seq in due if seq > state.turn or seq in calls]
        return [call for call in calls.values() if call and call.parent is None]

    def summary(self) -> Record | None:
        """The latest summary of which no part has been taken back since."""
        return self.keep("summary", self.revised, self._summary)

    def undo_of(self, first: int, last: int) -> Retraction:
        return rules.undo_of(self.backward(), first, last)

    @property
    def revised(self) -> int:
        """Moves whenever an undo, a summary, a decision, settings or instructions come."""
        return self._tail.revised

    @property
    def derived(self) -> dict[str, Any]:
        """Room for what a reader works out. It lasts until an erasure, or until it is evicted."""
        return self._tail.derived

    def keep(self, name: str, key: object, make: Callable[[], _T]) -> _T:
        """What `make` gives, made again only when `key` differs from the last time's."""
        held: tuple[object, _T] | None = self._tail.derived.get(name)
        if held is None or held[0] != key:
            held = self._tail.derived[name] = key, make()
        return held[1]

    def reserve(self, after: int, extra: int) -> None:
        """The next use will want the records after a seq, and `derived` holds `extra` bytes."""
        self._hold(
            replace(self._tail, wanted=len(rules.since(self._tail.records, after)), extra=extra)
        )

    def _catch_up(self, kept: Tail, head: Head) -> None:
        journal, new = self.journal, None
        if 0 < head.seq - kept.seq <= _MOST_BEHIND:
            new = pages.following(journal.store, head, kept.seq, kept.hash)
        if new is None:
            journal.cache.drop(self.id)
        since = self.read(kept.seq, topic="erasure") if new is None else new
        if any(type(record.event) is Erasure for record in since):
            journal.cache.clear()
        elif new:
            self._hold(with_newer(kept, new, head.seq, head.hash))

    def _hold(self, end: Tail) -> None:
        self._tail = end
        _cache(self.journal, self.id, end)

    def _before(self, end: Tail, after: int = 0) -> Iterator[Record]:
        """The visible records that a tail lacks, newest first."""
        if after >= end.after:
            return iter(())
        undos = self.read(end.after, topic="retraction") if end.after < end.seq else ()
        return rules.visible(self.read(after, end.after, backward=True), undos)

    def _summary(self) -> Record | None:
        retractions = self.read(backward=True, topic="retraction")
        retraction = next(retractions, None)
        deepest = None
        for record in self.read(backward=True, topic="summary"):
            while retraction and retraction.seq > record.seq:
                undo = retraction.event
                if rules.is_undo(undo) and (deepest is None or undo.first < deepest.first):
                    deepest = undo
                retraction = next(retractions, None)
            made = record.event
            if isinstance(made, Summary) and not (deepest and rules.voids(deepest, made)):
                return record
            if deepest and deepest.first <= 1:
                break
        return None


def runs_begun(journal: Journal, id: str, tip: Tip) -> int:
    """How many runs the session had begun at `tip`, from its kept tail if that knows."""
    kept: Tail | None = journal.cache.get(id)
    if kept and kept.hash == tip.hash and kept.runs is not None:
        return kept.runs
    return pages.runs_begun(journal.store, id, tip.seq)


def keep_written(
    journal: Journal, id: str, before: bytes, records: list[Record], after: bytes
) -> None:
    """Spare the next use from reading back what moved the chain from `before` to `after`."""
    kept: Tail | None = journal.cache.get(id)
    if kept and kept.hash == before and len(records) <= _MOST_BEHIND:
        own = [unshared(record) for record in records]
        if not any(type(record.event) is Erasure for record in own):
            _cache(journal, id, with_newer(kept, own, own[-1].seq, after))


def _cache(journal: Journal, id: str, end: Tail) -> None:
    if end.size is not None:
        end = trimmed(end)
        journal.cache.put(id, end, (end.size or 0) + end.extra)


_SPARE_RECORDS = 128
_REVISING = {Decision, Instructions, Retraction, Settings, Summary}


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
