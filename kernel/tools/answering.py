"""Answering the model's open calls, so that a crash repeats nothing."""

from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from msgspec import Struct

from ..errors import InvalidInput
from ..events import Decision, Record, Reply, ToolCall, ToolResult
from ..folds.calls import PendingCall, may_run, open_calls, uncertain_error
from ..view import current_run, standing
from . import attempts, claims
from .arguments import Refusal, fit
from .attempts import Attempt, Tool

if TYPE_CHECKING:
    from ..session import Session

Tools: TypeAlias = Iterable[Tool | Mapping[str, Tool]] | Mapping[str, Tool]
Hold: TypeAlias = Callable[[PendingCall], bool] | Collection[str | Tool] | None
OnUncertain: TypeAlias = Literal["raise", "report"]

_CUT_OFF = "The reply was cut off while this call was being written, so it was not run. Ask again."
_MASKED = "A secret in the arguments was not stored, so the call was not run. Ask again."


class _Ready(Struct, frozen=True):
    attempt: Attempt
    tool: Tool
    arguments: dict[str, Any]


def run_tools(chat: "Session", tools: Tools, hold: Hold, uncertain: OnUncertain) -> list[Record]:
    work = _Round(chat, tools, hold, uncertain)
    for call in work.calls:
        if (tool := work.tools.get(call.name)) and attempts.is_async(tool):
            raise InvalidInput(f"{call.name} is async. Use `await chat.arun_tools(tools)`.")
    for call in work.calls:
        with ExitStack() as marks:
            if ready := work.prepare(call, marks):
                work.results.append(attempts.run(ready.attempt, ready.tool, ready.arguments).record)
    return work.finish()


async def arun_tools(
    chat: "Session", tools: Tools, hold: Hold, uncertain: OnUncertain
) -> list[Record]:
    import asyncio

    work = await asyncio.to_thread(_Round, chat, tools, hold, uncertain)

    async def answer(call: PendingCall) -> None:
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

    def __init__(self, chat: "Session", tools: Tools, hold: Hold, uncertain: OnUncertain) -> None:
        if uncertain not in ("raise", "report"):
            raise InvalidInput(f'uncertain must be "raise" or "report", not {uncertain!r}.')
        self.chat, self.uncertain = chat, uncertain
        self.tools = _by_name(tools)
        self.hold = _as_predicate(hold, self.tools)
        self.run, self.calls = _due(chat)
        self.results: list[Record] = []
        self.doubts: list[PendingCall] = []

    def prepare(self, call: PendingCall, marks: ExitStack) -> _Ready | None:
        """Claim the call if its tool is to run. Otherwise deal with it here."""
        tool = self.tools.get(call.name)
        repeatable = attempts.is_repeatable(tool) and marks.enter_context(
            self.chat.log._store.mark(self.chat.id, call.seq)
        )
        if not may_run(call, repeatable):
            self._doubt(call)
            return None
        made = next(r.event for r in self.run if r.seq == call.seq)
        assert isinstance(made, ToolCall)
        if call.held or (made.direct and tool is None):
            return None
        try:
            tool, arguments = self._fitted(call, made)
        except Refusal as refusal:
            # "Not run" would be a lie about a call that may have run before.
            self._doubt(call) if call.uncertain else self._answer(call, *refusal.args)
            return None
        if not (call.allowed or call.started) and self.hold(call):
            claims.if_unchanged(self.chat, call, Decision(call.seq, None))
            return None
        key = claims.claim(self.chat, call)
        if key is None:
            return None
        return _Ready(Attempt(self.chat, call.seq, call.name, key), tool, arguments)

    def finish(self) -> list[Record]:
        if self.doubts:
            # While our tools ran, another worker may have finished theirs.
            doubts = {call.seq: call for call in self.doubts}
            since = open_calls(standing(self.chat, min(doubts) - 1))
            if remaining := [doubts[call.seq] for call in since if call.seq in doubts]:
                raise uncertain_error(self.chat, remaining)
        return sorted(self.results, key=lambda record: record.seq)

    def _doubt(self, call: PendingCall) -> None:
        if self.uncertain == "raise":
            self.doubts.append(call)
        else:
            self._answer(call, "UncertainCall", claims.OUTCOME_UNKNOWN)

    def _fitted(self, call: PendingCall, made: ToolCall) -> tuple[Tool, dict[str, Any]]:
        if call.name not in self.tools:
            known = ", ".join(self.tools) or "none"
            raise Refusal("UnknownTool", f"No tool is named {call.name}. Tools: {known}.")
        if self._cut_off(call):
            raise Refusal("CutOff", _CUT_OFF)
        unmasked = self.chat.log._unmasked.get((self.chat.id, call.seq))
        if made.masked and unmasked is None:
            raise Refusal("MaskedArguments", _MASKED)
        tool = self.tools[call.name]
        return tool, fit(tool, call.name, unmasked or made.arguments)

    def _answer(self, call: PendingCall, kind: str, text: str) -> None:
        result = ToolResult(error=text, call=call.seq, name=call.name, error_type=kind)
        self.results += claims.if_unchanged(self.chat, call, claims.fitted(self.chat, result))

    def _cut_off(self, call: PendingCall) -> bool:
        """SDKs complete half-written arguments into a plausible object, which must not run."""
        index = next(i for i, record in enumerate(self.run) if record.seq == call.seq)
        before = (r.event for r in reversed(self.run[:index]) if type(r.event) is not ToolCall)
        reply = next(before, None)
        last = not any(type(r.event) is ToolCall for r in self.run[index + 1 : index + 2])
        cut = isinstance(reply, Reply) and reply.stop in ("length", "interrupted")
        return cut and last and not call.allowed


def _due(chat: "Session") -> tuple[list[Record], list[PendingCall]]:
    """The current run's open calls and earlier ones allowed during it, with their records."""
    run = current_run(chat)
    start = run[0].seq if run else 0
    decisions = (record.event for record in run if isinstance(record.event, Decision))
    earlier = {made.target for made in decisions if made.allow and 0 < made.target < start}
    if earlier:
        run = standing(chat, min(earlier) - 1)
    return run, [call for call in open_calls(run) if call.seq >= start or call.seq in earlier]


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
