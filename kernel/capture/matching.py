"""A request against a session: which of its messages are there already, and which are new."""

from collections.abc import Iterator
from math import inf

from ..events import Instructions, Reply, ToolCall, ToolResult, UserTurn, tag_of
from ..journal.view import View
from . import chunks, flat
from .flat import Extent, Flat
from .index import SessionIndex, identity, last_before
from .reading import Reading


class Match:
    """The request's first `start` messages are those of the `last` one. `events` are the rest.

    These go by index in `events`. `question` is the user message that the model is to answer.
    `twins` gives the seq of the stored event that one repeats, and `new` has those that join the
    history. `calls` gives the seq of the call that a result answers. `flats` has the user messages
    that quote the conversation as text, and `asked` is the new turn inside such a message.

    `shared` counts the request's turns that the session has, and `strange` those that it lacks.
    It is `anchored` if it holds the session's last reply, and `follows` if it names a reply of the
    session by its id. With `adopts`, an empty session takes in the past that the request brings.
    """

    def __init__(self, view: View, index: SessionIndex, reading: Reading, *, adopts: bool) -> None:
        self.view, self.index, self.reading, self.adopts = view, index, reading, adopts
        self.last = index.parsed
        self.start = reading.known(self.last)
        self.events = events = reading.after(self.start).events
        self.twins: dict[int, int] = {}
        self.new: set[int] = set()
        self.calls: dict[int, int] = {}
        self.flats: dict[int, Flat] = {}
        self.asked: Extent | None = None
        rows = reading.chunked(events)
        # A reply that came back in chunks is matched whole, at its first.
        self._whole = {row[0]: chunks.whole(events, row) for row in rows}
        self._first = {at: row[0] for row in rows for at in row[1:]}
        said = [at for at, event in enumerate(events) if type(event) in (UserTurn, Reply)]
        # A last reply with no calls is the start of an answer, for the model to continue.
        if said and said[-1] == len(events) - 1 and type(events[-1]) is Reply:
            said.pop()
        self.question = said[-1] if said and type(events[said[-1]]) is UserTurn else None
        self._match_past()
        self._match_question(said)

        reply = index.last("reply")
        anchors = [at for at, seq in self.twins.items() if seq >= reply and seq not in index.erased]
        self.anchored = bool(anchors) or (reply > 0 and reply in self.twins.values())
        if anchors or (adopts and not index.last("user") and not reply):
            self._adopt(max(anchors, default=-1), said)
        self._match_results()
        past = [at for at in said if at != self.question]
        self.shared = self.start + sum(self.twins.get(at, 0) in index.hashes for at in said)
        self.shared += sum(len(found.quoted) for found in self.flats.values())
        self.strange = sum(at not in self.twins for at in past)
        self.follows = reading.continues in index.reply_ids
        if self.follows or self.calls:
            self.shared, self.anchored = self.shared + 1, True

    @property
    def begins_a_run(self) -> bool:
        return self.question in self.new

    def _match_past(self) -> None:
        """From the end, since a window or a summary leaves out the start."""
        # `guess` also moves back past messages that the program has edited.
        index, before, guess = self.index, inf, inf
        for at in reversed(range(len(self.events))):
            event = self._whole.get(at, self.events[at])
            if (
                at == self.question
                or at in self._first
                or type(event) in (ToolResult, Instructions)
            ):
                continue
            neighbour = index.last(tag_of(event), guess)
            # A reply is known by the call that follows it, whatever its text.
            adjoins = isinstance(event, Reply) and self.twins.get(at + 1) == neighbour + 1
            if adjoins and isinstance(self.events[at + 1], ToolCall):
                seq = neighbour
            else:
                seq = last_before(index.by_identity.get(identity(event), []), before)
                # What was erased is not stored again because the program still has it.
                seq = neighbour if not seq and neighbour in index.erased else seq
            if isinstance(event, ToolCall) and event.id in index.calls:
                named = index.calls[event.id]
                seq = named if named < before and not seq else seq
            if not seq and at == 0 and isinstance(event, UserTurn):
                seq = self._quotes(at).turn
            if seq:
                self.twins[at] = before = guess = seq
            elif neighbour and self.twins:
                guess = neighbour
        self.twins |= {at: self.twins[n] for at, n in self._first.items() if n in self.twins}

    def _match_question(self, said: list[int]) -> None:
        if (at := self.question) is None:
            return
        index, event = self.index, self.events[at]
        turn, reply = index.last("user"), index.last("reply")
        latest = max(self.twins.values(), default=0)
        answered = self.view.state.replied
        # The same request again, after an error or for another answer.
        settled = answered and self.view.state.status != "failed"
        again = reply < turn or 0 < latest < turn or not (settled or latest)
        if again and latest < turn and turn in index.by_identity.get(identity(event), ()):
            self.twins[at] = turn
            return
        alone = said == [at] and not self.start
        if alone or reply < turn:
            found = self._quotes(at)
            if alone and not event.media:
                self.asked = flat.new_turn(event.text, found.quoted, answered=answered)
            if found.turn == turn > 0 and not (self.asked or answered):
                self.twins[at] = turn
                return
        self.new.add(at)

    def _quotes(self, at: int) -> Flat:
        event = self.events[at]
        found = flat.quoted_in(event.text, () if event.media else self.view.backward())
        if not event.media:
            self.flats[at] = found
        return found

    def _adopt(self, anchor: int, said: list[int]) -> None:
        """Take in the turns that were made while nothing was recording."""
        for at, following in zip(said, [*said[1:], None], strict=False):
            # Of several user messages in a row, the first are a summary or other context.
            context = (
                following and type(self.events[at]) is type(self.events[following]) is UserTurn
            )
            if at > anchor and at not in self.twins and not context:
                self.new |= {at, *self._calls_after(at)}

    def _calls_after(self, at: int) -> Iterator[int]:
        while (at := at + 1) < len(self.events) and isinstance(self.events[at], ToolCall):
            yield at

    def _match_results(self) -> None:
        waiting: list[int] = []
        for at, event in enumerate(self.events):
            if isinstance(event, Reply):
                waiting = [*(waiting if at in self._first else ()), *self._calls_after(at)]
            if not isinstance(event, ToolResult):
                continue
            made = next((n for n in waiting if _answers(event, self.events[n])), None)
            if made is None:
                call = self.index.calls.get(event.id or "")
            else:
                waiting.remove(made)
                call = self.twins.get(made)
            if call in self.index.results:
                self.twins[at] = self.index.results[call]
            elif call or made in self.new:
                self.new.add(at)
                self.calls |= {at: call} if call else {}


def _answers(result: ToolResult, call: ToolCall) -> bool:
    return result.id == call.id if result.id and call.id else result.name in (None, call.name)
