"""What the benchmarks share: interleaved rounds, medians with their spread, and a verdict."""

import gc
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Figure:
    median: float
    low: float
    high: float


def timed(work: Callable[[], object]) -> float:
    """The seconds that `work` takes."""
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def interleave(contenders: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, Figure]:
    """Each contender's measure. They take turns going first, so that drift favours none."""
    names = list(contenders)
    samples: dict[str, list[float]] = {name: [] for name in names}
    for number in range(rounds):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            gc.collect()
            samples[name].append(contenders[name]())
    return {name: Figure(statistics.median(s), min(s), max(s)) for name, s in samples.items()}


def verdict(
    what: str, value: float, *, at_most: float | None = None, at_least: float | None = None
) -> None:
    """Print a ratio beside its target."""
    met = (at_most is None or value <= at_most) and (at_least is None or value >= at_least)
    target = f"at most {at_most:g}" if at_most is not None else f"at least {at_least:g}"
    print(f"{what}: {value:.3g} (target {target}: {'met' if met else 'MISSED'})", flush=True)


@contextmanager
def scratch() -> Iterator[Path]:
    """A folder that is removed afterwards. Set $TMPDIR to choose the disk."""
    with tempfile.TemporaryDirectory(prefix="kernel-bench-") as folder:
        yield Path(folder)


def quick() -> bool:
    return "--quick" in sys.argv
