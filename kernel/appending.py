"""The write path: events become chained rows, in one transaction."""

import os
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from typing import TYPE_CHECKING, TypeAlias, TypeVar

from msgspec import Struct, structs

from .errors import Conflict, CorruptLog, WrongUser
from .events import Event, Note, Record, Reply, Retraction, Summary, ToolCall, ToolResult, UserTurn
from .folds.pairing import link
from .inputs import stamp
from .journal.pages import checked_head, lineage
from .store import codec
from .store.chain import (
    RELEASED,
    SALT_BYTES,
    Head,
    content_digest,
    crc32,
    header,
    link_and_topic,
    next_hash,
)
from .store.codec import TAGS, VERSION
from .values import plain

if TYPE_CHECKING:
    from .session import Session

_T = TypeVar("_T")
Encoded: TypeAlias = list[tuple[Event, bytes]]
# One time for the whole batch, or one for each event. None is now.
Times: TypeAlias = datetime | Sequence[datetime | None] | None


class Tip(Struct, frozen=True):
    """Where a session's chain ended when last seen. `runs`, if known, is how many it has begun."""

    seq: int
    hash: bytes
    run: int
    runs: int | None = None


def append(
    chat: "Session", events: Sequence[Event], key: str | None, expect: int | None, at: Times
) -> list[Record]:
    for event in events:
        if type(event) is ToolResult and event.call is None:
            return transact(chat, lambda last: _expecting(chat, expect, last, events), key, at)
    encoded, tip, done = encode(chat, events), chat._tip, None
    if encoded and tip is not None and (expect is None or expect == tip.seq):
        done = commit(chat, tip, encoded, key, at)
    if done is None:
        records = _commit_locked(
            chat, lambda last: _expecting(chat, expect, last, encoded), key, at
        )
    else:
        records, chat._tip = done
    if chat.log._redact:
        _remember_unmasked(chat, events, records)
    return records


def transact(
    chat: "Session",
    decide: Callable[[int], Sequence[Event]],
    key: str | None = None,
    at: Times = None,
    sync: bool = False,
) -> list[Record]:
    events: list[Event] = []

    def plan(last: int) -> Encoded:
        events[:] = link(chat, decide(last), last)
        return encode(chat, events)

    head, tip, done = chat._head(), chat._tip, None
    check_user(head, chat._user)
    # The first try holds no lock while it reads.
    if head is not None and head.user != RELEASED and key is None:
        if not (encoded := plan(head.seq)):
            return []
        if tip is None or tip.hash != head.hash:
            tip = Tip(head.seq, head.hash, head.run)
        done = commit(chat, tip, encoded, None, at, sync)
    if done is None:
        records = _commit_locked(chat, plan, key, at, sync)
    else:
        records, chat._tip = done
    if chat.log._redact:
        _remember_unmasked(chat, events, records)
    return records


def encode(chat: "Session", events: Sequence[Event]) -> Encoded:
    log = chat.log
    encoded = []
    for event in events:
        stored = codec.encode(event, log._max_event_bytes)
        if type(stored[0]) is Note:
            from .actions.notes import check

            check(stored[0], chat.user_id, log._max_note_chars)
        if log._redact:
            stored = codec.encode(_masked(stored[0]), log._max_event_bytes)
        encoded.append(stored)
    return encoded


def commit(
    chat: "Session",
    tip: Tip,
    encoded: Encoded,
    key: str | None = None,
    at: Times = None,
    sync: bool = False,
) -> tuple[list[Record], Tip] | None:
    """Append after `tip`, giving the new one too. None if it has moved, or the key is taken."""
    session, seq, chained, run, runs = chat.id, tip.seq, tip.hash, tip.run, tip.runs
    when = now = at if isinstance(at, datetime) else datetime.now(UTC)
    each = None if at is None or isinstance(at, datetime) else iter(at)
    time, size = stamp(now), len(encoded)
    salts, start, last = os.urandom(SALT_BYTES * size), 0, seq + size
    rows, placed = [], []
    batch = row_key = None
    for event, body in encoded:
        seq += 1
        if each:
            time = stamp(when := next(each) or now)
        kind = type(event)
        call = topic = None
        if kind is UserTurn:
            run = runs = (_runs_begun(chat, tip.seq) if runs is None else runs) + 1
        elif kind is not Reply:
            call, topic = link_and_topic(event)
            if isinstance(event, Retraction) and event.run is not None:
                run = event.run
        if seq == last:
            batch, row_key = size, key
        salt = salts[start : (start := start + SALT_BYTES)]
        fields = (session, seq, run, time, TAGS[kind], VERSION, call, topic, batch)
        label = header(*fields)
        chained = next_hash(chained, content_digest(salt, body, row_key), label)
        rows.append(fields + (row_key, salt, None, chained, crc32(body, crc32(label)), body))  # noqa: RUF005
        placed.append((session, seq, when, event, run))
    positions = chat.log._store.insert(rows, sync)
    if positions is None:
        return None
    if size == 1:
        return [Record(positions[0], *placed[0])], Tip(seq, chained, run, runs)
    records = [Record(position, *rest) for position, rest in zip(positions, placed, strict=True)]
    return records, Tip(seq, chained, run, runs)


def _commit_locked(
    chat: "Session",
    plan: Callable[[int], Encoded],
    key: str | None = None,
    at: Times = None,
    sync: bool = False,
) -> list[Record]:
    """Append what `plan` makes of the session's last seq, with other writers kept out."""
    store = chat.log._store

    def step() -> tuple[list[Record], Tip | None]:
        head = checked_head(store, chat.id)
        check_user(head, chat._user)
        if key is not None and (first := chat._keyed(key)) is not None:
            return first, chat._tip
        encoded = plan(head.seq if head else 0)
        if not encoded:
            return [], chat._tip
        if head is None:
            store.create_session(head := Head(chat.id, chat._user))
        elif head.user == RELEASED and chat._user:
            store.set_user(head, chat._user)
        done = commit(chat, Tip(head.seq, head.hash, head.run), encoded, key, at)
        if done is None:
            raise CorruptLog(
                f'The head of session "{chat.id}" is behind its events. Run `kernel recover`.'
            )
        return done

    records, chat._tip = store.exclusively(chat.id, sync, step)
    return records


def check_user(head: Head | None, user: str | None) -> None:
    if head is None or user is None or head.user in (user, RELEASED):
        return
    whose = "was begun without a user" if head.user is None else "belongs to another user"
    raise WrongUser(
        f'Session "{head.id}" {whose}. Give each user session ids of their own.', session=head.id
    )


def _expecting(chat: "Session", expect: int | None, last: int, value: _T) -> _T:
    """`value`, unless something has come since seq `expect`."""
    if expect is None or expect == last:
        return value
    if expect < last and all(type(r.event) is Summary for r in chat._read(expect, last)):
        return value
    raise Conflict(
        f'Session "{chat.id}" is at event {last}, not {expect}. Read it again, then retry.',
        session=chat.id,
        expected=expect,
        actual=last,
    )


def _runs_begun(chat: "Session", upto: int) -> int:
    store = chat.log._store
    head = store.head(chat.id) or Head(chat.id)
    for owner, _, last in lineage(store, head, 0, upto):
        number = store.last_turn(owner, last)
        if type(number) is int:
            return number
    return 0


def _masked(event: Event) -> Event:
    from .redaction.masking import redact

    masked = redact(event)
    if isinstance(masked, ToolCall) and isinstance(event, ToolCall):
        return structs.replace(masked, masked=event.masked or masked.arguments != event.arguments)
    return masked


def _remember_unmasked(chat: "Session", events: Sequence[Event], records: list[Record]) -> None:
    """Keep in memory the real arguments of masked calls, which their tools will need."""
    for event, record in zip(events, records, strict=False):
        if isinstance(event, ToolCall) and _masked(event) == record.event != event:
            chat.log._unmasked[chat.id, record.seq] = plain(event.arguments)
