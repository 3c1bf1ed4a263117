"""Short ways to write what happened."""

import random
from datetime import UTC, datetime, timedelta

import kernel
import projections
from kernel import Custom, Failure, Reply, ToolCall, ToolResult, Usage, UserTurn
from kernel.events import Import
from kernel.log import journal_of, stream_of
from projections.reports.runs import days
from projections.reports.scope import ReportScope
from projections.reports.usage import latencies


def day(number, hour=12):
    return datetime(2026, 3, number, hour, tzinfo=UTC)


def used(tool, output="ok", *, duration=None, **arguments):
    """A call and its result."""
    return ToolCall(tool, arguments), ToolResult(output, name=tool, duration=duration)


def kinds(source, **filters):
    found = projections.failures(source, **filters).by_kind
    return {kind: count for kind, count in found.items() if count}


def outcomes(source, **filters):
    found = projections.runs(source, **filters)
    return found.completed, found.failed, found.unfinished


def every_report(log):
    scope = ReportScope(journal_of(log))
    return [
        projections.refresh(log),
        projections.sessions(log),
        projections.runs(log, limit=None),
        projections.runs(log, tags={"prompt": "v1"}),
        projections.failures(log, since=day(2)),
        projections.usage(log, by="run"),
        projections.usage(log, by="model"),
        projections.runs(log, scores={"thumbs": 1}),
        projections.compare(log, by="tag:prompt"),
        days(scope),
        latencies(scope),
    ]


def anything(log, seed, steps):
    """Do one seeded thing to the log at a time, and yield after each."""
    chance = random.Random(seed)
    chats = [log.session("a", user="kim"), log.session("b")]
    for number in range(steps):
        chat = chance.choice(chats)
        try:
            _act(chat, chats, chance, day(1) + timedelta(hours=number + chance.randrange(5)))
        except (kernel.InvalidInput, kernel.NotFound, kernel.UncertainCall):
            continue  # nothing to undo or to fork, or an undo that is refused
        yield chats


def _act(chat, chats, chance, at):
    last = len(list(chat.events()))
    id, roll = chance.choice("xy"), chance.random()
    if roll < 0.06:
        chat.undo(chance.choice([1, 1, 2]))
    elif roll < 0.1:
        chats.append(chat.fork(upto=chance.randint(1, max(last, 1))))
    elif roll < 0.13 and last:
        stream_of(chat).transact(lambda view: [view.undo_of(view.seq, view.seq)])
    elif roll > 0.93:
        chat.score("thumbs", chance.choice([1, -1, "so-so"]), run=chance.choice([None, 1, 2]))
    else:
        stop = chance.choice([None, None, "length", "paused"])
        events = [
            UserTurn("hi", tags={"prompt": chance.choice(["v1", "v2"])}),
            Reply("so", model="gpt-4o", usage=Usage(chance.randrange(900), 7), stop=stop),
            Reply("done", duration=roll),
            ToolCall(id, {}, id),
            ToolCall(id, {}, id),
            ToolResult(chance.choice(["ok", f"Error: no item {last}"]), id=id, duration=roll),
            ToolResult("ok", id=id),
            chance.choice(
                [Failure("boom"), Failure("", "CancelledError"), Import("f", "openai"), Custom("c")]
            ),
        ]
        chat.append(*chance.choices(events, k=chance.choice([1, 1, 3])), at=at)
