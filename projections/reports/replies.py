"""A row for each model call, and which of them are copies of a response that counts elsewhere.

A resumed session, a fork, a parent agent and a second import all hold responses again. An equal id
alone proves nothing, since some servers give every response the same one. So the replies that share
an id are weighed together, whenever one is added, and the order of their coming does not matter.
"""

import json
from collections import defaultdict
from functools import cache
from operator import attrgetter
from typing import Any
from zlib import crc32

from msgspec import to_builtins
from sqlalchemy import Connection, bindparam, func, select

from kernel.events import Erased, Erasure, Record, Reply, Spent, Usage
from kernel.folds import THREAD, is_from_codex, mark_of, spent_on
from kernel.journal import Journal, Stream
from kernel.prices import COUNTS, requests

from ..stored import escape, insert_rows
from . import tables
from .tables import Run, Sighting, Tally, Witness

# Far above any real count, and low enough that a sum of them fits the database's integers.
_MOST_TOKENS = 2**36
# Microseconds. Codex stamps what it copies with the time of the copying.
_QUICKEST_ANSWER = 100_000
# No response has more copies. Later replies with its id are a mock's, and all count.
_MOST_COPIES = 500
_KEYS_A_QUERY = 500
_counts = attrgetter(*COUNTS)


class Meter:
    """Counts the model calls of one batch."""

    def __init__(self, journal: Journal) -> None:
        self._rows: list[tuple[Any, ...]] = []
        self._sightings: list[Sighting] = []
        self._is_from_codex = cache(lambda id: is_from_codex(Stream(journal, id).read))
        self._erased_calls = cache(lambda id: _erased_calls(Stream(journal, id)))

    def add(self, record: Record, at: int, tally: Tally, run: Run, reply: Reply | None) -> None:
        """Count the record's model call, if it has one, with the calls that its provider made."""
        if type(record.event) is Erased:
            spent = self._erased_calls(record.session).get(record.seq)
            if spent is None and reply:
                # Nothing says what it used, which is not to say that it was free.
                spent = Spent(record.seq, "(erased)")
        else:
            spent = spent_on(record, lambda: self._is_from_codex(record.session))
        if spent is None:
            return
        if spent.duration is not None:
            run.model_time = (run.model_time or 0) + spent.duration
        usage, place = spent.usage, (at, record.position, run.session, run.run, record.seq)
        parts = requests(spent.model, usage) if usage and usage.inner else [(spent.model, usage)]
        for part, (model, used) in enumerate(parts):
            name, took = escape(model) if model else None, None if part else spent.duration
            self._rows.append((*place, part, name, took, 0, *_columns(used)))
        if spent.response is not None:
            self._sightings.append(_sighting(record, at, tally, spent, reply or Reply("")))

    def save(self, connection: Connection) -> None:
        """Store the rows, and set `copy` on the replies of each response that they bear on."""
        insert_rows(connection, tables.replies, self._rows)
        tables.insert(connection, tables.sightings, self._sightings)
        c, keys = tables.sightings.c, list({one.response for one in self._sightings})
        shared = select(c.response).where(c.response.in_(bindparam("keys", expanding=True)))
        shared = shared.group_by(c.response).having(func.count() > 1)
        theirs = select(tables.sightings).where(c.response == bindparam("key"))
        theirs = theirs.order_by(c.position).limit(_MOST_COPIES)
        marks = []
        for start in range(0, len(keys), _KEYS_A_QUERY):
            some = keys[start : start + _KEYS_A_QUERY]
            for key in connection.scalars(shared, {"keys": some}).all():
                seen = [Sighting(*row) for row in connection.execute(theirs, {"key": key})]
                copies = _copies(seen)
                marks += [(one.at, one.position, int(one.position in copies)) for one in seen]
        tables.amend(connection, tables.replies.c.copy, marks)


def checksum(text: object) -> int | None:
    return crc32(text.encode(errors="replace")) if text and isinstance(text, str) else None


def _erased_calls(stream: Stream) -> dict[int, Spent]:
    events = (record.event for record in stream.read(topic="erasure"))
    return {spent.seq: spent for event in events if type(event) is Erasure for spent in event.spent}


def _columns(used: Usage | None) -> tuple[Any, ...]:
    """Those from `input` on. The driver is much quicker to bind an empty text than a None."""
    if used is None:
        return *[None] * len(COUNTS), "", ""
    counts = _counts(used)
    if min(counts) < 0 or max(counts) > _MOST_TOKENS:
        counts = tuple(min(max(count, 0), _MOST_TOKENS) for count in counts)
    adds_up = used.cached + used.cache_write <= used.input and used.reasoning <= used.output
    is_plain = adds_up and not (used.units or used.partial)
    whole = "" if is_plain else json.dumps(to_builtins(used))
    return (*counts, escape(used.tier) if used.tier else "", whole)


def _sighting(record: Record, at: int, tally: Tally, spent: Spent, reply: Reply) -> Sighting:
    witness: Witness | None = None if spent.duration is None else "timer"
    if spent.source == "capture":
        witness = "capture"
    elif spent.source == "codex":
        witness = "timer" if at - tally.previous_at > _QUICKEST_ANSWER else "restamped"
    # A graph passes a reply on to agents that were asked something else.
    is_passed_on = mark_of(reply, "message") is not None
    asked = None if witness or is_passed_on else tally.asked
    input, output = _columns(spent.usage)[:2]
    where = spent.response or 0, record.position, at, record.session
    said, thread = checksum(reply.text), checksum(mark_of(reply, THREAD))
    return Sighting(*where, witness, spent.duration, input, output, said, asked, thread)


def _copies(seen: list[Sighting]) -> set[int]:
    """The positions of those that do not count. The fullest counts, and then the earliest."""
    wholes: list[Sighting] = []
    latest: dict[str, Sighting] = {}
    positions = {one.position: [one.position] for one in seen}
    for one in seen:
        # A reply that was imported half written is followed by its rest, which has no input.
        if one.input == 0 and (begun := latest.get(one.session)) and begun.input:
            begun.output, begun.said = (begun.output or 0) + (one.output or 0), None
            positions[begun.position].append(one.position)
        else:
            wholes.append(one)
            latest[one.session] = one
    wholes.sort(key=lambda one: (-(one.output or 0), one.at, one.position))
    copies = (one for same in _responses(wholes) for one in same[1:])
    return {position for one in copies for position in positions[one.position]}


def _responses(seen: list[Sighting]) -> list[list[Sighting]]:
    if any(one.witness == "restamped" for one in seen):
        return _grouped(seen)
    if all(_may_be_same(one, other) for at, one in enumerate(seen) for other in seen[:at]):
        return [seen]
    # The id was given to several responses, so a copy must have its original's time too.
    by_time = defaultdict[int, list[Sighting]](list)
    for one in seen:
        by_time[one.at].append(one)
    return [same for at_once in by_time.values() for same in _grouped(at_once)]


def _grouped(seen: list[Sighting]) -> list[list[Sighting]]:
    groups: list[list[Sighting]] = []
    for one in seen:
        fitting = (same for same in groups if all(_may_be_same(one, other) for other in same))
        if same := next(fitting, None):
            same.append(one)
        else:
            groups.append([one])
    return groups


def _may_be_same(a: Sighting, b: Sighting) -> bool:
    def agree(*names: str) -> bool:
        return all(len({getattr(a, name), getattr(b, name)} - {None}) < 2 for name in names)

    if a.session == b.session and (a.witness == "capture") == (b.witness == "capture"):
        return False
    if not agree("input", "said", "thread"):
        return False
    if (a.at, a.duration) == (b.at, b.duration):
        # One of them may have been written before the response had ended.
        return agree("output") or None in (a.said, b.said) or agree("asked")
    are_two_calls = a.witness == b.witness and a.witness in ("capture", "timer")
    return not are_two_calls and agree("output", "asked")
