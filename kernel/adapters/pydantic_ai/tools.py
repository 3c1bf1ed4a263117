"""Claiming a call before Pydantic AI runs it, and recording its outcome at once."""

import dataclasses
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, get_type_hints

from msgspec.structs import replace
from pydantic import PydanticUserError, TypeAdapter
from pydantic_ai import ApprovalRequired, CallDeferred, ModelRetry, RunContext, ToolReturn
from pydantic_ai.exceptions import SkipToolExecution, ToolFailed, ToolFailedError, ToolRetryError
from pydantic_ai.messages import ToolCallPart, ToolReturnPart

from ...events import Decision, Record, ToolCall, ToolResult, call_of
from ...folds.calls import OpenCall, uncertain_error, verdict
from ...formats.payloads import read_arguments
from ...formats.wire import stored_form
from ...journal.stream import Stream
from ...polling import to_its_end
from ...runs import guard, outcomes
from ...runs.outcomes import listed
from ...runs.terms import FRAMEWORK_REPORTS, Terms
from ...values import plain
from ..recorder import record_sub_agent
from ..tools import FrameworkCall, call_ids
from .internals import function_of
from .messages import FORMAT, result_event, to_part, with_pictures
from .recorder import FINAL, MessageRecorder

_Run = Callable[[], Awaitable[Any]]
# What a tool raises to speak to the model. The real error is their cause.
_SIGNALS = (ModelRetry, ToolFailed, ToolFailedError, ToolRetryError)


async def guarded(
    recorder: MessageRecorder, ctx: RunContext[Any], call: ToolCallPart, run: _Run
) -> Any:
    if not (seq := await to_its_end(_locate, recorder, ctx, call)):
        return await run()
    attempt = (_Output if call.tool_kind == "output" else _Call)(recorder, ctx, call, seq, run)
    outcome = await attempt.arun(attempt.invoke)
    if outcome.record and not outcome.ran:
        return await to_its_end(attempt.replayed, outcome.record)
    return outcome.give()


class _Call(FrameworkCall):
    """One call on its way through the guard, with its result as Pydantic AI's own part."""

    def __init__(
        self,
        recorder: MessageRecorder,
        ctx: RunContext[Any],
        call: ToolCallPart,
        seq: int,
        run: _Run,
    ) -> None:
        super().__init__(recorder.stream, function_of(ctx, call.tool_name), recorder.uncertain)
        self._recorder, self._part, self._seq, self._run = recorder, call, seq, run
        self._arguments = read_arguments(call.args)[0] if isinstance(call.args, str) else call.args
        self._approved = ctx.tool_call_approved

    def find(self) -> None:
        self.seq = self._seq
        self.refuse_if_masked(self._arguments)

    def claimed(self) -> None:
        if self._approved and isinstance(self._arguments, dict):
            self.record_edit(self._part.tool_name, self._arguments)

    async def invoke(self) -> Any:
        """Run the tool. Tokens that are counted meanwhile are those of a sub-agent."""
        recorder, account = self._recorder, self._recorder.account
        assert account is not None
        if not recorder.running:
            recorder.unrecorded = account.unrecorded()
        recorder.running += 1
        try:
            output = await self._run()
        finally:
            recorder.running -= 1
            if usage := account.take(recorder, less=recorder.unrecorded):
                await to_its_end(record_sub_agent, self, usage)
        if self._part.tool_kind == "output":
            return output
        if not isinstance(output, ToolReturn):
            return with_pictures(output)
        recorder.tools_spoke |= bool(output.content)
        return dataclasses.replace(output, return_value=with_pictures(output.return_value))

    def returned(self, value: Any, duration: float) -> Record:
        return self._finish(self._result(value), duration)

    def raised(self, error: Exception, duration: float) -> Record | None:
        if isinstance(error, SkipToolExecution):
            return self.returned(error.result, duration)
        if isinstance(error, ApprovalRequired):
            self.stream.append(Decision(self.seq, True))
        pauses = isinstance(error, ApprovalRequired | CallDeferred)
        return None if pauses else self._finish(self._failure(error), duration)

    def replayed(self, record: Record) -> Any:
        """Return or raise as the tool did when it gave this result."""
        first = _first_result(self.stream, record)
        part = to_part(first, self._part.tool_call_id, self._part.tool_name)
        if part.outcome != "success":
            raise ToolFailed(part.model_response_str(wrap_if_error=False))
        return ToolReturn(part.content, metadata=part.metadata)

    def _result(self, output: Any) -> ToolResult:
        call, given = self._part, output if isinstance(output, ToolReturn) else ToolReturn(output)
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

    def _failure(self, error: Exception) -> ToolResult:
        """The result has the real error, and its wire has the words that the model saw."""
        cause: BaseException = error
        while isinstance(cause, _SIGNALS) and cause.__cause__ is not None:
            cause = cause.__cause__
        failed = outcomes.raised(self.seq, self._part.tool_name, cause, None)
        after_timeout = isinstance(cause.__context__, TimeoutError)
        if (
            isinstance(cause, ModelRetry)
            and after_timeout
            and cause.message.startswith("Timed out")
        ):
            failed = self.timed_out(failed)
        part: Any = getattr(error, "tool_failed", None) or getattr(error, "tool_retry", None)
        if not isinstance(part, ToolReturnPart):
            return failed
        shown = _showing(result_event(part), part.content)
        return replace(failed, id=self._part.tool_call_id, wire=shown.wire)

    def _finish(self, result: ToolResult, duration: float) -> Record:
        return outcomes.finish(self.stream, replace(result, call=self.seq, duration=duration))


class _Output(_Call):
    """A call of an output function. The log has its value, which the model is never sent."""

    def find(self) -> None:
        """If the run died just after the function had returned, it is given that result."""
        super().find()
        run = self.stream.now().current_run()
        made = {r.seq: self._identity(r.event) for r in run if isinstance(r.event, ToolCall)}
        for record in run:
            succeeded = isinstance(result := record.event, ToolResult) and not result.failed
            if succeeded and made.get(call_of(result) or 0) == made[self.seq]:
                self.known = outcomes.Outcome(record)

    def returned(self, value: Any, duration: float) -> Record:
        shown = _showing(self._result(FINAL), FINAL)
        return self._finish(replace(shown, output=plain(value, lenient=True)), duration)

    def replayed(self, record: Record) -> Any:
        outcome = outcomes.recorded(self.stream, self.seq, record)
        if outcome.error:
            raise ModelRetry(getattr(record.event, "text", None) or str(outcome.error))
        # Only the function's annotation says what its stored JSON was.
        with suppress(NameError, KeyError, TypeError, ValueError, PydanticUserError):
            returns = get_type_hints(self.terms.tool)["return"]
            return TypeAdapter(returns).validate_python(outcome.value)
        return outcome.value

    def _identity(self, call: ToolCall) -> object:
        if (names := self.terms.identity) and isinstance(call.arguments, dict):
            return call.name, [call.arguments.get(name) for name in names]
        return call.name, call.arguments


def _showing(result: ToolResult, words: object) -> ToolResult:
    """The result, with these `words` written out in its wire, whatever its own content becomes."""
    if result.wire is None or not isinstance(words, str):
        return result
    form = {**result.wire.data["form"], "content": stored_form(words)}
    return replace(result, wire=replace(result.wire, data={"form": form}))


def _first_result(stream: Stream, record: Record) -> Record:
    """The result that this one repeats, which has what only Pydantic AI reads, or else itself."""
    if first := getattr(record.event, "repeats", None):
        for other in Stream(stream.journal, first.session).read(first.seq):
            if isinstance(other.event, ToolResult) and other.event.call == first.seq:
                return record if other.event.failed else other
    return record


def _locate(recorder: MessageRecorder, ctx: RunContext[Any], call: ToolCallPart) -> int | None:
    """The seq of the call. None for a call inside a tool, whose claim covers it."""
    stream = recorder.stream
    if recorder.uncertain == "raise":
        # If one call is in doubt, all stop here. Raising later would cancel the others as they run.
        calls = (stream.now().call(c.seq) for c in recorder.doubted if _needs_a_person(ctx, c))
        if doubted := [c for c in listed(stream, [*filter(None, calls)]) if c.uncertain]:
            raise uncertain_error(stream.id, doubted, FRAMEWORK_REPORTS)
    recorder.catch_up(ctx.run_id)
    ids = call_ids(stream.now().current_run(), FORMAT)
    seqs = [seq for seq, id in ids.items() if call.tool_call_id in (id, f"call_seq{seq}")]
    if seqs:
        return seqs[-1]
    return None if guard.current.get() else recorder.record_early(call)


def _needs_a_person(ctx: RunContext[Any], call: OpenCall) -> bool:
    terms = Terms(call.made and function_of(ctx, call.made.name))
    settles_itself = terms.check or call.doubt == "equal"
    return not settles_itself and verdict(call, repeatable=terms.repeatable) == "doubt"
