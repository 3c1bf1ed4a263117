"""`import_files`: tells what kind each file is, has it read, checks that, and adds it to a log."""

import datetime
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import islice

from msgspec import Struct

from ..errors import InvalidInput, LimitExceeded, NoteRefused, StorageError
from ..events import Event, Reply, ToolCall, ToolResult, UserTurn
from ..formats.payloads import obj
from ..inputs import RESERVED, check_name, check_session_id, moment
from ..log import Log, journal_of
from ..store import codec
from . import agents_database, line_logs, messages, note_files, sources, whole_log
from .merge import Merger, is_repeat
from .sources import Source, Text
from .transcripts import Findings, Item, Skipped, Spool, Transcript, cause, unknown_part

_JSON = re.compile(r'\{\s*(?:["}]|$)|\[\s*(?:[{\["\]]|$)')
_JSON_WITHIN = re.compile(r'\{\s*"\w+"\s*:')
_EXPORT = re.compile(r'"kernel_export"\s*:')
_LOOKED_AT = 1 << 17
# So many broken entries never cause a file to be refused, however small it is.
_A_LITTLE_DAMAGE = 4
# The parts that only their own provider takes. They are kept for it, so they are no loss.
_PROVIDERS_OWN = re.compile(
    r"reasoning|compaction|fallback|unknown|item_reference|additional_tools|program|mcp_\w+"
    r"|\w+_(?:call|output|tool_use|tool_result)|search_result|container_upload|tool_reference"
    r"|connector_text|tool_addition|tool_removal|executable_?code|code_?execution_?result"
    r"|tool_?response|toolCall|thought|video_?metadata|media_?resolution",
    re.IGNORECASE,
)


class Imported(Struct):
    """What an import did.

    It added `events` to `sessions` sessions, whose ids are `names`, and wrote `notes` notes.
    `known` conversations were in the log already.
    """

    sessions: int = 0
    events: int = 0
    notes: int = 0
    known: int = 0
    names: list[str] = []
    skipped: list[Skipped] = []
    warnings: list[str] = []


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
        sources.require_encoding(encoding)
    day = None if date is None else moment(date).date()
    journal, warnings = journal_of(log), list[str]()
    with ExitStack() as stack:
        found = sources.find(journal, paths, stack, warnings)
        passes = (False, True) if strict else (True,)
        done, total = 0, sum(source.size for source in found) * len(passes)

        def advance(read: int) -> None:
            if progress:
                progress(min(done + read, total), total)

        for write in passes:
            merger = Merger(journal, user, session, erased)
            run = _Pass(merger, write, day, encoding, advance, several=len(found) > 1)
            for source in run.take_all(found):
                done += source.size
                advance(0)
            run.require_success(paths)
    result = run.result
    result.names = list(dict.fromkeys(result.names))
    result.sessions, result.warnings = len(result.names), warnings + result.warnings
    return result


class _ParentFirst(Exception):
    """The source is a sub-agent's, whose parent has not been read yet."""


@dataclass
class _Pass:
    """One reading of the sources. A strict import first makes one that does not `write`."""

    merger: Merger
    write: bool
    day: datetime.date | None
    encoding: str | None
    advance: Callable[[int], None]
    several: bool
    result: Imported = field(default_factory=Imported)
    readable: bool = False
    waits_for_parents: bool = False

    def take_all(self, left: list[Source]) -> Iterator[Source]:
        """Gives each source when it is done. Parents go first, so that their calls are there."""
        self.waits_for_parents = self.write and self.several
        while left:
            waiting = []
            for source in left:
                try:
                    self._take(source)
                    yield source
                except _ParentFirst:
                    waiting.append(source)
            self.waits_for_parents, left = len(waiting) < len(left), waiting

    def require_success(self, paths: Iterable[object]) -> None:
        skipped = self.result.skipped
        if self.readable and (self.write or not skipped):
            return
        if not skipped:
            folders = ", ".join(map(str, paths))
            raise InvalidInput(f"{folders} has no file to import. Name the files.", skipped=[])
        more = f" (and {len(skipped) - 1:,} more)" if skipped[1:] else ""
        step = "Mend that, or import without --strict." if self.readable else "Check the file."
        raise InvalidInput(f"Nothing was imported. {skipped[0]}{more}. {step}", skipped=skipped)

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
        limit = self.merger.journal.policy.max_event_bytes
        if not source.copy and agents_database.is_database(source.path):
            found = messages.in_holders(agents_database.holders(source.path, findings, limit))
            return self._merge(source, _screened(found, findings, limit), findings)
        with source.open() as file:
            encoding = self.encoding or sources.encoding_of(file, findings)
            text = Text(file, encoding, findings, limit, self.advance)
            if source.holds_notes:
                return self._notes(source, text)
            match kind := _kind_of(text):
                case "export":
                    return self._restore(text)
                case "json":
                    found = _screened(messages.in_json(text), findings, limit)
                    return self._merge(source, found, findings)
                case "run-log":
                    items = line_logs.run_log(text)
                case _:
                    items = line_logs.event_log(text, self.day or line_logs.first_day(source, text))
            whole = Transcript(None, kind, Spool(_storable(items, findings, limit)))
            return self._merge(source, [whole], findings)

    def _merge(self, source: Source, found: Iterable[Transcript], findings: Findings) -> None:
        unnamed, empty, session = 0, True, self.merger.session
        for conversation in found:
            caller = conversation.caller
            parent_is_unread = caller and caller.session not in self.merger.homes
            if self.waits_for_parents and empty and parent_is_unread:
                raise _ParentFirst
            name = None if session and not caller else conversation.name
            if name is None:
                unnamed += 1
                name = (session or source.name) + (f"-{unnamed}" if unnamed > 1 else "")
            if conversation.items:
                self.readable, empty = True, False
                if self.write and (added := self.merger.add(conversation, name, source, findings)):
                    self._count(*added)
        # Agent tools leave files for sessions in which nothing was said.
        if empty and not findings.skipped() and not (findings.recognised and self.several):
            raise InvalidInput("it holds no messages")

    def _restore(self, text: Text) -> None:
        journal = self.merger.journal
        if self.merger.user or self.merger.session or journal.policy.redact:
            raise InvalidInput(
                "it is an export of a log, which is restored exactly. "
                "Import it without a user, a session or redaction"
            )
        for name, added in whole_log.restore(journal.store, text, self.write):
            self.readable = True
            self._count(name, added)

    def _notes(self, source: Source, text: Text) -> None:
        file = note_files.NoteFile(self.merger.journal, source, text, self.merger.user)
        self.readable |= bool(file.notes) or not text.findings.skipped()
        if file.notes and not self.merger.erased and file.was_erased():
            text.findings.warn_erased("what this file held")
        elif file.notes and self.write:
            added = file.add_new()
            self.result.notes += added
            self.result.events += added

    def _count(self, name: str, added: int) -> None:
        self.result.events += added
        if not name.startswith(RESERVED):
            self.result.known += not added
            self.result.names += [name] if added else []


def _kind_of(text: Text) -> str:
    """`export`, `json`, `run-log` or `event-log`, by what most of the first lines are."""
    start = ""
    for piece in text.preview().pieces():
        start = (start + piece).lstrip(" \t\n\0")
        if len(start) > _LOOKED_AT:
            break
    if not start.strip():
        raise InvalidInput("it is empty")
    lines = [line.strip()[:2000] for line in islice(filter(None, start.split("\n")), 200)]
    if not (kinds := Counter(filter(None, map(_kind_of_line, lines)))):
        raise InvalidInput(
            'it is not JSON, a run log ("step 3 | read_file | ok") or an event log '
            '("21:35:12 started")'
        )
    return kinds.most_common(1)[0][0]


def _kind_of_line(line: str) -> str | None:
    if _JSON.match(line):
        return "export" if _EXPORT.search(line[:40]) else "json"
    return line_logs.kind_of(line) or ("json" if _JSON_WITHIN.search(line) else None)


def _screened(found: Iterable[Transcript], findings: Findings, limit: int) -> Iterator[Transcript]:
    """The conversations, once the whole file has been read. One that is mostly lost is refused."""
    # One spool for all keeps the memory bounded, however many conversations there are.
    held, lengths, kept = Spool[Item](), [], 0
    for conversation in found:
        before = len(held)
        for item in _storable(_without_repeats(conversation.items), findings, limit):
            held.add(item)
            kept += _is_understood(item, findings) and not isinstance(item.event, ToolCall)
        lengths.append((conversation._replace(items=()), len(held) - before))
    if held and max(findings.foreign, findings.lost - _A_LITTLE_DAMAGE) > kept:
        lost, total = findings.lost, findings.lost + kept
        raise InvalidInput(f"most of it cannot be read ({lost:,} of {total:,} entries)")
    items = iter(held)
    for conversation, length in lengths:
        own = held if length == len(held) else Spool(islice(items, length))
        yield conversation._replace(items=own)


def _storable(items: Iterable[Item], findings: Findings, limit: int) -> Iterator[Item]:
    """The events as the log would hold them, so that none can fail a whole transaction."""
    at = None
    for item in items:
        at = item.at or at
        try:
            stored, body = codec.encode(item.event, limit)
        except (InvalidInput, LimitExceeded) as error:
            findings.lose(item.line, cause(error))
        else:
            yield Item(item.line, len(body), stored, at, item.live)


def _is_understood(item: Item, findings: Findings) -> bool:
    """Reports the parts that no reader knew. False if the event holds nothing else."""
    event, wire = item.event, getattr(item.event, "wire", None)
    kinds = obj(wire.data).get("private", ()) if wire else ()
    # These two formats have no calls among a message's content, so one there is another program's.
    no_calls = wire is not None and wire.format in ("openai", "anthropic")
    unknown = [
        kind
        for kind in kinds
        if not _PROVIDERS_OWN.fullmatch(kind) or (no_calls and kind.lower().endswith("call"))
    ]
    if not unknown:
        return True
    empty = isinstance(event, UserTurn | Reply) and not (event.text or event.media)
    findings.foreign += empty
    (findings.lose if empty else findings.lose_part)(item.line, unknown_part(", ".join(unknown)))
    return not empty


def _without_repeats(items: Iterable[Item]) -> Iterator[Item]:
    """Leaves out a result that was saved twice, which would be taken for an older call's."""
    waiting = Counter[str | None]()
    before: Event | None = None
    for item in items:
        event = item.event
        if isinstance(event, ToolResult):
            fitting = waiting[event.id] + waiting[None] if event.id else waiting.total()
            if fitting <= 0 and is_repeat(event, before):
                continue
            waiting[event.id] -= 1
        elif isinstance(event, UserTurn) or isinstance(before, ToolResult):
            waiting.clear()
        if isinstance(event, ToolCall):
            waiting[event.id] += 1
        before = event
        yield item
