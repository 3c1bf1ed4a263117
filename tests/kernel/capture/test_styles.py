import json
import os

import httpx2
import pytest
from msgspec.structs import replace

import kernel
import projections
from kernel.formats import parse
from tests.agents import STYLES, explained, of, play
from tests.provider import says


def transcript():
    messages = []
    for turn, question in enumerate(
        ["Where is order 7?", "yes", "yes", "환불해 주세요", "ok", "yes"]
    ):
        messages.append({"role": "user", "content": question})
        if turn % 3 == 0:
            asked = says(None, ("find", {"order": 7}), ("find", {"order": 8}))
            messages.append(asked)
            for call, text in zip(
                asked["tool_calls"], ["shipped", "Error: no such order"], strict=True
            ):
                messages.append({"role": "tool", "tool_call_id": call["id"], "content": text})
        messages.append(says("ok" if turn in (1, 2, 3) else f"Answer {turn}.\nAnything else? "))
    return messages


def counts(chats):
    results = [r.event for chat in chats for r in of(chat, kernel.ToolResult)]
    return {
        "user_turns": sum(len(of(chat, kernel.UserTurn)) for chat in chats),
        "tool_calls": sum(len(of(chat, kernel.ToolCall)) for chat in chats),
        "tool_results": sum(result.call is not None for result in results),
        "error_results": sum(result.failed for result in results),
    }


@pytest.mark.parametrize("style", STYLES)
def test_each_turn_is_stored_once_and_each_request_comes_back(chat, provider, client, style):
    with chat.capture(tags={"prompt": 7}):
        play(provider, client, messages := transcript(), style)

    turns = [record.event for record in of(chat, kernel.UserTurn)]
    assert [turn.text for turn in turns] == [m["content"] for m in messages if m["role"] == "user"]
    assert {turn.tags["prompt"] for turn in turns} == {"7"}
    assert list(counts([chat]).values()) == [6, 4, 4, 2]
    assert explained(chat) == provider.requests
    assert len(of(chat, kernel.Settings)) == 1
    assert not of(chat, kernel.Child)
    assert chat.log.verify().ok


@pytest.mark.parametrize("style", ["growing", "answers", "flat"])
def test_the_log_grows_with_the_conversation_and_not_its_square(path, provider, client, style):
    messages = []
    for turn in range(30):
        messages += [{"role": "user", "content": f"Question {turn}"}, says(f"Answer {turn}")]
    with kernel.open(path) as log, log.session().capture():
        play(provider, client, messages, style)
        requests = of(log.session(), kernel.Request)
        assert max(len(record.event.items) for record in requests[5:]) <= 10
        assert len(of(log.session(), kernel.Extra)) <= 6


@pytest.mark.parametrize("style", ["growing", "flat", "edited"])
def test_erased_text_is_gone_although_the_program_sends_it_again(path, provider, client, style):
    history = [{"role": "user", "content": "My pin is zebra42, keep it."}, says("Noted.")]
    history += [{"role": "user", "content": "Thanks"}, says("Welcome.")]
    with kernel.open(path) as log, (chat := log.session()).capture():
        play(provider, client, history, style)
        log.erase(session=chat.id, seq=of(chat, kernel.UserTurn)[0].seq)
        asked = STYLES[style](history, [{"role": "user", "content": "And now?"}])
        system = {"role": "system", "content": "Help."}
        client.chat.completions.create(model="m", messages=[system, *asked])

        assert [r.event.text for r in of(chat, kernel.UserTurn)] == ["Thanks", "And now?"]
        assert not projections.explain(chat, of(chat, kernel.Reply)[-1].seq).exact
    assert not any(
        b"zebra" in file.read_bytes() for file in path.parent.iterdir() if file.is_file()
    )


def test_a_log_capture_tells_conversations_apart(log, provider, client):
    histories = {name: [] for name in "ab"}
    with log.capture() as capture:
        for turn in range(3):
            for name, history in histories.items():
                history.append({"role": "user", "content": f"{name} asks {turn}" if turn else name})
                provider.will("How can I help?")
                answer = client.chat.completions.create(model="m", messages=history)
                history.append(answer.choices[0].message.model_dump())

    chats = [log.session(id) for id in capture.sessions]
    asked = [[record.event.text for record in of(chat, kernel.UserTurn)] for chat in chats]
    assert asked == [[name, f"{name} asks 1", f"{name} asks 2"] for name in "ab"]
    assert explained(chats[1]) == provider.requests[1::2]


@pytest.mark.parametrize("style", ["growing", "window", "answers", "clock", "flat"])
def test_a_conversation_with_no_name_stays_in_one_session(log, provider, client, style):
    with log.capture() as capture:
        play(provider, client, transcript(), style)
    (chat,) = map(log.session, capture.sessions)
    assert list(counts([chat]).values()) == [6, 4, 4, 2]
    assert explained(chat) == provider.requests


def lines(file):
    # All of them take minutes. KERNEL_EVERY=1 asks for that.
    found = [json.loads(line) for line in file.read_text(encoding="utf-8").splitlines()]
    return found[:: int(os.environ.get("KERNEL_EVERY", "100"))]


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("name", ["airline.jsonl", "korean.jsonl"])
def test_public_conversations_keep_their_counts(corpus, provider, client, name, style):
    with kernel.open(":memory:") as log:
        for line in lines(corpus / "data" / name):
            provider.requests.clear()
            with (chat := log.session(str(line["id"]))).capture():
                play(provider, client, line["messages"], style)
            (plain := log.session(f"plain {line['id']}")).record(line["messages"])
            assert counts([chat]) == counts([plain])
            assert explained(chat) == provider.requests


PATHS = {
    "openai": "/v1/chat/completions",
    "openai-responses": "/v1/responses",
    "anthropic": "/v1/messages",
    "gemini": "/v1beta/models/m:generateContent",
}


def post(chat, format, body, **response):
    transport = httpx2.MockTransport(lambda _: httpx2.Response(200, **response))
    with chat.capture(), httpx2.Client(transport=transport, trust_env=False) as http:
        http.post("http://127.0.0.1" + PATHS[format], json=body)
    reply = of(chat, kernel.Reply)[-1]
    return reply, [record.event for record in chat.events(after=reply.seq - 1)]


def bare(events):
    calls = [replace(e, guarded=None) for e in events if type(e) is kernel.ToolCall]
    return [replace(events[0], duration=None, first_token=None, request=None), *calls]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("format", PATHS)
def test_public_exchanges_are_captured_without_loss(corpus, format):
    with kernel.open(":memory:") as log:
        for at, line in enumerate(lines(corpus / "data" / "exchanges" / f"{format}.jsonl")):
            reply, events = post(
                chat := log.session(str(at)), format, line["request"], json=line["response"]
            )
            context = projections.explain(chat, reply.seq)
            assert bare(events) == parse(line["response"], format)
            assert parse(context.to(format), format) == parse(line["request"], format), line["id"]


@pytest.mark.filterwarnings("error")
def test_public_streams_are_captured_without_loss(corpus):
    with kernel.open(":memory:") as log:
        for at, line in enumerate(lines(corpus / "data" / "exchanges" / "streams.jsonl")):
            format, chunks = line["format"], line["chunks"]
            key = {"gemini": "contents", "openai-responses": "input"}.get(format, "messages")
            turn = {"role": "user"} | (
                {"parts": [{"text": "Hi"}]} if key == "contents" else {"content": "Hi"}
            )
            text = "".join(f"data: {json.dumps(chunk)}\r\n\r\n" for chunk in chunks)
            _, events = post(log.session(str(at)), format, {key: [turn]}, text=text)
            assert bare(events) == parse(chunks, format), line["id"]
