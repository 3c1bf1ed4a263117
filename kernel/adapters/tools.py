"""What the adapters share about tool calls: the way to the guard, and calls that were left open."""

import re
from collections.abc import Awaitable, Callable, Container, Iterable, Mapping
from typing import Any, TypeAlias

from msgspec.structs import replace

from .. import events as e
from ..errors import UncertainCall
from ..events import Record, ToolCall, ToolResult, call_of, tag_of
from ..folds.calls import OpenCall, pending, require_none_open, uncertain_error, verdict
from ..journal.stream import Stream
from ..journal.view import View
from ..polling import to_its_end
from ..runs import outcomes
from ..runs.guard import Attempt
from ..runs.outcomes import is_running
from ..runs.terms import FRAMEWORK_REPORTS, MASKED, OnUncertain, Refusal, Terms
from ..values import plain

# Gives what holds the marks of each of an agent's tools, by name.
Tools: TypeAlias = Callable[[], Awaitable[Mapping[str, object]]]

NOT_RUN = Refusal("NotRun", "The run was interrupted before this call started, so it was not run.")
_ALLOWED = Refusal("NotRun", "A person allowed another try at this call. Ask for it again.")
_REPEATABLE = Refusal("Interrupted", "This call was interrupted. It is safe to ask for it again.")
_SAFE_ID = re.compile(r"[A-Za-z0-9_-]{1,40}")


class FrameworkCall(Attempt):
    """A call that a framework is about to run. `tool` is what holds its tool's marks."""

    def __init__(
        self, stream: Stream, tool: object, uncertain: OnUncertain, hint: str = FRAMEWORK_REPORTS
    ) -> None:
        super().__init__(stream, Terms(tool, uncertain, with_id=True, how_to_report=hint))

    def refuse_if_masked(self, arguments: object) -> None:
        """The tool must not run if the framework read these `arguments` back with their masks."""
        made = (call := self.stream.now().call(self.seq)) and call.made
        if made and made.masked and arguments == made.arguments:
            self.terms = replace(self.terms, refusal=MASKED)

    def record_edit(self, name: str, arguments: dict[str, Any]) -> None:
        """Record what is really about to run, if a reviewer or a middleware has changed it."""
        edit = e.ToolStarted(self.seq, name=name, arguments=plain(arguments, lenient=True))
        ((stored, _),) = self.stream.encode([edit])
        runs_as = name, getattr(stored, "arguments", None)

        def decide(view: View) -> list[e.Event]:
            made = (call := view.call(self.seq)) and call.made
            return [] if made and (made.name, made.arguments) == runs_as else [edit]

        self.stream.transact(decide, sync=True)

    def timed_out(self, result: ToolResult) -> ToolResult:
        """A tool that was cut short may have taken effect, so an equal call must not simply run."""
        return result if self.terms.repeatable else replace(result, error_type="UncertainCall")


async def abandon_open_calls(
    stream: Stream, uncertain: OnUncertain, tools: Tools, spared: Container[object] = ()
) -> list[int]:
    """Answer the calls that an interrupted run left open, without running them. Give their seqs.

    A call that is still running is waited for. Those whose ids are `spared` get their results
    from elsewhere. `tools` is asked for only if a call may have run.
    """

    def left_open() -> list[OpenCall]:
        calls = stream.now().state.unanswered
        return [call for call in calls if call.doubt or (call.made and call.made.id not in spared)]

    answered: list[int] = []
    while calls := await to_its_end(left_open):
        by_name = await tools() if any(call.doubt for call in calls) else {}
        # If one of these needs a person, the others are left for whoever resumes the run.
        first = [call for call in calls if call.doubt or call.held]
        blocked = []
        for call in first or calls:
            tool = by_name.get(call.made.name) if call.made else None
            if await _Abandoned(stream, tool, uncertain).answer(call.seq):
                answered.append(call.seq)
            else:
                blocked.append(call)
        if doubted := pending(call for call in blocked if call.doubt):
            raise uncertain_error(stream.id, doubted, FRAMEWORK_REPORTS)
        if any(call.held for call in blocked):
            require_none_open(stream.id, pending(calls))
    return answered


class _Abandoned(FrameworkCall):
    """A call that is answered and never run. If it may be tried again, the model is told to ask."""

    async def answer(self, seq: int) -> bool:
        self._wanted = seq
        try:
            outcome = await self.abegin()
        finally:
            await to_its_end(self.release)
        return bool(outcome and outcome.record)

    def find(self) -> None:
        call = self.stream.now().call(self._wanted)
        refusal = _ALLOWED if call and call.allowed and call.attempts else NOT_RUN
        if call and call.doubt and verdict(call, repeatable=self.terms.repeatable) == "run":
            if is_running(self.stream, call):
                return
            outcomes.if_unchanged(self.stream, call, lambda _: e.Decision(call.seq, True))
            refusal = _REPEATABLE
        self.seq, self.terms = self._wanted, replace(self.terms, refusal=refusal)


def require_never_started(stream: Stream, id: str | None) -> None:
    """Raise `UncertainCall` if the call with this id was ever started.

    A framework's saved state can bring back a call that was undone or erased, and running it again
    would repeat its side effect.
    """
    for claim in stream.read():
        if tag_of(claim.event) == "tool_started" and (seq := call_of(claim.event)):
            made = stream.record(seq)
            if not (made and isinstance(made.event, ToolCall)) or made.event.id == id:
                raise gone_error(stream, seq)


def gone_error(stream: Stream, seq: int) -> UncertainCall:
    return UncertainCall(
        f'The call to be resumed may be the one at event {seq} of session "{stream.id}", which was '
        "undone, erased or damaged. Find out whether it ran, then send a new message instead.",
        session=stream.id,
        calls=[e.PendingCall(stream.id, seq, "", {}, uncertain=True)],
    )


def function_schema(name: str, description: str | None, parameters: object) -> dict[str, Any]:
    """A tool as the stored settings describe it."""
    return {"type": "function", "name": name, "description": description, "parameters": parameters}


def with_their_calls(records: Iterable[Record]) -> list[list[Record]]:
    """Each record alone, except that calls go with the reply that made them."""
    groups: list[list[Record]] = []
    for record in records:
        opener = groups[-1][0].event if groups else None
        if isinstance(record.event, ToolCall) and isinstance(opener, e.Reply | ToolCall):
            groups[-1].append(record)
        else:
            groups.append([record])
    return groups


def call_ids(records: Iterable[Record], format: str) -> dict[int, str | None]:
    """Each call's id by seq. A call from another format gets a new one if unsafe or taken."""
    ids: dict[int, str | None] = {}
    taken: set[str | None] = set()
    for record in records:
        if isinstance(call := record.event, ToolCall):
            own = call.wire is not None and call.wire.format == format
            fits = call.id and _SAFE_ID.fullmatch(call.id) and call.id not in taken
            ids[record.seq] = call.id if own or fits else f"call_seq{record.seq}"
            taken.add(ids[record.seq])
    return ids
