import openai
import pytest

import kernel
from tests.provider import Provider


@pytest.fixture(scope="module")
def _server():
    with Provider() as server:
        yield server
        server.shutdown()


@pytest.fixture
def provider(_server):
    _server.script.clear()
    _server.requests.clear()
    return _server


@pytest.fixture(scope="module")
def client(_server):
    return openai.OpenAI(base_url=_server.url + "/v1", api_key="header-only-key")


@pytest.fixture
def memory():
    with kernel.open(":memory:") as log:
        yield log.session()
