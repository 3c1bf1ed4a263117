"""What the log knows of jobs: their schedules, claims and outcomes.

A job's runs are numbered, and each claim is appended under its number as the key. So only one
scheduler can make a claim, and the latest is found by bisection, however many came before.
"""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from datetime import datetime

import msgspec
from msgspec import Struct

from kernel.events import Custom, Event, Job
from kernel.inputs import RESERVED
from kernel.journal.stream import Stream
from kernel.journal.view import View
from kernel.log import Log, journal_of
from kernel.store.series import first_free

from .timing import Timing

SESSION = f"{RESERVED}jobs"
_SCHEDULES = "schedules"


class Entry(Struct, frozen=True):
    """A job's timing, and `since` when it has had it."""

    timing: Timing
    since: datetime


class Attempt(Struct, frozen=True):
    number: int
    due: datetime
    started: datetime
    outcome: Job | None = None


class Ledger:
    def __init__(self, log: Log) -> None:
        self._stream = Stream(journal_of(log), SESSION)
        self._store = self._stream.store

    def schedules(self) -> dict[str, Entry]:
        """Every job that has been scheduled on this log."""
        return self._schedules(self._count(_SCHEDULES))

    def enter(self, timings: Mapping[str, Timing], now: datetime) -> dict[str, Entry]:
        """Store the timings that are new, so that even a job's first time can be missed."""
        entries: dict[str, Entry] = {}
        while not entries:
            number = self._count(_SCHEDULES)
            known = self._schedules(number)
            wanted = known | {
                name: Entry(timing, now)
                for name, timing in timings.items()
                if name not in known or known[name].timing != timing
            }
            # As a list, so that redaction does not take a name such as "token" for a secret's.
            event = Custom(_SCHEDULES, msgspec.to_builtins(list(wanted.items())))
            if wanted == known or self._first_to(f"{_SCHEDULES} {number + 1}", event, now):
                entries = wanted
        return entries

    def running(self, name: str) -> AbstractContextManager[bool]:
        """Mark the job as ours until we leave or die. False if a live scheduler has it."""
        return self._store.running(f"{SESSION} {name}", 0)

    def last(self, name: str) -> Attempt | None:
        """The latest run whose claim can be read."""
        for number in range(self._count(f"start {name}"), 0, -1):
            if attempt := self.attempt(name, number):
                return attempt
        return None

    def attempt(self, name: str, number: int) -> Attempt | None:
        for claim in self._stream.keyed(f"start {name} {number}") or ():
            if isinstance(claim.event, Job):
                ends = (record.event for record in self._stream.keyed(f"end {name} {number}") or ())
                outcome = next((event for event in ends if isinstance(event, Job)), None)
                return Attempt(number, claim.event.due, claim.at, outcome)
        return None

    def claim(
        self, name: str, last: Attempt | None, due: datetime, now: datetime
    ) -> Attempt | None:
        """The run after `last`, or None if another scheduler has begun it."""
        number = last.number + 1 if last else 1
        while not self._first_to(f"start {name} {number}", Job(name, "started", due), now):
            if self.attempt(name, number):
                return None
            number += 1  # That claim is damaged, and must not stop the job for ever.
        return Attempt(number, due, now)

    def finish(self, attempt: Attempt, outcome: Job) -> bool:
        """False if it has an outcome already."""
        return self._first_to(f"end {outcome.name} {attempt.number}", outcome)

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

    def _schedules(self, latest: int) -> dict[str, Entry]:
        for number in range(latest, 0, -1):
            for record in self._stream.keyed(f"{_SCHEDULES} {number}") or ():
                if isinstance(record.event, Custom):
                    return dict(msgspec.convert(record.event.data, list[tuple[str, Entry]]))
        return {}

    def _count(self, series: str) -> int:
        """The highest number that the series has a key for."""

        return first_free(lambda n: self._store.keyed(SESSION, f"{series} {n}") is not None) - 1
