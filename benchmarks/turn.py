"""A turn of the README loop on the airline messages, beside its raw commits."""

import json
import os
import sqlite3
import statistics
import sys
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import kernel
import projections

from . import harness
from .harness import interleave, scratch, timed

WARM_UP = 30


class Turn(NamedTuple):
    question: str
    call: dict[str, Any]
    output: str
    answer: dict[str, Any]


def airline_turns(count: int) -> list[Turn]:
    """The corpus's questions, calls with their results, and answers, each in their order."""
    if not os.environ.get("KERNEL_CORPUS"):
        sys.exit("This benchmark needs the airline transcripts. Set $KERNEL_CORPUS.")
    lines = Path(os.environ["KERNEL_CORPUS"], "data", "airline.jsonl").read_text("utf-8")
    said = [message for line in lines.splitlines() for message in json.loads(line)["messages"]]
    questions = (m["content"] for m in said if m["role"] == "user")
    calls = (m for m in said if m.get("tool_calls"))
    outputs = (m["content"] for m in said if m["role"] == "tool")
    answers = (m for m in said if m["role"] == "assistant" and not m.get("tool_calls"))
    return list(islice(cycle(map(Turn, questions, calls, outputs, answers)), count))


def play(log: kernel.Log, turn: Turn, format: str = "openai") -> None:
    chat, replies = log.session("support", user="kim"), iter([turn.call, turn.answer])
    tools = {turn.call["tool_calls"][0]["function"]["name"]: lambda **_: turn.output}
    with chat.run(turn.question) as run:
        while not run.done:
            chat.run_tools(tools)
            context = projections.context(chat, budget=8000)
            context.to(format)
            chat.record(next(replies), context=context)


def turn_ms(count: int, format: str, average: str) -> float:
    with scratch() as folder, kernel.open(folder / "log.db") as log:
        times = [timed(partial(play, log, turn, format)) for turn in airline_turns(count)]
    return getattr(statistics, average)(times[WARM_UP:]) * 1000


def commits_ms(count: int) -> float:
    """The five durable commits of a turn, with the same text, in a table with one index."""
    with scratch() as folder:
        database = sqlite3.connect(folder / "raw.db", isolation_level=None)
        database.executescript(
            "PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL;"
            "CREATE TABLE events (position INTEGER PRIMARY KEY, session, seq, body);"
            "CREATE UNIQUE INDEX by_session ON events (session, seq)"
        )
        turns = [(t.question, t.call, "claim", t.output, t.answer) for t in airline_turns(count)]
        rows = list(enumerate(json.dumps(value) for turn in turns for value in turn))
        insert = "INSERT INTO events (session, seq, body) VALUES ('support', ?, ?)"
        seconds = timed(lambda: [database.execute(insert, row) for row in rows])
        database.close()
    return seconds * 1000 / count


def main(quick: bool) -> None:
    turns, rounds = (80, 3) if quick else (330, 7)
    contenders = {
        "mean": partial(turn_ms, turns, "openai", "mean"),
        "median": partial(turn_ms, turns, "openai", "median"),
        "mean in Anthropic's format": partial(turn_ms, turns, "anthropic", "mean"),
        "raw commits": partial(commits_ms, turns),
    }
    figures = interleave(contenders, rounds)
    for name, figure in figures.items():
        print(
            f"{name}: {figure.median:.2f} ms ({figure.low:.2f} to {figure.high:.2f}), "
            f"{figure.median / figures['raw commits'].median:.2f}x the raw commits"
        )


if __name__ == "__main__":
    main(harness.quick())
