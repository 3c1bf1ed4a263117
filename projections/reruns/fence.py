"""Putting a rerun in charge of the process, and keeping what runs in it from reaching outside.

This catches what an agent does by mistake. It is no sandbox: C code that opens its own sockets is
not seen, and neither is code that sets out to get round it.
"""

import ipaddress
import os
import re
import socket
import ssl
import sys
import sysconfig
import threading
import time
import traceback
from asyncio import proactor_events
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from concurrent.futures import thread as pool_threads
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from fnmatch import fnmatchcase
from functools import cache, partial
from multiprocessing.process import BaseProcess
from pathlib import PureWindowsPath
from types import FrameType
from typing import Any
from weakref import WeakSet

from kernel.capture import Patches, hook, http_modules, model_call_in, pending_tasks, tool_names
from kernel.errors import InvalidInput
from kernel.redaction import mask
from kernel.runs import current_rerun, rerun_in_context, rerun_of_thread, reruns_in_process

from .compare import diff
from .player import Player

_POLL_SECONDS = 0.05
# The ends of the paths at which the providers count a request's tokens.
_COUNTS_TOKENS = re.compile(
    r"/count_tokens$|/count-tokens:rawPredict$|:countTokens$|/input_tokens$"
)
_LOOPBACK = frozenset({"localhost", "127.0.0.1", "::1"})
# Code that reaches no further than it seems to: the SDKs ask `platform` and `distro` which system
# this is, which may run `uname`; on Windows an event loop wakes itself through a loopback
# connection; a recording may be in PostgreSQL; and the agent itself may be a command.
_HARMLESS = re.compile(
    r"(?:platform|distro|uuid|ctypes\.util|kernel\.store)[.:]|kernel\.capture\.relay:run_relayed"
    r"|socket:\w*socketpair|asyncio\.\w+:_write_to_self"
)
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))

# True inside a request or a process start that was let out, which may then look up and connect.
_let_out: ContextVar[bool] = ContextVar("kernel_let_out", default=False)
# The threads that are working for a live tool.
_free_threads = WeakSet[threading.Thread]()


class Fence:
    """What a rerun lets out: the hosts and programs in `allow`, and all that a live tool does."""

    def __init__(self, player: Player, allow: str | Iterable[str]) -> None:
        given = list(allow) if isinstance(allow, Iterable) and type(allow) is not str else [allow]
        if not all(isinstance(name, str) and name for name in given):
            raise InvalidInput(
                'allow is a list of hosts and programs, such as ["localhost", "git"].'
            )
        self.player, self._allowed = player, [_spelled(name) for name in given]
        # The names by which each address was looked up, and the jobs that pools have yet to end.
        self.names: dict[str, set[str]] = {}
        self.jobs: set[Future[Any]] = set()
        claimed = {call.made.name for call in player.recording.calls if call.claimed}
        self._unguarded = {*player.live_tools} - claimed

    def is_open(self) -> bool:
        """Whether the running code has been let out, or is part of a live tool."""
        if _let_out.get() or threading.current_thread() in _free_threads:
            return True
        # A live tool with no mark and no guard can only be found by its name on the stack.
        unseen = self._unguarded - tool_names
        return self.player.is_inside_live_tool() or any(
            frame.f_code.co_name in unseen and not frame.f_code.co_filename.startswith(_LIBRARIES)
            for frame in (_frames() if unseen else ())
        )

    def allows_host(self, host: str, port: object) -> bool:
        """With no `port`, whether any port of the host is allowed."""
        names = {host := host.lower(), *self.names.get(host, ())}
        names |= _LOOPBACK if names & _LOOPBACK else set()
        allowed = self._allowed if port else [re.sub(r":\d+$", "", a) for a in self._allowed]
        return _any_match([*names, *(f"{name}:{port}" for name in names)], allowed)

    def check_host(self, tried: str, host: str, port: object) -> None:
        if not self.allows_host(host, port):
            self._refuse(tried, min(self.names.get(host, [host])))

    def check_address(self, address: Any) -> None:
        if isinstance(address, tuple) and isinstance(address[0], str):
            self.check_host(f"a connection to {address[0]}:{address[1]}", *address[:2])
        elif address:  # The two ends of a socket pair have no names.
            path = os.fsdecode(address) if isinstance(address, bytes) else str(address)
            self.check_host(f"a connection to {path}", path, None)

    def check_program(self, program: Any, tried: str = "") -> None:
        path = os.fsdecode(program)
        name = re.sub(r"(?i)\.(?:exe|cmd|bat)$", "", PureWindowsPath(path).name)
        if not _any_match([path.lower(), name.lower()], self._allowed):
            self._refuse(f"the program {tried or path}", name)

    def _refuse(self, tried: str, name: str) -> None:
        callers = (f"{f.f_globals.get('__name__')}:{f.f_code.co_name}" for f in _frames())
        if self.is_open() or any(map(_HARMLESS.match, callers)):
            return
        how = f"Do that in a tool, or pass allow=[{name!r}] or --allow {name}"
        player, saying = self.player, f"the agent reached outside. {how}"
        with player.lock:
            player.differs(player.due, "outside", diff("", mask(tried)), stop=True, saying=saying)


@contextmanager
def in_charge(fence: Fence) -> Iterator[None]:
    """Give a rerun every thread. Threads and tasks that began inside stay with it afterwards."""
    player, tasks, hooks = fence.player, pending_tasks(), ExitStack()
    hooks.enter_context(hook.held(player))
    hooks.enter_context(_patches.held(player, fence))
    outer = rerun_in_context.get()
    rerun_in_context.set(player)
    reruns_in_process.append(player)
    try:
        yield
    finally:
        rerun_in_context.set(outer)
        reruns_in_process.remove(player)

        def is_outlived() -> bool:
            owners = map(rerun_of_thread.get, threading.enumerate())
            return bool(fence.jobs) or player in owners or not pending_tasks() <= tasks

        def unhook() -> None:
            while is_outlived():
                time.sleep(_POLL_SECONDS)
            hooks.close()

        threading.Thread(target=unhook, daemon=True).start() if is_outlived() else unhook()


def _install() -> None:
    _add_audit_hook()
    _around(threading.Thread, "start", _start_thread)
    _around(ThreadPoolExecutor, "submit", _submit)
    _around(BaseProcess, "start", _start_process)
    _around(socket, "getaddrinfo", _look_up)
    # No audit event tells of a write to a connection that was open before the rerun.
    for name in ("send", "sendall", "sendfile"):
        _around(socket.socket, name, _write)
    for name in ("send", "write"):
        _around(ssl.SSLSocket, name, _write)
    # Nor of anything that the event loop of Windows does with a socket.
    _around(proactor_events.BaseProactorEventLoop, "sock_connect", _connect_on_windows)
    _around(proactor_events._ProactorBaseWritePipeTransport, "write", _write)  # noqa: SLF001
    for client in http_modules():
        # It comes after the hook that answers model calls, and again for each redirect.
        _around(client.Client, "_send_single_request", partial(_send, client))
        _around(client.AsyncClient, "_send_single_request", partial(_asend, client))


_patches = Patches(_install)


def _around(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    """While a rerun is in charge, `wrapper` gets its fence, the original and the arguments."""

    def fenced(original: Any, /, *given: Any, **named: Any) -> Any:
        fence = _patches.holders.get(current_rerun())
        return wrapper(fence, original, *given, **named) if fence else original(*given, **named)

    _patches.around(owner, name, fenced)


@cache
def _add_audit_hook() -> None:
    """Once, since it cannot be taken away."""
    fences = _patches.holders

    def hook(event: str, given: tuple[Any, ...]) -> None:
        may_be_ours = fences and event.startswith(("socket.", "http.", "subprocess.", "os."))
        if may_be_ours and (fence := fences.get(current_rerun())):
            _audit(fence, event, given)

    sys.addaudithook(hook)


def _audit(fence: Fence, event: str, given: tuple[Any, ...]) -> None:
    match event:
        case "socket.connect" | "socket.sendto" | "socket.sendmsg":
            fence.check_address(given[1] or (_is_own() and _peer(given[0])))
        case "socket.getaddrinfo" | "socket.gethostbyname" if not _is_local(given[0]):
            fence.check_host(f"a connection to {_text(given[0])}", _text(given[0]), None)
        case "http.client.send":
            host, port, peer = given[0].host, given[0].port, _peer(given[0].sock)
            fence.check_host(f"a request to {host}:{port}", host, port)
            if isinstance(peer, tuple):
                fence.names.setdefault(peer[0], set()).add(host.lower())
        case "subprocess.Popen":
            # On Windows the arguments are one line, and the program is its first word.
            line = given[1] if isinstance(given[1], str) else " ".join(map(_text, given[1]))
            first = re.match(r'\s*(?:"([^"]*)"|(\S*))', line)
            fence.check_program(given[0] or (first and (first[1] or first[2])), line)
        case "os.system":
            fence.check_program("cmd" if os.name == "nt" else "sh", _text(given[0]))
        case "os.exec" | "os.posix_spawn" | "os.startfile":
            fence.check_program(given[0])
        case "os.spawn":
            fence.check_program(given[1])
        case "os.fork" | "os.forkpty":
            fence.check_program("python")


def _start_thread(fence: Fence, start: Any, thread: Any) -> None:
    """A thread belongs to the code that starts it. One of a pool belongs to each job in turn."""
    of_a_pool = getattr(thread, "_target", None) is pool_threads._worker  # noqa: SLF001
    if _is_own() and not of_a_pool:
        rerun_of_thread[thread] = fence.player
        if fence.is_open():
            _free_threads.add(thread)
    start(thread)


def _submit(fence: Fence, submit: Any, pool: object, job: Any, /, *given: Any, **named: Any) -> Any:
    def owned() -> Any:
        rerun_of_thread[thread := threading.current_thread()] = fence.player
        if is_open:
            _free_threads.add(thread)
        try:
            return job(*given, **named)
        finally:
            del rerun_of_thread[thread]
            _free_threads.discard(thread)

    # A request that was let out looks up its host in a pool, whichever thread sent it.
    if not (_is_own() or _let_out.get()):
        return submit(pool, job, *given, **named)
    is_open = fence.is_open()
    fence.jobs.add(future := submit(pool, owned))
    future.add_done_callback(fence.jobs.discard)
    return future


def _start_process(fence: Fence, start: Any, process: BaseProcess) -> None:
    fence.check_program("python")
    with _letting_out():
        start(process)


def _look_up(fence: Fence, look_up: Any, host: Any, *given: Any, **named: Any) -> Any:
    found = look_up(host, *given, **named)
    for *_, address in found if host else ():
        fence.names.setdefault(address[0], set()).add(_text(host).lower())
    return found


def _write(fence: Fence, write: Any, connection: Any, *given: Any, **named: Any) -> Any:
    if _is_own():
        fence.check_address(_peer(connection))
    return write(connection, *given, **named)


def _connect_on_windows(fence: Fence, connect: Any, loop: object, sock: object, to: object) -> Any:
    fence.check_address(to)
    return connect(loop, sock, to)


def _send(module: Any, fence: Fence, send: Any, client: object, request: Any) -> Any:
    if made := _judged(module, fence, request):
        return made
    with _letting_out():
        return send(client, request)


async def _asend(module: Any, fence: Fence, send: Any, client: object, request: Any) -> Any:
    if made := _judged(module, fence, request):
        return made
    with _letting_out():
        return await send(client, request)


def _judged(module: Any, fence: Fence, request: Any) -> Any:
    """A response to stand for a request of httpx, or None if it may be sent. Else it raises."""
    url, player = request.url, fence.player
    port = url.port or (443 if url.scheme == "https" else 80)
    if fence.allows_host(url.host, port) or fence.is_open():
        return None
    has_turned_live, counts = player.first and not player.stopped, _COUNTS_TOKENS.search(url.path)
    if has_turned_live and (counts or model_call_in(module, request)):
        return None
    if counts:
        return module.Response(200, json=player.token_count(), request=request)
    fence.check_host(f"{request.method} {url.scheme}://{url.host}{url.path}", url.host, port)
    return None


@contextmanager
def _letting_out() -> Iterator[None]:
    token = _let_out.set(True)
    try:
        yield
    finally:
        _let_out.reset(token)


def _is_own() -> bool:
    """Whether this code began in a rerun. A server or a debugger beside it keeps its sockets."""
    return bool(rerun_in_context.get()) or threading.current_thread() in rerun_of_thread


def _frames() -> Iterator[FrameType]:
    return (frame for frame, _ in traceback.walk_stack(sys._getframe()))  # noqa: SLF001


def _peer(connection: Any) -> Any:
    """The address at the other end of a socket or a transport, if it has one."""
    with suppress(OSError, AttributeError):
        is_socket = isinstance(connection, socket.socket)
        return connection.getpeername() if is_socket else connection.get_extra_info("peername")
    return None


def _is_local(host: Any) -> bool:
    """Whether looking it up asks no name server."""
    with suppress(ValueError):
        return bool(not host or ipaddress.ip_address(_text(host)))
    return _text(host) in (*_LOOPBACK, socket.gethostname())


def _text(word: Any) -> str:
    return os.fsdecode(word) if isinstance(word, bytes | os.PathLike) else str(word)


def _spelled(allowed: str) -> str:
    """Of a URL only the host and port count, and of a program not its `.exe`."""
    url = re.match(r"\w+://([^/]+)", allowed)
    return (url[1] if url else allowed).lower().removesuffix(".exe")


def _any_match(names: Iterable[str], patterns: Collection[str]) -> bool:
    return any(fnmatchcase(name, pattern) for name in names for pattern in patterns)
