"""`kernel status`: what needs a person, on one screen."""

from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from typing import TYPE_CHECKING, TypeVar

import typer

import projections
from kernel.log import journal_of
from projections.timeline import signature
from projections.wording import command_line, counted, duration

from .options import JsonOption, LogOption, reading
from .output import one_line, print_json, say

if TYPE_CHECKING:
    from projections.reports.failures import FailureGroup
    from projections.unattended.status import OpenRun, WaitingCall

app = typer.Typer()

_T = TypeVar("_T")
_HELD = ("--allow", "--deny")
_CRASHED = "Crashed: go on by the resume job, chat.run() or kernel capture --resume"
_MOST_LINES = 5
_LONGEST_CALL = 70


@app.command()
def status(target: LogOption = None, as_json: JsonOption = False) -> None:
    """Show what needs a person, what is running and what is new.

    It exits with 1 if a call is held or uncertain, or a run has crashed.
    """
    with reading(target) as log:
        found = projections.status(log)
        name = target and journal_of(log).store.name

    def held(call: "WaitingCall") -> list[str]:
        ways = (command_line("settle", call.session, call.seq, way, log=name) for way in _HELD)
        return [_call(call), *ways]

    def uncertain(call: "WaitingCall") -> list[str]:
        key = f", idempotency key {call.idempotency_key}" if call.idempotency_key else ""
        return [_call(call) + key, command_line("pending", call.session, log=name)]

    def run(run: "OpenRun") -> list[str]:
        line = f"{run.session}  run {run.run}, for {_age(run.since)}"
        return [line, command_line("replay", run.session, log=name)]

    def failure(group: "FailureGroup") -> list[str]:
        what = " ".join(filter(None, [group.kind.replace("_", " "), group.tool]))
        line = f"{'new' if group.new else 'rising'}  {what}: {group.pattern} ({group.count:,}×)"
        return [line, command_line("failures", None, "--since=1d", "--kind", group.kind, log=name)]

    if as_json:
        print_json(found)
    else:
        _section("Waiting for approval", found.held, held, "yellow")
        _section("May have run: find out, then settle", found.uncertain, uncertain, "bold red")
        _section(_CRASHED, found.crashed, run, "bold red")
        _section("Running", found.running, run, "bold")
        _section("Failures that are new or rising in the last day", found.failures, failure, "red")
        if not found.needs_a_person:
            say("Nothing needs a person.", "green")
    raise typer.Exit(int(found.needs_a_person))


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
