"""Which texts a search may see. What keeps one user from another's text is all here.

Search: the past turns, calls, results, failures and notes that bear on a query, best first.
"""

from collections.abc import Callable, Iterator, Mapping
from datetime import UTC, datetime
from itertools import chain, islice, takewhile
from typing import Literal, NamedTuple, TypeAlias

from msgspec import Struct
from sqlalchemy import ColumnElement, Connection, case, func, not_, or_, select, true

from kernel.errors import InvalidInput
from kernel.events import (
    Event,
    Failure,
    Note,
    Record,
    Reply,
    Retraction,
    ToolCall,
    ToolResult,
    UserTurn,
)
from kernel.folds.history import hides_at, is_undo
from kernel.inputs import check_count, check_name
from kernel.journal.journal import Journal
from kernel.journal.pages import lineage
from kernel.journal.stream import Stream
from kernel.log import Log, Session, journal_of
from kernel.store.chain import END, Head

from .. import stored
from . import ranking
from .index import INDEX, entries, owner, sessions
from .ranking import named_period
from .terms import best_span, excerpt, matches, query_terms, searchable_text

_SHOWN = not_(entries.c.hidden)


class Reach(NamedTuple):
    """A search looks at the terms of `owners` (None: anyone), in these `sessions` and `entries`.

    `admits` checks each hit's session against the log too, in case the index is wrong.
    In the sessions whose past a fork `shares`, only the fork's own undos hide a text: `undone`.
    """

    owners: list[str | None]
    sessions: ColumnElement[bool]
    admits: Callable[[Stream], bool]
    entries: ColumnElement[bool] = _SHOWN
    shares: frozenset[str] = frozenset()
    undone: tuple[Retraction, ...] = ()

    def is_undone(self, session: str, seq: int, call: int | None) -> bool:
        return session in self.shares and any(hides_at(undo, seq, call) for undo in self.undone)


def of_log(user: str | None) -> Reach:
    if user is None:
        return Reach([None], true(), lambda _: True)
    return Reach([owner(user)], sessions.c.user_id == user, lambda stream: stream.user_id() == user)


def of_session(stream: Stream, upto: int = END) -> Reach:
    """The session through seq `upto`, with the past that it shares."""
    parts = lineage(stream.store, stream.head() or Head(stream.id), 0, END)
    last = {session: min(high, upto) for session, _, high in parts}
    shares = frozenset(last) - {stream.id}
    undos = (record.event for record in stream.read(topic="retraction")) if shares else ()
    return Reach(
        list({owner(Stream(stream.journal, session).user_id() or session) for session in last}),
        sessions.c.id.in_(last),
        lambda other: other.id in last,
        (entries.c.seq <= case(last, value=sessions.c.id, else_=0))
        & or_(_SHOWN, sessions.c.id.in_(shares) & not_(entries.c.note)),
        shares,
        tuple(undo for undo in undos if is_undo(undo)),
    )


def of_past(stream: Stream, before_seq: int) -> Reach:
    """The turns and results of this session before a seq, and of its user's other sessions."""
    own, user = of_session(stream, before_seq - 1), stream.user_id()
    if user is not None:
        others, is_own = of_log(user), own.admits
        own = own._replace(
            owners=list({*own.owners, *others.owners}),
            sessions=or_(own.sessions, others.sessions),
            admits=lambda other: is_own(other) or others.admits(other),
            entries=or_(own.entries, not_(own.sessions) & others.entries),
        )
    return own._replace(entries=own.entries & not_(entries.c.note) & not_(entries.c.aside))


HitKind: TypeAlias = Literal["user", "reply", "call", "result", "failure", "note"]

_KINDS: dict[type[Event], HitKind] = {
    UserTurn: "user",
    Reply: "reply",
    ToolCall: "call",
    ToolResult: "result",
    Failure: "failure",
    Note: "note",
}
# A term that more texts have than this says little, and only the newest of them count.
_MOST_A_TERM = 20_000
_SHORTLIST = 1000
_MOST_RECALLED = 12
# Recall is unasked, so it leaves out what matches far worse than the best.
_RECALL_FLOOR = 0.3
_REPLY_WITHIN = 40
_WITH_SESSION = entries.join(sessions, sessions.c.number == entries.c.session)


class Hit(Struct, frozen=True):
    """A text that was found, and where. `matches` holds each matching word's (start, end) in it.

    Of a text over 1,000 characters, `text` is the best stretch, which `span` places.
    """

    session: str
    seq: int
    at: datetime
    kind: HitKind
    text: str
    matches: tuple[tuple[int, int], ...]
    span: tuple[int, int]
    score: float


class _Found(NamedTuple):
    score: float
    session: str
    seq: int


def search(
    log_or_chat: Log | Session, query: str, *, user: str | None = None, limit: int = 10
) -> list[Hit]:
    """Find turns, calls, results, failures and notes in a session, a `user`'s sessions or a log.

    `query` is plain text in which nothing is an operator.
    """
    return find(log_or_chat, query, user, limit)


def find(
    source: Log | Session,
    query: str,
    user: str | None,
    limit: int,
    progress: stored.Progress | None = None,
) -> list[Hit]:
    if not isinstance(query, str):
        raise InvalidInput(f"A query is a str, not {type(query).__name__}.")
    check_count("limit", limit)
    if user is not None:
        check_name("user", user)
    if isinstance(source, Session):
        journal = journal_of(source.log)
        within = of_session(Stream(journal, source.id, user))
    elif isinstance(source, Log):
        journal, within = journal_of(source), of_log(user)
    else:
        raise InvalidInput(f"search takes a log or a session, not {type(source).__name__}.")
    terms = query_terms(query) or query_terms(query, stop_words=True)
    ranked, rarity = _ranked(journal, within, query, terms, max(limit, _SHORTLIST), progress)
    return list(islice(_hits(journal, within, ranked, rarity), limit))


def recall(stream: Stream, question: str, before_seq: int) -> list[Hit]:
    """What was said before that bears on `question`. A user's turn brings its answer along."""
    journal, within = stream.journal, of_past(stream, before_seq)
    ranked, rarity = _ranked(journal, within, question, query_terms(question), _SHORTLIST)
    relevant = [found for found in ranked if found.score >= ranked[0].score * _RECALL_FLOOR]
    hits: dict[tuple[str, int], Hit] = {}
    said: set[str] = set()
    for hit in _hits(journal, within, relevant[: 10 * _MOST_RECALLED], rarity):
        if len(hits) >= _MOST_RECALLED:
            break
        if hit.text in said:
            continue
        said.add(hit.text)
        hits.setdefault((hit.session, hit.seq), hit)
        if hit.kind == "user" and (answer := _answer(stream, hit, within, before_seq)):
            hits.setdefault((answer.session, answer.seq), _hit(answer, hit.score, rarity))
    return list(hits.values())


def _ranked(
    journal: Journal,
    within: Reach,
    query: str,
    terms: list[str],
    size: int,
    progress: stored.Progress | None = None,
) -> tuple[list[_Found], dict[str, float]]:
    """The best `size` texts, and how much each term says."""
    period = named_period(query, datetime.now(UTC).date())

    def ask(connection: Connection) -> tuple[list[_Found], dict[str, float]]:
        totals = select(func.sum(sessions.c.texts), func.sum(sessions.c.length))
        texts, length = connection.execute(totals.where(within.sessions)).one()
        corpus = ranking.Corpus(int(texts or 0), int(length or 0))
        having = {term: _having(journal, connection, within, term) for term in terms}
        rarity = ranking.rarities(having, corpus)
        candidates, ids = _entries(connection, within, ranking.shortlist(having, rarity, size))
        ranked = ranking.rank(candidates, having, corpus, period)
        return [_Found(score, ids[entry.session], entry.seq) for score, entry in ranked], rarity

    return stored.query(journal, INDEX, ask, progress) if terms else ([], {})


def _having(journal: Journal, connection: Connection, within: Reach, term: str) -> list[int]:
    def keep(position: ColumnElement[int]) -> ColumnElement[bool]:
        # As a join, a planner could start from the entries, and walk through everyone's.
        entry = select(entries.c.position).select_from(_WITH_SESSION)
        allowed = entry.where(entries.c.position == position, within.sessions, within.entries)
        return allowed.scalar_subquery().is_not(None)

    index = journal.store.derived().text_index()
    found = (index.having(connection, term, owner, keep, _MOST_A_TERM) for owner in within.owners)
    return list(chain.from_iterable(found))


def _entries(
    connection: Connection, within: Reach, positions: list[int]
) -> tuple[list[ranking.Candidate], dict[int, str]]:
    """What ranking needs of these positions, and the ids of their sessions."""
    columns = select(
        sessions.c.id, entries.c.note, entries.c.call, *entries.c[ranking.Candidate._fields]
    )
    found, ids = [], {}
    for start in range(0, len(positions), _SHORTLIST):
        wanted = entries.c.position.in_(positions[start : start + _SHORTLIST])
        for session, note, call, *fields in connection.execute(
            columns.select_from(_WITH_SESSION).where(wanted)
        ):
            entry = ranking.Candidate(*fields)
            if note or not within.is_undone(session, entry.seq, call):
                found.append(entry)
                ids[entry.session] = session
    return found, ids


def _hits(
    journal: Journal, within: Reach, ranked: list[_Found], rarity: Mapping[str, float]
) -> Iterator[Hit]:
    for score, session, seq in ranked:
        stream = Stream(journal, session)
        record = stream.record(seq)
        if record and type(record.event) in _KINDS and within.admits(stream):
            yield _hit(record, score, rarity)


def _hit(record: Record, score: float, rarity: Mapping[str, float]) -> Hit:
    span = best_span(searchable_text(record.event), rarity)
    text = excerpt(record.event, span)
    marks: list[tuple[int, int]] = []
    for start, end, _ in sorted(matches(text, rarity)):
        if marks and start < marks[-1][1]:
            marks[-1] = marks[-1][0], max(end, marks[-1][1])
        else:
            marks.append((start, end))
    kind = _KINDS[type(record.event)]
    return Hit(
        record.session, record.seq, record.at, kind, text, tuple(marks), span, round(score, 3)
    )


def _answer(stream: Stream, turn: Hit, within: Reach, before_seq: int) -> Record | None:
    """The last reply in the run of a user's turn, unless it was taken back."""
    upto = turn.seq + _REPLY_WITHIN
    if turn.session == stream.id or turn.session in within.shares:
        upto = min(upto, before_seq - 1)
    else:
        stream = Stream(stream.journal, turn.session)
    following = stream.read(turn.seq, upto)
    run = list(takewhile(lambda record: not isinstance(record.event, UserTurn), following))
    said = [r for r in run if isinstance(r.event, Reply) and r.event.text.strip()]
    return next(reversed(stream.now().still_visible(said)), None)
