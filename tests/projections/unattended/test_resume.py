import asyncio
import time
from contextlib import suppress
from functools import partial

import pytest

import kernel
import projections
from tests import processes
from tests.projections.unattended.stories import failed, killed, serve


class InternalServerError(Exception):
    pass


def resumed(log, handler=serve, **options):
    return {r.session: (r.reason, r.status) for r in projections.resume(log, handler, **options)}


def test_it_goes_on_with_what_stopped_through_no_fault_of_its_own(target, log):
    killed(target, "crashed", "model")
    failed(log.session("overloaded"), InternalServerError("Overloaded."))
    failed(log.session("503"), RuntimeError("Error code: 503 - try again"))
    for id in ("allowed", "denied", "allowed later", "held"):
        serve(chat := log.session(id), "Refund", hold=["refund"])
        if id == "allowed later":
            chat.append(kernel.UserTurn("Any news?"), kernel.Reply("No."))
        if id != "held":
            chat.settle(chat.pending()[0].seq, allow=id != "denied")
    failed(log.session("a bug"), KeyError("order 503"))
    failed(log.session("limited"), kernel.LimitExceeded("Timeout of status 503"))
    log.session("no worker").user("Hello")
    killed(target, "undone", "model")
    serve(log.session("undone"), "Another")
    log.session("undone").undo()
    with log.session("left").run("Hello"):
        pass
    with log.session("live").run("Hello"):
        found = resumed(log)
    reasons = {"crashed": "crashed", "overloaded": "failed", "503": "failed"}
    reasons |= dict.fromkeys(["allowed", "denied", "allowed later"], "settled")
    assert found == {id: (reason, "completed") for id, reason in reasons.items()}
    assert resumed(log, pause=0) == {}


def test_an_uncertain_call_goes_through_its_check_or_waits_for_a_person(target, log):
    checked = kernel.tool(check=lambda call: "it was paid")(lambda order: pytest.fail("ran"))
    killed(target, "a", "tool")
    assert resumed(log, partial(serve, tool=checked)) == {"a": ("crashed", "completed")}
    killed(target, "b", "tool")
    (outcome,) = projections.resume(log, serve, tries=1)
    assert outcome.status == "unfinished" and "UncertainCall" in outcome.error
    assert resumed(log, tries=1, pause=0) == {}
    (chat := log.session("b")).settle(chat.pending()[0].seq, output="paid")
    assert resumed(log, tries=1) == {"b": ("settled", "completed")}


def test_tries_are_counted_in_the_log_with_a_growing_pause(target, log):
    def model():
        raise TimeoutError

    def tries(**options):
        with kernel.open(target) as restarted:
            found = projections.resume(restarted, partial(serve, model=model), **options)
        return [outcome.tries for outcome in found]

    failed(log.session(), TimeoutError())
    assert tries(since="2999-01-01") == []
    assert (tries(), tries()) == ([1], [])
    time.sleep(0.01)
    assert tries(pause=0.01) == [2]
    last = next(log.session().events(last=1)).at.timestamp()
    time.sleep(0.3)
    assert tries(pause=time.time() - last) == []  # It is four times that by now.
    assert (tries(pause=0), tries(pause=0)) == ([3], [])


def test_each_run_is_taken_by_one_of_many_workers(target, log, tmp_path):
    def handler(chat):
        processes.note(tmp_path / "taken", chat.id)
        serve(chat)

    def work(_):
        with kernel.open(target) as own:
            projections.resume(own, handler, pause=0)

    for number in range(12):
        failed(log.session(str(number)), ConnectionError())
    assert processes.together(4, work) == [0] * 4
    assert sorted(map(int, processes.noted(tmp_path / "taken"))) == list(range(12))


def test_an_async_handler_and_the_job(path, cli, tmp_path):
    async def handler(chat):
        async with chat.run():
            await chat.aappend(kernel.Reply("Done."))

    with kernel.open(path) as log:
        failed(log.session("a"), TimeoutError())
        with pytest.raises(kernel.InvalidInput, match="aresume"):
            projections.resume(log, handler)
        assert asyncio.run(projections.aresume(log, handler))[0].status == "completed"
        failed(log.session("b"), TimeoutError())
        with projections.schedule(log, {"resume": {"every": "0.05s", "handler": handler}}):
            processes.until(lambda: projections.runs(log).completed == 2)
        with pytest.raises(kernel.InvalidInput, match=r"jobs\.resume\.handler"):
            projections.schedule(log, {"resume": {"every": "1m"}}).__enter__()


def test_a_tool_that_ended_after_its_client_had_left_gets_its_reply(log, chat):
    with suppress(asyncio.CancelledError), chat.run("Refund"):
        _, call = chat.append(kernel.Reply(""), kernel.ToolCall("refund", {}))
        raise asyncio.CancelledError
    assert resumed(log) == {}
    chat.append(kernel.ToolResult("paid", call=call.seq, duration=1))
    assert resumed(log) == {"chat": ("settled", "completed")}
