"""What to cut and what to shorten, decided over the history's steps.

The plan is a fold: it replays the decision at every model call since the last summary. So each
request repeats the one before it until the room runs out, and then moves once, by a long way.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from operator import attrgetter

from msgspec import Struct
from msgspec.structs import replace

from kernel.events import Record, ToolResult, UserTurn, tag_of
from kernel.folds import SENT

from .shorten import SHORTEST, needed_length, without_pictures
from .tokens import Meter, answered_by

_SMALL_SUMMARY = 700
_LARGE_SUMMARY = 4000
# A move should last for this many model calls, where the room allows.
_CALLS_PER_MOVE = 8
_LEAST_KEPT = 800


class Bulky(Struct):
    """An event that can be shortened: a result, or a user turn with pictures."""

    seq: int
    event: ToolResult | UserTurn
    cost: int
    # Its cost without its attachments, if those are all pictures.
    bare: int | None
    # Filled in when they are first needed: its `needed_length`, and for a cap its short form.
    needed: int | None = None
    short: tuple[int, int, ToolResult | UserTurn] | None = None


class Step(Struct):
    """A user turn, or a reply with its calls and their results. Cuts fall only between steps."""

    records: list[Record]
    # Those of the records that are sent as messages.
    tags: list[str]
    cost: int
    # The user turn that is current when the step ends, and its cost.
    turn: Record | None
    turn_cost: int
    # A request that starts here has to open with its run's user turn, at this cost.
    pin: Record | None = None
    pin_cost: int = 0
    results: list[Bulky] = []
    pictures: list[Bulky] = []
    has_early_result: bool = False

    @property
    def opens_run(self) -> bool:
        return self.tags[:1] == ["user"]

    @property
    def asks(self) -> bool:
        """Whether the model is called after it."""
        return self.tags[-1:] != ["reply"]

    @property
    def output(self) -> int:
        return sum([result.cost for result in self.results])

    @property
    def bulky(self) -> list[Bulky]:
        return self.results + self.pictures


def steps_of(
    records: list[Record],
    pin: Record | None,
    meter: Meter,
    known: Mapping[int, Bulky] = {},
    pin_cost: int = 0,
) -> list[Step]:
    """`pin` is the user turn of the run in which `records` begin. There is always one step.

    Give the `pin_cost` if that is known.
    """
    tags, prices = [tag_of(record.event) for record in records], meter.costs(records)
    # With no user turn to open it, a request gets a placeholder.
    turn, turn_cost = pin, pin_cost or meter.cost(pin.event if pin else UserTurn(""))
    steps = []
    for start, end in pairwise([0, *_boundaries(records, tags), len(records)]):
        sent = [tag for tag in tags[start:end] if tag in SENT]
        step = Step(records[start:end], sent, sum(prices[start:end]), turn, turn_cost)
        if not step.opens_run:
            step.pin, step.pin_cost = turn, turn_cost
        for at in range(start, end):
            seq, event = records[at].seq, records[at].event
            if tags[at] == "user":
                step.turn, step.turn_cost = turn, turn_cost = records[at], prices[at]
            elif tags[at] == "tool_result" and (answered_by(event) or 0) > seq:
                step.has_early_result = True
            if type(event) is ToolResult:
                step.results.append(known.get(seq) or _bulky(seq, event, meter))
            elif type(event) is UserTurn and _has_only_pictures(event):
                step.pictures.append(known.get(seq) or _bulky(seq, event, meter))
        steps.append(step)
    return steps


def _bulky(seq: int, event: ToolResult | UserTurn, meter: Meter) -> Bulky:
    bare = meter.cost(without_pictures(event)) if _has_only_pictures(event) else None
    return Bulky(seq, event, meter.cost(event), bare)


def _has_only_pictures(event: ToolResult | UserTurn) -> bool:
    return bool(event.media) and all(media.kind == "image" for media in event.media)


def continued(steps: list[Step], new: list[Record], meter: Meter) -> list[Step] | None:
    """The steps with `new` records after them, or None if those would change an earlier step."""
    last = steps[-1]
    begins_step = last.tags and tag_of(new[0].event) in ("user", "reply")
    closed, records = (steps, new) if begins_step else (steps[:-1], last.records + new)
    answers_old_call = any(0 < (answered_by(r.event) or 0) < records[0].seq for r in new)
    if answers_old_call or any(map(attrgetter("has_early_result"), closed)):
        return None
    pin, cost = (last.turn, last.turn_cost) if begins_step else (last.pin, last.pin_cost)
    return closed + steps_of(records, pin, meter, pin_cost=cost)


def _boundaries(records: list[Record], tags: list[str]) -> Iterator[int]:
    """Where each step but the first begins: never between a call and its result."""
    place = {record.seq: at for at, record in enumerate(records) if tags[at] == "tool_call"}
    tied: dict[int, int] = {}
    for at, record in enumerate(records):
        if (call := place.get(answered_by(record.event) or 0)) is not None:
            tied[min(at, call)] = max(at, call)
    reach, previous = -1, None
    for at, tag in enumerate(tags):
        if tag in SENT:
            joins = tag == "tool_call" and previous in ("reply", "tool_call")
            if previous and at > reach and not joins:
                yield at
            reach, previous = max(reach, tied.get(at, 0)), tag


def summary_size(room: int) -> int:
    """The tokens that a summary gets: a fifth of the room, or most of a small one."""
    return min(max(room // 5, min(_SMALL_SUMMARY, room * 7 // 10)), _LARGE_SUMMARY)


def cut_keeping(steps: Sequence[Step], start: int, end: int, keep: int) -> int:
    """The first step to keep so that those up to `end` cost about `keep`. The last one stays."""
    first, kept = end - 1, steps[end - 1].cost
    while first > start and kept + steps[first - 1].cost + steps[first - 1].pin_cost <= keep:
        first -= 1
        kept += steps[first].cost
    # Whole runs read best, but not at the price of the reply that the user is answering.
    openings = [index for index in range(first, end) if steps[index].opens_run]
    return openings[0] if len(openings) > 1 else first


def plan_for(
    steps: list[Step], room: int, spare: int, share: int, summary: int | None, was_cut: bool
) -> "Plan":
    """The plan for all the steps, after a `summary` of that cost, or one yet to be written."""
    summary = share if summary is None else summary
    plan = Plan(steps, room, spare, share, summary, was_cut, end=len(steps))
    if plan.free() >= 0:
        return plan
    plan.summary = min(summary, share)
    replayed = replace(plan, end=0, caps={})
    replayed.replay()
    # A cut that an earlier call needed for its new output may not be needed any more.
    return plan if replayed.start and plan.shortening_is_enough() else replayed


class Plan(Struct):
    """Send the steps from `start` to `end`, with the `summary` and the `caps` at those costs.

    It has `room` tokens, less `spare` once anything is cut. `share` is what the summary gets when
    no large step squeezes it.
    """

    steps: list[Step]
    room: int = 0
    spare: int = 0
    share: int = 0
    summary: int = 0
    was_cut: bool = False
    start: int = 0
    end: int = 0
    caps: dict[int, int] = {}

    def free(self) -> int:
        """The room that is left; negative if the request is too full."""
        steps, kept, caps = self.steps, self.steps[self.start : self.end], self.caps
        used = self.summary + sum([step.cost for step in kept])
        if caps:
            used -= sum([b.cost - caps[b.seq] for s in kept for b in s.bulky if b.seq in caps])
        if self.start < len(steps) and (kept or not self.end):
            used += steps[self.start].pin_cost
        elif self.end:
            used += steps[self.end - 1].turn_cost
        return self.room - used - (self.spare if self.was_cut else 0)

    def replay(self) -> None:
        """Take in one step after another, and make room whenever a model call would not fit."""
        free = self.free()
        for step in self.steps:
            self.end += 1
            free -= step.cost
            if free < 0 and (step.asks or self.end == len(self.steps)):
                if not self.shortening_is_enough():
                    self._cut()
                free = self.free()

    def shortening_is_enough(self) -> bool:
        """Shorten what can be shortened, and say whether that spares a cut."""
        *older, newest = self.steps[self.start : self.end]
        # Freeing only a little would move the start of the request again a moment later.
        by_cutting = self._after_summary() - newest.cost
        lasting = min(self._stride(), by_cutting * 9 // 10) if self.summary else 0
        wanted = max(self.room * 2 // 5, lasting) if self.was_cut else 0
        if self._drop_pictures(older, newest.turn) and self.free() >= wanted:
            return True
        results = [result for step in older for result in step.results]
        fits_after_cut = newest.output <= self.room - self.share
        # Finding what each result needs is slow, and useless if their least would be too much.
        at_most = sum([max(result.cost - SHORTEST, 0) for result in results])
        if fits_after_cut and self.free() + at_most < wanted:
            return False
        self._shorten(results)
        if self.free() >= wanted:
            return True
        # Output that the model has yet to read is shortened only if no cut would make it fit.
        left = newest.output + min(0, self.free())
        if fits_after_cut or left < self.room // 2:
            return False
        # The last request was planned before its summary came out a little under its share.
        # Giving that little to the result now would change what was sent.
        unused = self.share - self.summary
        kept_free = self._headroom() + (unused if 0 < unused < self._headroom() else 0)
        self._squeeze(newest, left - kept_free if left < newest.output else left)
        return self.free() >= 0

    def _after_summary(self) -> int:
        return self.room - self.share - self.spare

    def _headroom(self) -> int:
        """Behind a result that fills the room, the answer and the next question should fit too."""
        return self.room // 16

    def _stride(self) -> int:
        """The room that the next calls will take, going by the last ones."""
        steps = self.steps[self.start : self.end]
        calls = max(1, sum(step.asks for step in steps))
        return sum(step.cost for step in steps) * _CALLS_PER_MOVE // calls

    def _cut(self) -> None:
        newest = self.steps[self.end - 1]
        keep = min(max(self._after_summary() - self._stride(), _LEAST_KEPT), self.room // 5)
        self.start, self.caps = cut_keeping(self.steps, self.start, self.end, keep), {}
        self.was_cut = self.was_cut or self.start > 0
        self.summary = self.share if self.was_cut else 0
        if self.free() < 0:
            left = newest.output + self.free() - self._headroom()
            self._squeeze(newest, max(left, self.room // 4))
        is_only_the_turn = newest.tags in ([], ["user"])
        if self.free() < -self.summary // 2 and not is_only_the_turn:
            self.start, self.caps, self.summary, self.was_cut = self.end, {}, self.share, True
        self.summary = max(0, self.summary + min(0, self.free()))

    def _drop_pictures(self, steps: list[Step], turn: Record | None) -> bool:
        """Leave out the pictures of these steps, but not the current `turn`'s. True if any go."""
        bare = {
            old.seq: old.bare
            for step in steps
            for old in step.bulky
            if old.bare is not None and old.bare < self.caps.get(old.seq, old.cost)
        }
        bare.pop(turn.seq if turn else 0, None)
        self.caps |= bare
        return bool(bare)

    def _shorten(self, results: list[Bulky]) -> None:
        for result in results:
            if result.cost > 2 * SHORTEST:
                if result.needed is None:
                    result.needed = needed_length(result.event.text)
                stub = result.needed or SHORTEST + self.room // 200
                if stub < min(result.cost * 0.8, self.caps.get(result.seq, result.cost)):
                    self.caps[result.seq] = stub

    def _squeeze(self, step: Step, room: int) -> None:
        """Share `room` among the results of `step`; what a small one leaves goes to the rest."""
        results = sorted(step.results, key=lambda result: result.cost)
        for done, result in enumerate(results):
            cap = max(room // (len(results) - done), SHORTEST)
            if result.cost > cap:
                self.caps[result.seq] = cap
            room -= min(result.cost, cap)
