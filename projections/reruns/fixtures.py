"""A fixture: one session with all that its rerun needs, masked, as one event to a line."""

import json
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from datetime import datetime
from hashlib import sha256
from itertools import count
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from kernel.errors import InvalidInput, NotFound
from kernel.events import (
    Child,
    Custom,
    Damaged,
    Erased,
    Event,
    Extra,
    Instructions,
    Note,
    Parent,
    Record,
    Reply,
    Request,
    Settings,
    Unknown,
)
from kernel.files import replacing
from kernel.inputs import stamp
from kernel.journal import Stream, descendants, masked
from kernel.log import Log, Session, journal_of
from kernel.log import open as open_log
from kernel.redaction import mask, redact
from kernel.runs import NOTEBOOK, note_of
from kernel.store import (
    EVENT_VERSION,
    GENESIS,
    LOST,
    NO_TIME,
    SALT_BYTES,
    TAGS,
    Head,
    Row,
    decode,
    dump,
    link_and_topic,
    load,
    rechained,
)
from kernel.values import escape_json_bytes

from .recording import RecordedStep, Recording, Setup, whole

VERSION = 1
SUFFIX = ".jsonl"

_UPDATED = "The replies came from an earlier prompt, schemas or settings."
# Far beyond any real recording, and small enough that a wrong number cannot fill the memory.
_MOST_ITEMS, _LARGEST, _MOST_NESTED = 200_000, 2**31, 100
_DEVICE = re.compile(r"con|prn|aux|nul|(?:com|lpt)\d")


class Override(Struct):
    """The `setup` of the requests that the replies at these `places` answer."""

    places: list[tuple[str, int]]
    setup: Setup


class Header(Struct, omit_defaults=True):
    """An update leaves a `note`, and what no event can hold: `overrides`, and steps' `windows`."""

    kernel_fixture: int
    session: str
    user: str | None = None
    note: str | None = None
    overrides: list[Override] = []
    windows: list[tuple[tuple[str, int], str]] = []


class FixtureLine(Struct, omit_defaults=True, kw_only=True):
    """`session` is set for a child's event, and for a note."""

    session: str | None = None
    seq: int
    run: int = 0
    event: Any


class Fixture:
    """A fixture's file. `chat` is its session, in a log in memory that the caller closes."""

    def __init__(self, file: str | os.PathLike[str]) -> None:
        self.file = file
        try:
            data = Path(file).expanduser().read_bytes()
        except OSError as error:
            raise NotFound(
                f"Cannot read the fixture {file}: {error.strerror}. Pass a file from `kernel "
                "export SESSION --to fixture`, or log.session(id)."
            ) from None
        number, records, ends = 1, [], dict[str, int]()
        try:
            # PowerShell's `>` writes UTF-16.
            lines = data.decode(json.detect_encoding(data)).encode().splitlines()
            self._head = head = msgspec.convert(load(lines[0] if lines else b""), Header)
            if head.kernel_fixture > VERSION:
                raise ValueError("it was written by a newer version of agent-event-kernel")
            depths = {head.session: 0}
            for number, text in enumerate(lines[1:], 2):
                if text.strip():
                    line = msgspec.convert(load(text), FixtureLine)
                    id = line.session or head.session
                    ends[id] = ends.get(id, 0) + 1
                    if line.seq != ends[id]:
                        raise ValueError(f"event {ends[id]} should be here, not {line.seq}")
                    event = _event(line.event)
                    records.append(Record(number, id, line.seq, NO_TIME, event, line.run))
                    _check(records[-1], depths)
        except (ValueError, RecursionError) as error:
            raise InvalidInput(
                f"Line {number} of {file} is not that of a fixture: {error}. Write one with "
                "`kernel export SESSION --to fixture -o FILE`."
            ) from None
        self._records = records
        self.chat = log_of(records, head.user).session(head.session)
        self._setups = {place: each.setup for each in head.overrides for place in each.places}
        self._windows = dict(head.windows)

    def recording(self, run: int | None, live_tools: Collection[str]) -> Recording:
        """With what earlier updates have left in the header."""
        recording = Recording(self.chat, run, live_tools)
        for step in recording.steps:
            step.setup, step.window = self._setups.get(step.place), self._windows.get(step.place)
        return recording

    def update(self, steps: Mapping[RecordedStep, tuple[Setup, Setup]]) -> bool:
        """Rewrite the file if it is outdated. Each step has its stored setup and the one it needs.

        An event takes the new value that the first of its steps needs. Events are never added,
        since they name each other by seq: a step that needs yet another value gets an override.
        """
        if all(wanted == (step.setup or stored) for step, (stored, wanted) in steps.items()):
            return False
        held = {(r.session, _content(r.event)) for r in self._records}
        renewed: dict[tuple[str, object], Any] = {}
        setups = dict(self._setups)

        def renew(session: str, old: Any, new: Any) -> Any:
            key = session, _comparable(old)
            return renewed.setdefault(key, new if old and new and key in held else old)

        for step, (stored, wanted) in steps.items():
            # What a captured request has of its own stays there, out of the session's settings.
            shared = step.asked.settings if step.asked else stored.settings
            own = step.asked.own if step.asked else {}
            new = {k: v for k, v in wanted.settings.items() if k not in own or k in shared}
            new |= {name: shared[name] for name in own.keys() & shared.keys()}
            pairs = zip(stored.prompts, wanted.prompts, strict=False)
            prompts = [renew(step.chat.id, *pair) for pair in pairs]
            setups.pop(step.place, None)
            if Setup(prompts, renew(step.chat.id, shared, new) | own) != wanted:
                setups[step.place] = wanted
        overrides: dict[bytes, Override] = {}
        for place, setup in setups.items():
            overrides.setdefault(dump(setup), Override([], _masked(setup))).places += [place]
        windows = self._windows | {step.place: step.window for step in steps if step.window}
        kept = {"overrides": list(overrides.values()), "windows": list(windows.items())}
        head = replace(self._head, note=_UPDATED, **kept)
        lines = (
            _line(r, _renewed(r.event, renewed.get((r.session, _content(r.event)))), head.session)
            for r in self._records
        )
        self.write(_text(head, lines))
        return True

    def write(self, text: str) -> None:
        with replacing(journal_of(self.chat.log), self.file) as out:
            out.write(text.encode())


def fixture_of(chat: Session) -> str:
    return _text(Header(VERSION, chat.id, chat.user_id), _lines(chat))


def file_name(session: str) -> str:
    """A name that any file system takes, and that no other session gets even if case is ignored."""
    name = re.sub(r"[^\w-]+", "-", session.lower()).strip("-")[:60]
    if name != session or _DEVICE.fullmatch(name):
        name = f"{name or 'session'}-{sha256(dump(session)).hexdigest()[:8]}"
    return name + SUFFIX


def _text(head: Header, lines: Iterable[FixtureLine]) -> str:
    return "".join(escape_json_bytes(dump(line)).decode() + "\n" for line in (head, *lines))


def _line(record: Record, event: Event, root: str) -> FixtureLine:
    session = None if record.session == root else record.session
    return FixtureLine(session=session, seq=record.seq, run=record.run, event=event)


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
        yield _line(record, event if type(event) in (Erased, Damaged) else masked(event), chat.id)


def without_notes(event: Event) -> Event:
    """A note, or a review of one, only keeps its place: a rerun is given the notes apart."""
    return Custom("note") if getattr(event, "scope", None) else event


def by_age(note: Record) -> tuple[datetime, str, int]:
    """The order in which a context lists notes."""
    return note.at, note.session, note.seq


def _event(data: object) -> Event:
    tag = data.get("type") if isinstance(data, dict) else None
    if tag in ("erased", "damaged"):
        return msgspec.convert(data, Erased if tag == "erased" else Damaged)
    return decode(str(tag), EVENT_VERSION, dump(data))


def _check(record: Record, depths: dict[str, int]) -> None:
    """Refuse what a log never holds. `depths` has how deep each session so far is nested."""
    event = record.event
    holders = event, getattr(event, "receipt", None)
    numbers = [n for one in holders if one for n in msgspec.structs.astuple(one) if type(n) is int]
    if not all(0 <= number < _LARGEST for number in (record.run, *numbers)):
        raise ValueError("a number is out of range")
    match event:
        case Request(items=items):
            sizes = [item[1] - item[0] if isinstance(item, tuple) else 1 for item in items]
            if min(sizes, default=0) < 0 or sum(sizes) > _MOST_ITEMS:
                raise ValueError(f"a request holds from 0 to {_MOST_ITEMS:,} messages")
        case Parent(session=parent) if parent == record.session:
            raise ValueError("a session is its own parent")
        case Child(session=child):
            depth = depths.setdefault(record.session, 0) + 1
            if child in depths or depth > _MOST_NESTED:
                raise ValueError(f'the child "{child}" comes twice, or is nested too deep')
            depths[child] = depth


def _comparable(value: object) -> object:
    return dump(value) if isinstance(value, dict) else value


def _content(event: Event) -> object:
    """What a prompt or settings hold, as a key. For any other event, False."""
    match event:
        case Instructions(text=text) | Extra(event=Instructions(text=text)):
            return text
        case Settings(data=data):
            return _comparable(data)
    return False


def _renewed(event: Event, new: Any) -> Event:
    if new is None or _content(event) == _comparable(new):
        return event
    if isinstance(event, Extra):
        return masked(Extra(replace(event.event, text=new, wire=None)))
    return masked(replace(event, text=new, wire=None) if isinstance(new, str) else Settings(new))


def _masked(setup: Setup) -> Setup:
    prompts = [text and mask(text) for text in setup.prompts]
    return Setup(prompts, redact(Settings(setup.settings)).data)


def log_of(records: Iterable[Record], user: str | None) -> Log:
    """Each record keeps its seq, its run and its place. No session may skip a seq."""
    log, rows = open_log(":memory:", redact=False), []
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
        tag, body, (link, topic) = TAGS[type(event)], dump(event), link_and_topic(event)
    salt, digest = (bytes(SALT_BYTES), None) if body else (None, GENESIS)
    place = record.session, record.seq, record.run, stamp(record.at)
    return Row(*place, tag, EVENT_VERSION, link, topic, 1, None, salt, digest, b"", 0, body)
