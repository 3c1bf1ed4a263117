"""Logs in memory that begin with records from elsewhere."""

from collections.abc import Iterable, Sequence
from datetime import datetime

from kernel.events import Damaged, Erased, Note, Record, Retraction, Unknown
from kernel.folds.notes import note_of
from kernel.inputs import stamp
from kernel.log import Log, Session, journal_of
from kernel.log import open as open_log
from kernel.runs.notes import notebook
from kernel.store import codec
from kernel.store.chain import GENESIS, SALT_BYTES, Head, Row, link_and_topic
from kernel.store.checking import LOST
from kernel.upkeep.rows import rechained


def log_of(records: Iterable[Record], user: str | None) -> Log:
    """Each record keeps its seq, its run and its place. No session may skip a seq."""
    log, rows = open_log(":memory:"), []
    store, hashes = journal_of(log).store, dict[str, bytes]()
    for record in records:
        rows.append(row := rechained(hashes.get(record.session, GENESIS), _row(record)))
        hashes[row.session] = row.hash
    if rows:
        with store.exclusive(None):
            for session in hashes:
                store.create_session(Head(session, user))
            store.insert(rows)
    return log


def _row(record: Record) -> Row:
    event, body, topic = record.event, None, None
    if isinstance(event, Erased | Unknown | Damaged):
        tag, link = getattr(event, "tag", LOST), getattr(event, "call", None)
    else:
        tag, body, (link, topic) = codec.TAGS[type(event)], codec.dump(event), link_and_topic(event)
    salt, digest = (bytes(SALT_BYTES), None) if body else (None, GENESIS)
    place = record.session, record.seq, record.run, stamp(record.at)
    return Row(*place, tag, codec.VERSION, link, topic, 1, None, salt, digest, b"", 0, body)


class ScratchNotes:
    """The notes that a scratch session is given, which change as they did in the recording."""

    def __init__(self, chat: Session) -> None:
        self._stream = notebook(journal_of(chat.log), chat.user_id)
        self._wanted: Sequence[Record] = []
        self._given: list[Record] = []

    def become(self, records: Sequence[Record]) -> None:
        if records != self._wanted:
            gone = [Retraction(r.seq, r.seq, note_of(r).scope) for r in self._given]
            new = [Note(note_of(r).text, note_of(r).scope) for r in sorted(records, key=by_age)]
            self._wanted, self._given = records, self._stream.append(*gone, *new)[len(gone) :]


def by_age(note: Record) -> tuple[datetime, str, int]:
    """The order in which a context lists notes."""
    return note.at, note.session, note.seq
