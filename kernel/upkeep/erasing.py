"""Erasure: blank the rows and record it in one transaction, then remove every trace."""

from collections import Counter, defaultdict
from itertools import islice

from msgspec import structs

from ..errors import ErasureIncomplete, StorageError
from ..events import Erasure
from ..inputs import When
from ..journal.journal import Journal
from ..journal.stream import Stream
from ..runs import keys
from ..store import codec
from ..store.chain import RELEASED
from .quotes import quoting
from .results import ErasureReport, Place, ranges
from .rows import PAGE, own_rows
from .selecting import Selection, Targets, selection
from .traces import clear_derived

_BACKUPS = "Backups and exports keep their copies."


def erase(journal: Journal, wanted: Selection, dry_run: bool = False) -> ErasureReport:
    """Cleans up even when nothing is left to blank, which finishes an interrupted erasure."""
    return _erase(journal, wanted, Targets(journal, wanted), dry_run)


def expire(journal: Journal, before: When, unfinished: bool = False) -> ErasureReport:
    """Erase sessions idle since `before`. With none, clean up only after an `unfinished` run."""
    wanted = selection(None, None, None, before)
    targets = Targets(journal, wanted)
    if targets.touched or unfinished:
        return _erase(journal, wanted, targets, dry_run=False)
    return _report(journal, wanted, targets, [])


def _erase(journal: Journal, wanted: Selection, targets: Targets, dry_run: bool) -> ErasureReport:
    quoted = quoting(journal, targets)
    if dry_run:
        return structs.replace(_report(journal, wanted, targets, quoted), dry_run=True)
    with journal.store.exclusive(None, sync=True):
        # Planned again now that nobody can append or fork. The search for idle sessions is
        # slow, so it is not repeated while agents wait.
        targets = Targets(journal, wanted, among=targets.touched if wanted.before else None)
        if targets.touched:
            _record(journal, targets, _blank(journal, targets))
    journal.cache.clear()
    for session in filter(journal.unmasked.__contains__, targets.touched):
        Stream(journal, session).now()  # Sweeps the arguments of the erased calls.
    _clean_up(journal)
    return _report(journal, wanted, targets, quoted)


def _blank(journal: Journal, targets: Targets) -> dict[str, list[str]]:
    """Gives, by session, the digests of the keys that went with the rows."""
    store, gone = journal.store, defaultdict[str, list[str]](list)
    with store.unguarded():
        for session, seqs in targets.erased.items():
            span = own_rows(store, session, min(seqs) - 1, max(seqs))
            rows = (row for _, row in span if row.seq in seqs)
            while page := list(islice(rows, PAGE)):
                gone[session] += [keys.digest(session, row.key) for row in page if row.key]
                store.blank(page)
        for head in targets.released:
            store.set_user(head, RELEASED)
    return gone


def _record(journal: Journal, targets: Targets, gone: dict[str, list[str]]) -> None:
    for session, seqs in targets.touched.items():
        # Not through the policy: no limit on size may stop an erasure.
        event = Erasure(ranges(seqs), tuple(gone.get(session, ())))
        Stream(journal, session).commit_alone(targets.heads[session], [(event, codec.dump(event))])


def _clean_up(journal: Journal) -> None:
    try:
        clear_derived(journal.store, journal.store)
        journal.store.upkeep().scrub()
    except (StorageError, OSError) as error:
        raise ErasureIncomplete(
            f"The events are erased from the log, but traces may remain on the disk. {error} "
            "Then run the same erasure again to finish."
        ) from error


def _report(
    journal: Journal, wanted: Selection, targets: Targets, quoted: list[Place]
) -> ErasureReport:
    tags = Counter(tag for seqs in targets.erased.values() for tag in seqs.values())
    remains = [_BACKUPS, *journal.store.upkeep().beyond_reach()]
    head = targets.heads.get(wanted.session or "")
    if head and head.parent and wanted.seq is None:
        remains.append(
            f'Events 1 to {head.base} belong to session "{head.parent}", from which this one '
            "was forked. Erase that session too if they must go."
        )
    return ErasureReport(
        events=tags.total(),
        summaries=tags["summary"],
        notes=tags["note"],
        sessions=list(targets.touched),
        spared=targets.spared,
        quoted=quoted,
        remains=remains,
        dry_run=False,
    )
