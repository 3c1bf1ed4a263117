"""Erasure: blank the rows and record it in one transaction, then remove every trace."""

from collections import Counter
from itertools import islice
from typing import TYPE_CHECKING

from msgspec import structs

from .. import appending
from ..errors import CorruptLog, ErasureIncomplete, StorageError
from ..events import Erasure
from ..inputs import When
from ..store import codec
from ..store.chain import RELEASED
from .quotes import quoting
from .results import ErasureReport, Place, ranges
from .rows import PAGE, own_rows
from .selecting import Plan, Selection, selection

if TYPE_CHECKING:
    from ..log import Log

_BACKUPS = "Backups and exports keep their copies."


def erase(log: "Log", wanted: Selection, dry_run: bool = False) -> ErasureReport:
    """Cleans up even when nothing is left to blank, which finishes an interrupted erasure."""
    return _erase(log, wanted, Plan(log, wanted), dry_run)


def expire(log: "Log", before: When, unfinished: bool = False) -> ErasureReport:
    """Erase sessions idle since `before`. With none, clean up only after an `unfinished` run."""
    wanted = selection(None, None, None, before)
    plan = Plan(log, wanted)
    if plan.touched or unfinished:
        return _erase(log, wanted, plan, dry_run=False)
    return _report(log, wanted, plan, [])


def _erase(log: "Log", wanted: Selection, plan: Plan, dry_run: bool) -> ErasureReport:
    quoted = quoting(log, plan)
    if dry_run:
        return structs.replace(_report(log, wanted, plan, quoted), dry_run=True)
    with log._store.exclusive(None, sync=True):
        # Planned again now that nobody can append or fork. The search for idle sessions is
        # slow, so it is not repeated while agents wait.
        plan = Plan(log, wanted, among=plan.touched if wanted.before else None)
        if plan.touched:
            _blank(log, plan)
            _record(log, plan)
    for session, seq in list(log._unmasked):
        if seq in plan.touched.get(session, ()):
            log._unmasked.pop((session, seq), None)
    _clean_up(log)
    return _report(log, wanted, plan, quoted)


def _blank(log: "Log", plan: Plan) -> None:
    store = log._store
    with store.unguarded():
        for session, seqs in plan.erased.items():
            span = own_rows(store, session, min(seqs) - 1, max(seqs))
            rows = (row for _, row in span if row.seq in seqs)
            while page := list(islice(rows, PAGE)):
                store.blank(page)
        for head in plan.released:
            store.set_user(head, RELEASED)


def _record(log: "Log", plan: Plan) -> None:
    for session, seqs in plan.touched.items():
        head, event = plan.heads[session], Erasure(ranges(seqs))
        tip = appending.Tip(head.seq, head.hash, head.run)
        if appending.commit(log._session(session), tip, [(event, codec.dump(event))]) is None:
            raise CorruptLog(
                f'The head of session "{session}" is behind its events, so nothing was erased. '
                "Run `kernel recover`, then erase again."
            )


def _clean_up(log: "Log") -> None:
    try:
        # After the commit: dropping waits for a catch-up that read the events before it.
        log._store.derived().drop()
        log._store.upkeep().scrub()
    except (StorageError, OSError) as error:
        raise ErasureIncomplete(
            f"The events are erased from the log, but traces may remain on the disk. {error} "
            "Then run the same erasure again to finish."
        ) from error


def _report(log: "Log", wanted: Selection, plan: Plan, quoted: list[Place]) -> ErasureReport:
    tags = Counter(tag for seqs in plan.erased.values() for tag in seqs.values())
    remains = [_BACKUPS, *log._store.upkeep().beyond_reach()]
    head = plan.heads.get(wanted.session or "")
    if head and head.parent and wanted.seq is None:
        remains.append(
            f'Events 1 to {head.base} belong to session "{head.parent}", from which this one '
            "was forked. Erase that session too if they must go."
        )
    return ErasureReport(
        events=tags.total(),
        summaries=tags["summary"],
        notes=tags["note"],
        sessions=list(plan.touched),
        spared=plan.spared,
        quoted=quoted,
        remains=remains,
        dry_run=False,
    )
