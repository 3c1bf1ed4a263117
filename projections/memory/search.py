"""Search: the past turns, calls, results, failures and notes that bear on a query, best first."""

from collections.abc import Callable, Iterator, Mapping
from datetime import UTC, datetime
from itertools import chain, islice, takewhile
from typing import Literal, NamedTuple, TypeAlias

from msgspec import Struct
from sqlalchemy import ColumnElement, Connection, case, func, select, true

from kernel import events as e
from kernel.errors import InvalidInput
from kernel.folds import hides_at, is_undo
from kernel.inputs import check_count, check_name
from kernel.journal import Journal, Stream, lineage
from kernel.log import Log, Session, journal_of
from kernel.store import END, Head

from .. import stored
from .index import INDEX, entries, owner, sessions
from .ranking import Candidate, Corpus, named_period, rank, rarities, shortlist
from .terms import best_span, excerpt, matches, query_terms, searchable_text

HitKind: TypeAlias = Literal["user", "reply", "call", "result", "failure", "note"]
# For each term of a query, how much it says.
_Rarity: TypeAlias = Mapping[str, float]

_KINDS: dict[type[e.Event], HitKind] = {
    e.UserTurn: "user",
    e.Reply: "reply",
    e.ToolCall: "call",
    e.ToolResult: "result",
    e.Failure: "failure",
    e.Note: "note",
}
# A term that more texts have than this says little, and only the newest of them count.
_MOST_A_TERM = 20_000
_SHORTLIST = 1000
_MOST_RECALLED = 12
# Nobody asked for what is recalled, so it must score at least this share of the best.
_RECALL_FLOOR = 0.3
# How many events after a user's turn its answer is looked for.
_REPLY_WITHIN = 40
_SHOWN = ~entries.c.hidden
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


def search(
    log_or_chat: Log | Session, query: str, *, user: str | None = None, limit: int = 10
) -> list[Hit]:
    """Find turns, calls, results, failures and notes in a session, a `user`'s sessions or a log.

    `query` is plain text in which nothing is an operator.
    """
    if not isinstance(query, str):
        raise InvalidInput(f"A query is a str, not {type(query).__name__}.")
    check_count("limit", limit)
    if user is not None:
        check_name("user", user)
    if isinstance(log_or_chat, Session):
        reach = _of_session(Stream(journal_of(log_or_chat.log), log_or_chat.id, user))
    elif isinstance(log_or_chat, Log):
        reach = _of_log(journal_of(log_or_chat), user)
    else:
        raise InvalidInput(f"search takes a log or a session, not {type(log_or_chat).__name__}.")
    terms = query_terms(query) or query_terms(query, stop_words=True)
    ranked, rarity = _ranked(reach, query, terms, max(limit, _SHORTLIST))
    return list(islice(_hits(reach, ranked, rarity), limit))


def recall(stream: Stream, question: str, before_seq: int) -> list[Hit]:
    """What was said before that bears on `question`. A user's turn brings its answer along."""
    reach = _of_past(stream, before_seq)
    ranked, rarity = _ranked(reach, question, query_terms(question), _SHORTLIST)
    relevant = [(score, text) for score, text in ranked if score >= ranked[0][0] * _RECALL_FLOOR]
    hits: dict[tuple[str, int], Hit] = {}
    said: set[str] = set()
    for hit in _hits(reach, relevant[: 10 * _MOST_RECALLED], rarity):
        if len(hits) >= _MOST_RECALLED:
            break
        if hit.text in said:
            continue
        said.add(hit.text)
        hits.setdefault((hit.session, hit.seq), hit)
        if hit.kind == "user" and (answer := _answer(stream, hit, reach, before_seq)):
            hits.setdefault((answer.session, answer.seq), _hit(answer, hit.score, rarity))
    return list(hits.values())


class _Reach(NamedTuple):
    """Which texts a search may see. This alone keeps one user from another's text.

    It looks at the terms of `owners` (None: anyone), in these `sessions` and `entries`. `admits`
    checks each hit's session against the log too, in case the index is wrong. In the sessions
    whose past a fork `shares`, only the fork's own `undos` hide a text.
    """

    journal: Journal
    owners: set[str | None]
    sessions: ColumnElement[bool]
    admits: Callable[[Stream], bool]
    entries: ColumnElement[bool] = _SHOWN
    shares: frozenset[str] = frozenset()
    undos: tuple[e.Retraction, ...] = ()

    def is_undone(self, session: str, seq: int, call: int | None) -> bool:
        return session in self.shares and any(hides_at(undo, seq, call) for undo in self.undos)


def _of_log(journal: Journal, user: str | None) -> _Reach:
    if user is None:
        return _Reach(journal, {None}, true(), lambda _: True)
    theirs = sessions.c.user_id == user
    return _Reach(journal, {owner(user)}, theirs, lambda stream: stream.user_id() == user)


def _of_session(stream: Stream, upto: int = END) -> _Reach:
    """The session through seq `upto`, with the past that it shares."""
    parts = lineage(stream.store, stream.head() or Head(stream.id), 0, END)
    last = {session: min(high, upto) for session, _, high in parts}
    shares = frozenset(last) - {stream.id}
    undos = (record.event for record in stream.read(topic="retraction")) if shares else ()
    is_early_enough = entries.c.seq <= case(last, value=sessions.c.id, else_=0)
    is_shared_turn = sessions.c.id.in_(shares) & ~entries.c.note
    return _Reach(
        stream.journal,
        {owner(Stream(stream.journal, session).user_id() or session) for session in last},
        sessions.c.id.in_(last),
        lambda other: other.id in last,
        is_early_enough & (_SHOWN | is_shared_turn),
        shares,
        tuple(undo for undo in undos if is_undo(undo)),
    )


def _of_past(stream: Stream, before_seq: int) -> _Reach:
    """The turns and results of this session before a seq, and of its user's other sessions."""
    reach = own = _of_session(stream, before_seq - 1)
    if (user := stream.user_id()) is not None:
        others = _of_log(stream.journal, user)
        reach = own._replace(
            owners=own.owners | others.owners,
            sessions=own.sessions | others.sessions,
            admits=lambda other: own.admits(other) or others.admits(other),
            entries=own.entries | (~own.sessions & others.entries),
        )
    return reach._replace(entries=reach.entries & ~entries.c.note & ~entries.c.aside)


def _ranked(
    reach: _Reach, query: str, terms: list[str], size: int
) -> tuple[list[tuple[float, Candidate]], _Rarity]:
    """The best `size` texts with their scores, and how much each term says."""

    def ask(connection: Connection) -> tuple[list[tuple[float, Candidate]], _Rarity]:
        totals = select(func.sum(sessions.c.texts), func.sum(sessions.c.length))
        texts, length = connection.execute(totals.where(reach.sessions)).one()
        corpus = Corpus(int(texts or 0), int(length or 0))
        having = {term: _having(connection, reach, term) for term in terms}
        rarity = rarities(having, corpus)
        candidates = list(_candidates(connection, reach, shortlist(having, rarity, size)))
        period = named_period(query, datetime.now(UTC).date())
        return rank(candidates, having, corpus, period), rarity

    return stored.query(reach.journal, INDEX, ask) if terms else ([], {})


def _having(connection: Connection, reach: _Reach, term: str) -> list[int]:
    """The positions of the texts within reach that have the term."""

    def keep(position: ColumnElement[int]) -> ColumnElement[bool]:
        # As a join, a planner could start from the entries, and walk through everyone's.
        entry = select(entries.c.position).select_from(_WITH_SESSION)
        allowed = entry.where(entries.c.position == position, reach.sessions, reach.entries)
        return allowed.scalar_subquery().is_not(None)

    index = reach.journal.store.derived().text_index()
    found = (index.having(connection, term, owner, keep, _MOST_A_TERM) for owner in reach.owners)
    return list(chain.from_iterable(found))


def _candidates(connection: Connection, reach: _Reach, positions: list[int]) -> Iterator[Candidate]:
    own = (sessions.c.id if name == "session" else entries.c[name] for name in Candidate._fields)
    rows = select(entries.c.note, entries.c.call, *own).select_from(_WITH_SESSION)
    for start in range(0, len(positions), _SHORTLIST):
        wanted = entries.c.position.in_(positions[start : start + _SHORTLIST])
        for note, call, *fields in connection.execute(rows.where(wanted)):
            text = Candidate(*fields)
            if note or not reach.is_undone(text.session, text.seq, call):
                yield text


def _hits(reach: _Reach, ranked: list[tuple[float, Candidate]], rarity: _Rarity) -> Iterator[Hit]:
    """Their texts are read from the log, so what is erased or damaged there is never shown."""
    for score, text in ranked:
        stream = Stream(reach.journal, text.session)
        record = stream.record(text.seq)
        if record and type(record.event) in _KINDS and reach.admits(stream):
            yield _hit(record, score, rarity)


def _hit(record: e.Record, score: float, rarity: _Rarity) -> Hit:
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


def _answer(stream: Stream, turn: Hit, reach: _Reach, before_seq: int) -> e.Record | None:
    """The last reply in the run of a user's turn, unless it was taken back."""
    upto = turn.seq + _REPLY_WITHIN
    if turn.session == stream.id or turn.session in reach.shares:
        upto = min(upto, before_seq - 1)
    else:
        stream = Stream(stream.journal, turn.session)
    following = stream.read(turn.seq, upto)
    run = list(takewhile(lambda record: not isinstance(record.event, e.UserTurn), following))
    said = [r for r in run if isinstance(r.event, e.Reply) and r.event.text.strip()]
    return next(reversed(stream.now().still_visible(said)), None)
