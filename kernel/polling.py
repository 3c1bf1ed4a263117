"""Timing work, and waiting: for a thread, or by trying again for what gives no signal."""

import math
import random
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from contextvars import copy_context
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

_R = TypeVar("_R")
_SHORTEST_PAUSE = 0.0001
_LONGEST_PAUSE = 0.02
_MOST_THREADS = 32
_pools: WeakKeyDictionary[object, Any] = WeakKeyDictionary()
# Its own generator, so that waiting does not disturb a program's seeded one.
_jitter = random.SystemRandom().uniform


def seconds_since(start: float) -> float:
    """A duration as events hold it. `start` is from `time.perf_counter`."""
    return round((time.perf_counter() - start) * 1e6) / 1e6


def tries(seconds: float, longest_pause: float = _LONGEST_PAUSE) -> Iterator[None]:
    """For `for`: one try at once, then one after each pause. The loop ends when time is up."""
    waits = pauses(time.monotonic() + seconds, longest_pause)
    yield
    for pause in waits:
        time.sleep(pause)
        yield


def poll(ready: Callable[[], bool], seconds: float, longest_pause: float = _LONGEST_PAUSE) -> bool:
    """Whether it became ready in time."""
    return any(ready() for _ in tries(seconds, longest_pause))


async def apoll(ready: Callable[[], bool], seconds: float) -> bool:
    """As `poll`. `ready` runs in a worker thread, which is free for other work in the pauses."""
    import asyncio

    waits = pauses(time.monotonic() + seconds)
    while not await asyncio.to_thread(ready):
        if (pause := next(waits, None)) is None:
            return False
        await asyncio.sleep(pause)
    return True


async def to_its_end(step: Callable[..., _R], *arguments: Any) -> _R:
    """Run a step on a thread. Cancelling waits for it, since it may yet write or take a mark."""
    import asyncio
    from concurrent.futures import ThreadPoolExecutor

    # Not the loop's default pool: while the log is locked, the program still needs that one.
    if not (pool := _pools.get(loop := asyncio.get_running_loop())):
        pool = _pools[loop] = ThreadPoolExecutor(_MOST_THREADS, "asyncio_kernel")
    # Not a task, which `asyncio.run` would cancel as it ends.
    work = loop.run_in_executor(pool, copy_context().run, step, *arguments)
    try:
        return await asyncio.shield(work)
    except asyncio.CancelledError:
        ended = asyncio.gather(work, return_exceptions=True)
        while not ended.done():
            # anyio, and so FastAPI, cancels again at every await.
            with suppress(asyncio.CancelledError):
                await asyncio.shield(ended)
        raise


def pauses(deadline: float = math.inf, longest: float = _LONGEST_PAUSE) -> Iterator[float]:
    """They grow, so that a long wait is cheap, and vary, so that waiters do not move in step."""
    ceiling = 0.001
    while time.monotonic() < deadline:
        yield _jitter(_SHORTEST_PAUSE, ceiling)
        ceiling = min(ceiling * 2, longest)
