"""Answering the model's open calls, so that a crash repeats nothing."""

from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from typing import Any, TypeAlias

from ..errors import InvalidInput, UncertainCall
from ..events import PendingCall, Record, ToolCall, ToolResult
from ..folds.calls import HOW_TO_REPORT, OpenCall, pending, uncertain_error
from ..journal import blocks
from ..journal.stream import Stream
from ..redaction.masking import stands_for_a_secret
from . import outcomes
from .arguments import Refusal, fit
from .guard import Attempt
from .outcomes import Outcome
from .terms import MASKED, OnUncertain, Terms, Tool, check_policy, is_async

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
