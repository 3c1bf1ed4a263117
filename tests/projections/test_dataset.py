import json

import pytest

import projections
from kernel import Reply, ToolCall, ToolResult
from kernel.events import Request, Settings

KEY = "sk-proj-" + "a1B2c3D4e5" * 4
SCHEMA = {"type": "object", "properties": {"order_id": {"type": "string"}}}
FUNCTION = {"name": "refund", "description": "Pay back.", "parameters": SCHEMA}
GEMINI = {
    **FUNCTION,
    "parameters": {"type": "OBJECT", "properties": {"order_id": {"type": "STRING"}}},
}


@pytest.fixture
def export(cli, target):
    def lines(*arguments):
        done = cli("export", "--to", "dataset", "--log", target, *arguments)
        assert done.code == 0, done.err
        return [json.loads(line) for line in done.out.splitlines()]

    return lines


def texts(line):
    return [message["content"] for message in line["messages"]]


def talk(chat, *turns):
    for turn in turns:
        chat.user(turn)
        chat.reply(turn.upper())


def test_a_request_that_continues_a_stored_response_is_written_whole(chat, export):
    chat.user("go")
    chat.append(Reply(""), ToolCall("pay", {}, "c1"), ToolResult("paid", id="c1"))
    chat.append(Request("openai-responses", (4,), "resp_1"), Reply("Done.", request=5))
    (line,) = export()
    assert [m["role"] for m in line["messages"]] == ["user", "assistant", "tool", "assistant"]


def test_a_run_is_what_the_model_saw_and_its_last_reply(chat, export):
    chat.system("Be brief.")
    talk(chat, "one")
    chat.user("two")
    context = projections.context(chat, turns=1)
    chat.record({"role": "assistant", "content": "둘"}, context=context)
    talk(chat, "three")
    first, second, third = export()
    assert texts(first) == ["Be brief.", "one", "ONE"]
    assert second["messages"][:-1] == context.to("openai")["messages"]
    assert texts(second)[-2:] == ["two", "둘"]
    assert texts(third) == ["Be brief.", "one", "ONE", "two", "둘", "three", "THREE"]


def test_secrets_are_masked_and_no_result_is_made_up(chat, export):
    chat.user(f"use {KEY}")
    chat.append(Reply(""), ToolCall("login", {"password": "swordfish"}, "a"))
    chat.append(ToolResult({"token": KEY}, id="a"))
    chat.append(Reply(""), ToolCall("pay", {"password": "swordfish"}, "b"))
    (line,) = export()
    assert [m["role"] for m in line["messages"]] == ["user", "assistant", "tool", "assistant"]
    assert line["messages"][-1]["tool_calls"][0]["function"]["name"] == "pay"
    assert KEY not in str(line) and "swordfish" not in str(line)


def test_tools_of_every_format_take_the_chat_shape(chat, export):
    anthropic = {"name": "refund", "description": "Pay back.", "input_schema": SCHEMA}
    requests = [
        {"tools": [{"type": "function", "function": FUNCTION}]},
        {"functions": [FUNCTION]},
        {"tools": [{"type": "function", **FUNCTION}, {"type": "web_search"}]},
        {"tools": [anthropic, {"type": "web_search_20250305", "name": "web_search"}]},
        {"tools": [{"functionDeclarations": [GEMINI]}, {"googleSearch": {}}]},
        {"config": {"tools": [{"function_declarations": [GEMINI]}]}},
        {"model": "m"},
    ]
    for request in requests:
        chat.append(Settings(request))
        talk(chat, "hi")
    offered = [{"type": "function", "function": FUNCTION}]
    assert [line["tools"] for line in export()] == [offered] * 6 + [[]]


def test_shared_runs_come_once_and_lost_ones_are_counted(log, chat, export, cli, target, tmp_path):
    talk(chat, "shared", "undone")
    chat.undo()
    talk(chat.fork(id="fork"), "own")
    talk(log.session("gone"), "erased")
    log.erase(session="gone")
    log.session("mute").user("no reply")
    assert [texts(line)[-1] for line in export()] == ["SHARED", "OWN"]
    done = cli("export", "--to", "dataset", "--log", target, "-o", tmp_path / "d", "--json")
    assert (done.json["runs"], done.json["left_out"]) == (2, 3)
    assert len((tmp_path / "d").read_text().splitlines()) == 2


def test_filters_choose_the_runs_of_a_dataset_only(chat, export, cli, target):
    talk(chat, "good", "bad")
    chat.score("thumbs", 1, run=1)
    assert [texts(line) for line in export("--score", "thumbs=1")] == [["good", "GOOD"]]
    assert export("chat", "--status", "failed") == []
    refused = cli("export", "--log", target, "--score", "thumbs=1")
    assert (refused.code, refused.out) == (2, "")
