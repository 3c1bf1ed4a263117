import asyncio
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

import kernel
from tests import processes


@pytest.fixture
def paid():
    return []


@pytest.fixture
def pay(paid):
    def pay(order, client=None):
        paid.append(order)
        return f"paid {order}"

    return pay


def work(chat, pay, wait):
    with chat.run("pay", key="ticket", busy="replace"):
        wait()
        for order in "AAB":
            assert chat.call(pay, {"order": order}) == f"paid {order}"


def test_threads_in_one_run_make_each_call_once(chat, pay, paid):
    together = threading.Barrier(4, timeout=60)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: work(chat, pay, together.wait), range(4)))
    assert paid == list("AAB")


def test_a_call_that_another_process_finished_meanwhile_is_not_made_again(chat, tmp_path):
    def pay(order):
        processes.note(tmp_path / "paid", order)
        return f"paid {order}"

    work(chat, pay, lambda: processes.together(1, lambda _: work(chat, pay, lambda: None)))
    assert (tmp_path / "paid").read_text().split() == list("AAB")


def test_a_run_covers_other_threads_and_handles_of_its_session(log, chat, pay, paid):
    for _ in range(2):
        with chat.run("pay", key="ticket"), ThreadPoolExecutor() as pool:
            log.session("chat").call(pay, {"order": "A"})
            pool.submit(chat.call, pay, {"order": "A"}).result()
    assert paid == ["A", "A"]
    chat.call(pay, {"order": "A"})
    assert paid == ["A", "A", "A"]


def test_a_run_does_not_cover_the_same_id_in_another_log(pay, paid):
    with kernel.open(":memory:") as one, kernel.open(":memory:") as other:
        other.session().user("pay")
        other.session().call(pay, {"order": "A"})
        with one.session().run("pay"):
            other.session().call(pay, {"order": "A"})
    assert paid == ["A", "A"]


def test_an_argument_known_only_by_its_address_matches_after_a_restart(chat, pay, paid):
    for client in (object(), object()):
        with chat.run("pay", key="ticket"):
            chat.call(pay, {"order": "A", "client": client})
    assert paid == ["A"]


def test_a_run_that_was_left_gives_its_results_and_makes_no_new_call(chat, pay, paid):
    with chat.run("pay", key="ticket"):
        chat.call(pay, {"order": "A"})
    chat.user("next")
    with chat.run("pay", key="ticket"):
        assert chat.call(pay, {"order": "A"}) == "paid A"
        with pytest.raises(kernel.Conflict, match="new run"):
            chat.call(pay, {"order": "B"})
    chat.undo(2)
    with chat.run("pay", key="ticket"), pytest.raises(kernel.Conflict, match="undone"):
        chat.call(pay, {"order": "A"})
    assert paid == ["A"]


def test_an_interrupted_call_that_is_retried_in_its_run_is_uncertain(chat):
    def pay():
        raise KeyboardInterrupt

    with chat.run("pay"):
        for error in (KeyboardInterrupt, kernel.UncertainCall, kernel.UncertainCall):
            with pytest.raises(error):
                chat.call(pay)


def test_like_calls_made_at_once_are_each_run_and_each_replayed(chat):
    made = []

    async def draw():
        made.append(None)
        return len(made)

    async def program():
        async with chat.run("draw", key="ticket"):
            return sorted(await asyncio.gather(*[chat.call(draw) for _ in range(12)]))

    assert asyncio.run(program()) == asyncio.run(program()) == list(range(1, 13))


def test_a_doubt_inside_a_task_group_leaves_the_outer_call_open(chat):
    async def pay():
        raise asyncio.CancelledError

    @kernel.repeatable
    async def checkout():
        async with asyncio.TaskGroup() as group:
            task = group.create_task(chat.call(pay))
        task.result()

    chat.append(kernel.UserTurn("go"), kernel.ToolCall("checkout", {}))
    with pytest.raises(asyncio.CancelledError):
        asyncio.run(chat.arun_tools([checkout]))
    with pytest.raises(kernel.UncertainCall, match="pay"):
        asyncio.run(chat.arun_tools([checkout]))
    outer, _ = chat.pending()
    chat.settle(outer.seq, error="gave up")
    with pytest.raises(kernel.UncertainCall, match="pay"):
        chat.undo()


@pytest.mark.filterwarnings("ignore::kernel.DamageWarning")
def test_an_open_call_just_after_damage_is_in_doubt_however_it_is_run(path, pay, paid):
    with kernel.open(path) as log:
        call = kernel.ToolCall("pay", {"order": "A"})
        log.session().append(kernel.UserTurn("go"), kernel.Reply(""), call)
    with closing(sqlite3.connect(path)) as raw:
        raw.executescript("DROP TRIGGER events_no_update; UPDATE events SET crc = 0 WHERE seq = 2")
    with kernel.open(path) as log:
        with pytest.raises(kernel.UncertainCall, match="damaged"):
            log.session().run_tools([pay])
        with pytest.raises(kernel.UncertainCall, match="damaged"):
            log.session().call(pay, {"order": "A"})
    assert not paid


def test_a_resumed_program_may_make_its_calls_in_another_order(chat, pay, paid):
    for orders in ("ABCA", "CBAAD"):
        with chat.run("pay", key="ticket"):
            for order in orders:
                chat.call(pay, {"order": order})
    assert paid == list("ABCAD")


def test_arguments_without_names_are_refused_before_anything_is_recorded(chat, pay):
    with pytest.raises(kernel.InvalidInput):
        chat.call(pay, {1: "A"})
    assert list(chat.events()) == []
