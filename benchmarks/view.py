"""Three of the viewer's pages, on a large log against a small one."""

import json
import random
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

import kernel
import projections

from . import harness
from .reports import one_run

_PAGES = {
    # Every event is of today, so this is the status, with all the log's failures as its news.
    "the first page": "/?",
    "the session list": "/sessions?",
    "the end of the long session": "/session?id=long&",
}


def main(quick: bool) -> None:
    sizes = [(5000, 50), (50_000, 2000) if quick else (1_000_000, 20_000)]
    with harness.scratch() as folder:
        paths = [folder / "small.db", folder / "large.db"]
        for path, (events, turns) in zip(paths, sizes, strict=True):
            _fill(path, events, turns)
            print(f"{path.stem}: {events:,} events, with a session of {turns:,} turns", flush=True)
        with _viewer(paths[0]) as small, _viewer(paths[1]) as large:
            for name, page in _PAGES.items():
                both = {"small": partial(_load, small, page), "large": partial(_load, large, page)}
                few, many = (each.median for each in harness.interleave(both, 21).values())
                print(f"{name}: {few * 1e3:.1f} ms on the small log, {many * 1e3:.1f} on the large")
                harness.verdict("  large / small", many / few, at_most=2)


def _fill(path: Path, size: int, turns: int) -> None:
    """Sessions of 8 runs and one long one. Both logs' long sessions end with the same runs."""
    chance = random.Random(0)
    with kernel.open(path, durability="normal") as log:
        long = log.session("long")
        written = _append(long, 0, turns - 25, chance)
        written = _append(long, written, 25, random.Random(1))
        while written < size:
            written += _append(log.session(f"chat-{written}", user="user"), 0, 8, chance)
        projections.sessions(log, limit=1)


def _append(chat: kernel.Session, seq: int, runs: int, chance: random.Random) -> int:
    for done in range(0, runs, 200):
        events: list[kernel.Event] = []
        for _ in range(min(200, runs - done)):
            events += one_run(chance, seq + len(events))
        seq = chat.append(*events)[-1].seq
    return seq


@contextmanager
def _viewer(path: Path) -> Iterator[str]:
    line = [sys.executable, "-c", "from kernel_cli.main import main; main()", "view", "--no-open"]
    with subprocess.Popen([*line, "--json", "--log", path], stdout=subprocess.PIPE) as process:
        assert process.stdout
        try:
            yield json.loads(process.stdout.readline())["url"]
        finally:
            process.terminate()


def _load(url: str, page: str) -> float:
    """The seconds until the last byte of the page's HTML."""
    address = urlsplit(url)

    def get() -> None:
        connection = HTTPConnection(address.netloc)
        connection.request("GET", page + address.query)
        response = connection.getresponse()
        assert response.status == 200 and response.read()
        connection.close()

    return harness.timed(get)


if __name__ == "__main__":
    main(harness.quick())
