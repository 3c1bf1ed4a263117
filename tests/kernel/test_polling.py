import asyncio
import random
import time

import pytest

from kernel import polling


@pytest.fixture(params=["sync", "async"])
def poll(request):
    if request.param == "sync":
        return polling.poll
    return lambda ready, seconds: asyncio.run(polling.apoll(ready, seconds))


def test_polling_stops_as_soon_as_it_is_ready(poll):
    answers = [False, False, True, False]
    assert poll(lambda: answers.pop(0), 60)
    assert answers == [False]


def test_with_no_time_there_is_exactly_one_try(poll):
    answers = [False, True]
    assert not poll(lambda: answers.pop(0), 0)
    assert answers == [True]


def test_giving_up_takes_the_whole_time_and_leaves_a_seeded_generator_alone(poll):
    state, start = random.getstate(), time.monotonic()
    assert not poll(lambda: False, 0.03)
    assert time.monotonic() - start >= 0.03
    assert random.getstate() == state
