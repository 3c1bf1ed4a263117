"""Ctrl+C while a worker lets go of its marks leaves none of them held."""

import sys
import traceback
from itertools import count

import pytest

import kernel
from kernel.log import journal_of


def interrupt_inside_release(moment):
    """Ctrl+C takes effect as a function begins or a built-in one returns: here, at one of them."""
    moments = count()

    def profile(frame, event, _):
        stack = [caller.f_code.co_qualname for caller, _ in traceback.walk_stack(frame)]
        releasing = {"HeldMarks.release", "Turn.release", "Attempt.release"}.intersection(stack)
        if event in ("call", "c_return") and releasing and next(moments) == moment:
            raise KeyboardInterrupt

    sys.setprofile(profile)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_no_mark_outlives_an_interrupt_inside_its_release():
    tracebacks = []
    for moment in count():
        with kernel.open(":memory:", timeout=0) as log:
            chat = log.session()
            try:
                interrupt_inside_release(moment)
                with chat.run("Go.") as run:
                    chat.call(lambda: "done")
                break
            except KeyboardInterrupt as interrupt:
                # A prompt or a notebook keeps the traceback, and all that it refers to.
                tracebacks.append(interrupt)
            finally:
                sys.setprofile(None)
            store = journal_of(log).store
            assert not any(is_taken(store, place) for place in range(-2, 4))
    assert run.number == 1 and len(tracebacks) > 20


def is_taken(store, place):
    with store.mark("default", place) as free:
        return not free
