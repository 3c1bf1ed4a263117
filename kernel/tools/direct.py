"""`Session.call`: calls that the program makes itself, under the same rules as the model's."""

import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from ..errors import InvalidInput, ToolFailed, UncertainCall
from ..events import (
    Damaged,
    Doubt,
    Erased,
    PendingCall,
    Record,
    ToolCall,
    ToolResult,
    ToolStarted,
    call_of,
    tag_of,
)
from ..folds.calls import calls_in
from ..journal import blocks
from ..journal.blocks import Block, Taken
from ..journal.stream import Stream
from ..journal.view import View
from ..values import plain
from . import attempts, claims, guard
from .attempts import Attempt, Outcome, Tool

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
    return step.give()


async def _acall(stream: Stream, function: Tool, given: dict[str, Any]) -> Any:
    with ExitStack() as marks:
        step = await attempts.to_its_end(_begin, stream, function, given, marks)
        if isinstance(step, Attempt):
            step = await attempts.arun(step, function, given)
    return step.give()


def _begin(
    stream: Stream, function: Tool, given: dict[str, Any], marks: ExitStack
) -> Attempt | Outcome:
    outer = attempts.running_in(stream)
    run = None if outer else blocks.find(stream.journal, stream.id)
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
            if run:
                run.claimed.discard(seq)
        elif run:
            run.finished.add(seq)

    def decide(view: View) -> list[ToolCall | ToolStarted]:
        nonlocal seq
        for earlier in _like_calls(view, stored, outer, run, taken):
            if taken.setdefault(earlier, key) is key:
                seq = earlier
                return []
        if run and (run.past or run.is_replaced(view)):
            raise run.conflict(view, f"{name} was not called")
        if not attempts.is_repeatable(function):
            _require_none_lost(view, stored, outer, run, taken)
        # Between a reply and asking whether the run is done, a loop may still act on that reply.
        acting = run and run.spoken == view.state.spoken and not run.done
        afterwards = view.state.done and not (outer or acting)
        return [replace(stored, afterwards=afterwards), ToolStarted(view.seq + 1, key)]

    marks.push(forget)
    if not (records := stream.transact(decide, sync=True)):
        return _take_up(stream, function, seq, marks)
    seq = records[0].seq
    taken[seq] = key
    if attempts.is_repeatable(function):
        guard.alone_with(stream, seq, marks)
    return Attempt(stream, seq, name, key)


def _candidates(view: View, outer: Attempt | None, run: Block | None) -> list[Record]:
    if outer:
        return view.history(outer.seq, nested=True)
    return view.history(max(run.searched, run.turn - 1)) if run else view.current_run()


def _is_lost(record: Record) -> bool:
    """Whether it was, or may have been, a call that can no longer be read."""
    event = record.event
    return type(event) is Damaged or (type(event) is Erased and event.tag == "tool_call")


def _require_none_lost(
    view: View, wanted: ToolCall, outer: Attempt | None, run: Block | None, taken: Taken
) -> None:
    """An erased or damaged call of an earlier try may be the very one that is wanted now."""
    records = _candidates(view, outer, run)
    if not (lost := [r for r in records if _is_lost(r) and r.seq not in taken]):
        return
    unanswered = calls_in(records)
    names = {r.event.call: r.event.name for r in records if type(r.event) is ToolResult}
    for record in lost:
        if erased := type(record.event) is Erased:
            call = unanswered.get(record.seq)
            # Outside a run's block, only a call with no result is ever taken up again.
            may_have_run = call.doubt if call else outer or run
            same = call_of(record.event) == wanted.parent
            if not (may_have_run and same and names.get(record.seq) in (None, wanted.name)):
                continue
        elif not (outer or run) or (run and _is_only_the_turn(record, run, records)):
            continue
        reason: Doubt = "erased" if erased else "damaged"
        doubted = PendingCall(view.id, record.seq, wanted.name, {}, uncertain=True, reason=reason)
        raise UncertainCall(
            f'Event {record.seq} of session "{view.id}" is {reason}, and may have been this call '
            f"to {wanted.name}. Find out whether it ran. If it did not, call it in a new run.",
            session=view.id,
            calls=[doubted],
        )


def _is_only_the_turn(damage: Record, run: Block, records: list[Record]) -> bool:
    return damage.seq == run.turn and any(record.seq == run.turn + 1 for record in records)


def _like_calls(
    view: View, wanted: ToolCall, outer: Attempt | None, run: Block | None, taken: Taken
) -> Iterator[int]:
    """The seqs of the recorded calls that this one may repeat, whichever worker made them."""
    records = _candidates(view, outer, run)
    over = run and (run.past or run.is_replaced(view))
    unanswered = calls_in(records)
    keys = {r.event.call: r.event.idempotency_key for r in records if type(r.event) is ToolStarted}
    arguments = comparable(wanted.arguments)
    matchable = [
        (record, made)
        for record in records
        if isinstance(made := record.event, ToolCall)
        and (record.seq in unanswered or (made.direct and (outer or run)))
    ]
    if run and (others := keys.keys() - run.claimed - unanswered.keys()):
        matchable += _run_by_others(view, run, records, others)
    if run and records:
        # So that a long run is not read again for each of its calls.
        ahead = [record.seq for record, _ in matchable] + [r.seq for r in records if _is_lost(r)]
        run.searched = min({*ahead} - run.finished, default=records[-1].seq + 1) - 1
    for record, made in matchable:
        if (
            record.seq not in taken
            and keys.get(record.seq) not in taken
            and not (run and over and record.run != run.current)
            and (made.name, made.parent) == (wanted.name, wanted.parent)
            and comparable(made.arguments or {}) == arguments
        ):
            yield record.seq


def _run_by_others(
    view: View, run: Block, records: list[Record], seqs: set[int]
) -> Iterator[tuple[Record, ToolCall]]:
    """Of these answered calls, those of the model that the program may still take for open.

    They are in the model's last reply, or got their result after this block began.
    """
    results = (r for r in records if r.seq > run.began and tag_of(r.event) == "tool_result")
    just_ended = {call_of(record.event) for record in results}
    for record in records:
        asked = record.seq in seqs and (record.seq > view.state.spoken or record.seq in just_ended)
        if asked and isinstance(made := record.event, ToolCall) and not made.direct:
            yield record, made


def comparable(value: object) -> object:
    """Without the addresses in the `repr` of objects, which change from process to process."""
    if isinstance(value, dict):
        return {name: comparable(item) for name, item in value.items()}
    if isinstance(value, list):
        return [comparable(item) for item in value]
    return _ADDRESS.sub("", value) if isinstance(value, str) else value


def _take_up(stream: Stream, function: Tool, seq: int, marks: ExitStack) -> Attempt | Outcome:
    """Run a call that was recorded before, or give the outcome that it has."""
    admitted = guard.admit(stream, seq, guard.Terms(attempts.is_repeatable(function)), marks)
    return admitted if isinstance(admitted, Attempt) else recorded(stream, seq, admitted)


def recorded(stream: Stream, seq: int, record: Record) -> Outcome:
    """The outcome of the call at `seq`, whose result is `record`."""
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
