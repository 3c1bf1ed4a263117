"""`kernel capture`: run a Python program as it is, and record its model calls."""

import runpy
import signal
import sys
import threading
import traceback
from concurrent.futures import wait
from pathlib import Path
from typing import Annotated

import typer

import kernel
from kernel.log import journal_of, stream_of
from projections.wording import command_line, counted

from .options import LogOption, parse_tags

app = typer.Typer()


@app.command(context_settings={"allow_interspersed_args": False})
def capture(
    script: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="A Python file.")],
    arguments: Annotated[list[str] | None, typer.Argument(help="Passed on to it.")] = None,
    session: Annotated[
        str | None,
        typer.Option(metavar="ID", help="Record in this session, not one for each conversation."),
    ] = None,
    user: Annotated[
        str | None,
        typer.Option(metavar="USER", help="Whose sessions they are. Else each request may say."),
    ] = None,
    tag: Annotated[
        list[str] | None,
        typer.Option("--tag", metavar="NAME=VALUE", help="Tag its runs. May be repeated."),
    ] = None,
    redact: Annotated[
        bool, typer.Option("--redact", help="Mask secrets for good, instead of sealing them.")
    ] = False,
    target: LogOption = None,
) -> None:
    """Run a Python program, recording its model calls. Options go before the script."""
    from kernel.capture.recorder import Capture

    tags = parse_tags(tag)
    with kernel.open(target, redact=redact or None) as log:
        root = None if session is None else stream_of(log.session(session, user=user))
        recording = Capture(journal_of(log), root, tags, user=user, every_thread=True)
        store = journal_of(log).store
        start = store.last_position()
        try:
            with recording:
                # As under Python, `__file__` still names the script after a change of folder.
                _run(script.absolute(), arguments or [])
        except SystemExit:
            raise
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt):
                raise typer.Exit(128 + signal.SIGINT) from None
            raise typer.Exit(1) from None
        finally:
            _say_where(recording.sessions, target, grew=store.last_position() > start)


def _run(script: Path, arguments: list[str]) -> None:
    """In this process, so that its input, output and signals need no passing on."""
    sys.argv = [str(script), *arguments]
    sys.path.insert(0, str(script.resolve().parent))
    earlier = set(threading.enumerate())
    try:
        runpy.run_path(str(script), run_name="__main__")
    except SystemExit:
        raise
    except BaseException as error:
        _report(error, script)
        raise
    finally:
        _wait_for_its_work(earlier)


def _wait_for_its_work(earlier: set[threading.Thread]) -> None:
    from kernel.capture.http import pool_jobs

    while (started := [*filter(_is_waited_for, {*threading.enumerate()} - earlier)]) or pool_jobs:
        for thread in started:
            thread.join()
        wait(pool_jobs.copy())


def _is_waited_for(thread: threading.Thread) -> bool:
    """Python waits for threads before it exits. A pool's idle ones would wait for that exit."""
    module = getattr(getattr(thread, "_target", None), "__module__", type(thread).__module__)
    return thread.is_alive() and not (thread.daemon or module.startswith(("concurrent.", "anyio.")))


def _report(error: BaseException, script: Path) -> None:
    """As Python would, without our own frames."""
    trace = error.__traceback__
    while trace and trace.tb_frame.f_code.co_filename != str(script):
        trace = trace.tb_next
    traceback.print_exception(type(error), error, trace)


def _say_where(sessions: list[str], target: str | None, *, grew: bool) -> None:
    if not sessions:
        message = "No call through the openai, anthropic, google-genai or ollama SDK was recorded"
        message += " here. The script may record its own: the log has new events." if grew else "."
    else:
        # A URL may hold a password.
        log = "URL" if "://" in (target or "") else target
        commands = [(name, sessions[-1]) for name in ("replay", "explain")]
        commands += [(name, "") for name in ("failures", "usage", "view")]
        message = f"Recorded {counted(len(sessions), 'conversation')}. To look:"
        message += "".join(f"\n  {command_line(*command, log=log)}" for command in commands)
    print(f"\n{message}", file=sys.stderr)
