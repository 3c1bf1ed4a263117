"""The hook on `send` of httpx2 and httpx, and what it asks of whoever listens to it."""

import asyncio
import gc
import re
import sys
import threading
import time
import warnings
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import cached_property, wraps
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Protocol, cast
from weakref import WeakSet

import msgspec
from msgspec import Raw, Struct

from ..polling import to_its_end
from ..runs import stand_ins
from ..runs.terms import Tool

# The end of each format's path, and the key of its messages.
_ROUTES = (
    ("openai", re.compile(r"/chat/completions$"), "messages"),
    ("openai-responses", re.compile(r"/responses(?:/compact)?$"), "input"),
    ("anthropic", re.compile(r"/v1/messages$"), "messages"),
    ("anthropic", re.compile(r"/([^/]+):(?:streamR|r)awPredict$"), "messages"),
    ("gemini", re.compile(r"/([^/]+):(?:streamG|g)enerateContent$"), "contents"),
)
_POLL = re.compile(r"/responses/(resp_[^/]+)(/cancel)?$")
_members = msgspec.json.Decoder(dict[str, Raw]).decode


class ModelCall:
    """A request to a model. `model` is set if the URL names it, and `key` holds the messages."""

    # The id of an earlier response, if this only asks how that is getting on, or cancels it.
    polls: str | None = None

    def __init__(
        self, format: str, key: str, members: dict[str, Raw], model: str | None, streamed: bool
    ) -> None:
        self.format, self.key, self.model, self.streamed = format, key, model, streamed
        # The body, with each value still as JSON text.
        self.members = members

    @cached_property
    def body(self) -> dict[str, Any]:
        return {name: msgspec.json.decode(value) for name, value in self.members.items()}


def recognised(path: str, content: bytes) -> ModelCall | None:
    """The call that a POST of `content` to `path` makes, if it is one to a model."""
    for format, route, key in _ROUTES:
        if found := route.search(path):
            try:
                members = _members(content)
            except ValueError:
                return None
            model = found[1] if found.groups() else None
            # A Responses request may lean wholly on what the server has stored.
            stored = key == "input" and members.keys() & {"previous_response_id", "prompt"}
            if key in members or stored:
                streamed = ":stream" in path or bytes(members.get("stream", b"")) == b"true"
                return ModelCall(format, key, members, model, streamed)
    return None


def recognised_poll(method: str, path: str, streamed: bool) -> ModelCall | None:
    """The call, if it asks after a response that the Responses API is making in the background."""
    if not (found := _POLL.search(path)) or method != ("POST" if found[2] else "GET"):
        return None
    call = ModelCall("openai-responses", "input", {}, None, streamed)
    call.polls = found[1]
    return call


class MadeResponse(Struct, frozen=True):
    """A response that the handler gives itself, so that the request is never sent.

    An `error` breaks off the stream after the content.
    """

    content: bytes
    status: int = 200
    content_type: str = "application/json"
    headers: dict[str, str] = {}
    error: Exception | None = None


class Ending(Struct, frozen=True):
    """How a request that was sent ended. `status` is None if no response came.

    `content` is the body as far as it was read, and `error` is what stopped the reading.
    """

    status: int | None
    content: bytes
    duration: float
    first_token: float | None = None
    error: BaseException | None = None


class Watcher(Protocol):
    """Follows a request that is sent. Its methods must not raise."""

    def streaming(self, cut: Callable[[], None], so_far: Callable[[], Ending]) -> None:
        """The program has begun to read a stream. `cut` ends the watch with what came `so_far`."""

    def ended(self, ending: Ending) -> None:
        """Called at most once, before the program sees the end of the response."""


class Handler(Protocol):
    def model(self, call: ModelCall) -> MadeResponse | Watcher | None:
        """Answer the call, or let it be sent. For an async client this runs on a thread."""

    def tool(self, function: Tool, arguments: dict[str, Any], run: Callable[[], Any]) -> Any:
        """What a `@kernel.tool` gives. `run` calls it with the `arguments`, named here."""

    async def atool(
        self, function: Tool, arguments: dict[str, Any], run: Callable[[], Awaitable[Any]]
    ) -> Any:
        """`tool` for an async function."""


in_context: ContextVar[Handler | None] = ContextVar("kernel_handler", default=None)
# Every handler that is open, in any context.
listening: list[Handler] = []
# For threads that were started without the context.
in_process: list[Handler] = []
# The names of the functions that carry `@kernel.tool`.
tool_names: set[str] = set()


def active() -> Handler | None:
    """A rerun comes first, so that a capture inside it sends nothing."""
    return cast(Handler, stand_ins.rerun()) or in_context.get() or next(reversed(in_process), None)


def warn(message: str) -> None:
    # Even where warnings are errors, the program goes on.
    with suppress(RuntimeWarning):
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def warn_if_missed(what: str) -> None:
    """For a call with no handler, which a capture on another thread may have been meant for."""
    if listening and threading.current_thread() is not threading.main_thread():
        warn(
            f"{what} was not recorded, because its thread is outside the capture. Start "
            "the thread's work with contextvars.copy_context().run, or with asyncio.to_thread."
        )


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
        if not listening:
            _install()
        listening.append(handler)
    outer = in_context.get()
    in_context.set(handler)
    if every_thread:
        in_process.append(handler)
    try:
        yield
    finally:
        in_context.set(outer)
        if every_thread:
            in_process.remove(handler)
        with _lock:
            listening.remove(handler)
            if not listening:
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
    url, handler = request.url, active()
    call = recognised_poll(request.method, url.path, b"stream=true" in url.query)
    if not call and request.method == "POST" and isinstance(request.stream, http.ByteStream):
        call = recognised(url.path, request.read())
    if call and not handler:
        warn_if_missed("A model call")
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
