"""The start and end of a run, for frameworks that keep no state of their own between runs."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeAlias, TypeVar

from .. import view
from ..actions import recording
from ..errors import InvalidInput, KernelError, UncertainCall
from ..events import Event, Record, Reply, ToolResult, UserTurn
from ..folds.calls import PendingCall, open_calls, require_none_open, uncertain_error
from ..session import Session
from ..tools import claims
from ..tools.answering import OnUncertain

_T = TypeVar("_T")
# A function of the session that gives a `projections.Conversation`, which the kernel cannot name.
Projection: TypeAlias = Callable[[Session], Any]

_NOT_RUN = "The run was interrupted before this call started, so it was not run."
_ALLOWED = "A person allowed another try at this call. Ask for it again."


def check_session(chat: object) -> None:
    if not isinstance(chat, Session):
        raise InvalidInput('This needs a session. Pass kernel.open().session("name").')


def check_projection(context: object) -> None:
    if not callable(context):
        raise InvalidInput(
            "context is a function of the session, such as "
            "functools.partial(projections.context, budget=8000)."
        )


def repeats(chat: Session, turn: UserTurn) -> bool:
    """Whether this is the turn of a run that did not complete, sent again."""
    run = view.current_run(chat)
    first = run[0].event if run else None
    if not isinstance(first, UserTurn) or view.status(run) == "completed":
        return False
    if chat.log._redact:
        from ..redaction.masking import mask

        return (first.text, first.media) == (mask(turn.text), turn.media)
    return (first.text, first.media) == (turn.text, turn.media)


def doubt(chat: Session, calls: list[PendingCall]) -> UncertainCall:
    error = uncertain_error(chat, calls)
    text = str(error).replace('run_tools(uncertain="report")', 'uncertain="report"')
    return UncertainCall(text, **vars(error))


def abandon_open_calls(chat: Session, uncertain: OnUncertain) -> list[int]:
    """Answer the calls that an interrupted run left open, without running them. Give their seqs."""
    answered = []
    while calls := open_calls(run := view.current_run(chat)):
        if (doubted := [call for call in calls if call.uncertain]) and uncertain == "raise":
            raise doubt(chat, doubted)
        if any(call.held for call in calls):
            require_none_open(chat, run)
        for call in calls:
            kind, text = "NotRun", _ALLOWED if call.allowed and call.started else _NOT_RUN
            if call.uncertain:
                kind, text = "UncertainCall", claims.OUTCOME_UNKNOWN
            answer = ToolResult(None, text, call.seq, call.id, call.name, error_type=kind)
            if claims.if_unchanged(chat, call, answer):
                answered.append(call.seq)
    return answered


def append(chat: Session, events: Sequence[Event], context: Any = None) -> list[Record]:
    """Append, with the receipt of the `context` that was sent if it has one."""
    if hasattr(context, "_basis") and any(isinstance(event, Reply) for event in events):
        return recording.answer(chat, list(events), context)
    return chat.append(*events)


def instruct(chat: Session, prompt: str | None) -> None:
    """Make the opening instructions those that the agent sends, even if it sends none."""
    opening = view.instructions(chat)
    if prompt or (opening and getattr(opening.event, "wire", None) is None):
        chat.system(prompt or "")


def complete(chat: Session) -> None:
    """A run whose answer came from a tool ends in an empty reply, so that it reads as completed."""

    def decide(_: int) -> list[Event]:
        run = view.current_run(chat)
        over = not run or open_calls(run) or view.status(run) == "completed"
        return [] if over else [Reply("", stop="end")]

    chat._transact(decide)


def fail(chat: Session, error: BaseException) -> None:
    with suppress(KernelError):
        chat.run().__enter__().__exit__(type(error), error, error.__traceback__)


async def off_loop(step: Callable[..., _T], *arguments: Any) -> _T:
    """Run `step` on a thread, to its end even if the task is cancelled meanwhile."""
    running = asyncio.ensure_future(asyncio.to_thread(step, *arguments))
    try:
        return await asyncio.shield(running)
    except asyncio.CancelledError:
        await asyncio.wait([running])
        running.exception()
        raise
