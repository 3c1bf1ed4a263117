"""Making a session's history show the graph's conversation, after any edit or time travel.

A history grows only at its end. So the messages that it shows in the right order are kept, up to
the first that it does not. The rest are retracted, and those that the graph still has are restated.
"""

from collections.abc import Hashable, Mapping, Sequence
from itertools import groupby
from math import inf
from typing import Any

from ...events import Event, Instructions, Retraction, ToolResult, UserTurn
from ...folds.history import SUMMARY, mark_of
from . import internals, messages, state
from .batch import Batch, Rewritten
from .ledger import Ledger, Stored

# A message that the graph has, and its entry if it is stored.
Wanted = tuple[Any, Stored | None]


def find(values: Mapping[str, Any], known: Any) -> tuple[str | None, list[Any] | None]:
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
    reached = run = 0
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
        batch.restate(entry) if entry else batch.store(value, main=True)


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
        batch.add(Retraction(first, last, run=after, rewrite=rewrite))


def made_by_rewrite(
    ledger: Ledger, given: list[Any], since: int, removes: bool = False
) -> Rewritten:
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
