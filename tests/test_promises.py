"""What a release stored opens whole."""

import json
import shutil
from pathlib import Path

import pytest
from langgraph.types import Command, interrupt

import kernel
import projections
from kernel.adapters.langgraph import KernelSaver
from kernel.store import codec
from tests.kernel.adapters.langgraph_agent import Scripted, agent, builder, thread

FIXTURES = Path(__file__).parent / "fixtures"


def holds(now, then):
    """Later releases may add fields, and must keep the ones that there were."""
    if isinstance(then, dict):
        return isinstance(now, dict) and all(k in now and holds(now[k], then[k]) for k in then)
    if isinstance(then, list):
        return len(now) == len(then) and all(map(holds, now, then))
    return now == then


@pytest.mark.parametrize("frozen", sorted(FIXTURES.glob("format-*.db")), ids=lambda p: p.name)
def test_a_frozen_log_opens_whole_and_goes_on(frozen, tmp_path):
    expected = json.loads(frozen.with_suffix(".json").read_text("utf-8"))
    with kernel.open(shutil.copy(frozen, tmp_path)) as log:
        records = json.loads(codec.dump(list(log.read())))
        assert holds(records, expected["records"])
        for session, requests in expected["histories"].items():
            history = projections.history(log.session(session))
            assert {format: history.to(format) for format in requests} == requests
        assert projections.explain(log.session("shop"), 3).exact
        for place, request in expected.get("explained", {}).items():
            session, seq = place.split()
            sent = projections.explain(log.session(session), int(seq))
            assert sent.exact and sent.to("openai") == request
        for id, texts in expected.get("threads", {}).items():
            saved = KernelSaver(log).get(thread(id))
            assert [message.content for message in saved["channel_values"]["messages"]] == texts
        assert log.session("support", user="kim").user("Still there?").seq > 1
        assert log.verify(against=expected["digest"]).ok


def test_the_frozen_logs_have_every_type_of_event():
    frozen = (json.loads(file.read_text("utf-8")) for file in FIXTURES.glob("format-*.json"))
    tags = {record["event"]["type"] for log in frozen for record in log["records"]}
    assert tags >= {*codec.TAGS.values(), "erased"}


def test_a_frozen_thread_goes_on_inside_its_paused_sub_agent(tmp_path):
    paid = []

    def refund():
        """Pay."""
        paid.append("A")

    def ask():
        """Ask a person."""
        return interrupt("Anything else?")

    def consult():
        """Hand over to the clerk."""
        return clerk.invoke({"messages": [("user", "Refund A")]})["messages"][-1].text

    with kernel.open(shutil.copy(FIXTURES / "format-1-third.db", tmp_path)) as log:
        saver = KernelSaver(log)
        clerk = builder(Scripted(script=["Paid"]), saver.tool_node([refund, ask])).compile()
        state = agent(saver, ["Done"], [consult]).invoke(Command(resume="No"), thread("paused"))
    assert ([message.text for message in state["messages"]][-2:], paid) == (["Paid", "Done"], [])
