import pytest

import kernel
import projections
from kernel import Failure, Reply, ToolCall, ToolResult, UserTurn
from kernel.events import Import
from kernel.log import journal_of, stream_of
from projections.reports.measures import Latency
from projections.reports.runs import days
from projections.reports.scope import ReportScope
from projections.reports.usage import latencies
from tests.projections.reports.stories import day, kinds, used

KEY = "sk-" + "aB3dE5gH7jK9mN1pQ3sT5vW7yZ9bC1dE3fG5hJ7kL9mN1pQ3"


@pytest.fixture
def alone():
    """A session in a log of its own."""
    with kernel.open(":memory:") as log:
        yield log.session("chat")


def test_one_cause_is_one_group_and_the_most_frequent_comes_first(log, chat):
    chat.append(UserTurn("a"), *used("pay", "Error: declined"), Failure("boom"), at=day(1))
    chat.append(UserTurn("b"), *used("find", "Error: no order 17", id=1), Reply("no"), at=day(2))
    chat.append(UserTurn("c"), *used("find", "Error: no order A-9"), *used("find", id=2), at=day(3))
    found = projections.failures(log)
    first = found.groups[0]
    assert [(group.kind, group.tool, group.count) for group in found] == [
        ("tool_error", "find", 2),
        ("run_failed", None, 1),
        ("tool_error", "pay", 1),
    ]
    assert (first.pattern, first.recovered) == ("Error: no order <id>", 1)
    assert (first.first_seen, first.last_seen) == (day(2), day(3))
    assert [(e.session, e.seq, e.run, e.recovered) for e in first.examples] == [
        ("chat", 11, 3, False),
        ("chat", 7, 2, True),
    ]
    assert [(t.tool, t.error_rate) for t in found.tools] == [("find", 2 / 3), ("pay", 1)]


def test_a_pattern_is_new_if_it_was_not_seen_before_the_period(log, chat):
    chat.append(*used("t", "Error: old 1"), at=day(1))
    chat.append(*used("t", "Error: old 2"), *used("t", "Error: fresh"), at=day(9))
    found = projections.failures(log, since=day(5))
    assert [(g.pattern, g.count, g.new, g.first_seen) for g in found] == [
        ("Error: fresh", 1, True, day(9)),
        ("Error: old <n>", 1, False, day(1)),
    ]
    assert not any(group.new for group in projections.failures(log))


@pytest.mark.parametrize("leaving", [UserTurn("next"), Failure("boom"), Import("f", "openai")])
def test_a_call_is_unanswered_from_when_its_run_is_left_until_a_result_comes(alone, leaving):
    alone.append(UserTurn("a"), ToolCall("refund", {}, "c1"))
    assert kinds(alone) == {}
    alone.append(leaving, UserTurn("and another"))
    assert kinds(alone)["unanswered_call"] == 1
    alone.append(ToolResult("Error: declined", id="c1"))
    assert "unanswered_call" not in kinds(alone)
    assert projections.failures(alone).tools[0].error_rate == 1


def test_a_call_whose_result_is_taken_back_is_unanswered_once(alone):
    alone.append(UserTurn("a"), ToolCall("t", {}, "c"), Failure("boom"), ToolResult("ok", id="c"))
    stream_of(alone).transact(lambda view: [view.undo_of(view.seq, view.seq)])
    alone.user("b")
    assert kinds(alone)["unanswered_call"] == 1


def test_a_result_just_before_its_call_answers_it(alone):
    alone.append(UserTurn("a"), ToolResult("Error: x", id="c"), ToolCall("t", {}, "c"), Reply("."))
    alone.user("b")
    assert [(group.kind, group.tool) for group in projections.failures(alone)] == [
        ("tool_error", "t")
    ]


@pytest.mark.parametrize("late", [True, False])
def test_a_second_result_never_counts(alone, late):
    alone.append(UserTurn("a"), *used("t", "Error: no"), Reply("done"))
    alone.append(ToolResult(error="too late", call=2, late=late))
    assert kinds(alone) == {"tool_error": 1}
    assert projections.runs(alone).completed == 1


def test_a_call_made_inside_a_tool_is_reported(alone):
    def inner():
        raise TimeoutError("no answer")

    def outer():
        with pytest.raises(TimeoutError):
            alone.call(inner, {})

    with alone.run("go"):
        alone.call(outer, {})
        alone.reply("done")
    (group,) = projections.failures(alone)
    assert (group.tool, group.pattern, group.recovered) == ("inner", "TimeoutError: no answer", 1)


def test_a_reply_that_is_cut_off_recovers_only_if_a_whole_one_follows(alone):
    alone.append(UserTurn("a"), Reply("hal", stop="length"), Reply("f", stop="end"))
    alone.append(UserTurn("b"), Reply("", stop="refusal"))
    assert [(g.kind, g.pattern, g.recovered) for g in projections.failures(alone)] == [
        ("cut_off", "the model refused", 0),
        ("cut_off", "the reply reached the token limit", 1),
    ]


def test_a_loop_is_the_same_call_three_times_in_one_run(alone):
    alone.append(UserTurn("a"), *used("t", a=1, b=2), *used("t", a=1, b=2), *used("t", a=2, b=2))
    alone.append(UserTurn("b"), *used("t", a=1, b=2), *used("u", a=1, b=2), *used("t", b=2, a=1))
    assert kinds(alone) == {}
    alone.append(*used("t", a=1, b=2), *used("t", a=1, b=2))
    assert kinds(alone) == {"loop": 1}


def test_a_rule_of_ones_own_decides_what_an_error_is_for_that_report_only(log, chat):
    chat.append(UserTurn("a"), *used("t", "Error: fine by us"), *used("stock", {"ok": False}))
    (group,) = projections.failures(log, is_error=lambda result: result.name == "stock")
    assert group.examples[0].message == '{"ok": false}'
    assert [group.tool for group in projections.failures(log)] == ["t"]


def test_secrets_are_masked_even_where_the_text_is_cut(alone):
    text = f"{'word ' * 37}{KEY}"
    alone.append(UserTurn(text, {"api_key": KEY}), *used("t", f"Error: {text}"), Failure(KEY))
    assert KEY[:8] not in repr([projections.failures(alone), projections.runs(alone)])


def test_runs_and_failures_by_day_and_latency_by_tool(log, chat):
    chat.append(UserTurn("a"), Failure("boom"), ToolCall("t", {}), at=day(1))
    projections.refresh(log)
    chat.append(ToolResult("ok", name="t", duration=20), at=day(1))
    timed = [event for n in range(1, 20) for event in used("t", duration=n, n=n)]
    chat.append(UserTurn("b"), *timed, *used("untimed"), Reply("done"), at=day(3))
    assert days(ReportScope(journal_of(log))) == {
        day(1).date(): {"unfinished": 1, "failures": 1},
        day(3).date(): {"completed": 1},
    }
    assert latencies(ReportScope(journal_of(log))) == {"t": Latency(timed=20, median=10.5, p95=19)}


LIMIT = kernel.Instructions("한도는 1회 2만 원입니다."), UserTurn("10번이면 얼마야?")


@pytest.mark.parametrize(
    ("events", "message"),
    [
        ([*used("other"), Reply("200만 원입니다.")], "states 200만"),
        ([*used("calculator", 200000), Reply("20만 원입니다.")], None),
        ([*used("calculator", {"sum": 1234}), Reply("About $1.2k, or 20,000 won.")], None),
        ([*used("calculator", 15000), Reply("3만 원"), Reply("네, 3만 원")], "states 3만"),
        ([Reply("200만 원입니다.")], None),
        ([Reply("200만 원인지 볼게요."), *used("calculator", 200000)], None),
        ([Reply("200만 원입니다."), UserTurn("정말?"), *used("t", 2000000)], "states 200만"),
    ],
)
def test_a_figure_is_unbacked_if_nothing_before_it_gave_it(alone, events, message):
    alone.append(*LIMIT, *events)
    found = [group.examples[0].message for group in projections.failures(alone, unbacked=True)]
    assert found == ([message] if message else [])
    assert "unbacked_number" not in projections.failures(alone).by_kind


def test_an_unbacked_figure_counts_in_its_period_and_once_among_forks(log, chat):
    chat.append(*LIMIT, *used("t"), Reply("200만 원"), at=day(1))
    chat.append(UserTurn("또"), Reply("300만 원"), at=day(5))
    fork = chat.fork()
    fork.reply("네")
    assert kinds(log, unbacked=True) == kinds(fork, unbacked=True) == {"unbacked_number": 2}
    assert kinds(log, unbacked=True, since=day(3)) == {"unbacked_number": 1}
