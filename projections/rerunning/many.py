"""Rerunning many recordings, grouped by their first difference."""

import asyncio
import inspect
import re
from collections.abc import Callable, Collection, Iterable

from msgspec import Struct

from kernel.errors import Diverged
from kernel.events import Failure
from kernel.journal.family import root_of
from kernel.log import Log, Session, journal_of
from kernel.redaction.masking import mask
from kernel.runs.outcomes import describe_error

from .recording import Recording
from .rerun import Rerun

_WORD = re.compile(r"[^\W\d]+")


class Occurrence(Struct, frozen=True):
    session: str
    seq: int | None


class Group(Struct, frozen=True):
    """Recordings that first differ alike. `message` and `diff` are those of the first."""

    field: str
    count: int
    message: str
    diff: str
    examples: list[Occurrence]


class Reruns(Struct, frozen=True):
    total: int
    same: int
    groups: list[Group]


def conversations(log: Log, sessions: Iterable[str]) -> list[Session]:
    """Each session once, with its parent in place of a child."""
    roots = (root_of(journal_of(log), id) for id in dict.fromkeys(sessions))
    return [log.session(id) for id in dict.fromkeys(roots)]


def never_called(live_tools: Collection[str], chats: list[Session], run: int | None) -> list[str]:
    """The live tools that none of the recordings calls, so that a rerun cannot try them."""
    left = set(live_tools)
    for chat in chats:
        if left:
            left -= {call.made.name for call in Recording(chat, run, live_tools).calls}
    return sorted(left)


def first_difference(
    chat: Session, rerun: Rerun, agent: Callable[[Rerun], object]
) -> Diverged | None:
    """An exception counts as a difference, unless the recording has it too."""
    try:
        with rerun:
            if inspect.iscoroutine(running := agent(rerun)):
                asyncio.run(running)
    except Diverged as error:
        return error
    except (Exception, SystemExit) as error:
        text, kind, _ = describe_error(error)
        failures = [r.event for r in chat.events() if isinstance(r.event, Failure)]
        # An SDK has its own words for a call that the provider refused.
        refused = getattr(error, "status_code", None) or getattr(error, "code", None) or -1
        if not any(f.error in (text, mask(text)) or f.status == refused for f in failures):
            message = f'The agent raised {kind} on session "{chat.id}".'
            diff = f"+ {mask(text)}"
            return Diverged(message, session=chat.id, seq=None, field="exception", diff=diff)
    return None


def grouped(total: int, differences: list[Diverged]) -> Reruns:
    alike: dict[object, list[Diverged]] = {}
    for error in differences:
        alike.setdefault((error.field, _changed_words(error)), []).append(error)
    groups = [
        Group(
            same[0].field,
            len(same),
            str(same[0]).partition("\n")[0],
            same[0].diff,
            [Occurrence(error.session, error.seq) for error in same],
        )
        for same in alike.values()
    ]
    return Reruns(total, total - len(differences), sorted(groups, key=lambda group: -group.count))


def _changed_words(error: Diverged) -> frozenset[str]:
    """One change to an agent adds and removes the same words in every conversation."""
    if error.field in ("extra step", "unused step", "tool_result"):
        return frozenset()
    lines = error.diff.split("\n")
    old, new = (
        {word for line in lines if line[:1] == sign for word in _WORD.findall(line)}
        for sign in "-+"
    )
    return frozenset(old ^ new)
