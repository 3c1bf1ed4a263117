"""`kernel notes`, `search` and `mcp`: long-term memory."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

import kernel
from kernel.events import Scope
from kernel.inputs import SCOPES
from kernel.log import journal_of
from kernel.runs import notes
from projections.wording import counted, safe

from .options import JsonOption, LogOption, UserOption, find_source, reading, writing
from .output import console, print_json, progress, say, table

if TYPE_CHECKING:
    from rich.text import Text

    from projections.memory.notes import ListedNote
    from projections.memory.search import Hit

app = typer.Typer()
notes_app = typer.Typer()
app.add_typer(notes_app, name="notes")

IdsArgument = Annotated[list[int], typer.Argument(help="Notes, by the ids that are listed.")]
TextArgument = Annotated[str, typer.Argument(help="One short, lasting fact.")]
WhoseOption = Annotated[
    str | None, typer.Option("--user", metavar="USER", help="The user whose notes these are.")
]
ScopeOption = Annotated[
    Literal["project", "user"] | None, typer.Option("--scope", help="Only this scope.")
]
HeldOption = Annotated[bool, typer.Option("--held", help="Only notes that wait for approval.")]


@notes_app.callback(invoke_without_command=True)
def notes_(
    context: typer.Context,
    scope: ScopeOption = None,
    user: WhoseOption = None,
    held: HeldOption = False,
    target: LogOption = None,
    as_json: JsonOption = False,
) -> None:
    """List and review long-term notes. Alone, this is `notes list`."""
    if context.invoked_subcommand is None:
        list_(scope, user, held, target, as_json)
    else:
        # So that `kernel notes --log PATH add ...` does not write to the default log.
        given: dict[str, Any] = {name: value for name, value in context.params.items() if value}
        context.default_map = {context.invoked_subcommand: given}


@notes_app.command("list")
def list_(
    scope: ScopeOption = None,
    user: WhoseOption = None,
    held: HeldOption = False,
    target: LogOption = None,
    as_json: JsonOption = False,
) -> None:
    """List the notes, in force and held."""
    from projections.memory.notes import for_review

    with reading(target) as log:
        listed = [n for n in for_review(log, user) if scope in (None, n.scope) and n.held >= held]
    if as_json:
        return print_json(listed)
    if not listed:
        return say("No note is held." if held else 'No notes. Add one: kernel notes add "TEXT"')
    table(["id", "scope", "state", "written", "where", "text"], map(_row, listed), right=["id"])
    if any(note.held for note in listed):
        say("\nkernel notes approve ID | correct ID TEXT | withdraw ID", "dim")
    return None


@notes_app.command()
def add(
    text: TextArgument,
    scope: Annotated[
        Literal["project", "user"] | None,
        typer.Option("--scope", help="By default user if --user is given, else project."),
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
        book = notes.notebook(journal_of(log), user if chosen == "user" else None)
        record, new = notes.add(book, kernel.Note(text, chosen))
    said = "Added note {}." if new else "Note {} already says so."
    _done(as_json, {"id": record.position, "added": new}, said.format(record.position))


@notes_app.command()
def correct(
    id: Annotated[int, typer.Argument(help="The note, by the id that is listed.")],
    text: TextArgument,
    target: LogOption = None,
    as_json: JsonOption = False,
) -> None:
    """Replace a note. The new one is in force at once."""
    with writing(target) as log:
        new = kernel.correct_note(log, id, text).position
    _done(as_json, {"id": new, "replaces": id}, f"Note {new} replaces note {id}.")


@notes_app.command()
def withdraw(ids: IdsArgument, target: LogOption = None, as_json: JsonOption = False) -> None:
    """Take back notes, in force or held."""
    with writing(target) as log:
        for id in _known(log, ids):
            kernel.withdraw_note(log, id)
    _done(as_json, {"withdrawn": ids}, f"Withdrawn: {', '.join(map(str, ids))}.")


@notes_app.command()
def approve(ids: IdsArgument, target: LogOption = None, as_json: JsonOption = False) -> None:
    """Put held notes in force."""
    with writing(target) as log:
        for id in _known(log, ids):
            kernel.approve_note(log, id)
    _done(as_json, {"approved": ids}, f"In force: {', '.join(map(str, ids))}.")


@notes_app.command()
def export(
    out: Annotated[Path, typer.Option("--out", metavar="FOLDER", help="Where to.")] = Path(),
    user: WhoseOption = None,
    target: LogOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write the notes in force to project.md and user.md.

    If several users have notes, user.md needs --user.
    """
    from kernel.files import note_files

    with reading(target) as log:
        counts = note_files.export_notes(journal_of(log), out, user)
    said = [f"{path}: {counted(count, 'note')}" for path, count in counts.items()]
    _done(as_json, {"files": counts}, "\n".join(said))


@app.command()
def search(
    query: Annotated[list[str], typer.Argument(help="Keywords or a question, as plain text.")],
    session: Annotated[
        str | None, typer.Option("--session", metavar="ID", help="Only this session.")
    ] = None,
    user: UserOption = None,
    limit: Annotated[int, typer.Option(min=1, metavar="N", help="The most hits to show.")] = 10,
    target: LogOption = None,
    as_json: JsonOption = False,
) -> None:
    """Find past turns, calls, results, failures and notes, best first."""
    from projections.memory.search import find

    with reading(target) as log, progress("Indexing") as advance:
        hits = find(find_source(log, session), " ".join(query), user, limit, advance)
    if as_json:
        return print_json(hits)
    for hit in hits:
        say(f"{hit.session} #{hit.seq}  {hit.at:%Y-%m-%d %H:%M %Z}  {hit.kind}", "dim")
        say(_highlighted(hit))
    return None if hits else say("Nothing found.")


@app.command()
def mcp(
    user: Annotated[
        str, typer.Option("--user", metavar="USER", help="The one user whose memory is served.")
    ],
    approve: Annotated[
        Literal["none", "user", "all"],
        typer.Option(help="Which of the client's notes are in force without a person's approval."),
    ] = "none",
    target: LogOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="No effect: MCP is JSON.")] = False,
) -> None:
    """Serve a user's memory to an MCP client, over stdio.

    The tools are read_memory, append_memory and search_memory.
    """
    from projections.memory.mcp_server import server

    with kernel.open(target) as log:
        server(log, user, [scope for scope in SCOPES if approve in (scope, "all")]).run()


def _known(log: kernel.Log, ids: list[int]) -> list[int]:
    """A mistyped id stops the command before it has changed anything."""
    distinct = {notes.copies(journal_of(log), id)[0].position: None for id in ids}
    return list(distinct)


def _done(as_json: bool, result: object, said: str) -> None:
    print_json(result) if as_json else say(said)


def _row(note: "ListedNote") -> list[object]:
    outside = note.session.startswith(notes.NOTEBOOK)
    where = "" if outside else f"{note.session} #{note.seq}"
    return [
        note.id,
        note.scope if note.user is None else f"user {note.user}",
        "HELD" if note.held else "in force",
        f"{note.at:%Y-%m-%d %H:%M}",
        " ".join(filter(None, [note.by, where])) or "by hand",
        note.text if note.replaces is None else f"{note.text} (replaces {note.replaces})",
    ]


def _highlighted(hit: "Hit") -> "Text":
    """On a terminal a match is coloured; in a pipe, it stands between ** marks."""
    from rich.text import Text

    mark = "" if console().is_terminal else "**"
    text, done = Text("  "), 0
    for start, end in [*hit.matches, (len(hit.text), None)]:
        text.append(safe(hit.text[done:start]).replace("\n", "\n  "))
        if end is not None:
            text.append(mark + safe(hit.text[start:end]) + mark, "bold yellow")
            done = end
    return text
