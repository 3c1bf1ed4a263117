"""How many runs there were, how they ended, and the latest of them."""

import json
from collections.abc import Iterator
from datetime import datetime

from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import Connection, func, select

from kernel.events import UserTurn
from kernel.folds.state import Status
from kernel.inputs import When, check_count
from kernel.journal.journal import Journal
from kernel.journal.stream import Stream
from kernel.redaction.masking import MASK, mask
from kernel.redaction.secrets import is_secret_field

from . import tables
from .patterns import excerpt
from .scope import Scope, Source, Tags
from .state import Run


class RunInfo(Struct, frozen=True):
    """A run, begun by the user turn at `seq`, whose `text` is given in part.

    `duration` is the seconds from that turn to the run's last step.
    """

    session: str
    run: int
    seq: int
    at: datetime
    status: Status
    undone: bool
    duration: float
    tool_calls: int
    tool_errors: int
    tags: dict[str, str]
    text: str


class Runs(Struct, frozen=True):
    """Runs by outcome. Iterating gives the `latest` ones, newest first."""

    total: int
    completed: int
    failed: int
    unfinished: int
    tool_calls: int
    latest: list[RunInfo]

    def __iter__(self) -> Iterator[RunInfo]:
        return iter(self.latest)


def runs(
    source: Source,
    *,
    since: When | None = None,
    until: When | None = None,
    user: str | None = None,
    tags: Tags | None = None,
    limit: int | None = 20,
) -> Runs:
    """Count the runs that began in a period, and list the latest `limit` (None: all).

    An undone run still counts. A run that forks share counts once.
    """
    scope = Scope.of(source, since, until, user, tags)
    if limit is not None:
        check_count("limit", limit)
    c = tables.runs.c
    covered = [c.shared == 0, *scope.covers(tables.runs)]
    newest = select(tables.runs).where(*covered).order_by(c.at.desc(), c.position.desc())

    def ask(connection: Connection) -> tuple[dict[str, int], list[RunInfo]]:
        if scope.is_everything:
            counts = connection.execute(select(tables.totals)).one()._asdict()
        else:
            by_status = select(c.status, func.count()).where(*covered).group_by(c.status)
            calls = select(func.count()).select_from(tables.calls)
            counts = {status: count for status, count in connection.execute(by_status)}  # noqa: C416
            counts["tool_calls"] = connection.scalar(calls.where(*scope.covers(tables.calls)))
        return counts, [_describe(Run(*row)) for row in connection.execute(newest.limit(limit))]

    counts, latest = scope.answer(ask)
    completed, failed, unfinished = (
        counts.get(status, 0) for status in ("completed", "failed", "unfinished")
    )
    listed = [replace(run, text=_text(scope.journal, run)) for run in latest]
    total = completed + failed + unfinished
    return Runs(total, completed, failed, unfinished, counts["tool_calls"], listed)


def _text(journal: Journal, run: RunInfo) -> str:
    found = Stream(journal, run.session).record(run.seq)
    turn = found and found.event
    return excerpt(turn.text) if isinstance(turn, UserTurn) else ""


def _describe(run: Run) -> RunInfo:
    tags = (json.loads(line) for line in run.tags.split("\n") if line)
    return RunInfo(
        session=run.session,
        run=run.run,
        seq=run.seq,
        at=tables.time_of(run.at),
        status=run.status,
        undone=bool(run.undone),
        duration=max(0, run.last_at - run.at) / 1e6,
        tool_calls=run.tool_calls,
        tool_errors=run.tool_errors,
        tags={name: MASK if is_secret_field(name, text) else mask(text) for name, text in tags},
        text="",
    )
