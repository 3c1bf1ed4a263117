"""What holds in the same way under each framework."""

import importlib
import os
import signal
import sys
import time
import uuid

import pytest
from msgspec.structs import replace
from pydantic_ai import ToolFailed
from pydantic_ai.capabilities import AbstractCapability

import kernel
import projections
from kernel.adapters.langgraph import KernelSaver
from tests.kernel.adapters import agents_agent, langgraph_agent, pydantic_agent

SCRIPT = [[("c1", "stock", {"part": 0})], [("c2", "stock", {"part": 7})], "12 left", "Bye"]
TURNS = ["How many?", "Thanks"]


def stock(part: int):
    """How many of a part are left."""
    if part == 0:
        raise ValueError("no part 0")
    return "12"


class TellTheModel(AbstractCapability):
    """Left alone, Pydantic AI ends the run when a tool raises."""

    async def on_tool_execute_error(self, ctx, *, error, **_):
        raise ToolFailed("It failed.") from error


def in_a_plain_loop(chat):
    script = list(SCRIPT)
    facts = {"model": "scripted", "usage": kernel.Usage(10, 5)}
    for turn in TURNS:
        with chat.run(turn):
            while not isinstance(line := script.pop(0), str):
                calls = [kernel.ToolCall(name, arguments, id) for id, name, arguments in line]
                chat.append(kernel.Reply("", **facts), *calls)
                chat.run_tools([stock])
            chat.reply(line, **facts)


def in_langgraph(chat):
    graph = langgraph_agent.agent(KernelSaver(chat.log), SCRIPT, [stock])
    for turn in TURNS:
        langgraph_agent.say(graph, turn, id=chat.id)


def in_openai_agents(chat):
    agent = agents_agent.agent(SCRIPT, [stock])
    for turn in TURNS:
        agents_agent.say(agent, chat, turn)


def in_pydantic_ai(chat):
    agent = pydantic_agent.agent(SCRIPT, [stock], capabilities=[TellTheModel()])
    for turn in TURNS:
        pydantic_agent.say(agent, chat, turn)


WAYS = [in_a_plain_loop, in_langgraph, in_openai_agents, in_pydantic_ai]


def untimed(used):
    times = {"model_time": None, "tool_time": None}
    return replace(used, rows=[replace(row, **times) for row in used.rows], **times)


def test_one_conversation_reads_the_same_from_all_four(log):
    chats = [log.session(way.__name__) for way in WAYS]
    for way, chat in zip(WAYS, chats, strict=True):
        way(chat)
    plain, *others = chats
    assert "Tool error: ValueError: no part 0" in projections.history(plain).transcript()
    counts = replace(projections.runs(plain), latest=[])
    assert (counts.completed, counts.tool_calls) == (2, 2)
    for chat in others:
        assert projections.history(chat).transcript() == projections.history(plain).transcript()
        assert replace(projections.runs(chat), latest=[]) == counts
        assert untimed(projections.usage(chat)) == untimed(projections.usage(plain))
    (group,) = projections.failures(log)
    assert (group.tool, group.count, group.sessions, group.recovered) == ("stock", 4, 4, 4)


@pytest.mark.parametrize("way", WAYS[1:])
@pytest.mark.parametrize("format", ["anthropic", "gemini"])
def test_a_plain_loop_goes_on_with_another_provider(way, format):
    log = kernel.open(":memory:")
    requests = []
    for begin in (way, in_a_plain_loop):
        begin(chat := log.session(begin.__name__))
        with chat.run("And part 8?"):
            requests.append((context := projections.context(chat)).to(format))
            chat.record({"role": "assistant", "content": "None"}, context=context)
    assert requests[0] == requests[1]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("framework", [agents_agent, pydantic_agent])
def test_a_framework_goes_on_from_any_other(way, framework):
    way(chat := kernel.open(":memory:").session("chat"))
    sent = []
    framework.say(framework.agent([lambda input: sent.append(input) or "Ok"]), chat, "More")
    assert len(results_in(sent[0])) == 2 and results_in(sent[0])[1] == "12"
    assert projections.history(chat).transcript().endswith("Bye\nUser: More\nAssistant: Ok")


@pytest.mark.parametrize("undone", [False, True])
def test_a_run_that_ends_on_a_result_reads_the_same_in_either_stored_form(undone):
    log = kernel.open(":memory:")
    for name, end in [("new", kernel.Done()), ("first release", kernel.Reply("", stop="end"))]:
        calls = [kernel.ToolCall(name, {}, name) for name in ("stock", "answer")]
        results = [kernel.ToolResult(error="down", id="stock"), kernel.ToolResult(3, id="answer")]
        chat = log.session(name)
        chat.append(kernel.UserTurn("Go"), kernel.Reply(""), *calls, *results, end)
        if undone:
            chat.user("Never mind")
            chat.undo()
    (group,) = projections.failures(log)
    assert (projections.runs(log).completed, projections.usage(log).replies) == (2, 2)
    assert group.recovered == 2


def results_in(input):
    if isinstance(input[0], dict):
        return [item["output"] for item in input if "output" in item]
    return [p.content for message in input for p in message.parts if p.part_kind == "tool-return"]


def asks_for_what_it_sees_no_result_for(input):
    seen = " ".join(results_in(input))
    orders = [order for order in "AB" if f"refunded {order}" not in seen]
    if not orders or "unknown" in seen:
        return "Done"
    return [(uuid.uuid4().hex, "refund", {"order": order}) for order in orders]


@pytest.mark.posix("os.fork")
@pytest.mark.parametrize("way_on", ["settle", "report", "new input"])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("framework", [agents_agent, pydantic_agent])
def test_a_kill_with_one_refund_paid_and_one_in_flight_pays_nothing_twice(
    path, framework, stream, way_on
):
    bank = path.parent.parent / "bank"

    def refund(order: str):
        with bank.open("a") as file:
            file.write(order)
        if order == "B" and child == 0:
            while not any(isinstance(r.event, kernel.ToolResult) for r in log.read()):
                time.sleep(0.005)
            os.kill(os.getpid(), signal.SIGKILL)
        return f"refunded {order}"

    def run(text="Refund A and B", **options):
        agent = framework.agent([asks_for_what_it_sees_no_result_for] * 3, [refund])
        framework.say(agent, log.session("chat"), text, stream=stream, **options)

    if (child := os.fork()) == 0:
        try:
            log = kernel.open(path)
            run()
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL

    with kernel.open(path) as log:
        chat, text = log.session("chat"), "Well?" if way_on == "new input" else "Refund A and B"
        with pytest.raises(kernel.UncertainCall) as doubt:
            run(text)
        (call,) = doubt.value.calls
        assert call.arguments == {"order": "B"}
        if way_on == "settle":
            chat.settle(call.seq, output="refunded B")
        run(text, uncertain="raise" if way_on == "settle" else "report")
        assert sorted(bank.read_text()) == ["A", "B"] and chat.pending() == []
        transcript = projections.history(chat).transcript()
        assert transcript.count("User: Refund") == 1 and transcript.endswith("Assistant: Done")
        assert not any(isinstance(record.event, kernel.Failure) for record in chat.events())


@pytest.mark.parametrize("framework", [agents_agent, pydantic_agent])
def test_a_call_that_never_started_runs_once_after_a_restart(chat, framework):
    paid = []

    def refund(order: str):
        paid.append(order)
        return f"refunded {order}"

    chat.user("Refund A and B")
    calls = [kernel.ToolCall("refund", {"order": order}, order) for order in "AB"]
    chat.append(kernel.Reply(""), *calls, kernel.ToolResult("refunded A", id="A"))
    agent = framework.agent([asks_for_what_it_sees_no_result_for] * 2, [refund])
    framework.say(agent, chat, "Refund A and B")
    assert paid == ["B"] and chat.pending() == []


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("framework", [langgraph_agent, agents_agent, pydantic_agent])
def test_a_doubt_inside_a_tool_stops_the_run(framework, grouped):
    log = kernel.open(":memory:")
    chat, bank = log.session("chat"), log.session("bank")
    bank.append(kernel.UserTurn("Pay"), kernel.ToolCall("pay", {}), kernel.ToolStarted(2))

    def refund():
        """Have the bank pay."""
        try:
            bank.run_tools({"pay": lambda: "paid"})
        except kernel.UncertainCall as doubt:
            raise ExceptionGroup("tasks", [doubt]) if grouped else doubt from None

    script = [[("c1", "refund", {})], "Done"]
    with pytest.raises(kernel.UncertainCall, match='"bank"'):
        if framework is langgraph_agent:
            framework.say(framework.agent(KernelSaver(log), script, [refund]), "Go")
        else:
            framework.say(framework.agent(script, [refund]), chat, "Go")
    # The Agents SDK has given the call its error by then.
    assert [call.uncertain for call in chat.pending()] == [True] * (framework is not agents_agent)


@pytest.mark.parametrize(
    ("adapter", "needs", "extra"),
    [
        ("openai_agents", "agents.memory", "openai-agents"),
        ("pydantic_ai", "pydantic_ai.capabilities", "pydantic-ai"),
    ],
)
def test_a_missing_extra_is_named(monkeypatch, adapter, needs, extra):
    monkeypatch.setitem(sys.modules, needs, None)
    monkeypatch.delitem(sys.modules, f"kernel.adapters.{adapter}")
    with pytest.raises(kernel.MissingExtra, match=extra):
        importlib.import_module(f"kernel.adapters.{adapter}")
