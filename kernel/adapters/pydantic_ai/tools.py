"""Claiming a call before Pydantic AI runs it, and recording its outcome at once."""

import dataclasses
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, get_type_hints

from msgspec.structs import replace
from pydantic import PydanticUserError, TypeAdapter
from pydantic_ai import ApprovalRequired, CallDeferred, ModelRetry, RunContext, ToolReturn
from pydantic_ai.exceptions import SkipToolExecution, ToolFailed, ToolFailedError, ToolRetryError
from pydantic_ai.messages import ToolCallPart, ToolReturnPart

from ...events import Decision, Event, Record, ToolCall, ToolResult, ToolStarted
from ...folds.calls import OpenCall, uncertain_error, verdict
from ...formats.payloads import read_arguments
from ...formats.wire import stored_form
from ...journal.stream import Stream
from ...journal.view import View
from ...polling import to_its_end
from ...runs import guard, outcomes
from ...runs.guard import Attempt
from ...runs.outcomes import listed
from ...runs.terms import FRAMEWORK_REPORTS, Terms
from ...values import plain
from .. import lifecycle, spending
from ..lifecycle import call_ids
from . import private
from .reading import to_part, with_pictures
from .recorder import FINAL, Recorder
from .writing import FORMAT, result_event

_SIGNALS = (ModelRetry, ToolFailed, ToolFailedError, ToolRetryError)


async def guarded(
    recorder: Recorder, ctx: RunContext[Any], call: ToolCallPart, run: Callable[[], Awaitable[Any]]
) -> Any:
    stream = recorder.stream
    # If one call is in doubt, all stop here. Raising later would cancel the others as they run.
    doubted = [call.seq for call in recorder.doubted if _needs_a_person(ctx, call)]
    if doubted and recorder.uncertain == "raise":
        await to_its_end(_require_settled, stream, doubted)
    if not (seq := await to_its_end(_locate, recorder, ctx, call)):
        return await run()
    is_output = call.tool_kind == "output"
    attempt = (_Output if is_output else _Call)(recorder, ctx, call, seq)

    async def tool() -> Any:
        async with _delegating(recorder, attempt):
            output = await run()
        if is_output:
            return output
        if not isinstance(output, ToolReturn):
            return with_pictures(output)
        recorder.tools_spoke |= bool(output.content)
        return dataclasses.replace(output, return_value=with_pictures(output.return_value))

    outcome = await attempt.arun(tool)
    if outcome.record and not outcome.ran:
        return await to_its_end(attempt.replayed, outcome.record)
    return outcome.give()


class _Call(Attempt):
    """One call on its way through the guard, with its result as Pydantic AI's own part."""

    def __init__(self, recorder: Recorder, ctx: RunContext[Any], call: ToolCallPart, seq: int):
        function = private.function_of(ctx, call.tool_name)
        super().__init__(recorder.stream, lifecycle.framework_terms(function, recorder.uncertain))
        self._call_part, self._seq, self._approved = call, seq, ctx.tool_call_approved
        self._arguments = read_arguments(call.args)[0] if isinstance(call.args, str) else call.args

    def find(self) -> None:
        self.seq = self._seq
        refusal = lifecycle.if_masked(self.stream, self.seq, self._arguments)
        self.terms = replace(self.terms, refusal=refusal)

    def claimed(self) -> None:
        if self._approved and isinstance(self._arguments, dict):
            arguments = plain(self._arguments, lenient=True)
            edit = ToolStarted(self.seq, name=self._call_part.tool_name, arguments=arguments)
            self.stream.transact(partial(_if_edited, edit), sync=True)

    def returned(self, value: Any, duration: float) -> Record:
        return self._finish(_returned(self._call_part, value), duration)

    def raised(self, error: Exception, duration: float) -> Record | None:
        if isinstance(error, SkipToolExecution):
            return self.returned(error.result, duration)
        if isinstance(error, ApprovalRequired):
            self.stream.append(Decision(self.seq, True))
        if isinstance(error, ApprovalRequired | CallDeferred):
            return None
        return self._finish(_raised(self, self._call_part, error), duration)

    def replayed(self, record: Record) -> Any:
        """Return or raise as the tool did when it gave this result."""
        call = self._call_part
        part = to_part(_first_result(self.stream, record), call.tool_call_id, call.tool_name)
        if part.outcome != "success":
            raise ToolFailed(part.model_response_str(wrap_if_error=False))
        return ToolReturn(part.content, metadata=part.metadata)

    def _finish(self, result: ToolResult, duration: float) -> Record:
        return outcomes.finish(self.stream, replace(result, call=self.seq, duration=duration))


class _Output(_Call):
    """A call of an output function. The log has its value, which the model is never sent."""

    def find(self) -> None:
        """A run that died just after the function had returned asks for its output again."""
        super().find()
        run, call = self.stream.now().current_run(), self._call_part
        made = {r.seq: r.event for r in run if isinstance(r.event, ToolCall)}
        for record in run:
            if isinstance(result := record.event, ToolResult) and not result.failed:
                earlier = made.get(result.call or 0)
                if earlier and earlier.name == call.tool_name:
                    identity, own = self.terms.identity, made[self.seq].arguments
                    if _named(earlier.arguments, identity) == _named(own, identity):
                        self.known = outcomes.Outcome(record)

    def returned(self, value: Any, duration: float) -> Record:
        shown = _returned(self._call_part, FINAL)
        assert shown.wire is not None
        wire = replace(shown.wire, data={"form": {**shown.wire.data["form"], "content": FINAL}})
        return self._finish(replace(shown, output=plain(value, lenient=True), wire=wire), duration)

    def replayed(self, record: Record) -> Any:
        outcome = outcomes.recorded(self.stream, self.seq, record)
        if outcome.error:
            raise ModelRetry(getattr(record.event, "text", None) or str(outcome.error))
        # Only the function's annotation says what its stored JSON was.
        with suppress(NameError, KeyError, TypeError, ValueError, PydanticUserError):
            returns = get_type_hints(self.terms.tool)["return"]
            return TypeAdapter(returns).validate_python(outcome.value)
        return outcome.value


def _named(arguments: dict[str, Any] | str, identity: tuple[str, ...] | None) -> object:
    if identity and isinstance(arguments, dict):
        return [arguments.get(name) for name in identity]
    return arguments


def _first_result(stream: Stream, record: Record) -> Record:
    """The result that this one repeats, which has what only Pydantic AI reads, or else itself."""
    if first := getattr(record.event, "repeats", None):
        for other in Stream(stream.journal, first.session).read(first.seq):
            if isinstance(other.event, ToolResult) and other.event.call == first.seq:
                return record if other.event.failed else other
    return record


@asynccontextmanager
async def _delegating(recorder: Recorder, attempt: Attempt) -> AsyncIterator[None]:
    """Tokens that are counted while a tool runs are those of a delegate."""
    assert recorder.account is not None
    if not recorder.running:
        recorder.unrecorded = recorder.account.unrecorded()
    recorder.running += 1
    try:
        yield
    finally:
        recorder.running -= 1
        if usage := recorder.account.take(less=recorder.unrecorded):
            await to_its_end(spending.record_delegate, attempt, usage)


def _require_settled(stream: Stream, seqs: list[int]) -> None:
    calls = map(stream.now().call, seqs)
    if doubted := [c for c in listed(stream, [*filter(None, calls)]) if c.uncertain]:
        raise uncertain_error(stream.id, doubted, FRAMEWORK_REPORTS)


def _locate(recorder: Recorder, ctx: RunContext[Any], call: ToolCallPart) -> int | None:
    """The seq of the call. None for a call inside a tool, whose claim covers it."""
    stream = recorder.stream
    recorder.catch_up(ctx.run_id)
    run = stream.now().current_run()
    ids = call_ids(run, FORMAT)
    seqs = [
        record.seq
        for record in run
        if isinstance(record.event, ToolCall)
        and call.tool_call_id in (ids[record.seq], f"call_seq{record.seq}")
    ]
    if not seqs and guard.current.get() is not None:
        return None
    return seqs[-1] if seqs else recorder.record_early(call)


def _if_edited(edit: ToolStarted, view: View) -> list[Event]:
    ((stored, _),) = view.journal.policy.encode([edit])
    call = view.call(edit.call)
    same = call and call.made and call.made.arguments == getattr(stored, "arguments", None)
    return [] if same else [edit]


def _returned(call: ToolCallPart, output: Any) -> ToolResult:
    given = output if isinstance(output, ToolReturn) else ToolReturn(output)
    part = ToolReturnPart(
        call.tool_name,
        given.return_value,
        call.tool_call_id,
        metadata=given.metadata,
        tool_kind=call.tool_kind,
        ui_visibility=call.ui_visibility,
    )
    try:
        return result_event(part)
    except ValueError:  # The tool has run, so even an output with no JSON form is recorded.
        return outcomes.returned(0, call.tool_name, given.return_value, None)


def _raised(attempt: Attempt, call: ToolCallPart, error: Exception) -> ToolResult:
    """The result has the cause of a `ModelRetry` or `ToolFailed`; its wire, what the model saw."""
    cause: BaseException = error
    while isinstance(cause, _SIGNALS) and cause.__cause__ is not None:
        cause = cause.__cause__
    failed = outcomes.raised(attempt.seq, call.tool_name, cause, None)
    if isinstance(cause, ModelRetry) and _is_the_tools_timeout(cause):
        failed = lifecycle.timed_out(attempt, failed)
    part: Any = getattr(error, "tool_failed", None) or getattr(error, "tool_retry", None)
    if not isinstance(part, ToolReturnPart) or not (wire := result_event(part).wire):
        return failed
    form = wire.data["form"]
    if isinstance(part.content, str):
        form = {**form, "content": stored_form(part.content)}
    return replace(failed, id=call.tool_call_id, wire=replace(wire, data={"form": form}))


def _is_the_tools_timeout(retry: ModelRetry) -> bool:
    return isinstance(retry.__context__, TimeoutError) and retry.message.startswith("Timed out")


def _needs_a_person(ctx: RunContext[Any], call: OpenCall) -> bool:
    terms = Terms(call.made and private.function_of(ctx, call.made.name))
    settles_itself = terms.check or call.doubt == "equal"
    return not settles_itself and verdict(call, repeatable=terms.repeatable) == "doubt"
