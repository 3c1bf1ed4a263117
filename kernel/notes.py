"""How a person reviews notes."""

from .events import Record
from .log import Log, journal_of
from .runs import notes


def approve_note(log: Log, id: int) -> None:
    """Put a held note in force. `id` is from `projections.notes`, or the note's `position`."""
    notes.approve(journal_of(log), id)


def withdraw_note(log: Log, id: int) -> None:
    """Take back a note, in force or held. Its text stays in the log until that is erased."""
    notes.withdraw(journal_of(log), id)


def correct_note(log: Log, id: int, text: str) -> Record:
    """Replace a note, in force or held, with `text`, which is in force at once."""
    return notes.correct(journal_of(log), id, text)
