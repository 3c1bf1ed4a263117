import json
from typing import get_args

import pytest

import projections
from kernel import ToolCall
from kernel.folds.calls import STOPS, meaning
from kernel.formats import parse
from tests.kernel.formats import samples
from tests.kernel.formats.test_streams import paid

CALL = ("pay", "{}", {})


def stopped(format, reason):
    body = samples.response(format, "So", CALL)
    if format == "openai":
        body["choices"][0]["finish_reason"] = reason
    elif format == "gemini":
        body["candidates"][0]["finishReason"] = reason
    else:
        body["stop_reason" if format == "anthropic" else "status"] = reason
    return body


def test_the_table_has_every_reason_in_the_sdks():
    from anthropic.types import StopReason
    from anthropic.types.beta import BetaStopReason
    from google.genai.types import FinishReason
    from openai.types.chat import chat_completion, chat_completion_chunk
    from openai.types.responses import ResponseStatus, response
    from pydantic_ai import messages

    def optional(model, field):
        return get_args(get_args(model.model_fields[field].annotation)[0])

    reasons = [
        get_args(StopReason),
        get_args(BetaStopReason),
        [reason.value for reason in FinishReason],
        get_args(chat_completion.Choice.model_fields["finish_reason"].annotation),
        optional(chat_completion_chunk.Choice, "finish_reason"),
        get_args(ResponseStatus),
        optional(response.IncompleteDetails, "reason"),
        get_args(messages.FinishReason),
    ]
    assert all(reasons)
    assert {word.lower() for words in reasons for word in words} - STOPS.keys() == set()


@pytest.mark.parametrize(
    ("format", "reason", "status"),
    [
        ("openai", "content_filter", "completed"),
        ("openai", "model_length", "completed"),
        ("openai", "never_seen_before", "completed"),
        ("openai", "abort", "failed"),
        ("openai", "insufficient_system_resource", "failed"),
        ("openai-responses", "cancelled", "failed"),
        ("openai-responses", "queued", "unfinished"),
        ("anthropic", "server_timeout", "failed"),
        ("anthropic", "compaction", "unfinished"),
        ("gemini", "MODEL_ARMOR", "completed"),
        ("gemini", "UNEXPECTED_TOOL_CALL", "failed"),
    ],
)
def test_a_reply_that_stopped_short_runs_no_call_and_decides_its_run(
    new_chat, format, reason, status
):
    assert paid(new_chat(), stopped(format, reason)) == []
    (chat := new_chat()).user("Pay")
    chat.append(parse(stopped(format, reason))[0])
    assert [run.status for run in projections.runs(chat)] == [status]
    assert projections.failures(chat).total == (status != "unfinished")


@pytest.mark.parametrize("reason", ["stop", "eos", "tool_calls", "STOP"])
def test_a_whole_call_runs_whatever_the_word_for_a_normal_end(chat, reason):
    assert paid(chat, stopped("openai", reason)) == ["all"]


def test_a_call_marked_incomplete_does_not_run_although_its_response_completed(chat):
    body = stopped("openai-responses", "completed")
    body["output"][-1] |= {"arguments": "", "status": "incomplete"}
    assert paid(chat, body) == []


def test_an_error_beside_the_choices_fails_the_reply_and_is_kept():
    reply, _ = parse(stopped("openai", "stop") | {"error": {"message": "upstream died"}})
    assert meaning(reply.stop).failed
    assert reply.wire.data["aside"] == {"message": "upstream died"}


@pytest.mark.parametrize("facts", [{"stop_reason": "tool_use"}, {}], ids=["response", "message"])
def test_what_a_model_began_before_a_fallback_is_kept_but_neither_run_nor_sent(chat, facts):
    declined = [
        {"type": "thinking", "thinking": "Hm.", "signature": "c2ln"},
        {"type": "server_tool_use", "id": "s1", "name": "web_search", "input": {}},
        {"type": "tool_use", "id": "old", "name": "pay", "input": {"amount": 1}},
    ]
    kept = [
        {"type": "text", "text": "Paying."},
        {"type": "fallback", "from": {"model": "a"}, "to": {"model": "b"}},
        {"type": "tool_use", "id": "new", "name": "pay", "input": {"amount": 2}},
    ]
    message = {"role": "assistant", "content": declined + kept, **facts}
    assert paid(chat, message) == [2]
    assert projections.history(chat).to("anthropic")["messages"][1]["content"] == kept
    reply, _ = parse(message)
    assert reply.wire.data["unsent"] == declined


def test_a_call_before_a_fallback_stays_if_it_has_a_result():
    call = {"type": "tool_use", "id": "a", "name": "pay", "input": {}}
    said = {"role": "assistant", "content": [call, {"type": "fallback"}]}
    answer = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a"}]}
    assert type(parse([said, answer])[1]) is ToolCall


@pytest.mark.parametrize("whole", [True, False], ids=["response", "items"])
@pytest.mark.parametrize(
    "call",
    [
        {"type": "clock_call"},
        {"type": "program"},
        {"type": "video_read_call", "execution": "server"},
        {"type": "shell_call", "action": {}, "environment": {"type": "container_reference"}},
    ],
    ids=json.dumps,
)
def test_a_hosted_tool_is_no_call_of_ours_and_goes_back(chat, call, whole):
    items = [{**call, "call_id": "c"}, {"type": call["type"] + "_output", "call_id": "c"}]
    assert len(chat.record({"object": "response", "output": items} if whole else items)) == 1
    assert projections.history(chat).to("openai-responses")["input"] == items
    assert len(parse({"object": "response", "output": items[:1]})) == 1


def test_a_shell_call_is_ours_unless_its_response_answers_it():
    call = {"type": "shell_call", "call_id": "c", "action": {"commands": ["ls"]}}
    output = {"type": "shell_call_output", "call_id": "c", "output": []}
    assert parse({"object": "response", "output": [call]})[1].name == "shell"
    assert len(parse({"object": "response", "output": [call, output]})) == 1
