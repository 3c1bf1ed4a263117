"""The relay: a loopback server that makes another program's model calls from this process.

It reads no request itself. It sends each through httpx2, where the hook of the capture or the
rerun around it sees the call like any other. A `Command` is a program that we start behind it.
"""

import hmac
import os
import re
import secrets
import shutil
import signal
import socket
import stat
import subprocess
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import Context
from functools import lru_cache
from tempfile import TemporaryFile
from typing import IO, NamedTuple, Self
from urllib.parse import unquote_to_bytes

from ..errors import InvalidInput, KernelError, NotFound, WrongUser, missing_extra
from ..inputs import check_name, check_session_id
from ..redaction.masking import mask
from .http import NAMES

try:
    import anyio
    import httpx2
    import uvicorn
    from starlette.requests import ClientDisconnect, Request
    from starlette.responses import JSONResponse
    from starlette.types import Receive, Scope, Send
except ImportError as error:
    raise missing_extra("view", "The relay") from error


class Provider(NamedTuple):
    """Where its SDKs send requests, unless one of the `variables` says otherwise."""

    default: str
    variables: tuple[str, ...]


PROVIDERS = {
    "openai": Provider("https://api.openai.com/v1", ("OPENAI_BASE_URL", "OPENAI_API_BASE")),
    "anthropic": Provider("https://api.anthropic.com", ("ANTHROPIC_BASE_URL",)),
    "gemini": Provider("https://generativelanguage.googleapis.com", ("GOOGLE_GEMINI_BASE_URL",)),
    "ollama": Provider("http://127.0.0.1:11434", ("OLLAMA_HOST",)),
}
MOST_BYTES = 64 * 2**20

_ADDRESS = re.compile(rb"/([^/]*)/([a-z]+)((?:/(?:session|user)=[^/]*)*)(/.*|)")
_OWN_HOSTS = ("127.0.0.1", "localhost")
# These describe one connection, not the message, so they are never passed on.
_HOP_BY_HOP = {b"connection", b"keep-alive", b"te", b"trailer", b"transfer-encoding", b"upgrade"}
_FOR_THE_RELAY = {b"host", b"expect", b"proxy-authorization", b"proxy-connection"}
_FOR_THE_RELAY |= {b"x-kernel-session", b"x-kernel-user"}
# What OpenAI and Anthropic call an error of each status, and what Gemini does.
_INVALID = ("invalid_request_error", "INVALID_ARGUMENT")
_ERRORS = {
    403: ("permission_error", "PERMISSION_DENIED"),
    404: ("not_found_error", "NOT_FOUND"),
    413: ("request_too_large", "INVALID_ARGUMENT"),
    502: ("api_error", "UNAVAILABLE"),
}
# Longer than clients keep a connection, so that none sends a request as we close it.
_SECONDS_IDLE = 620
_SECONDS_TO_CONNECT, _SECONDS_TO_FINISH = 10, 10

Upstreams = dict[str, httpx2.URL]
_Headers = list[tuple[bytes, bytes]]


def upstreams() -> Upstreams:
    """Where the environment sends each provider's requests."""
    return {name: _upstream(name, provider) for name, provider in PROVIDERS.items()}


def _upstream(name: str, provider: Provider) -> httpx2.URL:
    given = {key: text for key in provider.variables if (text := os.environ.get(key, "").strip())}
    texts = {text.rstrip("/") for text in given.values()} or {provider.default}
    if len(texts) > 1:
        # A wrong guess would send one host's API key to the other.
        raise InvalidInput(f"{' and '.join(given)} differ. Unset the one that is not used.")
    (text,) = texts
    with suppress(httpx2.InvalidURL):
        if name == "ollama" and "://" not in text:  # It may be a host, a port, or both.
            url = httpx2.URL(f"http://{'127.0.0.1' * text.startswith(':')}{text}")
            return url if re.search(r":\d+(?:/|$)", text) else url.copy_with(port=11434)
        if (url := httpx2.URL(text)).scheme in ("http", "https") and url.host:
            return url
    raise InvalidInput(f"{min(given)} is not a URL. Give one such as {provider.default}.")


class _Refused(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Relay:
    """Serves on a thread while it is entered. `urls` has each provider's base URL.

    Enter it inside a capture of every thread, or inside a rerun.
    """

    def __init__(self, upstreams: Upstreams, port: int = 0, token: str | None = None) -> None:
        token = token or secrets.token_hex(16)
        for name, url in upstreams.items():
            if url.host in _OWN_HOSTS and url.port == port:
                raise InvalidInput(
                    f"{' or '.join(PROVIDERS[name].variables)} points at the relay itself. "
                    "Unset it for this command, or set it to the provider's URL."
                )
        self._upstreams, self._token = upstreams, token.encode()
        self._client = httpx2.AsyncClient(
            # The program has its own time limits, and hangs up when they pass.
            timeout=httpx2.Timeout(None, connect=_SECONDS_TO_CONNECT),
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=20),
        )
        self._readable = {"identity", *self._client.headers["accept-encoding"].split(", ")}
        try:
            self._listener = socket.create_server(("127.0.0.1", port), backlog=2048)
        except OSError as error:
            raise InvalidInput(
                f"Port {port} cannot be used: {error.strerror}. Choose another with --port."
            ) from None
        # Otherwise a piece of a stream may wait 40 ms for the one before it to be acknowledged.
        self._listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        base = f"http://127.0.0.1:{self._listener.getsockname()[1]}/{token}"
        self.urls = {name: f"{base}/{name}" for name in upstreams}
        config = uvicorn.Config(
            self._serve,
            interface="asgi3",
            lifespan="off",
            ws="none",
            proxy_headers=False,
            server_header=False,
            date_header=False,
            # Every address holds the token, and the terminal is the program's.
            log_config=None,
            log_level="critical",
            access_log=False,
            timeout_keep_alive=_SECONDS_IDLE,
            timeout_graceful_shutdown=_SECONDS_TO_FINISH,
        )
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=anyio.run, args=[self._run], daemon=True)

    @property
    def variables(self) -> dict[str, str]:
        """The environment variables that send a program's SDKs here."""
        return {key: url for name, url in self.urls.items() for key in PROVIDERS[name].variables}

    def __enter__(self) -> Self:
        # In a context of its own, since a rerun refuses the sockets of a thread that it began.
        Context().run(self._thread.start)
        return self

    def __exit__(self, *_: object) -> None:
        self._server.should_exit = True
        self._thread.join()

    async def _run(self) -> None:
        with self._listener:
            async with self._client:
                await self._server.serve([self._listener])

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, address = Request(scope, receive), _ADDRESS.fullmatch(scope["raw_path"])
        try:
            outgoing = await self._outgoing(request, self._admitted(request, address))
        except ClientDisconnect:
            return
        except _Refused as refused:
            await _error(address, refused)(scope, receive, send)
            return

        async def until_it_hangs_up() -> None:
            await receive()
            tasks.cancel_scope.cancel()

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(until_it_hangs_up)
            try:
                response = await self._client.send(outgoing, stream=True)
            except (KernelError, httpx2.RequestError) as error:
                await _error(address, _as_refusal(error, outgoing.url))(scope, receive, send)
            else:
                await _pass_on(response, send)
            tasks.cancel_scope.cancel()

    def _admitted(self, request: Request, address: re.Match[bytes] | None) -> re.Match[bytes]:
        headers = request.headers
        if headers.get("host", "").partition(":")[0].lower() not in _OWN_HOSTS:
            raise _Refused(403, "The relay answers only as 127.0.0.1 or localhost.")
        if "origin" in headers or headers.get("sec-fetch-site", "none") != "none":
            raise _Refused(403, "The relay takes no request from a web page.")
        if not (address and hmac.compare_digest(address[1], self._token)):
            raise _Refused(403, "This is not a base URL of the relay. Use one that it printed.")
        if address[2].decode() not in self._upstreams:
            raise _Refused(404, f"The relay has only these providers: {', '.join(self.urls)}.")
        if b".." in re.split(rb"[/\\]", unquote_to_bytes(address[4])):
            raise _Refused(400, "A path cannot lead out of the provider's base URL.")
        if headers.get("upgrade", "").lower() == "websocket":
            raise _Refused(426, "The relay carries no WebSocket. Use HTTP.")
        return address

    async def _outgoing(self, request: Request, address: re.Match[bytes]) -> httpx2.Request:
        provider, names = address[2].decode(), _names(request, address[3])
        url = _below(self._upstreams[provider], provider, address[4], request.scope["query_string"])
        headers = [
            (name, self._narrowed(value) if name == b"accept-encoding" else value)
            for name, value in _end_to_end(request.headers.raw)
            if name not in _FOR_THE_RELAY
        ]
        return httpx2.Request(
            request.method,
            url,
            headers=headers,
            content=await _body(request),
            extensions={NAMES: names, "timeout": self._client.timeout.as_dict()},
        )

    def _narrowed(self, accepted: bytes) -> bytes:
        """Without the compressions, such as Brotli, in which a reply could not be recorded."""
        offers = accepted.decode("latin-1").split(",")
        kept = [one for one in offers if one.partition(";")[0].strip().lower() in self._readable]
        return ",".join(kept).strip().encode("latin-1") or b"identity"


@lru_cache(256)
def _below(base: httpx2.URL, provider: str, path: bytes, query: bytes) -> httpx2.URL:
    """Only the path and the query come from a request, so none can choose the host."""
    prefix = base.raw_path.partition(b"?")[0].rstrip(b"/")
    if provider == "anthropic" and not prefix and path.startswith(b"/messages"):
        prefix = b"/v1"  # Vercel's AI SDK takes ANTHROPIC_BASE_URL to end in the version.
    query = b"&".join(filter(None, (base.query, query)))
    try:
        return base.copy_with(raw_path=(prefix + path or b"/") + (query and b"?" + query))
    except (httpx2.InvalidURL, UnicodeError):
        raise _Refused(400, "The path is not valid in a URL.") from None


def _names(request: Request, in_url: bytes) -> tuple[str | None, str | None]:
    """The session and the user. Many clients can send a header in ASCII only, so % is decoded."""
    given = {b"x-kernel-" + key: name for key, name in re.findall(rb"/(\w+)=([^/]*)", in_url)}
    given |= dict(request.headers.raw)
    try:
        session, user = (
            unquote_to_bytes(given[key]).decode() if key in given else None
            for key in (b"x-kernel-session", b"x-kernel-user")
        )
        if session is not None:
            check_session_id(session)
        if user is not None:
            check_name("user", user)
    except UnicodeError:
        raise _Refused(400, "A session or a user is named in percent-encoded UTF-8.") from None
    except KernelError as error:
        raise _Refused(400, str(error)) from None
    return session, user


async def _body(request: Request) -> bytes:
    too_large = _Refused(413, f"The relay takes a body of up to {MOST_BYTES // 2**20} MiB.")
    if int(request.headers.get("content-length", 0)) > MOST_BYTES:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MOST_BYTES:
            raise too_large
    return bytes(body)


def _end_to_end(headers: Iterable[tuple[bytes, bytes]]) -> _Headers:
    return [(name, value) for name, value in headers if name.lower() not in _HOP_BY_HOP]


def _as_refusal(error: Exception, url: httpx2.URL) -> _Refused:
    if isinstance(error, KernelError):
        # The session is another's, a limit was reached, or a rerun diverged. No SDK retries these.
        return _Refused(403 if isinstance(error, WrongUser) else 400, mask(str(error)))
    cause = mask(f"{type(error).__name__}: {error}".rstrip(": "))
    return _Refused(502, f"The relay got no answer from {url.host} ({cause}).")


async def _pass_on(response: httpx2.Response, send: Send) -> None:
    """Piece by piece, but for the end, which waits until the reply is stored."""
    head = {"status": response.status_code, "headers": _end_to_end(response.headers.raw)}
    left, last = int(response.headers.get("content-length", -1)), b""
    try:
        await send({"type": "http.response.start", **head})
        # The stream itself, as the bytes came. A rerun's response would count as already read.
        async for chunk in response.stream:  # type: ignore[union-attr]
            if left := left - len(chunk):
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
            else:
                last += chunk
    except httpx2.RequestError:
        return  # The server now drops the connection, so the program sees the break too.
    finally:
        with anyio.CancelScope(shield=True):
            await response.aclose()
    await send({"type": "http.response.body", "body": last})


def _error(address: re.Match[bytes] | None, refused: _Refused) -> JSONResponse:
    """In the provider's own shape, so that its SDK shows the message."""
    status, message = refused.status, str(refused)
    kind, google_kind = _ERRORS.get(status, _INVALID)
    shapes: dict[str, object] = {
        "openai": {"error": {"message": message, "type": kind, "param": None, "code": None}},
        "anthropic": {"type": "error", "error": {"type": kind, "message": message}},
        "gemini": {"error": {"code": status, "message": message, "status": google_kind}},
        "ollama": {"error": message},
    }
    provider = address[2].decode() if address else "openai"
    return JSONResponse(shapes.get(provider, shapes["openai"]), status)


# The keyboard sends the first three to every process in the foreground. A system has some of these.
_TYPED = ("SIGINT", "SIGQUIT", "SIGBREAK")
_SIGNALS = (*_TYPED, "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")


class Command:
    """Making one checks that it can be run. `command` tells it from other programs.

    It was `interrupted` if a signal has told it to stop.
    """

    def __init__(self, words: Sequence[str]) -> None:
        # Windows finds `npx.cmd` only by its whole name.
        if not (program := shutil.which(words[0])):
            raise NotFound(f"{words[0]} is not a program that can be run. Check its name and PATH.")
        self._words, self._upstreams = [program, *words[1:]], upstreams()
        self.command, self.interrupted = [os.getcwd(), *words], False

    def run_relayed(self, stdin: IO[bytes] | None = None, stdout: int | None = None) -> int:
        """Inside a capture or a rerun. Gives its exit code, or minus the signal that ended it."""
        with Relay(self._upstreams) as relay:
            environment = os.environ | relay.variables | _past_any_proxy()
            # It inherits what we inherited. The files that Python opens are never passed on.
            child = subprocess.Popen(
                self._words, stdin=stdin, stdout=stdout, env=environment, close_fds=False
            )

            def pass_on(number: int) -> None:
                name = signal.Signals(number).name
                self.interrupted |= not name.startswith("SIGUSR")
                if not (name in _TYPED and _shares_the_keyboard()):
                    child.send_signal(number)

            with handling(_SIGNALS, pass_on):
                return child.wait()

    def rerun(self, typed: bytes) -> None:
        """It reads what is piped to us or, from a terminal or the null device, what is `typed`."""
        # A server ends only when it is told to. That rerun is judged, and no other begins.
        if self.interrupted:
            raise KeyboardInterrupt
        with TemporaryFile() as file:
            file.write(typed)
            file.seek(0)
            code = self.run_relayed(file if stat.S_ISCHR(os.fstat(0).st_mode) else None, stdout=2)
        if code and not self.interrupted:
            raise SystemExit(code)


@contextmanager
def handling(names: Sequence[str], handler: Callable[[int], object]) -> Iterator[None]:
    """Give `handler` these signals, but for any that is ignored, as under `nohup`."""
    with ExitStack() as restoring:
        for number in (getattr(signal, name) for name in names if hasattr(signal, name)):
            if signal.getsignal(number) is not signal.SIG_IGN:
                before = signal.signal(number, lambda got, _: handler(got))
                restoring.callback(signal.signal, number, before)
        yield


def _shares_the_keyboard() -> bool:
    """If so, the child has had Ctrl+C already, and many programs take a second as "quit now"."""
    if os.name == "nt":
        return True
    with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


def _past_any_proxy() -> dict[str, str]:
    """A company's proxy cannot reach this machine's loopback, and must not see the token."""
    given = {name.lower(): value for name, value in os.environ.items() if value}
    exempt = given.get("no_proxy", "")
    if exempt == "*" or not given.keys() & {"http_proxy", "https_proxy", "all_proxy"}:
        return {}
    names = ["NO_PROXY"] if os.name == "nt" else ["NO_PROXY", "no_proxy"]
    return dict.fromkeys(names, f"{exempt},127.0.0.1".lstrip(","))
