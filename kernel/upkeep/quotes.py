"""Finding events that repeat erased text: our own copies, which go too, and likely quotes."""

import re
import struct
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from itertools import chain

import msgspec

from .. import events as e
from ..events import Event, Record, call_of, tag_of
from ..journal.journal import Journal
from ..journal.pages import lineage, log_records
from ..journal.stream import Stream
from ..redaction.masking import mask
from ..runs.notes import MEMORY_TOOLS
from ..store.chain import END, Head

# Latin runs apart from others, so that a number is found under a Korean particle.
_WORD = re.compile(r"[a-z0-9]+(?:[@._-][a-z0-9]+)*|[^\W\x00-\x7f]+")
_CONTENT = ("text", "reasoning", "arguments", "output", "error", "data", "tags", "comment")
_REMEMBERED = (e.UserTurn, e.Reply, e.ToolResult, e.Note)
_WRITES_A_NOTE = "append_memory"
_SHOW_MEMORY = set(MEMORY_TOOLS) - {_WRITES_A_NOTE}
# The words in a row that suggest a quote, and those that show a copy.
_PHRASE, _PASSAGE = 3, 8
# A made-up word that stands for the end of a line.
_END = "0end0"
_STRETCH = re.compile(r".{1,65536}[\w@.-]{0,65536}", re.DOTALL)
_PACK = struct.Struct("q").pack


class Echoes:
    """Compares events that stay with those `asked` to go: seqs, by the session that owns them."""

    def __init__(
        self, journal: Journal, heads: Mapping[str, Head], asked: dict[str, set[int]]
    ) -> None:
        self.asked = asked
        self._journal, self._store, self._heads = journal, journal.store, heads
        self._known: dict[object, _Phrases] = {}
        self._known_owners: dict[str, list[str]] = {}
        # The sessions that lose events, and the project's notes that go, which any user may see.
        self._by_user: dict[str | None, list[str]] = defaultdict(list)
        for id in asked:
            self._by_user[heads[id].user].append(id)
        shared = journal.topic("notes:project")
        self._project = [r for r in shared if self._goes(r) and isinstance(r.event, e.Note)]

    def candidates(self, upto: int) -> Iterator[Record]:
        """The records that stay and may repeat one that goes, through a position."""
        # From each session's start: the call that wrote a note holds its text, and comes before it.
        firsts = (self._store.rows_of(id, 0, max(seqs), 1) for id, seqs in self.asked.items())
        start = min((position - 1 for rows in firsts for position, _ in rows), default=upto)
        for record in log_records(self._store, start, upto):
            # Tools and recalled text can bring erased words into any session.
            is_tool = type(record.event) in (e.ToolCall, e.ToolResult)
            may_repeat = is_tool or _receipt(record) or self._owners(record.session)
            if may_repeat and not self._goes(record):
                yield record

    def is_copy(self, record: Record) -> bool:
        """Whether it holds erased text that we put there, or that a note was made of."""
        event = record.event
        if not _is_of_memory(event):
            return self.may_be_copy(record)
        user = self._head(record.session).user
        kinds = (e.Note,) if isinstance(event, e.ToolCall) else _REMEMBERED
        if (key := (kinds, user)) not in self._known:
            records = chain(self._project, *map(self._records, self._by_user.get(user, ())))
            said = (r.event for r in records if isinstance(r.event, kinds))
            texts = [form for one in said for text in _shown(one) for form in {text, mask(text)}]
            self._known[key] = _Phrases(texts, _passages)
        lines = (line for text in _shown(event) for line in (text, *text.splitlines()))
        return any(self._known[key].are_in(f"{line} {_END}") for line in lines)

    def may_be_copy(self, record: Record) -> bool:
        """`is_copy` for a record that came during the erasure, with no text left to compare."""
        event = record.event
        if not isinstance(event, e.ToolResult):
            return False
        if event.repeats:
            return self._loses_result(event.repeats)
        reaches_it = self._project or self._head(record.session).user in self._by_user
        return _is_of_memory(event) and bool(reaches_it)

    def quotes(self, record: Record) -> bool:
        """A hint, not a proof. It looks in the sessions touched, and at replies shown the text."""
        owners = set(self._owners(record.session))
        if receipt := _receipt(record):
            shown = [(owner, seq) for owner, seqs in receipt.notes for seq in seqs]
            shown += [hit[:2] for hit in receipt.recalled]
            owners.update(id for id, seq in shown if seq in self.asked.get(id, ()))
        texts = list(_texts(record.event, (*_CONTENT, "traceback", "wire"))) if owners else []
        return any(self._phrases_of(owner).are_in(text) for text in texts for owner in owners)

    def _phrases_of(self, owner: str) -> "_Phrases":
        if owner not in self._known:
            texts = [text for r in self._records(owner) for text in _texts(r.event, _CONTENT)]
            self._known[owner] = _Phrases(texts, _telling)
        return self._known[owner]

    def _loses_result(self, call: e.CallRef) -> bool:
        if not self._owners(call.session):
            return False
        since = Stream(self._journal, call.session).read(call.seq)
        results = (r for r in since if tag_of(r.event) == "tool_result")
        return any(self._goes(r) for r in results if call_of(r.event) == call.seq)

    def _owners(self, session: str) -> list[str]:
        """The sessions that own erased rows of this one's history."""
        if session not in self._known_owners:
            head = self._head(session)
            parts = lineage(self._store, head, 0, head.seq)
            self._known_owners[session] = [
                id for id, _, upto in parts if min(self.asked.get(id, [END])) <= upto
            ]
        return self._known_owners[session]

    def _head(self, session: str) -> Head:
        return self._heads.get(session) or Head(session)

    def _records(self, owner: str) -> Iterator[Record]:
        seqs = self.asked[owner]
        return filter(self._goes, Stream(self._journal, owner).read(min(seqs) - 1, max(seqs)))

    def _goes(self, record: Record) -> bool:
        return record.seq in self.asked.get(record.session, ())


def _receipt(record: Record) -> e.Receipt | None:
    return record.event.receipt if isinstance(record.event, e.Reply) else None


def _is_of_memory(event: Event) -> bool:
    if isinstance(event, e.ToolCall):
        return event.name == _WRITES_A_NOTE
    return isinstance(event, e.ToolResult) and event.name in _SHOW_MEMORY


def _shown(event: Event) -> list[str]:
    """The text that the memory tools would show of an event, or have been given."""
    if isinstance(event, e.ToolResult) and not isinstance(event.output, str):
        return [event.text]
    return list(_texts(event, ("text", "output", "arguments")))


def _texts(event: Event, fields: tuple[str, ...]) -> Iterator[str]:
    parts = (event.reply, *event.calls, event.failure) if isinstance(event, e.Late) else (event,)
    values = [msgspec.to_builtins(getattr(part, name, None)) for part in parts for name in fields]
    while values:
        value = values.pop()
        if isinstance(value, dict | list | tuple):
            values += value.values() if isinstance(value, dict) else value
        elif value is not None:
            yield str(value)


class _Phrases:
    """The phrases by which some texts are known. A set would take 50 times the texts' room.

    So each phrase is kept as the 8 bytes of its hash, in one of many short strings of bytes.
    """

    def __init__(self, texts: list[str], pick: Callable[[str], Iterator[str]]) -> None:
        self._lengths: set[int] = set()
        self._buckets = [bytearray() for _ in range(1 + sum(map(len, texts)) // 256)]
        for phrase in chain.from_iterable(map(pick, texts)):
            self._lengths.add(phrase.count(" ") + 1)
            bucket, code = self._place(phrase)
            if code not in bucket:
                bucket += code

    def are_in(self, text: str) -> bool:
        phrases = (
            phrase
            for words in _stretches(text)
            for length in self._lengths
            for phrase in _phrases(words, length)
        )
        return any(code in bucket for bucket, code in map(self._place, phrases))

    def _place(self, phrase: str) -> tuple[bytearray, bytes]:
        code = hash(phrase)
        return self._buckets[code % len(self._buckets)], _PACK(code)


def _telling(text: str) -> Iterator[str]:
    """A text's phrases and unusual words, or all of it if it is short."""
    for words in _stretches(text):
        phrases = _phrases(words, min(_PHRASE, len(words)))
        yield from (phrase for phrase in phrases if len(phrase.encode()) >= 4)
        yield from (w for w in words if len(w.encode()) >= (8 if w.isalpha() else 4))


def _passages(text: str) -> Iterator[str]:
    """All of a short text. Of a long one, every stretch that an excerpt would have."""
    for words in _stretches(text):
        # A word or two turn up in anything, so they count only where they end a line.
        words = [*words, _END] if 0 < len(words) < _PHRASE else words
        yield from _phrases(words, min(_PASSAGE, len(words)))


def _stretches(text: str) -> Iterator[list[str]]:
    """A text's words, some thousands at a time. They overlap, so that no phrase is cut."""
    words: list[str] = []
    for stretch in _STRETCH.finditer(text):
        words = words[-_PASSAGE:] + _WORD.findall(stretch[0].casefold())
        yield words


def _phrases(words: list[str], length: int) -> Iterator[str]:
    return map(" ".join, zip(*(words[start:] for start in range(length)), strict=False))
