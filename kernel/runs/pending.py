"""The calls that have no result: listing them, and settling one."""

from collections import defaultdict
from collections.abc import Collection
from typing import Any

from msgspec import UNSET
from msgspec.structs import replace

from ..errors import Busy, InvalidInput, NotFound
from ..events import (
    CallRef,
    Decision,
    Event,
    Fork,
    PendingCall,
    Record,
    Retraction,
    ToolCall,
    ToolResult,
    call_of,
    tag_of,
)
from ..folds.calls import Calls, OpenCall, calls_in, pending
from ..folds.effects import Place
from ..folds.history import is_history, is_undo
from ..inputs import RESERVED
from ..journal.journal import Journal
from ..journal.pages import log_records
from ..journal.stream import Stream
from ..journal.view import View
from . import equal_calls, outcomes

_DENIED = "A person denied this call, so it was not run."
_DENIED_RETRY = "A person chose not to run this call again. An earlier attempt may have run."


def places_of(stream: Stream, call: OpenCall) -> set[Place]:
    """Where a worker would have the call: here, in a fork's parent, or as the equal call."""
    places = {(stream.id, call.seq), (call.session, call.seq)}
    if call.equals and call.doubt == "equal":
        places.add((call.equals.session, call.equals.seq))
    return places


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
    """By session id. One pass over the log picks the sessions that need a closer look."""
    unanswered: dict[str, set[int | None]] = defaultdict(set)
    branched = set()
    for record in log_records(journal.store, 0):
        event, session = record.event, record.session
        if type(event) is ToolCall:
            unanswered[session].add(record.seq)
        elif type(event) is Fork or type(event) is Retraction:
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
    found = outcomes.returned(0, "", None if output is UNSET else output, None)
    found = outcomes.NEVER_HAPPENED if allow else replace(found, error=error)

    def decide(view: View) -> list[Event]:
        if (call := _settleable(stream, view, seq)) is None or call.made is None:
            raise _not_open(stream, seq)
        if allow:
            # The program comes back to a call of its own. The model's is left to the loop.
            return [Decision(seq, True, due=not call.made.direct)]
        name = call.made.name
        if allow is None:
            repeats = call.equals if call.doubt == "equal" and error is None else None
            result = replace(found, call=seq, name=name, repeats=repeats)
            return [outcomes.fitted(stream.journal.policy, result)]
        text = _DENIED_RETRY if call.doubt else _DENIED
        text = f"{text} Reason: {error}" if error else text
        return [
            Decision(seq, False),
            ToolResult(error=text, call=seq, name=name, error_type="Denied"),
        ]

    if type(seq) is not int or seq < 1:
        raise _not_open(stream, seq)
    call = _settleable(stream, stream.now(), seq)
    if allow is not False:
        made = call is None and (record := stream.record(seq)) and type(record.event) is ToolCall
        if made and (late := conclude(stream.journal, CallRef(stream.id, seq), found)):
            return late
        if call and call.equals and call.doubt == "equal":
            # What the person has found out is about the earlier call.
            conclude(stream.journal, call.equals, found)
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
        return [outcomes.fitted(journal.policy, own)]

    return next(iter(Stream(journal, call.session).transact(decide, sync=True)), None)


def require_not_running(stream: Stream, view: View, call: OpenCall) -> None:
    if is_running(stream, call):
        raise Busy(
            f'The call at event {call.seq} of session "{view.id}" is running now. Wait for its '
            "result, or stop its worker first.",
            session=view.id,
            expected=view.seq,
            actual=view.seq,
        )


def _settleable(stream: Stream, view: View, seq: int) -> OpenCall | None:
    if call := view.call(seq):
        require_not_running(stream, view, call)
    return call


def _not_open(stream: Stream, seq: object) -> NotFound:
    return NotFound(
        f'Event {seq} of session "{stream.id}" is not an open call. '
        "`kernel pending` or chat.pending() lists those that are."
    )
