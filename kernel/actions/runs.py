"""Beginning, continuing and ending a run."""

from collections.abc import Mapping
from contextlib import suppress
from types import TracebackType
from typing import Self

from msgspec.structs import replace

from ..errors import Conflict, InvalidInput, KernelError, NotFound, OpenCalls, UncertainCall
from ..events import Event, Failure, UserTurn
from ..journal.policy import Policy
from ..journal.stream import Stream
from ..journal.view import View
from ..tools import blocks
from ..tools.blocks import Block
from ..tools.claims import describe_error

_PAUSES = (Conflict, OpenCalls, UncertainCall)


class Run:
    """A user turn and all that follows it, from `Session.run`. Use `with` or `async with`."""

    def __init__(
        self,
        stream: Stream,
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
        self._stream, self._turn, self._key = stream, turn, key
        self._block: Block | None = None
        self._ended = False

    @property
    def number(self) -> int:
        """Its place among the session's runs, from 1. An undone run's number is not used again."""
        return self._begun.run

    @property
    def done(self) -> bool:
        """Whether it ends in a reply with no open call, or another run had taken its place."""
        if self._begun.past:
            return True
        state = self._stream.now().state
        replaced = state.run != self.number
        return (self._ended and replaced) or state.status == "completed"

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
    def _begun(self) -> Block:
        if self._block is None:
            raise InvalidInput("The run has not begun. Write `with chat.run(...) as run:`.")
        return self._block

    def _begin(self) -> Block:
        stream, key = self._stream, self._key
        first = None if key is None else stream.keyed(key)
        if first is None and self._turn is not None:
            first = stream.append(self._turn, key=key)
            # With a key, another worker may have begun the same run a moment ago.
            if key is None:
                return Block(stream, first[0].seq, first[0].run, past=False)
        state = stream.now().state
        if first is None and (key is not None or not state.turn):
            raise NotFound(f'Session "{stream.id}" has no such run to continue. Give its text.')
        turn, run = (first[0].seq, first[0].run) if first else (state.turn, state.run)
        return Block(stream, turn, run, past=not state.turn or state.run != run)

    def _enter(self, begun: Block) -> Self:
        self._block, self._ended = begun, False
        blocks.enter(begun)
        return self

    def _leave(self) -> None:
        self._ended = True
        blocks.leave(self._begun)

    def _record(self, error: BaseException | None) -> None:
        if error is not None and not self._begun.past:
            fail(self._stream, error, self.number)


def fail(stream: Stream, error: BaseException, run: int | None = None) -> None:
    """Record that an exception ended the run with this number, by default the current one."""
    written = stream.tip.seq if stream.tip else 0

    def decide(view: View) -> list[Event]:
        """Nothing, when another worker has finished this run or begun the next."""
        state = view.state
        moved_on = run not in (None, state.run) or state.status == "completed"
        if (run is None and not state.turn) or (state.spoken > written and moved_on):
            return []
        return [failure(stream.journal.policy, error)]

    if not is_pause(error):
        # Whatever stops the failure being recorded must not hide the failure itself.
        with suppress(KernelError):
            stream.transact(decide)


def failure(policy: Policy, error: BaseException) -> Failure:
    text, kind, trace = describe_error(error)
    room = policy.max_event_bytes // 16
    return Failure(text[:room], kind, trace[-room:])


def is_pause(error: BaseException) -> bool:
    """Whether it only says that the run has to wait, and so is no failure."""
    if isinstance(error, BaseExceptionGroup):
        return error.split(_PAUSES)[1] is None
    return isinstance(error, _PAUSES)
