"""`Session.call`: calls that the program makes itself, under the same rules as the model's."""

import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any
from weakref import WeakKeyDictionary

from ..errors import Conflict, InvalidInput, ToolFailed
from ..events import Record, ToolCall, ToolResult, ToolStarted
from ..folds.calls import calls_in
from ..journal.stream import Stream
from ..journal.view import View
from ..values import plain
from . import attempts, blocks, claims, guard
from .attempts import Attempt, Outcome, Tool
from .blocks import Block, Taken

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+(?=>)")
# Outside any run, only the calls in flight are remembered.
_in_flight: WeakKeyDictionary[Stream, Taken] = WeakKeyDictionary()


def call(stream: Stream, function: Tool, arguments: Mapping[str, Any] | None) -> Any:
    if not callable(function) or not isinstance(arguments, Mapping | None):
        raise InvalidInput("call takes a function and a dict of its keyword arguments.")
    given = dict(arguments or {})
    if not all(isinstance(name, str) for name in given):
        raise InvalidInput("The keys of the arguments are names, so each must be a str.")
    if attempts.is_async(function):
        return _acall(stream, function, given)
    with ExitStack() as marks:
        step = _begin(stream, function, given, marks)
        if isinstance(step, Attempt):
            step = attempts.run(step, function, given)
    return _value(step)


async def _acall(stream: Stream, function: Tool, given: dict[str, Any]) -> Any:
    with ExitStack() as marks:
        step = await attempts.to_its_end(_begin, stream, function, given, marks)
        if isinstance(step, Attempt):
            step = await attempts.arun(step, function, given)
    return _value(step)


def _value(outcome: Outcome) -> Any:
    if outcome.error is not None:
        raise outcome.error
    return outcome.value


def _begin(
    stream: Stream, function: Tool, given: dict[str, Any], marks: ExitStack
) -> Attempt | Outcome:
    outer = attempts.current.get()
    if outer and not blocks.same_session(outer.stream, stream):
        outer = None
    run = None if outer else blocks.find(stream)
    name = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
    wanted = ToolCall(
        name, plain(given, lenient=True), direct=True, parent=outer.seq if outer else None
    )
    ((stored, _),) = stream.encode([wanted])
    assert isinstance(stored, ToolCall)
    key = claims.new_key()
    taken = outer.taken if outer else run.taken if run else _in_flight.setdefault(stream, {})
    # Known by its key before it has a seq, so that a like call made at once is not taken for it.
    taken[key] = key
    seq = 0

    def forget(failure: object, *_: object) -> None:
        """A call that ends with no outcome is paired again when the program retries it."""
        if failure or not (outer or run):
            taken.pop(key, None)
            taken.pop(seq, None)
        elif run:
            run.finished.add(seq)

    def decide(view: View) -> list[ToolCall | ToolStarted]:
        nonlocal seq
        for earlier in _like_calls(view, stored, outer, run, taken):
            if taken.setdefault(earlier, key) is key:
                seq = earlier
                return []
        if run and run.past:
            raise Conflict(
                f'Run {run.run} of session "{stream.id}" was undone or another has begun, so '
                f"{name} was not called. Call it in a new run.",
                session=stream.id,
                expected=run.turn,
                actual=view.seq,
            )
        return [stored, ToolStarted(view.seq + 1, key)]

    marks.push(forget)
    if not (records := stream.transact(decide, sync=True)):
        return _take_up(stream, function, seq, marks)
    seq = records[0].seq
    taken[seq] = key
    if attempts.is_repeatable(function):
        guard.alone_with(stream, seq, marks)
    return Attempt(stream, seq, name, key)


def _like_calls(
    view: View, wanted: ToolCall, outer: Attempt | None, run: Block | None, taken: Taken
) -> Iterator[int]:
    """The seqs of the recorded calls that this one may repeat, whichever worker made them."""
    if outer:
        records = view.history(outer.seq, nested=True)
    elif run:
        records = view.history(max(run.searched, run.turn - 1))
    else:
        records = view.current_run()
    unanswered = calls_in(records)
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
        ahead = (record.seq - 1 for record, _ in matchable if record.seq not in run.finished)
        run.searched = next(ahead, records[-1].seq)
    for record, made in matchable:
        if (
            record.seq not in taken
            and keys.get(record.seq) not in taken
            and not (run and run.past and record.run != run.run)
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


def _take_up(stream: Stream, function: Tool, seq: int, marks: ExitStack) -> Attempt | Outcome:
    """Run a call that was recorded before, or give the outcome that it has."""
    repeatable = attempts.is_repeatable(function) and guard.alone_with(stream, seq, marks)
    admitted = guard.admit(stream, seq, guard.Terms(repeatable))
    return admitted if isinstance(admitted, Attempt) else _recorded(stream, seq, admitted)


def _recorded(stream: Stream, seq: int, record: Record) -> Outcome:
    text = "its result is no longer in the log"
    if isinstance(result := record.event, ToolResult):
        if result.error is None:
            from ..formats.returned import value_of

            return Outcome(record, value_of(result))
        text = result.error
    failure = ToolFailed(
        f'The call at event {seq} of session "{stream.id}" has already ended: {text}',
        session=stream.id,
        seq=seq,
    )
    return Outcome(record, error=failure)
