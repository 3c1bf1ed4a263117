"""Finding the earlier calls, in a session and its family, that a new call is equal to.

`folds/effects.py` has the rule. This reads what it needs, and only what is new at each step.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import groupby, islice, takewhile
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from .. import events as e
from ..events import CallRef, Event, Record, UserTurn, call_of, tag_of
from ..folds import effects
from ..folds.calls import OpenCall
from ..folds.effects import Effect, Ledger, Place
from ..folds.history import runs
from ..folds.state import fold
from ..journal import family
from ..journal.journal import Journal
from ..journal.stream import Stream
from ..journal.view import View
from ..store.chain import END

_EVERYTHING = (range(END),)
# The last event that an undo covers, if that ends the conversation rather than asks it again.
CLEARED = e.State("kernel", "cleared")


class Search(Struct, frozen=True):
    """What the caller knows of a new call that the log does not.

    It is made inside the calls in `around`, which have those idempotency keys, and is not held
    against the calls `beside` it. `identity` and `defaults` are its tool's.
    """

    identity: Sequence[str] | None
    defaults: Callable[[], Mapping[str, Any]]
    around: Mapping[Place, str]
    beside: Collection[int]


def precedent(view: View, call: OpenCall, search: Search) -> Effect | None:
    """The equal call that decides what becomes of `call`, which need not be stored yet."""
    own, asker = _as_seen_from(view, call.parent or call.seq)
    new = own.effects.get(call.seq) or effects.effect_of(view.id, call, call.seq, call.seq)
    is_alone = not (new.origin or call.equals or own.children) and own.effects.keys() <= {call.seq}
    if is_alone and not family.origin(view):
        return None
    line: list[tuple[Ledger, Effect | None]] = [(own, asker or new)]
    for link, parent in family.ancestors(view):
        inside = [seq for session, seq in search.around if session == parent.id]
        begun = None if inside else parent.record(link.seq)
        line.append(_as_seen_from(parent, min(inside, default=begun and call_of(begun.event)) or 0))
    found = _Found(view.journal, new, search, {ledger.session for ledger, _ in line})
    for ledger, asker in line:
        found.look_in(ledger, asker, abandoned=False)
    if call.equals and (awaited := effect_at(view.journal, call.equals)):
        found.equal = {awaited.place: awaited} | found.equal
        found.unseen.add(awaited.place)
        found.spare_keys.add(awaited.place)
    return effects.precedent(list(found.equal.values()), found.unseen, found.spare_keys)


class _Found(Struct):
    """The calls that equal a `new` one, as `effects.precedent` takes them.

    `line` holds the ids of its session and of those above that.
    """

    journal: Journal
    new: Effect
    search: Search
    line: set[str]
    equal: dict[Place, Effect] = {}
    unseen: set[Place] = set()
    spare_keys: set[Place] = set()

    def look_in(self, ledger: Ledger, asker: Effect | None, *, abandoned: bool) -> None:
        """Add a session's calls and its children's. `asker` is its call that led to the new one.

        Nobody has seen the results of an `abandoned` session.
        """
        search, others = self.search, ledger.effects.values()
        for effect in effects.equal_to(self.new, others, search.identity, search.defaults):
            place, call = effect.place, effect.call
            if self._is_own_work(effect):
                if effect.state not in ("succeeded", "failed"):
                    continue
            elif abandoned or self._is_unseen(ledger, asker, call.seq, call.parent):
                self.unseen.add(place)
            self.equal[place] = effect
            if ledger.keys.get(call.key or "") == call.seq:
                self.spare_keys.add(place)
        for link in ledger.children.values():
            if (child := family.child_of(self.journal, link)) and child.id not in self.line:
                outer = ledger.effects.get(inside := call_of(link.event) or 0)
                of_earlier_attempt = outer is not None and link.seq < outer.claimed
                unseen = of_earlier_attempt or self._is_unseen(ledger, asker, link.seq, inside)
                self.look_in(_whole(child), None, abandoned=abandoned or unseen)

    def _is_own_work(self, effect: Effect) -> bool:
        """Whether the new call is made inside this one, or together with it."""
        session, seq = effect.place
        new = self.new
        beside = effect.batch == new.batch or seq == new.call.parent or seq in self.search.beside
        return effect.place in self.search.around or (beside and session == new.place[0])

    def _is_unseen(
        self, ledger: Ledger, asker: Effect | None, seq: int, inside: int | None
    ) -> bool:
        """Whether the asker could not know of the call or child at `seq`, made `inside` a call."""
        if ledger.in_tries(seq) and ledger.tries != _EVERYTHING:
            return True
        if (effect := ledger.effects.get(seq)) and _is_missed(effect, asker):
            return True
        outer = ledger.effects.get(inside or 0)
        if outer is None or outer.place in self.search.around:
            return False
        if outer.call.key in self.search.around.values():
            return True  # The new call is inside another try at that one.
        of_another_reply = asker is not None and outer.batch != asker.batch
        return of_another_reply and (outer.state == "uncertain" or _is_missed(outer, asker))


def _is_missed(effect: Effect, asker: Effect | None) -> bool:
    """Whether the history lacks its result, or got it after the asker's model was called."""
    came_later = asker is not None and effect.ended > asker.seen and effect.batch != asker.batch
    return effect.late or came_later


def _as_seen_from(view: View, seq: int) -> tuple[Ledger, Effect | None]:
    """A session's ledger, and the call at `seq` if that is still open."""
    ledger = ledger_of(view)
    if (call := ledger.effects.get(seq)) is None or call.ended:
        return ledger, None
    if seq < ledger.turn:
        # A call of an earlier run has seen nothing that came after it.
        ledger = _read(view, call.seen, (range(seq, END),), asked=seq)
    return ledger, call


def effect_at(journal: Journal, call: CallRef) -> Effect | None:
    """What has become of one call, however long ago it was made."""
    view = View.of_present(journal, call.session)
    # From the event before it, since damage there puts it in doubt.
    since = view.read(max(call.seq - 2, 0))
    ledger = Ledger(view.id, END, (range(call.seq, call.seq + 1),))
    return ledger.followed_by(since, view.seq, END).effects.get(call.seq)


def root_of_family(view: View) -> str | None:
    """The top session of a family. None for a session with neither a parent nor children."""
    if family.origin(view):
        return [parent.id for _, parent in family.ancestors(view)][-1]
    return view.id if ledger_of(view).children else None


def ledger_of(view: View) -> Ledger:
    """The effects that bear on a new call of the current run. Only new records are read."""
    kept: Ledger | None = view.derived.get("ledger")
    if kept and kept.seq == view.seq:
        return kept
    turn = view.state.turn
    undo = view.keep("undo", view.revised, lambda: next((r for r, _ in _undos(view, 0)), None))
    tries = view.keep("tries", (turn, undo and undo.seq), lambda: _earlier_tries(view, undo))
    if kept and kept.seq < view.seq and tries in ((), kept.tries):
        ledger = replace(kept, tries=tries).followed_by(view.since(kept.seq), view.seq, turn)
    else:
        ledger = _read(view, turn, tries)
    for link in list(ledger.children.values()):
        if not (ledger.needs_child(link) or _has_doubts(view.journal, link)):
            del ledger.children[link.seq]
    view.derived["ledger"] = ledger
    return ledger


def is_current_turn(stream: Stream, turn: UserTurn) -> bool:
    """Whether a turn that is not stored yet says the same as that of the current run."""
    view = stream.now()
    record = view.record(view.state.turn)
    return record is not None and same_turn(record.event, stream.encode([turn])[0][0])


def same_turn(one: object, other: object) -> bool:
    """Unlike `fingerprint`, this tells apart "Refund this" with two different pictures."""
    if not (isinstance(one, UserTurn) and isinstance(other, UserTurn)):
        return False
    return (one.text, one.media) == (other.text, other.media)


def _read(view: View, turn: int, tries: tuple[range, ...], asked: int | None = None) -> Ledger:
    """A ledger made afresh. The last claim before seq `asked` says how far back to read."""
    claims = (r.event for r in view.read(0, asked, backward=True) if type(r.event) is e.ToolStarted)
    settled = next((claim.settled for claim in claims if claim.settled is not None), 0)
    after = min([settled, turn - 1, *(stretch.start - 1 for stretch in tries)])
    return Ledger(view.id, turn, tries).followed_by(view.read(max(after - 1, 0)), view.seq, turn)


def _whole(view: View) -> Ledger:
    """Every effect of a session, for a call in another to be compared with."""
    kept: Ledger | None = view.derived.get("whole ledger")
    if kept is None or kept.seq > view.seq:
        kept = Ledger(view.id, 0, _EVERYTHING)
    if kept.seq < view.seq:
        kept = view.derived["whole ledger"] = kept.followed_by(view.read(kept.seq), view.seq, 0)
    return kept


def _has_doubts(journal: Journal, link: Record) -> bool:
    """Whether a child, or one below it, has a call that is open, uncertain or answered late."""
    if (child := family.child_of(journal, link)) is None:
        return False
    ledger = _whole(child)
    own = (one.late or not one.ended or one.state == "uncertain" for one in ledger.effects.values())
    return any(own) or any(_has_doubts(journal, below) for below in ledger.children.values())


def _earlier_tries(view: View, undo: Record | None) -> tuple[range, ...]:
    """The runs since the last completed one that had the current run's turn, undone ones too."""
    if view.began_afresh and not undo:
        return ()
    before = _runs(view.backward())
    if not (current := next(before, None)):
        return ()
    turn, later, completed = current[0].event, current[0].event, 0
    tries, numbers = [], {current[0].run}
    for run in before:
        # A run that was still going when its turn came again is a try, even if it then completed.
        if not getattr(later, "again", False) and fold(run).status == "completed":
            completed = run[0].seq
            break
        if same_turn(later := run[0].event, turn):
            tries.append(_seqs(run))
            numbers.add(run[0].run)
    if undo and undo.seq < completed:
        tries += _replayed(view, undo, turn)
    for _, taken in _undos(view, completed) if undo else ():
        records = list(view.read(taken.first - 1, taken.last))
        turns = [record for record in records if tag_of(record.event) == "user"]
        # A run that is undone alone is asked again, even if edited, unless erased or cleared.
        alone = [type(r.event) for r in turns] == [UserTurn] and records[-1].event != CLEARED
        numbers |= {r.run for r in turns if alone or same_turn(r.event, turn)}
        tries += [_seqs([*run]) for n, run in groupby(records, lambda r: r.run) if n in numbers]
    return tuple(tries)


def _replayed(view: View, undo: Record, turn: object) -> list[range]:
    """If several runs were undone and are sent again in order, the one that this run repeats."""

    def undone_runs() -> list[tuple[Event, range]]:
        first = getattr(undo.event, "first", 0)
        before = View.of_past(view, undo.seq - 1).backward()
        undone = _runs(takewhile(lambda record: record.seq >= first, before))
        return [(run[0].event, _seqs(run)) for run in undone][::-1]

    undone = view.keep("undone runs", undo.seq, undone_runs)
    since = _runs(takewhile(lambda record: record.seq > undo.seq, view.backward()))
    place = len(list(islice(since, len(undone) + 1)))
    return [seqs for first, seqs in undone[place - 1 : place] if same_turn(first, turn)]


def _undos(view: View, after: int) -> Iterator[tuple[Record, e.Retraction]]:
    """Newest first. A framework's rewrite is none: what it takes out has still been seen."""
    for record in view.read(after, backward=True, topic="retraction"):
        if isinstance(event := record.event, e.Retraction) and not event.rewrite:
            yield record, event


def _runs(newest_first: Iterable[Record]) -> Iterator[list[Record]]:
    """Only those that begin with a user turn."""
    return (run for run in runs(newest_first) if tag_of(run[0].event) == "user")


def _seqs(run: Sequence[Record]) -> range:
    return range(run[0].seq, run[-1].seq + 1)
