"""One attempt at one call: what its tool can see while it runs, and how the outcome is recorded."""

import inspect
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar, copy_context
from typing import Any, TypeVar

from msgspec import Struct

from ..errors import InvalidInput, UncertainCall
from ..events import Record
from ..journal.blocks import Taken, same_log
from ..journal.stream import Stream
from ..polling import seconds_since
from . import claims, standing_in

Tool = Callable[..., Any]
_T = TypeVar("_T", bound=Tool)
_R = TypeVar("_R")


class Attempt(Struct):
    """A claimed call. `taken` holds the recorded calls that its tool has been paired with."""

    stream: Stream
    seq: int
    name: str
    key: str
    taken: Taken = {}


class Outcome(Struct, frozen=True):
    record: Record
    value: Any = None
    error: Exception | None = None

    def give(self) -> Any:
        """Return or raise as the tool did."""
        if self.error is not None:
            raise self.error
        return self.value


current: ContextVar[Attempt | None] = ContextVar("kernel_attempt", default=None)


def repeatable(tool: _T) -> _T:
    """Mark a tool as safe to run again when nobody knows whether it ran."""
    try:
        tool.__kernel_repeatable__ = True  # type: ignore[attr-defined]
    except AttributeError:
        raise InvalidInput(
            "This callable cannot be marked. Put @kernel.repeatable on a def that calls it."
        ) from None
    return tool


def is_repeatable(tool: object) -> bool:
    inner = getattr(tool, "func", None)
    return getattr(tool, "__kernel_repeatable__", False) or bool(inner and is_repeatable(inner))


def is_async(tool: Tool) -> bool:
    return inspect.iscoroutinefunction(tool) or inspect.iscoroutinefunction(type(tool).__call__)


def running_in(stream: Stream) -> Attempt | None:
    """The call of this session that the running code is inside."""
    attempt = current.get()
    same = attempt and attempt.stream.id == stream.id
    return (
        attempt if attempt and same and same_log(attempt.stream.journal, stream.journal) else None
    )


def idempotency_key() -> str:
    """Inside a tool: a random key that is stored, and the same on every attempt at this call."""
    attempt = current.get()
    if attempt is None:
        raise InvalidInput(
            "Only a running tool has an idempotency key. Run it with chat.run_tools or chat.call."
        )
    return attempt.key


@contextmanager
def inside(attempt: Attempt) -> Iterator[None]:
    token = current.set(attempt)
    try:
        yield
    finally:
        current.reset(token)


def from_record(attempt: Attempt, tool: Tool | None) -> Outcome | None:
    """Inside a rerun, the recorded outcome of a call whose tool must not run."""
    rerun = standing_in.rerun()
    return rerun.claimed(attempt, tool) if rerun else None


def run(attempt: Attempt, tool: Tool, arguments: dict[str, Any]) -> Outcome:
    """Run the tool and record its outcome. An interrupt or `UncertainCall` leaves it uncertain."""
    if recorded := from_record(attempt, tool):
        return recorded
    start = time.perf_counter()
    try:
        with inside(attempt):
            value = tool(**arguments)
        if inspect.iscoroutine(value):
            value.close()
            raise TypeError(f"{attempt.name} returned a coroutine, which needs arun_tools")
    except Exception as error:
        pass_on_doubt(error)
        return _record(attempt, seconds_since(start), None, error)
    return _record(attempt, seconds_since(start), value, None)


async def arun(attempt: Attempt, tool: Tool, arguments: dict[str, Any]) -> Outcome:
    if recorded := from_record(attempt, tool):
        return recorded
    start = time.perf_counter()
    value, failure = None, None
    try:
        with inside(attempt):
            value = tool(**arguments) if is_async(tool) else await _in_thread(tool, arguments)
            if inspect.isawaitable(value):
                value = await value
    except Exception as error:
        pass_on_doubt(error)
        value, failure = None, error
    duration = seconds_since(start)
    # The tool has finished, so its result is recorded even if this task is cancelled now.
    return await to_its_end(_record, attempt, duration, value, failure)


async def to_its_end(step: Callable[..., _R], *arguments: Any) -> _R:
    """Run a step on a thread. Cancelling waits for it, since it may yet write or take a mark."""
    import asyncio

    # Not a task, which `asyncio.run` would cancel as it ends.
    work = asyncio.get_running_loop().run_in_executor(None, copy_context().run, step, *arguments)
    try:
        return await asyncio.shield(work)
    except asyncio.CancelledError:
        ended = asyncio.gather(work, return_exceptions=True)
        while not ended.done():
            # anyio, and so FastAPI, cancels again at every await.
            with suppress(asyncio.CancelledError):
                await asyncio.shield(ended)
        raise


def pass_on_doubt(error: BaseException) -> None:
    """Raise an `UncertainCall` from inside a tool, rather than record it as the tool's error.

    Told of an error, the model would ask again for a tool whose inner call may have run.
    """
    if isinstance(error, UncertainCall):
        raise error
    if isinstance(error, BaseExceptionGroup):
        for inner in error.exceptions:
            pass_on_doubt(inner)


async def _in_thread(tool: Tool, arguments: dict[str, Any]) -> Any:
    """On a thread of its own: slow tools must not fill the pool that records the results."""
    import asyncio
    from concurrent.futures import ThreadPoolExecutor

    def call() -> Any:
        try:
            return tool(**arguments)
        except StopIteration as error:  # A future cannot carry it.
            raise RuntimeError("the tool raised StopIteration") from error

    thread = ThreadPoolExecutor(1)
    try:
        return await asyncio.wrap_future(thread.submit(copy_context().run, call))
    finally:
        thread.shutdown(wait=False)


def _record(attempt: Attempt, duration: float, value: Any, error: Exception | None) -> Outcome:
    if error is None:
        result = claims.returned(attempt.seq, attempt.name, value, duration)
    else:
        result = claims.raised(attempt.seq, attempt.name, error, duration)
    return Outcome(claims.finish(attempt.stream, result), value, error)
