"""Undo, forks and child sessions. Each is a new event: nothing is changed or copied."""

from hashlib import sha256
from itertools import count, islice

from ..errors import CorruptLog, InvalidInput, NotFound
from ..events import Child, Event, Fork, Parent, Record, State, tag_of
from ..folds.calls import calls_in, pending, uncertain_error
from ..inputs import MAX_NAME, check_count, check_name
from ..journal import blocks
from ..journal.family import parent_of
from ..journal.pages import owner_of
from ..journal.stream import Stream
from ..journal.view import View
from ..store.base import first_free
from ..store.chain import Head
from . import guard
from .outcomes import require_not_running


def undo(stream: Stream, runs: int) -> Record:
    check_count("runs", runs, least=1)

    def decide(view: View) -> list[Event]:
        turns = list(islice((r for r in view.backward() if tag_of(r.event) == "user"), runs))
        if len(turns) < runs:
            raise InvalidInput(
                f'Session "{stream.id}" has {len(turns)} run(s) in its history, so {runs} cannot '
                "be undone."
            )
        first = turns[-1].seq
        if any(_is_checkpoint(record.event) for record in view.read(first)):
            raise InvalidInput(
                f'Session "{stream.id}" is a LangGraph thread, whose next turn would bring the '
                "run back. Invoke the graph from an earlier checkpoint instead."
            )
        calls = calls_in(view.history(first - 1, nested=True)).values()
        for call in calls:
            require_not_running(stream, view, call)
        if doubts := pending(call for call in calls if call.doubt not in (None, "equal")):
            raise uncertain_error(stream.id, doubts)
        return [view.undo_of(first, view.seq)]

    return stream.transact(decide)[0]


def _is_checkpoint(event: Event) -> bool:
    return type(event) is State and (event.framework, event.kind) == ("langgraph", "checkpoint")


def fork(stream: Stream, upto: int | None, id: str | None) -> Stream:
    store, head = stream.store, stream.head()
    if head is None:
        raise NotFound(f'Session "{stream.id}" has no events, so there is nothing to fork.')
    upto = head.seq if upto is None else upto
    if type(upto) is not int or not 1 <= upto <= head.seq:
        raise InvalidInput(
            f'Session "{stream.id}" has events 1 to {head.seq}. Fork at one of them.'
        )
    parent = owner_of(store, head, upto)
    found = store.rows_of(parent, upto - 1, upto, 1)
    if not found:
        raise CorruptLog(f'Event {upto} of session "{parent}" is missing. Fork at another.')
    row = found[0][1]
    while True:
        name = id or _free_name(stream)
        with store.exclusive(name):
            if store.head(name) is None:
                user = (store.head(stream.id) or head).user
                start = Head(name, user, parent, upto, upto, row.run, row.hash)
                store.create_session(start)
                branch = Stream(stream.journal, name, user or None)
                branch.append(Fork(parent, upto), head=start)
                return branch
        if id is not None:
            raise InvalidInput(f'Session "{id}" exists already. Give the fork a new id.')


def _free_name(stream: Stream) -> str:
    stem, cache = f"{stream.id[: MAX_NAME - 20]}-fork-", stream.journal.cache
    taken = cache.get(key := ("forks", stem)) or 0
    number = first_free(lambda n: bool(stream.store.head(f"{stem}{n}")), taken)
    cache.put(key, number - 1, len(stem))
    return f"{stem}{number}"


def child(stream: Stream, name: str) -> Stream:
    """The child of this name of the call that is running, or else of the current run."""
    attempt = guard.running_in(stream)
    block = blocks.find(stream.journal, stream.id)
    state = stream.now().state
    # A retry of an earlier run, or a worker that was replaced, still means its own run.
    own = block and (block.past or block.current == block.run)
    turn, run = (block.turn, block.run) if block and own else (state.turn, state.run)
    return child_at(stream, name, run, turn, attempt.seq if attempt else None)


def child_at(stream: Stream, name: str, run: int, turn: int, call: int | None) -> Stream:
    """The child of the call at seq `call`, or else of the run whose user turn is at seq `turn`."""
    check_name("child's name", name)
    wanted = f"{stream.id}/{name}-{call or turn}"
    if len(wanted) > MAX_NAME - 10:
        wanted = f"{wanted[: MAX_NAME - 30]}-{sha256(wanted.encode()).hexdigest()[:16]}"
    ids = (wanted if number == 1 else f"{wanted}~{number}" for number in count(1))
    return next(filter(None, (adopt(stream, Child(id, name, run, call)) for id in ids)))


def adopt(stream: Stream, link: Child) -> Stream | None:
    """Make `link.session` a child of `stream`. None if that id is another session's."""
    found = Stream(stream.journal, link.session)
    if found.head() is None:
        # The parent hears first, so that no crash leaves a child that its erasure would miss.
        key = f"child {sha256(link.session.encode()).hexdigest()}"
        (record,) = stream.append(link, key=key)
        Stream(stream.journal, link.session, stream.user_id()).append(
            Parent(stream.id, record.seq), key="parent"
        )
    if parent_of(found) != stream.id:
        return None
    return Stream(stream.journal, link.session, stream.user_id())


def join_caller(stream: Stream, name: str | None = None) -> None:
    """Make a new session that begins inside a tool a child of that call, unless it is another's."""
    if (attempt := guard.current.get()) is None or stream.head() is not None:
        return
    parent = attempt.stream
    if blocks.same_log(parent.journal, stream.journal) and stream.user in (None, parent.user_id()):
        adopt(parent, Child(stream.id, name or attempt.name, parent.now().state.run, attempt.seq))
