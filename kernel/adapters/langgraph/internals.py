"""All that this adapter knows of LangGraph beyond its public interface."""

import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import AsyncExitStack, ExitStack, suppress
from importlib import import_module
from typing import Any

from langchain_core.runnables import Runnable, RunnableConfig
from langgraph.prebuilt import ToolNode

from ..recorder import unsupported


def _private(module: str, name: str) -> Any:
    try:
        return getattr(import_module(f"langgraph.{module}"), name)
    except (ImportError, AttributeError) as error:
        raise unsupported("langgraph", "langgraph", "1.3", f"{module}.{name}") from error


def _constant(name: str) -> str:
    return str(_private("_internal._constants", name))


NO_TASK = _constant("NULL_TASK_ID")
HANDLED = _constant("ERROR_SOURCE_NODE")
PREVIOUS = _constant("PREVIOUS")
_CHECKPOINTER = _constant("CONFIG_KEY_CHECKPOINTER")
_CHECKPOINTS = _constant("CONFIG_KEY_CHECKPOINT_MAP")
_DURABILITY = _constant("CONFIG_KEY_DURABILITY")
_RUNTIME = _constant("CONFIG_KEY_RUNTIME")
_SCRATCHPAD = _constant("CONFIG_KEY_SCRATCHPAD")
_TASK = _constant("CONFIG_KEY_TASK_ID")
_SENDS = _constant("TASKS")
_LEVEL, _NODE_END = _constant("NS_SEP"), _constant("NS_END")
_SNAPSHOT = _private("checkpoint.serde.types", "_DeltaSnapshot")
_SYNC_LOOP = _private("pregel._loop", "SyncPregelLoop")
_ASYNC_LOOP = _private("pregel._loop", "AsyncPregelLoop")


def wrap_runs(saver: type, run_of: Callable[[Any], Any]) -> None:
    """Put `run_of(loop).around()`, or `aaround`, around each run of a graph with such a `saver`.

    A saver is told neither its graph nor when a run ends.
    """
    enter, aenter = _SYNC_LOOP.__enter__, _ASYNC_LOOP.__aenter__

    # The loop unwinds its stack after its last save, but not if it fails to begin.
    @functools.wraps(enter)
    def entering(loop: Any) -> Any:
        with ExitStack() as failing:
            if isinstance(loop.checkpointer, saver):
                ours = loop.stack.enter_context(failing.enter_context(ExitStack()))
                ours.enter_context(run_of(loop).around())
            entered = enter(loop)
            failing.pop_all()
        return entered

    @functools.wraps(aenter)
    async def aentering(loop: Any) -> Any:
        async with AsyncExitStack() as failing:
            if isinstance(loop.checkpointer, saver):
                ours = await failing.enter_async_context(AsyncExitStack())
                await loop.stack.enter_async_context(ours)
                await ours.enter_async_context(run_of(loop).aaround())
            entered = await aenter(loop)
            failing.pop_all()
        return entered

    _SYNC_LOOP.__enter__, _ASYNC_LOOP.__aenter__ = entering, aentering


def wrappers(node: ToolNode) -> tuple[Any, Any]:
    """What the node puts around each call, sync and async."""
    return node._wrap_tool_call, node._awrap_tool_call  # noqa: SLF001


def messages_key(node: ToolNode) -> str:
    return node._messages_key  # noqa: SLF001


def wrapped(node: ToolNode, wrap: Any, awrap: Any) -> ToolNode:
    """A copy of the node with other wrappers. Graphs with other savers may share the node."""
    new: Any = copy.copy(node)
    vars(new).update(_wrap_tool_call=wrap, _awrap_tool_call=awrap)
    new.func, new.afunc = new._func, new._afunc  # noqa: SLF001
    return new  # type: ignore[no-any-return]


def parts(node: Any) -> Iterator[Any]:
    """A node's runnable, and those that it wraps or that its function names. Not a subgraph's."""
    found, seen = [node.bound], set()
    for part in found:
        if id(part) in seen:
            continue
        seen.add(id(part))
        if inspect.isfunction(part):
            cells = [part.__globals__.get(name) for name in part.__code__.co_names]
            for cell in part.__closure__ or ():
                with suppress(ValueError):  # The name has no value yet.
                    cells.append(cell.cell_contents)
            found += [value for value in cells if isinstance(value, Runnable)]
        elif isinstance(part, Runnable):
            yield part
            found += [getattr(part, name, None) for name in ("func", "afunc", "bound", "runnable")]
            found += getattr(part, "steps", ())


def checkpointer(config: RunnableConfig) -> object:
    return config.get("configurable", {}).get(_CHECKPOINTER)


def task(config: RunnableConfig) -> str:
    return str(config.get("configurable", {}).get(_TASK))


def saves_each_step(config: RunnableConfig) -> bool:
    """Whether this config is that of a running graph that does not save only on exit."""
    settings = config.get("configurable", {})
    return _RUNTIME in settings and settings.get(_DURABILITY) != "exit"


def current(config: RunnableConfig) -> dict[str, str]:
    """Inside a node: the checkpoint that it runs from, and those of the graphs around it."""
    return dict(config["configurable"][_CHECKPOINTS])


def around(ns: str) -> list[str]:
    """A namespace and those that it is inside, from the outside in."""
    parts = ns.split(_LEVEL)
    # A number marks a task's second subgraph, which is beside the first and not inside it.
    ends = [at for at in range(1, len(parts)) if not parts[at].isdigit()]
    return [_LEVEL.join(parts[:at]) for at in [*ends, len(parts)]]


def node_of(ns: str) -> str:
    """The node that began the subgraph with this namespace."""
    return [part for part in ns.split(_LEVEL) if not part.isdigit()][-1].partition(_NODE_END)[0]


def is_plumbing(channel: str) -> bool:
    return channel.startswith("__pregel")


def has_ended(values: Mapping[str, Any]) -> bool:
    """Whether a checkpoint with these channels leaves no node to run."""
    return not (values.get(_SENDS) or any(name.startswith("branch:to:") for name in values))


def unwrapped(value: Any) -> Any:
    """A channel's value, which a `DeltaChannel` stores inside a snapshot."""
    return value.value if isinstance(value, _SNAPSHOT) else value


def is_transcript(value: object) -> bool:
    return type(value).__name__ == "_TranscriptWrite"


def hide_answers(config: RunnableConfig) -> None:
    """Make `interrupt()` find no answer in this one call."""
    settings = config["configurable"]
    empty = dataclasses.replace(
        settings[_SCRATCHPAD],
        resume=[],
        get_null_resume=lambda _: None,
        interrupt_counter=lambda: 0,
    )
    config["configurable"] = {**settings, _SCRATCHPAD: empty}
