"""The hook on `send` of httpx2 and httpx: which requests are model calls, and who gets each."""

import asyncio
import gc
import inspect
import re
import sys
import threading
import time
import warnings
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cache, cached_property, partial, wraps
from importlib import import_module
from importlib.util import find_spec
from types import FrameType
from typing import Any, Protocol, cast
from weakref import WeakSet

import msgspec
from msgspec import Raw, Struct

from ..errors import KernelError
from ..polling import seconds_since, to_its_end
from ..runs import terms

# The end of each path, the format of its messages, and their key in the body.
_ROUTES = (
    (re.compile(r"/chat/completions$|/api/chat$"), "openai", "messages"),
    (re.compile(r"/responses(?:/compact)?$"), "openai-responses", "input"),
    (re.compile(r"/v1/messages$"), "anthropic", "messages"),
    (re.compile(r"/(?!count-tokens:)([^/]+):(?:streamR|r)awPredict$"), "anthropic", "messages"),
    (re.compile(r"/model/(.+)/invoke(?:-with-response-stream)?$"), "anthropic", "messages"),
    (re.compile(r"/([^/]+):(?:streamG|g)enerateContent$"), "gemini", "contents"),
)
# The other ways in which the same SDKs ask a model.
_UNREAD = re.compile(
    r"/completions$|/v1/(?:complete|messages|messages/batches|batches|responses)$"
    r"|/v1\w*/(?:.+/)?interactions$|/api/generate$|[gG]enerateContent$"
)
_POLL = re.compile(r"/responses/(resp_[^/]+)(/cancel)?$")
# With one of these, a Responses request may lean wholly on what the server has stored.
_STORED_INPUT = {"previous_response_id", "prompt", "conversation"}
# The extension of a request in which the relay gives its session and user.
NAMES = "kernel_names"
_members = msgspec.json.Decoder(dict[str, Raw]).decode

# Where the last model call of this thread or task went, which tells the equal tool calls of
# concurrent agents apart. A handler adds to the list, since it may be in a copy of the context.
last_place: ContextVar[list[object]] = ContextVar("kernel_last_place")
# The names of the functions that carry `@kernel.tool`.
tool_names: set[str] = set()
# Each says whether its adapter will record the model call that this context is making.
adapters: list[Callable[[], bool]] = []
# What was given to thread pools while a whole process was being listened to, until it is done.
pool_jobs: set["Future[Any]"] = set()

_loops, _loops_lock = WeakSet[asyncio.AbstractEventLoop](), threading.RLock()
# Whether the garbage collector is running on this thread, and the streams that it has closed.
_collecting, _collected = threading.local(), deque["Tap"]()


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


class Tap:
    """A copy of as much of a response as the program has read.

    Each of the `listeners` is told once how it ended, before the program sees that, and must not
    raise. `first_token` is set once the program has begun to read a stream.
    """

    def __init__(self) -> None:
        self.listeners: list[Callable[[Ending], None]] = []
        self.start, self._last_chunk = time.perf_counter(), 0.0
        self.first_token: float | None = None
        self._status: int | None = None
        self._chunks: list[bytes] = []
        self._decoded: Callable[[list[bytes]], bytes] = b"".join
        self._ending = threading.RLock()

    def follow(self, http: Any, response: Any) -> bool:
        """Copy the response as it is read. False if it has been read already."""
        self._status = response.status_code
        if response.is_closed:
            self._chunks.append(response.content)
            return False
        if encoding := response.headers.get("content-encoding"):
            self._decoded = partial(_decompressed, http, encoding)
        response.stream = _stream_of(http, _TappedStream)(self, response.stream)
        return True

    def copy(self, chunk: bytes) -> bytes:
        self._chunks.append(chunk)
        self._last_chunk = seconds_since(self.start)
        self.first_token = self.first_token or self._last_chunk
        return chunk

    def so_far(self, error: BaseException | None = None) -> Ending:
        duration = (not error and self._last_chunk) or seconds_since(self.start)
        content = self._decoded(self._chunks.copy())
        return Ending(self._status, content, duration, self.first_token, error)

    def end(self, error: BaseException | None = None) -> None:
        # The collector may close a stream in the middle of a write to the log. It is ended later.
        if getattr(_collecting, "now", False):
            _collected.append(self)
            return
        # Whoever ends it a second time must wait until it is stored.
        with self._ending:
            if self.listeners:
                self.tell(self.so_far(error))

    async def aend(self, error: BaseException | None = None) -> None:
        if self.listeners:
            await to_its_end(self.end, error)

    def tell(self, ending: Ending) -> None:
        while self.listeners:
            self.listeners.pop(0)(ending)


@dataclass(eq=False)
class ModelCall:
    """A request to a model. `members` is its body, with each value still as JSON text.

    `key` is the member that holds the messages, and `model` is set if the URL's `path` names it.
    A call that `polls` only asks how the response with that id is getting on, or cancels it.
    `session` and `user` say whose it is, if whoever saw the request knows that.
    """

    format: str
    key: str
    members: dict[str, Raw]
    streamed: bool = False
    path: str = ""
    model: str | None = None
    polls: str | None = None
    session: str | None = None
    user: str | None = None
    response: Tap = field(default_factory=Tap)

    @cached_property
    def body(self) -> dict[str, Any]:
        return {name: msgspec.json.decode(value) for name, value in self.members.items()}


def recognised(path: str, content: bytes) -> ModelCall | None:
    """The call that a POST of `content` to `path` makes, if it is one to a model."""
    for route, format, key in _ROUTES:
        if not (found := route.search(path)):
            continue
        try:
            members = _members(content)
        except (ValueError, RecursionError):
            return None
        has_input = key in members or (key == "input" and _STORED_INPUT & members.keys())
        # Ollama streams unless it is told not to. Many applications have a route of its name too.
        is_ollama = path.endswith("/api/chat")
        if has_input and (not is_ollama or "model" in members):
            asked = bytes(members["stream"]) == b"true" if "stream" in members else is_ollama
            streamed = asked or ":stream" in path or path.endswith("-stream")
            return ModelCall(format, key, members, streamed, path, next(iter(found.groups()), None))
    return None


def model_call_in(http: Any, request: Any) -> ModelCall | None:
    """The call that a request makes. `http` is its module, httpx2 or httpx."""
    url, poll = request.url, _POLL.search(request.url.path)
    if poll and request.method == ("POST" if poll[2] else "GET"):
        return ModelCall(
            "openai-responses", "input", {}, b"stream=true" in url.query, polls=poll[1]
        )
    if request.method == "POST" and isinstance(request.stream, http.ByteStream):
        return recognised(url.path, request.read())
    return None


class Handler(Protocol):
    """A capture, a rerun or a resumption."""

    def model(self, call: ModelCall) -> MadeResponse | None:
        """Answer the call, refuse it with a `KernelError`, or let it be sent.

        It may listen to the `response` of one that is sent. In async code it runs on a thread.
        """

    def tool(self, call: Any) -> AbstractContextManager[None]:
        """Surrounds a `MarkedCall`, and says in it what is to become of it."""


class _Scope:
    """A block that a handler listens to. Work that outlasts it falls to the `outer` one."""

    def __init__(self, handler: Handler) -> None:
        self.handler: Handler | None = handler
        self.outer = _scope()


# A context's scope, and the one that the stack had when it was set.
_in_context: ContextVar[tuple[_Scope | None, _Scope | None]]
_in_context = ContextVar("kernel_scope", default=(None, None))
# A generator has no context of its own, and shares whichever resumes it. So a scope that it opens
# holds only while its frame is on the stack.
_in_frame: dict[FrameType, _Scope] = {}
# The handlers that also take the calls which are in no scope.
_in_process: list[Handler] = []


def active() -> Handler | None:
    """A rerun comes first, so that a capture inside it sends nothing."""
    if rerun := terms.rerun():
        return cast(Handler, rerun)
    return ((scope := _scope()) and scope.handler) or next(reversed(_in_process), None)


@contextmanager
def handled_by(
    handler: Handler, *, every_thread: bool = False, generator: FrameType | None = None
) -> Iterator[None]:
    """Give `handler` the model calls and tools of this block, and of the work that it starts.

    `generator` is the block's frame, if that may yield. With `every_thread` the handler also gets
    the calls that have no other.
    """
    scope = _Scope(handler)
    with hook.held(scope), _within(scope, generator), ExitStack() as leaving:
        leaving.callback(setattr, scope, "handler", None)
        if every_thread:
            _in_process.append(handler)
            leaving.callback(_in_process.remove, handler)
        yield


def warn(message: str) -> None:
    # Even where warnings are errors, the program goes on.
    with suppress(RuntimeWarning):
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def warn_if_missed(what: str) -> None:
    """For a call with no handler, which a capture on another thread may have been meant for."""
    if hook.holders and threading.current_thread() is not threading.main_thread():
        warn(f"{what} was not recorded, because its thread was not started inside a capture.")


@contextmanager
def never_raising(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        warn(f"{what} was not recorded: {type(error).__name__}: {error}")


def pending_tasks() -> "set[asyncio.Task[Any]]":
    """Those of this event loop, and of any that has made a model call, running or not."""
    _note_loop()
    with _loops_lock:
        return {task for loop in _loops if not loop.is_closed() for task in asyncio.all_tasks(loop)}


def _note_loop() -> None:
    with suppress(RuntimeError), _loops_lock:
        _loops.add(asyncio.get_running_loop())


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


class Patches:
    """Changes to other libraries, which `install` makes. They last while anyone holds them."""

    def __init__(self, install: Callable[[], None]) -> None:
        self.holders: dict[object, Any] = {}
        self.undo = ExitStack()
        self._install, self._lock = install, threading.RLock()

    @contextmanager
    def held(self, holder: object, value: object = None) -> Iterator[None]:
        with self._lock:
            if not self.holders:
                self._install()
            self.holders[holder] = value
        try:
            yield
        finally:
            with self._lock:
                del self.holders[holder]
                if not self.holders:
                    self.undo.close()

    def replace(self, owner: object, name: str, value: object) -> None:
        if name in vars(owner):
            self.undo.callback(setattr, owner, name, getattr(owner, name))
        else:
            self.undo.callback(delattr, owner, name)  # It was inherited.
        setattr(owner, name, value)

    def around(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        """`wrapper` is given the original function, and then its arguments."""
        original = getattr(owner, name)

        async def awaited(*given: Any, **named: Any) -> Any:
            return await wrapper(original, *given, **named)

        def plain(*given: Any, **named: Any) -> Any:
            return wrapper(original, *given, **named)

        patched = awaited if inspect.iscoroutinefunction(wrapper) else plain
        self.replace(owner, name, wraps(original)(patched))


def http_modules() -> list[Any]:
    return [import_module(name) for name in ("httpx2", "httpx") if find_spec(name)]


def _install() -> None:
    for http in http_modules():
        hook.around(http.Client, "send", partial(_send, http))
        hook.around(http.AsyncClient, "send", partial(_asend, http))
    if find_spec("anyio"):
        hook.around(import_module("anyio.to_thread"), "run_sync", _run_sync)
    hook.around(threading.Thread, "start", _start_thread)
    hook.around(ThreadPoolExecutor, "submit", _submit)
    hook.around(asyncio.BaseEventLoop, "create_task", _create_task)
    if uvloop := sys.modules.get("uvloop"):
        hook.around(uvloop.Loop, "create_task", _create_task)
    # Gemini's async client would go round the hook, through aiohttp, if that is installed.
    if all(map(find_spec, ("aiohttp", "google", "google.genai"))):
        gemini = import_module("google.genai._api_client")
        hook.replace(gemini, "has_aiohttp", False)
        hook.around(gemini.BaseApiClient, "__init__", _new_gemini_client)
    gc.callbacks.append(_note_collection)
    hook.undo.callback(gc.callbacks.remove, _note_collection)


hook = Patches(_install)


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


def _note_collection(phase: str, info: object) -> None:
    _collecting.now = phase == "start"


def _send(http: Any, send: Any, client: object, request: Any, **options: Any) -> Any:
    if not (found := _handled_call(http, request)):
        return send(client, request, **options)
    tap = found[1].response
    try:
        response = _answer(http, request, *found) or send(client, request, **options)
    except BaseException as error:
        tap.end(error)
        raise
    if tap.listeners and not tap.follow(http, response):
        tap.end()
    return response


async def _asend(http: Any, send: Any, client: object, request: Any, **options: Any) -> Any:
    if not (found := _handled_call(http, request)):
        return await send(client, request, **options)
    tap = found[1].response
    try:
        made = await to_its_end(_answer, http, request, *found)
        response = made or await send(client, request, **options)
    except BaseException as error:
        # Even if it was cancelled before it was sent, the request has been stored.
        await tap.aend(error)
        raise
    if tap.listeners and not tap.follow(http, response):
        await tap.aend()
    return response


def _handled_call(http: Any, request: Any) -> tuple[Handler, ModelCall] | None:
    handler, call, path = active(), model_call_in(http, request), request.url.path
    _note_loop()
    if not call:
        if handler and request.method == "POST" and _UNREAD.search(path):
            warn(f"A model call to {path} was not recorded: capture cannot read such a request.")
        return None
    last_place.set([])
    if not handler:
        warn_if_missed("A model call")
        return None
    if not terms.rerun():
        call.session, call.user = request.extensions.get(NAMES, (None, None))
    return handler, call


def _answer(http: Any, request: Any, handler: Handler, call: ModelCall) -> Any:
    """The handler's own response, or None if the request is to be sent."""
    with suppress(IndexError):
        while _collected:
            _collected.popleft().end()
    try:
        made = handler.model(call)
    except KernelError as error:
        return _refused(http, request, error)
    if not made:
        call.response.start = time.perf_counter()
        return None
    headers = {"content-type": made.content_type, **made.headers}
    stream = _stream_of(http, _BrokenStream)(made.content, made.error) if made.error else None
    response = http.Response(
        made.status, headers=headers, content=made.content, stream=stream, request=request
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


def _decompressed(http: Any, encoding: str, chunks: list[bytes]) -> bytes:
    packed = http.Response(200, headers={"content-encoding": encoding}, content=iter(chunks))
    unpacked: list[bytes] = []
    # A stream that was left early lacks its trailer, which is an error only at the end.
    with suppress(http.DecodingError):
        unpacked.extend(packed.iter_bytes())
    return b"".join(unpacked)


@cache
def _stream_of(http: Any, kind: type) -> Any:
    """Each of the two libraries takes only streams of its own classes."""
    return type(kind.__name__, (kind, http.SyncByteStream, http.AsyncByteStream), {})


class _TappedStream:
    def __init__(self, tap: Tap, inner: Any) -> None:
        self._tap, self._inner = tap, inner

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)  # httpx2 reads `elapsed` from the stream.

    def __iter__(self) -> Iterator[bytes]:
        try:
            for chunk in self._inner:
                yield self._tap.copy(chunk)
        except Exception as error:
            self._tap.end(error)
            raise

    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            async for chunk in self._inner:
                yield self._tap.copy(chunk)
        except Exception as error:
            await self._tap.aend(error)
            raise

    def close(self) -> None:
        try:
            self._inner.close()
        finally:
            self._tap.end()

    async def aclose(self) -> None:
        try:
            await self._inner.aclose()
        finally:
            await self._tap.aend()


@dataclass
class _BrokenStream:
    content: bytes
    error: Exception

    def __iter__(self) -> Iterator[bytes]:
        yield self.content
        raise self.error

    async def __aiter__(self) -> AsyncIterator[bytes]:
        yield self.content
        raise self.error
