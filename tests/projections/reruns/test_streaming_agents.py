"""Agents that act on a stream as it comes, or whose stream breaks."""

import asyncio
import json

import httpx2
import openai
import pytest
from google import genai

import kernel
import projections
from tests.agents import explained, of
from tests.kernel.capture.test_calls import ask, chunk, texts

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def streaming(*streams):
    """A transport that gives each stream a chunk at a time, and raises an exception among them."""
    left = list(streams)

    class Body(httpx2.SyncByteStream, httpx2.AsyncByteStream):
        def __iter__(self):
            for piece in left.pop(0):
                if isinstance(piece, Exception):
                    raise piece
                yield f"data: {json.dumps(piece)}\n\n".encode()

        async def __aiter__(self):
            for piece in self:
                yield piece

    def respond(request):
        transport.requests.append(json.loads(request.read()))
        return httpx2.Response(200, headers={"content-type": "text/event-stream"}, stream=Body())

    transport = httpx2.MockTransport(respond)
    transport.requests = []
    return transport


def said(*parts):
    """A Gemini stream with one part to a chunk. Only the last says that the reply has ended."""
    parts = [{"text": part} if isinstance(part, str) else part for part in parts]
    candidates = [{"content": {"role": "model", "parts": [part]}} for part in parts]
    candidates[-1]["finishReason"] = "STOP"
    return [{"candidates": [candidate]} for candidate in candidates]


def gemini_chat(transport, **config):
    client = genai.Client(api_key="none", http_options={"client_args": {"transport": transport}})
    chat = client.chats.create(model="m", config=config)

    def say(text, client=client):  # The SDK closes a client that nothing refers to.
        pieces = chat.send_message_stream(text)
        return "".join(part.text or "" for piece in pieces for part in piece.parts or ())

    return say


def test_a_gemini_chat_that_resends_chunks_is_one_conversation_and_reruns(memory):
    transport = streaming(said("안", "녕", "하세요"), said("그", "래요"), said("잘 ", "가요"))
    with memory.log.capture() as capture:
        answers = list(map(gemini_chat(transport), ["안녕", "네", "네"]))
    (chat,) = map(memory.log.session, capture.sessions)
    assert texts(chat, kernel.Reply) == answers == ["안녕하세요", "그래요", "잘 가요"]
    assert [r["contents"] for r in explained(chat, "gemini")] == [
        r["contents"] for r in transport.requests
    ]
    with projections.rerun(chat) as rerun:
        assert list(map(gemini_chat(transport), rerun.inputs)) == answers


def test_chunks_do_not_keep_what_is_erased_or_masked():
    secret = said("sk-proj-abcD3fGh", "Zx9Yw8Vu7Ts6Rq5Po4Nm3Lk2Ji1")
    with kernel.open(":memory:", redact=True) as log, (chat := log.session()).capture():
        say = gemini_chat(streaming(said("홍길동 ", "박문수"), secret, said("Bye")))
        say("Who?")
        log.erase(session=chat.id, seq=of(chat, kernel.Reply)[0].seq)
        say("The key?"), say("Thanks")
        stored = repr(list(log.read()))
    assert "Thanks" in stored
    assert [text for text in ("홍길동", "박문수", "Zx9Yw8") if text in stored] == []


def test_a_tool_that_runs_before_the_reply_has_ended_really_runs(memory):
    ran = []

    @kernel.tool
    def status(order: str) -> str:
        ran.append(order)
        return ["packed", "shipped"][len(ran) - 1]

    call = {"functionCall": {"name": "status", "args": {"order": "7"}}}
    transport = streaming(said(call), said(call, " One moment."), said("Shipped."))
    with memory.capture():
        gemini_chat(transport, tools=[status])("Wait for order 7")
    assert ran == ["7", "7"]
    assert "shipped" in str(transport.requests[-1])
    assert texts(memory, kernel.Reply) == ["", " One moment.", "Shipped."]
    assert not memory.pending()


def test_tools_that_ran_while_the_reply_was_coming_are_answered_in_a_rerun(memory):
    ran = []

    @kernel.tool
    def status(order: str):
        ran.append(order)
        return {"boxes": 2}

    def agent():
        for piece in ask(client, "Order 7?", stream=True):
            for call in piece.choices[0].delta.tool_calls or ():
                yield status(**json.loads(call.function.arguments))

    asks = chunk(None)
    function = {"name": "status", "arguments": '{"order": "7"}'}
    asks["choices"][0]["delta"]["tool_calls"] = [{"index": 0, "id": "c", "function": function}]
    transport = streaming([asks, chunk(None, "tool_calls")])
    client = openai.OpenAI(api_key="none", http_client=httpx2.Client(transport=transport))
    for mode in (memory.capture, lambda: projections.rerun(memory)):
        with mode():
            assert list(agent()) == [{"boxes": 2}]
    assert ran == ["7"]


@pytest.mark.parametrize("awaited", [False, True])
def test_a_stream_that_breaks_is_a_failure_and_breaks_again(memory, awaited):
    transport = streaming([chunk("Hel"), httpx2.ReadError("reset")], [chunk("Hello", "stop")])
    client = openai.OpenAI(api_key="none", http_client=httpx2.Client(transport=transport))
    later = openai.AsyncOpenAI(api_key="none", http_client=httpx2.AsyncClient(transport=transport))

    async def read_later():
        return [piece async for piece in await ask(later, "Hi", stream=True)]

    def read():
        return asyncio.run(read_later()) if awaited else list(ask(client, "Hi", stream=True))

    for mode in (memory.capture, lambda: projections.rerun(memory)):
        with mode():
            with pytest.raises(openai.APIConnectionError):
                read()
            assert read()[0].choices[0].delta.content == "Hello"
    assert texts(memory, kernel.UserTurn) == ["Hi"]
    assert texts(memory, kernel.Reply) == ["Hel", "Hello"]
    assert [record.event.error for record in of(memory, kernel.Failure)] == ["ReadError: reset"]
