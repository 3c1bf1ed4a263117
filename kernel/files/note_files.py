"""Notes as files that a person edits: `project.md`, `user.md` and a plain `notes.txt`."""

import json
import re
from collections.abc import Iterator
from hashlib import sha256
from pathlib import Path

from ..errors import InvalidInput, NoteRefused
from ..events import Erased, Note, Scope
from ..inputs import SCOPES, check_name
from ..journal.journal import Journal
from ..journal.stream import Stream
from ..journal.view import View
from ..runs import notes
from ..runs.notes import gist, note_of
from ..runs.run import erased_keys, key_digest
from .output import replacing
from .sources import Source, Text

_LARGEST_FILE = 1 << 22
_BULLET = re.compile(r"\s*(?:[-*+•]|\d{1,3}[.)])(?:\s+|$)")
_NO_NOTE = re.compile(r"#{1,6}(?: .*)?|[-*_=]{3,}|<!--.*-->")
_OWNER = re.compile(
    r'^<!-- user: ("[^\\"]*+(?:\\(?:["\\bfnrt]|u[0-9a-f]{4})[^\\"]*+)*+") -->', re.M
)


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


class NoteFile:
    """The `notes` of a file that is imported. Each one that the log would refuse is a loss."""

    def __init__(self, journal: Journal, source: Source, text: Text, user: str | None) -> None:
        if source.size > _LARGEST_FILE:
            raise InvalidInput(f"a file of notes has at most {_LARGEST_FILE:,} bytes. Split it")
        name, content = source.path.name.lower(), "".join(text.pieces())
        self._journal, self._held = journal, name == "notes.txt"
        # An erasure keeps a digest of this key, by which the file is known afterwards.
        self._key = f"import {sha256(ascii((user, content)).encode()).hexdigest()[:6]}"
        if name == "user.md" and user is None:
            user = _owner(content)
        self._user = None if name == "project.md" else user
        self._scope: Scope = "project" if self._user is None else "user"
        self._book, self.notes = notes.notebook(journal, self._user), list[Note]()
        for line, entry in _entries(content, continued=not self._held):
            note = Note(entry, self._scope, held=self._held, by="import")
            try:
                journal.policy.check_note(note, user)
                self.notes.append(note)
            except NoteRefused as refusal:
                text.findings.lose(line, str(refusal).rstrip("."))
        # `export_notes` writes a file for a scope with no notes too.
        is_export = name == f"{self._scope}.md" and content.startswith(_heading(self._scope))
        if not (self.notes or is_export or text.findings.skipped()):
            raise InvalidInput("it holds no notes")

    def was_erased(self) -> bool:
        """Whether this file has been imported, and any of the notes that it added erased."""
        for record in self._journal.topic("erasure"):
            if record.session.startswith(notes.NOTEBOOK):
                book = Stream(self._journal, record.session)
                went_whole = key_digest(book.id, self._key) in erased_keys(book.now())
                if went_whole or any(type(r.event) is Erased for r in book.keyed(self._key) or ()):
                    return True
        return False

    def add_new(self) -> int:
        key = None if self._book.keyed(self._key) else self._key
        return len(self._book.transact(self._new, key))

    def _new(self, _: View) -> list[Note]:
        # A line that a person has turned down once is not put before them again.
        read = notes.events if self._held else notes.current
        events = (record.event for record in read(self._journal, self._scope, self._user))
        known = {gist(n.text) for n in events if isinstance(n, Note) and (self._held or not n.held)}
        distinct: dict[str, Note] = {}
        for note in self.notes:
            distinct.setdefault(gist(note.text), note)
        return [note for text, note in distinct.items() if text not in known]


def _heading(scope: Scope) -> str:
    return f"# {scope.capitalize()} notes"


def _owner(text: str) -> str:
    if named := _OWNER.search(text):
        return str(json.loads(named[1], strict=False))
    raise NoteRefused("user.md does not say whose notes it holds. Pass user= (--user).")


def _entries(text: str, continued: bool) -> Iterator[tuple[int, str]]:
    """Each note with its line number. With `continued`, indented lines go on with a bullet."""
    start, lines, open_bullet = 0, list[str](), False
    for number, line in enumerate([*text.split("\n"), ""], 1):
        if open_bullet and line.startswith("  "):
            lines.append(line[2:])
            continue
        if entry := "\n".join(lines).strip():
            yield start, entry
        bullet = _BULLET.match(line)
        open_bullet = continued and bullet is not None and not line[0].isspace()
        body = line[bullet.end() :] if bullet else line
        start, lines = number, [] if _NO_NOTE.fullmatch(line.strip()) else [body]
