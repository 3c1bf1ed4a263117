import asyncio
import threading

import anthropic
import httpx2
import openai
import pytest

import kernel
import projections
from tests.agents import explained, of
from tests.provider import says

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def user(text):
    return {"role": "user", "content": text}


def ask(client, *messages, **settings):
    messages = [user(m) if isinstance(m, str) else m for m in messages]
    return client.chat.completions.create(model="m", messages=messages, **settings)


def chunk(text, finish=None):
    choice = {"index": 0, "delta": {"content": text}, "finish_reason": finish}
    return {"id": "s1", "object": "chat.completion.chunk", "model": "m", "choices": [choice]}


def texts(chat, kind):
    return [record.event.text for record in of(chat, kind)]


def test_a_stream_is_passed_on_as_it_comes(chat, provider, client):
    provider.will([chunk("Hel"), gate := threading.Event(), chunk("lo", "stop")])
    with chat.capture():
        pieces = iter(ask(client, "Hi", stream=True))
        assert next(pieces).choices[0].delta.content == "Hel"
        assert not of(chat, kernel.Reply)
        gate.set()
        list(pieces)
        (reply,) = (record.event for record in of(chat, kernel.Reply))
    assert (reply.text, reply.stop, reply.id) == ("Hello", "end", "s1")
    assert 0 < reply.first_token < reply.duration


@pytest.mark.parametrize("goes_on", [False, True])
def test_an_abandoned_stream_keeps_its_partial_reply(chat, provider, client, goes_on):
    provider.will([chunk("Hel"), gate := threading.Event(), chunk("lo", "stop")])
    with chat.capture():
        next(pieces := iter(ask(client, "Hi", stream=True)))
        if goes_on:
            ask(client, "Hi", says("Hel"), "Stop")
    gate.set()
    list(pieces)
    assert texts(chat, kernel.Reply) == ["Hel", "ok"][: 1 + goes_on]
    assert of(chat, kernel.Reply)[0].event.stop == "interrupted"
    assert explained(chat) == provider.requests


def test_refused_calls_leave_failures_that_group(chat, provider, client):
    provider.will(429, 429, "Hello", 500)
    with pytest.raises(openai.InternalServerError), chat.capture():
        ask(client, "Hi")
        ask(client.with_options(max_retries=0), "Hi", says("Hello"), "More")
    assert texts(chat, kernel.UserTurn) == ["Hi", "More"]
    failures = of(chat, kernel.Failure)
    assert [record.event.status for record in failures] == [429, 429, 500]
    assert [group.count for group in projections.failures(chat.log).groups] == [2, 1]
    sent = projections.explain(chat, failures[-1].seq)
    assert sent.settings | sent.to("openai") == provider.requests[-1]


def test_previous_response_id_is_followed(log, provider, client):
    provider.will(says(None, ("find", {"order": 7})), "Shipped.", "Welcome.")
    with log.capture() as capture:
        first = client.responses.create(model="m", input="Order 7?")
        output = {"type": "function_call_output", "call_id": first.output[0].call_id, "output": "x"}
        second = client.responses.create(model="m", input=[output], previous_response_id=first.id)
        client.responses.create(model="m", input="Thanks", previous_response_id=second.id)
    (chat,) = map(log.session, capture.sessions)
    assert texts(chat, kernel.UserTurn) == ["Order 7?", "Thanks"]
    assert not chat.pending()
    assert explained(chat, "openai-responses") == provider.requests


@pytest.mark.parametrize("prompt", [[], [{"role": "system", "content": "You sell tickets."}]])
@pytest.mark.parametrize("whole_log", [False, True])
def test_a_title_goes_to_a_child(log, provider, client, prompt, whole_log):
    provider.will("Certainly.", "Tickets", "Done.")
    with (log if whole_log else log.session()).capture() as capture:
        ask(client, *prompt, "Two tickets")
        ask(client, "Give a title to this:\nUser: Two tickets\nAssistant: Certainly.")
        ask(client, *prompt, "Two tickets", says("Certainly."), "Pay")
    (chat,) = map(log.session, capture.sessions)
    assert texts(chat, kernel.Reply) == ["Certainly.", "Done."]
    (link,) = of(chat, kernel.Child)
    assert explained(log.session(link.event.session)) == provider.requests[1:2]


def test_a_new_process_goes_on_and_a_fork_and_an_undo_keep_their_requests(
    target, tmp_path, provider, client
):
    history = []
    for question in ("One", "Two", "Three"):
        with kernel.open(target) as log, log.capture() as capture:
            history += [
                user(question),
                says(ask(client, *history, question).choices[0].message.content),
            ]
    with kernel.open(target) as log:
        chat = log.session(*capture.sessions)
        assert texts(chat, kernel.UserTurn) == ["One", "Two", "Three"]
        chat.undo()
        with (fork := chat.fork()).capture():
            ask(client, *history[:4], "Three")
        assert projections.history(fork).to("openai")["messages"] == history
        assert explained(fork) == provider.requests
        kernel.copy_log(log, tmp_path / "copy.db")
        with kernel.open(tmp_path / "copy.db") as copy:
            assert explained(copy.session(fork.id)) == provider.requests


def test_concurrent_tasks_never_mix_and_the_last_removes_the_hook(log, provider):
    send = httpx2.AsyncClient.send

    async def talk(client, name):
        async with log.session(name).capture():
            history = []
            for turn in range(2):
                history.append(user(f"{name} {turn}"))
                reply = await client.messages.create(model="m", max_tokens=9, messages=history)
                history.append({"role": "assistant", "content": reply.content})

    async def main():
        async with anthropic.AsyncAnthropic(base_url=provider.url, api_key="k") as client:
            await asyncio.gather(talk(client, "a"), talk(client, "b"))

    asyncio.run(main())
    for name in "ab":
        assert texts(log.session(name), kernel.UserTurn) == [f"{name} 0", f"{name} 1"]
        assert all(sent in provider.requests for sent in explained(log.session(name), "anthropic"))
    assert httpx2.AsyncClient.send is send


def test_no_key_or_secret_is_stored_and_other_traffic_is_left_alone(path, provider, client):
    secret = "sk-proj-" + "a1B2" * 12
    with kernel.open(path, redact=True) as log, (chat := log.session()).capture():
        ask(client, f"Use {secret}")
        ask(client, f"Use {secret}", says(f"Edited {secret}"), "Next")
        client.post("/embeddings", body={"input": "zebra"}, cast_to=object)
        assert texts(chat, kernel.UserTurn) == ["Use [REDACTED]", "Next"]
    assert not any(word in path.read_bytes() for word in (b"a1B2", b"header-only", b"zebra"))


def test_the_keys_of_hosted_tools_are_not_stored(chat, provider, client):
    mcp = {"type": "mcp", "server_label": "shop", "server_url": "https://shop.example/mcp"}
    server = {"type": "url", "name": "shop", "url": "https://shop.example/mcp"}
    fields = {name: {"type": "string"} for name in ("url", "headers", "authorization", "api_key")}
    fetch = {"type": "function", "function": {"name": "get", "parameters": {"properties": fields}}}

    def settings(keys):
        def given(**secret):
            return secret if keys else {}

        tools = [
            mcp | given(authorization="zebra", headers={"X-Shop": "zebra"}),
            {"mcpServers": [{"streamableHttpTransport": server | given(headers={"A": "zebra"})}]},
            {"exaAiSearch": given(apiKey="zebra")},
            fetch,
        ]
        return {"tools": tools, "mcp_servers": [server | given(authorization_token="zebra")]}

    with chat.capture():
        ask(client, "Hi", extra_body=settings(True))
    assert [r.event.data for r in of(chat, kernel.Settings)] == [{"model": "m", **settings(False)}]


def test_a_fault_in_recording_or_a_way_round_only_warns(path, provider, client):
    @kernel.tool
    def find():
        log.close()
        return "found"

    provider.will(says(None, ("find", {})))
    outsider = threading.Thread(target=lambda: (asked.wait(), ask(client, "Hi")))
    asked = threading.Event()
    outsider.start()
    with kernel.open(path) as log, log.session().capture():
        ask(client, "Hi")
        with pytest.warns(RuntimeWarning, match="its thread was not started inside"):
            asked.set()
            outsider.join()
        with pytest.warns(RuntimeWarning, match="A tool's result was not recorded"):
            assert find() == "found"
        with pytest.warns(RuntimeWarning, match="A model call was not recorded"):
            assert ask(client, "Hi").choices[0].message.content == "ok"


def test_the_kernels_own_loop_stores_each_thing_once_with_its_receipt(chat, provider, client):
    @kernel.tool
    def find(order):
        return "shipped"

    provider.will(says(None, ("find", {"order": 7})), "Shipped.")
    with chat.capture(), chat.run("Order 7?") as run:
        while not run.done:
            chat.run_tools([find])
            context = projections.context(chat)
            response = ask(client, *context.to("openai")["messages"], temperature=0)
            assert chat.record(response, context=context)[0].event.receipt
    tags = [kernel.events.tag_of(record.event) for record in chat.events()]
    assert tags == [
        "user",
        "settings",
        "reply",
        "tool_call",
        "tool_started",
        "tool_result",
        "reply",
    ]
    assert explained(chat) == provider.requests


def test_recording_a_captured_response_stores_nothing(chat, provider, client):
    with chat.capture(), chat.run("Hi"):
        response = ask(client, "Hi")
    before = list(chat.events())
    assert chat.record(response) == before[-1:]
    assert list(chat.events()) == before
    assert texts(chat, kernel.UserTurn) == ["Hi"]


def test_recording_a_response_that_was_captured_elsewhere_stores_nothing(tmp_path, client):
    with kernel.open(tmp_path / "log.db") as log, kernel.open(tmp_path / "log.db") as elsewhere:
        (chat := log.session("desk")).user("Hi")
        context = projections.context(chat)
        with elsewhere.session("desk").capture():
            response = ask(client, "Hi")
        before = list(elsewhere.session("desk").events())
        assert chat.record(response, context=context) == before[-1:]
        assert list(chat.events()) == before


def test_a_tool_is_claimed_timed_and_run_once(chat, provider, client):
    ran = []

    @kernel.tool
    def refund(order):
        ran.append([call.seq for call in chat.pending() if call.started])
        if order == 8:
            raise KeyError(order)
        return {"refunded": ask(client, "Is this fraud?").choices[0].message.content}

    provider.will(asked := says(None, ("refund", {"order": 7}), ("refund", {"order": 8})), "no")
    with chat.capture():
        ask(client, "Refund both")
        with pytest.raises(KeyError):
            refund(8)
        assert refund(7) == refund(order=7) == {"refunded": "no"}
        outputs = zip(asked["tool_calls"], ['{"refunded": "no"}', "It failed."], strict=True)
        results = [{"role": "tool", "tool_call_id": c["id"], "content": t} for c, t in outputs]
        ask(client, "Refund both", asked, *results)

    first, second = (record.seq for record in of(chat, kernel.ToolCall))
    assert ran == [[second], [first]]
    failed, done = (record.event for record in of(chat, kernel.ToolResult))
    assert (failed.call, failed.error_type, done.call) == (second, "KeyError", first)
    assert done.duration > 0
    assert [record.event.call for record in of(chat, kernel.Child)] == [first]
    assert explained(chat) == provider.requests[::2]


def test_a_tool_that_may_have_run_is_not_run_again(chat, provider, client):
    ran = []

    @kernel.tool
    async def refund():
        ran.append(1)
        raise KeyboardInterrupt

    async def attempt(expected):
        async with chat.capture():
            with pytest.raises(expected):
                await refund()

    provider.will(says(None, ("refund", {})))
    with chat.capture():
        ask(client, "Refund")
    asyncio.run(attempt(KeyboardInterrupt))
    asyncio.run(attempt(kernel.UncertainCall))
    assert ran == [1]


def test_a_tool_that_no_model_asked_for_is_a_direct_call_and_outside_only_a_call(chat):
    double = kernel.tool(lambda number: number * 2)
    assert double(1) == 2
    assert not list(chat.events())
    with chat.capture():
        assert double(2) == 4
    (call,) = of(chat, kernel.ToolCall)
    assert (call.event.direct, call.event.arguments) == (True, {"number": 2})


def test_a_summarisers_response_counts(chat, provider, client):
    for turn in range(12):
        chat.user(f"Question {turn} " * 20)
        chat.reply("Answer " * 20)
    made = projections.compact(chat, over=500, summarize=lambda text: ask(client, text))
    assert made.event.text == "ok"
    assert projections.usage(chat.log).input == 10 * len(provider.requests) > 0


def test_a_background_response_that_was_never_polled_can_be_followed(log, provider, client):
    provider.will({"id": "resp_1", "object": "response", "status": "queued", "output": []})
    with log.capture() as capture:
        client.responses.create(model="m", input="Hi", background=True)
        client.responses.create(model="m", input="Thanks", previous_response_id="resp_1")
    (chat,) = map(log.session, capture.sessions)
    assert texts(chat, kernel.UserTurn) == ["Hi", "Thanks"]
