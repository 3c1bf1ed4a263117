import pytest

import kernel
import projections
from kernel import Reply, Summary, UserTurn
from tests.projections.jobs.history import ago, once, ran

OFTEN = {"every": "1h"}


def talk(chat, turns, at=None):
    for number in range(turns):
        chat.append(UserTurn(f"question {number} " * 30), Reply("answer " * 60), at=at)


def summaries(log):
    return [record for record in log.read() if isinstance(record.event, Summary)]


def test_compact_summarises_only_the_sessions_over_the_size(log):
    talk(log.session("long", user="kim"), 12)
    talk(log.session("short"), 1)
    (outcome,) = once(log, {"compact": {**OFTEN, "over": 1000}})
    assert outcome.detail == "compacted 1 session(s)"
    assert [record.session for record in summaries(log)] == ["long"]


def test_a_summariser_that_raises_fails_the_job_but_not_the_other_sessions():
    answers = [TimeoutError("slow"), *["They talked."] * 9]

    def flaky(text):
        if isinstance(answer := answers.pop(0), Exception):
            raise answer
        return answer

    with kernel.open(":memory:") as log:
        for name in "ab":
            talk(log.session(name), 12)
        (outcome,) = once(log, {"compact": {**OFTEN, "over": 1000, "summarize": flaky}})
        assert outcome.status == "failed"
        assert outcome.detail == "Compacted 1 session(s); 1 failed: TimeoutError: slow"
        assert [record.event.by for record in summaries(log)] == ["flaky"]


def test_refresh_report_and_verify_run_under_any_name(log, tmp_path):
    talk(log.session("new"), 2)
    talk(log.session("old"), 1, at=ago(days=30))
    jobs = {
        "refresh": OFTEN,
        "weekly": {**OFTEN, "job": "report", "out": "pages/week.html", "since": "7d"},
        "verify": OFTEN,
    }
    refreshed, _, verified = once(log, jobs, tmp_path)
    assert refreshed.detail == "caught up with 6 event(s)"
    assert "<dt>Runs</dt><dd>2</dd>" in (tmp_path / "pages/week.html").read_text("utf-8")
    assert log.verify(against=verified.detail.split()[-1]).ok


@pytest.mark.filterwarnings("ignore::kernel.DamageWarning")
def test_verify_and_backup_fail_on_a_changed_letter(path):
    with kernel.open(path) as log:
        log.session("chat").user("pay 100 dollars")
    path.write_bytes(path.read_bytes().replace(b"pay 100", b"pay 900"))
    with kernel.open(path) as log:
        outcomes = once(log, {"verify": OFTEN, "backup": OFTEN})
    assert [(o.status, "chat" in o.detail) for o in outcomes] == [("failed", True)] * 2


def test_backup_keeps_the_latest_copies(log, tmp_path):
    for _ in range(3):
        talk(log.session("chat"), 1)
        ran(log, "backup", ago(days=1))
        once(log, {"backup": {**OFTEN, "keep": 2, "path": "copies"}}, tmp_path)
    kept = []
    for file in sorted((tmp_path / "copies").glob("*.db")):
        with kernel.open(file, read_only=True) as copy:
            kept.append(len(list(copy.session("chat").events())))
    assert kept == [4, 6]


def test_backups_go_beside_the_log_by_default(path):
    with kernel.open(path) as log:
        once(log, {"backup": OFTEN})
    assert len(list((path.parent / "backups").glob("*.db"))) == 1


def test_retention_erases_idle_sessions_and_spares_notes(log):
    old = log.session("old")
    old.append(kernel.Note("We ship on Fridays.", "project"), at=ago(days=100))
    talk(old, 12, at=ago(days=100))
    talk(log.session("new"), 1)
    projections.compact(old, over=1000)
    (outcome,) = once(log, {"retention": {**OFTEN, "before": "90d"}})
    assert outcome.detail == "erased 25 event(s) in 1 session(s)"
    assert {r.session for r in log.read() if isinstance(r.event, UserTurn)} == {"new"}
    assert [note.text for note in projections.notes(log, "project")] == ["We ship on Fridays."]


@pytest.mark.parametrize(("status", "cleaned"), [("ok", False), ("failed", True)])
def test_retention_repeats_the_clean_up_only_after_a_failure(path, status, cleaned):
    with kernel.open(path) as log:
        talk(log.session("a-new-one"), 1)
        projections.refresh(log)
        ran(log, "retention", ago(days=1), status)
        once(log, {"retention": {**OFTEN, "before": "90d"}})
    derived = b"".join(file.read_bytes() for file in path.parent.glob("*-derived*"))
    assert (b"a-new-one" not in derived) == cleaned
