import json

import pytest
from msgspec.structs import replace

import kernel
from kernel import Erased, Import, Media, Reply, ToolCall, ToolResult, ToolStarted, UserTurn
from kernel.events import Damaged
from kernel.formats import FORMATS
from projections import Conversation, history

CALL = ToolCall("pay", {"won": 5}, "a")


def messages(conversation):
    return [(m["role"], m["content"]) for m in conversation.to("openai")["messages"]]


def repairs(conversation):
    return [(repair.kind, repair.seq) for repair in conversation.repairs()]


def with_stand_in(chat, seq, event):
    return Conversation(replace(r, event=event) if r.seq == seq else r for r in history(chat))


def test_the_history_is_the_latest_prompt_and_what_was_said(chat):
    chat.system("old")
    chat.user("hi")
    chat.reply("hello")
    chat.append(kernel.Custom("clicked"))
    chat.system("new")
    assert messages(history(chat)) == [("system", "new"), ("user", "hi"), ("assistant", "hello")]
    assert messages(history(chat, upto=2)) == [("system", "old"), ("user", "hi")]


def test_an_empty_session_has_an_empty_history(chat):
    assert history(chat).to("anthropic") == {"messages": []}
    assert history(chat).transcript() == ""


def test_the_transcript_is_a_text_prompt(chat):
    chat.system("Be kind.")
    chat.append(UserTurn("결제해 줘", media=(Media("image", name="bill.png"),)), Reply(""), CALL)
    chat.append(ToolResult(error="declined", id="a"), Reply("It failed.", reasoning="private"))
    assert history(chat).transcript().split("\n") == [
        "System: Be kind.",
        "User: 결제해 줘 [image: bill.png]",
        'Tool call: pay({"won": 5})',
        "Tool error: declined",
        "Assistant: It failed.",
    ]


def test_it_is_ready_only_when_it_is_the_models_turn(chat):
    seen = [history(chat).ready]
    for event in (UserTurn("pay"), CALL, ToolResult("ok", id="a"), Reply("paid")):
        chat.append(event)
        seen.append(history(chat).ready)
    assert seen == [False, True, True, True, False]


@pytest.mark.parametrize(
    ("after", "says"),
    [([], "never ran"), ([ToolStarted(2)], "may have run"), ([Import("a", "b")], "may have run")],
)
def test_an_unanswered_call_gets_a_result_in_the_view_only(chat, after, says):
    stored = chat.append(UserTurn("pay"), CALL, *after, UserTurn("well?"))
    for format in FORMATS:
        assert says in json.dumps(history(chat).to(format))
        assert says not in json.dumps(history(chat).to(format, repair=False))
    assert repairs(history(chat)) == [("unanswered_call", 2)]
    assert list(chat.events()) == stored


def test_a_result_without_a_call_becomes_text(chat):
    chat.append(ToolResult("7 left", id="gone", name="stock"))
    text = "[Result from an earlier tool call of stock]\n7 left"
    assert messages(history(chat)) == [("user", text)]
    assert repairs(history(chat)) == [("orphan_result", 1)]


@pytest.mark.parametrize("early", [True, False])
def test_a_result_is_moved_to_just_behind_its_call(chat, early):
    result, rest = ToolResult("paid", id="a"), [Reply(""), CALL, UserTurn("well?")]
    chat.append(*([result, *rest] if early else [*rest, result]))
    assert messages(history(chat)) == [("assistant", None), ("tool", "paid"), ("user", "well?")]
    assert repairs(history(chat)) == [("moved_result", 1 if early else 4)]


def test_erased_and_damaged_events_leave_the_rest_in_order(chat):
    chat.append(UserTurn("pay"), CALL, ToolResult("paid", id="a"))
    assert messages(with_stand_in(chat, 1, Erased("user")))[0] == ("user", "[erased]")
    assert repairs(with_stand_in(chat, 2, Erased("tool_call"))) == [("orphan_result", 3)]
    assert messages(with_stand_in(chat, 3, Erased("tool_result", 2)))[2] == ("tool", "[erased]")
    assert "may have run" in messages(with_stand_in(chat, 3, Damaged()))[2][1]


def test_wrong_arguments_are_explained(log, chat):
    with pytest.raises(kernel.InvalidInput, match="needs a session"):
        history(log)
    with pytest.raises(kernel.InvalidInput, match="seq"):
        history(chat, upto="7d")
    with pytest.raises(kernel.InvalidInput, match="openai-responses"):
        history(chat).to("gpt")


def test_a_system_message_is_the_prompt_only_where_it_opens_the_conversation(chat):
    def said(role, content):
        return {"role": role, "content": content}

    chat.record(said("system", "Old."))
    chat.system("Be kind.")
    chat.record([said("user", "Hi"), said("assistant", "Hello")])
    chat.record([said("system", "Be kind."), said("user", "Stock?"), said("assistant", "12")])
    chat.record([said("system", "Now be brief."), said("user", "Sure?")])
    contents = [message["content"] for message in history(chat).to("openai")["messages"]]
    assert contents == ["Be kind.", "Hi", "Hello", "Stock?", "12", "Now be brief.", "Sure?"]
