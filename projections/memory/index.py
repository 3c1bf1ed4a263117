"""The stored projection behind search: terms and places, but no text.

A hit's text is read from the log, so what was erased or damaged there is never shown.
"""

import zlib
from collections.abc import Iterator
from dataclasses import astuple, dataclass

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Connection,
    Index,
    Integer,
    MetaData,
    Table,
    Text,
    bindparam,
    select,
)

from kernel.events import (
    Decision,
    Note,
    Record,
    Reply,
    Retraction,
    ToolCall,
    ToolResult,
    UserTurn,
    call_of,
)
from kernel.folds.history import hides_at, is_undo
from kernel.folds.notes import MEMORY_TOOLS
from kernel.inputs import RESERVED
from kernel.journal.journal import Journal
from kernel.journal.stream import Stream

from ..stored import POSITION, Stored, delete_rows, insert_rows
from .excerpts import searchable_text
from .ranking import APART
from .terms import text_terms, topic_term

_metadata = MetaData()
sessions = Table(
    "search_sessions",
    _metadata,
    Column("number", POSITION, primary_key=True, autoincrement=False),
    Column("id", Text, nullable=False, unique=True),
    Column("user_id", Text, index=True),
    Column("texts", BigInteger, nullable=False),
    Column("length", BigInteger, nullable=False),
    # Of its latest text.
    Column("place", BigInteger, nullable=False),
    Column("day", Integer, nullable=False),
)
entries = Table(
    "search_entries",
    _metadata,
    Column("position", POSITION, primary_key=True, autoincrement=False),
    Column("session", BigInteger, nullable=False),
    Column("seq", BigInteger, nullable=False),
    Column("call", BigInteger),
    Column("place", BigInteger, nullable=False),
    Column("length", Integer, nullable=False),
    Column("topic", Text, nullable=False),
    Column("asks", Boolean, nullable=False),
    Column("day", Integer, nullable=False),
    Column("note", Boolean, nullable=False),
    # Undone in its own session, or a note that is held or withdrawn.
    Column("hidden", Boolean, nullable=False),
    Index("search_entries_by_seq", "session", "seq"),
)


def owner(name: str) -> str:
    """Terms are filed under a session's user or else its id: for speed, and not as a guard."""
    return f"{zlib.crc32(name.encode()):x}"


@dataclass
class _Tally:
    number: int
    id: str
    user_id: str | None
    texts: int = 0
    length: int = 0
    place: int = 0
    day: int = 0


class _Batch:
    def __init__(self, journal: Journal, connection: Connection) -> None:
        self.journal, self.connection = journal, connection
        self.tallies: dict[str, tuple[_Tally, str]] = {}
        self.tools: dict[tuple[str, int | None], str] = {}
        self.rows: list[tuple[object, ...]] = []
        self.terms: list[tuple[int, str, list[str]]] = []
        self.reviews: list[Record] = []

    def take(self, record: Record) -> None:
        match record.event:
            case Note():
                self.add(record)
            case Retraction() | Decision(scope="project" | "user"):
                self.reviews.append(record)
            case _ if record.session.startswith(RESERVED):
                pass
            case ToolCall(name=name):
                self.tools[record.session, record.seq] = name
            case ToolResult() as result if self.tool(record.session, result) in MEMORY_TOOLS:
                pass  # It would outlive the withdrawal of what it repeats.
            case UserTurn() | Reply() | ToolResult():
                self.add(record)

    def tool(self, session: str, result: ToolResult) -> str | None:
        name = self.tools.get((session, result.call))
        if name is None and result.call is not None:
            call = Stream(self.journal, session).record(result.call)
            name = call.event.name if call and isinstance(call.event, ToolCall) else None
        return name or result.name

    def add(self, record: Record) -> None:
        text = searchable_text(record.event)
        if not (terms := text_terms(text)):
            return
        tally, filed_under = self.tallies.get(record.session) or self.load(record)
        day = record.at.toordinal()
        tally.place += 1 if day == tally.day else 1 + APART
        tally.day = day
        tally.texts += 1
        tally.length += len(terms)
        note = record.event if isinstance(record.event, Note) else None
        where = (record.position, tally.number, record.seq, call_of(record.event), tally.place)
        what = (len(terms), topic_term(text), "?" in text, day)
        self.rows.append((*where, *what, note is not None, note is not None and note.held))
        self.terms.append((record.position, filed_under, list(dict.fromkeys(terms))))

    def load(self, record: Record) -> tuple[_Tally, str]:
        id, user = record.session, Stream(self.journal, record.session).user_id()
        row = self.connection.execute(_SESSION, {"id": id}).first()
        tally = _Tally(*row) if row else _Tally(record.position, id, user)
        # A session whose user was erased can be taken over by another.
        tally.user_id = user
        self.tallies[id] = tally, owner(user or id)
        return self.tallies[id]

    def store(self) -> None:
        if self.rows:
            tallies = [tally for tally, _ in self.tallies.values()]
            delete_rows(self.connection, sessions, [(tally.number,) for tally in tallies])
            insert_rows(self.connection, sessions, list(map(astuple, tallies)))
            insert_rows(self.connection, entries, self.rows)
            self.journal.store.derived().text_index().add(self.connection, self.terms)
        for record in self.reviews:
            self.review(record)

    def review(self, record: Record) -> None:
        number = select(sessions.c.number).where(sessions.c.id == record.session)
        own = entries.c.session == number.scalar_subquery()
        match record.event:
            case Retraction() as undo if is_undo(undo):
                near = select(entries.c.position, entries.c.seq, entries.c.call).where(
                    own, entries.c.seq.between(undo.first, undo.last), ~entries.c.note
                )
                found = self.connection.execute(near.where(~entries.c.hidden))
                if taken := [{"at": at} for at, seq, call in found if hides_at(undo, seq, call)]:
                    self.connection.execute(_HIDE, taken)
            case Retraction(first=seq) | Decision(target=seq):
                hidden = not getattr(record.event, "allow", False)
                note = entries.update().where(own, entries.c.seq == seq, entries.c.note)
                self.connection.execute(note.values(hidden=hidden))


_HIDE = entries.update().where(entries.c.position == bindparam("at")).values(hidden=True)
_SESSION = select(sessions).where(sessions.c.id == bindparam("id"))


def _reset(journal: Journal, connection: Connection) -> None:
    _metadata.drop_all(connection)
    _metadata.create_all(connection)
    journal.store.derived().text_index().reset(connection)


def _apply(journal: Journal, connection: Connection, records: Iterator[Record]) -> None:
    batch = _Batch(journal, connection)
    for record in records:
        batch.take(record)
    batch.store()


INDEX = Stored(name="search", version=2, reset=_reset, apply=_apply, batch=4000)
