from tests.kernel.capture.conftest import _server, client, provider  # noqa: F401
