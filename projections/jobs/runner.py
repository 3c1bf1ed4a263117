"""Running a job if it is due: once, whoever else is trying."""

import threading
import time
from collections.abc import Callable, Sequence
from datetime import UTC, datetime, timedelta
from typing import Literal

from kernel.diagnostics import logger
from kernel.errors import KernelError, ReadOnlyLog
from kernel.events import Job
from kernel.log import Log, journal_of
from kernel.polling import seconds_since
from kernel.redaction.masking import mask

from ..reports.patterns import message
from .config import JobSpec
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
