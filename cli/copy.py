"""Moving a log between SQLite and PostgreSQL."""

from typing import Annotated

import typer

from projections.wording import counted

from .options import JsonOption
from .output import one_line, print_json, progress, say

app = typer.Typer()


@app.command()
def copy(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="The log: a path or a URL.")],
    target: Annotated[
        str, typer.Argument(metavar="TARGET", help="A new path or URL, or an earlier copy.")
    ],
    as_json: JsonOption = False,
) -> None:
    """Copy a log between SQLite and PostgreSQL, and verify that the chains are equal.

    Agents may go on writing to the source. Run it again to resume, or to bring later events and
    erasures. A target with events of its own is refused.
    """
    from kernel.files.copying import copy_log

    with progress("Copying") as advance:
        done = copy_log(source, target, progress=advance)
    if as_json:
        print_json(done)
        return
    earlier = f", {done.events - done.added:,} there already" if done.added < done.events else ""
    say(one_line(f"Copied to {done.target}: {counted(done.added, 'new event')}{earlier}."))
    if done.erased:
        say(f"Erased {done.erased:,} there, as in the source.")
    say("The chains are equal.")
    say(f"Digest: {done.digest}")
