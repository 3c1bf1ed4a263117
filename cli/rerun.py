"""`kernel rerun`."""

from .options import JsonOption
from .options import LogOption
from .options import StatusOption
from .options import filtered
from .options import find_source
from .options import reading
from .output import one_line
from .output import print_json
from .output import say
from .output import warn
from .program import ModuleOption
from .program import Program
from .program import ProgramLast
from .program import ToolOption
from .program import command_given
from .program import is_python
from collections.abc import Callable
from collections.abc import Iterator
from contextlib import ExitStack
from contextlib import redirect_stdout
from functools import cache
from importlib import import_module
from kernel.progress import stage
from pathlib import Path
from projections.reports.filters import Filters
from projections.wording import counted
from tempfile import TemporaryFile
from typing import Annotated
from typing import Any
from typing import TYPE_CHECKING
import io
import kernel
import os
import projections
import stat
import sys
import typer

if TYPE_CHECKING:
    from kernel.capture.relay import Command
    from projections.reruns.batch import Reruns

app = typer.Typer()

_EXAMPLES = 3


@app.command(cls=ProgramLast)
@filtered
def rerun(
    ctx: typer.Context,
    program: Annotated[
        str,
        typer.Argument(
            help="A Python file, with -m a module, after -- any command, or MODULE:FUNCTION for a "
            "function that takes a rerun and runs your agent.",
        ),
    ],
    arguments: Annotated[
        list[str] | None,
        typer.Argument(help="Passed on to the program. After MODULE:FUNCTION, a session."),
    ] = None,
    module: ModuleOption = False,
    tool: ToolOption = None,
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

    With no recording named, it takes the last capture of the same program and arguments, or else
    each session that has one of the chosen runs. It exits with 1 if any diverges and was not
    updated. Options go before a program.
    """
    from projections.reruns import batch
    from projections.reruns.rerun import rerun_of_program

    agent: Program | Command | None = None
    session = None
    if command := command_given(ctx, module, tool):
        agent, again = command, _behind_the_relay(command)
    elif is_python(program, module):
        agent = Program(program, arguments or [], is_module=module, tools=tool or [])
        again = _as_function(agent)
    elif tool or len(arguments or ()) > 1:
        raise typer.BadParameter(
            f"{program!r} is no Python file, so it takes no --tool or arguments. A command goes "
            "after `--`."
        )
    elif arguments:
        (session,) = arguments
    options: dict[str, Any] = {"live": live, "live_tools": live_tool or ()}
    options |= {"ignore": ignore or (), "allow": allow or ()}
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
        last_capture = None
        if names or not files:
            log = opened.enter_context(_log(target, names))
            if agent and not (names or filters or status):
                last_capture = rerun_of_program(log, agent.command, **options)
            for name in () if last_capture else dict.fromkeys(names) or [None]:
                sources += batch.chosen(find_source(log, name), status, filters)

        def each_source() -> Iterator[tuple[projections.Rerun, str | None]]:
            advance = opened.enter_context(stage("Rerunning"))
            for done, source in enumerate(sources):
                advance(done, len(sources))
                file = str(source) if isinstance(source, Path) else None
                yield projections.rerun(source, run=run, update=update, **options), file

        reruns = [(last_capture, None)] if last_capture else each_source()
        found, called = batch.rerun_each(again if agent else _function(program), reruns, live=live)
    for name in sorted({*(live_tool or ())} - called) if found.total else ():
        warn(f"No chosen recording calls a tool named {name!r}. Check --live-tool.")
    print_json(found) if as_json else _show(found)
    if command and any(group.field == "unguarded" for group in found.groups):
        warn("The relay cannot keep a tool from running. Name each that may in --live-tool.")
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


def _as_function(program: Program) -> Callable[[Any], object]:
    """It reads what is piped to the command or, with none, the recorded user's turns as lines."""
    stdin = sys.stdin
    piped = cache(lambda: b"" if stdin is None or stdin.isatty() else stdin.buffer.read())

    def again(rerun: projections.Rerun) -> None:
        typed = _typed(rerun)
        sys.stdin = io.TextIOWrapper(io.BufferedReader(_Input(lambda: piped() or typed)), "utf-8")
        try:
            program.run_afresh()
        except EOFError:
            pass  # The word that ended a chat was never sent to the model.
        except SystemExit as error:
            if error.code:
                raise
        finally:
            sys.stdin = stdin

    return again


def _behind_the_relay(command: "Command") -> Callable[[Any], object]:
    """It reads what is piped to us or, from a terminal or the null device, the recorded turns."""

    def again(rerun: projections.Rerun) -> None:
        # A server ends only when it is told to. That rerun is judged, and no other begins.
        if command.interrupted:
            raise KeyboardInterrupt
        with TemporaryFile() as typed:
            typed.write(_typed(rerun))
            typed.seek(0)
            code = command.run_relayed(
                typed if stat.S_ISCHR(os.fstat(0).st_mode) else None, stdout=2
            )
        if code and not command.interrupted:
            raise SystemExit(code)

    return again


def _typed(rerun: projections.Rerun) -> bytes:
    return "".join(f"{text}\n" for text in rerun.inputs).encode(errors="replace")


class _Input(io.RawIOBase):
    """Made at the first read, so that a program with no input does not wait for an open pipe."""

    def __init__(self, make: Callable[[], bytes]) -> None:
        self._content = cache(lambda: io.BytesIO(make()))

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._content().readinto(buffer)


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
