import pytest

import kernel
import projections
from kernel import Reply, Score, Usage, UserTurn
from tests.projections.reports.stories import outcomes, used

KEY = "sk-proj-" + "a1B2c3D4" * 6


def talk(chat, runs=2):
    for number in range(1, runs + 1):
        reply = Reply("ok", usage=Usage(number, 0))
        chat.append(UserTurn(f"q{number}"), *used("f", "Error: no"), reply)


def rated(source):
    return {(run.session, run.run): run.scores for run in projections.runs(source) if run.scores}


def test_the_latest_score_holds_and_every_report_filters_by_it(log):
    chat = log.session("a")
    talk(chat)
    talk(log.session("b"))
    chat.score("thumbs", 1, run=1)
    assert projections.runs(log, scores={"thumbs": 1}).total == 1
    chat.score("thumbs", -1.0, run=1, comment="wrong order")
    chat.score("tone", "친절")
    assert rated(log) == {("a", 1): {"thumbs": -1}, ("a", 2): {"tone": "친절"}}
    down = {"scores": {"thumbs": -1}}
    assert [run.run for run in projections.runs(log, **down)] == [1]
    assert (projections.failures(log, **down).total, projections.usage(log, **down).input) == (1, 1)
    assert [each.session for each in projections.sessions(log, **down)] == ["a"]
    assert projections.runs(log, scores={"thumbs": 1}).total == 0
    assert projections.runs(log, scores={"thumbs": -1, "tone": "친절"}).total == 0


def test_a_score_disturbs_no_run(chat):
    talk(chat, 1)
    with chat.run("next"):
        context = projections.context(chat)
        chat.log.session(chat.id).score("thumbs", -1, run=1, comment="unseen")
        assert projections.context(chat).to("openai") == context.to("openai")
        last = chat.record({"role": "assistant", "content": "done"}, context=context)[-1]
    chat.score("thumbs", True)
    assert outcomes(chat) == (2, 0, 0)
    assert chat.append(UserTurn("more"), expect=last.seq)


def test_an_undone_or_shared_run_is_scored_where_it_is_counted(log):
    chat = log.session("a")
    talk(chat, 3)
    fork = chat.fork(id="b")
    chat.undo()
    chat.score("own", 1, run=3)
    fork.score("early", 1, run=1)
    fork.score("late", 1)
    assert rated(log) == {("a", 3): {"late": 1, "own": 1}, ("a", 1): {"early": 1}}
    assert rated(fork) == {("b", 3): {"late": 1}, ("b", 1): {"early": 1}}


@pytest.mark.parametrize("value", [None, "", float("nan"), float("inf"), 10**400, [1]])
def test_what_is_no_score_is_refused(path, value):
    with kernel.open(path) as log, pytest.raises(kernel.InvalidInput, match="score"):
        log.session().score("thumbs", value)


def test_only_a_run_that_exists_can_be_scored(chat):
    with pytest.raises(kernel.NotFound, match="no current run"):
        chat.score("thumbs", 1)
    talk(chat)
    with pytest.raises(kernel.NotFound, match="no run 3"):
        chat.score("thumbs", 1, run=3)
    chat.append(Score("odd", 1, 2**70), Score("odd", 10**30, 1))
    assert rated(chat.log) == {(chat.id, 1): {"odd": str(10**30)}}


def test_scores_are_masked_exported_and_erased(target, tmp_path):
    with kernel.open(target, redact=True) as log, kernel.open(tmp_path / "other.db") as other:
        chat = log.session("a")
        talk(chat, 1)
        chat.score("why", "slow")
        last = chat.score("why", KEY, comment=f"it showed {KEY}")
        assert last.event == Score("why", "[REDACTED]", 1, "it showed [REDACTED]")
        kernel.export_log(log, tmp_path / "all.jsonl")
        kernel.import_files(other, tmp_path / "all.jsonl")
        assert rated(other) == rated(log) == {("a", 1): {"why": "[REDACTED]"}}
        log.erase(session="a", seq=last.seq)
        assert rated(log) == {("a", 1): {"why": "slow"}}
        assert log.verify().ok
