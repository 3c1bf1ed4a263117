"""One transaction on a thread: each message that it meets is found, or stored once.

Finding the copies and summaries that a rewrite makes, and marking them for the reports.
"""

from collections.abc import Callable, Collection, Hashable, Sequence
from datetime import UTC, datetime
from itertools import islice
from typing import Any, TypeAlias, TypeVar

from msgspec.structs import replace

from ... import events as e
from ...events import Event, Record
from ...folds.history import RESTATES, REWRITES, SUMMARY, outdates, restated_run
from ...formats.payloads import Json
from ...journal.journal import Encoded
from ...journal.view import View
from ...polling import seconds_since
from ...runs.limits import is_a_nodes_own
from ...values import too_deep
from . import messages, state
from .ledger import FRAMEWORK, Ledger, Stored
from .thread import Asked, Thread

_T = TypeVar("_T")
# A list of messages in more pieces than this is stored once, and later ones build on it.
_MOST_RANGES = 8
_LISTS_TRIED = 8


def write(thread: Thread, fill: Callable[["Batch"], _T]) -> _T:
    """Commit, all or nothing, what `fill` adds to a batch."""
    filled: _T

    def plan(_: View) -> Encoded:
        nonlocal filled
        thread.catch_up()
        filled = fill(batch := Batch(thread))
        return batch.encoded

    with thread.lock:
        # A long first read must not hold up the log's other writers.
        thread.catch_up()
        try:
            # Locked, since a plan changes the thread and so cannot be made twice.
            with thread.outermost.lock:
                thread.stream.transact(plan, locked=True)
        except BaseException as error:
            thread.forget()
            if isinstance(error, RecursionError):
                raise too_deep() from None
            raise
    return filled


class Batch:
    """Events are folded into the thread as they are added, so each sees those before it."""

    def __init__(self, thread: Thread) -> None:
        self.thread, self.ledger = thread, thread.ledger
        self.encoded: Encoded = []
        # By the `id` of the message, which is held so that no other object gets it.
        self._found: dict[int, tuple[Any, Stored]] = {}
        # Whether the graph has gone back to an earlier checkpoint, which undoes what came after.
        self.travels = False
        self.made_up: MadeUp = {}

    def add(self, *events: Event) -> int:
        """Add events to the transaction, and give the seq of the first."""
        thread, records = self.thread, []
        encoded = thread.stream.encode(events)
        self.encoded += encoded
        for seq, (event, _) in enumerate(encoded, thread.seq + 1):
            run = next(reversed(self.ledger.turns.values()), 0)
            run = thread.runs + 1 if isinstance(event, e.UserTurn) else run
            records.append(Record(0, thread.chat.id, seq, datetime.now(UTC), event, run))
        thread.absorb(records)
        return records[0].seq

    def state(self, kind: str, data: Json) -> int:
        return self.add(e.State(FRAMEWORK, kind, data))

    def encode(self, value: Any, name: str = "", *, main: bool = False) -> Any:
        """`value` as JSON that refers to its messages. `main`: they belong to the conversation."""
        return state.encode(value, lambda found: self._refer(found, main), name)

    def find(self, values: Sequence[Any]) -> list[Stored | None]:
        """Each message's entry, if it is stored. No two get the same place."""
        taken: set[int] = set()
        return [self._find(value, taken) for value in values]

    def store(self, value: Any, *, main: bool, first: bool = False, **facts: Any) -> Stored:
        """Store a message that `find` did not find.

        `main` says that it belongs to the conversation, and `first` that it opens it. `facts` are
        further fields of a result's event.
        """
        events = messages.neutral(value)
        if not events or (not main and isinstance(events[0], e.UserTurn | e.Instructions)):
            # A prompt for a sub-agent is not the user's turn, and must not begin a run.
            return self.ledger.by_seq[self.state("message", {"value": state.encode(value)})]
        earlier = self._earlier_version(value, events[0])
        events = messages.take_apart(value, events)
        if isinstance(head := events[0], e.Instructions):
            opens = first or (earlier is not None and earlier.place == self.ledger.opening)
            events[0] = replace(head, inline=not opens)
        elif isinstance(head, e.UserTurn) and (turn := self.thread.running.turn):
            events[0] = turn.marked(head)
        elif isinstance(head, e.ToolResult):
            events[0] = replace(head, **{"call": self._call_for(head, earlier), **facts})
        elif isinstance(head, e.Reply):
            if not is_a_nodes_own(head):
                self.thread.outermost.unsaved.pop(messages.identity(value)[0], None)
            asked = self._asked(value) if main and not earlier else Asked()
            events = [self._with_receipt(head, asked), *self._calls(events[1:], asked, earlier)]
        paid_for = getattr(head, "usage", None)
        if earlier := earlier or self.made_up.get(id(value)):
            events = as_repeat(events, earlier, rewrite=not self.travels)
        elif id(value) in self.made_up and self.thread.runs and not paid_for:
            # Time travel may have left no run current. The summary then stands for the first.
            events = as_summary(events, self.ledger.run or 1)
        elif self.thread.child_said(messages.identity(value)[0] or object()):
            events = uncounted(events, self.ledger.run, rewrite=False)
        elif paid_for and self.thread.ns and not self.thread.checkpoints:
            # A sub-agent's input was paid for by whoever wrote it.
            events[0] = replace(events[0], usage=None)
        return self._append(events)

    def restate(self, entry: Stored, *, first: bool = False) -> None:
        """Put a stored message, which the history does not show, at its end."""
        source = self.ledger.by_seq[entry.place]
        events = [record.event for record in source.records] or messages.neutral(entry.value)
        if not events:
            return
        events = [messages.marked(event, {"place": entry.place}) for event in events]
        if isinstance(head := events[0], e.Instructions):
            events[0] = replace(head, inline=not first)
        elif isinstance(head, e.ToolResult):
            events[0] = replace(head, call=self._call_for(head, None), duration=None)
        told = source if source.records else self._first_in_history(source)
        self._append(as_repeat(events, told, rewrite=not self.travels) if told else events)

    def _calls(self, calls: list[Event], asked: Asked, earlier: Stored | None) -> list[Event]:
        """The calls, each saying if a guard will claim it. An edit leaves that as it was."""
        names = self.thread.outermost.guarded
        before = earlier.calls[0].event if earlier and earlier.calls else None
        guarded = getattr(before, "guarded", asked.guarded)
        return [replace(c, guarded=getattr(c, "name", "") in names or guarded) for c in calls]

    def _asked(self, reply: Any) -> Asked:
        asked, id = self.thread.running.asked, getattr(reply, "id", None)
        return asked.pop(id, None) or asked.pop(None, Asked())

    def _first_in_history(self, aside: Stored) -> Stored | None:
        """For a message that was stored only in a `State`, the entry that first made it events."""
        later = self.ledger.entries[self.ledger.ordinal[aside.seq] + 1 :]
        return next((entry for entry in later if entry.place == aside.place), None)

    def _append(self, events: list[Event]) -> Stored:
        entry = self.ledger.by_seq[self.add(*events)]
        for call in entry.calls:
            # Saying a call again must not make it look as if it had never run.
            if self.ledger.calls[call.seq] in self.ledger.started:
                self.add(e.ToolStarted(call.seq))
        return entry

    def _refer(self, values: list[Any], main: bool) -> Json:
        """A reference to these messages: `ranges` of seqs, `after` those of a stored list."""
        entries: list[Stored] = []
        for value, found in zip(values, self.find(values), strict=True):
            first = not entries and not self.ledger.shown
            entries.append(found or self.store(value, main=main, first=first))
        bounds = self.ledger.ranges(entries)
        if len(bounds) <= 2 * _MOST_RANGES:
            return {"ranges": bounds}
        recent = islice(reversed(self.thread.lists.items()), _LISTS_TRIED)
        lists = ((seq, self.thread.bounds(data)) for seq, data in recent)
        after, known = next(((s, b) for s, b in lists if bounds[: len(b)] == b), (0, []))
        bounds = bounds[len(known) :]
        if len(bounds) > 2 * _MOST_RANGES:
            # The last range is left out, because the next step may lengthen it.
            after, bounds = self.state("list", {"after": after, "ranges": bounds[:-2]}), bounds[-2:]
        return {"after": after, "ranges": bounds}

    def _find(self, value: Any, taken: set[int]) -> Stored | None:
        _, found = self._found.get(id(value), (None, None))
        if found is None or found.place in taken:
            found = self._find_equal(value, taken) or self._find_as_stored(value, taken)
        if found:
            taken.add(found.place)
            self._found[id(value)] = value, found
        return found

    def _find_equal(self, value: Any, taken: set[int]) -> Stored | None:
        id, text = messages.identity(value)
        for entry in self._candidates(id or (text,), taken):
            if messages.same(entry.value, value):
                return entry
        return None

    def _find_as_stored(self, value: Any, taken: set[int]) -> Stored | None:
        """Look for what the log would make of it, then for the same words in another shape."""
        value = self._as_stored(value)
        id, text = messages.identity(value)
        candidates, form = self._candidates(id or (text,), taken), state.encode(value)
        for entry in candidates:
            if state.encode(entry.value) == form:
                return entry
        if id is None:
            return None
        # LangGraph turns a dict into a message, and a reducer may be the first to give it an id.
        unnamed = self._candidates((text,), taken | self.ledger.reworded)
        events = messages.neutral(value)
        for entry in [*candidates, *(u for u in unnamed if u.place in self.ledger.shown)]:
            if entry.records and messages.neutral(entry.value) == events:
                wires = [messages.marks(event) for event in messages.take_apart(value, events)]
                seq = self.state("message", {"place": entry.place, "wires": wires})
                return self.ledger.by_seq[seq]
        return None

    def _as_stored(self, value: Any) -> Any:
        policy = self.thread.stream.journal.policy
        if not policy.redact:
            return value
        if events := messages.neutral(value):
            masked = policy.encode(messages.take_apart(value, events))
            return messages.rebuild([event for event, _ in masked])
        ((kept, _),) = policy.encode([e.State(FRAMEWORK, "", state.encode(value))])
        return state.decode(getattr(kept, "data", None))

    def _candidates(self, identity: Hashable, taken: set[int]) -> list[Stored]:
        found = [c for c in self.ledger.by_identity.get(identity, ()) if c.place not in taken]
        if len(found) > 1:
            found.sort(key=lambda entry: entry.place not in self.ledger.shown)
        return found

    def _earlier_version(self, value: Any, event: Event) -> Stored | None:
        """The stored message that this one edits. With other usage, it is a new model call."""
        usage = getattr(event, "usage", None)
        for entry in reversed(self.ledger.by_identity.get(messages.identity(value)[0], ())):
            if entry.records and type(entry.event) is type(event):
                its_usage = getattr(messages.neutral(entry.value)[0], "usage", None)
                if usage in (None, its_usage):
                    return entry
        return None

    def _call_for(self, result: e.ToolResult, earlier: Stored | None) -> int | None:
        """The latest call in the history with the result's id, since providers reuse ids."""
        if earlier and earlier.place in self.ledger.shown:
            return getattr(self.ledger.shown[earlier.place].event, "call", None)
        answered = set()
        for entry in reversed(self.ledger.shown.values()):
            answered.add(getattr(entry.event, "call", None))
            if seqs := [r.seq for r in entry.calls if getattr(r.event, "id", None) == result.id]:
                return next((seq for seq in seqs if seq not in answered), seqs[-1])
        return None

    def _with_receipt(self, reply: e.Reply, asked: Asked) -> e.Reply:
        reply = replace(reply, duration=asked.duration, first_token=asked.first_token)
        if (basis := asked.basis) is None:
            return reply
        since = [record.event for record in self.thread.stream.read(basis.receipt.seen)]
        if any(map(outdates, [*since, *(event for event, _ in self.encoded)])):
            return reply
        if basis.summary:
            self.add(basis.summary)
        duration = asked.duration or seconds_since(basis.built)
        return replace(reply, receipt=basis.receipt, duration=duration)


# By the `id` of a message that a rewrite made: the one that it copies, or None for a summary.
MadeUp: TypeAlias = dict[int, Stored | None]


def made_up(ledger: Ledger, given: Sequence[Any], since: int, removes: bool = False) -> MadeUp:
    """The messages that a rewrite put among `given`, and that nobody said.

    People and models speak at the end. So these are the messages before one that was stored by
    seq `since`, and a user's turns that a node adds as it `removes` others.
    """
    said = [value for value in given if state.is_message(value, "messages")]
    for at in reversed(range(len(said))):
        known = ledger.by_identity.get(messages.identity(said[at])[0])
        if known and known[0].seq < since and known[0].records:
            return _copies(ledger, said[:at], [])
        if removes and _is_turn(messages.neutral(said[at])):
            return _copies(ledger, said[: at + 1], said[at + 1 :])
    return {}


def _copies(ledger: Ledger, made: list[Any], after: list[Any]) -> MadeUp:
    """Pair each new message with an equal one in the history, working back from the end.

    One of `made` with no equal is a summary. One of `after` with no equal was really said.
    """
    found: MadeUp = {}
    ids = [messages.identity(value)[0] for value in made]
    made = [v for v, id in zip(made, ids, strict=True) if id not in ledger.by_identity]
    if not (made or after):
        return found
    shown = [ledger.by_seq[place] for place in ledger.shown]
    shown = [s for s in shown if not (s.records and SUMMARY in (messages.marks(s.event) or {}))]
    theirs = [messages.neutral(entry.value) for entry in shown]
    turn = max((at for at, its in enumerate(theirs) if _is_turn(its)), default=0)
    for values, start in ((after, turn), (made, 0)):
        for value in reversed(values):
            events = messages.neutral(value)
            at = next((n for n in reversed(range(start, len(theirs))) if theirs[n] == events), None)
            if at is not None:
                found[id(value)] = ledger.shown[shown[at].place]
                del theirs[at:]
            elif values is made:
                found[id(value)] = None
    return found


def _is_turn(events: list[Event]) -> bool:
    return bool(events) and isinstance(events[0], e.UserTurn)


def as_summary(events: list[Event], run: int) -> list[Event]:
    head, *calls = uncounted(events, run, rewrite=True)
    return [messages.marked(head, {**(messages.marks(head) or {}), SUMMARY: True}), *calls]


def as_repeat(events: list[Event], earlier: Stored, *, rewrite: bool) -> list[Event]:
    """The events marked so that reports count nothing twice. A call that is new still counts."""
    known = {getattr(record.event, "id", None) for record in earlier.calls}
    run = restated_run(earlier.event) or earlier.records[0].run
    return uncounted(events, run, rewrite=rewrite, calls=known)


def uncounted(
    events: list[Event], run: int, *, rewrite: bool, calls: Collection[str | None] | None = None
) -> list[Event]:
    """Mark the events as restated from `run`, so that reports pass over them.

    If `calls` is given, only the calls with those ids are marked.
    """
    marks = {RESTATES: run, REWRITES: True} if rewrite else {RESTATES: run}
    repeats = []
    for event in events:
        if isinstance(event, e.Reply):
            event = replace(event, usage=None, receipt=None, duration=None, first_token=None)
        if not isinstance(event, e.ToolCall) or calls is None or event.id in calls:
            event = messages.marked(event, {**(messages.marks(event) or {}), **marks})
        repeats.append(event)
    return repeats
