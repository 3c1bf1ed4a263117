"""`Session.call`: calls that the program makes itself, under the same rules as the model's."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from . import appending, attempts, claims
from .attempts import Attempt, Outcome, Tool
from .calls import PendingCall, may_run, open_calls, require_none_open, uncertain_error
from .errors import InvalidInput, ToolFailed
from .events import Record, ToolCall, ToolResult, ToolStarted
from .values import plain
from .view import current_run, standing

if TYPE_CHECKING:
    from .session import Session


def call(chat: "Session", function: Tool, arguments: Mapping[str, Any] | None) -> Any:
    if not callable(function) or not isinstance(arguments, Mapping | None):
        raise InvalidInput("call takes a function and a dict of its keyword arguments.")
    given = dict(arguments or {})
    if attempts.is_async(function):
        return _acall(chat, function, given)
    with ExitStack() as marks:
        step = _begin(chat, function, given, marks)
        return _value(attempts.run(step, function, given) if isinstance(step, Attempt) else step)


async def _acall(chat: "Session", function: Tool, given: dict[str, Any]) -> Any:
    import asyncio

    with ExitStack() as marks:
        step = await asyncio.to_thread(_begin, chat, function, given, marks)
        if isinstance(step, Attempt):
            step = await attempts.arun(step, function, given)
        return _value(step)


def made_directly(records: list[Record], parent: int | None) -> list[int]:
    """The seqs of the calls that `call` made at one level, which a resumed program makes again."""
    return [
        record.seq
        for record in records
        if isinstance(record.event, ToolCall)
        and record.event.direct
        and record.event.parent == parent
    ]


def _value(outcome: Outcome) -> Any:
    if outcome.error is not None:
        raise outcome.error
    return outcome.value


def _begin(
    chat: "Session", function: Tool, given: dict[str, Any], marks: ExitStack
) -> Attempt | Outcome:
    outer = attempts.current.get()
    if outer and (outer.chat.id, outer.chat.log._store.name) != (chat.id, chat.log._store.name):
        outer = None
    name = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
    wanted = ToolCall(
        name, plain(given, lenient=True), direct=True, parent=outer.seq if outer else None
    )
    ((stored, _),) = appending.encode(chat, [wanted])
    assert isinstance(stored, ToolCall)
    key = claims.new_key()
    earlier: list[int] = []

    def decide(last: int) -> list[ToolCall | ToolStarted]:
        earlier[:] = _same_call(chat, stored, outer)
        return [] if earlier else [stored, ToolStarted(last + 1, key)]

    if records := chat._transact(decide, sync=True):
        seq = records[0].seq
        chat._made.add(seq)
        marks.callback(chat._made.discard, seq)
        if attempts.is_repeatable(function):
            marks.enter_context(chat.log._store.running(chat.id, seq))
        return Attempt(chat, seq, name, key, [])
    step = _take_up(chat, function, earlier[0], marks)
    replay = (outer.replay if outer else chat._replay) or []
    if earlier[0] in replay:
        replay.remove(earlier[0])
    return step


def _same_call(chat: "Session", wanted: ToolCall, outer: Attempt | None) -> list[int]:
    """Recorded calls that this one repeats: open ones, and those from before a resume."""
    if outer is None:
        replay = chat._replay
        records = standing(chat, replay[0] - 1) if replay else current_run(chat)
    else:
        records = standing(chat, outer.seq, nested=True)
        if outer.replay is None:
            outer.replay = made_directly(records, outer.seq)
        replay = outer.replay
    unanswered = {call.seq for call in open_calls(records)} - chat._made
    return [
        record.seq
        for record in records
        if isinstance(made := record.event, ToolCall)
        and (record.seq in unanswered or record.seq in replay)
        and (made.name, made.arguments or {}, made.parent)
        == (wanted.name, wanted.arguments, wanted.parent)
    ]


def _take_up(chat: "Session", function: Tool, seq: int, marks: ExitStack) -> Attempt | Outcome:
    repeatable = attempts.is_repeatable(function) and marks.enter_context(
        chat.log._store.running(chat.id, seq)
    )
    while True:
        records = standing(chat, seq - 1, nested=True)
        call = next((call for call in open_calls(records) if call.seq == seq), None)
        if call is None:
            return _recorded(chat, records, seq)
        _require_runnable(chat, call, records, repeatable)
        if key := claims.claim(chat, call):
            return Attempt(chat, seq, call.name, key)


def _require_runnable(
    chat: "Session", call: PendingCall, records: list[Record], repeatable: bool
) -> None:
    if not may_run(call, repeatable):
        raise uncertain_error(chat, [call])
    if call.held:
        require_none_open(chat, records)


def _recorded(chat: "Session", records: list[Record], seq: int) -> Outcome:
    text = "its result is no longer in the log"
    for record in records:
        if isinstance(record.event, ToolResult) and record.event.call == seq:
            if record.event.error is None:
                return Outcome(record, record.event.output)
            text = record.event.error
    failure = ToolFailed(
        f'The call at event {seq} of session "{chat.id}" has already ended: {text}',
        session=chat.id,
        seq=seq,
    )
    return Outcome(records[0], error=failure)
