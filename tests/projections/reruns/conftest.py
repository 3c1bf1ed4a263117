import pytest

import kernel
from tests.kernel.capture.conftest import _server, client, provider  # noqa: F401


@pytest.fixture
def memory():
    with kernel.open(":memory:") as log:
        yield log.session("desk")
