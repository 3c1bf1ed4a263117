"""Putting a rerun in charge of the process, and keeping what it leaves running offline."""

import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import Context
from importlib import import_module
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

from kernel.capture import hook
from kernel.tools import standing_in

from .stand_in import StandIn

_POLL_SECONDS = 0.05
_hooked: list[StandIn] = []
_patches = ExitStack()


@contextmanager
def in_charge(handler: StandIn) -> Iterator[None]:
    """Threads and tasks that began inside stay with `handler` for as long as they last."""
    threads, tasks, hooks = set(threading.enumerate()), hook.pending_tasks(), ExitStack()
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

        def is_outlived() -> bool:
            return any(t.is_alive() for t in threads) or not hook.pending_tasks() <= tasks

        def unhook() -> None:
            while is_outlived():
                time.sleep(_POLL_SECONDS)
            apart.run(hooks.close)

        threading.Thread(target=unhook, daemon=True).start() if is_outlived() else unhook()


@contextmanager
def _without_aiohttp(handler: StandIn) -> Iterator[None]:
    """Gemini's async client would go round the hook, through aiohttp, if that is installed."""
    both = find_spec("aiohttp") and find_spec("google") and find_spec("google.genai")
    gemini: Any = both and import_module("google.genai._api_client")
    _hooked.append(handler)
    if gemini and gemini.has_aiohttp:
        original = gemini.BaseApiClient.__init__

        def init(client: Any, *given: Any, **named: Any) -> None:
            # One that is made now is not set up for aiohttp, so it must not turn to it later.
            vars(client)["_use_aiohttp"] = lambda: False
            original(client, *given, **named)

        _patches.enter_context(patch.object(gemini, "has_aiohttp", False))
        _patches.enter_context(patch.object(gemini.BaseApiClient, "__init__", init))
    try:
        yield
    finally:
        _hooked.remove(handler)
        if not _hooked:
            _patches.close()
