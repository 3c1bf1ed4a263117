"""What `kernel capture` keeps beside a conversation goes when that, or its user, is erased."""

import pytest

import kernel
from kernel.inputs import hashed
from tests import processes
from tests.kernel.upkeep.samples import holding
from tests.provider import Provider, send_all_to

pytestmark = pytest.mark.skipif(not processes.FORKS, reason="forks the command")

# No reply asks for these calls, so no conversation owns them.
PROGRAM = """
import sys, kernel, openai

@kernel.tool
def look_up(name):
    return f"{name} has paid"

for name in sys.argv[1:]:
    turn = {"role": "user", "content": f"Write to {name}: {look_up(name)[-4:]}."}
    openai.OpenAI(api_key="k").chat.completions.create(model="m", messages=[turn])
"""


@pytest.fixture
def capture(cli, path, tmp_path_factory, monkeypatch):
    (script := tmp_path_factory.mktemp("program") / "desk.py").write_text(PROGRAM)

    def run(user, *names):
        assert cli("capture", "--log", path, "--user", user, script, *names).code == 0

    with Provider() as model:
        send_all_to(model.url, monkeypatch)
        yield lambda *words: processes.wait(processes.start(run, *words))
        model.shutdown()


def conversation_about(log, name):
    turns = (record for record in log.read() if isinstance(record.event, kernel.UserTurn))
    return next(turn.session for turn in turns if name in turn.event.text)


def called_with(log):
    calls = (record.event for record in log.read() if isinstance(record.event, kernel.ToolCall))
    return [call.arguments["name"] for call in calls]


def test_a_conversation_takes_the_calls_of_its_capture_and_of_no_other(capture, path):
    assert capture("kim", "zqfirst", "zqsecond") == capture("kim", "zqthird") == 0
    with kernel.open(path) as log:
        assert called_with(log) == ["zqfirst", "zqsecond", "zqthird"]
        log.erase(session=conversation_about(log, "zqfirst"))
        assert holding(path.parent, "zqfirst") == []
        assert conversation_about(log, "zqsecond")
        assert (called_with(log), log.verify().ok) == (["zqthird"], True)


def test_a_user_takes_the_hash_by_which_captures_know_them(capture, path):
    assert capture("kim", "zqfirst") == capture("lee", "zqfirst") == 0
    assert holding(path.parent, hashed("kim"))
    with kernel.open(path) as log:
        log.erase(user="kim")
    assert holding(path.parent, hashed("kim")) == []
    assert holding(path.parent, hashed("lee"))
    assert capture("kim", "zqfirst") == 0
