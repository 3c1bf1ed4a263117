"""An agent that an adapter records is not recorded again, and one without an adapter still is."""

import asyncio

import openai
import pytest

import kernel
import projections
from tests.kernel.capture.test_calls import ask, chunk, texts

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


async def agents_sdk(client, chat, streamed):
    import agents

    from kernel.adapters.openai_agents import KernelSession

    agent = agents.Agent("agent", model=agents.OpenAIChatCompletionsModel("m", client))
    config = agents.RunConfig(tracing_disabled=True)
    options = {"session": chat and KernelSession(chat), "run_config": config}
    if not streamed:
        return await agents.Runner.run(agent, "Hi", **options)
    return [e async for e in agents.Runner.run_streamed(agent, "Hi", **options).stream_events()]


async def pydantic_ai(client, chat, streamed):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    from kernel.adapters.pydantic_ai import KernelCapability

    model = OpenAIChatModel("m", provider=OpenAIProvider(openai_client=client))
    agent = Agent(model, capabilities=[KernelCapability(chat)] if chat else [])
    if not streamed:
        return await agent.run("Hi")
    async with agent.run_stream("Hi") as result:
        return await result.get_output()


async def langgraph(client, chat, streamed):
    from langgraph.graph import START, MessagesState, StateGraph

    from kernel.adapters.langgraph import KernelSaver

    async def node(state):
        response = await ask(client, state["messages"][-1].content, stream=streamed)
        assert not streamed or [piece async for piece in response]
        return {"messages": [("assistant", "ok")]}

    graph = StateGraph(MessagesState).add_node(node).add_edge(START, "node")
    graph = graph.compile(checkpointer=chat and KernelSaver(chat.log))
    await graph.ainvoke({"messages": [("user", "Hi")]}, {"configurable": {"thread_id": "default"}})


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("run", [agents_sdk, pydantic_ai, langgraph])
def test_each_run_is_recorded_once(memory, provider, run, streamed):
    choice = {
        "index": 0,
        "message": {"role": "assistant", "content": "ok"},
        "finish_reason": "stop",
    }
    whole = {
        "id": "1",
        "object": "chat.completion",
        "created": 1,
        "model": "m",
        "choices": [choice],
    }
    provider.will(*[[chunk("ok", "stop") | {"created": 1}] if streamed else whole] * 2)

    async def main():
        async with openai.AsyncOpenAI(base_url=provider.url + "/v1", api_key="none") as client:
            await run(client, memory, streamed)
            assert capture.sessions == []
            await run(client, None, streamed)

    with memory.log.capture() as capture:
        asyncio.run(main())
    assert texts(memory.log.session(*capture.sessions), kernel.Reply) == ["ok"]
    assert projections.runs(memory.log).total == 2
