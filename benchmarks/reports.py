"""Reports on a large log: the time to answer, to rebuild, and what a rebuild costs an agent."""

import random
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

import kernel
from kernel import Event, Reply, ToolCall, ToolResult, ToolStarted, Usage, UserTurn

from . import harness

_SESSION_RUNS = 8
_TOOLS = ("check_stock", "find_order", "refund", "search_docs", "send_mail")
_ERRORS = ("order {} not found", "timed out after {} ms", "rate limit reached for key k_{}")
_TEXT = "Please look at the order and tell me where it is. 주문이 어디쯤 왔는지 알려 주세요. "

# Each prints its seconds. The peak comes from /proc: ru_maxrss would count the parent's memory.
_READ = "for _ in log.read(): pass"
_REBUILD = "refresh(log, rebuild=True)"
_PROGRAM = """
import re, sys, time, kernel
from pathlib import Path
from projections import refresh
with kernel.open(sys.argv[1], read_only=True) as log:
    print(flush=True)
    start = time.perf_counter()
    {work}
    status = Path("/proc/self/status")
    peak = re.search(r"VmHWM:\\s*(\\d+)", status.read_text())[1] if status.exists() else "nan"
    print(time.perf_counter() - start, float(peak) / 1024)
"""


def main(quick: bool) -> None:
    large_size = 100_000 if quick else 1_000_000
    with harness.scratch() as folder:
        small, large, now = folder / "small.db", folder / "large.db", datetime.now(UTC)
        for path, size in (small, large_size // 10), (large, large_size):
            _fill(path, size, last_week=large_size // 50, now=now)
        print(f"{large_size:,} events beside {large_size // 10:,}, with the same last week")
        _rebuilding(large)
        _answering(small, large)
        _appending(large)


def _rebuilding(path: Path) -> None:
    peaks = []

    def measure(work: str) -> float:
        seconds, megabytes = map(float, _start(path, work).communicate()[0].split())
        peaks.append(megabytes)
        return seconds

    took = harness.interleave({w: partial(measure, w) for w in (_READ, _REBUILD)}, rounds=2)
    read, rebuild = took[_READ].median, took[_REBUILD].median
    print(f"reading the log {read:.2f} s, a rebuild {rebuild:.2f} s")
    harness.verdict("rebuild / reading", rebuild / read, at_most=4)
    harness.verdict("peak memory of a rebuild, MB", max(peaks), at_most=300)


def _answering(small: Path, large: Path) -> None:
    def command(words: str, path: Path) -> float:
        line = [sys.executable, "-c", "from kernel_cli.main import main; main()", *words.split()]
        line += ["--log", str(path)]
        return harness.timed(lambda: subprocess.run(line, check=True, capture_output=True))

    command("runs", small)
    for words in "runs", "runs --since 7d", "failures --since 7d":
        sizes = {"small": partial(command, words, small), "large": partial(command, words, large)}
        took = harness.interleave(sizes, rounds=5)
        few, many = took["small"].median, took["large"].median
        print(f"kernel {words}: {few:.2f} s on the small log, {many:.2f} s on the large")
        harness.verdict(f"{words}, large / small", many / few, at_most=2)
    both = "failures --since 7d", "compare --by tag:prompt --since 7d"
    took = harness.interleave({words: partial(command, words, large) for words in both}, rounds=5)
    failures, compare = (took[words].median for words in both)
    print(f"kernel {both[1]}: {compare:.2f} s on the large log, against {failures:.2f} s")
    harness.verdict("compare / failures", compare / failures, at_most=2)


def _appending(path: Path) -> None:
    alone: list[float] = []
    during: list[float] = []
    with kernel.open(path) as log:
        chat = log.session("agent")

        def append() -> float:
            time.sleep(0.001)
            return harness.timed(lambda: chat.user(_TEXT))

        alone += [append() for _ in range(1000)]
        with _start(path, _REBUILD) as rebuild:
            while rebuild.poll() is None:
                during.append(append())
        alone += [append() for _ in range(1000)]
    without, beside = (statistics.quantiles(took, n=100)[98] for took in (alone, during))
    print(f"p99 of a durable append: {without * 1e3:.2f} ms, {beside * 1e3:.2f} ms in a rebuild")
    harness.verdict("p99 append, during a rebuild / without", beside / without, at_most=3)


def _start(path: Path, work: str) -> subprocess.Popen[bytes]:
    """A process that has opened the log and is about to do `work`."""
    line = [sys.executable, "-c", _PROGRAM.format(work=work), str(path)]
    process = subprocess.Popen(line, stdout=subprocess.PIPE, bufsize=0)
    assert process.stdout
    process.stdout.readline()
    return process


def _fill(path: Path, size: int, last_week: int, now: datetime) -> None:
    with kernel.open(path, durability="normal") as log:
        _write(log, "old", size - last_week, now - timedelta(days=365), timedelta(days=350))
        _write(log, "recent", last_week, now - timedelta(days=6), timedelta(days=5))


def _write(log: kernel.Log, name: str, size: int, start: datetime, span: timedelta) -> None:
    """Sessions of 8 runs, 50 of them going on at a time, two runs to an append."""
    chance = random.Random(name)
    written = wave = 0
    while written < size:
        wave += 1
        chats = [log.session(f"{name}-{wave}-{n}", user=f"user-{n}") for n in range(50)]
        seqs = dict.fromkeys(chats, 0)
        for chat in chats * (_SESSION_RUNS // 2):
            if written < size:
                events = list(_run(chance, seqs[chat]))
                events += _run(chance, seqs[chat] + len(events))
                seqs[chat] = chat.append(*events, at=start + span * (written / size))[-1].seq
                written += len(events)


def _run(chance: random.Random, seq: int) -> Iterator[Event]:
    """None to two tool rounds, of which one in twenty fails."""

    def reply(text: str) -> Reply:
        used = Usage(chance.randrange(500, 9000), chance.randrange(20, 400), cached=256)
        return Reply(text, model="gpt-4o-mini", usage=used, duration=used.output / 100)

    yield UserTurn(_TEXT, tags={"prompt": chance.choice(("v6", "v7"))})
    for step in range(chance.randrange(3)):
        call, order = seq + 3 + 4 * step, chance.randrange(10**6)
        yield reply("")
        yield ToolCall(chance.choice(_TOOLS), {"order": order}, f"call_{order}")
        yield ToolStarted(call)
        if chance.random() < 0.05:
            yield ToolResult(error=chance.choice(_ERRORS).format(order), call=call, duration=0.3)
        else:
            yield ToolResult({"order": order, "notes": _TEXT * 3}, call=call, duration=0.02)
    yield reply(_TEXT * 2)


if __name__ == "__main__":
    main(harness.quick())
