"""A fixture: one session with all that its rerun needs, masked, as one event to a line."""

import json
import os
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from kernel.characters import escape_json_bytes
from kernel.errors import InvalidInput, NotFound
from kernel.events import Custom, Damaged, Erased, Event, Note, Record, Reply, Unknown
from kernel.folds.notes import note_of
from kernel.journal.family import descendants
from kernel.journal.policy import masked
from kernel.journal.stream import Stream
from kernel.log import Session, journal_of
from kernel.runs.notes import NOTEBOOK
from kernel.store import codec
from kernel.store.checking import NO_TIME

from .recording import Recording, whole
from .scratch import by_age, log_of

VERSION = 1


class Header(Struct, omit_defaults=True):
    kernel_fixture: int
    session: str
    user: str | None = None


class FixtureLine(Struct, omit_defaults=True, kw_only=True):
    """`session` is set for a child's event, and for a note."""

    session: str | None = None
    seq: int
    run: int = 0
    event: Any


def fixture_of(chat: Session) -> str:
    lines = [Header(VERSION, chat.id, chat.user_id), *_lines(chat)]
    return "".join(escape_json_bytes(codec.dump(line)).decode() + "\n" for line in lines)


def _lines(chat: Session) -> Iterator[FixtureLine]:
    """Notes come first, out of the sessions that they were written in."""
    journal, recording = journal_of(chat.log), Recording(chat, None, ())
    ids = [chat.id, *descendants(journal, chat.id, shared=True)]
    records = [record for id in ids for record in whole(Stream(journal, id))]
    steps = (None, *recording.steps)
    notes = {(r.session, r.seq): r for step in steps for r in recording.notes_for(step)}
    places = dict(zip(sorted(notes, key=lambda p: by_age(notes[p])), count(1), strict=False))
    for place, seq in places.items():
        note = note_of(notes[place])
        yield FixtureLine(session=NOTEBOOK, seq=seq, event=masked(Note(note.text, note.scope)))
    for record in sorted(records, key=lambda record: record.position):
        event = without_notes(record.event)
        if isinstance(event, Reply) and (receipt := event.receipt):
            seqs = [places.get((id, seq)) for id, seqs in receipt.notes for seq in seqs]
            moved = ((NOTEBOOK, tuple(filter(None, seqs))),) if seqs else ()
            event = replace(event, receipt=replace(receipt, digest="", notes=moved, recalled=()))
        if isinstance(event, Unknown):
            event = Erased(event.tag)
        session = None if record.session == chat.id else record.session
        event = event if isinstance(event, Erased | Damaged) else masked(event)
        yield FixtureLine(session=session, seq=record.seq, run=record.run, event=event)


def without_notes(event: Event) -> Event:
    """A note, or a review of one, only keeps its place: a rerun is given the notes apart."""
    return Custom("note") if getattr(event, "scope", None) else event


def opened(file: str | os.PathLike[str]) -> Session:
    """The fixture's session, in a log in memory that the caller closes."""
    try:
        data = Path(file).expanduser().read_bytes()
    except OSError as error:
        raise NotFound(
            f"Cannot read the fixture {file}: {error.strerror}. Pass a file from `kernel export "
            "SESSION --to fixture`, or log.session(id)."
        ) from None
    number, records, ends = 1, [], dict[str, int]()
    try:
        # PowerShell's `>` writes UTF-16.
        lines = data.decode(json.detect_encoding(data)).encode().splitlines()
        head = msgspec.convert(codec.load(lines[0] if lines else b""), Header)
        if head.kernel_fixture > VERSION:
            raise ValueError("it was written by a newer version of agent-event-kernel")
        for number, text in enumerate(lines[1:], 2):
            if text.strip():
                line = msgspec.convert(codec.load(text), FixtureLine)
                id = line.session or head.session
                ends[id] = ends.get(id, 0) + 1
                if line.seq != ends[id]:
                    raise ValueError(f"event {ends[id]} should be here, not {line.seq}")
                records.append(Record(number, id, line.seq, NO_TIME, _event(line.event), line.run))
    except (ValueError, RecursionError) as error:
        raise InvalidInput(
            f"Line {number} of {file} is not that of a fixture: {error}. Write one with "
            "`kernel export SESSION --to fixture -o FILE`."
        ) from None
    return log_of(records, head.user).session(head.session)


def _event(data: object) -> Event:
    tag = data.get("type") if isinstance(data, dict) else None
    if tag in ("erased", "damaged"):
        return msgspec.convert(data, Erased if tag == "erased" else Damaged)
    return codec.decode(str(tag), codec.VERSION, codec.dump(data))
