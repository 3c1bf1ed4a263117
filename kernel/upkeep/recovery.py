"""Carrying every readable event of a damaged file into a fresh log. Nothing is deleted."""

import os
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import msgspec

from ..errors import CorruptLog, DamageWarning, InvalidInput, LockTimeout, NotFound, WrongUser
from ..events import Erasure, Import, State
from ..folds.history import RECOVERY
from ..journal.journal import Journal
from ..journal.stream import Stream
from ..runs import pending
from ..runs.keys import LOST_KEY
from ..store import locate, open_store
from ..store.base import Options, Store
from ..store.sqlite import swapping
from ..store.sqlite.failures import FAILURES, translate
from ..store.sqlite.layout import create_private
from ..store.sqlite.locks import beside, holding
from ..store.sqlite.salvage import pages_of
from ..store.sqlite.store import SQLiteStore
from .mending import Mended
from .results import Recovery, ranges
from .verification import RECOVERIES, first_problem, verify

# Whoever holds the lock is doing the work that the waiter came to do.
_PATIENCE = 3600.0

Target = str | os.PathLike[str] | None


def recover(target: Target = None) -> Recovery:
    """Rebuild a damaged log file, and leave a sound one alone."""
    path = file_of(target)
    if path is None:
        raise InvalidInput(
            "Only a log in a file can be recovered. Restore a server from its own backups, or "
            "with `kernel restore` from one of ours."
        )
    # Refuses what is not a log before anything is made beside it.
    with suppress(CorruptLog, LockTimeout):
        _reader(path).close()
    with in_charge_of(path):
        return _recover(path)


@contextmanager
def in_charge_of(path: Path) -> Iterator[None]:
    """Around a recovery or a restore: one at a time, and with the system's errors as ours."""
    try:
        with holding(lock := beside(path, "-recovery-lock"), _PATIENCE):
            swapping.hand_over(lock, path)
            yield
    except FAILURES as error:
        raise translate(error, path, _PATIENCE) from error


def open_recovered(target: Target, options: Options) -> Store:
    """Where recovery has to wait for other processes, a file that still opens is used as it is."""
    try:
        done = recover(target) if file_of(target) else None
    except NotFound:
        done = None
    except LockTimeout as refusal:
        try:
            store = open_store(target, options)
        except CorruptLog:
            raise CorruptLog(str(refusal)) from None
        warnings.warn(str(refusal), DamageWarning, stacklevel=3)
        return store
    if done and done.kept:
        lost = " ".join(problem.message for problem in done.lost[:3])
        warnings.warn(
            f"The log was damaged, and {done.events:,} events were recovered. {lost} The old file "
            f"is kept as {done.kept}, and `kernel verify` lists all that is known to be lost.",
            DamageWarning,
            stacklevel=3,
        )
    return open_store(target, options)


def file_of(target: Target) -> Path | None:
    backend, name = locate(target)
    return Path(name).expanduser().resolve() if backend == "sqlite" and name != ":memory:" else None


def _reader(path: Path) -> SQLiteStore:
    return SQLiteStore(str(path), Options(read_only=True))


def _recover(path: Path) -> Recovery:
    with suppress(CorruptLog), closing(_reader(path)) as store:
        if found := verify(store):
            return Recovery(None, found.events, found.lost, [])
    with swapping.alone(path):
        if not swapping.marker(path).exists():
            swapping.clear(path)
            try:
                note = msgspec.json.encode(_rebuild(path))
            except BaseException:
                swapping.clear(path)
                raise
            swapping.begin(path, note)
        done = msgspec.json.decode(swapping.marker(path).read_bytes(), type=Recovery)
        swapping.finish(path, path.with_name(Path(done.kept or "").name))
    return done


def _rebuild(path: Path) -> Recovery:
    kept = swapping.kept_name(path, swapping.DAMAGED)
    # Where only a WAL is left, an empty file is kept with it.
    create_private(path)
    with closing(SQLiteStore(str(swapping.fresh_file(path)), Options(durable=False))) as store:
        journal = Journal(store)
        with pages_of(path) as pages:
            mended = Mended(pages)
            mended.write_to(store)
        for session, seqs in mended.unrecorded.items():
            Stream(journal, session).append(Erasure(ranges(seqs)))
        for (session, seq), key in mended.lost_keys.items():
            # Or a retry would be taken for new, and its side effects would happen again.
            with suppress(WrongUser):
                Stream(journal, session).append(State("kernel", LOST_KEY, {"seq": seq}), key=key)
        # What was lost may have been a claim or a result, so any open call may have run.
        doubt = Import(kept.name, RECOVERY)
        for head in store.sessions():
            if pending.in_session(stream := Stream(journal, head.id)):
                stream.append(doubt)
        Stream(journal, RECOVERIES).append(doubt)
        found = verify(store)
    if not found:
        raise CorruptLog(f"Recovery failed, and {path} is unchanged. {first_problem(found)}")
    return Recovery(str(kept), mended.events, found.lost, mended.ownerless)
