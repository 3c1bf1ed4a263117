"""A list as a table's rows come: of several sessions at once, or with the newest first."""

import math
import pickle
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import groupby
from operator import itemgetter
from unicodedata import normalize

from . import shapes, spellings
from .findings import Findings
from .spool import Spool
from .times import time_of
from .transcripts import Entry, Holder


def conversations(holder: Holder, findings: Findings) -> Iterator[tuple[str | None, Holder]]:
    """Each one oldest first, with the id that its rows give if the list holds several."""
    ids = filter(None, map(_session_of, holder.entries))
    first = next(ids, None)
    if all(id == first for id in ids):
        yield None, _oldest_first(holder, findings)
        return
    places: dict[str | None, int] = {}

    def placed() -> Iterator[tuple[float, float, Entry]]:
        session, unanswered = None, set[str | None]()
        for at, entry in enumerate(holder.entries):
            is_turn = shapes.speaker_of(entry.value) == "user"
            # Some programs name the session only on the user's rows.
            is_plainly_its_reply = not is_turn and unanswered <= {session}
            session = _session_of(entry) or (session if is_plainly_its_reply else None)
            (unanswered.add if is_turn else unanswered.discard)(session)
            yield places.setdefault(session, len(places)), at, entry
        if None in places:
            findings.warn("the rows that name no session were kept apart, in one of their own")

    for _, own in groupby(_sorted(placed()), itemgetter(0)):
        one = replace(holder, entries=Spool.of(entry for _, entry in own))
        yield _session_of(next(iter(one.entries))), _oldest_first(one, findings)


def _oldest_first(holder: Holder, findings: Findings) -> Holder:
    if not _is_newest_first(holder.entries):
        return holder
    findings.warn("the newest message came first, so the order was turned round")
    # Rows of the same time were turned round too, unless the oldest begin as an exchange does.
    timed = (entry for entry in holder.entries if _time_of(entry))
    for _, together in groupby(timed, _time_of):
        roles = [shapes.speaker_of(entry.value) for entry in together]
    direction = 1 if roles[0] in ("system", "user") and roles[-1] == "assistant" else -1

    def placed() -> Iterator[tuple[float, float, Entry]]:
        time = math.inf
        for at, entry in enumerate(holder.entries):
            own = _time_of(entry)
            time = own or time
            is_prompt = own is None and shapes.speaker_of(entry.value) == "system"
            yield -math.inf if is_prompt else time, at * direction, entry

    return replace(holder, entries=Spool.of(entry for _, entry in _sorted(placed())))


def _is_newest_first(entries: Iterable[Entry]) -> bool:
    """Whether time runs backwards throughout. A reply may still follow the turn that it answers."""
    newer = last = math.inf
    before, steps_back = None, 0
    for entry in entries:
        if (time := _time_of(entry)) is None:
            continue
        role = shapes.speaker_of(entry.value)
        if time < last:
            newer, last, steps_back = last, time, steps_back + 1
        if time == last:
            before = role
        elif not (before == "user" and role in ("assistant", "tool") and time <= newer):
            return False
    return steps_back > 1


def _sorted(keyed: Iterable[tuple[float, float, Entry]]) -> Iterator[tuple[float, Entry]]:
    """By both keys, in a private temporary database, since a list may be of any size."""
    with closing(sqlite3.connect("")) as table:
        table.execute("CREATE TABLE entries (major, minor, entry)")
        rows = ((major, minor, pickle.dumps(entry)) for major, minor, entry in keyed)
        table.executemany("INSERT INTO entries VALUES (?, ?, ?)", rows)
        for major, entry in table.execute("SELECT major, entry FROM entries ORDER BY major, minor"):
            yield major, pickle.loads(entry)


def _session_of(entry: Entry) -> str | None:
    id = shapes.id_in(shapes.layers(entry.value), shapes.SESSION_KEYS)
    return id and normalize("NFC", id.strip())


def _time_of(entry: Entry) -> float | None:
    given = (spellings.split_time(layer)[1] for layer in shapes.layers(entry.value))
    at = next(filter(None, map(time_of, given)), None)
    return at.timestamp() if at else None
