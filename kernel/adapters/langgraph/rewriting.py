"""Telling what happened from what a graph made of its history, so that reports stay true."""

from collections.abc import Collection, Sequence
from typing import Any

from msgspec.structs import replace

from ... import events as e
from ...events import Event
from ...folds.restating import RESTATES, REWRITES, restated_run
from . import messages, state
from .ledger import Ledger, Stored


def made_up(ledger: Ledger, given: Sequence[Any], since: int, removes: bool = False) -> set[int]:
    """The `id` of each message that a rewrite put among `given`, such as a summary.

    People and models speak at the end. So these are the messages before one that was stored by
    seq `since`, and a user's turns that a node adds as it `removes` others.
    """
    said = [value for value in given if state.is_message(value, "messages")]
    for at in reversed(range(len(said))):
        known = ledger.by_identity.get(messages.identity(said[at])[0])
        if known and known[0].seq < since and known[0].place in ledger.shown:
            return set(map(id, said[:at]))
        if removes and any(isinstance(event, e.UserTurn) for event in messages.neutral(said[at])):
            return set(map(id, said[: at + 1]))
    return set()


def as_repeat(events: list[Event], earlier: Stored, *, rewrite: bool) -> list[Event]:
    """The events marked so that reports count nothing twice. A call that is new still counts."""
    known = {getattr(record.event, "id", None) for record in earlier.calls}
    run = restated_run(earlier.event) or earlier.records[0].run
    return uncounted(events, run, rewrite=rewrite, calls=known)


def uncounted(
    events: list[Event], run: int, *, rewrite: bool, calls: Collection[str | None] | None = None
) -> list[Event]:
    """The events as a part of `run` that reports pass over: of its calls, all or these."""
    marks = {RESTATES: run, REWRITES: True} if rewrite else {RESTATES: run}
    repeats = []
    for event in events:
        if isinstance(event, e.Reply):
            event = replace(event, usage=None, receipt=None, duration=None, first_token=None)
        if not isinstance(event, e.ToolCall) or calls is None or event.id in calls:
            event = messages.marked(event, {**(messages.marks(event) or {}), **marks})
        repeats.append(event)
    return repeats
