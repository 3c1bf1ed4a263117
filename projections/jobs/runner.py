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
from kernel.redaction.masking import mask

from ..reports.patterns import message
from .config import Plan
from .kinds import Occasion
from .ledger import Attempt, Entry, Ledger

INTERRUPTED = "Its scheduler was killed, or lost the log, before the outcome was recorded."
_LONGEST_DETAIL = 500
_CLOCK_ERROR = timedelta(hours=1)


def next_due(entry: Entry, last: Attempt | None, now: datetime) -> datetime:
    """The first time that the job has yet to run for. It may be long past."""
    if last is None:
        return entry.timing.first(min(entry.since, now))
    if last.started > now + _CLOCK_ERROR:
        # A clock that was once far ahead must not hold the job back until then.
        return now
    return entry.timing.following(last.due, last.started)


class Runner:
    """`on_outcome` hears of each outcome that it records. Set `stopping` to cut long jobs short."""

    def __init__(
        self,
        log: Log,
        plans: Sequence[Plan],
        on_outcome: Callable[[Job], None] | None = None,
        stopping: threading.Event | None = None,
    ) -> None:
        if journal_of(log).store.options.read_only:
            raise ReadOnlyLog("Jobs are recorded in the log. Open it without read_only=True.")
        self.plans = plans
        self.stopping = stopping or threading.Event()
        self._log, self._on_outcome = log, on_outcome
        self._ledger = Ledger(log)
        timings = {plan.name: plan.timing for plan in plans}
        self._entries = self._ledger.enter(timings, datetime.now(UTC))

    def run_once(self) -> None:
        """Run, in order, the jobs that are due or have never run."""
        errors = []
        for plan in self.plans:
            try:
                self.run_if_due(plan, once=True)
            except KernelError as error:
                errors.append(error)
        if errors:
            raise errors[0]

    def run_if_due(self, plan: Plan, once: bool = False) -> datetime | None:
        """Gives the time that it is next due, or None if another scheduler is running it."""
        ledger, entry = self._ledger, self._entries[plan.name]
        with ledger.running(plan.name) as ours:
            if not ours:
                return None
            last = ledger.last(plan.name)
            if last and not last.outcome:
                lost = Job(plan.name, "failed", last.due, detail=INTERRUPTED)
                if ledger.finish(last, lost):
                    self._tell(lost)
            now = datetime.now(UTC)
            due = now if last is None and once else next_due(entry, last, now)
            if self.stopping.is_set() or due > (now + plan.timing.slack if once else now):
                return due
            if not (attempt := ledger.claim(plan.name, last, due, now)):
                return None
            failed = last is not None and (last.outcome is None or last.outcome.status != "ok")
            self._run(plan, attempt, Occasion(self._log, failed, self.stopping))
            return next_due(entry, attempt, now)

    def _run(self, plan: Plan, attempt: Attempt, occasion: Occasion) -> None:
        status: Literal["ok", "failed"] = "ok"
        start = time.perf_counter()
        try:
            detail = plan.work(occasion)
        except KernelError as error:
            status, detail = "failed", str(error)
        except BaseException as error:  # A job's sys.exit() or cancelled task ends only the job.
            status, detail = "failed", message(str(error), type(error).__name__)
        duration = round(time.perf_counter() - start, 6)
        detail = detail and mask(detail[: _LONGEST_DETAIL * 16])[:_LONGEST_DETAIL]
        outcome = Job(plan.name, status, attempt.due, duration, detail)
        self._ledger.finish(attempt, outcome)
        self._tell(outcome)

    def _tell(self, outcome: Job) -> None:
        if outcome.status == "failed":
            logger().warning("job failed", job=outcome.name)
        if self._on_outcome:
            self._on_outcome(outcome)
