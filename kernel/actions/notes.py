"""Long-term notes: which may be written, which stand, and how a person reviews them.

A note lives in the session where it was written, and so does what later approves or withdraws
it. Its id is its record's `position`.
"""

import secrets
import unicodedata
from collections.abc import Iterable
from typing import TYPE_CHECKING

from msgspec.structs import replace

from ..errors import InvalidInput, NoteRefused, NotFound
from ..events import Decision, Event, Note, Record, Retraction, Scope
from ..inputs import RESERVED, check_name
from ..redaction.masking import find_secret

if TYPE_CHECKING:
    from ..log import Log
    from ..session import Session

SCOPES: tuple[Scope, ...] = ("project", "user")
NOTEBOOK = f"{RESERVED}notes"
# The model's tools, whose calls and results repeat notes and turns.
MEMORY_TOOLS = ("read_memory", "append_memory", "search_memory")


def check_scope(scope: object) -> None:
    if scope not in SCOPES:
        raise InvalidInput('A note\'s scope is "project" or "user". Pass one of those.')


def check(note: Note, user: str | None, max_chars: int) -> None:
    """Refuse a note that must not last. No refusal quotes it."""
    check_scope(note.scope)
    if not isinstance(note.text, str) or not note.text.strip():
        raise InvalidInput("A note needs some text. Pass the fact to remember, as a string.")
    if note.scope == "user" and user is None:
        raise NoteRefused(
            "This session has no user, so it has no user notes. Pass user= to log.session."
        )
    if len(note.text) > max_chars:
        raise NoteRefused(
            f"The note has {len(note.text)} characters, and one over {max_chars} is too long to "
            "review. Shorten it, or write one note for each fact."
        )
    if kind := find_secret(note.text) or find_secret(_as_it_looks(note.text)):
        raise NoteRefused(
            f"The note seems to hold a secret ({kind}), and memory keeps none. "
            "Say where the secret is kept instead."
        )


def write(chat: "Session", text: str, scope: Scope) -> Record:
    """Append a note, or return the one in force that already says the same."""
    return add(chat, Note(text, scope))[0]


def add(chat: "Session", note: Note) -> tuple[Record, bool]:
    """Append `note` unless it is a repeat. Gives its record as it stands, and whether it is new."""
    check(note, chat.user_id, chat.log._max_note_chars)
    repeated: list[Record] = []

    def decide(_head: int) -> list[Event]:
        repeated[:] = [
            record
            for record in standing(chat.log, note.scope, chat.user_id)
            if gist(note_of(record).text) == gist(note.text)
            and (note.held or not note_of(record).held)
        ]
        return [] if repeated else [replace(note, text=note.text.strip())]

    written = chat._transact(decide)
    return (written[0], True) if written else (repeated[0], False)


def in_force(log: "Log", user: str | None) -> list[Record]:
    """The notes that reach a session of `user`: the project's, then that user's, oldest first."""
    records = [record for scope in SCOPES for record in standing(log, scope, user)]
    return [record for record in records if not note_of(record).held]


def standing(log: "Log", scope: Scope, user: str | None) -> list[Record]:
    """The notes of a scope that are in force or still `held`, each text once, oldest first."""
    first: dict[str, Record] = {}
    # Two sessions can write the same note at the same moment.
    for record in sorted(_unwithdrawn(events(log, scope, user)), key=lambda r: note_of(r).held):
        first.setdefault(gist(note_of(record).text), record)
    return sorted(first.values(), key=lambda record: record.position)


def events(log: "Log", scope: Scope, user: str | None) -> Iterable[Record]:
    """The notes that were ever written in a scope, and what was done with them."""
    if scope == "project":
        return log._topic("notes:project")
    return [] if user is None else log._topic("notes:user", user=user)


def users_with_notes(log: "Log") -> list[str]:
    sessions = {record.session for record in log._topic("notes:user")}
    users = {log._session(session).user_id for session in sessions}
    return sorted(user for user in users if user is not None)


def notebook(log: "Log", user: str | None) -> "Session":
    """The session of ours for notes that were written outside any conversation."""
    if user is None:
        return log._session(NOTEBOOK)
    check_name("user", user)
    for head in log._store.sessions(user=user):
        if head.id.startswith(NOTEBOOK):
            return log._session(head.id, user=user)
    # A session's id outlives its user's erasure, so it says nothing about them.
    return log._session(f"{NOTEBOOK}:{secrets.token_hex(8)}", user=user)


def approve_note(log: "Log", id: int) -> None:
    """Put a held note in force. `id` is from `projections.notes`, or the note's `position`."""
    record = copies(log, id)[0]
    note = note_of(record)
    if note.held:
        log._session(record.session).append(Decision(record.seq, True, note.scope))


def withdraw_note(log: "Log", id: int) -> None:
    """Take back a note, in force or held. Its text stays in the log until that is erased."""
    for record in copies(log, id):
        log._session(record.session).append(_withdrawal(record))


def correct_note(log: "Log", id: int, text: str) -> Record:
    """Replace a note, in force or held, with `text`, which is in force at once."""
    record, *twins = copies(log, id)
    if note_of(record).text == text and not note_of(record).held:
        return record

    def decide(_head: int) -> list[Event]:
        copies(log, id)  # Of two corrections at once, the second finds the note gone.
        return [_withdrawal(record), Note(text, note_of(record).scope)]

    corrected = log._session(record.session)._transact(decide)[-1]
    for twin in twins:
        log._session(twin.session).append(_withdrawal(twin))
    return corrected


def note_of(record: Record) -> Note:
    assert isinstance(record.event, Note)
    return record.event


def gist(text: str) -> str:
    """What two notes share when one repeats the other."""
    return " ".join(unicodedata.normalize("NFC", text).casefold().split()).rstrip(".")


def _as_it_looks(text: str) -> str:
    visible = (char for char in text if unicodedata.category(char) != "Cf")
    return unicodedata.normalize("NFKC", "".join(visible))


def _unwithdrawn(records: Iterable[Record]) -> list[Record]:
    notes: dict[tuple[str, int], Record] = {}
    for record in records:
        match record.event:
            case Note():
                notes[record.session, record.seq] = record
            case Decision(target=seq, allow=False) | Retraction(first=seq):
                notes.pop((record.session, seq), None)
            case Decision(target=seq, allow=allow) if known := notes.get((record.session, seq)):
                decided = replace(note_of(known), held=not allow)
                notes[record.session, seq] = replace(known, event=decided)
    return list(notes.values())


def copies(log: "Log", id: int) -> list[Record]:
    """The note with this id, then any others of its scope that say the same."""
    found = next(iter(log.read(after=id - 1)), None) if _is_id(id) else None
    if found is not None and found.position == id and isinstance(found.event, Note):
        note = found.event
        records = events(log, note.scope, log._session(found.session).user_id)
        same = [r for r in _unwithdrawn(records) if gist(note_of(r).text) == gist(note.text)]
        if any(record.position == id for record in same):
            return sorted(same, key=lambda record: record.position != id)
    raise NotFound(f"No note in force or held has the id {id!r}. `kernel notes` lists them.")


def _is_id(id: object) -> bool:
    return isinstance(id, int) and 0 < id < 2**63


def _withdrawal(record: Record) -> Retraction:
    return Retraction(record.seq, record.seq, note_of(record).scope)
