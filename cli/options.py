"""The options that commands share, and finding what they name."""

import inspect
import re
from collections.abc import Callable
from difflib import get_close_matches
from functools import wraps
from typing import Annotated, Any, Literal
from unicodedata import normalize

import typer

import kernel
from kernel.inputs import RESERVED, moment, zone
from kernel.log import journal_of, stream_of
from projections.reports.filters import Filters

_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)")


def _checked_by(parse: Callable[[str], object]) -> Callable[[str | None], str | None]:
    def check(value: str | None) -> str | None:
        try:
            if value is not None:
                parse(value)
        except kernel.InvalidInput as error:
            raise typer.BadParameter(str(error)) from None
        return value

    return check


check_time = _checked_by(moment)


SessionArgument = Annotated[str, typer.Argument(help="The session's id.")]
EverySessionArgument = Annotated[str | None, typer.Argument(help="By default, every session.")]
LatestSessionArgument = Annotated[
    str | None, typer.Argument(help="The session's id. By default, the latest.")
]
LogOption = Annotated[
    str | None,
    typer.Option(
        "--log",
        metavar="PATH|URL",
        help="The log. By default $KERNEL_LOG, then agent_data/log.db.",
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
SinceOption = Annotated[
    str | None,
    typer.Option(
        "--since",
        metavar="TIME",
        callback=check_time,
        help="From this date or time (in --tz or UTC, unless it has a zone), or age such as 7d.",
    ),
]
UntilOption = Annotated[
    str | None,
    typer.Option(
        "--until", metavar="TIME", callback=check_time, help="Through this date, time or age."
    ),
]
UserOption = Annotated[
    str | None, typer.Option("--user", metavar="USER", help="Only this user's sessions.")
]
TagOption = Annotated[
    list[str] | None,
    typer.Option("--tag", metavar="NAME=VALUE", help="Only runs with this tag. May be repeated."),
]
ScoreOption = Annotated[
    list[str] | None,
    typer.Option(
        "--score", metavar="NAME=VALUE", help="Only runs with this score. May be repeated."
    ),
]
TzOption = Annotated[
    str | None,
    typer.Option(
        "--tz",
        metavar="ZONE",
        callback=_checked_by(zone),
        help="The zone of days and times, such as Asia/Seoul. By default UTC.",
    ),
]
StatusOption = Annotated[
    Literal["completed", "failed", "unfinished"] | None,
    typer.Option("--status", help="Only runs with this status."),
]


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
        command(filters={k: v for k, v in filters.items() if v is not None}, **given)

    with_filters.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    with_filters.__annotations__ = {each.name: each.annotation for each in parameters}
    return with_filters


def _filters(
    since: SinceOption = None,
    until: UntilOption = None,
    user: UserOption = None,
    tag: TagOption = None,
    score: ScoreOption = None,
    tz: TzOption = None,
) -> Filters:
    return Filters(
        since=since, until=until, user=user, tags=parse_tags(tag), scores=parse_scores(score), tz=tz
    )


def score_value(text: str) -> float | str:
    """A number if it is written as one, and otherwise a word."""
    if not _NUMBER.fullmatch(text):
        return text
    number = float(text)
    return int(number) if number.is_integer() else number


def parse_scores(pairs: list[str] | None) -> dict[str, float | str] | None:
    texts = parse_tags(pairs, "--score") or {}
    return {name: score_value(text) for name, text in texts.items()} or None


def parse_tags(pairs: list[str] | None, option: str = "--tag") -> dict[str, str] | None:
    tags = {}
    for pair in pairs or ():
        name, equals, value = pair.partition("=")
        if not (name and equals):
            raise typer.BadParameter(f"{pair!r} is not NAME=VALUE.", param_hint=option)
        tags[name] = value
    return tags or None


def reading(target: str | None) -> kernel.Log:
    return kernel.open(target, read_only=True)


def writing(target: str | None, create: bool = False) -> kernel.Log:
    if not create:
        reading(target).close()
    return kernel.open(target)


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
    near = get_close_matches(name, known) or [id for id in known if name.lower() in id.lower()][:3]
    step = f"Did you mean {', '.join(near)}?" if near else "`kernel sessions` lists them."
    raise kernel.NotFound(f'There is no session "{name}". {step}')
