import pytest

import kernel
import projections
from kernel import Limits, Reply, ToolCall, Usage


def runaway(chat, text=None, model="gpt-4o", usage=Usage(90_000, 10_000), tool=None, **options):  # noqa: B008
    """A model that never stops. Gives how often it was called."""
    calls = 0
    with pytest.raises(kernel.LimitExceeded) as stopped, chat.run(text, **options):
        for _ in range(20):
            chat.run_tools({"look": tool or (lambda: "nothing")})
            projections.context(chat)
            calls += 1
            chat.append(Reply("", model=model, usage=usage), ToolCall("look", {}))
    return calls, str(stopped.value)


@pytest.mark.parametrize("limits", [Limits(steps=3), Limits(tokens=250_000), Limits(cost=0.7)])
def test_a_run_stops_at_its_limit_and_a_restart_does_not_renew_it(target, limits):
    for text, calls in (("Go", 3), (None, 0), ("Again", 3)):
        with kernel.open(target, limits=limits) as log:
            assert runaway(log.session(), text)[0] == calls
            kinds = projections.failures(log).by_kind
    assert (kinds["limit_exceeded"], kinds["run_failed"]) == (3, 0)


def test_a_runs_own_limits_take_the_place_of_the_logs(path):
    with kernel.open(path, limits=Limits(steps=2)) as log:
        assert runaway(log.session(), "Go")[0] == 2
        assert runaway(log.session(), limits=Limits(steps=5))[0] == 3


def test_sub_agents_count_and_are_stopped_by_their_parents_limit(chat):
    inner = []

    def ask_a_clerk():
        inner.append(runaway(chat.child("clerk"), "Look"))

    assert runaway(chat, "Go", tool=ask_a_clerk, limits=Limits(steps=4))[0] == 1
    assert inner[0][0] == 3 and 'session "chat"' in inner[0][1]


def test_an_unknown_figure_is_no_free_pass(chat):
    calls, error = runaway(chat, "Go", model="our-own", limits=Limits(cost=100))
    assert calls == 1 and "price of our-own is not known" in error
    calls, error = runaway(chat, "Again", usage=None, limits=Limits(tokens=10**9))
    assert calls == 1 and "no count of its tokens" in error


def test_a_finished_run_can_still_be_looked_at(chat):
    with chat.run("Hello", limits=Limits(steps=1)):
        chat.reply("Hi.")
        assert len(projections.context(chat).to("openai")["messages"]) == 2


@pytest.mark.parametrize("given", [{"steps": 0}, {"tokens": 1.5}, {"cost": "1"}, {"steps": True}])
def test_a_wrong_limit_is_refused(chat, given):
    with pytest.raises(kernel.InvalidInput, match=next(iter(given))):
        Limits(**given)
    with pytest.raises(kernel.InvalidInput, match=r"kernel\.Limits"):
        chat.run("Go", limits=given)


def test_a_request_that_is_sent_again_has_its_own_answer(chat):
    for key in ("m1", "m2"):
        with chat.run(f"Question {key}", key=key) as run:
            assert run.answer is None
            chat.append(Reply("Let me look."), ToolCall("look", {}))
            assert run.answer is None
            chat.run_tools({"look": lambda: "found"})
            chat.reply(f"Answer {key}")
    with chat.run("Question m1", key="m1") as again:
        assert (again.answer, run.answer) == ("Answer m1", "Answer m2")
    chat.undo()
    assert run.answer is None
