"""Beginning, continuing and ending a run."""

from collections.abc import Mapping
from contextlib import suppress
from types import TracebackType
from typing import TYPE_CHECKING, Self

from msgspec.structs import replace

from .. import view
from ..errors import Conflict, InvalidInput, KernelError, NotFound, OpenCalls, UncertainCall
from ..events import Event, Failure, UserTurn
from ..tools import passes as progress
from ..tools.claims import describe_error
from ..tools.passes import Progress

if TYPE_CHECKING:
    from ..session import Session

_PAUSES = (Conflict, OpenCalls, UncertainCall)


class Run:
    """A user turn and all that follows it, from `Session.run`. Use `with` or `async with`."""

    def __init__(
        self,
        chat: "Session",
        text: str | UserTurn | None,
        key: str | None,
        tags: Mapping[str, object] | None,
    ) -> None:
        if not isinstance(tags, Mapping | None):
            raise InvalidInput('Give tags as a dict, such as {"prompt": "v7"}.')
        if text is None and tags:
            raise InvalidInput("Tags belong to a new run. Give its text too, or leave them out.")
        turn = text if text is None or isinstance(text, UserTurn) else UserTurn(text)
        if turn and tags:
            added = {name: str(value) for name, value in tags.items()}
            turn = replace(turn, tags={**(turn.tags or {}), **added})
        self._chat, self._turn, self._key = chat, turn, key
        self._progress: Progress | None = None
        self._ended = False

    @property
    def number(self) -> int:
        """Its place among the session's runs, from 1. An undone run's number is not used again."""
        return self._begun.run

    @property
    def done(self) -> bool:
        """Whether it ends in a reply with no open call, or another run had taken its place."""
        if self._begun.left:
            return True
        run = view.current_run(self._chat)
        replaced = not run or run[0].run != self.number
        return (self._ended and replaced) or view.status(run) == "completed"

    def __enter__(self) -> Self:
        return self._enter(self._begin())

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._leave()
        self._record(error)

    async def __aenter__(self) -> Self:
        import asyncio

        return self._enter(await asyncio.to_thread(self._begin))

    async def __aexit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        import asyncio

        self._leave()
        if error is not None:
            await asyncio.shield(asyncio.to_thread(self._record, error))

    @property
    def _begun(self) -> Progress:
        if self._progress is None:
            raise InvalidInput("The run has not begun. Write `with chat.run(...) as run:`.")
        return self._progress

    def _begin(self) -> Progress:
        chat, key = self._chat, self._key
        first = None if key is None else chat._keyed(key)
        if first is None and self._turn is not None:
            first = chat.append(self._turn, key=key)
            # With a key, another worker may have begun the same run a moment ago.
            if key is None:
                return Progress(chat, first[0].seq, first[0].run, left=False)
        run = view.current_run(chat)
        begun = bool(run) and view.tag_of(run[0].event) == "user"
        if first is None and (key is not None or not begun):
            raise NotFound(f'Session "{chat.id}" has no such run to continue. Give its text.')
        turn = (first or run)[0]
        return Progress(chat, turn.seq, turn.run, left=not begun or run[0].run != turn.run)

    def _enter(self, begun: Progress) -> Self:
        self._progress, self._ended = begun, False
        progress.enter(begun)
        return self

    def _leave(self) -> None:
        self._ended = True
        progress.leave(self._begun)

    def _record(self, error: BaseException | None) -> None:
        if error is None or self._begun.left or _is_pause(error):
            return
        # Whatever stops the failure being recorded must not hide the failure itself.
        with suppress(KernelError):
            self._chat._transact(lambda _: self._failure(error))

    def _failure(self, error: BaseException) -> list[Event]:
        """Nothing, when another worker has finished this run or begun the next."""
        run = view.current_run(self._chat)
        spoken = [r for r in run if view.tag_of(r.event) in ("user", "reply")]
        theirs = bool(spoken) and spoken[-1].seq > self._chat._last_written
        if theirs and (spoken[-1].run != self.number or view.status(run) == "completed"):
            return []
        text, kind, trace = describe_error(error)
        room = self._chat.log._max_event_bytes // 16
        return [Failure(text[:room], kind, trace[-room:])]


def _is_pause(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return error.split(_PAUSES)[1] is None
    return isinstance(error, _PAUSES)
