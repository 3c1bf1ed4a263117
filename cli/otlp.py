"""`kernel otlp`."""

import signal
import time
from typing import TYPE_CHECKING, Annotated

import typer

import kernel
from projections.reports.filters import Filters
from projections.wording import counted

from .options import (
    EverySessionArgument,
    JsonOption,
    LogOption,
    filtered,
    find_session,
    reading,
    writing,
)
from .output import print_json, say, warn

if TYPE_CHECKING:
    from projections.otlp.collector import Collector

app = typer.Typer()

_PAUSE_SECONDS = 2.0


@app.command()
@filtered
def otlp(
    session: EverySessionArgument = None,
    endpoint: Annotated[
        str | None,
        typer.Option(
            metavar="URL",
            help="The collector's OTLP/HTTP address. By default $OTEL_EXPORTER_OTLP_ENDPOINT, "
            "then http://localhost:4318.",
        ),
    ] = None,
    follow: Annotated[
        bool, typer.Option("--follow", help="Keep sending what is new, from where it last stopped.")
    ] = False,
    content: Annotated[
        bool,
        typer.Option("--content", help="Send messages, arguments and results, secrets masked."),
    ] = False,
    *,
    filters: Filters,
    target: LogOption = None,
    as_json: JsonOption = False,
) -> None:
    """Send runs to a tracing service, as OpenTelemetry spans."""
    from projections.otlp.collector import Collector
    from projections.otlp.sending import send

    if follow and session is not None:
        raise typer.BadParameter(
            "it follows the whole log. Name no session.", param_hint="--follow"
        )
    collector = Collector(endpoint, content)
    if follow:
        try:
            with writing(target) as log:
                spans = _follow(log, collector, filters)
        except kernel.ReadOnlyLog:
            warn("The log is read-only and cannot keep a checkpoint, so a restart sends all again.")
            with reading(target) as log:
                spans = _follow(log, collector, filters)
    else:
        with reading(target) as log:
            chat = None if session is None else find_session(log, session)
            spans = send(log, chat, collector, filters)
    if as_json:
        print_json({"spans": spans})
    else:
        say(f"Sent {counted(spans, 'span')}.")


def _follow(log: kernel.Log, collector: "Collector", filters: Filters) -> int:
    from projections.otlp.collector import Rejected, Undelivered
    from projections.otlp.sending import Follower

    follower, failing = Follower(log, collector, filters), False
    # It may be stopped at any moment, since the checkpoint moves only after a delivery.
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        while True:
            try:
                follower.catch_up()
                failing = False
            except Rejected as error:
                warn(str(error))
            except (Undelivered, kernel.LockTimeout, kernel.ConnectionLost) as error:
                if not failing:
                    warn(f"{error} Nothing is lost; trying again.")
                failing = True
            time.sleep(_PAUSE_SECONDS)
    except KeyboardInterrupt:
        return follower.spans
    finally:
        signal.signal(signal.SIGTERM, before)
