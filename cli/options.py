"""What commands take: the options that they share, and the log and session that those name."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from functools import wraps
from typing import Annotated, Any, Literal
from unicodedata import normalize

import typer

import kernel
from kernel.inputs import RESERVED, moment, zone
from kernel.log import journal_of, stream_of
from projections.reports.filters import Filters, pairs, scores_in

from .output import warn


def argument(help: str, **settings: Any) -> Any:
    return typer.Argument(help=help, **settings)


def option(metavar: str, help: str, *names: str, **settings: Any) -> Any:
    """An option that takes a value. With no `names`, it has its parameter's."""
    return typer.Option(*names, metavar=metavar, help=help, **settings)


def flag(name: str, help: str, *aliases: str) -> Any:
    return typer.Option(name, *aliases, help=help)


@contextmanager
def usage_errors(name: str | None = None) -> Iterator[None]:
    """Turn the library's refusal of an option's value into a usage error."""
    try:
        yield
    except kernel.InvalidInput as error:
        raise typer.BadParameter(str(error), param_hint=name) from None


def checked_by(parse: Callable[[str], object]) -> Callable[[str | None], str | None]:
    """An option's callback, which refuses a value that `parse` refuses."""

    def check(value: str | None) -> str | None:
        if value is not None:
            with usage_errors():
                parse(value)
        return value

    return check


def _check_format(name: str) -> None:
    from kernel.formats import FORMATS

    if name not in FORMATS:
        raise kernel.InvalidInput(f"use one of {', '.join(FORMATS)}.")


check_time = checked_by(moment)

SessionArgument = Annotated[str, argument("The session's id.")]
EverySessionArgument = Annotated[str | None, argument("By default, every session.")]
LatestSessionArgument = Annotated[str | None, argument("The session's id. By default, the latest.")]
LogOption = Annotated[
    str | None,
    option("PATH|URL", "The log. By default $KERNEL_LOG, then agent_data/log.db.", "--log"),
]
JsonOption = Annotated[bool, flag("--json", "Print JSON.")]
SecretsOption = Annotated[bool, flag("--secrets", "Show secrets instead of masking them.")]
UserOption = Annotated[str | None, option("USER", "Only this user's sessions.", "--user")]
TzOption = Annotated[
    str | None,
    option(
        "ZONE",
        "The zone of days and times, such as Asia/Seoul. By default UTC.",
        "--tz",
        callback=checked_by(zone),
    ),
]
ToOption = Annotated[
    str | None,
    option(
        "FORMAT",
        "Print it as a request instead: openai, openai-responses, anthropic or gemini.",
        "--to",
        callback=checked_by(_check_format),
    ),
]
StatusOption = Annotated[
    Literal["completed", "failed", "unfinished"] | None,
    typer.Option("--status", help="Only runs with this status."),
]
PortOption = Annotated[int, option("N", "The port. 0 picks a free one.", min=0, max=65535)]


def filtered(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the options of every report, in place of its parameter `filters`.

    Write it under `@app.command()`. The command gets those that were given, as `Filters`.
    """
    options = inspect.signature(_filters).parameters
    parameters = [
        parameter.replace(kind=parameter.KEYWORD_ONLY)
        for own in inspect.signature(command).parameters.values()
        for parameter in (options.values() if own.name == "filters" else [own])
    ]

    @wraps(command)
    def with_filters(**given: Any) -> None:
        filters = _filters(**{name: given.pop(name) for name in options})
        for_a_program = bool(given.get("as_json") or given.get("as_csv"))
        try:
            log = reading(given["target"])
        except kernel.NotFound:
            pass  # The command says so itself, once it has checked its own options.
        else:
            with log:
                _check_against(log, filters, for_a_program)
        command(filters={k: v for k, v in filters.items() if v is not None}, **given)

    with_filters.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    with_filters.__annotations__ = {each.name: each.annotation for each in parameters}
    return with_filters


def _filters(
    since: Annotated[
        str | None,
        option(
            "TIME",
            "From this date or time (in --tz or UTC, unless it has a zone), or age such as 7d.",
            callback=check_time,
        ),
    ] = None,
    until: Annotated[
        str | None, option("TIME", "Through this date, time or age.", callback=check_time)
    ] = None,
    user: UserOption = None,
    tag: Annotated[
        list[str] | None, option("NAME=VALUE", "Only runs with this tag. May be repeated.")
    ] = None,
    score: Annotated[
        list[str] | None, option("NAME=VALUE", "Only runs with this score. May be repeated.")
    ] = None,
    tz: TzOption = None,
) -> Filters:
    tags, scores = parse_tags(tag), scores_in(parse_tags(score, "--score"))
    return Filters(since=since, until=until, user=user, tags=tags, scores=scores, tz=tz)


def _check_against(log: kernel.Log, filters: Filters, for_a_program: bool) -> None:
    """An empty report must not pass for good news. A program still gets its empty answer."""
    from projections.reports.scope import ReportScope, unknown_filter, user_meant, why_empty

    if user := filters.get("user"):
        filters["user"] = user_meant(log, user)
    scope = ReportScope.of(log, **filters)
    if why := why_empty(scope):
        if not for_a_program and (unknown := unknown_filter(scope)):
            raise kernel.NotFound(unknown)
        warn(why)


def parse_tags(texts: list[str] | None, name: str = "--tag") -> dict[str, str] | None:
    with usage_errors(name):
        return pairs(texts or ())


def reading(target: str | None) -> kernel.Log:
    return kernel.open(target, read_only=True)


def writing(target: str | None) -> kernel.Log:
    """Unlike `kernel.open`, it refuses to create a log, since the path may be mistyped."""
    reading(target).close()
    return kernel.open(target)


def log_name(log: kernel.Log, target: str | None) -> str | None:
    """What a command that we print must pass as --log. It has no password in it."""
    return target and journal_of(log).store.name


def find_source(log: kernel.Log, name: str | None) -> kernel.Log | kernel.Session:
    """The session with this name or, with none, the whole log."""
    return log if name is None else find_session(log, name)


def find_session(log: kernel.Log, name: str | None) -> kernel.Session:
    """The session with this name or, with none, the one that was written to last."""
    if name is None:
        name = journal_of(log).store.latest_session(RESERVED)
        if name is None:
            raise kernel.NotFound("The log has no sessions yet. Run an agent, or `kernel import`.")
    # Hangul may be typed composed and stored decomposed, or the other way round.
    for spelling in (name, normalize("NFC", name), normalize("NFD", name)):
        if stream_of(chat := log.session(spelling)).head():
            return chat
    known = [
        head.id for head in journal_of(log).store.sessions() if not head.id.startswith(RESERVED)
    ]
    near = (
        [id for id in known if id.startswith(name)]
        or get_close_matches(name, known)
        or [id for id in known if name.lower() in id.lower()]
    )[:3]
    step = f"Did you mean {', '.join(near)}?" if near else "`kernel sessions` lists them."
    raise kernel.NotFound(f'There is no session "{name}". {step}')
