"""Claiming a call before Pydantic AI runs it, and recording its outcome at once."""

import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from msgspec.structs import replace
from pydantic_ai import ApprovalRequired, CallDeferred, ModelRetry, RunContext, ToolReturn
from pydantic_ai.exceptions import SkipToolExecution, ToolFailed, ToolFailedError, ToolRetryError
from pydantic_ai.messages import ToolCallPart, ToolReturnPart

from ... import view
from ...errors import UncertainCall
from ...events import Decision, Record, ToolCall, ToolResult
from ...folds.calls import may_run
from ...formats.arguments import read_arguments
from ...formats.template import seal
from ...session import Session
from ...tools import attempts, claims
from ...tools.attempts import Attempt
from .. import lifecycle
from ..grouping import call_ids
from ..guarding import admit
from .reading import to_part
from .recorder import Recorder
from .writing import FORMAT, result_event

_SIGNALS = (ModelRetry, ToolFailed, ToolFailedError, ToolRetryError)


async def guarded(
    recorder: Recorder, ctx: RunContext[Any], call: ToolCallPart, run: Callable[[], Awaitable[Any]]
) -> Any:
    chat = recorder.chat
    # Every call stops here, so that none is cancelled in flight by its sibling's doubt.
    doubted = [c for c in recorder.doubted if not may_run(c, _is_repeatable(ctx, c.name))]
    if doubted and recorder.uncertain == "raise":
        await lifecycle.off_loop(_require_settled, chat, [c.seq for c in doubted])
    with ExitStack() as marks:
        attempt = await lifecycle.off_loop(_admit, recorder, ctx, call, marks)
        if attempt is None:
            return await run()
        if isinstance(attempt, Record):
            return _replayed(to_part(attempt, call.tool_call_id, call.tool_name))
        start = time.perf_counter()
        finish = partial(lifecycle.off_loop, _finish, attempt, call, start)
        try:
            with attempts.inside(attempt):
                output = await run()
        except (CallDeferred, UncertainCall):
            raise
        except ApprovalRequired:
            await lifecycle.off_loop(chat.append, Decision(attempt.seq, True))
            raise
        except SkipToolExecution as skip:
            await finish(skip.result, None)
            raise
        except Exception as error:
            await finish(None, error)
            raise
        recorder.tools_spoke |= isinstance(output, ToolReturn) and bool(output.content)
        await finish(output, None)
        return output


def _require_settled(chat: Session, seqs: list[int]) -> None:
    if calls := [call for call in chat.pending() if call.seq in seqs and call.uncertain]:
        raise lifecycle.doubt(chat, calls)


def _admit(
    recorder: Recorder, ctx: RunContext[Any], call: ToolCallPart, marks: ExitStack
) -> Attempt | Record | None:
    """None for a call that a tool made, which is covered by that tool's claim."""
    chat = recorder.chat
    recorder.catch_up(ctx.run_id)
    run = view.current_run(chat)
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
    try:
        return admit(
            chat, seq, arguments, marks, repeatable=repeatable, uncertain=recorder.uncertain
        )
    except UncertainCall as error:
        raise lifecycle.doubt(chat, error.calls) from None


def _replayed(part: ToolReturnPart) -> Any:
    if part.outcome != "success":
        raise ToolFailed(part.model_response_str(wrap_if_error=False))
    return ToolReturn(part.content, metadata=part.metadata)


def _finish(
    attempt: Attempt, call: ToolCallPart, start: float, output: Any, error: Exception | None
) -> None:
    duration = round(time.perf_counter() - start, 6)
    result = _returned(call, output) if error is None else _raised(attempt, call, error)
    claims.finish(attempt.chat, replace(result, call=attempt.seq, duration=duration))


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
    """The log gets the exception behind a signal, and the wire the words that the model saw."""
    cause: BaseException = error
    while isinstance(cause, _SIGNALS) and cause.__cause__ is not None:
        cause = cause.__cause__
    failed = claims.raised(attempt.seq, call.tool_name, cause, None)
    part: Any = getattr(error, "tool_failed", None) or getattr(error, "tool_retry", None)
    if not isinstance(part, ToolReturnPart) or not (wire := result_event(part).wire):
        return failed
    form = wire.data["form"]
    if isinstance(part.content, str):
        form = {**form, "content": seal(part.content)}
    return replace(failed, id=call.tool_call_id, wire=replace(wire, data={"form": form}))


def _is_repeatable(ctx: RunContext[Any], name: str) -> bool:
    tool: Any = ((ctx.tool_manager and ctx.tool_manager.tools) or {}).get(name)
    while hasattr(tool, "source_tool"):
        tool = tool.source_tool
    tools = getattr(getattr(tool, "toolset", None), "tools", None)
    own = tools.get(getattr(tool, "original_name", None) or name) if type(tools) is dict else None
    return attempts.is_repeatable(getattr(own, "function", None))
