"""`kernel jobs`."""

import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from threading import Event, Lock
from typing import TYPE_CHECKING, Annotated

import typer

import kernel
from kernel.events import Job
from projections.wording import duration

from .options import JsonOption, LogOption, reading
from .output import Styled, one_line, print_json, say, table, warn

if TYPE_CHECKING:
    from projections.jobs.ledger import JobInfo
    from projections.jobs.scheduler import Runner

app = typer.Typer(name="jobs", help="Run or list scheduled jobs.")

_CONFIG = Path("kernel.toml")
_STYLES = {"ok": "green", "failed": "bold red", "running": "yellow"}


@app.command("run")
def run_jobs(
    config: Annotated[
        Path, typer.Option(metavar="FILE", help="The TOML file, with a [jobs.NAME] for each job.")
    ] = _CONFIG,
    once: Annotated[
        bool,
        typer.Option(
            "--once", help="Run those that are due or have never run, then exit: 1 if any failed."
        ),
    ] = False,
    target: LogOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run jobs on their schedules, and print each outcome.

    SIGTERM or Ctrl-C waits for the jobs that are running; a second one does not.
    """
    statuses: set[str] = set()
    printing = Lock()

    def show(outcome: Job) -> None:
        with printing:
            statuses.add(outcome.status)
            _show_outcome(outcome, as_json)

    with _until_signalled() as stopping:
        from projections.jobs.config import read_specs
        from projections.jobs.scheduler import Runner

        specs = read_specs(config)
        try:
            reading(target).close()
        except kernel.NotFound:
            warn("There is no log there yet, so the jobs will run on a new one.")
        with kernel.open(target) as log:
            runner = Runner(log, specs, show, stopping)
            if once:
                runner.run_once()
            else:
                _keep_running(runner)
    if once and not (statuses or as_json or stopping.is_set()):
        print("No job is due.", file=sys.stderr)
    if once and "failed" in statuses:
        raise typer.Exit(1)


@app.command("list")
def list_jobs(
    config: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="List this file's jobs. By default kernel.toml's or, with no such file, all that "
            "have been scheduled on the log.",
        ),
    ] = None,
    target: LogOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show each job's last outcome and next time."""
    from projections.jobs import scheduler as listing
    from projections.jobs.config import read_specs

    specs = read_specs(config or _CONFIG) if config or _CONFIG.exists() else None
    try:
        log = reading(target)
    except kernel.NotFound:
        if specs is None:
            raise
        warn("There is no log there yet, so no job has run.")
        log = kernel.open(":memory:")
    with log:
        found = listing.list_jobs(log, specs)
    if as_json:
        print_json(found)
    elif found:
        headers = ["job", "schedule", "next (UTC)", "last (UTC)", "outcome", "took", "detail"]
        table(headers, map(_row, found), right=["took"])
    else:
        say("No jobs have been scheduled on this log. `kernel jobs run` does that.")


def _keep_running(runner: "Runner") -> None:
    from projections.jobs.scheduler import in_background

    names = ", ".join(spec.name for spec in runner.specs)
    print(f"Scheduled {names}. Ctrl-C stops.", file=sys.stderr, flush=True)
    with in_background(runner, lambda name, error: warn(f"{name}: {error}")):
        # Waiting on the event would hold the lock that the signal handler needs.
        while not runner.stopping.is_set():
            time.sleep(0.1)


@contextmanager
def _until_signalled() -> Iterator[Event]:
    stopping = Event()

    def stop(number: int, _: object) -> None:
        for each in before:
            signal.signal(each, signal.SIG_DFL)
        stopping.set()
        if number == signal.SIGINT:
            # The interrupted code may be inside a write to sys.stderr.
            os.write(2, b"Waiting for any job that is running. Ctrl-C again does not wait.\n")

    before = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)}
    for number in before:
        signal.signal(number, stop)
    try:
        yield stopping
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _show_outcome(outcome: Job, as_json: bool) -> None:
    if as_json:
        print_json({name: getattr(outcome, name) for name in Job.__struct_fields__})
        return
    took = "" if outcome.duration is None else f" in {duration(outcome.duration)}"
    detail = f": {outcome.detail}" if outcome.detail else ""
    line = f"{_second(datetime.now(UTC))}Z {outcome.name} {outcome.status}{took}{detail}"
    say(one_line(line), "red" if outcome.status == "failed" else "")


def _row(job: "JobInfo") -> list[object]:
    return [
        job.name,
        job.schedule,
        "due now" if job.next <= datetime.now(UTC) else _second(job.next),
        _second(job.last) if job.last else "never",
        Styled(job.status, _STYLES[job.status]) if job.status else "",
        "" if job.duration is None else duration(job.duration),
        job.detail or "",
    ]


def _second(at: datetime) -> str:
    return f"{at:%Y-%m-%d %H:%M:%S}"
