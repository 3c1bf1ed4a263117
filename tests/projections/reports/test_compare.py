import random
from datetime import timedelta

import pytest

import kernel
import projections
from kernel import Failure, Reply, Score, Usage, UserTurn
from projections.reports.measures import Rate, differ
from tests.projections.reports.stories import day, used


def play(log, prompt, runs, chance, *, timeouts=0.02, seconds=1.0, liked=0.8, at=None):
    """Runs with up to three calls, which fail together, and a few other causes of failure."""
    events = []
    for run in range(1, runs + 1):
        events.append(UserTurn("hi", tags={"prompt": prompt}))
        down = chance.random() < timeouts
        for call in range(chance.randrange(4)):
            other = chance.choice(["Error: locked", "Error: no stock", *["ok"] * 40])
            output = f"Error: timed out after {run} ms" if down else other
            events += used("find", output, duration=chance.lognormvariate(-2, 1), n=call)
        tokens = Usage(int(chance.lognormvariate(7, 1)), 50)
        took = seconds * chance.lognormvariate(0, 0.8)
        reply = Reply("so", model="gpt-4o", usage=tokens, duration=took)
        events.append(Failure("overloaded") if chance.random() < 0.02 else reply)
        events.append(Score("thumbs", 1 if chance.random() < liked else -1, run))
    log.session(f"{prompt}-{at}").append(*events, at=at)


def test_a_planted_regression_is_the_first_difference(log):
    chance = random.Random(1)
    play(log, "v7", 300, chance)
    play(log, "v8", 300, chance, timeouts=0.23, seconds=5, liked=0.5)
    found = projections.compare(log, by="tag:prompt")
    first, *others = found.differences
    assert (first.tool, first.pattern) == ("find", "Error: timed out after <n> ms")
    assert (first.before, first.value, first.supported) == ("v7", "v8", True)
    assert first.rate > 5 * first.rate_before
    assert others
    assert not any(difference.supported for difference in others)
    assert [row.differs for row in found] == [[], ["tool_error_rate", "model_time", "score:thumbs"]]


def test_a_small_trial_between_two_versions_hides_nothing(log):
    chance = random.Random(1)
    play(log, "v7", 100, chance)
    play(log, "trial", 6, chance)
    play(log, "v8", 100, chance, timeouts=0.5)
    found = projections.compare(log, by="tag:prompt")
    assert [row.before for row in found] == [None, "v7", "v7"]
    assert "tool_error_rate" in found.rows[2].differs


def test_equal_versions_are_rarely_said_to_differ():
    claims, days = 0, [day(1) + timedelta(days=seed) for seed in range(100)]
    with kernel.open(":memory:") as log:
        for seed, at in enumerate(days):
            chance = random.Random(seed)
            play(log, "a", chance.choice([6, 20, 40]), chance, timeouts=0.1, at=at)
            play(log, "b", 40, chance, timeouts=0.1, at=at)
        for at in days:
            found = projections.compare(log, by="tag:prompt", since=at, until=at.date())
            claims += bool(found.rows[1].differs or any(d.supported for d in found.differences))
    assert claims <= 5


def test_few_runs_support_nothing_however_many_calls_they_made():
    assert not differ(Rate.of([(0, 500)] * 5), Rate.of([(500, 500)] + [(0, 500)] * 4), 1)
    assert not differ(Rate.share(0, 3000), Rate.share(1, 1), 1)
    assert not differ(Rate.share(0, 3000), Rate.share(1, 10), 1)
    assert differ(Rate.share(0, 30), Rate.share(20, 30), 20)


def test_a_row_has_the_figures_of_its_runs(log):
    reply = Reply("ok", model="gpt-4o", usage=Usage(1000, 100), duration=2.0)
    chat = log.session("a")
    chat.append(UserTurn("1", tags={"prompt": "v1"}), *used("f", "Error: x", duration=1), at=day(1))
    chat.append(*used("f", duration=3, n=2), reply, at=day(3))
    chat.append(UserTurn("2", tags={"prompt": "v1"}), Failure("", "CancelledError"), at=day(3))
    chat.append(UserTurn("3"), Reply("ok", model="mine", usage=Usage(5, 5)), at=day(3))
    chat.score("thumbs", -1, run=1)
    chat.score("thumbs", "미정", run=2)
    chat.fork()

    untagged, row = projections.compare(log, by="tag:prompt")
    assert (untagged.value, untagged.runs, untagged.cost) == (None, 1, None)
    assert (row.runs, row.completed, row.failed, row.hung_up, row.unfinished) == (2, 1, 1, 1, 0)
    assert (row.tool_calls, row.tool_errors, row.tool_error_rate) == (2, 1, 0.5)
    assert (row.input, row.cost) == (1000, projections.usage(log, tags={"prompt": "v1"}).cost)
    assert (row.model_time.median, row.tool_time.median, row.tool_time.p95) == (2, 2, 3)
    assert (row.scores["thumbs"].mean, row.scores["thumbs"].words) == (-1, {"미정": 1})
    assert [row.value for row in projections.compare(log)] == [None, "gpt-4o", "mine"]
    # The run that began in the period counts whole.
    (first,) = projections.compare(log, by="day", until="2026-03-01")
    assert (first.value, first.input, first.tool_calls) == ("2026-03-01", 1000, 2)
    assert projections.compare(log, since=day(9)).rows == []


def test_a_word_that_only_one_version_got_is_a_difference(log):
    for prompt, word in ("v1", "good"), ("v2", "bad"):
        turn = UserTurn("hi", tags={"prompt": prompt})
        log.session(prompt).append(*(e for n in range(20) for e in (turn, Score("w", word, n + 1))))
    assert projections.compare(log, by="tag:prompt").rows[1].differs == ["score:w"]


@pytest.mark.parametrize("by", ["prompt", "tag:", None])
def test_what_cannot_be_compared_by_is_refused(path, by):
    with kernel.open(path) as log, pytest.raises(kernel.InvalidInput, match="tag:prompt"):
        projections.compare(log, by=by)


def test_failures_are_set_against_the_period_before(log):
    chance = random.Random(2)
    play(log, "v1", 50, chance, timeouts=1, at=day(2) - timedelta(days=7))
    play(log, "v1", 200, chance, timeouts=0.05, at=day(2))
    play(log, "v1", 100, chance, timeouts=0.5, at=day(4))
    period = {"since": "2026-03-03", "until": "2026-03-04"}
    first, *others = projections.failures(log, **period)
    (before,) = (
        group
        for group in projections.failures(log, since="2026-03-01", until="2026-03-02")
        if group.pattern == first.pattern
    )
    assert (first.trend, first.new) == ("up", False)
    assert (first.count_before, first.rate_before) == (before.count, before.rate)
    assert (before.rate_before, before.count_before, before.trend) == (None, 0, None)
    assert {group.trend for group in others} == {None}


def test_failures_can_be_of_one_tool_or_kind(chat):
    chat.append(UserTurn("1"), *used("a", "Error: x"), *used("b", "Error: y"), Failure("boom"))
    assert [group.tool for group in projections.failures(chat, tool="b")] == ["b"]
    assert [tool.tool for tool in projections.failures(chat, tool="b").tools] == ["b"]
    failed = projections.failures(chat, kind="run_failed")
    assert (failed.total, [tool.errors for tool in failed.tools]) == (1, [1, 1])
    with pytest.raises(kernel.InvalidInput, match="tool_error"):
        projections.failures(chat, kind="error")


def test_a_client_that_hangs_up_is_told_from_a_fault(chat):
    def answer():
        with chat.run("hi"):
            yield "a first piece"

    for _ in range(2):
        pieces = answer()
        next(pieces)
        pieces.close()
    chat.append(UserTurn("again"), Failure("boom"))
    found = projections.failures(chat.log)
    assert [(group.kind, group.count) for group in found] == [("run_failed", 1), ("hung_up", 2)]
    for source in chat, chat.log:
        failed = projections.runs(source)
        assert (failed.failed, failed.hung_up) == (3, 2)
        assert [run.hung_up for run in failed] == [False, True, True]


def test_runs_can_be_chosen_by_status_and_show_where_the_time_went(chat):
    chat.append(UserTurn("1"), *used("f", duration=0.5), Reply("ok", duration=2.0))
    chat.append(UserTurn("2"), *used("f"), *used("g"), Failure("boom"))
    found = projections.runs(chat.log, status="completed")
    assert (found.total, found.failed, found.tool_calls) == (1, 0, 1)
    assert [(run.run, run.model_time, run.tool_time) for run in found] == [(1, 2, 0.5)]
    spent = projections.usage(chat.log, by="run")
    assert [(row.model_time, row.tool_time) for row in spent] == [(2, 0.5), (None, None)]
    with pytest.raises(kernel.InvalidInput, match="completed"):
        projections.runs(chat, status="ok")


@pytest.mark.parametrize(
    ("tz", "date", "start", "hours"),
    [
        ("Asia/Seoul", "2026-03-02", "2026-03-01T15:00Z", 24),
        ("Asia/Kathmandu", "2026-03-02", "2026-03-01T18:15Z", 24),
        ("America/New_York", "2026-03-08", "2026-03-08T05:00Z", 23),
        ("Australia/Lord_Howe", "2026-04-05", "2026-04-04T13:00Z", 24.5),
    ],
)
def test_a_day_is_the_readers_own(chat, tz, date, start, hours):
    start, second = kernel.inputs.moment(start), timedelta(seconds=1)
    end = start + timedelta(hours=hours)
    for at in start - second, start, end - second, end:
        chat.append(UserTurn("hi"), *used("f"), Reply("ok"), at=at)
    days = projections.usage(chat.log, by="day", tz=tz).rows
    assert [(row.replies, row.tool_calls) for row in days] == [(1, 1), (2, 2), (1, 1)]
    assert str(days[1].day) == projections.compare(chat, by="day", tz=tz).rows[1].value == date
    found = projections.runs(chat.log, since=date, until=date, tz=tz)
    assert [f"{run.at:%F %T}" for run in found] == [f"{date} 23:59:59", f"{date} 00:00:00"]
