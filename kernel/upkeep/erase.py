"""Erasure: blank the rows and record it, a batch at a time, then remove every trace."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache

from msgspec import Struct
from sqlalchemy import Connection, column, inspect, select, table, text

from ..errors import ErasureIncomplete, LockTimeout, StorageError
from ..events import Erasure, Record, Spent
from ..folds.spending import METERED, is_from_codex, spent_on
from ..inputs import RESERVED, When
from ..journal.journal import EncodedEvent, Journal
from ..journal.stream import Stream
from ..polling import tries
from ..progress import stage
from ..runs.run import key_digest
from ..store import codec
from ..store.base import Store, own_rows, row_at
from ..store.chain import RELEASED, Row
from ..store.codec import records
from .plan import Place, Plan, Selection, selection
from .verify import RECOVERIES, ranges

_BACKUPS = "Backups and exports keep their copies."
# What one transaction takes at most, since agents wait for it.
_ROWS, _SESSIONS, _BYTES = 500, 100, 1 << 23
# Longer than a waiting writer sleeps between its tries.
_PAUSE = 0.005
_WAIT_FOR_ERASURE = 3600.0

# The search index is slow to rebuild, so it only loses the erased entries. Its tables are made in
# `projections/memory/index.py`, which mends its counts afterwards. Any other version is dropped.
SEARCH, SEARCH_VERSION = "search", 3
_DELETE_ENTRIES = """DELETE FROM search_entries WHERE seq BETWEEN :first AND :last
    AND session = (SELECT number FROM search_sessions WHERE id = :id)"""
# A session's row names its user, who is erased only together with all of its entries.
_DELETE_EMPTY_SESSIONS = """DELETE FROM search_sessions
    WHERE NOT EXISTS (SELECT 1 FROM search_entries WHERE session = number)"""


class ErasureReport(Struct, frozen=True):
    """What `Log.erase` removed or, in a dry run, would remove.

    `events` includes `summaries` and `notes`. `sessions` includes forks that share the events.
    `spared` counts the events of idle sessions that are still needed. `quoted` are events that
    stay and seem to repeat erased text. `remains` says where else that text may be.
    """

    events: int
    summaries: int
    notes: int
    sessions: list[str]
    spared: int
    quoted: list[Place]
    remains: list[str]
    dry_run: bool


class _Batch(Struct):
    """The rows at the first `places` of those waiting, and what their model calls had used."""

    places: int
    rows: dict[str, list[Row]]
    spent: dict[str, tuple[Spent, ...]]


def erase(journal: Journal, wanted: Selection, dry_run: bool = False) -> ErasureReport:
    """Cleans up even when nothing is left to blank, which finishes an interrupted erasure."""
    if dry_run:
        return _report(journal, Plan(journal, wanted), dry_run)
    with one_at_a_time(journal.store):
        carry_out(journal, plan := Plan(journal, wanted))
    return _report(journal, plan, dry_run)


def expire(journal: Journal, before: When, unfinished: bool = False) -> ErasureReport:
    """Erase sessions idle since `before`. With none, clean up only after an `unfinished` run."""
    with one_at_a_time(journal.store):
        plan = Plan(journal, selection(None, None, None, before))
        if plan.waiting or unfinished:
            carry_out(journal, plan)
    return _report(journal, plan, False)


@contextmanager
def one_at_a_time(store: Store) -> Iterator[None]:
    """Around an erasure. Each would stand in the way of another's clean-up."""
    for _ in tries(_WAIT_FOR_ERASURE, longest_pause=0.2):
        with store.mark(f"{RESERVED}erasure", 0) as ours:
            if ours:
                yield
                return
    raise LockTimeout(f"Another erasure of {store.name} has not ended. Erase again when it has.")


def carry_out(journal: Journal, plan: Plan) -> None:
    done = 0
    with stage("Erasing") as advance:
        while True:
            # First with no lock held, so that as a rule nothing is read while agents wait.
            plan.catch_up()
            batch = _next_batch(journal, plan)
            with journal.store.exclusive(None, sync=True):
                if plan.catch_up():
                    batch = _next_batch(journal, plan)
                touched = _record(journal, plan, batch)
            plan.touched.update(touched)
            journal.cache.clear()
            for session in filter(journal.unmasked.__contains__, touched):
                Stream(journal, session).now()  # Forgets the real arguments of the erased calls.
            advance(done := done + batch.places, done + len(plan.waiting))
            if not (plan.waiting or plan.released):
                break
            time.sleep(_PAUSE)
    _clean_up(journal)


def _next_batch(journal: Journal, plan: Plan) -> _Batch:
    store, rows, places, size = journal.store, defaultdict[str, list[Row]](list), 0, 0
    for session, seq in plan.waiting:
        if places >= _ROWS or len(rows) >= _SESSIONS or size >= _BYTES:
            break
        places += 1
        # A session that has come back into use is no longer in the plan.
        if seq in plan.erased[session] and (row := row_at(store, session, seq)) and row.body:
            rows[session].append(row)
            size += len(row.body)
    return _Batch(places, rows, {id: _spent(Stream(journal, id), own) for id, own in rows.items()})


def _record(journal: Journal, plan: Plan, batch: _Batch) -> list[str]:
    """Blank the rows, and say so in every session that had them. Gives those sessions."""
    store, rows, spent = journal.store, batch.rows, batch.spent
    for _ in range(batch.places):
        plan.waiting.popleft()
    # Users go last, since it is by them that an erasure which was cut short finds its sessions.
    count = 0 if plan.waiting else min(_SESSIONS, len(plan.released))
    released = {plan.released.pop() for _ in range(count)}
    gone = plan.seen_from({id: [row.seq for row in own] for id, own in rows.items()})
    heads = sorted(store.heads([*{*gone, *released}]), key=lambda head: head.id)
    if heads:
        store.blank([row for own in rows.values() for row in own])
    for head in heads:
        if head.id in released:
            store.set_user(head, RELEASED)
        # By these, a retry of an erased append is refused and not done again.
        digests = [key_digest(head.id, row.key) for row in rows.get(head.id, ()) if row.key]
        # Not through the policy: no limit on size may stop an erasure.
        event = Erasure(ranges(gone.get(head.id, ())), tuple(digests), spent.get(head.id, ()))
        Stream(journal, head.id).append(EncodedEvent(event, codec.dump(event)), head=head)
    return [head.id for head in heads]


def _spent(stream: Stream, rows: list[Row]) -> tuple[Spent, ...]:
    """What the model calls among these rows used, which outlasts their content."""
    from_codex = cache(lambda: is_from_codex(stream.read))
    calls = filter(None, (stream.record(row.seq) for row in rows if row.tag in METERED))
    return tuple(filter(None, (spent_on(record, from_codex) for record in calls)))


def _clean_up(journal: Journal) -> None:
    try:
        clear_traces(journal.store, journal.store)
    except (StorageError, OSError) as error:
        raise ErasureIncomplete(
            f"The events are erased from the log, but traces may remain on the disk. {error} "
            "Then run the same erasure again to finish."
        ) from error


def _report(journal: Journal, plan: Plan, dry_run: bool) -> ErasureReport:
    tags = Counter(tag for seqs in plan.erased.values() for tag in seqs.values())
    remains = [_BACKUPS, *journal.store.beyond_reach()]
    head = plan.heads.get(plan.wanted.session or "")
    if head and head.parent and plan.wanted.seq is None:
        remains.append(
            f'Events 1 to {head.base} belong to session "{head.parent}", from which this one '
            "was forked. Erase that session too if they must go."
        )
    return ErasureReport(
        events=tags.total(),
        summaries=tags["summary"],
        notes=tags["note"],
        sessions=sorted({*plan.seen_from(plan.erased), *plan.released, *plan.touched}),
        spared=plan.spared,
        quoted=plan.quoted,
        remains=remains,
        dry_run=dry_run,
    )


def clear_traces(store: Store, source: Store) -> None:
    """Once its rows are blanked, leave `store` no trace of any erasure that `source` records.

    `source` is the store itself, or the one that it is a copy of.
    """
    with stage("Clearing the traces"):
        clear_derived(store, source)
        store.scrub()


def clear_derived(store: Store, source: Store) -> None:
    """Drop all but the search index. It waits for a catch-up that read the rows before."""
    derived = store.derived()
    # Whatever stands in the way, such as damage or a full disk, dropping everything is safe.
    with suppress(StorageError), derived.writing() as connection:
        erasures = records(source.read_topic("erasure", None))
        if _has_index(store, connection) and all(type(r.event) is Erasure for r in erasures):
            remove_entries(store, connection, erasures)
            connection.execute(text(f"DELETE FROM checkpoints WHERE name <> '{SEARCH}'"))
            derived.keep_only(connection, ("search_", "checkpoints"))
            return
    derived.drop()


def remove_entries(store: Store, connection: Connection, erasures: Sequence[Record]) -> None:
    """Delete from the search index whatever it still has of the events that these erased."""
    spans = [
        {"id": record.session, "first": first, "last": last}
        for record in erasures
        if isinstance(record.event, Erasure)
        for first, last in record.event.ranges
        # Anyone can append an `Erasure`. It counts only if the events have lost their salts.
        if 0 < first <= last < record.seq and not store.salts(record.session, first - 1, last)
    ]
    if spans and connection.execute(text(_DELETE_ENTRIES), spans).rowcount:
        connection.execute(text(_DELETE_EMPTY_SESSIONS))
        entries = table("search_entries", column("position"))
        store.derived().text_index().retain(connection, select(entries))


def _has_index(store: Store, connection: Connection) -> bool:
    """An index from before a restore or a recovery does not count: its events may be gone."""
    ours = text(f"SELECT * FROM checkpoints WHERE name = '{SEARCH}' AND version = {SEARCH_VERSION}")
    found = inspect(connection).has_table("checkpoints") and connection.execute(ours).first()
    if not found or found.fingerprint != store.fingerprint(found.position):
        return False
    return all(position <= found.begun for position, _ in own_rows(store, RECOVERIES))
