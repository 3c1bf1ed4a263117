"""A session as it stands at one seq, and the tail of it that is kept between uses."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any, Literal, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from ..errors import Conflict
from ..events import (
    Decision,
    Erasure,
    Instructions,
    Record,
    Retraction,
    Settings,
    Summary,
    UserTurn,
)
from ..folds import history as rules
from ..folds.calls import OpenCall, calls_in
from ..folds.state import SessionState, fold
from ..store.chain import END, Head, Row
from ..store.codec import unshared
from . import pages
from .journal import LARGEST, Journal, size_of

_T = TypeVar("_T")
# Further behind than this, reading the end afresh is quicker than catching up.
_MOST_BEHIND = 1024
_SPARE_RECORDS = 128
_KEPT_SALTS = 32
_REVISING = {Decision, Instructions, Retraction, Settings}
_SALT, _HASH, _BODY = map(Row._fields.index, ("salt", "hash", "body"))


class View:
    """One session through seq `seq`. `head` is None if it has no events.

    A view of the present shares its records with the log's cache. So whoever hands one of them
    to a user hands over a copy (`codec.unshared`).
    """

    def __init__(self, journal: Journal, id: str, head: Head | None, start: "Tail") -> None:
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
        view = cls(journal, id, head, _empty(end.seq, end.hash, kept=head is not None))
        if kept:
            view._catch_up(kept, end)
        return view

    @classmethod
    def of_past(cls, view: "View", upto: int) -> "View":
        """The same session as it stood at seq `upto`. Nothing of it is kept."""
        return cls(view.journal, view.id, view.head, _empty(upto, b"", kept=False))

    def moved_to(self, upto: int) -> "View":
        """As `of_past`, reusing what this view of an earlier past has read."""
        if not 0 <= upto - self.seq <= _MOST_BEHIND:
            return View.of_past(self, upto)
        end = self._tail.followed_by(list(self.read(self.seq, upto)), upto, b"")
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
        # A read backward with no end to it usually stops after the first few records.
        page = page or ((2 if topic else 16) if backward and not after else 128)
        store = self.journal.store
        found = pages.session_pages(store, self.id, self.head, after, upto, backward, topic, page)
        return chain.from_iterable(found)

    def record(self, seq: int) -> Record | None:
        """The record at `seq`, which holds `Damaged` if it is lost."""
        return next(self.read(seq - 1, seq), None) if 0 < seq <= END else None

    def salts(self, session: str, after: int, upto: int) -> dict[int, bytes]:
        """The salts of a session's own events in (after, upto], by seq. An erased one has none."""
        known = self._tail.salts
        skipped = after - (self.seq - len(known))
        if session == self.id and skipped >= 0 and upto <= self.seq:
            return dict(zip(range(after + 1, upto + 1), known[skipped:], strict=False))
        return self.journal.store.salts(session, after, upto)

    def backward(self) -> Iterator[Record]:
        """The visible records, newest first."""
        end = self._tail
        yield from reversed(end.records)
        yield from self._before(end)

    def visible(self, after: int = 0) -> tuple[Record, ...]:
        """The records after seq `after` that no undo hides."""
        if after < self._tail.after:
            older = list(self._before(self._tail, after))[::-1]
            self._hold(self._tail.preceded_by(older, after))
        return rules.since(self._tail.records, after)

    def since(self, after: int) -> Iterable[Record]:
        """The records after a seq, undone ones too. They come from memory if none is undone."""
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
        """The current run, its status and its open calls."""
        if (state := self._tail.state) is None:
            end, run = self._tail, next(rules.runs(self.backward()), [])
            state = fold(run)
            if (after := max(state.turn - 1, 0)) < end.after:
                end = end.preceded_by(run[: max(len(run) - len(end.records), 0)], after)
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
        state = self.state
        due = self.keep("due", self.revised, lambda: self.journal.store.due(self.id))
        if not (due or state.allowed):
            return []
        earlier = (self.call(seq) for seq in sorted({*due, *state.allowed}) if seq < state.turn)
        # One that was tried in an earlier run has had its try, and waits for a person.
        calls = {c.seq: c for c in earlier if c and (c.seq in state.allowed or not c.doubt)}
        # The list is kept, so later steps do not look again at calls that have ended.
        due[:] = [seq for seq in due if seq > state.turn or seq in calls]
        return [call for call in calls.values() if call.parent is None]

    def summary(self) -> Record | None:
        """The latest summary of which no part has been taken back since."""
        return self._tail.summary or self.keep("summary", self.revised, self._summary)

    def undo_of(self, first: int, last: int) -> Retraction:
        return rules.undo_of(self.backward(), first, last)

    @property
    def revised(self) -> int:
        """Moves whenever an undo, a decision, settings or instructions come."""
        return self._tail.revised

    @property
    def began_afresh(self) -> bool:
        """True if the current run is known to have been asked for after the last one completed."""
        return self._tail.afresh == self.state.turn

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
        wanted = len(rules.since(self._tail.records, after))
        self._hold(replace(self._tail, wanted=wanted, extra=extra))

    def conflict(
        self, message: str, expected: int | None = None, kind: type[Conflict] = Conflict
    ) -> Conflict:
        """The error for a caller that took the session to be at seq `expected`."""
        expected = self.seq if expected is None else expected
        return kind(message, session=self.id, expected=expected, actual=self.seq)

    def _catch_up(self, kept: "Tail", head: Head) -> None:
        journal, new = self.journal, None
        if 0 < head.seq - kept.seq <= _MOST_BEHIND:
            new = pages.following(journal.store, head, kept.seq, kept.hash)
        if new is None:
            journal.cache.drop(self.id)
        since = self.read(kept.seq, topic="erasure") if new is None else new
        if any(type(record.event) is Erasure for record in since):
            journal.cache.clear()
        elif new:
            self._hold(kept.followed_by(new, head.seq, head.hash))

    def _hold(self, end: "Tail") -> None:
        self._tail = end
        _cache(self.journal, self.id, end)

    def _before(self, end: "Tail", after: int = 0) -> Iterator[Record]:
        """The visible records that a tail lacks, newest first."""
        if after >= end.after:
            return iter(())
        undos = self.read(end.after, topic="retraction") if end.after < end.seq else ()
        return rules.visible(self.read(after, end.after, backward=True), undos)

    def _summary(self) -> Record | None:
        retractions = self.read(backward=True, topic="retraction")
        retraction = next(retractions, None)
        deepest = None  # Of the undos since the summary, the one that reaches furthest back.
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


class Tail(Struct, frozen=True):
    """The end of a session, as it is kept between uses. It is replaced, never changed."""

    # Where the session's chain ends.
    seq: int
    hash: bytes
    # `records` are all the visible ones after this seq.
    after: int
    # Moves with each of the rare events in `_REVISING`.
    revised: int
    # The memory that the records take. None if this tail is not to be kept.
    size: int | None
    # What readers have worked out. The same dict is passed on from one tail to the next.
    derived: dict[str, Any]
    records: tuple[Record, ...] = ()
    # None until it is asked for.
    state: SessionState | None = None
    # How many runs the session has begun. None until a user turn comes.
    runs: int | None = None
    # The seq of the last user turn that was seen to come when the run before it had completed.
    afresh: int | None = None
    # The latest summary, if it was seen to come and no undo has followed it.
    summary: Record | None = None
    # The salts of the last events, as far back as this process wrote them.
    salts: tuple[bytes, ...] = ()
    # How many records the last context needed, and the bytes that it left in `derived`.
    wanted: int = 0
    extra: int = 0

    def followed_by(
        self,
        new: Sequence[Record],
        seq: int,
        hash: bytes,
        salts: Sequence[bytes] = (),
        stored_bytes: int | None = None,
    ) -> "Tail":
        """With the `new` records, which hold no erasure. Their writer gives salts and size."""
        revised, runs, afresh, summary = self.revised, self.runs, self.afresh, self.summary
        undos: list[int] = []
        for record in new:
            if type(event := record.event) in _REVISING:
                revised = seq
                undos += [event.first] if rules.is_undo(event) else []
            elif type(event) is Summary:
                summary = record
            elif type(event) is UserTurn:
                runs, before = record.run, self.state if record is new[0] else None
                if before and before.status == "completed" and not event.again:
                    afresh = record.seq
        records = self.records + tuple(new)
        if undos:
            afresh = summary = None
            touched = rules.since(records, min(*undos, new[0].seq) - 1)
            records = (*records[: -len(touched)], *list(rules.visible(reversed(touched)))[::-1])
        return replace(
            self,
            seq=seq,
            hash=hash,
            revised=revised,
            runs=runs,
            afresh=afresh,
            summary=summary,
            size=self._size_with(new, stored_bytes),
            records=records,
            state=fold(new, self.state) if self.state and not undos else None,
            salts=(*self.salts, *salts)[-_KEPT_SALTS:] if salts else (),
        )

    def preceded_by(self, old: Sequence[Record], after: int) -> "Tail":
        """With the visible records from seq `after` up to its start."""
        return replace(self, after=after, size=self._size_with(old), records=(*old, *self.records))

    def trimmed(self) -> "Tail":
        """Without old records that nobody is likely to ask for, or that would not fit the cache."""
        if (self.size or 0) + self.extra > LARGEST:
            return replace(_empty(self.seq, self.hash, kept=True), state=self.state)
        keep = self.wanted + _SPARE_RECORDS
        if len(self.records) <= 2 * keep:
            return self
        rest = self.records[-keep:]
        return replace(self, after=self.records[-keep - 1].seq, records=rest, size=size_of(rest))

    def _size_with(self, added: Sequence[Record], stored_bytes: int | None = None) -> int | None:
        # Damage is not kept, so that each read warns of it and sees when it has been mended.
        if self.size is None or any(map(pages.is_damage, added)):
            return None
        return self.size + size_of(added, stored_bytes)


def keep_written(
    journal: Journal, id: str, before: bytes, records: list[Record], rows: Sequence[tuple[Any, ...]]
) -> None:
    """Add these new rows, which follow the hash `before`, to the session's tail if that is kept."""
    kept: Tail | None = journal.cache.get(id)
    if not kept or kept.hash != before or len(records) > _MOST_BEHIND:
        return
    own, salts, size = [], [], 0
    for record, row in zip(records, rows, strict=True):
        if type(record.event) is Erasure:
            return
        own.append(unshared(record))
        salts.append(row[_SALT])
        size += len(row[_BODY])
    _cache(journal, id, kept.followed_by(own, own[-1].seq, rows[-1][_HASH], salts, size))


def _empty(seq: int, hash: bytes, *, kept: bool) -> Tail:
    return Tail(seq, hash, seq, seq, 0 if kept else None, {})


def _cache(journal: Journal, id: str, end: Tail) -> None:
    if end.size is not None:
        end = end.trimmed()
        journal.cache.put(id, end, (end.size or 0) + end.extra)
