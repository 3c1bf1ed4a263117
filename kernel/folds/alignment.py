"""Which of the messages that a program holds are stored already, and which are new.

A caller turns its messages into events, aligns them with an `Index` of the session, and decides
for itself what to do with those that are new, changed or dropped.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from math import inf
from typing import TypeVar

import msgspec
from msgspec import Struct

from ..events import (
    Erased,
    Event,
    Instructions,
    Reply,
    Summary,
    ToolCall,
    ToolResult,
    UserTurn,
    call_of,
    tag_of,
)

_T = TypeVar("_T", bound=Hashable)


def _canonical(value: object) -> str:
    # Not JSON, which msgspec refuses to write for text with a lone surrogate.
    return repr(msgspec.to_builtins(value, order="sorted", enc_hook=repr))


def fingerprint(event: Event) -> int:
    """The same for a stored event and for the message in which a program sends it back.

    It leaves out what programs change on the way: ids, a provider's form, the space around a
    text, and the attachments beside one. It is a `hash`, so it holds for this process only.
    """
    match event:
        case ToolCall():
            return hash((ToolCall, event.name, _canonical(event.arguments)))
        case UserTurn() | Reply() | ToolResult():
            return hash((type(event), event.text.strip() or event.media))
        case Instructions() | Summary():
            return hash((type(event), event.text.strip()))
    return hash(_canonical(event))


class Index:
    """A history as seqs and keys, so it holds no text. Add its events in order.

    `key` says when two events are the same. A framework whose messages have ids can use those.
    """

    def __init__(self, key: Callable[[Event], Hashable] = fingerprint) -> None:
        self.key = key
        self.seqs: list[int] = []
        self.by_tag: dict[str, list[int]] = defaultdict(list)
        self.by_key: dict[Hashable, list[int]] = {}
        # By seq. An erased event has none.
        self.keys: dict[int, Hashable] = {}
        # The latest call with each id, the result of each call, and a hash of its name.
        self.calls: dict[str, int] = {}
        self.results: dict[int, int] = {}
        self.names: dict[int, int] = {}

    def add(self, seq: int, event: Event) -> None:
        self.seqs.append(seq)
        self.by_tag[tag := tag_of(event)].append(seq)
        if tag == "tool_result":
            self.results.setdefault(call_of(event) or 0, seq)
        if type(event) is not Erased:
            self.keys[seq] = key = self.key(event)
            self.by_key.setdefault(key, []).append(seq)
        if type(event) is ToolCall and event.id:
            self.calls[event.id], self.names[seq] = seq, hash(event.name)

    def last(self, tag: str, before: float = inf) -> int:
        """The seq of the last event with this tag, or 0."""
        return _last_before(self.by_tag[tag], before)

    def is_erased(self, seq: int) -> bool:
        return seq > 0 and seq not in self.keys


class Alignment(Struct, frozen=True):
    """For each given event, `seqs` has the stored one that it repeats, or 0.

    `answers` gives, by the index of a result that is not stored, the stored call that it answers.
    """

    seqs: list[int]
    answers: dict[int, int]

    @property
    def new(self) -> range:
        """The indexes of the given events that follow the last match."""
        last = max((at for at, seq in enumerate(self.seqs) if seq), default=-1)
        return range(last + 1, len(self.seqs))

    def dropped(self, index: Index, after: int = 0) -> list[int]:
        """The stored events after a seq that the given ones lack."""
        kept = set(self.seqs)
        return [seq for seq in index.seqs[bisect_right(index.seqs, after) :] if seq not in kept]


def align(index: Index, given: Sequence[Event | None]) -> Alignment:
    """Pair events with the stored ones that they repeat, in order. A None is left unpaired.

    Unless they begin with the whole history they are read from the end, since a window or a
    summary leaves out the start. So give None for a last message that is known to be new: a second
    "yes" would be taken for the first. A result goes with its call, whatever its text is now, and
    an erased event with the message that stands in its place.
    """
    seqs = _from_the_start(index, given) or _from_the_end(index, given)
    answers: dict[int, int] = {}
    waiting: list[tuple[int, ToolCall]] = []
    for at, event in enumerate(given):
        if type(event) is ToolCall:
            waiting.append((seqs[at], event))
        elif type(event) is Reply:
            waiting = []
        elif type(event) is ToolResult:
            if made := next((pair for pair in waiting if _answers(event, pair[1])), None):
                waiting.remove(made)
            call = made[0] if made else index.calls.get(event.id or "", 0)
            if call in index.results and call:
                seqs[at] = index.results[call]
            elif call:
                answers[at] = call
    return Alignment(seqs, answers)


def as_ranges(before: Sequence[_T], after: Sequence[_T]) -> list[_T | range]:
    """`after`, with a range of indexes into `before` in place of each stretch that it has too."""
    places = {item: at for at, item in reversed(list(enumerate(before)))}
    parts: list[_T | range] = []
    at = 0
    while at < len(after):
        start = end = places.get(after[at], len(before))
        while at < len(after) and end < len(before) and before[end] == after[at]:
            at, end = at + 1, end + 1
        if start == end:
            parts.append(after[at])
            at += 1
        else:
            parts.append(range(start, end))
    return parts


def _from_the_start(index: Index, given: Sequence[Event | None]) -> list[int] | None:
    more = len(given) - len(index.seqs)
    pairs = zip(index.seqs, given, strict=False)
    whole = more >= 0 and all(one and index.keys.get(seq) == index.key(one) for seq, one in pairs)
    return index.seqs + [0] * more if whole else None


def _from_the_end(index: Index, given: Sequence[Event | None]) -> list[int]:
    seqs = [0] * len(given)
    # `place` also moves back past the messages that the program has edited.
    before = place = inf
    for at in reversed(range(len(given))):
        if (event := given[at]) is None or type(event) is ToolResult:
            continue
        in_its_place = index.last(tag_of(event), place)
        has_calls = type(event) is Reply and ToolCall in map(type, given[at + 1 : at + 2])
        if has_calls and in_its_place and seqs[at + 1] == in_its_place + 1:
            seq = in_its_place  # A reply is known by its calls, whatever its text.
        else:
            seq = _repeated(index, event, before, in_its_place, has_calls)
        if seq:
            seqs[at] = before = place = seq
        elif in_its_place and place < inf:
            place = in_its_place
    return seqs


def _repeated(index: Index, event: Event, before: float, in_its_place: int, has_calls: bool) -> int:
    alike = index.by_key.get(index.key(event), [])
    seq = _last_before(alike, before)
    if type(event) is Reply and not (event.text or event.media):
        # One reply with no text is like any other.
        seq = seq if seq == in_its_place and not has_calls else 0
    if type(event) is ToolCall and 0 < (named := index.calls.get(event.id or "", 0)) < before:
        # An id tells equal calls apart, and finds a call whose arguments the program has edited.
        # But some servers give every call the same id, so it counts only where the name is too.
        edited = not seq and index.names[named] == hash(event.name)
        seq = named if named in alike or edited else seq
    return seq or (in_its_place if index.is_erased(in_its_place) else 0)


def _answers(result: ToolResult, call: ToolCall) -> bool:
    return result.id == call.id if result.id and call.id else result.name in (None, call.name)


def _last_before(seqs: list[int], before: float) -> int:
    at = bisect_left(seqs, before)
    return seqs[at - 1] if at else 0
