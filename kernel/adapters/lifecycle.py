"""The start and end of a run, for frameworks that keep no state of their own between runs."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from ..actions import recording
from ..errors import InvalidInput
from ..events import Event, Record, Reply, ToolResult, UserTurn
from ..folds.calls import pending, require_none_open, uncertain_error
from ..journal.policy import masked
from ..journal.stream import Stream
from ..journal.view import View
from ..log import Session
from ..tools import claims
from ..tools.guard import FRAMEWORK_REPORTS, OnUncertain

# A function of the session that gives a `projections.Conversation`, which the kernel cannot name.
Projection: TypeAlias = Callable[[Session], Any]

_NOT_RUN = "The run was interrupted before this call started, so it was not run."
_ALLOWED = "A person allowed another try at this call. Ask for it again."


def check_projection(context: object) -> None:
    if not callable(context):
        raise InvalidInput(
            "context is a function of the session, such as "
            "functools.partial(projections.context, budget=8000)."
        )


def repeats(stream: Stream, turn: UserTurn) -> bool:
    """Whether this is the turn of a run that did not complete, sent again."""
    state = stream.now().state
    record = None if state.status == "completed" else stream.record(state.turn)
    if not (record and isinstance(first := record.event, UserTurn)):
        return False
    stored = masked(turn) if stream.journal.policy.redact else turn
    return isinstance(stored, UserTurn) and (first.text, first.media) == (stored.text, turn.media)


def abandon_open_calls(stream: Stream, uncertain: OnUncertain) -> list[int]:
    """Answer the calls that an interrupted run left open, without running them. Give their seqs."""
    answered = []
    while calls := stream.now().state.unanswered:
        listed = pending(calls)
        if (doubted := [call for call in listed if call.uncertain]) and uncertain == "raise":
            raise uncertain_error(stream.id, doubted, FRAMEWORK_REPORTS)
        if any(call.held for call in calls):
            require_none_open(stream.id, listed)
        for call, shown in zip(calls, listed, strict=True):
            kind, text = "NotRun", _ALLOWED if call.allowed and call.attempts else _NOT_RUN
            if call.doubt:
                kind, text = "UncertainCall", claims.OUTCOME_UNKNOWN
            answer = ToolResult(None, text, call.seq, shown.id, shown.name, error_type=kind)
            if claims.if_unchanged(stream, call, answer):
                answered.append(call.seq)
    return answered


def append(stream: Stream, events: Sequence[Event], context: Any = None) -> list[Record]:
    """Append, with the receipt of the `context` that was sent if it has one."""
    if recording.basis_of(context) and any(isinstance(event, Reply) for event in events):
        return recording.answer(stream, list(events), context)
    return stream.append(*events)


def instruct(stream: Stream, prompt: str | None) -> None:
    """Make the opening instructions those that the agent sends, even if it sends none."""
    opening = stream.now().instructions()
    if prompt or (opening and getattr(opening.event, "wire", None) is None):
        recording.instruct(stream, prompt or "")


def complete(stream: Stream) -> None:
    """A run whose answer came from a tool ends in an empty reply, so that it reads as completed."""

    def decide(view: View) -> list[Event]:
        state = view.state
        over = state.unanswered or state.status == "completed" or not view.current_run()
        return [] if over else [Reply("", stop="end")]

    stream.transact(decide)
