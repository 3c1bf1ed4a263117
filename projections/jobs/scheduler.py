"""Running each job when it is due: once, whoever else is trying."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, Literal

from kernel.errors import InvalidInput, KernelError, ReadOnlyLog, logger
from kernel.events import Job
from kernel.log import Log, journal_of
from kernel.polling import seconds_since
from kernel.redaction import mask

from ..reports.patterns import message
from .config import JobSpec, specs_of
from .kinds import Occasion
from .ledger import INTERRUPTED, JobRun, Ledger

_LONGEST_DETAIL = 500
# A sleep does not notice that the machine was suspended, or that its clock was set.
_LONGEST_SLEEP = timedelta(seconds=30)
_WHILE_TAKEN = timedelta(seconds=1)
_AFTER_ERROR = timedelta(seconds=5)


def schedule(log: Log, jobs: Mapping[str, Mapping[str, Any]]) -> AbstractContextManager[None]:
    """For `with`: run jobs in the background. Leaving waits for those that are running.

    `jobs` has a table for each name, as in `{"compact": {"every": "15m", "over": 8000}}`. A table
    has `every`, or `cron` with an optional `timezone`. Its `job`, by default its name, is one that
    is [built in](jobs.md#what-a-job-does), or a function that takes the log or nothing. Each due
    time runs once among all the schedulers of a log.
    """
    if not isinstance(log, Log):
        raise InvalidInput(
            f"Jobs run on a log, not on a {type(log).__name__}. Pass what kernel.open() returns."
        )
    return Scheduler(log, specs_of(jobs, Path.cwd())).in_background()


class Scheduler:
    """`on_outcome` hears of each outcome that it records. Set `stopping` to cut long jobs short."""

    def __init__(
        self,
        log: Log,
        specs: Sequence[JobSpec],
        on_outcome: Callable[[Job], object] = lambda _: None,
        stopping: threading.Event | None = None,
    ) -> None:
        if journal_of(log).store.options.read_only:
            raise ReadOnlyLog("Jobs are recorded in the log. Open it without read_only=True.")
        self._log, self._specs, self._on_outcome = log, specs, on_outcome
        self._stopping = stopping or threading.Event()
        self._ledger = Ledger(log)
        timings = {spec.name: spec.timing for spec in specs}
        self._schedules = self._ledger.enter(timings, datetime.now(UTC))

    def run_once(self) -> None:
        """Run, in order, the jobs that are due or have never run."""
        errors = []
        for spec in self._specs:
            try:
                self._run_if_due(spec, once=True)
            except KernelError as error:
                errors.append(error)
        if errors:
            raise errors[0]

    @contextmanager
    def in_background(self, warn: Callable[[str], object] = lambda _: None) -> Iterator[None]:
        """`warn` is told when a job could not be claimed or recorded. It is tried again."""
        from apscheduler.executors.pool import ThreadPoolExecutor
        from apscheduler.schedulers.background import BackgroundScheduler

        threads = ThreadPoolExecutor(len(self._specs), {"thread_name_prefix": "kernel-job"})
        clock = BackgroundScheduler(
            executors={"default": threads},
            job_defaults={"misfire_grace_time": None},
            timezone=UTC,
            logger=logging.getLogger("kernel.jobs"),
        )

        def wake(spec: JobSpec) -> None:
            due = None
            try:
                # The log says when, since any scheduler may have run the job last.
                due = self._run_if_due(spec) or datetime.now(UTC) + _WHILE_TAKEN
            except Exception as error:
                logger().warning("job not recorded", job=spec.name, error=type(error).__name__)
                warn(f"{spec.name}: {error}")
            finally:
                now = datetime.now(UTC)
                set_alarm(spec, min(due or now + _AFTER_ERROR, now + _LONGEST_SLEEP))

        def set_alarm(spec: JobSpec, at: datetime) -> None:
            if not self._stopping.is_set():
                clock.add_job(wake, "date", [spec], name=spec.name, run_date=at)

        for spec in self._specs:
            set_alarm(spec, datetime.now(UTC))
        clock.start()
        try:
            yield
        finally:
            self._stopping.set()
            clock.pause()
            try:
                # This waits until no job is being handed over, as a closed pool would refuse it.
                clock.remove_all_jobs()
                # APScheduler's own wait holds a lock that a job needs to set its next alarm.
                threads.shutdown()
            finally:
                clock.shutdown(wait=False)

    def _run_if_due(self, spec: JobSpec, once: bool = False) -> datetime | None:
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
            due = now if last is None and once else schedule.next_due(last, now)
            if self._stopping.is_set() or due > (now + spec.timing.slack if once else now):
                return due
            if not (run := ledger.claim(spec.name, last, due, now)):
                return None
            failed = last is not None and (last.outcome is None or last.outcome.status != "ok")
            self._run(spec, run, Occasion(self._log, failed, self._stopping))
            return schedule.next_due(run, now)

    def _run(self, spec: JobSpec, run: JobRun, occasion: Occasion) -> None:
        status: Literal["ok", "failed"] = "ok"
        start = time.perf_counter()
        try:
            detail = spec.kind.run(occasion)
        except KernelError as error:
            status, detail = "failed", str(error)
        except BaseException as error:  # A job's sys.exit() or cancelled task ends only the job.
            status, detail = "failed", message(str(error), type(error).__name__)
        duration = seconds_since(start)
        # More is masked than is kept, so that a secret is not cut in two and missed.
        detail = detail and mask(detail[: _LONGEST_DETAIL * 16])[:_LONGEST_DETAIL]
        outcome = Job(spec.name, status, run.due, duration, detail)
        self._ledger.finish(run, outcome)
        self._tell(outcome)

    def _tell(self, outcome: Job) -> None:
        if outcome.status == "failed":
            logger().warning("job failed", job=outcome.name)
        self._on_outcome(outcome)
