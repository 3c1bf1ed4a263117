"""The hook on `send` of httpx2 and httpx, through which the providers' SDKs make every request."""

import asyncio
import gc
import sys
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import wraps
from importlib import import_module
from importlib.util import find_spec
from typing import Any
from weakref import WeakSet

from ..polling import to_its_end
from . import handling
from .handling import Ending, Handler, MadeResponse, ModelCall, Watcher, warn

_lock = threading.Lock()
_installed = ExitStack()
_collecting = threading.local()
_loops = WeakSet[asyncio.AbstractEventLoop]()


@contextmanager
def handled_by(handler: Handler, *, every_thread: bool = False) -> Iterator[None]:
    """Give `handler` this context's model calls and tools. The last to leave removes the hook.

    With `every_thread` it also gets those of threads that have no handler of their own.
    """
    with _lock:
        if not handling.listening:
            _install()
        handling.listening.append(handler)
    outer = handling.in_context.get()
    handling.in_context.set(handler)
    if every_thread:
        handling.in_process.append(handler)
    try:
        yield
    finally:
        handling.in_context.set(outer)
        if every_thread:
            handling.in_process.remove(handler)
        with _lock:
            handling.listening.remove(handler)
            if not handling.listening:
                _installed.close()


@contextmanager
def never_raising(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        warn(f"{what} was not recorded: {type(error).__name__}: {error}")


def pending_tasks() -> "set[asyncio.Task[Any]]":
    """Those of this event loop, and of any that has made a model call, running or not."""
    with _lock:
        with suppress(RuntimeError):
            _loops.add(asyncio.get_running_loop())
        return {task for loop in _loops if not loop.is_closed() for task in asyncio.all_tasks(loop)}


def gemini_may_bypass() -> bool:
    """Whether google-genai sends its async requests through aiohttp, which has no hook."""
    return bool(getattr(sys.modules.get("google.genai._api_client"), "has_aiohttp", False))


def _install() -> None:
    for http in (import_module(name) for name in ("httpx2", "httpx") if find_spec(name)):
        for client, hooked in ((http.Client, _send), (http.AsyncClient, _asend)):
            _installed.callback(setattr, client, "send", client.send)
            client.send = wraps(client.send)(hooked(http, client.send))
    gc.callbacks.append(_note_collection)
    _installed.callback(gc.callbacks.remove, _note_collection)


def _note_collection(phase: str, info: object) -> None:
    _collecting.now = phase == "start"


def _model_call(http: Any, request: Any) -> tuple[Handler, ModelCall] | None:
    url, handler = request.url, handling.active()
    call = handling.recognised_poll(request.method, url.path, b"stream=true" in url.query)
    if not call and request.method == "POST" and isinstance(request.stream, http.ByteStream):
        call = handling.recognised(url.path, request.read())
    if call and not handler:
        handling.warn_if_missed("A model call")
    with suppress(RuntimeError), _lock:
        _loops.add(asyncio.get_running_loop())
    return (handler, call) if handler and call else None


def _send(http: Any, send: Callable[..., Any]) -> Callable[..., Any]:
    class Tap(_Tap, http.SyncByteStream):  # type: ignore[misc]
        def __iter__(self) -> Iterator[bytes]:
            try:
                for chunk in self.inner:
                    yield self.passing(chunk)
            except Exception as error:
                self.end(error)
                raise

        def close(self) -> None:
            try:
                self.inner.close()
            finally:
                self.end()

    def hooked(client: Any, request: Any, *, stream: bool = False, **options: Any) -> Any:
        found = _model_call(http, request)
        if not found or (watcher := found[0].model(found[1])) is None:
            return send(client, request, stream=stream, **options)
        if isinstance(watcher, MadeResponse):
            return _response(http, request, watcher)
        tap = Tap(http, watcher)
        try:
            response = send(client, request, stream=stream, **options)
        except BaseException as error:
            tap.end(error)
            raise
        if not tap.attach(response):
            tap.end()
        return response

    return hooked


def _asend(http: Any, send: Callable[..., Any]) -> Callable[..., Any]:
    class Tap(_Tap, http.AsyncByteStream):  # type: ignore[misc]
        async def __aiter__(self) -> AsyncIterator[bytes]:
            try:
                async for chunk in self.inner:
                    yield self.passing(chunk)
            except Exception as error:
                await to_its_end(self.end, error)
                raise

        async def aclose(self) -> None:
            try:
                await self.inner.aclose()
            finally:
                if self.unended:
                    await to_its_end(self.end)

    async def hooked(client: Any, request: Any, *, stream: bool = False, **options: Any) -> Any:
        found = _model_call(http, request)
        if not found or (watcher := await to_its_end(found[0].model, found[1])) is None:
            return await send(client, request, stream=stream, **options)
        if isinstance(watcher, MadeResponse):
            return _response(http, request, watcher)
        tap = Tap(http, watcher)
        try:
            response = await send(client, request, stream=stream, **options)
        except BaseException as error:
            await to_its_end(tap.end, error)
            raise
        if not tap.attach(response):
            await to_its_end(tap.end)
        return response

    return hooked


def _response(http: Any, request: Any, answer: MadeResponse) -> Any:
    headers = {"content-type": answer.content_type, **answer.headers}
    body = {"stream": _broken(http, answer.content, answer.error)} if answer.error else {}
    return http.Response(
        answer.status, headers=headers, content=answer.content, request=request, **body
    )


def _broken(http: Any, content: bytes, error: Exception) -> Any:
    class Broken(http.SyncByteStream, http.AsyncByteStream):  # type: ignore[misc]
        def __iter__(self) -> Iterator[bytes]:
            yield content
            raise error

        async def __aiter__(self) -> AsyncIterator[bytes]:
            yield content
            raise error

    return Broken()


class _Tap:
    """Stands in for a response's stream, and keeps a copy of what the program reads from it."""

    def __init__(self, http: Any, watcher: Watcher) -> None:
        self.inner: Any = None
        self.unended = [watcher]
        self._http, self._start = http, time.perf_counter()
        self._status: int | None = None
        self._encoding = ""
        self._chunks: list[bytes] = []
        self._first: float | None = None
        self._last = 0.0

    def __getattr__(self, name: str) -> Any:
        # httpx2 reads `elapsed` from the stream.
        return getattr(self.inner, name)

    def attach(self, response: Any) -> bool:
        """False if the response has been read already."""
        self._status = response.status_code
        if response.is_closed:
            self._chunks.append(response.content)
            return False
        self._encoding = response.headers.get("content-encoding", "")
        self.inner, response.stream = response.stream, self
        return True

    def passing(self, chunk: bytes) -> bytes:
        self._chunks.append(chunk)
        self._last = time.perf_counter() - self._start
        if self._first is None:
            self._first = round(self._last, 6)
            for watcher in self.unended:
                watcher.streaming(self.end, self.so_far)
        return chunk

    def end(self, error: BaseException | None = None) -> None:
        # The collector may close a stream in the middle of a write to the log. It is cut later.
        if getattr(_collecting, "now", False):
            return
        try:
            watcher = self.unended.pop()
        except IndexError:
            return
        watcher.ended(self.so_far(error))

    def so_far(self, error: BaseException | None = None) -> Ending:
        duration = (not error and self._last) or time.perf_counter() - self._start
        content = b"".join(self._chunks)
        if self._encoding:
            with suppress(self._http.DecodingError):
                headers = {"content-encoding": self._encoding}
                content = self._http.Response(200, headers=headers, content=content).content
        return Ending(self._status, content, round(duration, 6), self._first, error)
