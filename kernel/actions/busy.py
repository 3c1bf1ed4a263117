"""Taking turns in a session, by marks that go when their worker dies.

Every run holds a share of one mark. A worker that must be alone tries to take that mark whole. A
second mark, the gate, lets only one worker at a time try that.
"""

from contextlib import ExitStack
from typing import Literal, TypeAlias

from ..errors import Busy, InvalidInput
from ..journal import blocks
from ..journal.stream import Stream
from ..polling import tries

OnBusy: TypeAlias = Literal["replace", "wait", "reject"]

# Calls are marked under their seqs, which begin at 1.
_INSIDE, _GATE = 0, -1


def check_policy(busy: object) -> None:
    if busy not in ("replace", "wait", "reject"):
        raise InvalidInput(f'busy must be "replace", "wait" or "reject", not {busy!r}.')


def enter(stream: Stream, busy: OnBusy, marks: ExitStack) -> bool:
    """Be inside a run of the session until `marks` closes. False if this one has to wait."""
    store = stream.store
    if store.options.read_only:
        return True
    with ExitStack() as gate:
        # A run inside a run must not wait for itself.
        if busy != "replace" and not blocks.around(stream.journal, stream.id):
            _take(stream, _GATE, gate, shared=False)
            with store.mark(stream.id, _INSIDE) as alone:
                if not alone and busy == "wait":
                    return False
                if not alone:
                    raise _busy(stream)
        _take(stream, _INSIDE, marks, shared=True)
    return True


def _take(stream: Stream, place: int, marks: ExitStack, shared: bool) -> None:
    """Take a mark, waiting if need be. Another worker keeps it from us only for an instant."""
    for _ in tries(max(stream.store.options.timeout, 1)):
        with ExitStack() as attempt:
            if attempt.enter_context(stream.store.mark(stream.id, place, shared=shared)):
                marks.push(attempt.pop_all())
                return
    raise _busy(stream)


def _busy(stream: Stream) -> Busy:
    seq = stream.now().seq
    return Busy(
        f'Another worker is inside a run of session "{stream.id}". Try again later, or wait for '
        'it with busy="wait".',
        session=stream.id,
        expected=seq,
        actual=seq,
    )
