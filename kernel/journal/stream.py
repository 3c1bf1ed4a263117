"""One session's rows: reading them, and the one path by which they are written."""

import os
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from functools import partial
from typing import Any, TypeAlias, cast

from msgspec import Struct
from msgspec.structs import replace

from .. import events as e
from ..errors import Conflict, CorruptLog, WrongUser
from ..events import Event, Note, Record, Reply, ToolCall, ToolResult, UserTurn
from ..folds.alignment import link
from ..inputs import stamp
from ..redaction.sealing import key_name
from ..store.base import first_free
from ..store.chain import (
    END,
    RELEASED,
    SALT_BYTES,
    Head,
    content_digest,
    crc32,
    header,
    link_and_topic,
    next_hash,
)
from ..store.codec import TAGS, VERSION
from ..values import plain
from . import blocks, pages
from .journal import Encoded, EncodedEvent, Journal, masked
from .view import Tail, View, keep_written

# One time for the whole batch, or one for each event. None is now.
Times: TypeAlias = datetime | Sequence[datetime | None] | None
Events: TypeAlias = Sequence[Event | EncodedEvent]
Decide: TypeAlias = Callable[[View], Events]
# Plain tuples in the order of `chain.Row`, which are quicker to make.
Rows: TypeAlias = list[tuple[Any, ...]]

_STEPS = {Reply, ToolCall, ToolResult, e.Failure, e.Late, e.Child}
_SAID = {UserTurn, Reply, ToolCall, ToolResult}
# A batch with one of these brings its own beginning, and so continues no erased run.
_BEGINNINGS = {UserTurn, e.Request, e.Import}


class Tip(Struct, frozen=True):
    """The end of a session's chain. `runs`, if known, is how many runs it has begun."""

    seq: int
    hash: bytes
    run: int
    runs: int | None = None


class Stream:
    """One session of a journal. With a `user`, each use raises `WrongUser` if it is another's."""

    def __init__(self, journal: Journal, id: str, user: str | None = None) -> None:
        self.journal, self.store, self.id, self.user = journal, journal.store, id, user
        # Where this object's last write left the chain.
        self.tip: Tip | None = None
        self._head: Head | None = None  # As it was last read.
        # The session's user when this object first saw one. It never writes for another.
        self._owner: str | None = None

    def is_same(self, other: "Stream") -> bool:
        """Whether both are one session of one log, even if that was opened twice."""
        return self.id == other.id and blocks.same_log(self.journal, other.journal)

    def head(self) -> Head | None:
        return self.now().head

    def user_id(self) -> str | None:
        """The user whose session this is, if it has one."""
        head = self.head()
        return self.user or (head and head.user) or None

    def now(self) -> View:
        """The session as it stands. What was read of it before is not read again."""
        view = View.of_present(self.journal, self.id)
        head, user = view.head, self.user
        if head and user is not None and head.user not in (user, RELEASED):
            whose = "was begun without a user" if head.user is None else "belongs to another user"
            raise WrongUser(
                f'Session "{self.id}" {whose}. Give each user session ids of their own.',
                session=self.id,
            )
        self._head = head
        if head and not self._owner:
            self._owner = head.user
        if self.journal.policy.redact and self.id in self.journal.unmasked:
            self.journal.unmasked.sweep(self.id, view.seq, view.read)
        return view

    def last_seen(self) -> View:
        """The session as this object last read or wrote it, which saves a read if that is kept.

        It may be out of date. So it serves only a `transact` that always appends, since the
        database then refuses the rows.
        """
        head, tip, kept = self._head, self.tip, self.journal.cache.get(self.id)
        if head and tip and tip.seq > head.seq:
            head = replace(head, seq=tip.seq, run=tip.run, hash=tip.hash)
        if head and kept and kept.hash == head.hash:
            return View(self.journal, self.id, head, kept)
        return self.now()

    def at(self, upto: int | None = None) -> View:
        """The session as it stood at seq `upto`, or with all its events, read afresh."""
        return View.of_past(self.now(), END if upto is None else min(upto, END))

    def read(
        self,
        after: int = 0,
        upto: int | None = None,
        *,
        backward: bool = False,
        topic: str | None = None,
        page: int | None = None,
    ) -> Iterator[Record]:
        """Its records, those that a fork shares too, with a `Damaged` where events are lost."""
        upto = END if upto is None else min(upto, END)
        return self.now().read(after, upto, backward=backward, topic=topic, page=page)

    def record(self, seq: int) -> Record | None:
        return self.now().record(seq)

    def keyed(self, key: str) -> list[Record] | None:
        """The records that were appended under `key`, less the damaged ones."""
        found = self.store.keyed(self.id, key)
        return found and list(undamaged(self.read(found[0] - found[1], found[0])))

    def next_key(self, series: str) -> str:
        """The key of a series' next append. Its keys are "SERIES 1", "SERIES 2" and so on."""
        return f"{series} {self._length(series) + 1}"

    def series(self, series: str) -> Iterator[tuple[int, Record]]:
        """The records of a series with their numbers, the latest first, less the damaged ones."""
        for number in range(self._length(series), 0, -1):
            yield from ((number, record) for record in self.keyed(f"{series} {number}") or ())

    def _length(self, series: str) -> int:
        return first_free(lambda n: self.store.keyed(self.id, f"{series} {n}") is not None) - 1

    def encode(self, events: Events) -> Encoded:
        """The events as they would be stored. Raises what appending them would."""
        policy = self.journal.policy
        for event in events:
            if type(event) is Note:
                policy.check_note(event, self.user_id())
        return policy.encode(events)

    def append(
        self,
        *events: Event | EncodedEvent,
        key: str | None = None,
        expect: int | None = None,
        at: Times = None,
        head: Head | None = None,
    ) -> list[Record]:
        """Store the events, unless something but summaries and scores came since seq `expect`.

        A caller that is inside `store.exclusive` gives the session's `head`, and nothing is read
        or checked.
        """
        if head:
            return self._required(self._commit(self._tip_at(head), self.encode(events), key, at))
        if _need_linking(events):
            return self.transact(partial(_expecting, expect, events), key, at)
        encoded, tip, records = self.encode(events), self.tip, None
        # The usual case reads nothing: the database refuses the rows if the tip has moved.
        if encoded and tip and expect in (None, tip.seq):
            records = self._commit(tip, encoded, key, at)
        if records is None:
            decide = partial(_expecting, expect, encoded)
            records = self.transact(decide, key, at, locked=tip is not None)
        if self.journal.policy.redact:
            self._keep_unmasked(events, records)
        return records

    def transact(
        self,
        decide: Decide,
        key: str | None = None,
        at: Times = None,
        sync: bool = False,
        *,
        view: View | None = None,
        locked: bool = False,
    ) -> list[Record]:
        """Append what `decide` makes of the session.

        It is asked first with no lock held, about the `view` if the caller has just read one. If
        the session has moved on by then, it is asked again with other writers kept out. `locked`
        skips the first try. `sync` syncs the commit whatever the log's durability.
        """

        def write(view: View) -> tuple[Events, list[Record] | None]:
            events = decide(view)
            if _need_linking(events):
                events = link(cast(Sequence[Event], events), view.seq, view.backward())
            if not (encoded := self.encode(events)):
                return (), []
            _require_not_erased(view, encoded)
            return events, self._commit(self._tip_at(self._owned(view)), encoded, key, at, sync)

        def write_alone() -> tuple[Events, list[Record]]:
            view = self.now()
            if key is not None and (first := self.keyed(key)) is not None:
                return (), first
            events, records = write(view)
            return events, self._required(records)

        records, tip = None, self.tip
        if key is None and not locked:
            view = view or self.now()
            # Creating a session, or giving it a new user, needs the lock.
            if view.head and view.head.user == self._owner != RELEASED:
                events, records = write(view)
        if records is None:
            try:
                events, records = self.store.exclusively(self.id, sync, write_alone)
            except BaseException:
                self.tip = tip  # The rows may have gone in and been rolled back.
                raise
        if self.journal.policy.redact:
            self._keep_unmasked(events, records)
        return records

    def _commit(
        self, tip: Tip, encoded: Encoded, key: str | None, at: Times, sync: bool = False
    ) -> list[Record] | None:
        """Add the rows after `tip`. None if the chain has moved on, or the key is taken."""
        journal, id = self.journal, self.id
        if tip.runs is None and UserTurn in [type(event) for event, _ in encoded]:
            tip = replace(tip, runs=self._runs_begun(tip))
        if at is None or isinstance(at, datetime):
            times = [at or datetime.now(UTC)] * len(encoded)
        else:
            now = datetime.now(UTC)
            times = [time or now for time in at]
        salts = os.urandom(SALT_BYTES * len(encoded))
        rows, end = chained(id, tip, encoded, times, salts, key, id in journal.workers)
        if (positions := self.store.insert(rows, sync)) is None:
            return None
        self.tip, records = end, []
        for index, row in enumerate(rows):
            event = encoded[index].event
            records.append(Record(positions[index], id, row[1], times[index], event, row[2]))
        keep_written(journal, id, tip.hash, records, rows)
        blocks.wrote(journal, tip.run, records)
        return records

    def _required(self, records: list[Record] | None) -> list[Record]:
        """With other writers kept out, only damage can make the database refuse the rows."""
        if records is None:
            raise CorruptLog(
                f'The head of session "{self.id}" is behind its events, so nothing was changed. '
                "Run `kernel recover`."
            )
        return records

    def _owned(self, view: View) -> Head:
        """The head to write after. It creates the session, or takes over one with no user."""
        head, user = view.head, self.user or self._owner
        if head is None:
            self.store.create_session(head := Head(self.id, self.user))
            return head
        if head.user == RELEASED and not user and any(view.read(topic="erasure")):
            why = "its user was erased. Name the one whose it is now: log.session(id, user=...)"
        elif head.user not in (RELEASED, user):
            why = "its user was erased, and it has another now"
        else:
            if head.user == RELEASED and user:
                self.store.set_user(head, user)
            return head
        raise WrongUser(f'Nothing was written to session "{self.id}": {why}.', session=self.id)

    def _tip_at(self, head: Head) -> Tip:
        tip = self.tip
        return tip if tip and tip.hash == head.hash else Tip(head.seq, head.hash, head.run)

    def _runs_begun(self, tip: Tip) -> int:
        kept: Tail | None = self.journal.cache.get(self.id)
        if kept and kept.hash == tip.hash and kept.runs is not None:
            return kept.runs
        return pages.runs_begun(self.store, self.id, tip.seq)

    def _keep_unmasked(self, events: Events, records: list[Record]) -> None:
        """A call that was stored masked still has to run with its real arguments."""
        unmasked = self.journal.unmasked
        for event, record in zip(events, records, strict=False):
            if isinstance(event, ToolCall) and masked(event) == record.event != event:
                unmasked.add(self.id, record.seq, plain(event.arguments))
        if self.id in unmasked:
            self.now()  # Sweeps the calls that these records have ended.


def undamaged(records: Iterator[Record]) -> Iterator[Record]:
    return (record for record in records if type(record.event) is not e.Damaged)


def _need_linking(events: Events) -> bool:
    """Whether a result among them does not say which call it answers."""
    for event in events:  # noqa: SIM110 (every append asks, and a loop is quicker)
        if type(event) is ToolResult and event.call is None:
            return True
    return False


def _expecting(expect: int | None, events: Events, view: View) -> Events:
    """The events, unless something but summaries and scores has come since seq `expect`."""
    if expect is None or expect == view.seq:
        return events
    if expect < view.seq and all(type(r.event) in (e.Summary, e.Score) for r in view.read(expect)):
        return events
    raise view.conflict(
        f'Session "{view.id}" is at event {view.seq}, not {expect}. Read it again, then retry.',
        expect,
    )


def chained(
    session: str,
    tip: Tip,
    encoded: Sequence[tuple[Event, bytes]],
    times: Sequence[datetime],
    salts: bytes,
    key: str | None,
    in_a_run: bool = False,
) -> tuple[Rows, Tip]:
    """The rows that follow `tip`, and the tip after them. A user turn needs `tip.runs`.

    If a worker writes one from `in_a_run`, it gets the topic "run". That is how a run whose worker
    crashed is told from one that never had a worker.
    """
    seq, hash, run, runs = tip.seq, tip.hash, tip.run, tip.runs
    last, start = seq + len(encoded), 0
    rows: Rows = []
    batch = row_key = stamped = None
    time = ""
    for index, (event, body) in enumerate(encoded):
        seq += 1
        if times[index] is not stamped:
            time = stamp(stamped := times[index])
        kind = type(event)
        call = topic = None
        if kind is UserTurn:
            assert runs is not None
            run = runs = runs + 1
            topic = "run" if in_a_run else None
        elif kind is not Reply:
            call, topic = link_and_topic(event)
            if isinstance(event, e.Retraction) and event.run is not None:
                run = event.run
        if seq == last:
            batch, row_key = len(encoded), key
        salt = salts[start : (start := start + SALT_BYTES)] + key_name(body)
        fields = (session, seq, run, time, TAGS[kind], VERSION, call, topic, batch)
        label = header(*fields)
        hash = next_hash(hash, content_digest(salt, body, row_key), label)
        rows.append(fields + (row_key, salt, None, hash, crc32(body, crc32(label)), body))  # noqa: RUF005
    return rows, Tip(seq, hash, run, runs)


def _require_not_erased(view: View, encoded: Encoded) -> None:
    """Raise `Conflict` if the events go on with a run of which an erasure has left nothing.

    What a worker still brings for such a run may repeat the erased text.
    """
    kinds = {type(event) for event, _ in encoded}
    is_a_note = Note in kinds and any(type(n) is Note and n.by == "model" for n, _ in encoded)
    is_a_step = kinds & _STEPS or is_a_note
    if not is_a_step or kinds & _BEGINNINGS or not (erased_at := last_erasure(view)):
        return
    events = [event for event, _ in encoded]
    if any(_outlasted_its_run(view, event, erased_at) for event in events):
        raise erased_meanwhile(view)
    turn = view.state.turn
    receipts = [event.receipt for event in events if type(event) is Reply and event.receipt]
    asked_since = any(receipt.seen >= erased_at for receipt in receipts)
    # A session with no user turns has no runs, so there only a result belongs to what came before.
    if erased_at < turn or asked_since or (not turn and kinds != {ToolResult}):
        return
    left = {type(record.event) for record in view.current_run(nested=True)}
    if e.Erased in left and not left & _SAID:
        raise erased_meanwhile(view)


def _outlasted_its_run(view: View, event: Event, erased_at: int) -> bool:
    """Whether it is the result of a tool whose run was erased, and followed by another."""
    if not (type(event) is ToolResult and event.call and event.duration is not None):
        return False
    is_earlier = event.call < min(erased_at, view.state.turn)
    since = view.read(event.call - 1, erased_at)
    return is_earlier and not any(type(record.event) in _SAID for record in since)


def last_erasure(view: View) -> int:
    """The seq of the session's latest `Erasure`, or 0. A new one empties what `keep` holds."""

    def find() -> int:
        return next((record.seq for record in view.read(backward=True, topic="erasure")), 0)

    return view.keep("last erasure", None, find)


def erased_meanwhile(view: View) -> Conflict:
    return view.conflict(
        f'This run of session "{view.id}" has been erased, so nothing more of it is stored. '
        "Begin a new run.",
        last_erasure(view),
    )
