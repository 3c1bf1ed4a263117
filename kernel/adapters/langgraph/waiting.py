"""Waiting for a checkpoint that LangGraph is still saving in the background."""

import asyncio
from functools import partial

from langchain_core.runnables import RunnableConfig

from ...errors import LockTimeout
from ...polling import apoll, poll
from .internals import current
from .thread import Thread


def until_saved(root: Thread, config: RunnableConfig) -> Thread:
    """Inside a node: give its graph's thread, once a restart would come back to this very step."""
    if not poll(partial(root.reached, current(config)), _timeout(root)):
        raise _not_saved(root)
    return root.holder(max(current(config), key=len))


async def auntil_saved(root: Thread, config: RunnableConfig) -> Thread:
    if not await apoll(partial(root.reached, current(config)), _timeout(root)):
        raise _not_saved(root)
    return await asyncio.to_thread(root.holder, max(current(config), key=len))


def _timeout(thread: Thread) -> float:
    return max(thread.stream.store.options.timeout, 1)


def _not_saved(thread: Thread) -> LockTimeout:
    return LockTimeout(
        f'The last step of thread "{thread.chat.id}" was not saved in {_timeout(thread):g} '
        "seconds, so the next did not run. Is it in a subgraph with checkpointer=False? If not, "
        'invoke it with durability="sync" to see why.'
    )
