import pytest

import kernel


@pytest.fixture
def memory():
    with kernel.open(":memory:") as log:
        yield log


@pytest.fixture
def talk(memory):
    """A session of Kim's with instructions, where the backend does not matter."""
    chat = memory.session("talk", user="kim")
    chat.system("You are the stock assistant.")
    return chat
