"""Adding a conversation to the log: which session it goes to, and what is new in it.

That is found by comparing it with the events that earlier imports put in a session. A stored
digest would be quicker, but would outlive an erasure and let the content be guessed.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from hashlib import sha256
from itertools import chain, count, islice, takewhile
from typing import Any

from msgspec import ValidationError, convert, to_builtins
from msgspec.structs import replace

from .. import events as e
from ..errors import Conflict
from ..events import Event, Reply, ToolCall, ToolResult, UserTurn, call_of, tag_of
from ..folds.alignment import SENT, fingerprint
from ..folds.history import undo_of
from ..formats.payloads import obj
from ..inputs import MAX_NAME, RESERVED
from ..journal.journal import Journal
from ..journal.stream import Stream
from ..journal.view import View
from ..prices import COUNTS
from ..redaction.masking import mask, redact
from ..runs.branches import adopt
from ..runs.run import erased_keys, key_digest
from ..store.base import row_at
from ..store.chain import END, RELEASED
from ..values import UNSTORABLE
from .sources import Source
from .transcripts import Findings, Item, Transcript

# An import is stored in parts of about this size. Each is one transaction, and ends in an `Import`.
_PART_EVENTS = 1000
_PART_SIZE = 1 << 21
_ABANDONED = "abandoned"
_OPENING_KEYS = [f"import {number}" for number in range(256)]


@dataclass
class Merger:
    """Adds the conversations of one import. `user`, `session` and `erased` are its arguments."""

    journal: Journal
    user: str | None
    session: str | None
    erased: bool
    # For sub-agents: where each session of an agent tool went, and the calls that began them.
    homes: dict[str, str] = field(default_factory=dict)
    _spawned: dict[str, str] = field(default_factory=dict)
    _namesakes: dict[tuple[str, bool], "_Namesakes"] = field(default_factory=dict)

    def add(
        self, found: Transcript, name: str, source: Source, findings: Findings
    ) -> tuple[str, int] | None:
        """Gives the session that has it now, and the events added. None if it has been erased."""
        parent = call = None
        if caller := found.caller:
            parent = self.homes.get(caller.session) or self._unread_parent(caller.session)
            call = self._spawned.get(name, caller.call)
            name = f"{parent}/{name}" if caller.local else name
        name = _session_id(name)
        home, added = self._place(found, self._names(found, name, source), source, parent, call)
        if found.grows and found.name:
            self.homes[found.name] = home
            self._spawned.update(found.spawned)
        if added is None:
            findings.warn_erased(f'session "{home}"')
            return None
        if added and home != name and self.journal.store.head(name):
            findings.warn_renamed(name, home)
        return home, added

    def _place(
        self,
        found: Transcript,
        names: Iterator[str],
        source: Source,
        parent: str | None,
        call: str | None,
    ) -> tuple[str, int | None]:
        """Put it under the first name that is free or holds its beginning."""
        journal, user = self.journal, self.user
        added, erased_from, key = 0, None, _opening_key(found.items)
        while True:
            name = next(names)
            stream, head = Stream(journal, name), journal.store.head(name)
            if head and _is_erased(stream):
                # It may yet be under a later name, if it was imported again on purpose.
                could_be_theirs = user is None or head.user in (user, None, RELEASED)
                if could_be_theirs and _held_before_erasure(stream, found):
                    erased_from = name
                continue
            went_with_its_parent = not head and parent and _is_erased(Stream(journal, parent))
            if not head and not self.erased and (erased_from or went_with_its_parent):
                return erased_from or name, None
            if parent and not head:
                caller = Stream(journal, parent, user)
                adopt(caller, _link(caller, call, found, name))
            # If another import gets in between, compare again.
            while True:
                head, stream = journal.store.head(name), Stream(journal, name, user)
                if head and (head.parent or user not in (None, head.user)):
                    break
                seen = head.seq if head else 0
                if (difference := _compare(stream, seen, found)) is None:
                    break
                new, abandoned = difference
                with suppress(Conflict):
                    added += _take_back(stream, abandoned)
                    for part in _in_parts(map(_as_stored, new)):
                        mark = e.Import(source.label, found.format, len(part))
                        seen = _append(stream, seen, part, mark, None if seen else key)
                        added += len(part) + 1
                    return name, added

    def _names(self, found: Transcript, name: str, source: Source) -> Iterator[str]:
        """The session ids that it may go under, in the order in which they are tried."""
        head = self.journal.store.head
        if found.formerly is not None and not head(name):
            # Under its former name, only a session that began at the same time can be it.
            former, began = _session_id(found.formerly or source.name), next(iter(found.items)).at
            if (began or not found.grows) and head(former):
                for other in (former, *self._namesakes_of(former, found, source).likely(found)):
                    first = Stream(self.journal, other).record(1)
                    if first and began in (None, first.at):
                        yield other
        yield name
        namesakes = self._namesakes_of(name, found, source)
        yield from (other for other in namesakes.likely(found) if other != name)
        yield from alternatives(namesakes.name, namesakes.taken + 1)

    def _namesakes_of(self, name: str, found: Transcript, source: Source) -> "_Namesakes":
        # A folder may hold a thousand history.json, each under a name of its own.
        key = _session_id(f"{name}~{source.folder}") if source.folder else name, found.grows
        return self._namesakes.setdefault(key, _Namesakes(self.journal, *key))

    def _unread_parent(self, name: str) -> str:
        """The session of a sub-agent's parent, whose file is not part of this import."""

        def fits(name: str) -> bool:
            head = self.journal.store.head(name)
            return not head or (head.user != RELEASED and self.user in (None, head.user))

        return next(filter(fits, alternatives(_session_id(self.session or name))))


class _Namesakes:
    """The sessions `name`, `name~2` and so on, by how they begin, so that few need comparing."""

    def __init__(self, journal: Journal, name: str, grows: bool) -> None:
        self.name, self.taken = name, 0
        self._journal, self._grows = journal, grows
        self._beginning = defaultdict[int, list[int]](list)
        self._ending = defaultdict[int, list[int]](list)

    def likely(self, found: Transcript) -> list[str]:
        """Those that may hold a beginning of the conversation, or begin with all of it."""
        while self._journal.store.head(name := _numbered(self.name, self.taken + 1)):
            self.taken += 1
            stored = _imported(Stream(self._journal, name), END)
            hashes = self._hashes(event for _, event, _ in stored)
            self._ending[hashes[-1]].append(self.taken)
            for one in hashes:
                self._beginning[one].append(self.taken)
        live = self._hashes(item.event for item in found.items if item.live)
        # What is abandoned now may have been live when it was imported.
        every = self._hashes(item.event for item in found.items)
        numbers = {number for one in {*live, *every} for number in self._ending.get(one, ())}
        numbers.update(self._beginning.get(live[-1], ()))
        return [_numbered(self.name, number) for number in sorted(numbers)]

    def _hashes(self, events: Iterable[Event]) -> list[int]:
        """A hash of each prefix, made of what neither redaction nor a later import changes."""
        hashes = [0]
        for event in events:
            match event:
                case e.Erased() | e.Damaged():
                    break
                case Reply() | ToolCall() if self._grows:
                    pass
                case UserTurn() | Reply() if event.text:
                    hashes.append(hash((hashes[-1], mask(event.text))))
                case ToolCall():
                    hashes.append(hash((hashes[-1], event.name, event.id)))
        return hashes


def _session_id(name: str) -> str:
    """The nearest to `name` that a session can be called."""
    name = UNSTORABLE.sub("_", name)[:MAX_NAME]
    return name.replace(":", "_", 1) if name.startswith(RESERVED) else name


def alternatives(name: str, first: int = 1) -> Iterator[str]:
    """The name, then those to try when it is taken."""
    return (_numbered(name, number) for number in count(first))


def _numbered(name: str, number: int) -> str:
    return name if number == 1 else f"{name[: MAX_NAME - 10]}~{number}"


def _link(parent: Stream, id: str | None, child: Transcript, name: str) -> e.Child:
    """Ties a sub-agent to its call: the one with this id, or the last that gave it its task."""
    began = next(iter(child.items)).at
    task = next((item.event.text for item in child.items if isinstance(item.event, UserTurn)), "")
    tasks, run = (task, mask(task)), 0
    taken = {call_of(record.event) for record in parent.read(topic="child")}
    for record in parent.read(backward=True):
        in_time = not began or record.at <= began
        run = run or (record.run if in_time else 0)
        if isinstance(call := record.event, ToolCall):
            given = obj(call.arguments)
            gave_the_task = in_time and (given.get("prompt") or given.get("message")) in tasks
            if (call.id == id) if id else (gave_the_task and record.seq not in taken):
                kind = given.get("subagent_type") or given.get("agent_type") or "agent"
                return e.Child(name, str(kind), record.run, record.seq)
    return e.Child(name, "agent", run)


def _take_back(stream: Stream, abandoned: set[int]) -> int:
    """Undo what was imported as live and has been abandoned since."""

    def decide(view: View) -> list[Event]:
        first = min(abandoned)
        newer = takewhile(lambda record: record.seq >= first, view.backward())
        seqs = [record.seq for record in newer if record.seq in abandoned]
        return [undo_of(view.backward(), seqs[-1], seqs[0])] if seqs else []

    return len(stream.transact(decide)) if abandoned else 0


def _append(stream: Stream, seen: int, part: list[Item], mark: e.Import, key: str | None) -> int:
    """Store one part, unless another import has written since seq `seen`. Gives the new seq."""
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
    """Fills in what a reader cannot know: where a summary ends, and the run of a `Late`."""
    if isinstance(event, e.Summary):
        return replace(event, upto=view.seq + before)
    return replace(event, run=view.state.run) if isinstance(event, e.Late) else event


def _in_parts(items: Iterable[Item]) -> Iterator[list[Item]]:
    """Transactions of bounded size. They end between runs if they can, or else between rounds.

    Each depends only on where it starts, so an import that is resumed cuts at the same places.
    """
    part: list[Item] = []
    size = 0
    for item in items:
        fullness = max(len(part) / _PART_EVENTS, size / _PART_SIZE)
        if part and fullness >= _fullness_to_end(part[-1].event, item.event):
            yield part
            part, size = [], 0
        part.append(item)
        size += item.size
    if part:
        yield part


def _fullness_to_end(before: Event, after: Event) -> int:
    """How many times its usual size a part must be to end between these two events."""
    if isinstance(after, e.Late):
        return 0  # It begins a part, since its run is read from what is stored.
    if isinstance(after, UserTurn | e.Custom) or (isinstance(after, ToolCall) and after.direct):
        return 1
    return 2 if isinstance(after, Reply) and not isinstance(before, ToolCall) else 8


def _as_stored(item: Item) -> Item:
    """What lies on an abandoned branch is kept outside the history. Its tokens still count."""
    event = item.event
    if item.live or isinstance(event, e.Late):
        return item
    if isinstance(event, e.Reply) and event.usage:
        return item._replace(event=e.Late(0, event))
    return item._replace(event=e.Custom(_ABANDONED, to_builtins(event)))


def _compare(
    stream: Stream, upto: int, found: Transcript
) -> tuple[Iterable[Item], set[int]] | None:
    """How a conversation differs from the session through `upto`. None if it is another one.

    Gives its new items, and the seqs of the events that were live when imported and are no more.
    """
    # An agent tool's file is never an export of the session.
    items = found.items if found.grows else _without_own_runs(found.items, stream, upto)
    steps, step = _steps(items, found.grows), list[Item]()
    # `owed` has the tokens that an import passed over, and that no later one has added.
    abandoned, owed, matched = set[int](), list[Item](), set[type[Event]]()
    before: Event | None = None
    for seq, stored, ends_part in _imported(stream, upto) if upto else ():
        if owed and tag_of(stored) == "late" and _rest(owed[0], stored, found.grows) == []:
            del owed[0]
            continue
        while (step := step or next(steps, [])) and _was_passed_over(step[0].event, stored):
            # Tokens can be added at the session's end. A failure there would fail another run.
            if isinstance((missed := step.pop(0)).event, e.Late):
                owed.append(missed)
        if not step:
            break
        if item := _take_match(step, stored, found.grows):
            matched.add(type(stored))
            if not item.live and tag_of(stored) not in ("late", "custom", "damaged"):
                abandoned.add(seq)
        elif not is_repeat(stored, before):  # An old log may hold a result twice, as the file did.
            if not (ends_part and _was_unfinished(stored, step[0].event)):
                return None
            # A call has one result, so that is not added again. Anything else is, whole.
            if isinstance(stored, ToolResult):
                del step[0]
        before = stored
    # Erased and damaged events match anything, and many conversations share a system prompt.
    is_proven = matched - {e.Erased, e.Damaged, e.Instructions} or matched == {e.Instructions}
    # A sub-agent's session is begun before its events come, and so may its parent's be.
    links = e.Child | e.Parent
    if is_proven or not upto or all(isinstance(r.event, links) for r in stream.read(upto=upto)):
        return chain(owed, step, chain.from_iterable(steps)), abandoned
    return None


def _take_match(step: list[Item], stored: Event, grows: bool) -> Item | None:
    """The item that a stored event stands for. In `step`, what is left of it takes its place."""
    for place, item in enumerate(step):
        if (rest := _rest(item, stored, grows)) is not None:
            step[place : place + 1] = rest
            return item
    return None


def is_repeat(event: Event, before: Event | None) -> bool:
    """Whether it is the result just before it again."""
    if not (isinstance(event, ToolResult) and isinstance(before, ToolResult)):
        return False
    return (_gist(event), event.name, event.media) == (_gist(before), before.name, before.media)


def _was_passed_over(event: Event, stored: Event) -> bool:
    """Whether the import that stored the next event did not see these tokens or this failure."""
    if isinstance(event, e.Failure):
        return tag_of(stored) in SENT
    only_tokens = isinstance(event, e.Late) and event.reply is not None and event.reply.stop is None
    return only_tokens and tag_of(stored) not in ("late", "damaged")


def _steps(items: Iterable[Item], grows: bool) -> Iterator[list[Item]]:
    """Each item alone. In a file that grows, a reply comes with its calls and their results.

    An earlier import may have seen any part of those, so the session may have them in any order.
    """
    step: list[Item] = []
    for item in items:
        if step and not (grows and isinstance(item.event, ToolCall | ToolResult)):
            yield step
            step = []
        step.append(item)
    if step:
        yield step


def _rest(item: Item, stored: Event, grows: bool) -> list[Item] | None:
    """What is left of an item beyond a stored event. None if that event is something else."""
    event = item.event
    if isinstance(stored, e.Damaged):
        return []
    if isinstance(stored, e.Erased):
        return [] if stored.tag in (tag_of(event), tag_of(_as_stored(item).event)) else None
    if not item.live and isinstance(stored, e.Custom) and stored.name == _ABANDONED:
        with suppress(ValidationError):
            stored = convert(stored.data, type(event))
    if isinstance(stored, e.Late) and stored.reply and not item.live:
        stored = stored if grows and stored.reply.stop is None else stored.reply
    if grows and isinstance(stored, e.Instructions) and isinstance(event, UserTurn):
        # A command is known to be a turn only once the model has answered it.
        event = e.Instructions(event.text)
    if grows and isinstance(stored, Reply | e.Late) and isinstance(event, Reply | e.Late):
        rest = _rest_of_reply(event, stored)
        return None if rest is None else [item._replace(event=one) for one in rest]
    return [] if _gist(stored) == _gist(event) or _gist(stored) == _gist(redact(event)) else None


def _rest_of_reply(event: Reply | e.Late, stored: Reply | e.Late) -> list[Event] | None:
    """A reply may have been imported before its last words or its tokens were written.

    Tokens that came by themselves are a `Late` whose reply has no `stop`.
    """
    whole, begun = (one.reply if isinstance(one, e.Late) else one for one in (event, stored))
    if not (whole and begun) or begun.id not in (None, whole.id):
        return None
    had, has = (reply.usage or e.Usage() for reply in (begun, whole))
    more: dict[str, Any] = {n: max(getattr(has, n) - getattr(had, n), 0) for n in COUNTS}
    usage = e.Usage(**more, tier=has.tier) if any(more.values()) else None
    usage = usage if begun.usage else whole.usage
    if isinstance(stored, e.Late) and isinstance(event, Reply):
        return [replace(whole, usage=usage)] if begun.stop is None else None
    if not _begins(whole, begun) and not _begins(whole := redact(whole), begun):
        return None
    text = whole.text.removeprefix(begun.text)
    thoughts = (whole.reasoning or "").removeprefix(begun.reasoning or "")
    if text or thoughts:
        return [replace(whole, text=text, reasoning=thoughts or None, usage=usage, wire=None)]
    return [e.Late(0, Reply("", model=whole.model, usage=usage, id=whole.id))] if usage else []


def _begins(whole: Reply, begun: Reply) -> bool:
    thoughts = whole.reasoning or ""
    return whole.text.startswith(begun.text) and thoughts.startswith(begun.reasoning or "")


def _was_unfinished(stored: Event, event: Event) -> bool:
    """Whether the file once ended in the middle of what it now holds whole."""
    match stored, event:
        case Reply(text=""), _:
            return True
        case ToolResult(origin=str()), ToolResult(origin=str()):
            return event.text.startswith(stored.text)
        case e.Custom(data={"time": at, "text": str(begun)}), e.Custom(data={"text": text} as line):
            return bool(line.get("time") == at and text.startswith(begun))
    return False


def _gist(event: Event) -> object:
    """The fingerprint, with the ids and attachments, since a file never changes those."""
    id = event.id if isinstance(event, ToolCall | ToolResult) else None
    return fingerprint(event), id, event.media if isinstance(event, UserTurn | Reply) else ()


def _imported(stream: Stream, upto: int) -> Iterator[tuple[int, Event, bool]]:
    """Each event that imports added, or `Damaged`: its seq, itself, and if it ends a part."""
    for part in _stored_parts(stream, upto):
        seq = part.start - 1
        for record in stream.read(seq, part.stop - 1):
            yield from ((lost, e.Damaged(), False) for lost in range(seq + 1, record.seq))
            seq = record.seq
            yield seq, record.event, seq == part.stop - 1
        yield from ((lost, e.Damaged(), False) for lost in range(seq + 1, part.stop))


def _opening_key(items: Iterable[Item]) -> str | None:
    """The key of a first import, by which an erased session is told from another of its name.

    An erasure keeps a digest of each key. This key has only 256 values, so it betrays one byte.
    """
    texts = (item.event.text for item in items if isinstance(item.event, UserTurn | Reply))
    if len(opening := list(islice(filter(None, texts), 2))) < 2:
        return None
    return _OPENING_KEYS[sha256(ascii(opening).encode()).digest()[0]]


def _is_erased(stream: Stream) -> bool:
    """Whether imports added to the session, and none of that is left."""
    kinds = (type(event) for _, event, _ in _imported(stream, END))
    if (first := next(kinds, None)) is None:
        # Of a session that came and went after a backup, a restore keeps only the erasure.
        return (record := stream.record(1)) is not None and tag_of(record.event) == "erasure"
    return first is e.Erased and all(kind is e.Erased for kind in kinds)


def _held_before_erasure(stream: Stream, conversation: Transcript) -> bool:
    """Whether a wholly erased session was this conversation, as far as can still be told."""
    # An agent tool's file is named by an id of its own.
    if conversation.grows:
        return True
    gone = erased_keys(stream.now())
    if known := [key for key in _OPENING_KEYS if key_digest(stream.id, key) in gone]:
        return _opening_key(conversation.items) in known
    had = (tag_of(event) for _, event, _ in _imported(stream, END))
    has = (tag_of(item.event) for item in conversation.items if item.live)
    steps = (filter(("user", "reply", "tool_call").__contains__, tags) for tags in (had, has))
    return all(was == now for was, now in zip(*steps, strict=False))


def _without_own_runs(items: Iterable[Item], stream: Stream, upto: int) -> Iterator[Item]:
    """The items less the runs that the session recorded itself, as an export of it has them.

    Such a run is at the same place in both, with the same words and calls.
    """
    own, place, run = _own_runs(stream, upto), -1, list[Item]()

    def unless_own() -> list[Item]:
        return [] if run and _outline(item.event for item in run) == own[place] else run

    for item in items:
        if isinstance(item.event, UserTurn):
            yield from unless_own()
            place, run = place + 1, []
        if place in own:
            run.append(item)
        else:
            yield item
    yield from unless_own()


def _own_runs(stream: Stream, upto: int) -> dict[int, int]:
    """The outline of each run that no import began, by its place in the history."""
    parts = list(_stored_parts(stream, upto))
    if not parts or upto == sum(len(part) + 1 for part in parts):
        return {}
    outlines: list[int | None] = []
    run: list[Event] = []
    for record in stream.at(upto).backward():
        if (tag := tag_of(record.event)) in SENT:
            run.append(record.event)
        if tag == "user":
            is_own = not any(record.seq in part for part in parts)
            outlines.append(_outline(reversed(run)) if is_own else None)
            run = []
    return {place: one for place, one in enumerate(reversed(outlines)) if one is not None}


def _outline(run: Iterable[Event]) -> int:
    """A hash of what no export changes. Ids and the spelling of arguments and results may."""
    kept = [
        event.name if isinstance(event, ToolCall) else fingerprint(event)
        for event in run
        if not isinstance(event, ToolResult) and not (isinstance(event, Reply) and not event.text)
    ]
    return hash(tuple(kept))


def _stored_parts(stream: Stream, upto: int) -> Iterator[range]:
    """The seqs of each part that an import appended. Its mark follows it."""
    for mark in stream.read(upto=upto, topic="import"):
        if isinstance(mark.event, e.Import):
            yield range(mark.seq - mark.event.entries, mark.seq)
        else:
            # An erased mark still says how many events were appended with it.
            row = row_at(stream.store, mark.session, mark.seq)
            yield range(mark.seq + 1 - ((row and row.batch) or 1), mark.seq)
