import sqlite3
import sys
import threading
import time
from contextlib import closing
from datetime import timedelta
from itertools import pairwise
from pathlib import Path

import pytest
from apscheduler.executors.pool import ThreadPoolExecutor

import kernel
import projections
from kernel.log import journal_of
from projections.jobs import scheduler
from projections.jobs.config import specs_of
from projections.jobs.ledger import Ledger
from tests import processes
from tests.processes import note, noted, until
from tests.projections.jobs.history import ago, once, ran, recorded


def job(function=lambda: None, **timing):
    return {"mine": {"job": function, **(timing or {"every": "1h"})}}


def test_jobs_repeat_in_the_background_outside_the_users_counts(log):
    log.session("chat").user("hello")
    before, given = projections.refresh(log), []
    with projections.schedule(log, job(given.append, every="0.02s")):
        until(lambda: len(given) >= 3)
    assert set(given) == {log}
    assert len(recorded(log, "started")) == len(recorded(log, "ok")) == len(given)
    assert projections.refresh(log) == before
    assert [found.session for found in projections.sessions(log)] == ["chat"]
    assert not [t for t in threading.enumerate() if t.name.startswith(("kernel-job", "APSch"))]


def test_stopping_while_a_job_is_handed_over_is_quiet(path, monkeypatch, caplog):
    submit, handing_over = ThreadPoolExecutor.submit_job, threading.Event()

    def slowly(*arguments):
        handing_over.set()
        time.sleep(0.1)
        submit(*arguments)

    monkeypatch.setattr(ThreadPoolExecutor, "submit_job", slowly)
    with kernel.open(path) as log, projections.schedule(log, job()):
        until(handing_over.is_set)
    assert [record.message for record in caplog.records if record.exc_info] == []


def test_a_failing_job_stops_no_other_and_comes_again(path):
    def leak():
        raise ValueError("refused password=swordfish99")

    async def greet():
        return "hello"

    def started(name):
        return sum(claim.name == name for claim in recorded(log, "started"))

    functions = {"leak": leak, "exit": lambda: sys.exit(3), "greet": greet}
    jobs = {name: {"job": function, "every": "0.02s"} for name, function in functions.items()}
    with kernel.open(path) as log:
        with projections.schedule(log, jobs):
            until(lambda: all(started(name) >= 2 for name in jobs))
        assert [(found.status, found.detail) for found in Ledger(log).listed()] == [
            ("failed", "ValueError: refused password=[REDACTED]"),
            ("failed", "SystemExit: 3"),
            ("ok", "hello"),
        ]


@pytest.mark.parametrize("timing", [{"every": "1h"}, {"cron": "0 0 29 2 *"}])
def test_the_times_missed_while_down_run_once(log, timing):
    ran(log, "mine", ago(days=4000))
    assert [len(once(log, job(**timing))) for _ in range(2)] == [1, 0]


def test_a_new_cron_job_waits_for_its_time_which_can_be_missed(log):
    calls = []
    jobs = {name: {"job": lambda n=name: calls.append(n), "cron": "0 0 29 2 *"} for name in "ab"}
    Ledger(log).enter({"b": specs_of(jobs, Path())[1].timing}, ago(days=4000))
    with projections.schedule(log, jobs):
        until(lambda: calls)
    assert calls == ["b"]
    assert [outcome.name for outcome in once(log, jobs)] == ["a"]


def test_system_cron_on_the_same_interval_may_come_a_moment_early(log):
    ran(log, "mine", ago(minutes=59, seconds=30))
    assert [len(once(log, job())) for _ in range(2)] == [1, 0]


def test_processes_that_start_together_run_a_job_once(target, tmp_path):
    kernel.open(target).close()
    jobs = {
        name: {"job": lambda n=name: note(tmp_path / "ran", n), "every": "1h"} for name in "abc"
    }

    def work(_):
        with kernel.open(target) as log:
            once(log, jobs)

    assert processes.together(4, work) == [0] * 4
    assert sorted(noted(tmp_path / "ran")) == ["a", "b", "c"]


def test_schedulers_started_apart_share_the_due_times(target, tmp_path):
    runs = tmp_path / "ran"
    kernel.open(target).close()

    def work(number):
        until(lambda: len(noted(runs)) >= number)
        jobs = job(lambda: note(runs, number), every="0.1s")
        with kernel.open(target) as log, projections.schedule(log, jobs):
            until(lambda: len(noted(runs)) >= 8)

    assert processes.together(2, work) == [0, 0]
    with kernel.open(target) as log:
        dues = [claim.due for claim in recorded(log, "started")]
    assert len(dues) == len(noted(runs))
    assert min(b - a for a, b in pairwise(dues)) >= timedelta(seconds=0.1)


def test_only_one_of_two_claims_wins_even_without_the_mark(log):
    first, second = Ledger(log), Ledger(log)
    assert first.claim("mine", None, ago(), ago())
    assert second.claim("mine", None, ago(), ago()) is None


def test_a_job_that_outlasts_its_interval_is_not_overlapped_and_is_waited_for(log):
    entered, release = [], threading.Event()
    jobs = job(lambda: (entered.append(1), release.wait(60)), every="0.01s")
    with projections.schedule(log, jobs):
        until(lambda: entered)
        time.sleep(0.05)
        assert once(log, jobs) == []
        assert entered == [1]
        assert Ledger(log).listed()[0].status == "running"
        threading.Timer(0.05, release.set).start()
    assert Ledger(log).listed()[0].status == "ok"


def test_a_job_whose_scheduler_was_killed_failed_and_waits_for_its_next_time(target):
    kernel.open(target).close()
    pid = processes.start(lambda: once(kernel.open(target), job(lambda: processes.kill())))
    assert processes.wait(pid) == -9
    with kernel.open(target, read_only=True) as log:
        until(lambda: Ledger(log).listed()[0].status == "failed")
    with kernel.open(target) as log:
        (outcome,) = once(log, job())
        assert (outcome.status, "killed" in outcome.detail) == ("failed", True)
        assert once(log, job()) == []
        time.sleep(0.01)
        assert [outcome.status for outcome in once(log, job(every="0.01s"))] == ["ok"]


def test_a_scheduler_outlives_a_log_that_is_locked(path, monkeypatch, caplog):
    monkeypatch.setattr(scheduler, "_AFTER_ERROR", timedelta(seconds=0.01))
    calls = []
    with kernel.open(path, timeout=0.01) as log, closing(sqlite3.connect(path)) as other:
        scheduled = projections.schedule(log, job(lambda: calls.append(1)))
        other.execute("BEGIN IMMEDIATE")
        with scheduled:
            until(lambda: "job not recorded" in caplog.text)
            assert calls == []
            other.rollback()
            until(lambda: calls)


def test_the_last_outcome_is_found_without_reading_the_others(monkeypatch):
    with kernel.open(":memory:") as log:
        once(log, {"rare": {"job": lambda: "long ago", "every": "1w"}, **job()})
        for _ in range(300):
            ran(log, "mine", ago())
        ran(log, "mine", ago(), "failed")
        fetch, rows = journal_of(log).store.fetch, []
        monkeypatch.setattr(
            journal_of(log).store, "fetch", lambda *a: rows.extend(r := fetch(*a)) or r
        )
        assert [found.status for found in Ledger(log).listed()] == ["ok", "failed"]
        assert len(rows) < 60


@pytest.mark.filterwarnings("ignore::kernel.DamageWarning")
def test_a_damaged_claim_does_not_stop_the_job(path):
    with kernel.open(path) as log:
        ran(log, "mine", ago(days=1))
    path.write_bytes(path.read_bytes().replace(b'"started"', b'"stXrted"'))
    with kernel.open(path) as log:
        assert [len(once(log, job())) for _ in range(2)] == [1, 0]


def test_redaction_leaves_the_schedules_usable():
    jobs = {"password": {"job": lambda: None, "cron": "0 0 29 2 *"}}
    with kernel.open(":memory:", redact=True) as log:
        assert [len(once(log, jobs)) for _ in range(2)] == [1, 0]
        assert [found.name for found in Ledger(log).listed()] == ["password"]
