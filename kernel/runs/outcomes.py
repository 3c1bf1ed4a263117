"""A call's result: made from what its tool gave, fitted to the log, and written once."""

import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from ..errors import CorruptLog, LimitExceeded, ToolFailed
from ..events import CallRef, Event, Record, ToolResult
from ..folds.calls import OpenCall
from ..folds.effects import Effect
from ..journal import blocks
from ..journal.journal import Journal
from ..journal.policy import Policy
from ..journal.stream import Stream
from ..journal.view import View
from ..values import describe, plain

OUTCOME_UNKNOWN = (
    "The outcome of this call is unknown: it may have run, but no result was recorded. "
    "Check whether it took effect before repeating it."
)
NEVER_HAPPENED = ToolResult(
    error="This call did not take effect. A later one took its place.", error_type="NotRun"
)


class Outcome(Struct, frozen=True):
    """How an attempt ended. If its tool `ran`, `value` or `error` is the tool's own.

    With no `record` and no run, `error` says why the call cannot be answered yet.
    """

    record: Record | None
    value: Any = None
    error: Exception | None = None
    ran: bool = False

    def give(self) -> Any:
        """Return or raise as the tool did."""
        if self.error is not None:
            raise self.error
        return self.value


def if_unchanged(
    stream: Stream, call: OpenCall, decide: Callable[[View], Event | None], sync: bool = False
) -> list[Record]:
    """Append what `decide` gives, unless another has claimed, held, allowed or answered `call`."""

    def progress(call: OpenCall | None) -> object:
        return call and (call.made is None, call.attempts, call.held, call.allowed, call.doubt)

    def unless_moved(view: View) -> list[Event]:
        # The new run's model is told that this call never ran, and may ask for it again.
        if call.parent is None and (block := blocks.replaced(view)):
            raise block.conflict(view, "no more of its calls were run")
        event = decide(view) if progress(view.call(call.seq)) == progress(call) else None
        return [event] if event else []

    return stream.transact(unless_moved, sync=sync)


def finish(stream: Stream, result: ToolResult) -> Record:
    """Record the result of the call at seq `result.call`: as late, if that is no longer open."""
    seq = result.call or 0
    result = fitted(stream.journal.policy, result)
    (record,) = stream.transact(
        lambda view: [result if view.call(seq) else replace(result, late=True)]
    )
    return record


def returned(seq: int, name: str, output: object, duration: float | None) -> ToolResult:
    value = plain(output, lenient=True)
    if isinstance(value, dict | list):
        from ..formats.tool_media import with_media

        if result := with_media(value):
            return replace(result, call=seq, name=name, duration=duration)
    return ToolResult(value, call=seq, name=name, duration=duration)


def raised(seq: int, name: str, error: BaseException, duration: float | None) -> ToolResult:
    text, kind, trace = describe_error(error)
    return ToolResult(
        error=text, call=seq, name=name, duration=duration, error_type=kind, traceback=trace
    )


def describe_error(error: BaseException) -> tuple[str, str, str]:
    """An exception's text as a model should read it, its type, and its traceback."""
    kind, message = type(error).__name__, describe(error, str)
    return (
        f"{kind}: {message}" if message else kind,
        kind,
        "".join(traceback.format_exception(error)),
    )


def repeated(journal: Journal, earlier: Effect) -> ToolResult:
    """The result of an equal call that succeeded, less what belongs to that call alone."""
    session, _ = earlier.place
    record = View.of_present(journal, session).record(earlier.ended)
    if not (record and isinstance(result := record.event, ToolResult)):
        raise CorruptLog(
            f'Event {earlier.ended} of session "{session}" is the result of an equal call, and '
            "cannot be read. Run `kernel verify`."
        )
    return ToolResult(
        result.output,
        media=result.media,
        flagged_ok=result.flagged_ok,
        clipped=result.clipped,
        repeats=CallRef(*(earlier.origin or earlier.place)),
    )


def recorded(stream: Stream, seq: int, record: Record) -> Outcome:
    """The outcome of the call at `seq`, whose result is `record`."""
    text = "its result is no longer in the log"
    if isinstance(result := record.event, ToolResult):
        if result.error is None:
            from ..formats.tool_media import value_of

            return Outcome(record, value_of(result))
        text = result.error
    failure = ToolFailed(
        f'The call at event {seq} of session "{stream.id}" has already ended: {text}',
        session=stream.id,
        seq=seq,
    )
    return Outcome(record, error=failure)


def warn_of_failed_check(name: str, error: Exception) -> None:
    message = f"The check of {name} raised {type(error).__name__}, so the call stays uncertain."
    # Even where warnings are errors, the caller must get its `UncertainCall`.
    with suppress(RuntimeWarning):
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def fitted(policy: Policy, result: ToolResult) -> ToolResult:
    """The tool has run, so a result that is too large is clipped rather than refused."""
    text, candidate = None, result
    keep = policy.max_event_bytes
    while True:
        try:
            # Room is left for the `late` mark.
            policy.encode([replace(candidate, late=True)])
        except LimitExceeded:
            if keep == 0 and not candidate.media:
                raise
        else:
            return candidate
        text = result.text if text is None else text
        # Attachments go first, and that may be enough.
        keep = len(text) if candidate.media else min(keep, len(text)) * 3 // 4
        lost = f", without {len(result.media)} attachment(s)" if result.media else ""
        start = f"{text[:keep]}\n[clipped: the first {keep:,} of {len(text):,} characters{lost}]"
        candidate = replace(
            result,
            output=start if result.error is None else None,
            error=None if result.error is None else start,
            traceback=result.traceback and result.traceback[: keep // 8],
            media=(),
            wire=None,
            clipped=True,
        )
