"""Whose conversation a request is. That is given by a name or proven, and never guessed."""

import json
import re
import secrets
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from hashlib import blake2b
from itertools import count, islice
from typing import Any
from weakref import WeakKeyDictionary

from msgspec import Struct

from ..events import (
    Child,
    Erased,
    Erasure,
    Extra,
    Failure,
    Instructions,
    Record,
    Reply,
    Request,
    Retraction,
    ToolCall,
    ToolResult,
    UserTurn,
)
from ..folds.alignment import fingerprint, seq_of
from ..folds.effects import comparable
from ..formats import flat
from ..formats.payloads import obj
from ..journal.journal import Journal
from ..journal.pages import log_records
from ..journal.stream import Stream
from ..runs import branches, guard
from .matches import Match
from .requests import Reading, observations

_UNNAMED = re.compile(r"capture-\d{8}-\d{6}-[0-9a-f]+")
# How far back the log is read for conversations, and how many of them and their keys are kept.
_MOST_EVENTS, _MOST_SESSIONS, _MOST_KEYS = 10_000, 20_000, 200_000
# Of the sessions that share a key, a request is tried on the latest few, and on short ones only.
_MOST_TRIED, _MOST_COMPARED = 4, 200
# A question that is shorter may be anybody's greeting, and a call's id a count from 1.
_SHORTEST_QUESTION, _SHORTEST_ID = 10, 16
# For so long, the program may yet run a tool that another process's model asked for.
_CALLS_LAST = timedelta(hours=1)
# How many exchanges before the last one a key may hold.
_DEPTH = 3
_MOST_CHILDREN = 32
_WORD = re.compile(r"[^\W\d]+")
# The share of their words in which the prompts of one agent agree.
_ALIKE = 0.6


class Trail:
    """The end of a conversation, as hashes. A session's events and a request's give the same one.

    An exchange is a question and the latest reply to it. A key is a hash of the user and some of
    the trail, under which a request looks for its session.
    """

    def __init__(self, user: str | None, events: Iterable[Any] = ()) -> None:
        self.user, self.prompt, self.question, self.is_greeting = user, 0, 0, True
        # A few of the exchanges before the last one, latest first.
        self.past: tuple[int, ...] = ()
        # The latest reply's text, its calls, and the id of its last call if that looks random.
        self._reply: blake2b | None = None
        self._calls = self._call_id = 0
        self._has_result = False
        for event in events:
            self.add(event)

    def add(self, event: Any) -> None:
        match event:
            case Instructions(inline=False):
                self.prompt = fingerprint(event)
            case UserTurn():
                self.past = (self.exchange, *self.past[:_DEPTH]) if self._reply else self.past
                self.question, self._reply = fingerprint(event), None
                self.is_greeting = len(event.text.strip()) < _SHORTEST_QUESTION
            case Reply():
                # A reply that came in chunks, or was continued, goes on until a result comes.
                if self._has_result or not self._reply:
                    self._reply, self._has_result = blake2b(digest_size=8), False
                    self._calls = self._call_id = 0
                self._reply.update("".join(event.text.split()).encode(errors="replace"))
            case ToolCall(direct=False):
                self._calls = hash((self._calls, fingerprint(event)))
                self._call_id = hash(event.id) if len(event.id or "") >= _SHORTEST_ID else 0
            case ToolResult():
                self._has_result = True

    @property
    def exchange(self) -> int:
        return hash((self.question, self._reply.digest(), self._calls)) if self._reply else 0

    def keys(self) -> dict[int, bool]:
        """The most specific first, each with whether it tells one person from another."""
        if not (exchange := self.exchange):
            return {}
        keys = {self.key(self._call_id): True} if self._call_id else {}
        for depth in (_DEPTH, 1):
            if len(self.past) >= depth:
                keys[self.key(exchange, *self.past[:depth])] = True
        last = self.key(exchange, "under", self.prompt), self.key(exchange)
        return keys | dict.fromkeys(last, not self.is_greeting)

    def key(self, *parts: object) -> int:
        return hash((self.user, *parts))

    def question_key(self, why: str) -> int:
        return self.key(why, self.prompt, self.question)


def trail_of(reading: Reading, answer: Sequence[Any] = ()) -> Trail:
    """A request's trail through its last reply or result, or through the `answer` to it.

    Only as much of its end is parsed as that takes.
    """
    count = 2 * (_DEPTH + 2)
    while True:
        start = reading.reply_before_last(count)
        events = _as_history([*reading.after(start).values, *answer])
        while events and type(events[-1]) not in (Reply, ToolCall, ToolResult):
            events.pop()
        trail = Trail(reading.user, [reading.opening, *events])
        # The first exchange after `start` lacks its question, so it must lie beyond the depth.
        if not start or len(trail.past) > _DEPTH:
            return trail
        count *= 8


def _as_history(events: list[Any]) -> list[Any]:
    """With results that came as user text, and a conversation that came as one, taken apart."""
    events = list(events)
    for at, (turn, _) in reversed(observations(events).items()):
        events[at : at + 1] = turn, ToolResult()
    if events and type(events[0]) is UserTurn:
        events[:1] = flat.turns_in(events[0].text) or events[:1]
    return events


class _Conversation(Struct):
    """An unnamed session, last written `at`. It is filed under its `keys`, and its last `calls`.

    `own` has those of the keys that do not depend on what the last reply said.
    """

    trail: Trail
    at: datetime
    has_begun: bool = False
    keys: list[int] = []
    calls: list[int] = []
    own: list[int] = []


class Directory:
    """The unnamed conversations of a log, by what a request must hold to continue each.

    It learns of them by reading the log, so it knows those of other processes too. It has no text.
    """

    def __init__(self) -> None:
        self.has_erasures = False
        self._lock, self._position = threading.RLock(), -1
        self._sessions: OrderedDict[str, _Conversation] = OrderedDict()
        # The sessions that a request with each key would continue, latest last.
        self._waiting: dict[int, dict[str, None]] = {}
        self._owners: OrderedDict[int, str] = OrderedDict()
        # For each tool, the sets of arguments with which models have called it.
        self._signatures: dict[str, set[tuple[str, ...]]] = {}

    def catch_up(self, journal: Journal) -> None:
        store = journal.store
        upto = store.settled(max(self._position, store.last_position() - _MOST_EVENTS))
        with self._lock:
            after = max(self._position, upto - _MOST_EVENTS, 0)
            if after > self._position:
                erased = (record.session for record in journal.topic("erasure"))
                self.has_erasures = any(map(_UNNAMED.match, erased))
            for record in log_records(store, after, upto):
                if _UNNAMED.fullmatch(record.session):
                    self._add(journal, record)
            self._position = max(after, upto)

    def holders(self, key: int) -> tuple[list[str], bool]:
        """The latest sessions that wait at a key, and whether only one has ever had it."""
        with self._lock:
            latest = list(islice(reversed(self._waiting.get(key, {})), _MOST_TRIED))
            return latest, bool(self._owners.get(key))

    def owner(self, key: int) -> str | None:
        """The only session that ever had the key. It is "" if several have, and None if none."""
        with self._lock:
            return self._owners.get(key)

    def callers(self, wanted: ToolCall, own: Mapping[str, None]) -> set[str]:
        """Some of the sessions whose last reply has such a call: more than one, if there are."""
        found, oldest = set[str](), datetime.now(UTC) - _CALLS_LAST
        with self._lock:
            for names in self._signatures.get(wanted.name, ()):
                ids = reversed(self._waiting.get(_call_key(wanted, names), {}))
                live = (id for id in ids if id in own or self._sessions[id].at > oldest)
                found.update(islice(live, 2))
        return found

    def _add(self, journal: Journal, record: Record) -> None:
        id, event = record.session, record.event
        if not (one := self._sessions.pop(id, None)):
            head = journal.store.head(id)
            one = _Conversation(Trail(head.user if head else None), record.at)
        self._sessions[id], one.at, trail = one, record.at, one.trail
        # What the first request brought along is its past. Later extras are variations on it.
        trail.add(event.event if type(event) is Extra and not one.has_begun else event)
        one.has_begun |= type(event) in (UserTurn, Reply)
        keys, calls = one.keys, one.calls
        match event:
            case Reply():
                one.own = [trail.question_key("observed"), trail.key("reply", event.id or id)]
                # Gemini's SDK asks for the rest of a reply by sending the same request again.
                if event.stop == "length":
                    one.own.append(trail.question_key("retry"))
                keys = [*trail.keys(), *one.own]
            case ToolCall(direct=False):
                keys = [*trail.keys(), *one.own]
                names = tuple(sorted(obj(event.arguments)))
                self._signatures.setdefault(event.name, set()).add(names)
                calls = [*calls, _call_key(event, names)]
            case Failure():
                keys = [*keys, trail.question_key("retry")]
            case Request():
                calls = []
            case Retraction():
                left = Stream(journal, id).at(record.seq).visible()
                one.trail = Trail(trail.user, (each.event for each in left))
                keys, calls = [*one.trail.keys()], []
            case Erasure():
                self.has_erasures = True
        if kept := _kept_as(getattr(event, "data", None)):
            self._own(trail.key("conversation", kept), id)
        self._file(id, one, keys, calls)
        if len(self._sessions) > _MOST_SESSIONS:
            self._file(*self._sessions.popitem(last=False), [], [])

    def _file(self, id: str, one: _Conversation, keys: list[int], calls: list[int]) -> None:
        old, new = {*one.keys, *one.calls}, {*keys, *calls}
        for key in old - new:
            del self._waiting[key][id]
            if not self._waiting[key]:
                del self._waiting[key]
        for key in new - old:
            self._waiting.setdefault(key, {})[id] = None
            self._own(key, id)
        one.keys, one.calls = keys, calls

    def _own(self, key: int, id: str) -> None:
        self._owners[key] = id if self._owners.pop(key, id) == id else ""
        if len(self._owners) > _MOST_KEYS:
            self._owners.popitem(last=False)


_directories: WeakKeyDictionary[Journal, Directory] = WeakKeyDictionary()


def directory_of(journal: Journal) -> Directory:
    directory = _directories.get(journal) or _directories.setdefault(journal, Directory())
    directory.catch_up(journal)
    return directory


def place_unnamed(
    journal: Journal, reading: Reading, tags: dict[str, str] | None, cut: Callable[[Reading], None]
) -> Match:
    """The session that a request proves to be its own, or a child of that, or else a new one.

    `cut` stores the stream, if there is one, that the program left to send this request.
    """
    directory, trail = directory_of(journal), trail_of(reading)
    if trail.exchange and directory.owner(trail.key(trail.exchange)) is None:
        cut(reading)
        # Also if there was nothing to cut: the stream may have been stored a moment ago.
        directory.catch_up(journal)
    kept = directory.owner(trail.key("conversation", _kept_as(reading.settings)))
    if kept and (match := Match(Stream(journal, kept), reading)).owner == reading.user:
        return match
    for key, is_telling in _keys_of(reading, trail):
        ids, is_unique = directory.holders(key)
        for match in (Match(Stream(journal, id), reading) for id in ids):
            if match.owner != reading.user or match.index.asking or match.contradicts:
                continue
            is_proven, goes_on = is_unique and is_telling, _continues(match)
            if goes_on and (is_proven or _holds_all_of(match, tags)):
                return match
            if is_proven:
                return _child(match.stream, None, reading)
    match = Match(Stream(journal, new_session_id("capture-"), reading.user), reading)
    if directory.has_erasures:
        # Nothing is left to tell an erased conversation by, so any past may be one.
        match.withhold_the_past()
    return match


def new_session_id(prefix: str) -> str:
    return f"{prefix}{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(6)}"


def _keys_of(reading: Reading, trail: Trail) -> Iterator[tuple[int, bool]]:
    """Where to look for a request's session, and whether each key tells one person from another."""
    yield trail.key("reply", reading.continues), True
    yield from trail.keys().items()
    events = reading.after(0).values
    if observations(events):
        # Such a framework rewrites its replies too, so only the question is left to go by.
        yield trail.question_key("observed"), not trail.is_greeting
    asked = [event for event in _as_history(events) if type(event) is UserTurn]
    yield Trail(reading.user, [reading.opening, *asked[-1:]]).question_key("retry"), False


def _holds_all_of(match: Match, tags: dict[str, str] | None) -> bool:
    """Whether the session has nothing that the request lacks, so that joining leaks nothing."""
    reading, view, held = match.reading, match.view, match.held_settings
    differs = (held.get(k) != reading.settings.get(k) for k in ("metadata", "prompt_cache_key"))
    if view.seq > _MOST_COMPARED or any(differs):
        return False
    sent = [*filter(None, [reading.opening]), *reading.after(0).values]
    replies = "".join(event.text for event in sent if type(event) is Reply)
    text = "\n".join(getattr(event, "text", "") for event in sent)
    calls = {fingerprint(event) for event in sent if type(event) is ToolCall}
    media = {item for event in sent for item in getattr(event, "media", ())}

    def is_sent(record: Record) -> bool:
        match event := record.event.event if type(record.event) is Extra else record.event:
            case Child() | Erased():
                return False
            case ToolCall():
                return fingerprint(event) in calls or repr(event.id) in replies
            case UserTurn() if record.event is event and event.tags != tags:
                return False
            case Reply() if record.event is event:
                # A retry lacks the last reply, which broke off.
                is_retried = record.seq == view.state.spoken and not match.new
                return is_retried or event.text.strip() in replies + text
            case Instructions() | UserTurn() | Reply() | ToolResult():
                said = event.text
                is_said = flat.is_only_labels(said) or flat.has_whole(text, said.strip())
                return is_said and media.issuperset(getattr(event, "media", ()))
        return True

    return all(map(is_sent, view.visible()))


def _kept_as(settings: object) -> object:
    """The id under which the provider keeps the conversation, if it does."""
    named = obj(settings).get("conversation")
    return obj(named).get("id") or str(named or "")


def _call_key(call: ToolCall, names: tuple[str, ...]) -> int:
    given = comparable(obj(call.arguments))
    return hash((call.name, json.dumps({name: given.get(name) for name in names}, sort_keys=True)))


class Family:
    """A session whose name is known, and the children that its side calls went to, latest first.

    All of it is one user's, so here a guess costs no more than a call in the wrong place.
    """

    def __init__(self, root: Stream) -> None:
        self.root, self.lock = root, threading.RLock()
        # Until this capture has recorded a request, the program may have lost what came before.
        self.is_restarted = True
        # Each with the call that it was begun inside, if any.
        self.children: list[tuple[Stream, tuple[str, int] | None]] = []

    def members(self, running: guard.Attempt | None) -> list[Stream]:
        """The children of the call that is `running`, or with none, those of no call."""
        inside = running and (running.stream.id, running.seq)
        return [child for child, call in self.children if call == inside]

    def place(self, reading: Reading, running: guard.Attempt | None, busy: set[str]) -> Match:
        """The session or child that a request goes to. The `busy` are waiting for a response."""
        # Inside a tool, a request is never the conversation's own.
        main = None if running else Match(self.root, reading, adopts=True)
        is_free = self.root.id not in busy
        fitting = [main] if main and self._goes_on(main, is_free) else []
        # Concurrent conversations may make equal calls, so one that shares a turn comes first.
        if fitting and _shares_a_turn(fitting[0]):
            return fitting[0]
        sides = []
        for child in (child for child in self.members(running) if child.id not in busy):
            sides.append(side := Match(child, reading))
            is_its_own = side.follows or (_same_prompt(side) and not side.contradicts)
            if is_its_own and _continues(side):
                if _shares_a_turn(side):
                    return side
                fitting.append(side)
        if fitting:
            return fitting[0]
        if main and is_free and not main.shared and _follows_on(main):
            return main
        # Side calls of one kind share a child, so that what they repeat is stored once.
        for side in sides if main and not main.view.state.unanswered else ():
            if side.view.state.done and _same_agent(side):
                return side
        parent, call = (running.stream, running.seq) if running else (self.root, None)
        match = _child(parent, call, reading)
        entry = match.stream, (parent.id, call) if call else None
        self.children = [entry, *self.children[:_MOST_CHILDREN]]
        return match

    def _goes_on(self, main: Match, is_free: bool) -> bool:
        if not is_free and main.shared == 1 and main.question in main.twins:
            return False  # Two calls have begun at once with the same words.
        starts_over = self.is_restarted and main.went_back_to(restarted=True)
        return _continues(main) or bool(starts_over and _same_prompt(main))


def _child(parent: Stream, call: int | None, reading: Reading) -> Match:
    state = parent.now().state
    names: Iterator[str] = ("side" if number == 1 else f"side{number}" for number in count(1))
    made = (branches.child_at(parent, name, state.run, state.turn, call) for name in names)
    match = Match(next(child for child in made if child.now().seq == 1), reading)
    if any(parent.read(topic="erasure")):
        match.withhold_the_past()
    return match


def _shares_a_turn(match: Match) -> bool:
    return bool(match.start or match.follows or match.repeated_turns)


def _continues(match: Match) -> bool:
    """Whether it repeats part of the session and takes that further. A side call does not."""
    held, settings = match.held_settings, match.reading.settings
    if match.follows or not match.shared:
        return match.follows or _kept_as(held) == _kept_as(settings) != ""
    asked = match.flats.get(-1 if match.question is None else match.question)
    if asked and asked.quoted and match.begins_a_run:
        return bool(match.asked) and _same_prompt(match)
    # Only the conversation itself answers its calls, or keeps the replies that it was given.
    if not held or not match.view.state.replied or match.new - {match.question}:
        return True
    if held.get("tools") and not settings.get("tools"):
        return False
    return _same_prompt(match) or (match.anchored and match.begins_a_run and settings == held)


def _follows_on(match: Match) -> bool:
    """Whether a request that repeats nothing is still the session's next turn."""
    index, state = match.index, match.view.state
    if not (index.items and index.keys):  # It is new, or all of it is erased.
        return True
    if not _same_agent(match) or (state.unanswered and not match.reading.opening):
        return False
    if match.reading.opening or match.reading.settings.get("tools") or match.asked:
        return True
    # With no prompt to tell by, a lone message is a side call where the history used to be sent,
    # or if it quotes the last turn.
    if len(match.events) != 1:
        return True
    asked = getattr(match.events[0], "text", "")
    texts = (getattr(record.event, "text", "") for record in match.view.current_run())
    quotes = any(len(text) > 3 and text != asked and text in asked for text in texts)
    return not quotes and {*map(seq_of, index.items)}.isdisjoint(index.by_tag["reply"])


def _same_agent(match: Match) -> bool:
    held, settings = match.held_settings, match.reading.settings
    same_model = match.reading.opening or held.get("model") == settings.get("model")
    # The request that brought the results of a tool may have left the tools out.
    offers_again = "tools" in settings and match.index.last("tool_call")
    same_tools = offers_again or ("tools" in held) == ("tools" in settings)
    return bool(same_model and same_tools) and _same_prompt(match)


def _same_prompt(match: Match) -> bool:
    """Whether most words of the shorter prompt are in the other. Times and numbers may change."""
    held, opening = match.view.instructions(), match.reading.opening
    if not (held and opening):
        return not (held or opening)
    if (text := getattr(held.event, "text", "")) == opening.text:
        return True
    old, new = set(_WORD.findall(text)), set(_WORD.findall(opening.text))
    return len(old & new) >= _ALIKE * min(len(old), len(new))
