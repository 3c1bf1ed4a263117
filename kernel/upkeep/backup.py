"""Verified copies of a log, made while agents write, and putting one back in the log's place.

A restore must not repeat a side effect or undo an erasure, so it reads the log that it replaces.
"""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from datetime import UTC, datetime
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory

from msgspec import Struct
from msgspec.structs import replace

from ..errors import CorruptLog, InvalidInput, NotFound, StorageError, UnsupportedLog
from ..events import Erasure, Event, Retraction, ToolCall, ToolResult, ToolStarted
from ..folds.effects import Effect, Ledger
from ..inputs import check_count
from ..journal.family import root_of
from ..journal.journal import Journal
from ..journal.stream import Stream
from ..journal.view import View
from ..progress import stage
from ..runs import outcomes
from ..store import open_store
from ..store.base import Options, Store, own_rows, row_at
from ..store.chain import END, Head, Row, digest_of
from ..store.codec import LOST, erased_by
from ..store.disk import beside, create_folders, sync
from ..store.sqlite.layout import is_backup, mark_as_backup
from ..store.sqlite.store import REPLACED
from .copy import copy
from .erase import carry_out
from .plan import Plan
from .recover import READING, Recovery, Swap, Target, append_to, cast_doubt, file_of, recover
from .verify import Verification, require_sound


class Backup(Struct, frozen=True):
    """A verified copy of a log."""

    path: str
    events: int
    digest: str


class Restored(Struct, frozen=True):
    """The backup had `events`, of which some were `erased_again`. `uncertain` counts open calls.

    Unless the `old_log_read` was whole, erasures and calls that came after the backup may have been
    missed. `kept` is the old log's new name, if there was one.
    """

    events: int
    erased_again: int
    uncertain: int
    old_log_read: bool
    kept: str | None = None


def backup(store: Store, path: str | os.PathLike[str]) -> Backup:
    target = _checked(path)
    if target.is_dir() or os.fspath(path).endswith(("/", os.sep)):
        target /= f"{_stem(store)}-{datetime.now(UTC):%Y%m%dT%H%M%S.%f}Z.db"
    # A WAL that was left there would be played into the copy.
    if target in store.files() or target.exists() or beside(target, "-wal").exists():
        raise InvalidInput(f"{target} is taken, and a backup replaces nothing. Choose a new name.")
    try:
        create_folders(target)
        with TemporaryDirectory(prefix=".partial-backup-", dir=target.parent) as folder:
            draft = Path(folder, "log.db")
            found = _snapshot(store, draft, "No backup was made of a damaged log.", as_backup=True)
            sync(draft)
            # Claims the name, in case it was taken meanwhile.
            target.touch(0o600, exist_ok=False)
            draft.replace(target)
        sync(target.parent)
    except OSError as error:
        raise StorageError(
            f"No backup could be written to {target} ({error.strerror}). Choose another place."
        ) from error
    return Backup(str(target), found.events, str(found.digest))


def rotate(store: Store, folder: str | os.PathLike[str], keep: int = 7) -> Backup:
    """Back up into `folder`, then delete all but the latest `keep` of this log's backups there."""
    check_count("keep", keep, least=1)
    made = backup(store, f"{_checked(folder)}{os.sep}")
    newest = Path(made.path)
    ours = re.compile(rf"{_stem(store)}-\d{{8}}T\d{{6}}\.\d{{6}}Z\.db")
    older = [f for f in newest.parent.iterdir() if ours.fullmatch(f.name) and f != newest]
    for old in sorted(older, reverse=True)[keep - 1 :]:
        # Opening a backup leaves files beside it, and derived data repeats its text.
        for file in (*old.parent.glob(f"{old.name}-*"), old):
            try:
                file.unlink(missing_ok=True)
            except OSError as error:
                raise StorageError(
                    f"{newest} was written, but the older {file} could not be deleted "
                    f"({error.strerror}). Close any program that has it open."
                ) from error
    return made


def _checked(path: str | os.PathLike[str]) -> Path:
    name = os.fspath(path) if isinstance(path, str | os.PathLike) else ""
    if not name or name == ":memory:" or "\0" in name or "://" in name:
        raise InvalidInput("A backup needs the path of a new file, or of a folder.")
    return Path(name).expanduser().resolve()


def _stem(store: Store) -> str:
    """Differs by log, so that logs that share a folder do not prune one another's backups."""
    return f"log-{sha256(os.fsencode(store.name)).hexdigest()[:8]}"


def restore(backup: str | os.PathLike[str], target: Target = None) -> Restored:
    """The log's files are kept. On a server, `target` must be a schema that has no log yet."""
    if (source := file_of(backup)) is None or not source.is_file():
        raise NotFound("That backup is no file. Name one that `kernel backup` wrote.")
    if path := file_of(target):
        return _replace(source, path)
    with suppress(NotFound), closing(open_store(target, READING)) as store:
        if store.last_position():
            raise InvalidInput(
                f"{store.name} holds a log, and was left as it is. Restore into a new schema, by "
                "adding ?schema=NAME to the URL."
            )
    with TemporaryDirectory(prefix=".partial-restore-") as folder:
        fresh = Path(folder, "log.db")
        done = _prepare(fresh, source.name, _unpack(source, fresh), None)
        with closing(open_store(fresh, READING)) as store:
            copy(store, os.environ["KERNEL_LOG"] if target is None else target, None)
    return done


def _replace(source: Path, path: Path) -> Restored:
    create_folders(path)
    if (swap := Swap(path, REPLACED)).note.exists():
        recover(path)
    with swap.in_charge(), ExitStack() as stack:
        with swap.drafting():
            # First, since the backup may have been put in the log's place by hand.
            events = _unpack(source, swap.fresh)
            stack.enter_context(swap.alone())
            old = _readable_copy(path, swap.fresh.parent / "old" / "log")
            done = _prepare(swap.fresh, source.name, events, old)
        # Derived data repeats what came after the backup, and may hold what has been erased again.
        for suffix in ("-derived", "-derived-journal"):
            beside(path, suffix).unlink(missing_ok=True)
        swap.begin(Recovery(str(swap.kept), events, [], []))
        swap.finish()
    return replace(done, kept=next(map(str, _parts(swap.kept)), None))


def _unpack(source: Path, fresh: Path) -> int:
    """Gives the number of events."""
    create_folders(fresh, gitignore=False)
    with closing(open_store(source, READING)) as store:
        return _snapshot(store, fresh, f"{source} is damaged.", as_backup=False).events


def _snapshot(store: Store, path: Path, failure: str, *, as_backup: bool) -> Verification:
    with stage("Copying"):
        store.snapshot(path)
    mark_as_backup(path, as_backup)
    with closing(open_store(path, READING)) as copied:
        return require_sound(copied, failure)


def _parts(path: Path) -> Iterator[Path]:
    return filter(Path.exists, (path, beside(path, "-wal")))


def _readable_copy(path: Path, place: Path) -> tuple[Path, bool] | None:
    """All that can be read of the old log, and whether that is all it had. It is not touched."""
    place.parent.mkdir(0o700)
    for file in _parts(path):
        shutil.copyfile(file, beside(place, file.name.removeprefix(path.name)))
    try:
        found = recover(place)
    except (CorruptLog, NotFound, UnsupportedLog):
        return None
    return place, found.kept is None


def _prepare(fresh: Path, name: str, events: int, old: tuple[Path, bool] | None) -> Restored:
    """Bring into the unpacked backup what must not be forgotten of the `old` log."""
    with closing(Journal(open_store(fresh, Options(durable=False)))) as new:
        erased, is_whole = 0, False
        if old:
            heads = {head.id: head for head in new.store.sessions()}
            with closing(Journal(open_store(old[0], READING))) as before:
                is_whole = old[1] and _continues(before.store, new.store) and not is_backup(old[0])
                erased = _erase_again(before, new)
                with stage("Looking for later calls"):
                    _carry_calls(before, new, heads)
        with stage("Looking for open calls"):
            calls = outcomes.in_log(new)
        cast_doubt(new, name, (call.session for call in calls))
    return Restored(events, erased, len(calls), is_whole)


def _continues(old: Store, new: Store) -> bool:
    """Whether the old log has the backup's last event, as an older copy or another log has not."""
    last = new.rows_after(max(new.last_position() - 1, 0), 1)
    return all(_is_same(row_at(old, row.session, row.seq), row) for _, row in last)


def _is_same(old: Row | None, row: Row | None) -> bool:
    """By the salted digest, which neither an erasure nor a recovery changes."""
    return old is not None and row is not None and digest_of(old) == digest_of(row)


def _erase_again(old: Journal, new: Journal) -> int:
    """Repeat each erasure that came after the backup. Gives the number of events that go."""
    rows: list[Row] = []
    released, keys = set[str](), dict[str, list[str]]()
    for record in old.topic("erasure"):
        id, proof = record.session, row_at(old.store, record.session, record.seq)
        is_backed_up = _is_same(row_at(new.store, id, record.seq), proof)
        if is_backed_up or not (proof and isinstance(record.event, Erasure)):
            continue
        keys.setdefault(id, []).extend(record.event.keys)
        for seqs in erased_by(proof):
            for _, row in own_rows(new.store, id, seqs.start - 1, seqs.stop - 1):
                was = row_at(old.store, id, row.seq)
                if was and was.body is None and (was.tag == LOST or _is_same(was, row)):
                    rows.append(row)
        then, now = new.store.head(id), old.store.head(id)
        if then and now and then.user != now.user:
            released.add(id)
    plan = Plan(new, rows)
    plan.released |= released
    if plan.waiting or plan.released:
        carry_out(new, plan)
    for head in old.store.heads([id for id, digests in keys.items() if digests]):
        # Some are the keys of requests that came after the backup.
        append_to(new, head, Erasure((), tuple(keys[head.id])))
    return sum(map(len, plan.erased.values()))


def _carry_calls(old: Journal, new: Journal, backed_up: dict[str, Head]) -> None:
    """Record each call that was claimed after the backup, so that an equal one is held back."""
    for head in old.store.sessions():
        known = backed_up.get(head.id)
        shared = _shared(old.store, new.store, known) if known else head.base
        if head.seq <= shared:
            continue
        view = Stream(old, head.id).now()
        claimed = {r.event.call for r in view.read(shared) if isinstance(r.event, ToolStarted)}
        if not claimed:
            continue
        ledger = Ledger(head.id, 0, (range(END),)).followed_by(view.read(), view.seq, 0)
        # Those that are open in the backup become uncertain where they stand.
        still_open = outcomes.in_session(Stream(new, head.id)) if known else []
        claimed -= {call.seq for call in still_open if call.seq <= shared}
        # A sub-agent's session will be begun anew, and its calls are held against its family's.
        home = head if known else old.store.head(root_of(old, head.id)) or head
        for effect in filter(None, map(ledger.effects.get, sorted(claimed))):
            if effect.call.made and effect.state in ("succeeded", "uncertain"):
                append_to(new, home, *_stand_in(old, Stream(new, home.id).now(), effect))


def _shared(old: Store, new: Store, head: Head) -> int:
    """The seq through which a session is the same in both. An earlier restore may have cut it."""
    seqs = range(head.seq, head.base, -1)
    same = (s for s in seqs if _is_same(row_at(old, head.id, s), row_at(new, head.id, s)))
    return next(same, head.base)


def _stand_in(old: Journal, view: View, effect: Effect) -> list[Event]:
    """The events that stand for a call which the backup lacks."""
    made, seq = effect.call.made, view.seq + 1
    assert made is not None
    call = ToolCall(made.name, made.arguments, direct=True, afterwards=True, masked=made.masked)
    events: list[Event] = [call, ToolStarted(seq, effect.call.key)]
    if effect.state == "uncertain":
        return events
    # Outside the history, its result goes to the next equal call and nowhere else.
    result: ToolResult = outcomes.repeated(old, effect)
    result = replace(result, call=seq, name=made.name, late=True, repeats=None)
    return [*events, Retraction(seq, seq + 1), result]
