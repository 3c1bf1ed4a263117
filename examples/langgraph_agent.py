"""A LangGraph agent on the log: saved steps, tools that run at most once, and a token budget.

pip install ".[langgraph]"
python examples/langgraph_agent.py      # run it twice: the thread goes on
kernel replay support
"""

from functools import partial

from langchain_core.messages import AIMessage
from langchain_core.runnables import RunnableLambda
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import tools_condition

import kernel
import projections
from kernel.adapters.langgraph import KernelSaver


def check_stock(part: str):
    """How many of a part are in stock."""
    return {"part": part, "left": 12}


@RunnableLambda
def model(messages):
    """Stands in for a chat model, such as `ChatAnthropic(...).bind_tools([check_stock])`."""
    if messages[-1].type == "tool":
        return AIMessage(f"The warehouse says: {messages[-1].content}")
    call = {"id": f"call_{len(messages)}", "name": "check_stock", "args": {"part": "4471"}}
    return AIMessage("", tool_calls=[call])


def main():
    with kernel.open() as log:
        saver = KernelSaver(log)
        window = saver.model_input(
            partial(projections.context, budget=8000), system="You are the stock assistant."
        )
        builder = StateGraph(MessagesState)
        builder.add_node("model", lambda state: {"messages": [(window | model).invoke(state)]})
        builder.add_node("tools", saver.tool_node([check_stock]))
        builder.add_edge(START, "model")
        builder.add_conditional_edges("model", tools_condition)
        builder.add_edge("tools", "model")
        graph = builder.compile(checkpointer=saver)

        config = {"configurable": {"thread_id": "support"}}
        if graph.get_state(config).next:  # The last process died in the middle of a turn.
            graph.invoke(None, config)
        graph.invoke({"messages": [("user", "How many 4471 are left?")]}, config)
        print(projections.history(log.session("support")).transcript())


if __name__ == "__main__":
    main()
