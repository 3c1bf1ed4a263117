"""Finding events that outlive an erasure and seem to repeat its text. A hint, not a proof."""

import re
import struct
from collections.abc import Iterator
from functools import cache

import msgspec

from ..events import Event, Late, Record, Reply, ToolResult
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
_STRETCH = re.compile(r".{1,65536}[\w@.-]{0,65536}", re.DOTALL)
_PACK = struct.Struct("q").pack


def quoting(journal: Journal, targets: Targets) -> list[Place]:
    """It looks in the sessions touched, and wherever a note or a recall showed an erased event."""
    store = journal.store

    @cache
    def marks_of(*owners: str) -> _Marks:
        return _Marks([text for owner in owners for text in erased_texts(owner)])

    def erased_texts(owner: str) -> Iterator[str]:
        seqs = targets.asked[owner]
        records = Stream(journal, owner).read(min(seqs) - 1, max(seqs))
        return (text for r in records if r.seq in seqs for text in _texts(r.event, _CONTENT))

    @cache
    def owners(session: str) -> list[str]:
        head = targets.heads[session]
        return [owner for owner, *_ in lineage(store, head, 0, head.seq) if owner in targets.asked]

    def sources(record: Record) -> Iterator[_Marks]:
        if targets.touched.get(record.session):
            yield from map(marks_of, owners(record.session))
        if isinstance(record.event, ToolResult) and record.event.name in MEMORY_TOOLS:
            yield marks_of(*targets.asked)
        if isinstance(record.event, Reply) and (receipt := record.event.receipt):
            shown = [(owner, seq) for owner, seqs in receipt.notes for seq in seqs]
            shown += [hit[:2] for hit in receipt.recalled]
            yield from (marks_of(id) for id, seq in shown if seq in targets.asked.get(id, ()))

    # From each session's start: the call that wrote a note holds its text, and comes before it.
    firsts = (store.rows_of(id, 0, max(seqs), 1) for id, seqs in targets.asked.items())
    start = min((position - 1 for rows in firsts for position, _ in rows), default=None)
    found = []
    for record in () if start is None else log_records(store, start):
        if record.seq not in targets.erased.get(record.session, ()) and (
            seen := {*sources(record)}
        ):
            texts = _texts(record.event, (*_CONTENT, "traceback", "wire"))
            if any(marks.are_in(text) for text in texts for marks in seen):
                found.append(Place(record.session, record.seq))
    return found


def _texts(event: Event, fields: tuple[str, ...]) -> Iterator[str]:
    parts = (event.reply, *event.calls, event.failure) if isinstance(event, Late) else (event,)
    values = [msgspec.to_builtins(getattr(part, name, None)) for part in parts for name in fields]
    while values:
        value = values.pop()
        if isinstance(value, dict | list | tuple):
            values += value.values() if isinstance(value, dict) else value
        elif value is not None:
            yield str(value)


class _Marks:
    """The phrases by which some texts are known. A set would take 50 times the texts' room.

    So each phrase is kept as the 8 bytes of its hash, in one of many short strings of bytes.
    """

    def __init__(self, texts: list[str]) -> None:
        self._buckets = [bytearray() for _ in range(1 + sum(map(len, texts)) // 256)]
        for bucket, code in self._places(mark for text in texts for mark in _marks(text)):
            if code not in bucket:
                bucket += code

    def are_in(self, text: str) -> bool:
        phrases = (
            phrase
            for words in _stretches(text)
            for length in range(1, _PHRASE + 1)
            for phrase in _phrases(words, length)
        )
        return any(code in bucket for bucket, code in self._places(phrases))

    def _places(self, phrases: Iterator[str]) -> Iterator[tuple[bytearray, bytes]]:
        buckets = self._buckets
        return ((buckets[code % len(buckets)], _PACK(code)) for code in map(hash, phrases))


def _marks(text: str) -> Iterator[str]:
    """A text's phrases and unusual words, or all of it if it is short."""
    for words in _stretches(text):
        phrases = _phrases(words, min(_PHRASE, len(words)))
        yield from (phrase for phrase in phrases if len(phrase.encode()) >= 4)
        yield from (w for w in words if len(w.encode()) >= (8 if w.isalpha() else 4))


def _stretches(text: str) -> Iterator[list[str]]:
    """A text's words, some thousands at a time. They overlap, so that no phrase is cut."""
    words: list[str] = []
    for stretch in _STRETCH.finditer(text):
        words = words[-_PHRASE:] + _WORD.findall(stretch[0].casefold())
        yield words


def _phrases(words: list[str], length: int) -> Iterator[str]:
    return map(" ".join, zip(*(words[start:] for start in range(length)), strict=False))
