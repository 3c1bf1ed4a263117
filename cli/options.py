"""The options that commands share, and finding what they name."""

from difflib import get_close_matches
from typing import Annotated
from unicodedata import normalize

import typer

import kernel
from kernel.inputs import RESERVED, moment
from kernel.log import journal_of, stream_of


def check_time(value: str | None) -> str | None:
    try:
        if value is not None:
            moment(value)
    except kernel.InvalidInput as error:
        raise typer.BadParameter(str(error)) from None
    return value


SessionArgument = Annotated[str, typer.Argument(help="The session's id.")]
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
        help="From this date or time (UTC unless it has a zone), or age such as 7d.",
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


def parse_tags(pairs: list[str] | None) -> dict[str, str] | None:
    tags = {}
    for pair in pairs or ():
        name, equals, value = pair.partition("=")
        if not (name and equals):
            raise typer.BadParameter(f"{pair!r} is not NAME=VALUE.", param_hint="--tag")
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
