"""The record of one run. What the SDK saves decides the history, and the hooks add to it.

A call must be in the log before its tool runs, so it is *written ahead*. The SDK saves the step
later, and may by then have changed or dropped it. What was written ahead is then retracted, and
the SDK's items follow.
"""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from agents.run_config import ModelInputData
from msgspec import Struct
from msgspec.structs import replace

from ... import events as e
from ...events import Event, Record, Reply, ToolCall, ToolResult
from ...folds.alignment import link
from ...folds.history import RESTATES
from ...formats.payloads import obj, without
from ...journal.journal import Policy
from ...journal.view import View
from ...log import Session
from ...polling import to_its_end
from ...runs import outcomes
from ...runs.branches import join_caller
from ...runs.terms import OnUncertain
from ...runs.workers import OnBusy
from ..recorder import Projection, Recorder
from ..tools import Tools, abandon_open_calls, with_their_calls
from . import internals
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

WITHHELD = "The tool ran, but the run ended before its output was accepted."
_DROPPED = "The tool was started, and its output was not kept."


class Step(Struct):
    """What the hooks know of a step that the SDK has not saved. It began after seq `after`.

    A guardrail or a filter may yet remove the content of a `screened` step, so only its calls are
    written, and `results` holds back their results by call id. `built_in` counts the running tools
    that are not functions, whose results the hooks never see.
    """

    after: int
    screened: bool = False
    results: dict[str, ToolResult] = {}
    built_in: int = 0


class ItemRecorder(Recorder):
    """Until it is `hooked` to a run, it only appends the items that it is given."""

    def __init__(self, chat: Session, uncertain: OnUncertain = "raise", busy: OnBusy = "wait"):
        super().__init__(chat, uncertain, busy)
        self.hooked = False
        # Whether the run uses the session. If not, the hooks are all that there is to go by.
        self.uses_session = False
        # Whether the run has no input, and so goes on with the session's current run.
        self.continues = False
        # The history that the SDK last read, until it adds an item.
        self.read: list[Any] | None = None
        # A streamed run saves its input after `on_llm_start`, so its limits are checked then.
        self.check_limits: Callable[[], Awaitable[None]] | None = None
        # The SDK's own list of what it is about to send the model, which `mend` changes in place.
        self.input: list[Any] = []
        # A response's items and facts wait here until the SDK saves it, or one of its tools starts.
        self.response: tuple[list[Any], Reply] | None = None
        self.step: Step | None = None
        # What follows the step in the timeline, such as its handoff.
        self.afterwards: list[Event] = []
        # The input that `project` has stored, so that it is not stored again when the SDK saves it.
        self._early: list[Any] = []
        # The content of the user's item, if it is a retry of the current run's turn.
        self._retried: Any = None
        # The items of the calls that `catch_up` answered, and of those answers.
        self._abandoned: list[Any] = []

    def sdk_read(self, items: list[Any]) -> None:
        self.uses_session, self.read, self._early = True, items, []

    async def sdk_saves(self, items: list[Any]) -> None:
        """The SDK saves a run's input, a step, or both."""
        if self.hooked:
            internals.require_plain(items)
        self.uses_session = True
        if items:
            await to_its_end(self._add, items)
        check, self.check_limits = self.check_limits, None
        if check:
            await check()

    def project(self, context: Projection, given: ModelInputData) -> list[Any]:
        """The items of `context(chat)`, which the model is sent in place of the `given` ones."""
        # A streamed run saves its input only after this, too late for the context.
        read, self.read = self.read, None
        new = [] if read is None else _new_items(read, given.input)
        if any(item.get("role") == "user" for item in new):
            self._add(new)
            self._early = new
        self.end_step()
        self.instruct(given.instructions)
        self.context = context(self.chat)
        items: str | list[Any] = self.context.to("openai-responses")["input"]
        return [{"role": "user", "content": items}] if isinstance(items, str) else items

    def write_ahead(self, screened: bool = False) -> Step:
        """A tool is about to run, so put its call in the log."""
        with self.lock:
            # Only a resumed run starts a tool before its first model call.
            self.uses_session |= not (self.step or self.response)
            self.step = step = self.step or Step(self.stream.now().seq, screened)
            response, self.response = self.response, None
            if response:
                items, facts = response
                self._reply([i for i in items if not step.screened or "call_id" in i], facts)
            return step

    def result(self, id: str, result: ToolResult) -> None:
        with self.lock:
            step = self.write_ahead()
            if step.screened:
                step.results[id] = outcomes.fitted(self.stream.journal.policy, result)
            else:
                outcomes.finish(self.stream, marked(result, {BATCH: step.after}))

    def end_step(self, *, blocked: bool = False) -> None:
        """The SDK will save no more of this step: it has gone on, or a guardrail `blocked` it."""
        with self.lock:
            if not (self.uses_session or blocked) and (self.response or self.step):
                for result in self.write_ahead().results.values():
                    outcomes.finish(self.stream, result)
                self.step = None
            self._keep([])

    def interrupt(self, *, paused: bool = False) -> None:
        """The run has stopped inside a step. Its calls stay, so that the model knows of them."""
        with self.lock:
            if paused and self.response:
                self.write_ahead(screened=True)
            step, self.step = self.step, None
            for id, held in step.results.items() if step else ():
                stopped = ToolResult(None, WITHHELD, error_type="Withheld", duration=held.duration)
                told = _without_output(held) if paused else stopped
                outcomes.finish(self.stream, replace(told, call=held.call, id=id, name=held.name))
            self._keep([])

    async def catch_up(self, input: object, tools: Tools) -> None:
        """Answer the calls that an interrupted run left open, unless `input` has their results."""
        run = await to_its_end(self._run_with_open_calls)
        if not run:
            return
        given = [obj(item) for item in input] if isinstance(input, list) else []
        spared = {item.get("call_id") for item in given if "output" in item}
        spared |= {item.get("call_id") for item in to_items(run) if item.get("async") is True}
        if seqs := await abandon_open_calls(self.stream, self.uncertain, tools, spared - {None}):
            run = await to_its_end(lambda: self.stream.now().current_run())
            items = to_items([r for r in run if r.seq in seqs or e.call_of(r.event) in seqs])
            answered = {item["call_id"] for item in items if "output" in item}
            self._abandoned += [item for item in items if item.get("call_id") in answered]

    def mend(self) -> None:
        """The SDK read the history before the run began. Bring its input in line with the log."""
        sent = self.input
        turns = [at for at, item in enumerate(sent) if item.get("role") == "user"]
        place = turns[-1] if turns and not self.continues else len(sent)
        last_two = [sent[at].get("content") for at in turns[-2:]]
        if self._retried is not None and last_two == [self._retried] * 2:
            del sent[place]
        present = {item.get("call_id") for item in sent}
        # An item's id ties it to reasoning that the SDK has dropped, so it is left out.
        sent[place:place] = [
            without(item, "id") for item in self._abandoned if item.get("call_id") not in present
        ]

    def _run_with_open_calls(self) -> list[Record]:
        view = self.stream.now()
        return view.current_run() if view.state.unanswered else []

    def _add(self, items: list[Any]) -> None:
        early, self._early, self.read = self._early, [], None
        if early and identity(early[-1]) == identity(items[-1]):
            return
        join_caller(self.stream)
        if not self.hooked:
            self.append(to_events(items))
            return
        with self.lock:
            said = [item.get("role") in ("user", "system", "developer") for item in items]
            end_of_input = max((at + 1 for at, is_said in enumerate(said) if is_said), default=0)
            input, rest = items[:end_of_input], items[end_of_input:]
            if input and not (rest and self.step):
                if not rest:
                    self.interrupt()
                self._begin(input)
                items = rest
            if items:
                self._keep(items)

    def _begin(self, input: list[Any]) -> None:
        if not self.response:
            self.context = None
        *before, turn = to_events(input)
        if self.is_retry(turn) and not any(map(_is_trip, self.stream.now().current_run())):
            self._retried = input[-1].get("content")
            # A streamed run saves its input after `on_llm_start`, and before it sends it.
            self.mend()
        else:
            self.stream.append(*before, self.marked(turn))
        self.begun = True

    def _keep(self, items: list[Any]) -> None:
        """End the step, of which the SDK keeps these items."""
        response, step, afterwards = self.response, self.step, self.afterwards
        self.response, self.step, self.afterwards = None, None, []
        if response:
            self._reply(items, response[1])
        elif items or step:
            self.stream.transact(lambda view: _saved(view, items, step))
        if afterwards:
            self.stream.append(*afterwards)

    def _reply(self, items: list[Any], facts: Reply) -> None:
        """Append what the SDK kept of a response, with the model call's usage and time."""
        events = to_events(items)
        if not (events and isinstance(events[0], Reply | ToolCall)):
            self.count_discarded(facts)
            self.stream.append(*events)
            return
        said = events.pop(0) if isinstance(events[0], Reply) else facts
        stop = "tool_calls" if any(isinstance(event, ToolCall) for event in events) else "end"
        told = {name: getattr(facts, name) for name in ("model", "usage", "id", "duration")}
        self.append([replace(said, stop=stop, **told), *events])


def _is_trip(record: Record) -> bool:
    """A run that a guardrail ended is over, so the same input begins another."""
    return isinstance(record.event, e.Failure) and internals.is_trip(record.event.error_type)


def _new_items(history: list[Any], items: list[Any]) -> list[Any]:
    """The items after the last one that is also in `history`."""
    old, keys = list(map(identity, history)), list(map(identity, items))
    present = set(keys)
    last = next((key for key in reversed(old) if key in present), None)
    places = [at for at, key in enumerate(keys) if key == last][: old.count(last or ())]
    new = items[places[-1] + 1 :] if places else items
    # An input callback may repeat history in front of the new turn.
    return [item for item in new[:-1] if item not in history] + new[-1:]


def _saved(view: View, items: list[Any], step: Step | None) -> list[Event]:
    """The events after which the history holds `items` for this step, and nothing else of it."""
    run, held = view.current_run(), step.results if step else {}
    calls = {r.event.id: r for r in run if isinstance(r.event, ToolCall)}
    ahead = _written_ahead(run, items, step, {record.seq: id for id, record in calls.items()})
    written, stored = to_items(ahead), _as_stored(view.journal.policy, items, ahead)
    missing = [item for item, form in zip(items, stored, strict=True) if form not in written]
    dropped = held.keys() - {item.get("call_id") for item in missing}
    if not (dropped or any(is_unsaved(record.event) for record in ahead)):
        # It may be enough to add what is missing: after the results so far, or among them.
        after = _events(missing, held)
        among = [marked(r, {BATCH: step.after}) for r in after if step and type(r) is ToolResult]
        for events in after, among:
            new = link(events, view.seq, view.backward())
            records = numbered([event for event, _ in view.journal.policy.encode(new)], view.seq)
            if to_items([*ahead, *records]) == stored:
                return new
    return _restated(view, ahead, items, step, calls) if ahead or dropped else to_events(items)


def _written_ahead(
    run: list[Record], items: list[Any], step: Step | None, ids: dict[int, str | None]
) -> list[Record]:
    """The step's records that are in the log already. A resumed run's are found by call id."""
    named = [item for item in items if isinstance(item.get("call_id"), str)]
    outputs = {i["call_id"] for i in named if str(i.get("type")).endswith("_output")}
    made = {i["call_id"] for i in named if not str(i.get("type")).endswith("_output")}

    def belongs(record: Record) -> bool:
        match record.event:
            case Reply() | ToolCall() | ToolResult() if step and record.seq > step.after:
                return True
            case ToolResult(call=int(call)):
                return ids.get(call) in outputs
        return isinstance(record.event, ToolCall) and record.event.id in made

    seqs = {r.seq for group in with_their_calls(run) if any(map(belongs, group)) for r in group}
    results = {r.seq for r in run if isinstance(r.event, ToolResult) and r.event.call in seqs}
    return [record for record in run if record.seq in seqs or record.seq in results]


def _as_stored(policy: Policy, items: list[Any], ahead: list[Record]) -> list[Any]:
    """The items as the log would give them back: masked, or clipped."""
    clipped = {r.event.call for r in ahead if isinstance(r.event, ToolResult) and r.event.clipped}
    cut = [r for r in ahead if r.seq in clipped or getattr(r.event, "clipped", False)]
    short = {identity(item): item for item in to_items(cut) if "output" in item}
    items = [short.get(identity(item), item) for item in items]
    if not policy.redact:
        return items
    masked = ([event for event, _ in policy.encode(to_events([item]))] for item in items)
    return [to_items(numbered(events))[0] for events in masked]


def _events(items: list[Any], held: dict[str, ToolResult]) -> list[Event]:
    """The items as events, with the duration and any exception of each result that was `held`."""
    events = to_events(items)
    for at, event in enumerate(events):
        if isinstance(event, ToolResult) and (seen := held.get(event.id or "")):
            same = to_items(numbered([seen])) == to_items(numbered([event]))
            events[at] = replace(seen if same else event, call=None, duration=seen.duration)
    return events


def _restated(
    view: View,
    ahead: list[Record],
    items: list[Any],
    step: Step | None,
    calls: dict[str | None, Record],
) -> list[Event]:
    """Retract what was written `ahead`, and append the SDK's version of the step.

    A call that was started stays in the log even if the SDK dropped it, marked as `UNSAVED`.
    """
    again, held = {RESTATES: view.state.run}, step.results if step else {}
    kept, events = _events(items, held), _retractions(ahead)
    made = [record.event for record in ahead if isinstance(record.event, ToolCall)]
    results = {r.event.call: r.event for r in ahead if isinstance(r.event, ToolResult)}
    # These are by call id. `seqs` follows a call that is stored again.
    seqs = {id: call.seq for id, call in calls.items()}
    ended = {id: results[seq] for id, seq in seqs.items() if seq in results}
    doubted = {call.seq for call in view.state.unanswered if call.doubt}
    started = ended.keys() | {id for id, seq in seqs.items() if seq in doubted}
    running = started - ended.keys() - held.keys()
    if step and not step.built_in:
        running = {id for id in running if not is_built_in(calls[id])}

    def add(event: Event) -> None:
        events.append(event)
        if isinstance(event, ToolCall):
            seqs[event.id] = view.seq + len(events)

    def close(id: str | None) -> None:
        """Say again what became of a call for which the SDK has no output."""
        if id not in running:
            result = _without_output(ended.get(id) or held.get(id or ""))
            name = getattr(calls[id].event, "name", None)
            result = replace(result, call=seqs[id], id=id, name=name)
            add(marked(result, again) if id in ended else result)
        elif seqs[id] != calls[id].seq:
            add(e.ToolStarted(seqs[id], view.state.calls.open[calls[id].seq].key))

    kept_calls = {event.id for event in kept if isinstance(event, ToolCall)}
    if dropped := [call for call in made if call.id in started - kept_calls]:
        add(marked(Reply("", stop="tool_calls", wire=UNSAVED), again))
    for call in dropped:
        add(marked(replace(call, wire=None if call.id in running else UNSAVED), again))
    for call in dropped:
        close(call.id)
    for event in kept:
        if isinstance(event, ToolResult):
            event = replace(event, call=seqs.get(event.id))
            add(marked(event, again) if event.id in ended else event)
        else:
            add(marked(event, again) if made and isinstance(event, Reply | ToolCall) else event)
    of_this_step = {call.id for call in made} | ended.keys() | held.keys()
    answered = {event.id for event in kept if isinstance(event, ToolResult)}
    left = (of_this_step & started) - answered - {call.id for call in dropped}
    for id in sorted(left, key=seqs.__getitem__):
        close(id)
    return events


def _without_output(result: ToolResult | None) -> ToolResult:
    """That a tool ran, how long it took and whether it failed, with none of its words."""
    if result is None or result.error is None:
        return ToolResult(_DROPPED, duration=result.duration if result else None, wire=UNSAVED)
    kind = result.error_type
    return ToolResult(None, _DROPPED, duration=result.duration, error_type=kind, wire=UNSAVED)


def _retractions(records: Sequence[Record]) -> list[Event]:
    """Of these records alone, as another call's claim may lie between them."""
    spans: list[e.Retraction] = []
    for record in records:
        follows = spans and spans[-1].last == record.seq - 1
        spans.append(e.Retraction(spans.pop().first if follows else record.seq, record.seq))
    return [*spans]
