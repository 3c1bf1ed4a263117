"""Rerunning many recordings, grouped by their first difference."""

import asyncio
import inspect
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from msgspec import Struct

from kernel.errors import Diverged, NotFound
from kernel.journal import root_of
from kernel.log import Log, Session, journal_of
from kernel.redaction import mask
from kernel.runs import describe_error

from ..reports.filters import Filters
from ..reports.runs import runs
from .fixtures import SUFFIX
from .rerun import Rerun, Tally, recording_of

_WORD = re.compile(r"[^\W\d]+")


class Occurrence(Struct, frozen=True, omit_defaults=True):
    session: str
    seq: int | None
    file: str | None = None


class Group(Struct):
    """Recordings that first differ alike. `message` and `diff` are those of the first."""

    field: str
    count: int
    message: str
    diff: str
    examples: list[Occurrence]


class Changed(Struct, frozen=True):
    """A live rerun of the session or file `recording`."""

    recording: str
    recorded: Tally
    new: Tally


class Reruns(Struct, omit_defaults=True):
    """The fixtures that were `updated` are neither the `same` nor in a group."""

    total: int
    same: int
    groups: list[Group]
    updated: list[str] = []
    changes: list[Changed] = []


def chosen(source: Log | Session, status: Any, filters: Filters) -> list[Session]:
    """The conversations with a run within the filters, oldest first. A child counts as its root."""
    found = runs(source, **filters, status=status, limit=None).latest
    if isinstance(source, Session):
        return [source] if found else []
    ids = dict.fromkeys(run.session for run in reversed(found))
    roots = dict.fromkeys(root_of(journal_of(source), id) for id in ids)
    return [source.session(id) for id in roots]


def fixtures_at(path: Path) -> list[Path]:
    """The file itself, or those in the folder at any depth."""
    found = sorted(path.rglob("*" + SUFFIX)) if path.is_dir() else [path]
    if not found:
        raise NotFound(f"{path} has no fixture. Write some: kernel export --to fixture -o {path}")
    return found


def rerun_each(
    agent: Callable[[Rerun], object], reruns: Iterable[tuple[Rerun, str | None]], *, live: bool
) -> tuple[Reruns, set[str]]:
    """Run the agent in each rerun, which may have a file. Also gives the tools that they call."""
    found, alike, called = Reruns(0, 0, []), dict[object, Group](), set[str]()
    for rerun, file in reruns:
        recording, error = recording_of(rerun), _difference(agent, rerun)
        found.total += 1
        called |= {call.made.name for call in recording.calls}
        if live:
            changes = rerun.changes
            found.changes.append(Changed(file or recording.chat.id, changes.recorded, changes.new))
            error = error or changes.first
        if rerun.updated:
            found.updated.append(str(file))
        elif error:
            new = Group(error.field, 0, str(error).partition("\n")[0], error.diff, [])
            group = alike.setdefault((error.field, _changed_words(error)), new)
            group.count += 1
            group.examples.append(Occurrence(error.session, error.seq, file))
        else:
            found.same += 1
    found.groups = sorted(alike.values(), key=lambda group: -group.count)
    return found, called


def _difference(agent: Callable[[Rerun], object], rerun: Rerun) -> Diverged | None:
    """An exception counts as a difference, unless the recording has it too."""
    try:
        with rerun:
            if inspect.iscoroutine(running := agent(rerun)):
                asyncio.run(running)
    except Diverged as error:
        return error
    except (Exception, SystemExit) as error:
        if not (recording := recording_of(rerun)).raised_too(error):
            (text, kind, _), id = describe_error(error), recording.chat.id
            message, diff = f'The agent raised {kind} on session "{id}".', f"+ {mask(text)}"
            return Diverged(message, session=id, seq=None, field="exception", diff=diff)
    return None


def _changed_words(error: Diverged) -> frozenset[str]:
    """One change to an agent adds and removes the same words in every conversation."""
    if error.field in ("extra step", "unused step", "tool_result"):
        return frozenset()
    if error.field == "outside":  # The message ends with what to allow.
        return frozenset(str(error).partition("\n")[0].split()[-1:])
    lines = error.diff.split("\n")
    old, new = (
        {word for line in lines if line[:1] == sign for word in _WORD.findall(line)}
        for sign in "-+"
    )
    return frozenset(old ^ new)
