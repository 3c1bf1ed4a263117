"""Putting a rerun in charge of the process, and keeping what it leaves running offline."""

import asyncio
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import Context
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from kernel.capture import hook
from kernel.tools import standing_in

from .handler import Handler

_POLL_SECONDS = 0.05
_hooked: list[Handler] = []


@contextmanager
def in_charge(handler: Handler) -> Iterator[None]:
    """Threads and tasks that began inside stay with `handler` for as long as they last."""
    threads, tasks, hooks = set(threading.enumerate()), _tasks(), ExitStack()
    # The hook finds a rerun by itself, so it may be removed from any context.
    apart = Context()
    apart.run(hooks.enter_context, hook.handled_by(handler))
    hooks.enter_context(_without_aiohttp(handler))
    outer = standing_in.in_context.get()
    standing_in.in_context.set(handler)
    standing_in.in_process.append(handler)
    try:
        yield
    finally:
        # An event loop's own threads work for whichever task asks, in that task's context.
        threads = {t for t in set(threading.enumerate()) - threads if "asyncio_" not in t.name}
        standing_in.left_behind.update(dict.fromkeys(threads, handler))
        standing_in.in_context.set(outer)
        standing_in.in_process.remove(handler)
        tasks = _tasks() - tasks

        def unhook() -> None:
            while any(t.is_alive() for t in threads) or any(map(_is_pending, tasks)):
                time.sleep(_POLL_SECONDS)
            apart.run(hooks.close)

        threading.Thread(target=unhook, daemon=True).start() if threads or tasks else unhook()


def _tasks() -> "set[asyncio.Task[Any]]":
    try:
        return asyncio.all_tasks()
    except RuntimeError:
        return set()


def _is_pending(task: "asyncio.Task[Any]") -> bool:
    return not (task.done() or task.get_loop().is_closed())


@contextmanager
def _without_aiohttp(handler: Handler) -> Iterator[None]:
    """Gemini's async client would go round the hook, through aiohttp, if that is installed."""
    both = find_spec("aiohttp") and find_spec("google") and find_spec("google.genai")
    gemini: Any = both and import_module("google.genai._api_client")
    _hooked.append(handler)
    if gemini:
        gemini.has_aiohttp = False
    try:
        yield
    finally:
        _hooked.remove(handler)
        if gemini and not _hooked:
            gemini.has_aiohttp = True
