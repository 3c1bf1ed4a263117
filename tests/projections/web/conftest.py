import pytest

import kernel
from tests.projections.web.serving import in_a_thread, viewing


@pytest.fixture(scope="package")
def _served(tmp_path_factory):
    path = tmp_path_factory.mktemp("viewer") / "log.db"
    with kernel.open(path, durability="normal") as log, viewing(path) as viewer:
        yield log, viewer


@pytest.fixture
def shared(_served):
    """One log for most of these tests, since a server takes a while to start."""
    return _served[0]


@pytest.fixture
def viewer(_served):
    return _served[1]


@pytest.fixture
def writer(log, target):
    """A viewer of `log`, on each backend, whose pages may change it."""
    with in_a_thread(target) as viewer:
        yield viewer
