"""Under each framework, a tool's picture is recorded as media."""

import asyncio

import pytest

import kernel
from kernel.adapters.langgraph import KernelSaver
from tests.kernel.adapters import agents_agent, langgraph_agent, pydantic_agent
from tests.pictures import pdf, png

SCRIPT = [[("c1", "look", {"page": 1})], "Seen."]
MCP = [
    {"type": "text", "text": "Cart"},
    {"type": "image", "data": png().data, "mimeType": "image/png"},
]


def in_langgraph(chat, tool):
    graph = langgraph_agent.agent(KernelSaver(chat.log), SCRIPT, [tool])
    asyncio.run(graph.ainvoke({"messages": [("user", "Go.")]}, langgraph_agent.thread(chat.id)))


def in_openai_agents(chat, tool):
    agents_agent.say(agents_agent.agent(SCRIPT, [tool]), chat, "Go.")


def in_pydantic_ai(chat, tool):
    pydantic_agent.say(pydantic_agent.agent(SCRIPT, [tool]), chat, "Go.")


@pytest.mark.parametrize("way", [in_langgraph, in_openai_agents, in_pydantic_ai])
@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(
    ("value", "text", "media"),
    [
        (png(), "", [png()]),
        (["Cart", png(), pdf(1)], "Cart", [png(), pdf(1)]),
        ({"content": MCP}, "Cart", [png()]),
    ],
)
def test_the_framework_is_handed_media(way, is_async, value, text, media):
    def look(page: int):
        """Look at a page."""
        return value

    async def alook(page: int):
        """Look at a page."""
        return value

    alook.__name__ = "look"
    with kernel.open(":memory:") as log:
        way(chat := log.session("s"), alook if is_async else look)
        (result,) = [r.event for r in chat.events() if isinstance(r.event, kernel.ToolResult)]
    assert result.text == text
    assert [(m.mime, m.data) for m in result.media] == [(m.mime, m.data) for m in media]
