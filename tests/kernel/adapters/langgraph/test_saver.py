import asyncio
import dataclasses
import enum
import functools
import importlib
import operator
import random
import sys
import uuid
from collections import deque
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path
from typing import Annotated, NamedTuple, TypedDict

import pytest
from langchain_core.documents import Document
from langchain_core.messages import (
    AIMessage,
    AIMessageChunk,
    ChatMessage,
    HumanMessage,
    RemoveMessage,
    SystemMessage,
    ToolMessage,
)
from langgraph.channels import DeltaChannel
from langgraph.checkpoint.conformance import checkpointer_test, validate
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint, task
from langgraph.graph import START, MessagesState, StateGraph, add_messages
from langgraph.prebuilt import ToolNode
from langgraph.types import Command, Send, interrupt
from pydantic import BaseModel, SecretStr

import kernel
import projections
from kernel.adapters.langgraph import KernelSaver
from kernel.folds.history import restated_run
from kernel.log import journal_of
from kernel.store import codec
from tests.kernel.adapters.langgraph_agent import Scripted, agent, builder, reply, say, thread

KEY = "sk-proj-" + "aB3dE6gH9jK2mN5p" * 3


@pytest.fixture
def memory():
    with kernel.open(":memory:") as log:
        yield log


def stored(log):
    return "\n".join(codec.dump(record.event).decode() for record in log.read())


def lines(log):
    return projections.history(log.session("chat")).transcript().splitlines()


def of_one_node(log, node, schema=MessagesState):
    graph = StateGraph(schema).add_node("node", node).add_edge(START, "node")
    return graph.compile(checkpointer=KernelSaver(log))


def reread(log, id="chat"):
    return KernelSaver(log).get_tuple(thread(id)).checkpoint["channel_values"]


def stock(part: int):
    """Count a part."""
    return f"{part * 11} on the shelf"


def test_it_passes_every_base_test_of_the_conformance_suite(log):
    @checkpointer_test(name="KernelSaver")
    async def saver():
        yield KernelSaver(log)

    report = asyncio.run(validate(saver))
    assert [failure for result in report.results.values() for failure in result.failures] == []
    assert report.passed_all_base()
    assert sum(result.tests_passed for result in report.results.values()) == 58


@pytest.mark.parametrize("durability", ["async", "sync", "exit"])
def test_each_message_is_stored_once_as_an_ordinary_event(log, durability):
    model = Scripted(script=[[("c1", "stock", {"part": 7})], "Plenty left", "Goodbye"])
    graph = builder(model, ToolNode([stock])).compile(checkpointer=KernelSaver(log))
    say(graph, "How many?", durability=durability)
    messages = say(graph, "Thank you", durability=durability)

    assert reread(log)["messages"] == messages
    assert lines(log) == [
        "User: How many?",
        'Tool call: stock({"part": 7})',
        "Tool result: 77 on the shelf",
        "Assistant: Plenty left",
        "User: Thank you",
        "Assistant: Goodbye",
    ]
    for text in ("How many?", '"part":7', "77 on the shelf", "Plenty left", "Thank you"):
        assert stored(log).count(text) == 1
    runs = projections.runs(log)
    assert (runs.total, runs.completed, runs.tool_calls) == (2, 2, 1)
    assert projections.usage(log).input == 30


def test_async_graphs_share_one_saver(memory):
    saver = KernelSaver(memory)

    async def talk(id):
        graph = agent(saver, [[("c1", "stock", {"part": 1})], "Yes"], [stock])
        await graph.ainvoke({"messages": [("user", id)]}, thread(id))
        return [state async for state in graph.aget_state_history(thread(id))]

    async def main():
        return await asyncio.gather(*(talk(f"t{n}") for n in range(12)))

    assert {len(states) for states in asyncio.run(main())} == {5}
    assert projections.runs(memory).completed == 12
    assert not any(restated_run(record.event) for record in memory.read())
    assert len(list(saver.list(None, filter={"source": "input"}))) == 12


MESSAGES = [
    SystemMessage("$5 is the price"),
    HumanMessage(
        [
            {"type": "text", "text": "First piece"},
            {"type": "image_url", "image_url": {"url": "data:image/png;base64,UElYRUxT"}},
            "Second piece",
        ],
        name="kim",
    ),
    AIMessage(
        [
            {"type": "thinking", "thinking": "Let me ponder", "signature": "c2ln"},
            {"type": "text", "text": "Looking it up"},
            {"type": "tool_use", "id": "a", "name": "find", "input": {"q": "needle"}},
        ],
        tool_calls=[{"id": "a", "name": "find", "args": {"q": "needle"}}],
        invalid_tool_calls=[{"id": "b", "name": "find", "args": "{broken", "error": None}],
        additional_kwargs={
            "tool_calls": [
                {"id": "a", "function": {"name": "find", "arguments": '{"q" : "needle"}'}}
            ]
        },
    ),
    ToolMessage([{"type": "row", "cell": "Found it"}], tool_call_id="a", artifact={1: (b"x", {2})}),
    ToolMessage("No good", tool_call_id="b", status="error"),
    ToolMessage("Nobody asked", tool_call_id="z"),
    ChatMessage("From the critic", role="critic"),
    AIMessageChunk("A chunk \0 \ud800", extra={"$": "odd"}),
    SystemMessage("Be brief now"),
    HumanMessage(""),
]


def test_messages_of_every_shape_come_back_equal_and_are_stored_once(log):
    graph = of_one_node(log, lambda state: {})
    messages = graph.invoke({"messages": [m.model_copy() for m in MESSAGES]}, thread())["messages"]
    graph.invoke({"messages": []}, thread())
    assert reread(log)["messages"] == messages
    for text in (
        "First",
        "Second",
        "UElYRUxT",
        "ponder",
        "Looking",
        "needle",
        "{broken",
        "From the",
    ):
        assert stored(log).count(text) == 1, text
    assert projections.history(log.session("chat")).to("anthropic")["system"] == "$5 is the price"


class Colour(enum.StrEnum):
    RED = "red"


class Point(NamedTuple):
    x: int


@dataclasses.dataclass(frozen=True)
class Order:
    at: Point
    colour: Colour


class Basket(BaseModel):
    orders: list[Order]
    token: SecretStr


class Anything(TypedDict):
    value: object
    other: int


@pytest.mark.parametrize(
    "value",
    [
        {"$": "same", "seq": 1},
        {(1, 2): {3}, None: frozenset("a"), 1.5: deque([b"\0", bytearray(b"a")])},
        [datetime(2026, 1, 2, tzinfo=UTC), Decimal("1.10"), uuid.UUID(int=7), Path("a/b")],
        [float("inf"), 2**80, "\ud800"],
        Basket(orders=[Order(Point(1), Colour.RED)], token="t"),
        Document("page", metadata={"n": 1}),
    ],
)
def test_the_rest_of_the_state_comes_back_equal(memory, value):
    of_one_node(memory, lambda state: {"other": 1}, Anything).invoke({"value": value}, thread())
    assert repr(reread(memory)["value"]) == repr(value)


def test_state_that_cannot_be_stored_is_refused_and_the_thread_goes_on(memory):
    graph = of_one_node(memory, lambda state: {"other": 1}, Anything)
    with pytest.raises(kernel.InvalidInput, match="holds a function"):
        graph.invoke({"value": stock}, thread(), durability="exit")
    assert list(memory.read()) == []
    assert graph.invoke({"value": 2}, thread()) == {"value": 2, "other": 1}


def test_a_stored_name_that_is_no_data_class_is_not_called(memory, tmp_path):
    of_one_node(memory, lambda state: {}, Anything).invoke({"value": 1}, thread())
    chat = memory.session("chat")
    data = [r.event.data for r in chat.events() if r.event.kind == "checkpoint"][-1]
    fields = {"file": str(tmp_path / "made"), "mode": "w"}
    data["values"]["value"] = {"$": "object", "class": "io:FileIO", "fields": fields}
    chat.append(kernel.State("langgraph", "checkpoint", data))
    with pytest.warns(UserWarning, match="read as a dict"):
        assert reread(memory)["value"] == fields
    assert not (tmp_path / "made").exists()


def test_a_large_value_that_does_not_change_is_not_stored_again(memory):
    graph = of_one_node(memory, lambda state: {"other": 1}, Anything)
    graph.invoke({"value": "a long manual " * 20}, thread())
    before = stored(memory).count("manual")
    for number in range(3):
        graph.invoke({"other": number}, thread())
    assert stored(memory).count("manual") == before
    assert reread(memory)["value"] == "a long manual " * 20


class Appended(TypedDict):
    messages: Annotated[list, operator.add]


def test_plain_dicts_with_no_ids_may_repeat_themselves(memory):
    graph = of_one_node(
        memory, lambda state: {"messages": [{"role": "assistant", "content": "Sure?"}]}, Appended
    )
    for _ in range(3):
        messages = say(graph, "Yes")
    assert reread(memory)["messages"] == messages
    assert lines(memory) == ["User: Yes", "Assistant: Sure?"] * 3
    assert projections.runs(memory).total == 3


class Renamed(BaseModel):
    history: Annotated[list, lambda old, new: add_messages(old, new)] = []


def test_a_pydantic_state_with_its_own_channel_name_and_reducer(memory):
    graph = of_one_node(memory, lambda state: {"history": [AIMessage("Hello")]}, Renamed)
    for text in ("One", "Two"):
        state = graph.invoke(Renamed(history=[HumanMessage(text)]), thread())
    assert reread(memory)["history"] == state["history"]
    assert lines(memory) == ["User: One", "Assistant: Hello", "User: Two", "Assistant: Hello"]
    assert stored(memory).count("Hello") == 2


def test_the_functional_api_resumes_without_repeating_a_task(memory):
    asked = []

    @task
    def answer(messages):
        asked.append(messages)
        return reply("Shall I?")

    @entrypoint(checkpointer=KernelSaver(memory))
    def flow(messages):
        said = answer(messages).result()
        return [*messages, said, HumanMessage(interrupt("sure?"))]

    flow.invoke([HumanMessage("Delete it")], thread())
    flow.invoke(Command(resume="Do"), thread())
    assert lines(memory) == ["User: Delete it", "Assistant: Shall I?", "User: Do"]
    assert len(asked) == stored(memory).count("Shall I?") == 1


def test_an_edit_in_the_middle_shows_in_place_and_counts_nothing_twice(log):
    script = ["First", [("c1", "stock", {"part": 1})], "Second", "Third"]
    graph = agent(KernelSaver(log), script, [stock])
    say(graph, "One")
    messages = say(graph, "Two")
    messages[1].content = "Better"
    graph.update_state(thread(), {"messages": [messages[1]]})
    messages = say(graph, "Three")

    assert reread(log)["messages"] == messages
    assert lines(log)[:3] == ["User: One", "Assistant: Better", "User: Two"]
    assert len(lines(log)) == len(messages)
    assert log.session("chat").pending() == []
    runs = projections.runs(log)
    assert (runs.total, runs.completed, runs.tool_calls) == (3, 3, 1)
    assert projections.usage(log).input == 40
    assert list(projections.failures(log)) == []


@pytest.mark.parametrize("seed", range(6))
def test_any_edits_removals_and_time_travel_agree_with_langgraphs_own_saver(memory, seed):
    def model(state):
        last, n = state["messages"][-1], next(numbers)
        made = reply([("c", "stock", {"part": n})] if last.content.endswith("?") else f"r{n}")
        return {"messages": [made.model_copy(update={"id": f"a{n}"})]}

    def tools(state):
        return {"messages": [ToolMessage("ok", tool_call_id="c", id=f"t{next(numbers)}")]}

    def play(saver, check):
        rng = random.Random(seed)
        graph = StateGraph(MessagesState).add_node(model).add_node(tools)
        graph.add_edge(START, "model").add_edge("tools", "model").add_conditional_edges(
            "model", lambda state: "tools" if state["messages"][-1].tool_calls else "__end__"
        )
        graph = graph.compile(checkpointer=saver)
        for n in range(14):
            ends = [s for s in graph.get_state_history(thread()) if not s.next]
            at = rng.choice(ends) if ends and rng.random() < 0.3 else graph.get_state(thread())
            plain = [m for m in at.values.get("messages", [])[:-1] if m.content not in ("", "ok")]
            move = rng.choice(["say", "say", "edit", "remove"]) if plain else "say"
            if move == "say":
                said = [SystemMessage(f"s{n}", id="s")] * (rng.random() < 0.3)
                said.append(HumanMessage(f"q{n}" + rng.choice("?."), id=f"u{n}"))
                graph.invoke({"messages": said}, at.config)
            else:
                old = rng.choice(plain)
                new = type(old)(f"e{n}", id=old.id) if move == "edit" else RemoveMessage(old.id)
                graph.update_state(at.config, {"messages": [new]}, as_node="model")
            check(graph.get_state(thread()).values["messages"])
        return [(s.values, s.next, s.metadata) for s in graph.get_state_history(thread())]

    def shows(messages):
        sent = projections.history(memory.session("chat")).to("openai")["messages"]
        assert [m["content"] or "" for m in sent] == [m.content for m in messages]

    numbers = iter(range(999))
    expected = play(InMemorySaver(), lambda messages: None)
    numbers = iter(range(999))
    assert play(KernelSaver(memory), shows) == expected
    assert reread(memory)["messages"] == expected[0][0]["messages"]
    calls = {m.id for values, *_ in expected for m in values["messages"] if m.id[0] == "a"}
    assert projections.usage(memory).input == 10 * len(calls)
    turns = {m.id for values, *_ in expected for m in values["messages"] if m.id[0] == "u"}
    assert projections.runs(memory).total == len(turns)


def test_a_subgraph_that_shares_the_conversation_duplicates_nothing(memory):
    inner = builder(Scripted(script=["Which part?"]))
    inner.add_node("ask", lambda state: {"messages": [("user", interrupt("which"))]})
    inner.add_node("end", lambda state: {"messages": [reply("In stock")]})
    graph = of_one_node(memory, inner.add_edge("model", "ask").add_edge("ask", "end").compile())
    say(graph, "Any left?")
    assert lines(memory) == ["User: Any left?", "Assistant: Which part?"]
    messages = graph.invoke(Command(resume="The bolt"), thread())["messages"]
    assert [line.split(": ")[1] for line in lines(memory)] == [m.content for m in messages]
    assert len(messages) == 4
    for text in ("Any left?", "Which part?", "In stock"):
        assert stored(memory).count(text) == 1


def test_a_delta_channel_is_rebuilt_from_its_writes(memory):
    def merge(messages, writes):
        return functools.reduce(add_messages, writes, messages)

    class Deltas(TypedDict):
        messages: Annotated[list, DeltaChannel(merge, snapshot_frequency=3)]

    graph = of_one_node(memory, lambda state: {"messages": [reply("Hello")]}, Deltas)
    for _ in range(4):
        messages = say(graph, "Hi")
    assert graph.get_state(thread()).values["messages"] == messages
    assert lines(memory) == ["User: Hi", "Assistant: Hello"] * 4


def test_a_sub_agent_is_counted_and_stays_out_of_the_conversation(memory):
    expert = builder(Scripted(script=[[("c9", "stock", {"part": 2})], "22"]), ToolNode([stock]))

    def consult():
        """Ask the expert."""
        return expert.compile().invoke({"messages": ["A private prompt"]})["messages"][-1].content

    graph = agent(KernelSaver(memory), [[("c1", "consult", {})], "Done"], [consult])
    say(graph, "Go")
    assert lines(memory) == [
        "User: Go",
        "Tool call: consult({})",
        "Tool result: 22",
        "Assistant: Done",
    ]
    runs = projections.runs(memory)
    assert (runs.total, runs.completed, runs.tool_calls) == (2, 2, 2)  # With the sub-agent's.
    assert projections.usage(memory).input == 40
    assert stored(memory).count("A private prompt") == 1


def test_checkpoints_stay_small_when_parallel_tasks_finish_in_any_order(memory):
    graph = StateGraph(MessagesState)
    graph.add_node("work", lambda sent: {"messages": [reply(f"part {sent['n']}.")]})
    graph.add_node("aside", lambda sent: None)
    graph.add_conditional_edges(
        START,
        lambda state: [
            *(Send("work", {**state, "n": f"{len(state['messages'])}-{n}"}) for n in range(3)),
            Send("aside", [HumanMessage("unrelated")]),
        ],
    )
    graph = graph.compile(checkpointer=KernelSaver(memory))
    for _ in range(30):
        messages = say(graph, "Go")
    assert reread(memory)["messages"] == messages
    assert stored(memory).count('"part ') == 90
    assert max(len(codec.dump(record.event)) for record in memory.read()) < 1800


def test_a_step_reads_no_more_rows_late_in_a_thread_than_early(memory, monkeypatch):
    graph, read = agent(KernelSaver(memory), ["ok"] * 30), []
    fetch = journal_of(memory).store.fetch
    monkeypatch.setattr(
        journal_of(memory).store, "fetch", lambda *a: read.append(r := fetch(*a)) or r
    )

    def rows_of_a_turn():
        read.clear()
        say(graph, "Hi", durability="exit")
        return sum(map(len, read))

    counts = [rows_of_a_turn() for _ in range(30)]
    assert counts[-1] == counts[2]


def test_two_savers_take_turns_on_a_thread(log):
    one, two = agent(KernelSaver(log), ["a", "c"]), agent(KernelSaver(log), ["b"])
    for graph in (one, two, one):
        messages = say(graph, "Next")
    assert [m.content for m in messages[1::2]] == ["a", "b", "c"]


def test_a_node_that_raises_fails_the_run_until_it_is_resumed(memory):
    graph = agent(KernelSaver(memory), [TimeoutError("no answer"), "Here"])
    with pytest.raises(TimeoutError):
        say(graph, "Hello")
    assert projections.runs(memory).failed == 1
    graph.invoke(None, thread())
    assert projections.runs(memory).completed == 1


def test_a_plain_loop_continues_with_another_provider_and_its_turns_are_kept(memory):
    graph = agent(KernelSaver(memory), [[("c1", "stock", {"part": 1})], "Eleven", "Bye"], [stock])
    first = say(graph, "How many?")
    chat = memory.session("chat")
    with chat.run("And now?"):
        request = projections.context(chat, budget=2000).to("anthropic")
        chat.reply("The same")
    blocks = [m["content"][0]["type"] for m in request["messages"][1:3]]
    assert blocks == ["tool_use", "tool_result"]
    say(graph, "Thanks")
    graph.update_state(thread(), {"messages": [RemoveMessage(m.id) for m in first]})
    assert lines(memory) == [
        "User: And now?",
        "Assistant: The same",
        "User: Thanks",
        "Assistant: Bye",
    ]


def test_redaction_reaches_every_copy_and_stores_nothing_twice():
    class Login(MessagesState):
        password: str
        papers: list

    update = {"password": "swordfish9!", "papers": [Document(f"key {KEY}")]}
    with kernel.open(":memory:", redact=True) as log:
        graph = of_one_node(log, lambda state: {"messages": [reply(f"Got {KEY}")], **update}, Login)
        say(graph, f"Use {KEY} please")
        messages = say(graph, "Again")
        assert KEY not in stored(log)
        assert "swordfish" not in stored(log)
        assert stored(log).count("please") == 1
        assert messages[0].content == "Use [REDACTED] please"
        assert len(lines(log)) == 4


def test_deleting_a_thread_erases_it_and_frees_its_id(log):
    saver = KernelSaver(log)
    graph, other = agent(saver, ["Noted", "Hello"]), agent(KernelSaver(log), [])
    say(graph, "I live at 12 Elm Street")
    assert other.get_state(thread()).values
    saver.delete_thread("chat")
    assert "Elm" not in stored(log)
    assert other.get_state(thread()).values == {}
    assert len(say(graph, "Hi")) == 2
    assert lines(log) == ["User: Hi", "Assistant: Hello"]
    assert log.verify().ok


@pytest.mark.parametrize(
    "kind", [kernel.UserTurn, kernel.Reply, kernel.ToolCall, kernel.ToolResult]
)
def test_an_erased_event_leaves_the_graphs_state_too(memory, kind):
    graph = agent(KernelSaver(memory), [[("c1", "stock", {"part": 4471})], "a", "b"], [stock])
    say(graph, "Elm Street")
    seq = next(record.seq for record in memory.read() if type(record.event) is kind)
    memory.erase(session="chat", seq=seq)
    messages = say(graph, "Hi")
    gone = {kernel.UserTurn: "Elm Street", kernel.ToolResult: "on the shelf"}.get(kind, "'part'")
    assert gone not in repr(messages)
    calls = [call["id"] for m in messages for call in getattr(m, "tool_calls", [])]
    assert calls == [m.tool_call_id for m in messages if m.type == "tool"]


def test_a_thread_can_belong_to_a_user(memory):
    graph = agent(KernelSaver(memory, user_key="user_id"), ["Hello"])
    graph.invoke({"messages": ["Hi"]}, {"configurable": {"thread_id": 7, "user_id": "kim"}})
    assert memory.session("7").user_id == "kim"
    with pytest.raises(kernel.WrongUser):
        graph.get_state({"configurable": {"thread_id": 7, "user_id": "lee"}})


def test_without_langgraph_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "langgraph.prebuilt", None)
    monkeypatch.delitem(sys.modules, "kernel.adapters.langgraph")
    with pytest.raises(kernel.MissingExtra, match=r"\[langgraph\]"):
        importlib.import_module("kernel.adapters.langgraph")
