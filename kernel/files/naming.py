"""The session ids that a conversation may go under, in the order in which they are tried."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import count

from ..events import Damaged, Erased, Event, Reply, ToolCall, UserTurn
from ..inputs import MAX_NAME, RESERVED
from ..journal.journal import Journal
from ..journal.stream import Stream
from ..redaction.masking import mask
from ..store.chain import END, RELEASED
from ..values import UNSTORABLE
from .earlier_imports import imported
from .sources import Source
from .transcripts import Transcript


def session_id(name: str) -> str:
    """The nearest to `name` that a session can be called."""
    name = UNSTORABLE.sub("_", name)[:MAX_NAME]
    return name.replace(":", "_", 1) if name.startswith(RESERVED) else name


def alternatives(name: str, first: int = 1) -> Iterator[str]:
    """The name, then those to try when it is taken."""
    return (_numbered(name, number) for number in count(first))


class Naming:
    """Remembers, for one import, how the sessions that share a name begin."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._namesakes: dict[tuple[str, bool], _Namesakes] = {}

    def names(self, found: Transcript, name: str, source: Source) -> Iterator[str]:
        if found.formerly is not None and not self._journal.store.head(name):
            yield from self._former(found, session_id(found.formerly or source.name), source)
        yield name
        namesakes = self._of(name, found, source)
        yield from (other for other in namesakes.likely(found) if other != name)
        yield from alternatives(namesakes.name, namesakes.taken + 1)

    def parent(self, name: str, user: str | None) -> str:
        """Where a sub-agent belongs whose parent's file is not part of this import."""
        for other in alternatives(session_id(name)):
            head = self._journal.store.head(other)
            if not head or (head.user != RELEASED and user in (None, head.user)):
                return other
        raise AssertionError("the names never run out")

    def _former(self, found: Transcript, name: str, source: Source) -> Iterator[str]:
        """Sessions that an import made of it under another name: they began at the same time."""
        began = next(iter(found.items)).at
        if (began or not found.grows) and self._journal.store.head(name):
            for other in (name, *self._of(name, found, source).likely(found)):
                first = Stream(self._journal, other).record(1)
                if first and began in (None, first.at):
                    yield other

    def _of(self, name: str, found: Transcript, source: Source) -> "_Namesakes":
        # A folder may hold a thousand history.json, each under a name of its own.
        name = session_id(f"{name}~{source.folder}") if source.folder else name
        if (key := (name, found.grows)) not in self._namesakes:
            self._namesakes[key] = _Namesakes(self._journal, *key)
        return self._namesakes[key]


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
            stored = imported(Stream(self._journal, name), END)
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
                case Erased() | Damaged():
                    break
                case UserTurn() | Reply() if event.text:
                    if not (self._grows and isinstance(event, Reply)):
                        hashes.append(hash((hashes[-1], mask(event.text))))
                case ToolCall() if not self._grows:
                    hashes.append(hash((hashes[-1], event.name, event.id)))
        return hashes


def _numbered(name: str, number: int) -> str:
    return name if number == 1 else f"{name[: MAX_NAME - 10]}~{number}"
