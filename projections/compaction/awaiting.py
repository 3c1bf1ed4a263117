"""`context` and `compact` for async code. Their work is done on a thread."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import partial, wraps
from typing import Any

from kernel.events import Record
from kernel.log import Session

from .summary import compact
from .window import Context, context


async def acontext(chat: Session, **options: Any) -> Context:
    """`context`, with the same options, without blocking the event loop."""
    return await asyncio.to_thread(context, chat, **options)


async def acompact(
    chat: Session,
    *,
    over: int = 8000,
    keep: int | None = None,
    summarize: Callable[[str], Any] | None = None,
) -> Record | None:
    """`compact` without blocking the event loop. `summarize` may be async."""
    loop, cancelled = asyncio.get_running_loop(), asyncio.Event()

    async def unless_cancelled(answer: Awaitable[Any]) -> Any:
        tasks = [asyncio.ensure_future(answer), asyncio.ensure_future(cancelled.wait())]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            return tasks[0].result()
        finally:
            for task in tasks:
                task.cancel()

    def blocking(function: Callable[[str], Any]) -> Callable[[str], Any]:
        @wraps(function, updated=())
        def summarise(text: str) -> Any:
            if not inspect.isawaitable(answer := function(text)):
                return answer
            return asyncio.run_coroutine_threadsafe(unless_cancelled(answer), loop).result()

        return summarise

    given = blocking(summarize) if callable(summarize) else summarize
    work = partial(compact, chat, over=over, keep=keep, summarize=given)
    # A thread of its own: it waits for the summariser, which may need the loop's pool.
    thread = ThreadPoolExecutor(1)
    try:
        return await loop.run_in_executor(thread, copy_context().run, work)
    finally:
        cancelled.set()
        thread.shutdown(wait=False)
