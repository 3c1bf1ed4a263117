"""Finding the earlier calls, in a session and its family, that a new call is equal to.

`folds/effects.py` has the rule. This reads what it needs, and only what is new at each step.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import islice, takewhile
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from ..events import (
    CallRef,
    Child,
    Event,
    Record,
    Retraction,
    ToolStarted,
    UserTurn,
    call_of,
    tag_of,
)
from ..folds import effects
from ..folds.calls import OpenCall
from ..folds.effects import Effect, Ledger, Place
from ..folds.state import fold
from ..journal import family
from ..journal.journal import Journal
from ..journal.view import View
from ..store.chain import END

_EVERYTHING = (range(END),)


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
    own = ledger_of(view)
    if call.seq < own.turn:
        # A call of an earlier run has seen nothing that came after it.
        own = _read(view, own.turn, (*own.tries, range(call.seq, END)))
    new = own.effects.get(call.seq) or effects.effect_of(view.id, call, call.seq, call.seq)
    line = [own, *map(ledger_of, _ancestors(view))]
    equal: dict[Place, Effect] = {}
    unseen, spare_keys = set[Place](), set[Place]()

    def is_abandoned(ledger: Ledger, seq: int, inside: int | None) -> bool:
        """Whether an event is part of an earlier try, at the request or at a call around it."""
        outer = ledger.outer_of(inside)
        if outer is None or outer.place in search.around:
            return ledger.in_tries(seq) and ledger.tries != _EVERYTHING
        tried_again = outer.call.key in search.around.values()
        dead = outer.state == "uncertain" and not view.journal.store.is_marked(*outer.place)
        return tried_again or dead or is_abandoned(ledger, seq, None)

    def missed(effect: Effect) -> bool:
        """Whether the history lacks its result, or got it after the model was asked."""
        came_later = effect.place[0] == view.id and effect.ended > new.seen
        return effect.late or (came_later and not effect.origin)

    def is_beside(seq: int) -> bool:
        return seq == call.parent or seq in search.beside

    def look_in(ledger: Ledger, abandoned: bool) -> None:
        others = ledger.effects.values()
        for effect in effects.equal_to(new, others, search.identity, search.defaults):
            place, seq = effect.place, effect.call.seq
            if place in search.around or (ledger is own and is_beside(seq)):
                if effect.state in ("uncertain", "unstarted"):
                    continue
            elif abandoned or is_abandoned(ledger, seq, effect.call.parent) or missed(effect):
                unseen.add(place)
            equal[place] = effect
            if ledger.keys.get(effect.call.key or "") == seq:
                spare_keys.add(place)
        for link, child in _children(view.journal, ledger):
            if all(child.id != member.session for member in line):
                earlier = abandoned or is_abandoned(ledger, link.seq, call_of(link.event))
                look_in(_whole(child), earlier)

    for ledger in line:
        look_in(ledger, False)
    if call.equals and (awaited := effect_at(view.journal, call.equals)):
        equal = {awaited.place: awaited} | equal
        unseen.add(awaited.place)
        spare_keys.add(awaited.place)
    return effects.precedent(list(equal.values()), unseen, spare_keys)


def effect_at(journal: Journal, call: CallRef) -> Effect | None:
    """What has become of one call, however long ago it was made."""
    view = View.of_present(journal, call.session)
    # From the event before it, since damage there puts it in doubt.
    since = view.read(max(call.seq - 2, 0))
    ledger = Ledger(view.id, END, (range(call.seq, call.seq + 1),))
    return ledger.followed_by(since, view.seq, END).effects.get(call.seq)


def root_of_family(view: View) -> str | None:
    """The top session of a family. None for a session that has no other to agree with."""
    ancestors = list(_ancestors(view))
    return ancestors[-1].id if ancestors else view.id if ledger_of(view).children else None


def ledger_of(view: View) -> Ledger:
    turn, undo = view.state.turn, _latest_undo(view)
    tries = view.keep("tries", (turn, undo and undo.seq), lambda: _earlier_tries(view, undo))
    kept: Ledger | None = view.derived.get("ledger")
    if kept and kept.seq == view.seq:
        return kept
    if kept and kept.seq < view.seq and tries in ((), kept.tries):
        ledger = replace(kept, tries=tries).followed_by(_since(view, kept.seq), view.seq, turn)
    else:
        ledger = _read(view, turn, tries)
    done = [link for link in ledger.children.values() if not ledger.needs_child(link)]
    for link in done:
        if not any(_has_doubts(child) for _, child in _linked(view.journal, [link])):
            del ledger.children[link.seq]
    view.derived["ledger"] = ledger
    return ledger


def same_turn(one: object, other: object) -> bool:
    """Whether two user turns say the same."""
    if not (isinstance(one, UserTurn) and isinstance(other, UserTurn)):
        return False
    return (one.text, one.media) == (other.text, other.media)


def _read(view: View, turn: int, tries: tuple[range, ...]) -> Ledger:
    """A ledger made afresh. The latest claim says how far back that has to read."""
    claims = (r.event for r in view.read(backward=True) if type(r.event) is ToolStarted)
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


def _has_doubts(view: View) -> bool:
    ledger = _whole(view)
    unsettled = (e.late or not e.ended or e.state == "uncertain" for e in ledger.effects.values())
    return any(unsettled) or any(_has_doubts(c) for _, c in _children(view.journal, ledger))


def _since(view: View, seq: int) -> Iterable[Record]:
    """The records after a seq, undone ones too. With no undo among them, memory has them."""
    return view.visible(seq) if view.revised <= seq else view.read(seq)


def _ancestors(view: View) -> Iterator[View]:
    while link := family.origin(view):
        yield (view := View.of_present(view.journal, link.session))


def _children(journal: Journal, ledger: Ledger) -> Iterator[tuple[Record, View]]:
    return _linked(journal, ledger.children.values())


def _linked(journal: Journal, links: Iterable[Record]) -> Iterator[tuple[Record, View]]:
    for link in links:
        assert isinstance(link.event, Child)
        child = View.of_present(journal, link.event.session)
        # An import may have given the id to another conversation.
        if (origin := family.origin(child)) and origin.session == link.session:
            yield link, child


def _earlier_tries(view: View, undo: Record | None) -> tuple[range, ...]:
    """The runs since the last completed one that had the current run's turn, undone ones too."""
    runs = _runs(view.backward())
    if not (current := next(runs, None)):
        return ()
    turn, later, completed = current[0].event, current[0].event, 0
    tries, numbers = [], {current[0].run}
    for run in runs:
        if not getattr(later, "again", False) and fold(run).status == "completed":
            completed = run[0].seq
            break
        if same_turn(later := run[0].event, turn):
            tries.append(range(run[0].seq, run[-1].seq + 1))
            numbers.add(run[0].run)
    if undo and undo.seq < completed:
        tries += _replayed(view, undo, turn)
    for _, taken in _undos(view, completed) if undo else ():
        undone: dict[int, list[int]] = {}
        for record in view.read(taken.first - 1, taken.last):
            if same_turn(record.event, turn):
                numbers.add(record.run)
            if record.run in numbers:
                undone.setdefault(record.run, []).append(record.seq)
        tries += [range(seqs[0], seqs[-1] + 1) for seqs in undone.values()]
    return tuple(tries)


def _replayed(view: View, undo: Record, turn: object) -> list[range]:
    """When several runs were undone together and are sent again, the one whose place this has."""

    def undone_runs() -> list[tuple[Event, range]]:
        first = getattr(undo.event, "first", 0)
        before = View.of_past(view, undo.seq - 1).backward()
        runs = _runs(takewhile(lambda record: record.seq >= first, before))
        return [(run[0].event, range(run[0].seq, run[-1].seq + 1)) for run in runs][::-1]

    undone = view.keep("undone runs", undo.seq, undone_runs)
    since = _runs(takewhile(lambda record: record.seq > undo.seq, view.backward()))
    place = len(list(islice(since, len(undone) + 1)))
    return [seqs for first, seqs in undone[place - 1 : place] if same_turn(first, turn)]


def _latest_undo(view: View) -> Record | None:
    return view.keep("undo", view.revised, lambda: next((r for r, _ in _undos(view, 0)), None))


def _undos(view: View, after: int) -> Iterator[tuple[Record, Retraction]]:
    """Newest first. A framework's rewrite is none: what it takes out has still been seen."""
    for record in view.read(after, backward=True, topic="retraction"):
        if isinstance(event := record.event, Retraction) and not event.rewrite:
            yield record, event


def _runs(newest_first: Iterable[Record]) -> Iterator[list[Record]]:
    """Runs, newest first, each in order from its user turn."""
    run = []
    for record in newest_first:
        run.append(record)
        if tag_of(record.event) == "user":
            yield run[::-1]
            run = []
