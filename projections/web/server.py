"""The viewer's server, the rules that keep the log on this machine, and what `--write` allows."""

import secrets
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import partial
from hashlib import sha256
from importlib.resources import files
from pathlib import PurePath
from socket import socket
from typing import Any

from markupsafe import escape
from msgspec.structs import astuple

from kernel import Conflict, InvalidInput, KernelError, LimitExceeded, NotFound
from kernel.errors import missing_extra
from kernel.events import PendingCall
from kernel.inputs import in_zone, zone
from kernel.log import Log, journal_of
from kernel.redaction import mask

try:
    import uvicorn
    from starlette.applications import Starlette
    from starlette.concurrency import run_in_threadpool
    from starlette.datastructures import QueryParams
    from starlette.middleware import Middleware
    from starlette.middleware.base import BaseHTTPMiddleware
    from starlette.middleware.trustedhost import TrustedHostMiddleware
    from starlette.requests import Request
    from starlette.responses import HTMLResponse, PlainTextResponse, RedirectResponse, Response
    from starlette.routing import Route
except ImportError as error:
    raise missing_extra("view", "The viewer") from error

from ..reports.filters import score_value
from . import pages, session
from .layout import environment, minute
from .links import Asked, key

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self' data:; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    # With no-referrer, a browser would not name the origin of our own forms either.
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_NO_TOKEN = (
    "This link lacks the viewer's token, or has an old one. Open the URL that `kernel view` "
    "printed, or copy its token=... into this link."
)
_NO_OUTCOME = "Write what the call returned, or how it failed. The model is told that."
# For each path, its template and the function that gives what that needs.
_PAGES: dict[str, tuple[str, Callable[[Asked], dict[str, Any]]]] = {
    "/status": ("status", pages.status_lists),
    "/sessions": ("sessions", pages.session_list),
    "/runs": ("runs", pages.run_list),
    "/failures": ("failures", pages.failure_list),
    "/compare": ("compare", pages.comparison),
    "/usage": ("usage", pages.usage_table),
    "/session": ("session", session.conversation),
    "/saw": ("session", session.with_request),
    "/event": ("event", session.whole_event),
}
_FILES = ("/picture", "/style.css", "/viewer.js", "/idiomorph.min.js")
_STATUSES = {InvalidInput: 400, LimitExceeded: 400, NotFound: 404, Conflict: 409}
# A worker's death and the passing of time append nothing, so a page is drawn this often anyway.
_SECONDS_FRESH = 5


def ticket_for(token: str) -> str:
    """Stands for the token once, where others can read it: in a browser's command line."""
    return sha256(f"ticket {token}".encode()).hexdigest()[:32]


def serve(log: Log, token: str, listener: socket, log_option: str | None, write: bool) -> None:
    """Until interrupted. `log_option` is the `--log` that the commands on a page need."""
    app = application(log, token, log_option, write)
    # No access log: every address holds the token.
    config = uvicorn.Config(app, log_level="warning", access_log=False, ws="none")
    with suppress(KeyboardInterrupt):
        uvicorn.Server(config).run([listener])


def application(log: Log, token: str, log_option: str | None, write: bool) -> Starlette:
    templates, log_name = environment(), PurePath(journal_of(log).store.name).name
    templates.globals.update(token=escape(token), log_option=log_option, log_name=log_name)
    templates.globals.update(write=write, key=key, viewer=True)
    templates.filters.update(cause=pages.cause, marked=pages.marked, is_picture=session.is_picture)
    templates.filters.update(state=_state_of, minute=lambda at: f"{minute(at)} {at.tzname()}")
    tickets = [ticket_for(token)]

    async def guard(request: Request, go_on: Callable[[Request], Awaitable[Response]]) -> Response:
        given = request.query_params.get("token", "")
        response: Response
        if secrets.compare_digest(given.encode(), token.encode()):
            response = await go_on(request)
        elif tickets and secrets.compare_digest(given.encode(), tickets[0].encode()):
            tickets.clear()
            response = RedirectResponse(request.url.include_query_params(token=token), 303)
        else:
            response = PlainTextResponse(_NO_TOKEN, 403)
        response.headers.update(_HEADERS)
        return response

    def answering(answer: Callable[[Asked], Response]) -> Callable[[Request], Response]:
        def endpoint(request: Request) -> Response:
            asked = Asked(log, request.url.path, request.query_params)
            try:
                return answer(asked)
            except KernelError as error:
                return render("error", asked, {"error": str(error)}, _status_of(error))

        return endpoint

    def render(name: str, asked: Asked, content: dict[str, Any], code: int = 200) -> Response:
        template = templates.get_template(f"{name}.html")
        return HTMLResponse(template.render(content, asked=asked, link=asked.link), code)

    def page(asked: Asked) -> Response:
        # An open page asks every second, and says which state of the log it has `seen`.
        stamp = f"{asked.journal.store.last_position()}-{time.monotonic() // _SECONDS_FRESH:.0f}"
        if asked.text("seen") == stamp:
            return Response(status_code=204)
        if asked.path == "/":
            # Status knows no filters, so whoever gives one has come for something else.
            is_plain = set(asked.query) <= {"token", "tz"}
            has_news = is_plain and any(astuple(asked.status))
            asked.path = "/status" if has_news else "/sessions"
        name, content = _PAGES[asked.path]
        tz = zone(asked.trimmed("tz"))
        local = partial(in_zone, tz=tz)
        return render(name, asked, {"stamp": stamp, "local": local, "zone": tz, **content(asked)})

    async def act(request: Request) -> Response:
        if not write:
            return PlainTextResponse("This viewer only reads. Start it with --write.", 405)
        # Another site has no token. Should one leak, a browser still names the site that sends it.
        if request.headers.get("origin") != f"http://{request.headers['host']}":
            return PlainTextResponse("Only the viewer's own pages may change the log.", 403)
        asked = Asked(log, request.url.path, request.query_params)
        form = QueryParams(await request.body())
        try:
            return PlainTextResponse(await run_in_threadpool(_ACTIONS[asked.path], asked, form))
        except KernelError as error:
            return PlainTextResponse(mask(str(error)), _status_of(error))

    def file(asked: Asked) -> Response:
        if asked.path == "/picture":
            content, kind = session.picture(asked)
            return Response(content, media_type=kind)
        if asked.path == "/style.css":
            return Response(templates.get_template("style.css").render(), media_type="text/css")
        script = files(__package__) / "templates" / asked.path.removeprefix("/")
        return Response(script.read_bytes(), media_type="text/javascript")

    routes = dict.fromkeys(["/", *_PAGES], page) | dict.fromkeys(_FILES, file)
    hosts = ["127.0.0.1", "localhost"]
    return Starlette(
        routes=[
            *(Route(path, answering(answer)) for path, answer in routes.items()),
            *(Route(path, act, methods=["POST"]) for path in _ACTIONS),
        ],
        middleware=[
            Middleware(TrustedHostMiddleware, allowed_hosts=hosts, www_redirect=False),
            Middleware(BaseHTTPMiddleware, dispatch=guard),
        ],
    )


def _status_of(error: KernelError) -> int:
    return next((code for kind, code in _STATUSES.items() if isinstance(error, kind)), 503)


def _state_of(call: PendingCall) -> str:
    """What the person saw when deciding. It changes with every attempt."""
    return key(call.attempts, call.held, call.allowed, call.uncertain, call.running)


def _settle(asked: Asked, form: Mapping[str, str]) -> str:
    chat, seq = asked.session, asked.number("event") or 0
    # An Allow that was meant for a held call must not allow a second try of one that has run since.
    if not any(call.seq == seq and _state_of(call) == form.get("state") for call in chat.pending()):
        raise InvalidInput(f"Call {seq} has changed since it was shown. Look at it again.")
    # A form sends every line break as CR LF.
    way, text = form.get("way"), form.get("text", "").replace("\r\n", "\n").strip()
    if way == "allow":
        chat.settle(seq, allow=True)
        return f"Call {seq} is allowed. It runs when the agent next resumes."
    if way == "deny":
        chat.settle(seq, allow=False, error=text or None)
        return f"Call {seq} is denied."
    if way not in ("output", "error") or not text:
        raise InvalidInput(_NO_OUTCOME)
    if way == "output":
        chat.settle(seq, output=text)
    else:
        chat.settle(seq, error=text)
    return f"Call {seq} is answered."


def _rate(asked: Asked, form: Mapping[str, str]) -> str:
    name, value, comment = (form.get(field, "").strip() for field in ("name", "value", "comment"))
    run = asked.number("run")
    asked.session.score(name, score_value(value), run=run, comment=comment or None)
    return f"Run {run} is rated {name}={value}."


# Each action takes a form, and gives the sentence that confirms it.
_ACTIONS = {"/settle": _settle, "/rate": _rate}
