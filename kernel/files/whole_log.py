"""A whole log: its export as JSON Lines, the import of that, and a direct copy."""

import json
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import IO, Annotated, Any

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from ..errors import Conflict, DamageWarning, InvalidInput, LimitExceeded
from ..events import Child, Fork, Parent
from ..inputs import check_name
from ..log import Log, journal_of
from ..log import open as open_log
from ..store import codec
from ..store.base import Store, row_at
from ..store.chain import GENESIS, Head, Row, digest_of, hash_after, is_readable, rechained
from ..store.codec import LOST, lost_row
from ..upkeep.copy import Copied, copy
from ..values import escape_json_bytes
from .merge import alternatives
from .output import replacing
from .sources import Text
from .transcripts import Findings

VERSION = 1

_Number = Annotated[int, Meta(ge=0, lt=2**62)]
_Small = Annotated[int, Meta(ge=0, lt=2**31)]
_Word = Annotated[str, Meta(pattern=r"\A[!-~]{1,100}\Z")]
_BYTES_AT_ONCE = 1 << 22
_ROWS_AT_ONCE = 2000
_LONGEST_GAP = 10_000
_CHANGED = "the line is not an event as it was exported"


class _Line(Struct, omit_defaults=True, kw_only=True):
    """`until` is the export's last position, by which one that was cut off is noticed.

    `body` is there when writing `event` out again would not give the stored bytes.
    """

    kernel_export: int
    position: _Number
    session: str
    seq: _Number
    at: _Word
    event: Any = None
    run: _Number
    user: str | None = None
    parent: str | None = None
    base: _Number = 0
    tag: _Word
    version: _Small
    link: Annotated[int, Meta(gt=-(2**62), lt=2**62)] | None = None
    topic: _Word | None = None
    batch: _Small | None = None
    key: str | None = None
    salt: bytes | None = None
    digest: bytes | None = None
    hash: bytes
    crc: _Number
    body: str | None = None
    until: _Number

    def row(self) -> Row:
        fields = {name: getattr(self, name) for name in Row._fields[:-1]}
        if self.body is not None:
            return Row(**fields, body=self.body.encode())
        return Row(**fields, body=None if self.event is None else codec.dump(self.event))


def export_log(log: Log, file: str | os.PathLike[str] | IO[bytes]) -> int:
    """Write the whole log as JSON Lines, which `import_files` restores without loss.

    `file` is open for bytes, or is a path, replaced atomically. Gives the number of events.
    """
    count, journal = 0, journal_of(log)
    with replacing(journal, file) as out:
        for line in _lines(journal.store):
            out.write(escape_json_bytes(codec.dump(line).lstrip()) + b"\n")
            count += 1
    return count


def copy_log(
    source: Log | str | os.PathLike[str],
    target: str | os.PathLike[str],
    *,
    progress: Callable[[int, int], object] | None = None,
) -> Copied:
    """Copy a log to a new path or URL, and verify that their chains are equal.

    Agents may go on writing to the source. Copying again resumes, and brings later events and
    erasures; a target with events of its own is refused. `progress` is given (done, total).
    """
    if not isinstance(source, Log):
        with open_log(source or "", read_only=True) as log:
            return copy_log(log, target, progress=progress)
    return copy(journal_of(source).store, target, progress)


def _lines(store: Store) -> Iterator[_Line]:
    until, after, limit = store.last_position(), 0, 16
    # Where writers interleave, a batch that began before `until` may end after it.
    unfinished: set[str] = set()
    while (after < until or unfinished) and (page := store.rows_after(after, limit)):
        names = list({row.session for _, row in page if isinstance(row.session, str)})
        heads = {head.id: head for head in store.heads(names)}
        for position, row in page:
            if position > until and row.session not in unfinished:
                continue
            if row.session in heads and is_readable(row):
                (unfinished.discard if row.batch else unfinished.add)(row.session)
                yield _line(position, row, heads[row.session], until)
            else:
                problem = f'Event {row.seq} of session "{row.session}" is damaged, and left out.'
                warnings.warn(f"{problem} Run `kernel verify`.", DamageWarning, stacklevel=3)
        size = sum(len(row.body or b"") for _, row in page)
        after = max(page[-1][0], after + 1)
        # Pages grow while their rows are small, so that the memory stays bounded.
        limit = max(1, min(limit * 4, 1024, limit * _BYTES_AT_ONCE // (size or 1)))


def _line(position: int, row: Row, head: Head, until: int) -> _Line:
    line = _Line(
        kernel_export=VERSION,
        position=position,
        user=head.user,
        parent=head.parent,
        base=head.base,
        until=until,
        **row._replace(body=None)._asdict(),
    )
    if row.body:
        line.event = json.loads(row.body)
        if codec.dump(line.event) != row.body:
            line.body = row.body.decode()
    return line


@dataclass
class _Target:
    """Where one session of the export goes.

    The log `held` it through that seq at the start, and its chain now ends at `seq` and `hash`.
    """

    head: Head
    exists: bool
    held: int
    seq: int
    hash: bytes
    last_read: Row | None = None
    batch: list[Row] = field(default_factory=list)
    added: int = 0
    stopped: bool = False


def restore(store: Store, text: Text, write: bool) -> list[tuple[str, int]]:
    """Put an export's rows back. Gives each session's id and the number of events that it gained.

    A row is known by its salted digest, which erasure keeps. Hashes are made anew from the log's
    own chain, and so come out the same unless a line was lost or a session had to be renamed.
    """
    findings = text.findings
    restorer = _Restorer(store, findings, write)
    number, awaited = 0, set[int]()
    for number, written in text.lines(3 * text.limit):
        if found := _parsed(number, written, findings):
            line, row = found
            findings.read += 1
            # Several exports may follow one another in a file. Each ends at its `until`.
            (awaited.add if line.position < line.until else awaited.discard)(line.until)
            restorer.take(number, line, row)
    if awaited:
        findings.lose(number, "the export is cut off here: the log had more events")
    return restorer.finish()


def _parsed(number: int, text: str, findings: Findings) -> tuple[_Line, Row] | None:
    """A line and its row, if it is whole and as it was written."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        findings.lose(number, "the line is not valid JSON")
        return None
    version = value.get("kernel_export") if isinstance(value, dict) else None
    if isinstance(version, int) and version > VERSION:
        raise InvalidInput("it was exported by a newer version. Upgrade agent-event-kernel")
    with suppress(msgspec.MsgspecError, ValueError, RecursionError, LimitExceeded):
        line = msgspec.convert(value, _Line)
        for name in (line.session, line.user, line.parent, line.key):
            check_name("name", name or "none")
        fits = line.session and line.base < line.seq and (line.parent is None) == (line.base == 0)
        if fits and is_readable(row := line.row()):
            return line, row
    findings.lose(number, _CHANGED)
    return None


def _link_in(row: Row) -> Fork | Child | Parent | None:
    if row.body and row.tag in ("fork", "child", "parent"):
        with suppress(ValueError):
            event = codec.decode(row.tag, row.version, row.body)
            return event if isinstance(event, Fork | Child | Parent) else None
    return None


class _Restorer:
    """Takes an export's lines in order, and inserts whole appends, many to a transaction."""

    def __init__(self, store: Store, findings: Findings, write: bool) -> None:
        self.store, self.findings, self.write = store, findings, write
        self.targets: dict[str, _Target] = {}
        self._claimed: set[str] = set()
        # The id in the log of each session of the export that has begun, or been named as a child.
        self._ids: dict[str, str] = {}
        self._heads: list[Head] = []
        self._rows: list[Row] = []
        self._bytes = 0

    def take(self, number: int, line: _Line, row: Row) -> None:
        target = self.targets.get(line.session) or self._begin(number, line, row)
        if target.stopped:
            return None
        before = target.last_read
        if before and row.seq <= before.seq and row.seq > target.held:
            return self.findings.lose(number, "the event is repeated or out of order")
        # The checksum leaves out the salt and the key; the chain covers them.
        previous = GENESIS if row.seq == 1 else None
        previous = before.hash if before and before.seq == row.seq - 1 else previous
        if previous and hash_after(previous, row) != row.hash:
            return self.findings.lose(number, _CHANGED)
        target.last_read, row = row, self._moved(row, target.head.id)
        if row.seq <= target.held:
            if problem := self._difference(row):
                self._stop(target, number, problem)
        elif row.seq - target.seq > _LONGEST_GAP:
            self._stop(target, number, f"lacks over {_LONGEST_GAP:,} events before {row.seq}")
        else:
            self._fill_gap(target, number, row)
            target.batch.append(row)
            target.seq = row.seq
            if row.batch:
                self._close(target)
        return None

    def finish(self) -> list[tuple[str, int]]:
        for target in self.targets.values():
            self._close(target)
        self._flush()
        return [(t.head.id, t.added) for t in self.targets.values() if t.added or not t.stopped]

    def _begin(self, number: int, line: _Line, row: Row) -> _Target:
        source = self.targets.get(line.parent or "")
        parent = source.head.id if source else line.parent
        for name in alternatives(self._ids.get(line.session, line.session)):
            head, found = Head(name, line.user, parent, line.base, line.base), self.store.head(name)
            if name not in self._claimed and (not found or self._holds(self._moved(row, name))):
                break
        self._claimed.add(name)
        self._ids[line.session] = name
        tip = found or head
        target = self.targets[line.session] = _Target(tip, bool(found), tip.seq, tip.seq, tip.hash)
        if not found and parent is not None:
            self._branch(target, source, number, line, row)
        if not found and name != line.session and not target.stopped:
            self.findings.warn_renamed(line.session, name)
        return target

    def _branch(
        self, target: _Target, source: _Target | None, number: int, line: _Line, row: Row
    ) -> None:
        """A fork's chain goes on from its parent's row at the branch point."""
        if source:
            self._close(source)
            self._flush()
            # The row at which a session was stopped is not in the log.
            if source.last_read and source.last_read.seq - source.stopped >= line.base:
                if self.write:
                    shared = row_at(self.store, source.head.id, line.base)
                    target.hash = shared.hash if shared else GENESIS
                return
        # With no parent in the file, the fork's first hash shows whether the log has the right one.
        shared = row_at(self.store, line.parent or "", line.base)
        if shared and not source and hash_after(shared.hash, row) == row.hash:
            target.hash = shared.hash
        else:
            self._stop(target, number, f'is a fork of "{line.parent}", which was not restored')

    def _moved(self, row: Row, session: str) -> Row:
        """The row in `session`, with any other session that it names under its id in the log."""
        row, link = row._replace(session=session), _link_in(row)
        if link is None:
            return row
        key = "parent" if isinstance(link, Fork) else "session"
        named = getattr(link, key)
        if isinstance(link, Child) and named not in self.targets:
            self._ids[named] = self._child_id(row, named)
        id = self._ids.get(named, named)
        return row if id == named else row._replace(body=codec.dump(replace(link, **{key: id})))

    def _child_id(self, row: Row, wanted: str) -> str:
        """A child is named before its events come: as an earlier import did, or by a free id."""
        stored = row_at(self.store, row.session, row.seq)
        if stored and stored.salt == row.salt and isinstance(link := _link_in(stored), Child):
            return link.session
        unclaimed = (id for id in alternatives(wanted) if id not in self._claimed)
        return next(id for id in unclaimed if not self.store.head(id))

    def _holds(self, row: Row) -> bool:
        stored = row_at(self.store, row.session, row.seq)
        if stored and LOST in (stored.tag, row.tag):
            return stored.at == row.at
        return stored is not None and digest_of(stored) == digest_of(row)

    def _difference(self, row: Row) -> str | None:
        stored = row_at(self.store, row.session, row.seq)
        if stored is None or LOST in (stored.tag, row.tag):
            return None
        if digest_of(stored) != digest_of(row):
            return f"went on differently in this log from event {row.seq}"
        if stored.body and not row.body:
            return f"has had event {row.seq} erased, which this log still holds"
        return None

    def _stop(self, target: _Target, number: int, problem: str) -> None:
        target.stopped = True
        rest = "the rest of it was left out; a fresh log would take it"
        self.findings.lose(number, f'session "{target.head.id}" {problem}, so {rest}')

    def _fill_gap(self, target: _Target, number: int, row: Row) -> None:
        missing = range(target.seq + 1, row.seq)
        if missing:
            which = f"event {missing[0]}" + (f" to {missing[-1]}" if missing[1:] else "")
            self.findings.lose(number, f'session "{row.session}" lacks {which} before this line')
        target.batch += [lost_row(row.session, seq, row.run, row.at, None) for seq in missing]

    def _close(self, target: _Target) -> None:
        """Queue the session's open batch. Only a batch's last row moves the head."""
        rows, target.batch = target.batch, []
        if not rows:
            return
        rows[-1] = rows[-1]._replace(batch=rows[-1].batch or len(rows))
        if not target.exists:
            target.exists = True
            self._heads.append(replace(target.head, hash=target.hash))
        for row in rows:
            self._rows.append(row := rechained(target.hash, row))
            target.hash = row.hash
            self._bytes += len(row.body or b"")
            target.added += row.tag != LOST
        if len(self._rows) >= _ROWS_AT_ONCE or self._bytes >= _BYTES_AT_ONCE:
            self._flush()

    def _flush(self) -> None:
        heads, rows, self._heads, self._rows, self._bytes = self._heads, self._rows, [], [], 0
        if not (rows and self.write):
            return
        with self.store.exclusive(None):
            free = not self.store.heads([head.id for head in heads])
            for head in heads if free else ():
                self.store.create_session(head)
            if not free or self.store.insert(rows) is None:
                raise Conflict("A session was written to while it was restored. Import again.")
