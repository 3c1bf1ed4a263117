"""Waiting for a checkpoint that LangGraph is still saving in the background."""

from functools import partial

from langchain_core.runnables import RunnableConfig

from ...errors import LockTimeout
from ...polling import apoll, poll
from .thread import Thread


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


def _timeout(thread: Thread) -> float:
    return max(thread.stream.store.options.timeout, 1)


def _not_saved(thread: Thread) -> LockTimeout:
    return LockTimeout(
        f'The last step of thread "{thread.chat.id}" was not saved in {_timeout(thread):g} '
        "seconds, so the next did not run. Is it in a subgraph with checkpointer=False? If not, "
        'invoke it with durability="sync" to see why.'
    )
