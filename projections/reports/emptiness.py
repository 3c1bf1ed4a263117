"""Why a report has nothing in it, so that a mistyped filter does not pass for good news."""

from collections.abc import Iterable
from difflib import get_close_matches

from msgspec.structs import replace
from sqlalchemy import Table, select

from kernel.inputs import RESERVED
from kernel.log import Log, journal_of
from kernel.redaction.masking import mask

from ..stored import escape, unescape
from . import tables
from .compare import tag_counts
from .runs import shown
from .scope import ReportScope

_NAMED = 8


def user_meant(log: Log, typed: str) -> str:
    """Without the spaces that pasting adds, unless they are part of a user's name."""
    trimmed = typed.strip()
    is_exact = trimmed == typed or journal_of(log).store.sessions(escape(typed))
    return trimmed if trimmed and not is_exact else typed


def unknown_filter(scope: ReportScope) -> str | None:
    """Says which user, tag or score is nowhere in the log, and what there is instead."""
    log = ReportScope(scope.journal)
    if scope.user is not None and not _has(replace(log, user=scope.user), tables.sessions):
        users = select(tables.sessions.c.user_id).distinct()
        known = log.answer(lambda held: [user for user in held.scalars(users) if user])
        return f'No session belongs to "{mask(scope.user)}". {_instead("users", known, scope.user)}'
    for line in scope.tags:
        if not _has(replace(log, tags=(line,)), tables.runs):
            ((name, value),), (_, tags) = tables.tags_in(line).items(), tag_counts(log)
            if name not in tags:
                return f'No run has a tag "{name}". {_instead("tags", tags, name)}'
            values = {shown(name, each) for each in tags[name]}
            others = _instead(f"values of {name}", values, value)
            return f"No run has the tag {name}={shown(name, value)}. {others}"
    # That no run has a score's value, such as thumbs=-1, is an answer and no mistake.
    names = select(tables.scores.c.name).distinct()
    for name, _ in scope.scores:
        known = log.answer(lambda held: [*map(unescape, held.scalars(names))])
        if name not in known:
            return f'No run has a score "{name}". {_instead("scores", known, name)}'
    return None


def why_empty(scope: ReportScope) -> str | None:
    """None unless the log or the filters leave a report nothing to count."""
    if scope.journal.store.latest_session(RESERVED) is None:
        return (
            "The log has no sessions yet. Record an agent with `kernel capture agent.py`, "
            "or bring in its history with `kernel import FILE`."
        )
    counted = tables.runs, tables.replies, tables.calls, tables.failures
    if scope.is_everything or any(_has(scope, table) for table in counted):
        return None
    return unknown_filter(scope) or "No run matches these filters. Try a longer period, or fewer."


def _has(scope: ReportScope, table: Table) -> bool:
    first = select(table.c.session).where(*scope.covers(table)).limit(1)
    return scope.answer(lambda held: held.scalar(first)) is not None


def _instead(what: str, known: Iterable[str], typed: str) -> str:
    if not (names := sorted(known)):
        return f"The log has no {what}."
    if len(names) <= _NAMED:
        return f"The {what} are: {mask(', '.join(names))}."
    near = get_close_matches(typed, names, _NAMED) or names[:_NAMED]
    return f"The {len(names):,} {what} include: {mask(', '.join(near))}."
