"""Read the end of a session, and the little from before it that a context needs."""

from collections.abc import Iterator
from itertools import takewhile

from kernel import view
from kernel.errors import InvalidInput
from kernel.events import Instructions, Record, Retraction, Summary
from kernel.session import Session

_OPENING = 16


def check_session(chat: object) -> None:
    if not isinstance(chat, Session):
        raise InvalidInput(f"Expected a session, not {type(chat).__name__}. Pass log.session(id).")


def last_seq(chat: Session) -> int:
    head = chat._head()
    return head.seq if head else 0


def record_at(chat: Session, seq: int) -> Record | None:
    return next(chat._read(seq - 1, seq), None) if seq > 0 else None


def summary_of(record: Record | None) -> Summary | None:
    return record.event if record and isinstance(record.event, Summary) else None


def opening(chat: Session, seen: int) -> list[Record]:
    """The instructions, and any more system messages that came before the conversation."""
    prompt = view.instructions(chat, seen)
    first = view.standing(chat, upto=min(seen, _OPENING))
    more = list(takewhile(lambda record: isinstance(record.event, Instructions), first))
    return [*([prompt] if prompt else []), *still_standing(chat, more, seen)]


def still_standing(chat: Session, records: list[Record], seen: int) -> list[Record]:
    """Old records, without those that have been taken back since."""
    for record in chat._read(upto=seen, topic="retraction") if records else ():
        if isinstance(taken := record.event, Retraction):
            records = [old for old in records if not taken.first <= old.seq <= taken.last]
    return records


def user_turns(chat: Session, seen: int, after: int = 0) -> Iterator[Record]:
    """Newest first."""
    newer = takewhile(lambda record: record.seq > after, view.backward(chat, seen))
    return (record for record in newer if view.tag_of(record.event) == "user")


def pin_for(
    chat: Session, records: list[Record], after: int, seen: int, stored: Summary | None
) -> Record | None:
    """The user turn of the run that is under way where `records`, read from `after`, begin."""
    if not after or (records and view.tag_of(records[0].event) == "user"):
        return None
    if stored and stored.upto == after and stored.turn:
        return turn_at(chat, stored.turn)
    return next((turn for turn in user_turns(chat, seen) if turn.seq <= after), None)


def turn_at(chat: Session, seq: int | None) -> Record | None:
    record = record_at(chat, seq or 0)
    return record if record and view.tag_of(record.event) == "user" else None


def last_run(records: list[Record]) -> list[Record]:
    for at in range(len(records) - 1, -1, -1):
        if view.tag_of(records[at].event) == "user":
            return records[at:]
    return records
