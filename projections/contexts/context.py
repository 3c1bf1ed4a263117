"""The context of the next model call."""

from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from kernel.errors import BudgetTooSmall
from kernel.events import RECEIPT_VERSION, Receipt, Record, Summary
from kernel.folds.history import since
from kernel.inputs import check_count
from kernel.journal.stream import Stream
from kernel.log import Session, stream_of
from kernel.runs.run import require_model_turn

from .assembly import Contents, Context, assemble
from .inserts import Notes, notes_within, recalled_within, summary_message
from .plan import Plan, Planner
from .shorten import TEXT_ONLY, Bulky, shortened_as
from .summary import summarise
from .tokens import cost, estimate, fitted
from .window import Recent, Step, without_memory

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
    view = stream.now()
    recent = Recent(
        view, count, budget=budget, turns=turns, past_tools=past_tools, summarising=summary
    )
    require_model_turn(view)
    room, turn = _room(recent, budget), recent.steps[-1].turn

    share = room and _room_for_notes(room, turn)
    user = stream.user or (view.head and view.head.user) or None
    noted = notes_within(stream.journal, user, share, count) if notes else Notes()
    receipt = Receipt(
        recent.seen,
        budget=budget,
        turns=turns,
        past_tools=bool(past_tools),
        notes=noted.places,
        notes_left_out=noted.left_out,
        dated=bool(noted.places),
        read_result=bool(read_result),
        version=RECEIPT_VERSION,
    )
    builder = _Builder(stream, recent, receipt, noted, summarising=summary)
    if room is None:
        plan = Plan(0, builder.stored_cost or _UNBUDGETED_SUMMARY, {})
        made = builder.following(plan, _UNBUDGETED_RECALL if recall else 0)
    else:
        made = builder.within(room - noted.tokens, recall)
    view.reserve(recent.horizon, made.tokens * _BYTES_PER_TOKEN)
    return made


def _room_for_notes(room: int, turn: int) -> int:
    """A quarter of the room, or up to half of a small one. The user's turn comes first."""
    return min(max(room // 4, min(room // 2, _SMALL_NOTES)), room - turn)


def _room(recent: Recent, budget: int | None) -> int | None:
    """What the instructions leave of the budget."""
    if budget is None:
        return None
    prompt = recent.view.keep(
        "opening tokens",
        (recent.opening, recent.given_count),
        lambda: sum(cost(record.event, recent.count) for record in recent.opening),
    )
    turn = recent.steps[-1].turn
    if prompt + turn > budget:
        raise BudgetTooSmall(
            f"The instructions ({prompt} tokens) and the user's turn ({turn}) need "
            f"{prompt + turn} tokens, and the budget is {budget}. Raise it, or shorten them.",
            needed=prompt + turn,
            budget=budget,
        )
    return budget - prompt


class _Builder:
    """Carries out a plan: writes the summary and the shortened results, and notes what it did."""

    def __init__(
        self, stream: Stream, recent: Recent, receipt: Receipt, notes: Notes, *, summarising: bool
    ) -> None:
        self.stream, self.recent, self.receipt, self.notes = stream, recent, receipt, notes
        self.view, self.count, self.summarising = recent.view, recent.count, summarising

    @property
    def stored_cost(self) -> int | None:
        """The cost of the stored summary; None if a new one has to be written in any case."""
        recent = self.recent
        if self.summarising and recent.after > recent.covered:
            return None
        return self._summary_cost(recent.stored.text if recent.stored else "")

    def within(self, room: int, recall: bool) -> Context:
        recent = self.recent
        # A roomy budget spares the place either way, so that recall never moves the cut.
        spare = min(max(room // 12, 200), room // 4, 2000) if recall or room > 2000 else 0
        id_lengths = self.view.keep("id lengths", recent.after, dict[int, int])
        planner = Planner(recent.steps, room, spare, id_lengths, summarising=self.summarising)
        plan = planner.plan(self.stored_cost, recent.after > 0)
        made = self.following(plan, min(spare, plan.free) if recall else 0)
        if made.tokens > (self.receipt.budget or 0):
            # By this `count`, even the mark of a shortened result was too long.
            return self.following(Plan(len(recent.steps), room - recent.steps[-1].turn, {}), 0)
        return made

    def following(self, plan: Plan, recall_room: int) -> Context:
        recent, count = self.recent, self.count
        kept = recent.steps[plan.start :]
        if not kept:
            cut, pin = recent.seen, recent.turn
        else:
            cut, pin = kept[0].records[0].seq - 1 if plan.start else recent.after, kept[0].pin
        shortened = self._shortened(kept, plan.caps) if plan.caps else {}
        summary = self._summary(cut, pin, plan) if self.summarising and cut else None
        length, text = None, summary.text if summary else ""
        if self._summary_cost(text) > plan.summary:
            shorter = partial(self._fitted, partial(summarise, text, ()), plan.summary)
            key = text, plan.summary, recent.given_count
            length, text = self.view.keep("shorter summary", key, shorter)
        question = getattr(recent.turn.event, "text", "") if recent.turn else ""
        recalled = []
        if recall_room > 0 and question:
            recalled = recalled_within(self.stream, question, cut + 1, pin, recall_room, count)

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
            history=since(recent.records, cut),
            shortened={seq: result for seq, (_, result) in shortened.items()},
            recalled=recalled,
        )
        return assemble(self.view, receipt, contents, count, recent.given_count)

    def _shortened(self, steps: list[Step], caps: dict[int, int]) -> dict[int, tuple[int, Bulky]]:
        """Each capped event's length and short form. Those of the last context are used again."""
        key = self.recent.given_count, self.receipt.read_result
        its_key, before = self.view.derived.get("shortened", (None, {}))
        before = before if its_key == key else {}

        def short(step: Step, seq: int, event: Bulky, cap: int) -> tuple[int, Bulky]:
            make = partial(shortened_as, self.receipt, seq, event)
            if any(at == seq and bare <= cap for at, _, _, bare in step.pictured):
                return TEXT_ONLY, make(TEXT_ONLY)
            return fitted(make, partial(cost, count=self.count), cap)

        now = {
            (seq, cap): before.get((seq, cap)) or short(step, seq, event, cap)
            for step in steps
            if step.results or step.pictured
            for seq, event, _ in step.bulky
            if (cap := caps.get(seq)) is not None
        }
        self.view.derived["shortened"] = key, now
        return {seq: short for (seq, _), short in now.items()}

    def _summary(self, cut: int, pin: Record | None, plan: Plan) -> Summary | None:
        """The stored summary if it reaches the cut; else a new one that builds on it."""
        stored = self.recent.stored
        if cut == self.recent.covered:
            return stored
        records, skipped = self.recent.uncovered(cut)
        if not (records or skipped):
            return stored
        previous = stored.text if stored else ""
        # What is stored outlives this call, so one tight moment must not shrink it for good.
        room = plan.summary
        if room < plan.share:
            room = max(plan.share, min(plan.share * 3 // 2, _ROOMY_SUMMARY))
        # A caller who never stores a summary would otherwise have it written at every call.
        source = previous, records, skipped, room
        key = source, self.recent.given_count
        text = self.view.keep("new summary", key, lambda: self._written(*source))
        return Summary(text, cut, turn=pin.seq if pin else None) if text else None

    def _written(self, previous: str, records: list[Record], skipped: range, room: int) -> str:
        records = without_memory(records)
        gap = f"(Events {skipped[0]} to {skipped[-1]} are not summarised.)\n" if skipped else ""

        def make(length: int) -> str:
            return gap + summarise(previous, records, length - estimate(gap))

        least = max(_SMALLEST_STORED_SUMMARY, estimate(previous) * 3 // 4)
        length, text = self._fitted(make, room) if room > least else (0, "")
        return text if length >= least else make(least)

    def _fitted(self, make: Callable[[int], str], room: int) -> tuple[int, str]:
        return fitted(make, self._summary_cost, room, cost(summary_message(""), self.count) + 1)

    def _summary_cost(self, text: str) -> int:
        if not text:
            return 0
        key = text, self.recent.given_count
        return self.view.keep(
            "summary tokens", key, lambda: cost(summary_message(text), self.count)
        )
