"""A session's parent and children."""

from collections.abc import Iterator

from ..events import Child, Parent, Record
from .journal import Journal
from .stream import Stream
from .view import View


def origin(view: View) -> Parent | None:
    """The link to a child session's parent. A fork of a child is no child itself."""
    first = view.keep("first", view.seq > 0, lambda: view.record(1))
    own = first and first.session == view.id
    return first.event if first and own and isinstance(first.event, Parent) else None


def ancestors(view: View) -> Iterator[tuple[Parent, View]]:
    """The session's parent, then that one's, and so on, each with the link that leads to it."""
    while link := origin(view):
        yield link, (view := View.of_present(view.journal, link.session))


def child_of(journal: Journal, link: Record) -> View | None:
    """The session that a `Child` names, unless an import gave its id to another conversation."""
    if not isinstance(link.event, Child):
        return None
    child = View.of_present(journal, link.event.session)
    return child if (parent := origin(child)) and parent.session == link.session else None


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
    for link in Stream(journal, session).read(topic="child"):
        if (shared or link.session == session) and (child := child_of(journal, link)):
            yield child.id


def descendants(journal: Journal, session: str, *, shared: bool = False) -> Iterator[str]:
    """A session's children, each before its own, to any depth."""
    waiting = list(children(journal, session, shared=shared))[::-1]
    while waiting:
        yield (child := waiting.pop())
        waiting += list(children(journal, child))[::-1]
