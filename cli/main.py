"""The entry point and its help. Every error is one line, and the exit status gives its kind."""

import errno
import io
import os
import re
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

import kernel
from kernel.progress import shown_by
from kernel.redaction import mask

from .output import one_line, progress_bar, tell, warn

_GROUPS = {
    "Record": "capture proxy import",
    "See what happened": "view replay tail sessions search context explain",
    "Ask how it is going": "status runs failures usage compare score report",
    "Resume and steer": "pending settle fork compact notes mcp",
    "Test, and send elsewhere": "rerun export otlp",
    "Look after the log": "verify backup restore recover erase copy jobs",
}


class _Grouped(TyperGroup):
    """Lists the commands by what they are for."""

    def list_commands(self, ctx: Any) -> list[str]:
        return " ".join(_GROUPS.values()).split()

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, self.commands))
        room = formatter.width - width - 4
        for title, names in _GROUPS.items():
            rows = [(name, self.commands[name]) for name in names.split()]
            with formatter.section(title):
                formatter.write_dl([(n.ljust(width), c.get_short_help_str(room)) for n, c in rows])


_MODULES = "capture replay rerun reports files context calls unattended memory upkeep otlp"
_PASSWORD = re.compile(r"(://[^\s:/@]*:)\S*(?=@)|(password=)[^\s&]*")

app = typer.Typer(
    name="kernel",
    cls=_Grouped,
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _name in _MODULES.split():
    app.add_typer(import_module(f".{_name}", __package__).app)


def _print_version(wanted: bool) -> None:
    if wanted:
        import sqlite3
        from importlib.metadata import version

        from kernel.store.sqlite.database import has_wal_reset_bug

        bug = has_wal_reset_bug(sqlite3.sqlite_version_info)
        print(f"agent-event-kernel {version('agent-event-kernel')}")
        print(f"SQLite {sqlite3.sqlite_version}" + " (has the WAL-reset bug; guarded)" * bug)
        raise typer.Exit


@app.callback()
def _about(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, help="Print versions.", is_eager=True),
    ] = False,
) -> None:
    """Record an agent, see what it did, ask what failed, and test it."""


def run(arguments: Sequence[str]) -> int:
    on_a_terminal = sys.stderr is not None and sys.stderr.isatty()
    with warnings.catch_warnings(), shown_by(progress_bar if on_a_terminal else None):
        warnings.simplefilter("default", kernel.DamageWarning)
        warnings.showwarning = lambda message, *_, **__: warn(str(message))
        try:
            status = app(list(arguments) or ["--help"], "kernel", standalone_mode=False)
            sys.stdout.flush()
        except (kernel.KernelError, OSError) as error:
            if not _is_closed_pipe(error):
                return _fail(str(error), 1)
            # The reader has what it wanted. Python would complain when it flushes at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 0
        except typer.Abort:
            return _fail("Stopped.", 1)
        except typer.TyperException as error:
            command = getattr(getattr(error, "ctx", None), "command_path", "kernel")
            return _fail(f"{error.format_message()} See `{command} --help`.", error.exit_code)
    return status if isinstance(status, int) else 0


def main() -> None:
    if sys.stdout is None:
        sys.exit(_fail(f"Standard output is closed. Send it to a file, or to {os.devnull}.", 1))
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # Files and pipes get UTF-8 whatever the locale, as JSON must be.
            encoding = stream.encoding if stream.isatty() else "utf-8"
            stream.reconfigure(encoding=encoding, errors="backslashreplace")
    sys.exit(run(sys.argv[1:]))


def _is_closed_pipe(error: Exception) -> bool:
    if sys.platform == "win32" and isinstance(error, OSError) and error.errno == errno.EINVAL:
        # So a write to a closed pipe fails on Windows. A bad path's EINVAL has a file name.
        return error.filename is None and error.winerror is None
    return isinstance(error, BrokenPipeError)


def _fail(message: str, status: int) -> int:
    # A URL given in the wrong place is quoted back.
    message = _PASSWORD.sub(r"\1\2***", message)
    tell(f"error: {one_line(mask(message))}")
    return status
