"""`kernel notes`, `search` and `mcp`: long-term memory."""

from pathlib import Path
from typing import Annotated, Literal

import typer

import kernel
import projections
from kernel.events import Scope
from kernel.inputs import SCOPES
from kernel.log import journal_of
from kernel.runs import NOTEBOOK, add_note, copies_of_note, notebook
from projections.wording import counted, safe

from .options import (
    JsonOption,
    LogOption,
    UserOption,
    argument,
    find_source,
    flag,
    option,
    reading,
    writing,
)
from .output import console, say, show, table

app = typer.Typer()
notes_app = typer.Typer()
app.add_typer(notes_app, name="notes")

IdsArgument = Annotated[list[int], argument("Notes, by the ids that are listed.")]
TextArgument = Annotated[str, argument("One short, lasting fact.")]
WhoseOption = Annotated[str | None, option("USER", "The user whose notes these are.", "--user")]


@notes_app.callback(invoke_without_command=True)
@notes_app.command("list", help="List the notes, in force and held.")
def list_(
    context: typer.Context,
    scope: Annotated[Scope | None, typer.Option(help="Only this scope.")] = None,
    user: WhoseOption = None,
    held: Annotated[bool, flag("--held", "Only notes that wait for approval.")] = False,
    target: LogOption = None,
    as_json: JsonOption = False,
) -> None:
    """List and review long-term notes. Alone, this is `notes list`."""
    from projections.memory.notes import for_review

    if context.invoked_subcommand:
        # So that `kernel notes --log PATH add ...` does not write to the default log.
        given = {name: value for name, value in context.params.items() if value}
        context.default_map = {context.invoked_subcommand: given}
        return
    with reading(target) as log:
        listed = for_review(log, user, scope, only_held=held)
    none = "No note is held." if held else 'No notes. Add one: kernel notes add "TEXT"'
    show(listed, as_json, _show_notes if listed else none)


def _show_notes(listed: "list[projections.ListedNote]") -> None:
    table(["id", "scope", "state", "written", "where", "text"], map(_row, listed), right=["id"])
    if any(note.held for note in listed):
        say("\nkernel notes approve ID | correct ID TEXT | withdraw ID", "dim")


def _row(note: "projections.ListedNote") -> list[object]:
    outside = note.session.startswith(NOTEBOOK)
    where = "" if outside else f"{note.session} #{note.seq}"
    return [
        note.id,
        note.scope if note.user is None else f"user {note.user}",
        "HELD" if note.held else "in force",
        f"{note.at:%Y-%m-%d %H:%M}",
        " ".join(filter(None, [note.by, where])) or "by hand",
        note.text if note.replaces is None else f"{note.text} (replaces {note.replaces})",
    ]


@notes_app.command()
def add(
    text: TextArgument,
    scope: Annotated[
        Scope | None, typer.Option(help="By default user if --user is given, else project.")
    ] = None,
    user: WhoseOption = None,
    target: LogOption = None,
    as_json: JsonOption = False,
) -> None:
    """Add a note, in force at once."""
    if scope == "user" and user is None:
        raise typer.BadParameter("a user note needs --user.", param_hint="--scope")
    chosen: Scope = scope or ("project" if user is None else "user")
    with kernel.open(target) as log:
        book = notebook(journal_of(log), user if chosen == "user" else None)
        record, new = add_note(book, kernel.Note(text, chosen))
    said = "Added note {}." if new else "Note {} already says so."
    show({"id": record.position, "added": new}, as_json, said.format(record.position))


@notes_app.command()
def correct(
    id: Annotated[int, argument("The note, by the id that is listed.")],
    text: TextArgument,
    target: LogOption = None,
    as_json: JsonOption = False,
) -> None:
    """Replace a note. The new one is in force at once."""
    with writing(target) as log:
        new = kernel.correct_note(log, id, text).position
    show({"id": new, "replaces": id}, as_json, f"Note {new} replaces note {id}.")


@notes_app.command()
def withdraw(ids: IdsArgument, target: LogOption = None, as_json: JsonOption = False) -> None:
    """Take back notes, in force or held."""
    with writing(target) as log:
        for id in _known(log, ids):
            kernel.withdraw_note(log, id)
    show({"withdrawn": ids}, as_json, f"Withdrawn: {', '.join(map(str, ids))}.")


@notes_app.command()
def approve(ids: IdsArgument, target: LogOption = None, as_json: JsonOption = False) -> None:
    """Put held notes in force."""
    with writing(target) as log:
        for id in _known(log, ids):
            kernel.approve_note(log, id)
    show({"approved": ids}, as_json, f"In force: {', '.join(map(str, ids))}.")


def _known(log: kernel.Log, ids: list[int]) -> list[int]:
    """A mistyped id stops the command before it has changed anything."""
    distinct = {copies_of_note(journal_of(log), id)[0].position: None for id in ids}
    return list(distinct)


@notes_app.command()
def export(
    out: Annotated[Path, option("FOLDER", "Where to.")] = Path(),
    user: WhoseOption = None,
    target: LogOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write the notes in force to project.md and user.md.

    If several users have notes, user.md needs --user.
    """
    from kernel.files import export_notes

    with reading(target) as log:
        counts = export_notes(journal_of(log), out, user)
    said = [f"{path}: {counted(count, 'note')}" for path, count in counts.items()]
    show({"files": counts}, as_json, "\n".join(said))


@app.command()
def search(
    query: Annotated[list[str], argument("Keywords or a question, as plain text.")],
    session: Annotated[str | None, option("ID", "Only this session.")] = None,
    user: UserOption = None,
    limit: Annotated[int, option("N", "The most hits to show.", min=1)] = 10,
    target: LogOption = None,
    as_json: JsonOption = False,
) -> None:
    """Find past turns, calls, results, failures and notes, best first."""
    with reading(target) as log:
        hits = projections.search(
            find_source(log, session), " ".join(query), user=user, limit=limit
        )
    show(hits, as_json, _show_hits if hits else "Nothing found.")


def _show_hits(hits: "list[projections.Hit]") -> None:
    """On a terminal a match is coloured; in a pipe, it stands between ** marks."""
    from rich.text import Text

    mark = "" if console().is_terminal else "**"
    for hit in hits:
        say(f"{hit.session} #{hit.seq}  {hit.at:%Y-%m-%d %H:%M %Z}  {hit.kind}", "dim")
        text, done = Text("  "), 0
        for start, end in [*hit.matches, (len(hit.text), None)]:
            text.append(safe(hit.text[done:start]).replace("\n", "\n  "))
            if end is not None:
                text.append(mark + safe(hit.text[start:end]) + mark, "bold yellow")
                done = end
        say(text)


@app.command()
def mcp(
    user: Annotated[str, option("USER", "The one user whose memory is served.", "--user")],
    approve: Annotated[
        Literal["none", "user", "all"],
        typer.Option(help="Which of the client's notes are in force without a person's approval."),
    ] = "none",
    target: LogOption = None,
    as_json: Annotated[bool, flag("--json", "No effect: MCP is JSON.")] = False,
) -> None:
    """Serve a user's memory to an MCP client, over stdio.

    The tools are read_memory, append_memory and search_memory.
    """
    from projections.memory.tools import mcp_server

    with kernel.open(target) as log:
        mcp_server(log, user, [scope for scope in SCOPES if approve in (scope, "all")]).run()
