"""A small LangGraph agent whose model reads from a script."""

import asyncio

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import tools_condition


class Scripted(BaseChatModel):
    """Gives its replies in turn: a text, or a list of (call id, tool name, arguments)."""

    script: list
    asked: list = []  # noqa: RUF012

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **options):
        return self

    def _generate(self, messages, stop=None, run_manager=None, **options):
        self.asked.append(messages)
        line = self.script.pop(0)
        line = line(messages) if callable(line) else line
        return ChatResult(generations=[ChatGeneration(message=reply(line))])


def reply(line):
    if isinstance(line, Exception):
        raise line
    if isinstance(line, AIMessage):
        return line
    calls = [] if isinstance(line, str) else line
    return AIMessage(
        "" if calls else line,
        tool_calls=[{"id": id, "name": name, "args": args} for id, name, args in calls],
        usage_metadata={"input_tokens": 10, "output_tokens": 5, "total_tokens": 15},
        response_metadata={"model_name": "scripted"},
    )


def builder(model, tool_node=None):
    graph = StateGraph(MessagesState)
    graph.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
    graph.add_edge(START, "model")
    if tool_node:
        graph.add_node("tools", tool_node)
        graph.add_conditional_edges("model", tools_condition)
        graph.add_edge("tools", "model")
    return graph


def agent(saver, script, tools=(), **options):
    """A compiled graph. `tools` are functions with docstrings; `options` go to `tool_node`."""
    node = saver.tool_node(tools, **options) if tools else None
    return builder(Scripted(script=list(script)), node).compile(checkpointer=saver)


def by_hand(saver, script, function, **options):
    """A graph whose own node runs the tool, so that no guard stands before it."""

    def tools(state):
        calls = state["messages"][-1].tool_calls
        return {
            "messages": [ToolMessage(function(**c["args"]), tool_call_id=c["id"]) for c in calls]
        }

    return builder(Scripted(script=list(script)), tools).compile(checkpointer=saver, **options)


def thread(id="chat"):
    return {"configurable": {"thread_id": id}}


def say(graph, text, id="chat", **options):
    """Run one user turn, and give the thread's messages."""
    turn = {"messages": [{"role": "user", "content": text}]}
    return graph.invoke(turn, thread(id), **options)["messages"]


def invoke(graph, input, config=None):
    return graph.invoke(input, config or thread())


def ainvoke(graph, input, config=None):
    return asyncio.run(graph.ainvoke(input, config or thread()))


def stream(graph, input):
    parts = graph.stream(input, thread(), stream_mode=["messages", "values"])
    return [part for mode, part in parts if mode == "values"][-1]


def astream(graph, input):
    async def last():
        parts = graph.astream(input, thread(), stream_mode=["messages", "values"])
        return [part async for mode, part in parts if mode == "values"][-1]

    return asyncio.run(last())


FORMS = [invoke, ainvoke, stream, astream]
