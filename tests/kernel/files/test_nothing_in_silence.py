"""Histories that people write by hand: each part is read, or its loss is reported."""

from datetime import UTC, datetime

import pytest

import kernel
import projections
from kernel import Usage, import_files
from kernel.files.times import time_of
from kernel.formats import FORMATS
from tests.kernel.files.products.samples import answer, block, codex, turn, typed, use
from tests.kernel.files.samples import (
    as_json,
    as_lines,
    call,
    figures,
    imported,
    result,
    said,
    save,
)

ASKED, ANSWERED = said("user", "재고?"), said("assistant", "열둘")


@pytest.mark.parametrize(
    "message",
    [
        {"role": "assistant", "content": None, "text": "열둘"},
        {"sender": "bot", "content": "", "text": "열둘"},
        {"role": "assistant", "message": "열둘", "tool_calls": []},
        {**ANSWERED, "parts": []},
        {**ANSWERED, "text": "열둘"},
        {**ANSWERED, "parts": [{"text": "열둘"}]},
    ],
)
def test_words_are_found_beside_an_empty_key_and_sent_once(memory, file, message):
    import_files(memory, save(file, [ASKED, message]), strict=True)
    history = projections.history(memory.session("history"))
    assert [as_json(history.to(format)).count("열둘") for format in FORMATS] == [1] * 4


def test_langchain_messages_among_the_items_of_a_response_are_each_read(file):
    thought = {"type": "reasoning", "id": "rs", "summary": []}
    mixed = [{"type": "human", "content": "a"}, {"type": "ai", "content": "b"}, thought, ANSWERED]
    found, outcome = imported(file, mixed)
    assert ([event.text for event in found], outcome.skipped) == (["a", "b", "열둘"], [])


def test_results_under_another_key_keep_their_ids_and_calls_their_parameters(file):
    calls = [{"id": id, "name": "stock", "parameters": {"item": id}} for id in "ab"]
    answers = [{"role": "tool", "tool_call_id": id, "text": id} for id in "ba"]
    found, _ = imported(file, [ASKED, {"role": "assistant", "tool_calls": calls}, *answers])
    assert [event.arguments for event in found[2:4]] == [{"item": "a"}, {"item": "b"}]
    assert [(event.call, event.text) for event in found[4:]] == [(4, "b"), (3, "a")]


@pytest.mark.parametrize(
    ("content", "lost"),
    [
        ([{**ASKED, "response": "열둘"}], '"response"'),
        ([{**ASKED, "image_url": "https://example.com/a.png"}], '"image_url"'),
        ([{"user": "kim", "message": "재고?", "ai": "열둘"}], '"message"'),
        ([{**ANSWERED, "additional_kwargs": {"tool_calls": [{"id": "1"}]}}], '"tool_calls"'),
        ([{**ANSWERED, "tool_calls": [{"name": "stock", "result": "12"}]}], '"result"'),
        ([ASKED, said("assistant", ["열둘", {"type": "tool_call", "id": "7"}])], '"tool_call"'),
        ({"messages": [ASKED], "completion": "열둘"}, '"completion"'),
        ([{**ASKED, "createdAt": {"$date": "2026-03-04T09:15:00Z"}}], "the time"),
        ([{**ASKED, "timestamp": 20260304091500}], "the time"),
    ],
)
def test_what_is_not_read_is_reported(file, content, lost):
    (loss,) = imported(file, content)[1].skipped
    assert lost in loss.reason


@pytest.mark.parametrize(
    "text",
    [
        "2026-03-04 15-16-00",
        "2026-03-04_15-16-00",
        "2026-03-04-15-16",
        "2026년 3월 4일 수요일 오후 3:16",
        "2026년 3월 4일 (수) 오후 3시 16분 0초",
    ],
)
def test_a_time_with_dashes_or_korean_units(text):
    assert time_of(text) == datetime(2026, 3, 4, 15, 16, tzinfo=UTC)


def test_a_date_and_a_time_under_two_keys_are_one_moment(memory, file):
    import_files(memory, save(file, [{**ASKED, "date": "2026-03-04", "time": "09:15"}]))
    assert next(iter(memory.read())).at == datetime(2026, 3, 4, 9, 15, tzinfo=UTC)


def test_usage_beside_a_message_counts_claudes_cache_and_numbers_given_as_text(file):
    usage = {"input_tokens": 3, "cache_read_input_tokens": 900, "output_tokens": "4"}
    found, _ = imported(file, [ASKED, {**ANSWERED, "usage": usage}])
    assert found[1].usage == Usage(input=903, output=4, cached=900)


def test_an_error_flag_beside_a_result_counts_and_is_no_other_conversation(memory, file):
    messages = [ASKED, call("a"), result("a", "locked")]
    flagged = [*messages[:2], {**messages[2], "is_error": True}]
    assert imported(file, flagged)[0][-1].error == "locked"
    import_files(memory, save(file, messages))
    assert import_files(memory, save(file, flagged)).events == 0


def test_text_that_claude_code_puts_beside_a_result_begins_no_run(memory, file):
    beside = [*answer("a", "4"), {"type": "text", "text": "<system-reminder>Be brief."}]
    lines = [typed(1, None, "Count."), block(2, 1, "m1", use("a")), typed(3, 2, beside)]
    import_files(memory, save(file, as_lines([*lines, block(4, 3, "m2", "Four.")])))
    assert [run.status for run in projections.runs(memory).latest] == ["completed"]


@pytest.mark.parametrize("output", ["exec command rejected by user", "patch rejected by user"])
def test_a_call_that_was_denied_in_codex_is_an_error(file, output):
    asks = codex("response_item", type="function_call", call_id="a", name="shell", arguments="{}")
    denied = codex("response_item", type="function_call_output", call_id="a", output=output)
    with kernel.open(":memory:") as log:
        import_files(log, save(file, as_lines([*turn("Clean up."), asks, denied])))
        assert figures(log)["tool_errors"] == 1
