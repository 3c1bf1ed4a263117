import asyncio
from contextlib import suppress

import anthropic
import openai
import pytest
from google import genai

import kernel
import projections
from kernel.capture import recorder
from kernel.log import journal_of
from tests import processes
from tests.provider import says


def ask(client, messages):
    message = client.chat.completions.create(model="m", messages=messages).choices[0].message
    messages.append(message.model_dump(exclude_none=True))
    for call in message.tool_calls or ():
        messages.append({"role": "tool", "tool_call_id": call.id, "content": "None yet."})


def question(text="Where is order 7?"):
    return [{"role": "user", "content": text}]


def kinds(log):
    return [(group.kind, group.count) for group in projections.failures(log)]


@pytest.mark.parametrize("named", [True, False])
def test_a_runaway_stops_at_its_limit_even_if_the_error_is_swallowed(path, provider, client, named):
    provider.will(*(says(None, ("find", {"try": n})) for n in range(9)))
    with kernel.open(path, limits=kernel.Limits(steps=3)) as log:
        capture, messages = (log.session() if named else log).capture(), question()
        with (
            pytest.raises(kernel.LimitExceeded, match="3 model calls"),
            capture,
            suppress(Exception),
        ):
            while True:
                ask(client, messages)
        assert len(provider.requests) == 3
        assert ("limit_exceeded", 1) in kinds(log)
        assert [run.status for run in projections.runs(log).latest] == ["failed"]


def test_each_run_has_the_limit_anew(path, provider, client):
    with kernel.open(path, limits=kernel.Limits(steps=1)) as log, log.session().capture():
        ask(client, messages := question())
        ask(client, messages + question("And 8?"))
    assert len(provider.requests) == 2


def test_a_later_run_is_not_failed_with_the_limit_of_an_earlier_one(path, provider, client):
    provider.will(says(None, ("find", {"order": 7})), says(None, ("find", {"order": 8})))
    with kernel.open(path, limits=kernel.Limits(steps=1)) as log:
        with pytest.raises(kernel.LimitExceeded), log.session().capture():
            ask(client, messages := question())
            with pytest.raises(kernel.LimitExceeded):
                ask(client, messages)
            ask(client, messages + question("And 8?"))
        assert [run.status for run in projections.runs(log).latest] == ["unfinished", "failed"]


@pytest.mark.parametrize("sdk", ["anthropic", "async openai", "gemini"])
def test_every_sdk_passes_the_error_on_without_trying_again(path, provider, sdk):
    to = {"base_url": provider.url, "api_key": "k"}
    gemini = genai.Client(api_key="k", http_options={"base_url": provider.url})
    request = {"model": "priceless", "messages": question()}
    send = {
        "anthropic": lambda: anthropic.Anthropic(**to).messages.create(max_tokens=9, **request),
        "async openai": lambda: asyncio.run(
            openai.AsyncOpenAI(**to).chat.completions.create(stream=True, **request)
        ),
        "gemini": lambda: gemini.models.generate_content(model="priceless", contents="Hi"),
    }[sdk]
    with kernel.open(path, limits=kernel.Limits(cost=1)) as log:
        swallowed = pytest.raises(kernel.LimitExceeded, match="priceless")
        with pytest.raises(kernel.LimitExceeded), log.capture(), swallowed as caught:
            send()
        assert caught.value.limit == 1
        assert (provider.requests, kinds(log)) == ([], [("limit_exceeded", 1)])


def test_a_run_is_running_while_its_capture_lasts_and_then_left(log, provider, client):
    provider.will(says(None, ("find", {})))
    with log.capture():
        ask(client, question())
        assert (len(projections.status(log).running), projections.status(log).crashed) == (1, [])
    assert (projections.status(log).running, projections.status(log).crashed) == ([], [])


def test_a_killed_capture_has_crashed_until_its_run_completes(path, provider, client):
    def die():
        own = openai.OpenAI(base_url=provider.url, api_key="k")
        with kernel.open(path) as log, log.session().capture():
            ask(own, question())
            processes.kill()

    provider.will(asking := says(None, ("find", {})))
    result = {"role": "tool", "tool_call_id": asking["tool_calls"][0]["id"], "content": "Here."}
    assert processes.wait(processes.start(die)) == processes.KILLED
    with kernel.open(path) as log:
        assert len(projections.status(log).crashed) == 1
        assert ("crashed", 1) in kinds(log)
        with log.session().capture():
            ask(client, [*question(), asking, result])
        assert projections.status(log).crashed == []
        (crash,) = (group for group in projections.failures(log) if group.kind == "crashed")
        assert (crash.count, crash.recovered) == (1, 1)


def test_idle_conversations_hold_no_mark_and_abandoned_ones_few(
    path, provider, client, monkeypatch
):
    monkeypatch.setattr(recorder, "_MOST_WAITING", 2)
    with kernel.open(path) as log, log.capture():
        for number in range(5):
            ask(client, question(f"Where is order {number}?"))
        assert not journal_of(log).workers
        for number in range(5):
            provider.will(says(None, ("find", {"order": number})))
            ask(client, question(f"Find order {number}, please."))
        assert (len(projections.status(log).running), projections.status(log).crashed) == (2, [])


def test_a_loop_inside_the_capture_does_not_wait_for_it(chat, provider, client):
    provider.will(says(None, ("find", {})))
    with chat.capture():
        ask(client, question())
        with chat.run("Never mind.", busy="reject"):
            chat.record(says("Fine."))
    assert projections.runs(chat).total == 2
