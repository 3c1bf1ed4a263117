"""Running a job if it is due: once, whoever else is trying.

Waking each job at its time, on threads in the background.

Each job's last outcome and next time.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, Literal

from apscheduler.executors.pool import ThreadPoolExecutor
from apscheduler.schedulers.background import BackgroundScheduler
from msgspec import Struct

from kernel.errors import InvalidInput, KernelError, ReadOnlyLog, StorageError, logger
from kernel.events import Job
from kernel.log import Log, journal_of
from kernel.polling import seconds_since
from kernel.redaction.masking import mask

from ..reports.patterns import message
from .config import JobSpec, specs_of
from .kinds import Occasion
from .ledger import JobRun, Ledger, Schedule

INTERRUPTED = "Its scheduler was killed, or lost the log, before the outcome was recorded."
_LONGEST_DETAIL = 500
_CLOCK_ERROR = timedelta(hours=1)


def next_due(schedule: Schedule, last: JobRun | None, now: datetime) -> datetime:
    """The first time that the job has yet to run for. It may be long past."""
    if last is None:
        return schedule.timing.first(min(schedule.since, now))
    if last.started > now + _CLOCK_ERROR:
        # A clock that was once far ahead must not hold the job back until then.
        return now
    return schedule.timing.following(last.due, last.started)


class Runner:
    """`on_outcome` hears of each outcome that it records. Set `stopping` to cut long jobs short."""

    def __init__(
        self,
        log: Log,
        specs: Sequence[JobSpec],
        on_outcome: Callable[[Job], None] | None = None,
        stopping: threading.Event | None = None,
    ) -> None:
        if journal_of(log).store.options.read_only:
            raise ReadOnlyLog("Jobs are recorded in the log. Open it without read_only=True.")
        self.specs = specs
        self.stopping = stopping or threading.Event()
        self._log, self._on_outcome = log, on_outcome
        self._ledger = Ledger(log)
        timings = {spec.name: spec.timing for spec in specs}
        self._schedules = self._ledger.enter(timings, datetime.now(UTC))

    def run_once(self) -> None:
        """Run, in order, the jobs that are due or have never run."""
        errors = []
        for spec in self.specs:
            try:
                self.run_if_due(spec, once=True)
            except KernelError as error:
                errors.append(error)
        if errors:
            raise errors[0]

    def run_if_due(self, spec: JobSpec, once: bool = False) -> datetime | None:
        """Gives the time that it is next due, or None if another scheduler is running it."""
        ledger, schedule = self._ledger, self._schedules[spec.name]
        with ledger.mark(spec.name) as ours:
            if not ours:
                return None
            last = ledger.last(spec.name)
            if last and not last.outcome:
                lost = Job(spec.name, "failed", last.due, detail=INTERRUPTED)
                if ledger.finish(last, lost):
                    self._tell(lost)
            now = datetime.now(UTC)
            due = now if last is None and once else next_due(schedule, last, now)
            if self.stopping.is_set() or due > (now + spec.timing.slack if once else now):
                return due
            if not (run := ledger.claim(spec.name, last, due, now)):
                return None
            failed = last is not None and (last.outcome is None or last.outcome.status != "ok")
            self._run(spec, run, Occasion(self._log, failed, self.stopping))
            return next_due(schedule, run, now)

    def _run(self, spec: JobSpec, run: JobRun, occasion: Occasion) -> None:
        status: Literal["ok", "failed"] = "ok"
        start = time.perf_counter()
        try:
            detail = spec.work(occasion)
        except KernelError as error:
            status, detail = "failed", str(error)
        except BaseException as error:  # A job's sys.exit() or cancelled task ends only the job.
            status, detail = "failed", message(str(error), type(error).__name__)
        duration = seconds_since(start)
        detail = detail and mask(detail[: _LONGEST_DETAIL * 16])[:_LONGEST_DETAIL]
        outcome = Job(spec.name, status, run.due, duration, detail)
        self._ledger.finish(run, outcome)
        self._tell(outcome)

    def _tell(self, outcome: Job) -> None:
        if outcome.status == "failed":
            logger().warning("job failed", job=outcome.name)
        if self._on_outcome:
            self._on_outcome(outcome)


# A sleep does not notice that the machine was suspended, or that its clock was set.
_LONGEST_SLEEP = timedelta(seconds=30)
_WHILE_TAKEN = timedelta(seconds=1)
_AFTER_ERROR = timedelta(seconds=5)


def schedule(log: Log, jobs: Mapping[str, Mapping[str, Any]]) -> AbstractContextManager[None]:
    """For `with`: run jobs in the background. Leaving waits for those that are running.

    `jobs` has a table for each name, as in `{"compact": {"every": "15m", "over": 8000}}`. A table
    has `every`, or `cron` with an optional `timezone`. Its `job`, by default its name, is
    `refresh`, `compact`, `report`, `backup`, `verify`, `retention`, `otlp`, or a function that
    takes the log or nothing. Each due time runs once among all the schedulers of a log.
    """
    if not isinstance(log, Log):
        raise InvalidInput(
            f"Jobs run on a log, not on a {type(log).__name__}. Pass what kernel.open() returns."
        )
    return in_background(Runner(log, specs_of(jobs, Path.cwd())))


@contextmanager
def in_background(
    runner: Runner, on_error: Callable[[str, Exception], None] | None = None
) -> Iterator[None]:
    """`on_error` hears when a job could not be claimed or recorded. It is tried again."""
    threads = ThreadPoolExecutor(len(runner.specs), {"thread_name_prefix": "kernel-job"})
    scheduler = BackgroundScheduler(
        executors={"default": threads},
        job_defaults={"misfire_grace_time": None},
        timezone=UTC,
        logger=logging.getLogger("kernel.jobs"),
    )

    def wake(spec: JobSpec) -> None:
        due = datetime.now(UTC) + _AFTER_ERROR
        try:
            due = runner.run_if_due(spec) or datetime.now(UTC) + _WHILE_TAKEN
        except Exception as error:
            due = datetime.now(UTC) + _AFTER_ERROR
            logger().warning("job not recorded", job=spec.name, error=type(error).__name__)
            if on_error:
                on_error(spec.name, error)
        finally:
            # The log says when, since any scheduler may have run the job last.
            set_alarm(spec, min(due, datetime.now(UTC) + _LONGEST_SLEEP))

    def set_alarm(spec: JobSpec, at: datetime) -> None:
        if not runner.stopping.is_set():
            scheduler.add_job(wake, "date", [spec], name=spec.name, run_date=at)

    for spec in runner.specs:
        set_alarm(spec, datetime.now(UTC))
    scheduler.start()
    try:
        yield
    finally:
        runner.stopping.set()
        scheduler.pause()
        try:
            # This waits for a round that is under way, which would hand jobs to a closed pool.
            scheduler.remove_all_jobs()
            # The scheduler's own wait holds a lock that a job needs to set its next alarm.
            threads.shutdown()
        finally:
            scheduler.shutdown(wait=False)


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
