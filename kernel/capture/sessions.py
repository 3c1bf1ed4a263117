"""The sessions that a capture writes to, and which of them a request belongs in."""

import secrets
from datetime import UTC, datetime
from itertools import count
from typing import NamedTuple

from ..inputs import RESERVED
from ..journal.family import root_of
from ..journal.journal import Journal
from ..journal.stream import Stream
from ..runs import children, guard
from . import belonging
from .index import index_of
from .matching import Match
from .reading import Reading

# A request is compared with no more sessions than this: those that were used last.
_MOST_OPEN = 256


class Open(NamedTuple):
    """A child has a `parent`, and the seq of a `call` if a tool began it."""

    stream: Stream
    parent: str | None = None
    call: int | None = None

    def began_in(self, running: guard.Attempt) -> bool:
        return (self.parent, self.call) == (running.stream.id, running.seq)


class Sessions:
    """`written` has, in order, the ids of those that were written to and are not children."""

    def __init__(self, journal: Journal, root: Stream | None) -> None:
        self._journal, self._root = journal, root
        self._open: dict[str, Open] = {root.id: Open(root)} if root else {}
        self.written: dict[str, None] = {}

    def recent(self) -> list[Open]:
        return list(self._open.values())[::-1]

    def latest(self) -> Stream | None:
        """The conversation that was used last."""
        return next((one.stream for one in self.recent() if not one.parent), self._root)

    def named(self, id: str) -> Stream:
        return found.stream if (found := self._open.get(id)) else Stream(self._journal, id)

    def use(self, stream: Stream) -> None:
        self._open[stream.id] = used = self._open.pop(stream.id, Open(stream))
        if not used.parent:
            self.written[stream.id] = None
        if len(self._open) > _MOST_OPEN:
            oldest = next(id for id, one in self._open.items() if one.stream is not self._root)
            del self._open[oldest]

    def resume(self, stream: Stream) -> None:
        if stream.id not in self._open:
            self.use(stream)

    def place(self, reading: Reading, busy: set[str]) -> tuple[Stream, Match]:
        """Where a request goes. The `busy` sessions are waiting for a response."""
        recent = self.recent()
        running = next(filter(None, (guard.running_in(one.stream) for one in recent)), None)
        if running:
            inside = [one for one in recent if one.began_in(running)]
            found, _ = self._continued(inside, reading, busy)
            return found or self._child(running.stream, running.seq, reading)
        roots = [one for one in recent if not one.parent] or self.left_by_last_process()
        found, tried = self._continued(roots, reading, busy)
        if found:
            return found
        side_calls = [one for one in recent if one.parent and not one.call]
        found, sides = self._continued(side_calls, reading, busy)
        if found:
            return found
        if self._root:
            parent, match = next(pair for pair in tried if pair[0] is self._root)
            if parent.id not in busy and not match.shared and belonging.follows_on(match):
                return parent, match
        elif about := [
            pair for pair in tried if pair[0].id in self._open and belonging.is_about(pair[1])
        ]:
            parent, match = about[0]
        else:
            id = f"capture-{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(3)}"
            return _matched(Open(Stream(self._journal, id)), reading)
        # Side calls of one kind share a child, so that what they repeat is stored once.
        for stream, side in () if match.view.state.unanswered else sides:
            free = self._open[stream.id].parent == parent.id and stream.id not in busy
            if free and side.view.state.done and belonging.same_agent(side):
                return stream, side
        return self._child(parent, None, reading)

    def _continued(
        self, candidates: list[Open], reading: Reading, busy: set[str]
    ) -> tuple[tuple[Stream, Match] | None, list[tuple[Stream, Match]]]:
        """The session that a request continues best, and each that was tried."""
        tried, fitting = [], []
        for one in candidates:
            stream, match = pair = _matched(one, reading)
            tried.append(pair)
            # Two conversations may begin at once with the same words.
            if stream.id in busy and match.shared == 1 and match.question in match.twins:
                continue
            sure = stream is self._root or match.anchored or match.shared >= match.strange
            continues = sure and belonging.continues(match)
            if continues and (not one.parent or match.follows or belonging.same_prompt(match)):
                fitting.append(pair)
                if match.anchored and not match.strange:
                    break
        best = max(fitting, key=lambda p: (p[1].anchored, -p[1].strange, p[1].shared), default=None)
        return best, tried

    def left_by_last_process(self) -> list[Open]:
        """A program that keeps its own history file goes on in the session that it had."""
        id = self._journal.store.latest_session(RESERVED)
        stream = Stream(self._journal, root_of(self._journal, id)) if id else None
        return [Open(stream)] if stream and any(stream.read(topic="request", page=1)) else []

    def _child(self, parent: Stream, call: int | None, reading: Reading) -> tuple[Stream, Match]:
        state = parent.now().state
        names = ("side" if number == 1 else f"side{number}" for number in count(1))
        made = (children.child_at(parent, name, state.run, state.turn, call) for name in names)
        child = next(stream for stream in made if stream.now().seq == 1)
        self._open[child.id] = Open(child, parent.id, call)
        return _matched(self._open[child.id], reading)


def _matched(one: Open, reading: Reading) -> tuple[Stream, Match]:
    index = index_of(one.stream)
    with index.lock:
        index.catch_up(view := one.stream.now())
        return one.stream, Match(view, index, reading, adopts=not one.parent)
