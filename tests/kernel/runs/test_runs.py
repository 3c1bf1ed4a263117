import asyncio

import pytest

import kernel
from kernel import Failure, Reply, ToolCall, ToolResult, UserTurn


def events(chat):
    return [record.event for record in chat.events()]


def test_runs_are_numbered_across_restarts(target):
    for number in (1, 2, 3):
        with kernel.open(target) as log, log.session().run("hi", tags={"v": 7}) as run:
            assert (run.number, run.done) == (number, False)
            log.session().reply("hello")
            assert run.done
            assert events(log.session())[-2] == UserTurn("hi", {"v": "7"})


def test_a_run_is_not_done_while_a_call_is_open_or_the_reply_is_paused(chat):
    with chat.run("go") as run:
        for event in (ToolCall("t", {}, id="1"), Reply("early"), ToolResult("ok", id="1")):
            chat.append(event)
            assert not run.done
        chat.append(Reply("", stop="paused"))
        assert not run.done


@pytest.mark.parametrize("error", [ValueError("no"), KeyboardInterrupt()])
def test_what_escapes_a_run_is_recorded_and_the_run_can_go_on(chat, error):
    with pytest.raises(type(error)), chat.run("go"):
        raise error
    failure = events(chat)[-1]
    assert (type(failure), failure.error_type) == (Failure, type(error).__name__)
    assert "raise error" in failure.traceback
    with chat.run() as run:
        assert (run.number, run.done) == (1, False)


def test_a_conflict_pauses_a_run_without_failing_it(chat):
    with pytest.raises(kernel.Conflict), chat.run("go"):
        chat.append(Reply("stale"), expect=0)
    assert events(chat) == [UserTurn("go")]


def test_a_worker_does_not_fail_a_run_that_another_has_finished(log, chat):
    with pytest.raises(OSError), chat.run("go"):
        log.session("chat").reply("done")
        raise OSError
    assert events(chat)[-1] == Reply("done")
    with pytest.raises(OSError), chat.run("again"):
        chat.reply("done")
        raise OSError
    assert type(events(chat)[-1]) is Failure


def test_a_known_key_continues_its_run_and_never_a_later_one(chat):
    for _ in range(2):
        with chat.run("first", key="message-1") as run:
            assert (run.number, run.done) == (1, False)
    chat.user("second")
    with chat.run("first", key="message-1") as run:
        assert (run.number, run.done) == (1, True)
    assert len(events(chat)) == 2


def test_continuing_needs_a_run(chat):
    with pytest.raises(kernel.NotFound, match="Give its text"), chat.run():
        pass


def test_a_cancelled_async_run_is_recorded(chat):
    async def cancelled():
        async with chat.run("go"):
            asyncio.current_task().cancel()
            await asyncio.sleep(60)

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(cancelled())
    assert events(chat)[-1].error_type == "CancelledError"


def test_instructions_are_appended_only_when_they_differ(chat):
    assert [chat.system(text).seq for text in "aaba"] == [1, 1, 2, 3]


def test_usage_with_an_unknown_key_is_refused(chat):
    assert chat.reply("x", usage={"input": 3}).event.usage == kernel.Usage(input=3)
    with pytest.raises(kernel.InvalidInput, match="prompt_tokens"):
        chat.reply("x", usage={"prompt_tokens": 3})


@pytest.mark.parametrize("one_batch", [True, False])
def test_a_result_answers_the_latest_unanswered_call_with_its_id(chat, one_batch):
    given = [
        ToolCall("t", {}, id="x"),
        UserTurn("hm"),
        ToolCall("t", {}, id="x"),
        *[ToolResult("r", id="x")] * 3,
        ToolCall("a", {}),
        ToolCall("b", {}),
        ToolCall("a", {}),
        *[ToolResult("r", name=name) for name in "baa"],
    ]
    for batch in [given] if one_batch else [[event] for event in given]:
        chat.append(*batch)
    assert [e.call for e in events(chat) if type(e) is ToolResult] == [3, 1, None, 8, 7, 9]


def test_a_result_just_before_its_call_answers_it(chat):
    chat.append(ToolResult("r", id="x"), Reply(""), ToolCall("t", {}, id="x"))
    assert (events(chat)[0].call, chat.pending()) == (3, [])


@pytest.mark.parametrize(
    ("output", "failed"),
    [
        ("Error: no seat", True),
        ("  Traceback (most recent call last):", True),
        ("ValueError: bad", True),
        ('{"error": "down"}', True),
        ({"error": {"code": 5}}, True),
        ("No error was logged", False),
        ("Errors: 0", False),
        ("Error-free run", False),
        ('{"error": null}', False),
    ],
)
def test_a_result_with_no_flag_is_an_error_when_it_plainly_is(output, failed):
    assert ToolResult(output).failed is failed
    assert not ToolResult(output, flagged_ok=True).failed


def test_a_run_stays_done_when_the_next_begins(chat):
    with chat.run("first") as run:
        chat.reply("done")
    chat.user("second")
    assert run.done


def test_tags_are_a_mapping_and_add_to_those_of_the_turn(chat):
    with pytest.raises(kernel.InvalidInput, match="tags"):
        chat.run("go", tags=["v7"])
    with chat.run(UserTurn("go", {"a": "1"}), tags={"b": 2}):
        assert events(chat)[0].tags == {"a": "1", "b": "2"}


def test_another_users_session_cannot_be_forked(log):
    kims = log.session("shared", user="kim")
    log.session("shared", user="lee").user("private")
    with pytest.raises(kernel.WrongUser):
        kims.fork()
