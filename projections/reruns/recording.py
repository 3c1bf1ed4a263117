"""What a session recorded, as the steps that a rerun must take again."""

import ast
import json
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from math import inf
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from kernel.errors import NotFound
from kernel.events import (
    Child,
    Custom,
    Damaged,
    Decision,
    Erased,
    Event,
    Failure,
    Item,
    Note,
    Record,
    Reply,
    Request,
    ToolCall,
    ToolResult,
    ToolStarted,
    UserTurn,
    call_of,
    tag_of,
)
from kernel.folds import Place, is_rewritten, is_undo, items_after, visible
from kernel.inputs import SCOPES
from kernel.journal import Stream, parent_of
from kernel.log import Log, Session, journal_of, stream_of
from kernel.redaction import mask
from kernel.runs import describe_error, distinct_notes, not_withdrawn, note_events, note_of

# How the SDKs of OpenAI, Google and Anthropic word a call that the provider has refused.
_REFUSALS = [
    re.compile(rf"\w+Error: {wording}", re.DOTALL)
    for wording in (
        r"Error code: (?P<status>\d{3})(?: - )?(?P<said>.*)",
        r"(?P<status>\d{3}) [A-Z_]+\. (?P<said>.*)",
        r"(?P<status>[45]\d\d) (?P<said>.*) \((?P<details>(?:\w+: [^,]*, )*path: .*)\)$",
    )
]
_UNREACHED = ("APIConnectionError", "APITimeoutError")
_SPOKEN = ("user", "reply", "tool_call", "tool_result", "request", "extra", "damaged")
_NEEDED = (*_SPOKEN, "system", "settings")


@dataclass(eq=False)
class RecordedCall:
    """A tool call. It was `claimed` if the kernel saw it run, and `fatal` if it ended a run.

    One that was `spared` came to the guard too, but an equal call stood in for it. `wrote` has the
    application's own events that were appended while it ran, and `ended` is its result's seq.
    """

    session: str
    seq: int
    made: ToolCall
    result: ToolResult | None = None
    ended: int = 0
    claimed: bool = False
    spared: bool = False
    fatal: bool = False
    wrote: list[Event] = field(default_factory=list)
    used: bool = False

    @property
    def place(self) -> Place:
        return self.session, self.seq

    @property
    def guarded(self) -> bool:
        return self.claimed or self.spared

    def is_made_up(self, offered: Collection[str]) -> bool:
        """Whether it failed since the model asked for a tool that is none of those `offered`."""
        is_unknown = offered and self.made.name not in offered
        return bool(is_unknown and self.result and self.result.failed)


class Setup(Struct, frozen=True):
    """A request less its conversation: the system prompt, any later ones, and the settings."""

    prompts: list[str | None]
    settings: dict[str, Any]


class Requests:
    """A session's captured requests. Each is stored as the changes from the one before.

    Only the one that was last asked for is spelt out, since all of them would take memory by the
    square of the session's length.
    """

    def __init__(self, records: list[Record]) -> None:
        self.stored = {record.seq: record for record in records}
        self._chain = [r for r in records if tag_of(r.event) in ("request", "damaged")]
        self._done, self._items = 0, list[Item]()

    def items_of(self, request: Record) -> list[Item]:
        chain = self._chain
        if self._done and chain[self._done - 1].seq > request.seq:
            self._done, self._items = 0, []
        while self._done < len(chain) and chain[self._done].seq <= request.seq:
            self._items = items_after(self._items, chain[self._done])
            self._done += 1
        return self._items


class CapturedRequest(NamedTuple):
    """A `request`, one `among` its session's, with the session's `settings` and its `own`."""

    request: Record
    among: Requests
    settings: dict[str, Any]
    own: dict[str, Any]


@dataclass(eq=False)
class RecordedStep:
    """A recorded model call: its reply and the calls in that, or its failure.

    If it was captured, the whole of what was `asked` is known, and what `broke` off its stream.
    `early` has the tools that the program ran while the reply was still coming. In an updated
    fixture, `setup` stands in for the prompts and settings that its events have, and `window` is
    a digest of the messages that fit beside the new prompt, if those are not the receipt's.
    """

    chat: Session
    record: Record
    event: Reply | Failure
    asked: CapturedRequest | None
    calls: list[RecordedCall] = field(default_factory=list)
    early: list[RecordedCall] = field(default_factory=list)
    broke: Failure | None = None
    setup: Setup | None = None
    window: str | None = None
    used: bool = False

    @property
    def place(self) -> Place:
        return self.record.session, self.record.seq

    @property
    def events(self) -> list[Event]:
        return [self.event, *(call.made for call in self.calls)]


class Recording:
    """The history of a session, or one `run` of it, with its children.

    What happened inside a tool is left out, unless that tool is one of the `live_tools`.
    `before` has the records that lead up to it, and `lost` those that cannot be read.
    `unanswered` has a step for each session's last request, if nothing came of that.
    """

    def __init__(
        self, chat: Session, run: int | None, live_tools: Collection[str], after: int = 0
    ) -> None:
        self.chat, self._live_tools = chat, live_tools
        self.steps: list[RecordedStep] = []
        self.calls: list[RecordedCall] = []
        self.lost: list[Record] = []
        self.unanswered: list[RecordedStep] = []
        if not (records := whole(stream_of(chat))):
            raise NotFound(f'Session "{chat.id}" has no events. `kernel sessions` lists others.')
        opening, last = (after + 1, len(records)) if after else _bounds(chat.id, records, run)
        # A program may use a tool to make its first request, such as a search.
        direct = (r.seq for r in records[after:opening] if getattr(r.event, "direct", False))
        first = next(direct, opening) if run is None else opening
        self.before, self.last = records[: first - 1], last
        self._start = records[first - 1].position
        self._end = records[last].position if last < len(records) else inf
        self.records = records[:last]
        taken = self._take(chat, self.records, first)
        self.steps.sort(key=_as_sent)
        acted = {r.run for r in taken if tag_of(r.event) in ("reply", "tool_call", "failure")}
        said = (record for record in taken if record.seq >= opening)
        turns = [(r.run, r.event.text) for r in said if isinstance(r.event, UserTurn)]
        # A transcript may end with a goodbye that nobody answered.
        while turns and turns[-1][0] not in acted:
            turns.pop()
        self.inputs = [text for _, text in turns]

    @classmethod
    def of_sessions(
        cls, log: Log, sessions: Mapping[str, int], live_tools: Collection[str]
    ) -> "Recording | None":
        """What one program did in these sessions, each after the seq that is given."""
        chats = ((log.session(id), after) for id, after in sessions.items())
        parts = [cls(c, None, live_tools, at) for c, at in chats if stream_of(c).now().seq > at]
        if not parts:
            return None
        joined, *others = parts
        for name in ("steps", "calls", "lost", "unanswered", "inputs", "records"):
            getattr(joined, name).extend(each for part in others for each in getattr(part, name))
        joined.steps.sort(key=_as_sent)
        return joined

    def calls_to(self, name: str) -> list[RecordedCall]:
        return [call for call in self.calls if call.made.name == name]

    def raised_too(self, error: BaseException) -> bool:
        """Whether the recorded agent ended a run with this exception."""
        text, _, _ = describe_error(error)
        # An SDK has its own words for a call that the provider refused.
        status = getattr(error, "status_code", None) or getattr(error, "code", None) or -1
        failures = (r.event for r in self.records if isinstance(r.event, Failure))
        return any(mask(f.error) == mask(text) or f.status == status for f in failures)

    def notes_for(self, step: RecordedStep | None) -> list[Record]:
        """The notes that its context held. With no receipt, those in force at the start."""
        if step and (receipt := getattr(step.event, "receipt", None)) and receipt.notes:
            journal = journal_of(self.chat.log)
            found = (Stream(journal, id).record(seq) for id, seqs in receipt.notes for seq in seqs)
            return [record for record in found if record and isinstance(record.event, Note)]
        return self._notes_at_start

    @cached_property
    def _notes_at_start(self) -> list[Record]:
        """Empty if any receipt lists notes, since a context that lists none then had none."""
        receipts = (getattr(step.event, "receipt", None) for step in self.steps)
        if any(receipt and receipt.notes for receipt in receipts):
            return []
        journal, user = journal_of(self.chat.log), self.chat.user_id
        events = (record for scope in SCOPES for record in note_events(journal, scope, user))
        kept = distinct_notes(not_withdrawn(r for r in events if r.position < self._start))
        return [record for record in kept if not note_of(record).held]

    def _take(self, chat: Session, records: list[Record], first: int) -> list[Record]:
        """Add the steps and calls of one session from seq `first`, and those of its children."""
        # When a framework shortens its history, what happened still stands, and only once.
        happened = (r for r in reversed(records) if not getattr(r.event, "rewrite", False))
        shown = [record for record in visible(happened) if not is_rewritten(record.event)][::-1]
        requests = dict(_requests(records))
        calls: dict[int | None, RecordedCall] = {}
        skipped: set[int] = set()
        running, taken = None, []
        step: RecordedStep | None = None
        for record in shown:
            is_in_time = chat is self.chat or self._start <= record.position < self._end
            if record.seq < first or not is_in_time:
                continue
            event, outer, tag = record.event, call_of(record.event), tag_of(record.event)
            call = calls.get(outer)
            is_inside = outer in skipped or (tag == "tool_call" and outer and not self._runs(call))
            if running and not running.result and (is_inside or tag in ("custom", "note", "child")):
                # Each keeps its place, since a context may name later events by their seq.
                running.wrote.append(event if type(event) is Custom else Custom(tag))
            if is_inside:
                skipped.add(record.seq)
                continue
            taken.append(record)
            match _as_refusal(event) or event:
                case Erased() | Damaged() if tag in _NEEDED:
                    self.lost.append(record)
                case Reply(request=None, stop=None) if requests:
                    step = None  # A captured request brought it along. No model call gave it here.
                case Failure(request=n) as broke if step and step.asked and step.event.request == n:
                    step.broke = broke
                case Failure(error=error) if not _as_refusal(event):
                    for each in calls.values():
                        each.fatal |= bool(each.result and each.result.error == error)
                case Reply() | Failure() as said:
                    step = RecordedStep(chat, record, said, requests.get(said.request))
                    self.steps.append(step)
                    since = map(calls.get, range(said.request or record.seq, record.seq))
                    step.early = [each for each in since if each and each.made.direct]
                case ToolCall() as made:
                    call = calls[record.seq] = RecordedCall(chat.id, record.seq, made)
                    self.calls.append(call)
                    if step and not made.direct:
                        step.calls.append(call)
                case ToolStarted() if call:
                    running, call.claimed = call, True
                case ToolResult() as result if call and not call.result:
                    call.result, call.ended = result, record.seq
                    call.spared |= result.repeats is not None
                case Decision(equals=equal) if call:
                    call.spared |= equal is not None
        last = next((r for r in reversed(taken) if type(r.event) is Request), None)
        if last and not (step and step.event.request == last.seq):
            nothing = Failure("No response came.", request=last.seq)
            self.unanswered.append(RecordedStep(chat, last, nothing, requests[last.seq]))
        for link in (record.event for record in shown if isinstance(record.event, Child)):
            if link.call is None or self._runs(calls.get(link.call)):
                child = chat.log.session(link.session)
                if parent_of(stream_of(child)):
                    self._take(child, whole(stream_of(child)), 1)
        return taken

    def _runs(self, call: RecordedCall | None) -> bool:
        return call is not None and call.made.name in self._live_tools


def _as_sent(step: RecordedStep) -> int:
    """In this order, the first of equal requests gets the reply that the first got."""
    return (step.asked.request if step.asked else step.record).position


def whole(stream: Stream) -> list[Record]:
    """A record for every seq, each under the session's own name although a fork shares it."""
    records: list[Record] = []
    for record in stream.read():
        record = replace(record, session=stream.id)
        lost = range(len(records) + 1, record.seq)
        records += [*(replace(record, seq=seq, event=Damaged()) for seq in lost), record]
    return records


def _requests(records: list[Record]) -> Iterator[tuple[int | None, CapturedRequest]]:
    among, settings = Requests(records), dict[str, Any]()
    for record in records:
        if tag_of(record.event) == "settings":
            settings = getattr(record.event, "data", {})
        elif isinstance(record.event, Request):
            yield record.seq, CapturedRequest(record, among, settings, record.event.settings or {})


def _bounds(session: str, records: list[Record], run: int | None) -> tuple[int, int]:
    """The first and last seq of a run, or of all the runs that the agent itself made."""
    turns = [r for r in records if tag_of(r.event) == "user" and not is_rewritten(r.event)]
    if run is None:
        # A first captured request may bring a past with it, such as examples or a history file.
        tags = [tag_of(record.event) for record in records]
        sent = tags.index("request") if "request" in tags else 0
        if any(getattr(record.event, "receipt", None) for record in records[:sent]):
            sent = 0
        first = max((turn.seq for turn in turns if turn.seq <= sent), default=0)
        spoken = (seq for seq, tag in enumerate(tags, 1) if tag in _SPOKEN)
        return first or next(spoken, 1), len(records)
    if not (turn := next((turn for turn in turns if turn.run == run), None)):
        raise NotFound(f'Session "{session}" has no run {run}. `kernel runs` lists its runs.')
    undos = (r for r in records if is_undo(r.event) and r.event.run is not None)
    ends = [*turns, *(r for r in undos if not getattr(r.event, "rewrite", False))]
    return turn.seq, min((r.seq - 1 for r in ends if r.seq > turn.seq), default=len(records))


def _as_refusal(event: object) -> Failure | None:
    """The failure, if it is that of a model call, with the status that an SDK's error names."""
    if not isinstance(event, Failure):
        return None
    if event.request or event.status or event.error_type in _UNREACHED:
        return event
    if not (found := next(filter(None, (form.match(event.error) for form in _REFUSALS)), None)):
        return None
    # Some print the whole body as a Python value, and others only parts of it.
    details = dict(re.findall(r"(\w+): ([^,]*)", found.groupdict().get("details", "")))
    error = {"message": found["said"], "type": details.get("type")}
    body = json.dumps({"error": error, "request_id": details.get("request_id")})
    with suppress(ValueError, SyntaxError, TypeError):
        body = json.dumps(dict(ast.literal_eval(found["said"])))
    return replace(event, status=int(found["status"]), traceback=body)
