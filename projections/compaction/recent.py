"""The end of a session, read no further back than one context needs."""

from itertools import islice

from kernel import view
from kernel.events import Record
from kernel.session import Session

from . import tail
from .steps import steps_of, without_past_tools
from .tokens import Count

# How far back to look for what to send, when no stored summary is nearer.
_HORIZON = 1024
# A summary takes in all that lies before that, unless it is so much that the agent would stall.
_MOST_SUMMARISED = 7000
_FIRST_EVENTS = 64


class Recent:
    """The `steps` after seq `after`, which may be sent, in a session that has reached `seen`.

    `stored` is the summary that reaches seq `covered`. `records` go back to the `horizon`.
    """

    def __init__(
        self,
        chat: Session,
        count: Count,
        *,
        budget: int | None,
        turns: int | None,
        past_tools: bool,
        summarising: bool,
    ) -> None:
        self.chat = chat
        self.seen = tail.last_seq(chat)
        self.opening = tail.opening(chat, self.seen)
        self.stored_record = view.summary(chat, self.seen) if summarising else None
        self.stored = tail.summary_of(self.stored_record)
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
            self.records = self._standing(self.horizon, self.seen)
            self.after = wanted if wanted >= self.horizon else self._before_first_message()
            sendable = [record for record in self.records if record.seq > self.after]
            pin = tail.pin_for(chat, sendable, self.after, self.seen, self.stored)
            self.steps = steps_of(
                sendable if past_tools else without_past_tools(sendable), pin, count
            )
            dialogue = sum(step.cost - step.output for step in self.steps)
            if self.after == wanted or dialogue > (budget or 0):
                return
            reach *= 4

    @property
    def turn(self) -> Record | None:
        """The current user turn."""
        last = self.steps[-1]
        turns = [record for record in last.records if view.tag_of(record.event) == "user"]
        return turns[-1] if turns else last.pin

    def uncovered(self, cut: int) -> tuple[list[Record], range]:
        """What a summary through seq `cut` adds to the stored one, and the seqs that it skips."""
        records = [record for record in self.records if self.covered < record.seq <= cut]
        if self.horizon <= self.covered:
            return records, range(0)
        whole = self.horizon - self.covered <= _MOST_SUMMARISED
        reached = self.horizon if whole else self.covered + _FIRST_EVENTS
        first = tail.still_standing(self.chat, self._standing(self.covered, reached), self.seen)
        return first + records, range(reached + 1, self.horizon + 1)

    def _standing(self, after: int, upto: int) -> list[Record]:
        prompt = {record.seq for record in self.opening}
        return [r for r in view.standing(self.chat, after, upto) if r.seq not in prompt]

    def _before_first_message(self) -> int:
        starts = (r.seq for r in self.records if view.tag_of(r.event) in ("user", "reply"))
        return next(starts, self.seen + 1) - 1

    def _before_runs(self, turns: int, after: int) -> int:
        """The seq before the runs that `turns` asks for, or 0 if it asks for all since `after`."""
        starts = list(islice(tail.user_turns(self.chat, self.seen, after), turns + 2))
        if starts and view.status(self._standing(starts[0].seq - 1, self.seen)) == "completed":
            turns = max(turns - 1, 0)
        older = len(starts) > turns + (0 if after else 1)
        return starts[turns].seq - 1 if older else 0
