"""Decide what to cut and what to shorten.

The plan is a fold: it replays the decision at every model call since the last summary. So each
request repeats the one before it until the room runs out, and then moves once, by a long way.
"""

from collections.abc import Sequence

from msgspec import Struct

from kernel.events import tag_of

from .shorten import SHORTEST, needed_length
from .window import Step

_SMALL_SUMMARY = 700
_LARGE_SUMMARY = 4000
# A move should last for this many model calls, where the room allows.
_CALLS_PER_MOVE = 8
_LEAST_KEPT = 800


class Plan(Struct):
    """Send the steps from `start` on, with the summary and the results in `caps` at these costs.

    `free` is the room that is left over, and `share` what the summary gets when no large step
    squeezes it.
    """

    start: int
    summary: int
    caps: dict[int, int]
    free: int = 0
    share: int = 0


def summary_size(room: int) -> int:
    """The tokens that a summary gets: a fifth of the room, or most of a small one."""
    return min(max(room // 5, min(_SMALL_SUMMARY, room * 7 // 10)), _LARGE_SUMMARY)


def cut_keeping(steps: Sequence[Step], start: int, end: int, keep: int) -> int:
    """The first step to keep so that those up to `end` cost about `keep`. The last one stays."""
    first, cost = end - 1, steps[end - 1].cost
    while first > start and cost + steps[first - 1].cost + steps[first - 1].behind <= keep:
        first -= 1
        cost += steps[first].cost
    # Whole runs read best, but not at the price of the reply that the user is answering.
    openings = [index for index in range(first, end) if steps[index].opens]
    return openings[0] if len(openings) > 1 else first


class Planner:
    """Plans for `room` tokens, less `spare` once anything is cut.

    `id_lengths` holds, by seq, what `needed_length` has said of results so far.
    """

    def __init__(
        self,
        steps: Sequence[Step],
        room: int,
        spare: int,
        id_lengths: dict[int, int],
        *,
        summarising: bool,
    ) -> None:
        self._steps = steps
        self._room = room
        self._spare = spare
        self._share = summary_size(room) if summarising else 0
        # Behind a result that fills the room, the answer and the next question should fit too.
        self._headroom = room // 16
        self._plan = Plan(0, 0, {})
        self._was_cut = False
        self._end = 0
        self._id_lengths = id_lengths

    def plan(self, summary: int | None, was_cut: bool) -> Plan:
        """The plan for all the steps, after a summary of that cost, or one yet to be written."""
        summary = self._share if summary is None else summary
        self._restart(summary, was_cut, len(self._steps))
        if self._free() < 0:
            summary = min(summary, self._share)
            self._restart(summary, was_cut, 0)
            self._replay()
        if self._plan.start:
            # A cut that an earlier call needed for its new output may not be needed any more.
            replayed = self._plan
            self._restart(summary, was_cut, len(self._steps))
            if not self._shortening_is_enough():
                self._plan, self._was_cut = replayed, True
        self._plan.free = self._free() + (self._spare if self._was_cut else 0)
        self._plan.share = self._share
        return self._plan

    def _restart(self, summary: int, was_cut: bool, end: int) -> None:
        self._plan, self._was_cut, self._end = Plan(0, summary, {}), was_cut, end

    def _replay(self) -> None:
        free = self._free()
        for end, step in enumerate(self._steps, 1):
            self._end = end
            free -= step.cost
            if free < 0 and (step.asks or end == len(self._steps)):
                if not self._shortening_is_enough():
                    self._cut()
                free = self._free()

    def _free(self) -> int:
        """The room that the plan leaves at the model call being replayed; negative if too full."""
        plan, steps = self._plan, self._steps
        kept = steps[plan.start : self._end]
        used = plan.summary + sum([step.cost for step in kept])
        if plan.caps:
            used -= sum(
                [step.saved_by(plan.caps) for step in kept if step.results or step.pictured]
            )
        if plan.start < len(steps) and (kept or not self._end):
            used += steps[plan.start].behind
        elif self._end:
            used += steps[self._end - 1].turn
        return self._room - used - (self._spare if self._was_cut else 0)

    def _shortening_is_enough(self) -> bool:
        """Shorten what can be shortened in the plan, and say whether that spares a cut."""
        newest = self._steps[self._end - 1]
        # Freeing only a little would move the start of the request again a moment later.
        by_cutting = self._after_summary() - newest.cost
        lasting = min(self._stride(), by_cutting * 9 // 10) if self._plan.summary else 0
        wanted = max(self._room * 2 // 5, lasting) if self._was_cut else 0
        if self._drop_pictures() and self._free() >= wanted:
            return True
        self._shorten(self._steps[self._plan.start : self._end - 1])
        if self._free() >= wanted:
            return True
        # Output that the model has yet to read is shortened only if no cut would make it fit.
        left = newest.output + min(0, self._free())
        if newest.output <= self._room - self._share or left < self._room // 2:
            return False
        # The last request was planned before its summary came out a little under its share.
        # Giving that little to the result now would change what was sent.
        unused = self._share - self._plan.summary
        kept_free = self._headroom + (unused if 0 < unused < self._headroom else 0)
        self._squeeze(newest, left - kept_free if left < newest.output else left)
        return self._free() >= 0

    def _after_summary(self) -> int:
        return self._room - self._share - self._spare

    def _stride(self) -> int:
        """The room that the next calls will take, going by the last ones."""
        steps = self._steps[self._plan.start : self._end]
        calls = max(1, sum(step.asks for step in steps))
        return sum(step.cost for step in steps) * _CALLS_PER_MOVE // calls

    def _cut(self) -> None:
        plan, newest = self._plan, self._steps[self._end - 1]
        keep = min(max(self._after_summary() - self._stride(), _LEAST_KEPT), self._room // 5)
        plan.start = cut_keeping(self._steps, plan.start, self._end, keep)
        plan.caps = {}
        self._was_cut = self._was_cut or plan.start > 0
        plan.summary = self._share if self._was_cut else 0
        if self._free() < 0:
            left = newest.output + self._free() - self._headroom
            self._squeeze(newest, max(left, self._room // 4))
        if self._free() < -plan.summary // 2 and not newest.is_turn:
            plan.start, plan.caps, plan.summary = self._end, {}, self._share
            self._was_cut = True
        plan.summary = max(0, plan.summary + min(0, self._free()))

    def _drop_pictures(self) -> bool:
        """Leave out all but those of the newest step and the current user turn. True if any go."""
        steps, caps = self._steps[self._plan.start : self._end], self._plan.caps
        if not (old := [each for step in steps[:-1] for each in step.pictured]):
            return False
        turn = max(
            (r.seq for s in steps for r in s.records if tag_of(r.event) == "user"), default=0
        )
        bare = {
            seq: bare for seq, _, cost, bare in old if seq != turn and bare < caps.get(seq, cost)
        }
        caps.update(bare)
        return bool(bare)

    def _shorten(self, steps: Sequence[Step]) -> None:
        caps = self._plan.caps
        for seq, result, cost in (result for step in steps for result in step.results):
            if cost > 2 * SHORTEST:
                if seq not in self._id_lengths:
                    self._id_lengths[seq] = needed_length(result)
                stub = self._id_lengths[seq] or SHORTEST + self._room // 200
                if stub < min(cost * 0.8, caps.get(seq, cost)):
                    caps[seq] = stub

    def _squeeze(self, step: Step, room: int) -> None:
        """Share `room` among the results of `step`; what a small one leaves goes to the rest."""
        results = sorted(step.results, key=lambda result: result[2])
        for left, (seq, _, cost) in zip(range(len(results), 0, -1), results, strict=True):
            cap = max(room // left, SHORTEST)
            if cost > cap:
                self._plan.caps[seq] = cap
            room -= min(cost, cap)
