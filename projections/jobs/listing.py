"""Each job's last outcome and next time."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Literal

from msgspec import Struct

from kernel.errors import StorageError
from kernel.log import Log

from .config import JobSpec
from .ledger import JobRun, Ledger, Schedule
from .runner import INTERRUPTED, next_due


class JobInfo(Struct, frozen=True):
    """`status` is that of the run begun at `last`. `next` is past if the job is overdue."""

    name: str
    schedule: str
    next: datetime
    status: Literal["running", "ok", "failed"] | None = None
    last: datetime | None = None
    duration: float | None = None
    detail: str | None = None


def list_jobs(log: Log, specs: Sequence[JobSpec] | None = None) -> list[JobInfo]:
    """These jobs or, by default, all that have been scheduled on the log."""
    ledger, now = Ledger(log), datetime.now(UTC)
    schedules = stored = ledger.schedules()
    if specs is not None:
        schedules = {spec.name: Schedule(spec.timing, now) for spec in specs}
        for name in schedules.keys() & stored.keys():
            if stored[name].timing == schedules[name].timing:
                schedules[name] = stored[name]
    return [_describe(ledger, name, schedule, now) for name, schedule in schedules.items()]


def _describe(ledger: Ledger, name: str, schedule: Schedule, now: datetime) -> JobInfo:
    last, alive = ledger.last(name), False
    if last and not last.outcome:
        last, alive = _look_again(ledger, name, last)
    known = name, str(schedule.timing), next_due(schedule, last, now)
    if last is None:
        return JobInfo(*known)
    if outcome := last.outcome:
        status: Literal["ok", "failed"] = "ok" if outcome.status == "ok" else "failed"
        return JobInfo(*known, status, last.started, outcome.duration, outcome.detail)
    if alive:
        return JobInfo(*known, "running", last.started)
    return JobInfo(*known, "failed", last.started, None, INTERRUPTED)


def _look_again(ledger: Ledger, name: str, last: JobRun) -> tuple[JobRun | None, bool]:
    """The latest run, which may have just ended, and whether a live scheduler has the job."""
    try:
        # Shared, or two who look at once would take each other for a scheduler.
        with ledger.mark(name, shared=True) as free:
            return ledger.last(name), not free
    except StorageError:  # One who may only read the folder cannot ask.
        return last, True
