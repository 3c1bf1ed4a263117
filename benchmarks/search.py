"""Whether one user's search slows down as the other users' data grows tenfold.

Also what the first search after an erasure costs, against building the index.

All users draw on the same words, and the user's sessions are spread through the whole log.
"""

import random
from contextlib import ExitStack
from functools import partial
from itertools import accumulate

import kernel
import projections

from . import harness

EVENTS_A_SESSION = 100
OWN_SESSIONS = 20
WORDS = [f"w{rank}x" for rank in range(5000)]
ZIPF = list(accumulate(1 / (rank + 1) for rank in range(len(WORDS))))
# From a word in most turns to words in a few.
QUERIES = ["w0x", "w3x w40x", "w10x w200x w1500x", "w900x w4000x"]


def fill(log: kernel.Log, events: int) -> None:
    own, others = random.Random(1), random.Random(2)
    sessions = events // EVENTS_A_SESSION
    for number in range(sessions):
        is_own = number % (sessions // OWN_SESSIONS) == 0
        words = partial((own if is_own else others).choices, WORDS, cum_weights=ZIPF, k=8)
        kinds = [kernel.UserTurn, kernel.Reply] * (EVENTS_A_SESSION // 2)
        user = "kim" if is_own else f"user-{number // OWN_SESSIONS}"
        log.session(f"s{number}", user=user).append(*(kind(" ".join(words())) for kind in kinds))


def search_all(log: kernel.Log) -> list[list[str]]:
    return [[hit.text for hit in projections.search(log, query, user="kim")] for query in QUERIES]


def main(quick: bool) -> None:
    small, large = (10_000, 100_000) if quick else (100_000, 1_000_000)
    with harness.scratch() as folder, ExitStack() as stack:
        logs = {}
        for events in (small, large):
            log = stack.enter_context(kernel.open(folder / f"{events}.db", durability="normal"))
            fill(log, events)
            indexing = harness.timed(partial(search_all, log))
            size = (folder / f"{events}.db-derived").stat().st_size
            print(f"{events:,} events: indexed in {indexing:.1f} s, into {size / 1e6:.0f} MB")
            logs[f"{events:,}"] = log
        in_small, in_large = map(search_all, logs.values())
        assert in_small == in_large and all(in_small), "both logs must give the same hits"
        contenders = {
            n: partial(harness.timed, partial(search_all, log)) for n, log in logs.items()
        }
        figures = harness.interleave(contenders, rounds=15)
        erasing = harness.timed(partial(log.erase, user="user-1"))
        next_search = harness.timed(partial(search_all, log))
    for name, figure in figures.items():
        print(f"{name} events: {figure.median / len(QUERIES) * 1000:.1f} ms a search of one user")
    before, after = figures.values()
    harness.verdict("large log / small log", after.median / before.median, at_most=3)
    print(f"{large:,} events: erased a user in {erasing:.1f} s, searched in {next_search:.2f} s")
    harness.verdict("search after an erasure / indexing", next_search / indexing, at_most=0.1)


if __name__ == "__main__":
    main(harness.quick())
