import os
import signal
import threading
import time
import warnings
from functools import partial
from typing import Annotated

import pytest
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.tools import InjectedToolCallId
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import create_react_agent
from langgraph.types import Command, RetryPolicy, interrupt

import kernel
import projections
from kernel.adapters.langgraph import KernelSaver
from tests.kernel.adapters.langgraph_agent import (
    Scripted,
    agent,
    ainvoke,
    builder,
    invoke,
    say,
    thread,
)

BOTH = [("a", "refund", {"order": "A"}), ("b", "refund", {"order": "B"})]


@pytest.fixture
def memory():
    with kernel.open(":memory:") as log:
        yield log


@pytest.fixture
def paid():
    return []


@pytest.fixture
def refund(paid):
    def refund(order: str):
        """Pay an order back."""
        paid.append(order)
        return f"refunded {order}"

    return refund


def react(saver, script, tools, **options):
    """LangGraph's own agent, which sends each call to the tool node as a task of its own."""
    model = script if isinstance(script, Scripted) else Scripted(script=script)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        return create_react_agent(model, saver.tool_node(tools), checkpointer=saver, **options)


@pytest.mark.parametrize("make", [agent, react])
@pytest.mark.parametrize("run", [invoke, ainvoke])
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs os.fork")
def test_a_kill_with_one_refund_paid_and_one_in_flight_pays_nothing_twice(path, make, run):
    bank = path.parent.parent / "bank"

    def refund(order: str):
        """Pay an order back."""
        with bank.open("a") as file:
            file.write(order)
        if order == "B" and child == 0:
            while not any(isinstance(r.event, kernel.ToolResult) for r in log.read()):
                time.sleep(0.005)
            os.kill(os.getpid(), signal.SIGKILL)
        return f"refunded {order}"

    if (child := os.fork()) == 0:
        try:
            log = kernel.open(path)
            run(make(KernelSaver(log), [BOTH], [refund]), {"messages": ["Refund A and B"]})
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL

    with kernel.open(path) as log:
        graph = make(KernelSaver(log), ["Both are done"], [refund])
        with pytest.raises(kernel.UncertainCall) as doubt:
            run(graph, None)
        (call,) = doubt.value.calls
        assert call.arguments == {"order": "B"}
        log.session("chat").settle(call.seq, output="B went through")
        messages = run(graph, None)["messages"]
        assert [m.content for m in messages[2:]] == [
            "refunded A",
            "B went through",
            "Both are done",
        ]
        assert sorted(bank.read_text()) == ["A", "B"]
        assert sum(isinstance(r.event, kernel.ToolResult) for r in log.read()) == 2
        assert not any(isinstance(r.event, kernel.Failure) for r in log.read())
        assert projections.runs(log).completed == 1


def stopped(log, paid, mark=lambda tool: tool, **options):
    """A graph whose one refund was interrupted after it had paid."""

    @mark
    def refund(order: str):
        """Pay an order back."""
        paid.append(kernel.idempotency_key())
        if len(paid) == 1:
            raise KeyboardInterrupt
        return "refunded"

    graph = agent(KernelSaver(log), [BOTH[:1], "Done"], [refund], **options)
    with pytest.raises(KeyboardInterrupt):
        say(graph, "Refund A")
    return graph


def test_an_error_handler_does_not_swallow_the_doubt(log, paid):
    graph = stopped(log, paid, handle_tool_errors=True)
    with pytest.raises(kernel.UncertainCall, match="tool_node"):
        invoke(graph, None)
    log.session("chat").settle(log.session("chat").pending()[0].seq, allow=True)
    assert invoke(graph, None)["messages"][2].content == "refunded"


def test_a_subgraph_resumes_at_its_call_in_doubt(memory, paid):
    def refund(order: str):
        """Pay an order back."""
        paid.append(order)
        raise KeyboardInterrupt

    saver = KernelSaver(memory)
    inner = builder(Scripted(script=[BOTH[:1], "Done"]), saver.tool_node([refund])).compile()
    graph = StateGraph(MessagesState).add_node("inner", inner, retry_policy=RetryPolicy())
    graph = graph.add_edge(START, "inner").compile(checkpointer=saver)
    with pytest.raises(KeyboardInterrupt):
        say(graph, "Refund A")
    with pytest.raises(kernel.UncertainCall) as doubt:
        invoke(graph, None)
    memory.session("chat").settle(doubt.value.calls[0].seq, output="paid")
    assert [m.content for m in invoke(graph, None)["messages"][2:]] == ["paid", "Done"]
    assert paid == ["A"]


def test_the_doubt_can_be_reported_to_the_model(memory, paid):
    told = invoke(stopped(memory, paid, uncertain="report"), None)["messages"][2]
    assert (told.status, len(paid)) == ("error", 1)
    assert "may have run" in told.content


def test_a_repeatable_tool_runs_again_with_the_same_key(memory, paid):
    invoke(stopped(memory, paid, kernel.repeatable), None)
    assert paid == [paid[0]] * 2


def test_an_edit_before_an_uncertain_call_keeps_it_uncertain(memory, paid):
    graph = stopped(memory, paid)
    turn = graph.get_state(thread()).values["messages"][0]
    graph.update_state(thread(), {"messages": [turn.model_copy(update={"content": "Refund!"})]})
    assert [call.uncertain for call in memory.session("chat").pending()] == [True]
    with pytest.raises(kernel.UncertainCall):
        invoke(graph, None)


def test_time_travel_reuses_the_result_of_a_call_that_ran(memory, refund, paid):
    graph = agent(KernelSaver(memory), [BOTH, "Done", "Done again"], [refund])
    first = say(graph, "Refund A and B")
    before = next(s for s in graph.get_state_history(thread()) if s.next == ("tools",))
    again = invoke(graph, None, before.config)["messages"]
    assert again[:-1] == first[:-1]
    assert sorted(paid) == ["A", "B"]
    assert sum(isinstance(r.event, kernel.ToolResult) for r in memory.read()) == 2


def test_a_later_call_with_the_same_id_and_arguments_runs(memory, refund, paid):
    say(agent(KernelSaver(memory), [BOTH[:1], BOTH[:1], "Done"], [refund]), "Twice")
    assert paid == ["A", "A"]


def test_a_call_that_a_person_edited_runs_as_edited(memory, refund, paid):
    saver = KernelSaver(memory)
    graph = builder(Scripted(script=[BOTH[:1], "Done"]), saver.tool_node([refund]))
    graph = graph.compile(checkpointer=saver, interrupt_before=["tools"])
    asked = say(graph, "Refund A")[-1]
    asked.tool_calls[0]["args"]["order"] = "C"
    graph.update_state(thread(), {"messages": [asked]})
    invoke(graph, None)
    assert paid == ["C"]
    assert projections.runs(memory).tool_calls == 1
    assert projections.usage(memory).input == 20
    assert list(projections.failures(memory)) == []


def test_an_exception_goes_to_the_model_and_the_log_keeps_its_traceback(memory):
    def refund(order: str):
        """Pay an order back."""
        raise ValueError("no such order")

    graph = agent(KernelSaver(memory), [BOTH[:1], "Sorry"], [refund])
    turn, _, told, _ = say(graph, "Refund A")
    assert (told.status, told.content) == ("error", "ValueError: no such order")
    (result,) = [r.event for r in memory.read() if isinstance(r.event, kernel.ToolResult)]
    assert result.error_type == "ValueError"
    assert "in refund" in result.traceback
    assert result.duration > 0

    graph.update_state(thread(), {"messages": [turn.model_copy(update={"content": "Refund!"})]})
    assert memory.session("chat").pending() == []
    assert [group.count for group in projections.failures(memory)] == [1]


@pytest.mark.parametrize("run", [invoke, ainvoke])
def test_one_approval_pays_for_one_call(memory, paid, run):
    def refund(order: str):
        """Pay an order back, if a person agrees."""
        if interrupt(order) == "yes":
            paid.append(order)
        return "handled"

    graph = agent(KernelSaver(memory), [BOTH, "Done"], [refund])
    (question,) = run(graph, {"messages": ["Refund A and B"]})["__interrupt__"]
    assert not any(call.uncertain for call in memory.session("chat").pending())
    assert run(graph, Command(resume="yes"))["messages"][-1].content == "Done"
    assert paid == [question.value]


def test_a_call_that_had_not_asked_cannot_take_the_approval(memory, paid):
    resumed, other_asked = threading.Event(), threading.Event()

    @kernel.repeatable
    def refund(order: str):
        """Pay an order back, if a person agrees."""
        if order == "B" and not resumed.is_set():
            raise KeyboardInterrupt
        if order == "A" and resumed.is_set():
            other_asked.wait(5)
        try:
            paid.append((order, interrupt(order)))
        finally:
            if order == "B":
                other_asked.set()

    graph = agent(KernelSaver(memory), [BOTH, "Done"], [refund])
    assert invoke(graph, {"messages": ["Go"]})["__interrupt__"][0].value == "A"
    resumed.set()
    invoke(graph, Command(resume="yes"))
    assert paid == [("A", "yes")]


def test_a_command_from_a_tool_is_given_again_without_running_it(memory, paid):
    def refund(order: str, id: Annotated[str, InjectedToolCallId]):
        """Pay an order back."""
        paid.append(order)
        return Command(update={"messages": [ToolMessage("paid", tool_call_id=id), AIMessage("!")]})

    graph = agent(KernelSaver(memory), [BOTH[:1], "Done", "Done"], [refund])
    say(graph, "Refund A")
    before = next(s for s in graph.get_state_history(thread()) if s.next == ("tools",))
    messages = invoke(graph, None, before.config)["messages"]
    assert [m.content for m in messages[2:]] == ["paid", "!", "Done"]
    assert paid == ["A"]


def test_a_call_in_a_reply_that_was_cut_off_does_not_run(memory, refund, paid):
    calls = [{"id": "a", "name": "refund", "args": {"order": "A"}}]
    cut = AIMessage("", tool_calls=calls, response_metadata={"finish_reason": "length"})
    assert "cut off" in say(agent(KernelSaver(memory), [cut, "Oh"], [refund]), "Go")[2].content
    assert paid == []


def test_a_call_whose_secret_was_masked_runs_only_while_the_real_one_is_at_hand(refund, paid):
    secret = "sk-proj-" + "aB3dE6gH9jK2mN5p" * 3
    script = [[("a", "refund", {"order": secret})], "Done"]
    with kernel.open(":memory:", redact=True) as log:
        say(agent(KernelSaver(log), script, [refund]), "Go", "live")
        graph = agent(KernelSaver(log), script, [refund])
        say(graph, "Go", interrupt_before=["tools"])
        assert "was not run" in invoke(graph, None)["messages"][2].content
    assert paid == [secret]


def test_it_refuses_to_run_tools_where_it_could_not_keep_its_promise(memory, refund, paid):
    with pytest.raises(kernel.InvalidInput, match="durability"):
        say(agent(KernelSaver(memory), [BOTH], [refund]), "Go", durability="exit")
    node = KernelSaver(memory).tool_node([refund], handle_tool_errors=True)
    graph = builder(Scripted(script=[BOTH]), node).compile(checkpointer=InMemorySaver())
    with pytest.raises(kernel.InvalidInput, match="checkpointer=saver"):
        say(graph, "Go")
    assert paid == []


@pytest.mark.parametrize("run", [invoke, ainvoke])
def test_the_model_is_sent_a_context_within_its_budget(memory, refund, run):
    saver, model = KernelSaver(memory), Scripted(script=["word " * 60] * 12)
    prompt = saver.model_input(partial(projections.context, budget=600), system="Be brief.")
    graph = react(saver, model, [refund], prompt=prompt)
    for number in range(12):
        state = run(graph, {"messages": [f"Question {number}"]})

    sent, chat = model.asked[-1], memory.session("chat")
    assert len(state["messages"]) == 24 > len(sent)
    assert (sent[0].content, sent[-1].content) == ("Be brief.", "Question 11")
    last = [r for r in chat.events() if isinstance(r.event, kernel.Reply)][-1]
    explained = projections.explain(chat, last.seq)
    assert explained.exact
    assert explained.tokens <= 600
    assert [m["content"] for m in explained.to("openai")["messages"]] == [m.content for m in sent]


def test_signed_reasoning_goes_back_while_nothing_has_been_cut(memory, refund):
    thinking = [{"type": "thinking", "thinking": "Hm", "signature": "c2ln"}]
    calls = [{"id": "a", "name": "refund", "args": {"order": "A"}}]
    saver, model = (
        KernelSaver(memory),
        Scripted(script=[AIMessage(thinking, tool_calls=calls), "Ok"]),
    )
    say(react(saver, model, [refund], prompt=saver.model_input(projections.context)), "Go")
    assert model.asked[-1][1].content == thinking
