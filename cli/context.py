"""`kernel context`, `compact` and `explain`: what the model is sent, next and in the past."""

from collections.abc import Iterator
from itertools import groupby
from typing import TYPE_CHECKING, Annotated

import typer

import kernel
import projections

from .options import JsonOption, LogOption, find_session, reading, writing
from .output import one_line, print_json, say, table, warn
from .wording import settings

if TYPE_CHECKING:
    from projections.compaction.assembly import Context

app = typer.Typer()

SessionArgument = Annotated[
    str | None, typer.Argument(metavar="[SESSION]", help="By default the latest.")
]
ToOption = Annotated[
    str | None,
    typer.Option(
        "--to",
        metavar="FORMAT",
        help="Print the request instead: openai, openai-responses, anthropic or gemini.",
    ),
]
TextOption = Annotated[bool, typer.Option("--text", help="Also print what the model reads.")]


@app.command()
def context(
    session: SessionArgument = None,
    budget: Annotated[int | None, typer.Option(min=1, help="The most tokens to send.")] = None,
    turns: Annotated[int | None, typer.Option(min=0, help="The most finished runs.")] = None,
    past_tools: Annotated[bool, typer.Option(help="Send the tool use of finished runs.")] = True,
    summary: Annotated[bool, typer.Option(help="Summarise what is left out.")] = True,
    notes: Annotated[bool, typer.Option(help="Send the notes in force.")] = True,
    recall: Annotated[
        bool, typer.Option("--recall", help="Add older turns that bear on the question.")
    ] = False,
    text: TextOption = False,
    to: ToOption = None,
    target: LogOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show what the next model call would be sent, and why. Nothing is stored."""
    _check_format(to)
    with reading(target) as log:
        built = projections.context(
            find_session(log, session),
            budget=budget,
            turns=turns,
            past_tools=past_tools,
            summary=summary,
            notes=notes,
            recall=recall,
        )
    _show(built, text=text, to=to, as_json=as_json)


@app.command()
def explain(
    session: Annotated[str, typer.Argument(metavar="SESSION", help="The session's id.")],
    seq: Annotated[int, typer.Argument(metavar="SEQ", min=1, help="The seq of the reply.")],
    text: TextOption = False,
    to: ToOption = None,
    target: LogOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show what the model was sent for a past reply, and why."""
    _check_format(to)
    with reading(target) as log:
        rebuilt = projections.explain(find_session(log, session), seq)
    _show(rebuilt, text=text, to=to, as_json=as_json)
    if not rebuilt.exact:
        warn("This is not exactly what was sent: part of it has been erased or damaged since.")
    elif not (to or as_json):
        proof = "." if hasattr(rebuilt, "format") else ": it matches the receipt's digest."
        say(f"Exactly what was sent{proof}")


@app.command()
def compact(
    session: SessionArgument = None,
    over: Annotated[int, typer.Option(min=0, help="Only if it has more tokens than this.")] = 8000,
    keep: Annotated[
        int | None,
        typer.Option(min=0, help="Tokens to leave word for word. By default a quarter of --over."),
    ] = None,
    target: LogOption = None,
    as_json: JsonOption = False,
) -> None:
    """Store a summary of the old part of a session. Its events stay."""
    with writing(target) as log:
        chat = find_session(log, session)
        record = projections.compact(chat, over=over, keep=keep)
    if as_json:
        print_json(record)
    elif record and isinstance(made := record.event, kernel.Summary):
        say(f'Event {record.seq} of "{chat.id}" now summarises events 1 to {made.upto}:\n', "bold")
        say(made.text)
    else:
        say(f'Nothing stored: "{chat.id}" is within {over} tokens, or all of it is recent.')


def _check_format(name: str | None) -> None:
    from kernel.formats import FORMATS

    if name is not None and name not in FORMATS:
        raise typer.BadParameter(f"Use one of {', '.join(FORMATS)}.", param_hint="--to")


def _show(built: "Context", *, text: bool, to: str | None, as_json: bool) -> None:
    if to:
        print_json(built.to(to))
    elif as_json:
        facts = {
            name: getattr(built, name)
            for name in ("tokens", "budget", "exact", "parts", "settings")
        }
        print_json({**facts, "transcript": built.transcript()})
    else:
        if text:
            say(built.transcript() + "\n")
        table(["seq", "what", "fate", "tokens", "why"], _rows(built), right={"tokens"})
        if built.settings:
            say(f"\nSettings: {one_line(settings(built.settings))}")
        limit = "" if built.budget is None else f" of a budget of {built.budget:,}"
        say(f"\n{built.tokens:,} tokens{limit}.", "bold")


def _rows(built: "Context") -> Iterator[tuple[object, ...]]:
    """Neighbours that share a fate and its reason make one row."""
    for (fate, why), neighbours in groupby(built.parts, lambda part: (part.fate, part.why)):
        parts = list(neighbours)
        first, last = parts[0].first, parts[-1].last
        seqs = "" if first is None else first if first == last else f"{first}-{last}"
        what = parts[0].kind if len(parts) == 1 else f"{len(parts)} events"
        yield seqs, what, fate, f"{sum(part.tokens for part in parts):,}", why
