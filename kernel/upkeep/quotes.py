"""Finding events that outlive an erasure and seem to repeat its text. A hint, not a proof."""

import re
from collections.abc import Iterator
from functools import cache

import msgspec

from ..events import Event, Record, Reply, ToolResult
from ..folds.notes import MEMORY_TOOLS
from ..journal.journal import Journal
from ..journal.pages import lineage, log_records
from ..journal.stream import Stream
from .results import Place
from .selecting import Targets

# Latin runs apart from others, so that a number is found under a Korean particle.
_WORD = re.compile(r"[a-z0-9]+(?:[@._-][a-z0-9]+)*|[^\W\x00-\x7f]+")
_CONTENT = ("text", "reasoning", "arguments", "output", "error", "data", "tags", "comment")
_PHRASE = 3


def quoting(journal: Journal, targets: Targets) -> list[Place]:
    """Among the events of the sessions touched, and those that memory brought an erased one to."""
    store = journal.store

    @cache
    def marks_of(owner: str) -> set[str]:
        seqs = targets.asked[owner]
        records = Stream(journal, owner).read(min(seqs) - 1, max(seqs))
        texts = (text for r in records if r.seq in seqs for text in _texts(r.event, _CONTENT))
        return {mark for text in texts for mark in _marks(text, whole=True)}

    @cache
    def owners(session: str) -> list[str]:
        head = targets.heads[session]
        return [owner for owner, *_ in lineage(store, head, 0, head.seq) if owner in targets.asked]

    def sources(record: Record) -> Iterator[str]:
        if targets.touched.get(record.session):
            yield from owners(record.session)
        if isinstance(record.event, ToolResult) and record.event.name in MEMORY_TOOLS:
            yield from targets.asked
        if isinstance(record.event, Reply) and (receipt := record.event.receipt):
            shown = [(owner, seq) for owner, seqs in receipt.notes for seq in seqs]
            shown += [hit[:2] for hit in receipt.recalled]
            yield from (owner for owner, seq in shown if seq in targets.asked.get(owner, ()))

    # From each session's start: the call that wrote a note holds its text, and comes before it.
    firsts = (store.rows_of(id, 0, max(seqs), 1) for id, seqs in targets.asked.items())
    start = min((position - 1 for rows in firsts for position, _ in rows), default=None)
    found = []
    for record in () if start is None else log_records(store, start):
        if record.seq not in targets.erased.get(record.session, ()) and (
            seen := {*sources(record)}
        ):
            texts = _texts(record.event, (*_CONTENT, "traceback", "wire"))
            marks = {mark for text in texts for mark in _marks(text, whole=False)}
            if marks and any(not marks.isdisjoint(marks_of(owner)) for owner in seen):
                found.append(Place(record.session, record.seq))
    return found


def _texts(event: Event, fields: tuple[str, ...]) -> Iterator[str]:
    values = [msgspec.to_builtins(getattr(event, name, None)) for name in fields]
    while values:
        value = values.pop()
        if isinstance(value, dict | list | tuple):
            values += value.values() if isinstance(value, dict) else value
        elif value is not None:
            yield str(value)


def _marks(text: str, whole: bool) -> Iterator[str]:
    """What gives a text away: its phrases and unusual words, or all of it if it is short.

    Without `whole`, everything in it that could be such a mark of another text.
    """
    words = _WORD.findall(text.casefold())
    for length in [min(_PHRASE, len(words))] if whole else range(1, _PHRASE + 1):
        phrases = (" ".join(words[at : at + length]) for at in range(len(words) - length + 1))
        yield from (phrase for phrase in phrases if len(phrase.encode()) >= 4)
    yield from (w for w in words if len(w.encode()) >= (8 if w.isalpha() else 4))
