"""One record of a run: the SDK's saves decide the history, and the hooks add to it."""

import threading
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from ...events import Event, Failure, Reply, ToolCall, ToolResult, UserTurn, call_of
from ...formats.payloads import obj
from ...polling import to_its_end
from ...runs import outcomes
from ...runs.busy import Turn
from ...runs.terms import OnUncertain
from .. import lifecycle
from .items import BATCH, marked, to_events, to_items
from .saving import Step, saved, withheld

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

    def write_ahead(self, screened: bool) -> Step:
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
