"""What needs a person, what is running and what has begun to fail, and alerts about it."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta
from hashlib import sha256
from typing import Any

from msgspec import Struct

from kernel.errors import InvalidInput, KernelError, missing_extra
from kernel.events import PendingCall, Record, State, call_of
from kernel.folds import is_from_a_file
from kernel.inputs import RESERVED
from kernel.journal import Stream, origin
from kernel.log import Log, journal_of
from kernel.runs import crash_of, in_session, is_live

from ..reports.failures import FailureGroup, new_or_rising
from ..reports.scope import ReportScope, flagged
from ..reports.tables import Attention

# The keys of this session say what each receiver has been told.
_SENT = f"{RESERVED}alerts"
_MOST_LINES = 20
# A failure is news for a day. If it is still news after that, it has gone on rising.
_QUIET = timedelta(days=1)


class WaitingCall(Struct, frozen=True):
    """The call at `seq`, which has been held or uncertain `since` then."""

    session: str
    seq: int
    name: str
    arguments: dict[str, Any] | str
    idempotency_key: str | None
    since: datetime


class OpenRun(Struct, frozen=True):
    """An unfinished run. It has been running `since` then, or has not moved since it crashed."""

    session: str
    run: int
    since: datetime


class Status(Struct, frozen=True):
    """Each list has the oldest first. `failures` are the last day's that are new or rising."""

    held: list[WaitingCall]
    uncertain: list[WaitingCall]
    crashed: list[OpenRun]
    running: list[OpenRun]
    failures: list[FailureGroup]

    @property
    def needs_a_person(self) -> bool:
        """Whether a call is held or uncertain, or a run has crashed."""
        return bool(self.held or self.uncertain or self.crashed)


def status(log: Log) -> Status:
    """What needs a person, what is running, and what is new. Imported history is left out."""
    journal, found = journal_of(log), Status([], [], [], [], [])
    for id, flags in flagged(journal, Attention.UNFINISHED | Attention.CALLS).items():
        stream = Stream(journal, id)
        for call in in_session(stream) if flags & Attention.CALLS else ():
            if call.held or _is_in_doubt(stream, call):
                (found.held if call.held else found.uncertain).append(_waiting(stream, call))
        if not stream.now().state.awaits_approval and (step := crash_of(stream)):
            found.crashed.append(OpenRun(id, step.run, step.at))
        elif turn := _turn_in_progress(stream):
            found.running.append(OpenRun(id, turn.run, turn.at))
    for calls in (found.held, found.uncertain):
        calls.sort(key=lambda call: call.since)
    for runs in (found.crashed, found.running):
        runs.sort(key=lambda run: run.since)
    # Crashes and open calls are in the lists above, for as long as they need a person.
    news = new_or_rising(ReportScope.of(log, "1d"), but=("crashed", "unanswered_call"))
    found.failures.extend(group for group in news if not _is_imported(log, group))
    return found


def _is_in_doubt(stream: Stream, call: PendingCall) -> bool:
    """Whether a worker of this log may have run it, or has been stopped by one that may have."""
    if call.reason == "imported" and not call.started:
        later = stream.read(call.seq, topic="import")
        # An `Import` that is not from a file marks a call that was open at a recovery.
        return not is_from_a_file(next(later).event)
    return call.uncertain and (call.started or call.reason not in ("unguarded", "forked"))


def _waiting(stream: Stream, call: PendingCall) -> WaitingCall:
    view = stream.now()
    own = (r for r in view.read(call.seq - 1) if call.seq in (r.seq, call_of(r.event)))
    since = max(record.at for record in own)
    return WaitingCall(
        call.session, call.seq, call.name, call.arguments, call.idempotency_key, since
    )


def _turn_in_progress(stream: Stream) -> Record | None:
    view = stream.now()
    is_open = view.state.status == "unfinished" and not origin(view)
    return view.record(view.state.turn) if is_open and is_live(stream) else None


def _is_imported(log: Log, group: FailureGroup) -> bool:
    def was_imported(session: str, seq: int) -> bool:
        later = Stream(journal_of(log), session).read(seq, topic="import")
        return any(is_from_a_file(record.event) for record in later)

    return all(was_imported(example.session, example.seq) for example in group.examples)


class Alerts:
    """Tells each of Apprise's `urls` what is new in the status, with no text of a conversation.

    The URLs hold passwords, so no error or event quotes one.
    """

    def __init__(self, urls: Sequence[str]) -> None:
        try:
            import apprise
        except ImportError:
            raise missing_extra("alerts", "The alert job") from None
        self._receivers = {url: apprise.Apprise() for url in urls}
        for number, (url, receiver) in enumerate(self._receivers.items(), 1):
            if not receiver.add(url):
                raise InvalidInput(
                    f"Apprise cannot read URL {number}. Give one such as slack://..."
                )

    def send(self, log: Log) -> int:
        """Gives how many items went out. What a receiver did not take is sent again next time."""
        sent, failed, lines = Stream(journal_of(log), _SENT), [], dict(_lines(status(log)))
        told: set[str] = set()
        for number, (url, receiver) in enumerate(self._receivers.items(), 1):
            keys = {item: key for item in lines if (key := _key_if_new(sent, url, item))}
            if not keys:
                continue
            title = f"{len(keys):,} new in kernel status"
            if receiver.notify(_body([lines[item] for item in keys]), title):
                for key in keys.values():
                    sent.append(State("kernel", "alerted"), key=key)
                told |= keys.keys()
            else:
                failed.append(f"{number} ({url.partition(':')[0]})")
        if failed:
            raise KernelError(f"Receiver {', '.join(failed)} took no alert, and gets it next time.")
        return len(told)


def _lines(found: Status) -> Iterator[tuple[str, str]]:
    """Each item's name, which is the same every time, and its line."""
    for call in found.held:
        where = f"{call.name}, event {call.seq} of {call.session}"
        yield f"held {call.seq} {call.session}", f"Waits for approval: {where}"
    for call in found.uncertain:
        where = f"{call.name}, event {call.seq} of {call.session}"
        yield f"uncertain {call.since} {call.seq} {call.session}", f"May have run: {where}"
    for run in found.crashed:
        yield f"crashed {run.run} {run.session}", f"Crashed: run {run.run} of {run.session}"
    for group in found.failures:
        what = " in ".join(filter(None, [group.kind.replace("_", " "), group.tool]))
        line = f"{'New' if group.new else 'Rising'} failure: {what}, {group.count:,} in a day"
        yield f"failure {group.kind} {group.tool} {group.first_seen}", line


def _key_if_new(sent: Stream, url: str, item: str) -> str | None:
    """The key under which to note that this receiver has the item. None if it has already."""
    name = sha256(f"{url}\0{item}".encode()).hexdigest()[:32]
    _, told = next(sent.series(name), (0, None))
    is_old_failure = told and item.startswith("failure") and datetime.now(UTC) - told.at >= _QUIET
    return sent.next_key(name) if told is None or is_old_failure else None


def _body(lines: list[str]) -> str:
    more = [f"And {len(lines) - _MOST_LINES:,} more."] * (len(lines) > _MOST_LINES)
    return "\n".join([*lines[:_MOST_LINES], *more, "`kernel status` has the next step for each."])
