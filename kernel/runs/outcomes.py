"""A call's result, be it from its tool or from a person, and the calls that have none."""

import traceback
from collections import defaultdict
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from msgspec import UNSET, Struct
from msgspec.structs import replace

from .. import events as e
from ..errors import Busy, CorruptLog, InvalidInput, LimitExceeded, NotFound, ToolFailed
from ..events import (
    CallRef,
    Decision,
    Event,
    PendingCall,
    Record,
    ToolCall,
    ToolResult,
    call_of,
    tag_of,
)
from ..folds.calls import Calls, OpenCall, calls_in, pending
from ..folds.effects import Effect, Place
from ..folds.history import is_history, is_undo
from ..inputs import RESERVED
from ..journal import blocks
from ..journal.journal import Journal, Policy
from ..journal.pages import log_records
from ..journal.stream import Stream
from ..journal.view import View
from ..values import describe, plain
from . import equal_calls

OUTCOME_UNKNOWN = (
    "The outcome of this call is unknown: it may have run, but no result was recorded. "
    "Check whether it took effect before repeating it."
)
_DENIED = "A person denied this call, so it was not run."
_DENIED_RETRY = "A person chose not to run this call again. An earlier attempt may have run."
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
    stream: Stream,
    call: OpenCall,
    decide: Callable[[View], Event | None],
    sync: bool = False,
    view: View | None = None,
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

    return stream.transact(unless_moved, sync=sync, view=view)


def finish(stream: Stream, result: ToolResult) -> Record:
    """Record the result of the call at seq `result.call`: as late, if that is no longer open."""

    def decide(result: ToolResult, view: View) -> list[Event]:
        return [result if view.call(result.call or 0) else replace(result, late=True)]

    try:
        return stream.transact(partial(decide, result), view=stream.last_seen())[0]
    except LimitExceeded:
        return stream.transact(partial(decide, fitted(stream.journal.policy, result)))[0]


def returned(seq: int, name: str, output: object, duration: float | None) -> ToolResult:
    value = plain(output, lenient=True)
    if isinstance(value, dict | list):
        from ..formats.media import with_media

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
    text = f"{kind}: {message}" if message else kind
    return text, kind, "".join(traceback.format_exception(error))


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
            from ..formats.media import value_of

            return Outcome(record, value_of(result))
        text = result.error
    failure = ToolFailed(
        f'The call at event {seq} of session "{stream.id}" has already ended: {text}',
        session=stream.id,
        seq=seq,
    )
    return Outcome(record, error=failure)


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


def places_of(stream: Stream, call: OpenCall) -> set[Place]:
    """Where a worker would have the call: here, in a fork's parent, or as the equal call."""
    places = {(stream.id, call.seq), (call.session, call.seq)}
    return places | {(other.session, other.seq)} if (other := call.awaited) else places


def is_running(stream: Stream, call: OpenCall) -> bool:
    """Whether a live worker has claimed the call, or the equal one that it waits for."""
    claimed = call.doubt and (call.attempts or call.equals)
    return bool(claimed) and any(stream.store.is_marked(*at) for at in places_of(stream, call))


def listed(stream: Stream, calls: Collection[OpenCall]) -> list[PendingCall]:
    """The calls as users see them. One that is running is not uncertain."""
    running = {call.seq for call in calls if is_running(stream, call)}
    if left := {call.seq for call in calls if call.attempts} - running:
        # A worker stores the result before it lets go, and may have done both just now.
        view = stream.now()
        ended = {seq for seq in left if seq > view.state.turn and view.call(seq) is None}
        calls = [call for call in calls if call.seq not in ended]
    at_work = {"running": True, "uncertain": False, "reason": None}
    return [
        replace(call, session=stream.id, **(at_work if call.seq in running else {}))
        for call in pending(calls)
    ]


def in_session(stream: Stream) -> list[PendingCall]:
    return listed(stream, calls_in(stream.at().history(nested=True)).values())


def so_far(stream: Stream) -> list[PendingCall]:
    """`in_session`, for a loop that asks at every turn: only new events are read."""
    view = stream.now()
    seen, calls = view.derived.get("open calls", (0, Calls()))
    new = list(view.read(seen)) if 0 < seen <= view.seq else None
    if new is None or any(is_undo(record.event) for record in new):
        calls, new = Calls(), View.of_past(view, view.seq).history(nested=True)
    calls = calls.copy()
    for record in new:
        if is_history(record.event):
            calls.add(record)
    view.derived["open calls"] = view.seq, calls
    return listed(stream, calls.open.values())


def in_log(journal: Journal) -> list[PendingCall]:
    """Every session's open calls. One pass over the log picks the sessions to look into."""
    unanswered: dict[str, set[int | None]] = defaultdict(set)
    branched = set()
    for record in log_records(journal.store, 0):
        event, session = record.event, record.session
        if type(event) is ToolCall:
            unanswered[session].add(record.seq)
        elif type(event) in (e.Fork, e.Retraction):
            branched.add(session)
        elif session in unanswered and tag_of(event) == "tool_result":
            unanswered[session].discard(call_of(event))
            if not unanswered[session]:
                del unanswered[session]
    ids = sorted(id for id in {*unanswered, *branched} if not id.startswith(RESERVED))
    return [call for id in ids for call in in_session(Stream(journal, id))]


def settle(stream: Stream, seq: int, output: Any, error: str | None, allow: bool | None) -> Record:
    if not isinstance(allow, bool | None):
        raise InvalidInput(f"allow must be True or False, not {allow!r}.")
    denial_with_reason = allow is False and error is not None
    if (output is not UNSET) + (error is not None) + (allow is not None) - denial_with_reason != 1:
        raise InvalidInput("Settle a call with exactly one of output, error and allow.")
    found = returned(0, "", None if output is UNSET else output, None)
    found = NEVER_HAPPENED if allow else replace(found, error=error)
    not_open = NotFound(
        f'Event {seq} of session "{stream.id}" is not an open call. '
        "`kernel pending` or chat.pending() lists those that are."
    )

    def idle_call(view: View) -> OpenCall | None:
        if call := view.call(seq):
            require_not_running(stream, view, call)
        return call

    def decide(view: View) -> list[Event]:
        if (call := idle_call(view)) is None or call.made is None:
            raise not_open
        if allow:
            # The program comes back to a call of its own. The model's is left to the loop.
            return [Decision(seq, True, due=not call.made.direct)]
        if allow is None:
            repeats = call.awaited if error is None else None
            result = replace(found, call=seq, name=call.made.name, repeats=repeats)
            return [fitted(stream.journal.policy, result)]
        text = _DENIED_RETRY if call.doubt else _DENIED
        text = f"{text} Reason: {error}" if error else text
        denial = ToolResult(error=text, call=seq, name=call.made.name, error_type="Denied")
        return [Decision(seq, False), denial]

    if type(seq) is not int or seq < 1:
        raise not_open
    call = idle_call(stream.now())
    if allow is not False:
        # A call that the model was told "unknown" of is no longer open, and can still be settled.
        closed = call is None and (record := stream.record(seq)) and type(record.event) is ToolCall
        if closed and (late := conclude(stream.journal, CallRef(stream.id, seq), found)):
            return late
        if call and call.awaited:
            # What the person has found out is about the earlier call.
            conclude(stream.journal, call.awaited, found)
    return stream.transact(decide, sync=True)[-1]


def conclude(journal: Journal, call: CallRef, result: ToolResult) -> Record | None:
    """Store what really became of a call, even if the model was told "unknown" meanwhile.

    None if the call is not uncertain.
    """

    def decide(view: View) -> list[Event]:
        effect = equal_calls.effect_at(journal, call)
        if not (effect and effect.state == "uncertain"):
            return []
        own = replace(result, call=call.seq, name=effect.name, late=view.call(call.seq) is None)
        return [fitted(journal.policy, own)]

    return next(iter(Stream(journal, call.session).transact(decide, sync=True)), None)


def require_not_running(stream: Stream, view: View, call: OpenCall) -> None:
    if is_running(stream, call):
        raise view.conflict(
            f'The call at event {call.seq} of session "{view.id}" is running now. Wait for its '
            "result, or stop its worker first.",
            kind=Busy,
        )
