"""Matching the messages that a program holds with the events that are stored.

`align` says which messages are stored already and which are new: the caller turns them into events,
aligns those with an `Index` of the session, and decides what to do with the rest. `link` finds the
call that a result answers, when it has only a provider's id. `changes` and `items_after` write and
read a captured `Request`, which lists its messages as the changes from the request before.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import islice
from math import inf
from typing import Any, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ..events import (
    Erased,
    Event,
    Instructions,
    Item,
    Record,
    Reply,
    Request,
    Resent,
    Summary,
    ToolCall,
    ToolResult,
    UserTurn,
    call_of,
    tag_of,
)

_Item = TypeVar("_Item", bound=Hashable)
# A result whose call is nowhere must not cost a read of the whole session.
_LOOK_BACK = 5000
# The tags of the events that a model is sent.
SENT = frozenset({"system", "user", "reply", "tool_call", "tool_result"})
# Stands for a part of a request whose record is erased or damaged, or was never stored.
LOST = 0
# Ends a message that was too large for the log.
CLIPPED = "\n[clipped: too large for the log]"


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


def as_ranges(before: Sequence[_Item], after: Sequence[_Item]) -> list[_Item | range]:
    """`after`, with a range of indexes into `before` in place of each stretch that it has too."""
    places = {item: at for at, item in reversed(list(enumerate(before)))}
    parts: list[_Item | range] = []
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
    # The next match must come `before` the last one. `place` is where the next message would be
    # stored, so it also moves back past the messages that the program has edited.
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
    """The seq of the last stored event `before` a seq that this one repeats, or 0."""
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


def link(events: Sequence[Event], last: int, stored: Iterator[Record]) -> list[Event]:
    """`events`, about to follow seq `last`, with each result's `call` filled in, if any.

    `stored` gives the visible records before them, newest first, and is read only as needed.
    """
    linked = list(events)
    answered = {event.call for event in events if isinstance(event, ToolResult)}
    past: list[tuple[int, Event]] = []

    def earlier(index: int) -> Iterator[tuple[int, Event]]:
        for before in range(index - 1, max(index - _LOOK_BACK, 0) - 1, -1):
            yield last + 1 + before, linked[before]
        yield from past
        for record in islice(stored, _LOOK_BACK - len(past)):
            if tag_of(record.event) == "tool_result":
                answered.add(call_of(record.event))
            past.append((record.seq, record.event))
            yield past[-1]

    for index, result in enumerate(linked):
        if isinstance(result, ToolResult) and result.call is None:
            call = _latest_round(result, earlier(index), answered)
            if call := call or _first(result, _next_round(linked, index, last), answered):
                answered.add(call)
                linked[index] = replace(result, call=call)
    return linked


def _latest_round(
    result: ToolResult, newest_first: Iterable[tuple[int, Event]], answered: set[int | None]
) -> int | None:
    """The call in the latest reply that has one to fit. Calls with one id are answered in order."""
    calls: list[tuple[int, ToolCall]] = []
    for seq, event in newest_first:
        if isinstance(event, ToolCall):
            calls.append((seq, event))
        elif calls:
            if found := _first(result, calls[::-1], answered):
                return found
            calls.clear()
    return _first(result, calls[::-1], answered)


def _next_round(events: list[Event], index: int, last: int) -> list[tuple[int, ToolCall]]:
    """The calls just after a result, which an export in no fixed order can put there."""
    calls: list[tuple[int, ToolCall]] = []
    for after in range(index + 1, min(len(events), index + _LOOK_BACK)):
        event = events[after]
        if isinstance(event, ToolCall):
            calls.append((last + 1 + after, event))
        elif calls or isinstance(event, UserTurn):
            break
    # If a call has a result of its own behind it, the earlier one belongs to a call that is gone.
    own = set()
    for event in islice(events, calls[-1][0] - last if calls else len(events), None):
        if isinstance(event, Reply | UserTurn | ToolCall):
            break
        if isinstance(event, ToolResult) and event.id:
            own.add(event.id)
    return [(seq, call) for seq, call in calls if call.id not in own]


def _first(
    result: ToolResult, calls: list[tuple[int, ToolCall]], answered: set[int | None]
) -> int | None:
    """The first unanswered call that the result fits, and of those first one with its name."""
    free = [(seq, call) for seq, call in calls if seq not in answered and _fits(result, call)]
    return min([(call.name != result.name, seq) for seq, call in free])[1] if free else None


def _fits(result: ToolResult, call: ToolCall) -> bool:
    if result.id and call.id:
        return result.id == call.id
    return result.name == call.name if result.name else not result.id


def seq_of(item: Item) -> int:
    return item.seq if isinstance(item, Resent) else abs(item)


def items_after(before: Sequence[Item], record: Record) -> list[Item]:
    """The items of the request in `record`, given those of the session's request before it."""
    if not isinstance(record.event, Request):
        return [LOST]
    items: list[Item] = []
    for part in record.event.items:
        if isinstance(part, tuple):
            copied = before[part[0] : part[1]]
            items += [*copied, *[LOST] * (part[1] - part[0] - len(copied))]
        else:
            items.append(part)
    return items


def items_of(requests: Iterable[Record]) -> list[Item]:
    """The items of the last of a session's requests."""
    items: list[Item] = []
    for record in requests:
        items = items_after(items, record)
    return items


def changes(before: Sequence[Item], items: Sequence[Item]) -> tuple[Item | tuple[int, int], ...]:
    """`items`, with a range in place of each stretch that `before` has too."""
    # A `Resent` may hold a dict, so it goes by its `repr`.
    old, new = ([i if type(i) is int else repr(i) for i in each] for each in (before, items))
    by_key = dict(zip(new, items, strict=True))
    parts = as_ranges(old, new)
    return tuple((p.start, p.stop) if isinstance(p, range) else by_key[p] for p in parts)


def renumbered(records: Sequence[Record]) -> list[Record]:
    """A request's records numbered from 1, with each result tied to its call by id and order."""
    events = link([record.event for record in records], 0, iter(()))
    pairs = enumerate(zip(records, events, strict=True), 1)
    return [replace(record, seq=at, event=event) for at, (record, event) in pairs]


def as_sent(event: Any, resent: Resent | None = None) -> Any:
    """An event with only what a request can hold of it, or with its content in another form."""
    match event:
        case ToolResult() if resent:
            return ToolResult(
                event.text, id=resent.id, name=resent.name, media=event.media, wire=resent.wire
            )
        case ToolResult():
            return replace(event, call=None, duration=None, error_type=None, traceback=None)
        case ToolCall():
            event = ToolCall(event.name, event.arguments, (resent or event).id, wire=event.wire)
        case Reply():
            reasoning = None if resent else event.reasoning
            event = Reply(event.text, reasoning, media=event.media, wire=event.wire)
        case UserTurn():
            event = replace(event, tags=None)
    return replace(event, wire=resent.wire) if resent else event
