import re
from datetime import UTC, datetime

import pytest

import projections
from kernel import (
    Instructions,
    InvalidInput,
    Media,
    Reply,
    ToolCall,
    ToolResult,
    Usage,
    UserTurn,
    import_files,
)
from kernel.formats import FORMATS
from tests.kernel.files.samples import (
    STOCK,
    as_json,
    as_lines,
    call,
    events,
    imported,
    result,
    said,
    save,
    talk,
)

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


def requests(log, session="history"):
    return as_json([projections.history(log.session(session)).to(format) for format in FORMATS])


@pytest.mark.parametrize(
    ("time", "hour"),
    [
        ("2026/03/04 09:15:00", 9),
        ("March 4, 2026 9:15 PM", 21),
        ("Wed, 04 Mar 2026 09:15:00 GMT", 9),
        ("Wed Mar 04 2026 18:15:00 GMT+0900 (Korean Standard Time)", 9),
        ("2026-03-04 18:15 KST", 9),
        ("2026. 3. 4. 오후 3:15:00", 15),
        ("2026년 3월 4일 오전 9:15", 9),
        ("1772615700", 9),
        (1772615700 * 10**9, 9),
    ],
)
def test_a_time_in_another_spelling_is_read(memory, file, time, hour):
    outcome = import_files(memory, save(file, [{**said("user", "a"), "createdAt": time}]))
    assert (next(memory.read()).at, outcome.skipped) == (
        datetime(2026, 3, 4, hour, 15, 0, 0, UTC),
        [],
    )


@pytest.mark.parametrize("time", ["03/04/2026 09:15", "09:15", "March 2026", "2026/03/04 9:15 CST"])
def test_an_ambiguous_time_is_reported_and_not_sent(memory, file, time):
    (loss,) = import_files(memory, save(file, [{**said("user", "a"), "timestamp": time}])).skipped
    assert (time in loss.reason, time in requests(memory)) == (True, False)


def test_a_files_own_keys_are_kept_and_never_sent(memory, file):
    counts = {"prompt_tokens": 7, "completion_tokens": 2}
    messages = [
        {**said("user", "a"), "id": "own-1", "parentId": None, "metadata": {"page": "own-2"}},
        {
            **said("assistant", "b"),
            "id": "own-3",
            "parentId": "own-1",
            "usage": counts,
            "model": "m",
        },
        {"speaker": "user", "text": "c", "mood": "own-4"},
    ]
    assert import_files(memory, save(file, messages)).skipped == []
    assert not re.search("own-|parentId|usage", requests(memory))
    assert all(f"own-{number}" in repr(events(memory)) for number in range(1, 5))
    assert (events(memory)[1].model, events(memory)[1].usage) == ("m", Usage(7, 2))


@pytest.mark.parametrize(
    ("message", "word"),
    [
        (said("user", [{"type": "text", "text": "a"}, {"type": "poll", "ask": "b"}]), "poll"),
        ({"role": "user", "parts": [{"sticker": "b"}]}, "sticker"),
        ({**said("assistant", "a"), "toolCalls": [{"name": "b"}]}, "toolCalls"),
        ({"type": "ai", "content": [{"type": "poll", "ask": "b"}]}, "poll"),
    ],
)
def test_a_part_that_is_not_understood_is_reported_by_name(file, message, word):
    (loss,) = imported(file, [*talk(1), message])[1].skipped
    assert word in loss.reason


@pytest.mark.parametrize("foreign", [said("cat", "a"), {"role": "user", "parts": [{"x": "a"}]}])
def test_a_file_that_is_mostly_lost_is_refused_with_nothing_written(memory, file, foreign):
    chats = [{"id": "good", "messages": talk(1)}, {"id": "odd", "messages": [foreign] * 3}]
    with pytest.raises(InvalidInput, match=r"most of it cannot be read \(3 of 5"):
        import_files(memory, save(file, as_lines(chats)))
    assert events(memory) == []


def linked(*rows):
    return [{**said(role, id), "id": id, "parent_id": parent} for role, id, parent in rows]


def test_only_the_live_branch_of_linked_messages_is_the_history(memory, file):
    rows = [("user", "q", None), ("assistant", "old", "q"), ("assistant", "new", "q")]
    import_files(memory, save(file, linked(*rows)))
    history = projections.history(memory.session("history")).to("openai")["messages"]
    assert history == [said("user", "q"), said("assistant", "new")]
    assert "old" in repr(events(memory))
    assert import_files(memory, file).events == 0


@pytest.mark.parametrize(
    "rows",
    [
        [("assistant", "a", "q"), ("user", "q", None)],
        [("user", "q", None), ("assistant", "a", "q"), ("user", "r", None)],
    ],
)
def test_links_that_leave_the_live_branch_open_are_refused(file, rows):
    with pytest.raises(InvalidInput, match="parent"):
        imported(file, linked(*rows))


def test_one_parent_for_all_messages_is_no_tree(file):
    found, _ = imported(file, linked(("user", "1", "1"), ("assistant", "2", "1")))
    assert [event.text for event in found] == ["1", "2"]


def test_a_result_that_was_saved_twice_does_not_answer_an_older_call(file):
    messages = [call("c"), said("user", "Skip it."), call("c"), *[result("c", "ok")] * 2]
    found, outcome = imported(file, messages)
    assert ([e.call for e in found if isinstance(e, ToolResult)], outcome.skipped) == ([5], [])


def test_equal_results_of_calls_made_together_are_both_kept(file):
    both = {**call("c"), "tool_calls": call("c")["tool_calls"] * 2}
    found, _ = imported(file, [both, *[result("c", "ok")] * 2])
    assert [event.call for event in found[3:]] == [2, 3]
