"""What the log knows of jobs: when each is due, who has claimed a run, and how that ended.

A job's runs are numbered, and each claim is appended under its number as the key. So only one
scheduler can make a claim, and the latest is found by bisection, however many came before.
"""

from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from datetime import UTC, datetime, timedelta
from typing import ClassVar, Literal, TypeAlias

import msgspec
from cronsim import CronSim
from msgspec import Struct

from kernel.errors import StorageError
from kernel.events import Custom, Event, Job
from kernel.inputs import RESERVED, zone
from kernel.journal import Stream, View
from kernel.log import Log, journal_of

INTERRUPTED = "Its scheduler was killed, or lost the log, before the outcome was recorded."

_SESSION = f"{RESERVED}jobs"
_SCHEDULES = "schedules"
_MOST_SLACK = timedelta(minutes=1)
_CLOCK_ERROR = timedelta(hours=1)


class Every(Struct, frozen=True, tag="every"):
    """An interval, as it was written and in seconds."""

    text: str
    seconds: float

    def __str__(self) -> str:
        return f"every {self.text}"

    def first(self, scheduled: datetime) -> datetime:
        return scheduled

    def following(self, due: datetime, started: datetime) -> datetime:
        """Counted from when it was due, so that it does not drift, unless it was far too late."""
        interval = timedelta(seconds=self.seconds)
        return (due if started - due < interval / 2 else started) + interval

    @property
    def slack(self) -> timedelta:
        """How early `--once` may run it: system cron on the same interval often comes early."""
        return min(timedelta(seconds=self.seconds / 20), _MOST_SLACK)


class Cron(Struct, frozen=True, tag="cron"):
    """A crontab line. APScheduler's own reading differs in weekdays and when clocks change."""

    line: str
    timezone: str
    slack: ClassVar[timedelta] = timedelta(0)

    def __str__(self) -> str:
        return f"{self.line} ({self.timezone})"

    def first(self, scheduled: datetime) -> datetime:
        local = scheduled.astimezone(zone(self.timezone))
        times = (at.astimezone(UTC) for at in CronSim(self.line, local))
        # In the hour that is repeated, the next time on the clock may have passed already.
        return next(at for at in times if at > scheduled)

    def following(self, due: datetime, started: datetime) -> datetime:
        return self.first(max(due, started))


Timing: TypeAlias = Every | Cron


class JobRun(Struct, frozen=True):
    number: int
    due: datetime
    started: datetime
    outcome: Job | None = None


class Schedule(Struct, frozen=True):
    """A job's timing, and `since` when it has had it."""

    timing: Timing
    since: datetime

    def next_due(self, last: JobRun | None, now: datetime) -> datetime:
        """The first time that the job has yet to run for. It may be long past."""
        if last is None:
            return self.timing.first(min(self.since, now))
        if last.started > now + _CLOCK_ERROR:
            # A clock that was once far ahead must not hold the job back until then.
            return now
        return self.timing.following(last.due, last.started)


class JobInfo(Struct, frozen=True):
    """`status` is that of the run begun at `last`. `next` is past if the job is overdue."""

    name: str
    schedule: str
    next: datetime
    status: Literal["started", "running", "ok", "failed"] | None = None
    last: datetime | None = None
    duration: float | None = None
    detail: str | None = None


class Ledger:
    def __init__(self, log: Log) -> None:
        self._stream = Stream(journal_of(log), _SESSION)

    def enter(self, timings: Mapping[str, Timing], now: datetime) -> dict[str, Schedule]:
        """Store the timings that are new, so that even a job's first time can be missed."""
        while True:
            key, known = self._stream.next_key(_SCHEDULES), self._schedules()
            wanted = known | _scheduled(timings, known, now)
            # As a list, so that redaction does not take a name such as "token" for a secret's.
            event = Custom(_SCHEDULES, msgspec.to_builtins(list(wanted.items())))
            if wanted == known or self._first_to(key, event, now):
                return wanted

    def mark(self, name: str, shared: bool = False) -> AbstractContextManager[bool]:
        """Mark the job as ours until we leave or die. False if a live scheduler has it."""
        return self._stream.store.mark(f"{_SESSION} {name}", 0, shared)

    def last(self, name: str) -> JobRun | None:
        """The latest run whose claim can be read."""
        for number, claim in self._stream.series(f"start {name}"):
            if isinstance(claim.event, Job):
                return JobRun(number, claim.event.due, claim.at, self._job(f"end {name} {number}"))
        return None

    def claim(self, name: str, last: JobRun | None, due: datetime, now: datetime) -> JobRun | None:
        """The run after `last`, or None if another scheduler has begun it."""
        number = last.number + 1 if last else 1
        while not self._first_to(key := f"start {name} {number}", Job(name, "started", due), now):
            if self._job(key):
                return None
            number += 1  # That claim is damaged, and must not stop the job for ever.
        return JobRun(number, due, now)

    def finish(self, run: JobRun, outcome: Job) -> bool:
        """False if it has an outcome already."""
        return self._first_to(f"end {outcome.name} {run.number}", outcome)

    def listed(self, timings: Mapping[str, Timing] | None = None) -> list[JobInfo]:
        """These jobs or, by default, all that have been scheduled on the log."""
        known, now = self._schedules(), datetime.now(UTC)
        schedules = known if timings is None else _scheduled(timings, known, now)
        return [self._info(name, schedule, now) for name, schedule in schedules.items()]

    def _info(self, name: str, schedule: Schedule, now: datetime) -> JobInfo:
        last, abandoned = self.last(name), False
        if last and not last.outcome:
            # The mark is shared, or two who look at once would take each other for a scheduler.
            # One who may only read the folder cannot ask, and takes the job to be running.
            with suppress(StorageError), self.mark(name, shared=True) as free:
                last, abandoned = self.last(name), free  # It may have ended just now.
        job = name, str(schedule.timing), schedule.next_due(last, now)
        if last is None:
            return JobInfo(*job)
        if outcome := last.outcome:
            return JobInfo(*job, outcome.status, last.started, outcome.duration, outcome.detail)
        if abandoned:
            return JobInfo(*job, "failed", last.started, detail=INTERRUPTED)
        return JobInfo(*job, "running", last.started)

    def _schedules(self) -> dict[str, Schedule]:
        for _, record in self._stream.series(_SCHEDULES):
            if isinstance(record.event, Custom):
                return dict(msgspec.convert(record.event.data, list[tuple[str, Schedule]]))
        return {}

    def _job(self, key: str) -> Job | None:
        events = (record.event for record in self._stream.keyed(key) or ())
        return next((event for event in events if isinstance(event, Job)), None)

    def _first_to(self, key: str, event: Event, at: datetime | None = None) -> bool:
        """Append under `key`, and say whether it was we who did."""
        free = False

        def decide(_: View) -> list[Event]:
            # This is called only if the key is free, with other writers kept out.
            nonlocal free
            free = True
            return [event]

        self._stream.transact(decide, key, at, sync=True)
        return free


def _scheduled(
    timings: Mapping[str, Timing], known: Mapping[str, Schedule], now: datetime
) -> dict[str, Schedule]:
    """Each job's schedule: the known one, unless its timing has changed."""
    return {
        name: old if (old := known.get(name)) and old.timing == timing else Schedule(timing, now)
        for name, timing in timings.items()
    }
