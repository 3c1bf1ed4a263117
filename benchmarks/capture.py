"""What capture costs: disk beside the kernel's own loop, and time beside its own commits."""

import json
import random
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import httpx2

import kernel
import projections
from kernel.log import journal_of

from . import harness

_WORDS = ["order", "stock", "refund", "the", "of", "is", "shipped", "part", "warehouse", "today"]


def words(seed: int, count: int) -> str:
    return " ".join(random.Random(seed).choices(_WORDS, k=count))


def response(turn: int) -> dict[str, Any]:
    message = {"role": "assistant", "content": words(-turn, 40)}
    return {
        "id": f"chatcmpl-{turn:024}",
        "model": "gpt-5",
        "choices": [{"message": message, "finish_reason": "stop"}],
        "usage": {"prompt_tokens": 60 * turn, "completion_tokens": 45},
    }


def turn(number: int, history: list[Any]) -> Callable[[], object]:
    """Add a turn to the history, and give its HTTP call, ready to be made."""
    history.append({"role": "user", "content": words(number, 12)})
    body, answer = {"model": "gpt-5", "messages": history}, json.dumps(response(number))
    request = httpx2.Request("POST", "http://127.0.0.1/v1/chat/completions", json=body)
    transport = httpx2.MockTransport(lambda _: httpx2.Response(200, text=answer))
    client = httpx2.Client(transport=transport, trust_env=False)
    history.append(response(number)["choices"][0]["message"])
    return lambda: client.send(request)


def disk(folder: Path, turns: int) -> None:
    with kernel.open(folder / "loop.db", durability="normal") as log:
        chat = log.session()
        for number in range(1, turns + 1):
            with chat.run(words(number, 12)):
                context = projections.context(chat)
                chat.record(response(number), context=context, request={"model": "gpt-5"})
    with kernel.open(folder / "capture.db", durability="normal") as log, log.session().capture():
        history: list[Any] = []
        for number in range(1, turns + 1):
            turn(number, history)()
    loop, captured = ((folder / f"{name}.db").stat().st_size for name in ("loop", "capture"))
    print(f"{turns} turns: {loop / 1e3:,.0f} kB by the loop, {captured / 1e3:,.0f} kB captured")
    harness.verdict("Captured disk over the loop's", captured / loop, at_most=1.5)


def added(path: Path, messages: int, rounds: int) -> tuple[float, float]:
    """The median seconds that capture adds to a call, and those of them spent in its commits."""
    commits: list[float] = []
    samples = []
    with kernel.open(path) as log:
        store = journal_of(log).store
        insert = store.insert

        def timed_insert(*arguments: Any) -> Any:
            start = time.perf_counter()
            try:
                return insert(*arguments)
            finally:
                commits.append(time.perf_counter() - start)

        store.insert = timed_insert  # type: ignore[method-assign,assignment]
        for round in range(rounds):
            history: list[Any] = []
            calls = [turn(number, history) for number in range(1, messages // 2 + 2)]
            bare = min(harness.timed(calls[-1]) for _ in range(3))
            with log.session(str(round)).capture():
                for call in calls[-4:-1]:
                    call()
                commits.clear()
                samples.append((harness.timed(calls[-1]) - bare, sum(commits)))
    whole, committing = map(statistics.median, zip(*samples, strict=True))
    print(
        f"{messages:,} messages: {whole * 1e3:.2f} ms added, {committing * 1e3:.2f} ms in commits"
    )
    return whole, committing


def among(folder: Path, many: int, rounds: int) -> None:
    """A first and a second request, in logs of 10 and of `many` conversations with no name."""
    seconds: dict[int, list[float]] = {10: [], many: []}
    with ExitStack() as logs:
        captures = {}
        for live in seconds:
            log = logs.enter_context(kernel.open(folder / f"{live}.db", durability="normal"))
            captures[live] = log.capture()
            with captures[live]:
                for number in range(live):
                    turn(1000 + number, [])()
        for round in range(rounds):
            for live, capture in captures.items():
                history: list[Any] = []
                calls = [turn(100_000 + 2 * round + step, history) for step in range(2)]
                with capture:
                    seconds[live].append(sum(map(harness.timed, calls)) / 2)
        assert len(captures[many].sessions) == many + rounds
    few, crowded = map(statistics.median, seconds.values())
    print(f"A request takes {few * 1e3:.2f} ms among 10, and {crowded * 1e3:.2f} among {many:,}")
    harness.verdict(f"A request among {many:,} conversations over 10", crowded / few, at_most=1.5)


def main(quick: bool) -> None:
    with harness.scratch() as folder:
        disk(folder, 100 if quick else 500)
        among(folder, 500 if quick else 10_000, 21)
        whole, commits = added(folder / "short.db", 20, 15 if quick else 101)
        harness.verdict("Added time over its commits', 20 messages", whole / commits, at_most=3)
        whole, commits = added(folder / "long.db", 1000, 3 if quick else 15)
        harness.verdict("ms beyond its commits, 1,000 messages", (whole - commits) * 1e3, at_most=5)


if __name__ == "__main__":
    main(harness.quick())
