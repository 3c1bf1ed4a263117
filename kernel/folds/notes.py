"""Which notes are in force or held, and which repeat one another."""

import unicodedata
from collections.abc import Iterable

from msgspec.structs import replace

from ..errors import InvalidInput
from ..events import Decision, Note, Record, Retraction, Scope

SCOPES: tuple[Scope, ...] = ("project", "user")
# The model's tools, whose calls and results repeat notes and turns.
MEMORY_TOOLS = ("read_memory", "append_memory", "search_memory")


def check_scope(scope: object) -> None:
    if scope not in SCOPES:
        raise InvalidInput('A note\'s scope is "project" or "user". Pass one of those.')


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
