"""The context of the next model call."""

from collections.abc import Callable
from functools import partial
from itertools import groupby, islice
from typing import TYPE_CHECKING

from kernel import view
from kernel.calls import require_none_open
from kernel.errors import BudgetTooSmall
from kernel.events import Record, Summary, ToolResult
from kernel.names import check_count
from kernel.receipt import Receipt

from . import tail
from .assembly import Contents, assemble
from .assembly import Context as Context
from .builtin import summarise
from .costs import cost, counter, fitted
from .inserts import notes_message, notes_within, recalled_within, summary_message
from .plan import Plan, Planner
from .shortening import shorten
from .steps import Step, steps_of, without_past_tools
from .tokens import Count, estimate

if TYPE_CHECKING:
    from kernel.session import Session

# How far back to read when no stored summary is nearer, and how much of what lies before that.
_HORIZON = 1024
_FIRST_EVENTS = 64
_UNBUDGETED_SUMMARY = 2000
_UNBUDGETED_RECALL = 1000
_SMALLEST_STORED_SUMMARY = 400


def context(
    chat: "Session",
    *,
    budget: int | None = None,
    turns: int | None = None,
    past_tools: bool = True,
    summary: bool = True,
    notes: bool = True,
    recall: bool = False,
    count: Callable[[str], int] | None = None,
) -> Context:
    """What to send the model now: a valid request of at most `budget` tokens.

    It holds the instructions, the `notes` in force, a `summary` of what is old, and the recent
    runs: at most `turns` finished ones, and always the current one. `past_tools=False` leaves
    only the question and final answer of finished runs. `recall` adds older turns that bear on
    the question. `count` is a function from text to tokens; the default errs on the high side.

    Pass it to `chat.record(response, context=...)`, which stores its receipt and its summary.
    Raises `OpenCalls` if a call of the current run has no result, and `BudgetTooSmall` if the
    instructions and the user turn alone do not fit.
    """
    tail.check_session(chat)
    for name, value in ("budget", budget), ("turns", turns):
        if value is not None:
            check_count(name, value)
    window = _Window(chat, budget, turns, past_tools, summary, counter(count))
    return window.build(notes=notes, recall=recall)


class _Window:
    def __init__(
        self,
        chat: "Session",
        budget: int | None,
        turns: int | None,
        past_tools: bool,
        summarising: bool,
        count: Count,
    ) -> None:
        self.chat, self.budget, self.turns, self.count = chat, budget, turns, count
        self.past_tools, self.summarising = past_tools, summarising
        self.seen = tail.last_seq(chat)
        self.opening = tail.opening(chat, self.seen)
        self.stored_at = view.summary(chat, self.seen) if summarising else None
        self.stored = tail.summary_of(self.stored_at)
        self.covered = self.stored.upto if self.stored else 0
        # Only a budget lets a stored summary take the place of runs that were asked for.
        if turns is not None and budget is None:
            self.after = self._before_runs(turns, 0)
        else:
            self.after = max(self.covered, self._before_runs(turns, self.covered))
        self._read()
        require_none_open(chat, tail.last_run(self.records))

    def _before_runs(self, turns: int | None, after: int) -> int:
        """The seq before the runs that `turns` asks for; 0 if none after `after` is older."""
        if turns is None:
            return 0
        starts = list(islice(tail.user_turns(self.chat, self.seen, after), turns + 2))
        if starts and view.status(view.standing(self.chat, starts[0].seq - 1, self.seen)) == (
            "completed"
        ):
            turns = max(turns - 1, 0)
        older = len(starts) > turns + 1 or (after and len(starts) > turns)
        return starts[turns].seq - 1 if older else 0

    def _read(self) -> None:
        """Read no further back than the window needs, and the horizon of a new summary."""
        oldest = min(self.covered, self.after) if self.summarising else self.after
        prompt = {record.seq for record in self.opening}
        reach = _HORIZON
        while True:
            # The horizon moves in strides, so that the start of the request does not creep.
            stride = reach // 8
            end = self.after if self.budget is None else self.seen
            self.horizon = max(oldest, (end - reach) // stride * stride)
            found = view.standing(self.chat, self.horizon, self.seen)
            self.records = [record for record in found if record.seq not in prompt]
            after = max(self.after, self.horizon)
            if after > self.after:
                starts = (r.seq for r in found if view.tag_of(r.event) in ("user", "reply"))
                after = next(starts, self.seen + 1) - 1
            recent = [record for record in self.records if record.seq > after]
            pin = tail.pin_for(self.chat, recent, after, self.seen, self.stored)
            sent = recent if self.past_tools else without_past_tools(recent)
            self.steps = steps_of(sent, pin, self.count)
            dialogue = sum(step.cost - step.output for step in self.steps)
            if after == self.after or dialogue > (self.budget or 0):
                self.after = after
                return
            reach *= 4

    def build(self, *, notes: bool, recall: bool) -> Context:
        budget, count = self.budget, self.count
        prompt = sum(cost(record.event, count) for record in self.opening)
        turn = self.steps[-1].turn
        if budget is not None and prompt + turn > budget:
            raise BudgetTooSmall(
                f"The instructions ({prompt} tokens) and the user's turn ({turn}) need "
                f"{prompt + turn} tokens, and the budget is {budget}. Raise it, or shorten them.",
                needed=prompt + turn,
                budget=budget,
            )
        room = None if budget is None else budget - prompt
        share = room and min(max(room // 4, min(room // 2, 400)), room - turn)
        self.notes, self.notes_left_out = (
            notes_within(self.chat, share, count) if notes else ([], 0)
        )
        if room is None:
            unlimited = self._summary_cost(self.stored) if self.after <= self.covered else 0
            plan = Plan(0, unlimited or _UNBUDGETED_SUMMARY, {})
            return self._following(plan, _UNBUDGETED_RECALL if recall else 0)

        room -= cost(notes_message(self.notes), count) if self.notes else 0
        # A roomy budget spares the place either way, so that recall never moves the cut.
        spare = min(max(room // 12, 200), room // 4, 2000) if recall or room > 2000 else 0
        planner = Planner(self.steps, room, spare, summarising=self.summarising)
        renewed = self.summarising and self.after > self.covered
        plan = planner.plan(None if renewed else self._summary_cost(self.stored), self.after > 0)
        made = self._following(plan, spare if recall else 0)
        if budget is not None and made.tokens > budget:
            # By this `count`, even the mark of a shortened result was too long.
            return self._following(Plan(len(self.steps), room - turn, {}), 0)
        return made

    def _following(self, plan: Plan, recall_room: int) -> Context:
        kept = self.steps[plan.start :]
        if not kept:
            cut, pin = self.seen, self._current_turn()
        else:
            cut, pin = kept[0].records[0].seq - 1 if plan.start else self.after, kept[0].pin
        history = [record for record in self.records if record.seq > cut]
        contents = Contents(self.opening, self.notes, None, "", pin, history, {}, [])
        lengths = self._shorten(kept, plan.caps, contents.shortened)
        summary_length = None
        if self.summarising and cut:
            contents.summary = self._summary(cut, pin, plan.summary)
            summary_length, contents.summary_text = self._within(contents.summary, plan.summary)
        stored = self.stored_at.seq if self.stored_at and contents.summary is self.stored else 0
        if recall_room:
            self._recall(contents, cut, recall_room, plan)
        by_session = groupby(sorted((r.session, r.seq) for r in self.notes), lambda at: at[0])
        receipt = Receipt(
            seen=self.seen,
            budget=self.budget,
            turns=self.turns,
            past_tools=bool(self.past_tools),
            cut=cut,
            turn=pin.seq if pin else None,
            summary=stored if contents.summary else None,
            summary_length=summary_length,
            shortened=lengths,
            notes=tuple((name, tuple(seq for _, seq in at)) for name, at in by_session),
            notes_left_out=self.notes_left_out,
            recalled=tuple((r.session, r.seq, *span) for r, span in contents.recalled),
        )
        return assemble(self.chat, receipt, contents, self.count)

    def _current_turn(self) -> Record | None:
        last = self.steps[-1]
        turns = [record for record in last.records if view.tag_of(record.event) == "user"]
        return turns[-1] if turns else last.pin

    def _shorten(
        self, steps: list[Step], caps: dict[int, int], into: dict[int, ToolResult]
    ) -> tuple[tuple[int, int], ...]:
        lengths = []
        for seq, result, _ in (result for step in steps for result in step.results):
            if seq in caps:
                length, into[seq] = fitted(
                    partial(shorten, result), lambda short: cost(short, self.count), caps[seq]
                )
                lengths.append((seq, length))
        return tuple(lengths)

    def _summary_cost(self, summary: Summary | None) -> int:
        return self._text_cost(summary.text) if summary else 0

    def _text_cost(self, text: str) -> int:
        return cost(summary_message(text), self.count) if text else 0

    def _summary(self, cut: int, pin: Record | None, room: int) -> Summary | None:
        """The stored summary if it reaches the cut; else a new one that builds on it."""
        records = [record for record in self.records if self.covered < record.seq <= cut]
        if not records and self.horizon <= self.covered:
            return self.stored
        previous, gap = self.stored.text if self.stored else "", ""
        if self.horizon > self.covered:
            reached = min(self.covered + _FIRST_EVENTS, self.horizon)
            first = view.standing(self.chat, self.covered, reached)
            first = [record for record in first if record not in self.opening]
            records = tail.still_standing(self.chat, first, self.seen) + records
            if reached < self.horizon:
                gap = f"(Events {reached + 1} to {self.horizon} are not summarised.)\n"

        def make(length: int) -> str:
            return gap + summarise(previous, records, length - estimate(gap))

        # What is stored outlives this call, so one tight budget must not shrink it for good.
        least = max(_SMALLEST_STORED_SUMMARY, estimate(previous) * 3 // 4)
        length, text = fitted(make, self._text_cost, room) if room > least else (0, "")
        text = text if length >= least else make(least)
        return Summary(text, cut, turn=pin.seq if pin else None) if text else None

    def _within(self, summary: Summary | None, room: int) -> tuple[int | None, str]:
        if summary is None or self._summary_cost(summary) <= room:
            return None, summary.text if summary else ""
        return fitted(partial(summarise, summary.text, ()), self._text_cost, room)

    def _recall(self, contents: Contents, cut: int, room: int, plan: Plan) -> None:
        turn = self._current_turn()
        if self.budget is not None:
            room = min(room, plan.free)
        if question := turn and getattr(turn.event, "text", ""):
            found = recalled_within(self.chat, question, cut + 1, room, self.count)
            contents.recalled = [hit for hit in found if hit[0] != contents.pin]
