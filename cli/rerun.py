"""`kernel rerun`."""

import os
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from importlib import import_module
from typing import TYPE_CHECKING, Annotated, Any

import typer

import kernel
import projections
from projections.reports.filters import Filters
from projections.wording import counted

from .options import (
    EverySessionArgument,
    JsonOption,
    LogOption,
    StatusOption,
    filtered,
    find_source,
    reading,
)
from .output import one_line, print_json, progress, say, warn

if TYPE_CHECKING:
    from projections.rerunning.many import Reruns

app = typer.Typer()

_EXAMPLES = 3


@app.command()
@filtered
def rerun(
    agent: Annotated[
        str,
        typer.Argument(
            metavar="module:function", help="A function that takes a rerun and runs your agent."
        ),
    ],
    session: EverySessionArgument = None,
    run: Annotated[
        int | None, typer.Option("--run", min=1, metavar="N", help="Only this run of the session.")
    ] = None,
    live_tool: Annotated[
        list[str] | None,
        typer.Option("--live-tool", metavar="NAME", help="Really run this tool. May be repeated."),
    ] = None,
    ignore: Annotated[
        list[str] | None,
        typer.Option("--ignore", metavar="REGEX", help="Text that may differ. May be repeated."),
    ] = None,
    status: StatusOption = None,
    *,
    filters: Filters,
    target: LogOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run your agent again, offline, against what was recorded.

    It takes each session that has one of the chosen runs, and exits with 1 if any diverges.
    """
    from projections.rerunning import many

    if run is not None and session is None:
        raise typer.BadParameter("name the session that has this run.", param_hint="--run")
    # The agent's own printing is no part of the report.
    with reading(target) as log, redirect_stdout(sys.stderr):
        function = _function(agent)
        source = find_source(log, session)
        chosen = projections.runs(source, **filters, status=status, limit=None).latest
        chats = many.conversations(log, (each.session for each in reversed(chosen)))
        if isinstance(source, kernel.Session):
            chats = [source] if chats else []
        for name in many.never_called(live_tool or (), chats, run) if chats else ():
            warn(f"No chosen recording calls a tool named {name!r}. Check --live-tool.")
        differences: list[kernel.Diverged] = []
        with progress("Rerunning") as advance:
            for done, chat in enumerate(chats):
                advance(done, len(chats))
                again = projections.rerun(
                    chat, run=run, live_tools=live_tool or (), ignore=ignore or ()
                )
                differences += filter(None, [many.first_difference(chat, again, function)])
    found = many.grouped(len(chats), differences)
    print_json(found) if as_json else _show(found)
    raise typer.Exit(1 if differences else 0)


def _function(name: str) -> Callable[[Any], object]:
    module, _, function = name.rpartition(":")
    if not (module and function):
        raise typer.BadParameter(f"{name!r} is not MODULE:FUNCTION, such as my_agent:again.")
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        found = getattr(import_module(module.removesuffix(".py").replace("/", ".")), function, None)
    except Exception as error:
        raise typer.BadParameter(
            f"{module} cannot be imported from this folder: {type(error).__name__}: {error}."
        ) from error
    if not callable(found):
        raise typer.BadParameter(f"{module} has no function {function}.")
    return found  # type: ignore[no-any-return]


def _show(found: "Reruns") -> None:
    if not found.total:
        say("No recording to rerun. `kernel runs` lists what there is.")
        return
    diverged = f", {found.total - found.same:,} diverged" * bool(found.groups)
    summary = f"Reran {counted(found.total, 'recording')}: {found.same:,} the same{diverged}."
    say(summary, "bold" if found.groups else "green")
    for group in found.groups:
        say()
        say(f"{group.count:,}×  {one_line(group.message)}", "bold red")
        for line in group.diff.splitlines():
            say(f"    {line}", "green" if line.startswith("+") else "red")
        if others := [one_line(place.session) for place in group.examples[1:]]:
            more = ", …" * (len(others) > _EXAMPLES)
            say(f"    also in {', '.join(others[:_EXAMPLES])}{more}", "dim")
