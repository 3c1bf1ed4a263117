"""What the HTTP hook and `@kernel.tool` ask of whoever is listening: a capture, or a rerun."""

import inspect
import re
import threading
import warnings
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from contextvars import ContextVar
from functools import cached_property, partial, wraps
from typing import Any, Protocol, TypeVar, cast, overload

import msgspec
from msgspec import Raw, Struct

from ..errors import InvalidInput
from ..runs import stand_ins
from ..runs.terms import Check, Tool, declare, is_async

_T = TypeVar("_T", bound=Tool)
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


@overload
def tool(function: _T, /) -> _T: ...
@overload
def tool(
    *, identity: Iterable[str] | None = None, check: Check | None = None
) -> Callable[[_T], _T]: ...
def tool(
    function: Tool | None = None,
    /,
    *,
    identity: Iterable[str] | None = None,
    check: Check | None = None,
) -> Any:
    """Mark a function as a tool: inside a capture it is claimed, timed and run at most once.

    Inside a rerun it answers from the record. `identity` names the arguments that make two calls
    equal. `check` is given the `PendingCall` of an uncertain call, and returns its output or
    raises `NotFound` if it did not happen. The loop and the adapters honour both.
    """
    if function is None:
        return partial(tool, identity=identity, check=check)
    if not inspect.isroutine(function):
        raise InvalidInput("Put @kernel.tool on a def or an async def, below other decorators.")

    @wraps(function)
    def plain(*given: Any, **named: Any) -> Any:
        if (handler := active()) is None:
            warn_if_missed(f"The call to {function.__name__}")
            return function(*given, **named)
        return handler.tool(
            plain, _by_name(function, given, named), lambda: function(*given, **named)
        )

    @wraps(function)
    async def awaited(*given: Any, **named: Any) -> Any:
        if (handler := active()) is None:
            warn_if_missed(f"The call to {function.__name__}")
            return await function(*given, **named)
        arguments = _by_name(function, given, named)
        return await handler.atool(awaited, arguments, lambda: function(*given, **named))

    tool_names.add(function.__name__)
    declare(marked := awaited if is_async(function) else plain, identity, check)
    return marked


def _by_name(function: Tool, given: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Any]:
    """The arguments that were passed, less `self`."""
    try:
        bound = inspect.signature(function).bind_partial(*given).arguments
    except TypeError:
        bound = {"args": given}  # The function raises its own error when it is run.
    return {name: value for name, value in bound.items() if name not in ("self", "cls")} | named
