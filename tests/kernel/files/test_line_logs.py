import os
from datetime import datetime

import pytest

from kernel import Custom, ToolCall, ToolResult, import_files
from tests.kernel.files.samples import events, imported, save

NIGHT = "23:59:12 user turn 1\n00:00:03 답변\n23:59:59 late\n00:00:09 user turn 2\n"


def times(log):
    return [f"{r.at:%m-%d %H:%M:%S}" for r in log.read() if isinstance(r.event, Custom)]


@pytest.mark.parametrize(
    "line",
    [
        "3단계 | read_file | failed",
        "step 3 | read_file | failed",
        "Step 3|read_file|failed|",
        "step 3\tread_file\tfailed",
        '"step 3","read_file","failed"',
        "[09:00:01] step\xa03 | read_file | \x1b[31mfailed\x1b[0m",
    ],
)
def test_a_line_of_a_run_log_is_a_call_and_a_result_that_cites_it(tmp_path, line):
    path = tmp_path / "run.log"
    found, outcome = imported(path, f"step | tool | status\n\n{line}\n")
    assert found == [
        ToolCall("read_file", {"step": 3}, direct=True),
        ToolResult(error="failed", call=1, name="read_file", origin=f"{path}:3"),
    ]
    assert outcome.skipped == []


def test_a_status_is_never_guessed(tmp_path):
    statuses = ["OK", "성공", "실패", "FAILED | no such file", "pending", "fai"]
    text = "".join(f"step {n} | read | {status}\n" for n, status in enumerate(statuses))
    found, outcome = imported(tmp_path / "run.log", text.encode("cp949"))
    assert [event.error for event in found[1::2]] == [None, None, "실패", "FAILED: no such file"]
    assert [loss.line for loss in outcome.skipped] == [5, 6]


def test_an_event_log_begins_on_the_given_date_and_may_pass_midnight(memory, tmp_path):
    import_files(memory, save(tmp_path / "events.log", NIGHT), date="2026-02-28")
    assert times(memory) == ["02-28 23:59:12", "03-01 00:00:03", "02-28 23:59:59", "03-01 00:00:09"]
    assert events(memory)[0] == Custom("event", {"time": "23:59:12", "text": "user turn 1"})


def test_without_a_date_the_last_line_is_of_the_day_the_file_was_last_written(memory, tmp_path):
    path = save(tmp_path / "events.log", NIGHT)
    os.utime(path, (datetime(2026, 3, 1, 12).timestamp(),) * 2)
    import_files(memory, path)
    assert times(memory)[::3] == ["02-28 23:59:12", "03-01 00:00:09"]


def test_a_date_in_the_name_or_in_a_line_is_used(memory, tmp_path):
    text = "9:05:00 PM a\n[2026-05-02 09:00:00+09:00] b\n"
    import_files(memory, save(tmp_path / "agent-20260410.log", text))
    assert times(memory) == ["04-10 21:05:00", "05-02 00:00:00"]


def test_an_impossible_time_is_skipped(tmp_path):
    found, outcome = imported(tmp_path / "e.log", "10:00:00 a\n25:61:00 b\nno time\n10:00:01 c")
    assert (len(found), [loss.line for loss in outcome.skipped]) == (2, [2, 3])


@pytest.mark.parametrize(
    ("first", "more", "added"),
    [("10:00:00 a\n", "10:00:00 a\n", 2), ("step 1 | a | ok\n", "step 1 | a | ok\n", 3)],
)
def test_a_log_that_grew_adds_its_new_lines_on_any_day(memory, tmp_path, first, more, added):
    import_files(memory, save(tmp_path / "a.log", first), date="2026-03-01")
    outcome = import_files(memory, save(tmp_path / "moved" / "a.log", "\n" + first + more))
    assert (outcome.names, outcome.events) == (["a"], added)
