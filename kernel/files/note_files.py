"""Notes as files that a person edits: `project.md`, `user.md` and a plain `notes.txt`."""

import json
import re
from collections.abc import Callable, Iterator
from hashlib import sha256
from pathlib import Path

from ..errors import InvalidInput, NoteRefused
from ..events import Erased, Note, Scope
from ..inputs import SCOPES, check_name
from ..journal.journal import Journal
from ..journal.stream import Stream
from ..journal.view import View
from ..runs import notes
from ..runs import run as keys
from ..runs.notes import gist, note_of
from .output import replacing

_BULLET = re.compile(r"\s*(?:[-*+•]|\d{1,3}[.)])(?:\s+|$)")
_NO_NOTE = re.compile(r"#{1,6}(?: .*)?|[-*_=]{3,}|<!--.*-->")
_OWNER = re.compile(
    r'^<!-- user: ("[^\\"]*+(?:\\(?:["\\bfnrt]|u[0-9a-f]{4})[^\\"]*+)*+") -->', re.M
)


def is_export(name: str, text: str) -> bool:
    """Whether it begins as `export_notes` wrote it, which it does for a scope with no notes too."""
    return any(name == f"{s}.md" and text.startswith(_heading(s)) for s in SCOPES)


def export_notes(journal: Journal, folder: Path, user: str | None) -> dict[str, int]:
    """Write the notes in force, and count them by file. A log's only user need not be named."""
    if user is not None:
        check_name("user", user)
    elif len(users := notes.users_with_notes(journal)) == 1:
        user = users[0]
    scopes = SCOPES if user is not None else SCOPES[:1]
    paths = {scope: folder / f"{scope}.md" for scope in scopes}
    for scope, path in paths.items():
        if path.is_file() and not path.read_bytes().startswith(_heading(scope).encode()):
            raise InvalidInput(f"{path} is not an export of notes. Move it, or choose --out.")
    in_force = [note_of(record) for record in notes.in_force(journal, user)]
    counts = {}
    for scope, path in paths.items():
        bullets = ["- " + n.text.replace("\n", "\n  ") for n in in_force if n.scope == scope]
        owner = [f"<!-- user: {json.dumps(user)} -->", ""] if scope == "user" else []
        with replacing(journal, path) as file:
            text = "\n".join([_heading(scope), "", *owner, *bullets, ""])
            file.write(text.encode(errors="backslashreplace"))
        counts[str(path)] = len(bullets)
    return counts


def import_notes(
    journal: Journal, name: str, text: str, user: str | None, refused: Callable[[int, str], None]
) -> int:
    """Add a file's notes and count the new ones. Each refusal goes to `refused(line, why)`."""
    name, key = name.lower(), _key(text, user)
    held = name == "notes.txt"
    if name == "user.md" and user is None:
        user = _owner(text)
    scope: Scope = "project" if name == "project.md" or user is None else "user"
    accepted = []
    for line, entry in _entries(text, continued=not held):
        note = Note(entry, scope, held=held, by="import")
        try:
            journal.policy.check_note(note, user)
        except NoteRefused as refusal:
            refused(line, str(refusal))
        else:
            accepted.append(note)
    return _append_new(journal, scope, user if scope == "user" else None, accepted, held, key)


def was_erased(journal: Journal, text: str, user: str | None) -> bool:
    """Whether this file has been imported, and any of the notes that it added erased."""
    key = _key(text, user)
    for record in journal.topic("erasure"):
        if record.session.startswith(notes.NOTEBOOK):
            book = Stream(journal, record.session)
            went_whole = keys.digest(book.id, key) in keys.erased(book.now())
            if went_whole or any(type(r.event) is Erased for r in book.keyed(key) or ()):
                return True
    return False


def _key(text: str, user: str | None) -> str:
    return f"import {sha256(ascii((user, text)).encode()).hexdigest()[:6]}"


def _append_new(
    journal: Journal, scope: Scope, user: str | None, new: list[Note], held: bool, key: str
) -> int:
    def decide(_: View) -> list[Note]:
        # A line that a person has turned down once is not put before them again.
        records = (
            notes.events(journal, scope, user) if held else notes.current(journal, scope, user)
        )
        said = [record.event for record in records if isinstance(record.event, Note)]
        known = {gist(note.text) for note in said if held or not note.held}
        distinct: dict[str, Note] = {}
        for note in new:
            distinct.setdefault(gist(note.text), note)
        return [note for text, note in distinct.items() if text not in known]

    book = notes.notebook(journal, user)
    return len(book.transact(decide, None if book.keyed(key) else key))


def _heading(scope: Scope) -> str:
    return f"# {scope.capitalize()} notes"


def _owner(text: str) -> str:
    if named := _OWNER.search(text):
        return str(json.loads(named[1], strict=False))
    raise NoteRefused("user.md does not say whose notes it holds. Pass user= (--user).")


def _entries(text: str, continued: bool) -> Iterator[tuple[int, str]]:
    """Each note with its line number. With `continued`, indented lines go on with a bullet."""
    start, lines = 0, list[str]()
    open_bullet = False
    for number, line in enumerate(re.split(r"\r\n|\r|\n", text), 1):
        if open_bullet and line.startswith("  "):
            lines.append(line[2:])
            continue
        if entry := "\n".join(lines).strip():
            yield start, entry
        bullet = _BULLET.match(line)
        open_bullet = continued and bullet is not None and not line[0].isspace()
        body = line[bullet.end() :] if bullet else line
        start, lines = number, [] if _NO_NOTE.fullmatch(line.strip()) else [body]
    if entry := "\n".join(lines).strip():
        yield start, entry
