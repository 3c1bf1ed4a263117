"""A session's parent and children."""

from collections.abc import Iterator

from ..events import Child, Parent
from .journal import Journal
from .stream import Stream
from .view import View


def origin(view: View) -> Parent | None:
    """A fork of a child is no child: it shares the first event, and does not own it."""
    first = view.keep("first", view.seq > 0, lambda: view.record(1))
    own = first and first.session == view.id
    return first.event if first and own and isinstance(first.event, Parent) else None


def parent_of(stream: Stream) -> str | None:
    link = origin(stream.now())
    return link.session if link else None


def root_of(journal: Journal, session: str) -> str:
    """The conversation that a session is part of: itself, unless it is a child."""
    while parent := parent_of(Stream(journal, session)):
        session = parent
    return session


def children(journal: Journal, session: str, *, shared: bool = False) -> Iterator[str]:
    """A session's children. `shared` adds those of the past that it shares."""
    for record in Stream(journal, session).read(topic="child"):
        if not isinstance(link := record.event, Child) or not (shared or record.session == session):
            continue
        # An import may have given the id to another conversation.
        if parent_of(Stream(journal, link.session)) == record.session:
            yield link.session


def descendants(journal: Journal, session: str, *, shared: bool = False) -> Iterator[str]:
    """A session's children, each before its own, to any depth."""
    waiting = list(children(journal, session, shared=shared))[::-1]
    while waiting:
        yield (child := waiting.pop())
        waiting += list(children(journal, child))[::-1]
