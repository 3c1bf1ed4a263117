from datetime import UTC, datetime

import pytest

import projections
from kernel import Instructions, Media, Reply, ToolCall, ToolResult, Usage, UserTurn
from kernel.files import import_files
from kernel.formats import FORMATS
from tests.kernel.files.samples import STOCK, as_lines, call, imported, result, said, save

HELLO = [UserTurn("안녕"), Reply("Hello")]


@pytest.mark.parametrize(
    "content",
    [
        [said("User", "안녕"), said(" ASSISTANT ", "Hello")],
        [said("human", "안녕"), said("ai", "Hello")],
        [said("ｕｓｅｒ", "안녕"), said("model", "Hello")],
        [{"Role": "user", "Content": "안녕"}, {"speaker": "bot", "text": "Hello"}],
        [{"id": 1, "user": "안녕", "assistant": "Hello"}],
        [{"question": "안녕", "answer": "Hello"}],
        [{"from": "human", "value": "안녕"}, {"from": "gpt", "value": "Hello"}],
        [{"message": said("user", "안녕")}, {"message": said("assistant", "Hello")}],
        [{"type": "human", "data": {"content": "안녕"}}, {"type": "ai", "content": "Hello"}],
    ],
)
def test_every_usual_spelling_gives_the_same_events(file, content):
    found, outcome = imported(file, content)
    assert (found, outcome.skipped) == (HELLO, [])


@pytest.mark.parametrize("format", FORMATS)
def test_a_request_body_comes_back_equal(memory, file, format):
    source = memory.session("source")
    source.record(STOCK)
    request = projections.history(source).to(format)
    import_files(memory, save(file, request))
    assert projections.history(memory.session("history")).to(format) == request


def test_a_pair_without_its_answer_is_a_question(file):
    pairs = [{"id": 1, "user": "응", "assistant": None}, {"id": 2, "user": "응"}]
    assert imported(file, pairs)[0] == [UserTurn("응")] * 2


def test_a_number_as_content_is_its_text(file):
    assert imported(file, [said("assistant", 42)])[0] == [Reply("42")]


def test_only_a_leading_system_message_opens_the_conversation(file):
    found, _ = imported(
        file, as_lines([said("system", "a"), said("user", "b"), said("system", "c")])
    )
    assert found == [Instructions("a"), UserTurn("b"), Instructions("c", inline=True)]


def test_sharegpt_calls_are_answered_in_order(file):
    turns = [
        {"from": "human", "value": "Weather?"},
        {"from": "function_call", "value": '{"name": "weather", "arguments": {"city": "Busan"}}'},
        {"from": "observation", "value": "rain"},
    ]
    found, _ = imported(file, [{"id": "s", "system": "Be brief.", "conversations": turns}])
    assert found[0].text == "Be brief."
    assert (found[3].name, found[3].arguments) == ("weather", {"city": "Busan"})
    assert (found[4].output, found[4].call) == ("rain", 4)


def test_a_call_may_be_written_flat(file):
    flat = {"role": "assistant", "tool_calls": [{"id": "c", "name": "stock", "args": {"n": 1}}]}
    assert imported(file, [flat])[0][1].arguments == {"n": 1}


def test_nan_lone_surrogates_and_nul_are_kept(file):
    text = '[{"role": "user", "content": "caf\\udce9\\u0000"}, {"role": "tool", "content": [NaN]}]'
    found, _ = imported(file, text)
    assert (found[0].text, found[1].output) == ("caf\udce9\0", ["NaN"])


def test_a_result_answers_the_latest_open_call_with_its_id_or_the_call_just_after_it(file):
    messages = [result("k", "early"), call("k"), call("c"), result("c", "1"), call("c")]
    found, _ = imported(file, [*messages, said("user", "And?"), result("c", "2")])
    answers = {event.output: event.call for event in found if isinstance(event, ToolResult)}
    assert answers == {"early": 3, "1": 5, "2": 8}


def test_the_items_of_one_response_are_one_reply_even_those_of_a_new_type(memory, file):
    items = [
        said("user", "Count."),
        {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "c2lnbmVk"},
        {"type": "premonition", "id": "p_1"},
        {"type": "function_call", "call_id": "c", "name": "count", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": "3"},
    ]
    assert import_files(memory, save(file, as_lines(items))).events == 5
    conversation = projections.history(memory.session("history"))
    assert conversation.to("openai-responses", repair=False)["input"] == items


def test_a_conversation_may_change_provider(file):
    gemini = {"role": "model", "parts": [{"text": "c"}]}
    found, outcome = imported(file, [said("user", "a"), call("x"), result("x", "b"), gemini])
    assert [getattr(event, "text", None) for event in found] == ["a", "", None, "b", "c"]
    assert outcome.skipped == []


def test_a_logged_exchange_is_its_request_and_its_response(file):
    response = {"choices": [{"message": said("assistant", "Hello"), "finish_reason": "stop"}]}
    exchange = {"id": "e", "response": response, "request": {"messages": [said("user", "안녕")]}}
    found, outcome = imported(file, exchange)
    assert ([event.text for event in found], outcome.names) == (["안녕", "Hello"], ["e"])


@pytest.mark.parametrize("time", ["2026-03-01T18:00:00+09:00", 1772355600, 1772355600000])
def test_a_timestamp_becomes_the_time_of_the_event(memory, file, time):
    import_files(memory, save(file, [{**said("user", "a"), "timestamp": time}]))
    record = next(memory.read())
    assert (record.at, record.event) == (datetime(2026, 3, 1, 9, tzinfo=UTC), UserTurn("a"))


@pytest.mark.parametrize("way", ["messages_to_dict", "model_dump", "dumpd"])
def test_langchain_messages_as_langchain_writes_them(file, way):
    from langchain_core import load
    from langchain_core import messages as m

    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    reply = m.AIMessage(
        [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Checking."}],
        tool_calls=[{"name": "vents", "args": {"n": 1}, "id": "a"}],
        invalid_tool_calls=[{"name": "pump", "args": '{"n', "id": "b", "error": None}],
        response_metadata={"model_name": "m", "finish_reason": "tool_calls"},
        usage_metadata={"input_tokens": 9, "output_tokens": 2, "total_tokens": 11},
    )
    messages = [
        m.SystemMessage("Be brief."),
        m.HumanMessage([{"type": "text", "text": "Look."}, image]),
        reply,
        m.ToolMessage("stuck", tool_call_id="a", status="error"),
        m.ToolMessage("Traceback (most recent call last):", tool_call_id="b"),
    ]
    write = {"messages_to_dict": m.message_to_dict, "dumpd": load.dumpd}
    found, _ = imported(file, [write.get(way, lambda one: one.model_dump())(x) for x in messages])
    assert found == [
        Instructions("Be brief."),
        UserTurn("Look.", media=(Media("image", "image/png", "AAAA"),)),
        Reply("Checking.", "Hm.", "m", Usage(9, 2), "tool_calls"),
        ToolCall("vents", {"n": 1}, "a"),
        ToolCall("pump", '{"n', "b"),
        ToolResult(error="stuck", call=4, id="a"),
        ToolResult("Traceback (most recent call last):", call=5, id="b"),
    ]
    assert found[-1].failed
