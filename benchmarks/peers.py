"""Appending, reading and disk, beside the floor and four peers. `--chart FILE` draws them."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count
from pathlib import Path

import projections

from . import harness
from .harness import Figure, interleave, scratch, timed, verdict
from .messages import SIZES, messages
from .stores import CONTENDERS, REWRITERS, Contender, Messages

OPENAI, EVENTSOURCING = "OpenAI SQLiteSession", "eventsourcing"
PEERS = [name for name in CONTENDERS if name not in ("kernel", "floor")]
Figures = dict[str, Figure]


def main(quick: bool) -> None:
    results = {}
    for sizes in SIZES:
        print(f"\n-- {sizes} messages")
        results[sizes] = compare(sizes, quick)
    if "--chart" in sys.argv:
        from .chart import draw

        draw(results["short"], Path(sys.argv[sys.argv.index("--chart") + 1]))


def compare(sizes: str, quick: bool) -> dict[str, Figures]:
    rounds, events = (3, 10_000) if quick else (15, 100_000)
    given, results = messages(events, sizes), {}
    for sync, target in (("full", 1.35), ("normal", 1.8)):
        title = f"One append, durability={sync} (a second)"
        rates = results[title] = show(title, appends(sync, 1, given[:500], rounds))
        verdict("  floor / kernel", rates["floor"].median / rates["kernel"].median, at_most=target)
        ahead(rates, PEERS, 1)
    title = "Appends in batches of 1,000 (events a second)"
    results[title] = show(title, appends("full", 1000, given[:5000], min(rounds, 7)))
    ahead(results[title], [OPENAI], 0.85)
    with opened("full") as (_, stores):
        for name, store in stores.items():
            store.append("long", batched(given, events if name in REWRITERS else 1000))
        title = f"Reading a {events:,}-event session (events a second)"
        results[title] = show(title, reads(stores, events, None, 3 if quick else 7))
        ahead(results[title], [OPENAI, EVENTSOURCING], 1.3)
        title = "The last 40 events of that session (reads a second)"
        results[title] = show(title, reads(stores, 40, 40, 3 if quick else 5))
        ahead(results[title], PEERS, 1.5)
    title = "Disk for 500 turns (MB)"
    used = results[title] = show(title, disk(given[:1000]))
    smallest = min(used[name].median for name in PEERS if name != "history.json")
    verdict("  kernel / smallest SQLite peer", used["kernel"].median / smallest, at_most=1.2)
    return results


@contextmanager
def opened(sync: str) -> Iterator[tuple[Path, dict[str, Contender]]]:
    with scratch() as folder:
        stores = {name: make(folder / name, sync) for name, make in CONTENDERS.items()}
        yield folder, stores
        for store in stores.values():
            store.close()


def batched(given: Messages, size: int) -> list[Messages]:
    return [given[start : start + size] for start in range(0, len(given), size)]


def appends(sync: str, size: int, given: Messages, rounds: int) -> Figures:
    batches, sessions = batched(given, size), count()

    def rate(name: str, store: Contender) -> float:
        # The rewriters slow down as a conversation grows, and are spared all but its start.
        some = batches[:50] if name in REWRITERS else batches
        return len(some) * size / timed(partial(store.append, f"s{next(sessions)}", some))

    with opened(sync) as (_, stores):
        return interleave({name: partial(rate, name, s) for name, s in stores.items()}, rounds)


def reads(stores: dict[str, Contender], expected: int, last: int | None, rounds: int) -> Figures:
    def rate(name: str, store: Contender) -> float:
        times, got = 500 if last and name not in REWRITERS else 1, []
        seconds = timed(lambda: got.append(store.read("long", last, times)))
        assert got == [expected * times], name
        return (times if last else expected) / seconds

    return interleave({name: partial(rate, name, s) for name, s in stores.items()}, rounds)


def disk(given: Messages) -> Figures:
    with opened("normal") as (folder, stores):
        for store in stores.values():
            store.append("chat", batched(given, 1))
        derived = []
        for use in (projections.runs, partial(projections.search, query="refund")):
            use(stores["kernel"].log)
            derived.append((folder / "kernel-derived").stat().st_size / 1e6)
        (folder / "kernel-derived").unlink()
        sizes = {}
        for name, store in stores.items():
            store.close()
            size = sum(file.stat().st_size for file in folder.glob(f"{name}*")) / 1e6
            sizes[name] = Figure(size, size, size)
        stores.clear()
    print("\nThe derived file: {:.2f} MB for reports, {:.2f} MB with search".format(*derived))
    return sizes


def show(title: str, figures: Figures) -> Figures:
    print(f"\n{title}")
    for name, figure in figures.items():
        digits = 2 if figure.median < 100 else 0
        spread = f"{figure.low:,.{digits}f} to {figure.high:,.{digits}f}"
        print(f"  {name:<22}{figure.median:>10,.{digits}f}  {spread * (figure.low < figure.high)}")
    return figures


def ahead(rates: Figures, others: list[str], factor: float) -> None:
    best = max(others, key=lambda name: rates[name].median)
    verdict(f"  kernel / {best}", rates["kernel"].median / rates[best].median, at_least=factor)


if __name__ == "__main__":
    main(harness.quick())
