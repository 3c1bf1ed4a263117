"""Putting a backup in a log's place, without repeating a side effect or undoing an erasure."""

import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from msgspec import Struct
from msgspec.structs import replace

from ..errors import CorruptLog, InvalidInput, NotFound, UnsupportedLog
from ..events import Erasure, Event, Import, Retraction, ToolCall, ToolResult, ToolStarted
from ..folds.effects import Effect, Ledger
from ..folds.history import RECOVERY
from ..journal.family import root_of
from ..journal.journal import Journal
from ..journal.stream import Stream
from ..journal.view import View
from ..progress import stage
from ..runs import outcomes
from ..runs import outcomes as pending
from ..store import open_store
from ..store.base import Options, Store, own_rows, row_at
from ..store.chain import END, Head, Row, digest_of
from ..store.codec import LOST, erased_by
from ..store.disk import beside, create_folders
from ..store.sqlite.layout import is_backup, mark_as_backup
from ..store.sqlite.store import REPLACED
from .copy import copy
from .erase import carry_out
from .plan import Plan
from .recover import (
    READING,
    Recovery,
    Target,
    alone,
    begin_swap,
    drafting,
    file_of,
    finish_swap,
    in_charge_of,
    kept_name,
    recover,
)
from .verify import RECOVERIES, require_sound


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
        _unpack(source, fresh := Path(folder, "log.db"))
        done = _prepare(fresh, source.name, None)
        with closing(open_store(fresh, READING)) as store:
            copy(store, os.environ["KERNEL_LOG"] if target is None else target, None)
    return done


def _replace(source: Path, path: Path) -> Restored:
    create_folders(path)
    if beside(path, "-recovery").exists():
        recover(path)
    with in_charge_of(path), ExitStack() as stack:
        with drafting(path) as fresh:
            # First, since the backup may have been put in the log's place by hand.
            _unpack(source, fresh)
            stack.enter_context(alone(path))
            done = _prepare(fresh, source.name, _readable_copy(path, fresh.parent / "old" / "log"))
        # Derived data repeats what came after the backup, and may hold what has been erased again.
        for suffix in ("-derived", "-derived-journal"):
            beside(path, suffix).unlink(missing_ok=True)
        begin_swap(path, Recovery(str(kept := kept_name(path, REPLACED)), done.events, [], []))
        finish_swap(path)
    return replace(done, kept=next(map(str, _parts(kept)), None))


def _unpack(source: Path, fresh: Path) -> None:
    with closing(open_store(source, READING)) as store:
        require_sound(store)
        create_folders(fresh, gitignore=False)
        with stage("Unpacking the backup"):
            store.snapshot(fresh)
    mark_as_backup(fresh, False)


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


def _prepare(fresh: Path, name: str, old: tuple[Path, bool] | None) -> Restored:
    """Bring into the unpacked backup what must not be forgotten of the `old` log."""
    with ExitStack() as stack:
        store = stack.enter_context(closing(open_store(fresh, Options(durable=False))))
        journal, events, erased = Journal(store), require_sound(store).events, 0
        heads = {head.id: head for head in store.sessions()}
        is_whole = False
        if old:
            before = Journal(stack.enter_context(closing(open_store(old[0], READING))))
            is_whole = old[1] and _continues(before.store, store) and not is_backup(old[0])
            erased = _erase_again(before, journal)
            with stage("Looking for later calls"):
                _carry_calls(before, journal, heads)
        # What came after the backup may have been a claim or a result.
        doubt = Import(name, RECOVERY)
        with stage("Looking for open calls"):
            calls = pending.in_log(journal)
        for id in sorted({call.session for call in calls} | {RECOVERIES}):
            _append(journal, Head(id), [doubt])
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
        if not (proof and isinstance(record.event, Erasure)):
            continue
        if _is_same(row_at(new.store, id, record.seq), proof):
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
        _append(new, head, [Erasure((), tuple(keys[head.id]))])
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
        still_open = pending.in_session(Stream(new, head.id)) if known else []
        claimed -= {call.seq for call in still_open if call.seq <= shared}
        # A sub-agent's session will be begun anew, and its calls are held against its family's.
        home = head if known else old.store.head(root_of(old, head.id)) or head
        for effect in filter(None, map(ledger.effects.get, sorted(claimed))):
            if effect.call.made and effect.state in ("succeeded", "uncertain"):
                _append(new, home, _stand_in(old, Stream(new, home.id).now(), effect))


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


def _append(journal: Journal, head: Head, events: list[Event]) -> None:
    """Whoever the session's user is. One that the backup lacks is begun, for the user of `head`."""
    store, stream = journal.store, Stream(journal, head.id)
    with store.exclusive(head.id):
        if (known := store.head(head.id)) is None:
            store.create_session(known := Head(head.id, head.user))
        stream.append(*events, head=known)
