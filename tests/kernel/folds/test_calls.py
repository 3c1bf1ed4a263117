import pytest

from kernel import (
    CallRef,
    Decision,
    Erased,
    Fork,
    Import,
    Reply,
    ToolCall,
    ToolResult,
    ToolStarted,
)
from kernel.events import Damaged
from kernel.folds.calls import calls_in, pending, verdict

CALL, CLAIM = ToolCall("pay", {"order": 7}), ToolStarted(1, "key")
HOLD, ALLOW, FORK = Decision(1, None), Decision(1, True), Fork("other", 1)


@pytest.mark.parametrize(
    ("then", "doubt", "once", "if_repeatable"),
    [
        ([], None, "run", "run"),
        ([CLAIM], "started", "doubt", "run"),
        ([Erased("tool_started", 1)], "started", "doubt", "run"),
        ([CLAIM, ALLOW], None, "run", "run"),
        ([CLAIM, ALLOW, CLAIM], "started", "doubt", "run"),
        ([HOLD], None, "wait", "wait"),
        ([HOLD, ALLOW], None, "run", "run"),
        ([Import("old.json", "openai")], "imported", "doubt", "run"),
        ([Damaged()], "damaged", "doubt", "run"),
        ([FORK], "forked", "doubt", "doubt"),
        ([FORK, Damaged()], "forked", "doubt", "doubt"),
    ],
)
def test_whether_a_call_may_run(given, then, doubt, once, if_repeatable):
    call = calls_in(given(CALL, *then))[1]
    assert call.doubt == doubt
    assert verdict(call, repeatable=False) == once
    assert verdict(call, repeatable=True) == if_repeatable


def test_a_call_that_may_have_run_is_never_refused_as_not_run(given):
    assert verdict(calls_in(given(CALL))[1], repeatable=True, unfit=True) == "refuse"
    assert verdict(calls_in(given(CALL, CLAIM))[1], repeatable=True, unfit=True) == "doubt"


def test_a_result_closes_a_call_unless_it_is_late(given):
    assert not calls_in(given(CALL, ToolResult("ok", call=1)))
    assert not calls_in(given(CALL, Erased("tool_result", 1)))
    assert not calls_in(given(ToolResult("early", call=2), CALL))
    assert calls_in(given(CALL, ToolResult("ok", call=1, late=True)))


@pytest.mark.parametrize(
    ("stop", "verdicts"),
    [("tool_calls", ["run", "run"]), ("length", ["run", "refuse"]), ("refusal", ["refuse"] * 2)],
)
def test_the_way_that_a_reply_stopped_says_which_calls_are_whole(given, stop, verdicts):
    calls = calls_in(given(Reply("", stop=stop), CALL, CALL)).values()
    assert [verdict(call, repeatable=False) for call in calls] == verdicts


def test_every_attempt_keeps_the_first_key(given):
    (call,) = pending(calls_in(given(CALL, CLAIM, ALLOW, ToolStarted(1))).values())
    assert (call.attempts, call.idempotency_key, call.uncertain) == (2, "key", True)


def test_an_edit_changes_the_call_and_is_no_further_attempt(given):
    edit = ToolStarted(1, name="pay", arguments={"order": 8})
    (call,) = pending(calls_in(given(CALL, CLAIM, edit)).values())
    assert (call.attempts, call.arguments) == (1, {"order": 8})


def test_a_call_awaits_an_equal_one_until_it_is_allowed(given):
    waits = Decision(1, None, equals=(other := CallRef("other", 5, "its key")))
    assert calls_in(given(CALL, waits))[1].awaited == other
    assert calls_in(given(CALL, waits, ALLOW))[1].awaited is None


def test_an_erased_call_is_open_but_not_listed(given):
    calls = calls_in(given(Erased("tool_call")))
    assert list(calls) == [1] and pending(calls.values()) == []
