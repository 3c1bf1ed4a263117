"""One record of a run: the SDK's saves decide the history, and the hooks add to it.

Bringing the history in line with a step that the SDK saves after its calls were written.

A call is in the log before its tool runs. The SDK saves the step later, and may by then have
changed it or dropped it. What was written ahead is then retracted, and the SDK's items follow.
"""

import threading
from collections.abc import Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from ...events import (
    Event,
    Failure,
    Record,
    Reply,
    Retraction,
    ToolCall,
    ToolResult,
    ToolStarted,
    UserTurn,
    call_of,
)
from ...folds.alignment import link
from ...folds.history import RESTATES
from ...formats.payloads import obj
from ...journal.journal import Policy
from ...journal.view import View
from ...polling import to_its_end
from ...runs import outcomes
from ...runs.terms import OnUncertain
from ...runs.workers import Turn
from .. import lifecycle
from ..lifecycle import messages_of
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

_SAID = ("user", "system", "developer")
WITHHELD = "The tool ran, but the run ended before its output was accepted."


class Sent:
    """Holds what `model_input` built for the model call that has no recorded reply yet."""

    context: Any = None

    def take(self) -> Any:
        context, self.context = self.context, None
        return context


class Response(Struct):
    """A model's `items`, the `facts` of its call, and the `settings` that it was sent."""

    items: list[Any]
    facts: Reply
    settings: dict[str, Any]


class Recorder:
    def __init__(self, turn: Turn, sent: Sent, uncertain: OnUncertain) -> None:
        self.turn, self.stream, self.sent, self.uncertain = turn, turn.stream, sent, uncertain
        self.lock = threading.RLock()
        # A response waits here until the SDK saves it, or one of its tools starts.
        self.response: Response | None = None
        self.step: Step | None = None
        # What follows the step in the timeline, such as its handoff.
        self.afterwards: list[Event] = []
        # Whether the run uses the session. If not, the hooks are all that there is to go by.
        self.saves = False
        self.begun = self.answered = False
        # Whether it has no input, and so goes on with the current run.
        self.continues = False
        # The SDK's own list of what it is about to send the model, which `mend` changes in place.
        self.input: list[Any] = []
        # The content of the user's item, twice, if it is a retry of the current run's turn.
        self._repeated: list[Any] | None = None
        # The items of the calls that `catch_up` answered, and of those answers.
        self._abandoned: list[Any] = []

    def add(self, items: list[Any]) -> None:
        """The SDK saves a run's input, a step, or both."""
        with self.lock:
            said = [at for at, item in enumerate(items) if item.get("role") in _SAID]
            rest = items[said[-1] + 1 :] if said else items
            if said and not (rest and self.step):
                if not rest:
                    self.interrupt()
                self._begin(items[: said[-1] + 1])
                items = rest
            if items:
                self._keep(items)

    def _begin(self, items: list[Any]) -> None:
        if not self.response:
            self.sent.context = None
        events = to_events(items)
        turn = events[-1]
        if (
            isinstance(turn, UserTurn)
            and lifecycle.repeats(self.stream, turn)
            and not self._tripped
        ):
            self._repeated = [items[-1].get("content")] * 2
            # A streamed run saves its input after `on_llm_start`, and before it sends it.
            self.mend()
        else:
            last = self.turn.marked(turn) if isinstance(turn, UserTurn) else turn
            self.stream.append(*events[:-1], last)
        self.begun = True

    @property
    def _tripped(self) -> bool:
        """A run that a guardrail ended is over. The same input begins another."""
        run = self.stream.now().current_run()
        return any(isinstance(r.event, Failure) and is_trip(r.event.error_type) for r in run)

    def _keep(self, items: list[Any]) -> None:
        """End the step, of which the SDK keeps these items."""
        response, step, afterwards = self.response, self.step, self.afterwards
        self.response, self.step, self.afterwards = None, None, []
        if response:
            self._reply(response, to_events(items))
        elif items or step:
            self.stream.transact(lambda view: saved(view, items, step))
        self.stream.append(*afterwards)

    def _reply(self, response: Response, events: list[Event]) -> None:
        """Append what the SDK kept of a response, with the model call's usage and time."""
        sent, facts = self.sent.take(), response.facts
        if not (events and isinstance(events[0], Reply | ToolCall)):
            lifecycle.cost_only(self.stream, facts, response.settings)
            self.stream.append(*events)
            return
        said = events.pop(0) if isinstance(events[0], Reply) else facts
        stop = "tool_calls" if any(isinstance(event, ToolCall) for event in events) else "end"
        told = {name: getattr(facts, name) for name in ("model", "usage", "id", "duration")}
        events.insert(0, replace(said, stop=stop, **told))
        lifecycle.append(self.stream, events, sent, response.settings)

    def write_ahead(self, screened: bool) -> "Step":
        """A tool is about to run, so its call must be in the log before the SDK has saved it."""
        with self.lock:
            # Only a resumed run starts a tool before its first model call.
            self.saves |= not (self.step or self.response)
            self.step = step = self.step or Step(self.stream.now().seq, screened)
            response, self.response = self.response, None
            if response:
                items = [i for i in response.items if not step.screened or "call_id" in i]
                self._reply(response, to_events(items))
            return step

    def result(self, id: str, result: ToolResult) -> None:
        with self.lock:
            step = self.write_ahead(False)
            if step.screened:
                step.results[id] = outcomes.fitted(self.stream.journal.policy, result)
            else:
                outcomes.finish(self.stream, marked(result, {BATCH: step.after}))

    def end_step(self, *, blocked: bool = False) -> None:
        """The SDK will save no more of this step: it has gone on, or a guardrail `blocked` it."""
        with self.lock:
            if not (self.saves or blocked) and (self.response or self.step):
                for result in self.write_ahead(False).results.values():
                    outcomes.finish(self.stream, result)
                self.step = None
            self._keep([])

    def interrupt(self, *, paused: bool = False) -> None:
        """The run has stopped inside a step. Its calls stay, so that none is made again unseen."""
        with self.lock:
            if paused and self.response:
                self.write_ahead(screened=True)
            step, self.step = self.step, None
            for id, result in step.results.items() if step else ():
                told = ToolResult(None, WITHHELD, error_type="Withheld", duration=result.duration)
                told = withheld(result) if paused else told
                outcomes.finish(
                    self.stream, replace(told, call=result.call, id=id, name=result.name)
                )
            self._keep([])

    async def catch_up(self, input: object, tools: lifecycle.Tools) -> None:
        """Answer the calls that an interrupted run left open, unless `input` has their results."""
        if (spared := await to_its_end(self._spared, input)) is None:
            return
        if seqs := await lifecycle.abandon_open_calls(self.stream, self.uncertain, tools, spared):
            run = await to_its_end(lambda: self.stream.now().current_run())
            items = to_items([r for r in run if r.seq in seqs or call_of(r.event) in seqs])
            answered = {item["call_id"] for item in items if "output" in item}
            self._abandoned += [item for item in items if item.get("call_id") in answered]

    def _spared(self, input: object) -> set[object] | None:
        """The ids of the calls that get their results from elsewhere. None if no call is open."""
        if not (view := self.stream.now()).state.unanswered:
            return None
        given = [obj(item) for item in input] if isinstance(input, list) else []
        spared = {item.get("call_id") for item in given if "output" in item}
        made = to_items(view.current_run())
        return (spared | {item.get("call_id") for item in made if item.get("async") is True}) - {
            None
        }

    def mend(self) -> None:
        """The SDK read the history before the run began. Bring its input in line with the log."""
        sent = self.input
        turns = [at for at, item in enumerate(sent) if item.get("role") == "user"]
        place = turns[-1] if turns and not self.continues else len(sent)
        if [sent[at].get("content") for at in turns[-2:]] == self._repeated:
            del sent[place]
        present = {item.get("call_id") for item in sent}
        # An item's id ties it to reasoning that the SDK has dropped, so it is left out.
        sent[place:place] = [
            {key: value for key, value in item.items() if key != "id"}
            for item in self._abandoned
            if item.get("call_id") not in present
        ]


def is_trip(error_type: str | None) -> bool:
    return (error_type or "").endswith("GuardrailTripwireTriggered")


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
