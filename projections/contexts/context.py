"""The context of the next model call."""

from collections.abc import Callable
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from kernel.errors import BudgetTooSmall
from kernel.events import RECEIPT_VERSION, Receipt, Record, Summary, ToolResult, UserTurn
from kernel.folds.history import since
from kernel.inputs import check_count
from kernel.journal.stream import Stream
from kernel.journal.view import View
from kernel.log import Session, stream_of
from kernel.runs.run import require_model_turn

from .assembly import (
    Contents,
    Context,
    Notes,
    assemble,
    notes_within,
    recalled_within,
    summary_message,
)
from .plan import Bulky, Plan, plan_for, summary_size
from .shorten import TEXT_ONLY, shortened_as
from .summary import summarise, without_memory
from .tokens import Meter, estimate, fitted
from .window import Window, summary_of

_SMALL_NOTES = 400
_UNBUDGETED_SUMMARY = 2000
_UNBUDGETED_RECALL = 1000
_SMALLEST_STORED_SUMMARY = 400
# A small summary that is cut down to be sent anyway is stored larger, so that less is lost.
_ROOMY_SUMMARY = 1000
# An estimate of the memory that a context's digest, messages and summary keep.
_BYTES_PER_TOKEN = 16


def context(
    chat: Session,
    *,
    budget: int | None = None,
    turns: int | None = None,
    past_tools: bool = True,
    summary: bool = True,
    notes: bool = True,
    recall: bool = False,
    count: Callable[[str], int] | None = None,
    read_result: bool = False,
) -> Context:
    """What to send the model now: a valid request of at most `budget` tokens.

    It holds the instructions, the `notes` in force, a `summary` of what is old, and the recent
    runs: at most `turns` finished ones, and always the current one. `past_tools=False` leaves
    only the question and final answer of finished runs. `recall` adds older turns that bear on
    the question. `count` is a function from text to tokens; the default errs on the high side.
    `read_result` says that the model has that tool, from `result_tools`, so that marks name it.

    Pass it to `chat.record(response, context=...)`, which stores its receipt and its summary.
    Raises `OpenCalls` if a call of the current run has no result, and `BudgetTooSmall` if the
    instructions and the user turn alone do not fit.
    """
    stream = stream_of(chat)
    for name, value in ("budget", budget), ("turns", turns):
        if value is not None:
            check_count(name, value)
    view, meter = stream.now(), Meter(count)
    require_model_turn(view)
    receipt = Receipt(
        view.seq,
        budget=budget,
        turns=turns,
        past_tools=bool(past_tools),
        read_result=bool(read_result),
        version=RECEIPT_VERSION,
    )
    # The window is taken out while it is changed, so that no other thread has it.
    options, window = (count, summary, read_result), view.derived.pop("window", None)
    if window is None or window.options != options or window.seen > view.seq:
        window = Window(options)
    window.advance(view, receipt, meter, summarising=summary)

    room, turn = _room(window, budget), window.steps[-1].turn_cost
    user = stream.user or (view.head and view.head.user) or None
    share = room and _room_for_notes(room, turn)
    noted = notes_within(view, user, share, count) if notes else Notes()
    builder = _Builder(stream, view, window, receipt, meter, noted, summary)
    made = (
        builder.unlimited(recall) if room is None else builder.within(room - noted.tokens, recall)
    )
    view.derived["window"] = window
    view.reserve(window.horizon, made.tokens * _BYTES_PER_TOKEN)
    return made


def _room(window: Window, budget: int | None) -> int | None:
    """What the instructions leave of the budget."""
    prompt, turn = window.opening_cost, window.steps[-1].turn_cost
    if budget is not None and prompt + turn > budget:
        raise BudgetTooSmall(
            f"The instructions ({prompt} tokens) and the user's turn ({turn}) need "
            f"{prompt + turn} tokens, and the budget is {budget}. Raise it, or shorten them.",
            needed=prompt + turn,
            budget=budget,
        )
    return None if budget is None else budget - prompt


def _room_for_notes(room: int, turn: int) -> int:
    """A quarter of the room, or up to half of a small one. The user's turn comes first."""
    return min(max(room // 4, min(room // 2, _SMALL_NOTES)), room - turn)


class _Builder(Struct):
    """Makes a plan and carries it out: writes the summary and the shortened results."""

    stream: Stream
    view: View
    window: Window
    receipt: Receipt
    meter: Meter
    notes: Notes
    summarising: bool

    def unlimited(self, recall: bool) -> Context:
        plan = Plan(self.window.steps, summary=self._stored_cost() or _UNBUDGETED_SUMMARY)
        return self._following(plan, _UNBUDGETED_RECALL if recall else 0)

    def within(self, room: int, recall: bool) -> Context:
        steps, share = self.window.steps, summary_size(room) if self.summarising else 0
        # A roomy budget spares the place either way, so that recall never moves the cut.
        spare = min(max(room // 12, 200), room // 4, 2000) if recall or room > 2000 else 0
        plan = plan_for(steps, room, spare, share, self._stored_cost(), self.window.after > 0)
        made = self._following(
            plan, min(spare, plan.free() + spare * plan.was_cut) if recall else 0
        )
        if made.tokens <= (self.receipt.budget or 0):
            return made
        # By this `count`, even the mark of a shortened result was too long.
        return self._following(Plan(steps, summary=room - steps[-1].turn_cost, start=len(steps)), 0)

    def _following(self, plan: Plan, recall_room: int) -> Context:
        window, kept, turn = self.window, plan.steps[plan.start :], plan.steps[-1].turn
        cut, pin = window.seen, turn
        if kept:
            cut, pin = kept[0].records[0].seq - 1 if plan.start else window.after, kept[0].pin
        bulky = [each for step in kept for each in step.bulky] if plan.caps else []
        short = {b.seq: self._short(b, plan.caps[b.seq]) for b in bulky if b.seq in plan.caps}
        summary, length, text = self._sent_summary(cut, pin, plan)
        recalled = []
        if recall_room > 0 and turn and (question := getattr(turn.event, "text", "")):
            recalled = recalled_within(self.stream, question, cut + 1, pin, recall_room, self.meter)
        stored = window.stored.seq if window.stored and summary is window.stored.event else 0
        receipt = replace(
            self.receipt,
            cut=cut,
            turn=pin.seq if pin else None,
            summary=None if summary is None else stored,
            summary_length=length,
            shortened=tuple((seq, length) for seq, (length, _) in short.items()),
            notes=self.notes.places,
            notes_left_out=self.notes.left_out,
            dated=bool(self.notes.places),
            recalled=tuple((record.session, record.seq, *span) for record, span in recalled),
        )
        history, events = since(window.records, cut), {seq: e for seq, (_, e) in short.items()}
        contents = Contents(
            window.opening, self.notes, summary, text, pin, history, events, recalled
        )
        made, window.prefix = assemble(self.view, receipt, contents, self.meter, window.prefix)
        return made

    def _short(self, bulky: Bulky, cap: int) -> tuple[int, ToolResult | UserTurn]:
        """The event within `cap` tokens, and the length by which a receipt names that form."""
        if bulky.short is None or bulky.short[0] != cap:
            make = partial(shortened_as, self.receipt, bulky.seq, bulky.event)
            if bulky.bare is not None and bulky.bare <= cap:
                bulky.short = cap, TEXT_ONLY, make(TEXT_ONLY)
            else:
                bulky.short = cap, *fitted(make, self.meter.cost, cap)
        return bulky.short[1:]

    def _stored_cost(self) -> int | None:
        """The cost of the stored summary; None if a new one has to be written in any case."""
        window, stored = self.window, summary_of(self.window.stored)
        if window.stored_cost is None:
            window.stored_cost = self._summary_cost(stored.text if stored else "")
        return None if self.summarising and window.after > window.covered else window.stored_cost

    def _sent_summary(
        self, cut: int, pin: Record | None, plan: Plan
    ) -> tuple[Summary | None, int | None, str]:
        """The summary through `cut`, the length it had to be cut down to, if any, and its text."""
        window = self.window
        # A caller who never stores a summary would otherwise have it written at every call.
        if window.sent_summary[0] != (key := (cut, pin, window.horizon, plan.summary, plan.share)):
            summary = self._summary(cut, pin, plan) if self.summarising and cut else None
            length, text = None, summary.text if summary else ""
            if self._summary_cost(text) > plan.summary:
                length, text = self._fitted(partial(summarise, text, ()), plan.summary)
            window.sent_summary = key, summary, length, text
        return window.sent_summary[1:]

    def _summary(self, cut: int, pin: Record | None, plan: Plan) -> Summary | None:
        """The stored summary if it reaches the cut; else a new one that builds on it."""
        stored = summary_of(self.window.stored)
        if cut == self.window.covered:
            return stored
        records, skipped = self.window.uncovered(self.view, cut)
        if not (records or skipped):
            return stored
        previous = stored.text if stored else ""
        gap = f"(Events {skipped[0]} to {skipped[-1]} are not summarised.)\n" if skipped else ""

        def make(length: int) -> str:
            return gap + summarise(previous, without_memory(records), length - estimate(gap))

        # What is stored outlives this call, so one tight moment must not shrink it for good.
        room, least = plan.summary, max(_SMALLEST_STORED_SUMMARY, estimate(previous) * 3 // 4)
        if room < plan.share:
            room = max(plan.share, min(plan.share * 3 // 2, _ROOMY_SUMMARY))
        length, text = self._fitted(make, room) if room > least else (0, "")
        text = text if length >= least else make(least)
        return Summary(text, cut, turn=pin.seq if pin else None) if text else None

    def _fitted(self, make: Callable[[int], str], room: int) -> tuple[int, str]:
        return fitted(make, self._summary_cost, room, self.meter.cost(summary_message("")) + 1)

    def _summary_cost(self, text: str) -> int:
        return self.meter.cost(summary_message(text)) if text else 0
