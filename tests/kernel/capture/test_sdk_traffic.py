"""What SDKs and frameworks really send."""

import asyncio
import base64
import json
import sqlite3
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import anthropic
import httpx2
import pytest

import kernel
import projections
from tests.agents import explained, of
from tests.kernel.capture.test_calls import ask, chunk, texts, user
from tests.provider import says

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
HI = [user("Hello there, Claude")]


@pytest.fixture(params=["named", "unnamed"])
def captured(request, memory):
    """Captures the test, and gives the one session that it has written to."""
    with (memory if request.param == "named" else memory.log).capture() as capture:
        yield lambda: memory.log.session(*capture.sessions)


def served(*bodies, **headers):
    """A client that is given each body in turn: a dict whole, and a list piece by piece."""
    left = list(bodies)

    def respond(request):
        given = {"json": body} if type(body := left.pop(0)) is dict else {"content": iter(body)}
        return httpx2.Response(200, headers=headers, **given)

    return httpx2.Client(transport=httpx2.MockTransport(respond), base_url="http://model.invalid")


def message(content, stop="end_turn"):
    blocks = [{"type": "text", "text": content}] if type(content) is str else content
    head = {"type": "message", "role": "assistant", "usage": {"input_tokens": 9}}
    return {**head, "content": blocks, "stop_reason": stop}


CLAUDE_STREAM = [
    {"type": "message_start", "message": message([], None)},
    {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
    {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "안녕"}},
    {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 2}},
]


def test_a_gzipped_stream_that_is_left_early_keeps_its_text(captured):
    packer = zlib.compressobj(wbits=31)
    lines = [f"event: {e['type']}\ndata: {json.dumps(e)}\n\n".encode() for e in CLAUDE_STREAM]
    pieces = [packer.compress(line) + packer.flush(zlib.Z_SYNC_FLUSH) for line in lines]
    http = served([*pieces, packer.flush()], **{"content-encoding": "gzip"})
    claude = anthropic.Anthropic(api_key="none", http_client=http)
    with claude.messages.stream(model="m", max_tokens=9, messages=HI) as stream:
        assert next(iter(stream.text_stream)) == "안녕"
    (reply,) = of(captured(), kernel.Reply)
    assert (reply.event.text, reply.event.stop) == ("안녕", "interrupted")


@pytest.mark.parametrize("end", ["\n", "\r", "\r\n"])
def test_an_event_may_have_several_lines(captured, end):
    lines = json.dumps(chunk("Hi", "stop"), indent=1).splitlines()
    body = "".join(f"data: {line}{end}" for line in lines) + f"{end}data: [DONE]{end}{end}"
    served([body.encode()]).post("/v1/chat/completions", json={"messages": HI})
    assert texts(captured(), kernel.Reply) == ["Hi"]


def test_bedrock_is_read_whole_or_streamed(captured):
    def frame(event):
        payload = json.dumps({"bytes": base64.b64encode(json.dumps(event).encode()).decode()})
        prelude = struct.pack(">II", len(payload) + 16, 0)
        whole = prelude + struct.pack(">I", zlib.crc32(prelude)) + payload.encode()
        return whole + struct.pack(">I", zlib.crc32(whole))

    http = served(message("Hi"), list(map(frame, CLAUDE_STREAM)))
    claude = anthropic.AnthropicBedrock(api_key="none", aws_region="us-east-1", http_client=http)
    claude.messages.create(model="anthropic.claude:0", max_tokens=9, messages=HI)
    body = {"messages": [*HI, says("Hi"), user("More")]}
    http.post("/model/anthropic.claude:0/invoke-with-response-stream", json=body)
    assert texts(captured(), kernel.Reply) == ["Hi", "안녕"]
    assert explained(captured(), "anthropic")[0]["model"] == "anthropic.claude:0"


def test_ollama_is_read_whole_or_streamed(captured):
    def piece(**said):
        return {"model": "llama", "message": {"role": "assistant", **said}, "done": False}

    end = {"done": True, "done_reason": "stop", "prompt_eval_count": 9, "eval_count": 2}
    asks = piece(content="", tool_calls=[{"function": {"name": "find", "arguments": {"n": 7}}}])
    pieces = [piece(content="Pac"), piece(content="ked."), piece(content="") | end]
    http = served(asks | end, [json.dumps(one).encode() + b"\n" for one in pieces])
    http.post("/api/chat", json={"model": "llama", "messages": HI, "stream": False})
    result = {"role": "tool", "tool_name": "find", "content": "packed"}
    http.post("/api/chat", json={"model": "llama", "messages": [*HI, asks["message"], result]})
    chat = captured()
    assert texts(chat, kernel.Reply) == ["", "Packed."] and not chat.pending()
    assert (projections.usage(chat.log).input, projections.runs(chat.log).completed) == (18, 1)


def test_a_reply_that_is_continued_is_one_turn(captured):
    http = served(message("Searching. ", "pause_turn"), message("Found it."), message("Bye."))
    for past in ([], [says("Searching. ")], [says("Searching. Found it."), user("Thanks")]):
        http.post("/v1/messages", json={"messages": [*HI, *past]})
    assert texts(captured(), kernel.UserTurn) == [HI[0]["content"], "Thanks"]


def test_geminis_continuation_is_one_turn(captured):
    def candidate(text, reason):
        content = {"role": "model", "parts": [{"text": text}]}
        return {"candidates": [{"content": content, "finishReason": reason}]}

    http = served(candidate("One half, ", "CONTINUATION"), candidate("and the other.", "STOP"))
    for more in ({}, {"continuationToken": "bW9yZQ=="}):
        body = {"contents": [{"role": "user", "parts": [{"text": "Hi"}]}], **more}
        http.post("/v1beta/models/m:generateContent", json=body)
    assert texts(captured(), kernel.UserTurn) == ["Hi"]
    assert len(of(captured(), kernel.Reply)) == 2


def test_a_compaction_is_no_turn_and_says_nothing(captured, provider, client):
    kept = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Hi"}]}
    output = [kept, {"type": "compaction", "id": "cmp_1", "encrypted_content": "opaque"}]
    provider.will("Hello", {"id": "resp_2", "object": "response.compaction", "output": output})
    first = client.responses.create(model="m", input=HI)
    client.responses.compact(model="m", input=[*HI, *first.output])
    assert len(of(captured(), kernel.UserTurn)) == 1
    assert texts(captured(), kernel.Reply) == ["Hello", ""]


@pytest.mark.parametrize("path", ["/v1/completions", "/v1beta/interactions", "/api/generate"])
def test_a_call_that_cannot_be_read_is_warned_of(captured, path):
    with pytest.warns(RuntimeWarning, match=f"{path} was not recorded"):
        served({}).post(path, json={"model": "m", "prompt": "Hi"})


def test_results_as_user_text_and_a_final_call_make_one_completed_run(captured, provider, client):
    calls = [says(None, (name, {"n": 7})) for name in ("find", "refund", "final_answer")]
    provider.will(*calls)
    history = ["New task:\nRefund order 7"]
    for asked, seen in zip(
        calls, ["Observation:\npacked", "Call id: 1\nError:\nno", ""], strict=True
    ):
        ask(client, *history)
        history += [says(f"Calling tools:\n{asked['tool_calls']}"), seen]
    chat = captured()
    assert texts(chat, kernel.ToolResult)[:2] == ["packed", "Error:\nno"] and not chat.pending()
    runs = projections.runs(chat.log)
    assert (runs.total, runs.completed, projections.failures(chat.log).total) == (1, 1, 1)
    assert explained(chat) == provider.requests


def test_a_failed_step_that_is_joined_to_the_task_is_no_new_turn(captured, provider, client):
    provider.will(says(None, ("find", {})), says(None, ("final_answer", {"answer": "No."})))
    ask(client, task := "New task:\nFind order 8")
    ask(client, f"{task}\nError:\nno 8\nNow let's retry, or try a completely different approach.\n")
    assert texts(captured(), kernel.UserTurn) == [task] and not captured().pending()
    assert projections.failures(captured().log).total == 1


def test_a_person_may_begin_with_the_word_observation(captured, provider, client):
    ask(client, *HI)
    ask(client, *HI, says("ok"), "Observation: it rains.")
    assert len(of(captured(), kernel.UserTurn)) == 2


def test_a_tool_that_runs_while_its_reply_streams_counts_once(memory):
    @kernel.tool
    def refund(order):
        raise KeyError(order)

    asks = chunk(None)
    asks["choices"][0]["delta"] = says(None, ("refund", {"order": 7}))
    lines = [f"data: {json.dumps(one)}\n\n".encode() for one in (asks, chunk(None, "tool_calls"))]
    sent = served(lines).stream("POST", "/v1/chat/completions", json={"messages": HI})
    with memory.capture(), sent as response:
        next(pieces := response.iter_bytes())
        with pytest.raises(KeyError):
            refund(7)
        list(pieces)
    assert projections.usage(memory.log).tool_calls == projections.failures(memory.log).total == 1
    assert not memory.pending()


def test_schemas_and_screenshots_are_stored_once(captured):
    source = {"type": "base64", "media_type": "image/png", "data": "c2NyZWVuc2hvdA=="}
    calls = [[{"type": "tool_use", "id": id, "name": "look", "input": {}}] for id in "abc"]
    http, sent = served(*(message(call, "tool_use") for call in calls)), []
    messages = [user([{"type": "text", "text": "Open the page."}])]
    for call, seen in zip(calls, ([{"type": "image", "source": source}], "1", "2"), strict=True):
        marked = user([messages[-1]["content"][0] | {"cache_control": {"type": "ephemeral"}}])
        tools = [{"name": "look", "description": "A long schema.", "input_schema": {}}]
        sent.append({"max_tokens": 99 - len(sent), "tools": tools})
        http.post("/v1/messages", json=sent[-1] | {"messages": [*messages[:-1], marked]})
        result = {"type": "tool_result", "tool_use_id": call[0]["id"], "content": seen}
        messages += [{"role": "assistant", "content": call}, user([result])]
    stored = repr(list(captured().events()))
    assert stored.count(source["data"]) == stored.count("A long schema.") == 1
    assert [one["max_tokens"] for one in explained(captured(), "anthropic")] == [99, 98, 97]


def test_what_is_too_large_is_clipped_and_the_recording_goes_on(provider, client):
    provider.will(asked := says(None, ("read", {})), "y" * 5000)
    result = {"role": "tool", "tool_call_id": asked["tool_calls"][0]["id"], "content": "x" * 5000}
    history = ["가" * 5000, asked, result, says("y" * 5000), "Thanks"]
    with kernel.open(":memory:", max_event_bytes=2000) as log, (chat := log.session()).capture():
        for count in (1, 3, 5):
            ask(client, *history[:count])
        assert texts(chat, kernel.UserTurn)[1:] == ["Thanks"]
        assert [record.event.clipped for record in of(chat, kernel.ToolResult)] == [True]
        assert not projections.explain(chat, of(chat, kernel.Reply)[-1].seq).exact


@pytest.mark.parametrize("erases", [{"user": "kim"}, {"session": "s", "seq": 1}])
def test_a_reply_in_flight_does_not_bring_back_what_was_erased(log, erases):
    def respond(request):
        log.erase(**erases)
        return httpx2.Response(200, json=message("Your card is 4242-4242."))

    (chat := log.session("s", user="kim")).user("Save 4242-4242")
    chat.reply("Saved.")
    with chat.capture(), httpx2.Client(transport=httpx2.MockTransport(respond)) as http:
        body = {"messages": [user("Save 4242-4242"), says("Saved."), user("Which card?")]}
        http.post("http://model.invalid/v1/messages", json=body)
    assert "4242-4242" not in repr(list(log.read()))
    assert projections.usage(log).input == 9 * ("seq" in erases)


@pytest.mark.parametrize("resumes", [True, False])
def test_a_background_stream_is_stored_once_resumed_or_not(memory, provider, client, resumes):
    head = {"id": "resp_1", "object": "response", "status": "queued", "output": []}
    said = {
        "type": "message",
        "role": "assistant",
        "content": [{"type": "output_text", "text": "Hi"}],
    }
    ended = {
        "type": "response.completed",
        "response": head | {"status": "completed", "output": [said]},
    }
    provider.will([{"type": "response.created", "response": head}], [ended])
    with memory.capture():
        stream = client.responses.create(model="m", input="Hi?", background=True, stream=True)
        next(stream)
        if resumes:
            stream.close()
            list(client.responses.retrieve("resp_1", stream=True, starting_after=0))
    assert texts(memory, kernel.Reply) == ["Hi" * resumes]


def test_waiting_for_the_log_leaves_the_programs_own_pool_free(path):
    async def post(name):
        transport = httpx2.MockTransport(lambda _: httpx2.Response(200, json=message("Hi")))
        async with log.session(name).capture(), httpx2.AsyncClient(transport=transport) as http:
            await http.post("http://model.invalid/v1/messages", json={"messages": HI})

    async def main():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        other.execute("BEGIN IMMEDIATE")
        calls = asyncio.gather(post("ann"), post("bob"))
        for _ in range(50):
            await asyncio.sleep(0)
        await asyncio.to_thread(other.rollback)
        await calls

    with kernel.open(path, timeout=5) as log:
        with closing(sqlite3.connect(path, check_same_thread=False)) as other:
            asyncio.run(main())
        assert projections.runs(log).completed == 2
