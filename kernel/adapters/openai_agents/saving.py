"""Bringing the history in line with a step that the SDK saves after its calls were written.

A call is in the log before its tool runs. The SDK saves the step later, and may by then have
changed it or dropped it. What was written ahead is then retracted, and the SDK's items follow.
"""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from ...events import Event, Record, Reply, Retraction, ToolCall, ToolResult, ToolStarted
from ...folds.pairing import link
from ...folds.rewrites import RESTATES
from ...journal.policy import Policy
from ...journal.view import View
from ..grouping import messages_of
from .items import (
    BATCH,
    UNSAVED,
    identity,
    is_built_in,
    is_unsaved,
    marked,
    numbered,
    to_events,
    to_items,
)

_DROPPED = "The tool was started, and its output was not kept."


class Step(Struct):
    """What the hooks know of a step that the SDK has not saved. It began after seq `after`.

    The content of a `screened` step may yet be blocked or filtered, so only its calls are written.
    `results` holds back such a step's results, by call id. `unclear` counts the running tools that
    are not functions, whose results the hooks never see.
    """

    after: int
    screened: bool = False
    results: dict[str, ToolResult] = {}
    unclear: int = 0


def saved(view: View, items: list[Any], step: Step | None) -> list[Event]:
    """The events after which the history holds `items` for this step, and nothing else of it."""
    run = view.current_run()
    calls = {r.event.id: r for r in run if isinstance(r.event, ToolCall)}
    ahead = _ahead(run, items, step, {record.seq: id for id, record in calls.items()})
    written = to_items(ahead)
    stored = _as_stored(view.journal.policy, items, ahead)
    missing = [item for item, form in zip(items, stored, strict=True) if form not in written]
    plain = _events(missing, step)
    # The new results come after those that were written ahead, or among them.
    among = [marked(e, {BATCH: step.after}) for e in plain if step and isinstance(e, ToolResult)]
    dropped = step and set(step.results) - {item.get("call_id") for item in missing}
    changed = dropped or any(is_unsaved(record.event) for record in ahead)
    for events in () if changed else (plain, among):
        new = link(events, view.seq, view.backward())
        after = numbered([event for event, _ in view.journal.policy.encode(new)], view.seq)
        if to_items([*ahead, *after]) == stored:
            return new
    return _again(view, ahead, items, step, calls) if ahead or dropped else to_events(items)


def _ahead(
    run: list[Record], items: list[Any], step: Step | None, ids: dict[int, str | None]
) -> list[Record]:
    """The step's records that are in the log already. A resumed run's are found by call id."""
    named = {
        (str(item.get("type")).endswith("_output"), item["call_id"])
        for item in items
        if isinstance(item.get("call_id"), str)
    }

    def belongs(record: Record) -> bool:
        event = record.event
        if not isinstance(event, Reply | ToolCall | ToolResult):
            return False
        if step and record.seq > step.after:
            return True
        if isinstance(event, ToolResult):
            return (True, ids.get(event.call or 0)) in named
        return isinstance(event, ToolCall) and (False, event.id) in named

    found = [record for group in messages_of(run) if any(map(belongs, group)) for record in group]
    seqs = {record.seq for record in found}
    return [
        r
        for r in run
        if r.seq in seqs or (isinstance(r.event, ToolResult) and r.event.call in seqs)
    ]


def _as_stored(policy: Policy, items: list[Any], ahead: list[Record]) -> list[Any]:
    """The items as the log would give them back: masked, or clipped."""
    clipped = {r.event.call for r in ahead if isinstance(r.event, ToolResult) and r.event.clipped}
    cut = [r for r in ahead if r.seq in clipped or getattr(r.event, "clipped", False)]
    short = {identity(item): item for item in to_items(cut) if "output" in item}
    items = [short.get(identity(item), item) for item in items]
    if not policy.redact:
        return items
    return [to_items(numbered([e for e, _ in policy.encode(to_events([i]))]))[0] for i in items]


def _events(items: list[Any], step: Step | None) -> list[Event]:
    """The items as events, with the duration and any exception that the hooks saw of a result."""
    events = to_events(items)
    for at, event in enumerate(events):
        if step and isinstance(event, ToolResult) and (seen := step.results.get(event.id or "")):
            same = to_items(numbered([seen])) == to_items(numbered([event]))
            events[at] = replace(seen if same else event, call=None, duration=seen.duration)
    return events


def _again(
    view: View,
    ahead: list[Record],
    items: list[Any],
    step: Step | None,
    calls: dict[str | None, Record],
) -> list[Event]:
    """Retract what was written `ahead`, and append the SDK's version of the step.

    A call that was started stays in the log even if the SDK dropped it, marked as `UNSAVED`.
    """
    again = {RESTATES: view.state.run}
    kept = _events(items, step)
    made = [record.event for record in ahead if isinstance(record.event, ToolCall)]
    ended = {r.event.call: r.event for r in ahead if isinstance(r.event, ToolResult)}
    doubted = {call.seq for call in view.state.unanswered if call.doubt}
    touched = {id for id, call in calls.items() if call.seq in ended or call.seq in doubted}
    running = touched - set(step.results if step else ())
    if step and not step.unclear:
        running = {id for id in running if not is_built_in(calls[id])}
    stay = {event.id for event in kept if isinstance(event, ToolCall)}
    answered = {event.id for event in kept if isinstance(event, ToolResult)}

    events: list[Event] = _retractions(ahead)
    seqs = {id: record.seq for id, record in calls.items()}

    def add(event: Event) -> None:
        events.append(event)
        if isinstance(event, ToolCall):
            seqs[event.id] = view.seq + len(events)

    def close(id: str | None) -> None:
        """Say again what became of a call for which the SDK has no output."""
        old = ended.get(calls[id].seq)
        if old is None and id in running:
            if seqs[id] != calls[id].seq:
                add(ToolStarted(seqs[id], view.state.calls.open[calls[id].seq].key))
            return
        result = withheld(old or (step.results.get(id or "") if step else None))
        result = replace(result, call=seqs[id], id=id, name=getattr(calls[id].event, "name", None))
        add(marked(result, again) if old else result)

    dropped = [call for call in made if call.id in touched - stay]
    if dropped:
        add(marked(Reply("", stop="tool_calls", wire=UNSAVED), again))
    for call in dropped:
        over = calls[call.id].seq in ended or call.id not in running
        add(marked(replace(call, wire=UNSAVED if over else None), again))
    for call in dropped:
        close(call.id)
    for event in kept:
        if isinstance(event, ToolResult):
            first = calls.get(event.id)
            event = replace(event, call=seqs.get(event.id))
            add(marked(event, again) if first and first.seq in ended else event)
        else:
            add(marked(event, again) if made and isinstance(event, Reply | ToolCall) else event)
    own = {call.id for call in made} | {id for id, call in calls.items() if call.seq in ended}
    own |= set(step.results) if step else set()
    for id in sorted((own & touched) - answered - {c.id for c in dropped}, key=seqs.__getitem__):
        close(id)
    return events


def withheld(result: ToolResult | None) -> ToolResult:
    """That a tool ran, how long it took and whether it failed, with none of its words."""
    if result is None or result.error is None:
        return ToolResult(_DROPPED, duration=result.duration if result else None, wire=UNSAVED)
    kind = result.error_type
    return ToolResult(None, _DROPPED, duration=result.duration, error_type=kind, wire=UNSAVED)


def _retractions(records: Sequence[Record]) -> list[Event]:
    """Of these records alone, as another call's claim may lie between them."""
    spans: list[Retraction] = []
    for record in records:
        follows = spans and spans[-1].last == record.seq - 1
        spans.append(Retraction(spans.pop().first if follows else record.seq, record.seq))
    return [*spans]
