"""`kernel proxy`: the relay, for programs that we do not start."""

import time
from contextlib import suppress
from typing import Annotated

import typer

import kernel
from kernel.log import journal_of

from .options import (
    JsonOption,
    LogOption,
    MaxCostOption,
    MaxStepsOption,
    MaxTokensOption,
    RedactOption,
    RunTagOption,
    limits_of,
    parse_tags,
)
from .output import print_json

app = typer.Typer()


@app.command()
def proxy(
    port: Annotated[
        int, typer.Option(min=0, max=65535, metavar="N", help="The port. 0 picks a free one.")
    ] = 8431,
    tag: RunTagOption = None,
    redact: RedactOption = False,
    max_steps: MaxStepsOption = None,
    max_tokens: MaxTokensOption = None,
    max_cost: MaxCostOption = None,
    target: LogOption = None,
    as_json: JsonOption = False,
) -> None:
    """Record any program that is given these base URLs."""
    from kernel.capture.command import handling
    from kernel.capture.recorder import Capture
    from kernel.capture.relay import Relay, upstreams
    from kernel.redaction.sealing import token_for

    tags, limits = parse_tags(tag), limits_of(max_steps, max_tokens, max_cost)
    relay, stops = Relay(upstreams(), port, token_for("the relay")), list[int]()
    with (
        kernel.open(target, redact=redact or None, limits=limits) as log,
        handling(["SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK"], stops.append),
        # A capture raises it again as it ends. Here it was a client's, which has been told.
        suppress(kernel.LimitExceeded),
        Capture(journal_of(log), None, tags, every_thread=True),
        relay,
    ):
        if as_json:
            print_json({"urls": relay.urls}, secrets=True)
        else:
            print(*(f"{key}={url}" for key, url in relay.variables.items()), sep="\n", flush=True)
            typer.echo("Give these to your program. Press Ctrl+C to stop.", err=True)
        # On Windows a signal would not end a wait for a lock.
        while not stops:
            time.sleep(0.1)
