"""Equal calls: what earlier calls have done, and what that means for a new one.

Unlike the other folds, this one takes undone records too, since an undo takes back no side effect.
"""

import re
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any, Literal, TypeAlias

from msgspec import Struct, field
from msgspec.structs import replace

from .. import events as e
from ..events import CallRef, Record
from .calls import Calls, OpenCall
from .history import is_history, is_undo, restated_run

# A call is "refused" when it did not run, and the model was told that an equal one may have.
State: TypeAlias = Literal["unstarted", "uncertain", "refused", "failed", "succeeded"]
# A call's session and seq.
Place: TypeAlias = tuple[str, int]

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+(?=>)")
# The error types of the results that answer a call without saying whether it took effect.
_NO_ANSWER = ("UncertainCall", "Denied", "Erased", "Withheld")


class Effect(Struct, frozen=True):
    """What became of a call."""

    place: Place
    call: OpenCall
    name: str | None
    arguments: dict[str, Any] | None  # As `comparable` gives them. None if the call is erased.
    batch: int  # The same for all the calls of one reply.
    seen: int  # The model had read the session through this seq when it made the call.
    state: State = "unstarted"
    ended: int = 0  # The seq of its result.
    claimed: int = 0  # The seq of its latest claim.
    late: bool = False  # Its result is outside the history.
    origin: Place | None = None  # The call whose result it was given, instead of running.
    reported: bool = False  # It has been answered with "unknown".
    lost: bool = False  # It is uncertain only because of an erasure.
    # A call that was closed as not run after a claim leaves its key to the next run. This is the
    # seq of that run's user turn, or 0 until it comes.
    next_turn: int | None = None

    @property
    def ref(self) -> CallRef:
        return CallRef(*self.place, self.call.key)


class Ledger(Struct):
    """The effects of one session, through `seq`, that can still bear on a new call.

    `turn` is the seq of the current run's user turn, and `tries` are the stretches of seq that
    were earlier tries at the same request. `children` holds the records of `Child` events, and
    `keys` the seq of the call that last ran under each idempotency key.
    """

    session: str
    turn: int
    tries: tuple[range, ...]
    seq: int = 0
    effects: dict[int, Effect] = {}
    children: dict[int, Record] = {}
    keys: dict[str, int] = {}
    _calls: Calls = field(default_factory=Calls)
    _spoken: int = 0  # The seq of the latest user turn or reply.
    _heard: int = 0  # The seq of the latest user turn or result that the next reply will have read.
    _seen: int = 0  # The seq through which the latest reply had read.
    # Whether a call that succeeds may leave effects behind that were made inside it.
    _nested: bool = False

    def followed_by(self, records: Iterable[Record], upto: int, turn: int) -> "Ledger":
        """A new ledger with these records. This one is not changed, so threads can share it."""
        new = replace(self, seq=upto, turn=turn, _calls=self._calls.copy())
        new.effects, new.children, new.keys = {**self.effects}, {**self.children}, {**self.keys}
        for record in records:
            Ledger._add(new, record)
        if turn != self.turn:
            Ledger._prune(new)
        return new

    @property
    def settled(self) -> int:
        """The seq through which nothing is left that a later run has to know of."""
        oldest = (next(iter(by_seq), self.turn) for by_seq in (self.effects, self.children))
        return max(min(self.turn, *oldest) - 1, 0)

    def in_tries(self, seq: int) -> bool:
        return any(seq in stretch for stretch in self.tries)

    def needs_child(self, record: Record) -> bool:
        """Whether a child's successes may still matter. Its doubts always do."""
        call = e.call_of(record.event)
        at_work = call in self.effects if call else record.seq > self.turn
        return at_work or self.in_tries(record.seq)

    def _add(self, record: Record) -> None:
        event = record.event
        if type(event) is e.Child:
            self.children[record.seq] = record
        elif is_undo(event):
            undone = [seq for seq in self._calls.open if event.first <= seq <= event.last]
            self._forget(seq for seq in undone if not self._calls.open[seq].attempts)
        elif type(event) is e.ToolResult and event.late:
            self._end(record)
        elif is_history(event):
            self._calls.add(record)
            self._step(record)

    def _step(self, record: Record) -> None:
        event = record.event
        match e.tag_of(event):
            case "user":
                self._spoken = self._heard = self._seen = record.seq
                for seq, effect in self.effects.items():
                    if effect.next_turn == 0:
                        self.effects[seq] = replace(effect, next_turn=record.seq)
            case "reply":
                receipt, request = getattr(event, "receipt", None), getattr(event, "request", None)
                self._seen = receipt.seen if receipt else request or self._heard
                self._spoken = record.seq
            case "tool_call" if record.seq in self._calls.open:
                self._open(self._calls.open[record.seq])
            case "tool_result":
                self._end(record)
            case "tool_started" | "decision":
                self._follow([seq := e.call_of(event) or 0])
                if type(event) is e.ToolStarted and seq in self.effects:
                    self.effects[seq] = replace(self.effects[seq], claimed=record.seq)
            case "import" | "fork" | "damaged":
                self._follow(self._calls.open)

    def _open(self, call: OpenCall) -> None:
        made, by_program = call.made, call.parent or (call.made and call.made.direct)
        if not by_program and self._heard > self._spoken:
            # A call that follows a result, with no reply between them, was made knowing it.
            self._spoken, self._seen = call.seq, self._heard
        batch, seen = (call.seq, call.seq) if by_program else (self._spoken, self._seen)
        effect = effect_of(self.session, call, batch, seen)
        if made and restated_run(made) is not None:
            effect = self._said_again(effect, made)
        self._nested |= call.parent is not None
        self.effects[call.seq] = effect
        self._follow([call.seq])

    def _said_again(self, effect: Effect, made: e.ToolCall) -> Effect:
        """An adapter has appended a call again, under a new seq. That is no new effect."""
        for old in reversed(self.effects.values()):
            same_id = old.call.made and old.call.made.id == made.id
            if same_id and (old.name, old.arguments) == (effect.name, effect.arguments):
                if old.ended:
                    return replace(effect, origin=old.origin or old.place)
                self._forget([old.call.seq])
                break
        return effect

    def _follow(self, seqs: Iterable[int]) -> None:
        """Bring open calls up to date with their claims and doubts."""
        for seq in seqs:
            if (call := self._calls.open.get(seq)) and (effect := self.effects.get(seq)):
                state: State = "unstarted" if call.doubt in (None, "equal") else "uncertain"
                self.effects[seq] = replace(effect, call=call, state=state)
                if call.key and call.doubt == "started":
                    self.keys[call.key] = seq

    def _end(self, record: Record) -> None:
        result = record.event
        effect = self.effects.get(seq := e.call_of(result) or 0)
        if effect is None or (effect.ended and effect.state != "uncertain"):
            return
        self._calls.open.pop(seq, None)
        self.effects[seq] = effect = _ended(effect, record)
        if seq > self._spoken or seq == effect.batch:
            self._heard = record.seq
        if effect.origin and effect.origin[0] == self.session:
            given = self.effects.get(effect.origin[1])
            if given and given.late:  # The history has it now.
                self.effects[effect.origin[1]] = replace(given, late=False)
        if effect.reported and (equal := effect.call.equals) and equal.session == self.session:
            # An erased call equals any, also those that do not equal this one.
            awaited = self.effects.get(equal.seq)
            if awaited and awaited.arguments is None:
                self.effects[equal.seq] = replace(awaited, reported=True)
        if not self._matters(effect):
            self._forget([seq])
        if self._nested and seq not in self.effects and not effect.call.parent:
            self._prune()

    def _matters(self, effect: Effect) -> bool:
        """Whether a later equal call could have to wait for it, or get its result or its key."""
        call, in_this_run = effect.call, effect.ended > self.turn
        if self.in_tries(call.seq) or (effect.ended and call.parent in self.effects):
            return True
        if effect.lost:
            return max(call.seq, effect.ended) > self.turn
        match effect.state:
            case "unstarted" | "uncertain":
                return True
            case "succeeded":
                # The model spoke again before the result came, so it may not have seen it.
                overtaken = call.seq < self._spoken
                return effect.late or (in_this_run and (overtaken or effect.origin is not None))
            case "failed":
                handed_on = effect.next_turn in (0, self.turn)
                return (in_this_run or handed_on) and call.key is not None
        return in_this_run

    def _prune(self) -> None:
        self._forget(seq for seq, effect in self.effects.items() if not self._matters(effect))
        self._nested = any(effect.call.parent for effect in self.effects.values())

    def _forget(self, seqs: Iterable[int]) -> None:
        for seq in list(seqs):
            self._calls.open.pop(seq, None)
            key = (effect := self.effects.pop(seq, None)) and effect.call.key
            if key and self.keys.get(key) == seq:
                del self.keys[key]


def effect_of(session: str, call: OpenCall, batch: int, seen: int) -> Effect:
    if (made := call.made) is None:
        return Effect((session, call.seq), call, None, None, batch, seen, lost=True)
    given = made.arguments
    named = given if isinstance(given, dict) else {"": given} if given.strip() else {}
    return Effect((session, call.seq), call, made.name, comparable(named), batch, seen)


def _ended(effect: Effect, record: Record) -> Effect:
    """The effect once its result has come. That may be erased, or say only "unknown"."""
    result, may_have_run = record.event, effect.state == "uncertain"
    if not isinstance(result, e.ToolResult):
        state: State = "uncertain" if may_have_run else "failed"
        return replace(effect, ended=record.seq, state=state, lost=True)
    effect = replace(effect, ended=record.seq, name=effect.name or result.name, late=result.late)
    if may_have_run and result.error_type in _NO_ANSWER:
        return replace(effect, reported=True)
    if result.error_type == "UncertainCall":
        return replace(effect, state="refused", reported=True)
    if result.failed:
        not_run = result.error_type == "NotRun" and effect.call.key
        return replace(effect, state="failed", next_turn=0 if not_run else None)
    if effect.arguments is None and not result.late:
        return replace(effect, state="uncertain")  # Nobody can tell which calls it equals.
    origin = (result.repeats.session, result.repeats.seq) if result.repeats else effect.origin
    return replace(effect, state="succeeded", origin=origin)


def comparable(value: Any) -> Any:
    """Arguments, less what may differ between two spellings of one call.

    That is the quotes around a number, and the address in the `repr` of an object.
    """
    if isinstance(value, dict):
        return {name: comparable(item) for name, item in value.items()}
    if isinstance(value, list):
        return [comparable(item) for item in value]
    if isinstance(value, str):
        return _ADDRESS.sub("", value)
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return None if value is None else str(value)


def equal_to(
    call: Effect,
    others: Iterable[Effect],
    identity: Sequence[str] | None,
    defaults: Callable[[], Mapping[str, Any]],
) -> list[Effect]:
    """The other calls of the same tool with the same arguments, or with the same `identity`.

    An argument that is left out has its default. An erased call that may have run equals any.
    Of the calls of its own reply, only those count that were given another's result.
    """
    name, given, place, batch = call.name, call.arguments or {}, call.place, call.batch
    found = [
        other
        for other in others
        if (other.name == name or other.name is None)
        and (other.batch != batch or other.place[0] != place[0] or other.origin)
    ]
    if not found:
        return []
    usual = defaults()

    def is_equal(other: Effect) -> bool:
        if (theirs := other.arguments) is None:
            return other.state == "uncertain"
        for key in identity or given:
            if theirs.get(key, usual.get(key)) != given.get(key, usual.get(key)):
                return False
        return bool(identity) or all(theirs[key] == usual.get(key) for key in theirs.keys() - given)

    return [other for other in found if is_equal(other)]


def precedent(
    equal: Sequence[Effect], unseen: Container[Place], spare_keys: Container[Place]
) -> Effect | None:
    """The equal call, if any, that decides what becomes of a new one.

    If it succeeded, the new call gets its result. If it is uncertain, the new call waits.
    Otherwise the new call runs, under its key. `unseen` are the calls whose results the caller
    did not have when it asked, and `spare_keys` those whose key no later call has used.
    """
    successes = [effect for effect in equal if effect.state == "succeeded"]
    given = {effect.origin for effect in successes if effect.place not in unseen}
    for effect in successes:
        if effect.place in unseen and (effect.origin or effect.place) not in given:
            return effect
    for effect in equal:
        if effect.state == "uncertain":
            return replace(effect, reported=any(other.reported for other in equal))
    used = {effect.call.key for effect in successes}
    retried = (effect for effect in equal if effect.place in spare_keys)
    return next((effect for effect in retried if effect.call.key not in used), None)
