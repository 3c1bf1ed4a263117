import itertools

import pytest

import kernel


@pytest.fixture
def new_chat():
    """Makes empty sessions in memory: formats are the same on every backend."""
    names = map(str, itertools.count())
    with kernel.open(":memory:") as log:
        yield lambda: log.session(next(names))


@pytest.fixture
def chat(new_chat):
    return new_chat()
