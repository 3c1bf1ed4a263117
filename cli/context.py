"""`kernel context`, `compact` and `explain`: what the model is sent, next and in the past."""

from collections.abc import Iterator
from itertools import groupby
from typing import Annotated

import typer

import kernel
import projections
from kernel.redaction import redact_data
from projections.conversation import masked
from projections.timeline import settings

from .options import (
    JsonOption,
    LatestSessionArgument,
    LogOption,
    SecretsOption,
    ToOption,
    argument,
    find_session,
    flag,
    option,
    reading,
    writing,
)
from .output import one_line, print_json, say, table, warn

app = typer.Typer()

TextOption = Annotated[bool, flag("--text", "Also print what the model reads.")]


@app.command()
def context(
    session: LatestSessionArgument = None,
    budget: Annotated[int | None, option("N", "The most tokens to send.", min=1)] = None,
    turns: Annotated[int | None, option("N", "The most past runs to send.", min=0)] = None,
    past_tools: Annotated[bool, typer.Option(help="Send the tool use of finished runs.")] = True,
    summary: Annotated[bool, typer.Option(help="Summarise what is left out.")] = True,
    notes: Annotated[bool, typer.Option(help="Send the notes in force.")] = True,
    recall: Annotated[bool, flag("--recall", "Add older turns that bear on the question.")] = False,
    text: TextOption = False,
    to: ToOption = None,
    secrets: SecretsOption = False,
    target: LogOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show what the next model call would be sent, and why. Nothing is stored."""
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
    _show(built, text=text, to=to, secrets=secrets, as_json=as_json)


@app.command()
def explain(
    session: LatestSessionArgument = None,
    seq: Annotated[
        int | None,
        argument("The reply, as `kernel replay` numbers it. By default the last.", min=1),
    ] = None,
    text: TextOption = False,
    to: ToOption = None,
    secrets: SecretsOption = False,
    target: LogOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show what the model was sent for a past reply, and why."""
    from projections.contexts.explain import last_reply

    with reading(target) as log:
        chat = find_session(log, session)
        rebuilt = projections.explain(chat, seq or last_reply(chat))
    _show(rebuilt, text=text, to=to, secrets=secrets, as_json=as_json)
    if not rebuilt.exact:
        warn("This is not exactly what was sent: part of it may be erased, damaged or sealed.")
    elif not (to or as_json):
        proof = "." if hasattr(rebuilt, "format") else ": it matches the receipt's digest."
        say(f"Exactly what was sent{proof}")


@app.command()
def compact(
    session: LatestSessionArgument = None,
    over: Annotated[int, option("N", "Only if it has more tokens than this.", min=0)] = 8000,
    keep: Annotated[
        int | None, option("N", "Tokens to leave as they are. By default --over / 4.", min=0)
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


def _show(
    built: "projections.Context", *, text: bool, to: str | None, secrets: bool, as_json: bool
) -> None:
    if not secrets:
        built = masked(built)
        built.settings = redact_data(built.settings)
    if to:
        print_json(built.to(to), secrets=True)
    elif as_json:
        facts = {
            name: getattr(built, name)
            for name in ("tokens", "budget", "exact", "parts", "settings")
        }
        print_json({**facts, "transcript": built.transcript()}, secrets=True)
    else:
        if text:
            say(built.transcript() + "\n")
        table(["seq", "what", "fate", "tokens", "why"], _rows(built), right={"tokens"})
        if built.settings:
            say(f"\nSettings: {one_line(settings(built.settings))}")
        limit = "" if built.budget is None else f" of a budget of {built.budget:,}"
        say(f"\n{built.tokens:,} tokens{limit}.", "bold")


def _rows(built: "projections.Context") -> Iterator[tuple[object, ...]]:
    """Neighbours that share a fate and its reason make one row."""
    for (fate, why), neighbours in groupby(built.parts, lambda part: (part.fate, part.why)):
        parts = list(neighbours)
        # A captured request need not be in the order of its events.
        edges = sorted({seq for part in parts for seq in (part.first, part.last) if seq})
        seqs = "-".join(map(str, edges[:1] + edges[1:][-1:]))
        what = parts[0].kind if len(parts) == 1 else f"{len(parts)} events"
        yield seqs, what, fate, f"{sum(part.tokens for part in parts):,}", why
