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

from kernel.capture import http as hook
from kernel.runs import stand_ins

from .stand_in import StandIn

_POLL_SECONDS = 0.05
_hooked: list[StandIn] = []
_patches = ExitStack()
_lock = threading.Lock()


@contextmanager
def in_charge(handler: StandIn) -> Iterator[None]:
    """Threads and tasks that began inside stay with `handler` for as long as they last."""
    tasks, hooks = hook.pending_tasks(), ExitStack()
    # The hook finds a rerun by itself, so it may be removed from any context.
    apart = Context()
    apart.run(hooks.enter_context, hook.handled_by(handler))
    hooks.enter_context(_patched(handler))
    outer = stand_ins.in_context.get()
    stand_ins.in_context.set(handler)
    stand_ins.in_process.append(handler)
    try:
        yield
    finally:
        stand_ins.in_context.set(outer)
        stand_ins.in_process.remove(handler)

        def is_outlived() -> bool:
            owners = map(stand_ins.of_thread.get, threading.enumerate())
            return handler in owners or not hook.pending_tasks() <= tasks

        def unhook() -> None:
            while is_outlived():
                time.sleep(_POLL_SECONDS)
            apart.run(hooks.close)

        threading.Thread(target=unhook, daemon=True).start() if is_outlived() else unhook()


@contextmanager
def _patched(handler: StandIn) -> Iterator[None]:
    """Reruns that overlap share the patches, and the last to leave removes them."""
    with _lock:
        if not _hooked:
            _follow_threads()
        _avoid_aiohttp()
        _hooked.append(handler)
    try:
        yield
    finally:
        with _lock:
            _hooked.remove(handler)
            if not _hooked:
                _patches.close()


def _follow_threads() -> None:
    """A thread belongs to the rerun of the code that starts it."""
    original = threading.Thread.start

    def start(thread: threading.Thread) -> None:
        # An event loop's own threads work for whichever task asks, in that task's context.
        outside = threading.current_thread() not in stand_ins.of_thread
        shared = outside and "asyncio_" in thread.name
        if not shared and (handler := stand_ins.rerun()):
            stand_ins.of_thread[thread] = handler
        original(thread)

    _patches.enter_context(patch.object(threading.Thread, "start", start))


def _avoid_aiohttp() -> None:
    """Gemini's async client would go round the hook, through aiohttp, if that is installed."""
    both = find_spec("aiohttp") and find_spec("google") and find_spec("google.genai")
    gemini: Any = both and import_module("google.genai._api_client")
    if gemini and gemini.has_aiohttp:
        original = gemini.BaseApiClient.__init__

        def init(client: Any, *given: Any, **named: Any) -> None:
            # One that is made now is not set up for aiohttp, so it must not turn to it later.
            vars(client)["_use_aiohttp"] = lambda: False
            original(client, *given, **named)

        _patches.enter_context(patch.object(gemini, "has_aiohttp", False))
        _patches.enter_context(patch.object(gemini.BaseApiClient, "__init__", init))
