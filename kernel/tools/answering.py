"""Answering the model's open calls, so that a crash repeats nothing."""

from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import ExitStack
from typing import Any, TypeAlias

from msgspec import Struct

from ..errors import InvalidInput
from ..events import PendingCall, Record, ToolCall, ToolResult
from ..folds.calls import OpenCall, pending, uncertain_error
from ..journal import blocks
from ..journal.stream import Stream
from . import attempts, claims, guard
from .arguments import Refusal, fit
from .attempts import Attempt, Tool
from .guard import OnUncertain, Terms

Tools: TypeAlias = Iterable[Tool | Mapping[str, Tool]] | Mapping[str, Tool]
Hold: TypeAlias = Callable[[PendingCall], bool] | Collection[str | Tool] | None

_ERASED = "This call was erased before it started, so it was not run."


class _Ready(Struct, frozen=True):
    attempt: Attempt
    tool: Tool
    arguments: dict[str, Any]


def run_tools(stream: Stream, tools: Tools, hold: Hold, uncertain: OnUncertain) -> list[Record]:
    work = _Round(stream, tools, hold, uncertain)
    for name in (call.made.name for call in work.calls if call.made):
        if (tool := work.tools.get(name)) and attempts.is_async(tool):
            raise InvalidInput(f"{name} is async. Use `await chat.arun_tools(tools)`.")
    for call in work.calls:
        with ExitStack() as marks:
            if ready := work.prepare(call, marks):
                work.results.append(attempts.run(ready.attempt, ready.tool, ready.arguments).record)
    return work.finish()


async def arun_tools(
    stream: Stream, tools: Tools, hold: Hold, uncertain: OnUncertain
) -> list[Record]:
    import asyncio

    work = await asyncio.to_thread(_Round, stream, tools, hold, uncertain)

    async def answer(call: OpenCall) -> None:
        with ExitStack() as marks:
            if ready := await attempts.to_its_end(work.prepare, call, marks):
                outcome = await attempts.arun(ready.attempt, ready.tool, ready.arguments)
                work.results.append(outcome.record)

    # One call's trouble must not abandon the others in flight.
    for error in await asyncio.gather(*map(answer, work.calls), return_exceptions=True):
        if error is not None:
            raise error
    return await asyncio.to_thread(work.finish)


class _Round:
    """The open calls of the current run, and what has become of them."""

    def __init__(self, stream: Stream, tools: Tools, hold: Hold, uncertain: OnUncertain) -> None:
        guard.check_policy(uncertain, framework=False)
        self.stream, self.uncertain = stream, uncertain
        self.tools = _by_name(tools)
        self.hold = _as_predicate(hold, self.tools)
        view = stream.now()
        if block := blocks.replaced(view):
            raise block.conflict(view, "its calls were not run")
        calls = [*view.due(), *view.state.calls.open.values()]
        self.calls = [call for call in calls if call.parent is None]
        self.results: list[Record] = []
        self.doubts: list[OpenCall] = []

    def prepare(self, call: OpenCall, marks: ExitStack) -> _Ready | None:
        """Claim the call if its tool is to run. Otherwise deal with it here."""
        if call.made is None:
            # Without a result, the request would end on the reply that made it.
            text = claims.OUTCOME_UNKNOWN if call.doubt else _ERASED
            erased = ToolResult(error=text, call=call.seq, error_type="Erased")
            self.results += claims.if_unchanged(self.stream, call, erased)
            return None
        tool, arguments = self.tools.get(call.made.name), self._arguments(call.seq, call.made)
        if call.made.direct and tool is None and not call.doubt:
            return None  # The program that made it will come back to it.
        refusal = arguments if isinstance(arguments, Refusal) else None
        terms = Terms(attempts.is_repeatable(tool), self.uncertain, refusal, self.hold)
        terms = guard.take_mark(self.stream, call, terms, marks)
        match guard.offer(self.stream, call, terms):
            case Attempt() as attempt if tool and isinstance(arguments, dict):
                return _Ready(attempt, tool, arguments)
            case Record(event=ToolResult()) as refused:
                self.results.append(refused)
            case None if self.uncertain == "raise" and guard.is_doubted(call, terms):
                self.doubts.append(call)
        return None

    def finish(self) -> list[Record]:
        if self.doubts:
            # While our tools ran, another worker may have finished theirs.
            view = self.stream.now()
            doubts = sorted(self.doubts, key=lambda call: call.seq)
            if remaining := pending(call for call in doubts if view.call(call.seq)):
                raise uncertain_error(self.stream.id, remaining)
        return sorted(self.results, key=lambda record: record.seq)

    def _arguments(self, seq: int, made: ToolCall) -> dict[str, Any] | Refusal:
        if made.name not in self.tools:
            known = ", ".join(self.tools) or "none"
            return Refusal("UnknownTool", f"No tool is named {made.name}. Tools: {known}.")
        unmasked = self.stream.journal.unmasked.get(self.stream.id, seq)
        if made.masked and unmasked is None:
            return guard.MASKED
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
        if attempts.is_async(hold):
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
