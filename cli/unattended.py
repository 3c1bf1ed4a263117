"""`kernel status` and `kernel jobs`: what needs a person, and what is done without one."""

import os
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from threading import Event, Lock
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer
from msgspec.structs import asdict

import kernel
import projections
from kernel.events import Job
from projections.timeline import signature
from projections.wording import command_line, counted, duration

from .options import JsonOption, LogOption, flag, log_name, option, reading
from .output import Styled, one_line, say, show, table, tell, warn

if TYPE_CHECKING:
    from projections.jobs.ledger import JobInfo
    from projections.reports.failures import FailureGroup
    from projections.unattended.status import OpenRun, Status, WaitingCall

app = typer.Typer()
jobs = typer.Typer(help="Run or list scheduled jobs.")
app.add_typer(jobs, name="jobs")

_T = TypeVar("_T")
_CRASHED = "Crashed: go on by the resume job, chat.run() or kernel capture --resume"
_MOST_LINES = 5
_LONGEST_CALL = 70
_CONFIG = Path("kernel.toml")
_STYLES = {"ok": "green", "failed": "bold red", "running": "yellow"}
_SECOND = "%Y-%m-%d %H:%M:%S"


@app.command()
def status(target: LogOption = None, as_json: JsonOption = False) -> None:
    """Show what needs a person, what is running and what is new.

    It exits with 1 if a call is held or uncertain, or a run has crashed.
    """
    with reading(target) as log:
        found = projections.status(log)
        show(found, as_json, lambda found: _show_status(found, log_name(log, target)))
    raise typer.Exit(int(found.needs_a_person))


def _show_status(found: "Status", log: str | None) -> None:
    """Each item is a line, and then the commands to run next."""

    def held(call: "WaitingCall") -> list[str]:
        ways = ("--allow", "--deny")
        commands = (command_line("settle", call.session, call.seq, way, log=log) for way in ways)
        return [_call(call), *commands]

    def uncertain(call: "WaitingCall") -> list[str]:
        key = f", idempotency key {call.idempotency_key}" if call.idempotency_key else ""
        return [_call(call) + key, command_line("pending", call.session, log=log)]

    def run(run: "OpenRun") -> list[str]:
        line = f"{run.session}  run {run.run}, for {_age(run.since)}"
        return [line, command_line("replay", run.session, log=log)]

    def failure(group: "FailureGroup") -> list[str]:
        what = " ".join(filter(None, [group.kind.replace("_", " "), group.tool]))
        line = f"{'new' if group.new else 'rising'}  {what}: {group.pattern} ({group.count:,}×)"
        return [line, command_line("failures", None, "--since=1d", "--kind", group.kind, log=log)]

    _section("Waiting for approval", found.held, held, "yellow")
    _section("May have run: find out, then settle", found.uncertain, uncertain, "bold red")
    _section(_CRASHED, found.crashed, run, "bold red")
    _section("Running", found.running, run, "bold")
    _section("Failures that are new or rising in the last day", found.failures, failure, "red")
    if not found.needs_a_person:
        say("Nothing needs a person.", "green")


def _section(title: str, items: Sequence[_T], lines: Callable[[_T], list[str]], style: str) -> None:
    if not items:
        return
    say(f"{title} ({len(items):,})", style)
    for item in items[:_MOST_LINES]:
        line, *commands = lines(item)
        say(f"  {one_line(line)}")
        for command in commands:
            say(f"    {command}", "dim")
    if len(items) > _MOST_LINES:
        say(f"  and {counted(len(items) - _MOST_LINES, 'other')}, which --json lists", "dim")
    say()


def _call(call: "WaitingCall") -> str:
    made = signature(call.name, call.arguments)
    made = made if len(made) <= _LONGEST_CALL else made[: _LONGEST_CALL - 1] + "…"
    return f"{call.session}  {made}, for {_age(call.since)}"


def _age(since: datetime) -> str:
    return duration(max((datetime.now(UTC) - since).total_seconds(), 1))


@jobs.command("run")
def run_jobs(
    config: Annotated[
        Path, option("FILE", "The TOML file, with a [jobs.NAME] for each job.")
    ] = _CONFIG,
    once: Annotated[
        bool,
        flag("--once", "Run those that are due or have never run, then exit: 1 if any failed."),
    ] = False,
    target: LogOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run jobs on their schedules, and print each outcome.

    SIGTERM or Ctrl-C waits for the jobs that are running; a second one does not.
    """
    statuses, printing = set[str](), Lock()

    def heard(outcome: Job) -> None:
        with printing:
            statuses.add(outcome.status)
            show(asdict(outcome), as_json, lambda _: _show_outcome(outcome))

    with _until_signalled() as stopping:
        from projections.jobs.config import read_specs
        from projections.jobs.scheduler import Scheduler

        specs = read_specs(config)
        try:
            reading(target).close()
        except kernel.NotFound:
            warn("There is no log there yet, so the jobs will run on a new one.")
        with kernel.open(target) as log:
            scheduler = Scheduler(log, specs, heard, stopping)
            if once:
                scheduler.run_once()
            else:
                tell(f"Scheduled {', '.join(spec.name for spec in specs)}. Ctrl-C stops.")
                with scheduler.in_background(warn):
                    # Waiting on the event would hold the lock that the signal handler needs.
                    while not stopping.is_set():
                        time.sleep(0.1)
    if once and not (statuses or as_json or stopping.is_set()):
        tell("No job is due.")
    raise typer.Exit(int(once and "failed" in statuses))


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


def _show_outcome(outcome: Job) -> None:
    took = "" if outcome.duration is None else f" in {duration(outcome.duration)}"
    detail = f": {outcome.detail}" if outcome.detail else ""
    line = f"{datetime.now(UTC):{_SECOND}}Z {outcome.name} {outcome.status}{took}{detail}"
    say(one_line(line), "red" if outcome.status == "failed" else "")


@jobs.command("list")
def list_jobs(
    config: Annotated[
        Path | None,
        option(
            "FILE",
            "List this file's jobs. By default kernel.toml's or, with no such file, all that "
            "have been scheduled on the log.",
        ),
    ] = None,
    target: LogOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show each job's last outcome and next time."""
    from projections.jobs.config import read_specs
    from projections.jobs.ledger import Ledger

    timings = None
    if config or _CONFIG.exists():
        timings = {spec.name: spec.timing for spec in read_specs(config or _CONFIG)}
    try:
        log = reading(target)
    except kernel.NotFound:
        if timings is None:
            raise
        warn("There is no log there yet, so no job has run.")
        log = kernel.open(":memory:")
    with log:
        show(Ledger(log).listed(timings), as_json, _show_jobs)


def _show_jobs(found: "list[JobInfo]") -> None:
    if not found:
        return say("No jobs have been scheduled on this log. `kernel jobs run` does that.")
    rows = (
        [
            job.name,
            job.schedule,
            "due now" if job.next <= datetime.now(UTC) else f"{job.next:{_SECOND}}",
            f"{job.last:{_SECOND}}" if job.last else "never",
            Styled(job.status, _STYLES[job.status]) if job.status else "",
            "" if job.duration is None else duration(job.duration),
            job.detail or "",
        ]
        for job in found
    )
    headers = ["job", "schedule", "next (UTC)", "last (UTC)", "outcome", "took", "detail"]
    return table(headers, rows, right=["took"])
