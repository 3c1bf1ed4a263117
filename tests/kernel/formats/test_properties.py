import json
from contextlib import suppress

import pytest

import kernel
from kernel.formats import FORMATS
from projections import Conversation, history
from tests.kernel.formats import generated, samples


def scribble(value):
    if isinstance(value, dict | list):
        for child in list(value.values() if isinstance(value, dict) else value):
            scribble(child)
        value.clear()


def test_generated_histories_pass_the_request_rules(new_chat, rules):
    for seed in range(400):
        records = generated.records(new_chat(), seed)
        if all(isinstance(r.event, kernel.Erased | kernel.events.Damaged) for r in records):
            continue
        for format in FORMATS:
            request = {**Conversation(records).to(format), "model": "gemini-3"}
            # Claude messages that were handed in keep their ids, even repeated ones.
            own = format == "anthropic" and any(map(is_a_given_claude_reply, records))
            assert rules.problems(format, request, strict=not own) == [], (seed, format)


def is_a_given_claude_reply(record):
    reply = record.event
    given = isinstance(reply, kernel.Reply) and reply.stop is None
    return given and reply.wire is not None and reply.wire.format == "anthropic"


@pytest.mark.parametrize("format", FORMATS)
def test_a_request_is_encodable_repeatable_and_the_callers_own(new_chat, format):
    for seed in range(100):
        conversation = Conversation(generated.records(new_chat(), seed))
        for repair in (True, False):
            request = conversation.to(format, repair=repair)
            first = json.dumps(request, ensure_ascii=not repair, allow_nan=False).encode()
            scribble(request)
            again = conversation.to(format, repair=repair)
            assert json.dumps(again, ensure_ascii=not repair).encode() == first, seed


def test_every_call_is_followed_by_exactly_its_result(new_chat):
    for seed in range(200):
        waiting = []
        for message in Conversation(generated.records(new_chat(), seed)).to("openai")["messages"]:
            if message["role"] == "tool":
                waiting.remove(message["tool_call_id"])
            else:
                assert waiting == [], seed
                waiting = [call["id"] for call in message.get("tool_calls", [])]
                assert len(set(waiting)) == len(waiting), seed
        assert waiting == [], seed


@pytest.mark.parametrize("format", FORMATS)
def test_each_request_begins_with_the_one_before_while_providers_take_turns(chat, format):
    before = []
    for source in FORMATS * 2:
        chat.user("again")
        for call in (("shop.find", "{}", {}), None):
            sent = samples.turns(history(chat).to(format))
            assert sent[: len(before)] == before
            before = sent
            chat.record(samples.response(source, "text ", call))
            chat.run_tools({"shop.find": lambda: "found"})


def test_a_spoiled_payload_is_refused_or_can_be_rendered(new_chat):
    recorded = []
    for seed in range(500):
        chat, (payload, format) = new_chat(), generated.spoiled(seed)
        with suppress(kernel.InvalidInput):
            chat.record(payload, format=format)
            recorded.append(history(chat))
    assert 200 < len(recorded) < 500
    for conversation in recorded:
        for format in FORMATS:
            json.dumps([conversation.to(format), conversation.to(format, repair=False)])
