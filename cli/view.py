"""`kernel view`."""

from typing import Annotated

import typer

import kernel
from kernel.log import journal_of
from projections.reports.filters import Filters

from .options import JsonOption, LogOption, filtered, find_session, reading, writing
from .output import print_json

app = typer.Typer()


@app.command()
@filtered
def view(
    session: Annotated[str | None, typer.Argument(help="Open at this session.")] = None,
    port: Annotated[
        int, typer.Option(min=0, max=65535, metavar="N", help="The port. 0 picks a free one.")
    ] = 0,
    no_open: Annotated[bool, typer.Option("--no-open", help="Do not open a browser.")] = False,
    write: Annotated[
        bool, typer.Option("--write", help="Let the page settle calls and rate runs.")
    ] = False,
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

    from projections.viewer.links import address, as_query
    from projections.viewer.server import serve, ticket_for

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
                typer.echo(f"Anyone on this machine with this link can {can}.", err=True)
                typer.echo("Press Ctrl+C to stop.", err=True)
            if not no_open:
                once = url.replace(token, ticket_for(token))
                # A browser that runs in the terminal would keep the server from starting.
                Thread(target=webbrowser.open, args=[once], daemon=True).start()
            serve(log, token, listener, target and journal_of(log).store.name, write)
