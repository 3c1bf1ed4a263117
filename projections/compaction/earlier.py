"""The little that a context needs from before its window: the opening, and a run's user turn."""

from collections.abc import Iterator
from itertools import takewhile

from kernel.events import Instructions, Record, Summary, tag_of
from kernel.folds.history import History
from kernel.journal.view import View

_OPENING = 16


def summary_of(record: Record | None) -> Summary | None:
    return record.event if record and isinstance(record.event, Summary) else None


def opening(view: View) -> list[Record]:
    """The instructions, and any more system messages that came before the conversation."""
    upto = min(view.seq, _OPENING)

    def read() -> list[Record]:
        prompt, first = view.instructions(), View.of_past(view, upto).history()
        more = list(takewhile(lambda record: isinstance(record.event, Instructions), first))
        return [*([prompt] if prompt else []), *view.still_visible(more)]

    return view.keep("opening", (view.revised, upto), read)


def history_after(view: View, after: int) -> list[Record]:
    """The history after a seq, less what belongs to the opening."""
    key, visible = (after, view.revised), view.visible(after)
    its_key, count, history = view.derived.get("history", (None, 0, None))
    if its_key != key or count > len(visible):
        count, history = 0, History()
    history = history.followed_by(visible[count:])
    view.derived["history"] = key, len(visible), history
    prompt = {record.seq for record in opening(view) if record.seq > after}
    records: list[Record] = history.records
    return [record for record in records if record.seq not in prompt] if prompt else records


def user_turns(view: View, after: int = 0) -> Iterator[Record]:
    """Newest first."""
    newer = takewhile(lambda record: record.seq > after, view.backward())
    return (record for record in newer if tag_of(record.event) == "user")


def pin_for(view: View, records: list[Record], after: int, stored: Summary | None) -> Record | None:
    """The user turn of the run that is under way where `records`, read from `after`, begin."""
    if not after or (records and tag_of(records[0].event) == "user"):
        return None

    def find() -> Record | None:
        if stored and stored.upto == after and stored.turn:
            return turn_at(view, stored.turn)
        return next((turn for turn in user_turns(view) if turn.seq <= after), None)

    return view.keep("pin", (view.revised, after, stored), find)


def turn_at(view: View, seq: int | None) -> Record | None:
    record = view.record(seq or 0)
    return record if record and tag_of(record.event) == "user" else None
