"""`kernel rerun`."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, redirect_stdout
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import kernel
import projections
from kernel.progress import stage
from projections.reports.filters import Filters
from projections.wording import counted

from .options import (
    JsonOption,
    LogOption,
    StatusOption,
    argument,
    filtered,
    find_source,
    flag,
    option,
    reading,
)
from .output import one_line, say, show, warn
from .program import ModuleOption, Program, ProgramLast, ToolOption, command_given, is_python

if TYPE_CHECKING:
    from projections.reruns.batch import Reruns

app = typer.Typer()

_MARK_TOOLS = "Name each of the program's tools with --tool, or with --live-tool if it may run."
_RELAYED_TOOLS = "The relay cannot keep a tool from running. Name each that may in --live-tool."

_EXAMPLES = 3
_PROGRAM = (
    "A Python file, with -m a module, after -- any command, or MODULE:FUNCTION for a function that "
    "takes a rerun and runs your agent."
)
_ARGUMENTS = "Passed on to the program. After MODULE:FUNCTION, a session."
_RECORDING = "A session, a fixture or a folder of fixtures. May be repeated."
_UPDATE = (
    "Rewrite each fixture in which only prompts, schemas or settings differ. With --live, store "
    "the new run."
)
_LIVE = "Ask the real model from the first difference on."
_Many = list[str] | None


@app.command(cls=ProgramLast)
@filtered
def rerun(
    ctx: typer.Context,
    program: Annotated[str, argument(_PROGRAM)],
    arguments: Annotated[_Many, argument(_ARGUMENTS)] = None,
    module: ModuleOption = False,
    tool: ToolOption = None,
    recording: Annotated[_Many, option("SESSION|FILE|FOLDER", _RECORDING)] = None,
    run: Annotated[int | None, option("N", "Only this run of the session.", min=1)] = None,
    live_tool: Annotated[_Many, option("NAME", "Really run this tool. May be repeated.")] = None,
    ignore: Annotated[_Many, option("REGEX", "Text that may differ. May be repeated.")] = None,
    allow: Annotated[
        _Many, option("WHAT", "A host or program to let out. May be repeated.")
    ] = None,
    update: Annotated[bool, flag("--update", _UPDATE)] = False,
    live: Annotated[bool, flag("--live", _LIVE)] = False,
    status: StatusOption = None,
    *,
    filters: Filters,
    target: LogOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run your agent again, offline, against what was recorded.

    With no recording named, it takes the last capture of the same program and arguments, or else
    each session that has one of the chosen runs. It exits with 1 if any diverges and was not
    updated. Options go before a program.
    """
    from projections.reruns import batch
    from projections.reruns.rerun import rerun_of_program

    command, arguments = command_given(ctx, module, tool), arguments or []
    is_own = not command and is_python(program, module)
    agent = Program(program, arguments, is_module=module, tools=tool or []) if is_own else command
    if not agent and (tool or len(arguments) > 1):
        raise typer.BadParameter(
            f"{program!r} is no Python file, so it takes no --tool or arguments. A command goes "
            "after `--`."
        )
    # After --recording, a file or folder comes before a session of the same name.
    paths = {name: Path(name).expanduser() for name in recording or () if _is_path(name)}
    files = list(dict.fromkeys(file for at in paths.values() for file in batch.fixtures_at(at)))
    names = [name for name in recording or () if name not in paths]
    names += [] if agent else filter(None, arguments)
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
    options: dict[str, Any] = {"live": live, "live_tools": live_tool or ()}
    options |= {"ignore": ignore or (), "allow": allow or ()}
    # The agent's own printing is no part of the report.
    with ExitStack() as opened, redirect_stdout(sys.stderr):
        sources: list[kernel.Session | Path] = [*files]
        last_capture = None
        if names or not files:
            log = opened.enter_context(_log(target, names))
            if agent and not (names or filters or status):
                last_capture = rerun_of_program(log, agent.command, **options)
            for name in () if last_capture else dict.fromkeys(names) or [None]:
                sources += batch.chosen(find_source(log, name), status, filters)

        def each_rerun(advance: Any) -> Iterator[tuple[projections.Rerun, str | None]]:
            if last_capture:
                yield last_capture, None
            for done, source in enumerate(sources):
                advance(done, len(sources))
                file = str(source) if isinstance(source, Path) else None
                yield projections.rerun(source, run=run, update=update, **options), file

        again = (lambda one: agent.rerun(_typed(one))) if agent else _function(program)
        with stage("Rerunning") as advance:
            found, called = batch.rerun_each(again, each_rerun(advance), live=live)
    for name in sorted({*(live_tool or ())} - called) if found.total else ():
        warn(f"No chosen recording calls a tool named {name!r}. Check --live-tool.")
    show(found, as_json, _show)
    if agent and any(group.field == "unguarded" for group in found.groups):
        warn(_MARK_TOOLS if is_own else _RELAYED_TOOLS)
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


def _typed(rerun: "projections.Rerun") -> bytes:
    return "".join(f"{text}\n" for text in rerun.inputs).encode(errors="replace")


def _function(name: str) -> Callable[[Any], object]:
    module, _, function = name.rpartition(":")
    if not (module and function):
        raise typer.BadParameter(
            f"{name!r} is no file, and not MODULE:FUNCTION such as my_agent:again."
        )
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
    from projections.reruns.rerun import report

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
