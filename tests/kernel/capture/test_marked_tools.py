"""Which of the model's calls a `@kernel.tool` is taken for."""

from concurrent.futures import ThreadPoolExecutor
from contextvars import Context

import pytest

import kernel
from tests.agents import of
from tests.kernel.capture.test_calls import ask
from tests.provider import says

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture
def paid():
    return []


@pytest.fixture
def pay(paid):
    @kernel.tool
    def pay(order, to="kim"):
        paid.append((order, to))
        if order == "fatal":
            raise KeyboardInterrupt
        return f"{order} to {to}"

    return pay


def test_a_replaced_worker_does_not_run_it(log, chat, provider, client, pay, paid):
    provider.will(says(None, ("pay", {"order": "A"})))
    with pytest.raises(kernel.Conflict), chat.capture(), chat.run("Pay A"):
        ask(client, "Pay A")
        Context().run(log.session(chat.id).user, "Hello?")
        pay("A")
    assert not paid


def test_a_restarted_program_does_not_run_its_last_calls_again(target, provider, client, pay, paid):
    provider.will(says(None, *(("pay", {"order": order}) for order in ("A", "fatal", "C"))))
    with kernel.open(target) as log, pytest.raises(KeyboardInterrupt), log.capture():
        ask(client, "Pay")
        pay("A"), pay("fatal")
    with kernel.open(target) as log, log.capture() as capture:
        assert pay("its own") == "its own to kim"
        assert pay("A") == "A to kim"
        with pytest.raises(kernel.UncertainCall):
            pay("fatal")
        pay("C")
        (call,) = log.session(*capture.sessions).pending()
    assert call.arguments == {"order": "fatal"}
    assert [order for order, _ in paid] == ["A", "fatal", "its own", "C"]


def test_other_arguments_are_another_call(chat, provider, client, pay, paid):
    provider.will(says(None, ("pay", {"order": "A"})))
    with chat.capture():
        ask(client, "Pay A")
        given = [pay("A", to=name) for name in ("kim", "lee", "kim")]
    assert given == ["A to kim", "A to lee", "A to kim"]
    assert len(paid) == len(of(chat, kernel.ToolResult)) == 2


def test_one_on_a_thread_outside_the_capture_runs_and_warns(chat, pay):
    with chat.capture(), ThreadPoolExecutor() as pool, pytest.warns(RuntimeWarning, match="to pay"):
        assert pool.submit(pay, "A").result() == "A to kim"
