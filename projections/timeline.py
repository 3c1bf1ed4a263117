"""How `kernel replay` and the viewer lay a session out: run by run, each call with its result."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from kernel import events as e
from kernel.folds.rewrites import restated_run
from kernel.folds.state import Status, fold, status_after
from kernel.folds.stops import meaning

from .wording import duration

# Bookkeeping, which is shown only to someone who asks for it.
QUIET = (e.State, e.Request, e.Extra)


class Placed(NamedTuple):
    """A record, nested in `depth` calls. It is `beside_call` if it is drawn under its own call.

    For the start of a call, `attempt` says which try it is, from 1. For all else it is 0.
    """

    record: e.Record
    depth: int
    beside_call: bool
    attempt: int


def stretches(records: Iterable[e.Record]) -> Iterator[list[e.Record]]:
    """A stretch begins at each user turn, and after an undo, which goes back to an earlier run."""
    stretch: list[e.Record] = []
    for record in records:
        last = stretch[-1].event if stretch else None
        undone = isinstance(last, e.Retraction) and last.run is not None
        if last and (undone or e.tag_of(record.event) == "user"):
            yield stretch
            stretch = []
        stretch.append(record)
    if stretch:
        yield stretch


def in_order(run: list[e.Record]) -> Iterator[Placed]:
    """What belongs to a call comes straight after it."""
    calls = {r.seq for r in run if isinstance(r.event, e.ToolCall)}
    under: dict[int | None, list[e.Record]] = defaultdict(list)
    for record in run:
        call = e.call_of(record.event)
        under[call if call in calls else None].append(record)
    todo = [(record, 0) for record in reversed(under[None])]
    attempts: Counter[int] = Counter()
    while todo:
        record, depth = todo.pop()
        event, attempt = record.event, 0
        if isinstance(event, e.ToolStarted) and event.arguments is None:
            attempt = attempts[event.call] = attempts[event.call] + 1
        yield Placed(record, depth, e.call_of(event) in calls, attempt)
        for inner in reversed(under[record.seq]):
            todo.append((inner, depth + isinstance(inner.event, e.ToolCall)))


def title(turn: e.Record) -> str:
    first_in = restated_run(turn.event)
    return f"Run {first_in} again" if first_in else f"Run {turn.run}"


def rewrites(retractions: Iterable[e.Record]) -> list[range]:
    """The seqs that a framework dropped from its history. What happened there still stands."""
    events = (record.event for record in retractions)
    return [range(u.first, u.last + 1) for u in events if isinstance(u, e.Retraction) and u.rewrite]


def statuses(
    records: Iterable[e.Record], history: list[e.Record], rewritten: list[range]
) -> dict[int, str]:
    """By the seq of its user turn, each run's status or, if it has left the `history`, why."""
    by_run = defaultdict(list)
    for record in history:
        by_run[record.run].append(record)
    gone: dict[int, str] = {}
    current: dict[int, tuple[int, Status]] = {}
    for record in records:
        event, seq = record.event, record.seq
        if isinstance(event, e.Late) and event.failure and event.run in current:
            turn, status = current[event.run]
            current[event.run] = turn, status_after(status, event.failure, False)
        elif e.tag_of(event) != "user":
            continue
        elif record in by_run[record.run][:1]:
            current[record.run] = seq, fold(by_run[record.run]).status
        else:
            gone[seq] = "no longer in the history" if any(seq in s for s in rewritten) else "undone"
    return gone | dict(current.values())


def facts(run: list[e.Record], *, times: bool = True) -> list[str]:
    """A run's length, models, tokens and tags. With `times`, the model's and the tools' too."""
    turn, found = run[0], []
    replies = [r for r in run if isinstance(r.event, e.Reply | e.Failure)]
    if replies and replies[-1].at > turn.at:
        found.append(duration((replies[-1].at - turn.at).total_seconds()))
    spent = [r.event.duration for r in run if isinstance(r.event, e.Reply) and r.event.duration]
    if times and spent:
        found.append(f"model {duration(sum(spent))}")
        outer = {r.seq for r in run if isinstance(r.event, e.ToolCall) and not r.event.parent}
        results = [r.event for r in run if isinstance(r.event, e.ToolResult)]
        if waited := sum(result.duration or 0 for result in results if result.call in outer):
            found.append(f"tools {duration(waited)}")
    models = [r.event.model for r in run if isinstance(r.event, e.Reply) and r.event.model]
    found += dict.fromkeys(models)
    if used := [r.event.usage for r in run if isinstance(r.event, e.Reply) and r.event.usage]:
        found.append(f"{sum(u.input for u in used):,} in, {sum(u.output for u in used):,} out")
    if isinstance(turn.event, e.UserTurn):
        found += [f"{name}={value}" for name, value in (turn.event.tags or {}).items()]
    return found


def what_went_wrong(records: list[e.Record]) -> Iterator[e.Record]:
    """Errors, failures, replies cut short and calls with no result, after what led to each."""
    calls = {r.seq for r in records if e.tag_of(r.event) == "tool_call"}
    answered = {e.call_of(r.event) for r in records if e.tag_of(r.event) == "tool_result"}
    wrong = [r for r in records if _is_wrong(r.event) or (r.seq in calls and r.seq not in answered)]
    seqs = {seq for record in wrong for seq in (record.seq, e.call_of(record.event))}
    runs = {record.run for record in wrong}
    return (r for r in records if r.seq in seqs or (e.tag_of(r.event) == "user" and r.run in runs))


def _is_wrong(event: e.Event) -> bool:
    match event:
        case e.ToolResult():
            return event.failed
        case e.Reply():
            return meaning(event.stop).fault is not None
        case e.Late():
            return event.failure is not None
    return e.tag_of(event) in ("failure", "damaged")
