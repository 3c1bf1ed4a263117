"""The hook on `send` of httpx2 and httpx, and what it asks of whoever listens to it."""

import asyncio
import gc
import re
import sys
import threading
import time
import warnings
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar, copy_context
from datetime import timedelta
from functools import cached_property, wraps
from importlib import import_module
from importlib.util import find_spec
from types import FrameType
from typing import Any, Protocol, cast
from weakref import WeakSet

import msgspec
from msgspec import Raw, Struct

from ..errors import KernelError
from ..polling import to_its_end
from ..runs import terms as stand_ins
from ..runs.terms import Tool

# The end of each path, the format of its messages, their key, and what else its body must have.
_ROUTES = (
    (re.compile(r"/chat/completions$"), "openai", "messages", ()),
    (re.compile(r"/api/chat$"), "openai", "messages", ("model",)),
    (re.compile(r"/responses(?:/compact)?$"), "openai-responses", "input", ()),
    (re.compile(r"/v1/messages$"), "anthropic", "messages", ()),
    (re.compile(r"/(?!count-tokens:)([^/]+):(?:streamR|r)awPredict$"), "anthropic", "messages", ()),
    (re.compile(r"/model/(.+)/invoke(?:-with-response-stream)?$"), "anthropic", "messages", ()),
    (re.compile(r"/([^/]+):(?:streamG|g)enerateContent$"), "gemini", "contents", ()),
)
# The other ways in which the same SDKs ask a model.
_UNREAD = re.compile(
    r"/completions$|/v1/(?:complete|messages|messages/batches|batches|responses)$"
    r"|/v1\w*/(?:.+/)?interactions$|/api/generate$|[gG]enerateContent$"
)
_POLL = re.compile(r"/responses/(resp_[^/]+)(/cancel)?$")
# The extension of a request in which the relay gives its session and user.
NAMES = "kernel_names"
_members = msgspec.json.Decoder(dict[str, Raw]).decode


class ModelCall:
    """A request to a model. `model` is set if the URL names it, and `key` holds the messages."""

    # The id of an earlier response, if this only asks how that is getting on, or cancels it.
    polls: str | None = None
    # Whose it is, if whoever saw the request knows that.
    session: str | None = None
    user: str | None = None
    # The path of its URL. Ollama and Bedrock frame their responses in their own ways.
    path = ""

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
    for route, format, key, needed in _ROUTES:
        if found := route.search(path):
            try:
                members = _members(content)
            except (ValueError, RecursionError):
                return None
            # A Responses request may lean wholly on what the server has stored.
            stored = members.keys() & {"previous_response_id", "prompt", "conversation"}
            if (key in members or (key == "input" and stored)) and members.keys() >= {*needed}:
                usual = b"true" if path.endswith("/api/chat") else b""
                by_path = ":stream" in path or path.endswith("-stream")
                streamed = by_path or bytes(members.get("stream", usual)) == b"true"
                call = ModelCall(format, key, members, next(iter(found.groups()), None), streamed)
                call.path = path
                return call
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
        """Answer the call, let it be sent, or refuse it with a `KernelError`.

        For an async client this runs on a thread.
        """

    def tool(self, function: Tool, arguments: dict[str, Any], run: Callable[[], Any]) -> Any:
        """What a `@kernel.tool` gives. `run` calls it with the `arguments`, named here."""

    async def atool(
        self, function: Tool, arguments: dict[str, Any], run: Callable[[], Awaitable[Any]]
    ) -> Any:
        """`tool` for an async function."""


class _Scope:
    """A block that a handler listens to. Once it has ended, the `outer` one has its stragglers."""

    def __init__(self, handler: Handler) -> None:
        self.handler: Handler | None = handler
        self.outer = _scope()


# A context's scope, and the one that the stack had when it was set.
_in_context: ContextVar[tuple[_Scope | None, _Scope | None]]
_in_context = ContextVar("kernel_scope", default=(None, None))
# A generator has no context of its own, and shares whichever resumes it. So a scope that it opens
# holds only while its frame is on the stack.
_in_frame: dict[FrameType, _Scope] = {}
# Where the last model call of this thread or task went, which tells the equal tool calls of
# concurrent agents apart. A handler adds to the list, since it may be in a copy of the context.
last_place: ContextVar[list[object]] = ContextVar("kernel_last_place")
# Every handler that is open, and those that also take the calls which are in no scope.
_listening: list[Handler] = []
_in_process: list[Handler] = []
# The names of the functions that carry `@kernel.tool`.
tool_names: set[str] = set()
# Each says whether its adapter will record the model call that this context is making.
adapters: list[Callable[[], bool]] = []
# What was given to thread pools while a whole process was being listened to, until it is done.
pool_jobs: set["Future[Any]"] = set()

_lock = threading.RLock()
_installed = ExitStack()
_collecting = threading.local()
_collected: deque["_Tap"] = deque()
_loops = WeakSet[asyncio.AbstractEventLoop]()


def active() -> Handler | None:
    """A rerun comes first, so that a capture inside it sends nothing."""
    if rerun := stand_ins.rerun():
        return cast(Handler, rerun)
    return ((scope := _scope()) and scope.handler) or next(reversed(_in_process), None)


def warn(message: str) -> None:
    # Even where warnings are errors, the program goes on.
    with suppress(RuntimeWarning):
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def warn_if_missed(what: str) -> None:
    """For a call with no handler, which a capture on another thread may have been meant for."""
    if _listening and threading.current_thread() is not threading.main_thread():
        warn(f"{what} was not recorded, because its thread was not started inside a capture.")


@contextmanager
def handled_by(
    handler: Handler, *, every_thread: bool = False, generator: FrameType | None = None
) -> Iterator[None]:
    """Give `handler` the model calls and tools of this block, and of the work that it starts.

    `generator` is the block's frame, if that may yield. With `every_thread` the handler also gets
    the calls that have no other. The last to leave removes the hook.
    """
    lists = [_listening, _in_process] if every_thread else [_listening]
    with _lock:
        if not _listening:
            _install()
        for listed in lists:
            listed.append(handler)
    scope = _Scope(handler)
    try:
        with _within(scope, generator):
            yield
    finally:
        scope.handler = None
        with _lock:
            for listed in lists:
                listed.remove(handler)
            if not _listening:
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


def _scope() -> _Scope | None:
    (scope, beneath), on_stack = _in_context.get(), _on_stack()
    if on_stack and on_stack is not beneath:
        scope = on_stack
    while scope and scope.handler is None:
        scope = scope.outer
    return scope


def _on_stack() -> _Scope | None:
    frame: FrameType | None = sys._getframe() if _in_frame else None  # noqa: SLF001
    while frame:
        if scope := _in_frame.get(frame):
            return scope
        frame = frame.f_back
    return None


@contextmanager
def _within(scope: _Scope | None, frame: FrameType | None = None) -> Iterator[None]:
    with ExitStack() as leaving:
        if scope and frame:
            if outer := _in_frame.get(frame):
                leaving.callback(_in_frame.__setitem__, frame, outer)
            leaving.callback(_in_frame.pop, frame)
            _in_frame[frame] = scope
        else:
            leaving.callback(_in_context.set, _in_context.get())
            _in_context.set((scope, _on_stack()))
        yield


def _carried(work: Callable[..., Any], *, one_job: bool) -> Callable[..., Any]:
    """`work`, to be done on another thread in the scope that hands it over.

    A job may run in a copy of this context, which a generator's scope is not in. A whole thread
    may run the contexts of others, which must keep their own scopes.
    """
    scope = _scope()
    by_frame = one_job and scope is _on_stack()

    def carried(*given: Any, **named: Any) -> Any:
        with _within(scope, sys._getframe() if by_frame else None):  # noqa: SLF001
            return work(*given, **named)

    return carried


def _start_thread(start: Callable[..., None], thread: Any) -> None:
    if _scope():
        thread.run = _carried(thread.run, one_job=False)
    start(thread)


def _submit(submit: Any, pool: object, work: Any, /, *given: Any, **named: Any) -> Any:
    job = _carried(work, one_job=True)
    # The pool may start a thread now, which belongs to no scope.
    with _within(None):
        future = submit(pool, job, *given, **named)
    if _in_process:
        pool_jobs.add(future)
        future.add_done_callback(pool_jobs.discard)
    return future


def _run_sync(run_sync: Any, func: Any, *given: Any, **named: Any) -> Any:
    return run_sync(_carried(func, one_job=True) if _on_stack() else func, *given, **named)


def _create_task(create_task: Any, *given: Any, **named: Any) -> Any:
    if on_stack := _on_stack():
        named["context"] = context = (named.get("context") or copy_context()).copy()
        context.run(_in_context.set, (_scope(), on_stack))
    return create_task(*given, **named)


def _new_gemini_client(init: Any, client: Any, *given: Any, **named: Any) -> None:
    # One that is made now is not set up for aiohttp, so it must not turn to it later.
    client._use_aiohttp = lambda: False  # noqa: SLF001
    init(client, *given, **named)


def _install() -> None:
    for http in (import_module(name) for name in ("httpx2", "httpx") if find_spec(name)):
        for client, hooked in ((http.Client, _send), (http.AsyncClient, _asend)):
            _replace(client, "send", wraps(client.send)(hooked(http, client.send)))
    if find_spec("anyio"):
        _around(import_module("anyio.to_thread"), "run_sync", _run_sync)
    _around(threading.Thread, "start", _start_thread)
    _around(ThreadPoolExecutor, "submit", _submit)
    _around(asyncio.BaseEventLoop, "create_task", _create_task)
    if uvloop := sys.modules.get("uvloop"):
        _around(uvloop.Loop, "create_task", _create_task)
    # Gemini's async client would go round the hook, through aiohttp, if that is installed.
    if all(map(find_spec, ("aiohttp", "google", "google.genai"))):
        gemini = import_module("google.genai._api_client")
        _replace(gemini, "has_aiohttp", False)
        _around(gemini.BaseApiClient, "__init__", _new_gemini_client)
    gc.callbacks.append(_note_collection)
    _installed.callback(gc.callbacks.remove, _note_collection)


def _replace(holder: object, name: str, value: object) -> None:
    _installed.callback(setattr, holder, name, getattr(holder, name))
    setattr(holder, name, value)


def _around(holder: object, name: str, wrapper: Callable[..., Any]) -> None:
    """`wrapper` is given the original, and then its arguments."""
    original = getattr(holder, name)
    _replace(holder, name, wraps(original)(lambda *a, **named: wrapper(original, *a, **named)))


def _note_collection(phase: str, info: object) -> None:
    _collecting.now = phase == "start"


def _model_call(http: Any, request: Any) -> tuple[Handler, ModelCall] | None:
    url, handler = request.url, active()
    call = recognised_poll(request.method, url.path, b"stream=true" in url.query)
    if not call and request.method == "POST" and isinstance(request.stream, http.ByteStream):
        call = recognised(url.path, request.read())
    if call and not handler:
        warn_if_missed("A model call")
    elif handler and not call and request.method == "POST" and _UNREAD.search(url.path):
        warn(f"A model call to {url.path} was not recorded: capture cannot read such a request.")
    if call:
        last_place.set([])
    if call and not stand_ins.rerun():
        call.session, call.user = request.extensions.get(NAMES, (None, None))
    with suppress(RuntimeError), _lock:
        _loops.add(asyncio.get_running_loop())
    return (handler, call) if handler and call else None


def _ask(handler: Handler, call: ModelCall) -> MadeResponse | Watcher | None:
    with suppress(IndexError):
        while _collected:
            _collected.popleft().end()
    return handler.model(call)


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
        try:
            watcher = _ask(*found) if found else None
        except KernelError as error:
            return _refused(http, request, error)
        if watcher is None:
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

    async def ask(handler: Handler, call: ModelCall) -> MadeResponse | Watcher | None:
        answers: list[MadeResponse | Watcher | None] = [None]
        try:
            await to_its_end(lambda: answers.append(_ask(handler, call)))
        except asyncio.CancelledError as error:
            # Its request has been stored all the same, and would stay in flight for ever.
            if not isinstance(watcher := answers[-1], MadeResponse | None):
                await to_its_end(Tap(http, watcher).end, error)
            raise
        return answers[-1]

    async def hooked(client: Any, request: Any, *, stream: bool = False, **options: Any) -> Any:
        found = _model_call(http, request)
        try:
            watcher = await ask(*found) if found else None
        except KernelError as error:
            return _refused(http, request, error)
        if watcher is None:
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
    response = http.Response(
        answer.status, headers=headers, content=answer.content, request=request, **body
    )
    response.elapsed = timedelta()
    return response


def _refused(http: Any, request: Any, error: KernelError) -> Any:
    """The SDKs that send this header may take an exception for a lost connection, and try again.

    They get a 400 instead, which raises the error when they turn it into one of their own.
    """

    class Refused(http.Response):  # type: ignore[misc]
        def raise_for_status(self) -> None:
            raise error

        text = property(raise_for_status)

    if NAMES in request.extensions or "x-stainless-retry-count" not in request.headers:
        raise error
    return Refused(400, json={"error": {"message": str(error)}}, request=request)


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
        self.unended, self._ending = [watcher], threading.RLock()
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
        # The collector may close a stream in the middle of a write to the log. It is ended later.
        if getattr(_collecting, "now", False):
            _collected.append(self)
            return
        # Whoever cuts the stream while it is ending must find it stored.
        with self._ending:
            if self.unended:
                self.unended.pop().ended(self.so_far(error))

    def so_far(self, error: BaseException | None = None) -> Ending:
        duration = (not error and self._last) or time.perf_counter() - self._start
        chunks = self._chunks.copy()
        if self._encoding:
            headers = {"content-encoding": self._encoding}
            packed, chunks = self._http.Response(200, headers=headers, content=iter(chunks)), []
            # A stream that was left early lacks its trailer, which is an error only at the end.
            with suppress(self._http.DecodingError):
                chunks.extend(packed.iter_bytes())
        return Ending(self._status, b"".join(chunks), round(duration, 6), self._first, error)
