import json
from datetime import UTC, datetime

import pytest

import kernel
import projections
from kernel import Custom, Failure, Reply, ToolCall, ToolResult, UserTurn
from kernel.events import Wire
from kernel.folds.history import RESTATES
from kernel.journal.stream import Stream
from kernel.log import journal_of, stream_of
from tests.projections.reports.stories import day, kinds, outcomes, used


def test_runs_are_counted_by_how_they_end(log, chat):
    chat.append(UserTurn("a"), *used("t"), Reply("done"), Custom("after"))
    chat.append(UserTurn("b"), Failure("boom"))
    chat.append(UserTurn("c"), *used("t"))
    chat.append(UserTurn("d"), ToolCall("t", {}), Reply("with a call open"))
    chat.append(UserTurn("e"), Reply("", stop="paused"))
    found = projections.runs(log, limit=2)
    assert (found.total, found.tool_calls, outcomes(log)) == (5, 3, (1, 1, 3))
    assert [(run.run, run.text) for run in found] == [(5, "e"), (4, "d")]


def test_a_failed_run_that_is_resumed_is_counted_once_as_completed(log, chat):
    chat.append(UserTurn("a"), Failure("boom"), at=day(1, 1))
    assert outcomes(log) == (0, 1, 0)
    chat.append(Reply("done"), at=day(1, 2))
    assert outcomes(log) == (1, 0, 0)
    assert projections.runs(log).latest[0].duration == 3600


def test_calls_outside_a_run_count_and_the_kernels_own_sessions_do_not(log, chat):
    chat.append(*used("t"))
    Stream(journal_of(log), "kernel:jobs").append(Custom("tick"))
    assert projections.refresh(log) == projections.Totals(2, 1, 0, 1, 0)
    assert [(row.session, row.status) for row in projections.sessions(log)] == [("chat", None)]


@pytest.mark.parametrize(
    ("filters", "texts"),
    [
        ({"since": "2026-03-02"}, "cb"),
        ({"until": "2026-03-02"}, "ba"),
        ({"since": day(2), "until": day(3)}, "b"),
        ({"user": "kim"}, "ba"),
        ({"user": "nobody"}, ""),
        ({"tags": {"prompt": "v7"}}, "ca"),
        ({"tags": {"prompt": "v7", "try": 1}}, "a"),
        ({"tags": {"prompt": "v%"}}, ""),
    ],
)
def test_every_report_takes_the_same_filters(filters, texts):
    with kernel.open(":memory:") as log:
        for number, (user, text, tags) in enumerate(
            [
                ("kim", "a", {"prompt": "v7", "try": "1"}),
                ("kim", "b", {"prompt": "V7"}),
                ("lee", "c", {"prompt": "v7"}),
            ]
        ):
            run = UserTurn(text, tags), *used("t", "Error: no"), Reply("done")
            log.session(text, user=user).append(*run, at=day(number + 1))
        found = projections.runs(log, **filters)
        assert "".join(run.text for run in found) == texts
        assert "".join(row.session for row in projections.sessions(log, **filters)) == texts
        assert found.total == found.tool_calls == len(texts)
        assert projections.failures(log, **filters).total == len(texts)
        assert projections.usage(log, **filters).replies == len(texts)


def test_filters_combine_on_one_session(log):
    for name in "ab":
        run = UserTurn("hi", {"prompt": "v7"}), *used("t", "Error: no"), Reply("done")
        log.session(name, user="kim").append(*run, at=day(1))
    filters = {"user": "kim", "tags": {"prompt": "v7"}, "since": day(1)}
    assert outcomes(log.session("a"), **filters) == (1, 0, 0)
    assert kinds(log.session("a"), **filters) == {"tool_error": 1}
    assert len(projections.sessions(log.session("a"), **filters)) == 1
    assert outcomes(log.session("never used")) == (0, 0, 0)


@pytest.mark.parametrize(
    "wrong",
    [
        {"since": "soon"},
        {"since": "1d", "until": "2d"},
        {"tags": "a=b"},
        {"limit": -1},
        {"user": 1},
    ],
)
def test_a_filter_that_makes_no_sense_is_refused(wrong):
    with kernel.open(":memory:") as log, pytest.raises(kernel.InvalidInput):
        projections.runs(log, **wrong)


def test_an_undone_run_still_shows_but_is_not_there_to_resume(log, chat):
    chat.append(UserTurn("a"), Reply("done"), UserTurn("b"), *used("t", "Error: no"))
    assert [row.session for row in projections.sessions(log, unfinished=True)] == ["chat"]
    chat.undo()
    assert [(run.status, run.undone) for run in projections.runs(log)] == [
        ("unfinished", True),
        ("completed", False),
    ]
    assert kinds(log) == {"tool_error": 1}
    assert projections.sessions(log, unfinished=True) == []


def test_a_failed_run_is_listed_to_resume_while_it_has_a_call_open(log):
    log.session("open").append(UserTurn("a"), ToolCall("refund", {}), Failure("interrupted"))
    log.session("over").append(UserTurn("a"), Failure("boom"))
    (row,) = projections.sessions(log, unfinished=True)
    assert (row.session, row.status, row.open_calls) == ("open", "failed", 1)


def test_what_forks_share_counts_once(log):
    chat = log.session("chat", user="kim")
    chat.append(UserTurn("a"), *used("t", "Error: no"), Reply("done"))
    chat.append(UserTurn("b", {"prompt": "v7"}), ToolCall("t", {}), Failure("boom"))
    retry = chat.fork(upto=6, id="retry")
    retry.append(ToolResult("Error: again", name="t"), Reply("done"), UserTurn("c"))
    retry.fork(id="again").reply("done")
    chat.fork(upto=6, id="abandoned").user("d")

    assert outcomes(log) == (1, 1, 2)
    assert projections.runs(log).tool_calls == 2
    assert kinds(log) == {"tool_error": 2, "unanswered_call": 1, "run_failed": 1}
    assert kinds(log, tags={"prompt": "v7"})["tool_error"] == 1
    rows = {row.session: row for row in projections.sessions(log, user="kim")}
    assert sum(row.events for row in rows.values()) == len(list(log.read()))
    assert (rows["again"].parent, rows["again"].runs) == ("retry", 0)
    assert rows["again"].status == "completed"
    assert outcomes(retry) == (2, 0, 1)
    assert kinds(retry) == {"tool_error": 2}


def test_what_a_framework_says_again_after_an_edit_counts_once(log, chat):
    chat.append(UserTurn("a"), Reply("one"), UserTurn("b"), *used("t", "Error: no"))
    chat.append(ToolCall("slow", {}))
    projections.refresh(log)
    again = Wire("langgraph", {RESTATES: 2})
    stream_of(chat).transact(lambda view: [view.undo_of(2, view.seq)])
    chat.append(
        UserTurn("b", wire=again),
        ToolCall("t", {}, wire=again),
        ToolResult("Error: no", name="t", wire=again),
        ToolCall("slow", {}, wire=again),
    )
    chat.append(ToolResult("ok", name="slow"), Reply("two"))
    found = projections.runs(log)
    assert (found.total, found.tool_calls, kinds(log)) == (2, 2, {"tool_error": 1})
    assert (found.latest[0].status, found.latest[0].undone) == ("completed", False)


def test_a_restated_run_has_the_status_that_its_session_gives_it(log, chat):
    chat.append(UserTurn("a"), ToolResult("ok", id="c"), ToolCall("t", {}, "c"))
    chat.undo()
    again = Wire("langgraph", {RESTATES: 1})
    result, call = ToolResult("ok", id="c", wire=again), ToolCall("t", {}, "c", wire=again)
    chat.append(UserTurn("a", wire=again), result, call, Reply("done"))
    assert stream_of(chat).now().state.status == "completed"
    assert (outcomes(log), kinds(log)) == ((1, 0, 0), {})


def test_a_catch_up_goes_on_with_a_run_and_stores_none_of_its_content(path):
    with kernel.open(path) as log:
        chat = log.session("chat")
        chat.append(UserTurn("a"), ToolCall("t", {"note": "MARKER", "n": 2**70}), Reply("wait"))
        assert outcomes(log) == (0, 0, 1)
        chat.append(ToolResult("ok", name="t", duration=2), Reply("done"))
        assert outcomes(log) == (1, 0, 0)
        assert projections.usage(log).tool_time == 2
        chat.append(UserTurn("b"), ToolCall("t", {"note": "MARKER"}))
        assert outcomes(log) == (1, 0, 1)
    assert not any(b"MARKER" in file.read_bytes() for file in path.parent.glob("*-derived*"))


def test_erased_events_still_count_as_what_they_were(log):
    chat = log.session("chat", user="kim")
    chat.append(UserTurn("a"), *used("t"), *used("u"), *used("v"), Reply("done"))
    chat.append(UserTurn("b"), Failure("boom"), UserTurn("c"))
    chat.undo()
    chat.fork(upto=3, id="fork").reply("done")
    log.erase(user="kim")
    assert (outcomes(log), projections.runs(log).tool_calls) == ((1, 1, 1), 3)
    assert kinds(log) == {"run_failed": 1}
    assert {row.user for row in projections.sessions(log)} == {None}


def test_any_text_and_any_time_can_be_reported(log, chat):
    odd, long_ago = "a\0b\ud800", datetime(1969, 12, 31, 23, tzinfo=UTC)
    reply = Reply("", model=odd, usage=kernel.Usage(10**30, -1))
    chat.append(UserTurn(odd, {odd: odd}), reply, *used(odd, f"Error: {odd}", a=odd), at=long_ago)
    (run,) = projections.runs(log, tags={odd: odd})
    (group,) = projections.failures(log)
    assert (run.text, run.tags, run.at) == (odd, {odd: odd}, long_ago)
    assert (group.tool, group.pattern) == (odd, f"Error: {odd}")
    assert projections.usage(log).rows[0].model == odd
    assert projections.usage(log, by="day").rows[0].day == long_ago.date()


@pytest.mark.parametrize("name", ["airline.jsonl", "korean.jsonl"])
def test_real_transcripts_give_their_known_counts(corpus, cli, path, name):
    expected = json.loads((corpus / "data" / "expected.json").read_text("utf-8"))[name]
    cli("import", corpus / "data" / name, "--log", path)
    runs, failures = (cli(report, "--json", "--log", path).json for report in ("runs", "failures"))
    assert len(cli("sessions", "--json", "--log", path).json) == expected["conversations"]
    assert (runs["total"], runs["tool_calls"]) == (expected["user_turns"], expected["tool_calls"])
    assert runs["unfinished"] == expected["end_on_user_turn"] + expected["end_on_tool_result"]
    assert failures["by_kind"]["tool_error"] == expected["error_results"]
    assert failures["by_kind"]["unanswered_call"] == 0
    by_tool = {tool["tool"]: tool["errors"] for tool in failures["tools"] if tool["errors"]}
    assert by_tool == expected["error_results_by_tool"]


def test_importing_scoring_or_erasing_makes_no_old_session_recent(log):
    chat = log.session("old")
    chat.append(UserTurn("q"), Reply("a"), at=day(1))
    chat.append(kernel.Import("old.jsonl", "codex"))
    chat.child("helper").append(UserTurn("q"), Reply("a"), at=day(2))
    chat.score("judge", 1)
    assert [each.updated for each in projections.sessions(log)] == [day(2), day(1)]
    log.erase(session="old")
    assert [each.updated for each in projections.sessions(log)] == [day(2), day(1)]


def test_an_erased_session_has_no_work_to_resume(log):
    for id in "whole", "part":
        log.session(id).append(UserTurn("pay"), ToolCall("pay", {}))
    log.erase(session="whole")
    log.erase(session="part", seq=1)
    assert [each.session for each in projections.sessions(log, unfinished=True)] == ["part"]
    log.session("whole").user("again")
    assert len(projections.sessions(log, unfinished=True)) == 2
