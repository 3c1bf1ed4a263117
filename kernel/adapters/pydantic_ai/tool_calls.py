"""Claiming a call before Pydantic AI runs it, and recording its outcome at once."""

import dataclasses
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager
from functools import partial
from typing import Any

from msgspec.structs import replace
from pydantic_ai import ApprovalRequired, CallDeferred, ModelRetry, RunContext, ToolReturn
from pydantic_ai.exceptions import SkipToolExecution, ToolFailed, ToolFailedError, ToolRetryError
from pydantic_ai.messages import ToolCallPart, ToolReturnPart

from ...events import Decision, Event, Record, ToolCall, ToolResult, ToolStarted
from ...folds.calls import pending, uncertain_error, verdict
from ...formats.arguments import read_arguments
from ...formats.template import stored_form
from ...journal.stream import Stream
from ...journal.view import View
from ...polling import seconds_since
from ...tools import attempts, claims
from ...tools.attempts import Attempt, to_its_end
from ...tools.guard import FRAMEWORK_REPORTS, admit_from_framework
from ...values import plain
from .. import spending
from ..grouping import call_ids
from . import private
from .reading import to_part, with_pictures
from .recorder import Recorder
from .writing import FORMAT, result_event

_SIGNALS = (ModelRetry, ToolFailed, ToolFailedError, ToolRetryError)


async def guarded(
    recorder: Recorder, ctx: RunContext[Any], call: ToolCallPart, run: Callable[[], Awaitable[Any]]
) -> Any:
    stream = recorder.stream
    # If one call is in doubt, all stop here. Raising later would cancel the others as they run.
    doubted = [
        call
        for call in recorder.doubted
        if call.made and verdict(call, repeatable=_is_repeatable(ctx, call.made.name)) == "doubt"
    ]
    if doubted and recorder.uncertain == "raise":
        await to_its_end(_require_settled, stream, [c.seq for c in doubted])
    with ExitStack() as marks:
        attempt = await to_its_end(_admit, recorder, ctx, call, marks)
        if attempt is None:
            return await run()
        if isinstance(attempt, Record):
            return _replayed(to_part(attempt, call.tool_call_id, call.tool_name))
        start = time.perf_counter()
        finish = partial(to_its_end, _finish, attempt, call, start)
        try:
            async with _delegating(recorder, attempt):
                with attempts.inside(attempt):
                    output = await run()
        except CallDeferred:
            raise
        except ApprovalRequired:
            await to_its_end(stream.append, Decision(attempt.seq, True))
            raise
        except SkipToolExecution as skip:
            await finish(skip.result, None)
            raise
        except Exception as error:
            attempts.pass_on_doubt(error)
            await finish(None, error)
            raise
        if isinstance(output, ToolReturn):
            output = dataclasses.replace(output, return_value=with_pictures(output.return_value))
        else:
            output = with_pictures(output)
        recorder.tools_spoke |= isinstance(output, ToolReturn) and bool(output.content)
        await finish(output, None)
        return output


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
    if doubted := pending(call for call in calls if call and call.doubt):
        raise uncertain_error(stream.id, doubted, FRAMEWORK_REPORTS)


def _admit(
    recorder: Recorder, ctx: RunContext[Any], call: ToolCallPart, marks: ExitStack
) -> Attempt | Record | None:
    """The claim, or the recorded result. None for a call inside a tool, whose claim covers it."""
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
    if not seqs and attempts.current.get() is not None:
        return None
    seq = seqs[-1] if seqs else recorder.record_early(call)
    arguments = read_arguments(call.args)[0] if isinstance(call.args, str) else call.args
    repeatable = _is_repeatable(ctx, call.tool_name)
    admitted = admit_from_framework(
        stream, seq, arguments, marks, repeatable=repeatable, uncertain=recorder.uncertain
    )
    if isinstance(admitted, Attempt) and ctx.tool_call_approved and isinstance(arguments, dict):
        edit = ToolStarted(seq, name=call.tool_name, arguments=plain(arguments, lenient=True))
        stream.transact(partial(_if_edited, edit), sync=True)
    return admitted


def _if_edited(edit: ToolStarted, view: View) -> list[Event]:
    ((stored, _),) = view.journal.policy.encode([edit])
    call = view.call(edit.call)
    same = call and call.made and call.made.arguments == getattr(stored, "arguments", None)
    return [] if same else [edit]


def _replayed(part: ToolReturnPart) -> Any:
    if part.outcome != "success":
        raise ToolFailed(part.model_response_str(wrap_if_error=False))
    return ToolReturn(part.content, metadata=part.metadata)


def _finish(
    attempt: Attempt, call: ToolCallPart, start: float, output: Any, error: Exception | None
) -> None:
    duration = seconds_since(start)
    result = _returned(call, output) if error is None else _raised(attempt, call, error)
    claims.finish(attempt.stream, replace(result, call=attempt.seq, duration=duration))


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
        return claims.returned(0, call.tool_name, given.return_value, None)


def _raised(attempt: Attempt, call: ToolCallPart, error: Exception) -> ToolResult:
    """The result has the cause of a `ModelRetry` or `ToolFailed`; its wire, what the model saw."""
    cause: BaseException = error
    while isinstance(cause, _SIGNALS) and cause.__cause__ is not None:
        cause = cause.__cause__
    failed = claims.raised(attempt.seq, call.tool_name, cause, None)
    part: Any = getattr(error, "tool_failed", None) or getattr(error, "tool_retry", None)
    if not isinstance(part, ToolReturnPart) or not (wire := result_event(part).wire):
        return failed
    form = wire.data["form"]
    if isinstance(part.content, str):
        form = {**form, "content": stored_form(part.content)}
    return replace(failed, id=call.tool_call_id, wire=replace(wire, data={"form": form}))


def _is_repeatable(ctx: RunContext[Any], name: str) -> bool:
    return attempts.is_repeatable(private.function_of(ctx, name))
