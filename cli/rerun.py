"""`kernel rerun`."""

import os
import sys
from collections.abc import Callable
from contextlib import ExitStack, redirect_stdout
from importlib import import_module
from pathlib import Path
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
    from projections.reruns.batch import Reruns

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
    recording: Annotated[
        list[str] | None,
        typer.Option(
            "--recording",
            metavar="SESSION|FILE|FOLDER",
            help="A session, a fixture or a folder of fixtures. May be repeated.",
        ),
    ] = None,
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
    allow: Annotated[
        list[str] | None,
        typer.Option(
            "--allow", metavar="WHAT", help="A host or program to let out. May be repeated."
        ),
    ] = None,
    update: Annotated[
        bool,
        typer.Option(
            "--update",
            help="Rewrite each fixture in which only prompts, schemas or settings differ. With "
            "--live, store the new run.",
        ),
    ] = False,
    live: Annotated[
        bool, typer.Option("--live", help="Ask the real model from the first difference on.")
    ] = False,
    status: StatusOption = None,
    *,
    filters: Filters,
    target: LogOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run your agent again, offline, against what was recorded.

    With no recording named, it takes each session that has one of the chosen runs. It exits with 1
    if any diverges and was not updated.
    """
    from projections.reruns import batch

    # After --recording, a file or folder comes before a session of the same name.
    paths = {name: Path(name).expanduser() for name in recording or () if _is_path(name)}
    names = [name for name in recording or () if name not in paths] + [*filter(None, [session])]
    files = list(dict.fromkeys(file for at in paths.values() for file in batch.fixtures_at(at)))
    if run is not None and len(names) + len(files) != 1:
        raise typer.BadParameter("name the session or file that has this run.", param_hint="--run")
    if files and (filters or status):
        raise typer.BadParameter("filters choose sessions. Give them to `kernel export` instead.")
    if update and (names or not files):
        raise typer.BadParameter(
            "it rewrites fixtures, never the log. Write them with `kernel export --to fixture -o "
            "FOLDER`, and pass --recording FOLDER.",
            param_hint="--update",
        )
    # The agent's own printing is no part of the report.
    with ExitStack() as opened, redirect_stdout(sys.stderr):
        sources: list[kernel.Session | Path] = [*files]
        if names or not files:
            log = opened.enter_context(_log(target, names))
            for name in dict.fromkeys(names) or [None]:
                sources += batch.chosen(find_source(log, name), status, filters)
        reruns = batch.Batch(_function(agent), live=live)
        with progress("Rerunning") as advance:
            for done, each in enumerate(sources):
                advance(done, len(sources))
                again = projections.rerun(
                    each,
                    run=run,
                    live=live,
                    live_tools=live_tool or (),
                    ignore=ignore or (),
                    allow=allow or (),
                    update=update,
                )
                reruns.run(again, str(each) if isinstance(each, Path) else None)
    for name in sorted({*(live_tool or ())} - reruns.called) if sources else ():
        warn(f"No chosen recording calls a tool named {name!r}. Check --live-tool.")
    found = reruns.summary()
    print_json(found) if as_json else _show(found)
    raise typer.Exit(1 if found.groups else 0)


def _log(target: str | None, names: list[str]) -> kernel.Log:
    try:
        return reading(target)
    except kernel.NotFound as error:
        unknown = f"{names[0]} is neither a file nor a folder. " if names else ""
        raise kernel.NotFound(f"{unknown}{error}") from None


def _is_path(name: str) -> bool:
    """A fixture that is missing should be reported as a file, not as a session."""
    return os.path.exists(os.path.expanduser(name)) or name.endswith((".jsonl", "/", os.sep))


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
    from projections.reruns.progress import report

    if not found.total:
        say("No recording to rerun. `kernel runs` lists what there is.")
        return
    diverged = sum(group.count for group in found.groups)
    counts = [f"{found.same:,} the same"]
    counts += [f"{len(found.updated):,} updated"] if found.updated else []
    counts += [f"{diverged:,} diverged"] if diverged else []
    summary = f"Reran {counted(found.total, 'recording')}: {', '.join(counts)}."
    say(summary, "bold" if diverged else "green")
    for group in found.groups:
        say()
        say(f"{group.count:,}×  {one_line(group.message)}", "bold red")
        _show_lines(group.diff, "    ")
        places = [one_line(place.file or place.session) for place in group.examples]
        # The message names the first one's session, but not its file.
        lead, places = ("in", places) if group.examples[0].file else ("also in", places[1:])
        if places:
            more = ", …" * (len(places) > _EXAMPLES)
            say(f"    {lead} {', '.join(places[:_EXAMPLES])}{more}", "dim")
    if found.changes and found.same < found.total:
        say()
        _show_lines(report([c.recorded for c in found.changes], [c.new for c in found.changes]), "")


def _show_lines(text: str, indent: str) -> None:
    for line in text.splitlines():
        say(indent + line, {"+": "green", "-": "red"}.get(line[:1], ""))
