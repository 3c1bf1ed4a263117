import contextlib
import gc
import importlib.util
import io
import json
import os
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import kernel

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

os.environ["OPENAI_AGENTS_DISABLE_TRACING"] = "1"
os.environ["LANGSMITH_TRACING"] = "false"
os.environ.pop("KERNEL_LOG", None)
# With a key given, no test and no process that it starts goes to the user's data folder for one.
os.environ["KERNEL_KEY"] = "the key of the tests"

pytest_plugins = ["tests.chromium", "tests.postgres_server"]


def pytest_collection_modifyitems(items):
    for item in items:
        if os.name != "posix" and (marker := item.get_closest_marker("posix")):
            item.add_marker(pytest.mark.skip(f"needs {marker.args[0]}"))


def pytest_collection_finish():
    # The SDKs leave a million objects that every full collection, and every fork, would pay for.
    gc.freeze()


@pytest.fixture
def path(tmp_path):
    """Where a new SQLite log can go."""
    return tmp_path / "data" / "log.db"


@pytest.fixture(params=["sqlite", "postgres"])
def target(request, path):
    """Where a new log can go, on each backend."""
    return str(path) if request.param == "sqlite" else request.getfixturevalue("postgres_url")


@pytest.fixture
def log(target):
    with kernel.open(target) as opened:
        yield opened


@pytest.fixture
def chat(log):
    return log.session("chat")


@pytest.fixture(scope="session")
def corpus():
    if not os.environ.get("KERNEL_CORPUS"):
        pytest.skip("$KERNEL_CORPUS does not name the folder of real transcripts")
    return Path(os.environ["KERNEL_CORPUS"]).resolve()


@pytest.fixture(scope="session")
def rules(corpus):
    """The corpus's checker of provider requests."""
    spec = importlib.util.spec_from_file_location("rules", corpus / "tools" / "request_rules.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@dataclass
class Printed:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def lines(self):
        return [json.loads(line) for line in self.out.split("\n") if line]


@pytest.fixture
def cli(monkeypatch):
    """Run the `kernel` command in this process."""
    from cli.main import run

    def invoke(*arguments, input=None):
        data = input.encode() if isinstance(input, str) else input or b""
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data), encoding="utf-8"))
        out, err = (
            io.TextIOWrapper(io.BytesIO(), "utf-8", newline="\n", write_through=True)
            for _ in range(2)
        )
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            code = run([str(argument) for argument in arguments])
        return Printed(code, out.buffer.getvalue().decode(), err.buffer.getvalue().decode())

    return invoke
