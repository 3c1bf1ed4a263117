"""What a session holds, as hashes, so that a request is matched without reading it again."""

import threading
from bisect import bisect_left
from collections import defaultdict
from typing import Any

from msgspec import Struct

from .. import events as e
from ..events import Item, Record, tag_of
from ..folds.history import is_history, is_undo, visible
from ..folds.requests import SENT, as_sent, items_after
from ..journal.stream import Stream
from ..journal.view import View
from ..store.codec import dump

_BYTES_PER_EVENT = 250


def identity(event: Any) -> int:
    """The same for an event and for the message in which a program sends it back."""
    if isinstance(event, e.ToolCall):
        return hash(dump([event.name, event.arguments]))
    return hash((type(event), event.text.strip(), () if event.text else event.media))


def content(event: Any) -> int:
    """The same for two events that differ only in their ids and in their provider's form."""
    if isinstance(event, e.ToolCall):
        return identity(event)
    return hash((type(event), event.text, getattr(event, "media", getattr(event, "inline", 0))))


def exact(event: Any) -> int:
    return hash(dump(as_sent(event)))


class LastRequest(Struct):
    """The last request: a hash of each message, and the items that stood for them.

    `stops` gives, at some counts of messages, the count of items so far. Parsing can resume there.
    """

    messages: list[int] = []
    items: list[Item] = []
    stops: dict[int, int] = {}


class SessionIndex:
    """Seqs and hashes only, so it holds no erased text. Hold `lock` in and after `catch_up`."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._clear()

    def _clear(self) -> None:
        self.seq = 0
        self.by_tag: dict[str, list[int]] = defaultdict(list)
        self.by_identity: dict[int, list[int]] = {}
        self.hashes: dict[int, tuple[int, int]] = {}
        self.extras: dict[int, int] = {}
        self.erased: set[int] = set()
        self.calls: dict[str, int] = {}
        self.results: dict[int, int] = {}
        self.reply_ids: set[str] = set()
        # Whether something else stored the last reply again, after a capture had stored it.
        self.doubled, self._captured = False, 0
        self.items: list[Item] = []
        self.parsed = LastRequest()

    def last(self, tag: str, before: float = float("inf")) -> int:
        """The seq of the history's last event with this tag, or 0."""
        return last_before(self.by_tag[tag], before)

    def catch_up(self, view: View) -> None:
        new = list(view.read(self.seq)) if view.seq > self.seq else []
        if self.seq and any(is_undo(r.event) or type(r.event) is e.Erasure for r in new):
            self._clear()
            new = list(view.read())
        shown = {record.seq for record in visible(reversed(new))}
        for record in new:
            self._add(record, record.seq in shown)
        self.seq = max(self.seq, view.seq)
        view.journal.cache.put((SessionIndex, view.id), self, self.seq * _BYTES_PER_EVENT)

    def _add(self, record: Record, shown: bool) -> None:
        event, seq, tag = record.event, record.seq, tag_of(record.event)
        if tag in ("request", "damaged"):
            self.items = items_after(self.items, record)
        elif isinstance(event, e.Extra):
            self.extras[exact(event.event)] = seq
        elif shown and tag in SENT and is_history(event) and not getattr(event, "direct", False):
            self.by_tag[tag].append(seq)
            if tag == "tool_result":
                self.results.setdefault(e.call_of(event) or 0, seq)
            if isinstance(event, e.Erased):
                self.erased.add(seq)
                return
            self.hashes[seq] = exact(event), content(event)
            if tag in ("user", "reply", "tool_call"):
                self.by_identity.setdefault(identity(event), []).append(seq)
            if isinstance(event, e.ToolCall) and event.id:
                self.calls[event.id] = seq
            if isinstance(event, e.UserTurn):
                self._captured = 0
            if isinstance(event, e.Reply):
                self.doubled = event.request is None and identity(event) == self._captured
                self._captured = identity(event) if event.request else 0
            if isinstance(event, e.Reply) and event.id:
                self.reply_ids.add(event.id)


def index_of(stream: Stream) -> SessionIndex:
    found: SessionIndex | None = stream.journal.cache.get((SessionIndex, stream.id))
    return found or SessionIndex()


def last_before(seqs: list[int], before: float) -> int:
    at = bisect_left(seqs, before)
    return seqs[at - 1] if at else 0
