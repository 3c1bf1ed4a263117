"""Rows to records, each checked against its checksum."""

from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, TypeAlias

import msgspec

from ..events import Damaged, Erased, Record
from . import codec
from .chain import crc32, header

if TYPE_CHECKING:
    from .base import Checked

# The tag of a row that stands where a recovery found no event, and what is read in its place.
# That loss has been reported, so it gives no warning.
LOST = "lost"
RECOVERED_GAP = Damaged()

NO_TIME = datetime.fromtimestamp(0, UTC)

_UNREADABLE = (msgspec.MsgspecError, ValueError, TypeError, IndexError, RecursionError)
# The third byte of an ordinary body, which begins `{"type"`. A sealed or escaped one has another.
_ORDINARY = ord("t")

# From a body that may be sealed to the one that is to be read.
Unseal: TypeAlias = Callable[[bytes], bytes]


def records(rows: "Iterable[Checked]", unseal: Unseal = bytes) -> list[Record]:
    """One record for each row, holding `Damaged` where the row is not what was written.

    Without `unseal`, a sealed event is read as it is stored: masked.
    """
    found = []
    from_json, time = codec.from_json, datetime.fromisoformat
    for position, session, seq, run, at, tag, version, link, topic, batch, crc, body in rows:
        label = header(session, seq, run, at, tag, version, link, topic, batch)
        try:
            if crc32(body or b"", crc32(label)) != crc:
                raise ValueError
            try:
                if version != codec.VERSION or body[2] != _ORDINARY:
                    raise ValueError
                event = from_json(body)
            except _UNREADABLE:
                if body:
                    event = codec.decode(tag, version, unseal(body))
                else:
                    event = RECOVERED_GAP if tag == LOST else Erased(tag, link)
            found.append(Record(position, session, seq, time(at), event, run))
        except _UNREADABLE:
            found.append(Record(position, session, seq, NO_TIME, Damaged()))
    return found


def unbroken(session: str, seqs: range, rows: Sequence[tuple[Any, ...]]) -> list[Record] | None:
    """The records of brief rows, if they are exactly these seqs, whole and ordinary.

    Each column costs time to fetch, so the session and seq are taken as expected. The checksum
    then shows whether they were.
    """
    found = []
    from_json, time = codec.from_json, datetime.fromisoformat
    # Spelling out the usual `header` saves a call for each row.
    usual = f" {codec.VERSION} 0 - "
    try:
        for seq, row in zip(seqs, rows, strict=True):
            position, run, at, tag, link, topic, batch, crc, body = row
            if link is topic is None:
                label = f"{seq} {run} {at} {tag}{usual}{batch or 0} {session}".encode()
            else:
                label = header(session, seq, run, at, tag, codec.VERSION, link, topic, batch)
            if crc32(body, crc32(label)) != crc or body[2] != _ORDINARY:
                return None
            found.append(Record(position, session, seq, time(at), from_json(body), run))
    except _UNREADABLE:
        return None
    return found
