"""Under each framework, with no option: limits stop a run, and a crashed one is resumed."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from typing import TypedDict

import pytest
from agents import RunConfig, Runner, function_tool
from langchain.agents import create_agent
from langchain.agents.middleware import ModelFallbackMiddleware, ModelRetryMiddleware
from langchain_core.messages import AIMessage
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import RetryPolicy, interrupt
from pydantic_ai import DeferredToolRequests, RunContext, Tool

import kernel
import projections
from kernel import Limits
from kernel.adapters.langgraph import KernelSaver
from kernel.adapters.openai_agents import KernelSession
from tests import processes
from tests.kernel.adapters import agents_agent, langgraph_agent, pydantic_agent
from tests.kernel.adapters.langgraph_agent import Scripted, thread
from tests.kernel.adapters.test_no_effect_twice import (
    agents_sdk,
    agents_sdk_streamed,
    asks,
    langchain,
    pydantic_ai,
)

QUIET = RunConfig(tracing_disabled=True)


async def own_graph(chat, text, script, tools=()):
    graph = langgraph_agent.agent(KernelSaver(chat.log), script, tools)
    await asyncio.to_thread(graph.invoke, text and {"messages": [text]}, thread(chat.id))


every = pytest.mark.parametrize(
    "run", [agents_sdk, agents_sdk_streamed, pydantic_ai, langchain, own_graph]
)


def go_on(run, chat, script, tools):
    """The handler on each framework's page."""
    if run in (langchain, own_graph):
        model, saver = Scripted(script=script), KernelSaver(chat.log)
        if run is langchain:
            return create_agent(model, tools, checkpointer=saver).ainvoke(None, thread(chat.id))
    return run(chat, [] if run in (agents_sdk, agents_sdk_streamed) else None, script, tools)


def refund(order: str):
    """Pay an order back."""
    return "paid"


class Runaway:
    """The script of a model that never stops."""

    def __init__(self):
        self.calls = 0
        self.script = [self._again] * 9

    def _again(self, sent):
        self.calls += 1
        return asks()


def limited(target=":memory:", **limits):
    return kernel.open(target, limits=Limits(**limits))


def stopped(work, match=None):
    with pytest.raises(kernel.LimitExceeded, match=match) as raised:
        asyncio.run(work) if asyncio.iscoroutine(work) else work()
    assert type(raised.value) is kernel.LimitExceeded


@pytest.mark.parametrize("limits", [{"steps": 2}, {"tokens": 30}])
@every
def test_a_run_stops_at_its_limit_and_only_a_new_one_renews_it(path, run, limits):
    for text, calls in (("Go", 2), (None, 0), ("Again", 2)):
        with limited(path, **limits) as log:
            chat, model = log.session("chat"), Runaway()
            given = model.script, [refund]
            stopped(run(chat, text, *given) if text else go_on(run, chat, *given))
            assert model.calls == calls
            kinds = projections.failures(log).by_kind
            assert projections.resume(log, pytest.fail) == []
    assert (kinds["limit_exceeded"], kinds["run_failed"]) == (3, 0)


@every
def test_a_run_that_ends_at_its_limit_leaves_the_next_one_free(target, run):
    with limited(target, steps=2) as log:
        for text in ("One", "Two"):
            asyncio.run(run(log.session("chat"), text, [asks(), "Done"], [refund]))
        assert projections.runs(log).completed == 2
        assert projections.usage(log).input == 40


@pytest.mark.parametrize("run", [agents_sdk, agents_sdk_streamed, pydantic_ai])
def test_a_model_with_no_price_is_not_called_under_a_limit_on_cost(run):
    with limited(cost=1) as log:
        stopped(run(log.session(), "Go", (model := Runaway()).script), "price of scripted")
        assert (model.calls, projections.failures(log).by_kind["limit_exceeded"]) == (0, 1)


async def as_a_child(run, chat, script):
    await run(chat.child("clerk"), "Please", script, [refund])


async def with_no_session(run, chat, script):
    await Runner.run(agents_agent.agent(script, [refund]), "Please", run_config=QUIET)


async def with_no_capability(run, chat, script):
    await pydantic_agent.agent(script, [refund]).run("Please")


async def as_a_subgraph(run, chat, script, checkpointer=None):
    clerk = create_agent(Scripted(script=script), [refund], checkpointer=checkpointer)
    await clerk.ainvoke({"messages": ["Please"]})


async def with_no_saver(run, chat, script):
    await as_a_subgraph(run, chat, script, checkpointer=False)


@pytest.mark.parametrize(
    ("run", "clerk"),
    [
        *((run, as_a_child) for run in (agents_sdk, pydantic_ai, langchain)),
        (agents_sdk, with_no_session),
        (agents_sdk, "as_tool"),
        (agents_sdk_streamed, "as_tool"),
        (pydantic_ai, with_no_capability),
        (langchain, as_a_subgraph),
        (langchain, with_no_saver),
    ],
)
def test_a_sub_agent_is_stopped_by_its_callers_limit_and_stops_it(run, clerk):
    async def ask(input: str):
        """Have a clerk do it."""
        await clerk(run, chat, inner.script)

    with limited(steps=3) as log:
        chat, inner, outer = log.session("chat"), Runaway(), Runaway()
        if clerk == "as_tool":
            ask = agents_agent.agent(inner.script, [refund]).as_tool("ask", "", run_config=QUIET)
        stopped(run(chat, "Go", [[("c", "ask", {"input": "Please"})], *outer.script], [ask]))
        assert (inner.calls, outer.calls) == (2, 0)
        assert projections.usage(log).input == 30
        assert [*chat.events()][-1].event.error_type == "LimitExceeded"
        assert chat.pending() == []


def test_a_delegate_on_its_callers_counter_is_counted_once():
    async def ask(ctx: RunContext):
        """Have a clerk do it."""
        clerk = pydantic_agent.agent([asks(), "Paid"], [refund])
        return (await clerk.run("Please", usage=ctx.usage)).output

    with limited(steps=4) as log:
        asyncio.run(pydantic_ai(log.session(), "Go", [[("c", "ask", {})], "Done"], [ask]))
        assert (projections.usage(log).replies, projections.usage(log).input) == (4, 40)


@pytest.mark.parametrize("form", langgraph_agent.FORMS)
def test_no_retry_fallback_or_error_handler_of_a_graph_gets_past_a_limit(form):
    with limited(steps=1) as log:
        saver, model, spare = KernelSaver(log), Runaway(), Runaway()
        helps = [ModelRetryMiddleware(), ModelFallbackMiddleware(Scripted(script=spare.script))]
        agent = create_agent(
            Scripted(script=model.script), [refund], middleware=helps, checkpointer=saver
        )
        stopped(lambda: form(agent, {"messages": ["Go"]}))

        chain = Scripted(script=model.script).with_fallbacks([Scripted(script=spare.script)])
        builder = StateGraph(MessagesState).add_edge(START, "model").add_edge("model", "model")
        builder.add_node(
            "model",
            lambda state: {"messages": [chain.invoke(state["messages"])]},
            retry_policy=RetryPolicy(),
            error_handler=lambda state: {"messages": [AIMessage("Sorry")]},
        )
        stopped(lambda: form(builder.compile(checkpointer=saver), {"messages": ["Again"]}))
        assert (model.calls, spare.calls) == (2, 0)
        assert projections.failures(log).by_kind["limit_exceeded"] == 2


@pytest.mark.parametrize("durability", ["async", "exit"])
def test_a_graph_that_keeps_no_messages_is_limited_too(durability):
    class Draft(TypedDict):
        text: str

    with limited(steps=3) as log:
        model = Scripted(script=["Better"] * 9)
        builder = StateGraph(Draft).add_edge(START, "edit").add_edge("edit", "edit")
        builder.add_node("edit", lambda state: {"text": model.invoke(state["text"]).text})
        for given, calls in (({"text": "A"}, 3), (None, 3), ({"text": "B"}, 6)):
            graph = builder.compile(checkpointer=KernelSaver(log))
            stopped(lambda: graph.invoke(given, thread(), durability=durability))  # noqa: B023
            assert len(model.asked) == calls


def test_a_message_that_a_node_writes_itself_is_no_model_call():
    with limited(steps=1, tokens=100) as log:
        builder = StateGraph(MessagesState).add_edge(START, "greet").add_edge("greet", "model")
        builder.add_node("greet", lambda _: {"messages": [AIMessage("One moment.")]})
        builder.add_node("model", lambda _: {"messages": [Scripted(script=["Hi"]).invoke("Hi")]})
        graph = builder.compile(checkpointer=KernelSaver(log))
        assert langgraph_agent.say(graph, "Hello", durability="sync")[-1].text == "Hi"


def test_many_limited_graphs_share_a_small_executor():
    async def serve(log):
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(2))
        runs = (langchain(log.session(id), "Go", [asks(), "Done"], [refund]) for id in "abcdef")
        await asyncio.gather(*runs)

    with limited(steps=2) as log:
        asyncio.run(serve(log))
        assert projections.runs(log).completed == 6


@pytest.mark.parametrize("where", ["model", "tool"])
@every
def test_a_run_is_running_then_crashed_then_recovered(target, tmp_path, run, where):
    def hang(place):
        if place == where:
            (tmp_path / "hangs").touch()
            time.sleep(60)

    @kernel.tool(check=lambda call: "paid")
    def refund(order: str):
        """Pay an order back."""
        processes.note(tmp_path / "paid", order)
        hang("tool")
        return "paid"

    def work():
        script = [asks(), lambda _: hang("model")]
        asyncio.run(run(kernel.open(target).session("chat"), "Refund A", script, [refund]))

    def crashes():
        groups = projections.failures(log).groups
        return [(group.count, group.recovered) for group in groups if group.kind == "crashed"]

    def handler(chat):
        return go_on(run, chat, [lambda given: sent.append(given) or "Done"], [refund])

    worker, sent = processes.start(work), []
    try:
        processes.until((tmp_path / "hangs").exists)
        with kernel.open(target) as log:
            live = projections.status(log)
            assert ([run.session for run in live.running], live.needs_a_person) == (["chat"], False)
            assert (projections.resume(log, handler), crashes()) == ([], [])
    finally:
        processes.kill(worker)
    with kernel.open(target) as log:
        processes.until(lambda: projections.status(log).crashed, 10)
        assert crashes() == [(1, 0)]
        (outcome,) = projections.resume(log, handler)
        assert (outcome.reason, outcome.status, outcome.error) == ("crashed", "completed", None)
        assert crashes() == [(1, 1)] and not projections.status(log).needs_a_person
        assert projections.runs(log).completed == 1
    assert processes.noted(tmp_path / "paid") == ["A"]
    assert str(sent).count("Refund A") == 1 and str(sent).index("Refund A") < str(sent).index(
        "paid"
    )


def sdk_approval(chat):
    agent = agents_agent.agent([asks()], [function_tool(refund, needs_approval=True)])
    run = Runner.run(agent, "Refund A", session=KernelSession(chat), run_config=QUIET)
    assert asyncio.run(run).interruptions


def pydantic_approval(chat):
    tools, output = [Tool(refund, requires_approval=True)], [str, DeferredToolRequests]
    agent = pydantic_agent.agent([asks()], tools, output_type=output)
    assert pydantic_agent.say(agent, chat, "Refund A").output.approvals


def interrupt_in_a_tool(chat):
    def refund(order: str):
        """Pay an order back."""
        return interrupt("Sure?")

    graph = langgraph_agent.agent(KernelSaver(chat.log), [asks()], [refund])
    assert graph.invoke({"messages": ["Refund A"]}, thread())["__interrupt__"]


def interrupt_before_a_node(chat):
    graph = langgraph_agent.by_hand(KernelSaver(chat.log), [asks()], refund, interrupt_before="*")
    graph.invoke({"messages": ["Refund A"]}, thread())
    graph.invoke(None, thread())
    assert graph.get_state(thread()).next == ("tools",)


@pytest.mark.parametrize(
    "pause", [sdk_approval, pydantic_approval, interrupt_in_a_tool, interrupt_before_a_node]
)
def test_a_run_that_waits_for_a_person_is_left_alone(path, pause):
    def work():
        pause(kernel.open(path).session("chat"))
        processes.kill()

    assert processes.wait(processes.start(work)) == processes.KILLED
    with kernel.open(path) as log:
        found = projections.status(log)
        assert found.crashed == found.running == found.failures == []
        assert projections.resume(log, lambda chat: None) == []
