"""Making a session's history show the graph's conversation, after any edit or time travel."""

from collections.abc import Hashable, Mapping, Sequence
from itertools import groupby
from math import inf
from typing import Any

from ...events import Instructions, Retraction, ToolResult, UserTurn
from . import internals, messages, state
from .batch import Batch
from .ledger import Ledger, Stored

Wanted = tuple[Any, Stored | None]


def conversation(values: Mapping[str, Any], known: str | None) -> tuple[str, list[Any]] | None:
    """The channel that holds the conversation, and its messages. `known` held it last time."""
    for name in dict.fromkeys(["messages", *filter(None, [known]), *values]):
        value = internals.unwrapped(values.get(name))
        if isinstance(value, list) and (
            name[:2] != "__" or name in ("__root__", internals.PREVIOUS)
        ):
            found = [item for item in value if state.is_message(item, name)]
            if found or (not value and name == known):
                return name, found
    return None


def show(batch: Batch, values: Sequence[Any], step: str | None) -> None:
    """Retract what is no longer among the messages `values`, and append what is missing."""
    # The messages that are already shown in the right order are kept, up to the first that is not.
    # `since` is the seq of the checkpoint from which this step began.
    ledger = batch.ledger
    wanted: list[Wanted] = list(zip(values, batch.find(values), strict=True))
    wanted = _in_arrival_order(_after_opening(batch, wanted), ledger, step)
    kept: dict[int, Stored] = {}
    missing: list[Wanted] = []
    reached = run = 0
    runs = set(ledger.turns.values())
    since = batch.thread.checkpoints.get(batch.thread.ns, {}).get(step or "", inf)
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
    """Whether this step stored the message in another run than that of the one before it."""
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
            edited = messages.identity(value)[0] in ledger.by_identity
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
        # A retraction that changes the current run would spare results, so it takes the turn alone.
        joined = entry is not None and seq != current
    for first, last in stretches:
        after = run if first == current else None
        batch.add(Retraction(first, last, run=after, rewrite=rewrite))
