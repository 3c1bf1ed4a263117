"""`import_files`: any of the files that people keep, into a log."""

import datetime
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field

from ..errors import InvalidInput, NoteRefused, StorageError
from ..inputs import RESERVED, check_name, check_session_id, moment
from ..journal.journal import Journal
from ..log import Log, journal_of
from ..log import open as open_log
from . import agents_database, decoding, merging, naming, note_files, sources, whole_log
from .findings import Findings, Imported, Skipped
from .reader import FileReader, from_database
from .sources import Source
from .transcripts import Transcript

_LONGEST_NOTES = 1 << 22
_ERASED = "has been erased, and is left out. --erased (erased=True) imports it again"


def import_files(
    log: Log,
    *paths: str | os.PathLike[str],
    user: str | None = None,
    session: str | None = None,
    date: datetime.date | str | None = None,
    encoding: str | None = None,
    strict: bool = False,
    erased: bool = False,
    progress: Callable[[int, int], None] | None = None,
) -> Imported:
    """Import files, folders and "-" (standard input). What the log already has is not added again.

    The sessions belong to `user`, and `session` names them in place of the file. `date` is the
    day on which an event log begins. `encoding` is the files' own, in place of the detected one.
    What cannot be read is listed in the result's `skipped`; with `strict`, or if nothing can be
    read, `InvalidInput` is raised and nothing is imported. `progress` gets (bytes done, total).
    What has been erased from the log is left out, with a warning, unless `erased` asks for it.
    """
    if not paths:
        raise InvalidInput('Name a file or folder to import, or "-" for standard input.')
    sources.require_present(paths)
    if user is not None:
        check_name("user", user)
    if session is not None:
        check_session_id(session)
    if encoding is not None:
        decoding.require_known(encoding)
    day = None if date is None else moment(date).date()
    warnings: list[str] = []
    journal = journal_of(log)
    with ExitStack() as stack:
        found = sources.find(journal, paths, stack, warnings)
        passes = (False, True) if strict else (True,)
        done, total = 0, sum(source.size for source in found) * len(passes)

        def advance(read: int) -> None:
            if progress:
                progress(min(done + read, total), total)

        for write in passes:
            run = _Pass(
                journal, write, user, session, day, encoding, advance, len(found) > 1, erased
            )
            for source in run.take_all(found):
                done += source.size
                advance(0)
            _require_success(run, strict and not write, paths)
    result = run.result
    result.names, result.sessions = list(run.names), len(run.names)
    result.warnings[:0] = warnings
    return result


class _ParentFirst(Exception):
    """The source is a sub-agent's, whose parent has not been read yet."""


@dataclass
class _Pass:
    """One reading of the sources. Without `write` it only finds what would be left out."""

    journal: Journal
    write: bool
    user: str | None
    session: str | None
    day: datetime.date | None
    encoding: str | None
    advance: Callable[[int], None]
    several: bool
    erased: bool
    result: Imported = field(default_factory=Imported)
    names: dict[str, None] = field(default_factory=dict)
    readable: bool = False
    # Where each session of an agent tool went, by the tool's own id, for its sub-agents.
    homes: dict[str, str] = field(default_factory=dict)
    spawned: dict[str, str] = field(default_factory=dict)
    # Whether a sub-agent's file may wait for its parent's.
    patient: bool = False

    def __post_init__(self) -> None:
        self.naming = naming.Naming(self.journal)

    def take_all(self, left: list[Source]) -> Iterator[Source]:
        """Gives each source when it is done. Parents go first, so that their calls are there."""
        self.patient = self.write and self.several
        while left:
            waiting = []
            for source in left:
                try:
                    self._take(source)
                    yield source
                except _ParentFirst:
                    waiting.append(source)
            self.patient, left = len(waiting) < len(left), waiting

    def _take(self, source: Source) -> None:
        findings = Findings(source.label)
        try:
            self._read(source, findings)
        except (InvalidInput, NoteRefused) as error:
            self.result.skipped.append(Skipped(source.label, None, str(error).rstrip(".")))
        except OSError as error:
            if error.filename not in map(str, source.parts or [source.path]):
                raise StorageError(
                    f"Importing {source.label} stopped: {error.strerror}. Check the disk and "
                    "$TMPDIR, then import again; what was added will not be added twice."
                ) from error
            reason = f"it cannot be read: {error.strerror}"
            self.result.skipped.append(Skipped(source.label, None, reason))
        self.result.skipped += findings.skipped()
        self.result.warnings += findings.warnings

    def _read(self, source: Source, findings: Findings) -> None:
        limit = self.journal.policy.max_event_bytes
        if not source.copy and agents_database.is_database(source.path):
            return self._merge(source, from_database(source, findings, limit), findings)
        with source.open() as file:
            encoding = self.encoding or decoding.encoding_of(file, findings)
            reader = FileReader(source, file, findings, limit, encoding, self.advance)
            if sources.is_notes_file(source.path.name):
                return self._notes(reader)
            if (kind := reader.kind()) == "archive":
                return self._restore(reader)
            return self._merge(source, reader.conversations(kind, self.day), findings)

    def _merge(self, source: Source, found: Iterable[Transcript], findings: Findings) -> None:
        unnamed, empty = 0, True
        for conversation in found:
            caller = conversation.caller
            if self.patient and empty and caller and caller.session not in self.homes:
                raise _ParentFirst
            name = None if self.session and not caller else conversation.name
            if name is None:
                unnamed += 1
                name = (self.session or source.name) + (f"-{unnamed}" if unnamed > 1 else "")
            if conversation.items:
                self.readable, empty = True, False
                if self.write:
                    self._add(source, conversation, name, findings)
        # Agent tools leave files for sessions in which nothing was said.
        if empty and not findings.skipped() and not (findings.recognised and self.several):
            raise InvalidInput("it holds no messages")

    def _add(self, source: Source, found: Transcript, name: str, findings: Findings) -> None:
        parent = None
        if caller := found.caller:
            own = caller.session
            parent = self.homes.get(own) or self.naming.parent(self.session or own, self.user)
            found = found._replace(caller=caller._replace(call=self.spawned.get(name, caller.call)))
            name = f"{parent}/{name}" if caller.local else name
        name = naming.session_id(name)
        names = self.naming.names(found, name, source)
        home, added = merging.merge(
            self.journal, found, names, self.user, source.label, parent, self.erased
        )
        if found.grows and found.name:
            self.homes[found.name] = home
            self.spawned.update(found.spawned)
        if added is None:
            findings.warn(f'session "{home}" {_ERASED}')
            return
        self._count(home, added)
        if added and home != name and self.journal.store.head(name):
            findings.warn(f'session "{name}" holds a different conversation; this is "{home}"')

    def _restore(self, reader: FileReader) -> None:
        if self.user or self.session or self.journal.policy.redact:
            raise InvalidInput(
                "it is an export of a log, which is restored exactly. "
                "Import it without a user, a session or redaction"
            )
        lines = decoding.lines(reader.text(), reader.findings, 3 * reader.limit)
        for name, added in whole_log.restore(
            self.journal.store, lines, reader.findings, self.write
        ):
            self.readable = True
            self._count(name, added)

    def _notes(self, reader: FileReader) -> None:
        if reader.source.size > _LONGEST_NOTES:
            raise InvalidInput(f"a file of notes has at most {_LONGEST_NOTES:,} bytes. Split it")
        text, name = "".join(reader.text()), reader.source.path.name

        def refuse(line: int, why: str) -> None:
            reader.findings.lose(line, why.rstrip("."))

        # An empty log shows what the file holds, whatever this one has of it already.
        with open_log(":memory:", max_note_chars=self.journal.policy.max_note_chars) as trial:
            held = note_files.import_notes(journal_of(trial), name, text, self.user, refuse)
        exported = note_files.is_export(name, text)
        if not (held or exported or reader.findings.skipped()):
            raise InvalidInput("it holds no notes")
        self.readable |= held > 0 or (exported and not reader.findings.skipped())
        if held and not self.erased and note_files.was_erased(self.journal, text, self.user):
            reader.findings.warn(f"what this file held {_ERASED}")
        elif held and self.write:
            added = note_files.import_notes(self.journal, name, text, self.user, lambda *_: None)
            self.result.notes += added
            self.result.events += added

    def _count(self, name: str, added: int) -> None:
        self.result.events += added
        if not name.startswith(RESERVED):
            self.result.known += not added
            if added:
                self.names[name] = None


def _require_success(run: _Pass, strict: bool, paths: Iterable[str | os.PathLike[str]]) -> None:
    skipped = run.result.skipped
    if run.readable and not (strict and skipped):
        return
    if not skipped:
        folders = ", ".join(map(str, paths))
        raise InvalidInput(f"{folders} has no file to import. Name the files.", skipped=[])
    more = f" (and {len(skipped) - 1:,} more)" if skipped[1:] else ""
    step = "Mend that, or import without --strict." if run.readable else "Check the file."
    raise InvalidInput(f"Nothing was imported. {skipped[0]}{more}. {step}", skipped=skipped)
