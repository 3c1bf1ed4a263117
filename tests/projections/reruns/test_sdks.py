"""Stored replies, as each real SDK reads them: plain and streamed, sync and async."""

import asyncio
import json

import anthropic
import httpx2
import openai
import pytest
from google import genai
from msgspec.structs import replace

import kernel
import projections
from kernel.formats import parse
from tests.kernel.capture.test_styles import PATHS, lines, post
from tests.provider import says


def refuse(request):
    raise AssertionError("a request was sent")


def clients(kind):
    http = {"api_key": "none", "http_client": kind(transport=httpx2.MockTransport(refuse))}
    if kind is httpx2.Client:
        return openai.OpenAI(**http), anthropic.Anthropic(**http)
    return openai.AsyncOpenAI(**http), anthropic.AsyncAnthropic(**http)


OPENAI, ANTHROPIC = clients(httpx2.Client)
AOPENAI, AANTHROPIC = clients(httpx2.AsyncClient)
_args = {"transport": httpx2.MockTransport(refuse)}
GEMINI = genai.Client(
    api_key="none", http_options={"client_args": _args, "async_client_args": _args}
)
HI = [{"role": "user", "content": "Hi"}]
REQUESTS = {
    "openai": {"model": "m", "messages": HI},
    "openai-responses": {"model": "m", "input": HI},
    "anthropic": {"model": "m", "max_tokens": 9, "messages": HI},
    "gemini": {"contents": [{"role": "user", "parts": [{"text": "Hi"}]}]},
}
NO_AUTOMATIC_CALLS = {"automatic_function_calling": {"disable": True}}


def ask(format, streamed):
    request = REQUESTS[format]
    if format == "gemini":
        call = GEMINI.models.generate_content_stream if streamed else GEMINI.models.generate_content
        got = call(model="m", **request)
        return list(got) if streamed else got
    api = {"openai": OPENAI.chat.completions, "anthropic": ANTHROPIC.messages}
    api = api.get(format, OPENAI.responses)
    if not streamed:
        return api.create(**request)
    if format == "openai":
        return list(api.create(**request, stream=True))
    with api.stream(**request) as stream:
        events = list(stream)
        if events[-1].type not in ("message_stop", "response.completed"):
            return events
        return stream.get_final_message() if format == "anthropic" else stream.get_final_response()


async def aask(format, streamed):
    request = REQUESTS[format]
    if format == "gemini":
        models = GEMINI.aio.models
        call = models.generate_content_stream if streamed else models.generate_content
        got = await call(model="m", **request)
    else:
        api = {"openai": AOPENAI.chat.completions, "anthropic": AANTHROPIC.messages}
        got = await api.get(format, AOPENAI.responses).create(**request, stream=streamed)
    return [piece async for piece in got] if streamed else got


def calls_in(events):
    return [event for event in events if isinstance(event, kernel.ToolCall)]


def facts(events):
    reply, calls = events[0], calls_in(events)
    usage = reply.usage and replace(reply.usage, inner=())
    usage = None if usage == kernel.Usage() else usage
    made = [(call.name, call.arguments) for call in calls]
    return reply.text, reply.reasoning, reply.stop, usage, made


def check(chat, format, expected):
    names = [call.name for call in calls_in(expected)]
    # A background response is queued only when it is not streamed: no stream ends so.
    for streamed in (False,) if expected[0].stop == "queued" else (False, True):
        for way in (ask, lambda *given: asyncio.run(aask(*given))):
            with projections.rerun(chat, live_tools=names):
                assert facts(parse(way(format, streamed), format)) == facts(expected)


@pytest.mark.parametrize("recorded", PATHS)
def test_each_sdk_reads_a_stored_reply(recorded, provider):
    provider.will(says("찾아볼게요.", ("find", {"order": 7}), ("find", {})))
    body = httpx2.post(provider.url + PATHS[recorded], json={}, trust_env=False).json()
    with kernel.open(":memory:") as log:
        (chat := log.session()).user("Hi")
        stored = [record.event for record in chat.record(body)]
        for format in PATHS:
            check(chat, format, stored)


def test_the_helper_for_chat_streams_reads_one():
    with kernel.open(":memory:") as log:
        (chat := log.session()).record([*HI, says("One moment.", ("find", {"order": 7}))])
        options = {**REQUESTS["openai"], "stream_options": {"include_usage": True}}
        with (
            projections.rerun(chat, live_tools=["find"]),
            OPENAI.chat.completions.stream(**options) as stream,
        ):
            message = stream.get_final_completion().choices[0].message
    assert (message.content, message.tool_calls[0].function.name) == ("One moment.", "find")


@pytest.mark.parametrize("format", PATHS)
def test_a_difference_gets_past_each_sdk(format):
    with kernel.open(":memory:") as log:
        (chat := log.session()).record([{"role": "user", "content": "Ho"}, says("Yes?")])
        with pytest.raises(kernel.Diverged, match="- Ho\n\\+ Hi"), projections.rerun(chat):
            ask(format, False)


@pytest.mark.parametrize("format", PATHS)
def test_public_exchanges_rerun(corpus, format):
    with kernel.open(":memory:") as log, httpx2.Client(**_args) as http:
        for at, line in enumerate(lines(corpus / "data" / "exchanges" / f"{format}.jsonl")):
            _, events = post(
                chat := log.session(str(at)), format, line["request"], json=line["response"]
            )
            with projections.rerun(chat, live_tools=[call.name for call in calls_in(events)]):
                got = http.post("http://127.0.0.1" + PATHS[format], json=line["request"])
            assert facts(parse(got.json(), format)) == facts(events), line["id"]
            post(chat := log.session(f"{at}b"), format, REQUESTS[format], json=line["response"])
            check(chat, format, events)


def test_public_streams_rerun(corpus):
    with kernel.open(":memory:") as log:
        for at, line in enumerate(lines(corpus / "data" / "exchanges" / "streams.jsonl")):
            text = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in line["chunks"])
            format, chat = line["format"], log.session(str(at))
            check(chat, format, post(chat, format, REQUESTS[format], text=text)[1])
