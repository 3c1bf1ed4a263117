import pytest

import kernel


@pytest.fixture
def file(tmp_path):
    return tmp_path / "history.json"


@pytest.fixture
def memory():
    with kernel.open(":memory:") as log:
        yield log
