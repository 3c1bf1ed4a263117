"""Which spans to send: those of the chosen runs, or those that are new since a checkpoint."""

import signal
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from hashlib import sha256
from threading import Event

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from kernel.errors import ConnectionLost, LockTimeout
from kernel.events import Custom, Late, Record, Score, call_of, tag_of
from kernel.folds import restated_run
from kernel.inputs import RESERVED, moment, zone
from kernel.journal import Stream, descendants, log_records
from kernel.log import Log, Session, journal_of, stream_of
from kernel.store import END

from ..reports.filters import Filters
from ..reports.runs import RunInfo, runs
from .collector import Collector, Rejected, Undelivered
from .spans import RunKey, Span, spans_of, turn_of

SESSION = f"{RESERVED}otlp"
# A run or a call that has stood open this long is sent as it is.
_PATIENCE = timedelta(hours=1)
_EVENTS_A_STEP = 50_000
_PAUSE_SECONDS = 2.0


def send(source: Log | Session, collector: Collector, filters: Filters) -> int:
    """Send the chosen runs as they stand, with their children. Gives the number of spans."""
    log, chat = (source.log, source) if isinstance(source, Session) else (source, None)
    journal = journal_of(log)
    found = runs(source, limit=None, **filters).latest
    turns = (Stream(journal, run.session).record(run.seq) for run in found)
    # A fork lists as its own the runs that it shares.
    chosen = {(turn.session, run.run) for turn, run in zip(turns, found, strict=True) if turn}
    sessions = {session for session, _ in chosen}
    # A fork may have gone on with a chosen run.
    sessions |= {chat.id} if chat else {head.id for head in journal.store.sessions() if head.parent}
    sessions |= {child for session in sessions for child in descendants(journal, session)}
    count = collector.send(
        span
        for session in sorted(sessions)
        for span in spans_of(log.session(session), _Runs(log, {}).of)
        if chosen & span.place.runs
    )
    collector.raise_for_losses()
    return count


class Checkpoint(Struct, frozen=True, array_like=True):
    """All through `position` is sent, but for the open spans whose last records are at `waiting`.

    `since` is that filter as a fixed time: an age would move on, and skip the runs of an outage.
    It holds no name and no text, so an erasure need not reach it.
    """

    since: datetime | None
    position: int = 0
    fingerprint: str = ""
    waiting: frozenset[int] = frozenset()


class Follower:
    """Keeps its checkpoint in the log or, if that is read-only, in memory.

    Each endpoint, choice of content and set of filters has a checkpoint of its own.
    """

    def __init__(self, log: Log, collector: Collector, filters: Filters) -> None:
        self._log, self._collector, self._filters = log, collector, filters
        self._stream = Stream(journal_of(log), SESSION)
        self._store = self._stream.store
        given = {name: value for name, value in filters.items() if value}
        named = [collector.url, collector.content, given]
        self._name = sha256(msgspec.json.encode(named, enc_hook=str, order="sorted")).hexdigest()
        self._at: Checkpoint | None = None
        self.spans = 0

    def until_stopped(self, warn: Callable[[str], object]) -> int:
        """Keep catching up until Ctrl+C or SIGTERM. Gives the number of spans sent."""
        failing = False
        # It may be stopped at any moment, since the checkpoint moves only after a delivery.
        before = signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            while True:
                try:
                    self.catch_up()
                    failing = False
                except Rejected as error:
                    warn(str(error))
                except (Undelivered, LockTimeout, ConnectionLost) as error:
                    if not failing:
                        warn(f"{error} Nothing is lost; trying again.")
                    failing = True
                time.sleep(_PAUSE_SECONDS)
        except KeyboardInterrupt:
            return self.spans
        finally:
            signal.signal(signal.SIGTERM, before)

    def catch_up(self, stopping: Event | None = None) -> None:
        """Send what is new, unless another process is doing so. `spans` counts what was sent."""
        store = self._store
        alone = nullcontext(True) if store.options.read_only else store.mark(self._name, 0)
        with alone as ours:
            if not ours:
                return
            at = self._resumed()
            end = store.settled(at.position)
            while not (stopping and stopping.is_set()):
                before, (at, count) = at, self._step(at, min(at.position + _EVENTS_A_STEP, end))
                self.spans += count
                self._at = at
                # A checkpoint is an event too, and must not be the reason for the next one.
                if count or at.waiting != before.waiting or at.position - before.position > 1000:
                    self._save(at)
                if at.position >= end:
                    break
        self._collector.raise_for_losses()

    def _step(self, at: Checkpoint, upto: int) -> tuple[Checkpoint, int]:
        """Send the spans that have changed between `at` and `upto`, or have waited too long."""
        log, store, overdue = self._log, self._store, datetime.now(UTC) - _PATIENCE
        filters = self._filters | Filters(since=at.since)
        touched = defaultdict[str, _Touched](_Touched)
        rated: set[RunKey] = set()
        for record in log_records(store, at.position, upto):
            # Working out a session's spans is slow, and an old record is in no run that is wanted.
            if at.since is None or record.at >= at.since:
                touched[record.session].add(record)
            for turn in self._newly_rated(record):
                rated.add((turn.session, turn.run))
                touched[turn.session].add(turn)
        children = {child for id, _ in rated for child in descendants(journal_of(log), id)}
        waiting = [r for position in at.waiting for r in log_records(store, position - 1, position)]
        sessions = {*touched, *children, *(r.session for r in waiting if r.at < overdue)}
        still_waiting = {record.position for record in waiting if record.session not in sessions}
        for record in waiting:
            touched[record.session].add(record)
        chosen = _Runs(log, filters)

        def due() -> Iterator[Span]:
            for id in sorted(id for id in sessions if not id.startswith(RESERVED)):
                chat, known = log.session(id), _Runs(log, {})
                start = None if id in children else touched[id].start(stream_of(chat))
                # Read before the records, so that no status is newer than the span that has it.
                known.load(id, start.at if start else None)
                picked = chosen if any(filters.values()) else known
                for span in spans_of(chat, known.of, start.seq - 1 if start else 0):
                    last = span.last.position
                    unsent = last > at.position or last in at.waiting or rated & span.place.runs
                    if not (unsent and last <= upto and any(map(picked.of, span.place.turns))):
                        continue
                    if span.open and span.last.at >= overdue:
                        still_waiting.add(last)
                    else:
                        yield span

        count = self._collector.send(due())
        return Checkpoint(at.since, upto, self._fingerprint(upto), frozenset(still_waiting)), count

    def _newly_rated(self, record: Record) -> list[Record]:
        """If this score may have brought its run into the filter, that run's turn."""
        score = record.event
        if not (isinstance(score, Score) and score.name in (self._filters.get("scores") or {})):
            return []
        turn = turn_of(Stream(self._stream.journal, record.session), score.run, record.seq)
        return [turn] if turn else []

    def _resumed(self) -> Checkpoint:
        events = (record.event for _, record in self._stream.series(self._name))
        saved = next((event.data for event in events if isinstance(event, Custom)), None)
        stored = saved and msgspec.convert(saved, Checkpoint)
        known = [at for at in (stored, self._at) if at]
        if not known:
            since, tz = self._filters.get("since"), zone(self._filters.get("tz"))
            self._at = Checkpoint(None if since is None else moment(since, tz=tz))
            self._save(self._at)
            return self._at
        at = max(known, key=lambda at: at.position)
        # Positions differ in a log that was imported or recovered.
        same_log = at.fingerprint == self._fingerprint(at.position)
        return at if same_log else replace(at, position=0, waiting=frozenset())

    def _save(self, at: Checkpoint) -> None:
        if not self._store.options.read_only:
            event = Custom("checkpoint", msgspec.json.decode(msgspec.json.encode(at)))
            self._stream.append(event, key=self._stream.next_key(self._name))

    def _fingerprint(self, position: int) -> str:
        return (self._store.fingerprint(position) or b"").hex()[:16]


@dataclass
class _Touched:
    """The runs and calls of a session that some new records belong to, and their `first` seq."""

    runs: set[int] = field(default_factory=set)
    calls: set[int | None] = field(default_factory=set)
    first: int = END

    def add(self, record: Record) -> None:
        event = record.event
        self.runs.add(event.run if isinstance(event, Late | Score) else record.run)
        self.calls.add(call := call_of(event))
        self.first = min(self.first, call or record.seq)

    def start(self, stream: Stream) -> Record | None:
        """The record from which the session must be read to have each of those runs whole."""
        for record in stream.read(backward=True):
            if record.seq in self.calls:
                self.add(record)
            if tag_of(record.event) == "user" and record.run in self.runs:
                self.runs.remove(record.run)
                self.runs.add(restated_run(record.event) or 0)
            # Run 0 is what comes before any turn.
            if record.seq <= self.first and self.runs <= {0}:
                return record
        return None


class _Runs:
    """The runs that some filters choose, read for each session only as far back as is asked."""

    def __init__(self, log: Log, filters: Filters) -> None:
        self._log, self._filters = log, filters
        self._read: dict[str, tuple[datetime | None, dict[int, RunInfo]]] = {}

    def load(self, session: str, since: datetime | None) -> None:
        limits = [when for when in (since, self._filters.get("since")) if type(when) is datetime]
        filters = self._filters | Filters(since=max(limits, default=None))
        found = runs(self._log.session(session), limit=None, **filters)
        self._read[session] = since, {run.run: run for run in found}

    def of(self, turn: Record) -> RunInfo | None:
        if turn.session not in self._read:
            self.load(turn.session, turn.at)
        elif (since := self._read[turn.session][0]) and turn.at < since:
            self.load(turn.session, None)
        return self._read[turn.session][1].get(turn.run)
