"""A run's life where it meets approvals, other workers, erasure and the event loop."""

import asyncio
import contextlib
import json
import threading

import pytest

import kernel
import projections
from kernel import Late, Reply, ToolCall, ToolResult, UserTurn
from kernel.log import journal_of
from kernel.upkeep.recover import recover
from tests import processes


def model(messages):
    assert messages[-1]["role"] != "assistant"
    if messages[-1]["content"] != "Ship it.":
        return {"role": "assistant", "content": "Noted."}
    call = {"id": "1", "type": "function", "function": {"name": "ship", "arguments": "{}"}}
    return {"role": "assistant", "tool_calls": [call]}


@pytest.fixture
def shipped():
    return []


@pytest.fixture
def serve(chat, shipped):
    def serve(text=None, hold=None, **options):
        with contextlib.suppress(kernel.OpenCalls), chat.run(text, **options) as run:
            while not run.done:
                chat.run_tools({"ship": lambda: shipped.append(1) or "parcel 7"}, hold=hold)
                context = projections.context(chat, budget=8000)
                chat.record(model(**context.to("openai")), context=context)
        return run

    return serve


def statuses(log):
    return [run.status for run in projections.runs(log)][::-1]


def last_message(chat, **options):
    return projections.context(chat, **options).to("openai")["messages"][-1]


def test_nothing_after_the_final_reply_reopens_a_run(chat, serve):
    with pytest.raises(OSError), chat.run("Hello.", key="k") as run:
        chat.reply("Hi.")
        assert run.done
        chat.call(lambda: "mailed")
        raise OSError
    assert type(next(chat.events(last=1)).event) is kernel.Failure
    assert serve("Hello.", key="k").done
    assert (statuses(chat.log), projections.failures(chat).total) == (["completed"], 0)


def test_a_loop_that_acts_on_a_reply_with_a_call_of_its_own_goes_on(chat):
    with chat.run("Weather?") as run:
        assert not run.done
        chat.reply("Action: look")
        chat.call(lambda: "rain")
        assert not run.done


def test_a_failed_generation_ends_the_loop(chat, serve):
    chat.append(UserTurn("Hello."), Reply("Hi", stop="error"), ToolCall("ship", {}))
    assert serve().done and statuses(chat.log) == ["failed"]


@pytest.mark.parametrize("options", [{}, {"past_tools": False}, {"turns": 1}])
def test_a_call_that_is_allowed_later_runs_and_the_user_hears_of_it(chat, serve, shipped, options):
    serve("Ship it.", hold=["ship"])
    answered = serve("Any news?")
    assert [call.held for call in answered.waiting] == [True]
    assert "waiting for a person" in projections.history(chat).transcript()
    chat.settle(answered.waiting[0].seq, allow=True)
    assert answered.done and statuses(chat.log)[-1] == "unfinished"
    with chat.run() as run:
        assert not run.done and run.waiting == []
        with pytest.raises(kernel.OpenCalls):
            projections.context(chat)
        chat.run_tools({"ship": lambda: shipped.append(1) or "parcel 7"})
        notice = last_message(chat, **options)
        assert notice["role"] == "user" and "parcel 7" in notice["content"]
    serve()
    assert (shipped, statuses(chat.log)[-1]) == ([1], "completed")


def test_an_allowed_call_runs_though_other_turns_come_first(target, chat, serve, shipped):
    serve("Ship it.", hold=["ship"])
    chat.settle(chat.pending()[0].seq, allow=True)
    chat.append(UserTurn("One."), Reply("Yes."), UserTurn("Two."), Reply("Yes."))
    journal_of(chat.log).cache.clear()
    serve("Three.")
    assert shipped == [1]


def test_settling_an_older_call_changes_no_run(chat, serve):
    serve("Ship it.", hold=["ship"])
    serve("Any news?")
    chat.settle(chat.pending()[0].seq, output="by hand")
    assert serve().done and statuses(chat.log) == ["unfinished", "completed"]


def test_a_replaced_worker_stops_and_its_reply_stays_outside(log, chat):
    with pytest.raises(kernel.Conflict), chat.run("First.") as run:
        context = projections.context(chat)
        with log.session("chat").run("Second."):
            log.session("chat").reply("Second answer.")
        assert not run.done
        for step in (lambda: chat.run_tools([]), lambda: projections.context(chat)):
            with pytest.raises(kernel.Conflict):
                step()
        chat.record({"role": "assistant", "content": "First answer."}, context=context)
    (late,) = chat.events(last=1)
    assert (late.event.run, late.event.reply.text) == (1, "First answer.")
    assert "First answer" not in projections.history(chat).transcript()
    assert projections.usage(log).replies == 2


def test_a_replaced_workers_exception_fails_its_own_run_and_is_masked(target):
    with kernel.open(target, redact=True) as log:
        with pytest.raises(OSError), log.session().run("First."):
            with log.session().run("Second."):
                log.session().reply("Done.")
            raise OSError("password=hunter2hunter2")
        (late,) = log.session().events(last=1)
        assert type(late.event) is Late and "hunter2" not in repr(late)
        assert statuses(log) == ["failed", "completed"]


def test_a_turn_from_inside_the_block_moves_it_on(chat):
    with chat.run("First.") as run:
        chat.user("And this.")
        chat.record(model([{"role": "user", "content": ""}]), context=projections.context(chat))
        assert run.done


def test_a_worker_does_not_answer_a_run_that_another_has_finished(target, chat):
    with pytest.raises(kernel.Conflict, match="finished"), chat.run("Hello.") as run:
        assert not run.done
        with kernel.open(target) as other:
            other.session("chat").reply("Hi.")
        projections.context(chat)


def test_a_key_of_another_append_is_refused(chat):
    chat.append(kernel.Custom("paid"), key="order-7")
    with pytest.raises(kernel.InvalidInput, match="no user turn"), chat.run("Hi", key="order-7"):
        pass


def test_a_busy_session_rejects_until_its_worker_leaves_or_dies(target, log, chat):
    def worker(_):
        with kernel.open(target) as other, other.session("chat").run("Hello."):
            processes.kill()

    with chat.run("Hello."), chat.run(busy="wait"), kernel.open(target) as other:
        second = other.session("chat").run("Me too.", busy="reject")
        with pytest.raises(kernel.Busy), second:
            pass
    assert len(list(chat.events())) == 1
    processes.together(1, worker)
    with chat.run("Now.", busy="wait") as run:
        assert run.number == 3


def test_duplicates_that_wait_call_the_model_once(log):
    asked = []

    async def handle():
        chat = log.session("chat")
        async with chat.run("Hello.", key="m1", busy="wait") as run:
            while not run.done:
                context = await projections.acontext(chat)
                asked.append(await asyncio.sleep(0.02))
                await chat.arecord({"role": "assistant", "content": "Hi."}, context=context)

    async def main():
        await asyncio.gather(*(handle() for _ in range(5)))

    asyncio.run(main())
    assert len(asked) == 1


def test_the_event_loop_goes_on_while_another_writer_has_the_lock(target, chat):
    held, release = threading.Event(), threading.Event()

    def hold():
        with kernel.open(target) as other, journal_of(other).store.exclusive("chat"):
            held.set()
            release.wait(20)

    async def main():
        write = asyncio.create_task(chat.aappend(UserTurn("Hello.")))
        await asyncio.sleep(0.05)
        assert not write.done()
        release.set()
        return await write

    threading.Thread(target=hold).start()
    held.wait(20)
    assert asyncio.run(main())[0].seq == 1


@pytest.mark.filterwarnings("ignore::kernel.DamageWarning")
@pytest.mark.parametrize("lost", [b"Send it", b"to-busan", None])
@pytest.mark.parametrize("recovered", [False, True])
def test_a_lost_turn_or_call_is_not_made_again(path, lost, recovered):
    sent = []

    def job():
        with kernel.open(path) as log, contextlib.suppress(kernel.UncertainCall):
            with log.session().run("Send it", key="k"):
                log.session().call(lambda where: sent.append(where), {"where": "to-busan"})
            log.session().user("Later.")

    job()
    if lost:
        path.write_bytes(path.read_bytes().replace(lost, lost[:-1] + b"#"))
    else:
        with kernel.open(path) as log:
            log.erase(session="default", seq=2)
    if recovered:
        recover(path)
    with contextlib.suppress(kernel.Conflict):
        job()
    assert sent == ["to-busan"]


def test_nothing_written_after_a_users_erasure_belongs_to_nobody(log):
    log.session("kiosk", user="kim").append(UserTurn("Look."), ToolCall("look", {}))
    with pytest.raises(kernel.Conflict, match="has been erased"):
        log.session("kiosk").run_tools({"look": lambda: log.erase(user="kim") and "private"})
    assert "private" not in repr(list(log.read()))
    with pytest.raises(kernel.WrongUser, match="erased"):
        log.session("kiosk").user("Who am I?")
    assert log.session("kiosk", user="lee").user("Hello.")


@pytest.mark.parametrize("end", ["settle", "deny", "undo", "unknown tool"])
def test_real_arguments_go_when_their_call_ends(path, end):
    with kernel.open(path, redact=True) as log, kernel.open(path) as other:
        chat, elsewhere = log.session(), other.session()
        chat.append(UserTurn("In."), ToolCall("log_in", {"password": "hunter2hunter2"}))
        assert journal_of(log).unmasked
        {
            "settle": lambda: chat.append(ToolResult("ok", call=2)),
            "deny": lambda: (elsewhere.settle(2, allow=False), chat.pending()),
            "undo": chat.undo,
            "unknown tool": lambda: chat.run_tools([]),
        }[end]()
        assert not journal_of(log).unmasked


def test_a_child_is_the_same_when_asked_again_and_goes_with_its_parent(log):
    chat = log.session("chat", user="kim")

    def research():
        child = chat.child("researcher")
        child.append(UserTurn("Secret plan?"), Reply("Found.", usage=kernel.Usage(7, 1)))
        child.child("reader").reply("Read.", usage={"input": 5})
        return [child.id, chat.child("researcher").id, child.user_id]

    chat.append(UserTurn("Go."), Reply("", usage=kernel.Usage(100, 1)), ToolCall("research", {}))
    (result,) = chat.run_tools([research])
    assert result.event.output == ["chat/researcher-3", "chat/researcher-3", "kim"]
    assert chat.child("researcher").id == "chat/researcher-1"
    assert projections.usage(chat).input == projections.usage(log).input == 112
    log.erase(session=chat.fork().id)
    assert "Secret plan" in repr(list(log.read()))
    log.erase(session="chat")
    assert "Secret plan" not in repr(list(log.read())) and log.verify().ok


def test_settings_are_stored_when_they_change_and_hold_no_key(chat):
    for temperature in (0, 0, 1):
        chat.user("Hello.")
        request = {"model": "m", "temperature": temperature, "extra_headers": {"key": "sk-1"}}
        context = projections.context(chat)
        (reply,) = chat.record(model(**context.to("openai")), context=context, request=request)
        assert reply.event.duration > 0
    stored = [r.event.data for r in chat.events() if isinstance(r.event, kernel.Settings)]
    assert json.dumps(stored) == json.dumps([{"model": "m", "temperature": t} for t in (0, 1)])
