"""Which texts a search may see. What keeps one user from another's text is all here."""

from collections.abc import Callable
from typing import NamedTuple

from sqlalchemy import ColumnElement, case, not_, or_, true

from kernel.events import Retraction
from kernel.folds.history import hides_at, is_undo
from kernel.journal.pages import lineage
from kernel.journal.stream import Stream
from kernel.store.chain import END, Head

from .index import entries, owner, sessions

_SHOWN = not_(entries.c.hidden)


class Reach(NamedTuple):
    """A search looks at the terms of `owners` (None: anyone), in these `sessions` and `entries`.

    `admits` checks each hit's session against the log too, in case the index is wrong.
    In the sessions whose past a fork `shares`, only the fork's own undos hide a text: `undone`.
    """

    owners: list[str | None]
    sessions: ColumnElement[bool]
    admits: Callable[[Stream], bool]
    entries: ColumnElement[bool] = _SHOWN
    shares: frozenset[str] = frozenset()
    undone: tuple[Retraction, ...] = ()

    def is_undone(self, session: str, seq: int, call: int | None) -> bool:
        return session in self.shares and any(hides_at(undo, seq, call) for undo in self.undone)


def of_log(user: str | None) -> Reach:
    if user is None:
        return Reach([None], true(), lambda _: True)
    return Reach([owner(user)], sessions.c.user_id == user, lambda stream: stream.user_id() == user)


def of_session(stream: Stream, upto: int = END) -> Reach:
    """The session through seq `upto`, with the past that it shares."""
    parts = lineage(stream.store, stream.head() or Head(stream.id), 0, END)
    last = {session: min(high, upto) for session, _, high in parts}
    shares = frozenset(last) - {stream.id}
    undos = (record.event for record in stream.read(topic="retraction")) if shares else ()
    return Reach(
        list({owner(Stream(stream.journal, session).user_id() or session) for session in last}),
        sessions.c.id.in_(last),
        lambda other: other.id in last,
        (entries.c.seq <= case(last, value=sessions.c.id, else_=0))
        & or_(_SHOWN, sessions.c.id.in_(shares) & not_(entries.c.note)),
        shares,
        tuple(undo for undo in undos if is_undo(undo)),
    )


def of_past(stream: Stream, before_seq: int) -> Reach:
    """The turns and results of this session before a seq, and of its user's other sessions."""
    own, user = of_session(stream, before_seq - 1), stream.user_id()
    if user is not None:
        others, is_own = of_log(user), own.admits
        own = own._replace(
            owners=list({*own.owners, *others.owners}),
            sessions=or_(own.sessions, others.sessions),
            admits=lambda other: is_own(other) or others.admits(other),
            entries=or_(own.entries, not_(own.sessions) & others.entries),
        )
    return own._replace(entries=own.entries & not_(entries.c.note) & not_(entries.c.aside))
