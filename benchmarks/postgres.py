"""Appends on a throwaway PostgreSQL, beside plain one-row INSERTs through psycopg.

Each writer is a process with a connection of its own, and every commit is synced.
"""

import multiprocessing
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import psycopg

import kernel
from kernel.files.whole_log import copy_log
from kernel.log import journal_of
from tests import postgres_server

from . import harness

Writer = Callable[[int], AbstractContextManager[Callable[[], object]]]

TEXT = "There are 12 of item 4471 left in the Busan warehouse. " * 4


@contextmanager
def plain(url: str, number: int) -> Iterator[Callable[[], object]]:
    with psycopg.connect(url, autocommit=True) as connection:
        insert = "INSERT INTO plain (session, body) VALUES (%s, %s)"
        yield lambda: connection.execute(insert, (f"s{number}", TEXT))


@contextmanager
def ours(target: str, number: int, shared: bool = False) -> Iterator[Callable[[], object]]:
    with kernel.open(target) as log:
        chat = log.session("shared" if shared else f"s{number}")
        yield lambda: chat.reply(TEXT)


def rate(writer: Writer, writers: int, seconds: float, follow: str | None = None) -> float:
    """Commits a second, of all the writers together."""
    context = multiprocessing.get_context("fork")
    ready, done = context.Barrier(writers), context.Queue()

    def work(number: int) -> None:
        with writer(number) as commit:
            for _ in range(10):
                commit()
            ready.wait()
            commits, start = 0, time.perf_counter()
            while (spent := time.perf_counter() - start) < seconds:
                commit()
                commits += 1
            done.put(commits / spent)

    processes = [context.Process(target=work, args=(number,)) for number in range(writers)]
    processes += [context.Process(target=_follow, args=(follow,))] if follow else []
    for process in processes:
        process.start()
    try:
        return float(sum(done.get(timeout=seconds + 60) for _ in range(writers)))
    finally:
        for process in processes[writers:]:
            process.kill()
        for process in processes:
            process.join()


def _follow(target: str) -> None:
    with kernel.open(target) as log:
        for _ in log.follow(journal_of(log).store.last_position()):
            pass


def at_size(url: str, file: Path, events: int) -> None:
    """What a log of 100-event sessions costs to keep, to move and to look after."""
    turns = [kernel.UserTurn("How many of item 4471 are left?"), kernel.Reply(TEXT)] * 50
    with kernel.open(file, durability="normal") as log:
        for number in range(events // len(turns)):
            log.session(f"s{number}").append(*turns)
    seconds = harness.timed(lambda: copy_log(file, url))
    print(f"{events:,} events, copy to PostgreSQL, verified: {events / seconds:,.0f} events/s")
    with kernel.open(url) as log:
        schema = url.rpartition("=")[2]
        ((size,),) = journal_of(log).store.fetch(
            f"SELECT pg_total_relation_size('{schema}.events')", {}
        )
    print(f"bytes an event: SQLite {file.stat().st_size // events}, PostgreSQL {size // events}")
    for name, target in (("SQLite", str(file)), ("PostgreSQL", url)):
        with kernel.open(target) as log:
            read = harness.timed(lambda: sum(1 for _ in log.read()))
            verify = harness.timed(log.verify)
            erase = harness.timed(lambda: log.erase(session="s1"))
        print(
            f"{name}: read {events / read:,.0f} events/s, verify {events / verify:,.0f} events/s, "
            f"erase a session {erase:.2f} s"
        )


def main(quick: bool) -> None:
    if reason := postgres_server.why_unavailable():
        print(f"Skipped: {reason}")
        return
    seconds, rounds = (0.7, 3) if quick else (1.5, 5)
    with postgres_server.throwaway(fsync=True) as server, harness.scratch() as folder:
        with server.connect() as admin:
            admin.execute("CREATE TABLE plain (id bigserial PRIMARY KEY, session text, body text)")
        url, file = server.url, str(folder / "log.db")
        kernel.open(url).close()
        cases: dict[str, tuple[Any, ...]] = {
            "plain INSERT, 1 writer": (partial(plain, url), 1),
            "plain INSERT, 8 writers": (partial(plain, url), 8),
            "PostgreSQL, 1 writer": (partial(ours, url), 1),
            "PostgreSQL, 8 writers": (partial(ours, url), 8),
            "PostgreSQL, 8 writers on one session": (partial(ours, url, shared=True), 8),
            "SQLite, 1 writer": (partial(ours, file), 1),
            "SQLite, 8 writers": (partial(ours, file), 8),
        }
        contenders = {name: partial(rate, *case, seconds) for name, case in cases.items()}
        contenders["PostgreSQL, 8 writers and a follower"] = partial(
            rate, partial(ours, url), 8, seconds, url
        )
        figures = harness.interleave(contenders, rounds)
        at_size(server.fresh_url(), folder / "large.db", 10_000 if quick else 200_000)
    for name, figure in figures.items():
        print(f"{name}: {figure.median:,.0f} commits/s ({figure.low:,.0f} to {figure.high:,.0f})")
    ratio = figures["PostgreSQL, 8 writers"].median / figures["plain INSERT, 8 writers"].median
    harness.verdict("8 writers on 8 sessions, over plain INSERTs", ratio, at_least=0.5)


if __name__ == "__main__":
    main(harness.quick())
