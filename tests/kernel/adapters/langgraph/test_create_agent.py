import asyncio
import importlib
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from langchain.agents import AgentState, create_agent
from langchain.agents.middleware import (
    HumanInTheLoopMiddleware,
    SummarizationMiddleware,
    ToolRetryMiddleware,
    after_agent,
    before_model,
    dynamic_prompt,
    wrap_model_call,
    wrap_tool_call,
)
from langchain.agents.structured_output import ToolStrategy
from langchain.tools import ToolRuntime
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import HumanMessage, RemoveMessage, SystemMessage, ToolMessage
from langchain_core.tools import tool
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.errors import EmptyInputError
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.graph.message import REMOVE_ALL_MESSAGES
from langgraph.types import Command, Send, interrupt
from msgspec.structs import replace
from pydantic import BaseModel

import kernel
import projections
from kernel.adapters.langgraph import KernelSaver, internals
from tests.kernel.adapters.langgraph_agent import (
    FORMS,
    Scripted,
    builder,
    by_hand,
    reply,
    say,
    thread,
)
from tests.kernel.upkeep.samples import heard, tamper

REFUND = [("a", "refund", {"order": "A"})]
in_every_form = pytest.mark.parametrize("run", FORMS)


class Killed(BaseException):
    pass


@pytest.fixture
def memory():
    with kernel.open(":memory:") as log:
        yield log


def make(log, script, tools=(), inner=(), guard=True, own=None, **options):
    saver = KernelSaver(log)
    middleware = [*[saver.middleware(**own or {})] * guard, *inner]
    model = script if hasattr(script, "invoke") else Scripted(script=list(script))
    return create_agent(model, tools, middleware=middleware, checkpointer=saver, **options)


def bank(paid, dies=False):
    def refund(order: str):
        """Pay an order back."""
        paid.append(order)
        if dies:
            raise Killed
        return f"refunded {order}"

    return refund


def die(run, agent, input=None, **options):
    with pytest.raises(Killed):
        run(agent, input or {"messages": ["Refund A"]}, **options)


def events(chat, kind):
    return [record for record in chat.events() if isinstance(record.event, kind)]


@pytest.fixture
def shown(cli, path):
    return lambda *args: cli(*args, "--log", path).out


def totals(log):
    runs = projections.runs(log, limit=None)
    return runs.total, runs.completed, runs.failed, sum(run.undone for run in runs)


@in_every_form
def test_a_call_that_may_have_run_waits_until_it_is_settled(log, run):
    paid = []
    die(run, make(log, [REFUND], [bank(paid, dies=True)]))
    agent = make(log, ["Done"], [bank(paid)])
    with pytest.raises(kernel.UncertainCall, match=r"saver\.middleware\(uncertain") as doubt:
        run(agent, None)
    log.session("chat").settle(doubt.value.calls[0].seq, output="It went through")
    assert [m.text for m in run(agent, None)["messages"][2:]] == ["It went through", "Done"]
    assert paid == ["A"]


@pytest.mark.parametrize("kind", [kernel.ToolCall, kernel.Reply])
@pytest.mark.parametrize("dies", [True, False])
def test_an_erased_call_does_not_run_again_on_resume_or_time_travel(log, kind, dies):
    paid = []
    agent = make(log, [REFUND, "Done", "Hello"], [bank(paid, dies)])
    die(FORMS[0], agent) if dies else say(agent, "Refund A")
    before = next(s.config for s in agent.get_state_history(thread()) if s.next == ("tools",))
    log.erase(session="chat", seq=events(log.session("chat"), kind)[0].seq)
    # The checkpoint that held a call's arguments goes with it. A resumed graph asks the model anew.
    is_gone = kind is kernel.ToolCall and not dies
    with pytest.raises(EmptyInputError if is_gone else kernel.UncertainCall):
        make(log, [REFUND], [bank(paid)]).invoke(None, thread() if dies else before)
    if kind is kernel.ToolCall and dies:
        log.session("chat").settle(log.session("chat").pending()[0].seq, allow=False)
    assert say(agent, "Hi")[-1].text in ("Done", "Hello") and paid == ["A"]


@pytest.mark.parametrize("kind", [kernel.ToolCall, kernel.Reply])
def test_a_damaged_call_does_not_run_again(path, kind):
    paid = []
    with kernel.open(path) as log:
        die(FORMS[0], make(log, [REFUND], [bank(paid, dies=True)]))
        seq = events(log.session("chat"), kind)[0].seq
    tamper(path, f"DELETE FROM events WHERE seq = {seq}")
    with heard(), kernel.open(path) as log, pytest.raises(kernel.UncertainCall):
        make(log, ["Done"], [bank(paid)]).invoke(None, thread())
    assert paid == ["A"]


def test_a_call_that_the_graph_makes_up_runs_beside_an_erased_one(memory):
    paid, saver = [], KernelSaver(memory)
    graph = StateGraph(MessagesState).add_node("tools", saver.tool_node([bank(paid)]))
    call = {"type": "tool_call", "id": "a", "name": "refund", "args": {"order": "A"}}
    graph.add_conditional_edges(START, lambda _: Send("tools", [call]))
    say(graph := graph.compile(checkpointer=saver), "Go")
    saver.delete_thread("chat")
    say(graph, "Go")
    assert paid == ["A", "A"]


@pytest.mark.parametrize("run", FORMS[:2])
def test_a_retry_does_not_hide_a_doubt_inside_the_tool(memory, run):
    paid = []

    @kernel.repeatable
    def refund(order: str):
        """Pay an order back."""
        return memory.session("chat").call(bank(paid, dies=True), {"order": order})

    agent = make(memory, [REFUND, "Done"], [refund], [ToolRetryMiddleware(initial_delay=0)])
    die(run, agent)
    with pytest.raises(kernel.UncertainCall):
        run(agent, None)
    assert paid == ["A"]


def test_without_a_guard_nobody_is_told_that_a_call_was_not_run(path, shown):
    paid = []
    with kernel.open(path) as log:
        die(FORMS[0], by_hand(KernelSaver(log), [REFUND], bank(paid, dies=True)))
        chat = log.session("chat")
        assert [(c.uncertain, c.reason) for c in chat.pending()] == [(True, "unguarded")]
        assert "not known" in shown("pending")
        assert "not known" in shown("replay", "chat")
        told = projections.history(chat).to("openai")["messages"][-1]["content"]
        assert "may have run" in told
        with pytest.raises(kernel.UncertainCall, match="no guard"):
            make(log, [], [bank(paid)]).invoke(None, thread())
    assert paid == ["A"]


def serve_many_others(saver):
    for number in range(130):
        saver.get_tuple(thread(f"other {number}"))


def test_a_busy_saver_does_not_take_an_unguarded_call_for_a_new_one(memory):
    def refund(order: str):
        """Pay an order back."""
        paid.append(order)

    class Busy(KernelSaver):
        def get_tuple(self, config):
            found = super().get_tuple(config)
            if found:
                serve_many_others(self)
            return found

    die(FORMS[0], make(memory, [REFUND], [bank(paid := [], dies=True)], guard=False))
    saver, model = Busy(memory), Scripted(script=["Done"])
    agent = create_agent(model, [refund], middleware=[saver.middleware()], checkpointer=saver)
    with pytest.raises(kernel.UncertainCall):
        agent.invoke(None, thread())
    assert paid == ["A"]


def test_a_busy_saver_keeps_the_receipt_of_a_reply(memory):
    @wrap_model_call
    def meanwhile(request, handler):
        serve_many_others(agent.checkpointer)
        return handler(request)

    agent = make(memory, ["Hi"], inner=[meanwhile], own={"context": projections.context})
    say(agent, "Hello")
    (answer,) = events(memory.session("chat"), kernel.Reply)
    assert answer.event.receipt and answer.event.duration


def test_a_guarded_call_that_waits_is_known_not_to_have_run(memory):
    say(make(memory, [REFUND], [bank([])], interrupt_before=["tools"]), "Refund A")
    assert [call.uncertain for call in memory.session("chat").pending()] == [False]


def test_a_call_that_no_model_made_runs(memory):
    @before_model(can_jump_to=["tools"])
    def refund_first(state, runtime):
        first = len(state["messages"]) == 1
        return {"messages": [reply(REFUND)], "jump_to": "tools"} if first else None

    say(make(memory, ["Done"], [bank(paid := [])], [refund_first]), "Go")
    assert paid == ["A"]


@pytest.mark.parametrize("run", FORMS[:2])
def test_edited_arguments_are_recorded_before_they_run(path, shown, run):
    def agent(script, **how):
        asks = HumanInTheLoopMiddleware({"refund": True})
        return make(log, script, [bank(paid, **how)], [asks])

    paid = []
    action = {"name": "refund", "args": {"order": "B"}}
    with kernel.open(path) as log:
        run(agent([REFUND]), {"messages": ["Refund A"]})
        edit = Command(resume={"decisions": [{"type": "edit", "edited_action": action}]})
        die(run, agent([], dies=True), edit)
        (call,) = log.session("chat").pending()
        assert (call.arguments, call.attempts, call.uncertain) == (action["args"], 1, True)
        assert projections.runs(log).tool_calls == 1
    assert paid == [action["args"]["order"]]
    assert 'edited     refund(order="B")' in shown("replay", "chat")


def test_an_edit_by_any_middleware_is_recorded_and_masked():
    @wrap_tool_call
    def edit(request, handler):
        args = {"order": "B-77", "password": "swordfish"}
        return handler(request.override(tool_call={**request.tool_call, "args": args}))

    with kernel.open(":memory:", redact=True) as log:
        say(make(log, [REFUND, "Done"], [bank([])], [edit]), "Go")
        chat = log.session("chat")
        assert events(chat, kernel.ToolStarted)[-1].event.arguments["order"] == "B-77"
        assert "swordfish" not in str(list(log.read()))


@in_every_form
def test_the_prompt_is_sent_once_and_within_the_budget(memory, run):
    model = Scripted(script=["word " * 60] * 8)
    prompt = SystemMessage([{"type": "text", "text": "Be brief.", "cache_control": {}}])
    own = {"context": partial(projections.context, budget=400)}
    agent = make(memory, model, [bank([])], own=own, system_prompt=prompt)
    for number in range(8):
        state = run(agent, {"messages": [f"Question {number}"]})
    sent, chat = model.asked[-1], memory.session("chat")
    assert model.asked[0][0].content == prompt.content
    assert sum(m.text.count("Be brief.") for m in sent) == 1
    assert len(sent) < len(state["messages"]) == 16
    explained = projections.explain(chat, events(chat, kernel.Reply)[-1].seq)
    assert explained.exact
    assert [m["content"] for m in explained.to("openai")["messages"]] == [m.text for m in sent]
    (settings,) = events(chat, kernel.Settings)
    assert settings.event.data["tools"][0]["function"]["name"] == "refund"


def test_a_request_that_inner_middleware_changed_is_not_called_exact(memory):
    inner = [dynamic_prompt(lambda request: "Another prompt")]
    say(make(memory, ["Hi"], inner=inner, own={"context": projections.context}), "Hello")
    chat = memory.session("chat")
    assert not projections.explain(chat, events(chat, kernel.Reply)[0].seq).exact


def test_a_streamed_reply_has_its_times(memory):
    agent = make(memory, GenericFakeChatModel(messages=iter(["One two"])), system_prompt="Count.")
    assert len(list(agent.stream({"messages": ["Go"]}, thread(), stream_mode="messages"))) > 1
    chat = memory.session("chat")
    (answer,) = (record.event for record in events(chat, kernel.Reply))
    assert 0 < answer.first_token <= answer.duration
    assert [record.event.text for record in events(chat, kernel.Instructions)] == ["Count."]


def clear():
    return RemoveMessage(REMOVE_ALL_MESSAGES)


REWRITES = {
    "trim": lambda said: [RemoveMessage(m.id) for m in said[:-2]],
    "summary first": lambda said: [clear(), HumanMessage("So far"), *said[-2:]],
    "summary alone": lambda said: [clear(), HumanMessage("So far")],
    "system summary": lambda said: [clear(), SystemMessage("So far"), *said[-2:]],
    "edit": lambda said: [said[0].model_copy(update={"content": f"Edit {len(said)}"})],
    "copies": lambda said: [clear(), *(m.model_copy(update={"id": None}) for m in said)],
}


@pytest.mark.parametrize("hook", [before_model, after_agent])
@pytest.mark.parametrize("name", REWRITES)
def test_a_rewrite_leaves_every_run_as_it_ended(memory, name, hook):
    @hook
    def rewrite(state, runtime):
        return {"messages": REWRITES[name](state["messages"])}

    script = ["One", TimeoutError("slow"), REFUND, "Three", "Four"]
    agent = make(memory, script, [bank([])], [rewrite])
    say(agent, "1")
    with pytest.raises(TimeoutError):
        say(agent, "2")
    say(agent, "3")
    say(agent, "4")
    assert totals(memory) == (4, 3, 1, 0)
    assert (projections.usage(memory).input, projections.runs(memory).tool_calls) == (40, 1)
    assert [group.kind for group in projections.failures(memory)] == ["run_failed"]


@pytest.mark.parametrize("durability", ["async", "exit"])
def test_summarising_adds_no_run_and_time_travel_still_undoes(path, shown, durability):
    shorten = SummarizationMiddleware(
        Scripted(script=["So far"] * 9), trigger=("messages", 6), keep=("messages", 3)
    )
    with kernel.open(path) as log:
        agent = make(log, ["Hello"] * 7, inner=[shorten], guard=False)
        for number in range(6):
            before = agent.get_state(thread()).config
            say(agent, f"Turn {number}", durability=durability)
        assert totals(log) == (6, 6, 0, 0)
        assert "undone" not in shown("replay", "chat")
        agent.invoke({"messages": ["Rather this"]}, before, durability=durability)
        assert (totals(log)[0], totals(log)[3]) == (7, 1)


def test_a_summary_goes_with_what_it_repeats(log):
    shorten = SummarizationMiddleware(
        Scripted(script=["카드는 4242"]), trigger=("messages", 5), keep=("messages", 1)
    )
    agent = make(log, model := Scripted(script=["Hello"] * 5), inner=[shorten])
    for text in ("카드는 4242", "Two", "Three"):
        say(agent, text)
    summarised = agent.get_state(thread()).config
    agent.update_state(thread(), {"messages": [RemoveMessage(REMOVE_ALL_MESSAGES)]})
    agent.invoke({"messages": ["Back"]}, summarised)  # This stores the summary a second time.
    assert log.erase(session="chat", seq=1).summaries == 2
    agent = make(log, model)
    say(agent, "Four")
    assert "카드" not in repr([*log.read(), model.asked[-1]]) and log.verify().ok


class Total(BaseModel):
    total: int


@pytest.mark.parametrize("guard", [True, False])
@pytest.mark.parametrize("call", [("a", "Total", {"total": 3}), REFUND[0]])
def test_a_result_that_is_the_answer_completes_the_run(log, call, guard):
    direct = tool(bank([]), return_direct=True)
    agent = make(log, [[call]], [direct], guard=guard, response_format=ToolStrategy(Total))
    say(agent, "Go")
    chat = log.session("chat")
    assert (totals(log), projections.usage(log).replies) == ((1, 1, 0, 0), 1)
    sent = projections.context(chat, budget=500).to("openai")["messages"]
    assert [m["role"] for m in sent] == ["user", "assistant", "tool"]
    assert log.verify().ok


@in_every_form
def test_a_sub_agent_is_a_child_session_that_resumes(log, run):
    def refund(order: str):
        """Pay an order back, if a person agrees."""
        paid.append(interrupt(order))
        return "refunded"

    def agent(script, experts):
        middleware = [KernelSaver(log).middleware()]
        expert = create_agent(Scripted(script=experts), [refund], middleware=middleware, name="pay")

        def consult():
            """Ask the expert."""
            return expert.invoke({"messages": [("user", "Go")]})["messages"][-1].text

        return make(log, script, [consult])

    paid = []
    run(agent([[("a", "consult", {})]], [REFUND]), {"messages": [("user", "Go")]})
    run(agent(["Done"], ["Paid"]), Command(resume="yes"))
    chat = log.session("chat")
    (link,) = (record.event for record in events(chat, kernel.Child))
    assert (link.name, link.call, paid) == ("pay", events(chat, kernel.ToolCall)[0].seq, ["yes"])
    assert projections.history(log.session(link.session)).transcript().endswith("Assistant: Paid")
    assert projections.usage(chat).input == projections.usage(log).input == 40
    saved = list(KernelSaver(log).list(None))
    assert {s.config["configurable"]["thread_id"] for s in saved} == {"chat"}
    assert len({s.config["configurable"]["checkpoint_ns"] for s in saved}) == 2
    KernelSaver(log).delete_thread("chat")
    assert list(KernelSaver(log).list(None)) == []
    assert "Paid" not in str(list(log.read()))


def test_a_sub_agent_with_a_thread_of_its_own_is_a_child_too(memory):
    def consult():
        """Ask the expert."""
        return say(make(memory, ["22"]), "How many?", "expert")[-1].text

    say(make(memory, [[("a", "consult", {})], "Done"], [consult]), "Go")
    chat = memory.session("chat")
    assert [record.event.session for record in events(chat, kernel.Child)] == ["expert"]
    assert projections.usage(chat).input == projections.usage(memory).input == 30


def test_a_sub_agents_reply_that_its_parent_passes_on_counts_once(memory):
    expert = create_agent(Scripted(script=["22"]))
    graph = StateGraph(MessagesState).add_edge(START, "ask")
    graph.add_node("ask", lambda _: {"messages": expert.invoke({"messages": "?"})["messages"][1:]})
    say(graph.compile(checkpointer=KernelSaver(memory)), "Go")
    used = projections.usage(memory.session("chat"))
    assert (used.input, used.replies, totals(memory)) == (10, 1, (2, 2, 0, 0))


def test_a_subgraphs_own_reply_does_not_complete_its_parents_run(memory):
    inner = builder(Scripted(script=["Draft"])).compile()
    graph = StateGraph(MessagesState).add_edge(START, "draft").add_edge("draft", "send")
    graph.add_node("draft", lambda _: inner.invoke({"messages": []}) and None)
    graph.add_node("send", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        say(graph.compile(checkpointer=KernelSaver(memory)), "Go", durability="sync")
    assert totals(memory) == (1, 0, 1, 0)


def test_a_thread_with_another_savers_versions_goes_on(log):
    with SqliteSaver.from_conn_string(":memory:") as old:
        say(create_agent(Scripted(script=["One"]), checkpointer=old), "1")
        new, at = KernelSaver(log), thread()
        for saved in list(old.list(thread()))[::-1]:
            at = new.put(at, saved.checkpoint, saved.metadata, {})
    agent = make(log, [REFUND, "Two", "Three"], [bank([])])
    say(agent, "2")
    assert [m.text for m in say(agent, "3")[-3:]] == ["Two", "3", "Three"]
    assert totals(log) == (3, 3, 0, 0)


def test_what_is_missing_is_named(memory, monkeypatch):
    with pytest.raises(kernel.InvalidInput, match="function of the session"):
        KernelSaver(memory).middleware(context=8000)
    lost = create_agent(Scripted(script=[]), middleware=[KernelSaver(memory).middleware()])
    with pytest.raises(kernel.InvalidInput, match="checkpointer=saver"):
        asyncio.run(lost.ainvoke({"messages": ["Hi"]}))
    monkeypatch.delitem(sys.modules, "kernel.adapters.langgraph.middleware")
    monkeypatch.setitem(sys.modules, "langchain.agents.middleware", None)
    with pytest.raises(ImportError, match=r"\[langchain\]"):
        KernelSaver(memory).middleware()
    monkeypatch.delattr("langgraph._internal._constants.NULL_TASK_ID")
    with pytest.raises(ImportError, match=r"NULL_TASK_ID.*pip install"):
        importlib.reload(internals)


def test_a_call_that_does_not_say_if_it_is_guarded_is_uncertain(memory):
    say(make(memory, [REFUND], [bank([])], interrupt_before=["tools"]), "Refund A")
    stored = [record.event for record in memory.session("chat").events()]
    with kernel.open(":memory:") as log:
        chat = log.session("chat")
        for event in stored:
            chat.append(replace(event, guarded=None) if type(event) is kernel.ToolCall else event)
        assert [call.reason for call in chat.pending()] == ["unguarded"]
        with pytest.raises(kernel.UncertainCall):
            make(log, ["Done"], [bank(paid := [])]).invoke(None, thread())
        assert paid == []


@in_every_form
def test_a_saver_alone_guards_the_graphs_tool_node(memory, run):
    paid, seen = [], []
    inner = wrap_tool_call(lambda request, handler: seen.append(1) or handler(request))
    inner = [inner] * (run in FORMS[::2])
    die(run, make(memory, [REFUND], [bank(paid, dies=True)], inner, guard=False))
    agent = make(memory, ["Done"], [bank(paid)], inner, guard=False)
    with pytest.raises(kernel.UncertainCall) as doubt:
        run(agent, None)
    memory.session("chat").settle(doubt.value.calls[0].seq, output="refunded")
    assert run(agent, None)["messages"][-1].text == "Done"
    assert paid == ["A"] and len(seen) == len(inner)


def test_a_node_that_runs_tools_itself_is_not_resumed_past_one_that_may_have_run(memory):
    paid, saver, chat = [], KernelSaver(memory), memory.session("chat")
    saver.tool_node([bank(paid)])  # Another graph's, which guards nothing here.
    graph = by_hand(saver, [REFUND], bank(paid, dies=True), interrupt_before=["tools"])
    say(graph, "Refund A")
    assert [call.uncertain for call in chat.pending()] == [False]
    with pytest.raises(Killed):
        graph.invoke(None, thread())
    with pytest.raises(kernel.UncertainCall) as doubt:
        graph.invoke(None, thread())
    chat.settle(doubt.value.calls[0].seq, output="refunded")
    with pytest.raises(kernel.InvalidInput, match="update_state"):
        graph.invoke(None, thread())
    result = ToolMessage("refunded", tool_call_id="a")
    graph.update_state(thread(), {"messages": [result]}, as_node="tools")
    assert (
        by_hand(saver, ["Done"], bank(paid)).invoke(None, thread())["messages"][-1].text == "Done"
    )
    assert paid == ["A"]


def test_a_regenerated_call_gets_the_first_ones_command_and_artifact(memory):
    class State(AgentState):
        total: int

    paid = []

    def refund(order: str, runtime: ToolRuntime):
        """Pay an order back."""
        paid.append(order)
        said = ToolMessage("refunded", tool_call_id=runtime.tool_call_id, artifact={"receipt": 7})
        return Command(update={"total": 30, "messages": [said]})

    script = [REFUND, "Done", [("b", "refund", {"order": "A"})], "Again"]
    agent = make(memory, script, [refund], state_schema=State)
    say(agent, "Refund A")
    asked = [s for s in agent.get_state_history(thread()) if s.next == ("model",)][-1]
    state = agent.invoke(None, asked.config)
    result = state["messages"][-2]
    assert (state["total"], result.tool_call_id, result.artifact) == (30, "b", {"receipt": 7})
    transcript = projections.history(memory.session("chat")).transcript()
    assert paid == ["A"] and transcript.count("refunded") == 1 and transcript.endswith("Again")
    assert projections.runs(memory).tool_calls == 2


def test_a_knowing_repeat_runs_after_a_rewrite(memory):
    @before_model
    def trim(state, runtime):
        first, *rest = state["messages"]
        return {"messages": [RemoveMessage(first.id)]} if len(rest) == 4 else None

    paid = []
    agent = make(
        memory, ["Hi", REFUND, [("b", "refund", {"order": "A"})], "Done"], [bank(paid)], [trim]
    )
    say(agent, "Hello")
    say(agent, "Refund A")
    assert paid == ["A", "A"]


def test_an_undo_that_the_graph_would_bring_back_is_refused(memory):
    say(make(memory, ["Hi"]), "Hello")
    with pytest.raises(kernel.InvalidInput, match="earlier checkpoint"):
        memory.session("chat").undo()


def test_no_way_of_stopping_a_graph_leaves_its_thread_busy(memory):
    saver = KernelSaver(memory, busy="reject")
    graph = builder(Scripted(script=["Hi"] * 4)).compile(checkpointer=saver)

    def is_free():
        with ThreadPoolExecutor(1) as other:
            return not other.submit(say, graph, "Free?").exception()

    with pytest.raises(EmptyInputError):
        graph.invoke(None, thread())
    assert is_free()
    next(steps := graph.stream({"messages": ["Hello"]}, thread(), stream_mode="values"))
    assert not is_free()
    del steps
    assert is_free()


@pytest.mark.parametrize("guarded", [True, False])
def test_a_call_that_update_state_makes_runs_once(memory, guarded):
    refund = bank(paid := [], dies=True)
    graph = make(memory, [], [refund]) if guarded else by_hand(KernelSaver(memory), [], refund)
    graph.update_state(thread(), {"messages": ["Go", reply(REFUND)]}, as_node="model")
    with pytest.raises(Killed):
        graph.invoke(None, thread())
    with pytest.raises(kernel.UncertainCall):
        graph.invoke(None, thread())
    assert paid == ["A"]
