"""Finding the calls that have no result."""

from collections import defaultdict

from msgspec.structs import replace

from ..events import Fork, PendingCall, Retraction, ToolCall, call_of, tag_of
from ..folds.calls import Calls, open_calls, pending
from ..folds.history import is_history, is_undo
from ..inputs import RESERVED
from ..journal.journal import Journal
from ..journal.pages import log_records
from ..journal.stream import Stream
from ..journal.view import View


def in_session(stream: Stream) -> list[PendingCall]:
    calls = open_calls(stream.at().history(nested=True))
    return [replace(call, session=stream.id) for call in calls]


def so_far(view: View) -> list[PendingCall]:
    """`in_session`, for a loop that asks at every turn: only new events are read."""
    seen, calls = view.derived.get("open calls", (0, Calls()))
    new = list(view.read(seen)) if 0 < seen <= view.seq else None
    if new is None or any(is_undo(record.event) for record in new):
        calls, new = Calls(), View.of_past(view, view.seq).history(nested=True)
    calls = calls.copy()
    for record in new:
        if is_history(record.event):
            calls.add(record)
    view.derived["open calls"] = view.seq, calls
    return [replace(call, session=view.id) for call in pending(calls.open.values())]


def in_log(journal: Journal) -> list[PendingCall]:
    """By session id. One pass over the log picks the sessions that need a closer look."""
    unanswered: dict[str, set[int | None]] = defaultdict(set)
    branched = set()
    for record in log_records(journal.store, 0):
        event, session = record.event, record.session
        if type(event) is ToolCall:
            unanswered[session].add(record.seq)
        elif type(event) is Fork or type(event) is Retraction:
            branched.add(session)
        elif session in unanswered and tag_of(event) == "tool_result":
            unanswered[session].discard(call_of(event))
            if not unanswered[session]:
                del unanswered[session]
    ids = sorted(id for id in {*unanswered, *branched} if not id.startswith(RESERVED))
    return [call for id in ids for call in in_session(Stream(journal, id))]
