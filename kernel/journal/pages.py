"""Reading a session or the log page by page. Damage is named and passed over."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

import msgspec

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
    """Who holds a session's seqs in (after, upto], each with its share, newest first."""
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
    for owner, _, last in lineage(store, store.head(session) or Head(session), 0, upto):
        number = store.last_turn(owner, last)
        if type(number) is int:
            return number
    return 0


def salts(store: "Store", head: Head, after: int, upto: int) -> dict[int, bytes]:
    """The salts of a session's events in (after, upto], by seq. An erased event has none."""
    found = {}
    for part in lineage(store, head, after, upto):
        found.update(store.salts(*part))
    return found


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
        part = _Part(store, owner, low, high, backward, topic)
        yield from part.pages(min(high, head.seq), first_page)


def log_records(
    store: "Store", after: int, upto: int | None = None, *, whole: bool = True
) -> Iterator[Record]:
    """Unless `whole`, sealed events stay masked, and no key is needed."""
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
    kept = []
    for record in found:
        if type(record.event) is Damaged:
            _lost(record.session, record.seq, record.seq)
        else:
            kept.append(record)
    return kept


class _Part(msgspec.Struct):
    """The seqs in (low, high] of one session's own rows that are still to be read."""

    store: "Store"
    session: str
    low: int
    high: int
    backward: bool
    topic: str | None

    def pages(self, last: int, limit: int) -> Iterator[list[Record]]:
        """`last` is the highest seq that is known to have been written."""
        while self.low < self.high:
            if self.topic is None and (quick := self._quick_page(last, limit)):
                page, limit = quick
                yield page
                continue
            try:
                rows = self._fetch(self.low, self.high, limit)
                reached = None if len(rows) < limit else rows[-1][2]
            except CorruptLog:
                seqs = range(self.low + 1, min(self.high, last) + 1)
                seqs = (seqs[::-1] if self.backward else seqs)[:limit]
                rows = _one_by_one(self._fetch, seqs)
                reached = seqs[-1] if len(seqs) == limit else None
                if self.topic:
                    _warn(f'Events of session "{self.session}" are unreadable.')
            low, high = self.low, self.high
            if type(reached) is not int or not low < reached <= high:
                self.low = self.high
            elif self.backward:
                self.high = low = reached - 1
            else:
                self.low = high = reached
            yield self._accounted(records(rows, unsealer(self.store)), low, high, last)
            limit = _next_limit(rows, limit)

    def _quick_page(self, last: int, limit: int) -> tuple[list[Record], int] | None:
        """The next page and the limit for the one after, if it is just as the head says."""
        seqs = range(self.low + 1, min(self.high, last) + 1)
        seqs = (seqs[::-1] if self.backward else seqs)[:limit]
        try:
            rows = self.store.read_brief(self.session, self.low, self.high, limit, self.backward)
        except CorruptLog:
            return None
        page = unbroken(self.session, seqs, rows)
        if page is None:
            return None
        if len(rows) < limit:
            self.low = self.high
        elif self.backward:
            self.high = seqs[-1] - 1
        else:
            self.low = seqs[-1]
        return page, _next_limit(rows, limit)

    def _fetch(self, low: int, high: int, limit: int) -> "list[Checked]":
        return self.store.read_session(self.session, low, high, limit, self.backward, self.topic)

    def _accounted(self, page: list[Record], low: int, high: int, last: int) -> list[Record]:
        """The page, with every seq in (low, high] that it should hold and does not marked."""
        session = self.session
        if self.topic:
            return [record for record in intact(page) if record.session == session]
        expected, whole = low + 1, []
        for record in reversed(page) if self.backward else page:
            if record.session != session or (
                type(record.event) is Damaged and record.event is not RECOVERED_GAP
            ):
                continue
            if record.seq != expected:
                if not expected < record.seq <= high:
                    continue
                whole.append(_lost(session, expected, record.seq - 1))
            whole.append(record)
            expected = record.seq + 1
        if expected <= min(high, last):
            whole.append(_lost(session, expected, min(high, last)))
        return whole[::-1] if self.backward else whole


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
