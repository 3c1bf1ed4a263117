import json

import msgspec
import pytest

import kernel
from kernel import Instructions, Reply, ToolCall, Usage
from kernel.formats import FORMATS, detect, parse
from projections import history
from tests.kernel.formats import samples

every_format = pytest.mark.parametrize("format", FORMATS)
CALL = ("stock", '{"n": 1}', {"n": 1})


def with_arguments(text):
    call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": text}}
    return [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": ""},
    ]


@every_format
@pytest.mark.parametrize("repair", [True, False])
def test_a_request_comes_back_equal(chat, format, repair):
    assert detect(samples.request(format)) == format
    chat.record(samples.request(format))
    assert history(chat).to(format, repair=repair) == samples.request(format)
    assert history(chat).repairs(format) == []


@every_format
@pytest.mark.parametrize("repair", [True, False])
def test_messages_recorded_one_at_a_time_come_back_equal(chat, format, repair):
    messages = samples.turns(samples.request(format))
    for message in messages:
        chat.record(message, format=format)
    assert samples.turns(history(chat).to(format, repair=repair)) == messages


@every_format
def test_content_is_in_neutral_fields_and_stored_once(format):
    events = parse(samples.request(format))
    assert events[0].text == "Count stock."
    assert events[1].media == (kernel.Media("image", "image/png", samples.PNG),)
    assert events[2].reasoning == "Both shelves matter."
    assert events[3].arguments == {"shelf": "윗단"}
    stored = msgspec.json.encode(events).decode()
    for content in ("Count stock", "How many", "iVBOR", "Both shelves", "윗단", "twelve", "on top"):
        assert stored.count(content) == 1, content


def test_plain_chat_messages_need_no_wire():
    messages = [{"role": "user", "content": "hi"}, *with_arguments('{"n":1}')]
    assert [event.wire for event in parse(messages)] == [None] * 4


@every_format
def test_a_response_has_one_meaning_in_every_format(format):
    reply, call = parse(samples.response(format, "One moment.", CALL))
    assert (reply.text, reply.model, reply.stop) == ("One moment.", "m", "tool_calls")
    assert reply.usage == Usage(input=100, output=30, cached=60, reasoning=20)
    assert (call.name, call.arguments) == ("stock", {"n": 1})


@every_format
def test_a_response_with_no_content_is_an_empty_reply_and_is_not_sent(chat, format):
    chat.user("hi")
    (record,) = chat.record(samples.response(format))
    assert (record.event.text, record.event.stop) == ("", "end")
    assert [len(samples.turns(history(chat).to(other))) for other in FORMATS] == [1] * 4


@pytest.mark.parametrize(
    ("response", "stop"),
    [
        ({"choices": [{"message": {"content": "a"}, "finish_reason": "length"}]}, "length"),
        ({"choices": [{"message": {"content": "a"}, "finish_reason": None}]}, "interrupted"),
        ({"choices": [{"message": {"content": "a"}, "finish_reason": "novel"}]}, "novel"),
        ({"choices": [{"message": {"refusal": "a"}, "finish_reason": "stop"}]}, "refusal"),
        ({"role": "assistant", "content": "a", "stop_reason": "pause_turn"}, "paused"),
        ({"role": "assistant", "content": "a", "stop_reason": None}, "interrupted"),
        ({"candidates": [{"content": {"parts": ["a"]}, "finish_reason": "SAFETY"}]}, "refusal"),
        (
            {
                "type": "response.incomplete",
                "response": {
                    "status": "incomplete",
                    "incomplete_details": {"reason": "max_output_tokens"},
                    "output": [{"type": "message", "role": "assistant", "content": "a"}],
                },
            },
            "length",
        ),
    ],
)
def test_stop_reasons_share_one_vocabulary(response, stop):
    (reply,) = parse(response)
    assert (reply.text, reply.stop) == ("a", stop)


def test_a_blocked_prompt_is_a_refusal():
    assert parse({"promptFeedback": {"blockReason": "OTHER"}})[0].stop == "refusal"


@pytest.mark.parametrize("reason", ["max_tokens", None, "refusal", "schema_enforcement_failed"])
def test_a_call_that_claude_did_not_finish_is_never_run(chat, reason):
    paid = []
    chat.user("Pay 1000")
    response = samples.response("anthropic", call=("pay", "", {"amount": 10}))
    chat.record({**response, "stop_reason": reason})
    (result,) = chat.run_tools({"pay": lambda amount: paid.append(amount)})
    assert result.event.failed
    assert paid == []
    assert history(chat).to("anthropic")["messages"][1]["content"][-1] == response["content"][-1]


@pytest.mark.parametrize(
    "text",
    [
        '{"a":1}',
        '{"a": [1, "é"]}',
        '{\n  "a": "\\ud55c %", "~" : 1.50, "c":"\\/"\n}\n',
        '{"a": 1, "a": 2}',
        '{"a": "\\ud83d"}',
        '{"a": 1e2}',
    ],
)
def test_arguments_are_an_object_and_come_back_letter_for_letter(chat, text):
    records = chat.record(with_arguments(text))
    assert records[1].event.arguments == json.loads(text)
    assert history(chat).to("openai")["messages"] == with_arguments(text)


@pytest.mark.parametrize(
    "text", ["", '{"a": ', "[1]", '{"a": NaN}', '{"a": 1e999}', '{"a":' * 300 + "1" + "}" * 300]
)
def test_arguments_that_cannot_be_an_object_stay_text(chat, text):
    assert chat.record(with_arguments(text))[1].event.arguments == text
    assert history(chat).to("openai")["messages"] == with_arguments(text)
    block = history(chat).to("anthropic")["messages"][0]["content"][0]
    assert block["input"] == ({"raw_arguments": text} if text else {})


@pytest.mark.parametrize(
    ("format", "message"),
    [
        ("openai", {"role": "user", "name": "kim", "content": [{"type": "odour", "x": "$id"}]}),
        ("anthropic", {"role": "assistant", "content": [{"type": "odour", "x": ["$$call"]}]}),
        ("openai-responses", {"type": "odour_call", "id": "od_1", "x": {"$text": None}}),
        ("gemini", {"role": "model", "parts": [{"odour": {"x": "$"}}]}),
    ],
)
def test_an_unknown_block_goes_back_to_its_provider_only(chat, format, message):
    chat.record(message)
    conversation = history(chat)
    assert samples.turns(conversation.to(format)) == [message]
    for other in set(FORMATS) - {format}:
        assert "odour" not in json.dumps(conversation.to(other))
        assert any("odour" in repair.detail for repair in conversation.repairs(other))


@pytest.mark.parametrize("format", ["openai", "anthropic"])
@pytest.mark.parametrize("content", ["hi", [{"type": "text", "text": "hi"}]])
def test_a_message_that_fits_two_formats_comes_back_in_both(chat, format, content):
    messages = [{"role": "user", "content": content}, {"role": "assistant", "content": content}]
    chat.record(messages)
    assert history(chat).to(format) == {"messages": messages}


def test_legacy_function_calls_come_back_equal(chat):
    messages = [
        {"role": "assistant", "content": None, "function_call": {"name": "f", "arguments": "{}"}},
        {"role": "function", "name": "f", "content": "7"},
    ]
    assert chat.record(messages)[-1].event.call == 2
    assert history(chat).to("openai") == {"messages": messages}


def test_only_a_leading_system_message_is_the_opening_one():
    system = {"role": "system", "content": "x"}
    assert parse([system, system]) == [Instructions("x"), Instructions("x", inline=True)]
    assert parse(system) == [Instructions("x", inline=True)]


def test_a_list_may_mix_messages_and_responses_of_several_providers():
    events = parse(
        [
            {"role": "user", "content": "hi"},
            samples.response("anthropic", "a"),
            {"role": "user", "parts": [{"text": "more"}]},
            samples.response("openai", call=CALL),
        ]
    )
    assert [type(event) for event in events[1::2]] == [Reply, Reply]
    assert type(events[-1]) is ToolCall
    assert [event.text for event in events[:3]] == ["hi", "a", "more"]


def test_chat_chunks_are_joined():
    def call(**piece):
        return {"tool_calls": [{"index": 0, **piece}]}

    deltas = [
        {"role": "assistant", "content": "One "},
        {"role": "assistant", "content": "moment."},
        call(id="call_1", type="function", function={"name": "stock", "arguments": '{"n"'}),
        call(id="", function={"arguments": ": 1}"}),
    ]
    whole = samples.response("openai", "One moment.", CALL)
    chunks = [{"model": "m", "choices": [{"delta": delta}]} for delta in deltas]
    chunks[-1]["choices"][0]["finish_reason"] = "tool_calls"
    for usage in (whole["usage"], None):
        chunks.append({"object": "chat.completion.chunk", "choices": [], "usage": usage})
    assert parse(chunks) == parse(whole)


def test_the_events_of_a_responses_stream_give_their_response():
    whole = samples.response("openai-responses", "hi")
    events = [{"type": "response.created"}, {"type": "response.completed", "response": whole}]
    assert parse(events) == parse(whole)


def test_gemini_chunks_are_joined_and_an_empty_signed_part_is_kept(chat):
    parts = [
        {"text": "Hm", "thought": True},
        {"text": "Hel"},
        {"text": "lo"},
        {"text": "", "thoughtSignature": "c2ln"},
        {"text": ""},
    ]
    (record,) = chat.record({"candidates": [{"content": {"parts": [part]}}]} for part in parts)
    assert (record.event.text, record.event.stop) == ("Hello", "interrupted")
    sent = history(chat).to("gemini")["contents"][-1]["parts"]
    assert sent == [parts[0], {"text": "Hello"}, parts[3]]


@pytest.mark.parametrize(
    ("payload", "format", "says"),
    [
        ("hello", None, "chat.user"),
        (None, "openai", "NoneType"),
        ({}, None, "Cannot tell"),
        ([1], None, "entry 0"),
        ({"role": "wizard", "content": "x"}, None, "wizard"),
        ({"role": "user", "content": 7}, None, "int"),
        ({"messages": "x"}, None, "no list"),
        ({"error": {"message": "overloaded"}}, None, "provider's error"),
        ({"choices": [{"delta": {"content": "x"}}]}, None, "final object"),
        ({"type": "content_block_delta"}, None, "final object"),
        ({"role": "user", "parts": []}, "openai", "gemini"),
        ({"role": "user", "content": "x"}, "claude", "anthropic, gemini"),
    ],
)
def test_what_cannot_be_read_is_refused_with_its_cause(chat, payload, format, says):
    with pytest.raises(kernel.InvalidInput, match=says):
        chat.record(payload, format=format)
    assert list(chat.events()) == []


def test_a_payload_that_contains_itself_is_refused(chat):
    message = {"role": "user"}
    message["content"] = [message]
    with pytest.raises(kernel.LimitExceeded, match="nested"):
        chat.record(message)
