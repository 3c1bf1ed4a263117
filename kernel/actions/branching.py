"""Undo and fork. Both are new events: nothing is changed or copied."""

from itertools import count, islice
from typing import TYPE_CHECKING

from .. import appending, view
from ..errors import CorruptLog, InvalidInput, NotFound
from ..events import Event, Fork, Record
from ..folds.calls import open_calls, uncertain_error
from ..inputs import MAX_NAME, check_count
from ..journal.pages import lineage
from ..store.chain import Head

if TYPE_CHECKING:
    from ..session import Session


def undo(chat: "Session", runs: int) -> Record:
    check_count("runs", runs, least=1)

    def decide(last: int) -> list[Event]:
        newest_first = (r for r in view.backward(chat) if view.tag_of(r.event) == "user")
        turns = list(islice(newest_first, runs))
        if len(turns) < runs:
            raise InvalidInput(
                f'Session "{chat.id}" has {len(turns)} run(s) in its history, so {runs} cannot '
                "be undone."
            )
        first = turns[-1].seq
        calls = open_calls(view.standing(chat, first - 1, nested=True))
        if doubts := [call for call in calls if call.uncertain]:
            raise uncertain_error(chat, doubts)
        return [view.retract(chat, first, last)]

    return chat._transact(decide)[0]


def fork(chat: "Session", upto: int | None, id: str | None) -> "Session":
    log, store, head = chat.log, chat.log._store, chat._head()
    appending.check_user(head, chat._user)
    if head is None:
        raise NotFound(f'Session "{chat.id}" has no events, so there is nothing to fork.')
    upto = head.seq if upto is None else upto
    if type(upto) is not int or not 1 <= upto <= head.seq:
        raise InvalidInput(f'Session "{chat.id}" has events 1 to {head.seq}. Fork at one of them.')
    parent = lineage(store, head, upto - 1, upto)[0][0]
    found = store.rows_of(parent, upto - 1, upto, 1)
    if not found:
        raise CorruptLog(f'Event {upto} of session "{parent}" is missing. Fork at another.')
    row = found[0][1]
    stem = chat.id[: MAX_NAME - 20]
    names = [id] if id is not None else (f"{stem}-fork-{number}" for number in count(1))
    for name in names:
        branch = log.session(name)
        if branch._head():
            continue
        with store.exclusive(name):
            if store.head(name) is None:
                user = (store.head(chat.id) or head).user
                store.create_session(Head(name, user, parent, upto, upto, row.run, row.hash))
                tip = appending.Tip(upto, row.hash, row.run)
                appending.commit(branch, tip, appending.encode(branch, [Fork(parent, upto)]))
                branch._user = user or None
                return branch
    raise InvalidInput(f'Session "{id}" exists already. Give the fork a new id.')
