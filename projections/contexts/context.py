"""The context of the next model call."""

from collections.abc import Callable
from functools import partial
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from kernel.errors import BudgetTooSmall
from kernel.events import RECEIPT_VERSION, Receipt, Record, Summary, ToolResult, UserTurn
from kernel.folds import since
from kernel.inputs import check_count
from kernel.journal import Stream, View
from kernel.log import Session, stream_of
from kernel.runs import require_model_turn

from .assembly import Contents, Context, Notes, assemble, notes_within, recalled_within
from .plan import Bulky, Plan, plan_for, summary_size
from .shorten import TEXT_ONLY, shortened_as
from .summary import SentSummary, summarise, summary_cost, summary_message, without_memory
from .tokens import Meter, estimate, fitted
from .window import Window, summary_of

_SMALL_NOTES = 400
_UNBUDGETED_SUMMARY = 2000
_UNBUDGETED_RECALL = 1000
_SMALLEST_STORED_SUMMARY = 400
# A small summary that is cut down to be sent anyway is stored larger, so that less is lost.
_ROOMY_SUMMARY = 1000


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
    window = Window.take(view, (count, summary, read_result), meter, summary)
    window.advance(view, receipt, meter, summary)
    room, turn = _room(window, budget), window.steps[-1].turn_cost
    # Notes get a quarter of the room, or up to half of a small one. The user's turn comes first.
    share = room and min(max(room // 4, min(room // 2, _SMALL_NOTES)), room - turn)
    user = stream.user or (view.head and view.head.user) or None
    noted = notes_within(view, user, share, count) if notes else Notes()
    builder = _Builder(stream, view, window, receipt, meter, noted, summary)
    made = builder.within(None if room is None else room - noted.tokens, recall)
    window.put_back(view, made.tokens)
    return made


async def acontext(chat: Session, **options: Any) -> Context:
    """`context`, with the same options, without blocking the event loop."""
    import asyncio  # Slow to import, and `context` does without it.

    return await asyncio.to_thread(context, chat, **options)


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


class _Builder(Struct):
    """Makes a plan and carries it out: writes the summary and the shortened results."""

    stream: Stream
    view: View
    window: Window
    receipt: Receipt
    meter: Meter
    notes: Notes
    summarising: bool

    def within(self, room: int | None, recall: bool) -> Context:
        window, steps = self.window, self.window.steps
        needs_new_summary = self.summarising and window.after > window.covered
        stored = None if needs_new_summary else window.stored_cost
        if room is None:
            plan = Plan(steps, summary=stored or _UNBUDGETED_SUMMARY)
            return self._following(plan, _UNBUDGETED_RECALL if recall else 0)
        # A roomy budget spares the place for recall either way, so that it never moves the cut.
        spare = min(max(room // 12, 200), room // 4, 2000) if recall or room > 2000 else 0
        share = summary_size(room) if self.summarising else 0
        plan = plan_for(steps, room, spare, share, stored, window.after > 0)
        for_recall = min(spare, plan.free() + (spare if plan.was_cut else 0)) if recall else 0
        if (made := self._following(plan, for_recall)).tokens <= (self.receipt.budget or 0):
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
        # A caller who never stores a summary would otherwise have it written at every call.
        if window.sent_summary[0] != (key := (cut, pin, window.horizon, plan.summary, plan.share)):
            window.sent_summary = key, self._sent_summary(cut, pin, plan)
        summary, recalled = window.sent_summary[1], []
        if recall_room > 0 and turn and (question := getattr(turn.event, "text", "")):
            recalled = recalled_within(self.stream, question, cut + 1, pin, recall_room, self.meter)
        stored = window.stored.seq if window.stored and summary.whole is window.stored.event else 0
        receipt = replace(
            self.receipt,
            cut=cut,
            turn=pin.seq if pin else None,
            summary=stored if summary.whole else None,
            summary_length=summary.length,
            shortened=tuple((seq, length) for seq, (length, _) in short.items()),
            notes=self.notes.places,
            notes_left_out=self.notes.left_out,
            dated=bool(self.notes.places),
            recalled=tuple((record.session, record.seq, *span) for record, span in recalled),
        )
        history, events = since(window.records, cut), {seq: e for seq, (_, e) in short.items()}
        contents = Contents(window.opening, self.notes, summary, pin, history, events, recalled)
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

    def _sent_summary(self, cut: int, pin: Record | None, plan: Plan) -> SentSummary:
        if not (self.summarising and cut and (whole := self._summary(cut, pin, plan))):
            return SentSummary()
        if summary_cost(self.meter, whole.text) <= plan.summary:
            return SentSummary(whole, None, whole.text)
        return SentSummary(whole, *self._fitted(partial(summarise, whole.text, ()), plan.summary))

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
        heading = self.meter.cost(summary_message("")) + 1
        return fitted(make, partial(summary_cost, self.meter), room, heading)
