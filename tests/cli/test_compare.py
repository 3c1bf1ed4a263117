import random

import pytest

import kernel
from kernel import Failure, Reply, ToolCall, UserTurn
from tests.projections.reports.stories import day, used
from tests.projections.reports.test_compare import play


@pytest.fixture
def ask(cli, path):
    with kernel.open(path) as log:
        log.session("a").append(
            *(UserTurn("fine"), *used("find"), Reply("ok")),
            *(UserTurn("bad"), *used("find", n=1), *used("pay", "Error: declined")),
            *(ToolCall("mail", {}), Failure("boom")),
            at=day(1, hour=23),
        )
    return lambda *words: cli(*words, "--log", path)


def test_a_comparison_marks_what_is_more_than_noise(ask, path):
    with kernel.open(path) as log:
        play(log, "v7", 200, random.Random(1))
        play(log, "v8", 200, random.Random(2), timeouts=0.3)
    lines = ask("compare", "--by", "tag:prompt").out.splitlines()
    assert lines[0].split() == ["tag:prompt", "(none)", "v7", "v8"]
    assert [line[:15] for line in lines if line.endswith("*")] == ["tool error rate"]
    assert "worse" in next(line for line in lines if line.endswith("*"))
    first, second = [line for line in lines if line.startswith("v7 → v8")][:2]
    assert "worse" in first
    assert "timed out" in first
    assert "may be noise" in second
    row = ask("compare", "--by", "day", "--json").json["rows"][0]
    assert {"value", "runs", "completed", "tool_calls", "tool_errors", "cost", "scores"} <= {*row}


def test_a_run_is_scored_and_found_by_its_score(ask):
    assert ask("score", "a", "thumbs", "-1", "--run", 1).out == "Scored run 1 of a: thumbs=-1.\n"
    assert ask("score", "a", "tone=rude", "--comment", "why", "--json").json["event"]["run"] == 2
    (run,) = ask("runs", "--score", "thumbs=-1", "--json").json["latest"]
    assert (run["run"], run["scores"]) == (1, {"thumbs": -1})
    assert "tone=rude for run 2: why" in ask("replay").out


def test_true_and_false_are_the_numbers_that_python_stores_for_them(ask):
    assert ask("score", "a", "passed", "false", "--json").json["event"]["value"] == 0
    ask("score", "a", "passed", "1")
    assert ask("runs", "--score", "passed=True", "--json").json["total"] == 1


@pytest.mark.parametrize("command", ["runs", "sessions", "failures", "replay", "tail"])
def test_times_are_shown_in_the_readers_zone(ask, command):
    assert "03-02 08:00" in ask(command, "--tz", "Asia/Seoul").out
    assert "03-01 23:00" in ask(command).out


def test_a_replay_can_begin_late_or_show_only_what_went_wrong(ask):
    def seqs(*options):
        return [record["seq"] for record in ask("replay", "--json", *options).lines]

    assert seqs("--from", 9) == [9, 10, 11]
    assert seqs("--errors") == [5, 8, 9, 10, 11]
    assert "Error: declined" in ask("replay", "--errors").out
    assert ask("replay", "--errors", "--run", 1).out == "No errors.\n"
    assert "ends at event 11" in ask("replay", "--from", 12).err


@pytest.mark.parametrize(
    "words",
    [
        "compare --by prompt",
        "runs --tz Seoul",
        "runs --score thumbs",
        "runs --status ok",
        "failures --kind oops",
        "score a thumbs",
        "score a thumbs --jsno",
        "replay --errors --to openai",
        "replay --from 5 --upto 2",
    ],
)
def test_wrong_usage_is_one_line_and_exit_2(ask, words):
    printed = ask(*words.split())
    assert (printed.code, printed.err.count("\n")) == (2, 1)


@pytest.mark.parametrize("command", ["failures", "runs", "usage", "sessions", "compare"])
def test_a_filter_that_nothing_has_is_no_all_clear(ask, path, command):
    with kernel.open(path) as log:
        log.session("b", user="kim").append(UserTurn("hi", {"prompt": "v7"}), *used("find"))
    for flag, value, said in [
        ("--tag", "promt=v7", 'No run has a tag "promt". The tags are: prompt.'),
        ("--tag", "prompt=v8", "The values of prompt are: v7."),
        ("--user", "kin", "The users are: kim."),
        ("--score", "thumbs=1", "The log has no scores."),
    ]:
        printed = ask(command, flag, value)
        assert (printed.code, printed.out, said in printed.err) == (1, "", True)
    printed = ask(command, "--tag", "promt=v7", "--json")
    assert (printed.code, "promt" in printed.err, printed.json is None) == (0, True, False)
    exact = ask(command, "--tag", "prompt=v7", "--user", "kim")
    assert ask(command, "--tag", "prompt = v7", "--user", "kim ") == exact and not exact.err
    assert "No run matches" in ask(command, "--until", "2020-01-01").err
