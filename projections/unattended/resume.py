"""Going on with the runs that stopped through no fault of their own."""

import asyncio
import inspect
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from contextvars import Context
from datetime import UTC, datetime
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from kernel.errors import InvalidInput
from kernel.events import Decision, Failure, Record, State, ToolResult, ToolStarted, call_of, tag_of
from kernel.folds import OpenCall, is_from_a_file
from kernel.folds import Status as RunStatus
from kernel.inputs import When, check_count, moment
from kernel.journal import Stream, View, origin
from kernel.log import Log, Session, journal_of, stream_of
from kernel.polling import to_its_end
from kernel.runs import crash_of, is_async, is_live, last_step, record_crash, was_undone_since

from ..reports.patterns import message
from ..reports.scope import flagged
from ..reports.tables import Attention

Reason = Literal["crashed", "failed", "settled", "uncertain"]

_TRY = State("kernel", "resumed")
# The mark of whoever is resuming a session.
_RESUMING = -3
_AT_ONCE = 8
_PASSING_STATUS = re.compile(r"(?:code|status|HTTP)\W{1,3}(?:408|429|5\d\d)\b|^\w+: (?:429|5\d\d) ")
_PASSING_TYPE = re.compile(
    "Timeout|Connect|RateLimit|Overloaded|Unavailable|ServerError|ProtocolError|ReadError"
)


class Resumed(Struct, frozen=True):
    """A run that was taken up, for the `reason` given, and its `status` afterwards.

    `tries` counts this one. `error` is what the handler raised, if anything.
    """

    session: str
    run: int
    reason: Reason
    tries: int
    status: RunStatus
    error: str | None = None


def resume(
    log: Log,
    handler: Callable[[Session], object],
    *,
    tries: int = 3,
    pause: float = 30,
    since: When | None = "1d",
) -> list[Resumed]:
    """Call `handler(chat)` for each run that crashed, failed on a passing error, or was settled.

    The handler goes on with `chat.run()`, and several run at once on threads. A run gets so many
    `tries`, the second after `pause` seconds and each later one after four times the last pause.
    One that has not moved `since` then is left alone, as is one that is live or waits for a person.
    """
    if is_async(handler):
        raise InvalidInput("This handler is async. Use `await projections.aresume(log, handler)`.")
    sweep = _Sweep(log, handler, tries, pause, since)

    def take(id: str) -> Resumed | None:
        with ExitStack() as marks:
            if not (taken := sweep.take(id, marks)):
                return None
            chat, run = taken
            try:
                if inspect.iscoroutine(work := handler(chat)):
                    asyncio.run(work)
            except Exception as error:
                return _ended(chat, run, error)
            return _ended(chat, run, None)

    with ThreadPoolExecutor(_AT_ONCE) as pool:
        outcomes = pool.map(lambda id: Context().run(take, id), sweep.candidates())
        return [outcome for outcome in outcomes if outcome]


async def aresume(
    log: Log,
    handler: Callable[[Session], Any],
    *,
    tries: int = 3,
    pause: float = 30,
    since: When | None = "1d",
) -> list[Resumed]:
    """`resume` for an async handler, without blocking the event loop."""
    sweep, room = _Sweep(log, handler, tries, pause, since), asyncio.Semaphore(_AT_ONCE)

    async def take(id: str) -> Resumed | None:
        marks = ExitStack()
        async with room:
            try:
                if not (taken := await to_its_end(sweep.take, id, marks)):
                    return None
                chat, run = taken
                try:
                    work = (
                        handler(chat)
                        if is_async(handler)
                        else await asyncio.to_thread(handler, chat)
                    )
                    if inspect.isawaitable(work):
                        await work
                except Exception as error:
                    return await to_its_end(_ended, chat, run, error)
                return await to_its_end(_ended, chat, run, None)
            finally:
                await to_its_end(marks.close)

    outcomes = await asyncio.gather(*map(take, await asyncio.to_thread(sweep.candidates)))
    return [outcome for outcome in outcomes if outcome]


def _ended(chat: Session, run: Resumed, error: Exception | None) -> Resumed:
    said = None if error is None else message(str(error), type(error).__name__)
    return replace(run, status=stream_of(chat).now().state.status, error=said)


class _Sweep:
    """One pass over the runs that may need to go on."""

    def __init__(
        self, log: Log, handler: object, tries: int, pause: float, since: When | None
    ) -> None:
        if not callable(handler):
            raise InvalidInput("handler must be a function that takes a session and runs its loop.")
        check_count("tries", tries, least=1)
        if not (isinstance(pause, int | float) and pause >= 0):
            raise InvalidInput(f"pause must be a number of seconds, not {pause!r}.")
        self._log, self._journal, self._tries, self._pause = log, journal_of(log), tries, pause
        self._since = None if since is None else moment(since)

    def candidates(self) -> list[str]:
        return list(flagged(self._journal, ~Attention(0), self._since))

    def take(self, id: str, marks: ExitStack) -> tuple[Session, Resumed] | None:
        """Make the session's run ours until `marks` closes, if it is due for a try."""
        stream = Stream(self._journal, id)
        if not marks.enter_context(stream.store.mark(id, _RESUMING)):
            return None
        view = stream.now()
        if not (reason := _reason(stream, view)) or is_live(stream):
            return None
        # Settling a call renews the tries.
        since = view.visible(max(view.state.turn, _last_settled(view)))
        tried = [record for record in since if record.event == _TRY]
        if len(tried) >= self._tries or (tried and not self._has_rested(tried)):
            return None
        record_crash(stream)
        stream.append(_TRY)
        run = Resumed(id, view.state.run, reason, len(tried) + 1, view.state.status)
        return self._log.session(id, user=stream.user_id()), run

    def _has_rested(self, tried: list[Record]) -> bool:
        rested = (datetime.now(UTC) - tried[-1].at).total_seconds()
        return bool(rested >= self._pause * 4 ** min(len(tried) - 1, 20))


def _reason(stream: Stream, view: View) -> Reason | None:
    """Why the current run should go on. None if it should not."""
    state, step = view.state, last_step(view)
    if step is None or state.status == "completed" or not _is_the_handlers(view, step):
        return None
    calls = state.calls.open.values()
    failure = step.event if isinstance(step.event, Failure) else None
    if view.due() or any(_a_person_allowed(view, call) for call in calls):
        return "settled"
    if state.awaits_approval or (failure and failure.error_type == "LimitExceeded"):
        return None
    if crash_of(stream):
        return "crashed"
    if failure and _is_passing(failure):
        return "failed"
    if any(call.doubt in ("started", "equal") for call in calls):
        return "uncertain"
    # A run is unfinished again after a failure if a tool went on when its client had left.
    answered_late = tag_of(step.event) == "failure" and state.status == "unfinished"
    return "settled" if not calls and (answered_late or _last_settled(view) > step.seq) else None


def _a_person_allowed(view: View, call: OpenCall) -> bool:
    """Not so if an adapter allowed it, as one does when its framework pauses for an answer."""
    if not call.allowed or call.doubt:
        return False
    events = (record.event for record in view.visible(call.seq))
    decisions = [e for e in events if isinstance(e, Decision) and e.target == call.seq]
    return bool(call.made and call.made.direct) or any(last.due for last in decisions[-1:])


def _is_the_handlers(view: View, step: Record) -> bool:
    """Whether the run is the handler's: not imported, captured, a sub-agent's or taken back."""
    captured = any(view.read(view.state.turn, topic="request", page=1))
    elsewhere = captured or is_from_a_file(step.event) or origin(view)
    return not (elsewhere or was_undone_since(view, step))


def _last_settled(view: View) -> int:
    """The seq at which a person or a check last settled a call in the current run, or else 0."""
    waited, last = set[int | None](), 0
    for record in view.visible(view.state.turn):
        match event := record.event:
            case ToolResult(duration=None) if event.call in waited:
                last = record.seq  # The result of a tool that ran has a duration.
            case Decision(due=True) | Decision(allow=False):
                last = record.seq
            case Decision() | ToolStarted():
                waited.add(call_of(event))
    return last


def _is_passing(failure: Failure) -> bool:
    """Whether it is of a kind that goes away by itself, such as a timeout."""
    if failure.status is not None:
        return failure.status in (408, 429) or failure.status >= 500
    named = _PASSING_TYPE.search(failure.error_type or "")
    return bool(named or _PASSING_STATUS.search(failure.error))
