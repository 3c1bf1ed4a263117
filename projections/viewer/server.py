"""The web application, and the rules that keep the log's content on this machine."""

import secrets
from base64 import b64decode
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import datetime
from functools import partial
from importlib.resources import files
from pathlib import PurePath
from socket import socket
from typing import Any

from markupsafe import escape

from kernel.errors import InvalidInput, KernelError, NotFound, missing_extra
from kernel.inputs import in_zone, zone
from kernel.log import Log, journal_of, stream_of

try:
    import uvicorn
    from starlette.applications import Starlette
    from starlette.middleware import Middleware
    from starlette.middleware.base import BaseHTTPMiddleware
    from starlette.middleware.trustedhost import TrustedHostMiddleware
    from starlette.requests import Request
    from starlette.responses import HTMLResponse, PlainTextResponse, Response
    from starlette.routing import Route
except ImportError as error:
    raise missing_extra("view", "The viewer") from error

from ..reports.page import environment
from . import listings, session_page, steps
from .links import Asked

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self' data:; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}
_NO_TOKEN = (
    "This link lacks the viewer's token, or has an old one. Open the URL that `kernel view` "
    "printed, or copy its token=... into this link."
)
# Each gives what its template needs.
_PAGES: dict[str, tuple[str, Callable[[Asked], dict[str, Any]]]] = {
    "/": ("sessions", listings.session_list),
    "/runs": ("runs", listings.run_list),
    "/failures": ("failures", listings.failure_list),
    "/compare": ("compare", listings.comparison),
    "/usage": ("usage", listings.usage_table),
    "/session": ("session", session_page.conversation),
    "/saw": ("session", session_page.with_request),
    "/event": ("event", session_page.whole_event),
}
_FILES = {
    "/page.css": ("reports/page.css", "text/css"),
    "/viewer.css": ("viewer/viewer.css", "text/css"),
    "/viewer.js": ("viewer/viewer.js", "text/javascript"),
}


def serve(log: Log, token: str, listener: socket, log_option: str | None) -> None:
    """Until interrupted. `log_option` is the `--log` that the commands on a page need."""
    # No access log: every address holds the token.
    config = uvicorn.Config(
        _application(log, token, log_option), log_level="warning", access_log=False, ws="none"
    )
    with suppress(KeyboardInterrupt):
        uvicorn.Server(config).run([listener])


def _application(log: Log, token: str, log_option: str | None) -> Starlette:
    templates, log_name = environment(), PurePath(journal_of(log).store.name).name
    templates.globals.update(token=escape(token), log_option=log_option, log_name=log_name)
    templates.filters.update(steps.FILTERS)

    async def guard(request: Request, go_on: Callable[[Request], Awaitable[Response]]) -> Response:
        given = request.query_params.get("token", "")
        allowed = secrets.compare_digest(given.encode(), token.encode())
        response = await go_on(request) if allowed else PlainTextResponse(_NO_TOKEN, 403)
        response.headers.update(_HEADERS)
        return response

    def answering(answer: Callable[[Asked], Response]) -> Callable[[Request], Response]:
        def endpoint(request: Request) -> Response:
            asked = Asked(log, request.url.path, request.query_params)
            try:
                return answer(asked)
            except KernelError as error:
                wrong = 400 if isinstance(error, InvalidInput) else 503
                status = 404 if isinstance(error, NotFound) else wrong
                return render("error", asked, {"error": str(error)}, status)

        return endpoint

    def render(name: str, asked: Asked, content: dict[str, Any], status: int = 200) -> Response:
        template = templates.get_template(f"viewer/{name}.html")
        return HTMLResponse(template.render(content, asked=asked, link=asked.link), status)

    def page(asked: Asked) -> Response:
        name, content = _PAGES[asked.path]
        # An open conversation asks every second, and says which event it has `seen`.
        if (seen := asked.number("seen")) and seen == stream_of(asked.session()).now().seq:
            return Response(status_code=204)
        local: Callable[[datetime], datetime] = partial(in_zone, tz=zone(asked.text("tz")))
        return render(name, asked, {"local": local, **content(asked)})

    routes = {**dict.fromkeys(_PAGES, page), **dict.fromkeys(_FILES, _file), "/picture": _picture}
    hosts = ["127.0.0.1", "localhost"]
    return Starlette(
        routes=[Route(path, answering(answer)) for path, answer in routes.items()],
        middleware=[
            Middleware(TrustedHostMiddleware, allowed_hosts=hosts, www_redirect=False),
            Middleware(BaseHTTPMiddleware, dispatch=guard),
        ],
    )


def _file(asked: Asked) -> Response:
    name, kind = _FILES[asked.path]
    return Response((files("projections") / name).read_bytes(), media_type=kind)


def _picture(asked: Asked) -> Response:
    event, at = session_page.record_of(asked).event, asked.number("n") or 1
    for item in getattr(getattr(event, "event", event), "media", ())[at - 1 : at]:
        if steps.is_picture(item):
            with suppress(ValueError):
                return Response(b64decode(item.data), media_type=item.mime)
    raise NotFound("That event holds no such picture.")
