"""The one gate before a tool runs, for the kernel's loop, `chat.call` and every adapter."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Literal, TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from ..errors import InvalidInput, NotFound
from ..events import Decision, Event, PendingCall, Record, ToolResult, ToolStarted, call_of, tag_of
from ..folds.calls import (
    HOW_TO_REPORT,
    OpenCall,
    pending,
    require_none_open,
    uncertain_error,
    verdict,
)
from ..journal import blocks
from ..journal.stream import Stream
from ..store.codec import unshared
from . import claims, standing_in
from .arguments import Refusal
from .attempts import Attempt, from_record

OnUncertain: TypeAlias = Literal["raise", "report"]

FRAMEWORK_REPORTS = 'uncertain="report"'
MASKED = Refusal(
    "MaskedArguments",
    "A secret in the arguments was not stored, so the call was not run. Ask again.",
)
_CUT_OFF = Refusal(
    "CutOff",
    "The reply was cut off while this call was being written, so it was not run. Ask again.",
)
_UNKNOWN = Refusal("UncertainCall", claims.OUTCOME_UNKNOWN)


class Terms(Struct, frozen=True):
    """What the caller knows of a call that the log does not.

    `refusal` is why its tool cannot be run with it. `hold` picks a call that must wait for a
    person. `with_id` puts the provider's id on an error result, for a framework that needs it.
    """

    repeatable: bool = False
    uncertain: OnUncertain = "raise"
    refusal: Refusal | None = None
    hold: Callable[[PendingCall], bool] | None = None
    with_id: bool = False


def check_policy(uncertain: object, *, framework: bool = True) -> None:
    """Check `uncertain`. Every user of the guard begins here, so a rerun learns of it here too."""
    if rerun := standing_in.rerun():
        rerun.guarded(framework=framework)
    if uncertain not in ("raise", "report"):
        raise InvalidInput(f'uncertain must be "raise" or "report", not {uncertain!r}.')


def alone_with(stream: Stream, seq: int, marks: ExitStack) -> bool:
    """Mark a call as ours until `marks` closes. False if a live worker is running it."""
    return marks.enter_context(stream.store.mark(stream.id, seq))


def take_mark(stream: Stream, call: OpenCall, terms: Terms, marks: ExitStack) -> Terms:
    """Mark a call that could get another try, so that it gets none while this one lasts.

    In the terms that come back, it is not repeatable if a live worker has the mark.
    """
    in_use = (terms.repeatable or call.allowed) and not alone_with(stream, call.seq, marks)
    return replace(terms, repeatable=False) if in_use else terms


def decide(call: OpenCall, terms: Terms, key: str) -> Event | None:
    """What to write for an open call: a claim, a hold, an error result, or nothing for now."""
    assert call.made is not None
    match verdict(call, repeatable=terms.repeatable, unfit=terms.refusal is not None):
        case "run":
            fresh = not (call.allowed or call.attempts)
            if fresh and terms.hold and terms.hold(pending([call])[0]):
                return Decision(call.seq, None)
            return ToolStarted(call.seq, call.key or key)
        case "refuse":
            refusal = _CUT_OFF if call.cut_off or terms.refusal is None else terms.refusal
        case "doubt" if terms.uncertain == "report":
            refusal = _UNKNOWN
        case _:
            return None
    id = call.made.id if terms.with_id else None
    return ToolResult(None, refusal.text, call.seq, id, call.made.name, error_type=refusal.kind)


def offer(stream: Stream, call: OpenCall, terms: Terms) -> Attempt | Record | None:
    """Act on `decide`. Gives the claim if the tool is to run, or else what was written.

    None if there was nothing to write, or another worker came first.
    """
    event = decide(call, terms, claims.new_key())
    if isinstance(event, ToolResult):
        event = claims.fitted(stream.journal.policy, event)
    claim = event if isinstance(event, ToolStarted) else None
    if not (event and (written := claims.if_unchanged(stream, call, event, sync=bool(claim)))):
        return None
    if claim and call.made:
        if block := blocks.find(stream.journal, stream.id):
            block.claimed.add(call.seq)
        return Attempt(stream, call.seq, call.made.name, claim.idempotency_key or "")
    return written[0]


def admit(
    stream: Stream, seq: int, terms: Terms, marks: ExitStack, how_to_report: str = HOW_TO_REPORT
) -> Attempt | Record:
    """Claim the call at `seq`, or give the result that stands in for running it.

    Raises `UncertainCall` or `OpenCalls` if it needs a person. Keep `marks` open while it runs.
    """
    first_try = True
    while True:
        view = stream.now()
        if (call := view.call(seq)) is None or call.made is None:
            for record in view.history(seq - 1, nested=True):
                if tag_of(record.event) == "tool_result" and call_of(record.event) == seq:
                    return unshared(record)
            raise NotFound(f'Event {seq} of session "{stream.id}" is not a call in its history.')
        if first_try:
            terms, first_try = take_mark(stream, call, terms, marks), False
        if isinstance(offered := offer(stream, call, terms), Attempt):
            return offered
        if offered is None and stream.now().call(seq) == call:
            if is_doubted(call, terms):
                raise uncertain_error(stream.id, pending([call]), how_to_report)
            require_none_open(stream.id, pending([call]))


def is_doubted(call: OpenCall, terms: Terms) -> bool:
    return verdict(call, repeatable=terms.repeatable, unfit=terms.refusal is not None) == "doubt"


def admit_from_framework(
    stream: Stream,
    seq: int,
    arguments: object,
    marks: ExitStack,
    *,
    repeatable: bool,
    uncertain: OnUncertain,
    how_to_report: str = FRAMEWORK_REPORTS,
) -> Attempt | Record:
    """`admit` for a tool that would get these `arguments`."""
    call = stream.now().call(seq)
    masked = call and call.made and call.made.masked and arguments == call.made.arguments
    terms = Terms(repeatable, uncertain, MASKED if masked else None, with_id=True)
    admitted = admit(stream, seq, terms, marks, how_to_report)
    recorded = from_record(admitted, None) if isinstance(admitted, Attempt) else None
    return recorded.record if recorded else admitted
