"""Beginning, continuing, ending and scoring a run, and the key that makes a retry safe."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import partial
from hashlib import sha256
from itertools import takewhile
from typing import Self

from msgspec.structs import replace

from .. import events as e
from ..errors import Conflict, InvalidInput, KernelError, NotFound, OpenCalls, UncertainCall
from ..events import Event, PendingCall, Record, Reply, UserTurn, tag_of
from ..folds.calls import pending, require_none_open
from ..folds.state import fold
from ..inputs import check_count, check_score
from ..journal import blocks
from ..journal.blocks import Block
from ..journal.journal import Limits, Policy, check_limits, masked
from ..journal.pages import runs_begun
from ..journal.stream import Stream, undamaged
from ..journal.view import View
from ..polling import to_its_end
from .limits import require_within
from .outcomes import describe_error, so_far
from .workers import OnBusy, Turn

# The kind of `State` that recovery appends under the key of a lost event, with its seq.
LOST_KEY = "lost key"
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
        self._worker = Turn(stream, busy)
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
        try:
            self._worker.take()
            return self._enter(self._begin())
        except BaseException:
            self._worker.release(on_purpose=False)
            raise

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self._leave()
        finally:
            self._end(error)

    async def __aenter__(self) -> Self:
        try:
            await self._worker.atake()
            return self._enter(await to_its_end(self._begin))
        except BaseException:
            await to_its_end(partial(self._worker.release, on_purpose=False))
            raise

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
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
        """Append the user turn, or find the run that is to be continued."""
        stream, key = self._stream, self._key
        block = partial(Block, stream.journal, stream.id, stream, limits=self._limits)
        if self._turn is not None and (key is None or not _keyed(stream, key)):
            token = blocks.beginning.set(stream)
            try:
                turns = stream.encode([self._worker.marked(self._turn)])
                first = stream.transact(lambda _: turns, key, view=stream.last_seen())
            finally:
                blocks.beginning.reset(token)
            # With a key, another worker may have begun the same run a moment ago.
            if key is None:
                turn, run = first[0].seq, first[0].run
                return block(turn, run, began=turn, past=False, current=run)
        view = stream.now()
        state = view.state
        turn, run = (state.turn, state.run) if key is None else _run_with(stream, key)
        if key is not None and self._turn is not None and (stored := view.record(turn)):
            _require_same(stream, key, [stored.event], [self._turn])
        if not turn:
            raise NotFound(f'Session "{stream.id}" has no such run to continue. Give its text.')
        past = not state.turn or state.run != run
        return block(turn, run, began=view.seq, past=past, current=run, done=state.done or None)

    def _enter(self, begun: Block) -> Self:
        self._block, self._ended = begun, False
        blocks.enter(begun)
        return self

    def _leave(self) -> None:
        self._ended = True
        blocks.leave(self._begun)

    def _end(self, error: BaseException | None) -> None:
        # If its failure cannot be stored, the run is left to look crashed.
        release = partial(self._worker.release, on_purpose=not error or is_pause(error))
        try:
            if error is not None and not self._begun.past:
                fail(self._stream, error, self._begun.current)
            release()
        except BaseException:
            # Not a `finally`, which Ctrl+C could cut short with the turn still held.
            release()
            raise


def require_model_turn(view: View) -> None:
    """Raise unless the model may be asked now. Inside a run's block, that is for its own run."""
    state, around = view.state, blocks.around(view.journal, view.id)
    if around and (block := around[-1]).is_replaced(view):
        raise block.conflict(view, "the model is not to be called")
    if state.due or state.calls.open:
        due = (view.call(seq) for seq in sorted(state.due) if state.replied)
        require_none_open(view.id, pending([*filter(None, due), *state.unanswered]))
    # The loop was told that the run is not done, and since then a reply has come from elsewhere.
    if around and block.done is False and state.done and state.spoken != block.spoken:
        raise view.conflict(
            f'Another worker has finished run {state.run} of session "{view.id}", so the model '
            "is not to be called. Its reply is in the session.",
            block.began,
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
            return [e.Late(run, failure=ended)]
        finished_by_another = state.spoken > written and state.status == "completed"
        return [] if finished_by_another or not state.turn else [ended]

    if not is_pause(error):
        # Whatever stops the failure being recorded must not hide the failure itself.
        with suppress(KernelError):
            stream.transact(decide)


def failure(policy: Policy, error: BaseException, *, overrules: bool = True) -> e.Failure:
    text, kind, trace = describe_error(error)
    room = policy.max_event_bytes // 16
    return e.Failure(text[:room], kind, trace[-room:], overrules)


def is_pause(error: BaseException) -> bool:
    """Whether it only says that the run has to wait, and so is no failure."""
    if isinstance(error, BaseExceptionGroup):
        return error.split(_PAUSES)[1] is None
    return isinstance(error, _PAUSES)


def _run_with(stream: Stream, key: str) -> tuple[int, int]:
    """The seq of the user turn that has this key, and its run's number. Zeros if there is none."""
    if not (batch := _keyed(stream, key)):
        return 0, 0
    for record in batch:
        match record.event:
            case UserTurn():
                return record.seq, record.run
            case e.State("kernel", kind, {"seq": int(seq)}) if kind == LOST_KEY:
                return seq, _run_after(stream, seq)
    if lost := [record.seq for record in batch if type(record.event) is e.Damaged]:
        return lost[0], _run_after(stream, lost[0])
    raise InvalidInput(
        f'The key {key!r} belongs to event {batch[-1].seq} of session "{stream.id}", which is no '
        "user turn. Give the run a key of its own."
    )


def _run_after(stream: Stream, lost: int) -> int:
    """The number of the run whose user turn is lost, from the next event. -1 if there is none."""
    following = next(undamaged(stream.read(lost)), None)
    return following.run - (tag_of(following.event) == "user") if following else -1


def append_once(
    stream: Stream, events: Sequence[Event], key: str, expect: int | None, at: datetime | None
) -> list[Record]:
    """Append under a key. A retry gives the first records, and other content is refused."""
    _require_not_erased(stream, key)
    records = stream.append(*events, key=key, expect=expect, at=at)
    if events and [record.event for record in records] != list(events):
        _require_same(stream, key, [record.event for record in _keyed(stream, key)], events)
    return records


def _keyed(stream: Stream, key: str) -> list[Record]:
    """What is stored under the key, damaged records too. Raises if that has been erased."""
    if found := stream.store.keyed(stream.id, key):
        last, size = found
        return list(stream.read(last - size, last))
    _require_not_erased(stream, key)
    return []


def _require_not_erased(stream: Stream, key: str) -> None:
    view = stream.now()
    if key_digest(stream.id, key) in erased_keys(view):
        raise view.conflict(
            f'What was stored under the key {key!r} in session "{stream.id}" has been erased, and '
            "is not done again. If this is a new request, give it a new key."
        )


def erased_keys(view: View) -> set[str]:
    """The digests of the session's erased keys. A new erasure empties what `keep` holds."""

    def read() -> set[str]:
        events = (record.event for record in view.read(topic="erasure"))
        return {key for event in events if isinstance(event, e.Erasure) for key in event.keys}

    return view.keep("erased keys", None, read)


def key_digest(session: str, key: str) -> str:
    """What an erasure keeps of a key."""
    return sha256(f"{session}\0{key}".encode()).hexdigest()[:16]


def _require_same(
    stream: Stream, key: str, stored: Sequence[Event], given: Sequence[Event]
) -> None:
    """Raise if a key is used again for other content. What cannot be read is not compared."""
    if any(map(_is_unreadable, stored)):
        return
    first, again = list(map(_content, stored)), [_content(one) for one, _ in stream.encode(given)]
    # The first may have come through a log that was opened with another `redact`.
    if first != again and list(map(masked, first)) != again and first != list(map(masked, again)):
        raise InvalidInput(
            f'The key {key!r} is already used in session "{stream.id}", for other content, so '
            "nothing was written. Give each request a key of its own."
        )


def _is_unreadable(event: Event) -> bool:
    lost = isinstance(event, e.State) and (event.framework, event.kind) == ("kernel", LOST_KEY)
    return lost or type(event) in (e.Damaged, e.Erased)


def _content(event: Event) -> Event:
    """An event, less what may differ between two tries at the same thing."""
    match event:
        case UserTurn():
            return UserTurn(event.text, media=event.media)
        case Reply():
            return replace(event, duration=None, first_token=None)
        case e.ToolResult():
            return replace(event, call=None, duration=None)
    return event


def score(
    stream: Stream, name: str, value: float | str, run: int | None, comment: str | None
) -> Record:
    value = check_score(name, value)
    if run is not None:
        check_count("run", run, least=1)
    if not isinstance(comment, str | None):
        raise InvalidInput(f"A comment must be a str, not {comment!r}.")

    def decide(view: View) -> list[e.Score]:
        number = run or (view.head.run if view.head else 0)
        if not 0 < number <= runs_begun(stream.store, stream.id, view.seq):
            which = f"run {run}" if run else "current run"
            raise NotFound(
                f'Session "{stream.id}" has no {which} to score. `kernel runs` lists its runs.'
            )
        return [e.Score(name, value, number, comment)]

    return stream.transact(decide)[0]
