"""Beginning, continuing and ending a run."""

from collections.abc import Mapping
from contextlib import suppress
from types import TracebackType
from typing import TYPE_CHECKING, Self

from msgspec.structs import replace

from . import view
from .claims import describe_error
from .direct import made_directly
from .errors import Conflict, InvalidInput, KernelError, NotFound, OpenCalls, UncertainCall
from .events import Event, Failure, UserTurn

if TYPE_CHECKING:
    from .session import Session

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
        if text is None and tags:
            raise InvalidInput("Tags belong to a new run. Give its text too, or leave them out.")
        turn = text if text is None or isinstance(text, UserTurn) else UserTurn(text)
        if turn and tags:
            turn = replace(turn, tags={name: str(value) for name, value in tags.items()})
        self._chat, self._turn, self._key = chat, turn, key
        self._number: int | None = None
        self._left = False

    @property
    def number(self) -> int:
        """Its place among the session's runs, from 1. An undone run's number is not used again."""
        if self._number is None:
            raise InvalidInput("The run has not begun. Write `with chat.run(...) as run:`.")
        return self._number

    @property
    def done(self) -> bool:
        """Whether it ends in a reply with no open call, or another run had taken its place."""
        if self.number and self._left:
            return True
        return view.status(view.current_run(self._chat)) == "completed"

    def __enter__(self) -> Self:
        chat, key = self._chat, self._key
        first = None if key is None else chat._keyed(key)
        chat._replay = []
        if first is None and self._turn is not None:
            first = chat.append(self._turn, key=key)
            # With a key, another worker may have begun the same run a moment ago.
            if key is None:
                self._number = first[0].run
                return self
        run = view.current_run(chat)
        begun = bool(run) and view.tag_of(run[0].event) == "user"
        if first is None and (key is not None or not begun):
            raise NotFound(f'Session "{chat.id}" has no such run to continue. Give its text.')
        self._number = (first or run)[0].run
        self._left = not begun or run[0].run != self._number
        if first and self._left:
            run = [r for r in view.standing(chat, first[0].seq - 1) if r.run == self._number]
        chat._replay = made_directly(run, None)
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._chat._replay = []
        if error is None or self._left or _is_pause(error):
            return
        # Whatever stops the failure being recorded must not hide the failure itself.
        with suppress(KernelError):
            self._chat._transact(lambda _: self._failure(error))

    async def __aenter__(self) -> Self:
        import asyncio

        return await asyncio.to_thread(self.__enter__)

    async def __aexit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        import asyncio

        await asyncio.shield(asyncio.to_thread(self.__exit__, kind, error, traceback))

    def _failure(self, error: BaseException) -> list[Event]:
        """Nothing, when another worker has finished this run or begun the next."""
        run = view.current_run(self._chat)
        spoken = [r for r in run if view.tag_of(r.event) in ("user", "reply")]
        theirs = bool(spoken) and spoken[-1].seq > self._chat._last_written
        if theirs and (spoken[-1].run != self._number or view.status(run) == "completed"):
            return []
        text, kind, trace = describe_error(error)
        room = self._chat.log._max_event_bytes // 16
        return [Failure(text[:room], kind, trace[-room:])]


def _is_pause(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return error.split(_PAUSES)[1] is None
    return isinstance(error, _PAUSES)
