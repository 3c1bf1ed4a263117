"""History in steps, which are the only places to cut: a call and its result are in one step."""

from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from kernel.events import Record, ToolCall, ToolResult, UserTurn, tag_of
from kernel.folds.notes import MEMORY_TOOLS
from kernel.folds.requests import SENT

from .costs import answered_by, cost, costs, due_in
from .shortening import Bulky, without_pictures
from .tokens import Count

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
