"""From records to rows of runs, calls and failures: the definition of what the reports count.

A run's status and its open calls are not worked out here. They come from the kernel's own fold.
"""

import json
from collections.abc import Callable, Iterator
from hashlib import blake2b
from itertools import islice
from typing import Any, TypeAlias

import msgspec
from msgspec.structs import replace
from sqlalchemy import Connection
from sqlalchemy.exc import InvalidRequestError

from kernel import events as e
from kernel.events import Record, tag_of
from kernel.folds import (
    SessionState,
    fails,
    fold,
    is_from_a_file,
    is_rewritten,
    meaning,
    restated_run,
    state_after,
)
from kernel.inputs import MAX_NAME, MAX_SCORE, RESERVED
from kernel.journal import Journal, Stream, View
from kernel.receipts_v1 import as_meant
from kernel.redaction import redact, redact_record
from kernel.runs import CRASHED

from ..stored import Stored, escape
from . import tables
from .filters import Kind
from .patterns import message, pattern, result_message
from .replies import Meter, checksum
from .tables import Batch, Call, Fault, Place, Run, Tally, fault, label_lines, micros

ErrorRule: TypeAlias = Callable[[e.ToolResult], object]

CRASH = "its worker died before the run had ended"
# Records held at a time: enough to load their sessions in one query, few in case they are large.
_CHUNK = 128
_LOOP = 3
# What stops a handler when its client goes away: in asyncio, in a generator that streams the
# answer, and in web frameworks.
_HANG_UPS = {
    *("CancelledError", "GeneratorExit"),
    *("ClientDisconnect", "ClientDisconnected", "WebSocketDisconnect"),
}
# Written about a conversation, perhaps long after it, so they do not show that it is active.
_AFTERWARDS = {"erasure", "score", "import", "child", "parent"}
_NEVER = -(2**62)
_ERASED = "(erased)"
# An erased event still counts as what it was.
_STAND_INS = {
    "reply": e.Reply(""),
    "late": e.Late(0),
    "summary": e.Summary("", 0),
    "tool_call": e.ToolCall(_ERASED, {}),
    "tool_result": e.ToolResult(),
    "failure": e.Failure(_ERASED),
    "import": e.Import(_ERASED, _ERASED),
    "fork": e.Fork(_ERASED, 0),
}
_sorted_json = msgspec.json.Encoder(order="sorted").encode


def apply(
    journal: Journal,
    connection: Connection,
    records: Iterator[Record],
    is_error: ErrorRule | None = None,
) -> None:
    counter = _Counter(batch := Batch(journal, connection), is_error)
    while chunk := list(islice(records, _CHUNK)):
        firsts = {record.session: record.seq for record in reversed(chunk)}
        batch.load(session for session, seq in firsts.items() if seq > 1)
        for record in chunk:
            if not record.session.startswith(RESERVED):
                counter.add(record)
    batch.save()
    counter.meter.save(connection)


# Tallies hold the kernel's `SessionState`, so raise the version when that changes too.
REPORTS = Stored(
    "reports",
    10,
    tables.reset,
    apply,
    damage=(ValueError, TypeError, LookupError, OverflowError, InvalidRequestError),
)


class _Counter:
    """Counts records into a batch."""

    # The record that is being counted, its time, and the tally of its session.
    record: Record
    at: int
    tally: Tally

    def __init__(self, batch: Batch, is_error: ErrorRule | None) -> None:
        self.batch, self.is_error, self.meter = batch, is_error, Meter(batch.journal)
        # For each session that has gone back to an earlier run, what was read of it then.
        self.views: dict[str, View] = {}

    def add(self, record: Record) -> None:
        at, tag, event = micros(record.at), tag_of(record.event), record.event
        if (tally := self.batch.tallies.get(record.session)) is None:
            no_run = Run(at, record.position, record.session, 0, 0, at)
            tally = self.batch.tallies[record.session] = Tally(no_run, at, _NEVER)
        self.record, self.at, self.tally = record, at, tally
        self.batch.events += 1
        tally.events += 1
        if at > tally.last_at and tag not in _AFTERWARDS:
            tally.last_at = at
        if at < tally.first_at:
            tally.first_at = at
        if tally.erased is not False and tag in ("user", "reply", "tool_call"):
            tally.erased = type(event) is e.Erased
        if type(event) is e.Erased:
            event = _STAND_INS.get(tag, event)
        if getattr(event, "wire", None) and type(first_in := restated_run(event)) is int:
            self._restate(first_in)
            return
        # A run begins with its number and not with its user turn, which damage may have taken.
        if record.run != tally.number and type(event) not in (e.Retraction, e.Fork):
            if record.run > tally.highest:
                self._begin_run()
            else:
                self._go_back(past_lost_undo=True)
        # A claim bears on whether its call may run again, and never on a run's status.
        if tag != "tool_started":
            tally.state = state_after(tally.state, record)
        if (state := tally.state).stepped == record.seq:
            run = tally.run
            run.status, run.answer = state.status, state.answer
            changed_nothing = tag == "failure" and run.status != "failed"
            if tag != "decision" and not changed_nothing:
                run.last_at = at
        if count := _COUNTERS.get(type(event)):
            count(self, event)
        tally.previous_at = at

    def _begin_run(self) -> None:
        record, tally, at = self.record, self.tally, self.at
        if tally.waiting:
            self._leave()
        tally.run = run = Run(at, record.position, record.session, record.run, record.seq, at)
        self.batch.runs[record.session, record.run] = run
        tally.number = tally.highest = record.run
        tally.runs += 1
        tally.asked, tally.reply, tally.repeats = None, (0, 0), {}
        if type(turn := record.event) is e.UserTurn:
            tally.asked, run.tags = checksum(turn.text), label_lines(turn.tags) if turn.tags else ""
        else:
            tally.state = SessionState(record.seq, record.run)

    def reply(self, reply: e.Reply) -> None:
        if as_meant(reply) is not reply:
            return
        tally, run = self.tally, self.tally.run
        tally.reply = self.at, self.record.position
        tally.model = escape(reply.model) if reply.model else None
        if why := meaning(reply.stop).fault:
            run.client_left = 0
            kind: Kind = "run_failed" if run.status == "failed" else "cut_off"
            self._report(fault(self._here(run), kind, None, why))
        self.meter.add(self.record, self.at, tally, run, reply)

    def summary(self, summary: e.Summary) -> None:
        self.meter.add(self.record, self.at, self.tally, self.tally.run, summary.reply)

    def call(self, call: e.ToolCall) -> None:
        record, tally, run = self.record, self.tally, self.tally.run
        row, repeats = self._follow_call(record, call)
        self.batch.calls[record.position] = row
        run.tool_calls += 1
        if not call.direct:
            (row.reply_at, row.reply), row.model = tally.reply, tally.model
        is_erased = call is not record.event
        if run.run and not is_erased and repeats == _LOOP:
            why = "called three times in a run with the same arguments"
            self._report(fault(row, "loop", row.tool, why))

    def result(self, result: e.ToolResult) -> None:
        if result.late:
            return
        tally, seq = self.tally, e.call_of(self.record.event) or 0
        tally.tended.discard(seq)
        call = self._answer(seq)
        if call and result.duration is not None and seq > tally.base:
            self._time(call, result.duration)
        if (tool := call.tool if call else self._tool_of_stray(seq, result)) is None:
            return
        if self.is_error is None:
            failed: object = result.failed
        else:
            failed = result is self.record.event and self.is_error(replace(result, name=tool))
        if failed:
            tally.run.tool_errors += 1
            here, line = self._here(tally.run), result_message(result)
            self._report(fault(here, "tool_error", tool, pattern(line), line, result.origin))

    def _tool_of_stray(self, seq: int, result: e.ToolResult) -> str | None:
        """The tool of a result that no call waits for. None if it is a call's second result."""
        found = self._stream().record(seq) if 0 < seq < 2**63 else None
        call = found.event if found and tag_of(found.event) == "tool_call" else None
        if call is not None and self.tally.base < seq <= self.record.seq:
            return None
        return escape(getattr(call, "name", result.name or "(unknown)"))

    def _time(self, call: Call, duration: float) -> None:
        if run := self.batch.run(call.session, call.run):
            run.tool_time = (run.tool_time or 0) + duration
        if row := self.batch.calls.get(call.position):
            row.duration = duration
        else:
            self.batch.durations.append((call.at, call.position, duration))

    def failure(self, failure: e.Failure) -> None:
        if self.tally.run.status == "failed":
            self._leave()
            self._fail(self.tally.run, failure)

    def late(self, late: e.Late) -> None:
        # An imported branch may have been abandoned before the first run.
        run = self.batch.run(self.record.session, late.run) if late.run else self.tally.run
        if run is None:
            return
        self.meter.add(self.record, self.at, self.tally, run, late.reply)
        if late.failure and fails(run.status, late.failure):
            run.status, run.answer = "failed", 0
            self._fail(run, late.failure)

    def _fail(self, run: Run, failure: e.Failure) -> None:
        run.client_left = int((failure.error_type or "").rpartition(".")[2] in _HANG_UPS)
        kind: Kind = "hung_up" if run.client_left else "run_failed"
        kind = "limit_exceeded" if failure.error_type == "LimitExceeded" else kind
        line = message(failure.error, failure.error_type)
        self._report(fault(self._here(run), kind, None, pattern(line), line))

    def crash(self, state: e.State) -> None:
        if state == CRASHED:
            # The worker died after the event before this one, however much later that was noticed.
            place = replace(self._here(self.tally.run), at=self.tally.previous_at)
            self._report(fault(place, "crashed", None, CRASH))

    def claim_or_decision(self, event: e.ToolStarted | e.Decision) -> None:
        tally, seq = self.tally, e.call_of(event) or 0
        if seq in tally.waiting or seq in tally.left:
            tally.tended.add(seq)

    def end_of_import(self, made: e.Import) -> None:
        if not is_from_a_file(made):
            self.tally.tended.update(self.tally.waiting)
        self._leave()

    def score(self, score: e.Score) -> None:
        if not 0 < score.run <= self.tally.highest:
            return
        run = self.batch.run(self.record.session, score.run)
        is_only_shared = run is not None and run.shared and run.last_at == run.at
        if run is None or is_only_shared:
            # It is counted elsewhere: in the session that was forked, or under its first number.
            earlier = self._stream().read(upto=self.record.seq, backward=True)
            turns = (r for r in earlier if r.run == score.run and tag_of(r.event) == "user")
            if turn := next(turns, None):
                run = self.batch.run(turn.session, restated_run(turn.event) or turn.run)
        if run is None:
            return
        if not isinstance(value := score.value, str):
            value = int(value) if value % 1 == 0 else value
            value = value if abs(value) <= MAX_SCORE else str(score.value).removesuffix(".0")
        scores = tables.labels_in(run.scores) | {score.name[:MAX_NAME]: value}
        run.scores = label_lines(dict(sorted(scores.items())))

    # A fork, an undo and a restated event return to an earlier run. They count nothing, since all
    # of that was counted when it first happened.

    def fork(self, fork: e.Fork) -> None:
        # It is not the first record when a fork is reported alone, with the shared past as its own.
        if self.tally.events == 1:
            self.tally.base, self.tally.highest = self.record.seq - 1, self.record.run
            self._go_back()

    def retraction(self, undo: e.Retraction) -> None:
        if undo.scope is not None:
            return
        record, tally, gone = self.record, self.tally, range(undo.first, undo.last + 1)
        tally.tended = {seq for seq in tally.tended if seq not in gone}
        if undo.rewrite:
            # The run goes on, even if its own turn has left the history.
            tally.number, tally.repeats, state = record.run, {}, tally.state
            state.due = frozenset(seq for seq in state.due if seq not in gone)
            state.calls.open = {s: call for s, call in state.calls.open.items() if s not in gone}
            tally.waiting = {seq: call for seq, call in tally.waiting.items() if seq not in gone}
        else:
            first, last = (min(max(seq, 0), record.seq) for seq in (undo.first, undo.last))
            self.batch.undone.append({"of": record.session, "first": first, "last": last})
            self._go_back()

    def _go_back(self, past_lost_undo: bool = False) -> None:
        """Go on from the run that is current at this record, as the log shows it to stand."""
        record, tally, seen = self.record, self.tally, self.views.get(self.record.session)
        view = seen.moved_to(record.seq) if seen else self._stream().at(record.seq)
        self.views[record.session] = view
        turns = (r for r in view.backward() if tag_of(r.event) == "user" and r.run <= record.run)
        turn = next(map(redact_record, turns), None)
        if record.run != tally.number:
            self._enter((turn and restated_run(turn.event)) or record.run, turn)
        steps = view.history(turn.seq - 1 if turn else 0, nested=True)
        if past_lost_undo:
            # Only the run numbers still tell of an undo that is erased or damaged.
            steps = [step for step in steps if step.run == record.run and step.seq < record.seq]
        tally.state, tally.waiting, tally.repeats = fold(steps), {}, {}
        tally.run.status, tally.run.answer = tally.state.status, tally.state.answer
        for step in steps:
            if isinstance(step.event, e.ToolCall):
                self._follow_call(step, redact(step.event))

    def _restate(self, first_in: int) -> None:
        """Follow an event that was first recorded in run `first_in`, was retracted, and is back."""
        record, tally = self.record, self.tally
        tally.state = state = state_after(tally.state, record)
        match record.event:
            case e.UserTurn():
                self._enter(first_in, record)
                tally.run.seq, tally.run.undone, tally.repeats = record.seq, 0, {}
            case e.ToolCall() as call:
                same = first_in, escape(call.name)
                self._answer(next((s for s, c in tally.left.items() if (c.run, c.tool) == same), 0))
                self._follow_call(record, call)
            case e.ToolResult(call=int(seq)):
                self._answer(seq)
        if state.stepped == record.seq and not is_rewritten(record.event):
            tally.run.status, tally.run.answer = state.status, state.answer

    def _enter(self, number: int, turn: Record | None) -> None:
        """Make an earlier run the current one. If a parent began it, it gets a shared row."""
        record, tally, at = self.record, self.tally, self.at
        self._leave()
        if (run := self.batch.run(record.session, number)) is None:
            tags = label_lines(getattr(turn and turn.event, "tags", None) or {})
            seq = turn.seq if turn else 0
            run = Run(at, record.position, record.session, number, seq, at, tags, shared=1)
        if number:
            self.batch.runs[record.session, number] = run
        tally.run, tally.number = run, record.run
        tally.highest = max(tally.highest, record.run, number)

    def _follow_call(self, record: Record, call: e.ToolCall) -> tuple[Call, int]:
        """A call's row, and how often the run has now made it. It waits if it has no result."""
        tally, seq, at = self.tally, record.seq, micros(record.at)
        row = Call(at, record.position, record.session, tally.run.run, seq, escape(call.name))
        if seq in tally.state.calls.open and seq not in tally.left:
            tally.waiting[seq] = row
        try:
            text = _sorted_json((call.name, call.arguments))
        except UnicodeEncodeError:
            text = json.dumps((call.name, call.arguments), sort_keys=True).encode()
        digest = blake2b(text, digest_size=8).digest()
        repeats = tally.repeats[digest] = tally.repeats.get(digest, 0) + 1
        return row, repeats

    def _leave(self) -> None:
        """The run has been left, so the calls that still wait are unanswered."""
        tally, why = self.tally, "the run was left before the call had a result"
        for seq, call in tally.waiting.items():
            tally.left[seq] = call
            if seq > tally.base:
                self._report(fault(call, "unanswered_call", call.tool, why))
        tally.waiting.clear()

    def _answer(self, seq: int) -> Call | None:
        """The call at `seq`, if it had no result. If it had been left, that no longer counts."""
        if call := self.tally.waiting.pop(seq, None):
            return call
        if (call := self.tally.left.pop(seq, None)) and seq > self.tally.base:
            key: tuple[int, int, Kind] = call.at, call.position, "unanswered_call"
            if not self.batch.faults.pop(key, None):
                self.batch.withdrawn.append(key)
        return call

    def _here(self, run: Run) -> Place:
        return Place(self.at, self.record.position, self.record.session, run.run, self.record.seq)

    def _report(self, found: Fault) -> None:
        self.batch.faults[found.at, found.position, found.kind] = found

    def _stream(self) -> Stream:
        return Stream(self.batch.journal, self.record.session)


_COUNTERS: dict[type[e.Event], Callable[[_Counter, Any], None]] = {
    e.Reply: _Counter.reply,
    e.Summary: _Counter.summary,
    e.ToolCall: _Counter.call,
    e.ToolResult: _Counter.result,
    e.Failure: _Counter.failure,
    e.Late: _Counter.late,
    e.State: _Counter.crash,
    e.ToolStarted: _Counter.claim_or_decision,
    e.Decision: _Counter.claim_or_decision,
    e.Import: _Counter.end_of_import,
    e.Score: _Counter.score,
    e.Fork: _Counter.fork,
    e.Retraction: _Counter.retraction,
}
