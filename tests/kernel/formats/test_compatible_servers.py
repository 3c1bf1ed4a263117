import json
import re

import pytest

import kernel
from kernel import ToolCall, ToolResult, Usage
from kernel.events import RECEIPT_VERSION
from kernel.formats import parse, without_reasoning
from kernel.formats.providers import render
from projections import history
from projections.conversation import arrange
from tests.kernel.formats import samples
from tests.kernel.formats.test_streams import chunk

SIGNED = {"extra_content": {"google": {"thought_signature": "c2ln"}}}


def call(id, arguments="{}", name="f", **extra):
    function = {"name": name, "arguments": arguments}
    return {"id": id, "type": "function", "function": function, **extra}


def asks(*calls):
    return {"choices": [{"message": {"tool_calls": list(calls)}, "finish_reason": "tool_calls"}]}


def sent_back(chat, payload):
    chat.record(payload)
    return history(chat).to("openai")["messages"][0]


def test_mistrals_thinking_and_text_are_joined_across_parts_and_strings(chat):
    def text(words):
        return {"type": "text", "text": words}

    def thinking(words):
        return {"type": "thinking", "thinking": [text(words)]}

    contents = ["", [thinking("Add ")], [thinking("them."), text("It")], " is", [text(" 4.")], ""]
    stream = [*(chunk(content=content, index=0) for content in contents), chunk("stop")]
    message = {"role": "assistant", "content": [thinking("Add them."), text("It is 4.")]}
    assert sent_back(chat, stream) == message
    for (reply,) in (parse(stream), parse(message)):
        assert (reply.text, reply.reasoning) == ("It is 4.", "Add them.")
        assert "thinking" not in str(without_reasoning(reply).wire)


@pytest.mark.parametrize(
    ("field", "kind", "key"),
    [("reasoning_details", "reasoning.text", "text"), ("thinking_blocks", "thinking", "thinking")],
)
def test_a_signature_ends_a_block_that_came_in_pieces(chat, field, kind, key):
    def piece(words, signature=""):
        return {"type": kind, key: words, "signature": signature}

    sealed = [{"type": "sealed", "data": "YQ=="}, {"type": "sealed", "data": "Yg=="}]
    pieces = [piece("a"), piece("b"), piece("", "S1"), piece("c"), piece("", "S2"), *sealed]
    stream = [*(chunk(**{field: [one]}) for one in pieces), chunk("stop", content="Done.")]
    assert sent_back(chat, stream)[field] == [piece("ab", "S1"), piece("c", "S2"), *sealed]


@pytest.mark.parametrize(
    "pieces",
    [
        [call("a", '{"n":', index=0), call("", "1}", "", index=0), call("b", '{"n":2}', index=0)],
        [call("a", '{"n":'), call("b", '{"n":2}'), call("a", "1}")],
        [call("", '{"n":1}', index=0), call("", '{"n":', index=0), call("", "2}", index=0)],
        [call("a", '{"n":1}', index=0), call("a", '{"n":', index=1), call("x", "2}", "", index=1)],
    ],
    ids=["one index", "no index", "no id", "unsteady ids"],
)
def test_streamed_calls_are_told_apart(pieces):
    _, *calls = parse([*(chunk(tool_calls=[piece]) for piece in pieces), chunk("stop")])
    assert [(c.name, c.arguments) for c in calls] == [("f", {"n": 1}), ("f", {"n": 2})]


def test_a_server_gets_its_own_long_id_and_extra_fields_back(new_chat):
    for own in (call("x" * 46), call("a", **SIGNED)):
        assert sent_back(new_chat(), asks(own))["tool_calls"] == [own]


def test_a_call_without_an_id_gets_one_that_mistral_takes_and_keeps_its_signature(chat):
    (mended,) = sent_back(chat, asks(call("", **SIGNED)))["tool_calls"]
    assert re.fullmatch("[A-Za-z0-9]{9}", mended["id"])
    assert mended == call(mended["id"], **SIGNED)


def test_the_pictures_and_thinking_of_ollamas_messages_are_read(chat):
    messages = [
        {"role": "user", "content": "What is it?", "images": [samples.PNG]},
        {"role": "assistant", "content": "A dot.", "thinking": "Small."},
    ]
    turn, reply = (record.event for record in chat.record(messages))
    assert (turn.media[0].data, reply.reasoning) == (samples.PNG, "Small.")
    assert history(chat).to("openai")["messages"] == messages


@pytest.mark.parametrize("format", ["openai", "anthropic", "openai-responses"])
def test_a_part_is_read_or_refused(format):
    def said(part):
        return parse({"role": "assistant", "content": [part]}, format)[0].text

    assert said({"text": "Checking."}) == "Checking."
    for part in ({"toolUse": {"name": "f"}}, {"type": "text", "text": {"value": "a"}}, ["a"], 7):
        with pytest.raises(kernel.InvalidInput, match="cannot be read"):
            said(part)


@pytest.mark.parametrize(
    "response",
    [
        {"choices": [{"text": "a", "finish_reason": "stop"}]},
        {"object": "response", "output": ["a"]},
        {"object": "response", "output": [{"type": "message", "content": {"text": "a"}}]},
        {"candidates": [{"content": {"parts": [{"text": ["a"]}]}}]},
    ],
)
def test_a_response_whose_content_cannot_be_read_is_refused(response):
    with pytest.raises(kernel.InvalidInput, match="not a valid"):
        parse(response)


@pytest.mark.parametrize(
    ("extra", "usage"),
    [
        ({"prompt_cache_hit_tokens": 80}, Usage(100, 10, cached=80)),
        ({"num_cached_tokens": 80}, Usage(100, 10, cached=80)),
        ({"cache_creation_input_tokens": 80}, Usage(100, 10, cache_write=80)),
        ({"total_tokens": 150}, Usage(100, 50, reasoning=40)),
        ({"total_tokens": 110}, Usage(100, 10)),
    ],
)
def test_other_spellings_of_usage_are_counted(extra, usage):
    counts = {"prompt_tokens": 100, "completion_tokens": 10, **extra}
    assert parse({**samples.response("openai", "a"), "usage": counts})[0].usage == usage


def rendered(chat, format, version=RECEIPT_VERSION):
    arranged = arrange(list(history(chat)), repair=True, version=version)
    request, _ = render(arranged.opening, arranged.turns, format, repair=True, version=version)
    return request["messages"]


def test_the_first_releases_calls_can_still_be_rendered(chat):
    chat.record(asks(call("", **SIGNED), call("x" * 46, '{"n": 1}')))
    messages = rendered(chat, "openai", version=1)
    assert messages[0]["tool_calls"] == [call("call_seq2"), call("call_seq3", '{"n": 1}')]


def test_the_latest_four_cache_marks_are_sent_also_from_inside_results(chat):
    chat.user("Go")
    for number in range(6):
        marked = {"type": "text", "text": f"r{number}", "cache_control": {"type": "ephemeral"}}
        result = {"type": "tool_result", "tool_use_id": f"t{number}", "content": [marked]}
        (event,) = parse({"role": "user", "content": [result]})
        assert type(event) is ToolResult
        chat.append(ToolCall("f", {}, f"t{number}"), event)

    def marks(**options):
        results = rendered(chat, "anthropic", **options)[2::2]
        return ["cache_control" in json.dumps(message) for message in results]

    assert marks() == [False] * 2 + [True] * 4
    assert marks(version=1) == [True] * 6


@pytest.mark.parametrize(("reason", "stop"), [("length", "length"), ("content_filter", "refusal")])
def test_a_closing_chunk_does_not_make_a_stopped_reply_whole(chat, reason, stop):
    ends = [{"choices": [{"delta": {}, "finish_reason": word}]} for word in (reason, "stop")]
    reply, _ = chat.record([{"choices": [{"delta": {"tool_calls": [call("a", "")]}}]}, *ends])
    chat.run_tools({"f": lambda order="ALL": f"refunded {order}"})
    assert reply.event.stop == stop and list(chat.events())[-1].event.error


@pytest.mark.parametrize(
    ("reason", "stop"),
    [
        ("function_call_filter: MALFORMED_FUNCTION_CALL", "MALFORMED_FUNCTION_CALL"),
        ("content_filter: PROHIBITED_CONTENT", "refusal"),
    ],
)
def test_the_two_part_reasons_of_geminis_endpoint(reason, stop):
    assert parse({"choices": [{"message": {}, "finish_reason": reason}]})[0].stop == stop


def test_chunks_that_also_carry_the_message_so_far_are_one_reply():
    choices = [
        {"delta": {"content": piece}, "message": {"role": "assistant", "content": so_far}}
        for piece, so_far in (("열", "열"), ("둘", "열둘"))
    ]
    events = parse([{"object": "chat.completion.chunk", "choices": [one]} for one in choices])
    assert [event.text for event in events] == ["열둘"]


def test_thoughts_under_two_keys_are_kept_once_and_go_back_under_both(chat):
    message = {"role": "assistant", "content": "4", "reasoning": "2+2", "reasoning_content": "2+2"}
    assert sent_back(chat, message) == message and parse(message)[0].reasoning == "2+2"


def test_a_response_with_its_words_under_another_key_is_refused():
    with pytest.raises(kernel.InvalidInput, match="content"):
        parse({"choices": [{"message": {"role": "assistant", "text": "Twelve."}}]})


def test_claude_is_not_sent_the_keys_of_a_message_that_openai_wrote(chat):
    thought = {"type": "thinking", "thinking": "Hm.", "signature": "c2ln"}
    plain = {"role": "assistant", "content": "4"}
    chat.record([{**plain, "content": [thought]}, {**plain, "refusal": None}], format="anthropic")
    assert history(chat).to("anthropic")["messages"][-1] == plain
