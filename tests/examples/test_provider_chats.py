import json
import runpy
from pathlib import Path

import pytest

import kernel
import projections
from tests.kernel.formats import samples
from tests.kernel.formats.sdks import Server

EXAMPLES = Path(__file__).parents[2] / "examples"
NAMES = {"openai-responses": "openai", "anthropic": "anthropic", "gemini": "gemini"}

pytestmark = pytest.mark.parametrize("format", NAMES)


@pytest.fixture
def start(format, path, monkeypatch):
    """Runs the example with these lines typed, then Ctrl+C, and gives the requests it sent."""
    monkeypatch.setenv("KERNEL_LOG", str(path))

    def run(typed, *replies):
        def read(prompt):
            if not typed:
                raise KeyboardInterrupt
            return typed.pop(0)

        monkeypatch.setattr("builtins.input", read)
        server = Server(format, *replies)
        runpy.run_path(str(EXAMPLES / f"{NAMES[format]}_chat.py"))["main"](server.client)
        return server.requests

    return run


def test_it_uses_its_tool_and_remembers_across_restarts(format, start, path, capsys):
    call = samples.response(format, call=("local_time", '{"zone":"UTC"}', {"zone": "UTC"}))
    start(["", "I am Kim. The time?"], call, samples.response(format, "Noon, Kim."))
    assert "> Noon, Kim." in capsys.readouterr().out
    with kernel.open(path) as log:
        (result,) = [r.event for r in log.read() if isinstance(r.event, kernel.ToolResult)]
    assert not result.failed
    (request,) = start(["Who am I?"], samples.response(format, "Kim."))
    for remembered in ("Answer briefly", "I am Kim", result.output, "Noon, Kim.", "Who am I?"):
        assert remembered in json.dumps(request)


def test_ctrl_c_during_a_model_call_ends_cleanly_and_the_next_start_works(format, start, path):
    start(["first"], KeyboardInterrupt())
    start(["second"], samples.response(format, "ok"))
    with kernel.open(path) as log:
        runs = projections.runs(log)
    assert (runs.failed, runs.completed) == (1, 1)
