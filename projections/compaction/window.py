"""The context of the next model call."""

from collections.abc import Callable
from functools import partial
from itertools import groupby
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from kernel.errors import BudgetTooSmall
from kernel.events import Receipt, Record, Summary
from kernel.folds.calls import require_none_open
from kernel.inputs import check_count
from kernel.session import Session

from . import tail
from .assembly import Contents, assemble
from .assembly import Context as Context
from .builtin import summarise
from .costs import cost, counter, fitted
from .inserts import notes_message, notes_within, recalled_within, summary_message
from .plan import Plan, Planner
from .recent import Recent
from .shortening import shorten
from .steps import without_memory
from .tokens import Count, estimate

_UNBUDGETED_SUMMARY = 2000
_UNBUDGETED_RECALL = 1000
_SMALLEST_STORED_SUMMARY = 400
# A small summary that is cut down to be sent anyway is stored larger, so that less is lost.
_ROOMY_SUMMARY = 1000

# A caller who never stores a summary would otherwise have the same one written at every call.
_last_summary: WeakKeyDictionary[Session, tuple[object, str]] = WeakKeyDictionary()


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
    count = counter(count)
    recent = Recent(
        chat, count, budget=budget, turns=turns, past_tools=past_tools, summarising=summary
    )
    require_none_open(chat, tail.last_run(recent.records))
    room, turn = _room(recent, budget, count), recent.steps[-1].turn

    share = room and min(max(room // 4, min(room // 2, 400)), room - turn)
    noted, left_out = notes_within(chat, share, count) if notes else ([], 0)
    receipt = Receipt(
        recent.seen,
        budget=budget,
        turns=turns,
        past_tools=bool(past_tools),
        notes=_by_session(noted),
        notes_left_out=left_out,
    )
    draft = _Draft(recent, receipt, noted, count, summarising=summary)
    if room is None:
        plan = Plan(0, draft.stored_cost or _UNBUDGETED_SUMMARY, {})
        return draft.following(plan, _UNBUDGETED_RECALL if recall else 0)

    room -= cost(notes_message(noted), count) if noted else 0
    # A roomy budget spares the place either way, so that recall never moves the cut.
    spare = min(max(room // 12, 200), room // 4, 2000) if recall or room > 2000 else 0
    planner = Planner(recent.steps, room, spare, summarising=summary)
    plan = planner.plan(draft.stored_cost, recent.after > 0)
    made = draft.following(plan, min(spare, plan.free) if recall else 0)
    if made.tokens > (budget or 0):
        # By this `count`, even the mark of a shortened result was too long.
        return draft.following(Plan(len(recent.steps), room - turn, {}), 0)
    return made


def _room(recent: Recent, budget: int | None, count: Count) -> int | None:
    """What the instructions leave of the budget."""
    if budget is None:
        return None
    prompt, turn = sum(cost(r.event, count) for r in recent.opening), recent.steps[-1].turn
    if prompt + turn > budget:
        raise BudgetTooSmall(
            f"The instructions ({prompt} tokens) and the user's turn ({turn}) need "
            f"{prompt + turn} tokens, and the budget is {budget}. Raise it, or shorten them.",
            needed=prompt + turn,
            budget=budget,
        )
    return budget - prompt


def _by_session(records: list[Record]) -> tuple[tuple[str, tuple[int, ...]], ...]:
    places = groupby(sorted((r.session, r.seq) for r in records), lambda place: place[0])
    return tuple((session, tuple(seq for _, seq in found)) for session, found in places)


class _Draft:
    """Carries out a plan: writes the summary and the shortened results, and notes what it did."""

    def __init__(
        self,
        recent: Recent,
        receipt: Receipt,
        notes: list[Record],
        count: Count,
        *,
        summarising: bool,
    ) -> None:
        self.recent, self.receipt, self.notes, self.count = recent, receipt, notes, count
        self.summarising = summarising

    @property
    def stored_cost(self) -> int | None:
        """The cost of the stored summary; None if a new one has to be written in any case."""
        recent = self.recent
        if self.summarising and recent.after > recent.covered:
            return None
        return self._summary_cost(recent.stored.text if recent.stored else "")

    def following(self, plan: Plan, recall_room: int) -> Context:
        recent, count = self.recent, self.count
        kept = recent.steps[plan.start :]
        if not kept:
            cut, pin = recent.seen, recent.turn
        else:
            cut, pin = kept[0].records[0].seq - 1 if plan.start else recent.after, kept[0].pin
        shortened = {
            seq: fitted(partial(shorten, result), partial(cost, count=count), plan.caps[seq])
            for step in kept
            for seq, result, _ in step.results
            if seq in plan.caps
        }
        summary = self._summary(cut, pin, plan) if self.summarising and cut else None
        length, text = None, summary.text if summary else ""
        if self._summary_cost(text) > plan.summary:
            length, text = self._fitted(partial(summarise, text, ()), plan.summary)
        question = getattr(recent.turn.event, "text", "") if recent.turn else ""
        recalled = []
        if recall_room > 0 and question:
            recalled = recalled_within(recent.chat, question, cut + 1, pin, recall_room, count)

        stored = recent.stored_record if summary is recent.stored else None
        receipt = replace(
            self.receipt,
            cut=cut,
            turn=pin.seq if pin else None,
            summary=None if summary is None else stored.seq if stored else 0,
            summary_length=length,
            shortened=tuple((seq, length) for seq, (length, _) in shortened.items()),
            recalled=tuple((record.session, record.seq, *span) for record, span in recalled),
        )
        contents = Contents(
            opening=recent.opening,
            notes=self.notes,
            summary=summary,
            summary_text=text,
            pin=pin,
            history=[record for record in recent.records if record.seq > cut],
            shortened={seq: result for seq, (_, result) in shortened.items()},
            recalled=recalled,
        )
        return assemble(recent.chat, receipt, contents, count)

    def _summary(self, cut: int, pin: Record | None, plan: Plan) -> Summary | None:
        """The stored summary if it reaches the cut; else a new one that builds on it."""
        stored = self.recent.stored
        records, skipped = self.recent.uncovered(cut)
        if not (records or skipped):
            return stored
        previous, records = stored.text if stored else "", without_memory(records)
        gap = f"(Events {skipped[0]} to {skipped[-1]} are not summarised.)\n" if skipped else ""

        def make(length: int) -> str:
            source = (previous, records, length - estimate(gap))
            last = _last_summary.get(self.recent.chat)
            if last is None or last[0] != source:
                last = _last_summary[self.recent.chat] = source, summarise(*source)
            return gap + last[1]

        # What is stored outlives this call, so one tight moment must not shrink it for good.
        least = max(_SMALLEST_STORED_SUMMARY, estimate(previous) * 3 // 4)
        room = plan.summary
        if room < plan.share:
            room = max(plan.share, min(plan.share * 3 // 2, _ROOMY_SUMMARY))
        length, text = self._fitted(make, room) if room > least else (0, "")
        text = text if length >= least else make(least)
        return Summary(text, cut, turn=pin.seq if pin else None) if text else None

    def _fitted(self, make: Callable[[int], str], room: int) -> tuple[int, str]:
        return fitted(make, self._summary_cost, room, cost(summary_message(""), self.count) + 1)

    def _summary_cost(self, text: str) -> int:
        return cost(summary_message(text), self.count) if text else 0
