"""How `kernel replay` and the viewer lay a session out: run by run, each call with its result."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from kernel import events as e
from kernel.folds.rewrites import restated_run
from kernel.folds.state import fold

from .wording import duration


class Placed(NamedTuple):
    """A record inside `depth` calls. `attempt` counts the plain starts of a call, and is else 0."""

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


def standing(turn: e.Record, history: list[e.Record], rewritten: list[range]) -> str:
    """The status of a run, given what the history holds of it, or else why it is not there."""
    if turn in history[:1]:
        return fold(history).status
    return "no longer in the history" if any(turn.seq in seqs for seqs in rewritten) else "undone"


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
