import openai
import shop
from langchain_core.messages import convert_to_openai_messages
from langchain_core.utils.function_calling import convert_to_openai_tool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

client, tools = openai.OpenAI(), [shop.find, shop.refund, shop.notify]


def model(state):
    messages = convert_to_openai_messages([("system", shop.PROMPT), *state["messages"]])
    schemas = [convert_to_openai_tool(tool) for tool in tools]
    response = client.chat.completions.create(model="m", messages=messages, tools=schemas)
    reply = response.choices[0].message.model_dump(exclude_none=True)
    return {"messages": [{"content": "", **reply}]}


graph = StateGraph(MessagesState).add_node(model).add_node("tools", ToolNode(tools))
graph.add_edge(START, "model").add_edge("tools", "model")
agent, messages = graph.add_conditional_edges("model", tools_condition).compile(), []
for question in shop.QUESTIONS:
    messages = agent.invoke({"messages": [*messages, ("user", question)]})["messages"]
    print(messages[-1].content)
