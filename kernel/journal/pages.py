"""Reading a session or the log page by page. Damage is named and passed over."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

from ..errors import CorruptLog, DamageWarning
from ..events import Damaged, Record
from ..redaction.sealing import unsealer
from ..store.chain import END, Head, hash_after, head_checksum, is_readable
from ..store.codec import NO_TIME, RECOVERED_GAP, Checked, records, unbroken

if TYPE_CHECKING:
    from ..store.base import Store

_PAGE_BYTES = 1 << 21
_PAGE_ROWS = 256


def checked_head(store: "Store", session: str) -> Head | None:
    head = store.head(session)
    if head is not None:
        numbers = type(head.base) is type(head.seq) is type(head.run) is int
        if not (numbers and type(head.hash) is bytes):
            raise CorruptLog(f'The head of session "{session}" is damaged. Run `kernel recover`.')
        if head.crc != head_checksum(head):
            _warn(f'The user or origin of session "{session}" is damaged.')
    return head


def lineage(store: "Store", head: Head, after: int, upto: int) -> Iterator[tuple[str, int, int]]:
    """The sessions whose own rows hold a session's seqs in (after, upto], newest first.

    A fork shares its past with its parent. Each comes with the bounds of its share.
    """
    while True:
        if (low := max(after, head.base)) < upto:
            yield head.id, low, upto
        if head.parent is None or head.base <= after:
            return
        upto = min(upto, head.base)
        parent = checked_head(store, head.parent)
        head = parent if parent and parent.base < head.base else Head(head.parent)


def owner_of(store: "Store", head: Head, seq: int) -> str:
    """The session whose own row is at this seq of a session: itself, or one that it forked from."""
    return next(lineage(store, head, seq - 1, seq))[0]


def runs_begun(store: "Store", session: str, upto: int) -> int:
    """How many runs a session had begun by seq `upto`, undone ones too."""
    for owner, _, last in lineage(store, store.head(session) or Head(session), 0, upto):
        number = store.last_turn(owner, last)
        if type(number) is int:
            return number
    return 0


def following(store: "Store", head: Head, after: int, hash: bytes) -> list[Record] | None:
    """The records from seq `after` up to the head, if they are whole and continue from `hash`."""
    try:
        rows = store.rows_of(head.id, after, head.seq, head.seq - after)
    except CorruptLog:
        return None
    found = records(
        [(position, *row[:9], row.crc, row.body) for position, row in rows], unsealer(store)
    )
    if len(found) != head.seq - after or any(type(r.event) is Damaged for r in found):
        return None
    first = rows[0][1]
    return found if is_readable(first) and hash_after(hash, first) == first.hash else None


def session_pages(
    store: "Store",
    session: str,
    head: Head | None,
    after: int,
    upto: int,
    backward: bool,
    topic: str | None,
    first_page: int,
) -> Iterator[list[Record]]:
    """A session's records, shared ones too, with one `Damaged` for each stretch that is lost."""
    # Looked up again, since the session may have begun in between.
    has_rows = head is None and store.rows_of(session, 0, END, 1)
    if has_rows and not (head := checked_head(store, session)):
        _warn(f'The head of session "{session}" is missing.')
    head = head or Head(session)
    parts = lineage(store, head, after, upto)
    for owner, low, high in parts if backward else reversed(list(parts)):
        last = min(high, head.seq)
        yield from _own_pages(store, owner, low, high, last, backward, topic, first_page)


def log_records(
    store: "Store", after: int, upto: int | None = None, *, whole: bool = True
) -> Iterator[Record]:
    """The log's records after a position. Unless `whole`, sealed secrets stay masked."""
    unseal = unsealer(store) if whole else bytes
    # A read of the whole log can also tell what is missing from either end of a session.
    heads = _sound_heads(store) if after == 0 and upto is None else []
    upto, limit = store.settled(after) if upto is None else upto, 64
    last_seq = {head.id: head.base for head in heads}
    while after < upto:
        try:
            rows = store.read_log(after, upto, limit)
            reached = rows[-1][0] if len(rows) == limit else upto
        except CorruptLog:
            reached = min(after + limit, upto)
            rows = _one_by_one(store.read_log, range(after + 1, reached + 1))
            _warn(f"Events between positions {after + 1} and {reached} are unreadable.")
        for record in records(rows, unseal):
            session, seq = record.session, record.seq
            if type(record.event) is Damaged:
                if record.event is not RECOVERED_GAP:
                    _lost(session, seq, seq)
                last_seq.pop(session, None)
                continue
            if (before := last_seq.get(session, seq - 1)) != seq - 1:
                if before >= seq:
                    _warn(f'Event {seq} of session "{session}": out of order, and left out.')
                    continue
                _lost(session, before + 1, seq - 1)
            last_seq[session] = seq
            yield record
        after, limit = max(reached, after + 1), _next_limit(rows, limit)
    for head in heads:
        if last_seq.get(head.id, head.seq) < head.seq:
            _lost(head.id, last_seq[head.id] + 1, head.seq)


def intact(found: Iterable[Record]) -> list[Record]:
    """The records that can be read. It warns of each of the others."""
    kept = []
    for record in found:
        if type(record.event) is Damaged:
            _lost(record.session, record.seq, record.seq)
        else:
            kept.append(record)
    return kept


def _own_pages(
    store: "Store",
    session: str,
    low: int,
    high: int,
    last: int,
    backward: bool,
    topic: str | None,
    limit: int,
) -> Iterator[list[Record]]:
    """A session's own records in (low, high]. Those through seq `last` are known to exist."""

    def fetch(after: int, upto: int, most: int) -> "list[Checked]":
        return store.read_session(session, after, upto, most, backward, topic)

    while low < high:
        written = range(low + 1, min(high, last) + 1)
        seqs, page = (written[::-1] if backward else written)[:limit], None
        reached = seqs[-1] if len(seqs) == limit else None
        if topic is None:
            # Fewer columns are quicker to fetch, and are enough if the page is whole.
            with suppress(CorruptLog):
                rows = store.read_brief(session, low, high, limit, backward)
                page = unbroken(session, seqs, rows)
        if page is None:
            try:
                rows = fetch(low, high, limit)
                reached = rows[-1][2] if len(rows) == limit else None
            except CorruptLog:
                rows = _one_by_one(fetch, seqs)
                if topic:
                    _warn(f'Events of session "{session}" are unreadable.')
        after, upto = low, high
        if type(reached) is not int or not low < reached <= high:
            low = high
        elif backward:
            high = after = reached - 1
        else:
            low = upto = reached
        if page is None:
            found = records(rows, unsealer(store))
            if topic:
                page = [record for record in intact(found) if record.session == session]
            else:
                step = -1 if backward else 1
                page = _with_gaps(session, found[::step], after, upto, last)[::step]
        yield page
        limit = _next_limit(rows, limit)


def _with_gaps(session: str, page: list[Record], after: int, upto: int, last: int) -> list[Record]:
    """The page of seqs in (after, upto], with a `Damaged` for each stretch that it lacks."""
    expected, whole = after + 1, []
    for record in page:
        if record.session == session and expected <= record.seq <= upto and not is_damage(record):
            if record.seq > expected:
                whole.append(_lost(session, expected, record.seq - 1))
            whole.append(record)
            expected = record.seq + 1
    if expected <= min(upto, last):
        whole.append(_lost(session, expected, min(upto, last)))
    return whole


def is_damage(record: Record) -> bool:
    """Whether it is unreadable. A gap that a recovery has already dealt with does not count."""
    return type(record.event) is Damaged and record.event is not RECOVERED_GAP


def _sound_heads(store: "Store") -> list[Head]:
    try:
        heads = store.sessions()
    except CorruptLog:
        _warn("The list of sessions is unreadable.")
        return []
    return [head for head in heads if type(head.seq) is int and head.crc == head_checksum(head)]


def _one_by_one(
    fetch: "Callable[[int, int, int], list[Checked]]", numbers: range
) -> "list[Checked]":
    """What can be had of a stretch that crosses a damaged page."""
    rows = []
    for number in numbers:
        try:
            rows += fetch(number - 1, number, 1)
        except CorruptLog:
            continue
    return rows


def _next_limit(rows: "list[Checked]", limit: int) -> int:
    size = sum([len(row[-1]) for row in rows if row[-1]])
    return max(1, min(limit * 4, _PAGE_ROWS, limit * _PAGE_BYTES // (size or 1)))


def _lost(session: str, first: int, last: int) -> Record:
    which = f"Event {first}" if first == last else f"Events {first} to {last}"
    _warn(f'{which} of session "{session}": damaged or missing, and left out.')
    return Record(0, session, first, NO_TIME, Damaged())


def _warn(problem: str) -> None:
    warnings.warn(f"{problem} Run `kernel verify`.", DamageWarning, stacklevel=2)
