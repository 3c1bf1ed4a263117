"""A worker that still runs the first release takes over a framework's session from this one."""

import os
import subprocess
import sys

import pytest
from langchain_core.messages import AIMessage
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, interrupt

import kernel
import projections
from benchmarks.releases import ROOT
from kernel.adapters.langgraph import KernelSaver
from tests.kernel.adapters.langgraph_agent import Scripted, agent, builder, say, thread
from tests.test_rolling_upgrade import old_code  # noqa: F401


@pytest.fixture
def old_worker(old_code, path):  # noqa: F811
    """Calls a function of this module with the log, on the first release's code."""

    def call(function):
        program = f"import kernel, {__name__} as m; m.{function.__name__}(kernel.open(r'{path}'))"
        environment = os.environ | {"PYTHONPATH": f"{old_code}{os.pathsep}{ROOT}"}
        subprocess.run([sys.executable, "-c", program], cwd=old_code, env=environment, check=True)

    return call


def ask_for_a_number(log):
    from tests.kernel.adapters import pydantic_agent

    helper = pydantic_agent.agent([[("f", "final_result", {"response": 3})]], output_type=int)
    pydantic_agent.say(helper, log.session("chat"), "Next")


def test_a_question_asked_again_after_a_structured_answer_is_a_new_run(path, old_worker, cli):
    with kernel.open(path) as log:
        ask_for_a_number(log)
        old_worker(ask_for_a_number)
        runs = projections.runs(log)
        assert (runs.total, runs.completed, projections.usage(log).replies) == (2, 2, 2)
    assert cli("replay", "chat", "--log", path).out.count("the result is the answer") == 2


def with_a_clerk(log, script, paid, as_tool):
    """A graph whose sub-agent pays, and then asks a person."""

    def refund():
        """Pay."""
        return paid.append("A")

    def ask():
        """Ask a person."""
        return interrupt("Anything else?")

    def consult():
        """Hand over to the clerk."""
        return clerk.invoke({"messages": [("user", "Refund A")]})["messages"][-1].text

    saver = KernelSaver(log)
    clerk = builder(Scripted(script=script), saver.tool_node([refund, ask])).compile()
    if as_tool:
        return agent(saver, [[("a", "consult", {})]] if len(script) > 1 else ["Done"], [consult])
    graph = StateGraph(MessagesState).add_edge(START, "clerk")
    graph.add_node("clerk", lambda _: {"messages": [AIMessage(consult())]})
    return graph.compile(checkpointer=saver)


PAYS_THEN_ASKS = [[("r", "refund", {})], [("q", "ask", {})], "Paid"]


def try_to_resume(log):
    assert not hasattr(log.session("paused"), "score")
    for id in ("tool", "node"):
        graph, refused = with_a_clerk(log, [*PAYS_THEN_ASKS], paid := [], id == "tool"), ""
        try:
            graph.invoke(Command(resume="No"), thread(id))
        except Exception as error:
            refused = str(error)
        assert paid == [] and "Upgrade" in refused, (id, paid, refused)
    finished = agent(KernelSaver(log), ["Bye"])
    assert len(list(finished.get_state_history(thread("finished")))) > 1
    assert [m.text for m in say(finished, "Thanks", "finished")] == ["Go", "Paid", "Thanks", "Bye"]


def test_it_refuses_a_thread_until_its_sub_agent_has_finished(path, old_worker):
    def resume(id):
        graph = with_a_clerk(log, ["Paid"], paid, id == "tool")
        return graph.invoke(Command(resume="No"), thread(id))["messages"][-1].text

    paid = []
    with kernel.open(path) as log:
        for id in ("tool", "node", "finished"):
            say(with_a_clerk(log, [*PAYS_THEN_ASKS], paid, id == "tool"), "Go", id)
        assert resume("finished") == "Paid"
        old_worker(try_to_resume)
        assert (resume("tool"), resume("node"), paid) == ("Done", "Paid", ["A"] * 3)
