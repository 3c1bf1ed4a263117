"""`kernel pending`, `settle` and `fork`: carrying on after a crash, or from an earlier point."""

from typing import Annotated

import msgspec
import typer
from msgspec.structs import replace

import kernel
from kernel.log import journal_of
from kernel.redaction import redact_data
from kernel.runs import in_log
from projections.timeline import caption, signature
from projections.wording import command_line

from .options import (
    EverySessionArgument,
    JsonOption,
    LogOption,
    SecretsOption,
    SessionArgument,
    argument,
    find_session,
    flag,
    log_name,
    option,
    reading,
    writing,
)
from .output import print_json, say, show, table

app = typer.Typer()

_IF_UNCERTAIN = (
    "--output and what it returned, --error and how it failed, or --allow if it did not run"
)


@app.command()
def pending(
    session: EverySessionArgument = None,
    secrets: SecretsOption = False,
    target: LogOption = None,
    as_json: JsonOption = False,
) -> None:
    """List the tool calls that have no result."""
    with reading(target) as log:
        chat = None if session is None else find_session(log, session)
        calls = chat.pending() if chat else in_log(journal_of(log))
        name = log_name(log, target)
    if not secrets:
        calls = [replace(call, arguments=redact_data(call.arguments)) for call in calls]
    if as_json:
        print_json(calls, secrets=True)
    elif not calls:
        say("No call is waiting for a result.")
    else:
        rows = [
            (c.session, c.seq, _state(c), c.idempotency_key or "", signature(c.name, c.arguments))
            for c in calls
        ]
        table(["session", "seq", "state", "idempotency key", "call"], rows, right=["seq"])
        if first := next((call for call in calls if not call.running), None):
            # The command is refused without one of the options, so pasting it decides nothing.
            say(f"\n{command_line('settle', first.session, first.seq, log=name)}", "dim")
            say(f"Add {_IF_UNCERTAIN if first.uncertain else '--allow or --deny'}.", "dim")


@app.command()
def settle(
    session: SessionArgument,
    seq: Annotated[int, argument("The call, as `kernel pending` lists it.")],
    output: Annotated[str | None, option("TEXT", "It ran, with this result.")] = None,
    error: Annotated[
        str | None, option("TEXT", "It failed, with this error; with --deny, the reason.")
    ] = None,
    allow: Annotated[bool, flag("--allow", "Let it run, once.")] = False,
    deny: Annotated[bool, flag("--deny", "Do not let it run.")] = False,
    target: LogOption = None,
    as_json: JsonOption = False,
) -> None:
    """Record what became of an open call, or allow or deny it."""
    if sum([output is not None, error is not None and not deny, allow, deny]) != 1:
        raise typer.BadParameter("give one of --output, --error, --allow and --deny.")
    with writing(target) as log:
        record = find_session(log, session).settle(
            seq,
            output=msgspec.UNSET if output is None else output,
            error=error,
            allow=allow if allow or deny else None,
        )
    answered = f"is answered: {caption(record.event).text}"
    outcome = "will run when the agent next resumes." if allow else answered
    show(record, as_json, f"Call {seq} {outcome}")


@app.command()
def fork(
    session: SessionArgument,
    upto: Annotated[
        int | None, option("SEQ", "The last event to share. By default, the latest.")
    ] = None,
    id: Annotated[str | None, option("NAME", "The new session's id.", "--id")] = None,
    target: LogOption = None,
    as_json: JsonOption = False,
) -> None:
    """Start a session that shares another's past."""
    with writing(target) as log:
        chat = find_session(log, session)
        branch = chat.fork(upto, id)
        (record,) = branch.events(last=1)
    made = {"session": branch.id, "parent": chat.id, "upto": record.seq - 1}
    show(made, as_json, f"{branch.id} shares events 1 to {record.seq - 1} of {chat.id}.")


def _state(call: kernel.PendingCall) -> str:
    if call.running:
        return "running"
    if call.equals:
        return f"repeats {call.equals.seq}, which may have run"
    if call.reason == "unguarded":
        return "not known"
    if call.uncertain:
        return "may have run"
    return "held" if call.held else "allowed" if call.allowed else "not run"
