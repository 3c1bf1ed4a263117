"""Long-term notes: which are in force or held, and how they are written and reviewed.

A note lives in the session where it was written, and so does what later approves or withdraws
it. Its id is its record's `position`.
"""

import secrets
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain
from typing import TYPE_CHECKING

from msgspec.structs import replace

from ..errors import NotFound
from ..events import Decision, Event, Note, Record, Retraction, Scope
from ..inputs import RESERVED, check_name
from ..journal.journal import Journal, size_of
from ..journal.pages import log_records
from ..journal.stream import Stream
from ..journal.view import View

if TYPE_CHECKING:
    from ..store.base import Stamp

NOTEBOOK = f"{RESERVED}notes"
# The stamp of a scope in which no note was ever written.
NO_NOTES = (0, 0, None)
# The model's tools, whose calls and results repeat notes and turns.
MEMORY_TOOLS = ("read_memory", "append_memory", "search_memory")


def add(stream: Stream, note: Note) -> tuple[Record, bool]:
    """Append `note` unless it is a repeat. Gives its record as it stands, and whether it is new.

    After another note it is written again, since a fact can become true a second time.
    """
    journal, user = stream.journal, stream.user_id()
    journal.policy.check_note(note, user)

    def repeated() -> Record | None:
        standing = current(journal, note.scope, user)
        if not note.held:
            standing = tuple(record for record in standing if not note_of(record).held)[-1:]
        return next((record for record in standing if _says(record, note.text)), None)

    new, written = replace(note, text=note.text.strip()), list[Record]()
    while not (record := written[0] if written else repeated()):
        written = stream.transact(lambda _: [] if repeated() else [new])
    if not note.held:
        _retire(journal, note, user)
    return record, bool(written)


def replaced_by(journal: Journal, note: Note, user: str | None) -> Record | None:
    """The note that this one names as the one it replaces, if that still stands."""
    standing = not_withdrawn(events(journal, note.scope, user)) if note.replaces else ()
    named = (record for record in standing if (record.session, record.seq) == note.replaces)
    return next((record for record in named if not _says(record, note.text)), None)


def _retire(journal: Journal, note: Note, user: str | None) -> None:
    """Withdraw the note that `note` replaces. This comes second, so a crash loses no fact."""
    if old := replaced_by(journal, note, user):
        with suppress(NotFound):  # Another worker has just withdrawn it.
            withdraw(journal, old.position)


def in_force(journal: Journal, user: str | None) -> list[Record]:
    """The notes that reach a session of `user`: the project's, then that user's, oldest first."""
    records = chain(*(_as_of(now, journal, s, user) for s, now in stamps(journal, user).items()))
    return [record for record in records if not note_of(record).held]


def current(journal: Journal, scope: Scope, user: str | None) -> tuple[Record, ...]:
    """The notes of a scope that are in force or still `held`, each text once, oldest first."""
    return _as_of(stamps(journal, user)[scope], journal, scope, user)


def _as_of(now: "Stamp", journal: Journal, scope: Scope, user: str | None) -> tuple[Record, ...]:
    if now == NO_NOTES:
        return ()
    key = ("notes", None if scope == "project" else user)
    kept: tuple[tuple[int, ...], tuple[Record, ...]] | None = journal.cache.get(key)
    if kept and kept[0] == now:
        return kept[1]
    if kept and kept[0][1] != now[1]:
        journal.cache.clear()  # A note was erased, and any context may hold it.
    notes = tuple(distinct(not_withdrawn(events(journal, scope, user))))
    journal.cache.put(key, (now, notes), size_of(notes))
    return notes


def stamps(journal: Journal, user: str | None) -> dict[Scope, "Stamp"]:
    """For each scope, what changes whenever a note of it is written, reviewed or erased."""
    project, own = journal.store.topic_stamps("notes:project", "notes:user", user)
    return {"project": project, "user": own}


def events(journal: Journal, scope: Scope, user: str | None) -> list[Record]:
    """The notes that were ever written in a scope, and what was done with them."""
    if scope == "project":
        return journal.topic("notes:project")
    return [] if user is None else journal.topic("notes:user", user=user)


def users_with_notes(journal: Journal) -> list[str]:
    sessions = {record.session for record in journal.topic("notes:user")}
    users = {Stream(journal, session).user_id() for session in sessions}
    return sorted(user for user in users if user is not None)


def notebook(journal: Journal, user: str | None) -> Stream:
    """The session of ours for notes that were written outside any conversation."""
    if user is None:
        return Stream(journal, NOTEBOOK)
    check_name("user", user)
    for head in journal.store.sessions(user=user):
        if head.id.startswith(NOTEBOOK):
            return Stream(journal, head.id, user)
    # A session's id outlives its user's erasure, so it says nothing about them.
    return Stream(journal, f"{NOTEBOOK}:{secrets.token_hex(8)}", user)


def approve(journal: Journal, id: int) -> None:
    record = copies(journal, id)[0]
    note, stream = note_of(record), Stream(journal, record.session)
    if note.held:
        stream.append(Decision(record.seq, True, note.scope))
    _retire(journal, note, stream.user_id())


def withdraw(journal: Journal, id: int) -> None:
    for record in copies(journal, id):
        Stream(journal, record.session).append(_withdrawal(record))


def correct(journal: Journal, id: int, text: str) -> Record:
    record, *twins = copies(journal, id)
    if note_of(record).text == text and not note_of(record).held:
        return record

    def decide(_: View) -> list[Event]:
        copies(journal, id)  # Of two corrections at once, the second finds the note gone.
        return [_withdrawal(record), Note(text, note_of(record).scope)]

    stream = Stream(journal, record.session)
    corrected = stream.transact(decide)[-1]
    _retire(journal, note_of(record), stream.user_id())
    for twin in twins:
        Stream(journal, twin.session).append(_withdrawal(twin))
    return corrected


def copies(journal: Journal, id: int) -> list[Record]:
    """The note with this id, then any others of its scope that say the same."""
    valid = isinstance(id, int) and 0 < id < 2**63
    found = next(log_records(journal.store, id - 1), None) if valid else None
    if found is not None and found.position == id and isinstance(note := found.event, Note):
        records = events(journal, note.scope, Stream(journal, found.session).user_id())
        same = [record for record in not_withdrawn(records) if _says(record, note.text)]
        if any(record.position == id for record in same):
            return sorted(same, key=lambda record: record.position != id)
    raise NotFound(f"No note in force or held has the id {id!r}. `kernel notes` lists them.")


def _says(record: Record, text: str) -> bool:
    return gist(note_of(record).text) == gist(text)


def _withdrawal(record: Record) -> Retraction:
    return Retraction(record.seq, record.seq, note_of(record).scope)


def note_of(record: Record) -> Note:
    assert isinstance(record.event, Note)
    return record.event


def gist(text: str) -> str:
    """What two notes share when one repeats the other."""
    return " ".join(unicodedata.normalize("NFC", text).casefold().split()).rstrip(".")


def not_withdrawn(records: Iterable[Record]) -> list[Record]:
    """The notes among a scope's records, each `held` or not as was last decided."""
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


def distinct(notes: Iterable[Record]) -> list[Record]:
    """Each text once, as it was last written, oldest first. One in force hides a held copy."""
    in_force_last = sorted(notes, key=lambda record: (not note_of(record).held, record.position))
    latest = {gist(note_of(record).text): record for record in in_force_last}
    return sorted(latest.values(), key=lambda record: record.position)
