"""Which events an erasure takes, and which sessions it touches."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime, timedelta

from msgspec import Struct

from ..errors import CorruptLog, InvalidInput, NotFound
from ..events import (
    Decision,
    Erased,
    Extra,
    Import,
    Record,
    Retraction,
    Summary,
    ToolStarted,
    tag_of,
)
from ..folds.rewrites import SUMMARY, is_own_history, mark_of, restated_run
from ..inputs import RESERVED, When, check_count, check_name, moment
from ..journal.family import descendants
from ..journal.journal import Journal
from ..journal.pages import lineage, owner_of
from ..journal.stream import Stream
from ..runs import notes
from ..store.chain import Head, Row, head_checksum
from .rows import own_rows
from .verification import RECOVERY

# These hold only numbers and session ids. Without them, what was undone would come back.
_STRUCTURE = {"fork", "retraction", "decision", "erasure", "child", "parent"}
# What an event keeps when it is restated.
_SAID = ("text", "reasoning", "media", "name", "arguments", "id")
# A local time that is read as UTC can be this far ahead.
_LEEWAY = timedelta(days=1)


class Selection(Struct, frozen=True):
    session: str | None = None
    seq: int | None = None
    user: str | None = None
    before: datetime | None = None


def selection(
    session: str | None, seq: int | None, user: str | None, before: When | None
) -> Selection:
    """The arguments of `Log.erase`, checked so that no slip widens them."""
    if seq is not None and (session is None or before is not None):
        raise InvalidInput("To erase one event, give its session and its seq, and no time.")
    if session is None and user is None and before is None:
        raise InvalidInput("Say what to erase: a session (and a seq in it), a user, or a time.")
    if session is not None:
        check_name("session id", session)
    if user is not None:
        check_name("user", user)
    if seq is not None:
        check_count("seq", seq, least=1)
    time = None if before is None else moment(before)
    if time and time > datetime.now(UTC) + _LEEWAY:
        raise InvalidInput(
            f"{time:%Y-%m-%d} is in the future, so it would erase every session. Give a past "
            "date, or an age such as 90d."
        )
    return Selection(session, seq, user, time)


class Targets:
    """`erased` gives the tag of each seq to blank, by the session that owns its row.

    `touched` gives the seqs that go from each session's history, shared ones included.
    `asked` is `erased` without the summaries that go along.
    `released` are the sessions that lose their user.
    """

    def __init__(
        self, journal: Journal, wanted: Selection, among: Iterable[str] | None = None
    ) -> None:
        self.erased: dict[str, dict[int, str]] = defaultdict(dict)
        self.touched: dict[str, list[int]] = {}
        self.released: list[Head] = []
        self.spared = 0
        self._journal, self._store = journal, journal.store
        self.heads = {head.id: head for head in self._store.sessions()}
        # For each session, the forks that share its rows, and through which seq.
        self._sharers: dict[str, dict[str, int]] = defaultdict(dict)
        for head in self.heads.values():
            if head.crc != head_checksum(head):
                raise _damaged(head.id)
            for owner, _, upto in lineage(self._store, head, 0, head.base):
                self._sharers[owner][head.id] = upto
        chosen = self._matching(wanted, self.heads if among is None else among)
        if wanted.seq is not None:
            self._take_event(chosen[0], wanted.seq)
        elif wanted.before is not None:
            self._take_idle(chosen, wanted.before)
        else:
            for head in chosen:
                self._take_session(head)
            self.released = chosen if wanted.session is None else []
        self.asked = {id: set(seqs) for id, seqs in self.erased.items()}
        self._take_summaries()
        self._take_extras()
        for id in sorted({*self._reached(), *(head.id for head in self.released)}):
            self.touched[id] = self._gone_from(id)

    def _matching(self, wanted: Selection, ids: Iterable[str]) -> list[Head]:
        if wanted.session is None:
            return [self.heads[id] for id in ids if wanted.user in (None, self.heads[id].user)]
        head = self.heads.get(wanted.session)
        if head is None or wanted.user not in (None, head.user):
            whose = "" if wanted.user is None else " of that user"
            raise NotFound(
                f'There is no session "{wanted.session}"{whose}. `kernel sessions` lists them.'
            )
        return [head]

    def _take_session(self, head: Head) -> None:
        for id in (head.id, *descendants(self._journal, head.id)):
            self._take(self._erasable(id, self.heads[id].base, self.heads[id].seq))

    def _take_event(self, head: Head, seq: int) -> None:
        if seq > head.seq:
            raise NotFound(f'Session "{head.id}" has events 1 to {head.seq}, and no {seq}.')
        (row,) = self._rows(owner_of(self._store, head, seq), seq - 1, seq)
        if row.tag in _STRUCTURE:
            raise InvalidInput(
                f'Event {seq} of session "{head.id}" is a {row.tag}, which holds no content and '
                "has to stay. `kernel replay` shows each event's seq."
            )
        if row.body is None:
            return
        self._take([row])
        if event := Stream(self._journal, row.session).record(seq):
            for id in self._family(row.session):
                own = Stream(self._journal, id).read(self.heads[id].base)
                for twin in (record for record in own if _repeats(event, record)):
                    self.erased[id][twin.seq] = row.tag

    def _family(self, session: str) -> set[str]:
        """The session, its ancestors, and all their forks."""
        head = self.heads[session]
        line = {owner for owner, *_ in lineage(self._store, head, 0, head.seq)}
        return line.union(*(self._sharers[owner] for owner in line)) & self.heads.keys()

    def _take_idle(self, chosen: list[Head], before: datetime) -> None:
        in_force = {
            (record.session, record.seq)
            for user in (None, *notes.users_with_notes(self._journal))
            for record in notes.current(self._journal, "project" if user is None else "user", user)
        }
        idle = {
            head.id: head for head in chosen if _may_expire(head) and self._is_idle(head, before)
        }
        for id in list(idle):
            idle |= {child: self.heads[child] for child in descendants(self._journal, id)}
        for head in idle.values():
            forks = self._sharers[head.id].items()
            live = [upto for id, upto in forks if not self._is_idle(self.heads[id], before)]
            built_on = max(live, default=0)
            for row in self._erasable(head.id, head.base, head.seq):
                if row.seq <= built_on or (row.session, row.seq) in in_force:
                    self.spared += 1
                else:
                    self._take([row])

    def _is_idle(self, head: Head, before: datetime) -> bool:
        # Every event, not just the last: `append(at=...)` can put times out of order.
        own = Stream(self._journal, head.id).read(head.base, backward=True)
        return all(record.at < before or _is_upkeep(record) for record in own)

    def _take_summaries(self) -> None:
        for id in self._reached():
            first = self._gone_from(id)[0]
            # A summary is made from the one before it, so every later one goes too.
            gone = False
            for record in Stream(self._journal, id).read(first - 1, topic="summary"):
                gone = gone or record.seq in self.erased.get(record.session, ())
                if isinstance(record.event, Summary) and (gone or record.event.upto >= first):
                    self.erased[record.session][record.seq] = "summary"
            # A framework's own history is a summary too. A session that goes whole has lost it.
            if first > 1 or len(self._gone_from(id)) < self.heads[id].seq:
                self._take_adapters_events(id, first)

    def _take_adapters_events(self, id: str, first: int) -> None:
        """A framework's summaries from seq `first` on, and a reviewer's edits of erased calls."""
        gone = set(self._gone_from(id))
        summaries: list[Record] = []
        for record in Stream(self._journal, id).read(first):
            event = record.event
            if is_own_history(event):
                self.erased[record.session][record.seq] = "state"
            elif mark_of(event, SUMMARY) or any(_repeats(s, record) for s in summaries):
                self.erased[record.session][record.seq] = "summary"
                summaries.append(record)
            elif isinstance(event, ToolStarted) and event.arguments and event.call in gone:
                self.erased[record.session][record.seq] = "tool_started"

    def _take_extras(self) -> None:
        """What a captured program sent beside the history may repeat anything before it."""
        for id in self._reached():
            stream, first = Stream(self._journal, id), self._gone_from(id)[0]
            if any(stream.read(first, topic="request")):
                for record in stream.read(first):
                    if isinstance(record.event, Extra):
                        self.erased[record.session][record.seq] = "extra"

    def _reached(self) -> set[str]:
        found = set(self.erased)
        for owner, seqs in self.erased.items():
            first = min(seqs)
            found.update(id for id, upto in self._sharers[owner].items() if upto >= first)
        return found

    def _gone_from(self, id: str) -> list[int]:
        head = self.heads[id]
        parts = lineage(self._store, head, 0, head.seq)
        return sorted(
            seq for owner, _, upto in parts for seq in self.erased.get(owner, ()) if seq <= upto
        )

    def _take(self, rows: Iterable[Row]) -> None:
        for row in rows:
            self.erased[row.session][row.seq] = row.tag

    def _erasable(self, session: str, after: int, upto: int) -> Iterator[Row]:
        rows = self._rows(session, after, upto)
        return (row for row in rows if row.body is not None and row.tag not in _STRUCTURE)

    def _rows(self, session: str, after: int, upto: int) -> Iterator[Row]:
        """A row that cannot be reached cannot be erased, so none may be missing."""
        for _, row in own_rows(self._store, session, after, upto):
            after += 1
            shaped = type(row.salt) is bytes or row.body is None
            if (row.session, row.seq) != (session, after) or not shaped:
                raise _damaged(session)
            yield row
        if after < upto:
            raise _damaged(session)


def _may_expire(head: Head) -> bool:
    return not head.id.startswith(RESERVED) or head.id.startswith(notes.NOTEBOOK)


def _repeats(one: Record, other: Record) -> bool:
    """Whether they are the same event, which an adapter had to say again."""
    runs = restated_run(one.event), restated_run(other.event)
    if type(one.event) is not type(other.event) or runs == (None, None):
        return False
    first = [r.run if run is None else run for r, run in zip((one, other), runs, strict=True)]
    return first[0] == first[1] and all(
        getattr(one.event, name, None) == getattr(other.event, name, None) for name in _SAID
    )


def _is_upkeep(record: Record) -> bool:
    """Whether it was done to a session, and does not show that anyone still uses it."""
    event = record.event
    if isinstance(event, Decision | Retraction):
        return event.scope is not None
    if isinstance(event, Import):
        return event.format == RECOVERY
    return tag_of(event) in ("erasure", "score", "summary") or event == Erased("import")


def _damaged(session: str) -> CorruptLog:
    return CorruptLog(
        f'Session "{session}" is damaged, so nothing was erased. Run `kernel recover`, erase '
        "again, and then delete the damaged file that recovery keeps."
    )
