"""Each framework, through a real SDK."""

import asyncio
import json
from functools import partial

import agents
import openai
import pydantic_ai
import pytest
from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, convert_to_openai_messages
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.utils.function_calling import convert_to_openai_tool
from langgraph.prebuilt import ToolNode
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

import kernel
import projections
from kernel.adapters.langgraph import KernelSaver
from kernel.adapters.openai_agents import KernelHooks, KernelSession
from kernel.adapters.pydantic_ai import KernelCapability
from tests.agents import of
from tests.kernel.adapters.langgraph_agent import builder
from tests.provider import says

WINDOW = partial(projections.context, budget=4000)


class ChatModel(BaseChatModel):
    client: object
    _llm_type = "chat"

    def bind_tools(self, tools, **options):
        return self.bind(tools=list(map(convert_to_openai_tool, tools)))

    def _generate(self, messages, stop=None, run_manager=None, **options):
        sent = convert_to_openai_messages(messages)
        said = self.client.chat.completions.create(model="m", messages=sent, **options)
        calls = [
            {"id": call.id, "name": call.function.name, "args": json.loads(call.function.arguments)}
            for call in said.choices[0].message.tool_calls or ()
        ]
        message = AIMessage(said.choices[0].message.content or "", tool_calls=calls)
        return ChatResult(generations=[ChatGeneration(message=message)])


def invoke(graph, chat, text):
    state = graph.invoke({"messages": [("user", text)]}, {"configurable": {"thread_id": chat.id}})
    return state["messages"][-1].content


def langgraph(chat, url, tool, text, prompt, guarded):
    saver, client = KernelSaver(chat.log), openai.OpenAI(base_url=url, api_key="none")
    model = saver.model_input(WINDOW, system=prompt) | ChatModel(client=client).bind_tools([tool])
    node = saver.tool_node([tool]) if guarded else ToolNode([tool]).with_retry()
    from_state = type("Model", (), {"invoke": lambda _, said: model.invoke({"messages": said})})
    return invoke(builder(from_state(), node).compile(checkpointer=saver), chat, text)


def langchain(chat, url, tool, text, prompt, guarded):
    saver, client = KernelSaver(chat.log), openai.OpenAI(base_url=url, api_key="none")
    middleware = [saver.middleware()] if guarded else []
    model = ChatModel(client=client)
    agent = create_agent(
        model, [tool], system_prompt=prompt, middleware=middleware, checkpointer=guarded and saver
    )
    return invoke(agent, chat, text)


async def openai_agents(chat, url, tool, text, prompt, guarded):
    async with openai.AsyncOpenAI(base_url=url, api_key="none") as client:
        model, tools = agents.OpenAIResponsesModel("m", client), [agents.function_tool(tool)]
        agent = agents.Agent("Shop", instructions=prompt, model=model, tools=tools)
        run = partial(agents.Runner.run, agent, text, session=(session := KernelSession(chat)))
        if not guarded:
            return (await run(session=None)).final_output
        with KernelHooks(session) as hooks:
            return (await run(hooks=hooks)).final_output


async def pydantic(chat, url, tool, text, prompt, guarded):
    async with openai.AsyncOpenAI(base_url=url, api_key="none") as client:
        model = OpenAIChatModel("m", provider=OpenAIProvider(openai_client=client))
        agent = pydantic_ai.Agent(model, instructions=prompt, tools=[tool])
        capabilities = [KernelCapability(chat, context=WINDOW)] if guarded else []
        return (await agent.run(text, capabilities=capabilities)).output


def body(text=None, *calls):
    choice = {"index": 0, "message": says(text, *calls), "finish_reason": "stop"}
    return {"id": "c", "object": "chat.completion", "created": 1, "model": "m", "choices": [choice]}


@pytest.mark.parametrize("framework", [langgraph, langchain, openai_agents, pydantic])
def test_a_framework_reruns_through_its_guard(framework, provider, tmp_path):
    entered, shelf = [], {"bolt": 12}

    def ask(chat, text, prompt="Help.", guarded=True, description="Count a part."):
        def stock(part: str) -> dict:
            entered.append(part)
            if part not in shelf and framework is not langchain:
                raise pydantic_ai.ModelRetry("No such part.")
            return {"left": shelf.get(part)}

        stock.__doc__ = description
        answer = framework(chat, provider.url + "/v1", stock, text, prompt, guarded)
        return asyncio.run(answer) if asyncio.iscoroutine(answer) else answer

    def again(source, options=(), **changes):
        with projections.rerun(source, **dict(options)) as rerun:
            return [ask(rerun.chat, text, **changes) for text in rerun.inputs]

    def diverged(*given, **changes):
        with pytest.raises(kernel.Diverged) as caught:
            again(chat, *given, **changes)
        return caught.value

    reply = body if framework is pydantic else says
    calls = [("stock", {"part": part}) for part in ("bolt", "nut")]
    provider.will(reply(None, *calls), reply("Twelve."), reply(None, calls[0]), reply("Still."))
    with kernel.open(":memory:") as log:
        chat = log.session("shop")
        answers = [ask(chat, text) for text in ("Bolts and nuts?", "And now?")]
        entered.clear()
        projections.export(chat, "fixture", file=tmp_path / "f")
        for source in (chat, tmp_path / "f"):
            assert again(source) == answers == ["Twelve.", "Still."]
            assert again(source, {"run": 2}) == ["Still."]
        first = of(chat, kernel.Reply)[0].seq
        assert (diverged(prompt="No.").field, diverged(prompt="No.").seq) == ("system", first)
        if framework is not langgraph:  # Its own graphs record no settings.
            error = diverged(description="Other.")
            assert (error.field, error.seq) == ("tools", first)
        changed = {"prompt": "No.", "description": "Other."}
        assert again(tmp_path / "f", {"update": True}, **changed) == answers
        assert again(tmp_path / "f", **changed) == answers
        assert diverged(guarded=False).field == "unguarded"
        assert not entered
        assert again(chat, {"live_tools": ["stock"]}) == answers
        shelf["nut"] = 345
        assert "345" in diverged({"live_tools": ["stock"]}).diff
    assert len(provider.requests) == 4


def test_an_output_function_is_answered_from_the_record(provider):
    paid = []

    def refund(order: str) -> int:
        paid.append(order)
        return 30

    async def ask(chat):
        async with openai.AsyncOpenAI(base_url=provider.url + "/v1", api_key="none") as client:
            model = OpenAIChatModel("m", provider=OpenAIProvider(openai_client=client))
            agent = pydantic_ai.Agent(model, output_type=refund)
            return (await agent.run("Refund A", capabilities=[KernelCapability(chat)])).output

    provider.will(body(None, ("final_result", {"order": "A"})))
    with kernel.open(":memory:") as log:
        asyncio.run(ask(chat := log.session("shop")))
        with projections.rerun(chat) as rerun:
            assert asyncio.run(ask(rerun.chat)) == 30
    assert paid == ["A"]


def test_an_output_function_answers_from_the_record(memory, provider):
    paid = []

    def refund(order: str) -> str:
        paid.append(order)
        return f"Paid {order}."

    async def ask(chat):
        async with openai.AsyncOpenAI(base_url=provider.url + "/v1", api_key="none") as client:
            model = OpenAIChatModel("m", provider=OpenAIProvider(openai_client=client))
            agent = pydantic_ai.Agent(model, output_type=refund)
            return (await agent.run("Refund A7", capabilities=[KernelCapability(chat)])).output

    provider.will(body(None, ("final_result", {"order": "A7"})))
    first = asyncio.run(ask(memory))
    with projections.rerun(memory) as rerun:
        assert asyncio.run(ask(rerun.chat)) == first == "Paid A7."
    assert (paid, len(provider.requests)) == (["A7"], 1)
