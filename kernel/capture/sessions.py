"""The sessions that a capture writes to, and which of them a request belongs in."""

import re
import secrets
import threading
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import count
from math import inf
from typing import Any, NamedTuple

from .. import events as e
from ..events import Instructions, Item, Record, Reply, ToolCall, ToolResult, UserTurn, tag_of
from ..folds.history import is_history, is_undo, visible
from ..folds.requests import SENT, as_sent, items_after, seq_of
from ..inputs import RESERVED
from ..journal.family import root_of
from ..journal.journal import Journal
from ..journal.stream import Stream
from ..journal.view import View
from ..runs import children, guard
from ..store.codec import dump
from .requests import Extent, Flat, LastRequest, Reading, new_turn, quoted_in, whole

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
        self._whole = {row[0]: whole(events, row) for row in rows}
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
                self.asked = new_turn(event.text, found.quoted, answered=answered)
            if found.turn == turn > 0 and not (self.asked or answered):
                self.twins[at] = turn
                return
        self.new.add(at)

    def _quotes(self, at: int) -> Flat:
        event = self.events[at]
        found = quoted_in(event.text, () if event.media else self.view.backward())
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


_WORD = re.compile(r"[^\W\d]+")
_ALIKE = 0.6


def continues(match: Match) -> bool:
    """Whether it repeats part of the session, and takes that further."""
    held, settings = _settings(match), match.reading.settings
    if match.follows:
        return True
    if not match.shared:
        return bool(
            settings.get("conversation") and held.get("conversation") == settings["conversation"]
        )
    asked = match.flats.get(-1 if match.question is None else match.question)
    if asked and asked.quoted and match.begins_a_run:
        return bool(match.asked) and same_prompt(match)
    # Only the conversation itself answers its calls, or keeps the replies that it was given.
    if not held or not match.view.state.replied or match.new - {match.question}:
        return True
    if held.get("tools") and not settings.get("tools"):
        return False
    return same_prompt(match) or (match.anchored and match.begins_a_run and settings == held)


def follows_on(match: Match) -> bool:
    """Whether a request that repeats nothing is still the session's next turn."""
    index, state = match.index, match.view.state
    if not (index.items and index.hashes):  # It is new, or all of it is erased.
        return True
    if not same_agent(match) or (state.unanswered and not match.reading.opening):
        return False
    if match.reading.opening or match.reading.settings.get("tools") or match.asked:
        return True
    # With no prompt to tell by, a lone message is a side call where the history used to be sent.
    sent = {seq_of(item) for item in index.items}
    lone = len(match.events) == 1
    return not (mentions(match) or (lone and not sent.isdisjoint(index.by_tag["reply"])))


def is_about(match: Match) -> bool:
    """Whether a request that does not continue the session is a side call of it."""
    if match.reading.opening and same_agent(match):
        return False
    waiting = match.view.state.unanswered and not same_agent(match)
    return bool(waiting or mentions(match) or (match.shared and match.question not in match.twins))


def same_agent(match: Match) -> bool:
    held, settings = _settings(match), match.reading.settings
    same_model = match.reading.opening or held.get("model") == settings.get("model")
    # The request that brought the results of a tool may have left the tools out.
    same_tools = ("tools" in held) == ("tools" in settings) or (
        "tools" in settings and match.index.last("tool_call")
    )
    return bool(same_model and same_tools) and same_prompt(match)


def same_prompt(match: Match) -> bool:
    """Whether most words of the shorter prompt are in the other. Times and numbers may change."""
    held, opening = match.view.instructions(), match.reading.opening
    if not (held and opening):
        return not (held or opening)
    if (text := getattr(held.event, "text", "")) == opening.text:
        return True
    old, new = set(_WORD.findall(text)), set(_WORD.findall(opening.text))
    return len(old & new) >= _ALIKE * min(len(old), len(new))


def mentions(match: Match) -> bool:
    """Whether its one message is about the session's last turn, which it quotes.

    Under another system prompt, the quotation may be all of it.
    """
    if len(match.events) != 1 or not isinstance(asked := match.events[0], UserTurn):
        return False
    texts = (getattr(record.event, "text", "") for record in match.view.current_run())
    return not match.asked and any(
        not same_prompt(match) if text == asked.text else len(text) > 3 and text in asked.text
        for text in filter(None, texts)
    )


def _settings(match: Match) -> dict[str, Any]:
    latest = match.view.latest("settings")
    return getattr(latest.event, "data", {}) if latest else {}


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
            if parent.id not in busy and not match.shared and follows_on(match):
                return parent, match
        elif about := [pair for pair in tried if pair[0].id in self._open and is_about(pair[1])]:
            parent, match = about[0]
        else:
            id = f"capture-{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(3)}"
            return _matched(Open(Stream(self._journal, id)), reading)
        # Side calls of one kind share a child, so that what they repeat is stored once.
        for stream, side in () if match.view.state.unanswered else sides:
            free = self._open[stream.id].parent == parent.id and stream.id not in busy
            if free and side.view.state.done and same_agent(side):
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
            goes_on = sure and continues(match)
            if goes_on and (not one.parent or match.follows or same_prompt(match)):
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
