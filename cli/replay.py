"""`kernel replay`, `tail` and `view`."""

from collections.abc import Iterable
from datetime import tzinfo
from typing import Annotated

import typer

import kernel
import projections
from kernel.events import Damaged, tag_of
from kernel.inputs import in_zone, zone
from kernel.log import journal_of, stream_of
from kernel.progress import stage
from kernel.redaction import redact_record
from projections.conversation import masked
from projections.reports.filters import Filters
from projections.timeline import caption, what_went_wrong
from projections.wording import counted

from .options import (
    EverySessionArgument,
    JsonOption,
    LatestSessionArgument,
    LogOption,
    PortOption,
    SecretsOption,
    ToOption,
    TzOption,
    argument,
    filtered,
    find_session,
    flag,
    log_name,
    option,
    reading,
    writing,
)
from .output import one_line, print_json, say, show, tell

app = typer.Typer()


@app.command()
def replay(
    session: LatestSessionArgument = None,
    start: Annotated[int | None, option("SEQ", "Begin at this event.", "--from", min=1)] = None,
    upto: Annotated[int | None, option("SEQ", "Stop after this event.", min=1)] = None,
    run: Annotated[int | None, option("N", "Only this run.", min=1)] = None,
    errors: Annotated[
        bool, flag("--errors", "List only what went wrong, with its call and user turn.")
    ] = False,
    full: Annotated[bool, flag("--full", "Fold nothing, and show tracebacks.")] = False,
    to: ToOption = None,
    everything: Annotated[
        bool, flag("--all", "Rebuild every projection and print the totals.")
    ] = False,
    tz: TzOption = None,
    secrets: SecretsOption = False,
    target: LogOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show a session as a timeline, run by run."""
    if everything and (session or upto or run or to):
        raise typer.BadParameter("it takes no session, --upto, --run or --to.", param_hint="--all")
    if (start or errors) and (everything or to):
        raise typer.BadParameter("--from and --errors go with neither --to nor --all.")
    if start and upto and start > upto:
        raise typer.BadParameter(f"{start} is after --upto {upto}.", param_hint="--from")
    with reading(target) as log:
        if everything:
            _rebuild(log, as_json)
            return
        chat = find_session(log, session)
        records: Iterable[kernel.Record] = stream_of(chat).read(upto=upto)
        if run is not None:
            records = [record for record in records if record.run == run]
            if not records:
                raise kernel.NotFound(
                    f'Session "{chat.id}" has no run {run}. Leave out --run to see them all.'
                )
        if errors:
            records = what_went_wrong(list(records))
        if start is not None:
            if start > (last := stream_of(chat).now().seq):
                raise kernel.NotFound(f'Session "{chat.id}" ends at event {last}. Begin earlier.')
            records = (record for record in records if record.seq >= start)
        shown = records if secrets else map(redact_record, records)
        if to is not None:
            end = upto if run is None else max(record.seq for record in records)
            history = projections.history(chat, upto=end)
            print_json((history if secrets else masked(history)).to(to), secrets=True)
        elif as_json:
            for record in shown:
                if type(record.event) is not Damaged:
                    print_json(record, secrets=True)
        elif errors:
            _show_errors(list(shown), zone(tz), full)
        else:
            from .timeline import Timeline

            Timeline(chat, upto, full, zone(tz)).draw(records, secrets)


def _show_errors(records: list[kernel.Record], tz: tzinfo, full: bool) -> None:
    if not records:
        say("No errors.", "green")
    for record in records:
        if tag_of(record.event) == "user":
            say(f"Run {record.run}", "bold")
        _show(record, tz, full)
        if full and (traceback := getattr(record.event, "traceback", None)):
            say(traceback.rstrip(), "dim")


@app.command()
def tail(
    session: EverySessionArgument = None,
    lines: Annotated[int, option("N", "How many events.", "--lines", "-n", min=0)] = 20,
    follow: Annotated[bool, flag("--follow", "Go on printing events as they come.", "-f")] = False,
    tz: TzOption = None,
    secrets: SecretsOption = False,
    target: LogOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show the last events."""

    def emit(record: kernel.Record) -> None:
        record = record if secrets else redact_record(record)
        print_json(record, secrets=True) if as_json else _show(record, zone(tz))

    with reading(target) as log:
        chat = None if session is None else find_session(log, session)
        end = journal_of(log).store.settled(0)
        last = list(chat.events(last=lines)) if chat else _last(log, lines, end)
        for record in last:
            emit(record)
        if follow:
            try:
                for record in log.follow(max([end, *(record.position for record in last)])):
                    if chat is None or record.session == chat.id:
                        emit(record)
            except KeyboardInterrupt:
                return


def _last(log: kernel.Log, count: int, end: int) -> list[kernel.Record]:
    # Positions may skip, so look further back until there are enough.
    span = count
    while True:
        found = list(log.read(max(0, end - span)))
        if len(found) >= count or span >= end:
            return found[max(0, len(found) - count) :]
        span *= 4


def _show(record: kernel.Record, tz: tzinfo, full: bool = False) -> None:
    from rich.text import Text

    label, text, style = caption(record.event)
    at = in_zone(record.at, tz)
    say(
        Text.assemble(
            (f"{at:%m-%d %H:%M:%S %Z}  {one_line(record.session)} {record.seq:<4} ", "dim"),
            (f"{label:<10} ", style),
            one_line(text) if full else one_line(text[:160]) + "…" * (len(text) > 160),
        )
    )


def _rebuild(log: kernel.Log, as_json: bool) -> None:
    with stage("Replaying") as advance:
        totals = projections.refresh(log, rebuild=True, progress=advance)
    numbers = totals.sessions, totals.runs, totals.tool_calls, totals.failures
    held = ", ".join(map(counted, numbers, ("session", "run", "tool call", "failure")))
    show(totals, as_json, f"Replayed {counted(totals.events, 'event')}: {held}.")


@app.command()
@filtered
def view(
    session: Annotated[str | None, argument("Open at this session.")] = None,
    port: PortOption = 0,
    no_open: Annotated[bool, flag("--no-open", "Do not open a browser.")] = False,
    write: Annotated[bool, flag("--write", "Let the page settle calls and rate runs.")] = False,
    *,
    filters: Filters,
    target: LogOption = None,
    as_json: JsonOption = False,
) -> None:
    """Browse the log: what the agent did, and what the model saw."""
    import secrets
    import socket
    import webbrowser
    from threading import Thread

    from projections.web.links import address, as_query
    from projections.web.server import serve, ticket_for

    with (writing if write else reading)(target) as log:
        id = session and find_session(log, session).id
        try:
            listener = socket.create_server(("127.0.0.1", port))
        except OSError as error:
            raise kernel.InvalidInput(
                f"Port {port} cannot be used: {error.strerror}. "
                "Choose another, or leave out --port."
            ) from None
        with listener:
            token = secrets.token_urlsafe(24)
            page = address("/session" if id else "/", token, id=id, **as_query(filters))
            url = f"http://127.0.0.1:{listener.getsockname()[1]}{page}"
            if as_json:
                print_json({"url": url}, secrets=True)
            else:
                print(url, flush=True)
                can = "read the log, and allow its calls" if write else "read the log"
                tell(f"Anyone on this machine with this link can {can}.\nPress Ctrl+C to stop.")
            if not no_open:
                once = url.replace(token, ticket_for(token))
                # A browser that runs in the terminal would keep the server from starting.
                Thread(target=webbrowser.open, args=[once], daemon=True).start()
            serve(log, token, listener, log_name(log, target), write)
