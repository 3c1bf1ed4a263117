"""Erase one user among 1,000,000 events, while another process appends.

Options: --events N, and --postgres for a throwaway server. To measure another version of the
source, run this file by its path with that source in $PYTHONPATH.
"""

import argparse
import multiprocessing
import os
import random
import tempfile
import time
from contextlib import ExitStack
from datetime import UTC, datetime
from multiprocessing.connection import Connection
from pathlib import Path

import kernel
from kernel.journal.stream import Tip, chained
from kernel.log import journal_of
from kernel.store import codec
from kernel.store.chain import GENESIS, SALT_BYTES, Head

SESSION_EVENTS, USER_SESSIONS, TOGETHER = 50, 10, 200


def build(target: str, events: int) -> None:
    """Straight into the store. Sessions take turns, and each turn has a key."""
    turn, reply = kernel.UserTurn("Where is my order? " * 5), kernel.Reply("It has left. " * 20)
    pair, times = [(e, codec.dump(e)) for e in (turn, reply)], [datetime.now(UTC)] * 2
    sessions, chance = events // SESSION_EVENTS, random.Random(1)
    with kernel.open(target, durability="normal") as log:
        store = journal_of(log).store
        for first in range(0, sessions, TOGETHER):
            tips, rows = {}, []
            with store.exclusive(None):
                for number in range(first, min(first + TOGETHER, sessions)):
                    tips[id := f"{chance.getrandbits(64):x}"] = Tip(0, GENESIS, 0, 0)
                    store.create_session(Head(id, f"user-{number % (sessions // USER_SESSIONS)}"))
                for run in range(SESSION_EVENTS // 2):
                    for id, tip in tips.items():
                        salts = os.urandom(2 * SALT_BYTES)
                        new, tips[id] = chained(id, tip, pair, times, salts, f"message-{run}")
                        rows += new
                store.insert(rows)


def agent(target: str, pipe: Connection) -> None:
    """Appends every 5 ms until it is told to stop. Sends its waits, and how many appends failed."""
    waits, failed = [], 0
    with kernel.open(target) as log:
        chat = log.session("live", user="someone else")
        chat.user("Hello")
        pipe.send("ready")
        while not pipe.poll(0.005):
            start = time.perf_counter()
            try:
                chat.reply("Still here.")
            except kernel.StorageError:
                failed += 1
            waits.append(time.perf_counter() - start)
    pipe.send((waits, failed))


def measure(target: str, events: int) -> None:
    build(target, events)
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=agent, args=(target, theirs))
    process.start()
    ours.recv()
    try:
        with kernel.open(target) as log:
            start = time.perf_counter()
            erased = log.erase(user="user-0").events
            seconds = time.perf_counter() - start
    finally:
        ours.send("stop")
        waits, failed = ours.recv()
        process.join()
    print(f"source: {Path(kernel.__file__).parent}")
    print(f"erased {erased:,} of {events:,} events in {seconds:.2f} s")
    print(f"appends meanwhile: {len(waits):,}, of which {failed} failed")
    print(f"longest wait: {max(waits) * 1000:,.0f} ms")


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--events", type=int, default=1_000_000)
    parser.add_argument("--quick", action="store_const", const=20_000, dest="events")
    parser.add_argument("--postgres", action="store_true")
    options = parser.parse_args()
    with ExitStack() as stack:
        if options.postgres:
            from tests.postgres_server import throwaway

            target = stack.enter_context(throwaway(fsync=True)).fresh_url()
        else:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="kernel-bench-"))
            target = str(Path(folder, "log.db"))
        measure(target, options.events)


if __name__ == "__main__":
    main()
