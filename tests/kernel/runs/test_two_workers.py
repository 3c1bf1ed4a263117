"""Two workers, a person or a cancellation, meeting over one call."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context

import pytest

import kernel
from kernel import Reply, ToolCall
from tests.agents import of


def asks(chat, *orders):
    chat.append(Reply(""), *(ToolCall("pay", {"order": order}) for order in orders))


def test_a_worker_that_is_replaced_during_one_call_does_not_begin_the_next(log, chat):
    paid = []

    def pay(order):
        paid.append(order)
        Context().run(log.session(chat.id).user, "Hello?")

    with pytest.raises(kernel.Conflict), chat.run("Pay A and B"):
        asks(chat, "A", "B")
        chat.run_tools([pay])
    assert paid == ["A"]
    assert [(call.arguments, call.started) for call in chat.pending()] == [({"order": "B"}, False)]


@pytest.mark.parametrize("by_hand", [False, True])
def test_an_approval_that_comes_twice_allows_one_try(target, chat, by_hand):
    paid = []

    def pay(order):
        paid.append(order)
        if len(paid) == 1:
            with kernel.open(target) as other, pytest.raises(kernel.Busy, match="is running"):
                other.session(chat.id).settle(call.seq, allow=True)
            raise KeyboardInterrupt

    def work():
        return chat.call(pay, {"order": "A"}) if by_hand else chat.run_tools([pay])

    chat.user("Pay A")
    asks(chat, "A")
    chat.run_tools([pay], hold=["pay"])
    (call,) = chat.pending()
    chat.settle(call.seq, allow=True)
    with pytest.raises(KeyboardInterrupt):
        work()
    with pytest.raises(kernel.UncertainCall):
        work()
    chat.settle(call.seq, allow=True)  # Its worker has gone, so this is a second try.
    work()
    assert paid == ["A", "A"]


def test_two_workers_that_answer_the_model_with_call_pay_once(log, chat):
    paid = []

    def pay(order):
        paid.append(order)
        return len(paid)

    def other_worker():
        with (again := log.session(chat.id)).run("Pay A", key="m1", busy="replace"):
            again.call(pay, call.arguments)

    with chat.run("Pay A", key="m1"):
        asks(chat, "A")
        (call,) = chat.pending()
        Context().run(other_worker)
        assert chat.call(pay, call.arguments) == 1
        # What this worker has run itself is no answer to a further call of its own.
        asks(chat, "B")
        chat.run_tools([pay])
        assert chat.call(pay, {"order": "B"}) == 3


@pytest.mark.parametrize("writes", ["append", "result"])
def test_a_write_that_waits_for_a_thread_outlasts_any_number_of_cancellations(chat, writes):
    free = threading.Event()

    async def main():
        (loop := asyncio.get_running_loop()).set_default_executor(ThreadPoolExecutor(1))
        crowded = asyncio.Event()

        async def pay():
            loop.run_in_executor(None, free.wait, 10)
            crowded.set()

        async def work():
            if writes == "result":
                await chat.call(pay)
            else:
                await pay()
                await chat.aappend(kernel.ToolResult("paid"))

        task = asyncio.create_task(work())
        await crowded.wait()
        for _ in range(3):  # As anyio does, and so FastAPI.
            task.cancel()
            await asyncio.sleep(0.001)
        threading.Timer(0.05, free.set).start()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(main())
    assert len(of(chat, kernel.ToolResult)) == 1
