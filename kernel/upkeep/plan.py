"""Which events an erasure takes, and which sessions it touches."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from datetime import UTC, datetime, timedelta

from msgspec import Struct

from .. import events as e
from ..errors import CorruptLog, InvalidInput, NotFound
from ..events import Record, tag_of
from ..folds.history import RECOVERY, SUMMARY, is_own_history, mark_of, restated_run
from ..inputs import CAPTURES, RESERVED, UNOWNED, When, check_count, check_name, hashed, moment
from ..journal.family import children
from ..journal.journal import Journal
from ..journal.pages import lineage, log_records, owner_of
from ..journal.stream import Stream
from ..progress import stage
from ..runs import notes
from ..store.base import own_rows
from ..store.chain import END, Head, Row, head_checksum
from .quotes import Echoes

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

    @property
    def whole_user(self) -> str | None:
        """The user, if nothing narrows the selection."""
        return self.user if self == Selection(user=self.user) else None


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


class Place(Struct, frozen=True):
    """An event, by its session and seq."""

    session: str
    seq: int


class _Trail(Struct):
    """How far a session has been searched for what was made from its events since seq `first`."""

    first: int
    seq: int
    lost_a_summary: bool = False
    summaries: list[Record] = []
    arguments: list[object] = []


class _Start(Struct):
    """What `projections.reruns` has noted of one start of a captured command."""

    records: list[Record] = []
    sessions: set[str] = set()
    user: str = ""
    is_incomplete: bool = False
    has_ended: bool = False


class Plan:
    """What an erasure takes. It is made with no lock held, and `catch_up` keeps it true."""

    def __init__(self, journal: Journal, wanted: Selection | Iterable[Row]) -> None:
        # The tag of each seq that goes, by the session that owns its row.
        self.erased: dict[str, dict[int, str]] = defaultdict(dict)
        # Those still to be blanked. What was made from an event comes before it, so an erasure
        # that is cut short finds the rest when it is repeated.
        self.waiting: deque[tuple[str, int]] = deque()
        # The sessions that have yet to lose their user, and those that have lost rows already.
        self.released: set[str] = set()
        self.touched: set[str] = set()
        self.spared = 0
        self._journal, self._store = journal, journal.store
        self.wanted = wanted if isinstance(wanted, Selection) else Selection()
        self._position = self._store.settled(0)
        self.heads: dict[str, Head] = {}
        # For each session, the forks that share its rows, and through which seq.
        self._sharers: dict[str, dict[str, int]] = defaultdict(dict)
        # The lowest of each session's seqs in `erased`.
        self._lowest: dict[str, int] = {}
        # The sessions that go whole, each with the seq through which it has been taken.
        self._whole: dict[str, int] = {}
        self._trails: dict[str, _Trail] = {}
        self._quoted: list[Place] = []
        with stage("Finding what to erase") as advance:
            self._meet(self._store.sessions())
            self._choose(wanted)
            asked = {id: set(seqs) for id, seqs in self.erased.items()}
            self._echoes = Echoes(journal, self.heads, asked)
            for record in self._echoes.candidates(self._position):
                advance(record.position, self._position)
                if self._echoes.is_copy(record):
                    self._take_first(record)
                elif self._echoes.quotes(record):
                    self._quoted.append(Place(record.session, record.seq))
            self._take_from_captures()
            for id in self.seen_from(self.erased):
                self._follow(id)

    @property
    def quoted(self) -> list[Place]:
        return [at for at in self._quoted if at.seq not in self.erased.get(at.session, ())]

    def seen_from(self, owned: Mapping[str, Iterable[int]]) -> dict[str, list[int]]:
        """These seqs, by each session whose history has them: their owner, and its forks."""
        found = defaultdict[str, list[int]](list)
        for owner, seqs in owned.items():
            for id, upto in {owner: END, **self._sharers[owner]}.items():
                found[id] += (seq for seq in seqs if seq <= upto)
        return {id: seqs for id, seqs in found.items() if seqs}

    def catch_up(self) -> bool:
        """Take in what has been appended since the last time. Says whether other rows go now."""
        before = len(self.waiting), len(self._echoes.asked)
        after, self._position = self._position, self._store.settled(self._position)
        new = list(log_records(self._store, after, self._position))
        new = [record for record in new if tag_of(record.event) != "erasure"]
        moved = self._store.heads(sorted({record.session for record in new}))
        for head in moved:
            # Another user has taken it over, whose events must stay.
            if head.user != self.heads.get(head.id, head).user:
                self._whole.pop(head.id, None)
        self._meet(moved)
        for record in new:
            was_idle = record.session in self._whole or record.session in self._echoes.asked
            in_use = isinstance(record.event, e.Fork) or (was_idle and not _is_upkeep(record))
            if self.wanted.before and in_use:
                self._spare(record.session)
            if self._echoes.may_be_copy(record):
                self._take_first(record)
        self._take_users(moved)
        self._take_sessions(head.id for head in moved if head.id in self._whole)
        for record in new:
            if isinstance(record.event, e.Parent) and record.event.session in self._whole:
                self._take_sessions([record.session])
        for head in moved:
            self._follow(head.id)
        return before != (len(self.waiting), len(self._echoes.asked))

    def _meet(self, heads: Iterable[Head]) -> None:
        """Learn of new or moved sessions, and of the rows that they share."""
        for head in heads:
            if head.crc != head_checksum(head):
                raise _damaged(head.id)
            self.heads[head.id] = head
            for owner, _, upto in lineage(self._store, head, 0, head.base):
                self._sharers[owner][head.id] = upto

    def _choose(self, wanted: Selection | Iterable[Row]) -> None:
        if not isinstance(wanted, Selection):
            self._take(row for row in wanted if _is_erasable(row))
        elif wanted.seq is not None:
            self._take_event(self._matching(wanted)[0], wanted.seq)
        elif wanted.before is not None:
            self._take_idle(self._matching(wanted), wanted.before)
        elif wanted.session is not None:
            self._take_sessions(head.id for head in self._matching(wanted))
        else:
            self._take_users(self.heads.values())

    def _matching(self, wanted: Selection) -> list[Head]:
        if wanted.session is None:
            return [head for head in self.heads.values() if wanted.user in (None, head.user)]
        head = self.heads.get(wanted.session)
        if head is None or wanted.user not in (None, head.user):
            whose = "" if wanted.user is None else " of that user"
            raise NotFound(
                f'There is no session "{wanted.session}"{whose}. `kernel sessions` lists them.'
            )
        return [head]

    def _take_users(self, heads: Iterable[Head]) -> None:
        """Those that are the user's, if it is a whole user who goes."""
        if user := self.wanted.whole_user:
            ids = [head.id for head in heads if head.user == user]
            self.released.update(ids)
            self._take_sessions(ids)

    def _take_sessions(self, ids: Iterable[str]) -> None:
        for id in self._with_children(ids):
            head = self.heads[id]
            self._take(self._erasable(id, self._whole.get(id, head.base), head.seq))
            self._whole[id] = head.seq

    def _with_children(self, ids: Iterable[str]) -> list[str]:
        """A child that is newer than the plan is left to `catch_up`."""
        found = list(ids)
        known = set(found)
        for id in found:
            new = {child for child in children(self._journal, id) if child in self.heads} - known
            known |= new
            found += sorted(new)
        return found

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
                self._take_first(*(record for record in own if _repeats(event, record)))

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
        idle = [head.id for head in chosen if _may_expire(head) and self._is_idle(head, before)]
        for head in map(self.heads.__getitem__, self._with_children(idle)):
            self._whole[head.id] = head.seq
            forks = self._sharers[head.id].items()
            live = [upto for id, upto in forks if not self._is_idle(self.heads[id], before)]
            built_on = max(live, default=0)
            for row in self._erasable(head.id, head.base, head.seq):
                if row.seq <= built_on or (row.session, row.seq) in in_force:
                    self.spared += 1
                    self._whole.pop(head.id, None)
                else:
                    self._take([row])

    def _is_idle(self, head: Head, before: datetime) -> bool:
        # Every event, not just the last: `append(at=...)` can put times out of order.
        own = Stream(self._journal, head.id).read(head.base, backward=True)
        return all(record.at < before or _is_upkeep(record) for record in own)

    def _spare(self, session: str) -> None:
        """It is in use again, so it and what it builds on stay, unless they are half erased."""
        head = self.heads[session]
        line = [owner for owner, *_ in lineage(self._store, head, 0, head.seq)]
        for id in self._with_children(line):
            self._whole.pop(id, None)
            if id not in self.touched and (asked := self._echoes.asked.pop(id, None)):
                self.erased[id] = {s: tag for s, tag in self.erased[id].items() if s not in asked}
                self._lowest[id] = min(self.erased[id], default=END)

    def _follow(self, id: str) -> None:
        """Take what a session has made from its erased events, as far as it has come."""
        head = self.heads[id]
        parts = lineage(self._store, head, 0, head.seq)
        lows = ((self._lowest.get(owner, END), upto) for owner, _, upto in parts)
        # The first seq of its history that goes, which may be in a session that it forked from.
        first = min((low for low, upto in lows if low <= upto), default=None)
        if first is None or id in self._whole:
            return
        if id not in self._trails or self._trails[id].first > first:
            self._trails[id] = _Trail(first, first - 1)
        trail = self._trails[id]
        for record in Stream(self._journal, id).read(trail.seq, head.seq):
            event = record.event
            if record.seq in self.erased.get(record.session, ()):
                trail.lost_a_summary |= tag_of(event) == "summary"
                if isinstance(event, e.ToolCall) and event.arguments:
                    trail.arguments.append(event.arguments)
            if isinstance(event, e.Summary):
                # A summary is made from the one before it, so every later one goes too.
                trail.lost_a_summary |= event.upto >= trail.first
                if trail.lost_a_summary:
                    self._take_first(record)
            elif mark_of(event, SUMMARY) or any(_repeats(s, record) for s in trail.summaries):
                self._take_first(record, tag="summary")
                trail.summaries.append(record)
            elif self._may_repeat(record, trail):
                self._take_first(record)
        trail.seq = head.seq

    def _may_repeat(self, record: Record, trail: _Trail) -> bool:
        """Whether it is something that an adapter or a capture keeps beside the history."""
        match event := record.event:
            case e.State():
                return is_own_history(event) or _holds(event.data, trail.arguments)
            case e.ToolStarted(arguments=dict()):  # A reviewer's edit.
                owner = owner_of(self._store, self.heads[record.session], event.call)
                return event.call in self.erased.get(owner, ())
        return isinstance(event, e.Extra)

    def _take_from_captures(self) -> None:
        """`kernel capture` notes each start of a command, and keeps spare copies of tool calls."""
        user = self.wanted.whole_user
        for start in _starts(self._journal, self.heads):
            if user and start.user == hashed(user) and not self._guards_a_tool(start):
                self._take_first(*start.records)
            spares = {id for id in start.sessions if id.startswith(UNOWNED)}
            # Nothing says whose each is. They only serve to resume, which an erasure rules out.
            if self._echoes.asked.keys() & (start.sessions - spares):
                kept = (record for id in spares for record in Stream(self._journal, id).read())
                self._take_first(*(r for r in kept if type(r.event) in (e.ToolCall, e.ToolResult)))

    def _guards_a_tool(self, start: _Start) -> bool:
        """Whether it died after a call. Without its notes, `--resume` would run that again."""
        tags = (row.tag for id in start.sessions for _, row in own_rows(self._store, id))
        has_called = start.is_incomplete or not {"tool_call", "child"}.isdisjoint(tags)
        return has_called and not start.has_ended

    def _take(self, rows: Iterable[Row]) -> None:
        for row in rows:
            if self._add(row.session, row.seq, row.tag):
                self.waiting.append((row.session, row.seq))

    def _take_first(self, *records: Record, tag: str | None = None) -> None:
        for record in records:
            if self._add(record.session, record.seq, tag or tag_of(record.event)):
                self.waiting.appendleft((record.session, record.seq))

    def _add(self, session: str, seq: int, tag: str) -> bool:
        """Note that it goes. False if that was known."""
        new = seq not in self.erased[session]
        self.erased[session][seq] = tag
        self._lowest[session] = min(seq, self._lowest.get(session, seq))
        return new

    def _erasable(self, session: str, after: int, upto: int) -> Iterator[Row]:
        return filter(_is_erasable, self._rows(session, after, upto))

    def _rows(self, session: str, after: int, upto: int) -> Iterator[Row]:
        """A row that cannot be reached cannot be erased, so none may be missing."""
        for _, row in own_rows(self._store, session, after, upto):
            after += 1
            lacks_salt = row.body is not None and type(row.salt) is not bytes
            if (row.session, row.seq) != (session, after) or lacks_salt:
                raise _damaged(session)
            yield row
        if after < upto:
            raise _damaged(session)


def _starts(journal: Journal, sessions: Iterable[str]) -> Iterable[_Start]:
    starts = defaultdict[tuple[str, int], _Start](_Start)
    for id in (id for id in sessions if id.startswith(CAPTURES)):
        for record in Stream(journal, id).read():
            if isinstance(record.event, e.State):
                data = record.event.data
                start = starts[id, data.get("launch", record.seq)]
                start.records.append(record)
                start.sessions.update(data.get("sessions", ()))
                start.user = data.get("user", start.user)
                start.is_incomplete |= "incomplete" in data
                start.has_ended |= "ended" in data
    return starts.values()


def _is_erasable(row: Row) -> bool:
    return row.body is not None and row.tag not in _STRUCTURE


def _holds(data: object, values: list[object]) -> bool:
    """Whether any of the values is in the data, at any depth."""
    inner = data.values() if isinstance(data, dict) else data if isinstance(data, list) else ()
    return bool(values) and (data in values or any(_holds(each, values) for each in inner))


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
    if isinstance(event, e.Decision | e.Retraction):
        return event.scope is not None
    if isinstance(event, e.Import):
        return event.format == RECOVERY
    return tag_of(event) in ("erasure", "score", "summary") or event == e.Erased("import")


def _damaged(session: str) -> CorruptLog:
    return CorruptLog(
        f'Session "{session}" is damaged, so nothing was erased. Run `kernel recover`, erase '
        "again, and then delete the damaged file that recovery keeps."
    )
