"""The end of a session, read no further back than one context needs."""

from itertools import islice

from kernel.events import Record, tag_of
from kernel.folds.history import since
from kernel.journal.view import View

from . import earlier
from .costs import counter
from .steps import Step, continued, steps_of, without_past_tools
from .tokens import Count

# How far back to look for what to send, when no stored summary is nearer.
_HORIZON = 1024
# A summary takes in all that lies before that, unless it is so much that the agent would stall.
_MOST_SUMMARISED = 7000
_FIRST_EVENTS = 64


class Recent:
    """The `steps` after seq `after`, which may be sent, in a session that has reached `seen`.

    `stored` is the summary that reaches seq `covered`. `records` go back to the `horizon`.
    `given_count` is the caller's own `count`, on which all that is kept of tokens depends.
    """

    def __init__(
        self,
        view: View,
        given_count: Count | None,
        *,
        budget: int | None,
        turns: int | None,
        past_tools: bool,
        summarising: bool,
    ) -> None:
        self.view, self.seen = view, view.seq
        self.given_count, self.count = given_count, counter(given_count)
        self.opening = earlier.opening(view)
        self.stored_record = view.summary() if summarising else None
        self.stored = earlier.summary_of(self.stored_record)
        self.covered = self.stored.upto if self.stored else 0
        # Only a budget lets a stored summary take the place of runs that were asked for.
        least = self.covered if budget is not None or turns is None else 0
        wanted = least if turns is None else max(least, self._before_runs(turns, least))
        oldest = min(self.covered, wanted) if summarising else wanted
        reach = _HORIZON
        while True:
            # The horizon moves in strides, so that the start of the request does not creep.
            stride, end = reach // 8, wanted if budget is None else self.seen
            self.horizon = max(oldest, (end - reach) // stride * stride)
            self.records = earlier.history_after(view, self.horizon)
            self.after = wanted if wanted >= self.horizon else self._before_first_message()
            sendable = since(self.records, self.after)
            pin = earlier.pin_for(view, sendable, self.after, self.stored)
            self.steps = self._steps(sendable if past_tools else without_past_tools(sendable), pin)
            if self.after == wanted or sum(s.cost - s.output for s in self.steps) > (budget or 0):
                return
            reach *= 4

    @property
    def turn(self) -> Record | None:
        """The current user turn."""
        return self.steps[-1].current

    def uncovered(self, cut: int) -> tuple[list[Record], range]:
        """What a summary through seq `cut` adds to the stored one, and the seqs that it skips."""
        records = [record for record in self.records if self.covered < record.seq <= cut]
        if self.horizon <= self.covered:
            return records, range(0)
        whole = self.horizon - self.covered <= _MOST_SUMMARISED
        reached = self.horizon if whole else self.covered + _FIRST_EVENTS
        first = View.of_past(self.view, reached).history(self.covered)
        first = [r for r in self.view.still_visible(first) if r not in self.opening]
        return first + records, range(reached + 1, self.horizon + 1)

    def _steps(self, records: list[Record], pin: Record | None) -> list[Step]:
        """Only those that have changed since the last context are priced again."""
        key, kept = (pin, self.given_count), self.view.derived.get("steps")
        steps = kept and kept[0] == key and continued(kept[2], kept[1], records, self.count)
        steps = steps or steps_of(records, pin, self.count)
        self.view.derived["steps"] = key, records, steps
        return steps

    def _before_first_message(self) -> int:
        starts = (r.seq for r in self.records if tag_of(r.event) in ("user", "reply"))
        return next(starts, self.seen + 1) - 1

    def _before_runs(self, turns: int, after: int) -> int:
        """The seq before the runs that `turns` asks for, or 0 if it asks for all since `after`."""
        starts = list(islice(earlier.user_turns(self.view, after), turns + 2))
        if starts and self.view.state.status == "completed":
            turns = max(turns - 1, 0)
        older = len(starts) > turns + (0 if after else 1)
        return starts[turns].seq - 1 if older else 0
