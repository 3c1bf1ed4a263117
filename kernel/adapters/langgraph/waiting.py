"""Waiting for a checkpoint that LangGraph is still saving in the background."""

import asyncio
import time
from collections.abc import Callable, Iterator
from functools import partial

from langchain_core.runnables import RunnableConfig

from ...errors import LockTimeout
from .thread import Thread

Ready = Callable[[], bool]


def saves_each_step(config: RunnableConfig) -> bool:
    """Whether this config is that of a running graph that does not save only on exit."""
    settings = config.get("configurable", {})
    return "__pregel_runtime" in settings and settings.get("__pregel_durability") != "exit"


def current(config: RunnableConfig) -> dict[str, str]:
    """Inside a node: the checkpoint that it runs from, and those of the graphs around it."""
    return dict(config["configurable"]["checkpoint_map"])


def until_saved(thread: Thread, config: RunnableConfig) -> None:
    """Inside a node: return once a restart would come back to this very step."""
    if not poll(partial(thread.reached, current(config)), _timeout(thread)):
        raise _not_saved(thread)


async def auntil_saved(thread: Thread, config: RunnableConfig) -> None:
    if not await apoll(partial(thread.reached, current(config)), _timeout(thread)):
        raise _not_saved(thread)


def poll(ready: Ready, seconds: float) -> bool:
    """Whether it became ready in time."""
    for pause in _pauses(seconds):
        if ready():
            return True
        time.sleep(pause)
    return ready()


async def apoll(ready: Ready, seconds: float) -> bool:
    """As `poll`, without holding one of the threads that the save itself needs."""
    for pause in _pauses(seconds):
        if await asyncio.to_thread(ready):
            return True
        await asyncio.sleep(pause)
    return await asyncio.to_thread(ready)


def _pauses(seconds: float) -> Iterator[float]:
    deadline, pause = time.monotonic() + seconds, 0.0005
    while time.monotonic() < deadline:
        yield pause
        pause = min(pause * 2, 0.02)


def _timeout(thread: Thread) -> float:
    return max(thread.stream.store.options.timeout, 1)


def _not_saved(thread: Thread) -> LockTimeout:
    return LockTimeout(
        f'The last step of thread "{thread.chat.id}" was not saved in {_timeout(thread):g} '
        "seconds, so the next did not run. Is it in a subgraph with checkpointer=False? If not, "
        'invoke it with durability="sync" to see why.'
    )
