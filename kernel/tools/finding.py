"""Finding the calls that have no result."""

from collections import defaultdict

from msgspec.structs import replace

from ..events import Fork, PendingCall, Retraction, ToolCall, call_of, tag_of
from ..folds.calls import open_calls
from ..inputs import RESERVED
from ..journal.journal import Journal
from ..journal.pages import log_records
from ..journal.stream import Stream


def in_session(stream: Stream) -> list[PendingCall]:
    calls = open_calls(stream.at().history(nested=True))
    return [replace(call, session=stream.id) for call in calls]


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
