"""The window: the end of a session that a context needs, and what has been worked out from it.

One request usually repeats the one before it. So the window is kept with the session's tail, and
the next context prices, digests and renders only what is new. Nothing depends on its being kept.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from hashlib import sha256
from itertools import islice, takewhile
from operator import attrgetter
from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace

from kernel import receipts_v1
from kernel.events import (
    Done,
    Failure,
    Instructions,
    Receipt,
    Record,
    Reply,
    Summary,
    UserTurn,
    tag_of,
)
from kernel.folds import History, since
from kernel.formats import Spoken, Writer, without_reasoning, writer_for
from kernel.journal import View
from kernel.redaction import keyed
from kernel.store import dump

from ..conversation import Arrangement, arrange
from .plan import Step, continued, steps_of
from .summary import SentSummary, summary_cost
from .tokens import Meter, answered_by, due_in

# How far back to look for what to send, when no stored summary is nearer.
_HORIZON = 1024
# A summary takes in all that lies before that, unless it is so much that the agent would stall.
_MOST_SUMMARISED = 7000
_FIRST_EVENTS = 64
# System messages count as part of the opening only among this many first events.
_OPENING = 16
# Salts are read in one query for each stretch of this many events.
_NEARBY = 256
# An estimate of the memory that a window keeps beside its records.
_BYTES_PER_TOKEN = 16
_place = attrgetter("session", "seq")


class Window(Struct):
    """A session through seq `seen`, as contexts with these `options` need it."""

    options: object
    # What holds until the view is next `revised`, or a summary is `stored`, through seq `covered`.
    revised: int = -1
    leading: list[Record] = []
    opening: list[Record] = []
    opening_cost: int = 0
    stored: Record | None = None
    stored_cost: int = 0
    covered: int = 0
    seen: int = 0
    # The history after seq `horizon`, folded from that many `visible` records.
    horizon: int = 0
    visible: int = 0
    history: History = field(default_factory=History)
    records: list[Record] = []
    # What may be sent, which begins after seq `after`, and the same in steps.
    after: int = 0
    sendable: list[Record] = []
    steps: list[Step] = []
    # Of the last request: its start, and its summary with what that was made for.
    prefix: "Prefix | None" = None
    sent_summary: tuple[object, SentSummary] = (None, SentSummary())

    @staticmethod
    def take(view: View, options: object, meter: Meter, summarising: bool) -> "Window":
        """The session's window, which no other thread can have until it is put back."""
        old: Window | None = view.derived.pop("window", None)
        if old is None or old.options != options or old.seen > view.seq:
            old = Window(options)
        first = leading(view) if old.seen < min(view.seq, _OPENING) else old.leading
        latest = view.summary() if summarising else None
        if (view.revised, first, latest) == (old.revised, old.leading, old.stored):
            return old
        # The old steps only lend their shortened results, and a prefix is checked before its use.
        new = Window(options, view.revised, first, steps=old.steps, prefix=old.prefix)
        new.opening, new.stored = opening(view, first), latest
        new.opening_cost = sum(meter.cost(record.event) for record in new.opening)
        if stored := summary_of(new.stored):
            new.covered, new.stored_cost = stored.upto, summary_cost(meter, stored.text)
        return new

    def put_back(self, view: View, tokens: int) -> None:
        view.derived["window"] = self
        view.reserve(self.horizon, tokens * _BYTES_PER_TOKEN)

    def advance(self, view: View, asked: Receipt, meter: Meter, summarising: bool) -> None:
        """Take in what is new, reading no further back than the budget and turns `asked` need."""
        self.seen, budget, turns = view.seq, asked.budget, asked.turns
        # Only a budget lets a stored summary take the place of runs that were asked for.
        least = self.covered if budget is not None or turns is None else 0
        wanted = least if turns is None else max(least, _before_runs(view, turns, least))
        oldest = min(self.covered, wanted) if summarising else wanted
        reach = _HORIZON
        while True:
            # The horizon moves in strides, so that the start of the request does not creep.
            stride, end = reach // 8, wanted if budget is None else self.seen
            self._read(view, max(oldest, (end - reach) // stride * stride))
            self.after = wanted
            if wanted < self.horizon:
                starts = (r.seq for r in self.records if tag_of(r.event) in ("user", "reply"))
                self.after = next(starts, self.seen + 1) - 1
            self._divide(view, meter, asked.past_tools)
            if self.after == wanted or sum(s.cost - s.output for s in self.steps) > (budget or 0):
                return
            reach *= 4

    def uncovered(self, view: View, cut: int) -> tuple[list[Record], range]:
        """What a summary through seq `cut` adds to the stored one, and the seqs that it skips."""
        records = [record for record in self.records if self.covered < record.seq <= cut]
        if self.horizon <= self.covered:
            return records, range(0)
        whole = self.horizon - self.covered <= _MOST_SUMMARISED
        reached = self.horizon if whole else self.covered + _FIRST_EVENTS
        first = View.of_past(view, reached).history(self.covered)
        first = [r for r in view.still_visible(first) if r not in self.opening]
        return first + records, range(reached + 1, self.horizon + 1)

    def _read(self, view: View, horizon: int) -> None:
        if horizon != self.horizon:
            self.horizon, self.history, self.visible = horizon, History(), 0
        visible = view.visible(horizon)
        self.history, self.visible = self.history.followed_by(visible[self.visible :]), len(visible)
        self.records = without_leading(self.history.records, self.leading)

    def _divide(self, view: View, meter: Meter, past_tools: bool) -> None:
        """Only the steps that have changed since the last context are priced again."""
        whole, known, steps = since(self.records, self.after), self.sendable, None
        self.sendable = whole if past_tools else without_past_tools(whole)
        if known and self.sendable[: len(known)] == known:
            new = self.sendable[len(known) :]
            steps = continued(self.steps, new, meter) if new else self.steps
        if steps is None:
            pin = pin_for(view, whole, self.after, summary_of(self.stored))
            bulky = {each.seq: each for step in self.steps for each in step.bulky}
            steps = steps_of(self.sendable, pin, meter, bulky)
        self.steps = steps


class Prefix(Struct):
    """The first records of a request, with their tokens, their digest and their messages.

    The digest runs through the request from its start. Where it reaches a reply with the value
    that the reply's receipt holds, all before that reply is as the model saw it, so its signed
    thinking may be sent back. Other replies are `sent` without it, unlike those that were `given`.
    """

    version: int
    # The seq up to which the request is the plain history, which a reply with no receipt saw.
    plain_upto: int
    # What is digested in place of the messages that the context adds, by their text.
    stand_ins: Mapping[str, bytes]
    # The stand-ins of the notes and the summary, which equal records may differ in.
    key: list[bytes]
    given: list[Record] = []
    sent: list[Record] = []
    tokens: int = 0
    hash: Any = field(default_factory=sha256)
    # The seq of the last reply from Claude, whose thinking may depend on `plain_upto`.
    last_reply: int = 0
    ends_on_a_reply: bool = False
    # For each format, how many records are written, and their writer. Longer prefixes share it.
    writers: dict[str, tuple[int, Writer]] = {}

    def through(
        self, view: View, records: list[Record], lasting: int, meter: Meter, kept: "Prefix | None"
    ) -> tuple["Prefix", "Prefix"]:
        """From an empty prefix, that of all `records`, and one to keep for the next request.

        Only the first `lasting` records may come again. The one that was `kept` is used if it fits.
        """
        start = self
        if kept and kept.leads(records, lasting, self):
            start = replace(kept, plain_upto=self.plain_upto, stand_ins=self.stand_ins)
        ends_a_turn = lasting == len(records) or type(records[lasting].event) is UserTurn
        if ends_a_turn and (part := records[len(start.given) : lasting]):
            arranged = arrange(part, version=self.version)
            if not (arranged.repairs and _awaits_more(part, arranged)):
                start = start.followed_by(view, part, arranged, meter)
        if not (rest := records[len(start.given) :]):
            return start, start
        return start.followed_by(view, rest, arrange(rest, version=self.version), meter), start

    def leads(self, records: list[Record], lasting: int, empty: "Prefix") -> bool:
        """Whether `empty` would become this prefix on its way through `records`."""
        size, last = len(self.given), self.last_reply
        same_past = min(empty.plain_upto, last) == min(self.plain_upto, last)
        begins = self.key == empty.key and size <= lasting and records[:size] == self.given
        # What comes next must not join the last of these turns.
        kinds = (type(record.event) for record in records[size:])
        kind = next((kind for kind in kinds if kind not in (Done, Failure)), UserTurn)
        apart = kind is UserTurn or (kind is Reply and not self.ends_on_a_reply)
        return same_past and begins and apart

    def followed_by(
        self, view: View, part: list[Record], arranged: Arrangement, meter: Meter
    ) -> "Prefix":
        longer, stripped = replace(self, given=self.given + part, hash=self.hash.copy()), {}
        salts = {seq: salt for (_, seq), salt in salts_of(view, part).items()}
        for each in arranged:
            seq, event, longer.ends_on_a_reply = each.seq, each.event, type(each) is Spoken
            if type(event) is Reply and event.wire and event.wire.format == "anthropic":
                holds, longer.last_reply = seq <= self.plain_upto, max(longer.last_reply, seq)
                if receipt := event.receipt:
                    holds = receipt.digest == longer.digest(receipt.version)
                if not holds and (bare := without_reasoning(event)) != event:
                    stripped[seq] = event = bare
            added = not seq and type(event) is UserTurn and self.stand_ins.get(event.text)
            data = added or salts.get(seq, b"") + dump(event)
            longer.hash.update(len(data).to_bytes(8) + data)
        if stripped:
            part = [replace(r, event=stripped[r.seq]) if r.seq in stripped else r for r in part]
        longer.sent, longer.tokens = self.sent + part, self.tokens + sum(meter.costs(part))
        return longer

    def digest(self, version: int) -> str:
        """As a receipt of this version holds it. From version 2 on, that covers the version."""
        if version == receipts_v1.VERSION:
            return str(self.hash.hexdigest()[:32])
        return sha256(self.hash.digest() + b"%d" % version).hexdigest()[:32]

    def request(self, format: str, records: Sequence[Record]) -> dict[str, Any]:
        """The request for `records`, which begin with the ones that are `sent`."""
        kind, size = writer_for(format), len(self.sent)
        # It is taken out while it is written to, so that no other thread has it.
        done, writer = self.writers.pop(format, (0, None))
        if writer is None or done > size:
            done, writer = 0, kind(version=self.version)
        if done < size:
            self._write(writer, self.sent[done:])
        copy = writer.copy()
        self.writers[format] = size, writer
        if rest := records[size:]:
            self._write(copy, rest)
        return copy.request()

    def _write(self, writer: Writer, records: Sequence[Record]) -> None:
        arranged = arrange(records, version=self.version, opening=writer.opening)
        writer.opening = arranged.opening
        writer.add(arranged.turns)


def _awaits_more(part: list[Record], arranged: Arrangement) -> bool:
    """Whether a call among these records has yet to get its result, or a result its call."""
    awaits_result = any(repair.kind == "unanswered_call" for repair in arranged.repairs)
    return awaits_result or any((answered_by(record.event) or 0) > record.seq for record in part)


def salts_of(view: View, records: Iterable[Record]) -> dict[tuple[str, int], bytes]:
    """The records' salts, by session and seq. An erased one has none."""
    stretches: dict[tuple[str, int], list[int]] = {}
    for session, seq in sorted(map(_place, records)):
        if seq:
            stretches.setdefault((session, seq // _NEARBY), []).append(seq)
    salts: dict[tuple[str, int], bytes] = {}
    for (session, _), seqs in stretches.items():
        found = view.salts(session, seqs[0] - 1, seqs[-1])
        for seq in seqs:
            salts[session, seq] = keyed(found.get(seq) or b"")
    return salts


def summary_of(record: Record | None) -> Summary | None:
    return record.event if record and isinstance(record.event, Summary) else None


def leading(view: View, after: int = 0) -> list[Record]:
    """The system messages that came before the conversation, if any can follow seq `after`."""
    first = View.of_past(view, min(view.seq, _OPENING)).history() if after < _OPENING else []
    return list(takewhile(lambda record: isinstance(record.event, Instructions), first))


def opening(view: View, leading: list[Record]) -> list[Record]:
    """The instructions, and the `leading` system messages that still stand."""
    return [*filter(None, [view.instructions()]), *view.still_visible(leading)]


def without_leading(records: list[Record], leading: list[Record]) -> list[Record]:
    if not leading:
        return records
    seqs = {record.seq for record in leading}
    return [record for record in records if record.seq not in seqs]


def pin_for(view: View, records: list[Record], after: int, stored: Summary | None) -> Record | None:
    """The user turn of the run that is under way where `records`, read from `after`, begin."""
    if not after or (records and tag_of(records[0].event) == "user"):
        return None
    if stored and stored.upto == after and stored.turn:
        return turn_at(view, stored.turn)
    return next((turn for turn in _user_turns(view) if turn.seq <= after), None)


def turn_at(view: View, seq: int | None) -> Record | None:
    record = view.record(seq or 0)
    return record if record and tag_of(record.event) == "user" else None


def _user_turns(view: View, after: int = 0) -> Iterator[Record]:
    """Newest first."""
    newer = takewhile(lambda record: record.seq > after, view.backward())
    return (record for record in newer if tag_of(record.event) == "user")


def _before_runs(view: View, turns: int, after: int) -> int:
    """The seq before the runs that `turns` asks for, or 0 if it asks for all since `after`."""
    starts = list(islice(_user_turns(view, after), turns + 2))
    if starts and view.state.status == "completed":
        turns = max(turns - 1, 0)
    older = len(starts) > turns + (0 if after else 1)
    return starts[turns].seq - 1 if older else 0


def without_past_tools(records: Sequence[Record]) -> list[Record]:
    """Of each run before the last, only its user turn, system messages and final answer."""
    tags = [tag_of(record.event) for record in records]
    current = max((at for at, tag in enumerate(tags) if tag == "user"), default=0)
    kept, final = [], True
    for record, tag in zip(records[:current][::-1], tags[:current][::-1], strict=True):
        if tag in ("user", "system", "damaged") or (tag == "reply" and final):
            kept.append(record)
        if tag in ("user", "reply", "tool_call"):
            final = tag == "user"
    # The result of a call that was allowed later is news, so it stays.
    past = {record.seq for record in records[:current]} - due_in(records)
    return kept[::-1] + [r for r in records[current:] if answered_by(r.event) not in past]
