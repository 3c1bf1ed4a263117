"""The writes that answer a call once: its result, or a person's word on it."""

import secrets
import traceback
from typing import Any

from msgspec import UNSET
from msgspec.structs import replace

from ..errors import Busy, InvalidInput, LimitExceeded, NotFound
from ..events import Decision, Event, Record, ToolResult
from ..folds.calls import OpenCall
from ..journal import blocks
from ..journal.policy import Policy
from ..journal.stream import Stream
from ..journal.view import View
from ..values import describe, plain

DENIED = "A person denied this call, so it was not run."
DENIED_RETRY = "A person chose not to run this call again. An earlier attempt may have run."
OUTCOME_UNKNOWN = (
    "The outcome of this call is unknown: it may have run, but no result was recorded. "
    "Check whether it took effect before repeating it."
)


def new_key() -> str:
    return secrets.token_hex(16)


def if_unchanged(stream: Stream, call: OpenCall, event: Event, sync: bool = False) -> list[Record]:
    """Append `event` only if nobody has claimed, held, allowed or answered `call` meanwhile."""

    def progress(call: OpenCall | None) -> object:
        return call and (call.made is None, call.attempts, call.held, call.allowed)

    def decide(view: View) -> list[Event]:
        # The new run's model is told that this call never ran, and may ask for it again.
        if call.parent is None and (block := blocks.replaced(view)):
            raise block.conflict(view, "no more of its calls were run")
        return [event] if progress(view.call(call.seq)) == progress(call) else []

    return stream.transact(decide, sync=sync)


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
        from ..formats.returned import with_media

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


def settle(stream: Stream, seq: int, output: Any, error: str | None, allow: bool | None) -> Record:
    if not isinstance(allow, bool | None):
        raise InvalidInput(f"allow must be True or False, not {allow!r}.")
    denial_with_reason = allow is False and error is not None
    if (output is not UNSET) + (error is not None) + (allow is not None) - denial_with_reason != 1:
        raise InvalidInput("Settle a call with exactly one of output, error and allow.")

    def decide(view: View) -> list[Event]:
        call = view.call(seq) if type(seq) is int and seq > 0 else None
        if call is None or call.made is None:
            raise NotFound(
                f'Event {seq} of session "{stream.id}" is not an open call. '
                "`kernel pending` or chat.pending() lists those that are."
            )
        if allow:
            if call.allowed and call.doubt:
                _require_not_running(view, seq)
            # The program comes back to a call of its own. The model's is left to the loop.
            return [Decision(seq, True, due=not call.made.direct)]
        name = call.made.name
        if allow is None:
            result = returned(seq, name, None if output is UNSET else output, None)
            return [fitted(stream.journal.policy, replace(result, error=error))]
        text = DENIED_RETRY if call.doubt else DENIED
        text = f"{text} Reason: {error}" if error else text
        return [
            Decision(seq, False),
            ToolResult(error=text, call=seq, name=name, error_type="Denied"),
        ]

    return stream.transact(decide, sync=True)[-1]


def _require_not_running(view: View, seq: int) -> None:
    """An approval that is sent twice must not allow a second try beside the first."""
    with view.journal.store.mark(view.id, seq) as free:
        if not free:
            raise Busy(
                f'The call at event {seq} of session "{view.id}" was allowed already, and is '
                "running now. Wait for its result, or stop its worker first.",
                session=view.id,
                expected=view.seq,
                actual=view.seq,
            )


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
