"""Running tools so that a crash repeats nothing: the model's calls, and the program's own."""

from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from .. import events as e
from ..errors import InvalidInput, UncertainCall
from ..events import Event, PendingCall, Record, ToolCall, ToolResult, ToolStarted, call_of, tag_of
from ..folds.calls import HOW_TO_REPORT, OpenCall, calls_in, pending, uncertain_error
from ..folds.effects import comparable
from ..folds.history import since
from ..journal import blocks
from ..journal.blocks import Taken
from ..journal.stream import Stream
from ..journal.view import View
from ..redaction.masking import stands_for_a_secret
from ..values import plain
from . import outcomes
from .guard import Attempt, running_in
from .outcomes import Outcome
from .terms import MASKED, OnUncertain, Refusal, Terms, Tool, check_policy, fit, is_async

Tools: TypeAlias = Iterable[Tool | Mapping[str, Tool]] | Mapping[str, Tool]
Hold: TypeAlias = Callable[[PendingCall], bool] | Collection[str | Tool] | None

# The calls that `chat.call` has taken outside any run. Only those in flight are remembered.
_in_flight: WeakKeyDictionary[Stream, Taken] = WeakKeyDictionary()
_ERASED = "This call was erased before it started, so it was not run."


def run_tools(stream: Stream, tools: Tools, hold: Hold, uncertain: OnUncertain) -> list[Record]:
    work = _Round(stream, tools, hold, uncertain)
    for call in work.calls:
        if call.made and (tool := work.tools.get(name := call.made.name)) and is_async(tool):
            raise InvalidInput(f"{name} is async. Use `await chat.arun_tools(tools)`.")
    for call in work.calls:
        attempt, tool = work.attempt_at(call)
        work.note(attempt, attempt.run(tool))
    return work.finish()


async def arun_tools(
    stream: Stream, tools: Tools, hold: Hold, uncertain: OnUncertain
) -> list[Record]:
    import asyncio

    work = await asyncio.to_thread(_Round, stream, tools, hold, uncertain)

    async def answer(call: OpenCall) -> None:
        attempt, tool = work.attempt_at(call)
        work.note(attempt, await attempt.arun(tool))

    # One call's trouble must not abandon the others in flight.
    for error in await asyncio.gather(*map(answer, work.calls), return_exceptions=True):
        if error is not None:
            raise error
    return await asyncio.to_thread(work.finish)


class _Round:
    """The open calls of the current run, and what has become of them."""

    def __init__(self, stream: Stream, tools: Tools, hold: Hold, uncertain: OnUncertain) -> None:
        check_policy(uncertain, framework=False)
        self.stream, self.uncertain = stream, uncertain
        self.tools = _by_name(tools)
        self.hold = _as_predicate(hold, self.tools)
        view = stream.now()
        # Only the first attempt may go by it: the next comes after a tool has run.
        self._view: View | None = view
        if block := blocks.replaced(view):
            raise block.conflict(view, "its calls were not run")
        self.calls: list[OpenCall] = []
        self.results: list[Record] = []
        self.doubts: list[int] = []
        for call in [*view.due(), *view.state.calls.open.values()]:
            if call.parent is not None:
                continue
            if call.made is None:
                self._answer_erased(call)
            # The program that made a call itself will come back to it.
            elif not call.made.direct or call.made.name in self.tools or call.doubt:
                self.calls.append(call)

    def attempt_at(self, call: OpenCall) -> tuple[Attempt, Callable[[], Any]]:
        assert call.made is not None
        tool, arguments = self.tools.get(call.made.name), self._arguments(call.seq, call.made)
        refusal = arguments if isinstance(arguments, Refusal) else None
        terms = Terms(tool, self.uncertain, refusal, self.hold)
        attempt, self._view = Attempt(self.stream, terms, call.seq, self._view), None
        if tool is None or isinstance(arguments, Refusal):
            return attempt, lambda: None  # It is refused, so this never runs.
        return attempt, partial(tool, **arguments)

    def note(self, attempt: Attempt, outcome: Outcome) -> None:
        if outcome.record and attempt.answered:
            self.results.append(outcome.record)
        elif isinstance(outcome.error, UncertainCall):
            self.doubts.append(attempt.seq)

    def finish(self) -> list[Record]:
        # While our tools ran, someone may have settled a call.
        calls = (self.stream.now().call(seq) for seq in sorted(self.doubts))
        if self.doubts and (remaining := pending(call for call in calls if call and call.doubt)):
            how = HOW_TO_REPORT if self.uncertain == "raise" else ""
            raise uncertain_error(self.stream.id, remaining, how)
        return sorted(self.results, key=lambda record: record.seq)

    def _answer_erased(self, call: OpenCall) -> None:
        """Without a result, the request would end on the reply that made the call."""
        text = outcomes.OUTCOME_UNKNOWN if call.doubt else _ERASED
        erased = ToolResult(error=text, call=call.seq, error_type="Erased")
        self.results += outcomes.if_unchanged(self.stream, call, lambda _: erased)
        self._view = None

    def _arguments(self, seq: int, made: ToolCall) -> dict[str, Any] | Refusal:
        if made.name not in self.tools:
            known = ", ".join(self.tools) or "none"
            return Refusal("UnknownTool", f"No tool is named {made.name}. Tools: {known}.")
        unmasked = self.stream.journal.unmasked.get(self.stream.id, seq)
        if made.masked and (unmasked is None or stands_for_a_secret(unmasked)):
            return MASKED
        return fit(self.tools[made.name], made.name, unmasked or made.arguments)


def _by_name(tools: Tools) -> dict[str, Tool]:
    if isinstance(tools, Mapping):
        pairs = list(tools.items())
    elif isinstance(tools, Iterable):
        pairs = []
        for tool in tools:
            one = [(getattr(tool, "__name__", ""), tool)]
            pairs += tool.items() if isinstance(tool, Mapping) else one
    else:
        raise InvalidInput("Give the tools as a list of functions, or as {name: function}.")
    named: dict[str, Tool] = {}
    for name, tool in pairs:
        if not (callable(tool) and name and isinstance(name, str)):
            raise InvalidInput(
                "Each tool must be a named function. Give others as {name: function}."
            )
        if named.setdefault(name, tool) != tool:
            raise InvalidInput(f"Two tools are named {name}. Give them as {{name: function}}.")
    return named


def _as_predicate(hold: Hold, tools: dict[str, Tool]) -> Callable[[PendingCall], bool] | None:
    if hold is None:
        return None
    if callable(hold) and hold not in tools.values():
        if is_async(hold):
            raise InvalidInput("hold cannot be async. Give it a plain function, or tool names.")
        return hold
    if not (callable(hold) or isinstance(hold, Iterable)):
        raise InvalidInput(f"hold takes tool names or a function of the call, not {hold!r}.")
    picked: list[Any] = [hold] if isinstance(hold, str) or callable(hold) else list(hold)
    for pick in picked:
        # A mistyped name would let through what was meant to wait.
        if pick not in [*tools, *tools.values()]:
            raise InvalidInput(f"hold names {pick!r}, which is not one of: {', '.join(tools)}.")
    return (lambda call: call.name in picked or tools[call.name] in picked) if picked else None


def call(stream: Stream, function: Tool, arguments: Mapping[str, Any] | None) -> Any:
    if not callable(function) or not isinstance(arguments, Mapping | None):
        raise InvalidInput("call takes a function and a dict of its keyword arguments.")
    given = dict(arguments or {})
    if not all(isinstance(name, str) for name in given):
        raise InvalidInput("The keys of the arguments are names, so each must be a str.")
    tool = partial(function, **given)

    async def awaited() -> Any:
        return (await DirectCall(stream, function, given).arun(tool)).give()

    return awaited() if is_async(function) else DirectCall(stream, function, given).run(tool).give()


class DirectCall(Attempt):
    """A `chat.call`. It takes up a like call of an earlier try or worker, or records a new one."""

    def __init__(self, stream: Stream, function: Tool, given: dict[str, Any]) -> None:
        arguments = plain(given, lenient=True)
        refusal = MASKED if stands_for_a_secret(arguments) else None
        super().__init__(stream, Terms(function, refusal=refusal))
        self._inside = outer = running_in(stream)
        self._run = run = None if outer else blocks.find(stream.journal, stream.id)
        around = outer or run
        self._used = around.taken if around else _in_flight.setdefault(stream, {})
        name = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
        self._wanted = ToolCall(name, arguments, direct=True, parent=outer.seq if outer else None)
        # Stands for this call in `_used`, without keeping it and its arguments alive.
        self._token = object()

    def find(self) -> None:
        ((wanted, _),) = self.stream.encode([self._wanted])
        assert isinstance(wanted, ToolCall)
        view, run = self.stream.now(), self._run
        if self._inside:
            records = view.history(self._inside.seq, nested=True)
        else:
            records = view.history(max(run.searched, run.turn - 1)) if run else view.current_run()
        over = run if run and (run.past or run.is_replaced(view)) else None
        like = (
            record.seq
            for record, made in self._recorded_calls(view, records)
            if (made.name, made.parent) == (wanted.name, wanted.parent)
            and not (over and record.run != over.current)
            and comparable(made.arguments or {}) == comparable(wanted.arguments)
        )
        self.seq = next(filter(self._take, like), 0)
        if not self.seq:
            if over:
                raise over.conflict(view, f"{wanted.name} was not called")
            if not self.terms.repeatable:
                self._require_none_lost(view, records, wanted)
            self._record(view, wanted)
        if self.abandoned:
            self._forget()

    def beside(self) -> Collection[int]:
        return self._used

    def abandon(self) -> None:
        super().abandon()
        self._forget()

    def release(self) -> None:
        super().release()
        if self.abandoned or self.result is None or not (self._inside or self._run):
            self._forget()
        elif self._run:
            self._run.finished.add(self.seq)

    def _take(self, seq: int) -> bool:
        """Pair this with the call at `seq`. False if another `chat.call` has that one."""
        return self._used.setdefault(seq, self._token) is self._token

    def _recorded_calls(self, view: View, records: list[Record]) -> list[tuple[Record, ToolCall]]:
        """The calls that this one may repeat, whichever worker made them."""
        run, unanswered = self._run, calls_in(records)
        calls = [(r, r.event) for r in records if isinstance(r.event, ToolCall)]
        replays = self._inside or run
        found = [(r, made) for r, made in calls if r.seq in unanswered or (made.direct and replays)]
        if not (run and records):
            return found
        # Another worker may have run a call of the model that this program still takes for open:
        # one in the model's last reply, or one that got its result after this block began.
        started = {r.event.call for r in records if type(r.event) is ToolStarted}
        by_others = started - run.claimed - unanswered.keys()
        results = (r for r in since(records, run.began) if tag_of(r.event) == "tool_result")
        just_ended = {call_of(record.event) for record in results} if by_others else ()
        for record, made in calls:
            is_recent = record.seq > view.state.spoken or record.seq in just_ended
            if record.seq in by_others and is_recent and not made.direct:
                found.append((record, made))
        # So that a long run is not read again for each of its calls.
        ahead = {record.seq for record, _ in found} | {r.seq for r in records if _is_lost(r)}
        run.searched = min(ahead - run.finished, default=records[-1].seq + 1) - 1
        return found

    def _require_none_lost(self, view: View, records: list[Record], wanted: ToolCall) -> None:
        """An erased or damaged call of an earlier try may be the very one that is wanted now."""
        if not (lost := [r for r in records if _is_lost(r) and r.seq not in self._used]):
            return
        # Outside a run's block or a tool, only a call with no result is ever taken up again.
        run, replayed, unanswered = self._run, bool(self._inside or self._run), calls_in(records)
        names = {r.event.call: r.event.name for r in records if type(r.event) is ToolResult}
        for record in lost:
            seq, reason = record.seq, "erased" if type(record.event) is e.Erased else "damaged"
            if reason == "erased":
                may_have_run = unanswered[seq].doubt if seq in unanswered else replayed
                same_place = call_of(record.event) == wanted.parent
                may_be_it = may_have_run and same_place and names.get(seq) in (None, wanted.name)
            else:
                only_the_turn = run and seq == run.turn and any(r.seq == seq + 1 for r in records)
                may_be_it = replayed and not only_the_turn
            if may_be_it:
                doubted = PendingCall(view.id, seq, wanted.name, {}, uncertain=True)
                raise UncertainCall(
                    f'Event {seq} of session "{view.id}" is {reason}, and may have been this call '
                    f"to {wanted.name}. Find out whether it ran. If it did not, call it in a new "
                    "run.",
                    session=view.id,
                    calls=[replace(doubted, reason=reason)],
                )

    def _record(self, view: View, wanted: ToolCall) -> None:
        """Append the call after `view`, with its claim unless an equal call stands in the way."""
        seq, run = view.seq + 1, self._run
        # Between a reply and asking whether the run is done, a loop may still act on that reply.
        acting = run and run.spoken == view.state.spoken and not run.done
        made = replace(wanted, afterwards=view.state.done and not (self._inside or acting))
        # The mark also keeps other threads from recording a call under this seq.
        with self.claiming(view, seq) as may_write:
            if not may_write:
                return
            new = OpenCall(view.id, seq, made.parent, made)
            earlier = self.precedent(view, new)
            decided = earlier and earlier.state in ("succeeded", "uncertain")
            claim = None if decided or self.terms.refusal else self.claim(view, new, earlier)
            events: list[Event] = [made, claim] if claim else [made]
            # Taken before it is stored, so that a like call made at once is not paired with it.
            if not self._take(seq):
                return
            self.seq = seq
            if not self.stream.transact(lambda now: events * (now.seq == view.seq), sync=True):
                self._forget()
                self.seq = 0
            elif claim:
                self.won(claim, made.name)

    def _forget(self) -> None:
        """A call whose outcome the program did not get is paired again when it is retried."""
        if self._used.get(self.seq) is self._token:
            self._used.pop(self.seq, None)
            if self._run:
                self._run.claimed.discard(self.seq)


def _is_lost(record: Record) -> bool:
    """Whether it was, or may have been, a call that can no longer be read."""
    event = record.event
    return type(event) is e.Damaged or (type(event) is e.Erased and event.tag == "tool_call")
