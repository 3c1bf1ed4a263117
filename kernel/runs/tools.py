"""Running tools so that a crash repeats nothing: the model's calls, and the program's own."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from ..errors import InvalidInput, UncertainCall
from ..events import (
    Damaged,
    Doubt,
    Erased,
    Event,
    PendingCall,
    Record,
    ToolCall,
    ToolResult,
    ToolStarted,
    call_of,
    tag_of,
)
from ..folds.calls import HOW_TO_REPORT, OpenCall, calls_in, pending, uncertain_error
from ..folds.effects import comparable
from ..journal import blocks
from ..journal.blocks import Block, Taken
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

_ERASED = "This call was erased before it started, so it was not run."


def run_tools(stream: Stream, tools: Tools, hold: Hold, uncertain: OnUncertain) -> list[Record]:
    work = _Round(stream, tools, hold, uncertain)
    for name in (call.made.name for call in work.calls if call.made):
        if (tool := work.tools.get(name)) and is_async(tool):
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
        if block := blocks.replaced(view):
            raise block.conflict(view, "its calls were not run")
        calls = [*view.due(), *view.state.calls.open.values()]
        self.calls: list[OpenCall] = []
        self.results: list[Record] = []
        self.doubts: list[int] = []
        for call in (call for call in calls if call.parent is None):
            if call.made is None:
                self._answer_erased(call)
            # The program that made a call itself will come back to it.
            elif not call.made.direct or call.made.name in self.tools or call.doubt:
                self.calls.append(call)

    def attempt_at(self, call: OpenCall) -> tuple[Attempt, Callable[[], Any]]:
        assert call.made is not None
        tool, arguments = self.tools.get(call.made.name), self._arguments(call.seq, call.made)
        refusal = arguments if isinstance(arguments, Refusal) else None
        attempt = Attempt(self.stream, Terms(tool, self.uncertain, refusal, self.hold), call.seq)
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
        calls = [self.stream.now().call(seq) for seq in sorted(self.doubts)]
        if remaining := pending(call for call in calls if call and call.doubt):
            how = HOW_TO_REPORT if self.uncertain == "raise" else ""
            raise uncertain_error(self.stream.id, remaining, how)
        return sorted(self.results, key=lambda record: record.seq)

    def _answer_erased(self, call: OpenCall) -> None:
        """Without a result, the request would end on the reply that made the call."""
        text = outcomes.OUTCOME_UNKNOWN if call.doubt else _ERASED
        erased = ToolResult(error=text, call=call.seq, error_type="Erased")
        self.results += outcomes.if_unchanged(self.stream, call, lambda _: erased)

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


def _as_predicate(hold: Hold, tools: dict[str, Tool]) -> Callable[[PendingCall], bool]:
    if callable(hold) and hold not in tools.values():
        if is_async(hold):
            raise InvalidInput("hold cannot be async. Give it a plain function, or tool names.")
        return hold
    if not (callable(hold) or isinstance(hold, Iterable | None)):
        raise InvalidInput(f"hold takes tool names or a function of the call, not {hold!r}.")
    picked: list[Any] = [hold] if isinstance(hold, str) or callable(hold) else list(hold or ())
    for pick in picked:
        # A mistyped name would let through what was meant to wait.
        if pick not in [*tools, *tools.values()]:
            raise InvalidInput(f"hold names {pick!r}, which is not one of: {', '.join(tools)}.")
    return lambda call: call.name in picked or tools[call.name] in picked


# Outside any run, only the calls in flight are remembered.
_in_flight: WeakKeyDictionary[Stream, Taken] = WeakKeyDictionary()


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
    """It takes up the like call of an earlier try or another worker, or else records a new one."""

    def __init__(self, stream: Stream, function: Tool, given: dict[str, Any]) -> None:
        arguments = plain(given, lenient=True)
        refusal = MASKED if stands_for_a_secret(arguments) else None
        super().__init__(stream, Terms(function, refusal=refusal))
        self._inside = outer = running_in(stream)
        self._run = run = None if outer else blocks.find(stream.journal, stream.id)
        self._used = (
            outer.taken if outer else run.taken if run else _in_flight.setdefault(stream, {})
        )
        name = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
        self._wanted = ToolCall(name, arguments, direct=True, parent=outer.seq if outer else None)
        # Stands for this call in `_used`, without keeping it and its arguments alive.
        self._token = object()

    def find(self) -> None:
        ((stored, _),) = self.stream.encode([self._wanted])
        assert isinstance(stored, ToolCall)
        view, outer, run, used = self.stream.now(), self._inside, self._run, self._used
        for earlier in _like_calls(view, stored, outer, run, used):
            if used.setdefault(earlier, self._token) is self._token:
                self.seq = earlier
                break
        else:
            if run and (run.past or run.is_replaced(view)):
                raise run.conflict(view, f"{stored.name} was not called")
            if not self.terms.repeatable:
                _require_none_lost(view, stored, outer, run, used)
            self._record(view, stored)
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

    def _record(self, view: View, stored: ToolCall) -> None:
        """Append the call after `view`, with its claim unless an equal call stands in the way."""
        seq, run = view.seq + 1, self._run
        # Between a reply and asking whether the run is done, a loop may still act on that reply.
        acting = run and run.spoken == view.state.spoken and not run.done
        made = replace(stored, afterwards=view.state.done and not (self._inside or acting))
        with ExitStack() as marks, ExitStack() as brief:
            # The mark also keeps other threads from recording a call under this seq.
            if not self.take_marks(view, seq, marks, brief):
                return
            new = OpenCall(view.id, seq, made.parent, made)
            earlier = self.precedent(view, new)
            blocked = self.terms.refusal or (
                earlier and earlier.state in ("succeeded", "uncertain")
            )
            claim = None if blocked else self.claim(view, new, earlier)
            events: list[Event] = [made, claim] if claim else [made]
            # Taken before it is stored, so that a like call made at once is not paired with it.
            if self._used.setdefault(seq, self._token) is not self._token:
                return
            self.seq = seq
            if not self.stream.transact(lambda now: events * (now.seq == view.seq), sync=True):
                self._forget()
                self.seq = 0
            elif claim:
                self.won(claim, made.name, marks)

    def _forget(self) -> None:
        """A call whose outcome the program did not get is paired again when it is retried."""
        if self._used.get(self.seq) is self._token:
            self._used.pop(self.seq, None)
            if self._run:
                self._run.claimed.discard(self.seq)


def _candidates(view: View, outer: Attempt | None, run: Block | None) -> list[Record]:
    if outer:
        return view.history(outer.seq, nested=True)
    return view.history(max(run.searched, run.turn - 1)) if run else view.current_run()


def _is_lost(record: Record) -> bool:
    """Whether it was, or may have been, a call that can no longer be read."""
    event = record.event
    return type(event) is Damaged or (type(event) is Erased and event.tag == "tool_call")


def _require_none_lost(
    view: View, wanted: ToolCall, outer: Attempt | None, run: Block | None, taken: Taken
) -> None:
    """An erased or damaged call of an earlier try may be the very one that is wanted now."""
    records = _candidates(view, outer, run)
    if not (lost := [r for r in records if _is_lost(r) and r.seq not in taken]):
        return
    unanswered = calls_in(records)
    names = {r.event.call: r.event.name for r in records if type(r.event) is ToolResult}
    for record in lost:
        if erased := type(record.event) is Erased:
            call = unanswered.get(record.seq)
            # Outside a run's block, only a call with no result is ever taken up again.
            may_have_run = call.doubt if call else outer or run
            same = call_of(record.event) == wanted.parent
            if not (may_have_run and same and names.get(record.seq) in (None, wanted.name)):
                continue
        elif not (outer or run) or (run and _is_only_the_turn(record, run, records)):
            continue
        reason: Doubt = "erased" if erased else "damaged"
        doubted = PendingCall(view.id, record.seq, wanted.name, {}, uncertain=True, reason=reason)
        raise UncertainCall(
            f'Event {record.seq} of session "{view.id}" is {reason}, and may have been this call '
            f"to {wanted.name}. Find out whether it ran. If it did not, call it in a new run.",
            session=view.id,
            calls=[doubted],
        )


def _is_only_the_turn(damage: Record, run: Block, records: list[Record]) -> bool:
    return damage.seq == run.turn and any(record.seq == run.turn + 1 for record in records)


def _like_calls(
    view: View, wanted: ToolCall, outer: Attempt | None, run: Block | None, taken: Taken
) -> Iterator[int]:
    """The seqs of the recorded calls that this one may repeat, whichever worker made them."""
    records = _candidates(view, outer, run)
    over = run and (run.past or run.is_replaced(view))
    unanswered = calls_in(records)
    started = {r.event.call for r in records if type(r.event) is ToolStarted}
    arguments = comparable(wanted.arguments)
    matchable = [
        (record, made)
        for record in records
        if isinstance(made := record.event, ToolCall)
        and (record.seq in unanswered or (made.direct and (outer or run)))
    ]
    if run and (others := started - run.claimed - unanswered.keys()):
        matchable += _run_by_others(view, run, records, others)
    if run and records:
        # So that a long run is not read again for each of its calls.
        ahead = [record.seq for record, _ in matchable] + [r.seq for r in records if _is_lost(r)]
        run.searched = min({*ahead} - run.finished, default=records[-1].seq + 1) - 1
    for record, made in matchable:
        if (
            record.seq not in taken
            and not (run and over and record.run != run.current)
            and (made.name, made.parent) == (wanted.name, wanted.parent)
            and comparable(made.arguments or {}) == arguments
        ):
            yield record.seq


def _run_by_others(
    view: View, run: Block, records: list[Record], seqs: set[int]
) -> Iterator[tuple[Record, ToolCall]]:
    """Of these answered calls, those of the model that the program may still take for open.

    They are in the model's last reply, or got their result after this block began.
    """
    results = (r for r in records if r.seq > run.began and tag_of(r.event) == "tool_result")
    just_ended = {call_of(record.event) for record in results}
    for record in records:
        asked = record.seq in seqs and (record.seq > view.state.spoken or record.seq in just_ended)
        if asked and isinstance(made := record.event, ToolCall) and not made.direct:
            yield record, made
