"""One transaction on a thread: each message that it meets is found, or stored once.

After an edit or time travel, the session's history must show the graph's conversation again. A
history grows only at its end. So the messages that it shows in the right order are kept, up to the
first that it does not. The rest are retracted, and those that the graph still has are restated.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from datetime import UTC, datetime
from itertools import groupby, islice
from math import inf
from typing import Any, TypeAlias, TypeVar

from msgspec.structs import replace

from ... import events as e
from ...events import Event, Instructions, Record, ToolResult, UserTurn
from ...folds.history import RESTATES, REWRITES, SUMMARY, mark_of, outdates, restated_run
from ...formats.payloads import Json
from ...journal.journal import Encoded
from ...journal.view import View
from ...polling import seconds_since
from ...runs.limits import is_a_nodes_own
from ...values import too_deep
from . import internals, messages, state
from .ledger import FRAMEWORK, Ledger, Stored
from .thread import Asked, Thread

_T = TypeVar("_T")
# By the `id` of a message that a rewrite made: the one that it copies, or None for a summary.
Rewritten: TypeAlias = dict[int, Stored | None]
# A list of messages in more pieces than this is stored once, and later ones build on it.
_MOST_RANGES = 8
_LISTS_TRIED = 8
# A message that the graph has, and its entry if it is stored.
Wanted = tuple[Any, Stored | None]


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
            run = ledger.runs + 1 if isinstance(event, UserTurn) else current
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
        if not events or (not main and isinstance(events[0], UserTurn | Instructions)):
            # A prompt for a sub-agent is not the user's turn, and must not begin a run.
            return self.ledger.by_seq[self.state("message", {"value": state.encode(value)})]
        earlier = self._earlier_version(value, events[0])
        head, *calls = messages.take_apart(value, events)
        match head:
            case Instructions():
                opens = first or (earlier is not None and earlier.place == self.ledger.opening)
                head = replace(head, inline=not opens)
            case UserTurn() if turn := self.thread.running.turn:
                head = turn.marked(head)
            case ToolResult():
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
        if isinstance(head := events[0], Instructions):
            events[0] = replace(head, inline=not first)
        elif isinstance(head, ToolResult):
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
        new = [event for event in events if isinstance(event, e.ToolCall) and event.id not in known]
        return [one if one in new else _restated(one, run, not self.travels) for one in events]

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
        by_text = messages.key_of(value, by_id=False)
        unnamed = self._candidates(by_text, taken | self.ledger.reworded)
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

    def _call_for(self, result: ToolResult, earlier: Stored | None) -> int | None:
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


def _restated(event: Event, run: int, rewrite: bool) -> Event:
    """The event, marked as first recorded in `run`, so that reports pass over it."""
    if isinstance(event, e.Reply):
        event = replace(event, usage=None, receipt=None, duration=None, first_token=None)
    marks = {RESTATES: run, REWRITES: True} if rewrite else {RESTATES: run}
    return messages.marked(event, {**(messages.marks(event) or {}), **marks})


def find_conversation(values: Mapping[str, Any], known: Any) -> tuple[str | None, list[Any] | None]:
    """The channel that holds the conversation, and its messages. `known` held it last time."""
    for name in dict.fromkeys(["messages", *filter(None, [known]), *values]):
        is_state = not name.startswith("__") or name in ("__root__", internals.PREVIOUS)
        if is_state and isinstance(value := internals.unwrapped(values.get(name)), list):
            found = [item for item in value if state.is_message(item, name)]
            if found or (not value and name == known):
                return name, found
    return known, None


def show(batch: Batch, values: Sequence[Any], step: str | None) -> None:
    """Make the history show the messages `values`, after the step from checkpoint `step`."""
    ledger = batch.ledger
    wanted: list[Wanted] = list(zip(values, batch.find(values), strict=True))
    wanted = _in_arrival_order(_after_opening(batch, wanted), ledger, step)
    kept: dict[int, Stored] = {}
    missing: list[Wanted] = []
    reached = run = 0  # The seq and the run of the last message that is kept.
    runs = set(ledger.turns.values())
    since = ledger.checkpoints.get(batch.thread.ns, {}).get(step or "", inf)
    for value, entry in wanted:
        shown = ledger.shown.get(entry.place) if entry else None
        if shown and shown.seq > reached and not missing and not _strayed(shown, since, run):
            kept[shown.seq], reached = shown, shown.seq
            run = shown.records[0].run if shown.records[0].run in runs else run
        elif entry is None or entry.records or messages.neutral(value):
            missing.append((value, entry))
    if len(kept) < len(ledger.shown):
        kept |= _results_that_stay(ledger, kept, missing)
        # What came and went within this step, such as a subgraph's own reply, is undone rather
        # than rewritten, so that it does not decide the run's status.
        places = {entry.place for _, entry in missing if entry}
        fleeting = all(
            entry.place > since and entry.place not in places and entry.seq not in ledger.turns
            for entry in ledger.shown.values()
            if entry.seq not in kept
        )
        _retract_all_but(batch, kept, rewrite=not (batch.travels or fleeting))
    for value, entry in missing:
        if entry:
            batch.restate(entry)
        else:
            batch.store(value, main=True)


def _strayed(entry: Stored, since: float, run: int) -> bool:
    """Whether this step stored the message in another `run` than the message before it."""
    is_turn = isinstance(entry.event, UserTurn)
    return entry.seq > since and not is_turn and run not in (0, entry.records[0].run)


def _after_opening(batch: Batch, wanted: list[Wanted]) -> list[Wanted]:
    """Make a leading system message the session's instructions, and give the other messages."""
    value, entry = wanted[0] if wanted else (None, None)
    events = [entry.event] if entry and entry.records else messages.neutral(value)
    if not (events and isinstance(events[0], Instructions) and not events[0].inline):
        if batch.ledger.opening is not None:
            batch.add(Instructions(""))
        return wanted
    if entry is None:
        batch.store(value, main=True, first=True)
    elif entry.place != batch.ledger.opening:
        batch.restate(entry, first=True)
    return wanted[1:]


def _in_arrival_order(wanted: list[Wanted], ledger: Ledger, step: str | None) -> list[Wanted]:
    """What was produced in parallel stays as it arrived, rather than being stored again."""
    stepless = {entry.seq for entry in ledger.stepless}

    def together(item: Wanted) -> Hashable:
        value, entry = item
        if getattr(value, "type", None) == "tool":
            return "results"
        if entry is None:
            edited = messages.id_of(value) in ledger.by_key
            return object() if edited else step
        first = ledger.by_seq[entry.place]
        return first.step or (step if first.seq in stepless else object())

    def arrival(item: Wanted) -> float:
        value, entry = item
        if entry and getattr(value, "type", None) == "tool":
            entry = ledger.shown.get(entry.place)
            return entry.seq if entry else inf
        return entry.place if entry else inf

    return [item for _, group in groupby(wanted, together) for item in sorted(group, key=arrival)]


def _results_that_stay(
    ledger: Ledger, kept: dict[int, Stored], missing: list[Wanted]
) -> dict[int, Stored]:
    """A call that will not run again keeps its result, though the graph has yet to see it."""
    answered = {getattr(entry.event, "call", None) for entry in kept.values()}
    coming = {getattr(value, "tool_call_id", None) for value, _ in missing}
    waiting = {
        call.seq
        for entry in kept.values()
        for call in entry.calls
        if call.seq not in answered
        and getattr(call.event, "id", "") not in coming
        and ledger.calls[call.seq] in ledger.outcomes
    }
    return {
        entry.seq: entry
        for entry in ledger.shown.values()
        if isinstance(entry.event, ToolResult) and entry.event.call in waiting
    }


def _retract_all_but(batch: Batch, kept: dict[int, Stored], *, rewrite: bool) -> None:
    """One retraction for each stretch, sparing what others wrote in between."""
    ledger = batch.ledger
    dropped = {entry.seq: entry for entry in ledger.shown.values() if entry.seq not in kept}
    calls = {call.seq for entry in dropped.values() for call in entry.calls}
    spared = [seq for seq, call in ledger.others.items() if call not in calls]
    current = next(reversed(ledger.turns), None)
    run = next((ledger.turns[seq] for seq in reversed(ledger.turns) if seq not in dropped), 0)
    stretches: list[list[int]] = []
    joined = False
    for seq in sorted([*dropped, *kept, *spared]):
        if entry := dropped.get(seq):
            if not joined or seq == current:
                stretches.append([seq, seq])
            stretches[-1][1] = entry.done or entry.records[-1].seq
        # An undo of the current run would spare results, so that run's turn is retracted alone.
        joined = entry is not None and seq != current
    for first, last in stretches:
        after = run if first == current else None
        batch.add(e.Retraction(first, last, run=after, rewrite=rewrite))


def made_by_rewrite(ledger: Ledger, given: Any, since: int, removes: bool = False) -> Rewritten:
    """The messages that a rewrite put among `given`, and that nobody said.

    What people and models say is added at the end. So a new message is a rewrite's if it stands
    before one that was stored by seq `since`, or is a user turn from a node that `removes` others.
    """
    said = [value for value in given if state.is_message(value, "messages")]
    for at in reversed(range(len(said))):
        known = ledger.by_key.get(messages.id_of(said[at]))
        if known and known[0].seq < since and known[0].records:
            return _copies(ledger, said[:at], [])
        if removes and _is_turn(messages.neutral(said[at])):
            return _copies(ledger, said[: at + 1], said[at + 1 :])
    return {}


def _copies(ledger: Ledger, made: list[Any], after: list[Any]) -> Rewritten:
    """Pair each new message with an equal one in the history, working back from the end.

    One of `made` with no equal is a summary. One of `after` with no equal was really said.
    """
    found: Rewritten = {}
    made = [value for value in made if messages.id_of(value) not in ledger.by_key]
    if not (made or after):
        return found
    originals = (ledger.by_seq[place] for place in ledger.shown)
    shown = [entry for entry in originals if not (entry.records and mark_of(entry.event, SUMMARY))]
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
    return bool(events) and isinstance(events[0], UserTurn)
