"""The `key` of an append or a run: a retry is stored once, and nothing else may use its key."""

from collections.abc import Sequence
from datetime import datetime
from hashlib import sha256

from msgspec.structs import replace

from ..errors import Conflict, InvalidInput
from ..events import Damaged, Erased, Erasure, Event, Record, Reply, State, ToolResult, UserTurn
from ..journal.policy import masked
from ..journal.stream import Stream
from ..journal.view import View

# The kind of `State` that recovery appends under the key of a lost event, with its seq.
LOST_KEY = "lost key"


def append(
    stream: Stream, events: Sequence[Event], key: str, expect: int | None, at: datetime | None
) -> list[Record]:
    require_not_erased(stream, key)
    records = stream.append(*events, key=key, expect=expect, at=at)
    if events and [record.event for record in records] != list(events):
        last, size = stream.store.keyed(stream.id, key) or (0, 0)
        _require_same(stream, key, [r.event for r in stream.read(last - size, last)], events)
    return records


def is_known(stream: Stream, key: str) -> bool:
    """Whether something is stored under the key. Raises if that has been erased."""
    if stream.store.keyed(stream.id, key):
        return True
    require_not_erased(stream, key)
    return False


def require_not_erased(stream: Stream, key: str) -> None:
    view = stream.now()
    if digest(stream.id, key) in erased(view):
        raise Conflict(
            f'What was stored under the key {key!r} in session "{stream.id}" has been erased, and '
            "is not done again. If this is a new request, give it a new key.",
            session=stream.id,
            expected=view.seq,
            actual=view.seq,
        )


def erased(view: View) -> set[str]:
    """The digests of the session's erased keys. An erasure empties all that is kept."""

    def read() -> set[str]:
        events = (record.event for record in view.read(topic="erasure"))
        return {key for event in events if isinstance(event, Erasure) for key in event.keys}

    return view.keep("erased keys", None, read)


def require_same_turn(stream: Stream, key: str, seq: int, turn: UserTurn) -> None:
    """The turn at `seq` has this key. It is not compared if it can no longer be read."""
    if record := stream.record(seq):
        _require_same(stream, key, [record.event], [turn])


def digest(session: str, key: str) -> str:
    """What an erasure keeps of a key."""
    return sha256(f"{session}\0{key}".encode()).hexdigest()[:16]


def _require_same(
    stream: Stream, key: str, stored: Sequence[Event], given: Sequence[Event]
) -> None:
    if any(map(_is_unreadable, stored)):
        return
    first, again = list(map(_content, stored)), [_content(e) for e, _ in stream.encode(given)]
    # The first may have come through a log that was opened with another `redact`.
    if first != again and list(map(masked, first)) != again and first != list(map(masked, again)):
        raise InvalidInput(
            f'The key {key!r} is already used in session "{stream.id}", for other content, so '
            "nothing was written. Give each request a key of its own."
        )


def _is_unreadable(event: Event) -> bool:
    lost = isinstance(event, State) and (event.framework, event.kind) == ("kernel", LOST_KEY)
    return lost or type(event) in (Damaged, Erased)


def _content(event: Event) -> Event:
    """An event, less what may differ between two tries at the same thing."""
    match event:
        case UserTurn():
            return UserTurn(event.text, media=event.media)
        case Reply():
            return replace(event, duration=None, first_token=None)
        case ToolResult():
            return replace(event, call=None, duration=None)
    return event
