"""The end of a session, read no further back than one context needs.

The little that a context needs from before its window: the opening, and a run's user turn.

History in steps, which are the only places to cut: a call and its result are in one step.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice, takewhile

from msgspec import Struct
from msgspec.structs import replace

from kernel.events import Instructions, Record, Summary, ToolCall, ToolResult, UserTurn, tag_of
from kernel.folds.alignment import SENT
from kernel.folds.history import History, since
from kernel.journal.view import View
from kernel.runs.notes import MEMORY_TOOLS

from .shorten import Bulky, without_pictures
from .tokens import Count, answered_by, cost, costs, counter, due_in

_BULKY = (ToolResult, UserTurn)


class Step(Struct):
    """A user turn, or a reply with its calls and their `results` (seq, event and cost).

    A window that starts here has to open with its run's user turn: that is `pin`, and costs
    `behind`. `turn` is the cost of the user turn that is current when the step ends. An `early`
    step holds a result that came before its call. `pictured` are its events that hold only
    pictures and text: seq, event, cost, and cost without the pictures.
    """

    records: list[Record]
    tags: list[str]
    cost: int
    results: list[tuple[int, ToolResult, int]]
    pin: Record | None
    behind: int
    turn: int
    early: bool = False
    pictured: tuple[tuple[int, Bulky, int, int], ...] = ()

    @property
    def opens(self) -> bool:
        return self.tags[:1] == ["user"]

    @property
    def is_turn(self) -> bool:
        """Whether it holds nothing that could be left out."""
        return self.tags in ([], ["user"])

    @property
    def current(self) -> Record | None:
        """The user turn that is current when the step ends."""
        turns = (record for record in reversed(self.records) if tag_of(record.event) == "user")
        return next(turns, self.pin)

    @property
    def asks(self) -> bool:
        """Whether the model is called after it."""
        return self.tags[-1:] != ["reply"]

    @property
    def output(self) -> int:
        return sum(cost for _, _, cost in self.results)

    @property
    def bulky(self) -> Sequence[tuple[int, Bulky, int]]:
        """What can be shortened: the results, and a user turn with pictures."""
        if not self.pictured:
            return self.results
        return [*self.results, *(each[:3] for each in self.pictured if type(each[1]) is UserTurn)]

    def saved_by(self, caps: Mapping[int, int]) -> int:
        return sum([cost - caps[seq] for seq, _, cost in self.bulky if seq in caps])


def steps_of(records: Sequence[Record], pin: Record | None, count: Count) -> list[Step]:
    """`pin` is the user turn of the run in which `records` begin. There is always one step."""
    tags = [tag_of(record.event) for record in records]
    prices = costs(records, count)
    # With no user turn to open it, a request gets a placeholder.
    turn = cost(pin.event if pin else UserTurn(""), count)
    starts = [0, *_boundaries(records, tags)]
    steps = []
    for start, end in zip(starts, [*starts[1:], len(records)], strict=True):
        sent = [tag for tag in tags[start:end] if tag in SENT]
        step = Step(list(records[start:end]), sent, sum(prices[start:end]), [], pin, turn, turn)
        if step.opens:
            step.pin, step.behind = None, 0
        for at in range(start, end):
            record = records[at]
            if tags[at] == "user":
                pin, turn = record, prices[at]
            elif isinstance(record.event, ToolResult):
                step.results.append((record.seq, record.event, cost(record.event, count)))
            if tags[at] == "tool_result" and (answered_by(record.event) or 0) > record.seq:
                step.early = True
            event = record.event
            if isinstance(event, _BULKY) and event.media and _all_pictures(event):
                bare = cost(without_pictures(event), count)
                step.pictured += ((record.seq, event, cost(event, count), bare),)
        step.turn = turn
        steps.append(step)
    return steps


def _all_pictures(event: Bulky) -> bool:
    return all(media.kind == "image" for media in event.media)


def continued(
    steps: list[Step], known: list[Record], records: list[Record], count: Count
) -> list[Step] | None:
    """The steps of `records`, from the `steps` of those `known`. None if they cannot serve."""
    if not known or records[: len(known)] != known:
        return None
    if not (new := records[len(known) :]):
        return steps
    # The last step is priced again only if the new records may join it.
    begins_step = steps[-1].tags and tag_of(new[0].event) in ("user", "reply")
    closed, last = (steps, []) if begins_step else (steps[:-1], steps[-1].records)
    start = (last or new)[0].seq
    # A call and its result are in one step, so a far one joins steps that were apart.
    if any(0 < (answered_by(record.event) or 0) < start for record in new):
        return None
    if any(step.early for step in closed):
        return None
    return closed + steps_of(last + new, steps[-1].pin if last else steps[-1].current, count)


def _boundaries(records: Sequence[Record], tags: list[str]) -> Iterator[int]:
    place = {record.seq: at for at, record in enumerate(records) if tags[at] == "tool_call"}
    tied: dict[int, int] = {}
    for at, record in enumerate(records):
        if (
            tags[at] == "tool_result"
            and (call := place.get(answered_by(record.event) or 0)) is not None
        ):
            tied[min(at, call)] = max(at, call)
    reach, previous = -1, None
    for at, tag in enumerate(tags):
        if tag in SENT:
            joins = tag == "tool_call" and previous in ("reply", "tool_call")
            if previous and at > reach and not joins:
                yield at
            reach, previous = max(reach, tied.get(at, 0)), tag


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


def without_memory(records: Sequence[Record]) -> list[Record]:
    """With what went to and from the memory tools blanked.

    In a summary it would outlive its source's erasure, and a held note would be in force.
    """
    calls = {
        r.seq for r in records if isinstance(r.event, ToolCall) and r.event.name in MEMORY_TOOLS
    }

    def blanked(record: Record) -> Record:
        if isinstance(event := record.event, ToolCall) and record.seq in calls:
            return replace(record, event=ToolCall(event.name, {}, event.id))
        call = answered_by(event)
        return replace(record, event=ToolResult("", call=call)) if call in calls else record

    return [blanked(record) for record in records]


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
        self.opening = opening(view)
        self.stored_record = view.summary() if summarising else None
        self.stored = summary_of(self.stored_record)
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
            self.records = history_after(view, self.horizon)
            self.after = wanted if wanted >= self.horizon else self._before_first_message()
            sendable = since(self.records, self.after)
            pin = pin_for(view, sendable, self.after, self.stored)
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
        starts = list(islice(user_turns(self.view, after), turns + 2))
        if starts and self.view.state.status == "completed":
            turns = max(turns - 1, 0)
        older = len(starts) > turns + (0 if after else 1)
        return starts[turns].seq - 1 if older else 0


_OPENING = 16


def summary_of(record: Record | None) -> Summary | None:
    return record.event if record and isinstance(record.event, Summary) else None


def opening(view: View) -> list[Record]:
    """The instructions, and any more system messages that came before the conversation."""
    upto = min(view.seq, _OPENING)

    def read() -> list[Record]:
        prompt, first = view.instructions(), View.of_past(view, upto).history()
        more = list(takewhile(lambda record: isinstance(record.event, Instructions), first))
        return [*([prompt] if prompt else []), *view.still_visible(more)]

    return view.keep("opening", (view.revised, upto), read)


def history_after(view: View, after: int) -> list[Record]:
    """The history after a seq, less what belongs to the opening."""
    key, visible = (after, view.revised), view.visible(after)
    its_key, count, history = view.derived.get("history", (None, 0, None))
    if its_key != key or count > len(visible):
        count, history = 0, History()
    history = history.followed_by(visible[count:])
    view.derived["history"] = key, len(visible), history
    prompt = {record.seq for record in opening(view) if record.seq > after}
    records: list[Record] = history.records
    return [record for record in records if record.seq not in prompt] if prompt else records


def user_turns(view: View, after: int = 0) -> Iterator[Record]:
    """Newest first."""
    newer = takewhile(lambda record: record.seq > after, view.backward())
    return (record for record in newer if tag_of(record.event) == "user")


def pin_for(view: View, records: list[Record], after: int, stored: Summary | None) -> Record | None:
    """The user turn of the run that is under way where `records`, read from `after`, begin."""
    if not after or (records and tag_of(records[0].event) == "user"):
        return None

    def find() -> Record | None:
        if stored and stored.upto == after and stored.turn:
            return turn_at(view, stored.turn)
        return next((turn for turn in user_turns(view) if turn.seq <= after), None)

    return view.keep("pin", (view.revised, after, stored), find)


def turn_at(view: View, seq: int | None) -> Record | None:
    record = view.record(seq or 0)
    return record if record and tag_of(record.event) == "user" else None
