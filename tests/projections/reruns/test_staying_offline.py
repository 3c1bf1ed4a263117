"""The ways by which a request could leave a rerun, or a tool run in it."""

import asyncio
import sys
import threading
import time
from contextlib import closing
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import agents
import httpx2
import openai
import pytest
from google import genai

import kernel
import projections
from kernel.adapters.openai_agents import KernelHooks, KernelSession
from kernel.polling import poll
from tests.agents import of
from tests.provider import says

HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def greeting(memory):
    memory.record([*HI, says("Yes?")])
    yield memory
    assert poll(lambda: not hasattr(httpx2.AsyncClient.send, "__wrapped__"), 10)


@pytest.mark.parametrize("hands_on", [False, True])
@pytest.mark.parametrize("in_the_loop", [False, True])
def test_a_task_that_outlives_the_block_sends_nothing(greeting, provider, in_the_loop, hands_on):
    left, tasks = asyncio.Event(), []

    async def ask():
        async with openai.AsyncOpenAI(base_url=provider.url, api_key="none") as client:
            await client.chat.completions.create(model="m", messages=HI)

    async def late(hands_on):
        await left.wait()
        if hands_on:
            tasks.append(asyncio.create_task(late(False)))
            return
        await asyncio.sleep(0.15)  # Time for the hook to be removed, if it were to be.
        await ask()

    async def agent():
        await ask()
        tasks.append(asyncio.create_task(late(hands_on)))

    async def block():
        async with projections.rerun(greeting):
            await agent()

    with closing(asyncio.new_event_loop()) as loop:
        if in_the_loop:
            loop.run_until_complete(block())
        else:  # As a framework's `run_sync` does.
            with projections.rerun(greeting):
                loop.run_until_complete(agent())
        left.set()
        with pytest.raises(kernel.Diverged, match="has ended"):
            for task in tasks:
                loop.run_until_complete(task)
    assert not provider.requests


@pytest.mark.parametrize("works", [True, False])
def test_gemini_does_not_go_round_by_aiohttp(greeting, provider, monkeypatch, works):
    def client():
        return genai.Client(api_key="none", http_options={"base_url": provider.url})

    def ask(client):
        return asyncio.run(client.aio.models.generate_content(model="m", contents="Hi")).text

    before, sdk = client(), sys.modules["google.genai._api_client"]
    monkeypatch.setitem(sys.modules, "aiohttp", SimpleNamespace(__spec__=ModuleSpec("", None)))
    monkeypatch.setattr(sdk, "has_aiohttp", works)
    with projections.rerun(greeting):
        answer, inside = ask(before), client()
    assert (answer, provider.requests, sdk.has_aiohttp) == ("Yes?", [], works)
    assert ask(inside) == "ok"


@pytest.mark.parametrize("captured", [False, True])
def test_it_stops_before_a_frameworks_own_shell(memory, provider, captured):
    ran = []

    async def ask(chat):
        async with openai.AsyncOpenAI(base_url=provider.url, api_key="none") as client:
            shell = agents.ShellTool(executor=lambda request: ran.append(request) or "a.txt")
            agent = agents.Agent("A", model=agents.OpenAIResponsesModel("m", client), tools=[shell])
            if captured:
                async with chat.capture():
                    return await agents.Runner.run(agent, "List")
            with KernelHooks(session := KernelSession(chat)) as hooks:
                return await agents.Runner.run(agent, "List", session=session, hooks=hooks)

    def again(**options):
        with projections.rerun(memory, **options) as rerun:
            return asyncio.run(ask(rerun.chat)).final_output

    call = {"type": "shell_call", "id": "s", "call_id": "c", "action": {"commands": ["ls"]}}
    provider.will({"id": "r", "object": "response", "output": [call]}, "One file.")
    asyncio.run(ask(memory))
    with pytest.raises(kernel.Diverged, match="would really run") as caught:
        again()
    assert caught.value.diff.startswith("+ shell(") and len(ran) == 1
    assert (again(live_tools=["shell"]), len(ran), len(provider.requests)) == ("One file.", 2, 2)


def test_a_thread_that_a_leftover_thread_starts_is_refused_too(greeting, provider, client):
    left, handed_on, threads, errors = threading.Event(), threading.Event(), [], []

    def start(target):
        threads.append(threading.Thread(target=target))
        threads[-1].start()

    def ask():
        handed_on.wait()
        time.sleep(0.15)  # Time for the hook to be removed, if it were to be.
        try:
            client.chat.completions.create(model="m", messages=HI)
        except kernel.Diverged as error:
            errors.append(error)

    with projections.rerun(greeting):
        client.chat.completions.create(model="m", messages=HI)
        start(lambda: left.wait() and start(ask))
    left.set()
    threads[0].join()
    handed_on.set()
    threads[1].join()
    assert (len(errors), provider.requests) == (1, [])


def background(client, polls):
    response = client.responses.create(model="m", input="Hi", background=True)
    for _ in range(polls):
        response = client.responses.retrieve(response.id)
    return response.output_text


def response(status, *texts):
    parts = [{"type": "output_text", "text": text, "annotations": []} for text in texts]
    output = [{"type": "message", "role": "assistant", "content": parts}] * bool(texts)
    return {"id": "resp_1", "object": "response", "status": status, "output": output}


def test_a_background_response_is_captured_once_and_polled_from_the_record(
    memory, provider, client
):
    done = response("completed", "Yes?")
    provider.will(response("queued"), response("in_progress"), 500, done, done)
    with memory.capture():
        assert background(client, polls=3) == "Yes?"
    assert [record.event.text for record in of(memory, kernel.Reply)] == ["Yes?"]
    provider.requests.clear()
    with projections.rerun(memory):
        assert background(client, polls=3) == "Yes?"
    assert not provider.requests


def test_a_poll_whose_answer_was_not_recorded_diverges(memory, provider, client):
    provider.will(response("queued"))
    with memory.capture():
        background(client, polls=0)
    assert [record.event.stop for record in of(memory, kernel.Reply)] == ["queued"]
    with pytest.raises(kernel.Diverged, match="resp_1"), projections.rerun(memory):
        background(client, polls=1)
    assert len(provider.requests) == 1
