"""Child sessions: the work of a sub-agent, tied to the run or the call that began it."""

from hashlib import sha256
from itertools import count

from ..events import Child, Parent
from ..inputs import MAX_NAME, check_name
from ..journal import blocks
from ..journal.family import parent_of
from ..journal.stream import Stream
from . import guard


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
    for number in count(1):
        id = wanted if number == 1 else f"{wanted}~{number}"
        if adopted := adopt(stream, Child(id, name, run, call)):
            return adopted
    raise AssertionError("the names never run out")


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
    """A new session that begins inside a tool becomes a child of that call, if its user agrees."""
    if (attempt := guard.current.get()) is None or stream.head() is not None:
        return
    parent = attempt.stream
    if blocks.same_log(parent.journal, stream.journal) and stream.user in (None, parent.user_id()):
        adopt(parent, Child(stream.id, name or attempt.name, parent.now().state.run, attempt.seq))
