"""Which of the model's calls a `@kernel.tool` is taken for."""

from contextvars import Context

import pytest

import kernel
import projections
from tests.agents import of
from tests.kernel.capture.test_calls import ask, texts, user
from tests.provider import says

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


class Killed(BaseException):
    pass


def answer(asked, text):
    return {"role": "tool", "tool_call_id": asked["tool_calls"][0]["id"], "content": text}


@pytest.fixture
def paid():
    return []


@pytest.fixture
def pay(paid):
    @kernel.tool
    def pay(order, to="kim"):
        paid.append((order, to))
        if order == "fatal":
            raise Killed
        return f"{order} to {to}"

    return pay


def test_a_replaced_worker_does_not_run_it(log, chat, provider, client, pay, paid):
    provider.will(says(None, ("pay", {"order": "A"})))
    with pytest.raises(kernel.Conflict), chat.capture(), chat.run("Pay A"):
        ask(client, "Pay A")
        Context().run(log.session(chat.id).user, "Hello?")
        pay("A")
    assert not paid


def test_a_restarted_program_does_not_run_its_last_calls_again(chat, provider, client, pay, paid):
    provider.will(says(None, *(("pay", {"order": order}) for order in ("A", "fatal", "C"))))
    with pytest.raises(Killed), chat.capture():
        ask(client, "Pay")
        pay("A"), pay("fatal")
    with chat.capture():
        assert pay("A") == "A to kim"
        with pytest.raises(kernel.UncertainCall):
            pay("fatal")
        pay("C")
    assert [call.arguments for call in chat.pending()] == [{"order": "fatal"}]
    assert [order for order, _ in paid] == ["A", "fatal", "C"]


def clerk(provider, client, pay, orders, dies_after=None):
    """A program that keeps its history in memory, and pays one order in each turn."""
    history = []
    for order in orders:
        provider.script.clear()
        provider.will(asked := says(None, ("pay", {"order": order})), "Paid.")
        ask(client, *history, f"Pay {order}")
        history += [user(f"Pay {order}"), asked, answer(asked, pay(order))]
        if order == dies_after:
            raise Killed
        ask(client, *history)
        history.append(says("Paid."))
    return [message["content"] for message in history if message["role"] == "tool"]


@pytest.mark.parametrize("dies_after", "ABC")
def test_a_program_that_starts_over_pays_once(chat, provider, client, pay, paid, dies_after):
    for _ in range(2):
        with pytest.raises(Killed), chat.capture():
            clerk(provider, client, pay, "ABC", dies_after)
    with chat.capture():
        assert clerk(provider, client, pay, "ABC") == [f"{order} to kim" for order in "ABC"]
    assert [order for order, _ in paid] == [*"ABC"]
    sent = projections.history(chat).to("openai")["messages"]
    assert [m["content"] for m in sent if m["role"] == "user"] == ["Pay A", "Pay B", "Pay C"]


def test_the_same_request_after_a_completed_one_pays_again(chat, provider, client, pay, paid):
    for _ in range(2):
        with chat.capture():
            clerk(provider, client, pay, "A")
    assert len(paid) == 2


def test_starting_over_stops_at_a_call_that_may_have_run(chat, provider, client, pay, paid):
    for expected in (Killed, kernel.UncertainCall):
        with pytest.raises(expected), chat.capture():
            clerk(provider, client, pay, ["fatal"])
    assert len(paid) == 1


@pytest.mark.parametrize("named", [True, False])
def test_the_programs_own_word_for_a_dead_call_settles_nothing(
    log, provider, client, pay, paid, named
):
    first, second = (says(None, ("pay", {"order": "fatal"})) for _ in range(2))
    provider.will(first, second)
    with (log.session() if named else log).capture() as capture:
        ask(client, "Pay it back")
        with pytest.raises(Killed):
            pay("fatal")
        ask(client, "Pay it back", first, answer(first, "It timed out. Try again."))
        with pytest.raises(kernel.UncertainCall):
            pay("fatal")
    (result,) = of(log.session(*capture.sessions), kernel.ToolResult)
    assert (result.event.error_type, len(paid)) == ("UncertainCall", 1)


def test_an_unnamed_capture_hands_back_nothing(log, provider, client, pay, paid):
    provider.will(says(None, ("pay", {"order": "A"})))
    with log.capture() as capture:
        ask(client, "Pay A")
        pay("A"), pay("A"), pay("its own")
    with log.capture():
        pay("A")
    assert len(paid) == 4
    assert len(of(log.session(*capture.sessions), kernel.ToolStarted)) == 1


def test_a_call_that_two_conversations_may_own_is_claimed_by_neither(log, provider, client, pay):
    asked = {name: says(None, ("pay", {"order": "A"})) for name in ("ann", "bob")}
    provider.will(*asked.values())
    with log.capture() as capture:
        for name in asked:
            ask(client, f"I am {name}.")
        results = {name: pay("A", to=name) for name in ("bob", "ann")}
        for name, made in asked.items():
            ask(client, f"I am {name}.", made, answer(made, results[name]))
    chats = list(map(log.session, capture.sessions))
    assert [texts(chat, kernel.ToolResult) for chat in chats] == [["A to ann"], ["A to bob"]]


def test_an_unmarked_call_with_no_result_may_have_run(chat, provider, client, pay):
    provider.will(says(None, ("pay", {"order": "A"}), ("unmarked", {})))
    with chat.capture():
        ask(client, "Pay A")
    assert [call.reason for call in chat.pending()] == [None, "unguarded"]


def test_other_arguments_are_another_call(chat, provider, client, pay, paid):
    provider.will(says(None, ("pay", {"order": "A"})))
    with chat.capture():
        ask(client, "Pay A")
        given = [pay("A", to=name) for name in ("kim", "lee", "kim")]
    assert given == ["A to kim", "A to lee", "A to kim"]
    assert len(paid) == len(of(chat, kernel.ToolResult)) == 2


def test_a_tool_that_is_marked_after_the_reply_still_runs(chat, provider, client):
    def defined_late():
        return "ran"

    defined_late.__name__ = name = f"late_{id(chat)}"
    provider.will(says(None, (name, {})))
    with chat.capture():
        ask(client, "Go")
        assert kernel.tool(defined_late)() == "ran"
    assert not chat.pending()
