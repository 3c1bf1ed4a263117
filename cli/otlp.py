"""`kernel otlp`."""

from typing import Annotated

import typer

import kernel
from projections.reports.filters import Filters
from projections.wording import counted

from .options import (
    EverySessionArgument,
    JsonOption,
    LogOption,
    filtered,
    find_source,
    flag,
    option,
    reading,
    writing,
)
from .output import show, warn

app = typer.Typer()


@app.command()
@filtered
def otlp(
    session: EverySessionArgument = None,
    endpoint: Annotated[
        str | None,
        option(
            "URL",
            "The collector's OTLP/HTTP address. By default $OTEL_EXPORTER_OTLP_ENDPOINT, "
            "then http://localhost:4318.",
        ),
    ] = None,
    follow: Annotated[
        bool, flag("--follow", "Keep sending what is new, from where it last stopped.")
    ] = False,
    content: Annotated[
        bool, flag("--content", "Send messages, arguments and results, secrets masked.")
    ] = False,
    *,
    filters: Filters,
    target: LogOption = None,
    as_json: JsonOption = False,
) -> None:
    """Send runs to a tracing service, as OpenTelemetry spans."""
    from projections.otlp.collector import Collector
    from projections.otlp.sending import Follower, send

    if follow and session is not None:
        raise typer.BadParameter(
            "it follows the whole log. Name no session.", param_hint="--follow"
        )
    collector = Collector(endpoint, content)
    if follow:
        try:
            with writing(target) as log:
                spans = Follower(log, collector, filters).until_stopped(warn)
        except kernel.ReadOnlyLog:
            warn("The log is read-only and cannot keep a checkpoint, so a restart sends all again.")
            with reading(target) as log:
                spans = Follower(log, collector, filters).until_stopped(warn)
    else:
        with reading(target) as log:
            spans = send(find_source(log, session), collector, filters)
    show({"spans": spans}, as_json, f"Sent {counted(spans, 'span')}.")
