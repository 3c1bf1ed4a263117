"""The notes that stand, for a person to review."""

from datetime import datetime

from msgspec import Struct

from kernel.errors import InvalidInput
from kernel.events import Scope
from kernel.folds.notes import check_scope, note_of
from kernel.inputs import check_name
from kernel.log import Log, journal_of
from kernel.redaction.masking import mask
from kernel.runs.notes import current, replaced_by, users_with_notes


class ListedNote(Struct, frozen=True):
    """A note, with when and where it was written. `id` names it to approve, correct or withdraw.

    `by` is "model" or "import", or None for the application or a person. Approving a held note
    withdraws the one whose id it has in `replaces`.
    """

    id: int
    text: str
    scope: Scope
    user: str | None
    held: bool
    by: str | None
    session: str
    seq: int
    at: datetime
    replaces: int | None = None


def notes(
    log: Log, scope: Scope, *, user: str | None = None, held: bool = False
) -> list[ListedNote]:
    """The project's or one user's notes in force, oldest first; with `held`, those that wait."""
    check_scope(scope)
    if scope == "user" and user is None:
        raise InvalidInput("User notes belong to one user. Pass user= to say whose.")
    if user is not None:
        check_name("user", user)
    return [
        ListedNote(
            id=record.position,
            text=mask(note.text),
            scope=scope,
            user=user if scope == "user" else None,
            held=held,
            by=note.by,
            session=record.session,
            seq=record.seq,
            at=record.at,
            replaces=old.position if (old := replaced_by(journal_of(log), note, user)) else None,
        )
        for record in current(journal_of(log), scope, user)
        if (note := note_of(record)).held == held
    ]


def for_review(log: Log, user: str | None) -> list[ListedNote]:
    """The project's notes, then those of `user` or of every user; the held ones last."""
    users = users_with_notes(journal_of(log)) if user is None else [user]
    return [
        note
        for held in (False, True)
        for whose in (None, *users)
        for note in notes(log, "project" if whose is None else "user", user=whose, held=held)
    ]
