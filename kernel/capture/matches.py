"""A request against a session: what it repeats, and the events that store what is new in it."""

import re
import threading
from typing import Any

from msgspec.structs import replace

from ..events import (
    Erased,
    Erasure,
    Event,
    Extra,
    Instructions,
    Item,
    Record,
    Reply,
    Request,
    Resent,
    Settings,
    ToolCall,
    ToolResult,
    UserTurn,
    call_of,
    tag_of,
)
from ..folds.alignment import (
    LOST,
    SENT,
    Index,
    align,
    as_sent,
    changes,
    fingerprint,
    items_after,
    seq_of,
)
from ..folds.history import is_history, is_undo, visible
from ..formats import flat
from ..formats.flat import Extent, Flat
from ..journal.stream import Stream
from ..journal.view import View
from ..redaction.masking import redact_data
from ..runs.replies import new_settings
from ..store.codec import dump
from .requests import Parsed, Reading, observations, whole

_BYTES_PER_EVENT = 250
# The settings that programs change from one request to the next.
_VARYING = {"max_tokens", "max_completion_tokens", "max_output_tokens", "generationConfig"}
_VARYING |= {"temperature", "top_p", "seed", "tool_choice", "thinking", "reasoning", "options"}
# In a wire, the keys whose values are a provider's words and not anybody's text.
_FORMAL = {"role", "type", "status", "phase", "ttl", "id", "private", "detail"}
_FORMAL |= {"media_type", "mime_type", "mimeType", "format"}
_HOLE = re.compile(r"\$(?:json:(?:spaced|[^\w]*)|[a-z]+(?::\d+)*)")


def content(event: Any) -> int:
    """The same for two events that differ only in their ids and in their provider's form."""
    if isinstance(event, ToolCall):
        return fingerprint(event)
    return hash((type(event), event.text, getattr(event, "media", getattr(event, "inline", 0))))


def _exact(event: Any) -> int:
    return hash(dump(as_sent(event)))


class SessionIndex(Index):
    """A session through `seq` as hashes, so that a request is matched without reading it again.

    `items` are those of its last request, and it is `asking` until something comes of that.
    `claimed` is the last call that a marked tool took. Hold `lock` in and after `catch_up`.
    """

    def __init__(self) -> None:
        super().__init__()
        self.lock = threading.RLock()
        self.seq = self.claimed = 0
        self.asking = False
        # By seq, each message's hash as it was sent and that of its content.
        self.hashes: dict[int, tuple[int, int]] = {}
        self.extras: dict[int, int] = {}
        self.reply_ids: set[str] = set()
        self.items: list[Item] = []
        self.parsed = Parsed()

    def catch_up(self, view: View) -> bool:
        """False if an undo or an erasure has come, after which it has to be made anew."""
        new = list(view.read(self.seq)) if view.seq > self.seq else []
        if self.seq and any(is_undo(r.event) or type(r.event) is Erasure for r in new):
            return False
        shown = {record.seq for record in visible(reversed(new))}
        for record in new:
            self._take(record, record.seq in shown)
        self.seq = max(self.seq, view.seq)
        view.journal.cache.put((SessionIndex, view.id), self, self.seq * _BYTES_PER_EVENT)
        return True

    def _take(self, record: Record, shown: bool) -> None:
        event, seq, tag = record.event, record.seq, tag_of(record.event)
        self.asking = tag == "request" or (self.asking and tag not in ("reply", "failure"))
        if shown and (tag == "tool_started" or getattr(event, "repeats", None)):
            self.claimed = max(self.claimed, call_of(event) or 0)
        if tag in ("request", "damaged"):
            self.items = items_after(self.items, record)
        elif type(event) is Extra:
            self.extras[_exact(event.event)] = seq
        elif shown and tag in SENT and is_history(event) and not getattr(event, "direct", False):
            self.add(seq, event)
            if type(event) is not Erased:
                self.hashes[seq] = _exact(event), content(event)
            if type(event) is Reply and event.id:
                self.reply_ids.add(event.id)


class Match:
    """A request against a session. With `adopts`, an empty session takes in the request's past.

    Its first `start` messages are those of the `last` request, and `events` are the rest.
    """

    def __init__(self, stream: Stream, reading: Reading, *, adopts: bool = False) -> None:
        self.stream, self.reading = stream, reading
        # By index in `events`: those that join the history, and the user messages that quote it.
        self.new: set[int] = set()
        self.flats: dict[int, Flat] = {}
        # The new turn inside a question that quotes the conversation.
        self.asked: Extent | None = None
        kept = stream.journal.cache.get((SessionIndex, stream.id))
        self.index: SessionIndex = kept or SessionIndex()
        with self.index.lock:
            self.view = stream.now()
            while not self.index.catch_up(self.view):
                self.index = SessionIndex()
            self.last = self.index.parsed
            self.start = reading.shared_with(self.last)
            self.events = reading.after(self.start).values
            # The results that came as user text.
            self.observed = observations(self.events)
            self._weigh(self._pair(), adopts)
        self.owner = self.view.head and self.view.head.user
        latest = self.view.latest("settings")
        self.held_settings: dict[str, Any] = getattr(latest.event, "data", {}) if latest else {}

    @property
    def begins_a_run(self) -> bool:
        return self.question in self.new

    @property
    def repeated_turns(self) -> list[int]:
        return [at for at in self.twins if type(self.events[at]) is UserTurn]

    @property
    def contradicts(self) -> bool:
        """Whether it has a past that the session never had, or lacks a turn that is unanswered."""
        index, events = self.index, self.events
        if (turn := index.last("user")) > index.last("reply") and turn not in self.twins.values():
            return True
        return any(
            at not in self.twins
            and type(events[at]) in (UserTurn, Reply)
            and not self._is_context(at)
            and _exact(events[at]) not in index.extras
            for at in range(self.withheld, max(self.repeated_turns, default=0))
        )

    def withhold_the_past(self) -> None:
        """Store none of the history that the request brings, since it may be an erased one."""
        if replies := [at for at, event in enumerate(self.events) if type(event) is Reply]:
            has_new_question = (self.question or 0) > replies[-1]
            self.withheld = replies[-1] + 1 if has_new_question else len(self.events)
        self.is_wary = any(len(flat.turns_in(self.events[at].text)) > 1 for at in self.flats)

    def went_back_to(self, *, restarted: bool) -> int:
        """The seq from which the program has lost steps that ran a tool, or 0 if it has not.

        Only one that has `restarted` goes back by more than a run, or with another prompt.
        """
        index, events, state = self.index, self.events, self.view.state
        if not index.claimed or self.follows or self.observed:
            return 0
        held, opening = self.view.instructions(), self.reading.opening
        if not restarted and (held and content(held.event)) != (opening and content(opening)):
            return 0
        back = 0
        brings_nothing_new = len(events) - 1 in self.twins and not self.new
        if brings_nothing_new:
            quoted = (span.seq for found in self.flats.values() for span in found.quoted)
            reached = max(*self.twins.values(), *quoted, 0)
            back = next((seq for seq in index.by_tag["reply"] if seq > reached >= state.turn), 0)
        elif restarted and len(events) == 1 and not self.start and state.status != "completed":
            # A lone message starts over if it is the first turn that the last request held.
            first = min({*map(seq_of, index.items)} & {*index.by_tag["user"]}, default=0)
            back = first if index.keys.get(first) == fingerprint(events[0]) else 0
        return back if back < index.claimed else 0

    def _pair(self) -> list[int]:
        """Find the question, and the stored event that each message repeats.

        Gives the indexes of what the user and the model really said.
        """
        events, observed = self.events, self.observed
        spoken = (at for at, event in enumerate(events) if type(event) in (UserTurn, Reply))
        said = [at for at in spoken if at not in observed]
        given = [None if type(event) is Instructions else event for event in events]
        # A reply that came back in chunks is matched whole, at its first.
        rows = self.reading.chunked(events)
        for row in rows:
            for at in row:
                given[at] = whole(events, row) if at == row[0] else None
        if len(events) - 1 in observed:
            said = [at for at in said if type(events[at]) is Reply]
        elif said and type(events[-1]) is Reply:
            last = next(at for at in reversed(said) if given[at])
            if self._is_prefill(given[last]):
                given[last], said = None, said[: said.index(last)]
        for at, (turn_inside, _) in observed.items():
            given[at] = turn_inside
        # The user message that the model is to answer.
        self.question = said[-1] if said and type(events[said[-1]]) is UserTurn else None
        if self.question is not None:
            given[self.question] = None
        found = align(self.index, given)
        # By index: the seq of the call that a new result answers, and of what a message repeats.
        self.calls = found.answers
        self.twins = {at: seq for at, seq in enumerate(found.seqs) if seq}
        self.twins |= {at: self.twins[row[0]] for row in rows if row[0] in self.twins for at in row}
        first_is_strange = events and type(given[0]) is UserTurn and 0 not in self.twins
        if first_is_strange and (turn := self._quotes(0).turn):
            self.twins[0] = turn
        if self.question is not None:
            self._pair_question(self.question, alone=len(said) == 1 and not self.start)
        return said

    def _pair_question(self, at: int, *, alone: bool) -> None:
        index, event, state = self.index, self.events[at], self.view.state
        turn, last_matched = index.last("user"), max(self.twins.values(), default=0)
        # The same request again: after an error, for another answer, or for the rest of one.
        succeeded = state.replied and state.status != "failed"
        last_turn_unanswered = index.last("reply") < turn
        stops_before_last_turn = 0 < last_matched < turn
        sent_alone_after_no_success = not last_matched and not succeeded
        is_retry = last_turn_unanswered or stops_before_last_turn or sent_alone_after_no_success
        is_retry = is_retry or "continuationToken" in self.reading.settings
        is_last_turn = (
            is_retry and last_matched < turn and index.keys.get(turn) == fingerprint(event)
        )
        if not is_last_turn and (alone or last_turn_unanswered):
            found = self._quotes(at)
            if alone and not event.media:
                self.asked = flat.new_turn(event.text, found.quoted, answered=state.replied)
            is_last_turn = found.turn == turn > 0 and not (self.asked or state.replied)
        if is_last_turn:
            self.twins[at] = turn
        else:
            self.new.add(at)

    def _weigh(self, said: list[int], adopts: bool) -> None:
        """Work out how closely the request fits the session, and what of it is to be stored."""
        index, twins, reply = self.index, self.twins, self.index.last("reply")
        anchors = [at for at, seq in twins.items() if seq >= reply and seq in index.keys]
        is_empty = not (reply or index.last("user"))
        if (anchors or (adopts and is_empty)) and not self.observed:
            self._adopt(max(anchors, default=-1), max(said, default=-1))
        self.new.update(self.calls)
        # Whether it names a reply of the session by its id, and whether it holds the last reply.
        self.follows = self.reading.continues in index.reply_ids
        is_linked = self.follows or bool(self.calls)
        self.anchored = is_linked or bool(anchors) or (reply > 0 and reply in twins.values())
        # How many of its turns and replies the session has.
        known = (self.events[at] for at, seq in twins.items() if seq in index.keys)
        self.shared = self.start + is_linked + sum(type(e) in (UserTurn, Reply) for e in known)
        self.shared += sum(len(found.quoted) for found in self.flats.values())
        # The first `withheld` events may repeat erased text, and are not stored. Those are the ones
        # before an erased message, or before a past that was withheld. Nor, if it `is_wary`, is
        # what a text quotes.
        self.withheld = max((at for at, seq in twins.items() if index.is_erased(seq)), default=0)
        self.is_wary = LOST in index.items
        if self.is_wary:
            self.withheld = max(self.withheld, min(twins, default=0))

    def _is_prefill(self, last: Any) -> bool:
        """Whether a last reply is the start of an answer, and not the one that the model gave."""
        index, state = self.index, self.view.state
        ends_on_reply = index.last("tool_result") < state.spoken == index.last("reply")
        is_paused = ends_on_reply and not (state.replied or state.unanswered)
        return not (is_paused or index.keys.get(index.last("reply")) == fingerprint(last))

    def _quotes(self, at: int) -> Flat:
        event = self.events[at]
        found = flat.quoted_in(event.text, () if event.media else self.view.backward())
        if not event.media:
            self.flats[at] = found
        return found

    def _is_context(self, at: int) -> bool:
        """Of several user messages in a row, the first are a summary or other context."""
        return [type(event) for event in self.events[at : at + 2]] == [UserTurn, UserTurn]

    def _adopt(self, after: int, upto: int) -> None:
        """Take in the turns that were made while nothing was recording, with their calls."""
        adopted = False
        for at, event in enumerate(self.events):
            if type(event) in (UserTurn, Reply):
                adopted = after < at <= upto and at not in self.twins and not self._is_context(at)
            if adopted and type(event) is not Instructions and at not in self.twins:
                self.new.add(at)


class Writing:
    """The `events` that store a request after its match's view, and what to keep as `parsed`.

    With `instructs`, a changed system prompt becomes the session's instructions.
    """

    def __init__(self, match: Match, tags: dict[str, str] | None, *, instructs: bool) -> None:
        self._match, self._index, self._tags = match, match.index, tags
        self._extras: dict[int, int] = {}
        view, reading, last = match.view, match.reading, match.last
        self.events: list[Event] = []
        opening = [self._opening(reading.opening, instructs)] if reading.opening else []
        stated = view.journal.policy.encode([Settings(reading.settings)])[0][0]
        varied = _varied(match.held_settings, getattr(stated, "data", {}))
        self.events += [] if varied else new_settings(view, stated)
        items = last.before(match.start)
        lengths = [len(items)]
        for at in range(len(match.events)):
            items += self._items(at)
            lengths.append(len(items))
        if observed := match.observed.get(len(match.events) - 1):
            for call in view.state.unanswered:
                self._add_result(ToolResult(observed[1]), call.seq)
        stops = {n: last.stops[n] for n in list(last.stops)[-4:] if n < match.start}
        stops |= {n: lengths[count] for n, count in reading.after(match.start).stops.items()}
        self.parsed = Parsed(reading.hashes, items, stops)
        parts = changes(self._index.items, [*opening, *items])
        self.events.append(Request(reading.format, parts, reading.follows, varied))

    def _opening(self, prompt: Instructions, instructs: bool) -> Item:
        held = self._match.view.instructions()
        if held and content(held.event) == content(prompt):
            return self._repeat(prompt, held.seq, (_exact(held.event), content(prompt)))
        return self._add(prompt) if instructs else self._extra(prompt)

    def _items(self, at: int) -> list[Item]:
        """What stands for one message in the `Request`."""
        match, event = self._match, self._match.events[at]
        found = match.flats.get(at)
        asked = match.asked if at == match.question else None
        if found and (asked or (found.quoted and at not in match.new)):
            turn = asked and self._add(UserTurn(event.text[asked.start : asked.end], self._tags))
            spans = [*found.quoted, asked._replace(seq=turn)] if asked and turn else found.quoted
            return self._pieces(event, spans, found.erased)
        if at in match.new:
            if isinstance(event, ToolResult):
                return [self._add_result(event, match.calls.get(at))]
            return [
                self._add(replace(event, tags=self._tags) if type(event) is UserTurn else event)
            ]
        if (seq := match.twins.get(at)) is None:
            return [LOST if at < match.withheld else self._extra(event)]
        is_erased = self._index.is_erased(seq)
        return [seq if is_erased else self._repeat(event, seq, self._index.hashes[seq])]

    def _add(self, event: Event) -> int:
        """Gives the seq that it will have."""
        self.events.append(event)
        return self._match.view.seq + len(self.events)

    def _add_result(self, result: ToolResult, seq: int | None) -> int:
        call = self._match.view.call(seq) if seq else None
        # Its tool was started and never came back, so this is the program's own word for that.
        kind = "UncertainCall" if call and (call.attempts or call.doubt == "equal") else None
        return self._add(replace(result, call=seq, error_type=kind))

    def _repeat(self, event: Any, seq: int, hashes: tuple[int, int]) -> Item:
        """The stored event's seq, with the message's own form if only that differs."""
        if _exact(event) == hashes[0]:
            return seq
        name = event.name if isinstance(event, ToolResult) else None
        resent = Resent(seq, event.wire, getattr(event, "id", None), name)
        fits = content(event) == hashes[1] and as_sent(event, resent) == as_sent(event)
        return resent if fits and _is_bare(event.wire and event.wire.data) else self._extra(event)

    def _extra(self, event: Any) -> int:
        key = _exact(event)
        if not (seq := self._index.extras.get(key) or self._extras.get(key)):
            seq = self._extras[key] = self._add(Extra(event))
        return seq

    def _pieces(self, message: UserTurn, spans: list[Extent], erased: int) -> list[Item]:
        """The message with no text, and then each piece of its text as a negative seq."""
        items: list[Item] = [self._extra(replace(message, text=""))]
        text, done = message.text, 0
        for span in (*spans, Extent(len(text), len(text))):
            if gap := text[done : span.start]:
                unsafe = (erased or self._match.is_wary) and not flat.is_only_labels(gap)
                items.append(-(erased if unsafe else self._extra(UserTurn(gap))))
            if piece := text[span.start : span.end]:
                items.append(-(span.seq or self._extra(UserTurn(piece))))
            done = span.end
        return items


def _varied(held: dict[str, Any], stated: dict[str, Any]) -> dict[str, Any] | None:
    """The settings that differ, if they can go with the request and spare storing the schemas."""
    changed = {name: value for name, value in stated.items() if held.get(name, ()) != value}
    if not (changed and held.get("tools") and held.keys() <= stated.keys()):
        return None
    has_no_secret = changed.keys() <= _VARYING and redact_data(changed) == changed
    return changed if has_no_secret else None


def _is_bare(form: Any, key: str = "") -> bool:
    """Whether a wire holds no content, and so may outlive the erasure of its event."""
    if isinstance(form, dict):
        return all(_is_bare(value, name) for name, value in form.items())
    if isinstance(form, list):
        return all(_is_bare(value, key) for value in form)
    if isinstance(form, str):
        return not form or key in _FORMAL or bool(_HOLE.fullmatch(form))
    return form is None or isinstance(form, bool) or key == "index"
