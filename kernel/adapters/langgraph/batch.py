"""One transaction on a thread: each message that it meets is found, or stored once."""

from collections.abc import Callable, Hashable, Sequence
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
from .ledger import FRAMEWORK, Stored
from .thread import Asked, Thread

_T = TypeVar("_T")
# By the `id` of a message that a rewrite made: the one that it copies, or None for a summary.
Rewritten: TypeAlias = dict[int, Stored | None]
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

    # Read first, since a long first read must not hold up the log's other writers.
    with thread.read():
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
        self.rewritten: Rewritten = {}

    def step_from(self, ns: str, checkpoint: str | None) -> None:
        self.travels = (checkpoint or "") < self.ledger.latest.get(ns, "")

    def add(self, *events: Event) -> int:
        """Add events to the transaction, and give the seq of the first."""
        ledger, encoded = self.ledger, self.thread.stream.encode(events)
        self.encoded += encoded
        first, current, records = ledger.seq + 1, next(reversed(ledger.turns.values()), 0), []
        for seq, (event, _) in enumerate(encoded, first):
            run = ledger.runs + 1 if isinstance(event, e.UserTurn) else current
            records.append(Record(0, ledger.session, seq, datetime.now(UTC), event, run))
        ledger.add(records)
        return first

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
        head, *calls = messages.take_apart(value, events)
        match head:
            case e.Instructions():
                opens = first or (earlier is not None and earlier.place == self.ledger.opening)
                head = replace(head, inline=not opens)
            case e.UserTurn() if turn := self.thread.running.turn:
                head = turn.marked(head)
            case e.ToolResult():
                head = replace(head, **{"call": self._call_for(head, earlier), **facts})
            case e.Reply():
                id, known = messages.id_of(value), self.thread.running.asked
                if not is_a_nodes_own(head):
                    self.thread.outermost.unsaved.pop(id, None)
                is_new = main and not earlier
                asked = (known.pop(id, None) or known.pop(None, None)) if is_new else None
                head = self._with_receipt(head, asked) if asked else head
                calls = self._guarded(calls, bool(asked and asked.guarded), earlier)
        return self._append(self._counted_once(value, [head, *calls], earlier))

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
        # A message that was stored only in a `State` is no repeat the first time that it is shown.
        versions = [source] if source.records else self.ledger.entries[source.index + 1 :]
        told = next((version for version in versions if version.place == source.place), None)
        self._append(self._as_repeat(events, told) if told else events)

    def _counted_once(self, value: Any, events: list[Event], earlier: Stored | None) -> list[Event]:
        """A new message's events, marked so that the reports count nothing twice."""
        ledger, paid_for = self.ledger, getattr(events[0], "usage", None)
        if earlier := earlier or self.rewritten.get(id(value)):
            return self._as_repeat(events, earlier)
        if id(value) in self.rewritten and ledger.runs and not paid_for:
            # Time travel may have left no run current. The summary then stands for the first.
            head, *calls = (_restated(event, ledger.run or 1, rewrite=True) for event in events)
            return [messages.marked(head, {**(messages.marks(head) or {}), SUMMARY: True}), *calls]
        if self.thread.child_said(messages.id_of(value)):
            return [_restated(event, ledger.run, rewrite=False) for event in events]
        if paid_for and self.thread.ns and not ledger.checkpoints:
            # A sub-agent's input was paid for by whoever wrote it.
            return [replace(events[0], usage=None), *events[1:]]
        return events

    def _as_repeat(self, events: list[Event], earlier: Stored) -> list[Event]:
        """A call that the `earlier` version lacked is new, and still counts."""
        known = {getattr(record.event, "id", None) for record in earlier.calls}
        run = restated_run(earlier.event) or earlier.records[0].run
        is_new = (isinstance(event, e.ToolCall) and event.id not in known for event in events)
        return [
            event if new else _restated(event, run, rewrite=not self.travels)
            for event, new in zip(events, is_new, strict=True)
        ]

    def _guarded(self, calls: list[Event], by_default: bool, earlier: Stored | None) -> list[Event]:
        """The calls, each saying if a guard will claim it. An edit leaves that as it was."""
        names = self.thread.outermost.guarded
        before = earlier.calls[0].event if earlier and earlier.calls else None
        guarded = getattr(before, "guarded", by_default)
        return [replace(c, guarded=getattr(c, "name", "") in names or guarded) for c in calls]

    def _append(self, events: list[Event]) -> Stored:
        entry = self.ledger.by_seq[self.add(*events)]
        for call in entry.calls:
            # Saying a call again must not make it look as if it had never run.
            if self.ledger.calls[call.seq] in self.ledger.started:
                self.add(e.ToolStarted(call.seq))
        return entry

    def _refer(self, values: list[Any], main: bool) -> Json:
        """A reference to these messages: `ranges` of seqs, `after` those of a stored list."""
        # The first and last seq of each unbroken stretch of entries.
        bounds: list[int] = []
        last = None
        for value, found in zip(values, self.find(values), strict=True):
            entry = found or self.store(value, main=main, first=not (bounds or self.ledger.shown))
            if last and entry.index == last.index + 1:
                bounds[-1] = entry.seq
            else:
                bounds += [entry.seq, entry.seq]
            last = entry
        if len(bounds) <= 2 * _MOST_RANGES:
            return {"ranges": bounds}
        recent = islice(reversed(self.ledger.lists.items()), _LISTS_TRIED)
        lists = ((seq, self.ledger.bounds(data)) for seq, data in recent)
        after, known = next(((s, b) for s, b in lists if bounds[: len(b)] == b), (0, []))
        bounds = bounds[len(known) :]
        if len(bounds) > 2 * _MOST_RANGES:
            # The last range is left out, because the next step may lengthen it.
            after, bounds = self.state("list", {"after": after, "ranges": bounds[:-2]}), bounds[-2:]
        return {"after": after, "ranges": bounds}

    def _find(self, value: Any, taken: set[int]) -> Stored | None:
        _, found = self._found.get(id(value), (None, None))
        if found is None or found.place in taken:
            alike = self._candidates(messages.key_of(value), taken)
            equal = (entry for entry in alike if messages.same(entry.value, value))
            found = next(equal, None) or self._find_as_stored(value, taken)
        if found:
            taken.add(found.place)
            self._found[id(value)] = value, found
        return found

    def _find_as_stored(self, value: Any, taken: set[int]) -> Stored | None:
        """Look for what the log would make of it, then for the same words in another shape."""
        value = self._as_stored(value)
        candidates, form = self._candidates(messages.key_of(value), taken), state.encode(value)
        for entry in candidates:
            if state.encode(entry.value) == form:
                return entry
        if messages.id_of(value) is None:
            return None
        # LangGraph turns a dict into a message, and a reducer may be the first to give it an id.
        unnamed = self._candidates(
            messages.key_of(value, by_id=False), taken | self.ledger.reworded
        )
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

    def _candidates(self, key: Hashable, taken: set[int]) -> list[Stored]:
        found = [c for c in self.ledger.by_key.get(key, ()) if c.place not in taken]
        if len(found) > 1:
            found.sort(key=lambda entry: entry.place not in self.ledger.shown)
        return found

    def _earlier_version(self, value: Any, event: Event) -> Stored | None:
        """The stored message that this one edits. With other usage, it is a new model call."""
        usage = getattr(event, "usage", None)
        for entry in reversed(self.ledger.by_key.get(messages.id_of(value), ())):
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


def _restated(event: Event, run: int, *, rewrite: bool) -> Event:
    """The event, marked as first recorded in `run`, so that reports pass over it."""
    if isinstance(event, e.Reply):
        event = replace(event, usage=None, receipt=None, duration=None, first_token=None)
    marks = {RESTATES: run, REWRITES: True} if rewrite else {RESTATES: run}
    return messages.marked(event, {**(messages.marks(event) or {}), **marks})
