"""The step of the fold that counts a model call."""

import json
from operator import attrgetter
from typing import Any
from zlib import crc32

from msgspec import to_builtins

from kernel.events import Erased, Erasure, Record, Reply, Spent, Usage
from kernel.folds.history import mark_of
from kernel.folds.spending import THREAD, is_from_codex, spent_on
from kernel.journal.stream import Stream
from kernel.prices import requests

from ..stored import escape
from .copies import Sighting, Witness
from .state import Fold, Run, SessionState
from .tables import TOKENS

# Far above any real count, and low enough that a sum of them fits the database's integers.
_MOST_TOKENS = 2**36
_NOT_METERED = (None,) * (len(TOKENS) + 2)
# Microseconds. Codex stamps what it copies with the time of the copying.
_QUICKEST_ANSWER = 100_000
_counts = attrgetter(*TOKENS)


def meter(
    fold: Fold, state: SessionState, run: Run, record: Record, reply: Reply | None, at: int
) -> None:
    """Count the record's model call, if it has one, with the calls that its provider made."""
    if type(record.event) is Erased:
        spent = _erased(fold, record.session, record.seq)
        if spent is None and reply:
            # Nothing says what it used, which is not to say that it was free.
            spent = Spent(record.seq, "(erased)")
    else:
        spent = spent_on(record, lambda: _from_codex(fold, record.session))
    if spent is None:
        return
    if spent.duration is not None:
        run.model_time = (run.model_time or 0) + spent.duration
    usage, where = spent.usage, (at, record.position, run.session, run.run)
    parts = requests(spent.model, usage) if usage and usage.inner else [(spent.model, usage)]
    for part, (model, used) in enumerate(parts):
        name, took = escape(model) if model else None, None if part else spent.duration
        fold.changes.replies.append((*where, part, name, took, 0, *_columns(used)))
    if spent.response is not None:
        fold.changes.sightings.append(_sighting(state, record, spent, reply or Reply(""), at))


def checksum(text: object) -> int | None:
    return crc32(text.encode(errors="replace")) if text and isinstance(text, str) else None


def _columns(used: Usage | None) -> tuple[Any, ...]:
    if used is None:
        return _NOT_METERED
    counts = _counts(used)
    if min(counts) < 0 or max(counts) > _MOST_TOKENS:
        counts = tuple(min(max(count, 0), _MOST_TOKENS) for count in counts)
    adds_up = used.cached + used.cache_write <= used.input and used.reasoning <= used.output
    is_plain = adds_up and not (used.units or used.partial)
    whole = None if is_plain else json.dumps(to_builtins(used))
    return (*counts, used.tier and escape(used.tier), whole)


def _sighting(state: SessionState, record: Record, spent: Spent, reply: Reply, at: int) -> Sighting:
    witness: Witness | None = None if spent.duration is None else "timer"
    if spent.source == "capture":
        witness = "capture"
    elif spent.source == "codex":
        witness = "timer" if at - state.previous_at > _QUICKEST_ANSWER else "restamped"
    # A graph passes a reply on to agents that were asked something else.
    is_passed_on = mark_of(reply, "message") is not None
    asked = None if witness or is_passed_on else state.asked
    input, output, *_ = _columns(spent.usage)
    where = spent.response or 0, record.position, at, record.session
    said, thread = checksum(reply.text), checksum(mark_of(reply, THREAD))
    return Sighting(*where, witness, spent.duration, input, output, said, asked, thread)


def _from_codex(fold: Fold, session: str) -> bool:
    if session not in fold.codex:
        fold.codex[session] = is_from_codex(Stream(fold.journal, session).read)
    return fold.codex[session]


def _erased(fold: Fold, session: str, seq: int) -> Spent | None:
    if session not in fold.erased:
        events = (r.event for r in Stream(fold.journal, session).read(topic="erasure"))
        kept = (spent for event in events if type(event) is Erasure for spent in event.spent)
        fold.erased[session] = {spent.seq: spent for spent in kept}
    return fold.erased[session].get(seq)
