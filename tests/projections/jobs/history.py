"""Running jobs once, and giving them a past."""

from datetime import UTC, datetime, timedelta
from pathlib import Path

from kernel.events import Job
from projections.jobs.config import specs_of
from projections.jobs.ledger import Ledger
from projections.jobs.scheduler import Scheduler


def once(log, jobs, folder=Path()):
    outcomes = []
    Scheduler(log, specs_of(jobs, folder), outcomes.append).run_once()
    return outcomes


def ago(**span):
    return datetime.now(UTC) - timedelta(**span)


def ran(log, name, at, status="ok"):
    ledger = Ledger(log)
    attempt = ledger.claim(name, ledger.last(name), at, at)
    ledger.finish(attempt, Job(name, status, at))


def recorded(log, status):
    events = (record.event for record in log.read())
    return [event for event in events if isinstance(event, Job) and event.status == status]
