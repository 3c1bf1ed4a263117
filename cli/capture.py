"""`kernel capture` and `kernel proxy`: record the model calls of a program as it is."""

import signal
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer

import kernel
from kernel.log import journal_of
from projections.wording import command_line, counted

from .options import JsonOption, LogOption, PortOption, argument, flag, option, parse_tags
from .output import print_json, tell
from .program import ModuleOption, Program, ProgramLast, ToolOption, command_given, report

if TYPE_CHECKING:
    from kernel.capture.relay import Command
    from projections.reruns.launches import Supervised

app = typer.Typer()

_RESUME = "If this command last died, go on from where it was, or start over."
_LIVE_TOOL = "On resuming, let this unmarked tool run again."
_SESSION = "Record in this session, not one for each conversation."
_USER = "Whose sessions they are. Else each request may say."
_NONE_HOOKED = "No call through the openai, anthropic, google-genai or ollama SDK was recorded"
_RECORDS_ITSELF = " here. The script may record its own: the log has new events."
_TRY_THE_RELAY = ". For another client or process, use the relay: kernel capture -- COMMAND"
_NONE_RELAYED = (
    "No call to the URL in OPENAI_BASE_URL, ANTHROPIC_BASE_URL, GOOGLE_GEMINI_BASE_URL or "
    "OLLAMA_HOST was recorded."
)

RunTagOption = Annotated[list[str] | None, option("NAME=VALUE", "Tag its runs. May be repeated.")]
RedactOption = Annotated[bool, flag("--redact", "Mask secrets for good, instead of sealing them.")]
MaxStepsOption = Annotated[int | None, option("N", "The most model calls of a run.", min=1)]
MaxTokensOption = Annotated[int | None, option("N", "The most tokens of a run.", min=1)]
MaxCostOption = Annotated[float | None, option("USD", "The most that a run may cost.")]


@app.command(cls=ProgramLast)
def capture(
    ctx: typer.Context,
    program: Annotated[str, argument("A Python file, with -m a module, or after -- any command.")],
    arguments: Annotated[list[str] | None, argument("Passed on to it.")] = None,
    module: ModuleOption = False,
    tool: ToolOption = None,
    resume: Annotated[bool | None, flag("--resume/--fresh", _RESUME)] = None,
    live_tool: Annotated[list[str] | None, option("NAME", _LIVE_TOOL)] = None,
    session: Annotated[str | None, option("ID", _SESSION)] = None,
    user: Annotated[str | None, option("USER", _USER, "--user")] = None,
    tag: RunTagOption = None,
    redact: RedactOption = False,
    max_steps: MaxStepsOption = None,
    max_tokens: MaxTokensOption = None,
    max_cost: MaxCostOption = None,
    target: LogOption = None,
) -> None:
    """Run a program, recording its model calls. Options go before the program."""
    from projections.reruns.launches import Supervised

    tags, limits = parse_tags(tag), _limits(max_steps, max_tokens, max_cost)
    command = command_given(ctx, module, tool, resume)
    agent = command or Program(program, arguments or [], is_module=module, tools=tool or [])
    with kernel.open(target, redact=redact or None, limits=limits) as log:
        capturing = Supervised(
            log,
            agent.command,
            session=session,
            user=user,
            tags=tags,
            resume=False if command else resume,
            live_tools=live_tool or (),
        )
        # A URL may hold a password.
        name = "URL" if "://" in (target or "") else target
        if isinstance(agent, Program):
            _run(agent, capturing, log, name)
        else:
            _relay(agent, capturing, name)


def _limits(steps: int | None, tokens: int | None, cost: float | None) -> "kernel.Limits | None":
    return None if (steps, tokens, cost) == (None,) * 3 else kernel.Limits(steps, tokens, cost)


def _run(program: Program, capturing: "Supervised", log: kernel.Log, name: str | None) -> None:
    start, has_begun = journal_of(log).store.last_position(), False
    try:
        with capturing:
            has_begun = True
            program.run()
    except BaseException as error:
        if isinstance(error, kernel.UncertainCall) and error is capturing.stopped:
            raise kernel.KernelError(_how_to_settle(error, name)) from None
        if isinstance(error, SystemExit) or error is capturing.stopped or not has_begun:
            raise
        report(error)
        is_interrupt = isinstance(error, KeyboardInterrupt)
        raise typer.Exit(128 + signal.SIGINT if is_interrupt else 1) from None
    finally:
        if has_begun and not capturing.stopped:
            missed = _NONE_HOOKED + (_RECORDS_ITSELF if any(log.read(start)) else _TRY_THE_RELAY)
            _say_where([*capturing.written], name, missed)


def _relay(command: "Command", capturing: "Supervised", name: str | None) -> None:
    with suppress(SystemExit), capturing:
        code = command.run_relayed()
        if code < 0 and -code != signal.SIGINT:
            # It was killed and we were not, so its runs must be left as a kill would leave them.
            capturing.presence.end(on_purpose=False)
        elif code:
            raise SystemExit(code)  # As a script would, so that its unfinished run fails.
    _say_where([*capturing.written], name, _NONE_RELAYED)
    raise typer.Exit(128 - code if code < 0 else code)


def _how_to_settle(error: kernel.UncertainCall, log: str | None) -> str:
    call = error.calls[0]
    ran, did_not = (
        command_line("settle", error.session, call.seq, *words, log=log)
        for words in (["--output", "RESULT"], ["--allow"])
    )
    return (
        f"{call.name} may have run before the program died. Find out. If it did, run `{ran}`, and "
        f"if not, `{did_not}`. Then resume."
    )


def _say_where(sessions: list[str], log: str | None, missed: str) -> None:
    if not sessions:
        message = missed
    else:
        commands = [(name, sessions[-1]) for name in ("replay", "explain")]
        commands += [(name, "") for name in ("failures", "usage", "view")]
        message = f"Recorded {counted(len(sessions), 'conversation')}. To look:"
        message += "".join(f"\n  {command_line(*command, log=log)}" for command in commands)
    tell(f"\n{message}")


@app.command()
def proxy(
    port: PortOption = 8431,
    tag: RunTagOption = None,
    redact: RedactOption = False,
    max_steps: MaxStepsOption = None,
    max_tokens: MaxTokensOption = None,
    max_cost: MaxCostOption = None,
    target: LogOption = None,
    as_json: JsonOption = False,
) -> None:
    """Record any program that is given these base URLs."""
    from kernel.capture import Capture
    from kernel.capture.relay import Relay, handling, upstreams
    from kernel.redaction import token_for

    tags, limits = parse_tags(tag), _limits(max_steps, max_tokens, max_cost)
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
            tell("Give these to your program. Press Ctrl+C to stop.")
        # On Windows a signal would not end a wait for a lock.
        while not stops:
            time.sleep(0.1)
