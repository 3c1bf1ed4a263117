"""Waking each job at its time, on threads in the background."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from apscheduler.executors.pool import ThreadPoolExecutor
from apscheduler.schedulers.background import BackgroundScheduler

from kernel.diagnostics import logger
from kernel.errors import InvalidInput
from kernel.log import Log

from .config import JobSpec, specs_of
from .runner import Runner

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
