"""Finding the copies and summaries that a rewrite makes, and marking them for the reports."""

from collections.abc import Collection, Sequence
from typing import Any, TypeAlias

from msgspec.structs import replace

from ... import events as e
from ...events import Event
from ...folds.rewrites import RESTATES, REWRITES, SUMMARY, restated_run
from . import messages, state
from .ledger import Ledger, Stored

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
