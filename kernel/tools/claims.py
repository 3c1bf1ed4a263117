"""The writes that make a tool run at most once: claim a call, answer it once, settle it."""

import secrets
import traceback
from typing import TYPE_CHECKING, Any

from msgspec import UNSET
from msgspec.structs import replace

from .. import appending
from ..errors import InvalidInput, LimitExceeded, NotFound
from ..events import Decision, Event, Record, ToolResult, ToolStarted
from ..folds.calls import PendingCall, open_calls
from ..values import describe, plain
from ..view import standing, tag_of

if TYPE_CHECKING:
    from ..session import Session

DENIED = "A person denied this call, so it was not run."
DENIED_RETRY = "A person chose not to run this call again. An earlier attempt may have run."
OUTCOME_UNKNOWN = (
    "The outcome of this call is unknown: it may have run, but no result was recorded. "
    "Check whether it took effect before repeating it."
)


def new_key() -> str:
    return secrets.token_hex(16)


def claim(chat: "Session", call: PendingCall) -> str | None:
    """Take an open call, durably, and give its idempotency key. None if another was first."""
    key = call.idempotency_key or new_key()
    return key if if_unchanged(chat, call, ToolStarted(call.seq, key), sync=True) else None


def if_unchanged(
    chat: "Session", call: PendingCall, event: Event, sync: bool = False
) -> list[Record]:
    """Append `event` only if nobody has claimed, held, allowed or answered `call` meanwhile."""

    def decide(_: int) -> list[Event]:
        now = _still_open(chat, call.seq)
        same = now and (now.attempts, now.held, now.allowed) == (
            call.attempts,
            call.held,
            call.allowed,
        )
        return [event] if same else []

    return chat._transact(decide, sync=sync)


def finish(chat: "Session", result: ToolResult) -> Record:
    """Record the result of the call at seq `result.call`: as late, if that has its answer."""
    seq = result.call or 0
    result = fitted(chat, result)

    def decide(_: int) -> list[Event]:
        since = standing(chat, seq - 1, nested=True)
        stands = bool(since) and since[0].seq == seq
        answered = any(
            tag_of(record.event) == "tool_result" and getattr(record.event, "call", None) == seq
            for record in since
        )
        return [result if stands and not answered else replace(result, late=True)]

    record = chat._transact(decide)[0]
    chat.log._unmasked.pop((chat.id, seq), None)
    return record


def returned(seq: int, name: str, output: object, duration: float | None) -> ToolResult:
    return ToolResult(plain(output, lenient=True), call=seq, name=name, duration=duration)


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


def settle(chat: "Session", seq: int, output: Any, error: str | None, allow: bool | None) -> Record:
    if not isinstance(allow, bool | None):
        raise InvalidInput(f"allow must be True or False, not {allow!r}.")
    denial_with_reason = allow is False and error is not None
    if (output is not UNSET) + (error is not None) + (allow is not None) - denial_with_reason != 1:
        raise InvalidInput("Settle a call with exactly one of output, error and allow.")

    def decide(_: int) -> list[Event]:
        call = _still_open(chat, seq) if type(seq) is int and seq > 0 else None
        if call is None:
            raise NotFound(
                f'Event {seq} of session "{chat.id}" is not an open call. '
                "`kernel pending` or chat.pending() lists those that are."
            )
        if allow:
            return [Decision(seq, True)]
        if allow is None:
            value = None if output is UNSET else plain(output, lenient=True)
            return [fitted(chat, ToolResult(value, error, seq, name=call.name))]
        text = DENIED_RETRY if call.uncertain else DENIED
        text = f"{text} Reason: {error}" if error else text
        return [
            Decision(seq, False),
            ToolResult(error=text, call=seq, name=call.name, error_type="Denied"),
        ]

    return chat._transact(decide, sync=True)[-1]


def _still_open(chat: "Session", seq: int) -> PendingCall | None:
    calls = open_calls(standing(chat, seq - 1, nested=True))
    return calls[0] if calls and calls[0].seq == seq else None


def fitted(chat: "Session", result: ToolResult) -> ToolResult:
    """The tool has run, so a result that is too large is clipped rather than refused."""
    text, candidate = None, result
    keep = chat.log._max_event_bytes
    while True:
        try:
            # Room is left for the `late` mark.
            appending.encode(chat, [replace(candidate, late=True)])
        except LimitExceeded:
            if keep == 0:
                raise
        else:
            return candidate
        text = result.text if text is None else text
        keep = min(keep, len(text)) * 3 // 4
        start = f"{text[:keep]}\n[clipped: the first {keep:,} of {len(text):,} characters]"
        candidate = replace(
            result,
            output=start if result.error is None else None,
            error=None if result.error is None else start,
            traceback=result.traceback and result.traceback[: keep // 8],
            media=(),
            wire=None,
            clipped=True,
        )
