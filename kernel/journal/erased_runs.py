"""Keeping out what a worker still brings for a run that has been erased, since it may repeat it."""

from ..errors import Conflict
from ..events import (
    Child,
    Erased,
    Event,
    Failure,
    Import,
    Late,
    Note,
    Reply,
    Request,
    ToolCall,
    ToolResult,
    UserTurn,
)
from .policy import Encoded
from .view import View

_STEPS = {Reply, ToolCall, ToolResult, Failure, Late, Child}
_SAID = (UserTurn, Reply, ToolCall, ToolResult)
# A batch with one of these brings its own beginning.
_BEGINNINGS = {UserTurn, Request, Import}


def require_not_erased(view: View, encoded: Encoded) -> None:
    """Raise `Conflict` if these events would go on with a run of which nothing is left."""
    events = [event for event, _ in encoded]
    kinds = {type(event) for event in events}
    by_model = any(type(event) is Note and event.by == "model" for event in events)
    if not (kinds & _STEPS or by_model) or kinds & _BEGINNINGS:
        return
    if not (erased_at := last_erasure(view)):
        return
    if any(_is_overtaken(view, event, erased_at) for event in events):
        raise erased_meanwhile(view)
    if erased_at < view.state.turn:
        return
    if any(type(e) is Reply and e.receipt and e.receipt.seen >= erased_at for e in events):
        return
    # A session with no user turns has no runs, so there only a result belongs to what came before.
    if not view.state.turn and kinds != {ToolResult}:
        return
    left = [record.event for record in view.current_run(nested=True)]
    if any(type(e) is Erased for e in left) and not any(isinstance(e, _SAID) for e in left):
        raise erased_meanwhile(view)


def _is_overtaken(view: View, event: Event, erased_at: int) -> bool:
    """Whether it comes from a tool that outlasted the erasure of its run, and the run."""
    if not (type(event) is ToolResult and event.call and event.duration is not None):
        return False
    since = view.read(event.call - 1, erased_at)
    is_earlier = event.call < min(erased_at, view.state.turn)
    return is_earlier and not any(isinstance(r.event, _SAID) for r in since)


def last_erasure(view: View) -> int:
    """The seq of the session's latest `Erasure`, or 0. An erasure empties all that is kept."""

    def find() -> int:
        return next((record.seq for record in view.read(backward=True, topic="erasure")), 0)

    return view.keep("last erasure", None, find)


def erased_meanwhile(view: View) -> Conflict:
    return Conflict(
        f'This run of session "{view.id}" has been erased, so nothing more of it is stored. '
        "Begin a new run.",
        session=view.id,
        expected=last_erasure(view),
        actual=view.seq,
    )
