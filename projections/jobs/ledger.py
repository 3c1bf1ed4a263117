"""When a job is due: by interval, or by crontab line.

What the log knows of jobs: their schedules, claims and outcomes.

A job's runs are numbered, and each claim is appended under its number as the key. So only one
scheduler can make a claim, and the latest is found by bisection, however many came before.
"""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from datetime import UTC, datetime, timedelta
from typing import TypeAlias
from zoneinfo import ZoneInfo

import msgspec
from cronsim import CronSim
from msgspec import Struct

from kernel.events import Custom, Event, Job
from kernel.inputs import RESERVED
from kernel.journal.stream import Stream
from kernel.journal.view import View
from kernel.log import Log, journal_of
from kernel.store.series import first_free

_EARLIEST = timedelta(minutes=1)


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
        """System cron, on the same interval, comes a moment too soon every other time."""
        return min(timedelta(seconds=self.seconds / 20), _EARLIEST)


class Cron(Struct, frozen=True, tag="cron"):
    """A crontab line. APScheduler's own reading differs in weekdays and when clocks change."""

    line: str
    timezone: str

    def __str__(self) -> str:
        return f"{self.line} ({self.timezone})"

    def first(self, scheduled: datetime) -> datetime:
        zone = UTC if self.timezone == "UTC" else ZoneInfo(self.timezone)
        times = (at.astimezone(UTC) for at in CronSim(self.line, scheduled.astimezone(zone)))
        # In the hour that is repeated, the next time on the clock may have passed already.
        return next(at for at in times if at > scheduled)

    def following(self, due: datetime, started: datetime) -> datetime:
        return self.first(max(due, started))

    @property
    def slack(self) -> timedelta:
        return timedelta(0)


Timing: TypeAlias = Every | Cron


SESSION = f"{RESERVED}jobs"
_SCHEDULES = "schedules"


class Schedule(Struct, frozen=True):
    """A job's timing, and `since` when it has had it."""

    timing: Timing
    since: datetime


class JobRun(Struct, frozen=True):
    number: int
    due: datetime
    started: datetime
    outcome: Job | None = None


class Ledger:
    def __init__(self, log: Log) -> None:
        self._stream = Stream(journal_of(log), SESSION)
        self._store = self._stream.store

    def schedules(self) -> dict[str, Schedule]:
        """Every job that has been scheduled on this log."""
        return self._schedules(self._count(_SCHEDULES))

    def enter(self, timings: Mapping[str, Timing], now: datetime) -> dict[str, Schedule]:
        """Store the timings that are new, so that even a job's first time can be missed."""
        schedules: dict[str, Schedule] = {}
        while not schedules:
            number = self._count(_SCHEDULES)
            known = self._schedules(number)
            wanted = known | {
                name: Schedule(timing, now)
                for name, timing in timings.items()
                if name not in known or known[name].timing != timing
            }
            # As a list, so that redaction does not take a name such as "token" for a secret's.
            event = Custom(_SCHEDULES, msgspec.to_builtins(list(wanted.items())))
            if wanted == known or self._first_to(f"{_SCHEDULES} {number + 1}", event, now):
                schedules = wanted
        return schedules

    def mark(self, name: str, shared: bool = False) -> AbstractContextManager[bool]:
        """Mark the job as ours until we leave or die. False if a live scheduler has it."""
        return self._store.mark(f"{SESSION} {name}", 0, shared)

    def last(self, name: str) -> JobRun | None:
        """The latest run whose claim can be read."""
        for number in range(self._count(f"start {name}"), 0, -1):
            if run := self.numbered(name, number):
                return run
        return None

    def numbered(self, name: str, number: int) -> JobRun | None:
        for claim in self._stream.keyed(f"start {name} {number}") or ():
            if isinstance(claim.event, Job):
                ends = (record.event for record in self._stream.keyed(f"end {name} {number}") or ())
                outcome = next((event for event in ends if isinstance(event, Job)), None)
                return JobRun(number, claim.event.due, claim.at, outcome)
        return None

    def claim(self, name: str, last: JobRun | None, due: datetime, now: datetime) -> JobRun | None:
        """The run after `last`, or None if another scheduler has begun it."""
        number = last.number + 1 if last else 1
        while not self._first_to(f"start {name} {number}", Job(name, "started", due), now):
            if self.numbered(name, number):
                return None
            number += 1  # That claim is damaged, and must not stop the job for ever.
        return JobRun(number, due, now)

    def finish(self, run: JobRun, outcome: Job) -> bool:
        """False if it has an outcome already."""
        return self._first_to(f"end {outcome.name} {run.number}", outcome)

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

    def _schedules(self, latest: int) -> dict[str, Schedule]:
        for number in range(latest, 0, -1):
            for record in self._stream.keyed(f"{_SCHEDULES} {number}") or ():
                if isinstance(record.event, Custom):
                    return dict(msgspec.convert(record.event.data, list[tuple[str, Schedule]]))
        return {}

    def _count(self, series: str) -> int:
        """The highest number that the series has a key for."""
        return first_free(lambda n: self._store.keyed(SESSION, f"{series} {n}") is not None) - 1
