import json

import pytest

from kernel import Media, Reply, ToolCall, ToolResult, UserTurn
from kernel.formats import FORMATS
from projections import history
from tests.kernel.formats import samples

every_format = pytest.mark.parametrize("format", FORMATS)
IMAGE = Media("image", "image/png", samples.PNG)


def kinds(chat, format):
    return [repair.kind for repair in history(chat).repairs(format)]


@every_format
def test_content_crosses_and_reasoning_and_server_tools_do_not(chat, format):
    chat.record(samples.request(format))
    for other in set(FORMATS) - {format}:
        sent = json.dumps(history(chat).to(other), ensure_ascii=False)
        for content in (
            "Count stock.",
            "How many",
            samples.PNG,
            "윗단",
            "twelve",
            "Twelve on top.",
        ):
            assert content in sent, (other, content)
        for private in ("Both shelves", "c2lnbmVk", "shelf sizes"):
            assert private not in sent, (other, private)
        assert "left_out" in kinds(chat, other)


def test_a_direct_call_is_a_whole_round_in_every_format(chat):
    def stock(item):
        return {"left": 3}

    chat.user("4471?")
    chat.call(stock, {"item": 4471})
    id, arguments, output = "call_seq2", '{"item":4471}', '{"left": 3}'
    sent = {format: samples.turns(history(chat).to(format))[1:] for format in FORMATS}
    function = {"name": "stock", "arguments": arguments}
    call = {"id": "c00000002", "type": "function", "function": function}
    assert sent["openai"] == [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c00000002", "content": output},
    ]
    assert sent["openai-responses"] == [
        {"type": "function_call", "call_id": id, "name": "stock", "arguments": arguments},
        {"type": "function_call_output", "call_id": id, "output": output},
    ]
    assert [message["content"] for message in sent["anthropic"]] == [
        [{"type": "tool_use", "id": id, "name": "stock", "input": {"item": 4471}}],
        [{"type": "tool_result", "tool_use_id": id, "content": output}],
    ]
    signed = {"thoughtSignature": "skip_thought_signature_validator"}
    assert [content["parts"] for content in sent["gemini"]] == [
        [{"functionCall": {"name": "stock", "args": {"item": 4471}}, **signed}],
        [{"functionResponse": {"name": "stock", "response": {"left": 3}}}],
    ]


def test_ids_are_changed_only_where_the_format_needs_it(chat):
    for id in ("a", "a", "b:1", "c" * 50):
        chat.append(ToolCall("f", {}, id), ToolResult("ok", id=id))
    messages = history(chat).to("openai")["messages"]
    assert [m["tool_call_id"] for m in messages[1::2]] == ["a", "a", "b:1", "c00000007"]
    messages = history(chat).to("anthropic")["messages"]
    ids = [m["content"][0]["tool_use_id"] for m in messages[1::2]]
    assert ids == ["a", "call_seq3", "call_seq5", "c" * 50]


def test_an_id_that_claude_responses_reuse_is_changed(chat):
    for _ in range(2):
        chat.user("again")
        chat.record(samples.response("anthropic", call=("f", "{}", {})))
        chat.run_tools({"f": lambda: "ok"})
    assert kinds(chat, "anthropic") == ["call_id"]


def test_an_error_reads_as_one_where_there_is_no_flag(chat):
    chat.append(UserTurn("go"), ToolCall("f", {}, "a"), ToolResult(error="offline", id="a"))
    assert history(chat).to("openai")["messages"][-1]["content"] == "Error: offline"
    assert history(chat).to("anthropic")["messages"][-1]["content"][0]["is_error"] is True


@every_format
def test_an_image_in_a_result_is_sent(chat, format):
    chat.append(UserTurn("go"), ToolCall("f", {}, "a"), ToolResult("see", id="a", media=(IMAGE,)))
    assert samples.PNG in json.dumps(samples.turns(history(chat).to(format))[-1])


def test_an_attachment_that_cannot_cross_is_mentioned(chat):
    notes = Media("document", "text/plain", "aGkgdGhlcmU=", name="a.txt")
    chat.append(UserTurn("", media=(Media("audio", "audio/wav", "UklG"), notes)))
    texts = [part["text"] for part in history(chat).to("anthropic")["messages"][0]["content"]]
    assert texts == ["[audio, not available here]", "[document: a.txt]\nhi there"]
    assert kinds(chat, "gemini") == []


@pytest.mark.parametrize("format", ["anthropic", "gemini"])
def test_a_system_message_keeps_its_place_as_user_text(chat, format):
    chat.record(samples.request("openai"))
    turn = samples.turns(history(chat).to(format))[-2]
    assert turn["role"] == "user"
    assert "Be brief from now on." in json.dumps(turn)


def test_more_calls_than_chat_takes_are_sent_in_rounds(chat):
    calls = [ToolCall("f", {}, f"c{n}") for n in range(130)]
    chat.append(Reply("all"), *calls, *(ToolResult("ok", id=call.id) for call in calls))
    messages = history(chat).to("openai")["messages"]
    assert [len(messages[at]["tool_calls"]) for at in (0, 129)] == [128, 2]


def test_reasoning_that_led_to_nothing_is_left_out(chat):
    items = samples.request("openai-responses")["input"]
    chat.record([items[0], items[1], items[-1]])
    assert history(chat).to("openai-responses")["input"] == [items[0], items[-1]]
    assert len(history(chat).to("openai-responses", repair=False)["input"]) == 3


def test_a_server_call_is_sent_without_its_result_only_while_it_may_be_running(chat):
    search = samples.request("anthropic")["messages"][1]["content"][1]
    chat.user("look")
    chat.record({"role": "assistant", "content": [search], "stop_reason": "pause_turn"})
    assert history(chat).ready
    assert history(chat).to("anthropic")["messages"][-1]["content"] == [search]
    chat.user("never mind")
    assert [m["role"] for m in history(chat).to("anthropic")["messages"]] == ["user", "user"]


def test_claude_gets_four_cache_marks_at_most(chat):
    block = {"type": "text", "text": "x", "cache_control": {"type": "ephemeral"}}
    chat.record([{"role": "user", "content": [block]}] * 6)
    marked = ["cache_control" in m["content"][0] for m in history(chat).to("anthropic")["messages"]]
    assert marked == [False, False, True, True, True, True]


def test_claude_thinking_is_left_out_once_the_prompt_has_changed(chat):
    chat.system("old")
    chat.user("hi")
    chat.record(samples.response("anthropic", "before"))
    chat.system("new")
    chat.user("hi")
    chat.record(samples.response("anthropic", "after"))
    replies = history(chat).to("anthropic")["messages"][1::2]
    assert [reply["content"][0]["type"] for reply in replies] == ["text", "thinking"]


def test_claude_thinking_is_left_out_behind_an_erasure(chat):
    chat.user("a secret")
    chat.record(samples.response("anthropic", "before"))
    chat.log.erase(session=chat.id, seq=1)
    chat.user("hi")
    chat.record(samples.response("anthropic", "after"))
    messages = history(chat).to("anthropic")["messages"]
    assert messages[0] == {"role": "user", "content": "[erased]"}
    assert [reply["content"][0]["type"] for reply in messages[1::2]] == ["text", "thinking"]
