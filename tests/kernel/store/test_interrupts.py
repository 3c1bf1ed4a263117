import sys
from contextlib import suppress
from itertools import count

import pytest

import kernel
from kernel import Reply
from kernel.log import journal_of

WRITES = {
    "one": lambda chat, _: chat.append(Reply("a")),
    "batch": lambda chat, _: chat.append(Reply("a"), Reply("b")),
    "locked": lambda chat, n: chat.log.session().append(Reply("a"), Reply("b"), key=str(n)),
}


def interrupt_at(moment):
    """Ctrl+C takes effect as a function begins or a built-in one returns: here, at one of them."""
    moments = count()

    def profile(frame, event, _):
        if event in ("call", "c_return") and next(moments) == moment:
            raise KeyboardInterrupt

    sys.setprofile(profile)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("write", WRITES)
def test_an_interrupt_at_any_moment_of_an_append_leaves_nothing_held(path, write):
    options = {"durability": "normal", "timeout": 0.2}
    with kernel.open(path, **options) as log, kernel.open(path, **options) as other:
        chat, tracebacks = log.session(), []
        for moment in count():
            chat.user("go")
            try:
                interrupt_at(moment)
                WRITES[write](chat, moment)
                sys.setprofile(None)
                break
            except KeyboardInterrupt as interrupt:
                # A prompt or a notebook keeps the traceback, and all that it refers to.
                tracebacks.append(interrupt)
            other.session("other").user("not locked out")
            after = chat.reply("durable")
            assert list(other.session().events(last=1)) == [after]
        assert moment > 20
        tracebacks.clear()
        assert log.verify().ok


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("shared", [True, False])
def test_an_interrupt_at_any_moment_of_a_mark_does_not_leave_it_held(path, shared):
    with kernel.open(path) as log:
        store = journal_of(log).store
        for moment in count():
            with suppress(KeyboardInterrupt):
                interrupt_at(moment)
                with store.mark("chat", 0, shared):
                    pass
                sys.setprofile(None)
                break
            with store.mark("chat", 0) as got:
                assert got
        assert moment > 20
