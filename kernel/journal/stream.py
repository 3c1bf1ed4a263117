"""One session's rows: reading them, and the one path by which they are written."""

import os
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from functools import partial
from typing import Any, TypeAlias, TypeVar

from msgspec.structs import replace

from ..errors import Conflict, CorruptLog, WrongUser
from ..events import (
    Child,
    Damaged,
    Erased,
    Event,
    Failure,
    Import,
    Late,
    Note,
    Record,
    Reply,
    Request,
    Retraction,
    Score,
    Summary,
    ToolCall,
    ToolResult,
    UserTurn,
)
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
from . import blocks
from .journal import Encoded, Journal, masked
from .view import Tip, View, keep_written, runs_begun

_T = TypeVar("_T")
# One time for the whole batch, or one for each event. None is now.
Times: TypeAlias = datetime | Sequence[datetime | None] | None


class Stream:
    """One session of a journal. With a `user`, each use raises `WrongUser` if it is another's."""

    def __init__(self, journal: Journal, id: str, user: str | None = None) -> None:
        self.journal, self.store, self.id, self.user = journal, journal.store, id, user
        # Where this object's last write left the chain.
        self.tip: Tip | None = None
        # Whose session this object first found it to be. It never writes into another's.
        self._owner: str | None = None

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
        if head and not self._owner:
            self._owner = head.user
        if self.id in self.journal.unmasked:
            self.journal.unmasked.sweep(self.id, view.seq, view.read)
        return view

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

    def encode(self, events: Sequence[Event]) -> Encoded:
        """The events as they would be stored. Raises what appending them would."""
        policy = self.journal.policy
        for event in events:
            if type(event) is Note:
                policy.check_note(event, self.user_id())
        return policy.encode(events)

    def append(
        self,
        *events: Event,
        key: str | None = None,
        expect: int | None = None,
        at: Times = None,
    ) -> list[Record]:
        """Store the events, unless something but summaries and scores came since seq `expect`."""
        for event in events:
            if type(event) is ToolResult and event.call is None:
                return self.transact(partial(_expecting, expect, events), key, at)
        encoded, tip, records = self.encode(events), self.tip, None
        # The usual case reads nothing: the database refuses the rows if the tip has moved.
        if encoded and tip and expect in (None, tip.seq):
            records = self.commit(tip, encoded, key, at)
        if records is None:
            plan = partial(_expecting, expect, encoded)
            records = self.write(plan, key, at, locked=tip is not None)
        if self.journal.policy.redact:
            self._keep_unmasked(events, records)
        return records

    def transact(
        self,
        decide: Callable[[View], Sequence[Event]],
        key: str | None = None,
        at: Times = None,
        sync: bool = False,
    ) -> list[Record]:
        """Append what `decide` makes of the session. It is asked again if that has moved on."""
        events: list[Event] = []

        def plan(view: View) -> Encoded:
            nonlocal events
            events = link(decide(view), view.seq, view.backward())
            return self.encode(events)

        records = self.write(plan, key, at, sync)
        if self.journal.policy.redact:
            self._keep_unmasked(events, records)
        return records

    def write(
        self,
        plan: Callable[[View], Encoded],
        key: str | None = None,
        at: Times = None,
        sync: bool = False,
        locked: bool = False,
    ) -> list[Record]:
        """Read, plan and commit: first with no lock held, then with other writers kept out.

        `locked` skips the first try. `sync` syncs the commit whatever the log's durability.
        """
        if key is None and not locked:
            view = self.now()
            if (head := view.head) and head.user != RELEASED and head.user == self._owner:
                if not (encoded := plan(view)):
                    return []
                require_not_erased(view, encoded)
                if records := self.commit(self._tip_at(head), encoded, None, at, sync):
                    return records
        tip = self.tip
        try:
            return self.store.exclusively(self.id, sync, lambda: self._write_alone(plan, key, at))
        except BaseException:
            # The rows may have gone in and been rolled back.
            self.tip = tip
            raise

    def commit(
        self,
        tip: Tip,
        encoded: Encoded,
        key: str | None = None,
        at: Times = None,
        sync: bool = False,
    ) -> list[Record] | None:
        """Add the rows after `tip`. None if the chain has moved on, or the key is taken."""
        if tip.runs is None and any(type(event) is UserTurn for event, _ in encoded):
            tip = replace(tip, runs=runs_begun(self.journal, self.id, tip))
        if at is None or isinstance(at, datetime):
            times = [at or datetime.now(UTC)] * len(encoded)
        else:
            times = _or_now(at)
        salts = os.urandom(SALT_BYTES * len(encoded))
        rows, end = chained(
            self.id, tip, encoded, times, salts, key, self.id in self.journal.workers
        )
        if (positions := self.store.insert(rows, sync)) is None:
            return None
        self.tip, id, records = end, self.id, []
        for index, row in enumerate(rows):
            event = encoded[index][0]
            records.append(Record(positions[index], id, row[1], times[index], event, row[2]))
        keep_written(self.journal, id, tip.hash, records, end.hash)
        blocks.wrote(self.journal, tip.run, records)
        return records

    def commit_alone(
        self, head: Head, encoded: Encoded, key: str | None = None, at: Times = None
    ) -> list[Record]:
        """`commit` after a head that was read with other writers kept out."""
        if (records := self.commit(self._tip_at(head), encoded, key, at)) is None:
            raise CorruptLog(
                f'The head of session "{self.id}" is behind its events, so nothing was changed. '
                "Run `kernel recover`."
            )
        return records

    def _write_alone(
        self, plan: Callable[[View], Encoded], key: str | None, at: Times
    ) -> list[Record]:
        view = self.now()
        if key is not None and (first := self.keyed(key)) is not None:
            return first
        if not (encoded := plan(view)):
            return []
        require_not_erased(view, encoded)
        if (head := view.head) is None:
            self.store.create_session(head := Head(self.id, self.user))
        elif user := self._new_owner(view, head):
            self.store.set_user(head, user)
        return self.commit_alone(head, encoded, key, at)

    def _new_owner(self, view: View, head: Head) -> str | None:
        """Who takes over a session whose user was erased. Nothing in it may belong to nobody."""
        user = self.user or self._owner
        if head.user == RELEASED and not user and any(view.read(topic="erasure")):
            why = "its user was erased. Name the one whose it is now: log.session(id, user=...)"
        elif head.user not in (RELEASED, user):
            why = "its user was erased, and it has another now"
        else:
            return user if head.user == RELEASED else None
        raise WrongUser(f'Nothing was written to session "{self.id}": {why}.', session=self.id)

    def _tip_at(self, head: Head) -> Tip:
        tip = self.tip
        return tip if tip and tip.hash == head.hash else Tip(head.seq, head.hash, head.run)

    def _keep_unmasked(self, events: Sequence[Event], records: list[Record]) -> None:
        unmasked = self.journal.unmasked
        for event, record in zip(events, records, strict=False):
            if isinstance(event, ToolCall) and masked(event) == record.event != event:
                unmasked.add(self.id, record.seq, plain(event.arguments))
        if self.id in unmasked:
            self.now()  # Sweeps the calls that these records have ended.


def undamaged(records: Iterator[Record]) -> Iterator[Record]:
    return (record for record in records if type(record.event) is not Damaged)


def _or_now(times: Sequence[datetime | None]) -> list[datetime]:
    now = datetime.now(UTC)
    return [time or now for time in times]


def _expecting(expect: int | None, value: _T, view: View) -> _T:
    """`value`, unless something has come since seq `expect`."""
    if expect is None or expect == view.seq:
        return value
    if expect < view.seq and all(type(r.event) in (Summary, Score) for r in view.read(expect)):
        return value
    raise Conflict(
        f'Session "{view.id}" is at event {view.seq}, not {expect}. Read it again, then retry.',
        session=view.id,
        expected=expect,
        actual=view.seq,
    )


# Plain tuples in the order of `chain.Row`, which are quicker to make.
Rows: TypeAlias = list[tuple[Any, ...]]


def chained(
    session: str,
    tip: Tip,
    encoded: Encoded,
    times: Sequence[datetime],
    salts: bytes,
    key: str | None,
    in_a_run: bool = False,
) -> tuple[Rows, Tip]:
    """The rows that follow `tip`, and the tip after them. A user turn needs `tip.runs`.

    One that a worker writes from `in_a_run` gets a topic, by which its crash can be told.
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
            if isinstance(event, Retraction) and event.run is not None:
                run = event.run
        if seq == last:
            batch, row_key = len(encoded), key
        salt = salts[start : (start := start + SALT_BYTES)] + key_name(body)
        fields = (session, seq, run, time, TAGS[kind], VERSION, call, topic, batch)
        label = header(*fields)
        hash = next_hash(hash, content_digest(salt, body, row_key), label)
        rows.append(fields + (row_key, salt, None, hash, crc32(body, crc32(label)), body))  # noqa: RUF005
    return rows, Tip(seq, hash, run, runs)


_STEPS = {Reply, ToolCall, ToolResult, Failure, Late, Child}
_SAID = (UserTurn, Reply, ToolCall, ToolResult)
# A batch with one of these brings its own beginning.
_BEGINNINGS = {UserTurn, Request, Import}


def require_not_erased(view: View, encoded: Encoded) -> None:
    """Raise `Conflict` if these events would go on with a run of which nothing is left."""
    events = [event for event, _ in encoded]
    kinds = {type(event) for event in events}
    by_model = any(type(event) is Note and event.by == "model" for event in events)
    if not (kinds & _STEPS or by_model) or kinds & _BEGINNINGS:
        return
    if not (erased_at := last_erasure(view)):
        return
    if any(_is_overtaken(view, event, erased_at) for event in events):
        raise erased_meanwhile(view)
    if erased_at < view.state.turn:
        return
    if any(type(e) is Reply and e.receipt and e.receipt.seen >= erased_at for e in events):
        return
    # A session with no user turns has no runs, so there only a result belongs to what came before.
    if not view.state.turn and kinds != {ToolResult}:
        return
    left = [record.event for record in view.current_run(nested=True)]
    if any(type(e) is Erased for e in left) and not any(isinstance(e, _SAID) for e in left):
        raise erased_meanwhile(view)


def _is_overtaken(view: View, event: Event, erased_at: int) -> bool:
    """Whether it comes from a tool that outlasted the erasure of its run, and the run."""
    if not (type(event) is ToolResult and event.call and event.duration is not None):
        return False
    since = view.read(event.call - 1, erased_at)
    is_earlier = event.call < min(erased_at, view.state.turn)
    return is_earlier and not any(isinstance(r.event, _SAID) for r in since)


def last_erasure(view: View) -> int:
    """The seq of the session's latest `Erasure`, or 0. An erasure empties all that is kept."""

    def find() -> int:
        return next((record.seq for record in view.read(backward=True, topic="erasure")), 0)

    return view.keep("last erasure", None, find)


def erased_meanwhile(view: View) -> Conflict:
    return Conflict(
        f'This run of session "{view.id}" has been erased, so nothing more of it is stored. '
        "Begin a new run.",
        session=view.id,
        expected=last_erasure(view),
        actual=view.seq,
    )
