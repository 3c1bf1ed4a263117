"""A whole log as JSON Lines: one event a line, with all that its stored row holds."""

import json
import os
import warnings
from collections.abc import Iterator
from contextlib import nullcontext
from typing import IO, Annotated, Any

import msgspec
from msgspec import Meta, Struct

from ..characters import escape_json_bytes
from ..errors import DamageWarning, LimitExceeded
from ..inputs import check_name
from ..log import Log, journal_of
from ..store import codec
from ..store.base import Store
from ..store.chain import Head, Row, is_readable
from .writing import replacing

VERSION = 1

_Number = Annotated[int, Meta(ge=0, lt=2**62)]
_Small = Annotated[int, Meta(ge=0, lt=2**31)]
_Word = Annotated[str, Meta(pattern=r"\A[!-~]{1,100}\Z")]
_PAGE_BYTES = 1 << 22


class ExportLine(Struct, omit_defaults=True, kw_only=True):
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
    with (
        replacing(journal, file)
        if isinstance(file, str | os.PathLike)
        else nullcontext(file) as out
    ):
        for line in _lines(journal.store):
            out.write(escape_json_bytes(codec.dump(line).lstrip()) + b"\n")
            count += 1
    return count


def read_line(value: object) -> tuple[ExportLine, Row] | None:
    """A line and its row, if it is whole and as it was written."""
    try:
        line = msgspec.convert(value, ExportLine)
        row = line.row()
        for name in (line.session, line.user, line.parent, line.key):
            check_name("name", name or "none")
    except (msgspec.MsgspecError, ValueError, RecursionError, LimitExceeded):
        return None
    whole = line.session and line.base < line.seq and (line.parent is None) == (line.base == 0)
    return (line, row) if whole and is_readable(row) else None


def _lines(store: Store) -> Iterator[ExportLine]:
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
        limit = max(1, min(limit * 4, 1024, limit * _PAGE_BYTES // (size or 1)))


def _line(position: int, row: Row, head: Head, until: int) -> ExportLine:
    line = ExportLine(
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
