"""Beginning, continuing and ending a run."""

from collections.abc import Mapping
from contextlib import AsyncExitStack, ExitStack, suppress
from functools import partial
from itertools import takewhile
from types import TracebackType
from typing import Self

from msgspec.structs import replace

from ..errors import Conflict, InvalidInput, KernelError, NotFound, OpenCalls, UncertainCall
from ..events import (
    Damaged,
    Event,
    Failure,
    Late,
    PendingCall,
    Record,
    Reply,
    State,
    UserTurn,
    tag_of,
)
from ..folds.calls import pending, require_none_open
from ..folds.state import fold
from ..journal import blocks
from ..journal.blocks import Block
from ..journal.policy import Limits, Policy, check_limits
from ..journal.stream import Stream
from ..journal.view import View
from ..polling import to_its_end
from . import keys
from .busy import OnBusy, Turn
from .limits import require_within
from .outcomes import describe_error
from .pending import so_far

_PAUSES = (Conflict, OpenCalls, UncertainCall)


class Run:
    """A user turn and all that follows it, from `Session.run`. Use `with` or `async with`."""

    def __init__(
        self,
        stream: Stream,
        text: str | UserTurn | None,
        key: str | None,
        tags: Mapping[str, object] | None,
        busy: OnBusy,
        limits: Limits | None = None,
    ) -> None:
        check_limits(limits)
        self._limits = limits
        self._turn_taking = Turn(stream, busy)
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
        """Whether the model has given its final reply, or the run was over before this block."""
        block = self._begun
        if block.past or (self._ended and block.done):
            return True
        view = self._stream.now()
        if self._ended:
            return view.state.run != block.run or view.state.done
        if block.is_replaced(view):
            # Unless it had finished, the loop goes on to its next step, which raises Conflict.
            return bool(block.done) or fold(self._own(view)).done
        block.done = view.state.done
        return block.done

    @property
    def answer(self) -> str | None:
        """The text of its final reply. None if it has none yet, or has been undone or erased."""
        own = self._own(self._stream.now())
        state = fold(own)
        last = next((record.event for record in own if record.seq == state.spoken), None)
        is_final = state.turn == self._begun.turn and state.status == "completed"
        return last.text if is_final and isinstance(last, Reply) else None

    @property
    def waiting(self) -> list[PendingCall]:
        """The session's calls that need a person, because they are held or uncertain."""
        return [c for c in so_far(self._stream) if c.held or c.uncertain]

    def __enter__(self) -> Self:
        with ExitStack() as failing:
            failing.callback(self._turn_taking.release, on_purpose=False)
            self._turn_taking.take()
            return self._enter(self._begin(), failing)

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            self._leave()
        finally:
            self._end(error)

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as failing:
            failing.push_async_callback(
                to_its_end, partial(self._turn_taking.release, on_purpose=False)
            )
            await self._turn_taking.atake()
            return self._enter(await to_its_end(self._begin), failing)

    async def __aexit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._leave()
        await to_its_end(self._end, error)

    @property
    def _begun(self) -> Block:
        if self._block is None:
            raise InvalidInput("The run has not begun. Write `with chat.run(...) as run:`.")
        return self._block

    def _own(self, view: View) -> list[Record]:
        turn = self._begun.turn
        records = view.history(turn - 1, nested=True)
        return list(takewhile(lambda r: r.seq == turn or tag_of(r.event) != "user", records))

    def _begin(self) -> Block:
        stream, key = self._stream, self._key
        block = partial(Block, stream.journal, stream.id, stream, limits=self._limits)
        if self._turn is not None and (key is None or not keys.is_known(stream, key)):
            token = blocks.beginning.set(stream)
            try:
                first = stream.append(self._turn_taking.marked(self._turn), key=key)
            finally:
                blocks.beginning.reset(token)
            # With a key, another worker may have begun the same run a moment ago.
            if key is None:
                turn, run = first[0].seq, first[0].run
                return block(turn, run, began=turn, past=False, current=run)
        view = stream.now()
        state = view.state
        turn, run = (state.turn, state.run) if key is None else _run_with(stream, key)
        if key is not None and self._turn is not None:
            keys.require_same_turn(stream, key, turn, self._turn)
        if not turn:
            raise NotFound(f'Session "{stream.id}" has no such run to continue. Give its text.')
        past = not state.turn or state.run != run
        return block(turn, run, began=view.seq, past=past, current=run, done=state.done or None)

    def _enter(self, begun: Block, failing: ExitStack | AsyncExitStack) -> Self:
        self._block, self._ended = begun, False
        blocks.enter(begun)
        failing.pop_all()
        return self

    def _leave(self) -> None:
        self._ended = True
        blocks.leave(self._begun)

    def _end(self, error: BaseException | None) -> None:
        with ExitStack() as ending:
            # If its failure cannot be stored, the run is left to look crashed.
            ending.callback(self._turn_taking.release, on_purpose=not error or is_pause(error))
            if error is not None and not self._begun.past:
                fail(self._stream, error, self._begun.current)


def require_model_turn(view: View) -> None:
    """Raise unless the model may be asked now. Inside a run's block, that is for its own run."""
    state, around = view.state, blocks.around(view.journal, view.id)
    if around and (block := around[-1]).is_replaced(view):
        raise block.conflict(view, "the model is not to be called")
    due = (view.call(seq) for seq in sorted(state.due) if state.replied)
    require_none_open(view.id, pending([*filter(None, due), *state.unanswered]))
    if around and block.done is False and state.done and state.spoken != block.spoken:
        raise Conflict(
            f'Another worker has finished run {state.run} of session "{view.id}", so the model '
            "is not to be called. Its reply is in the session.",
            session=view.id,
            expected=block.began,
            actual=view.seq,
        )
    if not state.done:
        require_within(view)


def fail(stream: Stream, error: BaseException, run: int | None = None) -> None:
    """Record that an exception ended the run with this number.

    With none, a framework says that the current run has failed, whatever its last reply was.
    """
    written = stream.tip.seq if stream.tip else 0

    def decide(view: View) -> list[Event]:
        state, ended = view.state, failure(stream.journal.policy, error, overrules=run is None)
        if run is not None and run != state.run:
            return [Late(run, failure=ended)]
        finished_by_another = state.spoken > written and state.status == "completed"
        return [] if finished_by_another or not state.turn else [ended]

    if not is_pause(error):
        # Whatever stops the failure being recorded must not hide the failure itself.
        with suppress(KernelError):
            stream.transact(decide)


def failure(policy: Policy, error: BaseException, *, overrules: bool = True) -> Failure:
    text, kind, trace = describe_error(error)
    room = policy.max_event_bytes // 16
    return Failure(text[:room], kind, trace[-room:], overrules)


def is_pause(error: BaseException) -> bool:
    """Whether it only says that the run has to wait, and so is no failure."""
    if isinstance(error, BaseExceptionGroup):
        return error.split(_PAUSES)[1] is None
    return isinstance(error, _PAUSES)


def _run_with(stream: Stream, key: str) -> tuple[int, int]:
    """The seq of the user turn that has this key, and its run's number. Zeros if there is none."""
    if (found := stream.store.keyed(stream.id, key)) is None:
        keys.require_not_erased(stream, key)
        return 0, 0
    batch = list(stream.read(found[0] - found[1], found[0]))
    for record in batch:
        match record.event:
            case UserTurn():
                return record.seq, record.run
            case State("kernel", kind, {"seq": int(seq)}) if kind == keys.LOST_KEY:
                return seq, _run_after(stream, seq)
    if lost := [record.seq for record in batch if type(record.event) is Damaged]:
        return lost[0], _run_after(stream, lost[0])
    raise InvalidInput(
        f'The key {key!r} belongs to event {found[0]} of session "{stream.id}", which is no user '
        "turn. Give the run a key of its own."
    )


def _run_after(stream: Stream, lost: int) -> int:
    """The number of the run whose user turn is lost, from the next event. -1 if there is none."""
    readable = (record for record in stream.read(lost) if type(record.event) is not Damaged)
    following: Record | None = next(readable, None)
    return following.run - (tag_of(following.event) == "user") if following else -1
