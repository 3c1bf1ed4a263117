"""`kernel capture`: run a Python program as it is, and record its model calls."""

import signal
import sys
from typing import Annotated

import typer

import kernel
from kernel.log import journal_of, stream_of
from projections.wording import command_line, counted

from .options import LogOption, parse_tags
from .program import ModuleOption, Program, ToolOption, report

app = typer.Typer()


@app.command(context_settings={"allow_interspersed_args": False})
def capture(
    program: Annotated[str, typer.Argument(help="A Python file, or with -m a module.")],
    arguments: Annotated[list[str] | None, typer.Argument(help="Passed on to it.")] = None,
    module: ModuleOption = False,
    tool: ToolOption = None,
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
    max_steps: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="The most model calls of a run.")
    ] = None,
    max_tokens: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="The most tokens of a run.")
    ] = None,
    max_cost: Annotated[
        float | None, typer.Option(metavar="USD", help="The most that a run may cost.")
    ] = None,
    target: LogOption = None,
) -> None:
    """Run a Python program, recording its model calls. Options go before the program."""
    from kernel.capture.recorder import Capture

    tags = parse_tags(tag)
    most = max_steps, max_tokens, max_cost
    limits = None if most == (None, None, None) else kernel.Limits(*most)
    python = Program(program, arguments or [], is_module=module, tools=tool or [])
    with kernel.open(target, redact=redact or None, limits=limits) as log:
        root = None if session is None else stream_of(log.session(session, user=user))
        recording = Capture(journal_of(log), root, tags, user=user, every_thread=True)
        store = journal_of(log).store
        start = store.last_position()
        try:
            with recording:
                python.run()
        except (SystemExit, kernel.LimitExceeded):
            raise
        except BaseException as error:
            report(error)
            if isinstance(error, KeyboardInterrupt):
                raise typer.Exit(128 + signal.SIGINT) from None
            raise typer.Exit(1) from None
        finally:
            _say_where(recording.sessions, target, grew=store.last_position() > start)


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
