"""Adding a conversation to the log: all of it, its new part, or nothing."""

from collections.abc import Iterable, Iterator
from itertools import takewhile

from msgspec.structs import replace

from ..errors import Conflict
from ..events import Child, Custom, Event, Import, Late, Reply, Summary, ToolCall, UserTurn, call_of
from ..folds.history import undo_of
from ..formats.payloads import obj
from ..journal.journal import Journal
from ..journal.stream import Stream
from ..journal.view import View
from ..redaction.masking import mask
from ..runs.branches import adopt
from ..store.chain import RELEASED
from .comparing import as_stored, compare
from .earlier_imports import held_before_erasure, is_erased, opening_key
from .transcripts import Item, Transcript

_PART_EVENTS = 1000
_PART_SIZE = 1 << 21


def merge(
    journal: Journal,
    conversation: Transcript,
    names: Iterable[str],
    user: str | None,
    source: str,
    parent: str | None = None,
    erased: bool = False,
) -> tuple[str, int | None]:
    """Put it under the first name that is free or holds its start. Gives that, and events added.

    Unless `erased` ones are wanted, it gives None for a conversation that has been erased.
    """
    added, was_in, key = 0, None, opening_key(conversation.items)
    for name in names:
        stream, head = Stream(journal, name), journal.store.head(name)
        if head is None and not erased:
            if was_in or (parent and is_erased(Stream(journal, parent))):
                return was_in or name, None
        elif head and is_erased(stream):
            could_be_theirs = user is None or head.user in (user, None, RELEASED)
            if could_be_theirs and held_before_erasure(stream, conversation):
                was_in = name
            continue
        if parent and not journal.store.head(name):
            caller = Stream(journal, parent, user)
            adopt(caller, _link(caller, conversation, name))
        while True:
            head = journal.store.head(name)
            if head and (head.parent or user not in (None, head.user)):
                break
            stream, seen = Stream(journal, name, user), head.seq if head else 0
            if (found := compare(stream, seen, conversation)) is None:
                break
            try:
                added += _take_back(stream, found.abandoned)
                for part in _parts(map(as_stored, found.new)):
                    mark = Import(source, conversation.format, len(part))
                    seen = _append(stream, seen, part, mark, None if seen else key)
                    added += len(part) + 1
            except Conflict:
                continue
            return name, added
    raise AssertionError("the names never run out")


def _link(parent: Stream, child: Transcript, name: str) -> Child:
    """Ties a sub-agent to its call: the one that is named, or the last that gave it its task."""
    began, id = next(iter(child.items)).at, child.caller and child.caller.call
    task = next((item.event.text for item in child.items if isinstance(item.event, UserTurn)), "")
    tasks, run = (task, mask(task)), 0
    taken = {call_of(record.event) for record in parent.read(topic="child")}
    for record in parent.read(backward=True):
        in_time = not began or record.at <= began
        run = run or (record.run if in_time else 0)
        if isinstance(call := record.event, ToolCall):
            given = obj(call.arguments)
            gave_the_task = (given.get("prompt") or given.get("message")) in tasks
            if call.id == id if id else in_time and gave_the_task and record.seq not in taken:
                kind = given.get("subagent_type") or given.get("agent_type") or "agent"
                return Child(name, str(kind), record.run, record.seq)
    return Child(name, "agent", run)


def _take_back(stream: Stream, abandoned: set[int]) -> int:
    """Undo what was imported as live and has been abandoned since."""

    def decide(view: View) -> list[Event]:
        first = min(abandoned)
        newer = takewhile(lambda record: record.seq >= first, view.backward())
        seqs = [record.seq for record in newer if record.seq in abandoned]
        return [undo_of(view.backward(), seqs[-1], seqs[0])] if seqs else []

    return len(stream.transact(decide)) if abandoned else 0


def _append(stream: Stream, seen: int, part: list[Item], mark: Import, key: str | None) -> int:
    decided = False

    def decide(view: View) -> list[Event]:
        nonlocal decided
        decided = True
        if view.seq != seen and (not seen or any(view.read(seen, topic="import"))):
            raise Conflict("Another import came first.")
        return [*(_placed(item.event, view, before) for before, item in enumerate(part)), mark]

    records = stream.transact(decide, key, at=[*(item.at for item in part), None])
    if not decided:
        raise Conflict("Another import came first, under the same key.")
    return records[-1].seq


def _placed(event: Event, view: View, before: int) -> Event:
    """Fills in what a reader cannot know. A `Late` always begins its part."""
    if isinstance(event, Summary):
        return replace(event, upto=view.seq + before)
    return replace(event, run=view.state.run) if isinstance(event, Late) else event


def _parts(items: Iterable[Item]) -> Iterator[list[Item]]:
    """Transactions of bounded size. They end between runs if they can, or else between rounds.

    Each depends only on where it starts, so an import that is resumed cuts at the same places.
    """
    part: list[Item] = []
    size = 0
    for item in items:
        fullness = max(len(part) / _PART_EVENTS, size / _PART_SIZE)
        if part and (
            isinstance(item.event, Late) or fullness >= _reluctance(part[-1].event, item.event)
        ):
            yield part
            part, size = [], 0
        part.append(item)
        size += item.size
    if part:
        yield part


def _reluctance(before: Event, after: Event) -> int:
    """How many times its usual size a part must be to end between these two."""
    if isinstance(after, UserTurn | Custom) or (isinstance(after, ToolCall) and after.direct):
        return 1
    return 2 if isinstance(after, Reply) and not isinstance(before, ToolCall) else 8
