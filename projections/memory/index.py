"""The stored projection behind search: terms and places, but no text.

Unlike other derived data, these tables outlive an erasure, which deletes from them what it must.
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

from kernel import events as e
from kernel.events import Record, call_of
from kernel.folds import hides_at, is_history, is_undo
from kernel.inputs import RESERVED
from kernel.journal import Journal, Stream
from kernel.runs import MEMORY_TOOLS
from kernel.store.schema import NUMBER
from kernel.upkeep import SEARCH, SEARCH_VERSION, remove_entries

from ..stored import Stored, delete_rows, insert_rows
from .ranking import APART
from .terms import searchable_text, text_terms, topic_term

_metadata = MetaData()
sessions = Table(
    "search_sessions",
    _metadata,
    Column("number", NUMBER, primary_key=True, autoincrement=False),
    Column("id", Text, nullable=False, unique=True),
    Column("user_id", Text, index=True),
    Column("texts", BigInteger, nullable=False),
    Column("length", BigInteger, nullable=False),
    # The place and the day of its latest text.
    Column("place", BigInteger, nullable=False),
    Column("day", Integer, nullable=False),
)
entries = Table(
    "search_entries",
    _metadata,
    Column("position", NUMBER, primary_key=True, autoincrement=False),
    Column("session", BigInteger, nullable=False),
    Column("seq", BigInteger, nullable=False),
    Column("call", BigInteger),
    Column("place", BigInteger, nullable=False),
    Column("length", Integer, nullable=False),
    Column("topic", Text, nullable=False),
    Column("asks", Boolean, nullable=False),
    Column("day", Integer, nullable=False),
    # A call or a failure: an operator finds it, and a model is not reminded of it.
    Column("aside", Boolean, nullable=False),
    Column("note", Boolean, nullable=False),
    # Undone in its own session, or a note that is held or withdrawn.
    Column("hidden", Boolean, nullable=False),
    Index("search_entries_by_seq", "session", "seq"),
)
_HIDE = entries.update().where(entries.c.position == bindparam("at")).values(hidden=True)
_SESSION = select(sessions).where(sessions.c.id == bindparam("id"))
_MOVE = entries.update().where(entries.c.position == bindparam("at")).values(place=bindparam("to"))
_ENTRIES_OF = (
    select(entries, sessions.c.user_id)
    .where(sessions.c.id == bindparam("id"), entries.c.session == sessions.c.number)
    .order_by(entries.c.seq)
)


def owner(name: str) -> str:
    """What a user's terms are filed under, or a session's if it has none.

    It only makes a search fast. Two names may share one, so it keeps nobody's text private.
    """
    return f"{zlib.crc32(name.encode()):x}"


@dataclass
class _Tally:
    """A row of `sessions`."""

    number: int
    id: str
    user_id: str | None
    texts: int = 0
    length: int = 0
    place: int = 0
    day: int = 0

    def count(self, length: int, day: int, aside: bool) -> int:
        """Take in the session's next text, and give its place."""
        self.texts += 1
        self.length += length
        if aside:
            # A place far from every other, so that it does not part a question from its answer.
            return -self.texts * (1 + APART)
        self.place += 1 if day == self.day else 1 + APART
        self.day = day
        return self.place


class _Batch:
    """The rows that some records add, which are stored together."""

    def __init__(self, journal: Journal, connection: Connection) -> None:
        self.journal, self.connection = journal, connection
        self.tallies: dict[str, _Tally] = {}
        self.tools: dict[tuple[str, int | None], str] = {}
        self.rows: list[tuple[object, ...]] = []
        self.terms: list[tuple[int, str, list[str]]] = []
        self.reviews: list[Record] = []

    def take(self, record: Record) -> None:
        match record.event:
            case e.Note():
                self.add(record)
            case e.Retraction() | e.Decision(scope="project" | "user"):
                self.reviews.append(record)
            case _ if record.session.startswith(RESERVED):
                pass
            case e.ToolCall(name=name):
                self.tools[record.session, record.seq] = name
                if name not in MEMORY_TOOLS:
                    self.add(record)
            case e.ToolResult() as result if self.tool(record.session, result) in MEMORY_TOOLS:
                pass  # It repeats notes, and would be found after they were withdrawn.
            case e.UserTurn() | e.Reply() | e.ToolResult() | e.Failure() if is_history(
                record.event
            ):
                self.add(record)

    def tool(self, session: str, result: e.ToolResult) -> str | None:
        name = self.tools.get((session, result.call))
        if name is None and result.call is not None:
            call = Stream(self.journal, session).record(result.call)
            name = call.event.name if call and isinstance(call.event, e.ToolCall) else None
        return name or result.name

    def add(self, record: Record) -> None:
        text = searchable_text(record.event)
        if not (terms := text_terms(text)):
            return
        tally = self.tallies.get(record.session) or self.load(record)
        day, aside = record.at.toordinal(), isinstance(record.event, e.ToolCall | e.Failure)
        place = tally.count(len(terms), day, aside)
        note = record.event if isinstance(record.event, e.Note) else None
        where = (record.position, tally.number, record.seq, call_of(record.event), place)
        what = (len(terms), topic_term(text), "?" in text, day, aside)
        self.rows.append((*where, *what, note is not None, note is not None and note.held))
        filed_under = owner(tally.user_id or tally.id)
        self.terms.append((record.position, filed_under, list(dict.fromkeys(terms))))

    def load(self, record: Record) -> _Tally:
        id, user = record.session, Stream(self.journal, record.session).user_id()
        row = self.connection.execute(_SESSION, {"id": id}).first()
        tally = self.tallies[id] = _Tally(*row) if row else _Tally(record.position, id, user)
        # A session whose user was erased can be taken over by another.
        tally.user_id = user
        return tally

    def store(self) -> None:
        if self.rows:
            _save(self.connection, list(self.tallies.values()))
            insert_rows(self.connection, entries, self.rows)
            self.journal.store.derived().text_index().add(self.connection, self.terms)
        for record in self.reviews:
            self.review(record)

    def review(self, record: Record) -> None:
        """Hide what an undo takes back, and hide or show a note as was decided."""
        number = select(sessions.c.number).where(sessions.c.id == record.session)
        own = entries.c.session == number.scalar_subquery()
        match record.event:
            case e.Retraction() as undo if is_undo(undo):
                near = select(entries.c.position, entries.c.seq, entries.c.call).where(
                    own, entries.c.seq.between(undo.first, undo.last), ~entries.c.note
                )
                found = self.connection.execute(near.where(~entries.c.hidden))
                if taken := [{"at": at} for at, seq, call in found if hides_at(undo, seq, call)]:
                    self.connection.execute(_HIDE, taken)
            case e.Retraction(first=seq) | e.Decision(target=seq):
                hidden = not (isinstance(record.event, e.Decision) and record.event.allow)
                note = entries.update().where(own, entries.c.seq == seq, entries.c.note)
                self.connection.execute(note.values(hidden=hidden))


def _reset(journal: Journal, connection: Connection) -> None:
    _metadata.drop_all(connection)
    _metadata.create_all(connection)
    journal.store.derived().text_index().reset(connection)


def _apply(journal: Journal, connection: Connection, records: Iterator[Record]) -> None:
    batch = _Batch(journal, connection)
    for record in records:
        batch.take(record)
    batch.store()


def _save(connection: Connection, tallies: list[_Tally]) -> None:
    delete_rows(connection, sessions, [(tally.number,) for tally in tallies])
    insert_rows(connection, sessions, list(map(astuple, tallies)))


def _mend(journal: Journal, connection: Connection, erasures: list[Record]) -> bool:
    """Close the gaps that erased texts leave in their sessions' places and counts.

    False if the index must be built again instead.
    """
    # Erasing has done this already, unless it is still under way or was interrupted.
    remove_entries(journal.store, connection, erasures)
    for erasure in erasures:
        rows = connection.execute(_ENTRIES_OF, {"id": erasure.session}).all()
        indexed = {row.seq for row in rows}
        for seq, result in _results_of_erased_calls(journal, erasure):
            # With its call gone, only its own name says whether it came from a memory tool.
            belongs = result.name not in MEMORY_TOOLS and text_terms(searchable_text(result))
            if bool(belongs) != (seq in indexed):
                return False
        if rows:
            tally = _Tally(rows[0].session, erasure.session, rows[0].user_id)
            placed = [(row, tally.count(row.length, row.day, row.aside)) for row in rows]
            if moved := [{"at": row.position, "to": to} for row, to in placed if to != row.place]:
                connection.execute(_MOVE, moved)
            _save(connection, [tally])
    return True


def _results_of_erased_calls(
    journal: Journal, erasure: Record
) -> Iterator[tuple[int, e.ToolResult]]:
    assert isinstance(erasure.event, e.Erasure)
    first, _ = min(erasure.event.ranges, default=(erasure.seq, 0))
    erased: set[int] = set()
    after = min(max(first, 1), erasure.seq) - 1
    for record in Stream(journal, erasure.session).read(after, erasure.seq):
        match record.event:
            case e.Erased():
                erased.add(record.seq)
            case e.ToolResult(call=call) if call in erased and record.session == erasure.session:
                yield record.seq, record.event


INDEX = Stored(SEARCH, SEARCH_VERSION, _reset, _apply, batch=4000, mend=_mend)
