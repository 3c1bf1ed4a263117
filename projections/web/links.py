"""The addresses of the viewer's pages: writing one, and reading what one asks for."""

from functools import cached_property
from hashlib import sha256
from typing import TYPE_CHECKING
from urllib.parse import urlencode

from markupsafe import Markup, escape

from kernel.errors import InvalidInput, NotFound
from kernel.inputs import check_name
from kernel.journal import Stream
from kernel.log import Log, Session, journal_of
from kernel.redaction import mask

from ..reports.filters import Filters, pairs, scores_in
from ..reports.scope import ReportScope, user_meant
from ..unattended.status import Status, status

if TYPE_CHECKING:
    from starlette.datastructures import QueryParams

_FILTERS = ("since", "until", "user", "tag", "score", "tz")
_ROWS = 50
_HASHED = "masked:"
# What an open page adds when it asks for itself again. No link carries these on.
_OF_ONE_REQUEST = ("token", "seen", "follow", "first", "last")


def address(path: str, token: str, /, **values: object) -> str:
    """Empty values are left out, and a list repeats its name. The page opens at its `event`."""
    query = [
        (name, _public(str(each)) if name == "id" else mask(str(each)))
        for name, value in values.items()
        for each in (value if isinstance(value, list) else [value])
        if each not in (None, "")
    ]
    place = f"#e{values['event']}" if values.get("event") else ""
    return f"{path}?{urlencode([*query, ('token', token)], errors='replace')}{place}"


def key(*values: object) -> str:
    """Stands for stored values in an address or an element's id, and gives none of them away."""
    return sha256(ascii(values).encode()).hexdigest()[:16]


def as_query(filters: Filters) -> dict[str, object]:
    given: dict[str, object] = dict(filters)
    for name, named in (("tag", filters.get("tags")), ("score", filters.get("scores"))):
        given[name] = [f"{key}={value}" for key, value in (named or {}).items()]
    return {name: given.get(name) for name in _FILTERS}


class Asked:
    """What one HTTP request asks for. Its links carry the token and the filters on."""

    def __init__(self, log: Log, path: str, query: "QueryParams") -> None:
        self.log, self.journal, self.path, self.query = log, journal_of(log), path, query
        self.kept = {name: self.texts(name) for name in _FILTERS}

    def text(self, name: str) -> str | None:
        return next(reversed(self.texts(name)), None)

    def trimmed(self, name: str) -> str | None:
        return self.query.get(name, "").strip() or None

    def texts(self, name: str) -> list[str]:
        return [text for text in self.query.getlist(name) if text.strip()]

    def number(self, name: str) -> int | None:
        text = self.text(name)
        if text and not (text.isdecimal() and len(text) < 18 and int(text)):
            raise InvalidInput(f"{name} must be a whole number from 1 up, not {text!r}.")
        return int(text) if text else None

    @cached_property
    def status(self) -> Status:
        return status(self.log)

    @cached_property
    def filters(self) -> Filters:
        user = self.text("user")
        return Filters(
            since=self.trimmed("since"),
            until=self.trimmed("until"),
            user=user and user_meant(self.log, user),
            tags=pairs(self.texts("tag")),
            scores=scores_in(pairs(self.texts("score"))),
            tz=self.trimmed("tz"),
        )

    @cached_property
    def scope(self) -> ReportScope:
        return ReportScope.of(self.log, **self.filters)

    @property
    def limit(self) -> int:
        return self.number("limit") or _ROWS

    @cached_property
    def session(self) -> Session:
        id, store = self.query.get("id", ""), self.journal.store
        check_name("session id", id)
        if id.startswith(_HASHED):
            id = next((head.id for head in store.sessions() if _public(head.id) == id), id)
        if store.head(id) is None:
            raise NotFound(f'There is no session "{id}". Look for it under Sessions.')
        return Session(self.log, Stream(self.journal, id))

    def link(self, path: str, /, **values: object) -> Markup:
        # As markup, since the page would otherwise mask its own token.
        return escape(address(path, self.query["token"], **self.kept | values))

    def again(self, **values: object) -> Markup:
        """This page, with some values changed."""
        own = {name: self.texts(name) for name in self.query if name not in _OF_ONE_REQUEST}
        return escape(address(self.path, self.query["token"], **own | values))


def _public(id: str) -> str:
    """A session whose id holds a secret goes by the hash of that id."""
    return id if mask(id) == id else _HASHED + sha256(id.encode()).hexdigest()[:24]
