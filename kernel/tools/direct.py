"""`Session.call`: calls that the program makes itself, under the same rules as the model's."""

import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from .. import appending
from ..errors import Conflict, InvalidInput, ToolFailed
from ..events import Record, ToolCall, ToolResult, ToolStarted
from ..folds.calls import PendingCall, may_run, open_calls, require_none_open, uncertain_error
from ..values import plain
from ..view import current_run, standing
from . import attempts, claims
from . import passes as progress
from .attempts import Attempt, Outcome, Tool
from .passes import Met, Progress

if TYPE_CHECKING:
    from ..session import Session

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+(?=>)")
# Outside any run, only the calls in flight are remembered.
_in_flight: "WeakKeyDictionary[Session, Met]" = WeakKeyDictionary()


def call(chat: "Session", function: Tool, arguments: Mapping[str, Any] | None) -> Any:
    if not callable(function) or not isinstance(arguments, Mapping | None):
        raise InvalidInput("call takes a function and a dict of its keyword arguments.")
    given = dict(arguments or {})
    if not all(isinstance(name, str) for name in given):
        raise InvalidInput("The keys of the arguments are names, so each must be a str.")
    if attempts.is_async(function):
        return _acall(chat, function, given)
    with ExitStack() as marks:
        step = _begin(chat, function, given, marks)
        if isinstance(step, Attempt):
            step = attempts.run(step, function, given)
    return _value(step)


async def _acall(chat: "Session", function: Tool, given: dict[str, Any]) -> Any:
    with ExitStack() as marks:
        step = await attempts.to_its_end(_begin, chat, function, given, marks)
        if isinstance(step, Attempt):
            step = await attempts.arun(step, function, given)
    return _value(step)


def _value(outcome: Outcome) -> Any:
    if outcome.error is not None:
        raise outcome.error
    return outcome.value


def _begin(
    chat: "Session", function: Tool, given: dict[str, Any], marks: ExitStack
) -> Attempt | Outcome:
    outer = attempts.current.get()
    if outer and not progress.same_session(outer.chat, chat):
        outer = None
    run = None if outer else progress.find(chat)
    name = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
    wanted = ToolCall(
        name, plain(given, lenient=True), direct=True, parent=outer.seq if outer else None
    )
    ((stored, _),) = appending.encode(chat, [wanted])
    assert isinstance(stored, ToolCall)
    key = claims.new_key()
    met = outer.met if outer else run.met if run else _in_flight.setdefault(chat, {})
    # Known by its key before it has a seq, so that a like call made at once is not taken for it.
    met[key] = key
    seq = 0

    def forget(failure: object, *_: object) -> None:
        """A call that ends with no outcome is met again when the program retries it."""
        if failure or not (outer or run):
            met.pop(key, None)
            met.pop(seq, None)
        elif run:
            run.over.add(seq)

    def decide(last: int) -> list[ToolCall | ToolStarted]:
        nonlocal seq
        for earlier in _like_calls(chat, stored, outer, run, met):
            if met.setdefault(earlier, key) is key:
                seq = earlier
                return []
        if run and run.left:
            raise Conflict(
                f'Run {run.run} of session "{chat.id}" was undone or another has begun, so '
                f"{name} was not called. Call it in a new run.",
                session=chat.id,
                expected=run.turn,
                actual=last,
            )
        return [stored, ToolStarted(last + 1, key)]

    marks.push(forget)
    if not (records := chat._transact(decide, sync=True)):
        return _take_up(chat, function, seq, marks)
    seq = records[0].seq
    met[seq] = key
    if attempts.is_repeatable(function):
        marks.enter_context(chat.log._store.mark(chat.id, seq))
    return Attempt(chat, seq, name, key)


def _like_calls(
    chat: "Session", wanted: ToolCall, outer: Attempt | None, run: Progress | None, met: Met
) -> Iterator[int]:
    """The seqs of the recorded calls that this one may repeat, whichever worker made them."""
    if outer:
        records = standing(chat, outer.seq, nested=True)
    elif run:
        records = standing(chat, max(run.passed, run.turn - 1))
    else:
        records = current_run(chat)
    unanswered = {call.seq for call in open_calls(records)}
    keys = {r.event.call: r.event.idempotency_key for r in records if type(r.event) is ToolStarted}
    arguments = _comparable(wanted.arguments)
    matchable = [
        (record, made)
        for record in records
        if isinstance(made := record.event, ToolCall)
        and (record.seq in unanswered or (made.direct and (outer or run)))
    ]
    if run and records:
        # So that a long run is not read again for each of its calls.
        ahead = (record.seq - 1 for record, _ in matchable if record.seq not in run.over)
        run.passed = next(ahead, records[-1].seq)
    for record, made in matchable:
        if (
            record.seq not in met
            and keys.get(record.seq) not in met
            and not (run and run.left and record.run != run.run)
            and (made.name, made.parent) == (wanted.name, wanted.parent)
            and _comparable(made.arguments or {}) == arguments
        ):
            yield record.seq


def _comparable(value: object) -> object:
    """Without the addresses in the `repr` of objects, which change from process to process."""
    if isinstance(value, dict):
        return {name: _comparable(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_comparable(item) for item in value]
    return _ADDRESS.sub("", value) if isinstance(value, str) else value


def _take_up(chat: "Session", function: Tool, seq: int, marks: ExitStack) -> Attempt | Outcome:
    repeatable = attempts.is_repeatable(function) and marks.enter_context(
        chat.log._store.mark(chat.id, seq)
    )
    while True:
        # From the event before the call, since damage there puts it in doubt.
        records = standing(chat, max(seq - 2, 0), nested=True)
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
