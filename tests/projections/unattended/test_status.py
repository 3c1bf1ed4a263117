import json
import threading
from concurrent.futures import ThreadPoolExecutor

import kernel
import projections
from tests.projections.unattended.stories import failed, killed, serve


def sessions(found):
    lists = {name: getattr(found, name) for name in ("held", "uncertain", "crashed", "running")}
    return {name: [item.session for item in items] for name, items in lists.items() if items}


def test_it_tells_dead_workers_from_live_ones(target, log):
    began, go_on = threading.Event(), threading.Event()
    killed(target, "in the model", "model")
    killed(target, "in a tool", "tool")
    serve(log.session("held"), "Refund", hold=["refund"])
    serve(log.session("done"), "Refund")
    log.session("no worker").user("Hello")
    with log.session("left on purpose").run("Hello"):
        pass
    with ThreadPoolExecutor() as pool:
        pool.submit(
            serve, log.session("live"), "Refund", tool=lambda order: began.set() or go_on.wait(30)
        )
        began.wait(30)
        with kernel.open(target, read_only=True) as reader:
            found = projections.status(reader)
        go_on.set()
    assert sessions(found) == {
        "held": ["held"],
        "uncertain": ["in a tool"],
        "crashed": ["in the model", "in a tool"],
        "running": ["live"],
    }


def test_a_crash_is_a_failure_until_and_after_its_run_completes(target, log):
    def crashes(**filters):
        groups = projections.failures(log, kind="crashed", **filters)
        return [(group.count, group.recovered) for group in groups]

    killed(target, "a", "model")
    killed(target, "b", "model")
    assert (crashes(), crashes(user="kim")) == ([(2, 0)], [])
    serve(log.session("a"))
    serve(log.session("b"), "Something else")
    assert crashes() == [(2, 1)]
    projections.refresh(log, rebuild=True)
    assert (crashes(), sessions(projections.status(log))) == ([(2, 1)], {})


def test_a_failure_from_before_is_news_only_if_it_is_rising(log):
    for at, failing in ("30h", {"rising": 1, "steady": 9}), ("1h", {"rising": 30, "steady": 9}):
        errors = [error for error, count in failing.items() for _ in range(count)]
        ends = [*map(kernel.Failure, errors), *[kernel.Reply("Hi.")] * (60 - len(errors))]
        for end in ends:
            log.session().append(kernel.UserTurn("Hello"), end, at=at)
    (group,) = projections.status(log).failures
    assert (group.pattern, group.new, group.trend) == ("rising", False, "up")


def test_a_run_whose_worker_died_after_holding_a_call_only_waits_for_approval(target, log):
    killed(target, "a", "model")
    (chat := log.session("a")).append(kernel.Reply(""), kernel.ToolCall("refund", {}))
    assert sessions(projections.status(log)) == {"crashed": ["a"]}
    chat.run_tools({"refund": print}, hold=["refund"])
    assert sessions(projections.status(log)) == {"held": ["a"]}


def test_a_held_call_stays_whatever_follows_until_it_is_undone_or_erased(log):
    for id in ("undone", "erased"):
        serve(chat := log.session(id), "Refund", hold=["refund"])
        chat.user("Any news?")
        chat.reply("Not yet.")
    assert sessions(projections.status(log)) == {"held": ["undone", "erased"]}
    assert len(projections.sessions(log, unfinished=True)) == 2
    log.session("undone").undo(2)
    log.erase(session="erased")
    assert sessions(projections.status(log)) == {}
    assert projections.sessions(log, unfinished=True) == []


def test_imported_history_does_not_crowd_it(log, tmp_path):
    call = {"id": "1", "type": "function", "function": {"name": "refund", "arguments": "{}"}}
    asks = {"role": "assistant", "tool_calls": [call]}
    error = {"role": "tool", "tool_call_id": "1", "content": "Error: no such order"}
    history = [{"role": "user", "content": "Refund"}, asks, error, asks]
    (file := tmp_path / "old.json").write_text(json.dumps(history))
    kernel.import_files(log, file)
    found = projections.status(log)
    assert (sessions(found), found.failures) == ({}, [])
    failed(log.session("today"), ValueError("Oops"))
    assert [group.kind for group in projections.status(log).failures] == ["run_failed"]
