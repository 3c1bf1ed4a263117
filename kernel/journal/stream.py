"""One session's rows: reading them, and the one path by which they are written."""

import os
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from functools import partial
from typing import TypeAlias, TypeVar

from msgspec.structs import replace

from ..errors import Conflict, CorruptLog, WrongUser
from ..events import Damaged, Event, Note, Record, Score, Summary, ToolCall, ToolResult, UserTurn
from ..folds.pairing import link
from ..store.chain import END, RELEASED, SALT_BYTES, Head
from ..values import plain
from . import blocks
from .chaining import Tip, chained
from .erased_runs import require_not_erased
from .journal import Journal
from .policy import Encoded, masked
from .view import View, keep_written, runs_begun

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
