"""Code that has not changed must rerun as the same, whatever happened while it was recorded."""

import asyncio
import gc
import json
import random
import struct
import time
import tracemalloc
from base64 import b64decode
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from itertools import count
from zlib import crc32

import anthropic
import httpx
import httpx2
import openai
import pytest
from google import genai

import kernel
import projections
from tests.agents import of
from tests.provider import says

HI = [{"role": "user", "content": "Hi"}]
CLAUDE = {"model": "m", "max_tokens": 9, "messages": HI}


def serving(*answers):
    """Options for an SDK's client. Each answer is a body or a response, and is given once."""
    left = list(answers)

    def answer(request):
        given = left.pop(0)
        return given if isinstance(given, httpx2.Response) else httpx2.Response(200, json=given)

    return {"api_key": "none", "http_client": httpx2.Client(transport=httpx2.MockTransport(answer))}


def gemini(*answers):
    options = {"httpx_client": serving(*answers)["http_client"]}
    return genai.Client(api_key="none", http_options=options)


def completion(message, **more):
    return {"model": "m", "choices": [{"message": message, "finish_reason": "stop"}], **more}


def claude_says(text, **more):
    content, usage = [{"type": "text", "text": text}], {"input_tokens": 31, "output_tokens": 2}
    head = {"id": "msg_1", "type": "message", "role": "assistant", "model": "m"}
    return {**head, "content": content, "stop_reason": "end_turn", "usage": usage, **more}


@pytest.fixture
def twice(memory, tmp_path):
    """Captures an agent, and checks that it gives the same from the session and from a fixture."""

    def check(agent):
        with memory.capture():
            first = agent()
        projections.export(memory, "fixture", file=tmp_path / "f")
        for source in (memory, tmp_path / "f"):
            with projections.rerun(source):
                assert agent() == first
        return first

    return check


def ticket_model(request):
    """Asks for a ticket, then repeats the question and the ticket."""
    messages = json.loads(request.content)["messages"]
    if messages[-1]["role"] == "user" and "ticket" in messages[-1]["content"]:
        return httpx2.Response(200, json=completion(says(None, ("next_ticket", {}))))
    return httpx2.Response(
        200, json=completion(says("+".join(str(m["content"]) for m in messages)))
    )


@pytest.mark.parametrize("threads", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_concurrent_agents_rerun_under_other_delays(twice, seed, threads):
    delays, tickets = random.Random(seed), count(1)

    def delay():
        return delays.random() * 0.03

    @kernel.tool
    def next_ticket() -> str:
        return f"T{next(tickets)}"

    def steps(number):
        """Gives each request, and is sent its reply. A number is a pause."""
        yield delay()
        summary = yield [{"role": "user", "content": f"Summarise {number}"}]
        messages = [{"role": "user", "content": f"A ticket for {summary.content}"}]
        yield delay()
        reply = yield messages
        yield delay()
        result = {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": next_ticket()}
        yield delay()
        return (yield [*messages, reply, result]).content

    def slow(request):
        time.sleep(delay())
        return ticket_model(request)

    async def aslow(request):
        await asyncio.sleep(delay())
        return ticket_model(request)

    sync = openai.OpenAI(
        api_key="none", http_client=httpx2.Client(transport=httpx2.MockTransport(slow))
    )
    later = openai.AsyncOpenAI(
        api_key="none", http_client=httpx2.AsyncClient(transport=httpx2.MockTransport(aslow))
    )

    def on_a_thread(agent, reply=None):
        try:
            while True:
                if isinstance(step := agent.send(reply), float):
                    time.sleep(step)
                else:
                    response = sync.chat.completions.create(model="m", messages=step)
                    reply = response.choices[0].message
        except StopIteration as end:
            return end.value

    async def as_a_task(agent, reply=None):
        try:
            while True:
                if isinstance(step := agent.send(reply), float):
                    await asyncio.sleep(step)
                else:
                    response = await later.chat.completions.create(model="m", messages=step)
                    reply = response.choices[0].message
        except StopIteration as end:
            return end.value

    async def gathered():
        return await asyncio.gather(*(as_a_task(steps(number)) for number in range(5)))

    def pooled():
        with ThreadPoolExecutor(5) as pool:
            jobs = [pool.submit(copy_context().run, on_a_thread, steps(n)) for n in range(5)]
            return [job.result() for job in jobs]

    answers = twice(pooled if threads else lambda: asyncio.run(gathered()))
    # The tool ran only while it was recorded. Calls that overlapped then share a ticket.
    assert {answer[-2:] for answer in answers} == {f"T{n}" for n in range(1, next(tickets))}


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    "fields",
    [
        {"stop_reason": "stop_sequence", "stop_sequence": "$END"},
        {"stop_reason": "model_context_window_exceeded"},
        {"container": {"id": "container_1", "expires_at": "2030-01-01T00:00:00Z"}},
    ],
    ids=lambda fields: str(list(fields.values())[-1])[:20],
)
def test_claude_gives_back_what_its_sdk_acts_on(memory, fields, streamed):
    messages = anthropic.Anthropic(**serving(claude_says("Yes", **fields))).beta.messages
    with memory.capture():
        first = messages.create(**CLAUDE)
    with projections.rerun(memory):
        if streamed:
            with messages.stream(**CLAUDE) as stream:
                again = stream.get_final_message()
        else:
            again = messages.create(**CLAUDE)
    assert [getattr(again, name) for name in fields] == [getattr(first, name) for name in fields]


def test_a_gemini_reply_that_the_sdk_continues(twice):
    def said(text, reason, **more):
        content = {"role": "model", "parts": [{"text": text}]}
        return {"candidates": [{"content": content, "finishReason": reason, **more}]}

    client = gemini(said("반, ", "CONTINUATION", continuationToken="bW9yZQ=="), said("끝", "SPII"))

    def agent():
        response = client.models.generate_content(model="m", contents="Hi")
        return response.text, response.candidates[0].finish_reason

    assert twice(agent) == ("반, 끝", "SPII")


def test_a_response_keeps_its_conversation(twice):
    body = {"id": "resp_1", "object": "response", "output": [], "conversation": {"id": "conv_1"}}
    responses = openai.OpenAI(**serving(body)).responses
    assert twice(lambda: responses.create(model="m", input="Hi").conversation.id) == "conv_1"


def test_a_completion_keeps_its_cost_and_citations(twice):
    usage = {"prompt_tokens": 3, "completion_tokens": 1, "cost": 0.25}
    client = openai.OpenAI(**serving(completion(says("Yes"), usage=usage, citations=["a.example"])))

    def agent():
        response = client.chat.completions.create(model="m", messages=HI)
        return response.usage.cost, response.usage.prompt_tokens, response.citations

    assert twice(agent) == (0.25, 3, ["a.example"])


@pytest.mark.parametrize("on_vertex", [False, True])
def test_a_count_of_tokens_is_that_of_the_next_reply(twice, on_vertex):
    options = serving({"input_tokens": 31}, claude_says("Yes"))
    if on_vertex:
        place = {"region": "us-east5", "project_id": "p", "access_token": options.pop("api_key")}
        client = anthropic.AnthropicVertex(**place, **options)
    else:
        client = anthropic.Anthropic(**options)

    def agent():
        counted = client.messages.count_tokens(model="m", messages=HI).input_tokens
        return counted, client.messages.create(**CLAUDE).content[0].text

    assert twice(agent) == (31, "Yes")


@pytest.mark.parametrize(
    ("status", "headers", "tries"),
    [
        (500, {"x-should-retry": "false"}, 1),
        (429, {"retry-after": "86400"}, 1),
        (503, {"retry-after-ms": "1"}, 3),
    ],
)
def test_an_error_is_tried_as_often_as_it_was(twice, status, headers, tries):
    error = {"error": {"message": "Not now."}}
    refusals = [httpx2.Response(status, headers=headers, json=error) for _ in range(tries)]
    client = openai.OpenAI(**serving(*refusals, completion(says("Yes"))))

    def agent():
        with pytest.raises(openai.APIStatusError) as caught:
            client.chat.completions.create(model="m", messages=HI)
        other = client.chat.completions.create(model="fallback", messages=HI)
        return caught.value.status_code, other.choices[0].message.content

    assert twice(agent) == (status, "Yes")


@pytest.mark.parametrize("sdk", ["openai", "anthropic", "gemini"])
def test_the_loop_meets_a_503_in_the_same_words(memory, sdk):
    error = {"code": 503, "message": "Busy, (try) later.", "status": "UNAVAILABLE", "type": "api"}
    headers = {"x-should-retry": "false", "request-id": "req_1"}
    refusal = httpx2.Response(503, headers=headers, json={"error": error})
    google = gemini(refusal)
    model = {
        "openai": openai.OpenAI(**serving(refusal)).chat.completions.create,
        "anthropic": anthropic.Anthropic(**serving(refusal)).messages.create,
        "gemini": google.models.generate_content,
    }[sdk]

    def turn(chat):
        with pytest.raises(Exception, match="503") as caught, chat.run("Hi"):
            limit = {"max_tokens": 9} if sdk == "anthropic" else {}
            model(model="m", **limit, **projections.context(chat).to(sdk))
        return type(caught.value), str(caught.value)

    first = turn(memory)
    with projections.rerun(memory) as rerun:
        assert turn(rerun.chat) == first


@pytest.mark.parametrize("http", [httpx, httpx2])
def test_a_timeout_is_that_of_the_clients_own_library(twice, http):
    def time_out(request):
        raise http.ReadTimeout("slow")

    def agent():
        client = http.Client(transport=http.MockTransport(time_out))
        with pytest.raises(http.ReadTimeout) as caught:
            client.post("http://127.0.0.1/chat/completions", json={"model": "m", "messages": HI})
        return str(caught.value)

    assert twice(agent) == "slow"


class Till:
    """The kernel's loop, with a model that plays a script and a tool that pays."""

    def __init__(self, *script):
        self.script, self.paid, self.checked = list(script), [], []

        def check(call):
            self.checked.append(call.seq)
            if len(self.checked) < 2:
                raise OSError("the bank is down")
            return "paid"

        @kernel.tool(check=check)
        def refund(order: str, key: str = "") -> str:
            self.paid.append(order)
            return f"paid {key}".strip()

        self.tools = [refund]

    def scripted(self, **request):
        if isinstance(said := self.script.pop(0), Exception):
            raise said
        return said

    def ask(self, chat, text, model=None):
        with chat.run(text) as run:
            while not run.done:
                context = projections.context(chat)
                chat.record((model or self.scripted)(**context.to("openai")), context=context)
                chat.run_tools(self.tools, uncertain="report")
        return of(chat, kernel.Reply)[-1].event.text

    def check_rerun(self, chat, file, answers):
        before = list(self.paid), list(self.checked)
        projections.export(chat, "fixture", file=file)
        for source in (chat, file):
            with projections.rerun(source) as rerun:
                assert [self.ask(rerun.chat, text, rerun.model) for text in rerun.inputs] == answers
            assert rerun.changes.new == rerun.changes.recorded
        assert (self.paid, self.checked) == before


def refund(**more):
    return says(None, ("refund", {"order": "A7", **more}))


def test_a_call_that_was_handed_an_equal_calls_result(memory, tmp_path):
    till = Till(refund(), says("Paid."), refund(), says("Paid again."))
    till.ask(memory, "Refund A7")
    memory.undo()
    till.ask(memory, "Refund A7")
    assert of(memory, kernel.ToolResult)[-1].event.repeats and till.paid == ["A7"]
    till.check_rerun(memory, tmp_path / "f", ["Paid again."])


@pytest.mark.filterwarnings("ignore:The check of refund")
def test_a_call_that_waited_for_an_equal_one(memory, tmp_path):
    till = Till(refund(), says("Paid."))
    memory.user("Refund A7")
    call = memory.record(refund())[1]
    memory.append(kernel.ToolStarted(call.seq, "key"))
    memory.run_tools(till.tools, uncertain="report")
    with suppress(kernel.UncertainCall):
        till.ask(memory, None)
    assert of(memory, kernel.Decision)[0].event.equals and not till.paid
    till.check_rerun(memory, tmp_path / "f", ["Paid."])


def test_secrets_that_a_fixture_masks_are_no_difference(memory, tmp_path):
    key = "ghp_" + "Zq7Xw2Lm9Rt4Vb8Nc3Kd6Hf1"
    till = Till(refund(key=key), says("Paid."))
    memory.system(f"The key is {key}.")
    till.ask(memory, f"Refund A7 with {key}")
    till.check_rerun(memory, tmp_path / "f", ["Paid."])
    assert key not in (tmp_path / "f").read_text("utf-8")


def test_a_captured_agent_with_secrets(twice):
    key = "ghp_" + "Zq7Xw2Lm9Rt4Vb8Nc3Kd6Hf1"
    client = openai.OpenAI(**serving(*map(completion, [refund(key=key), says("Paid.")])))
    till = Till()

    def agent():
        messages = [{"role": "system", "content": f"The key is {key}."}, *HI]
        reply = client.chat.completions.create(model="m", messages=messages).choices[0].message
        result = till.tools[0](**json.loads(reply.tool_calls[0].function.arguments))
        messages += [
            reply,
            {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": result},
        ]
        return (
            client.chat.completions.create(model="m", messages=messages).choices[0].message.content
        )

    assert (twice(agent), till.paid) == ("Paid.", ["A7"])


def test_requests_are_not_kept(memory):
    steps, prompt = 20, {"role": "system", "content": "word " * 20_000}
    client = openai.OpenAI(**serving(*(completion(says(f"A{n}")) for n in range(steps))))

    def agent():
        messages = [prompt]
        for step in range(steps):
            messages.append({"role": "user", "content": f"Q{step}"})
            body = {"model": "m", "messages": messages}
            answer = client.post("/chat/completions", body=body, cast_to=object)
            messages.append(answer["choices"][0]["message"])

    with memory.capture():
        agent()
    with projections.rerun(memory):
        tracemalloc.start()
        agent()
        gc.collect()
        held, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert held < 4 * len(prompt["content"])


@pytest.mark.parametrize("streamed", [False, True])
def test_ollamas_own_route_keeps_its_shape(memory, streamed):
    call = {"function": {"name": "find", "arguments": {"order": 7}}}
    message = {"role": "assistant", "content": "", "thinking": "Hm.", "tool_calls": [call]}
    body = {"model": "m", "message": message, "done": True, "done_reason": "stop"}
    body |= {"prompt_eval_count": 9, "eval_count": 2}
    http, request = serving(body)["http_client"], {"model": "m", "messages": HI, "stream": streamed}
    with memory.capture():
        http.post("http://127.0.0.1/api/chat", json=request)
    with projections.rerun(memory, live_tools=["find"]):
        again = http.post("http://127.0.0.1/api/chat", json=request)
    got = again.json()
    assert (
        got["message"].pop("tool_calls")[0]["function"] == message.pop("tool_calls")[0]["function"]
    )
    assert (got, again.elapsed.total_seconds()) == (body, 0)


def test_a_stream_of_bedrock_comes_in_its_frames(memory):
    memory.record([*HI, says("Yes?")])
    url = "http://127.0.0.1/model/claude/invoke-with-response-stream"
    with projections.rerun(memory):
        rest = serving()["http_client"].post(url, json={"messages": HI}).content
    events = []
    while rest:
        size, headers = struct.unpack(">II", rest[:8])
        frame, rest = rest[:size], rest[size:]
        assert (crc32(frame[:8]).to_bytes(4), crc32(frame[:-4]).to_bytes(4)) == (
            frame[8:12],
            frame[-4:],
        )
        events.append(json.loads(b64decode(json.loads(frame[12 + headers : -4])["bytes"])))
    assert (events[2]["delta"]["text"], events[-1]["type"]) == ("Yes?", "message_stop")
